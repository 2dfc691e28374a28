"""A machine by its data sheet, and what one worker gets out of it."""

from dataclasses import dataclass
from typing import NamedTuple

from vllm_hybrid_moe.pack.layer import LayerShape
from vllm_hybrid_moe.routing.placement import Costs

# Measured with the AVX2 kernels: the shares of the peaks that the experts reach, the unpacking of a
# byte in multiply-adds, and the threads' joins in a round.
CPU_READING_SHARE, CPU_MULTIPLYING_SHARE = 0.85, 0.72
UNPACKING_MACS = 3.6
ROUND_SECONDS = 20e-6
# Assumed, since no accelerator has been measured.
DEVICE_READING_SHARE, DEVICE_MULTIPLYING_SHARE = 0.7, 0.5
# Activations go to a unit, and its results come back, in float32.
ACTIVATION_BYTES = 4


class Rates(NamedTuple):
    """For each second."""

    bytes: float
    macs: float

    def scaled(self, reading: float, multiplying: float) -> "Rates":
        return Rates(self.bytes * reading, self.macs * multiplying)

    def seconds(self, size: float, macs: float) -> float:
        return max(size / self.bytes, macs / self.macs)


class Accelerators(NamedTuple):
    """GPUs or near-memory devices, all alike."""

    number: int
    memory: int
    peak: Rates
    capability: tuple[int, int] | None = None

    @property
    def rates(self) -> Rates:
        return self.peak.scaled(DEVICE_READING_SHARE, DEVICE_MULTIPLYING_SHARE)


class Split(NamedTuple):
    """How vLLM spreads the model over its workers."""

    tensor: int = 1
    pipeline: int = 1

    @property
    def workers(self) -> int:
        return self.tensor * self.pipeline


# Peaks to go by where none is given: a core with AVX2, an RTX 4090, and MoNDE's device.
CORE_MACS = 100e9
GPU_PEAK = Rates(1008e9, 165e12 / 2)
NO_GPU = Accelerators(0, 0, GPU_PEAK)
NEAR_DEVICE = Accelerators(0, 512 * 2**30, Rates(512e9, 2e12 / 2))
# In practice: PCIe 4 ×16, and an NVMe disk.
LINK_SPEED, DISK_SPEED = 25e9, 3e9
# A line of one gigabit a second.
DOWNLOAD_SPEED = 0.1e9
MAX_GPUS = 16
# Tried in turn for a card that is known only by its size: RTX 4090, RTX 5090, H100, B200.
CAPABILITIES = ((8, 9), (12, 0), (9, 0), (10, 0))


@dataclass(frozen=True)
class Hardware:
    """Near-memory devices, if there are any, hold the pack and take the CPUs' place."""

    ram: int
    cores: int
    # Of all cores together, as `hybrid-moe doctor` measures it.
    cpu_peak: Rates
    nodes: int = 1
    gpus: Accelerators = NO_GPU
    near: Accelerators = NEAR_DEVICE
    link: float = LINK_SPEED
    disk: float = DISK_SPEED
    download: float = DOWNLOAD_SPEED
    # On the cache's disk, if that is known.
    free_disk: int | None = None

    def cpu_rates(self, split: Split) -> Rates:
        """Workers share out the cores. Stages take turns, each on its own nodes' memory."""
        sharing = split.tensor * min(split.pipeline, self.nodes)
        share = CPU_READING_SHARE / sharing, CPU_MULTIPLYING_SHARE / split.workers
        return self.cpu_peak.scaled(*share)

    def costs(self, shape: LayerShape, split: Split) -> Costs:
        """What a worker's start-up would measure."""
        weights = shape.expert_weights / split.tensor
        if units := self.near.number:
            share = units / split.workers
            pool, link, unpacking = self.near.rates.scaled(share, share), self.link, 0.0
            multiplying, token = 1.0, 2 * shape.hidden * ACTIVATION_BYTES / link
        else:
            pool, units, token = self.cpu_rates(split), self.nodes, 0.0
            link = min(self.link, self.cpu_peak.bytes / split.tensor)
            unpacking, multiplying = shape.format.slowdown
        return Costs(
            link_byte=1 / link,
            pool_byte=1 / pool.bytes,
            pool_pair=multiplying * weights / pool.macs,
            pool_unpacking=unpacking * UNPACKING_MACS / pool.macs,
            pool_token=token,
            pool_round=ROUND_SECONDS,
            device_pair=weights / self.gpus.rates.macs,
            units=max(1, units // split.workers),
        )
