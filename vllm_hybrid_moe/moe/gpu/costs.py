"""Measuring link, pool and device, at start-up, on one of the model's own layers."""

import time
from collections.abc import Callable
from itertools import cycle

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.layout import Work
from vllm_hybrid_moe.moe.gpu.interface import Device
from vllm_hybrid_moe.moe.gpu.slots import SlotLayout
from vllm_hybrid_moe.moe.gpu.streaming import GpuStreamer
from vllm_hybrid_moe.pool.base import Pool
from vllm_hybrid_moe.routing.placement import Costs
from vllm_hybrid_moe.routing.plan import Plan
from vllm_hybrid_moe.triton_kernels.operands import Routes, Store

TRIALS = 5
# Enough for one expert that the pool is bound by its arithmetic.
FEW_TOKENS, BUSY_TOKENS = 8, 64
WAVES_IN_A_TRIAL = 4
# On a tiny layer, noise could otherwise leave nothing once the empty round is taken off.
MIN_WORKING_SHARE = 0.1


def _median_seconds(trial: Callable[[], float], idle: float = 0.0) -> float:
    """For each unit of work, which `trial` counts, beyond the time that it takes with none."""
    rates = []
    for _ in range(TRIALS):
        start = time.perf_counter()
        work = trial()
        seconds = time.perf_counter() - start
        rates.append(max(seconds - idle, seconds * MIN_WORKING_SHARE) / work)
    return float(np.median(rates))


def measure_link(streamer: GpuStreamer, layout: SlotLayout, experts: np.ndarray) -> float:
    """Seconds for a byte of these experts, any staging included."""
    turns, lacking = cycle(experts.tolist()), np.ones(layout.sizes.shape, bool)
    in_a_wave = min(len(experts), streamer.wave_bytes // int(layout.sizes.sum(0).max()))

    def send_waves() -> float:
        before = streamer.sent_bytes
        for _ in range(WAVES_IN_A_TRIAL):
            (wave,) = streamer.plan_waves(layout, np.fromiter(turns, int, in_a_wave), lacking)
            streamer.send(layout, wave)
        wave.buffer.arrived.synchronize()
        return streamer.sent_bytes - before

    return _median_seconds(send_waves)


def measure_pool(
    pool: Pool, index: int, layout: SlotLayout, experts: np.ndarray, link_byte: float
) -> Costs:
    """Through the channel, so that a unit on another machine counts with its network."""
    shape, channel = layout.layer.shape, pool.channel.shape
    sizes, turns, top_k = layout.sizes.sum(0), cycle(experts.tolist()), channel.top_k
    x = torch.ones(BUSY_TOKENS, shape.hidden, dtype=torch.float32, device="cpu")

    def run(tokens: int, blocks: int = shape.blocks) -> np.ndarray:
        # In turn, so that the CPU's cache holds none of them.
        chosen = np.fromiter(turns, int, top_k)
        fields = chosen, np.ones(top_k), np.ones(top_k, bool), np.full(top_k, blocks)
        plan = Plan.unpriced(*(torch.from_numpy(field).expand(tokens, -1) for field in fields))
        pool.run(index, x[:tokens], plan)
        return chosen

    def empty_round(tokens: int) -> float:
        return _median_seconds(lambda: len(run(tokens, blocks=0)) / top_k)

    def for_a_byte(tokens: int) -> float:
        idle = pool_round + (tokens - 1) * pool_token
        return _median_seconds(lambda: sizes[run(tokens)].sum(), idle)

    pool_round = empty_round(1)
    pool_token = max(empty_round(BUSY_TOKENS) - pool_round, 0) / (BUSY_TOKENS - 1)
    lone, few, busy = map(for_a_byte, (1, FEW_TOKENS, BUSY_TOKENS))
    # The line through the last two starts at the time to unpack.
    slope = (busy - few) / (BUSY_TOKENS - FEW_TOKENS)
    unpacking = float(np.clip(few - slope * FEW_TOKENS, 0, min(lone, busy / 2)))
    pool_pair = (busy - unpacking) / BUSY_TOKENS * float(sizes.mean())
    return Costs(link_byte, lone, pool_pair, unpacking, pool_token, pool_round, units=channel.units)


def measure_device(
    device: Device, layout: SlotLayout, routes: Routes, work: Work, run: Callable[[Store], None]
) -> float:
    """Seconds for a pair. `run` queues that work for `routes`, which this overwrites."""

    def zeros(size: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros(size, dtype=dtype, device=device.place)

    # No expert is on the device yet, and the time does not depend on the weights.
    experts, pairs = layout.layer.shape.experts, routes.experts.numel()
    size = int(layout.sizes.max())
    store = Store(zeros(size, torch.uint8), zeros(experts, torch.int64))
    spread = torch.arange(pairs, device=device.place).view_as(routes.experts) % experts
    routes.experts.copy_(spread)
    routes.gates.fill_(1)
    routes.blocks.fill_(layout.blocks)
    routes.prices.zero_()
    routes.device_work.fill_(work.value)

    def run_pairs() -> float:
        run(store)
        device.record_event().synchronize()
        return pairs

    return _median_seconds(run_pairs)
