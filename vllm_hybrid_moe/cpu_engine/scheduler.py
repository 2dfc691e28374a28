"""vLLM's scheduler, with prompts cut into chunks by measured time while other requests decode."""

import time
from typing import Any

from vllm.v1.core.sched.scheduler import Scheduler

from vllm_hybrid_moe.plugin.patching import overriding

# A step with a chunk may take so long, or so many times a step with none.
STEP_SECONDS, STEP_RATIO = 0.6, 5
FIRST_CHUNK, LEAST_CHUNK = 32, 16


@overriding("__init__")
class PacedScheduler(Scheduler):
    max_num_scheduled_tokens: int

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self._most_tokens, self._chunk = self.max_num_scheduled_tokens, FIRST_CHUNK
        self._decoding_seconds = 0.0

    def schedule(self, *args: Any, **kwargs: Any) -> Any:
        # Or a prompt that came earlier would take their share of the step.
        self.running.sort(key=lambda request: request.is_prefill_chunk)
        decoding = sum(not request.is_prefill_chunk for request in self.running)
        decoded = decoding * (1 + self.num_spec_tokens)
        # The first step that decodes is timed alone.
        chunk = self._chunk if self._decoding_seconds else 0
        wanted = decoded + chunk if decoding else self._most_tokens
        self.max_num_scheduled_tokens = min(wanted, self._most_tokens)
        output = super().schedule(*args, **kwargs)
        # In a pipeline several steps are under way, so each carries its own.
        output.hybrid_moe_start = time.monotonic(), output.total_num_scheduled_tokens - decoded
        return output

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        start, prompt_tokens = scheduler_output.hybrid_moe_start
        seconds = time.monotonic() - start
        limit = max(STEP_SECONDS, STEP_RATIO * self._decoding_seconds)
        if prompt_tokens <= 0:
            if scheduler_output.total_num_scheduled_tokens:
                self._decoding_seconds = seconds
        elif 2 * prompt_tokens >= self._chunk or seconds > limit:
            chunk = round(prompt_tokens * min(limit / seconds, 2))
            self._chunk = min(max(chunk, LEAST_CHUNK), self._most_tokens)
        return super().update_from_output(scheduler_output, model_runner_output)
