"""A list of ops that runs in one native call."""

from collections import defaultdict

from vllm_hybrid_moe.cpu_engine.native.processor import Processor
from vllm_hybrid_moe.cpu_engine.native.steps import Op, engine, raise_failure


class Program:
    def __init__(self, on: Processor, ops: list[Op], max_num_tokens: int, memory: object) -> None:
        """`memory` owns all that the ops point to."""
        self._on, self._ops, self._memory = on, ops, memory
        self.max_num_tokens = max_num_tokens
        self._native = engine.Program()
        for op in ops:
            op.append_to(self._native)

    def __len__(self) -> int:
        return len(self._ops)

    def run(self, tokens: int) -> None:
        """On the first `tokens` rows of the recorded inputs, into those of the recorded outputs."""
        if not 0 < tokens <= self.max_num_tokens:
            raise ValueError(f"{tokens} tokens, in a recording of {self.max_num_tokens}")
        done = self._native.replay(self._on.handle, tokens)
        if done < len(self):
            raise_failure(self._ops[done])

    def seconds(self) -> dict[str, float]:
        totals: dict[str, float] = defaultdict(float)
        for op, nanoseconds in zip(self._ops, self._native.nanoseconds, strict=True):
            totals[op.name] += nanoseconds / 1e9
        return dict(totals)
