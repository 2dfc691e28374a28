"""One MoE layer with no GPU: cpu_ext/moe_layer.h routes it and runs it on the pool."""

import ctypes
from collections.abc import Callable
from ctypes import c_bool, c_char_p, c_float, c_int, c_int32, c_uint32, c_void_p

import numpy as np
import torch
from torch import Tensor

from vllm_hybrid_moe.native.channel import raise_unless_open
from vllm_hybrid_moe.native.library import function
from vllm_hybrid_moe.pool.base import Pool
from vllm_hybrid_moe.routing.counts import counts_size
from vllm_hybrid_moe.routing.plan import Rule
from vllm_hybrid_moe.routing.router import Router

_RULE_ARRAYS = ("width_thresholds", "precision_weights", "width_weights")


class _Router(ctypes.Structure):
    _fields_ = (
        ("bias", c_void_p),
        *((name, c_int32) for name in ("experts", "groups", "top_groups")),
        ("scale", c_float),
        *((name, c_bool) for name in ("sigmoid", "renormalise")),
    )


class _Rule(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.POINTER(c_float)) for name in _RULE_ARRAYS),
        ("tiers", c_char_p),
        *((name, c_int32) for name in ("width_count", "count")),
        *((name, c_float) for name in ("prefill_threshold", "decode_threshold")),
        ("token_averaged", c_bool),
    )


class _CpuMoELayer(ctypes.Structure):
    _fields_ = (
        ("channel", c_void_p),
        ("counts", c_void_p),
        ("router", _Router),
        ("rule", _Rule),
        *((name, c_int32) for name in ("index", "hidden", "blocks")),
    )


class CpuMoELayer:
    """`flags` holds each token's TokenFlag as uint8. y has the type of x."""

    def __init__(self, pool: Pool, index: int, rule: Rule, router: Router) -> None:
        self._pool, self.index = pool, index
        shape = self._shape = pool.layers[index].shape
        self._bias = None if router.bias is None else router.bias.float().contiguous()
        rule.require_fit(shape.experts, shape.blocks)
        # routing/counts.py reads it.
        self.counts = np.zeros(counts_size(shape.experts), np.int64)
        arrays = (getattr(rule, name) for name in _RULE_ARRAYS)
        self._native = _CpuMoELayer(
            pool.channel.address,
            self.counts.ctypes.data,
            _Router(
                None if self._bias is None else self._bias.data_ptr(),
                *(shape.experts, router.groups, router.top_groups, router.scale),
                *(router.scoring == "sigmoid", router.renormalise),
            ),
            _Rule(
                *((c_float * len(values))(*values) if values else None for values in arrays),
                rule.tiers or None,
                *(len(rule.width_thresholds), rule.count),
                *(rule.prefill_threshold, rule.decode_threshold, rule.token_averaged),
            ),
            *(index, shape.hidden, shape.blocks),
        )
        # Of the hm::CpuMoELayer, for native code that calls it directly.
        self.address = ctypes.addressof(self._native)
        self._forward = function("hm_moe_layer_forward", c_uint32, *[c_void_p] * 5, c_int)
        self._routed = function("hm_moe_layer_routed", c_uint32, *[c_void_p] * 6, c_int)

    def __call__(self, x: Tensor, logits: Tensor, flags: Tensor) -> Tensor:
        return self._run(self._forward, x, [logits.float()], self._shape.experts, flags)

    def routed(self, x: Tensor, experts: Tensor, gates: Tensor, flags: Tensor) -> Tensor:
        """For a model that has chosen its top-k itself. An id that is no expert's gets no work."""
        top_k = self._pool.channel.shape.top_k
        return self._run(self._routed, x, [experts.int(), gates.float()], top_k, flags)

    def _run(
        self, call: Callable[..., int], x: Tensor, routing: list[Tensor], row: int, flags: Tensor
    ) -> Tensor:
        tokens = len(x)
        given = x.shape, *{tensor.shape for tensor in routing}, flags.shape, flags.dtype
        if given != ((tokens, self._shape.hidden), (tokens, row), (tokens,), torch.uint8):
            raise ValueError(f"x, routing and flags of {given} do not fit layer {self.index}")
        y = torch.empty(x.shape, dtype=torch.float32, device="cpu")
        tensors = [tensor.contiguous() for tensor in (x.float(), *routing, flags, y)]
        raise_unless_open(call(self.address, *map(Tensor.data_ptr, tensors), tokens))
        return y.to(x.dtype)
