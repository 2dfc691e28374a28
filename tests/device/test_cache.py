"""What the cache holds, and that replacing it never shows in a result."""

import numpy as np
import pytest

from support.devices import (
    FAST_DEVICES,
    LATENESS,
    LateDevice,
    assert_as_the_pool_alone,
    assert_right,
    expected,
    held,
    make_device,
    plan_of,
    random_step,
    split_model,
)
from support.layers import (
    ROW_FORMATS,
    random_coded_layer,
    random_layer,
    random_trellis_layer,
    relative_error,
    rounding_of,
)
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import TokenFlag, Work
from vllm_hybrid_moe.routing import admission
from vllm_hybrid_moe.routing.plan import Rule

MIXED = [random_layer(8, 128, 128, seed=seed) for seed in range(2)]
UNIFORM = [random_layer(8, 256, 256, (2, 2), seed) for seed in range(2)]
ROWS = [random_trellis_layer(8, 128, 256, (128, 128), seed=seed) for seed in range(2)]
PRICED = Rule(count=2, price=0.01)


@pytest.mark.parametrize("share", [0, 0.01, 0.3, 0.77, 1, 2])
def test_cache_fills_its_budget_and_no_more(share):
    with split_model(make_device("native"), MIXED, share) as layers:
        cache = layers[0].workspace.cache
    budget = min(round(share * cache.pack_bytes), cache.pack_bytes)
    largest = max(layer.layout.sizes.sum(0).max() for layer in layers)
    size = sum(layer.layout.sizes[held(layer)].sum() for layer in layers)
    assert budget - largest < size <= cache.nbytes <= budget


def test_cache_is_given_memory_once():
    model = split_model(make_device("native"), MIXED, 0.5)
    with model as (layer, _), pytest.raises(HybridMoEError, match="already"):
        layer.workspace.reserve(2**20)


@pytest.mark.parametrize("device", FAST_DEVICES)
def test_a_whole_expert_spares_the_pool_and_a_base_leaves_it_the_rest(device):
    shares = [9, 9, 2, 2, 0.1, 0.1, 0.1, 0.1]
    with split_model(make_device(device), ROWS[:1], 0.32, rule=PRICED, shares=shares) as (layer,):
        assert held(layer).sum(0).tolist() == [2, 2, 1, 1, 0, 0, 0, 0]
        work, (x, logits, flags) = layer.workspace, random_step(layer, 30)
        assert_right(layer, (x, logits, flags))
        plan = plan_of(layer, logits, flags)
        left = np.array([Work.FULL, Work.FINISH, Work.SKIP])[held(layer).sum(0)][plan.experts]
        assert np.array_equal(work.pool.channel.work[:30], left * (plan.blocks > 0).numpy())


def test_four_bit_rows_are_held_whole_or_not_at_all():
    packed = random_coded_layer(ROW_FORMATS["mxfp4-rows"], 8, 128, 128)
    with split_model(make_device("native"), [packed], 0.3, rule=PRICED) as (layer,):
        assert held(layer).sum(0).tolist() == [2, 2, 0, 0, 0, 0, 0, 0]


@pytest.mark.parametrize(
    ("packed", "rule"), [(ROWS, PRICED), (MIXED, Rule(1))], ids=["rows", "tiles"]
)
@pytest.mark.parametrize("device", FAST_DEVICES)
def test_a_model_that_fits_makes_no_hand_off(device, packed, rule):
    with split_model(make_device(device), packed, 1, 8, rule=rule) as layers:
        work = layers[0].workspace
        rounds = work.pool.channel.totals()[0].rounds
        for layer, tokens in zip(layers, (2, 40), strict=True):
            work.before_step()
            assert_right(layer, random_step(layer, tokens))
        assert work.pool.channel.totals()[0].rounds == rounds


@pytest.mark.parametrize("device", FAST_DEVICES)
def test_a_graph_finds_a_cache_that_is_given_its_memory_later(device):
    with split_model(device := make_device(device), UNIFORM[:1], 0) as (layer,):
        work, step = layer.workspace, random_step(layer, 3)
        y = layer(*step)
        replay = device.capture(lambda: y.copy_(layer(*step)))
        work.reserve(work.cache.pack_bytes)
        replay()
        assert relative_error(y, expected(layer, *step)) < rounding_of(UNIFORM[0])
        assert work.device.read(work.scratch.totals)[0] > 0


@pytest.mark.parametrize("device", FAST_DEVICES)
def test_cache_follows_prefill_and_then_a_change_of_topic(device):
    with split_model(make_device(device), UNIFORM, 0.25, shares=1) as layers:
        work = layers[0].workspace

        def run(tokens, favoured):
            work.before_step()
            for layer in layers:
                step = random_step(layer, tokens, favoured=favoured)
                step[2].fill_(TokenFlag.DECODE.value)
                assert relative_error(layer(*step), expected(layer, *step)) < rounding_of(
                    UNIFORM[0]
                )

        def whole():
            return [np.flatnonzero(held(layer).all(0)).tolist() for layer in layers]

        run(200, (4, 7))
        for _ in range(16):
            work.before_step()
            work.device.record_event().synchronize()
        assert whole() == [[4, 7]] * 2
        for _ in range(70):
            run(1, (2, 5))
        assert whole() == [[2, 5]] * 2
        assert 0 < work.cache.hits < work.cache.lookups


@pytest.mark.parametrize("eagerness", LATENESS)
@pytest.mark.parametrize("is_direct", [True, False], ids=["in place", "staged"])
@pytest.mark.parametrize("packed", [UNIFORM, MIXED], ids=["uniform", "mixed"])
def test_no_step_sees_a_slot_being_replaced(packed, is_direct, eagerness, monkeypatch):
    monkeypatch.setattr(admission, "MEMORY", 2.0)
    device = LateDevice(eagerness, seed=0, registers=is_direct)
    with split_model(device, packed, 0.5) as layers:
        work, results, marks = layers[0].workspace, [], []
        for seed in range(60):
            work.before_step()
            for layer in layers:
                step = random_step(layer, 3, seed, favoured=[seed // 4 % 8])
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
        assert (work.link.staged_bytes == 0) == is_direct
        assert_as_the_pool_alone(results)
