"""An expert's matrices in the order of its blocks of neurons, whatever their format."""

from collections.abc import Sequence

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_hybrid_moe.formats.expert import Biases, Expert
from vllm_hybrid_moe.layout import GROUP, groups_in

# One expert's bytes, indexed by Plane.
ExpertPlanes = tuple[Tensor, ...]


def stack_expert(expert: Expert) -> tuple[Tensor, Tensor]:
    """Gate over up [2 * neurons, hidden], and down [hidden, neurons], with the rows padded."""
    inputs = [matrix for matrix in (expert.gate, expert.up) if len(matrix)]
    gate_up = pad(torch.stack(inputs), (0, 0, 0, -len(expert.up) % GROUP))
    return gate_up.flatten(0, 1), pad(expert.down, (0, 0, 0, -len(expert.down) % GROUP))


def gate_up_by_block(matrix: Tensor, blocks: int) -> Tensor:
    return matrix.unflatten(0, (-1, blocks, GROUP)).transpose(0, 1).flatten(0, 2)


def down_by_block(matrix: Tensor, blocks: int) -> Tensor:
    return matrix.unflatten(1, (blocks, -1)).transpose(0, 1).flatten(0, 1)


def join_parts(gate_up: Sequence[Tensor], down: Sequence[Tensor], blocks: int) -> ExpertPlanes:
    """From each projection's planes, whose rows are in the order of the blocks."""
    return tuple(
        torch.cat([part.view(blocks, len(part) // blocks) for part in plane], 1).flatten()
        for plane in zip(gate_up, down, strict=True)
    )


def encode_biases(biases: Biases) -> Tensor:
    """One row of PackedLayer.biases."""
    gate, up, down = (bias.float()[:, None] for bias in biases)
    gate_up, down = stack_expert(Expert(gate, up, down))
    return torch.cat([gate_up_by_block(gate_up, groups_in(len(biases.up))), down]).flatten()
