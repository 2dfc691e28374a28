"""The flags of a draft's tokens. They change its cost and its guesses, and never the answer."""

from functools import cache
from typing import Any

from torch import Tensor

from vllm_hybrid_moe.layout import TokenFlag
from vllm_hybrid_moe.plugin.patching import overriding


def flag_step(draft: Any, has_prefill: bool) -> None:
    """All alike, since each of vLLM's drafters lays out a step in its own way."""
    if served := getattr(draft, "hybrid_moe", None):
        served.flags.fill_(0 if has_prefill else TokenFlag.DECODE.value)


def flag_first_pass(draft: Any, last_rows: Tensor) -> None:
    """An MTP layer's experts follow its attention, so only the rows that make a draft need them."""
    if (served := getattr(draft, "hybrid_moe", None)) and len(served.layers) == 1:
        served.flags.fill_(TokenFlag.PADDING.value)
        served.flags.index_fill_(0, last_rows, TokenFlag.DECODE.value)


def flag_later_passes(draft: Any, requests: int) -> None:
    if served := getattr(draft, "hybrid_moe", None):
        served.flags[:requests].fill_(TokenFlag.DECODE.value)
        served.flags[requests:].fill_(TokenFlag.PADDING.value)


@cache
def _speculator_class(base: Any) -> type:
    @overriding()
    class HybridSpeculator(base):
        """vLLM calls these hooks outside its graphs, once the pass's inputs are in place."""

        def on_prefill_begin(self, num_reqs: int) -> None:
            super().on_prefill_begin(num_reqs)
            if self.method == "mtp" and not self.hybrid_runner.is_on_padding:
                flag_first_pass(self.model, self.last_token_indices[:num_reqs])

        def on_multi_step_decode_begin(self, num_reqs: int) -> None:
            super().on_multi_step_decode_begin(num_reqs)
            if not self.hybrid_runner.is_on_padding:
                flag_later_passes(self.model, num_reqs)

    return HybridSpeculator


def extend_speculator(runner: Any) -> None:
    """Only those that draft a token at a time have the hooks."""
    speculator: Any = getattr(runner, "speculator", None)
    if hasattr(speculator, "on_prefill_begin"):
        speculator.__class__ = _speculator_class(speculator.__class__)
        speculator.hybrid_runner = runner
