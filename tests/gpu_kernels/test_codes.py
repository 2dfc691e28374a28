"""MXFP4, int4 and the paper's recipe on the device, and the bytes that every code reads."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch
import triton
import triton.language as tl

from support.devices import DEVICES as SPLIT_DEVICES
from support.devices import make_device, split_model
from support.kernels import (
    DEVICES,
    base_store,
    begin,
    both_forms,
    bytes_touched,
    check,
    listing_loads,
    plan_for,
    routes_of,
    slot_of,
    stores,
)
from support.layers import (
    ACTIVATION_SPECS,
    WEIGHT_FORMATS,
    generator,
    random_coded_layer,
    random_input,
)
from vllm_hybrid_moe.formats import MXFP4, PAPER, TRELLIS
from vllm_hybrid_moe.formats.four_bit import LARGEST_SCALE
from vllm_hybrid_moe.formats.paper import SUPERBLOCK, Paper
from vllm_hybrid_moe.layout import DOWN, SWIGLU, Work
from vllm_hybrid_moe.moe.gpu.self_test import require_sound
from vllm_hybrid_moe.pack.layer import Plane
from vllm_hybrid_moe.routing.plan import Plan, Rule
from vllm_hybrid_moe.triton_kernels.ggml_blocks import iq1_m, q2_k, q4_k
from vllm_hybrid_moe.triton_kernels.launch import INTERPRETED, recording

on_devices = pytest.mark.parametrize("device", DEVICES)


def coded_layer(name, *sizes, **options):
    if WEIGHT_FORMATS[name] == PAPER:
        pytest.importorskip("gguf")
    return random_coded_layer(WEIGHT_FORMATS[name], *sizes, **options)


def one_pair(expert, critical, blocks):
    experts, gates = torch.tensor([[expert]]).int(), torch.ones(1, 1)
    return Plan.unpriced(experts, gates, torch.tensor([[critical]]), torch.tensor([[blocks]]).int())


@on_devices
@both_forms
@pytest.mark.parametrize("name", [name for name in WEIGHT_FORMATS if name != "nested"])
def test_each_code_at_an_odd_number_of_groups(device, grouped, name):
    activation_spec = ACTIVATION_SPECS["gpt-oss"] if name == "mxfp4" else SWIGLU
    layer = coded_layer(name, 2, 320, 256, activation_spec=activation_spec)
    plan = Plan(*map(torch.cat, zip(one_pair(0, False, 1), one_pair(1, grouped, 2), strict=True)))
    check(layer, random_input(2, 320), plan, grouped, device)


@on_devices
@both_forms
@pytest.mark.parametrize("name", ["int4-64-fp32-zeros", "nvfp4-rows", "paper"])
def test_ungated_experts_in_other_codes(device, grouped, name):
    layer = coded_layer(name, 2, 128, 256, activation_spec=ACTIVATION_SPECS["ungated"])
    check(layer, random_input(1, 128), one_pair(1, grouped, 2), grouped, device)


@on_devices
@pytest.mark.parametrize(("grouped", "critical"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize("name", ["mxfp4", "mxfp4-rows"])
@pytest.mark.parametrize("exponent", [-22, round(math.log2(LARGEST_SCALE))])
def test_the_range_of_mxfp4_scales(device, grouped, critical, exponent, name):
    layer = coded_layer(name, 1, 128, 128)
    layer.planes[Plane.SCALES].fill_(127 + exponent)
    check(layer, random_input(1, 128), one_pair(0, critical, 1), grouped, device)


@on_devices
@both_forms
@pytest.mark.parametrize("name", ["int4-32-bf16", "int4-32-bf16-rows"])
def test_int4_scales_may_be_negative(device, grouped, name):
    layer = coded_layer(name, 1, 128, 128)
    layer.planes[Plane.SCALES].view(torch.bfloat16)[::3] *= -1
    check(layer, random_input(1, 128), one_pair(0, grouped, 1), grouped, device)


@on_devices
def test_mxfp4_sends_the_pool_no_partials(device):
    layer = random_coded_layer(MXFP4, 2, 128, 128)
    routes = routes_of(plan_for(layer, 1, True), Work.FINISH, device)
    step = begin(layer, random_input(1, 128).to(device), routes, False)
    with recording() as launches:
        step.write_partials(base_store(layer, device), torch.empty(1, 2, 1, 2, 128, device=device))
    assert not launches


@pytest.mark.parametrize("device", SPLIT_DEVICES)
@pytest.mark.parametrize("code", [MXFP4, PAPER, TRELLIS], ids=["mxfp4", "paper", "trellis"])
def test_the_self_test_passes_with_halved_and_skipped_pairs(device, code, monkeypatch):
    """Against the pool, and with a grid of its own, so that it needs no gguf."""
    grid = torch.randint(-1, 2, PAPER.codebook_shape, generator=generator(0), dtype=torch.int8)
    monkeypatch.setattr(Paper, "codebook", lambda _: grid)
    packed = random_coded_layer(code, 2, 128, 256, activation_spec=ACTIVATION_SPECS["gpt-oss"])
    rule = Rule(count=1, tiers=bytes([0, 0, 1, 0, 0, 1, 2, 0]), price=0.012 * code.by_neuron)
    with split_model(make_device(device), [packed], 0.5, 100, rule=rule) as (layer,):
        require_sound(layer)


@triton.jit
def decode_superblocks(data, codebook, out, TYPE: tl.constexpr, CHUNKS: tl.constexpr):
    chunks = tl.arange(0, CHUNKS)
    if TYPE == "IQ1_M":
        weights = iq1_m(data, chunks, codebook)
    elif TYPE == "Q2_K":
        weights = q2_k(data, chunks)
    else:
        weights = q4_k(data, chunks)
    tl.store(out + chunks[:, None] * 32 + tl.arange(0, 32)[None, :], weights)


@on_devices
@pytest.mark.parametrize("name", ["IQ1_M", "Q2_K", "Q4_K"])
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_superblocks_decode_bit_for_bit_as_gguf(device, name):
    gguf = pytest.importorskip("gguf")
    kind, count = gguf.GGMLQuantizationType[name], 32
    size = gguf.GGML_QUANT_SIZES[kind][1]
    data = torch.randint(256, (count * size,), generator=generator(0), dtype=torch.uint8)
    out = torch.empty(count * SUPERBLOCK, device=device)
    decode_superblocks[(1,)](data.to(device), PAPER.codebook().to(device), out, name, count * 8)
    expected = gguf.dequantize(data.numpy(), kind)
    assert np.isfinite(expected).mean() > 0.8
    np.testing.assert_array_equal(out.cpu().numpy(), expected)


@pytest.mark.skipif(not INTERPRETED, reason="only the interpreter's loads can be listed")
@pytest.mark.parametrize(("grouped", "critical"), [(False, False), (True, False), (True, True)])
@pytest.mark.parametrize(
    "name",
    ["nested", "mxfp4", "int4-128-fp16-zeros", "paper", "trellis", "int4-128-fp16-zeros-rows"],
)
def test_a_narrow_pair_reads_its_prefix_and_nothing_else(grouped, critical, name):
    layer, expert, width = coded_layer(name, 2, 128, 384), 1, 2
    routes = routes_of(one_pair(expert, critical, width), Work.FULL, "cpu")
    both = stores(layer, "cpu")
    step = begin(layer, random_input(1, 128), routes, grouped)
    with listing_loads() as loads:
        step.run_base(*both)
        if grouped:
            step.run_full(*both)

    def needed(plane):
        wanted = np.zeros((layer.shape.blocks, layer.shape.block_bytes[plane, expert]), bool)
        wanted[:width] = critical or plane != Plane.RESIDUAL
        if name == "paper" and critical and plane == Plane.BASE:
            wanted[:, -layer.shape.part_bytes[plane, expert, DOWN] :] = False
        return torch.from_numpy(wanted.flatten()).repeat(2)

    marks = replace(layer, planes=tuple(map(needed, Plane)))
    marks = replace(marks, shape=replace(layer.shape, bits=layer.shape.bits[[expert, expert]]))
    for slot, store in enumerate(both):
        expected = int(store.offsets[expert]) + np.flatnonzero(slot_of(marks, expert, slot))
        assert np.array_equal(np.flatnonzero(bytes_touched(store.arena, loads)), expected)
