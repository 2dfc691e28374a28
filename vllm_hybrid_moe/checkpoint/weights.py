"""Weights as the model means them, each decoded from the one or more tensors that store it."""

import math
from collections.abc import Sequence
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.checkpoint.stored import FLOATS, Stored
from vllm_hybrid_moe.formats import MXFP4, NVFP4, FourBit
from vllm_hybrid_moe.formats.expert import CodedMatrix

Block = tuple[int, int]
FP8 = ("F8_E4M3", "F8_E5M2")
EXPONENTS = ("F8_E8M0", "U8")

_FP4_SIZES = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
_FP4_VALUES = (*_FP4_SIZES, *(-size for size in _FP4_SIZES))
# An E4M3 number, moved into the bits of an fp16, reads this many times too small.
_E4M3_AS_HALF = 256


class Inexact(Exception):
    """Says what a weight is, when a pack cannot hold its codes as they are."""


class Weight:
    """One plain tensor. `index` picks an expert where the first dimension stacks them."""

    # The unquantised checkpoint holds it as [in, out], and its codes run the other way.
    transposed = False

    def __init__(self, stored: Stored, *others: Stored | None) -> None:
        self.stored, self.shape = stored, stored.shape
        self.parts = [stored, *filter(None, others)]

    @property
    def files(self) -> frozenset[Path]:
        return frozenset(part.file for part in self.parts)

    def decode(self, index: int | None = None) -> Tensor:
        """In float32, and finite."""
        return self.stored.require_finite(self.stored.at(index).read().float())

    def format(self) -> FourBit:
        """The pack's format that holds this weight exactly. Raises Inexact if there is none."""
        raise Inexact(f"experts of type {self.stored.type}")

    def coded(self, index: int | None = None) -> CodedMatrix:
        """Only for a weight that has a `format`."""
        raise NotImplementedError


class Scaled(Weight):
    """FP8 or int8, with a scale for the tensor, for each row, or for each block."""

    def __init__(self, stored: Stored, scale: Stored, blocks: Sequence[Block]) -> None:
        super().__init__(stored, scale)
        stacked = stored.shape[:-2]
        if len(scale.shape) == 4 and scale.shape[1::2] == (1, 1) and not stacked:  # ModelOpt's
            scale = scale._replace(shape=scale.shape[::2])
        # One number may serve a whole stack.
        self._scale, self._is_shared = scale, math.prod(scale.shape) == 1
        stacked = () if self._is_shared else stacked
        is_scale = scale.type in (*FLOATS, *EXPONENTS) and scale.shape[: len(stacked)] == stacked
        if len(stored.shape) < 2 or not is_scale:
            raise scale.unsupported(f"as the scale of {stored.name}")
        self._grid = (*scale.shape[len(stacked) :], 1, 1)[:2]
        self._block = block_of(self.shape, self._grid, blocks, scale)

    def decode(self, index: int | None = None) -> Tensor:
        scales = as_floats(self._scale, self._scale.at(None if self._is_shared else index).read())
        values = self.stored.at(index).read()
        if values.dtype == torch.float8_e4m3fn and not _has_nan(values):
            # Thrice as fast as torch's own conversion.
            bits = _widened(values.view(torch.int8), np.int16)
            values = bits.bitwise_left_shift_(7).bitwise_and_(~0x4000).view(torch.half)
            scales = scales * _E4M3_AS_HALF
        scales = scales.reshape(*(() if self._is_shared else values.shape[:-2]), *self._grid)
        values = scale_blocks(_widened(values, np.float32), scales, self._block)
        return self.stored.require_finite(values)


class Mxfp4(Weight):
    """Two E2M1 numbers a byte, the low half first, and a power of two for every 32."""

    def __init__(self, stored: Stored, scale: Stored, transposed: bool = False) -> None:
        super().__init__(stored, scale)
        self._scale, self.transposed = scale, transposed
        if (
            len(scale.shape) < 2
            or scale.type not in EXPONENTS
            or stored.shape[: len(scale.shape) - 1] != scale.shape[:-1]
            or 2 * stored.size != MXFP4.span * scale.size
        ):
            raise scale.unsupported(f"as the MXFP4 scale of {stored.name}")
        *stacked, rows, groups = scale.shape
        matrix = rows, groups * MXFP4.span
        self.shape = (*stacked, *(matrix[::-1] if transposed else matrix))

    def format(self) -> FourBit:
        return MXFP4

    def coded(self, index: int | None = None) -> CodedMatrix:
        exponents = self._scale.at(index).read().view(torch.uint8)
        as_floats(self._scale, exponents)
        packed = self.stored.at(index).data().view(*exponents.shape[:-1], -1)
        return CodedMatrix(unpack_fields(packed, 4), exponents, None, MXFP4.span)

    def decode(self, index: int | None = None) -> Tensor:
        codes, exponents, *_ = self.coded(index)
        values = _fp4_values(codes, as_floats(self._scale, exponents), self._scale)
        return values.mT if self.transposed else values


class Nvfp4(Weight):
    """Such numbers, an E4M3 scale for every 16, and a global scale for each matrix.

    ModelOpt multiplies by that, and compressed-tensors divides. Neither is the other to the bit.
    """

    def __init__(self, stored: Stored, scale: Stored, whole: Stored, divides: bool) -> None:
        super().__init__(stored, scale, whole)
        self._scale, self._whole, self._divides = scale, whole, divides
        # Llama 4 stacks its experts as [in, out].
        self.transposed = len(scale.shape) == 3 and stored.shape[-1:] == scale.shape[-1:]

        def widened(times: int) -> tuple[int, ...]:
            axis = len(scale.shape) - 1 - self.transposed
            return tuple(size * times if n == axis else size for n, size in enumerate(scale.shape))

        if len(scale.shape) < 2 or not scale.size or stored.shape != widened(NVFP4.span // 2):
            raise scale.unsupported(f"as the NVFP4 scale of {stored.name}")
        self.shape, stacked = widened(NVFP4.span), scale.shape[:-2]
        # In a stack, gate and up may have one each.
        shapes = (), (1,), stacked, (*stacked, 1), (*stacked, 2 if stacked else 1)
        if whole.type not in FLOATS or whole.shape not in shapes:
            raise whole.unsupported(f"as the global scale of {stored.name}")

    def format(self) -> FourBit:
        return NVFP4

    def coded(self, index: int | None = None) -> CodedMatrix:
        packed, scales = (part.at(index).read() for part in (self.stored, self._scale))
        packed, scales = (packed.mT, scales.mT) if self.transposed else (packed, scales)
        floats = as_floats(self._scale, scales)
        is_shared = math.prod(self._whole.shape) == 1
        whole = self._whole.at(None if is_shared else index).read().float()
        whole = whole.view(*(() if is_shared else scales.shape[:-2]), -1)
        whole = whole.repeat_interleave(scales.shape[-2] // whole.shape[-1], -1)
        # The libraries give a matrix of zeros a global scale of 0 or infinity.
        whole = (whole if floats.any() else torch.ones_like(whole)).expand(scales.shape[:-1])
        self._whole.require_finite(torch.stack([whole, 1 / whole]) if self._divides else whole)
        ones = torch.ones_like(whole)
        ratio = torch.stack([ones, whole] if self._divides else [whole, ones], -1)
        return CodedMatrix(unpack_fields(packed, 4), floats, None, NVFP4.span, ratio)

    def decode(self, index: int | None = None) -> Tensor:
        codes, scales, _, _, ratio = self.coded(index)
        assert ratio is not None
        values = _fp4_values(codes, scales * ratio[..., :1] / ratio[..., 1:], self._scale)
        return values.mT if self.transposed else values


def _fp4_values(codes: Tensor, scales: Tensor, source: Stored) -> Tensor:
    table = torch.tensor(_FP4_VALUES, dtype=torch.float32, device="cpu")
    values = table.index_select(0, codes.flatten().int()).view(codes.shape)
    group = codes.shape[-1] // scales.shape[-1]
    return source.require_finite(scale_blocks(values, scales, (1, group)))


def _widened(values: Tensor, dtype: type[np.number]) -> Tensor:
    """A copy in NumPy's huge pages. In torch's, page faults take a sixth of a conversion."""
    return torch.from_numpy(np.empty(values.shape, dtype)).copy_(values)


def _has_nan(e4m3: Tensor) -> bool:
    return bool(e4m3.view(torch.uint8).max() == 0xFF or e4m3.view(torch.int8).max() == 0x7F)


def as_floats(stored: Stored, values: Tensor) -> Tensor:
    """Finite float32. An unsigned byte is a scale, and stands for a power of two."""
    if values.dtype == torch.uint8:
        values = values.view(torch.float8_e8m0fnu)
    return stored.require_finite(values.float())


def unpack_fields(packed: Tensor, bits: int) -> Tensor:
    """Along the last dimension, the lowest bits first, as uint8."""
    data = packed.flatten().contiguous().view(torch.uint8)
    fields = [(data >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(fields, -1).view(*packed.shape[:-1], -1)


def block_of(
    shape: Sequence[int], grid: Sequence[int], stated: Sequence[Block], scale: Stored
) -> Block:
    """The rows and columns that share a scale. Only a stated block may be cut by the edge."""
    (rows, columns), (down, across) = shape[-2:], grid
    if rows and columns and down and across and len(scale.shape) <= len(shape):
        for height, width in (block for block in stated if min(block) > 0):
            if (-(-rows // height), -(-columns // width)) == (down, across):
                return height, width
        if rows % down == columns % across == 0:
            return rows // down, columns // across
    raise scale.unsupported(f"as the scale of a matrix of shape {list(shape)}")


def scale_blocks(values: Tensor, scales: Tensor, block: Block) -> Tensor:
    """In place."""
    (rows, columns), (height, width) = values.shape[-2:], block
    scales = scales.repeat_interleave(min(height, rows), -2)[..., :rows, :]
    if columns % width:
        return values.mul_(scales.repeat_interleave(min(width, columns), -1)[..., :columns])
    values.unflatten(-1, (-1, width)).mul_(scales[..., None])
    return values
