"""quantiser.py's work for the trellis, whose rows are rounded and given planes one by one."""

from dataclasses import dataclass
from typing import Self

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.calibrate.quantiser import LayerJob, Quantised, in_shares
from vllm_hybrid_moe.calibrate.row_rounding import BASE_GAIN, ring_feedback, round_rows
from vllm_hybrid_moe.calibrate.statistics import (
    LayerRecord,
    Routed,
    fisher_matrix,
    output_scale,
    rotated_moment,
)
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.formats import TRELLIS
from vllm_hybrid_moe.formats.base import RowTables
from vllm_hybrid_moe.formats.expert import Biases
from vllm_hybrid_moe.formats.rotation import rotate_row
from vllm_hybrid_moe.formats.rows import neuron_rows
from vllm_hybrid_moe.formats.trellis import encode_plainly, in_places, lay_out


@dataclass(frozen=True)
class RowJob(LayerJob):
    row_tables: RowTables

    @classmethod
    def of(cls, source: Checkpoint, layer: int, record: LayerRecord, feedback: bool) -> Self:
        scale, outputs = output_scale(source, layer, record), None
        if feedback:
            fisher = fisher_matrix(record.gradients)
            outputs = ring_feedback(rotated_moment(fisher, scale.to(fisher.device), rotate_row))
        gain = torch.tensor([BASE_GAIN if feedback else TRELLIS.base_gain])
        return cls._with(source, layer, record, outputs, RowTables(scale, gain, torch.zeros(1)))

    def _down_noise(self, down: Tensor, activations: Tensor, gradients: Tensor) -> Tensor:
        scale = self.row_tables.output_scale.to(down.device)
        rows = (down / scale[:, None]).square().mean(0)
        return activations.square() @ rows * (gradients * scale).square().sum(1)

    def quantise(self, task: tuple[int, Routed, np.ndarray]) -> Quantised:
        index, routed, bits = task
        arranged, routed = self._arrange(index, routed)
        order = in_places(arranged.worth.cpu(), bits).to(routed.x.device)
        expert = arranged.expert.reordered(order)
        scales = [s.to(order.device) for s in (self.input_scale, self.row_tables.output_scale)]
        if self.outputs is None:
            planes = encode_plainly(expert, bits, *scales)
        else:
            inputs = ring_feedback(rotated_moment(self._inputs(routed), scales[0], rotate_row))
            feedback = inputs.weights, self.outputs.weights.to(order.device)
            rows = neuron_rows(expert.gate, expert.up), neuron_rows(expert.down.T)
            coded = map(round_rows, map(torch.div, rows, scales), feedback, bits)
            planes = lay_out(list(coded), bits)
        biases = expert.biases and Biases(*map(Tensor.cpu, expert.biases))
        return Quantised(planes, biases, in_shares(arranged.worth[order], routed.gates))
