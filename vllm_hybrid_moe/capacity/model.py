"""A model's sizes, with none of its weights. `plugin/description` reads them off vLLM's model."""

import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import NamedTuple, Self

import torch

from vllm_hybrid_moe.checkpoint.config import Quantisation
from vllm_hybrid_moe.checkpoint.families import Family
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import EXACT
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats import MXFP4, NVFP4, FourBit, Int4
from vllm_hybrid_moe.pack.convert import AnyRecipe, uniform_shape
from vllm_hybrid_moe.pack.layer import LayerShape
from vllm_hybrid_moe.pack.store import AUTO_RECIPES

HALF = 2
_FP4: dict[str | None, FourBit] = {"mxfp4": MXFP4, "nvfp4": NVFP4}

# An MXFP4 checkpoint quantises its experts alone.
_DENSE_AT_16_BITS = (None, "mxfp4")


class Part(NamedTuple):
    weights: int = 0
    # As a GPU holds them: quantised, if the checkpoint is.
    nbytes: int = 0


class Dense(NamedTuple):
    """All but the routed experts."""

    embedding: Part
    # Empty if it is the embedding.
    head: Part
    body: Part
    # Encoders of images and sound.
    towers: Part
    # N-gram tables, of which a token reads a few rows.
    tables_in_ram: Part
    tables_on_disk: Part
    # Of the body: what each tensor-parallel rank holds whole.
    unsplit_bytes: int
    # What vLLM works out and keeps: rotary tables, and 16-bit copies for latent attention.
    derived_bytes: int
    # What rounding the body to 8 bits would save, and what it would add to the above.
    rounding: tuple[int, int]
    # Each layer's weights in the body. One with no experts has more.
    layer_weights: tuple[int, ...]

    @property
    def output(self) -> Part:
        return self.head if self.head.weights else self.embedding

    @property
    def multiplied(self) -> int:
        return self.body.weights + self.output.weights

    @property
    def nbytes(self) -> int:
        """Beside the kernels that read them."""
        return self.embedding.nbytes + self.head.nbytes + self.body.nbytes + self.towers.nbytes

    @property
    def stored_bytes(self) -> int:
        return self.nbytes + self.tables_in_ram.nbytes + self.tables_on_disk.nbytes


class Cache(NamedTuple):
    """One layer's part of the KV cache, with vLLM's padding."""

    # For each token, as far back as `window`; and for each request.
    token_bytes: float = 0
    window: float = math.inf
    state_bytes: int = 0
    # The most ranks that can divide it.
    shards: float = math.inf
    # Of the tokens that it keeps: how many a new one attends to, and the work for each of those.
    reach: float = math.inf
    macs: float = 0


class Attention(NamedTuple):
    caches: tuple[Cache, ...]
    heads: int
    # Values in one head's key and value together.
    head_values: int
    # The rank of latent attention, or 0.
    latent_values: int
    longest_context: int
    is_16_bit: bool

    @property
    def has_state(self) -> bool:
        return any(cache.state_bytes for cache in self.caches)

    def kept_bytes(self, context: int, tensor: int = 1, in_flight: int = 0) -> float:
        """For one request, on one rank. A window also keeps the steps that are under way."""
        return sum(
            (min(context, n.window + in_flight) * n.token_bytes + n.state_bytes)
            / min(tensor, n.shards)
            for n in self.caches
        )

    def read_bytes(self, context: int, tensor: int) -> float:
        """For one decoded token."""
        reached = tuple(cache._replace(window=cache.reach) for cache in self.caches)
        return self._replace(caches=reached).kept_bytes(context, tensor)

    def macs(self, context: int) -> float:
        """For one token."""
        return sum(min(context, cache.reach) * cache.macs for cache in self.caches)


@dataclass(frozen=True)
class Model:
    family: Family
    dense: Dense
    attention: Attention
    hidden: int
    vocabulary: int
    can_pipeline: bool
    # vLLM can read its n-gram tables from disk.
    can_leave_tables: bool
    can_calibrate: bool
    # That of the GPU which it was built for.
    capability: tuple[int, int] | None
    # Why vLLM would give wrong answers, though a pack can be made.
    refusal: str = ""
    needs_own_code: bool = False
    # Its config.json lacks keys that vLLM needs, and they were assumed.
    is_sketch: bool = False
    quantisation: Quantisation = field(default_factory=Quantisation)
    # A GGUF file, whose headers say what no configuration does.
    file: Checkpoint | None = None

    @property
    def layers(self) -> list[int]:
        """Those of the main stack that have routed experts."""
        return sorted(self.family.specs)

    @property
    def inexact(self) -> str:
        """Only the tensors can say why 4-bit experts would be rounded again."""
        return self.file.inexact if self.file else ""

    @property
    def can_round_dense(self) -> bool:
        return self.quantisation.method in _DENSE_AT_16_BITS and self.dense.rounding[0] > 0

    def servable(self) -> Self:
        if self.refusal:
            raise HybridMoEError(self.refusal)
        return self

    def at_8_bits(self) -> Self:
        """With its 16-bit dense layers rounded while they load."""
        dense, (saved, added) = self.dense, self.dense.rounding
        body = dense.body._replace(nbytes=dense.body.nbytes - saved)
        rounded = dense._replace(
            body=body,
            unsplit_bytes=dense.unsplit_bytes * body.nbytes // dense.body.nbytes,
            derived_bytes=dense.derived_bytes + added,
            rounding=(0, 0),
        )
        return replace(self, dense=rounded)

    def with_tables_on_disk(self) -> Self:
        dense = self.dense._replace(tables_in_ram=Part(), tables_on_disk=self.dense.tables_in_ram)
        return replace(self, dense=dense)

    @property
    def four_bit(self) -> FourBit | None:
        if self.file:
            return self.file.four_bit
        quantisation = self.quantisation
        if quantisation.four_bit == "int4":
            has_zeros = quantisation.method != "compressed-tensors" and not quantisation.symmetric
            return Int4.of(quantisation.blocks[0][1] or -1, torch.float16, has_zeros)
        return _FP4.get(quantisation.four_bit)

    @cached_property
    def best_shape(self) -> LayerShape:
        """A layer of the pack that `recipe="auto"` gives where memory is ample."""
        try:
            return uniform_shape(self, EXACT)
        except HybridMoEError:
            return uniform_shape(self, AUTO_RECIPES[0])

    def _layers_worth(self, predicting: int) -> float:
        """The experts' weights, over those of the first layer."""
        family = self.family
        specs = [*family.specs.values(), *[family.spec_of(family.depth)] * predicting]
        return sum(n.experts * n.intermediate for n in specs) / family.experts / family.intermediate

    @property
    def served_layers(self) -> float:
        return self._layers_worth(0)

    @property
    def stored_layers(self) -> float:
        """A GGUF file's prediction layers are not read."""
        return self._layers_worth(0 if self.file else self.family.prediction_layers)

    def pack_bytes(self, recipe: AnyRecipe) -> int:
        return round(uniform_shape(self, recipe).nbytes * self.stored_layers)

    @property
    def expert_weights(self) -> int:
        first = self.family.first
        matrices = (first.activation_spec.input_matrices + 1) * first.experts * self.stored_layers
        return round(matrices * first.hidden * first.intermediate)

    @property
    def source_bytes(self) -> int:
        if self.file:
            return sum(self.file.files.size(shard) or 0 for shard in self.file.source.shards)
        fp4 = _FP4.get(self.quantisation.four_bit)
        size = 1 / 2 + 1 / fp4.span if fp4 else _stored_bytes(self.quantisation)
        if self.quantisation.method == "modelopt":  # It leaves prediction layers as they were.
            size += (HALF - size) * (1 - self.served_layers / self.stored_layers)
        return round(self.expert_weights * size) + self.dense.stored_bytes


def _stored_bytes(quantisation: Quantisation) -> float:
    """For a weight of an expert, scales included."""
    if quantisation.bits:
        return min(quantisation.bits) / 8 + HALF / max(quantisation.blocks[0][1], 32)
    return HALF if quantisation.method in _DENSE_AT_16_BITS else 1
