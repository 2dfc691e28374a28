"""A model's sizes, with none of its weights."""

import json
import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from fnmatch import fnmatch
from functools import cached_property
from typing import Any, NamedTuple, Self

import torch

from vllm_hybrid_moe.capacity.attention import Attention
from vllm_hybrid_moe.checkpoint.config import Quantisation, text_config, without_quantisation
from vllm_hybrid_moe.checkpoint.families import Family
from vllm_hybrid_moe.checkpoint.places import Shapes, is_expert_tensor
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import EXACT
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats import MXFP4, FourBit, Int4
from vllm_hybrid_moe.pack.convert import AnyRecipe, uniform_shape
from vllm_hybrid_moe.pack.layer import LayerShape
from vllm_hybrid_moe.pack.store import AUTO_RECIPES

# vLLM serves a checkpoint in float32 at half precision too.
HALF = 2
MXFP4_BYTES = 1 / 2 + 1 / MXFP4.span
_HEAD = re.compile(r"(^|\.)(lm_)?head\.")
_LEFT_UNQUANTISED = ("modules_to_not_convert", "ignore", "ignored_layers")

# An MXFP4 checkpoint quantises its experts alone.
_DENSE_AT_16_BITS = (None, "mxfp4")


class Dense(NamedTuple):
    """Numbers of weights outside the routed experts. `head` is 0 if it is the embedding."""

    embedding: int
    head: int
    body: int
    # As a GPU holds it: quantised, if the checkpoint is.
    body_bytes: int

    @property
    def multiplied(self) -> int:
        return self.body + (self.head or self.embedding)

    @property
    def is_quantised(self) -> bool:
        return self.body_bytes < self.body * HALF

    @property
    def nbytes(self) -> int:
        return (self.embedding + self.head) * HALF + self.body_bytes


@dataclass(frozen=True)
class Model:
    family: Family
    dense: Dense
    attention: Attention
    quantisation: Quantisation
    # A GGUF file, whose headers say what no configuration does.
    file: Checkpoint | None = None

    @classmethod
    def of(
        cls, name: str, config: Mapping[str, Any], text: Mapping[str, Any], shapes: Shapes
    ) -> Self:
        """`config` is config.json, and `text` its text model's part with the defaults filled in."""
        family, quantisation = Family(config, name), Quantisation.of(config, name)
        section = config.get("quantization_config") or text.get("quantization_config") or {}
        spared = [pattern for key in _LEFT_UNQUANTISED for pattern in section.get(key) or ()]
        size = _stored_bytes(quantisation)
        dense = _dense(family, shapes, size, spared, bool(text.get("tie_word_embeddings")))
        return cls(family, dense, Attention.of(text, family.depth), quantisation)

    @classmethod
    def from_config(cls, name: str, config: Mapping[str, Any]) -> Self:
        Family(config, name).check()
        Quantisation.of(config, name)
        return cls.of(name, config, *_as_transformers_builds(name, config))

    @classmethod
    def from_gguf(cls, file: Checkpoint) -> Self:
        file.check_convertible()
        # Its prediction layers are left out.
        config = file.config | {"num_nextn_predict_layers": 0, "mtp_num_hidden_layers": 0}
        return replace(cls.from_config(file.name, config), file=file)

    @property
    def inexact(self) -> str:
        """Only the tensors can say why 4-bit experts would be rounded again."""
        return self.file.inexact if self.file else ""

    @property
    def can_round_dense(self) -> bool:
        return self.quantisation.method in _DENSE_AT_16_BITS and not self.dense.is_quantised

    def at_8_bits(self) -> Self:
        """With its 16-bit dense layers rounded while they load."""
        return replace(self, dense=self.dense._replace(body_bytes=self.dense.body))

    @property
    def four_bit(self) -> FourBit | None:
        if self.file:
            return self.file.four_bit
        quantisation = self.quantisation
        if quantisation.four_bit == "int4":
            has_zeros = quantisation.method != "compressed-tensors" and not quantisation.symmetric
            return Int4.of(quantisation.blocks[0][1] or -1, torch.float16, has_zeros)
        return MXFP4 if quantisation.four_bit else None

    @cached_property
    def best_shape(self) -> LayerShape:
        """A layer of the pack that `recipe="auto"` gives where memory is ample."""
        try:
            return uniform_shape(self, EXACT)
        except HybridMoEError:
            return uniform_shape(self, AUTO_RECIPES[0])

    @property
    def stored_layers(self) -> int:
        return len(self.family.layers) + self.family.prediction_layers

    def pack_bytes(self, recipe: AnyRecipe) -> int:
        return uniform_shape(self, recipe).nbytes * self.stored_layers

    @property
    def expert_weights(self) -> int:
        family = self.family
        matrices = (family.activation_spec.input_matrices + 1) * family.experts * self.stored_layers
        return matrices * family.hidden * family.intermediate

    @property
    def source_bytes(self) -> int:
        if self.file:
            return sum(self.file.files.size(shard) or 0 for shard in self.file.source.shards)
        is_mxfp4 = self.quantisation.four_bit == "mxfp4"
        size = MXFP4_BYTES if is_mxfp4 else _stored_bytes(self.quantisation)
        return round(self.expert_weights * size) + self.dense.nbytes


def _stored_bytes(quantisation: Quantisation) -> float:
    """For a weight of a linear layer, scales included."""
    if quantisation.bits:
        return min(quantisation.bits) / 8 + HALF / max(quantisation.blocks[0][1], 32)
    return HALF if quantisation.method in _DENSE_AT_16_BITS else 1


def _is_spared(module: str, patterns: list[str]) -> bool:
    """Each quantiser has its own way to name the modules that it leaves alone."""
    return any(
        re.match(pattern[3:], module)
        if pattern.startswith("re:")
        else fnmatch(f".{module}.", f"*.{pattern}.*")
        for pattern in patterns
    )


def _dense(family: Family, shapes: Shapes, size: float, spared: list[str], tied: bool) -> Dense:
    embedding = head = body = body_bytes = 0
    for name, shape in shapes.items():
        is_layer = re.search(r"\b(layers|mtp)\.\d", name)
        if is_expert_tensor(name) or (is_layer and family.layer_index(name) >= family.depth):
            continue
        count = math.prod(shape)
        if "embed" in name:
            embedding += count
        elif _HEAD.search(name):
            head += count * (not tied)
        else:
            is_half = size == HALF or len(shape) < 2 or _is_spared(name.rpartition(".")[0], spared)
            body, body_bytes = body + count, body_bytes + round(count * (HALF if is_half else size))
    return Dense(embedding, head, body, body_bytes)


def _as_transformers_builds(name: str, config: Mapping[str, Any]) -> tuple[dict[str, Any], Shapes]:
    """The text model's settings and its weights' shapes. No memory is taken, nor code fetched."""
    import transformers

    # Transformers saves an infinity as {"__float__": "Infinity"}.
    text = json.loads(
        json.dumps(without_quantisation(text_config(config))),
        object_hook=lambda part: float(part["__float__"]) if "__float__" in part else part,
    )
    known = transformers.CONFIG_MAPPING
    # Kimi-K2 is DeepSeek-V3 under a name of its own.
    classes = [getattr(transformers, n, None) for n in text.get("architectures") or ()]
    kinds = [known[kind]] if (kind := text.pop("model_type", None)) in known else []
    if not (kinds := kinds + [built.config_class for built in classes if built]):
        raise HybridMoEError(
            f"Transformers {transformers.__version__} does not know the architecture {kind!r} of "
            f"{name}, so its sizes cannot be told from config.json. Upgrade Transformers."
        )
    try:
        settings = kinds[0](**text)
        is_causal = kinds[0] in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
        maker = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
        with torch.device("meta"):
            model = maker.from_config(settings, trust_remote_code=False)
    except Exception as error:  # Each architecture fails in its own way.
        raise HybridMoEError(
            f"Transformers cannot build {name} from its config.json ({error}). Fetch it again."
        ) from None
    shapes = {key: tuple(weight.shape) for key, weight in model.named_parameters()}
    if not is_causal:
        shapes["lm_head.weight"] = settings.vocab_size, settings.hidden_size
    return settings.to_dict(), shapes
