"""What the kernels read and write. The named tuples reach them as tuples of pointers."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats.base import RowTables
from vllm_hybrid_moe.formats.rows import RowFormat
from vllm_hybrid_moe.layout import DOWN, GATE_UP, GROUP, PLANE_BITS, TILE_ROWS, groups_in
from vllm_hybrid_moe.pack.layer import LayerShape, PackedLayer, Plane

ROUTES_DTYPES = (torch.int32, torch.float32, torch.int32, torch.float32, torch.uint8, torch.uint8)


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

    LayerShape.slot_parts says what a base slot and a residual slot hold. A slot counts as present
    by its offset even where it is empty.
    """

    arena: Tensor  # uint8. An empty one lies at address 0, so its offsets are addresses.
    offsets: Tensor  # int64 [experts]: a multiple of 16, or -1 if the expert is absent


class Routes(NamedTuple):
    """A plan and its division of work. Every field is contiguous [tokens, top_k]."""

    experts: Tensor  # int32
    gates: Tensor  # float32
    blocks: Tensor  # int32
    prices: Tensor  # float32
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


class Choices(NamedTuple):
    """What the kernels of selection hand to one another."""

    squares: Tensor  # float32 [token]: the sum of those of x * input_scale
    partial: Tensor  # float32 [pair, block, gate or up, GROUP]
    gate_up_depths: Tensor  # uint8, likewise
    down_spreads: Tensor  # float32 [pair, block, GROUP]
    down_depths: Tensor  # uint8, likewise
    bars: Tensor  # float32 [pair, block]: the least error that a plane must save; -1 to read all


class Tables(NamedTuple):
    """What a layer keeps on the device, whichever experts are there."""

    bits: Tensor
    biases: Tensor | None
    codebook: Tensor | None
    base_gain: Tensor | None
    byte_shifts: Tensor  # int32: 0, 8, 16 and 24
    totals: Tensor  # as in ExpertPass


class LayerConstants(NamedTuple):
    """All that a kernel is compiled for, in plain numbers. See layout.GpuDescriptor."""

    groups: int  # in the hidden size
    blocks: int  # in a slot
    shard: int
    shards: int
    rotated: bool
    superblocks: bool
    centred: bool
    unit: float
    base_unit: float
    headroom: float
    # The code of 0; or what is added to levels that are looked up, which must be unsigned.
    zero: int
    # Eight levels each, a byte a level; or 0.
    base_levels: int
    even_levels: int
    odd_levels: int
    # With a row for each neuron, the most planes that one may have; or 0.
    depth: int
    trellis: bool
    # For each plane: its first eight levels, its last eight, and the level of 0.
    low_levels: tuple[int, ...]
    high_levels: tuple[int, ...]
    middles: tuple[int, ...]
    joined_middle: int  # of all planes together
    errors: tuple[float, ...]  # by depth
    spans: int  # scales in a group
    scale_type: int
    scale_size: int  # bytes of one scale
    scale_bytes: int  # of one group of one row, zero points included
    global_scale_bytes: int  # of one matrix of a block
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
class DeviceLayer:
    """What the kernels need to know of a layer, wherever its experts are."""

    shape: LayerShape
    # (number, shards) under tensor parallelism.
    shard: tuple[int, int]
    input_scale: Tensor  # float32 [hidden]
    bits: Tensor  # int32 [expert, projection, base or residual]
    read_bytes: Tensor  # int64 [expert, Work]: of a block, whatever a price may spare
    # As in PackedLayer: every shard has all of each.
    biases: Tensor | None
    codebook: Tensor | None
    row_tables: RowTables | None

    @classmethod
    def of(
        cls, device: torch.device | str, layer: PackedLayer, shard: tuple[int, int] = (0, 1)
    ) -> Self:
        scale = layer.input_scale.to(device, torch.float32).contiguous()
        bits = torch.tensor(layer.shape.bits.tolist(), dtype=torch.int32, device=device)
        biases, codebook = (
            None if table is None else table.to(device).contiguous()
            for table in (layer.biases, layer.codebook)
        )
        row_tables = layer.row_tables and RowTables(*(t.to(device) for t in layer.row_tables))
        partial = layer.shape.part_bytes[Plane.BASE, :, GATE_UP]
        read = np.stack([0 * partial, *layer.shape.read_bytes, partial], 1)
        read_bytes = torch.tensor(read.tolist(), device=device)
        return cls(layer.shape, shard, scale, bits, read_bytes, biases, codebook, row_tables)

    @property
    def hidden(self) -> int:
        return self.shape.hidden

    @property
    def groups(self) -> int:
        return groups_in(self.hidden)

    @property
    def blocks(self) -> int:
        """The most that a shard has."""
        return -(-self.shape.blocks // self.shard[1])

    @cached_property
    def recipes(self) -> tuple[tuple[tuple[int, int], ...], ...]:
        """For each projection, the (base, residual) bits that some expert has.

        With a row for each neuron there is one mix, that of the rows with the most planes.
        """
        bits = self.shape.bits
        if self.shape.format.by_neuron:
            return tuple(((PLANE_BITS, PLANE_BITS * n),) for n in bits.any(0).sum(-1).tolist())
        by_projection = (bits[:, projection].tolist() for projection in (GATE_UP, DOWN))
        return tuple(tuple(sorted(set(map(tuple, bits)))) for bits in by_projection)

    @cached_property
    def constants(self) -> LayerConstants:
        format, spec = self.shape.format, self.shape.activation_spec
        gpu, spans, matrices = format.gpu, GROUP // format.span, spec.input_matrices
        zero = -min(gpu.levels + gpu.base_levels) if gpu.levels else gpu.zero

        def table(levels: tuple[int, ...], lift: int = zero) -> int:
            return int.from_bytes(bytes(level + lift for level in levels), "little")

        lifted = [(levels, max(0, -min(levels))) for levels in gpu.row_levels]

        return LayerConstants(
            groups=self.groups,
            blocks=self.blocks,
            shard=self.shard[0],
            shards=self.shard[1],
            rotated=gpu.rotated,
            superblocks=gpu.superblocks,
            centred=gpu.centred,
            unit=gpu.unit,
            base_unit=gpu.base_unit,
            headroom=gpu.headroom,
            zero=zero,
            base_levels=table(gpu.base_levels),
            even_levels=table(gpu.levels[::2]),
            odd_levels=table(gpu.levels[1::2]),
            depth=len(lifted),
            trellis=gpu.trellis,
            low_levels=tuple(table(levels[:8], lift) for levels, lift in lifted),
            high_levels=tuple(table(levels[8:], lift) for levels, lift in lifted),
            middles=tuple(zero + lift for _, lift in lifted),
            joined_middle=zero + sum(lift for _, lift in lifted),
            errors=tuple(map(float, format.errors)) if isinstance(format, RowFormat) else (),
            spans=spans,
            scale_type=int(format.scale_type),
            scale_size=format.scale_type.nbytes,
            scale_bytes=format.scale_bytes,
            global_scale_bytes=format.global_scale_bytes,
            zero_points=format.zero_points,
            zeros_in_tile=TILE_ROWS * spans * format.scale_type.nbytes,
            scales_in_slot=self.blocks * int(self.shape.block_bytes[Plane.SCALES, 0]),
            matrices=matrices,
            bias_floats=0 if self.biases is None else self.biases.shape[1],
            activation=int(spec.activation),
            limit=float(spec.limit),
            alpha=float(spec.alpha),
            beta=float(spec.beta),
            gate_on_input=spec.gate_on_input,
        )
