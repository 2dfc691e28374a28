"""All that the schedule, the cache and streaming know of a device."""

from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Protocol

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.native.channel import Channel


class Kernels(NamedTuple):
    """Two classes with the methods of triton_kernels' DeviceRouter and ExpertPass."""

    name: str
    router: Callable[..., Any]
    expert_pass: Callable[..., Any]


def triton_kernels() -> Kernels:
    from vllm_hybrid_moe.triton_kernels.expert_pass import ExpertPass
    from vllm_hybrid_moe.triton_kernels.launch import INTERPRETED
    from vllm_hybrid_moe.triton_kernels.router import DeviceRouter

    return Kernels("interpreted Triton" if INTERPRETED else "Triton", DeviceRouter, ExpertPass)


class Event(Protocol):
    """A point in a stream's queue."""

    def query(self) -> bool:
        """Whether the stream has passed it."""

    def synchronize(self) -> None:
        """Block the caller until it has."""


class Handoff(Protocol):
    """Both calls only queue. A failed round is released too: see the channel's status."""

    kind: str

    def post(self, layer: int, tokens: int) -> None: ...

    def wait(self) -> None: ...


class Device(Protocol):
    """It has two streams, main and copy. Each runs what is queued on it in order, at some time."""

    name: str
    place: torch.device
    kernels: Kernels

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        """Zeroed host memory that kernels and queued copies can reach."""

    def connect(self, channel: Channel) -> Handoff:
        """Make the channel's buffers such memory too."""

    def copy(self, target: Tensor, source: Tensor) -> None:
        """Queue a copy to or from a host buffer, or within the device."""

    def register(self, memory: np.ndarray) -> None:
        """Lock whole pages, which may be read-only, for `copy_rows`, as long as the array lives.

        Raises HybridMoEError if that is refused.
        """

    def copy_rows(self, target: Tensor, source: np.ndarray) -> None:
        """Queue a copy of bytes [rows, columns] from one registered array to contiguous ones.

        The rows of `source` may lie apart.
        """

    def read(self, source: Tensor) -> Tensor:
        """A copy in RAM, from any thread. It neither waits for the streams nor holds them up.

        Not while a graph is being captured.
        """

    def record_event(self) -> Event: ...

    def wait_event(self, event: Any) -> None:
        """Hold the current stream back until `event` is passed."""

    def copy_stream(self) -> AbstractContextManager[Any]: ...

    def is_capturing(self) -> bool: ...

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        """A function that queues again what `work` queues, with the same arguments."""
