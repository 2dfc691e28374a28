"""What the calls of libcuda.cpp do, and those that torch would make through CUDA's runtime."""

import ctypes
import gc
import threading
import weakref
from contextlib import contextmanager
from functools import partial
from itertools import count

import numpy as np
from cuda.bindings.driver import CUresult

from support.stand_in.memory import POISON, Fault, Memory, host_bytes, host_permissions
from support.stand_in.ptx import Kernel
from support.stand_in.streams import Event, Scheduler, Stream

SHARED_MEMORY = {89: 99 << 10, 90: 227 << 10}
WORDS = ctypes.POINTER(ctypes.c_uint64)
ENTRY = ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_char_p, WORDS, ctypes.c_int, WORDS)
# It is the second GPU, so that it shows when a thread falls back to the first.
ORDINAL = 1


class Refusal(RuntimeError):
    """An error code, without CUDA_ERROR_. Unlike a fault, it leaves the context usable."""


class _Thread(threading.local):
    def __init__(self):
        self.contexts = [0]  # a stack. A context is its GPU's ordinal plus 1


class Gpu:
    def __init__(self, architecture):
        self.architecture, self.memory, self.scheduler = architecture, Memory(), Scheduler()
        self.thread, self._lock = _Thread(), threading.RLock()
        self._objects, self._handles = {0: self.scheduler.default}, count(1 << 40, 16)
        self.entry = ENTRY(self._enter)
        self.restart(0)

    def restart(self, seed, paces=None):
        """Forget a fault, and all that is queued."""
        self.scheduler.restart(seed, paces)
        self.fault, self._capturing, self._capture_failed = None, None, False
        self.ordinals_used = set()
        # Of "memory operations", "captured memory operations" and "read-only memory".
        self.lacks = set()

    @contextmanager
    def calling(self):
        """A fault stays, and fails every later call."""
        with self._lock:
            collects = gc.isenabled()
            gc.disable()  # or a finaliser might call the driver from within a kernel
            try:
                if self.fault:
                    raise self.fault
                yield
            except Refusal:
                raise
            except Exception as error:
                self.fault = error
                raise
            finally:
                if collects:
                    gc.enable()

    def _enter(self, name, arguments, size, result):
        method = getattr(self, name.decode())
        try:
            if method in (self.current_context, self.push_context, self.pop_context):
                result[0] = method(*arguments[:size]) or 0
                return 0
            with self.calling():
                if self.current_context() != ORDINAL + 1:
                    raise Refusal("INVALID_CONTEXT")
                result[0] = method(*arguments[:size]) or 0
        except Refusal as refusal:
            return getattr(CUresult, f"CUDA_ERROR_{refusal}")
        except Exception:
            return CUresult.CUDA_ERROR_ILLEGAL_ADDRESS
        return 0

    def _keep(self, thing):
        self._objects[handle := next(self._handles)] = thing
        return handle

    def destroy(self, handle):
        del self._objects[handle]

    def current_context(self):
        return self.thread.contexts[-1]

    def push_context(self, context):
        self.thread.contexts.append(context)

    def pop_context(self):
        return self.thread.contexts.pop()

    def set_device(self, ordinal):
        self.thread.contexts[-1] = ordinal + 1
        self.ordinals_used.add(ordinal)

    def shared_memory(self):
        return SHARED_MEMORY[self.architecture]

    def allocate(self, stream, size, pinned=False):
        """Bytes and their address. As in torch, they are freed in their own stream's order, once
        the array is dropped, and those of a capture last as long as its graph."""
        data, stream = np.full(size, POISON, np.uint8), self._objects[stream]
        owner = np.frombuffer(memoryview(data), np.uint8)
        address = self.memory.map(data)
        weakref.finalize(owner, stream.queue.append, partial(self.memory.unmap, address))
        if pinned:
            self.memory.locked[start := data.ctypes.data] = size, address
            weakref.finalize(owner, self.memory.locked.pop, start)
        if stream.captured is not None:
            stream.captured.append(lambda held=owner: None)
        return owner, address

    def register(self, start, size, read_only):
        self.forbid_in_capture()
        if read_only and "read-only memory" in self.lacks:
            raise Refusal("NOT_SUPPORTED")
        needed = "r" if read_only else "rw"
        if not all(host_permissions(at).startswith(needed) for at in (start, start + size - 1)):
            raise Refusal("INVALID_VALUE")
        if any(at < start + size and start < at + n for at, (n, _) in self.memory.locked.items()):
            raise Refusal("HOST_MEMORY_ALREADY_REGISTERED")
        data = host_bytes(start, size)
        data.flags.writeable = not read_only
        self.memory.locked[start] = size, self.memory.map(data)

    def unregister(self, start):
        self.forbid_in_capture()
        if start not in self.memory.locked:
            raise Refusal("HOST_MEMORY_NOT_REGISTERED")
        if not host_permissions(start):
            raise Fault("pages were unmapped while they were registered")
        self.memory.unmap(self.memory.locked.pop(start)[1])

    def device_pointer(self, pointer):
        if (address := self.memory.device_address(pointer)) is None:
            raise Refusal("INVALID_VALUE")
        return address

    def create_stream(self):
        self.scheduler.streams.append(stream := Stream())
        return self._keep(stream)

    def enqueue(self, stream, work):
        self.scheduler.enqueue(self._objects[stream], work)

    def record(self, stream):
        self.forbid_in_capture(stream)
        return Event.after(self._objects[stream])

    def wait_event(self, stream, event):
        self.forbid_in_capture(stream)
        self.enqueue(stream, event)

    def synchronize_stream(self, stream):
        self.scheduler.reach(self.record(stream))

    def synchronize(self):
        self.forbid_in_capture()
        for stream in self.scheduler.streams:
            self.scheduler.reach(Event.after(stream))

    def copy_rows(self, stream, target, source, rows, columns, pitch):
        # A real driver would take pageable memory too, and make the caller wait.
        source, span = self.device_pointer(source), (rows - 1) * pitch + columns

        def copy():
            given = np.ndarray((rows, columns), "u1", self.memory.at(source, span), 0, (pitch, 1))
            self.memory.at(target, given.size, writes=True).reshape(given.shape)[:] = given

        self.enqueue(stream, copy)

    def _on_word(self, stream, address, work):
        if "memory operations" in self.lacks:
            raise Refusal("NOT_SUPPORTED")
        if "captured memory operations" in self.lacks:
            self.forbid_in_capture(stream)
        if address % 4:
            raise Refusal("INVALID_VALUE")
        self.enqueue(stream, lambda: work(self.memory.at(address, 4, writes=True).view("u4")))

    def write_word(self, stream, address, value):
        self._on_word(stream, address, lambda word: word.put(0, value))

    def wait_for_word(self, stream, address, value):
        self._on_word(stream, address, lambda word: word.item() == value)

    def launch_host_function(self, stream, function, argument):
        self.enqueue(stream, partial(ctypes.CFUNCTYPE(None, ctypes.c_void_p)(function), argument))

    def load(self, ptx):
        kernel = Kernel(ctypes.string_at(ptx).decode())
        gc.freeze()  # its many closures would slow every collection
        return self._keep(kernel)

    def launch(self, stream, kernel, parameters, threads, shared, *grid):
        kernel, pointers = self._objects[kernel], ctypes.cast(parameters, WORDS)
        values = [ctypes.string_at(pointers[n], size) for n, size in enumerate(kernel.sizes)]
        self.enqueue(stream, partial(kernel.run, self.memory, values, grid, threads, shared))

    def is_capturing(self, stream):
        return stream == self._capturing

    def forbid_in_capture(self, stream=None):
        """In that stream's, or in any. It spoils the capture."""
        if self._capturing is not None and stream in (None, self._capturing):
            self._capture_failed = True
            raise Refusal("STREAM_CAPTURE_UNSUPPORTED")

    def begin_capture(self, stream):
        if not stream:
            raise Refusal("STREAM_CAPTURE_UNSUPPORTED")
        self._capturing, self._capture_failed, self._objects[stream].captured = stream, False, []

    def end_capture(self, stream):
        stream, self._capturing = self._objects[stream], None
        graph, stream.captured = stream.captured, None
        if self._capture_failed:
            raise Refusal("STREAM_CAPTURE_INVALIDATED")
        return self._keep(graph)

    def instantiate(self, graph):
        return self._keep(self._objects[graph])

    def replay(self, stream, graph):
        for work in self._objects[graph]:
            self.enqueue(stream, work)
