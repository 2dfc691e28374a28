"""The arguments that describe a machine to `hybrid-moe plan`."""

import argparse
import logging
import re
from collections.abc import Callable
from contextlib import suppress

from vllm_hybrid_moe.capacity import probing
from vllm_hybrid_moe.capacity.hardware import (
    CORE_MACS,
    DISK_SPEED,
    DOWNLOAD_SPEED,
    GPU_PEAK,
    LINK_SPEED,
    NEAR_DEVICE,
    NO_GPU,
    Accelerators,
    Hardware,
    Rates,
)
from vllm_hybrid_moe.cli.options import count
from vllm_hybrid_moe.config import Settings, parse_size, prefixed
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.machine import numa_nodes, total_memory, usable_cores
from vllm_hybrid_moe.paths import cache_folder

logger = logging.getLogger(__name__)

# Of the usual unit: anything beyond was surely given in another.
_LARGEST = 1e6


def _quantity(step: int, usual: str, example: str, factor: float = 1) -> Callable[[str], int]:
    units = prefixed(step, "", "i", "b", "ib", "flop", "flops", "mac", "macs")
    units[""] = units[usual]

    def parse(text: str) -> int:
        with suppress(ValueError):
            value = parse_size(text.strip().lower().removesuffix("/s"), units)
            if 0 < value < _LARGEST * units[usual]:
                return max(1, round(value * factor))
        raise argparse.ArgumentTypeError(f"{text!r} is not a figure such as {example}")

    return parse


# As on the box: a "24 GB" card has 24 GiB.
_memory = _quantity(1024, "g", "24GB")
_disk = _quantity(1000, "g", "500GB")
_speed = _quantity(1000, "g", "80GB/s")
_tflops = _quantity(1000, "t", "165", factor=1 / 2)


def _card(text: str) -> int:
    return 0 if text.strip().lower() in ("0", "none") else _memory(text)


def _capability(text: str) -> tuple[int, int]:
    if not (match := re.fullmatch(r"(?:sm_?)?(\d{1,2})\.?(\d)", text.strip().lower())):
        raise argparse.ArgumentTypeError(f"{text!r} is not a compute capability such as 8.9")
    return int(match[1]), int(match[2])


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument_group(
        "another machine", "What you leave out is this one's."
    ).add_argument
    add("--gpu-memory", type=_card, metavar="GB", help="of each GPU; 0 for no GPU")
    add("--gpus", type=count, metavar="N")
    add("--gpu-capability", type=_capability, metavar="X.Y", help="as `nvidia-smi` gives it")
    add("--ram", type=_memory, metavar="GB")
    add("--bandwidth", type=_speed, metavar="GB/s", help="of all RAM, as `doctor` measures it")
    add("--cores", type=count, metavar="N", help="physical ones")
    add("--int8-peak", type=_speed, metavar="GMAC/s", help="of all cores, as `doctor` measures it")
    add("--numa-nodes", type=count, metavar="N")
    add("--gpu-bandwidth", type=_speed, metavar="GB/s", help="of each GPU's memory")
    add("--free-disk", type=_disk, metavar="GB", help="for the download and the pack")
    add = parser.add_argument_group("figures that are assumed unless given").add_argument
    add("--gpu-tflops", type=_tflops, default=GPU_PEAK.macs, metavar="X", help="in bf16 (165)")
    add("--link", type=_speed, default=LINK_SPEED, metavar="GB/s", help="to each GPU (25)")
    add("--disk", type=_speed, default=DISK_SPEED, metavar="GB/s", help="(3)")
    add("--download", type=_speed, default=DOWNLOAD_SPEED, metavar="GB/s", help="(0.1)")
    add = parser.add_argument_group("near-memory devices in place of the CPUs").add_argument
    near, (bandwidth, macs) = NEAR_DEVICE.memory, NEAR_DEVICE.peak
    add("--near-devices", type=count, default=0, metavar="N")
    add("--near-memory", type=_memory, default=near, metavar="GB", help="of each (512)")
    add("--near-bandwidth", type=_speed, default=bandwidth, metavar="GB/s", help="of each (512)")
    add("--near-tflops", type=_tflops, default=macs, metavar="X", help="of each (2)")


def _gpus(args: argparse.Namespace) -> Accelerators:
    gpus = probing.gpus()
    if args.gpu_memory is not None:
        gpus = Accelerators(1, args.gpu_memory, GPU_PEAK) if args.gpu_memory else NO_GPU
    if not gpus.number and (args.gpus or args.gpu_bandwidth or args.gpu_capability):
        raise HybridMoEError("There is no GPU to go by. Give its size, as in --gpu-memory 24GB.")
    peak = Rates(args.gpu_bandwidth or gpus.peak.bytes, args.gpu_tflops)
    return Accelerators(
        args.gpus or gpus.number, gpus.memory, peak, args.gpu_capability or gpus.capability
    )


def hardware_of(args: argparse.Namespace, settings: Settings) -> Hardware:
    cores, bandwidth = args.cores or usable_cores(), args.bandwidth
    macs = args.int8_peak or (args.cores and cores * CORE_MACS)
    if not (bandwidth and macs):
        if crowding := probing.crowding():
            logger.warning("%s, so this machine will seem slower than it is.", crowding)
        measured = probing.cpu_peak()
        bandwidth, macs = bandwidth or measured.bytes, macs or measured.macs
    gpus = _gpus(args)
    threads = cores if settings.threads == "auto" else settings.threads * max(gpus.number, 1)
    near = Rates(args.near_bandwidth, args.near_tflops)
    is_here = not (args.ram or args.gpu_memory)
    return Hardware(
        ram=args.ram or total_memory(),
        cores=min(threads, cores),
        cpu_peak=Rates(bandwidth, macs * min(threads / cores, 1)),
        nodes=args.numa_nodes or numa_nodes(),
        gpus=gpus,
        near=Accelerators(args.near_devices, args.near_memory, near),
        link=args.link,
        disk=args.disk,
        download=args.download,
        free_disk=args.free_disk or (probing.free_disk(cache_folder()) if is_here else None),
    )
