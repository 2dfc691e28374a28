"""Weights as the model means them, each decoded from the one or more tensors that store it."""

from collections.abc import Sequence
from pathlib import Path

import torch
from torch import Tensor

from vllm_hybrid_moe.checkpoint.stored import FLOATS, Stored
from vllm_hybrid_moe.formats import MXFP4, FourBit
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
        self._scale, stacked = scale, stored.shape[:-2]
        is_scale = scale.type in (*FLOATS, *EXPONENTS) and scale.shape[: len(stacked)] == stacked
        if len(stored.shape) < 2 or not is_scale:
            raise scale.unsupported(f"as the scale of {stored.name}")
        self._grid = (*scale.shape[len(stacked) :], 1, 1)[:2]
        self._block = block_of(self.shape, self._grid, blocks, scale)

    def decode(self, index: int | None = None) -> Tensor:
        scales = as_floats(self._scale, self._scale.at(index).read())
        values = self.stored.at(index).read()
        if values.dtype == torch.float8_e4m3fn and not _has_nan(values):
            # Thrice as fast as torch's own conversion.
            values = (values.view(torch.int8).short() << 7).bitwise_and_(~0x4000).view(torch.half)
            scales = scales * _E4M3_AS_HALF
        scales = scales.reshape(*values.shape[:-2], *self._grid)
        return self.stored.require_finite(scale_blocks(values.float(), scales, self._block))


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
        codes, exponents, _, group = self.coded(index)
        table = torch.tensor(_FP4_VALUES, dtype=torch.float32, device="cpu")
        values = table.index_select(0, codes.flatten().int()).view(codes.shape)
        scale_blocks(values, as_floats(self._scale, exponents), (1, group))
        self._scale.require_finite(values)
        return values.mT if self.transposed else values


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
