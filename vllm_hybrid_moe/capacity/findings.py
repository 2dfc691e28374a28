"""What about this machine stops or slows serving, each with its cure."""

import os
import resource
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import PackageNotFoundError, entry_points, version
from pathlib import Path
from platform import python_version
from typing import Any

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


class Findings:
    def __init__(self) -> None:
        self.facts: dict[str, Any] = {}
        # By the name of the fact. One with which all is well has none.
        self.cures: dict[str, str] = {}

    def note(self, name: str, value: Any) -> None:
        self.facts[name] = value

    def advise(self, cure: str) -> None:
        """On the fact that was noted last."""
        name = list(self.facts)[-1]
        self.cures[name] = f"{self.cures[name]} {cure}" if name in self.cures else cure


def _read(path: str) -> str:
    try:
        return (ROOT / path).read_text().strip()
    except OSError:
        return ""


def software(found: Findings) -> None:
    found.note("python", python_version())
    for package in PACKAGES:
        try:
            found.note(package, version(package))
        except PackageNotFoundError:
            raise HybridMoEError(f"{package} is missing. Install vllm-hybrid-moe again.") from None
    groups = ("vllm.general_plugins", "vllm.platform_plugins")
    plugins = (plugin for group in groups for plugin in entry_points(group=group))
    ours = [plugin.name for plugin in plugins if plugin.module.startswith("vllm_hybrid_moe")]
    allowed = os.environ.get("VLLM_PLUGINS")
    barred = [name for name in ours if allowed is not None and name not in allowed.split(",")]
    found.note("plugins", [name for name in ours if name not in barred] or "none")
    if not ours:
        found.advise("vLLM cannot find this package. Install it with pip, in vLLM's environment.")
    if barred:
        found.advise(f"VLLM_PLUGINS leaves out {','.join(barred)}. Add that, or unset it.")


def _may_bind_memory() -> bool:
    """In a thread of its own, since the binding lasts."""
    with ThreadPoolExecutor(1) as thread:
        return not thread.submit(bind_memory, machine.physical_cores()[0].node).exception()


def processors(found: Findings) -> None:
    found.note("cpu", machine.cpu_name())
    quota, allowed = machine.cpu_quota(), len(os.sched_getaffinity(0))
    installed = os.cpu_count() or allowed
    found.note("cores", machine.usable_cores())
    if allowed < installed:
        found.advise(
            f"Only {allowed} of {installed} logical CPUs are allowed. To use more, widen `taskset` "
            "or the container's --cpuset-cpus."
        )
    found.note("cpu_quota", quota if quota < float("inf") else "none")
    if quota < allowed:
        found.advise(
            "The pool starts only as many threads as the quota pays for. Raise --cpus, or limit "
            "the container with --cpuset-cpus instead, which also lets threads keep their cores."
        )
    nodes = machine.numa_nodes()
    found.note("numa_nodes", nodes)
    if nodes > 1 and _read("proc/sys/kernel/numa_balancing") not in ("", "0"):
        found.advise(
            "The kernel's NUMA balancing interrupts units to sample their pages. Run "
            "`sysctl kernel.numa_balancing=0`."
        )
    if nodes > 1 and not _may_bind_memory():
        found.advise("Memory cannot be bound to a node. Give the container --cap-add SYS_NICE.")


def instructions(found: Findings) -> None:
    chosen, best = instruction_set(), next(iter(instruction_sets()))
    found.note("instruction_set", chosen)
    if chosen != best:
        found.advise(f"This CPU also runs {best}, which is faster. Unset HYBRID_MOE_ISA.")
    if best == "scalar":
        found.advise(
            "With no AVX2 or NEON dot products the experts are many times slower. In a virtual "
            "machine, pass the real CPU through (`-cpu host`)."
        )


def memory(found: Findings) -> None:
    limit, installed = machine.total_memory(), psutil.virtual_memory()
    found.note("memory_gib", limit / GIB)
    if limit < 0.95 * installed.total:
        found.advise(
            f"The container may use only this much of {as_sold(installed.total)}. Raise --memory."
        )
    if installed.available < 0.75 * limit:
        found.advise(
            f"Only {as_sold(installed.available)} are free, and `auto` counts on all. Stop other "
            "programs, or set `host_budget`."
        )
    setting = "sys/kernel/mm/transparent_hugepage/enabled"
    mode = _read(setting).partition("[")[2].partition("]")[0] or "unavailable"
    found.note("huge_pages", mode)
    if mode == "never":
        found.advise(f"Small pages slow reading. As root: `echo madvise > /{setting}`.")
    if mode == "unavailable":
        found.advise("Small pages slow reading. Use a kernel with huge pages.")
    locked = resource.getrlimit(resource.RLIMIT_MEMLOCK)[0]
    is_limited = locked != resource.RLIM_INFINITY
    found.note("lock_limit_mib", locked / 2**20 if is_limited else "unlimited")
    if is_limited and locked < GIB and torch.cuda.is_available():
        found.advise(
            "If pinning memory for the GPU fails, run `ulimit -l unlimited`, or give the container "
            "--ulimit memlock=-1."
        )


def speed(found: Findings) -> None:
    cores, crowding, peak = machine.usable_cores(), probing.crowding(), probing.cpu_peak()
    found.note("bandwidth_gb_s", peak.bytes / 1e9)
    if peak.bytes < SLOW_BYTES_FOR_EACH_CORE * cores:
        found.advise(
            f"That is little for {cores} cores, and it sets the pace of decoding. "
            "See with `dmidecode -t memory` that every channel is filled, at its rated speed."
        )
    found.note("int8_peak_gmac_s", peak.macs / 1e9)
    if crowding:
        found.advise(
            f"{crowding}, so both figures are low, and a layer waits for its slowest thread. Stop "
            "them, or lower `threads`."
        )


def cache(found: Findings) -> None:
    folder = probing.nearest_existing(cache_folder()).resolve()
    mounts = [m for m in psutil.disk_partitions(all=True) if folder.is_relative_to(m.mountpoint)]
    kind = max(reversed(mounts), key=lambda m: len(m.mountpoint)).fstype if mounts else ""
    move = "Point HYBRID_MOE_CACHE at a local disk."
    found.note("cache", str(cache_folder()))
    if not (folder.is_dir() and os.access(folder, os.W_OK)):
        found.advise(
            f"Nothing new can be converted, since this is no folder that you may write to. {move}"
        )
    if kind in ("tmpfs", "ramfs"):
        found.advise(f"It is in RAM ({kind}), and is lost at a restart. {move}")
    if kind.startswith(_SLOW_FILE_SYSTEMS):
        found.advise(f"Loading from {kind} is slow. {move}")
    free = probing.free_disk(folder)
    found.note("cache_free_gb", free / 1e9)
    if free < LITTLE_DISK:
        found.advise("Most packs need more. See `hybrid-moe cache`, or move the cache.")


def _gpu(found: Findings, index: int) -> None:
    gpu: Any = torch.cuda.get_device_properties(index)  # its stub lacks the PCI address
    address = f"{gpu.pci_domain_id:04x}:{gpu.pci_bus_id:02x}:{gpu.pci_device_id:02x}.0"
    lanes = _read(f"sys/bus/pci/devices/{address}/current_link_width")
    most = _read(f"sys/bus/pci/devices/{address}/max_link_width")
    free, total = torch.cuda.mem_get_info(index)
    description = f"{gpu.name} (sm_{gpu.major}{gpu.minor}, {as_sold(gpu.total_memory)})"
    found.note(f"gpu_{index}", description)
    if (gpu.major, gpu.minor) < MIN_CAPABILITY:
        found.advise(
            "The kernels need compute capability 8.0. Hide this card with CUDA_VISIBLE_DEVICES."
        )
    if lanes != most:
        found.advise(
            f"It has {lanes} of its {most} PCIe lanes, which slows long prompts. Try another slot."
        )
    if total - free > 2 * GIB:
        found.advise(f"Only {as_sold(free)} are free. Stop the programs that `nvidia-smi` lists.")


def gpus(found: Findings, unreachable: list[str]) -> None:
    """`unreachable` has the PCI addresses of NVIDIA GPUs, if torch finds none."""
    # NVML counts a card whose driver is too old for CUDA.
    count = 0 if unreachable else torch.cuda.device_count()
    found.note("gpus", count or "none")
    if unreachable:
        found.advise(
            f"torch cannot reach the NVIDIA GPU at PCI {', '.join(unreachable)}. Check the driver "
            "with `nvidia-smi`; in a container, pass `--gpus all`."
        )
    for index in range(count):
        _gpu(found, index)
