"""What config.json says of a model's experts, and where their tensors lie in a checkpoint."""

import re
from collections import defaultdict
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
_LAYER = re.compile(r"\b(?:layers|mtp)\.(\d+)")
_PREDICTION = re.compile(r"\bmtp\.")
_EXPERT_TENSOR = re.compile(
    _LAYER.pattern + r"\.(?:.+\.)?(?:experts\.(?:(?P<expert>\d+)\.)?|"
    r"block_sparse_moe\.(?=input_linear|output_linear))(?P<rest>.+)"
)
_PROJECTION = re.compile(r"(?P<alias>.+?)(?:\.weight|(?P<bias>[._]bias))?")
_ALIASES = {
    "gate": ("gate_proj", "w1"),
    "up": ("up_proj", "w3"),
    "down": ("down_proj", "w2", "output_linear"),
    "gate_up": ("gate_up_proj", "input_linear"),
}
_PART_OF = {alias: part for part, aliases in _ALIASES.items() for alias in aliases}

Shapes = Mapping[str, tuple[int, ...]]
# A layer's tensor names by part and expert. The expert is None for a tensor that stacks them all.
_Names = dict[tuple[str, int | None], str]


class Place(NamedTuple):
    """Where one matrix or bias of one expert lies."""

    name: str
    # The index in a tensor that stacks all experts.
    expert: int | None
    # Stored as [in, out].
    transposed: bool
    # Of the [out, in] matrix, or of the bias.
    rows: slice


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
            raise self._unsupported(f"the activation {name!r}")
        return usual._replace(
            activation=_ACTIVATIONS.get(name, usual.activation),
            limit=self._positive("swiglu_limit", usual.limit),
            alpha=self._positive("swiglu_alpha", usual.alpha),
        )

    def _positive(self, key: str, default: float) -> float:
        value = self._setting(key) or default
        if not (isinstance(value, int | float) and value > 0):
            raise self._unsupported(f"a {key} of {value!r}")
        return float(value)

    def check(self) -> None:
        """Stops unless the model has experts that a pack can hold."""
        if not self.experts:
            raise HybridMoEError(
                f"{self.name} has no experts. Serve it without `--moe-backend hybrid`."
            )
        if self.top_k > self.experts:
            raise self._unsupported(f"{self.top_k} experts a token out of {self.experts}")
        _ = self.activation_spec

    def _unsupported(self, what: str) -> HybridMoEError:
        return HybridMoEError(
            f"{self.name} has {what}, which is not supported. "
            "Serve it without `--moe-backend hybrid`."
        )

    @staticmethod
    def is_expert_tensor(name: str) -> bool:
        return bool(_EXPERT_TENSOR.search(name))

    def layer_index(self, name: str, predicts: bool = False) -> int:
        """Of a tensor or a module. Prediction layers that count from 0 follow the main stack.

        `predicts` is for one whose name may not say so, as in vLLM's MiniMax-M3.
        """
        index, predicts = int(_LAYER.findall(name)[0]), predicts or bool(_PREDICTION.search(name))
        return index + self.depth if predicts and index < self.depth else index

    def places(self, shapes: Shapes) -> dict[int, list[dict[str, Place]]]:
        """By layer, expert and part, from the shapes of a checkpoint's unquantised tensors."""
        layers: dict[int, _Names] = defaultdict(dict)
        for name in shapes:
            if not (match := _EXPERT_TENSOR.search(name)):
                continue
            projection = _PROJECTION.fullmatch(match["rest"])
            assert projection
            part = _PART_OF.get(projection["alias"], "")
            expert = int(match["expert"]) if match["expert"] else None
            key = part + "_bias" * bool(projection["bias"]), expert
            names = layers[self.layer_index(name)]
            # A tensor that was passed over would change the answer unseen.
            is_expected = key[0].replace("gate_up", "gate") in self._sizes
            if not is_expected or key in names or (expert or 0) >= self.experts:
                raise self._unsupported(f"the expert tensor {name}")
            names[key] = name
        return {
            layer: [self._expert(layer, expert, names, shapes) for expert in range(self.experts)]
            for layer, names in sorted(layers.items())
        }

    @cached_property
    def _sizes(self) -> dict[str, tuple[int, ...]]:
        """Of each part of an expert."""
        inward = self.intermediate, self.hidden
        sizes: dict[str, tuple[int, ...]] = {"gate": inward} if self.activation_spec.gated else {}
        sizes |= {"up": inward, "down": inward[::-1]}
        if self.activation_spec.biased:
            sizes |= {f"{part}_bias": size[:1] for part, size in sizes.items()}
        return sizes

    def _expert(self, layer: int, expert: int, names: _Names, shapes: Shapes) -> dict[str, Place]:
        places = {part: self._find(layer, expert, part, names) for part in self._sizes}
        # Publishers stack either way round. Gate/up or down may be square, but not both.
        flipped = {
            part: place._replace(transposed=place.expert is not None and "bias" not in part)
            for part, place in places.items()
        }
        misfit = self._misfit(places, shapes)
        if misfit and self._misfit(flipped, shapes):
            raise self._unsupported(misfit)
        return flipped if misfit else places

    def _find(self, layer: int, expert: int, part: str, names: _Names) -> Place:
        sources = {part: slice(None)}
        if (projection := part.removesuffix("_bias")) != "down":
            half, neurons = int(projection == "up"), self.intermediate
            sources[part.replace(projection, "gate_up")] = (
                slice(half, None, 2)
                if self._is("gpt_oss")
                else slice(half * neurons, (half + 1) * neurons)
            )
        for source, rows in sources.items():
            if name := names.get((source, expert)):
                return Place(name, None, False, rows)
            if name := names.get((source, None)):
                return Place(name, expert, False, rows)
        raise HybridMoEError(
            f"{self.name} lacks the {part} weights of expert {expert} in layer {layer}. "
            "Fetch the model again."
        )

    def _misfit(self, places: dict[str, Place], shapes: Shapes) -> str | None:
        for part, place in places.items():
            rows, *columns = self._sizes[part]
            size = (rows if place.rows == slice(None) else 2 * rows, *columns)
            size = size[::-1] if place.transposed else size
            size = size if place.expert is None else (self.experts, *size)
            if (stored := tuple(shapes[place.name])) != size:
                return f"{place.name} of shape {stored}, where config.json implies {size}"
        return None
