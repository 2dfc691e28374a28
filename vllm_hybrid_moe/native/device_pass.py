"""The CPU kernels on the calling thread, for the emulated device: cpu_ext/device_pass.h."""

from typing import Any

from torch import Tensor

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.library import cpu_ext, kernels
from vllm_hybrid_moe.native.tables import LayerTable, native_layer


class DevicePass:
    """`pairs` is contiguous experts, gates, blocks, prices and work. Tables hold addresses."""

    def __init__(self, max_num_tokens: int, top_k: int, groups: int, max_blocks: int) -> None:
        shape = cpu_ext.PassShape(
            max_num_tokens=max_num_tokens,
            top_k=top_k,
            groups=groups,
            max_blocks=max_blocks,
            shards=1,
        )
        try:
            self._pass = cpu_ext.DevicePass(kernels(), shape)
        except MemoryError:
            raise HybridMoEError(
                "There is no memory left for the device's scratch. Free some."
            ) from None

    def run(self, table: LayerTable, x: Tensor, pairs: tuple[Tensor, ...], y: Tensor) -> int:
        """Returns the bytes that prices spared."""
        if not self._pass.run(native_layer(table), _round(pairs, x=x, y=y), len(x)):
            raise HybridMoEError("The device was given an expert or width that its layer lacks.")
        return self._pass.take_unread_bytes()

    def write_partials(
        self, table: LayerTable, x: Tensor, pairs: tuple[Tensor, ...], partial: Tensor
    ) -> None:
        self._pass.write_partials(native_layer(table), _round(pairs, x=x, partial=partial), len(x))


def _round(pairs: tuple[Tensor, ...], **buffers: Tensor) -> Any:
    experts, gates, blocks, prices, work = pairs
    return cpu_ext.Round(
        experts=experts, gates=gates, blocks=blocks, prices=prices, work=work, **buffers
    )
