"""Puts a packed layer and a plan where the Triton kernels can read them."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import pytest
import torch
from triton.runtime.interpreter import InterpreterBuilder

from support.layers import random_plan, relative_error
from vllm_hybrid_moe.layout import Work
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.pack.layer import Plane
from vllm_hybrid_moe.triton_kernels.expert_pass import ExpertPass
from vllm_hybrid_moe.triton_kernels.launch import INTERPRETED
from vllm_hybrid_moe.triton_kernels.operands import DeviceLayer, Routes, Store

# Triton interprets either every kernel of a process or none.
DEVICES = [
    pytest.param("cpu", marks=pytest.mark.skipif(not INTERPRETED, reason="Triton is compiling")),
    pytest.param("cuda", marks=pytest.mark.gpu),
]
both_forms = pytest.mark.parametrize("grouped", [False, True], ids=["decode", "grouped"])
# Activations are rounded to 16 bits twice: float16 costs 0.02 % each time, and int16 far less.
ROUNDING = {True: 1e-3, False: 2e-4}


def make_store(layer, experts, planes, device):
    """In reverse order and with gaps, so that only the table can say where an expert is."""
    offsets, pieces = [-1] * layer.shape.experts, []
    for expert in reversed(experts):
        pieces.append(torch.full((48,), 0xFF, dtype=torch.uint8))
        offsets[expert] = sum(map(len, pieces))
        pieces += [layer.expert_bytes(plane, expert) for plane in planes]
    arena = torch.cat([*pieces, torch.zeros(16, dtype=torch.uint8)])
    return Store(arena.to(device), torch.tensor(offsets, device=device))


def base_store(layer, device, experts=None):
    experts = range(layer.shape.experts) if experts is None else experts
    return make_store(layer, experts, (Plane.SCALES, Plane.BASE), device)


def residual_store(layer, device, experts=None):
    experts = range(layer.shape.experts) if experts is None else experts
    return make_store(layer, experts, (Plane.RESIDUAL,), device)


def routes_of(plan, critical_work, device):
    work = torch.where(plan.critical, critical_work.value, Work.BASE.value) * (plan.blocks > 0)
    fields = (plan.experts, plan.gates, plan.blocks, plan.prices, plan.pool_work(), work.byte())
    return Routes(*(field.contiguous().to(device) for field in fields))


def begin(layer, x, routes, grouped, settings=None, pool_x=None):
    """A step whose scratch is larger than it needs, and full of NaN."""
    shape, (tokens, top_k) = layer.shape, routes.experts.shape
    sizes = (tokens + 1, top_k, shape.experts + 1, shape.hidden, shape.blocks + 1)
    scratch = ExpertPass(*sizes, x.dtype, x.device, settings, selects=shape.format.by_neuron)
    for buffer in (
        *scratch.inputs,
        *scratch.rotated_neurons,
        *(scratch.choices or ()),
        scratch.neurons,
        scratch.pair_outputs,
    ):
        buffer.view(torch.uint8).fill_(0xFF)
    return scratch.begin(x, DeviceLayer.of(x.device, layer), routes, pool_x, grouped)


def plan_for(layer, tokens, grouped, top_k=2, seed=0):
    """Only the grouped form can run a critical pair whole."""
    plan = random_plan(layer, tokens, top_k, seed)
    return plan._replace(critical=plan.critical & grouped)


def run(layer, x, plan, grouped, device, settings=None):
    x = x.to(device)
    step = begin(layer, x, routes_of(plan, Work.FULL, device), grouped, settings)
    bases, y = base_store(layer, device), torch.empty_like(x)
    step.run_base(bases)
    if plan.critical.any():
        step.run_full(bases, residual_store(layer, device))
    step.finish(None, y)
    return y.cpu()


def check(layer, x, plan, grouped, device, settings=None):
    y = run(layer, x, plan, grouped, device, settings)
    assert relative_error(y, reference(x, plan, layer)) < ROUNDING[grouped]


@contextmanager
def listing_loads():
    """The first address and the size of every element that the interpreter loads."""
    seen, original = [], InterpreterBuilder.create_masked_load

    def load(builder, pointers, mask, *rest):
        size = pointers.get_element_ty().primitive_bitwidth // 8
        seen.append((pointers.data[np.broadcast_to(mask.data, pointers.data.shape)], size))
        return original(builder, pointers, mask, *rest)

    with patch.object(InterpreterBuilder, "create_masked_load", load):
        yield seen


def bytes_touched(arena, loads):
    touched = np.zeros(len(arena), bool)
    for addresses, size in loads:
        places = addresses.astype(np.int64) - arena.data_ptr()
        touched[places[(places >= 0) & (places < len(arena)), None] + np.arange(size)] = True
    return touched
