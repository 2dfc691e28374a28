"""What about this machine stops or slows serving, each with its cure."""

import os
import resource
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import PackageNotFoundError, entry_points, version
from pathlib import Path
from platform import python_version
from typing import Any, NamedTuple

import psutil
import torch

from vllm_hybrid_moe import machine
from vllm_hybrid_moe.capacity import probing
from vllm_hybrid_moe.capacity.sizes import GIB, as_sold
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.library import instruction_set, instruction_sets
from vllm_hybrid_moe.native.team import bind_memory
from vllm_hybrid_moe.paths import cache_folder

ROOT = Path("/")
PACKAGES = ("vllm", "torch", "triton", "ray", "transformers", "gguf")
MIN_CAPABILITY = (8, 0)
# A board with every memory channel filled gives each core more than this.
SLOW_BYTES_FOR_EACH_CORE = 1.5e9
# Qwen3-30B, about the smallest model worth offloading, has a pack of 18 GB.
LITTLE_DISK = 20e9
_SLOW_FILE_SYSTEMS = ("nfs", "cifs", "smb", "fuse", "9p", "lustre")


class Finding(NamedTuple):
    name: str
    value: Any
    # Empty if all is well.
    cure: str = ""


def _finding(name: str, value: Any, *cures: tuple[Any, str]) -> Finding:
    return Finding(name, value, " ".join(cure for applies, cure in cures if applies))


def _read(path: str) -> str:
    try:
        return (ROOT / path).read_text().strip()
    except OSError:
        return ""


def software() -> Iterator[Finding]:
    yield Finding("python", python_version())
    for package in PACKAGES:
        try:
            yield Finding(package, version(package))
        except PackageNotFoundError:
            raise HybridMoEError(f"{package} is missing. Install vllm-hybrid-moe again.") from None
    groups = ("vllm.general_plugins", "vllm.platform_plugins")
    plugins = (plugin for group in groups for plugin in entry_points(group=group))
    ours = [plugin.name for plugin in plugins if plugin.module.startswith("vllm_hybrid_moe")]
    allowed = os.environ.get("VLLM_PLUGINS")
    barred = [name for name in ours if allowed is not None and name not in allowed.split(",")]
    yield _finding(
        "plugins",
        [name for name in ours if name not in barred] or "none",
        (not ours, "vLLM cannot find this package. Install it with pip, in vLLM's environment."),
        (barred, f"VLLM_PLUGINS leaves out {','.join(barred)}. Add that, or unset it."),
    )


def _may_bind_memory() -> bool:
    """In a thread of its own, since the binding lasts."""
    with ThreadPoolExecutor(1) as thread:
        return not thread.submit(bind_memory, machine.physical_cores()[0].node).exception()


def processors() -> Iterator[Finding]:
    yield Finding("cpu", machine.cpu_name())
    quota, allowed = machine.cpu_quota(), len(os.sched_getaffinity(0))
    installed = os.cpu_count() or allowed
    yield _finding(
        "cores",
        machine.usable_cores(),
        (
            allowed < installed,
            f"Only {allowed} of {installed} logical CPUs are allowed. To use more, widen `taskset` "
            "or the container's --cpuset-cpus.",
        ),
    )
    yield _finding(
        "cpu_quota",
        quota if quota < float("inf") else "none",
        (
            quota < allowed,
            "The pool starts only as many threads as the quota pays for. Raise --cpus, or limit "
            "the container with --cpuset-cpus instead, which also lets threads keep their cores.",
        ),
    )
    nodes = machine.numa_nodes()
    yield _finding(
        "numa_nodes",
        nodes,
        (
            nodes > 1 and _read("proc/sys/kernel/numa_balancing") not in ("", "0"),
            "The kernel's NUMA balancing interrupts units to sample their pages. Run "
            "`sysctl kernel.numa_balancing=0`.",
        ),
        (
            nodes > 1 and not _may_bind_memory(),
            "Memory cannot be bound to a node. Give the container --cap-add SYS_NICE.",
        ),
    )


def instructions() -> Iterator[Finding]:
    chosen, best = instruction_set(), next(iter(instruction_sets()))
    yield _finding(
        "instruction_set",
        chosen,
        (chosen != best, f"This CPU also runs {best}, which is faster. Unset HYBRID_MOE_ISA."),
        (
            best == "scalar",
            "With no AVX2 or NEON dot products the experts are many times slower. In a virtual "
            "machine, pass the real CPU through (`-cpu host`).",
        ),
    )


def memory() -> Iterator[Finding]:
    limit, installed = machine.total_memory(), psutil.virtual_memory()
    yield _finding(
        "memory_gib",
        limit / GIB,
        (
            limit < 0.95 * installed.total,
            f"The container may use only this much of {as_sold(installed.total)}. Raise --memory.",
        ),
        (
            installed.available < 0.75 * limit,
            f"Only {as_sold(installed.available)} are free, and `auto` counts on all. Stop other "
            "programs, or set `host_budget`.",
        ),
    )
    setting = "sys/kernel/mm/transparent_hugepage/enabled"
    mode = _read(setting).partition("[")[2].partition("]")[0] or "unavailable"
    yield _finding(
        "huge_pages",
        mode,
        (mode == "never", f"Small pages slow reading. As root: `echo madvise > /{setting}`."),
        (mode == "unavailable", "Small pages slow reading. Use a kernel with huge pages."),
    )
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    is_limited = locked != resource.RLIM_INFINITY
    yield _finding(
        "lock_limit_mib",
        locked / 2**20 if is_limited else "unlimited",
        (
            is_limited and locked < GIB and torch.cuda.is_available(),
            "If pinning memory for the GPU fails, run `ulimit -l unlimited`, or give the container "
            "--ulimit memlock=-1.",
        ),
    )


def speed() -> Iterator[Finding]:
    cores, crowding, peak = machine.usable_cores(), probing.crowding(), probing.cpu_peak()
    yield _finding(
        "bandwidth_gb_s",
        peak.bytes / 1e9,
        (
            peak.bytes < SLOW_BYTES_FOR_EACH_CORE * cores,
            f"That is little for {cores} cores, and it sets the pace of decoding. "
            "See with `dmidecode -t memory` that every channel is filled, at its rated speed.",
        ),
    )
    yield _finding(
        "int8_peak_gmac_s",
        peak.macs / 1e9,
        (
            crowding,
            f"{crowding}, so both figures are low, and a layer waits for its slowest thread. Stop "
            "them, or lower `threads`.",
        ),
    )


def cache() -> Iterator[Finding]:
    folder = probing.nearest_existing(cache_folder()).resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    kind = max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype if mounts else ""
    move = "Point HYBRID_MOE_CACHE at a local disk."
    yield _finding(
        "cache",
        str(cache_folder()),
        (
            not (folder.is_dir() and os.access(folder, os.W_OK)),
            f"Nothing new can be converted, since this is no folder that you may write to. {move}",
        ),
        (kind in ("tmpfs", "ramfs"), f"It is in RAM ({kind}), and is lost at a restart. {move}"),
        (kind.startswith(_SLOW_FILE_SYSTEMS), f"Loading from {kind} is slow. {move}"),
    )
    free = probing.free_disk(folder)
    yield _finding(
        "cache_free_gb",
        free / 1e9,
        (free < LITTLE_DISK, "Most packs need more. See `hybrid-moe cache`, or move the cache."),
    )


def _gpu(index: int) -> Finding:
    gpu: Any = torch.cuda.get_device_properties(index)  # its stub lacks the PCI address
    address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    lanes, most = (
        _read(f"sys/bus/pci/devices/{address}/{n}_link_width") for n in ("current", "max")
    )
    free, total = torch.cuda.mem_get_info(index)
    return _finding(
        f"gpu_{index}",
        f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {as_sold(gpu.total_memory)})",
        (
            (gpu.major, gpu.minor) < MIN_CAPABILITY,
            "The kernels need compute capability 8.0. Hide this card with CUDA_VISIBLE_DEVICES.",
        ),
        (
            lanes != most,
            f"It has {lanes} of its {most} PCIe lanes, which slows long prompts. Try another slot.",
        ),
        (
            total - free > 2 * GIB,
            f"Only {as_sold(free)} are free. Stop the programs that `nvidia-smi` lists.",
        ),
    )


def gpus(unreachable: list[str]) -> Iterator[Finding]:
    """`unreachable` has the PCI addresses of NVIDIA GPUs, if torch finds none."""
    # NVML counts a card whose driver is too old for CUDA.
    count = 0 if unreachable else torch.cuda.device_count()
    yield _finding(
        "gpus",
        count or "none",
        (
            unreachable,
            f"torch cannot reach the NVIDIA GPU at PCI {', '.join(unreachable)}. Check the driver "
            "with `nvidia-smi`; in a container, pass `--gpus all`.",
        ),
    )
    yield from map(_gpu, range(count))
