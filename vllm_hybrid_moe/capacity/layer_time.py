"""One simulated MoE layer, in the order in which moe/gpu/layer.py runs a real one."""

from typing import NamedTuple

import numpy as np

from vllm_hybrid_moe.capacity.hardware import ACTIVATION_BYTES, Rates
from vllm_hybrid_moe.layout import GATE_UP
from vllm_hybrid_moe.pack.layer import Plane
from vllm_hybrid_moe.pool.base import ROUND_TOKENS
from vllm_hybrid_moe.routing.placement import Costs, Demand, Loads

# Measured: the worker divides a step that may stream, while all else waits.
PLACING_SECONDS = 2e-3


class Device(NamedTuple):
    rates: Rates
    # Bytes a second, for activations.
    link: float
    stream_from: float


def _device_seconds(demand: Demand, runs: np.ndarray, rates: Rates, gate_up: bool) -> float:
    """For the bases that `runs` [experts, blocks] read: gate and up alone, or all of them."""
    shape = demand.shape
    parts = shape.part_bytes[[Plane.BASE, Plane.SCALES]].sum(0)
    sizes = parts[:, GATE_UP] if gate_up else parts.sum(1)
    weights = shape.expert_weights / shape.blocks * sizes / parts.sum(1)
    return rates.seconds((runs > 0).sum(1) @ sizes, runs.sum(1) @ weights)


def layer_seconds(
    demand: Demand, resident: np.ndarray, costs: Costs, device: Device | None
) -> float:
    shape, rounds = demand.shape, -(-demand.tokens // ROUND_TOKENS)
    near = demand.near_seconds(resident, costs, rounds, partials=shape.format.splits)
    pool = costs.to_reach_pool(demand.tokens, rounds) + float(near.sum(1).max())
    if device is None:
        return pool
    # Each unit's result crosses the link by itself.
    serial = demand.tokens * shape.hidden * (1 + costs.units) * ACTIVATION_BYTES / device.link
    if demand.tokens >= device.stream_from:
        loads = Loads.of(demand, resident, costs, ROUND_TOKENS)
        serial += PLACING_SECONDS
        if (moved := loads.best()).any():
            return serial + loads.seconds(moved)

    finished = demand.critical * resident[:, None] * shape.format.splits
    matrices = shape.activation_spec.input_matrices
    neurons = finished.sum() * matrices * shape.intermediate / shape.blocks
    partials = max(
        _device_seconds(demand, finished, device.rates, gate_up=True),
        neurons * ACTIVATION_BYTES / device.link,
    )
    plain = _device_seconds(demand, demand.plain * resident[:, None], device.rates, gate_up=False)
    return serial + partials + max(plain, pool)
