"""One layer's experts in split form: where each byte lies, and what it stands for."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np
from torch import Tensor

from vllm_hybrid_moe.formats import NESTED, QuantFormat
from vllm_hybrid_moe.formats.base import RowTables, StoredMatrix
from vllm_hybrid_moe.formats.expert import Biases, Expert
from vllm_hybrid_moe.layout import (
    DOWN,
    GATE_UP,
    GROUP,
    MAX_DEPTH,
    SWIGLU,
    ActivationSpec,
    groups_in,
)
from vllm_hybrid_moe.native.tables import EXPERT_PLANES, LayerTable


class Plane(IntEnum):
    BASE = 0
    RESIDUAL = 1
    SCALES = 2


class SlotPart(NamedTuple):
    """The same stretch of each block of a plane. Both arrays are int64 [expert], in bytes."""

    plane: Plane
    start: np.ndarray
    size: np.ndarray


@dataclass(frozen=True, eq=False)
class LayerShape:
    hidden: int
    intermediate: int
    # uint8 [expert, GATE_UP or DOWN, Plane.BASE or Plane.RESIDUAL]; but see formats/rows.py.
    bits: np.ndarray
    activation_spec: ActivationSpec = SWIGLU
    format: QuantFormat = NESTED

    @classmethod
    def uniform(
        cls,
        experts: int,
        hidden: int,
        intermediate: int,
        recipe: tuple[int, int] | QuantFormat,
        activation_spec: ActivationSpec = SWIGLU,
    ) -> Self:
        """`recipe` is the nested format's base and residual bits, or another format."""
        format, own = (recipe, recipe.bits) if isinstance(recipe, QuantFormat) else (NESTED, recipe)
        bits = np.full((experts, 2, 2), own, np.uint8)
        return cls(hidden, intermediate, bits, activation_spec, format)

    @property
    def experts(self) -> int:
        return len(self.bits)

    @property
    def padded_hidden(self) -> int:
        return groups_in(self.hidden) * GROUP

    @property
    def blocks(self) -> int:
        return groups_in(self.intermediate)

    @property
    def expert_weights(self) -> int:
        return (self.activation_spec.input_matrices + 1) * self.hidden * self.intermediate

    @cached_property
    def part_bytes(self) -> np.ndarray:
        """int64 [plane, expert, projection]: a block holds its gate/up part, then its down part."""
        groups = groups_in(self.hidden)
        rows = np.full((len(Plane), self.experts, 2), self.format.row_scale_bytes(groups), np.int64)
        rows[: Plane.SCALES] = groups * self.format.code_bytes(self.bits).transpose(2, 0, 1)
        matrices = rows * GROUP
        matrices[Plane.SCALES] += self.format.global_scale_bytes
        return matrices * np.array([self.activation_spec.input_matrices, 1])

    @cached_property
    def block_bytes(self) -> np.ndarray:
        """int64 [plane, expert]"""
        return self.part_bytes.sum(-1)

    @cached_property
    def read_bytes(self) -> np.ndarray:
        """int64 [critical or not, expert]: what a pair reads of each block, at index `critical`."""
        base, residual, scales = self.block_bytes
        unread = self.part_bytes[Plane.BASE].sum(-1, where=self.format.residual_is_copy)
        return np.stack([base + scales, base + scales + residual - unread])

    @cached_property
    def slot_parts(self) -> tuple[list[SlotPart], list[SlotPart]]:
        """What a device holds of an expert, in order: in its base slot, and in its residual slot.

        A row of down is read only once its neuron is known, so its base goes with the residual.
        """
        start = np.zeros(self.experts, np.int64)
        base, residual, scales = (SlotPart(p, start, self.block_bytes[p]) for p in Plane)
        if not self.format.by_neuron:
            return [scales, base], [residual]
        gate_up, down = self.part_bytes[Plane.BASE].T
        return [scales, base._replace(size=gate_up)], [
            SlotPart(Plane.BASE, gate_up, down),
            residual,
        ]

    @cached_property
    def slot_bytes(self) -> np.ndarray:
        """int64 [base or residual slot, expert], for each block."""
        return np.array([sum(part.size for part in parts) for parts in self.slot_parts])

    @property
    def bias_floats(self) -> int:
        """Of one expert: gate's and up's for each block, then down's. All are padded."""
        return self.blocks * self.activation_spec.input_matrices * GROUP + self.padded_hidden

    @cached_property
    def offsets(self) -> np.ndarray:
        """int64 [plane, expert + 1]: where each expert starts, and last the plane's size."""
        return np.pad((self.block_bytes * self.blocks).cumsum(-1), ((0, 0), (1, 0)))

    @property
    def expert_sizes(self) -> np.ndarray:
        return self.block_bytes.sum(0) * self.blocks

    @property
    def base_bytes(self) -> int:
        """With the scales."""
        return int(self.offsets[[Plane.BASE, Plane.SCALES], -1].sum())

    @property
    def nbytes(self) -> int:
        return int(self.offsets[:, -1].sum())


def bits_for_each_weight(shapes: Sequence[LayerShape], *planes: Plane) -> float:
    size = sum(int(shape.offsets[list(planes), -1].sum()) for shape in shapes)
    return 8 * size / sum(shape.experts * shape.expert_weights for shape in shapes)


def by_layer(arrays: Sequence[np.ndarray]) -> np.ndarray:
    """[..., layer, expert] from each layer's [..., expert]. Experts that one lacks get zeros."""
    most = max(array.shape[-1] for array in arrays)
    stacked = np.zeros((*arrays[0].shape[:-1], len(arrays), most), np.result_type(*arrays))
    for row, array in enumerate(arrays):
        stacked[..., row, : array.shape[-1]] = array
    return stacked


def padded(scale: Tensor) -> np.ndarray:
    return np.pad(scale.numpy(), (0, -len(scale) % GROUP))


def row_fields(tables: RowTables | None) -> dict[str, Any]:
    """Those of a LayerTable."""
    if tables is None:
        return {}
    gain, energy = tables.base_gain.item(), tables.energy.item()
    return {"output_scale": padded(tables.output_scale), "base_gain": gain, "energy": energy}


@dataclass(frozen=True, eq=False)
class PackedLayer:
    shape: LayerShape
    # float32 [hidden]. Gate and up are stored for x * input_scale.
    input_scale: Tensor
    # Flat uint8, indexed by Plane.
    planes: tuple[Tensor, ...]
    # float32 [expert, shape.bias_floats], if the experts have biases.
    biases: Tensor | None = None
    # If the format has one.
    codebook: Tensor | None = None
    row_tables: RowTables | None = None

    def expert_bytes(self, plane: Plane, expert: int) -> Tensor:
        start, end = self.shape.offsets[plane, expert : expert + 2]
        return self.planes[plane][start:end]

    def spans(self, experts: np.ndarray) -> np.ndarray:
        """int64 [run, start or end]: the addresses of each run of the experts, a mask."""
        steps = np.diff(experts[: self.shape.experts], prepend=False, append=False)
        edges = np.flatnonzero(steps).reshape(-1, 2)
        return np.concatenate(
            [
                own[edges] + plane.data_ptr()
                for own, plane in zip(self.shape.offsets, self.planes, strict=True)
            ]
        )

    def table(self, origin: int = 0) -> LayerTable:
        """For the CPU's kernels, with addresses counted from `origin`."""
        shape = self.shape
        experts = np.zeros(shape.experts, EXPERT_PLANES)
        starts = np.array([plane.data_ptr() - origin for plane in self.planes])
        experts["planes"] = shape.offsets[:, :-1].T + starts
        experts["bits"] = shape.bits
        biases, codebook = (None if t is None else t.numpy() for t in (self.biases, self.codebook))
        return LayerTable(
            experts,
            padded(self.input_scale),
            blocks=shape.blocks,
            block_bytes=shape.block_bytes,
            activation_spec=shape.activation_spec,
            format=shape.format.cpu,
            biases=biases,
            codebook=codebook,
            **row_fields(self.row_tables),
        )

    def stored(
        self, expert: int, projection: int, precise: bool, depth: int = MAX_DEPTH
    ) -> StoredMatrix:
        """Gate/up is [rows of every block, hidden], and down [blocks * hidden, GROUP]."""
        shape = self.shape

        def part(plane: Plane) -> Tensor:
            size = int(shape.block_bytes[plane, expert])
            blocks = self.expert_bytes(plane, expert).view(shape.blocks, size)
            return blocks.split(shape.part_bytes[plane, expert].tolist(), 1)[projection].flatten()

        rows, columns = shape.activation_spec.input_matrices * GROUP, shape.padded_hidden
        if projection == DOWN:
            rows, columns = shape.padded_hidden, GROUP
        return StoredMatrix(
            projection,
            shape.blocks * rows,
            columns,
            shape.bits[expert, projection].tolist(),
            base=part(Plane.BASE),
            residual=part(Plane.RESIDUAL) if precise else None,
            scales=part(Plane.SCALES),
            hidden=shape.padded_hidden,
            blocks=shape.blocks,
            depth=depth,
            base_gain=self.row_tables.base_gain.item() if self.row_tables else 1,
        )

    def dequantise(self, expert: int, precise: bool, depth: int = MAX_DEPTH) -> Expert:
        """W^Q, or W^Q + W^R if `precise`, with the padding undone. `depth` limits rows' planes."""
        shape = self.shape
        gate_up, down = (
            shape.format.decode(self.stored(expert, n, precise, depth)) for n in (GATE_UP, DOWN)
        )
        down = down.view(shape.blocks, -1, GROUP).transpose(0, 1).flatten(1)
        down = down[: shape.hidden, : shape.intermediate]
        if self.row_tables:
            down = down * self.row_tables.output_scale[:, None]
        gate, up = self.gate_and_up(gate_up[:, : shape.hidden] * self.input_scale)
        if self.biases is None:
            return Expert(gate, up, down)
        neurons, outputs = self.biases[expert].tensor_split([-shape.padded_hidden])
        return Expert(gate, up, down, Biases(*self.gate_and_up(neurons), outputs[: shape.hidden]))

    def gate_and_up(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        shape = self.shape
        matrices = rows.unflatten(0, (shape.blocks, -1, GROUP)).transpose(0, 1).flatten(1, 2)
        gate_rows = shape.intermediate if shape.activation_spec.gated else 0
        return matrices[0, :gate_rows], matrices[-1, : shape.intermediate]
