"""A model in Transformers' layout, and which of its tensors make up each weight."""

import re
from collections.abc import Iterator, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from vllm_hybrid_moe.checkpoint.config import Quantisation, dense_dtype
from vllm_hybrid_moe.checkpoint.files import Files
from vllm_hybrid_moe.checkpoint.integers import Awq, CompressedTensors, Gptq
from vllm_hybrid_moe.checkpoint.places import is_expert_tensor
from vllm_hybrid_moe.checkpoint.safetensors_header import read_tensors
from vllm_hybrid_moe.checkpoint.stored import DTYPES, FLOATS, Entry, Stored, unreadable
from vllm_hybrid_moe.checkpoint.weights import (
    EXPONENTS,
    FP8,
    Mxfp4,
    Nvfp4,
    Scaled,
    Weight,
    as_floats,
)
from vllm_hybrid_moe.errors import HybridMoEError

# These are for quantised activations and caches, and mean nothing beside decoded weights.
_ACTIVATION_SCALES = (
    *(".input_scale", "_proj_input_scale", ".input_zero_point", "activation_scale"),
    ".input_global_scale",
    *(".q_zero_point", ".k_zero_point", ".v_zero_point"),
    *(".q_scale", ".k_scale", ".v_scale", ".kv_scale", ".prob_scale"),
)
_NARROW = (*FP8, "I8", "U8", "F4")
_CHECKED_AT_ONCE = 2**22
# The parts of a large table may share its scale.
_SHARD = re.compile(r"\.shard_\d+$")


class SafetensorsModel:
    def __init__(self, files: Files, config: Mapping[str, Any], name: str) -> None:
        self._files, self._config, self._name = files, config, name
        tensors = read_tensors(files, name)
        self.shards = sorted({stored.file for stored in tensors.values()})
        self._experts = {n: stored for n, stored in tensors.items() if is_expert_tensor(n)}
        self._dense = {n: tensors[n] for n in sorted(tensors) if n not in self._experts}

    @cached_property
    def expert_weights(self) -> dict[str, Weight]:
        weights = self._weights(self._experts)
        for weight in weights.values():
            if len(weight.parts) == 1 and weight.stored.type not in FLOATS:
                raise weight.stored.unsupported()
        return weights

    @cached_property
    def dense_weights(self) -> dict[str, Weight]:
        return self._weights(self._dense)

    @cached_property
    def dense_entries(self) -> dict[str, Entry]:
        return {name: Entry(frozenset([s.file]), s.size) for name, s in self._dense.items()}

    def dense_start(self, name: str, values: int) -> Tensor:
        stored = self._dense[name]
        return stored._replace(size=min(stored.size, values * DTYPES[stored.type].itemsize)).data()

    def dense_tensors(self, names: list[str]) -> Iterator[tuple[str, Tensor]]:
        """As stored, and mapped, so that nothing is read until it is used."""
        chosen = sorted((self._dense[name].file, name) for name in names)
        for file, entries in groupby(chosen, lambda entry: entry[0]):
            try:
                opened = safe_open(file, "pt")
            except (OSError, SafetensorError) as error:
                raise unreadable(file, error) from None
            yield from ((name, opened.get_tensor(name)) for _, name in entries)

    def decoded_dense_tensors(self) -> Iterator[tuple[str, Tensor]]:
        encoded = {name: w for name, w in self.dense_weights.items() if len(w.parts) > 1}
        yield from self.dense_tensors([name for name in self.dense_weights if name not in encoded])
        dtype = dense_dtype(self._config)
        yield from ((name, weight.decode().to(dtype)) for name, weight in encoded.items())

    def check_dense(self, name: str, tensor: Tensor) -> None:
        stored, is_scale = self._dense[name], "scale" in name
        if stored.type in FP8 or (is_scale and stored.type in EXPONENTS):
            # One of DeepSeek-V4.1's tables would take 400 GB as floats.
            for piece in tensor.flatten().split(_CHECKED_AT_ONCE):
                as_floats(stored, piece)
        # A lone number may be a bound, and infinite on purpose.
        elif stored.type in FLOATS and (tensor.ndim or is_scale):
            stored.require_finite(tensor)

    def _weights(self, tensors: Mapping[str, Stored]) -> dict[str, Weight]:
        """By the names that they have in an unquantised checkpoint."""
        stated = Quantisation.of(self._config, self._name)
        encoded = dict(
            filter(None, (self._encoded(stored, tensors, stated) for stored in tensors.values()))
        )
        used = {part.name for weight in encoded.values() for part in weight.parts}
        dropped = (*_ACTIVATION_SCALES, ".weight_shape") if stated.method else ()
        plain = {
            name: Weight(stored)
            for name, stored in tensors.items()
            if name not in used and not name.endswith(dropped)
        }
        for name, weight in plain.items():
            if weight.stored.type in FP8:
                raise weight.stored.unsupported("with no scale")
            if ".weight_" in name and f"{name.rpartition('.')[0]}.weight" in encoded:
                raise weight.stored.unsupported()
        return plain | encoded

    def _encoded(
        self, stored: Stored, tensors: Mapping[str, Stored], stated: Quantisation
    ) -> tuple[str, Weight] | None:
        """The weight whose codes `stored` holds, if it holds any."""
        module, _, field = stored.name.rpartition(".")
        table = _SHARD.sub("", module)

        def optional(field: str) -> Stored | None:
            return tensors.get(f"{module}.{field}") or tensors.get(f"{table}.{field}")

        def required(field: str) -> Stored:
            if not (found := optional(field)):
                raise HybridMoEError(
                    f"{self._name} has {stored}, but no {module}.{field}. Fetch the model again."
                )
            return found

        name = f"{module}.weight"
        if field == "qweight" and stated.method in ("gptq", "awq"):
            parts = stored, required("scales"), required("qzeros")
            if stated.method == "awq":
                return name, Awq(*parts, stated)
            is_unbiased = is_expert_tensor(name) and self._config.get("model_type") != "gpt_oss"
            idle_bias = optional("bias") if is_unbiased else None
            return name, Gptq(*parts, optional("g_idx"), idle_bias, stated)
        if field == "weight_packed" and stored.type == "U8":
            if (scale := required("weight_scale")).type == "F8_E4M3":
                return name, Nvfp4(stored, scale, required("weight_global_scale"), divides=True)
            return name, Mxfp4(stored, scale)
        if field == "weight_packed":
            scale, zeros = required("weight_scale"), optional("weight_zero_point")
            bits = self._bits(stored, required("weight_shape"), stated)
            groups = optional("weight_g_idx")
            return name, CompressedTensors(stored, scale, zeros, groups, bits, stated)
        if field.endswith("_blocks") and stored.type == "U8":
            stem = field.removesuffix("_blocks")
            return f"{module}.{stem}", Mxfp4(stored, required(f"{stem}_scales"), transposed=True)

        if stored.type not in _NARROW:
            return None
        spellings = [f"{field}_scale_inv", f"{field}_scale", f"{field}_weight_scale"]
        spellings += ["scale"] * (field == "weight")
        if not (found := next(filter(None, map(optional, spellings)), None)):
            return None
        if stored.type in FP8 or (stored.type == "I8" and found.type not in EXPONENTS):
            return stored.name, Scaled(stored, found, stated.blocks)
        if stored.type == "U8" and found.type == "F8_E4M3":
            whole = required(f"{found.name.rpartition('.')[2]}_2")
            return stored.name, Nvfp4(stored, found, whole, divides=False)
        return stored.name, Mxfp4(stored, found)

    def _bits(self, packed: Stored, shape: Stored, stated: Quantisation) -> float:
        """Only a model of mixed widths needs more than its headers read."""
        if len(stated.bits) == 1:
            return min(stated.bits)
        if shape.type not in ("I32", "I64") or shape.shape != (2,) or not packed.shape:
            raise shape.unsupported()
        data = bytearray(self._files.read(shape.file, shape.start, shape.size))
        columns = int(torch.frombuffer(data, dtype=DTYPES[shape.type])[1])
        return 32 * packed.shape[-1] / max(columns, 1)
