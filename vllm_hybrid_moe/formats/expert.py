"""An expert as a checkpoint has it, and what it computes."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import inf
from typing import Generic, NamedTuple, TypeVar

import torch
from torch import Tensor
from torch.nn.functional import gelu, linear, relu, silu

from vllm_hybrid_moe.layout import GROUP, Activation, ActivationSpec


def _capped(values: Tensor, cap: float) -> Tensor:
    return cap * torch.tanh(values / cap)


def activation(values: Tensor, activation_spec: ActivationSpec) -> Tensor:
    if activation_spec.limit < inf and activation_spec.activation < Activation.STEP:
        values = values.clamp(max=activation_spec.limit)
    match activation_spec.activation:
        case Activation.SILU if activation_spec.alpha == 1:
            return silu(values)
        case Activation.SILU:
            return values * torch.sigmoid(activation_spec.alpha * values)
        case Activation.GELU:
            return gelu(values)
        case Activation.GELU_TANH:
            return gelu(values, approximate="tanh")
        case Activation.RELU2:
            return relu(values).square()
        case Activation.STEP:
            return silu(values).clamp(max=activation_spec.limit)
        case Activation.SITU:
            return _capped(values, activation_spec.alpha) * torch.sigmoid(values)


def multiplier(up: Tensor, activation_spec: ActivationSpec) -> Tensor:
    """What a gated neuron's activation is multiplied by."""
    if (limit := activation_spec.limit) < inf:
        is_soft = activation_spec.activation == Activation.SITU
        up = _capped(up, limit) if is_soft else up.clamp(-limit, limit)
    return up + activation_spec.beta


def activate(gate: Tensor, up: Tensor, activation_spec: ActivationSpec) -> Tensor:
    """The neurons, from both projections with their biases. If ungated, `gate` is not read."""
    if not activation_spec.gated:
        return activation(up, activation_spec)
    return activation(gate, activation_spec) * multiplier(up, activation_spec)


class Biases(NamedTuple):
    gate: Tensor
    up: Tensor
    down: Tensor


class Importance(NamedTuple):
    """The mean square of an expert's inputs [hidden], and of its neurons."""

    inputs: Tensor
    neurons: Tensor


class CodedMatrix(NamedTuple):
    """A matrix that has been rounded, one code a byte. FP4's are its own E2M1 nibbles."""

    codes: Tensor  # uint8 [rows, columns]
    scales: Tensor  # [rows, groups]: floats, or bytes
    zeros: Tensor | None = None  # uint8 [rows, groups]
    group: int = GROUP
    # NVFP4's, float32 [rows, 2]: what multiplies a row's scales, and what divides them.
    global_scales: Tensor | None = None

    def rows(self, rows: slice) -> "CodedMatrix":
        zeros, whole = (None if t is None else t[rows] for t in (self.zeros, self.global_scales))
        return CodedMatrix(self.codes[rows], self.scales[rows], zeros, self.group, whole)


Matrix = TypeVar("Matrix", bound=Tensor | CodedMatrix)


@dataclass(frozen=True, eq=False)
class Expert(Generic[Matrix]):
    """Gate and up are [neurons, hidden], down is [hidden, neurons]. It unpacks into these three.

    An ungated expert's gate, and its gate bias, have no rows. The methods that compute need floats.
    """

    gate: Matrix
    up: Matrix
    down: Matrix
    biases: Biases | None = None

    def __iter__(self) -> Iterator[Matrix]:
        return iter((self.gate, self.up, self.down))

    def to(self: "Expert", target: torch.device | torch.dtype) -> "Expert":
        biases = self.biases and Biases(*(bias.to(target) for bias in self.biases))
        return Expert(self.gate.to(target), self.up.to(target), self.down.to(target), biases)

    def reordered(self: "Expert", order: Tensor) -> "Expert":
        """The same function, with the neurons in another order."""
        gate_order = order[: len(self.gate)]
        if (biases := self.biases) is not None:
            biases = Biases(biases.gate[gate_order], biases.up[order], biases.down)
        return Expert(self.gate[gate_order], self.up[order], self.down[:, order], biases)

    def project(self: "Expert", x: Tensor) -> tuple[Tensor, Tensor]:
        """What `activate` takes."""
        gate_bias, up_bias, _ = self.biases or (None, None, None)
        return linear(x, self.gate, gate_bias), linear(x, self.up, up_bias)

    def run(
        self: "Expert",
        x: Tensor,
        gates: Tensor,
        activation_spec: ActivationSpec,
        widths: Tensor | None = None,
    ) -> Tensor:
        """Its weighted part of y. `gates` and `widths`, in neurons, have a value for each token."""
        inputs = x * gates[:, None] if activation_spec.gate_on_input else x
        neurons = activate(*self.project(inputs), activation_spec)
        if widths is not None:
            neurons = neurons * (torch.arange(len(self.up), device=x.device) < widths[:, None])
        y = linear(neurons, self.down, self.biases and self.biases.down)
        return y if activation_spec.gate_on_input else y * gates[:, None]
