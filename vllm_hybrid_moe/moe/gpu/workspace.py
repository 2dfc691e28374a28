"""What the layers of one model share on a device."""

import math
from collections.abc import Callable, Mapping
from typing import Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.moe.gpu.cache import ExpertCache
from vllm_hybrid_moe.moe.gpu.costs import measure_link, measure_pool
from vllm_hybrid_moe.moe.gpu.interface import Device
from vllm_hybrid_moe.moe.gpu.link import Link
from vllm_hybrid_moe.moe.gpu.slots import slot_layouts
from vllm_hybrid_moe.moe.gpu.streaming import GpuStreamer
from vllm_hybrid_moe.native.channel import raise_unless_open
from vllm_hybrid_moe.native.disk import Disk
from vllm_hybrid_moe.native.unit import WHOLE, Shard, Waiting
from vllm_hybrid_moe.pack.layer import by_layer
from vllm_hybrid_moe.pool.base import FOR_CPU, FOR_GPU, Pool
from vllm_hybrid_moe.routing.admission import RecentUse, Tiers
from vllm_hybrid_moe.routing.placement import Costs, break_even
from vllm_hybrid_moe.routing.plan import Rule
from vllm_hybrid_moe.triton_kernels.operands import Routes, Store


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


class Outlook(NamedTuple):
    """What is known of the experts before any token. Both arrays are [layer, expert]."""

    shares: np.ndarray  # of a layer's pairs, in any unit
    for_good: np.ndarray  # bool: RAM has no room for them
    # Told which of those the device has taken.
    leave_ram: Callable[[np.ndarray], None] = lambda _: None


class Workspace:
    """No buffer in it ever moves. One layer uses it at a time."""

    def __init__(
        self,
        device_spec: DeviceSpec,
        pool: Pool,
        rules: Mapping[int, Rule],
        stream_from: Literal["auto", "never"] | int = "auto",
        shard: Shard = WHOLE,
        disk: Disk | None = None,
        outlook: Outlook | None = None,
    ) -> None:
        """`pool` must have threads of its own, and hold the blocks of `shard`.

        With a `disk`, what goes to the device is read from there and not from memory.
        """
        device, channel, top_k = device_spec.device, pool.channel, pool.channel.shape.top_k
        self.device_spec, self.device, self.pool, self.shard = device_spec, device, pool, shard
        self.rules, self.layouts = rules, slot_layouts(pool.layers, shard, disk)
        self.handoff = device.connect(channel)
        self.hands_off, self.is_in_a_graph = True, False
        self.pool_x, self.partial, self.pool_y = map(
            torch.from_numpy, (channel.x, channel.partial, channel.y)
        )
        # The pool has no use for the last field, and the router does not write it.
        plan = channel.experts, channel.gates, channel.blocks, channel.prices, channel.work
        self.sent = Routes(*map(torch.from_numpy, (*plan, channel.work)))

        layouts = list(self.layouts.values())
        shape, blocks = layouts[0].layer.shape, layouts[0].blocks
        shapes = [layout.layer.shape for layout in layouts]
        exists = by_layer([np.ones(own.experts, bool) for own in shapes])
        shares, self.for_good, self._leave_ram = outlook or Outlook(exists, np.zeros_like(exists))
        in_ram = exists & ~self.for_good
        self.link = Link(device, pool.threads, channel)
        if not disk and pool.is_all_in_ram:
            self.link.register(layouts, in_ram)
        tiers = (
            Tiers.of(own.layer.shape, rules[n], top_k, blocks) for n, own in self.layouts.items()
        )
        recent = RecentUse(shares, top_k, exists)
        self.cache = ExpertCache(device, self.link, self.layouts, Tiers.stacked(tiers), recent)
        self.streamer: GpuStreamer | None = None
        self.stream_from, self.costs = math.inf, Costs(math.inf, 0, 0)
        # Moving weights from RAM to RAM never pays.
        pays = stream_from != "auto" or not device_spec.is_emulated
        if stream_from != "never" and pays and in_ram.any():
            self._prepare_streaming(stream_from, in_ram)

        self.round_tokens = min(device_spec.max_num_tokens, channel.shape.max_num_tokens)
        tokens = device_spec.max_num_tokens if self.streamer else self.round_tokens
        self.routes = Routes.empty(tokens, top_k, device.place)
        sizes = tokens, top_k, exists.shape[1], shape.hidden, blocks
        selects = any(own.format.by_neuron for own in shapes)
        self.scratch = device.kernels.expert_pass(
            *sizes, device_spec.dtype, device.place, selects=selects
        )
        self._nowhere = torch.empty(0, dtype=torch.uint8, device=device.place)

    def _prepare_streaming(self, stream_from: Literal["auto"] | int, in_ram: np.ndarray) -> None:
        (device, max_num_tokens, dtype), pool = self.device_spec, self.pool
        streamer = GpuStreamer(
            device, self.link, pool, self.cache, self.layouts, max_num_tokens, dtype
        )
        row = in_ram.sum(1).argmax()
        (index, layout), own = list(self.layouts.items())[row], np.flatnonzero(in_ram[row])
        self.costs = measure_pool(pool, index, layout, own, measure_link(streamer, layout, own))
        if stream_from == "auto":
            sizes = np.concatenate([layout.sizes.sum(0) for layout in self.layouts.values()])
            top_k = pool.channel.shape.top_k
            stream_from = break_even(self.costs, in_ram.shape[1], top_k, float(sizes.mean()))
        if stream_from <= max_num_tokens:
            self.streamer, self.stream_from = streamer, stream_from

    def reserve(self, budget: int) -> None:
        """Give the cache at most so many bytes. Only once, and with the device idle."""
        self._leave_ram(self.cache.reserve(budget, self.for_good))
        if (self.cache.shares_held == 1).all() and not self.is_in_a_graph:
            self.hands_off, self.streamer, self.stream_from = False, None, math.inf
            self.round_tokens = len(self.routes.experts)
            self.link.unregister()

    def stores(self, table: Tensor) -> tuple[Store, Store]:
        """From addresses [base or residual slot, experts]."""
        return Store(self._nowhere, table[0]), Store(self._nowhere, table[1])

    def post(self, layer: int, tokens: int) -> None:
        self.is_in_a_graph |= self.device.is_capturing()
        self.handoff.post(layer, tokens)

    def before_step(self) -> None:
        """All the CPU's work for a step, which a replayed graph does not do. It never waits."""
        self.check()
        if self.hands_off:
            self.pool.channel.wake()
        if self.streamer:
            self.streamer.forget()
        self.cache.between_steps()

    def check(self) -> None:
        """Call once the device has finished a step, before anything uses its result."""
        raise_unless_open(self.pool.channel.status())

    def summary(self) -> str:
        bases, whole = self.cache.shares_held
        on_device = f"{self.device.name} with {self.device.kernels.name} kernels"
        if not self.hands_off:
            return f"every expert on {on_device}"
        how = "in place" if self.link.is_direct else "staged"
        streaming = f"streaming {how} from {self.stream_from} tokens"
        return (
            f"{whole:.0%} of the experts whole and {bases - whole:.0%} as bases on {on_device}, "
            f"hand-off by {self.handoff.kind}, {streaming if self.streamer else 'no streaming'}"
        )
