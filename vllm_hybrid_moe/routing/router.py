"""Scoring and top-k in torch."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor


@dataclass(frozen=True, eq=False)
class Router:
    top_k: int
    scoring: Literal["softmax", "sigmoid"] = "softmax"
    renormalise: bool = True
    scale: float = 1.0
    # float32 [experts]. It steers the choice and leaves the gates alone.
    bias: Tensor | None = None
    # Experts are chosen only from the best `top_groups` of `groups` equal groups.
    groups: int = 1
    top_groups: int = 1


def _best(scores: Tensor, count: int) -> Tensor:
    # Unlike topk, a stable sort gives a tie to the lower index, as vLLM's kernels do.
    return scores.sort(dim=-1, descending=True, stable=True).indices[:, :count]


def select_experts(logits: Tensor, router: Router) -> tuple[Tensor, Tensor]:
    """int32 experts and float32 gates, each [tokens, top_k], best choice first."""
    logits = logits.float()
    scores = logits.softmax(-1) if router.scoring == "softmax" else logits.sigmoid()
    choice = scores if router.bias is None else scores + router.bias
    if router.top_groups < router.groups:
        grouped = choice.unflatten(-1, (router.groups, -1))
        merit = grouped.amax(-1) if router.bias is None else grouped.topk(2).values.sum(-1)
        chosen = _best(merit, router.top_groups)
        closed = torch.ones_like(merit, dtype=torch.bool).scatter(1, chosen, False)
        choice = grouped.masked_fill(closed[..., None], -torch.inf).flatten(1)
    experts = _best(choice, router.top_k)
    gates = scores.gather(1, experts)
    if router.renormalise:
        gates = gates / gates.sum(-1, keepdim=True)
    return experts.int(), gates * router.scale
