"""The scratch for the device's share of a layer, and the choice of a step's form."""

import torch
from torch import Tensor

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats.rotation import hartley
from vllm_hybrid_moe.layout import CHUNK, GROUP, groups_in
from vllm_hybrid_moe.triton_kernels.operands import (
    Choices,
    DeviceLayer,
    Rotated,
    Routes,
    require_buffer,
    require_rows,
)
from vllm_hybrid_moe.triton_kernels.settings import (
    TILE_TOKENS,
    LaunchSettings,
    settings_for,
)
from vllm_hybrid_moe.triton_kernels.steps import (
    DECODE_TOKENS,
    KINDS_OF_WORK,
    DecodeStep,
    GroupedStep,
    Step,
)


class ExpertPass:
    """The scratch for any layer of a model. One step uses it at a time."""

    def __init__(
        self,
        max_num_tokens: int,
        top_k: int,
        experts: int,
        hidden: int,
        max_blocks: int,
        dtype: torch.dtype,
        device: torch.device | str,
        settings: LaunchSettings | None = None,
        selects: bool = False,
    ) -> None:
        """With `selects`, there is room to choose the rows of FULL pairs."""
        self.max_num_tokens, self.top_k, self.experts = max_num_tokens, top_k, experts
        self.hidden, self.max_blocks = hidden, max_blocks
        self.settings = settings or settings_for(device)
        self.nbytes = 0

        def allocate(count: int, dtype: torch.dtype) -> Tensor:
            self.nbytes += count * dtype.itemsize
            return torch.empty(count, dtype=dtype, device=device)

        def allocate_rotated(count: int) -> Rotated:
            return Rotated(
                allocate(count, torch.int16), allocate(count // CHUNK * 2, torch.float32)
            )

        pairs, padded = max_num_tokens * top_k, groups_in(hidden) * GROUP
        few_tokens = min(max_num_tokens, DECODE_TOKENS)
        self.decode_inputs = allocate_rotated(few_tokens * padded)
        self.grouped_inputs = allocate_rotated(max_num_tokens * padded)
        # Running sums: the bytes of weights that steps asked for, and what prices spared of them.
        self.totals = torch.zeros(2, dtype=torch.int64, device=device)
        # A neuron may be far outside float16's range when the layer's output is not.
        wide = torch.float32 if dtype == torch.float16 else dtype
        self.neurons = allocate(pairs * max_blocks * GROUP, wide)
        self.rotated_neurons = allocate_rotated(pairs * max_blocks * GROUP)
        self.pair_outputs = allocate(pairs * padded, dtype)
        self.order = allocate(KINDS_OF_WORK * pairs, torch.int32)
        max_tiles = pairs // min(TILE_TOKENS) + experts
        self.tiles = allocate(KINDS_OF_WORK * max_tiles * 3, torch.int32)
        self.byte_shifts = torch.arange(0, 32, 8, dtype=torch.int32, device=device)
        # Its own copy: one made while tracing must not be cached for real passes.
        self.hartley = hartley.__wrapped__(groups_in(hidden), self.byte_shifts.device)
        self.choices = None
        if selects:
            blocks = few_tokens * top_k * max_blocks
            neurons = blocks * GROUP
            self.choices = Choices(
                squares=allocate(few_tokens, torch.float32),
                partial=allocate(2 * neurons, torch.float32),
                gate_up_depths=allocate(2 * neurons, torch.uint8),
                down_spreads=allocate(neurons, torch.float32),
                down_depths=allocate(neurons, torch.uint8),
                bars=allocate(blocks, torch.float32),
            )

    def begin(
        self,
        x: Tensor,
        layer: DeviceLayer,
        routes: Routes,
        pool_x: Tensor | None = None,
        grouped: bool | None = None,
        priced: range | None = None,
    ) -> Step:
        """Rotate x [tokens, hidden], and copy it to the pool's float32 `pool_x` if there is one.

        The form follows from the number of tokens, unless `grouped` says which. If it is known
        that only the tokens in `priced` may have a price, the grouped form launches less.
        """
        tokens = len(x)
        asked = (tokens, len(layer.bits), layer.blocks)
        most = (self.max_num_tokens, self.experts, self.max_blocks)
        if layer.hidden != self.hidden or any(a > b for a, b in zip(asked, most, strict=True)):
            raise HybridMoEError(
                f"(tokens, experts, blocks) = {asked} at hidden size {layer.hidden} do not fit "
                f"scratch made for {most} at {self.hidden}. Make the ExpertPass larger."
            )
        require_rows("x", x, tokens, self.hidden)
        routes.require(tokens, self.top_k)
        if pool_x is not None:
            require_buffer("pool_x", pool_x, torch.float32, tokens, layer.groups * GROUP)
        if grouped is None:
            grouped = tokens * self.top_k > self.settings.grouped_above * len(layer.bits)
        form = GroupedStep if grouped or tokens > DECODE_TOKENS else DecodeStep
        priced = range(tokens) if priced is None else priced
        step = form(self, layer, routes, x, priced if layer.constants.depth else range(0))
        step.prepare(pool_x)
        return step
