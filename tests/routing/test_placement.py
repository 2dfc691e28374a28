"""Placement, against brute force and against counting pair by pair."""

from itertools import product

import numpy as np
import pytest

from vllm_hybrid_moe.native.unit import WHOLE, Shard
from vllm_hybrid_moe.pack.layer import LayerShape, Plane
from vllm_hybrid_moe.routing.placement import (
    CORE,
    MIN_STREAMED_TOKENS,
    Costs,
    Demand,
    Loads,
    break_even,
    place,
)

ROUND_TOKENS = 64
# More than the search settles exactly.
SMALL = CORE + 5
EVERY_CHOICE = np.array(list(product([False, True], repeat=SMALL)))


def random_case(seed, count, shard=WHOLE):
    """Skewed routing, mixed bits and widths, and costs at which any part may be the slowest."""
    random = np.random.default_rng(seed)
    bits = np.stack([random.integers(2, 5, (count, 2)), random.integers(0, 4, (count, 2))], -1)
    shape = LayerShape(128, 128 * int(random.integers(1, 7)), bits.astype(np.uint8))
    size = int(random.integers(4, 200)), 2
    experts = random.choice(count, size, p=random.dirichlet(np.full(count, random.uniform(0.5, 4))))
    blocks = np.where(
        random.random(size) < 0.6, shape.blocks, random.integers(0, shape.blocks, size)
    )
    plan = experts, random.random(size) < random.random(), blocks
    byte, scales = experts.size / shape.nbytes, 10 ** random.uniform(-1, 0.7, 6)
    rates = scales * [byte, byte / 3, 1, byte / 9, 0.05, 1]
    costs = Costs(*rates, device_pair=random.random(), units=int(random.integers(1, 5)))
    return Demand(shape, *plan, shard), random.random((2, count)) < random.random(), costs, plan


def finishing_time(loads, moved):
    near = ~moved @ loads.near.T
    pool = near.max(-1) + loads.to_reach_pool * near.any(-1)
    return np.max([moved @ loads.link, moved @ loads.device + loads.on_device, pool], 0)


def test_within_five_percent_of_brute_force():
    mixed = 0
    for seed in range(200):
        demand, resident, costs, _ = random_case(seed, SMALL)
        loads = Loads.of(demand, resident, costs, ROUND_TOKENS)
        moved = place(demand, resident, costs, ROUND_TOKENS)
        assert loads.seconds(moved) == pytest.approx(finishing_time(loads, moved))
        assert loads.seconds(moved) <= 1.05 * finishing_time(loads, EVERY_CHOICE).min(), seed
        mixed += 0 < moved.sum() < loads.near.any(0).sum()
    assert mixed > 150


@pytest.mark.parametrize("count", [1, 3, 40, 256])
def test_never_slower_than_moving_all_or_none(count):
    for seed in range(50):
        loads = Loads.of(*random_case(seed, count)[:3], ROUND_TOKENS)
        extremes = finishing_time(loads, np.array([[False] * count, [True] * count]))
        assert finishing_time(loads, loads.best()) <= extremes.min() * (1 + 1e-9)


@pytest.mark.parametrize("shard", [WHOLE, Shard(1, 2)])
@pytest.mark.parametrize("seed", range(5))
def test_loads_are_those_of_the_blocks_that_each_unit_holds(seed, shard):
    demand, resident, costs, plan = random_case(seed, 6, shard)
    shape, units = demand.shape, costs.units
    runs, read = np.zeros((units, 6)), set()
    for expert, critical, width in zip(*(field.ravel() for field in plan), strict=True):
        for block in range(width):
            unit, rank = divmod((expert + block) % (shard.shards * units), shard.shards)
            if rank == shard.number and not resident[: 1 + critical, expert].all():
                runs[unit, expert] += 1
                planes = [Plane.BASE, Plane.SCALES] + [Plane.RESIDUAL] * int(critical)
                read |= {(unit, expert, block, plane) for plane in planes}
    sizes, sent = np.zeros((units, 6)), np.zeros(6)
    for unit, expert, _, plane in read:
        sizes[unit, expert] += (size := shape.block_bytes[plane, expert])
        sent[expert] += size * ~resident[int(plane == Plane.RESIDUAL), expert]

    reading = Loads.of(demand, resident, Costs(1, 1, 0, units=units), 1000)
    computing = Loads.of(demand, resident, Costs(1, 0, 1, units=units), 1000)
    assert reading.link == pytest.approx(sent)
    assert reading.near == pytest.approx(sizes * units)
    assert computing.near == pytest.approx(runs * units * shard.shards / shape.blocks)


def test_the_busier_unit_is_relieved_first():
    """With one block, an expert lies on one unit: here three on the first, and one on the other."""
    shape, experts = LayerShape.uniform(6, 128, 128, (2, 2)), np.array([[1, 0, 2, 4]])
    demand = Demand(shape, experts, experts >= 0, np.ones_like(experts))
    costs = Costs(link_byte=6 / shape.nbytes, pool_byte=0, pool_pair=0.5, units=2)
    moved = place(demand, np.zeros((2, 6), bool), costs, ROUND_TOKENS)
    assert moved.any() and not moved[1]


def test_a_step_of_padding_moves_nothing():
    experts, shape = np.full((3, 2), -1), LayerShape.uniform(4, 128, 128, (2, 2))
    demand = Demand(shape, experts, experts > 0, np.zeros_like(experts))
    assert not place(demand, np.zeros((2, 4), bool), Costs(0, 1, 1), ROUND_TOKENS).any()


def test_break_even_is_where_the_link_takes_a_third():
    shape = LayerShape.uniform(256, 7168, 2048, (3, 2))
    costs = Costs(link_byte=1 / 20e9, pool_byte=1 / 200e9, pool_pair=30e-6)
    tokens = break_even(costs, 256, 8, shape.nbytes / 256)
    experts = np.arange(tokens * 8).reshape(-1, 8) % 256
    demand = Demand(shape, experts, experts >= 0, np.full_like(experts, shape.blocks))
    moved = place(demand, np.zeros((2, 256), bool), costs, tokens)
    assert moved.mean() == pytest.approx(1 / 3, abs=0.02)
    assert break_even(costs._replace(pool_pair=1), 256, 8, 28e6) == MIN_STREAMED_TOKENS
