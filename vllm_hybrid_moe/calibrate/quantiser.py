"""The work done for each expert, wherever Ray puts it: surveying it, and quantising it."""

from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_hybrid_moe.calibrate.rounding import BAND, Feedback, factor, round_matrix
from vllm_hybrid_moe.calibrate.source import best_device
from vllm_hybrid_moe.calibrate.statistics import (
    POOLED_TOKENS,
    Arranged,
    LayerRecord,
    Routed,
    arrange,
    fisher_matrix,
    input_scale,
    normalised,
    rotated_moment,
    second_moment,
    tempered,
    with_prior,
)
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats.base import RowTables
from vllm_hybrid_moe.formats.blocks import ExpertPlanes
from vllm_hybrid_moe.formats.expert import Biases, activate
from vllm_hybrid_moe.formats.nested import NESTED, lay_out_expert, rotate_expert
from vllm_hybrid_moe.layout import GROUP

LAYER_SAMPLE_TOKENS = 256


class Survey(NamedTuple):
    # [traced tokens, projection]: the KL that noise as large as the weights would cost.
    divergences: Tensor
    worth: Tensor  # as in Arranged


class Quantised(NamedTuple):
    planes: ExpertPlanes
    biases: Biases | None
    # What each block of neurons adds to the layer's squared output, in all.
    block_energy: Tensor


def _by_block(values: Tensor) -> Tensor:
    """Sums along the last dimension."""
    return pad(values, (0, -values.shape[-1] % GROUP)).unflatten(-1, (-1, GROUP)).sum(-1)


def in_shares(worth: Tensor, gates: Tensor) -> Tensor:
    """Quantised.block_energy, from the neurons in their last order."""
    energy = _by_block(worth)
    return (energy / energy.sum().clamp(min=1e-30) * gates.square().sum()).cpu()


@dataclass(frozen=True)
class LayerJob:
    """What the experts of one layer share."""

    source: Checkpoint
    layer: int
    input_scale: Tensor
    layer_sample: Tensor
    # With no error feedback these are None.
    pooled_inputs: Tensor | None
    outputs: Feedback | None
    row_tables: RowTables | None

    @classmethod
    def of(cls, source: Checkpoint, layer: int, record: LayerRecord, feedback: bool) -> Self:
        outputs = None
        if feedback:
            gradients = pad(record.gradients, (0, -source.family.hidden % GROUP))
            outputs = factor(fisher_matrix(gradients), BAND)
        return cls._with(source, layer, record, outputs, row_tables=None)

    @classmethod
    def _with(
        cls,
        source: Checkpoint,
        layer: int,
        record: LayerRecord,
        outputs: Feedback | None,
        row_tables: RowTables | None,
    ) -> Self:
        sample = record.x[1 :: max(1, len(record.x) // LAYER_SAMPLE_TOKENS) | 1].float()
        scale, pooled = input_scale(source, layer, record), None
        if outputs:
            x = record.x[:POOLED_TOKENS].to(best_device()).float()
            pooled, outputs = second_moment(tempered(x)).cpu(), Feedback(*map(Tensor.cpu, outputs))
        return cls(source, layer, scale, sample, pooled, outputs, row_tables)

    def error_left(self) -> np.ndarray:
        """[projection]: about what share of plain rounding's error is left after feedback."""
        assert self.pooled_inputs is not None and self.outputs is not None
        inputs = factor(rotated_moment(self.pooled_inputs, self.input_scale))
        return np.exp([float(side.costs.log().mean()) for side in (inputs, self.outputs)])

    def _arrange(self, index: int, routed: Routed) -> tuple[Arranged, Routed]:
        device = best_device()
        expert = self.source.expert(self.layer, index).to(device)
        if not all(weight.sum().isfinite() for weight in expert):
            raise HybridMoEError(
                f"Expert {index} of layer {self.layer} in {self.source.name} has a weight that is "
                "NaN or infinite. Fetch the model again."
            )
        routed = Routed(*(part.to(device).float() for part in routed))
        activation_spec = self.source.spec_of(self.layer).activation_spec
        if activation_spec.gate_on_input:
            x, gates, gradients = routed
            routed = Routed(x * gates[:, None], torch.ones_like(gates), gradients)
        return arrange(expert, routed, self.layer_sample.to(device), activation_spec), routed

    def survey(self, task: tuple[int, Routed]) -> Survey:
        arranged, (x, gates, gradients) = self._arrange(*task)
        expert, scale = arranged.expert, self.input_scale.to(x.device)
        gate, up = (values.requires_grad_() for values in expert.project(x))
        activations = activate(gate, up, self.source.spec_of(self.layer).activation_spec)
        gradients = gradients * gates[:, None]
        slopes = torch.autograd.grad(
            activations, (gate, up), gradients @ expert.down, materialize_grads=True
        )

        # Rounding noise has the mean square of the weights in its rotated group.
        gate_up = sum(
            slope.square() @ (weight / scale).square().mean(1)
            for slope, weight in zip(slopes, (expert.gate, expert.up), strict=True)
        ) * (x * scale).square().sum(1)
        down = self._down_noise(expert.down, activations.detach(), gradients)
        return Survey(torch.stack([gate_up, down], 1).cpu() / 2, arranged.worth.cpu())

    def _down_noise(self, down: Tensor, activations: Tensor, gradients: Tensor) -> Tensor:
        by_block = gradients.square() @ _by_block(down.square()) / GROUP
        return (by_block * _by_block(activations.square())).sum(1)

    def _inputs(self, routed: Routed) -> Tensor:
        """Their second moment."""
        assert self.pooled_inputs is not None
        own = second_moment(tempered(routed.x, routed.gates))
        return with_prior(own, self.pooled_inputs.to(own.device), len(routed.x))

    def quantise(self, task: tuple[int, Routed, np.ndarray]) -> Quantised:
        index, routed, bits = task
        arranged, routed = self._arrange(index, routed)
        scale = self.input_scale.to(routed.x.device)
        block_energy = in_shares(arranged.worth, routed.gates)
        biases = arranged.expert.biases and Biases(*map(Tensor.cpu, arranged.expert.biases))
        if self.outputs is None:
            planes = NESTED.encode(arranged.expert, bits, scale, importance=None)
            return Quantised(planes, biases, block_energy)

        tokens, inputs = len(routed.x), self._inputs(routed)
        activations = second_moment(arranged.activations)
        activations = with_prior(activations, normalised(arranged.energy.diag()), tokens)
        outputs = Feedback(*(part.to(scale.device) for part in self.outputs))

        gate_up, down = rotate_expert(arranged.expert, scale)
        gate_up_bits, down_bits = map(tuple, bits.tolist())
        down_inputs = factor(rotated_moment(activations, torch.ones_like(arranged.energy)))
        codes = (
            round_matrix(gate_up, factor(rotated_moment(inputs, scale)), None, gate_up_bits),
            round_matrix(down, down_inputs, outputs, down_bits),
        )
        return Quantised(lay_out_expert(*codes, bits), biases, block_energy)
