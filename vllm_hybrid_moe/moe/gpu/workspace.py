"""What the layers of one model share on a device."""

import math
from typing import Literal, NamedTuple

import numpy as np
import torch

from vllm_hybrid_moe.moe.gpu.cache import ExpertCache
from vllm_hybrid_moe.moe.gpu.costs import measure_link, measure_pool
from vllm_hybrid_moe.moe.gpu.interface import Device
from vllm_hybrid_moe.moe.gpu.slots import Gatherer, slot_layouts
from vllm_hybrid_moe.moe.gpu.streaming import GpuStreamer
from vllm_hybrid_moe.native.channel import raise_unless_open
from vllm_hybrid_moe.native.disk import Disk
from vllm_hybrid_moe.native.unit import WHOLE, Shard, Waiting
from vllm_hybrid_moe.pool.base import FOR_CPU, FOR_GPU, Pool
from vllm_hybrid_moe.routing.placement import Costs, break_even
from vllm_hybrid_moe.triton_kernels.operands import Routes


class DeviceSpec(NamedTuple):
    """Where the model's other layers run, and the largest step that they take."""

    device: Device
    max_num_tokens: int
    dtype: torch.dtype

    @property
    def is_emulated(self) -> bool:
        return self.device.place.type == "cpu"

    @property
    def waiting(self) -> Waiting:
        return FOR_CPU if self.is_emulated else FOR_GPU


class Workspace:
    """No buffer in it moves once the cache is reserved. One layer uses it at a time."""

    def __init__(
        self,
        device_spec: DeviceSpec,
        pool: Pool,
        stream_from: Literal["auto", "never"] | int = "auto",
        shard: Shard = WHOLE,
        disk: Disk | None = None,
    ) -> None:
        """`pool` must have threads of its own, and hold the blocks of `shard`.

        With a `disk`, what goes to the device is read from there and not from memory.
        """
        device, channel = device_spec.device, pool.channel
        self.device_spec, self.device, self.pool, self.shard = device_spec, device, pool, shard
        self.layouts = slot_layouts(pool.layers, shard, disk)
        self.handoff = device.connect(channel)
        self.pool_x, self.partial, self.pool_y = map(
            torch.from_numpy, (channel.x, channel.partial, channel.y)
        )
        # The pool has no use for the last field, and the router does not write it.
        plan = channel.experts, channel.gates, channel.blocks, channel.prices, channel.work
        self.sent = Routes(*map(torch.from_numpy, (*plan, channel.work)))

        gatherer, top_k = Gatherer(pool.threads, channel), channel.shape.top_k
        self.cache = ExpertCache(device, self.layouts, top_k, gatherer)
        self.streamer: GpuStreamer | None = None
        self.stream_from, self.costs = math.inf, Costs(math.inf, 0, 0)
        # Moving weights from RAM to RAM never pays.
        if stream_from != "never" and (stream_from != "auto" or not device_spec.is_emulated):
            self._prepare_streaming(gatherer, stream_from)

        self.round_tokens = min(device_spec.max_num_tokens, channel.shape.max_num_tokens)
        tokens = device_spec.max_num_tokens if self.streamer else self.round_tokens
        layout = next(iter(self.layouts.values()))
        shape = layout.layer.shape
        self.routes = Routes.empty(tokens, top_k, device.place)
        self.scratch = device.kernels.expert_pass(
            tokens,
            top_k,
            shape.experts,
            shape.hidden,
            layout.blocks,
            device_spec.dtype,
            device.place,
        )

    def _prepare_streaming(self, gatherer: Gatherer, stream_from: Literal["auto"] | int) -> None:
        (device, max_num_tokens, dtype), pool = self.device_spec, self.pool
        layouts = list(self.layouts.values())
        streamer = GpuStreamer(device, pool, layouts, gatherer, max_num_tokens, dtype)
        index = next(iter(self.layouts))
        self.costs = measure_pool(pool, index, layouts[0], measure_link(streamer, layouts[0]))
        if stream_from == "auto":
            sizes = np.stack([layout.base_bytes + layout.residual_bytes for layout in layouts])
            top_k = pool.channel.shape.top_k
            stream_from = break_even(self.costs, sizes.shape[1], top_k, float(sizes.mean()))
        if stream_from <= max_num_tokens:
            self.streamer, self.stream_from = streamer, stream_from

    def before_step(self) -> None:
        """All the CPU's work for a step, which a replayed graph does not do. It never waits."""
        self.check()
        self.pool.channel.wake()
        self.cache.between_steps()

    def check(self) -> None:
        """Call once the device has finished a step, before anything uses its result."""
        raise_unless_open(self.pool.channel.status())

    def summary(self) -> str:
        share = self.cache.nbytes / self.cache.whole_bytes
        streaming = f"streaming from {self.stream_from} tokens" if self.streamer else "no streaming"
        return (
            f"{share:.0%} of the bases on {self.device.name}, {self.device.kernels.name} kernels, "
            f"hand-off by {self.handoff.kind}, {streaming}"
        )
