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
from vllm_hybrid_moe.pack.layer import LayerShape
from vllm_hybrid_moe.routing.admission import RecentUse, Tiers
from vllm_hybrid_moe.routing.cache_policy import CachePolicy, likeliest
from vllm_hybrid_moe.routing.placement import Demand, break_even
from vllm_hybrid_moe.routing.plan import Rule, make_plan
from vllm_hybrid_moe.routing.usage import DECODING_BITS, chosen_share

# Of a decoding request, in tokens, where none is asked for.
CONTEXT = 1024
# The cache follows all of a run's steps, and every so many are timed.
DECODE_STEPS, TIMED_EVERY = 256, 16
TIMED_STEPS = 4
# Measured with no GPU: vLLM's Python in a step, and attention's rate beside the int8 kernels'.
CPU_STEP_SECONDS, CPU_ATTENTION_SHARE = 2.7e-3, 0.2
# Assumed for a GPU: a layer's small kernels and its hand-off, and an all-reduce over PCIe.
GPU_LAYER_SECONDS, ALL_REDUCE_SECONDS = 100e-6, 30e-6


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
    # Of the pack: on the GPUs, and in RAM.
    cached_share: float
    held_share: float
    # The longest step, and the shortest that streams, if that is not left to the costs.
    batch: int
    stream_from: float | Literal["auto", "never"] = "auto"
    # For each weight of the dense layers, with no GPU.
    host_weight_bytes: int = 1
    # For each weight of a pair with a price, scales aside. Selection itself is not simulated.
    read_bits: float = DECODING_BITS
    # The flag of the setting `quality`.
    level: int = 0

    def decode(self, requests: int, context: int = CONTEXT) -> Speed:
        """Each request reads the trace from a place of its own."""
        tokens = len(self.trace.experts)
        starts, policy = np.arange(requests) * tokens // requests, self._filled_cache()
        timed, hits = [], []
        for step in range(DECODE_STEPS):
            rows, held = (starts + step) % tokens, self._held(policy)
            if step % TIMED_EVERY == TIMED_EVERY - 1:
                timed.append(self._experts_seconds(rows, TokenFlag.DECODE, held))
            uses = self._uses(rows)
            hits.append(uses[held[0]].sum() / uses.sum())
            if 0 < self.cached_share < 1:
                # A swap takes effect at once here, and a few steps later in a server.
                policy.recent.note(uses)
                policy.turn()
        seconds = np.mean(timed) + self.dense_seconds(requests, requests, context)
        return Speed(requests / float(seconds), float(np.mean(hits)))

    def prefill(self, tokens: int) -> Speed:
        """One prompt, in as many steps as it takes."""
        rows, held = np.arange(tokens) % len(self.trace.experts), self._held(self._filled_cache())
        seconds, uses, starts = 0.0, self._uses(rows), range(0, tokens, self.batch)
        # A step's time grows evenly with its place, so the middle one of a run stands for it.
        runs = [run.tolist() for run in np.array_split(starts[:-1], TIMED_STEPS) if len(run)]
        for run in [*runs, starts[-1:]]:
            first = run[len(run) // 2]
            step = rows[first : first + self.batch]
            dense = self.dense_seconds(len(step), 1, first + len(step) // 2)
            before = dense / self.model.family.depth
            seconds += len(run) * (dense + self._experts_seconds(step, TokenFlag(0), held, before))
        return Speed(tokens / seconds, float(uses[held[0]].sum() / uses.sum()))

    @cached_property
    def _tiers(self) -> Tiers:
        layers, top_k = zip(self.shapes, self.rules, strict=True), self.model.family.top_k
        return Tiers.stacked(Tiers.of(shape, rule, top_k, shape.blocks) for shape, rule in layers)

    @cached_property
    def _for_good(self) -> np.ndarray:
        """bool [layer, expert]: on the device, since RAM has no room for them."""
        sizes, pack = self._tiers.sizes.sum(0), sum(shape.nbytes for shape in self.shapes)
        share = min(self.cached_share, 1 - self.held_share) * (sizes.sum() == pack)
        return likeliest(np.ones(sizes.shape), sizes, share * pack)

    def _filled_cache(self) -> CachePolicy:
        sizes, savings, _ = self._tiers
        budget = self.cached_share * sum(shape.nbytes for shape in self.shapes)
        budget -= (sizes * self._for_good).sum()
        recent = RecentUse(np.ones(sizes.shape[1:]), self.model.family.top_k)
        policy = CachePolicy(sizes * ~self._for_good, savings, round(budget), recent)
        policy.fill()
        return policy

    def _held(self, policy: CachePolicy) -> np.ndarray:
        """bool [slot, layer, expert]"""
        base, residual = policy.held | self._for_good
        return np.stack([base, base & (residual | self._tiers.is_joined)])

    def _uses(self, rows: np.ndarray) -> np.ndarray:
        layers, experts = self._for_good.shape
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

    def _experts_seconds(
        self, rows: np.ndarray, flag: TokenFlag, held: np.ndarray, before: float = 0.0
    ) -> float:
        """Tensor-parallel ranks work at once, and the first stands for all. Stages take turns."""
        flags = torch.full((len(rows),), flag.value | self.level, dtype=torch.uint8)
        shard, hardware, seconds = Shard(0, self.split.tensor), self.hardware, 0.0
        on_disk = max(0, 1 - self.held_share / max(1 - self._for_good.mean(), 1e-9))
        for layer, (shape, rule) in enumerate(zip(self.shapes, self.rules, strict=True)):
            routing = (torch.from_numpy(field[rows, layer]) for field in self.trace)
            plan = make_plan(next(routing), next(routing), flags, rule, shape.blocks)
            experts, _, critical, blocks, prices = (field.numpy() for field in plan)
            chosen = chosen_share(shape, self.read_bits) if prices.any() else 1
            demand = Demand(shape, experts, critical, blocks, shard, chosen)
            costs = hardware.costs(shape, self.split)
            # A miss is read while the rest is computed.
            missed = demand.missing_bytes(own := held[:, layer]).sum() * on_disk
            reading = missed * self.split.tensor / hardware.disk
            seconds += max(layer_seconds(demand, own, costs, self.device, before), reading)
        return seconds * self.model.served_layers / len(self.shapes)

    def dense_seconds(self, tokens: int, requests: int, context: int) -> float:
        """All but the routed experts, in a step. Only a request's last token meets the head."""
        model, dense, tensor = self.model, self.model.dense, self.split.tensor
        head, depth, gpus = dense.output, model.family.depth, self.hardware.gpus
        macs = (tokens * dense.body.weights + requests * head.weights) / tensor
        kv = requests * model.attention.read_bytes(context, tensor)
        attending = tokens * model.attention.macs(context) / tensor
        if not gpus.number:
            rates, size = self.hardware.cpu_rates(self.split), dense.multiplied / tensor
            linear = rates.seconds(size * self.host_weight_bytes, macs)
            return linear + rates.seconds(kv, attending / CPU_ATTENTION_SHARE) + CPU_STEP_SECONDS
        linear = gpus.rates.seconds((dense.body.nbytes + head.nbytes) / tensor, macs)
        reduced = 2 * (tensor - 1) / tensor * tokens * model.hidden * HALF
        reducing = 2 * (ALL_REDUCE_SECONDS + reduced / self.hardware.link) * (tensor > 1)
        return linear + gpus.rates.seconds(kv, attending) + depth * (GPU_LAYER_SECONDS + reducing)
