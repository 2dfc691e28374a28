"""The structs of cpu_ext/engine/steps.h."""

from ctypes import Structure, c_float, c_int32, c_int64, c_void_p
from enum import IntEnum
from typing import Any, ClassVar

import torch

from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.native.channel import raise_unless_open

BYTE_TILE_SIZE = 4224
PANEL = 16
WIDEST_HEAD = 512
STORAGE = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2}


class Arithmetic(IntEnum):
    FILL = 0
    AFFINE = 1
    ADD = 2
    MULTIPLY = 3
    SIGMOID = 4
    SILU = 5


def _fields(*runs: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in runs for name in names.split()]


class Rows(Structure):
    _fields_ = _fields(
        (c_void_p, "data"), (c_int64, "token_stride part_stride"), (c_int32, "parts width")
    )


class Step(Structure):
    _fields_ = _fields((c_void_p, "run arguments"), (c_int64, "nanoseconds"))


class Op(Structure):
    """The arguments of the native function hm_engine_<name>."""

    name: ClassVar[str]

    def raise_failure(self) -> None:
        raise HybridMoEError(
            f"The {self.name} step was given an index out of range. Check the request's token "
            "ids, and that --max-model-len is within the model's positions."
        )


class Elementwise(Op):
    name = "elementwise"
    _fields_ = _fields((Rows, "out a b"), (c_int32, "arithmetic"), (c_float, "factor constant"))


class Embedding(Op):
    name = "embedding"
    _fields_ = _fields(
        (Rows, "out"), (c_void_p, "ids table"), (c_int64, "vocabulary"), (c_int32, "storage")
    )


class RmsNorm(Op):
    name = "rms_norm"
    _fields_ = _fields((Rows, "out x"), (c_void_p, "weight"), (c_float, "epsilon"))


class Rotary(Op):
    name = "rotary"
    _fields_ = _fields(
        (Rows, "out x"),
        (c_void_p, "positions table"),
        (c_int64, "table_rows"),
        (c_int32, "pairs interleaved"),
    )


class ByteLinear(Op):
    name = "byte_linear"
    _fields_ = _fields((Rows, "out x"), (c_void_p, "bias signs tiles"))


class PanelLinear(Op):
    name = "panel_linear"
    _fields_ = _fields((Rows, "out x"), (c_void_p, "bias panels"), (c_int32, "storage"))


class Attention(Op):
    name = "attention"
    _fields_ = _fields(
        (Rows, "out query key value"),
        (c_void_p, "cache"),
        (c_int64, "block_stride head_stride"),
        (c_void_p, "query_starts lengths block_table"),
        (c_int64, "table_stride"),
        (c_void_p, "sinks"),
        (c_int32, "cache_heads block_size window"),
        (c_float, "scale soft_cap"),
    )


class Experts(Op):
    name = "experts"
    _fields_ = _fields((Rows, "out x logits"), (c_void_p, "layer flags"), (c_int32, "status"))

    def raise_failure(self) -> None:
        raise_unless_open(self.status)
