"""The torch ops that models put between their layers, as native elementwise steps."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.cpu_engine.native.processor import NotReplayable, Processor
from vllm_hybrid_moe.cpu_engine.native.steps import engine

Operand = Tensor | float
Arithmetic = engine.Arithmetic


class TorchOps:
    """Each public method stands for the aten op of its name, and for its in-place form if it takes
    `out`."""

    def __init__(self, on: Processor, new: Callable[[Sequence[int]], Tensor]) -> None:
        self._on, self._new = on, new

    def _apply(
        self, arithmetic: int, out: Tensor | None, *operands: Tensor, **numbers: float
    ) -> Tensor:
        if out is None:
            out = self._new(np.broadcast_shapes(*(operand.shape for operand in operands)))
        inputs = {}
        for name, operand in zip("ab", operands, strict=False):
            is_column = name == "b" and operand.shape[-1:] in ((), (1,))
            inputs[name] = operand.expand(*out.shape[:-1], 1 if is_column else out.shape[-1])
        return self._on.submit(engine.Elementwise, out, arithmetic=arithmetic, **inputs, **numbers)

    def _affine(self, a: Tensor, out: Tensor | None, factor: float, constant: float) -> Tensor:
        return self._apply(Arithmetic.AFFINE, out, a, factor=factor, constant=constant)

    def add(self, a: Tensor, b: Operand, alpha: float = 1, out: Tensor | None = None) -> Tensor:
        if isinstance(b, Tensor):
            return self._apply(Arithmetic.ADD, out, a, b, factor=alpha)
        return self._affine(a, out, 1, b * alpha)

    def sub(self, a: Tensor, b: Operand, alpha: float = 1, out: Tensor | None = None) -> Tensor:
        return self.add(a, b, -alpha, out)

    def mul(self, a: Tensor, b: Operand, out: Tensor | None = None) -> Tensor:
        if not isinstance(b, Tensor):
            return self._affine(a, out, b, 0)
        wider_first = (b, a) if a.shape[-1:] in ((), (1,)) else (a, b)
        return self._apply(Arithmetic.MULTIPLY, out, *wider_first)

    def div(self, a: Tensor, b: Operand, out: Tensor | None = None) -> Tensor:
        if isinstance(b, Tensor):
            raise NotReplayable("division by a tensor")
        return self._affine(a, out, 1 / b, 0)

    def sigmoid(self, a: Tensor, out: Tensor | None = None) -> Tensor:
        return self._apply(Arithmetic.SIGMOID, out, a)

    def silu(self, a: Tensor, out: Tensor | None = None) -> Tensor:
        return self._apply(Arithmetic.SILU, out, a)

    def clone(self, a: Tensor, memory_format: Any = None) -> Tensor:
        return self._affine(a, None, 1, 0)

    def copy(self, a: Tensor, b: Tensor, non_blocking: bool = False, *, out: Tensor) -> Tensor:
        return self._affine(b, out, 1, 0)

    def fill(self, a: Tensor, value: float, *, out: Tensor) -> Tensor:
        return self._apply(Arithmetic.FILL, out, constant=float(value))

    def zero(self, a: Tensor, *, out: Tensor) -> Tensor:
        return self.fill(a, 0, out=out)

    def cat(self, parts: list[Tensor], dim: int = 0) -> Tensor:
        if dim % parts[0].ndim == 0:
            raise NotReplayable("joining along the tokens")
        sizes, shape = [part.shape[dim] for part in parts], list(parts[0].shape)
        shape[dim] = sum(sizes)
        out = self._new(shape)
        for part, place in zip(parts, out.split(sizes, dim), strict=True):
            self._affine(part, place, 1, 0)
        return out

    def constant_pad_nd(self, a: Tensor, pad: list[int], value: float = 0) -> Tensor:
        if pad[0] or pad[1] < 0 or any(pad[2:]):
            raise NotReplayable("padding other than at the end of each row")
        width = a.shape[-1]
        out = self._new([*a.shape[:-1], width + pad[1]])
        self._affine(a, out[..., :width], 1, 0)
        self.fill(out, value, out=out[..., width:])
        return out

    def empty(self, shape: list[int], dtype: torch.dtype | None = None, **_: Any) -> Tensor:
        if (dtype or torch.get_default_dtype()) != torch.float32:
            raise NotReplayable(f"a {dtype} activation")
        return self._new(shape)

    def empty_like(self, a: Tensor, dtype: torch.dtype | None = None, **_: Any) -> Tensor:
        return self.empty(list(a.shape), dtype or a.dtype)

    def zeros(self, shape: list[int], **options: Any) -> Tensor:
        out = self.empty(shape, **options)
        return self.zero(out, out=out)

    def zeros_like(self, a: Tensor, **options: Any) -> Tensor:
        out = self.empty_like(a, **options)
        return self.zero(out, out=out)
