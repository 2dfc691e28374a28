"""One layer's experts in split form: where each byte lies, and what it stands for."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from functools import cached_property
from typing import Self

import numpy as np
from torch import Tensor

from vllm_hybrid_moe.formats.exact import exact_values
from vllm_hybrid_moe.formats.expert import Biases, Expert
from vllm_hybrid_moe.formats.paper import paper_values
from vllm_hybrid_moe.formats.rotation import rotate
from vllm_hybrid_moe.formats.tiles import nested_values
from vllm_hybrid_moe.layout import (
    DOWN,
    EXACT_BITS,
    GATE_UP,
    GGML,
    GGML_BITS,
    GGML_BYTES,
    GROUP,
    NESTED,
    SUPERBLOCK,
    SWIGLU,
    ActivationSpec,
    Code,
    groups_in,
)
from vllm_hybrid_moe.native.tables import EXPERT_PLANES, LayerTable


class Plane(IntEnum):
    BASE = 0
    RESIDUAL = 1
    SCALES = 2


@dataclass(frozen=True, eq=False)
class LayerShape:
    hidden: int
    intermediate: int
    # uint8 [expert, GATE_UP or DOWN, Plane.BASE or Plane.RESIDUAL]
    bits: np.ndarray
    activation_spec: ActivationSpec = SWIGLU
    code: Code = NESTED

    @classmethod
    def uniform(
        cls,
        experts: int,
        hidden: int,
        intermediate: int,
        recipe: tuple[int, int] | Code,
        activation_spec: ActivationSpec = SWIGLU,
    ) -> Self:
        """`recipe` is the nested code's base and residual bits, or another code."""
        code = recipe if isinstance(recipe, Code) else NESTED
        bits = np.empty((experts, 2, 2), np.uint8)
        bits[:] = {NESTED: recipe, GGML: GGML_BITS}.get(code, EXACT_BITS)
        return cls(hidden, intermediate, bits, activation_spec, code)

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
        matrices = np.array([self.activation_spec.input_matrices, 1], np.int64)
        return self.group_bytes * matrices * self.padded_hidden

    @cached_property
    def group_bytes(self) -> np.ndarray:
        """int64 [plane, expert, projection], for one group of one row."""
        sizes = np.full((len(Plane), self.experts, 2), self.code.scale_bytes, np.int64)
        if self.code == GGML:
            sizes[: Plane.SCALES] = np.array(GGML_BYTES).T[:, None] * GROUP // SUPERBLOCK
        else:
            sizes[: Plane.SCALES] = self.bits.transpose(2, 0, 1) * (GROUP // 8)
        return sizes

    @cached_property
    def block_bytes(self) -> np.ndarray:
        """int64 [plane, expert]"""
        return self.part_bytes.sum(-1)

    @cached_property
    def read_bytes(self) -> np.ndarray:
        """int64 [critical or not, expert]: what a pair reads of each block, at index `critical`."""
        base, residual, scales = self.block_bytes
        # The paper's precise down projection is a second copy, which needs no base.
        unread = self.part_bytes[Plane.BASE, :, DOWN] * (self.code == GGML)
        return np.stack([base + scales, base + scales + residual - unread])

    @property
    def bias_floats(self) -> int:
        """Of one expert: gate's and up's for each block, then down's. All are padded."""
        return self.blocks * self.activation_spec.input_matrices * GROUP + self.padded_hidden

    @cached_property
    def offsets(self) -> np.ndarray:
        """int64 [plane, expert + 1]: where each expert starts, and last the plane's size."""
        return np.pad((self.block_bytes * self.blocks).cumsum(-1), ((0, 0), (1, 0)))

    @property
    def nbytes(self) -> int:
        return int(self.offsets[:, -1].sum())


def bits_for_each_weight(shapes: Sequence[LayerShape], *planes: Plane) -> float:
    size = sum(int(shape.offsets[list(planes), -1].sum()) for shape in shapes)
    return 8 * size / sum(shape.experts * shape.expert_weights for shape in shapes)


@dataclass(frozen=True, eq=False)
class PackedLayer:
    shape: LayerShape
    # float32 [hidden]. Gate and up are stored for x * input_scale, rotated if nested.
    input_scale: Tensor
    # Flat uint8, indexed by Plane.
    planes: tuple[Tensor, ...]
    # float32 [expert, shape.bias_floats], if the mathematics has biases.
    biases: Tensor | None = None
    # int8 CODEBOOK_SHAPE: IQ1_M's grid, in the paper's recipe.
    codebook: Tensor | None = None

    def expert_bytes(self, plane: Plane, expert: int) -> Tensor:
        start, end = self.shape.offsets[plane, expert : expert + 2]
        return self.planes[plane][start:end]

    def table(self, origin: int = 0) -> LayerTable:
        """For the CPU's kernels, with addresses counted from `origin`."""
        shape = self.shape
        experts = np.zeros(shape.experts, EXPERT_PLANES)
        starts = np.array([plane.data_ptr() - origin for plane in self.planes])
        experts["planes"] = shape.offsets[:, :-1].T + starts
        experts["bits"] = shape.bits
        input_scale = np.pad(self.input_scale.numpy(), (0, shape.padded_hidden - shape.hidden))
        biases, codebook = (None if t is None else t.numpy() for t in (self.biases, self.codebook))
        sizes = shape.blocks, shape.block_bytes
        return LayerTable(
            experts, input_scale, *sizes, shape.activation_spec, shape.code, biases, codebook
        )

    def stored(self, expert: int, projection: int, precise: bool) -> Tensor:
        """Stored values: gate/up [rows of every block, hidden] or down [blocks * hidden, GROUP]."""
        shape = self.shape

        def part(plane: Plane) -> Tensor:
            size = int(shape.block_bytes[plane, expert])
            blocks = self.expert_bytes(plane, expert).view(shape.blocks, size)
            return blocks.split(shape.part_bytes[plane, expert].tolist(), 1)[projection].flatten()

        size = shape.blocks * shape.activation_spec.input_matrices * GROUP, shape.padded_hidden
        if projection == DOWN:
            size = shape.blocks * shape.padded_hidden, GROUP
        base, residual, scales = map(part, Plane)
        low = residual if precise else None
        if shape.code == NESTED:
            return nested_values(base, low, scales, shape.bits[expert, projection].tolist(), size)
        if shape.code == GGML:
            return paper_values(base, low, projection == DOWN).view(size)
        return exact_values(base, low, scales, shape.code, size)

    def dequantise(self, expert: int, precise: bool) -> Expert:
        """W^Q, or W^Q + W^R if `precise`, with the rotation and the padding undone."""
        shape = self.shape
        gate_up, down = (self.stored(expert, part, precise) for part in (GATE_UP, DOWN))
        if shape.code == NESTED:
            gate_up, down = rotate(gate_up), rotate(down)
        gate, up = self._gate_and_up(gate_up[:, : shape.hidden] * self.input_scale)
        down = down.view(shape.blocks, -1, GROUP).transpose(0, 1).flatten(1)
        down = down[: shape.hidden, : shape.intermediate]
        if self.biases is None:
            return Expert(gate, up, down)
        neurons, outputs = self.biases[expert].tensor_split([-shape.padded_hidden])
        return Expert(gate, up, down, Biases(*self._gate_and_up(neurons), outputs[: shape.hidden]))

    def _gate_and_up(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        shape = self.shape
        matrices = rows.unflatten(0, (shape.blocks, -1, GROUP)).transpose(0, 1).flatten(1, 2)
        gate_rows = shape.intermediate if shape.activation_spec.gated else 0
        return matrices[0, :gate_rows], matrices[-1, : shape.intermediate]
