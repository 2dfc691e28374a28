"""The cores and memory that this process may really use, container limits included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

CGROUPS = Path("/sys/fs/cgroup")
SYSTEM = Path("/sys/devices/system")
PCI_DEVICES = Path("/sys/bus/pci/devices")
NVIDIA = "0x10de"
DISPLAY_CLASS = "0x03"


class Core(NamedTuple):
    """A physical core: its NUMA node, and those of its hardware threads that may be used."""

    node: int
    cpus: tuple[int, ...]


def _cgroup_files(name: str) -> Iterator[list[str]]:
    """The words of a cgroup file, for this process's group and each one above it.

    In version 1 each controller has a tree of its own, and `name` starts with that.
    """
    controller, _, name = name.rpartition("/")
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    own = Path(next((group[1:] for _, kinds, group in lines if controller in kinds.split(",")), ""))
    for folder in (own, *own.parents):
        if (path := CGROUPS / controller / folder / name).exists():
            yield path.read_text().split()


def _cpu_quotas() -> Iterator[float]:
    for quota, period in _cgroup_files("cpu.max"):
        if quota != "max":
            yield int(quota) / int(period)
    for (quota,), (period,) in zip(
        _cgroup_files("cpu/cpu.cfs_quota_us"), _cgroup_files("cpu/cpu.cfs_period_us"), strict=False
    ):
        if int(quota) > 0:
            yield int(quota) / int(period)


def cpu_quota() -> float:
    """In cores."""
    return min(_cpu_quotas(), default=math.inf)


def physical_cores() -> list[Core]:
    """Those in the affinity mask, by node."""
    found: dict[tuple[int, str], list[int]] = {}
    for cpu in sorted(os.sched_getaffinity(0)):
        folder = SYSTEM / f"cpu/cpu{cpu}"
        node = next((int(link.name[4:]) for link in folder.glob("node[0-9]*")), 0)
        siblings = folder / "topology/thread_siblings_list"
        key = node, siblings.read_text() if siblings.exists() else str(cpu)
        found.setdefault(key, []).append(cpu)
    return sorted(Core(node, tuple(cpus)) for (node, _), cpus in found.items())


def usable_cores() -> int:
    """Physical cores in the affinity mask, within the CPU quota."""
    return max(1, math.floor(min(len(physical_cores()), cpu_quota())))


def total_memory() -> int:
    limits = [*_cgroup_files("memory.max"), *_cgroup_files("memory/memory.limit_in_bytes")]
    installed = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    return min([installed, *(int(n) for (n,) in limits if n != "max")])


def numa_nodes() -> int:
    return max(1, len(list(SYSTEM.glob("node/node[0-9]*"))))


def node_room(node: int) -> int:
    """The bytes that a NUMA node could still give, if it dropped its cache and kept 5 % back."""
    lines = (SYSTEM / f"node/node{node}/meminfo").read_text().splitlines()
    sizes = {words[2]: int(words[3]) * 1024 for words in map(str.split, lines) if words}
    free = sum(sizes[name] for name in ("MemFree:", "Active(file):", "Inactive(file):"))
    return free - sizes["MemTotal:"] // 20


def cpu_name() -> str:
    lines = Path("/proc/cpuinfo").read_text().split("\n\n")[0].splitlines()
    facts = {key.strip(): value.strip() for key, _, value in (n.partition(":") for n in lines)}
    if "model name" not in facts:
        return os.uname().machine
    return f"{facts['model name']} (family {facts.get('cpu family')}, model {facts.get('model')})"


def nvidia_gpus() -> list[str]:
    """The PCI addresses of NVIDIA GPUs, with or without a driver."""
    return sorted(
        device.name
        for device in PCI_DEVICES.glob("*")
        if (device / "vendor").read_text().strip() == NVIDIA
        and (device / "class").read_text().startswith(DISPLAY_CLASS)
    )
