"""Weights in ggml's types, with llama.cpp's rearrangements undone."""

from collections.abc import Callable, Mapping
from math import prod
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.checkpoint.stored import FLOATS, Stored
from vllm_hybrid_moe.checkpoint.weights import Weight, as_floats
from vllm_hybrid_moe.formats import MXFP4, FourBit, Int4
from vllm_hybrid_moe.formats.expert import CodedMatrix

# In a block of Q4_0 or MXFP4.
_NIBBLES = 32


def dequantise(stored: Stored) -> Tensor:
    import gguf

    if stored.type in FLOATS:
        return stored.require_finite(stored.read().float())
    rows = stored.data().numpy().reshape(prod(stored.shape[:-1]), -1)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(rows, gguf.GGMLQuantizationType[stored.type])
    return stored.require_finite(torch.from_numpy(values).view(stored.shape))


def can_dequantise(kind: str) -> bool:
    import gguf

    ggml_type = gguf.GGMLQuantizationType[kind]
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[ggml_type][1]), np.uint8), ggml_type)
    except NotImplementedError:
        return False
    return True


class Ggml(Weight):
    def decode(self, index: int | None = None) -> Tensor:
        return dequantise(self.stored.at(index)).view(self.shape[index is not None :])

    def format(self) -> FourBit:
        if self.stored.type == "Q4_0":
            return Int4.of(_NIBBLES, torch.float16, zero_points=False)
        return MXFP4 if self.stored.type == "MXFP4" else super().format()

    def coded(self, index: int | None = None) -> CodedMatrix:
        """A block is its scale, then bytes whose low halves come before their high halves."""
        stored, scale_bytes = self.stored.at(index), self.format().scale_type.nbytes
        blocks = stored.data().view(stored.shape[0], -1, scale_bytes + _NIBBLES // 2)
        scales, packed = blocks[..., :scale_bytes].flatten(1), blocks[..., scale_bytes:]
        scales = scales.contiguous().view(torch.float16) if stored.type == "Q4_0" else scales
        as_floats(stored, scales)
        codes = torch.cat([packed & 0xF, packed >> 4], -1).flatten(1)
        return CodedMatrix(codes, scales, None, _NIBBLES)

    def start(self, values: int) -> Tensor:
        """At least that many of the first values, or all."""
        if len(self.stored.shape) == 1:
            return self.decode()
        return dequantise(self.stored.first(-(-values // prod(self.stored.shape[1:]))))


class _Reordered(Ggml):
    """The `rows` of its parts, laid one below the other, after the function `then`."""

    def __init__(
        self,
        *parts: Stored,
        rows: np.ndarray | None = None,
        then: Callable[[Tensor], Tensor] = lambda values: values,
    ) -> None:
        super().__init__(*parts)
        self.shape = sum(part.shape[0] for part in parts), *self.stored.shape[1:]
        self._rows, self._then = np.arange(self.shape[0]) if rows is None else rows.flatten(), then
        if len(self._rows) != self.shape[0] or len({part.shape[1:] for part in parts}) > 1:
            raise self.stored.unsupported(f"where {len(self._rows)} rows are expected")

    def decode(self, index: int | None = None) -> Tensor:
        return self.start(prod(self.shape)).view(self.shape)

    def start(self, values: int) -> Tensor:
        rows = self._rows[: -(-values // prod(self.shape[1:]))]
        needed = int(rows.max()) + 1
        is_short = len(self.shape) > 1 and needed < self.stored.shape[0]
        parts = [self.stored.first(needed)] if is_short else self.parts
        return self.stored.require_finite(self._then(torch.cat([*map(dequantise, parts)])[rows]))


class Absorbed(Ggml):
    """DeepSeek's kv_b_proj, which llama.cpp cuts into keys, transposed, and values."""

    def __init__(self, keys: Stored, values: Stored) -> None:
        super().__init__(keys, values)
        if len(keys.shape) != 3 or values.shape[::2] != keys.shape[:2] or len(values.shape) != 3:
            raise keys.unsupported(f"beside {values.name}")
        heads, rank, key_rows = keys.shape
        self.shape = heads * (key_rows + values.shape[1]), rank

    def decode(self, index: int | None = None) -> Tensor:
        return self.start(prod(self.shape))

    def start(self, values: int) -> Tensor:
        heads = -(-values * self.stored.shape[0] // prod(self.shape))
        key_rows, value_rows = (dequantise(part.first(heads)) for part in self.parts)
        return torch.cat([key_rows.mT, value_rows], 1).flatten(0, 1)


def interleaved(stored: Stored, heads: int) -> Ggml:
    """llama.cpp rotates neighbouring pairs of a head's rows, and Transformers its two halves."""
    if stored.shape[0] % (2 * heads):
        raise stored.unsupported(f"for {heads} heads")
    return _Reordered(stored, rows=np.arange(stored.shape[0]).reshape(heads, -1, 2).swapaxes(1, 2))


class DeltaNet:
    """Qwen's linear attention. In Transformers, the value heads of one key head are neighbours."""

    def __init__(self, config: Mapping[str, Any], is_tiled: bool) -> None:
        """`is_tiled`: the file has each key head's first value head, then each one's second."""
        self._key_heads, heads = config["linear_num_key_heads"], config["linear_num_value_heads"]
        self._keys = self._key_heads * config["linear_key_head_dim"]
        self._heads, size = np.arange(heads), config["linear_value_head_dim"]
        if is_tiled:
            self._heads = self._heads.reshape(-1, self._key_heads).T.flatten()
        self._values = (self._heads[:, None] * size + np.arange(size)).flatten()
        self._qkv = np.concatenate([np.arange(2 * self._keys), 2 * self._keys + self._values])

    def weight(self, name: str, stored: Stored) -> Ggml:
        match name.removesuffix(".weight").partition(".linear_attn.")[2]:
            case "" if name.endswith("norm.weight"):
                return _Reordered(stored, then=lambda values: values - 1)
            case "A_log":
                return _Reordered(stored, rows=self._heads, then=lambda a: a.neg().log())
            case "dt_bias" | "in_proj_a" | "in_proj_b":
                return _Reordered(stored, rows=self._heads)
            case "in_proj_qkv":
                return _Reordered(stored, rows=self._qkv)
            case "in_proj_z":
                return _Reordered(stored, rows=self._values)
            case "conv1d":
                weight = _Reordered(stored, rows=self._qkv)
                weight.shape = stored.shape[0], 1, stored.shape[-1]
                return weight
            case "out_proj":
                if stored.shape[-1] != len(self._values):
                    raise stored.unsupported(f"where {len(self._values)} columns are expected")
                return _Reordered(stored, then=lambda values: values[:, self._values])
        return Ggml(stored)

    def joined(self, qkv: Stored, z: Stored) -> Ggml:
        """Qwen3-Next has q, k, v and z in one matrix, a key head at a time."""
        sizes = self._keys, self._keys, len(self._values), len(self._values)
        parts = np.split(np.arange(sum(sizes)), np.cumsum(sizes[:-1]))
        return _Reordered(qkv, z, rows=np.hstack([p.reshape(self._key_heads, -1) for p in parts]))
