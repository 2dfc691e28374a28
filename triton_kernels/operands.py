"""What the kernels read and write. The named tuples reach them as tuples of pointers."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import (
    BASE_BITS,
    DOWN,
    GATE_UP,
    GROUP,
    NESTED,
    RESIDUAL_BITS,
    SWIGLU,
    TILE_ROWS,
    ActivationSpec,
    Code,
    groups_in,
)

ROUTES_DTYPES = (torch.int32, torch.float32, torch.int32, torch.uint8, torch.uint8)


def require_buffer(name: str, buffer: Tensor, dtype: torch.dtype, rows: int, *row: int) -> None:
    """A kernel sees only an address, so a wrong buffer would corrupt memory in silence."""
    fits = buffer.shape[1:] == row and len(buffer) >= rows
    if not fits or buffer.dtype != dtype or not buffer.is_contiguous():
        raise HybridMoEError(
            f"{name} is {buffer.dtype} {tuple(buffer.shape)} with strides {buffer.stride()}. "
            f"Pass a contiguous {dtype} {(rows, *row)}."
        )


def require_rows(name: str, matrix: Tensor, rows: int, columns: int) -> None:
    if matrix.shape != (rows, columns) or (columns > 1 and matrix.stride(1) != 1):
        raise HybridMoEError(
            f"{name} is {tuple(matrix.shape)} with strides {matrix.stride()}. "
            f"Pass {(rows, columns)} with contiguous rows."
        )


class Store(NamedTuple):
    """One layer's experts in device memory.

    A base slot is the expert's scales, then its base plane. A residual slot is its residual plane,
    and counts as present by its offset even where that plane is empty.
    """

    arena: Tensor  # uint8
    offsets: Tensor  # int64 [experts]: a multiple of 16, or -1 if the expert is absent


class Routes(NamedTuple):
    """A plan and its division of work. Every field is contiguous [tokens, top_k]."""

    experts: Tensor  # int32
    gates: Tensor  # float32
    blocks: Tensor  # int32
    pool_work: Tensor  # uint8 Work
    # uint8 Work. The device runs a BASE or FULL pair whole, and the base gate/up of a FINISH pair.
    device_work: Tensor

    @classmethod
    def empty(cls, tokens: int, top_k: int, device: torch.device | str) -> Self:
        return cls(*(torch.zeros(tokens, top_k, dtype=d, device=device) for d in ROUTES_DTYPES))

    def first(self, tokens: int) -> Self:
        return type(self)(*(field[:tokens] for field in self))

    def require(self, tokens: int, top_k: int) -> None:
        for name, field, dtype in zip(self._fields, self, ROUTES_DTYPES, strict=True):
            require_rows(f"routes.{name}", field, tokens, top_k)
            require_buffer(f"routes.{name}", field, dtype, tokens, top_k)


class Rotated(NamedTuple):
    """Rows of rotated activations in 16 bits. rotate.py describes both forms."""

    numbers: Tensor  # int16 or float16
    factors: Tensor  # float32


class Tables(NamedTuple):
    """What a layer keeps on the device, whichever experts are there."""

    bits: Tensor
    biases: Tensor | None
    codebook: Tensor | None
    byte_shifts: Tensor  # int32: 0, 8, 16 and 24


class Format(NamedTuple):
    """All that a kernel is compiled for, in plain numbers."""

    groups: int  # in the hidden size
    blocks: int  # in a slot
    shard: int
    shards: int
    kind: int
    spans: int  # scales in a group
    scale_type: int
    scale_size: int  # bytes of one scale
    scale_bytes: int  # of one group of one row, zero points included
    zero_points: bool
    zeros_in_tile: int  # the byte at which they start
    scales_in_slot: int  # bytes
    matrices: int  # 2 for gate and up, 1 for up alone
    bias_floats: int  # of an expert
    activation: int
    limit: float
    alpha: float
    beta: float
    gate_on_input: bool


@dataclass(frozen=True, eq=False)
class LayerFormat:
    """What the kernels need to know of a layer, wherever its experts are."""

    hidden: int
    blocks: int
    input_scale: Tensor  # float32 [hidden]
    bits: Tensor  # int32 [expert, projection, base or residual]
    # For each projection, the (base, residual) bits that some expert has.
    recipes: tuple[tuple[tuple[int, int], ...], ...]
    # (number, shards) under tensor parallelism, where `blocks` is the most that a shard has.
    shard: tuple[int, int]
    activation_spec: ActivationSpec
    code: Code
    # As in pack.PackedLayer: every shard has all of both.
    biases: Tensor | None
    codebook: Tensor | None

    @classmethod
    def of(cls, device: torch.device | str, layer: Any, shard: tuple[int, int] = (0, 1)) -> Self:
        """`layer` is a pack.PackedLayer."""
        shape = layer.shape
        return cls.on(
            *(device, shape.hidden, -(-shape.blocks // shard[1]), shape.bits, layer.input_scale),
            *(shard, shape.activation_spec, shape.code, layer.biases, layer.codebook),
        )

    @classmethod
    def on(
        cls,
        device: torch.device | str,
        hidden: int,
        blocks: int,
        bits: np.ndarray,
        input_scale: Tensor,
        shard: tuple[int, int] = (0, 1),
        activation_spec: ActivationSpec = SWIGLU,
        code: Code = NESTED,
        biases: Tensor | None = None,
        codebook: Tensor | None = None,
    ) -> Self:
        recipes = tuple(
            tuple(sorted({(base, residual) for base, residual in bits[:, projection].tolist()}))
            for projection in (GATE_UP, DOWN)
        )
        for base, residual in recipes[GATE_UP] + recipes[DOWN]:
            if code == NESTED and (base not in BASE_BITS or residual not in RESIDUAL_BITS):
                raise HybridMoEError(
                    f"The GPU kernels cannot read {base}+{residual} bits. Convert the model again "
                    f"with a base of {BASE_BITS} and a residual of {RESIDUAL_BITS} bits."
                )
        on_device = torch.tensor(bits.tolist(), dtype=torch.int32, device=device)
        scale = input_scale.to(device, torch.float32).contiguous()
        biases, codebook = (
            None if table is None else table.to(device).contiguous() for table in (biases, codebook)
        )
        return cls(
            hidden,
            blocks,
            scale,
            on_device,
            recipes,
            shard,
            activation_spec,
            code,
            biases,
            codebook,
        )

    @property
    def groups(self) -> int:
        return groups_in(self.hidden)

    @cached_property
    def constants(self) -> Format:
        code, activation_spec = self.code, self.activation_spec
        spans, matrices = GROUP // code.span, activation_spec.input_matrices
        return Format(
            groups=self.groups,
            blocks=self.blocks,
            shard=self.shard[0],
            shards=self.shard[1],
            kind=int(code.kind),
            spans=spans,
            scale_type=int(code.scale_type),
            scale_size=code.scale_type.nbytes,
            scale_bytes=code.scale_bytes,
            zero_points=code.zero_points,
            zeros_in_tile=TILE_ROWS * spans * code.scale_type.nbytes,
            scales_in_slot=self.blocks * (matrices + 1) * GROUP * self.groups * code.scale_bytes,
            matrices=matrices,
            bias_floats=0 if self.biases is None else self.biases.shape[1],
            activation=int(activation_spec.activation),
            limit=float(activation_spec.limit),
            alpha=float(activation_spec.alpha),
            beta=float(activation_spec.beta),
            gate_on_input=activation_spec.gate_on_input,
        )

    def base_bits(self, projection: int) -> tuple[int, ...]:
        return tuple(sorted({base for base, _ in self.recipes[projection]}))
