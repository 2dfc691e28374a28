"""This machine, as a Hardware."""

import os
import shutil
from pathlib import Path

import psutil
import torch

from vllm_hybrid_moe.bench.limits import Limits
from vllm_hybrid_moe.capacity.hardware import GPU_PEAK, NO_GPU, Accelerators, Rates
from vllm_hybrid_moe.machine import total_memory, usable_cores

# More than most CPUs' caches hold.
PROBED_BYTES = 2**30
TRIALS = 3


def crowding() -> str:
    """Empty, unless other programs would spoil a measurement."""
    busy = psutil.cpu_percent(0.2) / 100 * (os.cpu_count() or 1)
    return f"Other programs keep {busy:.1f} cores busy" if busy > usable_cores() / 4 else ""


def cpu_peak() -> Rates:
    limits = Limits(usable_cores(), min(PROBED_BYTES, total_memory() // 8))
    probes = limits.bandwidth, limits.int8_peak
    return Rates(*(max(probe() for _ in range(TRIALS)) for probe in probes))


def gpus() -> Accelerators:
    """Cards that differ all count as the smallest."""
    if not torch.cuda.is_available():
        return NO_GPU
    cards = [torch.cuda.get_device_properties(n) for n in range(torch.cuda.device_count())]
    card = min(cards, key=lambda card: card.total_memory)
    # The clock is in kHz, and data moves on both of its edges.
    bandwidth = 2e3 * card.memory_clock_rate * card.memory_bus_width / 8
    peak = GPU_PEAK._replace(bytes=bandwidth or GPU_PEAK.bytes)
    return Accelerators(len(cards), card.total_memory, peak, (card.major, card.minor))


def nearest_existing(folder: Path) -> Path:
    return next(path for path in (folder.absolute(), *folder.absolute().parents) if path.exists())


def free_disk(folder: Path) -> int:
    return shutil.disk_usage(nearest_existing(folder)).free
