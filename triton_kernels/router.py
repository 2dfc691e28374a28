"""One layer's router and rule, ready to launch."""

import math
from typing import Any

import torch
from torch import Tensor
from triton import cdiv, next_power_of_2

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.layout import Work
from vllm_hybrid_moe.routing.plan import Rule
from vllm_hybrid_moe.routing.router import Router
from vllm_hybrid_moe.triton_kernels.average_shares import average_shares
from vllm_hybrid_moe.triton_kernels.launch import INTERPRETED, launch
from vllm_hybrid_moe.triton_kernels.operands import Routes, require_buffer, require_rows
from vllm_hybrid_moe.triton_kernels.route import route

# On a GPU a warp has one token. The interpreter pays for each program.
PROGRAM_TOKENS = 32 if INTERPRETED else 1
AVERAGED_TOKENS = 32


class DeviceRouter:
    def __init__(
        self,
        router: Router | None,
        rule: Rule,
        experts: int,
        top_k: int,
        blocks: int,
        device: torch.device | str,
        shard: tuple[int, int] = (0, 1),
        counts: Tensor | None = None,
        with_base: tuple[Work, Work] = (Work.BASE, Work.FINISH),
    ) -> None:
        """`router` is None if top-k is chosen elsewhere.

        `blocks` is an expert's whole width, and `shard` is (number, shards). `counts`, as in
        routing/counts.py, grows with every call that is given `uses`. `with_base` is the format's.
        """
        if not 0 < top_k <= experts:
            raise HybridMoEError(
                f"Cannot route to {top_k} of {experts} experts. Check the model's configuration."
            )
        rule.require_fit(experts, blocks)
        self.experts, self.top_k, self.router, self.rule = experts, top_k, router, rule
        self._sizes = {"TOP_K": top_k, "RANKS": next_power_of_2(top_k)}
        self._blocks = {"BLOCKS": blocks, "BLOCK_LANES": next_power_of_2(blocks), "SHARD": shard}
        self._with_base = tuple(work.value for work in with_base)
        self._scoring = {} if router is None else _scoring_constants(router, experts)

        def table(values: Any, dtype: torch.dtype = torch.float32) -> Tensor | None:
            return torch.tensor(list(values), dtype=dtype, device=device) if values else None

        self._bias = self._means = None
        if router is not None and router.bias is not None:
            self._bias = router.bias.to(device, torch.float32).contiguous()
            require_buffer("The router's bias", self._bias, torch.float32, experts)
        if rule.token_averaged:
            self._means = table([0.0] * 2 * next_power_of_2(top_k))
        bars = rule.width_thresholds
        self._tables = (
            table(rule.precision_weights),
            table(bars and (*bars, *[-math.inf] * (next_power_of_2(blocks) - len(bars)))),
            table(rule.width_weights),
            table(rule.tiers, torch.uint8),
        )
        if counts is not None:
            require_buffer("counts", counts, torch.int64, 4 + (3 + experts) * experts)
        self._counts = counts

    def route(
        self,
        logits: Tensor,
        flags: Tensor,
        offsets: Tensor,
        out: Routes,
        uses: Tensor | None,
        sent: Routes | None = None,
    ) -> None:
        """Plan from logits [tokens, experts], and add each expert's pairs to int32 `uses`.

        `offsets` [base or residual, experts] says which slots the device holds, as in a Store.
        `out` counts this shard's blocks. `sent` gets the pool's five fields, with whole widths.
        """
        if self.router is None:
            raise HybridMoEError("This layer's top-k is chosen elsewhere: call plan, not route.")
        require_rows("logits", logits, len(logits), self.experts)
        source = (logits, logits.stride(0), self._bias, float(self.router.scale), None, None)
        outputs = (out, sent, uses) if self._means is None else (out, None, None)
        self._launch(source, len(logits), flags, None, offsets, *outputs, **self._scoring)
        if self._means is not None:
            self.plan(out.experts, out.gates, flags, offsets, out, uses, sent)

    def plan(
        self,
        experts: Tensor,
        gates: Tensor,
        flags: Tensor,
        offsets: Tensor,
        out: Routes,
        uses: Tensor | None,
        sent: Routes | None = None,
    ) -> None:
        """The same from a chosen top-k. An id that is no expert's gets no work."""
        tokens = len(experts)
        require_buffer("experts", experts, experts.dtype, tokens, self.top_k)
        require_buffer("gates", gates, gates.dtype, tokens, self.top_k)
        if self._means is not None:
            require_buffer("flags", flags, torch.uint8, tokens)
            arguments = (gates, flags, self._means, tokens)
            launch(average_shares, (2,), *arguments, **self._sizes, TOKENS=AVERAGED_TOKENS)
        source = (None, None, None, None, experts, gates)
        self._launch(source, tokens, flags, self._means, offsets, out, sent, uses)

    def _launch(
        self,
        source: tuple[Any, ...],
        tokens: int,
        flags: Tensor,
        means: Tensor | None,
        offsets: Tensor,
        out: Routes,
        sent: Routes | None,
        uses: Tensor | None,
        **scoring: Any,
    ) -> None:
        out.require(tokens, self.top_k)
        if sent is not None:
            sent.require(tokens, self.top_k)
        require_buffer("flags", flags, torch.uint8, tokens)
        require_buffer("offsets", offsets, torch.int64, 2, self.experts)
        if uses is not None:
            require_buffer("uses", uses, torch.int32, self.experts)
        rule = self.rule
        thresholds = map(float, (rule.prefill_threshold, rule.decode_threshold, rule.price))
        launch(
            route,
            (cdiv(tokens, PROGRAM_TOKENS),),
            *(*source, flags, rule.count, *thresholds, means, *self._tables, offsets, out, sent),
            *(uses, None if uses is None else self._counts, tokens),
            **self._sizes,
            **self._blocks,
            **scoring,
            EXPERTS=self.experts,
            WITH_BASE=self._with_base,
            TOKENS=PROGRAM_TOKENS,
            num_warps=1,
        )


def _scoring_constants(router: Router, experts: int) -> dict[str, Any]:
    if router.scoring not in ("softmax", "sigmoid") or experts % router.groups:
        raise HybridMoEError(
            f"The router kernel cannot score {experts} experts by {router.scoring} in "
            f"{router.groups} groups. Choose the top-k elsewhere and pass it to plan."
        )
    groups = router.groups if router.top_groups < router.groups else 1
    return {
        "SOFTMAX": router.scoring == "softmax",
        "RENORMALISE": router.renormalise,
        "GROUPS": groups,
        "TOP_GROUPS": router.top_groups,
        "GROUP_LANES": next_power_of_2(groups),
        "MEMBER_LANES": next_power_of_2(experts // groups),
    }
