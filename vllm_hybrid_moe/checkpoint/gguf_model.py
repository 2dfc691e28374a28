"""A model in llama.cpp's files, seen as if it were in Transformers' layout."""

from collections.abc import Iterator, Mapping
from functools import cached_property
from math import isclose, prod
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.checkpoint.config import dense_dtype
from vllm_hybrid_moe.checkpoint.families import Family
from vllm_hybrid_moe.checkpoint.files import Files, split_files
from vllm_hybrid_moe.checkpoint.gguf_header import Header, read_header
from vllm_hybrid_moe.checkpoint.gguf_names import (
    ARCHITECTURES,
    Architecture,
    layer_of,
    transformers_name,
)
from vllm_hybrid_moe.checkpoint.gguf_paths import NAME_THE_ORIGINAL
from vllm_hybrid_moe.checkpoint.stored import FLOATS, Entry, Stored, unreadable
from vllm_hybrid_moe.checkpoint.weights import Weight, as_floats
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats import MXFP4, FourBit, Int4
from vllm_hybrid_moe.formats.expert import CodedMatrix

# Worked out from the configuration, by vLLM as by llama.cpp's converter.
_DERIVED = ("rope_freqs.weight", "rope_factors_long.weight", "rope_factors_short.weight")
# In a block of Q4_0 or MXFP4.
_NIBBLES = 32
_HEADS = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}


def dequantise(stored: Stored) -> Tensor:
    import gguf

    if stored.type in FLOATS:
        return stored.require_finite(stored.read().float())
    rows = stored.data().numpy().reshape(prod(stored.shape[:-1]), -1)
    with np.errstate(all="ignore"):
        values = gguf.dequantize(rows, gguf.GGMLQuantizationType[stored.type])
    return stored.require_finite(torch.from_numpy(values).view(stored.shape))


def _can_dequantise(kind: str) -> bool:
    import gguf

    ggml_type = gguf.GGMLQuantizationType[kind]
    try:
        gguf.dequantize(np.zeros((1, gguf.GGML_QUANT_SIZES[ggml_type][1]), np.uint8), ggml_type)
    except NotImplementedError:
        return False
    return True


class Ggml(Weight):
    def decode(self, index: int | None = None) -> Tensor:
        return dequantise(self.stored.at(index)).view(self.shape[index is not None :])

    def format(self) -> FourBit:
        if self.stored.type == "Q4_0":
            return Int4.of(_NIBBLES, torch.float16, zero_points=False)
        return MXFP4 if self.stored.type == "MXFP4" else super().format()

    def coded(self, index: int | None = None) -> CodedMatrix:
        """A block is its scale, then bytes whose low halves come before their high halves."""
        stored, scale_bytes = self.stored.at(index), self.format().scale_type.nbytes
        blocks = stored.data().view(stored.shape[0], -1, scale_bytes + _NIBBLES // 2)
        scales, packed = blocks[..., :scale_bytes].flatten(1), blocks[..., scale_bytes:]
        scales = scales.contiguous().view(torch.float16) if stored.type == "Q4_0" else scales
        as_floats(stored, scales)
        codes = torch.cat([packed & 0xF, packed >> 4], -1).flatten(1)
        return CodedMatrix(codes, scales, None, _NIBBLES)

    def start(self, values: int) -> Tensor:
        """At least that many of the first values, or all."""
        if len(self.stored.shape) == 1:
            return self.decode()
        return dequantise(self.stored.first(-(-values // prod(self.stored.shape[1:]))))


class _Interleaved(Ggml):
    """llama.cpp rotates neighbouring pairs of a head's rows, and Transformers its two halves."""

    def __init__(self, stored: Stored, heads: int) -> None:
        super().__init__(stored)
        if stored.shape[0] % (2 * heads):
            raise stored.unsupported(f"for {heads} heads")
        self._head = stored.shape[0] // heads

    def _in_halves(self, stored: Stored) -> Tensor:
        return (
            dequantise(stored).unflatten(0, (-1, self._head // 2, 2)).transpose(1, 2).flatten(0, 2)
        )

    def decode(self, index: int | None = None) -> Tensor:
        return self._in_halves(self.stored)

    def start(self, values: int) -> Tensor:
        if len(self.shape) == 1:
            return self.decode()
        heads = -(-values // (self._head * prod(self.shape[1:])))
        return self._in_halves(self.stored.first(heads * self._head))


class _Absorbed(Ggml):
    """DeepSeek's kv_b_proj, which llama.cpp cuts into keys, transposed, and values."""

    def __init__(self, keys: Stored, values: Stored) -> None:
        super().__init__(keys, values)
        if len(keys.shape) != 3 or values.shape[::2] != keys.shape[:2] or len(values.shape) != 3:
            raise keys.unsupported(f"beside {values.name}")
        heads, rank, key_rows = keys.shape
        self.shape = heads * (key_rows + values.shape[1]), rank

    def decode(self, index: int | None = None) -> Tensor:
        return self.start(prod(self.shape))

    def start(self, values: int) -> Tensor:
        heads = -(-values * self.stored.shape[0] // prod(self.shape))
        key_rows, value_rows = (dequantise(part.first(heads)) for part in self.parts)
        return torch.cat([key_rows.mT, value_rows], 1).flatten(0, 1)


class GgufModel:
    """vLLM cannot load ggml's types, so the dense tensors are always given decoded."""

    def __init__(self, files: Files, file: Path, config: Mapping[str, Any]) -> None:
        self.shards, self._config, self._family = split_files(file), config, Family(config)
        headers = [self._header(files, shard) for shard in self.shards]
        tensors = {stored.name: stored for header in headers for stored in header.tensors}
        self._check_whole(headers[0].fields, len(tensors))
        architecture = self._match_config(headers[0].fields, tensors)
        for stored in {stored.type: stored for stored in tensors.values()}.values():
            if not _can_dequantise(stored.type):
                raise stored.unsupported()

        weights = self._weights(tensors, architecture)
        self.expert_weights = {n: w for n, w in weights.items() if Family.is_expert_tensor(n)}
        self.dense_weights = {n: weights[n] for n in sorted(weights.keys() - self.expert_weights)}

    def _header(self, files: Files, shard: Path) -> Header:
        if (size := files.size(shard)) is None:
            raise HybridMoEError(f"The file {shard} is missing. Fetch the model again.")
        try:
            return read_header(files, shard, size)
        except ValueError as error:
            raise unreadable(shard, error) from None

    def _check_whole(self, fields: Mapping[str, Any], tensors: int) -> None:
        parts = fields.get("split.count") or 1
        if parts != len(self.shards):
            raise HybridMoEError(
                f"{self.shards[0]} says that the model has {parts} files, and its name that it has "
                f"{len(self.shards)}. Keep the names that llama-gguf-split gave them."
            )
        if (expected := fields.get("split.tensors.count", tensors)) != tensors:
            raise unreadable(self.shards[0], f"its parts hold {tensors} of {expected} tensors")

    def _match_config(
        self, fields: Mapping[str, Any], tensors: Mapping[str, Stored]
    ) -> Architecture:
        config, family, file = self._config, self._family, self.shards[0]
        found = fields.get("general.architecture")
        if found not in (known := {architecture.name for architecture in ARCHITECTURES.values()}):
            raise HybridMoEError(
                f"{file} has the architecture {found!r}, which is not supported as GGUF. Use the "
                f"model's safetensors. These are supported: {', '.join(sorted(known))}."
            )
        architecture = ARCHITECTURES.get(family.model_type)
        if not architecture or architecture.name != found:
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
        if not family.depth <= last + 1 <= family.depth + family.prediction_layers:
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
        for stored in tensors.values():
            # Prediction layers are left out.
            if stored.name in _DERIVED or (layer_of(stored.name) or 0) >= self._family.depth:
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
                weights[name] = _Interleaved(stored, heads)
            elif module == "shared_expert_gate":
                weights[name].shape = 1, prod(stored.shape)

        for name in [name for name in weights if ".k_b_proj." in name]:
            keys, values = weights.pop(name), weights.pop(name.replace("k_b", "v_b"), None)
            if not values:
                raise keys.stored.unsupported("with no attn_v_b")
            weights.setdefault(name.replace("k_b", "kv_b"), _Absorbed(keys.stored, values.stored))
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
