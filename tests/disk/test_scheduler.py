"""Experts streamed from a real file, against the same pack in memory and the reference."""

import errno
import gc
import os
from collections import OrderedDict
from itertools import product

import numpy as np
import pytest
import torch

from support.disks import cache_resident_bytes, counts, page_cache_bytes, stored, streaming_pool
from support.layers import (
    ACTIVATION_ROUNDING,
    WEIGHT_FORMATS,
    random_coded_layer,
    random_input,
    random_layer,
    random_plan,
    relative_error,
)
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import SWIGLU
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.native.disk import MIN_PIECE_BYTES, Policy
from vllm_hybrid_moe.native.team import Team
from vllm_hybrid_moe.native.unit import Shard, Unit
from vllm_hybrid_moe.native.weights import file_reader, hold_shard, shard_runs
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.routing.plan import Plan

HIDDEN, BLOCKS = 300, 4
# The same products, summed in another order.
SUMMATION = 1e-5
BASELINE = Policy(False, False, False, False, False)


@pytest.fixture(scope="module")
def pack(tmp_path_factory):
    """Every mix of bits, so blocks have many sizes and few start on a page."""
    layers = {index: random_layer(8, HIDDEN, 128 * BLOCKS, seed=index) for index in (1, 3)}
    return stored(tmp_path_factory.mktemp("mixed"), layers)


@pytest.fixture(scope="module")
def even_pack(tmp_path_factory):
    layer = random_layer(16, 256, 128 * BLOCKS, bits=(2, 2))
    return stored(tmp_path_factory.mktemp("even"), {0: layer})


def steps(pack, sizes=(1, 1, 40, 2, 1, 3)):
    for seed, (tokens, index) in enumerate(product(sizes, pack.layers)):
        layer = pack.layers[index]
        x = random_input(tokens, layer.shape.hidden, seed)
        yield index, x, random_plan(layer, tokens, seed=seed)


def ask(pool, *pairs):
    """One token's (expert, critical, blocks). Returns the bytes that were streamed for it."""
    experts, critical, blocks = (torch.tensor([field]) for field in zip(*pairs, strict=True))
    before = counts(pool).streamed_bytes
    pool.run(
        0, random_input(1, 256), Plan.unpriced(experts, torch.ones(experts.shape), critical, blocks)
    )
    return counts(pool).streamed_bytes - before


def test_every_budget_and_policy_gives_the_same_bits(pack):
    in_memory = LocalPool(pack.layers, 2, 1)
    first = streaming_pool(pack, 1)
    answers = [first.run(*step) for step in steps(pack)]
    for (index, x, plan), y in zip(steps(pack), answers, strict=True):
        assert relative_error(y, in_memory.run(index, x, plan)) < SUMMATION
    assert relative_error(y, reference(x, plan, pack.layers[index])) < ACTIVATION_ROUNDING
    policies = [Policy(), BASELINE, *(Policy(**{name: False}) for name in Policy._fields[:5])]
    for number, (share, policy) in enumerate(product((0.11, 0.3), policies)):
        pool = streaming_pool(pack, share, threads=1 + number % 2, policy=policy)
        assert all(map(torch.equal, (pool.run(*step) for step in steps(pack)), answers))


@pytest.mark.parametrize("code", WEIGHT_FORMATS)
def test_every_code_streams(code, tmp_path):
    activation_spec = SWIGLU if code == "paper" else SWIGLU._replace(biased=True, limit=3.0)
    pack = stored(
        tmp_path, {0: random_coded_layer(WEIGHT_FORMATS[code], 6, 512, 512, 0, activation_spec)}
    )
    streamed, in_memory = streaming_pool(pack, 0.3), LocalPool(pack.layers, 2, 1)
    for step in steps(pack):
        assert relative_error(streamed.run(*step), in_memory.run(*step)) < SUMMATION


def test_a_prefill_of_many_rounds_far_larger_than_the_cache(pack):
    x, plan = random_input(700, HIDDEN), random_plan(pack.layers[1], 700)
    plan.experts[:, :] = plan.experts.where(plan.experts % 2 == 0, 5)  # more than one batch holds
    pool = streaming_pool(pack, 0.11, threads=2, round_tokens=400)
    assert (
        relative_error(pool.run(1, x, plan), LocalPool(pack.layers, 2, 1).run(1, x, plan))
        < SUMMATION
    )
    assert counts(pool).streamed_bytes > 3 * 0.11 * pack.nbytes


def test_only_the_planes_and_prefix_needed_are_read_and_a_prefix_is_topped_up(even_pack):
    base, residual, scales = even_pack.layers[0].shape.block_bytes[:, 0].tolist()
    pool = streaming_pool(even_pack, 0.5, top_k=1)
    assert ask(pool, (3, False, 1)) == base + BLOCKS * scales
    assert ask(pool, (3, False, 3)) == 2 * base
    assert ask(pool, (3, True, 2)) == 2 * residual
    assert ask(pool, (3, True, 1)) == ask(pool, (4, True, 0)) == 0
    assert ask(pool, (3, True, 4)) == base + 2 * residual


@pytest.mark.parametrize("policy", [Policy(), BASELINE])
def test_cached_prefixes_that_fill_the_cache_give_way(even_pack, policy):
    pool = streaming_pool(even_pack, 1.1 / 16, top_k=4, policy=policy)
    ask(pool, *((expert, True, 1) for expert in range(4)))
    assert ask(pool, *((expert, True, 4) for expert in range(4))) >= even_pack.nbytes * 3 / 16


@pytest.mark.parametrize(("widest_first", "last"), [(True, 2), (False, 9)])
def test_the_order_of_the_experts(even_pack, widest_first, last):
    """With room for one expert and an LRU cache, what is left shows which ran last."""
    policy = BASELINE._replace(widest_first=widest_first)
    pool = streaming_pool(even_pack, 1.1 / 16, top_k=3, policy=policy)
    ask(pool, (5, False, 3), (9, True, 4), (2, False, 1))
    assert ask(pool, *[(last, True, 4)] * 3) == 0


def test_reading_overlaps_computing_unless_sequential(even_pack):
    for overlap in (True, False):
        pool = streaming_pool(even_pack, 0.5, policy=Policy(overlap=overlap, bytes_a_second=20e6))
        pool.run(*next(steps(even_pack, [64])))
        assert (counts(pool).overlap_ns > 0) == overlap


def skewed_experts(count):
    chances = 1 / np.arange(1, 17)
    return np.random.default_rng(0).choice(16, count, p=chances / chances.sum()).tolist()


def test_the_baseline_is_a_true_lru_cache_and_counting_uses_beats_it(even_pack):
    size, held, misses = even_pack.nbytes // 16, OrderedDict(), 0
    for expert in skewed_experts(400):
        misses += held.pop(expert, None) is None
        held[expert] = True
        if len(held) > 4:
            held.popitem(last=False)
    streamed = []
    for policy in (BASELINE, Policy()):
        # A page for each expert's scales, and one more where they straddle two.
        share = 4 * (size - 3072 + 8192) / even_pack.nbytes
        pool = streaming_pool(even_pack, share, top_k=1, policy=policy)
        streamed.append(sum(ask(pool, (expert, True, 4)) for expert in skewed_experts(400)))
    assert streamed[0] == misses * size
    assert streamed[1] < 0.9 * streamed[0]


def test_the_cache_follows_a_change_of_topic(even_pack):
    pool = streaming_pool(even_pack, 0.2, top_k=1)
    for topic in ((0, 1, 2), (7, 8, 9)):
        streamed = [ask(pool, (expert, True, 4)) for expert in topic * 100]
        assert streamed[0] > 0 == sum(streamed[-30:])


@pytest.mark.parametrize("has_direct_io", [True, False])
def test_cache_and_page_cache_stay_inside_the_budget(pack, has_direct_io, monkeypatch):
    if not has_direct_io:

        def refuse(path, flags, *others, real=os.open):
            if flags & os.O_DIRECT:
                raise OSError(errno.EINVAL, "no direct I/O")
            return real(path, flags, *others)

        monkeypatch.setattr(os, "open", refuse)
    in_memory = LocalPool(pack.layers, 2, 1)
    answers = [in_memory.run(*step) for step in steps(pack)]
    gc.collect()
    before, budget = cache_resident_bytes(), 0.2 * pack.nbytes
    pool = streaming_pool(pack, 0.2)
    if page_cache_bytes(pack.path) == pack.path.stat().st_size:
        pytest.skip("this file system is in RAM")
    for step, answer in zip(steps(pack), answers, strict=True):
        assert relative_error(pool.run(*step), answer) < SUMMATION
        assert cache_resident_bytes() - before + page_cache_bytes(pack.path) <= budget
    assert cache_resident_bytes() - before > budget / 2


def test_a_budget_below_one_expert_is_refused(pack):
    with pytest.raises(HybridMoEError, match=r"`host_budget` leaves a unit .* one expert takes"):
        streaming_pool(pack, 0.03)


@pytest.mark.parametrize("shards", [2, 3, 5])
def test_a_shard_streams_or_holds_its_own_blocks_alone(pack, shards):
    tables = {n: layer.table(pack.data.ctypes.data) for n, layer in pack.layers.items()}
    held_bytes = streamed_bytes = 0
    for shard in (Shard(number, shards) for number in range(shards)):
        asked, read = [], file_reader(pack.path)

        def note(offset, target, asked=asked, read=read):
            asked.append([offset, len(target)])
            read(offset, target)

        weights = hold_shard(tables, shard, note)
        assert asked == shard_runs(tables, shard).tolist()
        mapped, held = (LocalPool(pack.layers, 2, 1, shard=shard) for _ in range(2))
        unit = Unit(held.channel, 0, tables, weights, Team(1), shard, held.instruction_set)
        held.channel.inline_unit = unit.handle
        streamed = streaming_pool(pack, 1, shard=shard)
        for step in steps(pack, [1, 90]):
            assert torch.equal(held.run(*step), y := mapped.run(*step))
            assert relative_error(streamed.run(*step), y) < SUMMATION
        held_bytes += weights.nbytes
        streamed_bytes += counts(streamed).streamed_bytes
    sizes = np.stack([layer.shape.block_bytes for layer in pack.layers.values()])
    read_whole = BLOCKS * sizes[sizes < MIN_PIECE_BYTES].sum()
    assert held_bytes == pack.nbytes
    assert streamed_bytes <= pack.nbytes + (shards - 1) * read_whole


def test_a_plan_that_does_not_fit_is_refused(even_pack):
    for pair in ((16, True, 1), (-1, True, 1), (0, True, BLOCKS + 1)):
        with pytest.raises(HybridMoEError, match="expert or width"):
            ask(streaming_pool(even_pack, 0.5, top_k=1), pair)
