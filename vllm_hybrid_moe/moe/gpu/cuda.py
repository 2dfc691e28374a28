"""A CUDA GPU as the device. The main stream is whichever is current."""

import gc
import logging
import os
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.moe.gpu.interface import Event, Handoff, triton_kernels
from vllm_hybrid_moe.native.channel import TOKEN_BITS, Channel
from vllm_hybrid_moe.native.cuda import Driver
from vllm_hybrid_moe.native.handoff import FunctionHandoff

logger = logging.getLogger(__name__)

HANDOFF_VARIABLE = "HYBRID_MOE_HANDOFF"
HANDOFFS = ("auto", "memory", "function")
# The pool's own watchdog judges what is a stall.
ENDLESS_MS = 2**31 - 1


class MemoryHandoff:
    """The GPU itself writes each unit's request word, and waits until it is 0."""

    kind = "stream memory operations"

    def __init__(self, driver: Driver, words: list[int], stream: Callable[[], int]) -> None:
        self._driver, self._words, self._stream = driver, words, stream

    def post(self, layer: int, tokens: int) -> None:
        stream = self._stream()
        for word in self._words:
            self._driver.write_word(stream, word, layer << TOKEN_BITS | tokens)

    def wait(self) -> None:
        stream = self._stream()
        for word in self._words:
            self._driver.wait_for_word(stream, word, 0)


def connect(channel: Channel, driver: Driver, stream: Callable[[], int], wanted: str) -> Handoff:
    if wanted not in HANDOFFS:
        raise HybridMoEError(f"{HANDOFF_VARIABLE} is {wanted!r}. Use {', '.join(HANDOFFS)}.")
    shift = driver.register(channel.memory) - channel.memory.ctypes.data
    words = [request.ctypes.data + shift for request in channel.requests]

    def empty_round(on: int) -> None:
        trial = MemoryHandoff(driver, words, lambda: on)
        trial.post(0, 0)  # which asks for nothing
        trial.wait()

    if wanted != "function":
        try:
            # No attribute says whether the driver has them, or can capture them.
            empty_round(stream())
            driver.run_as_graph(empty_round)
            return MemoryHandoff(driver, words, stream)
        except HybridMoEError as refusal:
            if wanted == "memory":
                raise
            logger.warning(
                "This GPU's driver cannot run or capture stream memory operations, so each layer "
                "hands over to the CPU through two host functions, which are slower. %s",
                refusal,
            )
    return FunctionHandoff(channel, lambda *call: driver.launch_host_function(stream(), *call))


class CudaEvent:
    """At the end of the current stream."""

    def __init__(self, place: torch.device) -> None:
        # Whoever waits for it sleeps, and leaves the core to the pool.
        self._place, self.event = place, torch.cuda.Event(blocking=True)
        self.event.record(torch.cuda.current_stream(place))

    def query(self) -> bool:
        return self.event.query()

    def synchronize(self) -> None:
        torch.cuda.set_device(self._place)  # as in `CudaDevice.read`
        self.event.synchronize()


class CudaDevice:
    """The current GPU."""

    def __init__(self, handoff: str | None = None) -> None:
        self.place = torch.device("cuda", torch.cuda.current_device())
        self.name = torch.cuda.get_device_name(self.place)
        self.kernels = triton_kernels()
        self._handoff = handoff or os.environ.get(HANDOFF_VARIABLE, "auto")
        self._driver = Driver()
        # torch deals out 32 streams of each priority in turn, and vLLM takes the ordinary ones.
        self._copy, self._reading = (torch.cuda.Stream(self.place, priority=-1) for _ in range(2))

    def host_buffer(self, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=True)

    def connect(self, channel: Channel) -> Handoff:
        torch.cuda.synchronize(self.place)  # which gives this thread its context
        handoff = connect(channel, self._driver, self._stream, self._handoff)
        # The trial request must not land on top of a real one from the CPU.
        torch.cuda.synchronize(self.place)
        # A model may be dropped with a step still queued. That needs the hand-off's memory, and,
        # with the pool gone, a watchdog to free its waits.
        watchdogs = [channel.start_watchdog(patience_ms=ENDLESS_MS)]
        self._driver.when_dropped(handoff, watchdogs.clear)
        return handoff

    def _stream(self) -> int:
        return torch.cuda.current_stream(self.place).cuda_stream

    def copy(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source, non_blocking=True)

    def register(self, memory: np.ndarray) -> None:
        torch.cuda.synchronize(self.place)  # which gives this thread its context
        self._driver.register(memory)

    def copy_rows(self, target: Tensor, source: np.ndarray) -> None:
        self._driver.copy_rows(self._stream(), target.data_ptr(), source)

    def read(self, source: Tensor) -> Tensor:
        # A new thread is on GPU 0, and CUDA's runtime would make a context there for it.
        torch.cuda.set_device(self.place)
        with torch.cuda.stream(self._reading):
            return source.cpu()

    def record_event(self) -> Event:
        return CudaEvent(self.place)

    def wait_event(self, event: Any) -> None:
        torch.cuda.current_stream(self.place).wait_event(event.event)

    def copy_stream(self) -> AbstractContextManager[Any]:
        return torch.cuda.stream(self._copy)

    def is_capturing(self) -> bool:
        return torch.cuda.is_current_stream_capturing()

    def capture(self, work: Callable[[], None]) -> Callable[[], None]:
        gc.collect()  # memory that is unregistered in mid-capture would spoil it
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            work()
        return graph.replay
