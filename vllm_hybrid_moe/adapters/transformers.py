"""The hybrid layer as a Transformers `experts_implementation`."""

from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from transformers import PreTrainedModel

from vllm_hybrid_moe.adapters.skeleton import RunExperts, load_skeleton
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.moe.experts import Experts, open_experts
from vllm_hybrid_moe.routing.plan import Rule, make_plan
from vllm_hybrid_moe.routing.usage import Usage


def split_layers(
    experts: Experts, rules: dict[int, Rule], usage: Usage | None = None
) -> RunExperts:
    """Runs each layer by its rule on the real kernels, and counts what is read in `usage`."""

    def run(layer: int, x: Tensor, chosen: Tensor, gates: Tensor, flags: Tensor) -> Tensor:
        shape, flags = experts.pack.layers[layer].shape, flags | experts.level
        plan = make_plan(chosen.cpu(), gates.cpu(), flags, rules[layer], shape.blocks)
        before = experts.pool.channel.unread_bytes()
        y = experts.pool.run(layer, x, plan)
        if usage:
            usage.add(layer, shape, plan, experts.pool.channel.unread_bytes() - before)
        return y

    return run


def from_pretrained(
    model: str | Path, dtype: torch.dtype | str = torch.float32, **settings: Any
) -> PreTrainedModel:
    """A model for inference whose experts come from its pack. `settings` are the plugin's.

    Transformers holds the other layers, in `dtype`. `.to("cuda")` moves those and no expert.
    """
    checkpoint = Checkpoint(model)
    experts = open_experts(checkpoint, Settings.parse(settings))
    return load_skeleton(checkpoint, split_layers(experts, experts.rules), dtype)[0]
