"""The block Hadamard rotation that makes every group of weights and activations bell-shaped."""

import math
from functools import cache

import torch
from torch import Tensor
from torch.nn.functional import pad

from vllm_hybrid_moe.layout import GROUP


@cache
def hadamard(device: torch.device) -> Tensor:
    """Sylvester's matrix of order GROUP, scaled to be its own inverse."""
    pair = torch.tensor([[1.0, 1.0], [1.0, -1.0]], dtype=torch.float32, device=device)
    matrix = pair
    while len(matrix) < GROUP:
        matrix = torch.kron(matrix, pair)
    return matrix * GROUP**-0.5


def rotate(values: Tensor) -> Tensor:
    """Pad the last dimension to whole groups and rotate each. Rotating twice undoes it."""
    missing = -values.shape[-1] % GROUP
    padded = pad(values.float(), (0, missing)) if missing else values.float()
    return (padded.unflatten(-1, (-1, GROUP)) @ hadamard(values.device)).flatten(-2)


@cache
def hartley(size: int, device: torch.device) -> Tensor:
    """A matrix of any order that mixes evenly, and is its own inverse."""
    steps = torch.arange(size, dtype=torch.float64, device="cpu")
    angles = steps.outer(steps) * (math.tau / size)
    return ((angles.cos() + angles.sin()) * size**-0.5).to(device, torch.float32)


def rotate_row(values: Tensor) -> Tensor:
    """As `rotate`, and then across the groups too, so that one scale suits a whole row."""
    groups = rotate(values).unflatten(-1, (-1, GROUP))
    return (hartley(groups.shape[-2], values.device) @ groups).flatten(-2)


def random_signs(size: int) -> Tensor:
    """Fixed signs that keep a structured input from lining up with one Hadamard row."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2, (size,), generator=generator, device="cpu").float() * 2 - 1
