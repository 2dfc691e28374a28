"""The CPU kernels on the calling thread, for the host device: cpu_ext/device_pass.cpp."""

import ctypes
from ctypes import c_bool, c_int, c_int32, c_void_p
from typing import Any

from torch import Tensor

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.library import destroy_with, function, kernels
from vllm_hybrid_moe.native.tables import LayerTable, native_layer
from vllm_hybrid_moe.native.unit import WHOLE


class DevicePass:
    """`pairs` is contiguous experts, gates, blocks and work. A table holds true addresses."""

    def __init__(self, max_num_tokens: int, top_k: int, groups: int, max_blocks: int) -> None:
        shape = (c_int32 * 6)(max_num_tokens, top_k, groups, max_blocks, *WHOLE)
        create = function("hm_device_pass_create", c_void_p, c_void_p, c_void_p)
        self._handle: int = create(kernels(), shape)
        if not self._handle:
            raise HybridMoEError("There is no memory left for the device's scratch. Free some.")
        destroy_with(self, "hm_device_pass_destroy", self._handle)

    def run(self, table: LayerTable, x: Tensor, pairs: tuple[Tensor, ...], y: Tensor) -> None:
        if not self._call("hm_device_pass_run", c_bool, table, x, *pairs, None, y):
            raise HybridMoEError("The device was given an expert or width that its layer lacks.")

    def write_partials(
        self, table: LayerTable, x: Tensor, pairs: tuple[Tensor, ...], partial: Tensor
    ) -> None:
        self._call("hm_device_pass_write_partials", None, table, x, *pairs, partial, None)

    def _call(
        self, name: str, result: Any, table: LayerTable, x: Tensor, *others: Tensor | None
    ) -> Any:
        layer = native_layer(table)
        buffers = (c_void_p * 7)(*(None if t is None else t.data_ptr() for t in (x, *others)))
        call = function(name, result, c_void_p, c_void_p, c_void_p, c_int)
        return call(self._handle, ctypes.addressof(layer), buffers, len(x))
