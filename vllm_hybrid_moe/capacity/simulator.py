"""Replaying routing through the cache's policy and the placement code, on a described machine."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import torch

from vllm_hybrid_moe.capacity.hardware import Hardware, Split
from vllm_hybrid_moe.capacity.layer_time import Device, layer_seconds
from vllm_hybrid_moe.capacity.model import HALF, Model
from vllm_hybrid_moe.capacity.trace import Trace
from vllm_hybrid_moe.layout import TokenFlag
from vllm_hybrid_moe.native.unit import Shard
from vllm_hybrid_moe.pack.layer import LayerShape, Plane, bits_for_each_weight
from vllm_hybrid_moe.routing.admission import RecentUse
from vllm_hybrid_moe.routing.placement import Demand, break_even
from vllm_hybrid_moe.routing.plan import Rule, make_plan

# Of a decoding request, in tokens.
CONTEXT = 1024
# The cache follows all of a run's steps, and every so many are timed.
DECODE_STEPS, TIMED_EVERY = 256, 16
# Measured with no GPU: vLLM's Python in a step, and attention's rate beside the int8 kernels'.
CPU_STEP_SECONDS, CPU_ATTENTION_SHARE = 2.7e-3, 0.2
# Assumed for a GPU: a layer's small kernels and its hand-off, and an all-reduce over PCIe.
GPU_LAYER_SECONDS, ALL_REDUCE_SECONDS = 100e-6, 30e-6
# Measured on Granite at the default price, scales aside. Selection itself is not simulated.
DECODING_BITS = 2.8


def _chosen_share(shape: LayerShape) -> float:
    base, residual = (bits_for_each_weight([shape], p) for p in (Plane.BASE, Plane.RESIDUAL))
    always = base * (1 - 1 / (shape.activation_spec.input_matrices + 1))
    return min((DECODING_BITS - always) / (base + residual - always), 1)


class Speed(NamedTuple):
    tokens_per_second: float
    # The share of the pairs whose base was on a GPU.
    hit_rate: float


@dataclass(frozen=True)
class Simulator:
    """The trace may have fewer layers than the model. `shapes` and `rules` are those layers'."""

    model: Model
    hardware: Hardware
    split: Split
    trace: Trace
    shapes: Sequence[LayerShape]
    rules: Sequence[Rule]
    # Of the bases on the GPUs, and of the pack in RAM.
    cached_share: float
    held_share: float
    # The longest step, and the shortest that streams, if that is not left to the costs.
    batch: int
    stream_from: float | Literal["auto", "never"] = "auto"
    # For each weight of the dense layers, with no GPU.
    host_weight_bytes: int = 1

    def decode(self, requests: int) -> Speed:
        """Each request reads the trace from a place of its own."""
        tokens = len(self.trace.experts)
        starts, resident = np.arange(requests) * tokens // requests, self._first_resident()
        recent, timed, hits = RecentUse(self._base_bytes, self.model.family.top_k), [], []
        for step in range(DECODE_STEPS):
            rows = (starts + step) % tokens
            if step % TIMED_EVERY == TIMED_EVERY - 1:
                timed.append(self._experts_seconds(rows, TokenFlag.DECODE, resident))
            uses = self._uses(rows)
            hits.append(uses[resident].sum() / uses.sum())
            if 0 < self.cached_share < 1:
                # A swap takes effect at once here, and a few steps later in a server.
                recent.note(uses)
                incoming, outgoing = recent.swaps(resident)
                resident.flat[incoming], resident.flat[outgoing] = True, False
        seconds = np.mean(timed) + self._dense_seconds(requests, requests, CONTEXT)
        return Speed(requests / float(seconds), float(np.mean(hits)))

    def prefill(self, tokens: int) -> Speed:
        """One prompt, in as many steps as it takes."""
        rows, resident = np.arange(tokens) % len(self.trace.experts), self._first_resident()
        seconds, uses = 0.0, self._uses(rows)
        for first in range(0, tokens, self.batch):
            step = rows[first : first + self.batch]
            seconds += self._experts_seconds(step, TokenFlag(0), resident)
            seconds += self._dense_seconds(len(step), 1, first + len(step) // 2)
        return Speed(tokens / seconds, float(uses[resident].sum() / uses.sum()))

    @cached_property
    def _base_bytes(self) -> np.ndarray:
        return np.stack([shape.read_bytes[0] * shape.blocks for shape in self.shapes])

    def _first_resident(self) -> np.ndarray:
        sizes = self._base_bytes
        resident = np.zeros(sizes.shape, bool)
        resident.flat[first_residents(sizes, round(self.cached_share * sizes.sum()))] = True
        return resident

    def _uses(self, rows: np.ndarray) -> np.ndarray:
        layers, experts = self._base_bytes.shape
        entries = self.trace.experts[rows] + np.arange(layers)[:, None] * experts
        return np.bincount(entries.ravel(), minlength=layers * experts).reshape(layers, experts)

    @cached_property
    def device(self) -> Device | None:
        if not self.hardware.gpus.number:
            return None
        shape, stream_from = self.shapes[0], self.stream_from
        if stream_from == "auto":
            size = shape.nbytes / shape.experts / self.split.tensor
            costs = self.hardware.costs(shape, self.split)
            stream_from = break_even(costs, shape.experts, self.model.family.top_k, size)
        if stream_from == "never" or stream_from > self.batch:
            stream_from = math.inf
        return Device(self.hardware.gpus.rates, self.hardware.link, stream_from)

    def _experts_seconds(self, rows: np.ndarray, flag: TokenFlag, resident: np.ndarray) -> float:
        """Tensor-parallel ranks work at once, and the first stands for all. Stages take turns."""
        flags = torch.full((len(rows),), flag.value, dtype=torch.uint8)
        shard, hardware, seconds = Shard(0, self.split.tensor), self.hardware, 0.0
        for layer, (shape, rule) in enumerate(zip(self.shapes, self.rules, strict=True)):
            routing = (torch.from_numpy(field[rows, layer]) for field in self.trace)
            plan = make_plan(next(routing), next(routing), flags, rule, shape.blocks)
            experts, _, critical, blocks, prices = (field.numpy() for field in plan)
            chosen = _chosen_share(shape) if prices.any() else 1
            demand = Demand(shape, experts, critical, blocks, shard, chosen)
            costs = hardware.costs(shape, self.split)
            # A miss is read while the rest is computed.
            missed = demand.missing_bytes(resident[layer]).sum() * (1 - self.held_share)
            reading = missed * self.split.tensor / hardware.disk
            seconds += max(layer_seconds(demand, resident[layer], costs, self.device), reading)
        return seconds * len(self.model.family.layers) / len(self.shapes)

    def _dense_seconds(self, tokens: int, requests: int, context: int) -> float:
        """All but the routed experts, in a step. Only a request's last token meets the head."""
        model, dense, tensor = self.model, self.model.dense, self.split.tensor
        head, depth, gpus = dense.head or dense.embedding, model.family.depth, self.hardware.gpus
        macs = (tokens * dense.body + requests * head) / tensor
        kv = requests * model.attention.values(context, tensor, gpus.number > 0) * HALF
        attending = tokens * model.attention.macs(context) / tensor
        if not gpus.number:
            rates, size = self.hardware.cpu_rates(self.split), dense.multiplied / tensor
            linear = rates.seconds(size * self.host_weight_bytes, macs)
            return linear + rates.seconds(kv, attending / CPU_ATTENTION_SHARE) + CPU_STEP_SECONDS
        linear = gpus.rates.seconds((dense.body_bytes + head * HALF) / tensor, macs)
        reduced = 2 * (tensor - 1) / tensor * tokens * model.family.hidden * HALF
        reducing = 2 * (ALL_REDUCE_SECONDS + reduced / self.hardware.link) * (tensor > 1)
        return linear + gpus.rates.seconds(kv, attending) + depth * (GPU_LAYER_SECONDS + reducing)
