"""Where ops go: to the native threads, or into a recording."""

from typing import Any

import torch
from torch import Tensor

from vllm_hybrid_moe.cpu_engine.native.steps import Op, engine, raise_failure
from vllm_hybrid_moe.native.library import kernels
from vllm_hybrid_moe.native.team import Team


class NotReplayable(Exception):
    """Its message names what a recording cannot hold."""


class Processor:
    """Serves one thread at a time."""

    def __init__(self, team: Team) -> None:
        self.recording: Any = None  # its module imports this one
        self.handle = engine.Context(kernels(), team.handle)

    def submit(self, kind: type[Op], out: Tensor, **arguments: Any) -> Tensor:
        """Tensors become Rows or addresses, as `kind` declares them; None leaves a field null."""
        tokens = self.recording.tokens if self.recording else len(out)
        if not out.numel():
            return out
        op, tensors = kind(), []
        for name, value in {"out": out, **arguments}.items():
            if isinstance(value, Tensor):
                tensors.append(value)
                if isinstance(getattr(op, name), engine.Rows):
                    value = _rows(value, tokens)
            if value is not None:
                setattr(op, name, value)
        if self.recording:
            self.recording.add(op, tensors)
        else:
            self.run(op, tokens)
        return out

    def run(self, op: Op, tokens: int) -> None:
        if not op.run(self.handle, tokens):
            raise_failure(op)


def _rows(tensor: Tensor, tokens: int) -> Any:
    width = tensor.shape[-1]
    if tensor.dtype != torch.float32 or (width > 1 and tensor.stride(-1) != 1):
        raise NotReplayable(f"a {tensor.dtype} tensor with strides {tensor.stride()}")
    if tensor.ndim == 2 and len(tensor) == tokens:
        return engine.Rows(data=tensor, token_stride=tensor.stride(0), parts=1, width=width)
    try:
        rows = tensor.view(tokens, -1, width)
    except RuntimeError:
        raise NotReplayable(f"a tensor of shape {tuple(tensor.shape)}, not one by token") from None
    return engine.Rows(
        data=rows,
        token_stride=rows.stride(0),
        part_stride=rows.stride(1),
        parts=rows.shape[1],
        width=width,
    )
