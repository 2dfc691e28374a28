"""A layer as the native code is told of it: cpu_ext/formats.h."""

import ctypes
from ctypes import c_float, c_int32, c_void_p
from typing import NamedTuple

import numpy as np

from vllm_hybrid_moe.layout import NESTED, SWIGLU, ActivationSpec, Code

EXPERT_PLANES = np.dtype([("planes", np.int64, 3), ("bits", np.uint8, (2, 2))], align=True)


class LayerTable(NamedTuple):
    """A layer as plain numbers, which can be sent to another process."""

    experts: np.ndarray  # EXPERT_PLANES, with addresses counted from some origin
    input_scale: np.ndarray  # float32, padded to whole groups
    blocks: int
    # int64 [plane, expert], for whoever moves blocks about. The pass does not read it.
    block_bytes: np.ndarray = np.empty((3, 0), np.int64)
    activation_spec: ActivationSpec = SWIGLU
    code: Code = NESTED
    biases: np.ndarray | None = None  # as in PackedLayer, and so is the next
    codebook: np.ndarray | None = None


class NativeLayer(ctypes.Structure):
    _fields_ = (
        ("experts", c_void_p),
        ("input_scale", c_void_p),
        ("expert_count", c_int32),
        ("blocks", c_int32),
        ("places", c_void_p),
        ("activation", c_int32),
        ("gated", c_int32),
        ("limit", c_float),
        ("alpha", c_float),
        ("beta", c_float),
        ("gate_on_input", c_int32),
        ("code", c_int32 * len(NESTED)),
        ("biases", c_void_p),
        ("codebook", c_void_p),
    )


def native_layer(table: LayerTable, origin: int = 0) -> NativeLayer:
    """It keeps alive the arrays that it points to."""
    experts = table.experts.copy()
    experts["planes"] += origin
    arrays = experts, table.input_scale, table.biases, table.codebook
    planes, scale, biases, codebook = (None if a is None else a.ctypes.data for a in arrays)
    # The kernels tell from `biases` whether there are any.
    *activation_spec, _ = table.activation_spec
    sizes = len(experts), table.blocks
    layer = NativeLayer(
        planes, scale, *sizes, None, *activation_spec, tuple(table.code), biases, codebook
    )
    layer.kept = table, experts
    return layer
