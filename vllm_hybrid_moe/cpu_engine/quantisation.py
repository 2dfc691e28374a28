"""Serving a quantised checkpoint, whose dense layers vLLM could only run on a GPU."""

from typing import Any

from vllm_hybrid_moe.plugin.patching import is_hybrid


def drop_checkpoint_quantisation(config: Any, model: Any) -> None:
    """The hybrid loader decodes such layers, so vLLM is to build plain ones."""
    # That module looks the platform up, and so imports this one.
    from vllm.utils.torch_utils import resolve_kv_cache_dtype_string

    if not (is_hybrid(config) and model.model_arch_config.quantization_config):
        return
    # ModelOpt's checkpoints ask for an FP8 cache, which suits their quantised activations.
    if config.cache_config.cache_dtype == resolve_kv_cache_dtype_string("auto", model):
        config.cache_config.cache_dtype = "auto"
    config.quant_config = model.quantization = model.model_arch_config.quantization_config = None
    # Some models choose their loader by whether the attribute exists.
    for hf_config in model.hf_config, model.hf_text_config:
        for key in "quantization_config", "compression_config":
            vars(hf_config).pop(key, None)
