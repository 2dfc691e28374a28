"""The experts as config.json states them, for Transformers, which must run with no vLLM.

Its adapter checks this against the model that it builds. All else asks vLLM: see
`plugin/description`.
"""

from collections.abc import Mapping
from typing import Any

from vllm_hybrid_moe.checkpoint.families import Family, MoeSpec, no_experts, unsupported
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import SWIGLU, Activation, ActivationSpec

# By the start of `model_type`: what a family's code does, unless config.json says otherwise.
_ACTIVATION_SPECS = {
    "deepseek_v4": ActivationSpec(limit=10.0),
    "gemma4": ActivationSpec(Activation.GELU_TANH),
    "gpt_oss": ActivationSpec(limit=7.0, alpha=1.702, beta=1.0, biased=True),
    "llama4": ActivationSpec(gate_on_input=True),
    "minimax_m3": ActivationSpec(limit=7.0, alpha=1.702, beta=1.0),
    "nemotron_h": ActivationSpec(Activation.RELU2, gated=False),
}
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swish", "swigluoai"), Activation.SILU),
    **dict.fromkeys(("gelu_pytorch_tanh", "gelu_new"), Activation.GELU_TANH),
    "gelu": Activation.GELU,
    "relu2": Activation.RELU2,
}
_EXPERTS = "num_local_experts", "num_experts", "n_routed_experts", "moe_num_experts"
_TOP_K = "num_experts_per_tok", "experts_per_token", "num_experts_per_token", "top_k_experts"
PREDICTION_KEYS = "num_nextn_predict_layers", "mtp_num_hidden_layers"


def stated_family(config: Mapping[str, Any], name: str = "The model") -> Family:
    """It gives one spec for all layers, and leaves it to the tensors which of them have experts."""
    text = config.get("text_config") or config.get("llm_config") or config
    model_type = text.get("model_type") or config.get("model_type") or ""

    def setting(*keys: str) -> Any:
        return next(filter(None, map(text.get, keys)), None)

    def count(*keys: str, default: int | None = None) -> int:
        if type(value := setting(*keys) or default) is not int or value < 0:
            raise HybridMoEError(
                f"config.json of {name} needs one whole number as {' or '.join(keys)}, and has "
                f"{value!r}. `vllm serve` and `prepare --no-calibration` do not need it."
            )
        return value

    def positive(key: str, default: float) -> float:
        if not (isinstance(value := setting(key) or default, int | float) and value > 0):
            raise unsupported(name, f"a {key} of {value!r}")
        return float(value)

    if not (experts := count(*_EXPERTS, default=0)):
        raise no_experts(name)
    usual = next((own for n, own in _ACTIVATION_SPECS.items() if model_type.startswith(n)), SWIGLU)
    activation = setting("mlp_hidden_act", "hidden_activation", "hidden_act")
    if activation and str(activation) not in _ACTIVATIONS:
        raise unsupported(name, f"the activation {activation!r}")
    spec = MoeSpec(
        experts,
        count("moe_latent_size", "hidden_size"),
        count("moe_intermediate_size", "expert_intermediate_size", "intermediate_size"),
        usual._replace(
            activation=_ACTIVATIONS.get(activation, usual.activation),
            limit=positive("swiglu_limit", usual.limit),
            alpha=positive("swiglu_alpha", usual.alpha),
        ),
    )
    kinds = setting("layers_block_type", "hybrid_override_pattern")
    depth = len(kinds) if kinds else count("num_hidden_layers")
    predicting, top_k = count(*PREDICTION_KEYS, default=0), count(*_TOP_K, "moe_k")
    return Family(name, model_type, depth, predicting, top_k, {0: spec})
