"""The few calls of NVIDIA's driver that torch does not offer.

The GPU path rests on these, which were read in CUDA 13.1's cuda.h and not seen on a GPU:

- Existing host memory can be registered, and the GPU may see it at another address. No text names
  memfd mappings, whose refusal stops the start, or mapped files, whose refusal means staged copies.
- A refused registration leaves the context usable (CUresult).
- Any thread may unregister memory, once it has pushed the context and waited for queued copies.
- cuMemcpy2DAsync takes any pitch in registered memory, up to the GPU's limit.
- Stream memory operations take the device's address, need no kernel module option, and give an
  error where the driver lacks them. A write follows a system-wide fence.
- No text promises that they can be captured. So start-up tries, and else takes host functions. A
  failed capture ends with cuStreamEndCapture, and harms no other stream.
- A wait cannot deadlock, since units and the watchdog call neither CUDA nor Python.
- A host function runs after earlier work, holds up later work, and may not call CUDA.

And in torch 2.14:

- A high-priority stream is none of vLLM's ordinary ones. If it were, only overlap would be lost.
- A copy to the host waits for its own stream alone, and `torch.cuda.graph` synchronises first.
- A thread that sets its GPU before it enters a stream makes no context on GPU 0.
"""

import ctypes
import os
import weakref
from collections.abc import Callable
from contextlib import ExitStack, suppress
from ctypes import c_void_p
from typing import Any

import numpy as np

from vllm_hybrid_moe.errors import HybridMoEError


class Driver:
    """The calling thread must have a current context, as it has once torch has used the GPU.

    A call that is refused leaves no error behind for torch to find.
    """

    def __init__(self) -> None:
        try:
            from cuda.bindings import driver

            # cuda.bindings 13.0 wraps a host function in one that takes the GIL, and frees its own
            # argument after the first call. No graph could replay that, so this call is direct.
            self._launch = ctypes.CDLL("libcuda.so.1").cuLaunchHostFunc
        except (ImportError, OSError, AttributeError) as error:
            raise HybridMoEError(
                f"Cannot use NVIDIA's driver ({error}). Install one for CUDA 12 or later, and the "
                "package cuda-bindings."
            ) from None
        self._api = driver

    def _call(self, name: str, *arguments: Any) -> list[Any]:
        code, *results = getattr(self._api, name)(*arguments)
        self._check(name, int(code))
        return results

    def _check(self, name: str, code: int) -> None:
        if code:
            raise HybridMoEError(
                f"NVIDIA's driver answered {name} with {self._api.CUresult(code).name} ({code}). "
                "Run `hybrid-moe doctor`."
            )

    def register(self, memory: np.ndarray) -> int:
        """Lock whole pages in RAM while the array lives. Returns where the GPU sees them."""
        flags = self._api.CU_MEMHOSTREGISTER_PORTABLE | self._api.CU_MEMHOSTREGISTER_DEVICEMAP
        if not memory.flags.writeable:
            flags |= self._api.CU_MEMHOSTREGISTER_READ_ONLY
        start = memory.ctypes.data
        self._call("cuMemHostRegister", start, memory.nbytes, flags)
        # While the pages are still mapped, or a later mapping at their address would inherit them.
        self.when_dropped(memory, lambda: self._call("cuMemHostUnregister", start))
        (address,) = self._call("cuMemHostGetDevicePointer", start, 0)
        return int(address)

    def when_dropped(self, owner: object, release: Callable[[], object]) -> None:
        """Before `owner` lets go of what it holds, wait for all queued work and call `release`."""
        (context,), creator = self._call("cuCtxGetCurrent"), os.getpid()

        def finish() -> None:
            if os.getpid() != creator:
                return
            # It may be any thread's turn. If the context has gone, nothing is left to release.
            with suppress(HybridMoEError), ExitStack() as undo:
                self._call("cuCtxPushCurrent", context)
                undo.callback(self._call, "cuCtxPopCurrent")
                undo.callback(release)
                self._call("cuCtxSynchronize")

        weakref.finalize(owner, finish).atexit = False

    def copy_rows(self, stream: int, target: int, source: np.ndarray) -> None:
        """From registered bytes [rows, columns] to contiguous ones on the device."""
        if source.flags.c_contiguous:  # which no limit on the pitch applies to
            self._call("cuMemcpyHtoDAsync", target, source.ctypes.data, source.nbytes, stream)
            return
        copy, kinds = self._api.CUDA_MEMCPY2D(), self._api.CUmemorytype
        copy.srcMemoryType, copy.dstMemoryType = (
            kinds.CU_MEMORYTYPE_HOST,
            kinds.CU_MEMORYTYPE_DEVICE,
        )
        copy.srcHost, copy.dstDevice = source.ctypes.data, target
        copy.Height, copy.WidthInBytes = source.shape
        copy.srcPitch, copy.dstPitch = source.strides[0], source.shape[1]
        self._call("cuMemcpy2DAsync", copy, stream)

    def run_as_graph(self, work: Callable[[int], None]) -> None:
        """Capture what `work` queues on a stream, replay it once, and wait for that.

        A capture that fails in torch would leave its allocator and generator in mid-capture.
        """
        with ExitStack() as undo:
            apart = self._api.CUstream_flags.CU_STREAM_NON_BLOCKING
            (stream,) = self._call("cuStreamCreate", int(apart))
            undo.callback(self._call, "cuStreamDestroy", stream)
            mode = self._api.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED
            self._call("cuStreamBeginCapture", stream, mode)
            try:
                work(int(stream))
            finally:
                (graph,) = self._call("cuStreamEndCapture", stream)
                undo.callback(self._call, "cuGraphDestroy", graph)
            (executable,) = self._call("cuGraphInstantiate", graph, 0)
            undo.callback(self._call, "cuGraphExecDestroy", executable)
            self._call("cuGraphLaunch", executable, stream)
            self._call("cuStreamSynchronize", stream)

    def write_word(self, stream: int, address: int, value: int) -> None:
        after_fence = self._api.CUstreamWriteValue_flags.CU_STREAM_WRITE_VALUE_DEFAULT
        self._call("cuStreamWriteValue32", stream, address, value, int(after_fence))

    def wait_for_word(self, stream: int, address: int, value: int) -> None:
        until_equal = self._api.CUstreamWaitValue_flags.CU_STREAM_WAIT_VALUE_EQ
        self._call("cuStreamWaitValue32", stream, address, value, int(until_equal))

    def launch_host_function(self, stream: int, function: Any, argument: int) -> None:
        """`function` is a cpu_ext.HostFunction."""
        code = self._launch(c_void_p(stream), c_void_p(function.address), c_void_p(argument))
        self._check("cuLaunchHostFunc", code)
