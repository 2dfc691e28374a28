"""Integers packed into 32-bit words: GPTQ, AWQ and compressed-tensors."""

import torch
from torch import Tensor

from vllm_hybrid_moe.checkpoint.config import Quantisation
from vllm_hybrid_moe.checkpoint.stored import DTYPES, FLOATS, Stored
from vllm_hybrid_moe.checkpoint.weights import Inexact, Weight, block_of, unpack_fields
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats import FourBit, Int4
from vllm_hybrid_moe.formats.expert import CodedMatrix

# Codes [out, in], then scales and zero points [out, groups].
_Unpacked = tuple[Tensor, Tensor, Tensor | None]

_WORD = 32
_WIDTHS = (2, 4, 8)
# Where AWQ puts each of a word's eight numbers.
_AWQ_PLACES = [0, 4, 1, 5, 2, 6, 3, 7]


class Integers(Weight):
    """scale × (code − zero point). Where no zero point is stored, it is the middle code."""

    def __init__(
        self, stored: Stored, scale: Stored, zeros: Stored | None, groups: Stored | None
    ) -> None:
        super().__init__(stored, scale, zeros, groups)
        self.scale, self.zeros, self._groups = scale, zeros, groups
        for part in filter(None, (stored, zeros)):
            if part.type != "I32" or len(part.shape) != 2 or not part.size:
                raise part.unsupported()
        if scale.type not in FLOATS or len(scale.shape) != 2 or not scale.size:
            raise scale.unsupported("as a scale")

    def _measure(
        self, bits: int, shape: tuple[int, int], grid: tuple[int, ...], stated: Quantisation
    ) -> None:
        """`grid` is the shape of the scales, with the outputs first."""
        self.bits, self.shape = bits, shape
        height, self.span = block_of(shape, grid, stated.blocks, self.scale)
        if height != 1:
            raise self.scale.unsupported(f"as the scale of {self.stored.name}")
        if self._groups and (self._groups.shape, self._groups.type) != (shape[1:], "I32"):
            raise self._groups.unsupported()
        self.has_zeros = self.zeros is not None and not stated.symmetric
        self.reordered = stated.reordered

    def _check_zeros(self, shape: tuple[int, int]) -> None:
        if self.zeros and self.zeros.shape != shape:
            raise self.zeros.unsupported(f"as the zero points of {self.stored.name}")

    def _check_bits(self, bits: float) -> int:
        if bits not in _WIDTHS:
            raise self.stored.unsupported(f"with {bits:g} bits a weight")
        return int(bits)

    def _unpack(self) -> _Unpacked:
        raise NotImplementedError

    def _scales(self) -> Tensor:
        return self.scale.require_finite(self.scale.read())

    def _scattered_groups(self) -> Tensor | None:
        """Each column's group, unless neighbouring columns make the groups."""
        if self._groups is None:
            return None
        groups = self._groups.read().long()
        if torch.equal(groups, torch.arange(len(groups), device="cpu") // self.span):
            return None
        if groups.min() < 0 or groups.max() >= -(-len(groups) // self.span):
            raise self._groups.unsupported("naming groups that have no scale")
        return groups

    def format(self) -> FourBit:
        if self.bits != 4:
            raise Inexact(f"experts of {self.bits} bits")
        if self.reordered:
            raise Inexact("groups in activation order (desc_act)")
        group = -1 if self.span >= self.shape[1] else self.span
        try:
            return Int4.of(group, DTYPES[self.scale.type], self.has_zeros)
        except HybridMoEError:
            raise Inexact(f"groups of {group}") from None

    def coded(self, index: int | None = None) -> CodedMatrix:
        if self._groups and self._scattered_groups() is not None:
            raise self._groups.unsupported("in an order that config.json does not declare")
        return CodedMatrix(*self._unpack(), self.span)

    def decode(self, index: int | None = None) -> Tensor:
        codes, scales, zeros = self._unpack()
        if zeros is None:
            zeros = torch.full_like(scales, 2 ** (self.bits - 1))
        values, scales, zeros = codes.contiguous().float(), scales.float(), zeros.float()
        groups, columns = self._scattered_groups(), self.shape[1]
        if groups is None and columns % self.span == 0:
            values.view(*scales.shape, -1).sub_(zeros[..., None]).mul_(scales[..., None])
        else:
            groups = torch.arange(columns, device="cpu") // self.span if groups is None else groups
            values.sub_(zeros[:, groups]).mul_(scales[:, groups])
        return self.scale.require_finite(values)


class Gptq(Integers):
    """Words run along the inputs: [in / word, out]. Zero points are [groups, out / word]."""

    def __init__(
        self,
        stored: Stored,
        scale: Stored,
        zeros: Stored,
        groups: Stored | None,
        idle_bias: Stored | None,
        stated: Quantisation,
    ) -> None:
        """AutoGPTQ gives a bias of zeros to a layer that has none."""
        super().__init__(stored, scale, zeros, groups)
        self._idle_bias = idle_bias
        self.parts += filter(None, [idle_bias])
        words, rows = stored.shape
        bits = self._check_bits(_WORD * zeros.shape[1] / rows)
        self._measure(bits, (rows, words * _WORD // bits), scale.shape[::-1], stated)
        self._check_zeros((scale.shape[0], zeros.shape[1]))
        ones = sum(1 << shift for shift in range(0, _WORD, bits))
        # Added to whole words, since taking one from a zero point of 0 borrowed from the next.
        self._zeros_offset = ones if stated.zeros_less_one else 0

    def _unpack(self) -> _Unpacked:
        assert self.zeros
        if self._idle_bias and self._idle_bias.read().any():
            raise self._idle_bias.unsupported("in a model whose experts have no biases")
        zeros = None
        # Like vLLM, take a symmetric model's word for it: tools disagree on what they store.
        if self.has_zeros:
            zeros = unpack_fields(self.zeros.read() + self._zeros_offset, self.bits).T
        return (unpack_fields(self.stored.read().T, self.bits), self._scales().T, zeros)


class Awq(Integers):
    """Words run along the outputs, in an order of their own: [in, out / word]."""

    def __init__(self, stored: Stored, scale: Stored, zeros: Stored, stated: Quantisation) -> None:
        super().__init__(stored, scale, zeros, None)
        columns, words = stored.shape
        self._measure(4, (words * len(_AWQ_PLACES), columns), scale.shape[::-1], stated)
        self._check_zeros((scale.shape[0], words))

    def _unpack(self) -> _Unpacked:
        def rows_of(stored: Stored) -> Tensor:
            fields = unpack_fields(stored.read().T, 4).view(stored.shape[1], -1, len(_AWQ_PLACES))
            return torch.stack([fields[..., place] for place in _AWQ_PLACES], 1).flatten(0, 1)

        assert self.zeros
        return (rows_of(self.stored), self._scales().T, rows_of(self.zeros))


class CompressedTensors(Integers):
    """Words run along the inputs: [out, in / word]. Zero points are [out / word, groups]."""

    def __init__(
        self,
        stored: Stored,
        scale: Stored,
        zeros: Stored | None,
        groups: Stored | None,
        bits: float,
        stated: Quantisation,
    ) -> None:
        super().__init__(stored, scale, zeros, groups)
        (rows, words), bits = stored.shape, self._check_bits(bits)
        self._measure(bits, (rows, words * _WORD // bits), scale.shape, stated)
        self._check_zeros((-(-rows * bits // _WORD), scale.shape[1]))
        self.reordered = groups is not None

    def _unpack(self) -> _Unpacked:
        zeros = None
        if self.zeros:
            zeros = unpack_fields(self.zeros.read().T, self.bits).T[: self.shape[0]]
        return (unpack_fields(self.stored.read(), self.bits), self._scales(), zeros)
