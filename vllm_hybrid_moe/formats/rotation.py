"""The block Hadamard rotation that makes every group of weights and activations bell-shaped."""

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
    padded = pad(values.float(), (0, -values.shape[-1] % GROUP))
    return (padded.unflatten(-1, (-1, GROUP)) @ hadamard(values.device)).flatten(-2)


def random_signs(size: int) -> Tensor:
    """Fixed signs that keep a structured input from lining up with one Hadamard row."""
    generator = torch.Generator().manual_seed(0)
    return torch.randint(2, (size,), generator=generator, device="cpu").float() * 2 - 1
