"""What every pool is: a channel with units behind it."""

import weakref
from collections.abc import Mapping
from typing import Self

import torch
from torch import Tensor

from vllm_hybrid_moe.layout import groups_in
from vllm_hybrid_moe.native.channel import Channel, ChannelShape, Status
from vllm_hybrid_moe.native.library import instruction_set
from vllm_hybrid_moe.native.unit import Waiting
from vllm_hybrid_moe.pack.layer import PackedLayer
from vllm_hybrid_moe.routing.plan import Plan

# Longer batches go in several rounds, which bounds all scratch.
ROUND_TOKENS = 1024
# With no progress on a request, restarts included.
STALL_SECONDS = 25.0
# The CPU rings a bell with each request. A GPU cannot, so its units stay alert through a step.
FOR_CPU = Waiting(spin=100, nap=1_000_000)
FOR_GPU = Waiting(spin=20_000, nap=5_000)


class Pool:
    """One caller at a time."""

    kind: str
    # Whether all of `layers` lies in this machine's RAM, and not only its own units' blocks.
    is_all_in_ram = True

    def __init__(
        self,
        layers: Mapping[int, PackedLayer],
        top_k: int,
        units: int,
        threads: int,
        round_tokens: int,
    ) -> None:
        self.layers, self.threads = layers, threads
        self.instruction_set = instruction_set()
        shape = next(iter(layers.values())).shape
        sizes = round_tokens, top_k, groups_in(shape.hidden), shape.blocks
        self.channel = Channel(ChannelShape(units, *sizes))
        self.close = weakref.finalize(self, self.channel.end, Status.CLOSED)

    def watch(self, patience: float = STALL_SECONDS) -> None:
        self._watchdog = self.channel.start_watchdog(patience_ms=round(patience * 1000))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def load(self, x: Tensor, plan: Plan, work: Tensor) -> None:
        """Fill the channel's buffers for one round."""
        rows, *pairs = map(torch.from_numpy, self.channel.inputs(len(x)))
        rows[:, : x.shape[1]].copy_(x)
        for buffer, values in zip(
            pairs, (plan.experts, plan.gates, plan.blocks, plan.prices, work), strict=True
        ):
            buffer.copy_(values)

    @torch.no_grad()
    def run(self, layer: int, x: Tensor, plan: Plan, out: Tensor | None = None) -> Tensor:
        """float32 y [tokens, hidden], with every pair computed wholly by the pool."""
        y = torch.empty(x.shape, dtype=torch.float32, device="cpu") if out is None else out
        step = self.channel.shape.max_num_tokens
        for first in range(0, len(x), step):
            rows = slice(first, first + step)
            part = Plan(*(field[rows] for field in plan))
            self.load(x[rows], part, part.pool_work())
            self.channel.post(layer, len(part.gates))
            y[rows] = torch.from_numpy(self.channel.collect(len(part.gates))[:, : x.shape[1]])
        return y
