"""A model's routed experts: in which layers, how many, how large, and what they compute."""

import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import ActivationSpec

# DeepSeek-V4 numbers its prediction layers as `mtp.0`.
LAYER = re.compile(r"\b(?:layers|mtp)\.(\d+)")
_PREDICTION = re.compile(r"\bmtp\.")


class MoeSpec(NamedTuple):
    """One layer's routed experts."""

    experts: int
    # Of the experts' input, which is narrower than the model where it has a latent size.
    hidden: int
    intermediate: int
    activation_spec: ActivationSpec


def unsupported(model: str, what: str) -> HybridMoEError:
    return HybridMoEError(
        f"{model} has {what}, which is not supported. Serve it without `--moe-backend hybrid`."
    )


def no_experts(model: str) -> HybridMoEError:
    return HybridMoEError(f"{model} has no experts. Serve it without `--moe-backend hybrid`.")


@dataclass(frozen=True, eq=False)
class Family:
    """As vLLM builds it, or where Transformers runs the model, as `stated_family` reads it."""

    # For messages.
    name: str
    model_type: str
    depth: int
    # They follow the main stack, and a checkpoint may leave them out.
    prediction_layers: int
    top_k: int
    # By layer. One that is not here is like the last that is.
    specs: Mapping[int, MoeSpec]

    def __post_init__(self) -> None:
        if self.top_k > (fewest := min(spec.experts for spec in self.specs.values())):
            raise self.unsupported(f"{self.top_k} experts a token out of {fewest}")
        if len({(spec.hidden, spec.intermediate) for spec in self.specs.values()}) > 1:
            raise self.unsupported("experts whose size differs by layer")

    def spec_of(self, layer: int) -> MoeSpec:
        return self.specs.get(layer) or self.specs[max(self.specs)]

    @property
    def first(self) -> MoeSpec:
        return self.specs[min(self.specs)]

    @property
    def experts(self) -> int:
        return self.first.experts

    @property
    def hidden(self) -> int:
        return self.first.hidden

    @property
    def intermediate(self) -> int:
        return self.first.intermediate

    @property
    def activation_spec(self) -> ActivationSpec:
        return self.first.activation_spec

    def unsupported(self, what: str) -> HybridMoEError:
        return unsupported(self.name, what)

    def layer_index(self, name: str, predicts: bool = False) -> int:
        """Of a tensor or a module. Prediction layers that count from 0 follow the main stack.

        `predicts` is for one whose name may not say so, as in vLLM's MiniMax-M3.
        """
        index, predicts = int(LAYER.findall(name)[0]), predicts or bool(_PREDICTION.search(name))
        return index + self.depth if predicts and index < self.depth else index
