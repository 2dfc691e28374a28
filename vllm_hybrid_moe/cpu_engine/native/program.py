"""A list of ops that runs in one native call."""

from collections import defaultdict
from ctypes import addressof, c_int, c_void_p, cast

from vllm_hybrid_moe.cpu_engine.native.processor import Processor, entry
from vllm_hybrid_moe.cpu_engine.native.steps import Op, Step
from vllm_hybrid_moe.native.library import function


class Program:
    def __init__(self, on: Processor, ops: list[Op], max_num_tokens: int, memory: object) -> None:
        """`memory` owns all that the ops point to."""
        self._on, self._ops, self._memory = on, ops, memory
        self.max_num_tokens = max_num_tokens
        steps = (Step(cast(entry(op), c_void_p), addressof(op)) for op in ops)  # type: ignore[arg-type]
        self._steps = (Step * len(ops))(*steps)
        self._replay = function("hm_engine_replay", c_int, c_void_p, c_void_p, c_int, c_int)

    def __len__(self) -> int:
        return len(self._ops)

    def run(self, tokens: int) -> None:
        """On the first `tokens` rows of the recorded inputs, into those of the recorded outputs."""
        if not 0 < tokens <= self.max_num_tokens:
            raise ValueError(f"{tokens} tokens, in a recording of {self.max_num_tokens}")
        done = self._replay(self._on.handle, self._steps, len(self), tokens)
        if done < len(self):
            self._ops[done].raise_failure()

    def seconds(self) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for op, step in zip(self._ops, self._steps, strict=True):
            totals[op.name] += step.nanoseconds / 1e9
        return dict(totals)
