"""The experts method: it stands where vLLM's would, and holds no parameters."""

from math import inf, isclose
from typing import Any

from torch import Tensor
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.fused_moe_method_base import FusedMoEMethodBase

from vllm_hybrid_moe.checkpoint.families import MoeSpec
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import Activation, ActivationSpec
from vllm_hybrid_moe.moe.experts import Experts
from vllm_hybrid_moe.plugin.patching import overriding
from vllm_hybrid_moe.routing.router import Router

# By vLLM's name, less "_no_mul". Its "relu2" is gated, and has no kernel to give it a meaning.
_ACTIVATIONS = {
    **dict.fromkeys(("silu", "swigluoai", "swigluoai_uninterleave"), Activation.SILU),
    "gelu": Activation.GELU,
    "gelu_tanh": Activation.GELU_TANH,
    "relu2": Activation.RELU2,
    "swiglustep": Activation.STEP,
    "situ": Activation.SITU,
}
# The limit, alpha and beta that vLLM's kernels have built in.
_BUILT_IN = {"swigluoai": (7.0, 1.702, 1.0), "swiglustep": (7.0, 1.0, 0.0)}
# The routers that a layer's own attributes describe in full.
_PLAIN_ROUTERS = ("CPURouter", "FusedTopKRouter", "FusedTopKBiasRouter", "GroupedTopKRouter")
_OF_THE_ROUTER = "e_score_correction_bias", "hash_indices_table"


def _refuse(layer: Any, features: dict[str, Any]) -> None:
    if used := [name for name, is_used in features.items() if is_used]:
        raise HybridMoEError(
            f"{layer.layer_name} has {' and '.join(used)}, which --moe-backend hybrid does not "
            "support. Serve this model without it."
        )


def foreign_experts(model: Any) -> HybridMoEError:
    return HybridMoEError(
        f"{type(model).__name__} does not build its experts from vLLM's MoE layer, so "
        "--moe-backend hybrid cannot replace them. Serve this model without it."
    )


def _activation_spec_of(layer: Any) -> ActivationSpec:
    name, config = layer.activation.value, layer.moe_config
    activation = _ACTIVATIONS.get(name.removesuffix("_no_mul"))
    features = {
        f"the activation {name!r}": activation is None,
        "the activation 'situ' with no beta": name == "situ" and not config.activation_situ_beta,
        "shared experts fused with routed ones": layer.expert_map_manager.num_fused_shared_experts,
        "substituted experts": config.num_experts != config.num_logical_experts,
        f"experts of their own kind ({type(config).__name__})": type(config) is not FusedMoEConfig,
    }
    _refuse(layer, features)
    assert activation is not None
    limit, alpha, beta = _BUILT_IN.get(name, (inf, 1.0, 0.0))
    if activation == Activation.SITU:
        up_cap = config.activation_situ_linear_beta or 0
        limit, alpha = up_cap if up_cap > 0 else inf, config.activation_situ_beta
    return ActivationSpec(
        activation,
        gated=layer.activation.is_gated,
        limit=float(layer.swiglu_limit or limit),
        alpha=float(layer.swiglu_alpha or alpha),
        beta=float(layer.swiglu_beta or beta),
        gate_on_input=layer.apply_router_weight_on_input,
        biased=config.has_bias,
    )


def _check_against_pack(layer: Any, spec: MoeSpec, experts: Experts, index: int) -> None:
    shape = experts.pack.layers[index].shape
    built, stored = spec.activation_spec, shape.activation_spec
    pairs = {
        "experts": (spec.experts, shape.experts),
        "hidden size": (spec.hidden, shape.hidden),
        "experts a token": (layer.top_k, experts.pool.channel.shape.top_k),
        **dict(zip(ActivationSpec._fields, zip(built, stored, strict=True), strict=True)),
    }
    for name, (wanted, found) in pairs.items():
        # A pack keeps its numbers as float32.
        if not isclose(wanted, found, rel_tol=1e-6):
            raise HybridMoEError(
                f"{name} is {wanted!r} in vLLM's {layer.layer_name}, and {found!r} in the model "
                f"that {experts.pack.path} was made from. Drop any override of the model's "
                "configuration; if there is none, serve it without --moe-backend hybrid."
            )


def _fused_router(layer: Any, vllm_router: Any) -> Router | None:
    """None if vLLM has to choose the experts itself."""
    if (
        type(vllm_router).__name__ not in _PLAIN_ROUTERS
        or vllm_router.bias_vl is not None
        or layer.scoring_func not in ("softmax", "sigmoid")
        or layer.custom_routing_function is not None
        or layer.hash_indices_table is not None
    ):
        return None
    bias, grouped = layer.e_score_correction_bias, layer.use_grouped_topk
    return Router(
        top_k=layer.top_k,
        scoring=layer.scoring_func,
        renormalise=layer.renormalize,
        # Not the model's own figure: this one is 1 where vLLM scales the output itself.
        scale=layer.routed_scaling_factor,
        bias=None if bias is None else bias.data.float().cpu(),
        groups=layer.num_expert_group if grouped else 1,
        top_groups=layer.topk_group if grouped else 1,
    )


@overriding("__init__", "spec", "bind")
class HybridMethod(FusedMoEMethodBase):
    requires_device_loading = False

    def __init__(self, layer: Any) -> None:
        super().__init__(layer.moe_config)
        # The layer's runner, which holds the router, is made next and entered here.
        self._runners = get_current_vllm_config().compilation_config.static_forward_context
        self._router: Router | None = None

    @property
    def is_monolithic(self) -> bool:
        return self._router is not None

    def create_weights(self, layer: Any, **_: Any) -> None:
        """The weights are in the pack."""

    def get_fused_moe_quant_config(self, layer: Any) -> None:
        return None

    def spec(self, layer: Any) -> MoeSpec:
        """Refuses what a pack cannot compute."""
        vllm_router = self._runners[layer.layer_name].router
        _refuse(layer, {"experts that compute nothing": hasattr(vllm_router, "zero_expert_type")})
        own = (name for name, _ in layer.named_parameters(recurse=False))
        _refuse(layer, {f"a further weight, {name}": name not in _OF_THE_ROUTER for name in own})
        sizes = layer.global_num_experts, layer.hidden_size, layer.moe_config.intermediate_size
        return MoeSpec(*sizes, _activation_spec_of(layer))

    def bind(self, layer: Any, experts: Experts, index: int, flags: Tensor) -> None:
        """After loading, when the router's bias has its values."""
        _check_against_pack(layer, self.spec(layer), experts, index)
        self._router = _fused_router(layer, self._runners[layer.layer_name].router)
        self.moe_layer: Any = experts.layer(index, self._router)
        self.flags = flags

    def apply_monolithic(
        self, layer: Any, x: Tensor, router_logits: Tensor, input_ids: Tensor | None = None
    ) -> Tensor:
        return self.moe_layer(x, router_logits, self.flags[: len(x)])

    def apply(
        self, layer: Any, x: Tensor, topk_weights: Tensor, topk_ids: Tensor, **_: Any
    ) -> Tensor:
        return self.moe_layer.routed(x, topk_ids, topk_weights, self.flags[: len(x)])
