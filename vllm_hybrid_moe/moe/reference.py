"""The oracle for every kernel, place and schedule: slow, plain, and in float32."""

from typing import Protocol

import torch
from torch import Tensor

from vllm_hybrid_moe.formats.expert import Expert
from vllm_hybrid_moe.layout import GROUP
from vllm_hybrid_moe.moe.selection import run_selectively
from vllm_hybrid_moe.pack.layer import LayerShape, PackedLayer
from vllm_hybrid_moe.routing.plan import Plan


class Weights(Protocol):
    @property
    def shape(self) -> LayerShape: ...

    def dequantise(self, expert: int, precise: bool) -> Expert: ...


def reference(x: Tensor, plan: Plan, layer: Weights) -> Tensor:
    """y [tokens, hidden] for x [tokens, hidden]."""
    x = x.float()
    y = torch.zeros_like(x)
    for expert in plan.experts[plan.blocks > 0].unique().tolist():
        for precise in (False, True):
            pairs = (plan.experts == expert) & (plan.critical == precise) & (plan.blocks > 0)
            if not pairs.any():
                continue
            tokens = pairs.nonzero()[:, 0]
            weights = layer.dequantise(expert, precise)
            widths = plan.blocks[pairs] * GROUP
            outputs = weights.run(x[tokens], plan.gates[pairs], layer.shape.activation_spec, widths)
            if precise and (is_priced := (prices := plan.prices[pairs]) > 0).any():
                assert isinstance(layer, PackedLayer)
                given = (
                    values[is_priced] for values in (x[tokens], plan.gates[pairs], widths, prices)
                )
                outputs[is_priced] = run_selectively(layer, expert, *given).y
            y.index_add_(0, tokens, outputs)
    return y
