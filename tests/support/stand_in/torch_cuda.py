"""The part of torch.cuda that needs CUDA's runtime, on the stand-in."""

import threading
import weakref
from contextlib import contextmanager

import torch

from support.stand_in.driver import ORDINAL
from support.stand_in.tensors import DeviceTensor, Placement

# So that a loop which only asks makes progress, however slow the stream.
QUERIES_UNTIL_PASSED = 2


class Runtime(threading.local):
    """Each thread has its own current streams, and starts on GPU 0."""

    def __init__(self, gpu):
        self.gpu, self.streams, self.sync_debug_mode = gpu, {}, "default"

    def current_device(self):
        return max(self.gpu.current_context() - 1, 0)

    def ordinal(self, device):
        index = device if device is None or isinstance(device, int) else torch.device(device).index
        return self.current_device() if index is None else index

    def call(self, method, *arguments):
        """On the current stream. The runtime gives a thread with no context one on GPU 0."""
        with self.gpu.calling():
            if not self.gpu.current_context():
                self.gpu.set_device(0)
            return method(self.streams.get(ORDINAL, 0), *arguments)

    def allocate(self, size, pinned=False):
        return self.call(self.gpu.allocate, size, pinned)

    def enqueue(self, work):
        self.call(self.gpu.enqueue, work)

    def block(self):
        if self.sync_debug_mode == "error":
            raise RuntimeError("called a synchronizing CUDA operation")
        self.call(self.gpu.synchronize_stream)

    def is_pinned(self, tensor, is_written):
        """Its first byte decides, and the rest must then lie in the same range."""
        if (address := self.gpu.memory.device_address(tensor.data_ptr())) is not None:
            self.gpu.memory.at(address, tensor.nbytes, is_written)
        return address is not None


def install(gpu):
    runtime = DeviceTensor.runtime = Runtime(gpu)

    class Stream:
        def __init__(self, device=None, priority=0, handle=None):
            self.device = torch.device("cuda", runtime.ordinal(device))
            self.cuda_stream = gpu.create_stream() if handle is None else handle

        def wait_event(self, event):
            with gpu.calling():
                gpu.wait_event(self.cuda_stream, event.point)

    def current_stream(device=None):
        return Stream(device, handle=runtime.streams.get(runtime.ordinal(device), 0))

    def set_stream(stream):
        gpu.set_device(stream.device.index)
        runtime.streams[stream.device.index] = stream.cuda_stream

    class Event:
        def __init__(self, blocking=False):
            self.queries = 0

        def record(self, stream):
            with gpu.calling():
                self.point = gpu.record(stream.cuda_stream)

        def query(self):
            self.queries += 1
            if self.queries >= QUERIES_UNTIL_PASSED:
                self.synchronize()
            with gpu.calling():
                gpu.forbid_in_capture()
                gpu.scheduler.drift()
                return self.point.passed

        def synchronize(self):
            runtime.call(lambda _: gpu.forbid_in_capture() or gpu.scheduler.reach(self.point))

    class CUDAGraph:
        def replay(self):
            runtime.call(gpu.replay, self.handle)

    def synchronize(device=None):
        with torch.cuda.device(device):
            runtime.call(lambda _: gpu.synchronize())

    @contextmanager
    def graph(made):
        synchronize()
        with torch.cuda.stream(Stream()):
            runtime.call(gpu.begin_capture)
            try:
                yield
            finally:
                made.handle = runtime.call(gpu.end_capture)
                weakref.finalize(made, gpu.destroy, made.handle)

    def _exchange_device(ordinal):
        before = runtime.current_device()
        gpu.set_device(ordinal)
        return before

    def _maybe_exchange_device(ordinal):
        gpu.thread.contexts[-1] = ordinal + 1  # which makes no context

    replaced = Stream, Event, CUDAGraph, current_stream, set_stream, synchronize, graph
    vars(torch.cuda).update(
        {thing.__name__: thing for thing in (*replaced, _exchange_device, _maybe_exchange_device)},
        is_available=lambda: True,
        device_count=lambda: ORDINAL + 1,
        current_device=runtime.current_device,
        set_device=lambda place: gpu.set_device(runtime.ordinal(place)),
        get_device_name=lambda place=None: f"stand-in sm_{gpu.architecture}",
        get_device_capability=lambda place=None: divmod(gpu.architecture, 10),
        is_current_stream_capturing=lambda: runtime.call(gpu.is_capturing),
        set_sync_debug_mode=lambda mode: setattr(runtime, "sync_debug_mode", mode),
    )
    torch._C._cuda_getCurrentRawStream = lambda ordinal: runtime.streams.get(ordinal, 0)
    gpu.set_device(ORDINAL)
    Placement().__enter__()
