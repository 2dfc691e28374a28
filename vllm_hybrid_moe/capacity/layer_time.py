"""One simulated MoE layer, in the order in which moe/gpu/layer.py runs a real one."""

from typing import NamedTuple

import numpy as np

from vllm_hybrid_moe.capacity.hardware import ACTIVATION_BYTES, Rates
from vllm_hybrid_moe.layout import GATE_UP, GROUP
from vllm_hybrid_moe.moe.gpu.streaming import ring_bytes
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


def _sent_ahead(demand: Demand, held: np.ndarray, size: float) -> np.ndarray:
    """`held`, once so many bytes of the experts that are not have arrived."""
    sizes = (demand.shape.slot_bytes * ~held).sum(0) * demand.shape.blocks / demand.shard.shards
    return held | (sizes.cumsum() <= size)


def layer_seconds(
    demand: Demand, held: np.ndarray, costs: Costs, device: Device | None, before: float = 0.0
) -> float:
    """`before` is the time since the last MoE layer, in which the link may send ahead."""
    shape, rounds = demand.shape, -(-demand.tokens // ROUND_TOKENS)
    near = demand.near_seconds(held, costs, rounds, partials=shape.format.splits)
    pool = costs.to_reach_pool(demand.tokens, rounds) + float(near.sum(1).max())
    if device is None:
        return pool
    plain, critical = [demand.plain, demand.critical] * demand.on_device(held)[..., None]
    macs = (plain + critical).sum() * shape.expert_weights / shape.blocks
    own = device.rates.seconds(demand.reading(plain, critical, rounds, False)[0].sum(), macs)
    if held.all():
        return own
    # Each unit's result crosses the link by itself.
    serial = demand.tokens * shape.hidden * (1 + costs.units) * ACTIVATION_BYTES / device.link
    if demand.tokens >= device.stream_from:
        ring = ring_bytes(shape.nbytes // demand.shard.shards, shape.hidden, demand.tokens)
        ahead = min(ring, before / costs.link_byte)
        early = _sent_ahead(demand, held, ahead)
        loads = Loads.of(demand, early, costs, ROUND_TOKENS)
        serial += PLACING_SECONDS
        if (moved := loads.best()).any() or (early != held).any():
            return serial + loads.seconds(moved)

    finished = demand.critical * (held[0] & ~held[1])[:, None] * shape.format.splits
    sizes = shape.part_bytes[[Plane.BASE, Plane.SCALES], :, GATE_UP].sum(0)
    rows = finished.sum() * shape.activation_spec.input_matrices * GROUP
    partials = max(
        device.rates.seconds((finished > 0).sum(1) @ sizes, rows * shape.hidden),
        rows * ACTIVATION_BYTES / device.link,
    )
    return serial + partials + max(own, pool)
