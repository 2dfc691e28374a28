"""One batch in one layer on the device: which kernels run, and on what grid."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar

import torch
from torch import Tensor
from triton import cdiv

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import DOWN, GATE_UP, GROUP, Work
from vllm_hybrid_moe.triton_kernels.choose_depths import choose_depths
from vllm_hybrid_moe.triton_kernels.combine import combine
from vllm_hybrid_moe.triton_kernels.decode_down import decode_down
from vllm_hybrid_moe.triton_kernels.decode_gate_up import decode_gate_up
from vllm_hybrid_moe.triton_kernels.ggml_product import ggml_times_tile, ggml_times_vector
from vllm_hybrid_moe.triton_kernels.group_pairs import group_pairs
from vllm_hybrid_moe.triton_kernels.grouped_down import grouped_down
from vllm_hybrid_moe.triton_kernels.grouped_gate_up import grouped_gate_up
from vllm_hybrid_moe.triton_kernels.launch import launch
from vllm_hybrid_moe.triton_kernels.operands import (
    DeviceLayer,
    Rotated,
    Routes,
    Store,
    Tables,
    require_buffer,
    require_rows,
)
from vllm_hybrid_moe.triton_kernels.rotate import rotate
from vllm_hybrid_moe.triton_kernels.rotate_row import SIDE, rotate_row
from vllm_hybrid_moe.triton_kernels.row_tile_product import rows_times_tile
from vllm_hybrid_moe.triton_kernels.row_vector_product import rows_times_vector
from vllm_hybrid_moe.triton_kernels.selected_down import selected_down
from vllm_hybrid_moe.triton_kernels.selected_gate_up import selected_gate_up
from vllm_hybrid_moe.triton_kernels.settings import Tiling
from vllm_hybrid_moe.triton_kernels.tile_product import tiles_times_tile
from vllm_hybrid_moe.triton_kernels.vector_product import tiles_times_vector

if TYPE_CHECKING:
    from vllm_hybrid_moe.triton_kernels.expert_pass import ExpertPass

KINDS_OF_WORK = len(Work) - 1
# The elements that a program of four warps takes at a time, in the kernels that read no weights.
STRIP = 1024
# The most that the decode form takes at a time, which bounds the scratch of selection.
DECODE_TOKENS = 256


@dataclass(frozen=True)
class Step(ABC):
    """Each method only queues kernels on the current stream."""

    scratch: "ExpertPass"
    layer: DeviceLayer
    routes: Routes
    x: Tensor
    # The tokens whose pairs may have a price.
    priced: range
    # Of the batch, if these are only some of its tokens.
    first_token: int = 0
    # Whether activations are rounded to float16, and not to int16.
    in_halves: ClassVar[bool] = False

    def prepare(self, pool_x: Tensor | None = None) -> None:
        scratch, layer, x = self.scratch, self.layer, self.x
        source = (x, x.stride(0), layer.input_scale, pool_x)
        inputs = scratch.grouped_inputs if self.in_halves else scratch.decode_inputs
        if not layer.constants.depth:
            self._rotate((*source, None, None), inputs, len(x), layer.hidden, Work.SKIP)
            return
        squares = scratch.choices and scratch.choices.squares
        launch(
            rotate_row,
            (len(x), cdiv(layer.groups, SIDE.value)),
            *(*source, scratch.hartley, None if self.in_halves else squares),
            _as_halves(inputs) if self.in_halves else inputs,
            COLUMNS=layer.hidden,
            LAYER=layer.constants,
            RUN=scratch.settings.run,
        )

    def write_partials(self, bases: Store, partial: Tensor) -> None:
        """The base gate/up of FINISH pairs, as [tokens, top_k, blocks, gate or up, GROUP].

        The blocks are those of the whole expert. A shard writes only its own. A format that does
        not split has no such pair.
        """
        if not self.layer.shape.format.splits:
            return
        blocks = max(partial.shape[2], (self.layer.blocks - 1) * self.layer.shard[1] + 1)
        shape = (*self.routes.experts.shape, blocks, 2, GROUP)
        require_buffer("partial", partial, torch.float32, *shape)
        self._gate_up(Work.FINISH, bases, None, partial, blocks)

    def run_base(self, bases: Store, residuals: Store) -> None:
        """The BASE pairs whose expert has all its base in the stores."""
        self._run(Work.BASE, bases, residuals if self.layer.constants.depth else None)

    @abstractmethod
    def run_full(self, bases: Store, residuals: Store) -> None:
        """The FULL pairs whose expert is in both stores."""

    def finish(self, pool_y: Tensor | None, out: Tensor, pool_rows: Tensor | None = None) -> None:
        """out = pool_y + the BASE and FULL pairs, every one of which must have been run.

        `pool_y` is float32 [units, tokens or more, padded hidden]. It has a row for each token,
        unless int32 `pool_rows` gives each token's row, or -1.
        """
        (tokens, top_k), hidden = self.routes.experts.shape, self.layer.hidden
        require_rows("out", out, tokens, hidden)
        units, unit_stride = 0, 0
        if pool_y is not None:
            require_buffer("pool_y[0]", pool_y[0], torch.float32, tokens, self.layer.groups * GROUP)
            units, unit_stride = len(pool_y), pool_y.stride(0)
        scratch, layer = self.scratch, self.layer
        output_scale = layer.row_tables and layer.row_tables.output_scale
        size = SIDE.value * GROUP if layer.constants.trellis else STRIP
        launch(
            combine,
            (tokens, cdiv(hidden, size)),
            *(scratch.pair_outputs, self.routes, scratch.hartley, output_scale, self._tables),
            *(layer.read_bytes, pool_y, pool_rows, unit_stride, out, out.stride(0)),
            UNITS=units,
            TOP_K=top_k,
            HIDDEN=hidden,
            LAYER=layer.constants,
            SIZE=size,
            num_stages=1,  # Each further stage would hold every pair in shared memory.
        )

    @property
    def _pairs(self) -> int:
        return self.routes.experts.numel()

    @property
    def _tables(self) -> Tables:
        layer, scratch = self.layer, self.scratch
        base_gain = layer.row_tables and layer.row_tables.base_gain
        return Tables(
            layer.bits, layer.biases, layer.codebook, base_gain, scratch.byte_shifts, scratch.totals
        )

    def _neurons(self, tiling: Tiling) -> int:
        """In one program of gate/up."""
        return min(tiling.rows // self.layer.constants.matrices, GROUP)

    def _run(self, work: Work, bases: Store, residuals: Store | None) -> None:
        self._gate_up(work, bases, residuals, self.scratch.neurons, self.layer.blocks)
        self._round_neurons(work, residuals or bases)
        self._down(work, bases, residuals)

    def _round_neurons(self, work: Work, store: Store) -> None:
        columns = self.layer.blocks * GROUP
        arguments = (self.scratch.neurons, columns, None, None, self.routes, store.offsets)
        self._rotate(arguments, self.scratch.rotated_neurons, self._pairs, columns, work)

    def _rotate(
        self, arguments: tuple[Any, ...], out: Rotated, rows: int, columns: int, work: Work
    ) -> None:
        launch(
            rotate,
            (rows, 1 if self.in_halves else cdiv(columns, STRIP)),
            *(*arguments, _as_halves(out) if self.in_halves else out),
            COLUMNS=columns,
            LAYER=self.layer.constants,
            WORK=work.value,
            RUN=self.scratch.settings.run,
            SIZE=STRIP,
        )

    @abstractmethod
    def _gate_up(
        self, work: Work, bases: Store, residuals: Store | None, out: Tensor, out_blocks: int
    ) -> None: ...

    @abstractmethod
    def _down(self, work: Work, bases: Store, residuals: Store | None) -> None: ...


class DecodeStep(Step):
    """Every pair reads its expert for itself, at the speed of memory."""

    def run_full(self, bases: Store, residuals: Store) -> None:
        if self.layer.constants.depth:
            self.select(bases, residuals, above_price=-1.0)
        else:
            # Only the grouped kernels join the planes of a tile.
            step = GroupedStep(self.scratch, self.layer, self.routes, self.x, range(0))
            step.prepare()
            step.run_full(bases, residuals)

    def select(self, bases: Store, residuals: Store, above_price: float) -> None:
        """The FULL pairs of a higher price. Each row is read as deep as that allows."""
        scratch, layer, choices = self.scratch, self.layer, self.scratch.choices
        if choices is None or layer.row_tables is None:
            raise HybridMoEError("Choosing rows needs an ExpertPass made with selects=True.")
        operands = (choices, self.routes, bases, residuals, self._tables, above_price)
        self._gate_up(Work.FULL, bases, None, choices.partial, layer.blocks)
        launch(
            choose_depths,
            (layer.blocks, self._pairs),
            *(*operands, layer.row_tables.energy),
            TOP_K=scratch.top_k,
            LAYER=layer.constants,
        )
        tiling = scratch.settings.decode_gate_up
        launch(
            selected_gate_up,
            (layer.blocks * GROUP // self._neurons(tiling), self._pairs),
            *(scratch.decode_inputs, *operands, scratch.neurons),
            TOP_K=scratch.top_k,
            LAYER=layer.constants,
            NEURONS=self._neurons(tiling),
            SLICES=tiling.slices,
            **tiling.options,
        )
        self._round_neurons(Work.FULL, residuals)
        tiling = scratch.settings.decode_down_rows
        out = scratch.pair_outputs[self.first_token * scratch.top_k * layer.groups * GROUP :]
        launch(
            selected_down,
            (layer.groups, self._pairs),
            *(scratch.rotated_neurons, *operands, out),
            LAYER=layer.constants,
            SLICES=tiling.slices,
            # Left to itself, Blackwell's assembler spills NVFP4 to fit one more program.
            maxnreg=255 if layer.constants.global_scale_bytes else None,
            **tiling.options,
        )

    def _gate_up(
        self, work: Work, bases: Store, residuals: Store | None, out: Tensor, out_blocks: int
    ) -> None:
        tiling = self.scratch.settings.decode_gate_up
        launch(
            decode_gate_up,
            (self.layer.blocks * GROUP // self._neurons(tiling), self._pairs),
            *(self.scratch.decode_inputs, self.routes, bases, self._tables, out),
            **self._reading(GATE_UP),
            TOP_K=self.scratch.top_k,
            OUT_BLOCKS=out_blocks,
            WORK=work.value,
            NEURONS=self._neurons(tiling),
            SLICES=tiling.slices,
            **tiling.options,
        )

    def _down(self, work: Work, bases: Store, residuals: Store | None) -> None:
        scratch, settings = self.scratch, self.scratch.settings
        tiling = settings.decode_down_rows if self.layer.constants.depth else settings.decode_down
        launch(
            decode_down,
            (self.layer.groups * GROUP // tiling.rows, self._pairs),
            *(scratch.rotated_neurons, self.routes, bases, residuals, self._tables),
            scratch.pair_outputs,
            **self._reading(DOWN),
            ROWS=tiling.rows,
            SLICES=tiling.slices,
            **tiling.options,
        )

    def _reading(self, projection: int) -> dict[str, Any]:
        constants, recipes = self.layer.constants, self.layer.recipes[projection]
        product = rows_times_vector if constants.depth else tiles_times_vector
        product = ggml_times_vector if constants.superblocks else product
        bits = tuple(sorted({base for base, _ in recipes}))
        return {"LAYER": constants, "PRODUCT": product, "BITS_IN_LAYER": bits}


class GroupedStep(Step):
    """The pairs of an expert share its weights, in tiles, on tensor cores."""

    in_halves = True

    def prepare(self, pool_x: Tensor | None = None) -> None:
        super().prepare(pool_x)
        launch(
            group_pairs,
            (len(self.layer.bits), KINDS_OF_WORK),
            *(self.routes, self.scratch.order, self.scratch.tiles, self._pairs, self._tile_count),
            *(token * self.scratch.top_k for token in (self.priced.start, self.priced.stop)),
            TOKENS=self.scratch.settings.tile_tokens,
            SIZE=STRIP,
        )

    def run_full(self, bases: Store, residuals: Store) -> None:
        """Tensor cores would read every plane, so pairs with a price take the decode form."""
        self._run(Work.FULL, bases, residuals)
        if not self.priced:
            return
        # Kernels are compiled for addresses that are multiples of 16.
        for first in range(self.priced.start // 16 * 16, self.priced.stop, DECODE_TOKENS):
            rows = slice(first, min(first + DECODE_TOKENS, self.priced.stop))
            routes = Routes(*(field[rows] for field in self.routes))
            step = DecodeStep(self.scratch, self.layer, routes, self.x[rows], range(0), first)
            step.prepare()
            step.select(bases, residuals, above_price=0.0)

    @property
    def _tile_count(self) -> int:
        return self._pairs // self.scratch.settings.tile_tokens + len(self.layer.bits)

    def _gate_up(
        self, work: Work, bases: Store, residuals: Store | None, out: Tensor, out_blocks: int
    ) -> None:
        tiling = self.scratch.settings.grouped_gate_up
        for recipe in self._recipes(GATE_UP, work):
            launch(
                grouped_gate_up,
                (self.layer.blocks * GROUP // self._neurons(tiling), self._tile_count),
                _as_halves(self.scratch.grouped_inputs),
                *(*self._operands(work, bases, residuals), out),
                **recipe,
                TOP_K=self.scratch.top_k,
                OUT_BLOCKS=out_blocks,
                WORK=work.value,
                NEURONS=self._neurons(tiling),
                **tiling.options,
            )

    def _down(self, work: Work, bases: Store, residuals: Store | None) -> None:
        neurons, out = _as_halves(self.scratch.rotated_neurons), self.scratch.pair_outputs
        tiling = self.scratch.settings.grouped_down
        rows = GROUP if self.layer.constants.depth else tiling.rows
        for recipe in self._recipes(DOWN, work):
            launch(
                grouped_down,
                (self.layer.groups * GROUP // rows, self._tile_count),
                *(neurons, *self._operands(work, bases, residuals), out),
                **recipe,
                ROWS=rows,
                **tiling.options,
            )

    def _operands(self, work: Work, bases: Store, residuals: Store | None) -> tuple[Any, ...]:
        tiles = self.scratch.tiles[(work - Work.BASE) * self._tile_count * 3 :]
        return self.routes, self.scratch.order, tiles, bases, residuals, self._tables

    def _recipes(self, projection: int, work: Work) -> list[dict[str, Any]]:
        """One launch for each mix of bits that is read: it passes over the other experts."""
        settings, constants = self.scratch.settings, self.layer.constants
        product = rows_times_tile if constants.depth else tiles_times_tile
        product = ggml_times_tile if constants.superblocks else product
        shared = {"LAYER": constants, "PRODUCT": product, "TOKENS": settings.tile_tokens}
        shared |= {"RUN": settings.run, "DOTS": settings.dots}
        read = {(base, low * (work == Work.FULL)) for base, low in self.layer.recipes[projection]}
        return [{**shared, "BITS": base, "LOW_BITS": low} for base, low in sorted(read)]


def _as_halves(rotated: Rotated) -> Rotated:
    return Rotated(rotated.numbers.view(torch.float16), rotated.factors)
