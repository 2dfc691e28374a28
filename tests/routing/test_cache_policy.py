"""What the cache's policy holds, on made-up routing."""

import numpy as np
import pytest

from vllm_hybrid_moe.routing.admission import RecentUse
from vllm_hybrid_moe.routing.cache_policy import CachePolicy

TOP_K = 4


def random_policy(seed, layers=6, experts=32):
    random = np.random.default_rng(seed)
    sizes = random.choice([2, 3, 5], (2, layers, experts)) * 128
    sizes[1] = random.choice([0, 4, 9], (layers, experts)) * 128
    savings = sizes * np.array([1, 0.3])[:, None, None]
    recent = RecentUse(np.ones((layers, experts)), TOP_K)
    policy = CachePolicy(sizes, savings, int(sizes.sum() * random.uniform(0.05, 0.8)), recent)
    return policy, savings, random


@pytest.mark.parametrize("seed", range(8))
def test_slots_never_overlap_and_the_moves_say_all_that_changes(seed):
    policy, _, random = random_policy(seed)
    starts = np.full(policy.sizes.shape, -1)
    for turn in range(200):
        if turn % 50 == 0:
            topic = random.dirichlet(np.full(32, 0.3), 6)
        if turn % 7 == 3:
            may_enter, may_leave = random.random((2, *starts.shape)) < 0.5
            moves = policy.offer(may_enter, may_leave)
            assert may_enter.flat[moves.incoming].all() and may_leave.flat[moves.outgoing].all()
        else:
            moves = policy.turn() if turn else policy.fill()
        policy.recent.note(random.multinomial(3 * TOP_K, topic))
        assert (starts.flat[moves.outgoing] >= 0).all()
        starts.flat[moves.outgoing] = -1
        assert (starts.flat[moves.incoming] < 0).all()
        starts.flat[moves.incoming] = moves.starts
        assert np.array_equal(starts, policy.starts)
        order = starts[starts >= 0].argsort()
        firsts, sizes = starts[starts >= 0][order], policy.sizes[starts >= 0][order]
        assert sizes.all() and (firsts + sizes <= [*firsts[1:], policy.budget]).all()


@pytest.mark.parametrize("seed", range(8))
def test_in_tens_of_turns_it_saves_nearly_the_most_that_its_bytes_can(seed):
    policy, savings, random = random_policy(seed)
    policy.fill()
    topic = random.dirichlet(np.full(32, 0.3), 6)
    for _ in range(70):
        policy.recent.note(random.multinomial(100 * TOP_K, topic))
        policy.turn()
    values, sizes = (savings * topic).ravel(), policy.sizes.ravel()
    order = np.argsort(-values / np.maximum(sizes, 1))
    most = np.interp(policy.budget, sizes[order].cumsum(), values[order].cumsum())
    usable = policy.held & policy.held[0]
    assert values[usable.ravel()].sum() > 0.93 * most


def test_with_nothing_known_every_layer_gets_the_same():
    sizes = np.array([128, 384])[:, None, None] * np.ones((5, 8), int)
    policy = CachePolicy(sizes, np.full(sizes.shape, 100), 128 * 15, RecentUse(np.ones((5, 8)), 2))
    policy.fill()
    assert policy.held.sum(2).tolist() == [[3] * 5, [0] * 5]
    assert not len(policy.turn().incoming)


def test_luck_among_many_experts_buys_no_residual_and_no_swap():
    sizes = np.full((2, 8, 256), 128)
    savings, random = sizes * np.array([1, 0.35])[:, None, None], np.random.default_rng(0)
    policy = CachePolicy(sizes, savings, 128 * 1500, RecentUse(np.ones((8, 256)), 8))
    policy.fill()
    for _ in range(200):
        policy.recent.note(random.multinomial(8, np.full(256, 1 / 256), 8))
        assert not len(policy.turn().incoming)
