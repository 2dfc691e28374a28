"""The weights of linear layers, in the forms that the native kernels read."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_hybrid_moe.cpu_engine.native.processor import Processor
from vllm_hybrid_moe.cpu_engine.native.steps import PANEL, STORAGE, engine
from vllm_hybrid_moe.layout import GROUP, TILE_ROWS, groups_in
from vllm_hybrid_moe.native.memory import allocate

SLAB_SIZE = 2**28


class ByteMatrix(NamedTuple):
    """Rotated, and rounded to 8 bits."""

    signs: Tensor
    tiles: Tensor


class PanelMatrix(NamedTuple):
    """Weights as they came, reordered to [outputs / PANEL, inputs, PANEL]."""

    panels: Tensor
    storage: int


class WeightArena:
    """Lays matrices end to end in huge pages, in the order that a step reads them."""

    def __init__(self, on: Processor) -> None:
        self._on = on
        self._free = torch.empty(0, dtype=torch.uint8, device="cpu")

    def _take(self, size: int) -> Tensor:
        if size > len(self._free):
            self._free = torch.from_numpy(allocate(max(size, SLAB_SIZE)))
        taken, self._free = self._free[:size], self._free[size + -size % 64 :]
        return taken

    def exact(self, weight: Tensor) -> PanelMatrix:
        panels = pad(weight, (0, 0, 0, -len(weight) % PANEL)).unflatten(0, (-1, PANEL)).mT
        place = self._take(panels.nbytes).view(weight.dtype).view(panels.shape)
        return PanelMatrix(place.copy_(panels), STORAGE[weight.dtype])

    def rounded(self, weight: Tensor, signs: Tensor) -> ByteMatrix:
        """`signs` has a 1 or a -1 for each input."""
        weight, (outputs, inputs) = weight.contiguous(), weight.shape
        signs = pad(signs.float(), (0, -inputs % GROUP))
        tiles = self._take(-(-outputs // TILE_ROWS) * groups_in(inputs) * engine.BYTE_TILE_SIZE)
        self._on.handle.round_weights(
            weight, STORAGE[weight.dtype], outputs, inputs, signs=signs, tiles=tiles
        )
        return ByteMatrix(signs, tiles)
