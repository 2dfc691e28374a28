"""The few calls of NVIDIA's driver that torch does not offer. docs/gpu.md cites each."""

import ctypes
from ctypes import c_void_p
from typing import Any

import numpy as np

from vllm_hybrid_moe.errors import HybridMoEError


class NotSupported(HybridMoEError):
    pass


class Driver:
    """The calling thread must have a current context, as it has once torch has used the GPU."""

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
            result = self._api.CUresult(code)
            kind = NotSupported if result.name == "CUDA_ERROR_NOT_SUPPORTED" else HybridMoEError
            raise kind(
                f"NVIDIA's driver answered {name} with {result.name} ({code}). "
                "Run `hybrid-moe doctor`."
            )

    def register(self, memory: np.ndarray) -> int:
        """Lock whole pages in RAM. Returns the address at which the GPU sees them."""
        flags = self._api.CU_MEMHOSTREGISTER_PORTABLE | self._api.CU_MEMHOSTREGISTER_DEVICEMAP
        self._call("cuMemHostRegister", memory.ctypes.data, memory.nbytes, flags)
        (address,) = self._call("cuMemHostGetDevicePointer", memory.ctypes.data, 0)
        return int(address)

    def unregister(self, memory: np.ndarray) -> None:
        self._call("cuMemHostUnregister", memory.ctypes.data)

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
