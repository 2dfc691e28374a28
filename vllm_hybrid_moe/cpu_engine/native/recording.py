"""Recording a forward pass for native replay: the CPU's counterpart of capturing a CUDA graph."""

import inspect
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, Self

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from vllm_hybrid_moe.cpu_engine.native.arena import Arena
from vllm_hybrid_moe.cpu_engine.native.processor import NotReplayable, Processor
from vllm_hybrid_moe.cpu_engine.native.steps import Op, engine, raise_failure
from vllm_hybrid_moe.cpu_engine.native.torch_ops import TorchOps

FACTORIES = ("empty", "zeros")
ALIASES = ("_unsafe_view", "detach_")


def _storage(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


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


class Recording(TorchDispatchMode):
    """Inside `with`, native and torch ops on `inputs`, and on what comes of them, become steps.

    They run only if `execute`. Work on other tensors, such as weights, is done once, now.
    Anything else raises NotReplayable.
    """

    def __init__(
        self, on: Processor, tokens: int, inputs: Iterable[Tensor], execute: bool = False
    ) -> None:
        super().__init__()
        self.tokens, self.arena = tokens, Arena()
        self._on, self._execute = on, execute
        self._torch_ops = TorchOps(on, self._new)
        self._ops: list[Op] = []
        self._kept = list(inputs)
        self._varying = set(map(_storage, self._kept))

    def __enter__(self) -> Self:
        self._on.recording = self
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        super().__exit__(*error)
        self._on.recording = None

    def program(self) -> Program:
        return Program(self._on, self._ops, self.tokens, (self._kept, self.arena))

    def add(self, op: Op, tensors: list[Tensor]) -> None:
        if not self._varies(tensors[0]):
            raise NotReplayable("writing to a tensor that outlives the step")
        self._ops.append(op)
        self._kept += [tensor for tensor in tensors if not self._varies(tensor)]
        if self._execute:
            self._on.run(op, self.tokens)

    def _varies(self, value: Any) -> bool:
        return isinstance(value, Tensor) and _storage(value) in self._varying

    def _new(self, shape: Sequence[int]) -> Tensor:
        if 0 in shape:
            return torch.empty(shape, dtype=torch.float32, device="cpu")
        tensor = self.arena.empty(shape)
        self._varying.add(_storage(tensor))
        return tensor

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = op.overloadpacket.__name__
        if op.has_kernel_for_dispatch_key(torch.DispatchKey.CompositeImplicitAutograd):
            TorchDispatchMode.__enter__(self)
            try:
                return op.decompose(*args, **kwargs)
            finally:
                TorchDispatchMode.__exit__(self, None, None, None)
        if op.is_view or name in ALIASES:
            return op(*args, **kwargs)
        varies = name in FACTORIES or any(map(self._varies, tree_leaves((args, kwargs))))
        if not varies and not op._schema.is_mutable:
            return op(*args, **kwargs)
        if name.endswith("_"):
            name, kwargs = name[:-1], {**kwargs, "out": args[0]}
        try:
            native = getattr(self._torch_ops, name)
            inspect.signature(native).bind(*args, **kwargs)
        except (AttributeError, TypeError):
            raise NotReplayable(f"the op {op}") from None
        return native(*args, **kwargs)
