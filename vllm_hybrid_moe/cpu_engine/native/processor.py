"""Where ops go: to the native threads, or into a recording."""

import weakref
from collections.abc import Callable
from ctypes import addressof, c_bool, c_int, c_void_p
from typing import Any, Protocol

import torch
from torch import Tensor

from vllm_hybrid_moe.cpu_engine.native.steps import Op, Rows
from vllm_hybrid_moe.native.library import function, kernels
from vllm_hybrid_moe.native.team import Team


class NotReplayable(Exception):
    """Its message names what a recording cannot hold."""


class Listener(Protocol):
    tokens: int

    def add(self, op: Op, tensors: list[Tensor]) -> None: ...


def entry(op: Op) -> Callable[..., Any]:
    return function(f"hm_engine_{op.name}", c_bool, c_void_p, c_void_p, c_int)


class Processor:
    """Serves one thread at a time."""

    def __init__(self, team: Team) -> None:
        self.team = team
        self.listener: Listener | None = None
        create = function("hm_engine_create", c_void_p, c_void_p, c_void_p)
        self.handle: int = create(kernels(), team.handle)
        weakref.finalize(self, function("hm_engine_destroy", None, c_void_p), self.handle)

    def submit(self, kind: type[Op], out: Tensor, **arguments: Any) -> Tensor:
        """Tensors become Rows or addresses, as `kind` declares them; None leaves a field null."""
        tokens = self.listener.tokens if self.listener else len(out)
        if not out.numel():
            return out
        op, tensors = kind(), []
        for name, value in {"out": out, **arguments}.items():
            if isinstance(value, Tensor):
                tensors.append(value)
                is_rows = isinstance(getattr(op, name), Rows)
                value = _rows(value, tokens) if is_rows else value.data_ptr()
            if value is not None:
                setattr(op, name, value)
        if self.listener:
            self.listener.add(op, tensors)
        else:
            self.run(op, tokens)
        return out

    def run(self, op: Op, tokens: int) -> None:
        if not entry(op)(self.handle, addressof(op), tokens):
            op.raise_failure()


def _rows(tensor: Tensor, tokens: int) -> Rows:
    width = tensor.shape[-1]
    if tensor.dtype != torch.float32 or (width > 1 and tensor.stride(-1) != 1):
        raise NotReplayable(f"a {tensor.dtype} tensor with strides {tensor.stride()}")
    if tensor.ndim == 2 and len(tensor) == tokens:
        return Rows(tensor.data_ptr(), tensor.stride(0), 0, 1, width)
    try:
        rows = tensor.view(tokens, -1, width)
    except RuntimeError:
        raise NotReplayable(f"a tensor of shape {tuple(tensor.shape)}, not one by token") from None
    return Rows(rows.data_ptr(), *rows.stride()[:2], *rows.shape[1:])
