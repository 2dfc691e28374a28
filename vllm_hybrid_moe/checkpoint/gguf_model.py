"""A model in llama.cpp's files, seen as if it were in Transformers' layout."""

from collections.abc import Callable, Iterator, Mapping
from functools import cached_property
from math import isclose, prod
from typing import Any

import torch
from torch import Tensor

from vllm_hybrid_moe.checkpoint.config import dense_dtype
from vllm_hybrid_moe.checkpoint.gguf_file import GgufFile
from vllm_hybrid_moe.checkpoint.gguf_names import (
    ARCHITECTURES,
    ROPE_TABLES,
    Architecture,
    layer_of,
    transformers_name,
)
from vllm_hybrid_moe.checkpoint.gguf_paths import NAME_THE_ORIGINAL
from vllm_hybrid_moe.checkpoint.gguf_weights import Absorbed, DeltaNet, Ggml, interleaved
from vllm_hybrid_moe.checkpoint.places import is_expert_tensor
from vllm_hybrid_moe.checkpoint.stated_family import stated_family
from vllm_hybrid_moe.checkpoint.stored import Entry, Stored, unreadable
from vllm_hybrid_moe.errors import HybridMoEError

_HEADS = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}


def _join(
    weights: dict[str, Ggml],
    first: str,
    second: str,
    whole: str,
    join: Callable[[Stored, Stored], Ggml],
) -> None:
    """Of the modules that llama.cpp cuts in two."""
    for name in [name for name in weights if f".{first}." in name]:
        one, other = weights.pop(name), weights.pop(name.replace(first, second), None)
        if not other:
            raise one.stored.unsupported(f"with no {second}")
        weights.setdefault(name.replace(first, whole), join(one.stored, other.stored))


class GgufModel:
    """vLLM cannot load ggml's types, so the dense tensors are always given decoded."""

    def __init__(self, file: GgufFile, config: Mapping[str, Any]) -> None:
        self.file, self.shards = file, file.shards
        self._config, self._family = config, stated_family(config)
        weights = self._weights(file.tensors, self._match_config())
        self.expert_weights = {n: w for n, w in weights.items() if is_expert_tensor(n)}
        self.dense_weights = {n: weights[n] for n in sorted(weights.keys() - self.expert_weights)}

    def _match_config(self) -> Architecture:
        config, family, file = self._config, self._family, self.shards[0]
        found, fields, tensors = self.file.architecture, self.file.header.fields, self.file.tensors
        architecture = ARCHITECTURES.get(family.model_type)
        if not architecture:
            raise HybridMoEError(
                f"config.json is of a {family.model_type}, which is not supported as GGUF. If "
                f"{file} is that model, use its safetensors."
            )
        if architecture.name != found:
            raise HybridMoEError(
                f"{file} is a {found} model, and config.json is of a {family.model_type}. "
                f"{NAME_THE_ORIGINAL}"
            )
        theta = (config.get("rope_parameters") or config).get("rope_theta")
        expected = {
            "embedding_length": family.hidden,
            "expert_count": family.experts,
            "expert_used_count": family.top_k,
            "attention.head_count": config.get("num_attention_heads"),
            "rope.freq_base": theta,
        }
        for key, value in expected.items():
            given = fields.get(f"{found}.{key}")
            if isinstance(given, int | float) and value and not isclose(given, value, rel_tol=1e-6):
                raise HybridMoEError(
                    f"{file} has {key} {given}, and config.json {value}. {NAME_THE_ORIGINAL}"
                )

        last = max((layer_of(name) or 0 for name in tensors), default=0)
        predicting = fields.get(f"{found}.nextn_predict_layers") or family.prediction_layers
        if not family.depth <= last + 1 <= family.depth + predicting:
            raise HybridMoEError(
                f"{file} has {last + 1} layers, and config.json {family.depth}. {NAME_THE_ORIGINAL}"
            )
        tied = config.get("tie_word_embeddings", False)
        for name in ["token_embd.weight", *["output.weight"] * (not tied)]:
            shape = config.get("vocab_size"), family.hidden
            if name not in tensors or tensors[name].shape != shape:
                raise HybridMoEError(
                    f"{file} has no {name} of shape {shape}, as config.json implies. "
                    f"{NAME_THE_ORIGINAL}"
                )
        return architecture

    def _weights(
        self, tensors: Mapping[str, Stored], architecture: Architecture
    ) -> dict[str, Ggml]:
        weights: dict[str, Ggml] = {}
        is_next = architecture.name == "qwen3next"
        delta_net = DeltaNet(self._config, not is_next) if architecture.has_delta_net else None
        for stored in tensors.values():
            # Prediction layers are left out.
            if stored.name in ROPE_TABLES or (layer_of(stored.name) or 0) >= self._family.depth:
                continue
            name = transformers_name(stored.name, architecture)
            if not stored.size:
                raise unreadable(stored.file, f"the tensor {stored.name} is empty")
            # gpt-oss interleaves its own fused rows, so llama.cpp's halves would be misread.
            if not name or ("gate_up" in name and self._family.activation_spec.biased):
                raise stored.unsupported(f"in a {architecture.name} model")
            module, weights[name] = name.split(".")[-2], Ggml(stored)
            if architecture.interleaves_heads and module in _HEADS:
                heads = self._config.get(_HEADS[module]) or self._config["num_attention_heads"]
                weights[name] = interleaved(stored, heads)
            elif module == "shared_expert_gate":
                weights[name].shape = 1, prod(stored.shape)
            elif delta_net:
                weights[name] = delta_net.weight(name, stored)

        _join(weights, "k_b_proj", "v_b_proj", "kv_b_proj", Absorbed)
        if delta_net and is_next:
            _join(weights, "in_proj_qkv", "in_proj_z", "in_proj_qkvz", delta_net.joined)
        return weights

    def _dtype(self, name: str) -> torch.dtype:
        """Norms and routers stay as exact as they are."""
        stored = self.dense_weights[name].stored
        is_small = len(stored.shape) == 1 or "ffn_gate_inp" in stored.name
        return torch.float32 if is_small else dense_dtype(self._config)

    @cached_property
    def dense_entries(self) -> dict[str, Entry]:
        return {
            name: Entry(weight.files, prod(weight.shape) * self._dtype(name).itemsize)
            for name, weight in self.dense_weights.items()
        }

    def dense_start(self, name: str, values: int) -> Tensor:
        start = self.dense_weights[name].start(values).flatten()[:values]
        return start.to(self._dtype(name)).view(torch.uint8)

    def dense_tensors(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        return ((name, self.dense_weights[name].decode().to(self._dtype(name))) for name in names)

    def decoded_dense_tensors(self) -> Iterator[tuple[str, Tensor]]:
        return self.dense_tensors(list(self.dense_weights))

    def check_dense(self, name: str, tensor: Tensor) -> None:
        self.dense_weights[name].stored.require_finite(tensor)
