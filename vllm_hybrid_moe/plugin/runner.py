"""What vLLM's model runner gains: each token's flags, set before the model runs."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache, cached_property
from typing import Any

from torch import Tensor

from vllm_hybrid_moe.config import LEVEL_KEY
from vllm_hybrid_moe.layout import LEVELS, TokenFlag
from vllm_hybrid_moe.plugin.configuration import settings_for
from vllm_hybrid_moe.plugin.drafting import extend_speculator, flag_step
from vllm_hybrid_moe.plugin.loading import served_by
from vllm_hybrid_moe.plugin.patching import overriding
from vllm_hybrid_moe.plugin.step import Levels, decoding_end, fill_flags


@cache
def _runner_class(base: Any) -> type:
    @overriding("on_padding", "levels", "usual_level")
    class HybridRunner(base):
        is_on_padding = False

        @cached_property
        def levels(self) -> Levels:
            return Levels(self.max_num_reqs, self.device)

        @cached_property
        def usual_level(self) -> str:
            return settings_for(self.vllm_config).quality

        def add_requests(self, scheduler_output: Any) -> None:
            super().add_requests(scheduler_output)
            for request in scheduler_output.scheduled_new_reqs:
                extra = (request.sampling_params and request.sampling_params.extra_args) or {}
                slot = self.req_states.req_id_to_index[request.req_id]
                level = str(extra.get(LEVEL_KEY))
                self.levels.set(slot, level if level in LEVELS else self.usual_level)

        def prepare_inputs(self, scheduler_output: Any, *args: Any, **kwargs: Any) -> Any:
            batch = super().prepare_inputs(scheduler_output, *args, **kwargs)
            if self.is_on_padding:
                return batch
            if served := getattr(self.model, "hybrid_moe", None):
                lengths = self.req_states.prompt_len
                on_gpu = not isinstance(lengths, Tensor)
                fill_flags(served.flags, batch, lengths.gpu if on_gpu else lengths, self.levels)
                if on_gpu:
                    end = decoding_end(batch, lengths.np) if batch.has_prefill else batch.num_tokens
                    for layer in served.layers:
                        layer.decoding_end = end
            flag_step(self.get_draft_model(), batch.has_prefill)
            return batch

        def _dummy_run(self, num_tokens: int, *args: Any, **kwargs: Any) -> Any:
            with self.on_padding():
                return super()._dummy_run(num_tokens, *args, **kwargs)

        @contextmanager
        def on_padding(self) -> Iterator[None]:
            """Made-up tokens would cost the pool minutes, and train the cache."""
            was_on_padding, self.is_on_padding = self.is_on_padding, True
            models = [] if was_on_padding else served_by(self)
            for served in models:
                served.flags.fill_(TokenFlag.PADDING.value)
            try:
                yield
            finally:
                self.is_on_padding = was_on_padding
                for served in models:
                    served.flags.fill_(TokenFlag.DECODE.value)

    return HybridRunner


def extend_runner(runner: Any) -> Any:
    """The worker has chosen the class, which may be the platform's or the user's own."""
    if not hasattr(runner, "on_padding"):
        runner.__class__ = _runner_class(runner.__class__)
        extend_speculator(runner)
    return runner
