"""The unquantised experts, read from the checkpoint one at a time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint as recomputed

from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.formats.expert import Expert, activate
from vllm_hybrid_moe.layout import SWIGLU, ActivationSpec


def best_device() -> torch.device:
    return torch.device("cuda" if torch.cuda.is_available() else "cpu")


def neurons(expert: Expert, x: Tensor, activation_spec: ActivationSpec = SWIGLU) -> Tensor:
    return activate(*expert.project(x), activation_spec)


def unquantised(source: Checkpoint) -> Callable[..., Tensor]:
    """A RunExperts. A backward pass reads each expert again, so that none is kept."""

    def weighted_output(layer: int, index: int, x: Tensor, gates: Tensor) -> Tensor:
        expert = source.expert(layer, index).to(x.device)
        return expert.run(x, gates, source.family.spec_of(layer).activation_spec)

    def run(layer: int, x: Tensor, experts: Tensor, gates: Tensor, _flags: Tensor) -> Tensor:
        output = weighted_output
        if x.requires_grad:
            output = partial(recomputed, weighted_output, use_reentrant=False)
        y = torch.zeros_like(x)
        for index in experts.unique().tolist():
            tokens, slots = (experts == index).nonzero(as_tuple=True)
            y.index_add_(0, tokens, output(layer, index, x[tokens], gates[tokens, slots]))
        return y

    return run
