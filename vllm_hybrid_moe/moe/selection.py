"""Precision for each neuron, in plain torch: what every kernel does with a pair that has a price.

The base gate/up shows what each neuron is worth to this token. A row then reads a plane if the
squared error that this saves the output exceeds the pair's price times a typical neuron's energy.
"""

from itertools import pairwise
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import linear, pad

from vllm_hybrid_moe.formats.expert import activate, activation, multiplier
from vllm_hybrid_moe.formats.rows import RowFormat, stored_depths
from vllm_hybrid_moe.layout import DOWN, GATE_UP, GROUP, MAX_DEPTH
from vllm_hybrid_moe.pack.layer import PackedLayer


class Selection(NamedTuple):
    y: Tensor  # [tokens, hidden], weighted by the gates
    depths: Tensor  # [tokens, each of the expert's matrices, neurons]
    energy: Tensor  # [tokens, neurons]: about the mean square that each adds to an unweighted y


def run_selectively(
    layer: PackedLayer, expert: int, x: Tensor, gates: Tensor, widths: Tensor, prices: Tensor
) -> Selection:
    """As Expert.run, with a price for each token."""
    shape, spec, format = layer.shape, layer.shape.activation_spec, layer.shape.format
    assert isinstance(format, RowFormat) and layer.row_tables
    errors = format.errors
    readings = [layer.dequantise(expert, True, depth) for depth in range(1, MAX_DEPTH + 1)]
    gate_up, down = (format.spreads(layer.stored(expert, n, False)) for n in (GATE_UP, DOWN))
    down = down[: shape.intermediate]
    inputs = x * gates[:, None] if spec.gate_on_input else x
    gate, up = (torch.stack(p) for p in zip(*(r.project(inputs) for r in readings), strict=True))

    # The variance of each base product about the precise one.
    noise = errors[1] * (inputs * layer.input_scale).square().sum(1, keepdim=True)
    gate_noise, up_noise = (noise * spreads for spreads in layer.gate_and_up(gate_up))
    first, step = (gate[0], gate_noise.sqrt()) if spec.gated else (up[0], up_noise.sqrt())
    high, low = activation(first + step, spec), activation(first - step, spec)
    factor = multiplier(up[0], spec).square() + up_noise if spec.gated else 1
    active = (high.square() + low.square()) / 2 * down
    energy = active * factor
    bars = prices[:, None] * (layer.row_tables.energy.item() or _block_means(energy))

    def depth(loss: Tensor, least: int, projection: int) -> Tensor:
        """`loss` is the output's squared error with the rows at depth `least`."""
        savings = (a - b for a, b in pairwise(errors[least:]))
        wanted = least + torch.stack([loss * (s / errors[least]) > bars for s in savings]).sum(0)
        stored = stored_depths(shape.bits[expert, projection].tolist()).repeat(shape.blocks)
        return stored[: shape.intermediate].minimum(wanted)

    chosen = [depth((high - low).square() / 4 * down * factor, 1, GATE_UP)]
    if spec.gated:
        chosen.append(depth(active * up_noise, 1, GATE_UP))
        gate = gate.gather(0, chosen[0][None] - 1)
    neurons = activate(gate[0], up.gather(0, chosen[-1][None] - 1)[0], spec)
    chosen.append(depth(neurons.square() * down, 0, DOWN))
    runs = torch.arange(shape.intermediate) < widths[:, None]
    y = torch.zeros_like(x) + (biases.down if (biases := readings[0].biases) else 0)
    for count, reading in enumerate(readings, 1):
        y += linear(neurons * (runs & (chosen[-1] == count)), reading.down)
    y = y if spec.gate_on_input else y * gates[:, None]
    return Selection(y, torch.stack(chosen, 1) * runs[:, None], energy)


def _block_means(energy: Tensor) -> Tensor:
    """Without calibration a block is its own measure, so that it needs nothing from the others."""
    blocks = pad(energy, (0, -energy.shape[1] % GROUP)).unflatten(1, (-1, GROUP))
    return blocks.mean(-1).repeat_interleave(GROUP, 1)[:, : energy.shape[1]]
