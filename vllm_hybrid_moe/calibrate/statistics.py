"""From a layer's record to what the quantiser needs: scales, neuron order and second moments.

Calibration text is a small sample of what a model will meet. So every moment here is tempered:
no token outweighs the rest, and no direction is taken to be worthless for not having been seen.
"""

from collections.abc import Callable, Iterator
from dataclasses import replace
from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from vllm_hybrid_moe.calibrate.source import best_device, neurons
from vllm_hybrid_moe.calibrate.work import WorkFolder
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.formats.expert import Expert
from vllm_hybrid_moe.formats.rotation import random_signs, rotate
from vllm_hybrid_moe.layout import SWIGLU, ActivationSpec, TokenFlag

# Columns are scaled by this power of (activation energy / weight energy). 1/4 is best for plain
# rounding on the calibration text itself.
SCALE_POWER = 0.22
# An attention sink's activations are thousands of times the median: it counts as this many times.
LARGEST_NORM = 10
# The prior counts for this many tokens of an expert's own, and never for less than MIN_PRIOR.
PRIOR_TOKENS = 512
MIN_PRIOR = 0.2
POOLED_TOKENS = 8192
SAMPLED_EXPERTS = 8
# A few thousand gradients pin down the Fisher matrix's diagonal, and the rest only roughly.
FISHER_TRUST = 0.4
ENERGY_TOKENS, ENERGY_QUANTILE = 1024, 0.99
TINY = 1e-20


class Routed(NamedTuple):
    """The tokens of one expert."""

    x: Tensor
    gates: Tensor
    # At the layer's output, for as many of the first tokens as were traced. Zero for sinks.
    gradients: Tensor

    def traced(self) -> "Routed":
        count = len(self.gradients)
        return Routed(self.x[:count].clone(), self.gates[:count].clone(), self.gradients)


class LayerRecord:
    def __init__(self, work: WorkFolder, layer: int, tokens: int) -> None:
        record = {name: values[:tokens] for name, values in work.load(f"inputs-{layer}").items()}
        self.x, self.experts, self.gates = record["x"], record["experts"], record["gates"]
        self.gradients = self.x[:0]
        if work.has(f"gradients-{layer}"):
            gradients = work.load(f"gradients-{layer}")["gradients"]
            first = record["flags"][: len(gradients), None] == TokenFlag.FIRST.value
            self.gradients = gradients * ~first

    def routed_to(self, expert: int) -> Routed:
        tokens, slots = (self.experts == expert).nonzero(as_tuple=True)
        traced = tokens[tokens < len(self.gradients)]
        return Routed(self.x[tokens], self.gates[tokens, slots], self.gradients[traced])


def normalised(moment: Tensor) -> Tensor:
    """With a mean diagonal of 1."""
    return moment / moment.diagonal().mean().clamp(min=TINY)


def second_moment(rows: Tensor) -> Tensor:
    """Normalised. Only one triangle's blocks are multiplied out."""
    size = rows.shape[1]
    moment, step = rows.new_empty(size, size), max(128, size // 8)
    for start in range(0, size, step):
        block = rows[:, start : start + step].T @ rows[:, start:]
        moment[start : start + step, start:], moment[start:, start : start + step] = block, block.T
    return normalised(moment)


def rotated_moment(
    moment: Tensor, scale: Tensor, rotation: Callable[[Tensor], Tensor] = rotate
) -> Tensor:
    """The moment of rotation(x * scale), from that of x."""
    return rotation(rotation(moment * scale * scale[:, None]).T)


def tempered(rows: Tensor, gates: Tensor | None = None) -> Tensor:
    """Rows scaled to the square root of their size and of their gate."""
    if not len(rows):
        return rows
    norms = rows.norm(dim=1).clamp(min=TINY)
    sizes = (norms / norms.median()).sqrt().clamp(max=LARGEST_NORM)
    return rows * (sizes / norms * (1 if gates is None else gates.abs().sqrt()))[:, None]


def with_prior(own: Tensor, prior: Tensor, tokens: int) -> Tensor:
    """An expert that calibration never reached gets the prior alone."""
    weight = max(MIN_PRIOR, PRIOR_TOKENS / (PRIOR_TOKENS + tokens))
    return torch.lerp(own, prior, weight)


def column_scale(activation_energy: Tensor, weight_energy: Tensor) -> Tensor:
    """What to multiply inputs by, and divide weights by, so that neither has a ruling column."""

    def relative(energy: Tensor) -> Tensor:
        return energy / energy.mean().clamp(min=TINY) + 1e-3

    scale = (relative(weight_energy) / relative(activation_energy)) ** SCALE_POWER
    return scale * random_signs(len(scale)).to(scale.device)


def _sampled_experts(source: Checkpoint, layer: int) -> Iterator[Expert]:
    count = source.spec_of(layer).experts
    return (source.expert(layer, n) for n in range(0, count, max(1, count // SAMPLED_EXPERTS)))


def input_scale(source: Checkpoint, layer: int, record: LayerRecord) -> Tensor:
    experts = _sampled_experts(source, layer)
    weights = torch.stack([torch.cat((e.gate, e.up)).square().mean(0) for e in experts])
    return column_scale(record.x[:POOLED_TOKENS].float().square().mean(0), weights.mean(0))


def output_scale(source: Checkpoint, layer: int, record: LayerRecord) -> Tensor:
    """The same for the rows of down, which gradients meet as inputs meet the rows of gate."""
    weights = torch.stack([e.down.square().mean(1) for e in _sampled_experts(source, layer)]).mean(
        0
    )
    gradients = tempered(record.gradients.float()) if len(record.gradients) else weights[None] ** 0
    return column_scale(gradients.square().mean(0), weights)


def fisher_matrix(gradients: Tensor) -> Tensor:
    fisher = second_moment(tempered(gradients.to(best_device()).float()))
    return torch.lerp(fisher.diagonal().diag(), fisher, FISHER_TRUST)


def typical_energy(source: Checkpoint, layer: int, record: LayerRecord, scale: Tensor) -> Tensor:
    """RowTables.energy, for that `output_scale`: a neuron's mean, weighted as prices are."""
    rows = slice(1, None, max(1, len(record.x) // ENERGY_TOKENS) | 1)
    x, experts, gates = record.x[rows].float(), record.experts[rows], record.gates[rows].float()
    spec, energy = source.family.spec_of(layer).activation_spec, torch.zeros_like(gates)
    for index in experts.unique().tolist():
        expert, pairs = source.expert(layer, index), (experts == index).nonzero(as_tuple=True)
        inputs = x[pairs[0]] * (gates[pairs][:, None] if spec.gate_on_input else 1)
        down = (expert.down / scale[:, None]).square().mean(0)
        energy[pairs] = (neurons(expert, inputs, spec).square() * down).mean(1)
    tokens = (energy * (gates / gates.mean(1, keepdim=True)).square()).mean(1)
    return tokens.clamp(max=tokens.quantile(ENERGY_QUANTILE)).mean()[None]


class Arranged(NamedTuple):
    """The same function as the expert that it came from, in a form that rounds better."""

    expert: Expert
    # The tempered activations [tokens, neurons], and the energy each neuron is taken to have.
    activations: Tensor
    energy: Tensor

    @property
    def worth(self) -> Tensor:
        """What each neuron adds to the squared output, in falling order."""
        return self.energy * self.expert.down.square().sum(0)


def _is_linear_in_up(activation_spec: ActivationSpec) -> bool:
    is_shifted = activation_spec.beta or activation_spec.biased
    return activation_spec.gated and activation_spec.limit == inf and not is_shifted


def arrange(
    expert: Expert, routed: Routed, layer_sample: Tensor, activation_spec: ActivationSpec = SWIGLU
) -> Arranged:
    """Sort the neurons by what they add to the output, and move scale between up and down."""
    activations = tempered(neurons(expert, routed.x, activation_spec), routed.gates)

    def energy_of(rows: Tensor) -> Tensor:
        energy = rows.square().sum(0)
        return energy / energy.mean().clamp(min=TINY)

    # The prior: half that all neurons are alike, half what other experts' tokens would do here.
    prior = (1 + energy_of(tempered(neurons(expert, layer_sample, activation_spec)))) / 2
    energy = with_prior(energy_of(activations), prior, len(activations))
    down_energy = expert.down.square().sum(0)
    order = (energy * down_energy).argsort(descending=True, stable=True)
    scale = column_scale(energy[order], down_energy[order])
    if not _is_linear_in_up(activation_spec):
        scale = torch.ones_like(scale)
    expert = expert.reordered(order)
    arranged = replace(expert, up=expert.up * scale[:, None], down=expert.down / scale)
    return Arranged(arranged, activations[:, order] * scale, energy[order] * scale.square())
