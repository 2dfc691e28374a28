"""One MoE layer with no GPU: cpu_ext/moe_layer.h routes it and runs it on the pool."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.native.channel import raise_unless_open
from vllm_hybrid_moe.native.library import cpu_ext
from vllm_hybrid_moe.pool.base import Pool
from vllm_hybrid_moe.routing.counts import counts_size
from vllm_hybrid_moe.routing.plan import Rule
from vllm_hybrid_moe.routing.router import Router


def _floats(values: tuple[float, ...]) -> np.ndarray | None:
    return np.array(values, np.float32) if values else None


class CpuMoELayer:
    """`flags` holds each token's TokenFlag as uint8. y has the type of x."""

    def __init__(self, pool: Pool, index: int, rule: Rule, router: Router) -> None:
        self._pool, self.index = pool, index
        shape = self._shape = pool.layers[index].shape
        rule.require_fit(shape.experts, shape.blocks)
        # routing/counts.py reads it.
        self.counts = np.zeros(counts_size(shape.experts), np.int64)
        self._native = cpu_ext.CpuMoELayer(
            shape,
            channel=pool.channel,
            counts=self.counts,
            index=index,
            router=cpu_ext.Router(
                router,
                bias=None if router.bias is None else router.bias.float().contiguous(),
                experts=shape.experts,
                sigmoid=router.scoring == "sigmoid",
                renormalise=bool(router.renormalise),
            ),
            rule=cpu_ext.Rule(
                rule,
                width_thresholds=_floats(rule.width_thresholds),
                width_count=len(rule.width_thresholds),
                precision_weights=_floats(rule.precision_weights),
                width_weights=_floats(rule.width_weights),
                tiers=rule.tiers or None,
            ),
        )
        # For native code that calls it directly.
        self.address: int = cpu_ext.address_of(self._native)

    def __call__(self, x: Tensor, logits: Tensor, flags: Tensor) -> Tensor:
        return self._run(self._native.forward, x, [logits.float()], self._shape.experts, flags)

    def routed(self, x: Tensor, experts: Tensor, gates: Tensor, flags: Tensor) -> Tensor:
        """For a model that has chosen its top-k itself. An id that is no expert's gets no work."""
        top_k = self._pool.channel.shape.top_k
        return self._run(self._native.routed, x, [experts.int(), gates.float()], top_k, flags)

    def _run(
        self, call: Callable[..., int], x: Tensor, routing: list[Tensor], row: int, flags: Tensor
    ) -> Tensor:
        tokens = len(x)
        given = x.shape, *{tensor.shape for tensor in routing}, flags.shape, flags.dtype
        if given != ((tokens, self._shape.hidden), (tokens, row), (tokens,), torch.uint8):
            raise ValueError(f"x, routing and flags of {given} do not fit layer {self.index}")
        y = torch.empty(x.shape, dtype=torch.float32, device="cpu")
        inputs = [tensor.contiguous() for tensor in (x.float(), *routing, flags)]
        raise_unless_open(call(*inputs, y=y, tokens=tokens))
        return y.to(x.dtype)
