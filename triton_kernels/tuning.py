"""Finds the fastest launch settings on a real GPU, one kernel at a time, and stores them."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import product
from pathlib import Path
from typing import Any, NamedTuple

import torch
import triton
from torch import Tensor

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats import TRELLIS, QuantFormat
from vllm_hybrid_moe.layout import GROUP, Work
from vllm_hybrid_moe.pack.layer import LayerShape, PackedLayer
from vllm_hybrid_moe.triton_kernels.expert_pass import ExpertPass
from vllm_hybrid_moe.triton_kernels.launch import INTERPRETED
from vllm_hybrid_moe.triton_kernels.operands import DeviceLayer, Routes, Store
from vllm_hybrid_moe.triton_kernels.settings import (
    TILE_TOKENS,
    LaunchSettings,
    Tiling,
    store_override,
    table_settings,
)

Timer = Callable[[Callable[[], Tensor]], float]
Candidates = dict[str, Sequence[Any]]

_DECODE_TILINGS = [
    Tiling(rows, warps, slices)
    for rows, warps, slices in product((16, 32, 64), (4, 8), (16, 32, 64))
    # A thread has four rows of one or two chunks.
    if rows * slices // (warps * 32) in (4, 8)
]
_GROUPED_TILINGS = [
    Tiling(rows, warps, stages=stages)
    for (rows, warps), stages in product(((64, 4), (128, 4), (128, 8)), (2, 3, 4))
]
DECODE_CHOICES: Candidates = {"decode_gate_up": _DECODE_TILINGS, "decode_down": _DECODE_TILINGS}
ROW_DECODE_CHOICES: Candidates = {
    "decode_gate_up": _DECODE_TILINGS,
    # A thread has one or two rings of a chunk.
    "decode_down_rows": [Tiling(128, w, w * n) for w, n in product((2, 4, 8), (8, 16))],
}
GROUPED_CHOICES: Candidates = {
    "tile_tokens": TILE_TOKENS,
    "run": (2, 4, 8),
    "dots": (1, 2),
    "grouped_gate_up": _GROUPED_TILINGS,
    "grouped_down": _GROUPED_TILINGS,
}
# In pairs for each expert.
PREFILL_LOAD = 128
BREAK_EVEN_LOADS = (0.5, 1.0, 2.0, 4.0, 8.0)
# A challenger must win by more than the noise of a timing.
MARGIN = 0.98
# Settings change only the order of sums. Two roundings to bfloat16 stay below this.
AGREEMENT = 0.01
# Scales of a usual size: a byte of the nested format, and both bytes of a bfloat16.
SCALE_BYTE, ROW_SCALE_BYTE = 140, 0x3A


@dataclass(frozen=True)
class Workload:
    """A resident layer of random codes. The default has Qwen3-235B's experts."""

    hidden: int = 4096
    intermediate: int = 1536
    experts: int = 32
    top_k: int = 8
    # The trellis, or the nested format's base and residual bits.
    recipe: QuantFormat | tuple[int, int] = TRELLIS

    def tokens(self, load: float) -> int:
        return math.ceil(load * self.experts / self.top_k)


class Tuned(NamedTuple):
    settings: LaunchSettings
    path: Path
    # The layer's seconds in "decode" and "prefill": with the table's settings, then the tuned.
    seconds: dict[str, tuple[float, float]]


class Bench:
    def __init__(self, workload: Workload, device: torch.device | str, timer: Timer) -> None:
        self.workload, self.device, self.timer = workload, device, timer
        experts, hidden = workload.experts, workload.hidden
        shape = LayerShape.uniform(experts, hidden, workload.intermediate, workload.recipe)
        packed = PackedLayer(
            shape, torch.ones(hidden), (), row_tables=shape.format.row_tables(hidden)
        )
        self.layer, self.by_neuron = DeviceLayer.of(device, packed), shape.format.by_neuron
        slot = shape.nbytes // experts
        arena = torch.randint(256, (experts, slot), dtype=torch.uint8, device=device)
        arena[:, : self.layer.constants.scales_in_slot] = (
            ROW_SCALE_BYTE if self.by_neuron else SCALE_BYTE
        )
        self.bases = Store(arena.flatten(), torch.arange(experts, device=device) * slot)
        base_slot = int(shape.slot_bytes[0, 0]) * shape.blocks
        self.residuals = Store(self.bases.arena, self.bases.offsets + base_slot)

    def runner(
        self, settings: LaunchSettings, tokens: int, grouped: bool, work: Work = Work.BASE
    ) -> Callable[[], Tensor]:
        experts, top_k, layer = self.workload.experts, self.workload.top_k, self.layer
        random = torch.Generator().manual_seed(0)
        x = torch.randn(tokens, layer.hidden, generator=random).to(self.device, torch.bfloat16)
        routes, y = Routes.empty(tokens, top_k, self.device), torch.empty_like(x)
        routes.experts.copy_(torch.rand(tokens, experts, generator=random).topk(top_k).indices)
        routes.gates.fill_(1 / top_k)
        routes.blocks.fill_(layer.blocks)
        routes.device_work.fill_(work.value)
        sizes = (tokens, top_k, experts, layer.hidden, layer.blocks)
        scratch = ExpertPass(*sizes, x.dtype, self.device, settings)

        def run() -> Tensor:
            step = scratch.begin(x, layer, routes, grouped=grouped, priced=range(0))
            if work == Work.FULL:
                step.run_full(self.bases, self.residuals)
            else:
                step.run_base(self.bases, self.residuals)
            step.finish(None, y)
            return y

        return run

    def descend(
        self, best: LaunchSettings, choices: Candidates, tokens: int, grouped: bool
    ) -> tuple[LaunchSettings, tuple[float, float]]:
        """Try each choice of each field in turn, and keep what is faster."""
        # With a row for each neuron, a prompt reads every plane.
        work = Work.FULL if grouped and self.by_neuron else Work.BASE
        run = self.runner(best, tokens, grouped, work)
        expected = run().float()
        before = least = self.timer(run)
        for field, values in choices.items():
            for value in [value for value in values if value != getattr(best, field)]:
                settings = replace(best, **{field: value})
                run = self.runner(settings, tokens, grouped, work)
                try:
                    error = (run().float() - expected).norm() / expected.norm()
                except triton.OutOfResources:
                    continue
                if not error < AGREEMENT:
                    raise HybridMoEError(
                        f"The kernels' answer moved by {error:.1%} with {field}={value}, so they "
                        "are not sound on this GPU and Triton. Use the Triton that vLLM pins."
                    )
                if (seconds := self.timer(run)) < least * MARGIN:
                    best, least = settings, seconds
        return best, (before, least)

    def break_even(self, settings: LaunchSettings) -> float:
        """The last load before the grouped form is the faster."""
        last = 0.0
        for load in BREAK_EVEN_LOADS:
            tokens = self.workload.tokens(load)
            decode, grouped = (self.timer(self.runner(settings, tokens, g)) for g in (False, True))
            if grouped < decode:
                break
            last = load
        return last


def time_on_gpu(run: Callable[[], Tensor]) -> float:
    """Median seconds in a CUDA graph, with the L2 cache flushed before each replay."""
    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        run()
    return triton.testing.do_bench(graph.replay, return_mode="median") / 1000


def retune(workload: Workload | None = None) -> Tuned:
    """Tune for the current CUDA device. Every later start on this GPU model uses the result."""
    if INTERPRETED or not torch.cuda.is_available():
        raise HybridMoEError("Tuning needs a CUDA device, and TRITON_INTERPRET unset.")
    bench = Bench(workload or Workload(), "cuda", time_on_gpu)
    settings = table_settings(torch.cuda.get_device_capability())
    choices = ROW_DECODE_CHOICES if bench.by_neuron else DECODE_CHOICES
    settings, decode = bench.descend(settings, choices, 1, grouped=False)
    tokens = bench.workload.tokens(PREFILL_LOAD)
    # With a row for each neuron, down's tile is always a whole group of outputs.
    tilings = [t for t in _GROUPED_TILINGS if t.rows == GROUP or not bench.by_neuron]
    choices = GROUPED_CHOICES | {"grouped_down": tilings}
    settings, prefill = bench.descend(settings, choices, tokens, grouped=True)
    settings = replace(settings, grouped_above=bench.break_even(settings))
    path = store_override(torch.cuda.get_device_name(), settings)
    return Tuned(settings, path, {"decode": decode, "prefill": prefill})
