"""What config.json says of a model's experts."""

import re
from collections.abc import Mapping
from functools import cached_property
from typing import Any, NamedTuple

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

# DeepSeek-V4 numbers its prediction layers as `mtp.0`.
LAYER = re.compile(r"\b(?:layers|mtp)\.(\d+)")
_PREDICTION = re.compile(r"\bmtp\.")


class MoeSpec(NamedTuple):
    """One layer's routed experts."""

    experts: int
    hidden: int
    intermediate: int
    activation_spec: ActivationSpec


class Family:
    """`experts` is 0 for a dense model. `name` is for messages."""

    def __init__(self, config: Mapping[str, Any], name: str = "The model") -> None:
        self.name = name
        self._config = config.get("text_config") or config.get("llm_config") or config
        self.model_type: str = self._config.get("model_type") or config.get("model_type") or ""

    def _setting(self, *keys: str) -> Any:
        return next(filter(None, map(self._config.get, keys)), None)

    def _count(self, *keys: str, default: int | None = None) -> int:
        value = self._setting(*keys) or default
        if type(value) is not int or value < 0:
            raise HybridMoEError(
                f"config.json of {self.name} needs one whole number as {' or '.join(keys)}, and "
                f"has {value!r}. Serve this model without `--moe-backend hybrid`."
            )
        return value

    def _is(self, *families: str) -> bool:
        return self.model_type.startswith(families)

    @property
    def experts(self) -> int:
        return self._count("num_local_experts", "num_experts", "n_routed_experts", default=0)

    @property
    def top_k(self) -> int:
        return self._count(
            "num_experts_per_tok", "experts_per_token", "num_experts_per_token", "top_k_experts"
        )

    @property
    def hidden(self) -> int:
        """Of the experts' input, which is narrower than the model where it has a latent size."""
        return self._count("moe_latent_size", "hidden_size")

    @property
    def intermediate(self) -> int:
        return self._count("moe_intermediate_size", "expert_intermediate_size", "intermediate_size")

    @property
    def depth(self) -> int:
        if kinds := self._setting("layers_block_type", "hybrid_override_pattern"):
            return len(kinds)
        return self._count("num_hidden_layers")

    @property
    def prediction_layers(self) -> int:
        """They follow the main stack, and a checkpoint may leave them out."""
        return self._count("num_nextn_predict_layers", "mtp_num_hidden_layers", default=0)

    @cached_property
    def layers(self) -> list[int]:
        """Those of the main stack that have routed experts."""
        if not self.experts:
            return []
        if self._is("nemotron_h"):
            kinds = self._setting("layers_block_type", "hybrid_override_pattern") or ()
            return [layer for layer, kind in enumerate(kinds) if kind in ("moe", "E")]
        kinds = self._setting("mlp_layer_types", "moe_layer_freq")
        if isinstance(kinds, list):
            return [n for n, kind in enumerate(kinds[: self.depth]) if kind not in ("dense", 0)]
        if listed := self._setting("moe_layers"):
            return list(listed)
        step = self._count("decoder_sparse_step", "interleave_moe_layer_step", default=1)
        period = self._count("moe_layer_freq", default=1)
        dense = self._setting("mlp_only_layers") or ()
        return [
            layer
            for layer in range(self._count("first_k_dense_replace", default=0), self.depth)
            if (layer + 1) % step == 0 and layer % period == 0 and layer not in dense
        ]

    @cached_property
    def activation_spec(self) -> ActivationSpec:
        """The plugin and the Transformers adapter each check this against the model they build."""
        usual = next((own for family, own in _ACTIVATION_SPECS.items() if self._is(family)), SWIGLU)
        name = self._setting("mlp_hidden_act", "hidden_activation", "hidden_act")
        if name and str(name) not in _ACTIVATIONS:
            raise self.unsupported(f"the activation {name!r}")
        return usual._replace(
            activation=_ACTIVATIONS.get(name, usual.activation),
            limit=self._positive("swiglu_limit", usual.limit),
            alpha=self._positive("swiglu_alpha", usual.alpha),
        )

    def _positive(self, key: str, default: float) -> float:
        value = self._setting(key) or default
        if not (isinstance(value, int | float) and value > 0):
            raise self.unsupported(f"a {key} of {value!r}")
        return float(value)

    def check(self) -> None:
        """Stops unless the model has experts that a pack can hold."""
        if not self.experts:
            raise HybridMoEError(
                f"{self.name} has no experts. Serve it without `--moe-backend hybrid`."
            )
        if self.top_k > self.experts:
            raise self.unsupported(f"{self.top_k} experts a token out of {self.experts}")
        _ = self.activation_spec

    def unsupported(self, what: str) -> HybridMoEError:
        return HybridMoEError(
            f"{self.name} has {what}, which is not supported. "
            "Serve it without `--moe-backend hybrid`."
        )

    def layer_index(self, name: str, predicts: bool = False) -> int:
        """Of a tensor or a module. Prediction layers that count from 0 follow the main stack.

        `predicts` is for one whose name may not say so, as in vLLM's MiniMax-M3.
        """
        index, predicts = int(LAYER.findall(name)[0]), predicts or bool(_PREDICTION.search(name))
        return index + self.depth if predicts and index < self.depth else index

    def spec_of(self, layer: int) -> MoeSpec:
        """A prediction layer is taken to be like the last of the main stack."""
        return MoeSpec(self.experts, self.hidden, self.intermediate, self.activation_spec)
