"""A config.json that was written by hand, and lacks what vLLM needs but every published one has."""

from typing import Any

from vllm_hybrid_moe.adapters.model_types import CLASS_NAMES

_SECTION = "quantization_config"
_USUAL = {"fp8": {"activation_scheme": "dynamic"}, "gptq": {"desc_act": False}}


def completed(config: dict[str, Any]) -> dict[str, Any]:
    text = config.get("text_config")
    if text and not (config.get("architectures") or config.get("vision_config")):
        # With nothing to build a tower from, it is a model of text.
        config = {key: config[key] for key in ("model_type", _SECTION) if key in config} | text
    if config.get("model_type") == "qwen4_exp_text":
        config = {"output_gate_type": "sigmoid"} | config
    if not config.get("architectures") and config.get("model_type") in CLASS_NAMES:
        config = config | {"architectures": [CLASS_NAMES[config["model_type"]]]}
    if section := config.get(_SECTION):
        section = _USUAL.get(section.get("quant_method"), {}) | section
        if groups := section.get("config_groups"):
            section["config_groups"] = {n: {"targets": ["Linear"]} | g for n, g in groups.items()}
        config = config | {_SECTION: section}
    return config
