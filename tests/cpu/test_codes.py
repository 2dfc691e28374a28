"""Every code and every kind of mathematics against the reference, on every instruction set."""

import subprocess

import numpy as np
import pytest
import torch

from support.emulation import ROOT
from support.layers import (
    ACTIVATION_ROUNDING,
    ACTIVATION_SPECS,
    WEIGHT_FORMATS,
    random_coded_layer,
    random_input,
    random_plan,
    relative_error,
    rounding_of,
)
from vllm_hybrid_moe.formats import MXFP4, PAPER
from vllm_hybrid_moe.formats.paper import GGML_BYTES, GGML_TYPES
from vllm_hybrid_moe.layout import GROUP, SWIGLU, Work
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.native.library import instruction_sets
from vllm_hybrid_moe.native.unit import Shard
from vllm_hybrid_moe.pack.layer import Plane
from vllm_hybrid_moe.pool.local import LocalPool
from vllm_hybrid_moe.routing.plan import Plan

UNROTATED = [name for name, code in WEIGHT_FORMATS.items() if not code.gpu.rotated]
GPT_OSS = ACTIVATION_SPECS["gpt-oss"]


def results(monkeypatch, layer, x, plan, threads=2, **options):
    """One for each instruction set."""
    for name in instruction_sets():
        monkeypatch.setenv("HYBRID_MOE_ISA", name)
        with LocalPool({0: layer}, plan.experts.shape[1], threads, **options) as pool:
            yield pool.run(0, x, plan)


def worst_error(monkeypatch, layer, x, plan):
    expected = reference(x, plan, layer)
    return np.max([relative_error(y, expected) for y in results(monkeypatch, layer, x, plan)])


@pytest.mark.parametrize("code", ["nested", "mxfp4", "int4-64-fp32-zeros", "paper"])
@pytest.mark.parametrize("name", ACTIVATION_SPECS)
def test_mathematics(monkeypatch, code, name):
    layer = random_coded_layer(
        WEIGHT_FORMATS[code], 3, 300, 200, activation_spec=ACTIVATION_SPECS[name]
    )
    for tokens in (1, 25):
        plan = random_plan(layer, tokens)
        assert (
            worst_error(monkeypatch, layer, random_input(tokens, 300), plan) < ACTIVATION_ROUNDING
        )


@pytest.mark.parametrize("name", ["gelu", "gelu-tanh", "gpt-oss", "step", "situ"])
def test_an_activation_is_right_far_below_the_rounding(monkeypatch, name):
    """The two GELUs differ by less than int8's rounding, which x = 0 and a lone neuron escape."""
    activation_spec = ACTIVATION_SPECS[name]._replace(biased=True)
    layer = random_coded_layer(MXFP4, 16, 128, 128, activation_spec=activation_spec)
    layer.biases.zero_()
    layer.biases[:, 0] = torch.linspace(-3.5, 3.5, 16)
    layer.biases[:, GROUP] = 0.5
    plan = random_plan(layer, 16, 1)
    plan.experts[:, 0] = torch.arange(16)
    assert worst_error(monkeypatch, layer, torch.zeros(16, 128), plan) < 1e-3


@pytest.mark.parametrize("code", UNROTATED)
def test_every_number_of_tokens_gives_each_the_same_bits(monkeypatch, code):
    layer, x = random_coded_layer(WEIGHT_FORMATS[code], 1, 256, 256), random_input(13, 256)
    plan = random_plan(layer, 13, 1)
    for critical in (False, True):
        plan.critical[:] = critical
        assert worst_error(monkeypatch, layer, x, plan) < rounding_of(layer)
        together = list(results(monkeypatch, layer, x, plan))
        for tokens in (1, 2, 3, 4, 5, 7):
            apart = results(monkeypatch, layer, x, plan, threads=1, round_tokens=tokens)
            assert all(map(torch.equal, apart, together))


@pytest.mark.parametrize("code", ["mxfp4", "int4-32-bf16", "mxfp4-rows", "int4-32-bf16-rows"])
@pytest.mark.parametrize("byte", [0, 255])
@pytest.mark.parametrize("tokens", [1, 9])
def test_largest_codes_and_activations_do_not_overflow(monkeypatch, code, byte, tokens):
    layer = random_coded_layer(WEIGHT_FORMATS[code], 1, 256, 128)
    for plane in (Plane.BASE, Plane.RESIDUAL):
        layer.planes[plane][: layer.shape.part_bytes[plane, 0, 0]] = byte
    plan = random_plan(layer, tokens, 1)
    for critical in (False, True):
        plan.critical[:] = critical
        for size in (1e-3, -1e-3):
            x = torch.full((tokens, 256), size)
            assert worst_error(monkeypatch, layer, x, plan) < ACTIVATION_ROUNDING


def test_an_outlier_coarsens_only_its_own_chunk(monkeypatch):
    layer, x = random_coded_layer(MXFP4, 2, 1024, 256), random_input(6, 1024)
    x[:, 17] = 30
    assert worst_error(monkeypatch, layer, x, random_plan(layer, 6)) < 1.5 * ACTIVATION_ROUNDING


@pytest.mark.parametrize("code", ["nested", "mxfp4", "int4-32-bf16", "paper"])
@pytest.mark.parametrize("name", ["gpt-oss", "ungated"])
def test_a_nan_reaches_its_own_token_and_no_other(monkeypatch, code, name):
    layer = random_coded_layer(
        WEIGHT_FORMATS[code], 2, 128, 128, activation_spec=ACTIVATION_SPECS[name]
    )
    x = random_input(3, 128)
    x[1, 5] = torch.nan
    for y in results(monkeypatch, layer, x, random_plan(layer, 3)):
        assert y.isnan().any(-1).tolist() == [False, True, False]


@pytest.mark.parametrize("code", ["nested", "mxfp4", "paper", "trellis", "mxfp4-rows"])
def test_the_down_bias_is_added_once_across_shards_and_for_any_width_but_none(monkeypatch, code):
    layer = random_coded_layer(WEIGHT_FORMATS[code], 4, 128, 384, activation_spec=GPT_OSS)
    layer.biases[:, -128:] *= 20
    plan, x = random_plan(layer, 9), random_input(9, 128)
    plan.blocks[0, 0], plan.blocks[1] = 0, 1
    shards = (results(monkeypatch, layer, x, plan, shard=Shard(n, 3)) for n in range(3))
    for parts in zip(*map(list, shards), strict=True):
        assert relative_error(sum(parts), reference(x, plan, layer)) < ACTIVATION_ROUNDING


@pytest.mark.parametrize("code", WEIGHT_FORMATS)
@pytest.mark.parametrize(
    "activation_spec",
    [SWIGLU, GPT_OSS, ACTIVATION_SPECS["ungated-biased"], ACTIVATION_SPECS["gate-on-input-biased"]],
)
def test_finishing_a_devices_partial_gate_up(code, activation_spec):
    layer = random_coded_layer(WEIGHT_FORMATS[code], 2, 200, 256, activation_spec=activation_spec)
    plan, x = random_plan(layer, 7), random_input(7, 200)
    plan = Plan.unpriced(plan.experts, plan.gates, torch.ones_like(plan.critical), plan.blocks)
    bases = [layer.dequantise(expert, precise=False) for expert in range(2)]
    gate_up = torch.stack([torch.cat([base.gate, base.up]) for base in bases])
    partial = torch.einsum("tknh,th->tkn", gate_up[plan.experts], x).view(7, 2, -1, 2, GROUP)
    with LocalPool({0: layer}, 2, 2) as pool:
        pool.load(x, plan, torch.full_like(plan.blocks, Work.FINISH.value))
        pool.channel.partial[:7] = np.nan
        if layer.shape.format.splits:
            pool.channel.partial[:7, :, :, : partial.shape[2]] = partial.transpose(2, 3).numpy()
        pool.channel.post(0, 7)
        y = torch.from_numpy(pool.channel.collect(7)[:, :200])
        assert relative_error(y, reference(x, plan, layer)) < rounding_of(layer)


def test_superblocks_decode_bit_for_bit_as_gguf_does(tmp_path):
    from gguf import GGMLQuantizationType, dequantize

    program, source = tmp_path / "decode", "tests/cpu/decode_superblocks.cpp"
    subprocess.run(["c++", "-std=c++20", "-Icpu_ext", source, "-o", program], cwd=ROOT, check=True)
    random, grid = np.random.default_rng(0), PAPER.codebook().numpy().tobytes()
    for name, size in dict(zip(sum(GGML_TYPES, ()), sum(GGML_BYTES, ()), strict=True)).items():
        blocks = random.integers(256, size=(1024, size), dtype=np.uint8)
        with np.errstate(all="ignore"):
            expected = dequantize(blocks, GGMLQuantizationType[name])
        ours = subprocess.check_output([program, name[-3]], input=grid + blocks.tobytes())
        # Random bytes make a few scales infinite or NaN, which no quantiser writes.
        is_finite = np.isfinite(expected).all(1)
        assert is_finite.sum() > 900
        decoded = np.frombuffer(ours, np.float32).reshape(expected.shape)
        # A zero scale gives zeros, whose sign no sum can tell.
        assert (decoded[is_finite] + 0).tobytes() == (expected[is_finite] + 0).tobytes()
