"""What config.json says of how the weights are stored."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from statistics import mode
from typing import Any, Literal, Self

import torch

from vllm_hybrid_moe.checkpoint.files import model_folder, read_json
from vllm_hybrid_moe.checkpoint.stored import USE_ANOTHER
from vllm_hybrid_moe.errors import HybridMoEError

CONFIG_FILE, MODELOPT_FILE = "config.json", "hf_quant_config.json"
_SECTION = "quantization_config"
_METHODS = ("fp8", "mxfp8", "mxfp4", "gptq", "awq", "compressed-tensors", "modelopt")
# ModelOpt's. Its others scale or rotate the inputs, or have layouts of their own.
_NVFP4 = ("NVFP4", "W4A16_NVFP4")
_ALGORITHMS = (*_NVFP4, "FP8", "FP8_PER_CHANNEL_PER_TOKEN", "FP8_PB_WO", "W8A16_FP8", "MXFP8")
_EXPERTS = re.compile(r"\.(experts|moe)\b")
_HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def read_config(model: str | Path, revision: str | None = None) -> dict[str, Any]:
    """Fetches no other file. Some of ModelOpt's checkpoints state their quantisation apart."""
    folder = model_folder(model, [CONFIG_FILE, MODELOPT_FILE], revision)
    config = read_json(folder / CONFIG_FILE)
    section = config.get(_SECTION)
    lacks_layers = "MIXED_PRECISION" in str(section) and "quantized_layers" not in str(section)
    if (section and not lacks_layers) or not (folder / MODELOPT_FILE).exists():
        return config
    return config | {_SECTION: read_json(folder / MODELOPT_FILE)}


def text_config(config: Mapping[str, Any]) -> Mapping[str, Any]:
    return config.get("text_config") or config


def without_quantisation(config: Mapping[str, Any]) -> dict[str, Any]:
    return {
        key: without_quantisation(value) if isinstance(value, dict) else value
        for key, value in config.items()
        if key != _SECTION
    }


def dense_dtype(config: Mapping[str, Any]) -> torch.dtype:
    """What quantised dense weights are decoded to."""
    names = (
        part.get(key) for part in (text_config(config), config) for key in ("dtype", "torch_dtype")
    )
    return _HALVES.get(str(next(filter(None, names), None)), torch.float32)


@dataclass(frozen=True)
class Quantisation:
    """Only what the tensors' names, types and shapes leave open."""

    method: str | None = None
    # The widths of packed integers.
    bits: frozenset[int] = frozenset()
    # The rows and columns that may share a scale.
    blocks: tuple[tuple[int, int], ...] = ()
    symmetric: bool = False
    # A group's columns are not neighbours.
    reordered: bool = False
    # GPTQ's first format stores each zero point less one.
    zeros_less_one: bool = False
    # What the experts are likely to be. Their tensors have the last word.
    four_bit: Literal["int4", "mxfp4", "nvfp4"] | None = None

    @classmethod
    def of(cls, config: Mapping[str, Any], model: str = "The model") -> Self:
        if not (section := config.get(_SECTION) or text_config(config).get(_SECTION)):
            return cls()
        try:
            section = _flattened(section)
            has_weights = section.get("quant_algo") or section.get("quantized_layers")
            if section.get("quant_method") == "modelopt" and not has_weights:
                return cls()  # Only its KV cache is quantised.
            if refused := _unsupported(section):
                raise HybridMoEError(
                    f"{model} is quantised with {refused}, which is not supported. {USE_ANOTHER}"
                )
            if section["quant_method"] == "compressed-tensors":
                return cls._of_compressed_tensors(section)
            return cls._of_others(section, text_config(config).get("expert_dtype"))
        except (LookupError, TypeError, ValueError, AttributeError) as error:
            raise HybridMoEError(
                f"The {_SECTION} in {CONFIG_FILE} of {model} is damaged ({error!r}). "
                "Fetch the model again."
            ) from None

    @classmethod
    def _of_others(cls, section: Mapping[str, Any], expert_dtype: str | None) -> Self:
        method = section["quant_method"]
        if method not in ("gptq", "awq"):
            rows, columns = map(int, section.get("weight_block_size") or (128, 128))
            if _experts_algorithm(section) in _NVFP4:
                return cls(method, blocks=((rows, columns),), four_bit="nvfp4")
            is_fp4 = method == "mxfp4" or expert_dtype == "fp4"
            return cls(method, blocks=((rows, columns),), four_bit="mxfp4" if is_fp4 else None)
        bits = int(section.get("bits") or section["w_bit"])
        group = int(section.get("group_size") or section["q_group_size"])
        reordered = bool(section.get("desc_act") and group > 0 and not section.get("static_groups"))
        is_symmetric = section.get("sym", True)
        rules = [section, *(section.get("dynamic") or {}).values()]
        return cls(
            method,
            frozenset([bits]),
            ((1, group),),
            symmetric=method == "gptq" and all(rule.get("sym", is_symmetric) for rule in rules),
            reordered=reordered,
            zeros_less_one=method == "gptq" and _gptq_format(section) == "gptq",
            four_bit="int4" if bits == 4 and not reordered else None,
        )

    @classmethod
    def _of_compressed_tensors(cls, section: Mapping[str, Any]) -> Self:
        groups = (section.get("config_groups") or {}).values()
        schemes = [group["weights"] for group in groups if group.get("weights")]
        blocks = (s.get("block_structure") or (1, s.get("group_size") or 0) for s in schemes)
        kinds = {(scheme["type"], scheme["num_bits"]) for scheme in schemes}
        is_nvfp4 = any(scheme.get("group_size") == 16 for scheme in schemes)
        fp4: Literal["mxfp4", "nvfp4"] = "nvfp4" if is_nvfp4 else "mxfp4"
        return cls(
            "compressed-tensors",
            frozenset(int(bits) for kind, bits in kinds if kind == "int"),
            tuple((int(rows), int(columns)) for rows, columns in blocks),
            four_bit="int4" if ("int", 4) in kinds else fp4 if ("float", 4) in kinds else None,
        )


def _flattened(section: Mapping[str, Any]) -> Mapping[str, Any]:
    """ModelOpt's own file nests its settings, and names no method."""
    section = {**section, **section.get("quantization", {})}
    if "quant_algo" in section and section.get("quant_method", "modelopt").startswith("modelopt"):
        return {**section, "quant_method": "modelopt"}
    return section


def _algorithms(section: Mapping[str, Any]) -> dict[str, str]:
    """ModelOpt's, by module. "" stands for all."""
    layers = section.get("quantized_layers") or {"": section}
    return {name: str(layer.get("quant_algo")).upper() for name, layer in layers.items()}


def _experts_algorithm(section: Mapping[str, Any]) -> str:
    own = [kind for name, kind in _algorithms(section).items() if not name or _EXPERTS.search(name)]
    return section.get("moe_quant_algo") or mode(own or [""])


def _gptq_format(section: Mapping[str, Any]) -> str:
    if section.get("is_marlin_format"):
        return "marlin"
    return section.get("checkpoint_format") or section.get("format") or "gptq"


def _unsupported(section: Mapping[str, Any]) -> str | None:
    method = section.get("quant_method")
    if method not in _METHODS:
        return repr(method)
    if method == "modelopt" and (others := {*_algorithms(section).values()} - {*_ALGORITHMS}):
        return f"ModelOpt's {min(others)}"
    if method == "gptq" and _gptq_format(section) not in ("gptq", "gptq_v2"):
        return f"GPTQ in the layout {_gptq_format(section)!r}"
    if method == "awq" and (version := str(section.get("version", "gemm")).lower()) != "gemm":
        return f"AWQ in the layout {version!r}"
    if section.get("transform_config"):
        return "rotated weights (transform_config)"
    return None
