"""The CPU as the device: both streams are the calling thread, so all work is done at once."""

import os
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.moe.gpu.emulated_kernels import NATIVE_KERNELS
from vllm_hybrid_moe.moe.gpu.interface import Event, Handoff, Kernels, triton_kernels
from vllm_hybrid_moe.native.channel import Channel
from vllm_hybrid_moe.native.handoff import FunctionHandoff


def interprets_triton() -> bool:
    return os.environ.get("TRITON_INTERPRET") == "1"


class _Passed:
    def query(self) -> bool:
        return True

    def synchronize(self) -> None:
        pass


class EmulatedDevice:
    name = "host"
    place = torch.device("cpu")

    def __init__(self, kernels: Kernels | None = None) -> None:
        """By default the CPU's kernels, or the GPU's if Triton is told to interpret them."""
        self.kernels = kernels or (triton_kernels() if interprets_triton() else NATIVE_KERNELS)

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device="cpu")

    def connect(self, channel: Channel) -> Handoff:
        return FunctionHandoff(channel, lambda function, argument: function(argument))

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)

    def register(self, memory: np.ndarray) -> None:
        pass

    def copy_rows(self, target: Tensor, source: np.ndarray) -> None:
        target.numpy().reshape(source.shape)[:] = source

    def read(self, source: Tensor) -> Tensor:
        return source.clone()

    def record_event(self) -> Event:
        return _Passed()

    def wait_event(self, event: Any) -> None:
        pass

    def copy_stream(self) -> AbstractContextManager[Any]:
        return nullcontext()

    def is_capturing(self) -> bool:
        return False

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        return work
