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


def slot_of(layer, expert, slot, blocks=slice(None)):
    """0 for the base slot, and 1 for the residual slot."""
    shape = layer.shape
    base, residual, scales = (
        layer.expert_bytes(plane, expert).view(shape.blocks, size)[blocks]
        for plane, size in enumerate(shape.block_bytes[:, expert].tolist())
    )
    cut = base.shape[1]
    if shape.format.by_neuron:
        cut -= cut // (shape.activation_spec.input_matrices + 1)
    parts = (base[:, cut:], residual) if slot else (scales, base[:, :cut])
    return torch.cat([part.flatten() for part in parts])


def make_store(layer, device, experts, slot, blocks_of=lambda expert: slice(None)):
    """In reverse order and with gaps, so that only the table can say where an expert is."""
    offsets, pieces = [-1] * layer.shape.experts, []
    for expert in reversed(range(layer.shape.experts) if experts is None else experts):
        pieces.append(torch.full((48,), 0xFF, dtype=torch.uint8))
        offsets[expert] = sum(map(len, pieces))
        pieces.append(slot_of(layer, expert, slot, blocks_of(expert)))
    arena = torch.cat([*pieces, torch.zeros(16, dtype=torch.uint8)])
    return Store(arena.to(device), torch.tensor(offsets, device=device))


def base_store(layer, device, experts=None):
    return make_store(layer, device, experts, 0)


def stores(layer, device, experts=None):
    return [make_store(layer, device, experts, slot) for slot in range(2)]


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
        *scratch.decode_inputs,
        *scratch.grouped_inputs,
        *scratch.rotated_neurons,
        *(scratch.choices or ()),
        scratch.neurons,
        scratch.pair_outputs,
    ):
        buffer.view(torch.uint8).fill_(0xFF)
    return scratch.begin(x, DeviceLayer.of(x.device, layer), routes, pool_x, grouped)


def plan_for(layer, tokens, grouped, top_k=2, seed=0):
    """With tiles, only the grouped kernels run a critical pair whole."""
    plan = random_plan(layer, tokens, top_k, seed)
    return plan._replace(critical=plan.critical & grouped)


def run(layer, x, plan, grouped, device, settings=None):
    x = x.to(device)
    step = begin(layer, x, routes_of(plan, Work.FULL, device), grouped, settings)
    both, y = stores(layer, device), torch.empty_like(x)
    step.run_base(*both)
    if plan.critical.any():
        step.run_full(*both)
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
