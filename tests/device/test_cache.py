"""What the cache holds, and that replacing it never shows in a result."""

import time

import numpy as np
import pytest

from support.devices import (
    FAST_DEVICES,
    LATENESS,
    LateDevice,
    assert_as_the_pool_alone,
    expected,
    make_device,
    random_step,
    split_model,
)
from support.layers import ACTIVATION_ROUNDING, random_layer, relative_error
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.moe.gpu.slots import Gatherer
from vllm_hybrid_moe.routing import admission
from vllm_hybrid_moe.routing.admission import RecentUse, first_residents

MIXED = [random_layer(8, 128, 128, seed=seed) for seed in range(2)]
UNIFORM = [random_layer(8, 256, 256, (2, 2), seed) for seed in range(2)]


@pytest.fixture
def prompt_gathering(monkeypatch):
    """So that the number of steps until a base arrives does not depend on the machine's load."""
    start = Gatherer.start

    def start_and_finish(gatherer, pieces):
        jobs = start(gatherer, pieces)
        while not all(job.done() for job in jobs):
            time.sleep(0)
        return jobs

    monkeypatch.setattr(Gatherer, "start", start_and_finish)


@pytest.mark.parametrize("share", [0, 0.01, 0.3, 0.77, 1, 2])
def test_cache_fills_its_budget_and_no_more(share):
    with split_model(make_device("native"), MIXED, share) as layers:
        cache = layers[0].workspace.cache
    budget = min(round(share * cache.whole_bytes), cache.whole_bytes)
    largest = max(layer.layout.base_bytes.max() for layer in layers)
    assert budget - largest < cache.nbytes <= budget
    held = sum(layer.layout.base_bytes[cache.resident(layer.index)].sum() for layer in layers)
    assert held == cache.nbytes


def test_cache_cannot_move():
    model = split_model(make_device("native"), MIXED, 0.5)
    with model as (layer, _), pytest.raises(HybridMoEError, match="cannot be resized"):
        layer.workspace.cache.reserve(2**20)


@pytest.mark.parametrize("device", FAST_DEVICES)
def test_cache_follows_prefill_and_then_a_change_of_topic(device, prompt_gathering):
    with split_model(make_device(device), UNIFORM, 0.25) as layers:
        work = layers[0].workspace

        def run(tokens, favoured):
            work.before_step()
            for layer in layers:
                step = random_step(layer, tokens, favoured=favoured)
                assert relative_error(layer(*step), expected(layer, *step)) < ACTIVATION_ROUNDING

        def held():
            return [np.flatnonzero(work.cache.resident(n)).tolist() for n in range(2)]

        run(200, (4, 7))
        for _ in range(6):
            work.before_step()
            work.device.record_event().synchronize()
            time.sleep(0.01)
        assert held() == [[4, 7]] * 2
        for _ in range(40):
            run(1, (2, 5))
        assert held() == [[2, 5]] * 2
        assert work.cache.copies == 8
        assert 0 < work.cache.hits < work.cache.lookups


@pytest.mark.parametrize("eagerness", LATENESS)
@pytest.mark.parametrize("packed", [UNIFORM, MIXED], ids=["uniform", "mixed"])
def test_no_step_sees_a_slot_being_replaced(packed, eagerness, monkeypatch, prompt_gathering):
    monkeypatch.setattr(admission, "HALF_LIFE", 1.0)
    device = LateDevice(eagerness, seed=0)
    with split_model(device, packed, 0.5) as layers:
        work, results, marks = layers[0].workspace, [], []
        for seed in range(40):
            work.before_step()
            for layer in layers:
                step = random_step(layer, 3, seed)
                results.append((layer, step, layer(*step)))
            # As in vLLM, the host is up to two steps ahead.
            marks.append(device.record_event())
            for mark in marks[-3:-2]:
                mark.synchronize()
            if seed % 5 == 0:
                with device.copy_stream():
                    device.record_event().synchronize()
        marks[-1].synchronize()
        assert work.cache.copies > 5
        assert_as_the_pool_alone(results)


def test_swaps_stay_within_a_size_and_take_the_best_first():
    random = np.random.default_rng(0)
    sizes = random.choice([2, 3, 5], (6, 16))
    resident = np.isin(np.arange(sizes.size), first_residents(sizes, sizes.sum() // 3))
    uses = random.multinomial(4000, random.dirichlet(np.ones(16)), 6)
    recent = RecentUse(sizes, top_k=4)
    assert not len(recent.swaps(resident)[0])
    recent.note(uses)
    incoming, outgoing = recent.swaps(resident)
    gains = uses.flat[incoming] - uses.flat[outgoing]
    assert len(set(incoming)) == len(set(outgoing)) == len(gains) > 5
    assert resident[outgoing].all() and not resident[incoming].any()
    assert (sizes.flat[incoming] == sizes.flat[outgoing]).all()
    assert (gains > 0).all() and (np.diff(gains) <= 0).all()
