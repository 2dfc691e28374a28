"""Serving a quantised checkpoint, whose dense layers vLLM could only run on a GPU."""

from typing import Any

from vllm_hybrid_moe.plugin.patching import is_hybrid


def drop_checkpoint_quantisation(config: Any, model: Any) -> None:
    """The hybrid loader decodes such layers, so vLLM is to build plain ones."""
    if not (is_hybrid(config) and model.model_arch_config.quantization_config):
        return
    config.quant_config = model.quantization = model.model_arch_config.quantization_config = None
    # Some models choose their loader by whether the attribute exists.
    for hf_config in model.hf_config, model.hf_text_config:
        for key in "quantization_config", "compression_config":
            vars(hf_config).pop(key, None)
