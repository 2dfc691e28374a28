"""Dividing one layer of a long step between the device and the pool, once its plan is known."""

from typing import NamedTuple

import numpy as np
import torch

from vllm_hybrid_moe.layout import Work
from vllm_hybrid_moe.moe.gpu.slots import SlotLayout
from vllm_hybrid_moe.routing.placement import Costs, Demand, place
from vllm_hybrid_moe.routing.plan import Plan
from vllm_hybrid_moe.triton_kernels.operands import Routes


class Division(NamedTuple):
    order: np.ndarray  # the experts to move, as they are to be sent
    lacking: np.ndarray  # bool [slot, experts]: what their pairs need, and the device has not
    widths: np.ndarray  # as in Demand
    device_work: np.ndarray  # uint8 [tokens, top_k]
    # The tokens from the first to the last with a priced pair on the device.
    priced: range
    pool_rows: np.ndarray  # the tokens that the pool has work for
    pool_plan: Plan  # theirs


def divide(
    sent: Routes, layout: SlotLayout, held: np.ndarray, costs: Costs, round_tokens: int
) -> Division:
    """`sent` gives the pool every pair. With many tokens it gains nothing from a partial."""
    experts, gates, blocks, prices, work = (field.numpy() for field in sent[:-1])
    critical = work == Work.FULL
    demand = Demand(layout.layer.shape, experts, critical, blocks, layout.shard)
    moved = place(demand, held, costs, round_tokens)
    # Widest first, as in CRISP: each wave's kernels hide the next copy, and the last are the least.
    order = np.argsort(-(demand.plain + demand.critical).sum(1), kind="stable")

    # A padding token may name any expert, or none.
    named = experts * (blocks > 0)
    is_ours = (demand.on_device(held) | moved)[critical.astype(int), named]
    device_work = work * (is_ours & (layout.shard.blocks_below(experts, blocks) > 0))
    priced = np.flatnonzero((device_work * prices).any(1)).tolist()
    rows = np.flatnonzero((pool_blocks := blocks * ~is_ours).any(1))
    pool_fields = experts, gates, critical, pool_blocks, prices
    return Division(
        order[moved[order]],
        (demand.missing_bytes(held) > 0) & moved,
        demand.widths,
        device_work,
        range(priced[0], priced[-1] + 1) if priced else range(0),
        rows,
        Plan(*(torch.from_numpy(field[rows]) for field in pool_fields)),
    )
