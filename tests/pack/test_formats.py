"""What holds for every weight format, a new one included."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import pad

from support.kernels import DEVICES, both_forms, check, plan_for
from support.layers import (
    ACTIVATION_ROUNDING,
    ACTIVATION_SPECS,
    WEIGHT_FORMATS,
    assemble_layer,
    generator,
    quantise_layer,
    random_coded_expert,
    random_coded_layer,
    random_experts,
    random_input,
    random_plan,
    relative_error,
)
from support.models import tiny_model
from vllm_hybrid_moe.checkpoint.reader import Checkpoint
from vllm_hybrid_moe.config import Settings
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats import FORMATS, MXFP4, NVFP4, TRELLIS, Int4, in_rows
from vllm_hybrid_moe.formats.expert import CodedMatrix, Expert
from vllm_hybrid_moe.formats.tiles import pack_codes, unpack_codes
from vllm_hybrid_moe.layout import BASE_BITS, RESIDUAL_BITS, SWIGLU, ScaleType
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.pack.container import Origin
from vllm_hybrid_moe.pack.layer import LayerShape
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.store import open_pack
from vllm_hybrid_moe.pack.writer import write_pack
from vllm_hybrid_moe.pool.local import LocalPool

quick = settings(derandomize=True, deadline=None, database=None, max_examples=25)
seeds, sizes = st.integers(0, 2**16), st.integers(1, 300)
specs = st.sampled_from([SWIGLU, *ACTIVATION_SPECS.values()])
four_bit_sources = st.sampled_from([(MXFP4, 32), (NVFP4, 16)]) | st.builds(
    lambda group, dtype, zeros: (Int4.of(group, dtype, zeros), group),
    st.sampled_from([32, 64, 128, 256, -1]),
    st.sampled_from([torch.float16, torch.bfloat16, torch.float32]),
    st.booleans(),
)


@quick
@given(st.integers(1, 4), st.integers(1, 3), st.integers(1, 9), seeds)
def test_tiles_give_back_their_codes(bits, tiles, chunks, seed):
    size = 32 * tiles, 32 * chunks
    codes = torch.randint(2**bits, size, generator=generator(seed), dtype=torch.uint8)
    data = pack_codes(codes, bits)
    assert 8 * len(data) == bits * codes.numel()
    assert torch.equal(unpack_codes(data, bits, *size), codes)


@quick
@given(four_bit_sources, sizes, sizes, specs, seeds)
def test_four_bit_sources_come_back_exactly(source, hidden, intermediate, spec, seed):
    format, group = source
    format = in_rows(format) if seed % 2 else format
    coded, values = random_coded_expert(format, hidden, intermediate, seed, spec, group)
    shape, ones = LayerShape.uniform(1, hidden, intermediate, format, spec), torch.ones(hidden)
    planes = format.encode(coded, shape.bits[0], ones, None)
    assert list(map(len, planes)) == shape.offsets[:, -1].tolist()
    layer = assemble_layer(shape, ones, [planes], [coded.biases])
    assert all(map(torch.equal, layer.dequantise(0, precise=True), values))


@quick
@given(
    st.tuples(st.sampled_from(BASE_BITS), st.sampled_from(RESIDUAL_BITS)),
    *[st.integers(64, 300)] * 2,
    seeds,
)
def test_each_nested_bit_halves_the_error(bits, hidden, intermediate, seed):
    (expert,) = random_experts(1, hidden, intermediate, seed)
    layer = quantise_layer([expert], LayerShape.uniform(1, hidden, intermediate, bits))
    for precise, read in ((False, bits[0]), (True, sum(bits))):
        for stored, exact in zip(layer.dequantise(0, precise), expert, strict=True):
            # The best uniform grids for a Gaussian miss by 1.4 to 2.3 times 2^-bits.
            assert relative_error(stored.flatten(), exact.flatten()) < 2.5 * 2**-read


@quick
@given(*[st.integers(128, 700)] * 2, seeds)
def test_each_plane_of_the_trellis_leaves_the_error_that_selection_assumes(hidden, neurons, seed):
    (expert,) = random_experts(1, hidden := hidden // 128 * 128, neurons, seed)
    shape, signs = LayerShape.uniform(1, hidden, neurons, TRELLIS), TRELLIS.input_scale(hidden)
    layer = assemble_layer(shape, signs, [TRELLIS.encode(expert, shape.bits[0], signs, None)], [])
    for depth in (1, 2, 3):
        gate, _, down = layer.dequantise(0, True, depth)
        gain = TRELLIS.base_gain if depth == 1 else 1
        for stored, exact in ((gate / gain, expert.gate), (down, expert.down)):
            error = relative_error(stored.flatten(), exact.flatten()) ** 2
            assert error == pytest.approx(TRELLIS.errors[depth], rel=0.05 * 2**depth)


@quick
@given(st.integers(129, 600), seeds)
def test_the_largest_neurons_get_the_planes_that_only_some_rows_have(neurons, seed):
    (expert,) = random_experts(1, 128, neurons, seed, spec := ACTIVATION_SPECS["gpt-oss"])
    large = torch.randperm(neurons, generator=generator(seed))[: neurons // 128 * 16]
    expert.up[large] *= 10
    arranged = TRELLIS.arrange(expert, np.array([[128, 16], [128, 16]], np.uint8))
    assert ((arranged.up.norm(dim=1) > 4).nonzero() % 128 < 16).all()
    x, gates = random_input(3, 128), torch.ones(3)
    assert relative_error(arranged.run(x, gates, spec), expert.run(x, gates, spec)) < 1e-5


@quick
@given(st.sampled_from(list(WEIGHT_FORMATS.values())), sizes, sizes, specs, seeds)
def test_a_layer_comes_back_from_its_file(tmp_path_factory, format, hidden, neurons, spec, seed):
    layer = random_coded_layer(format, 2, hidden, neurons, seed, spec)
    path = tmp_path_factory.mktemp("pack") / "experts.gguf"
    write_pack(path, Origin("model", "0000", format.name), {3: layer})
    (pack := Pack(path)).verify()
    assert (pack.layers[3].shape.format, pack.layers[3].shape.activation_spec) == (format, spec)
    for precise in (False, True):
        read, written = (each.dequantise(1, precise) for each in (pack.layers[3], layer))
        assert all(map(torch.equal, read, written))


@pytest.fixture
def toy():
    """All that the format takes. It rounds floats onto int4's grid, so it needs no new kernel."""

    @dataclass(frozen=True)
    class Toy(Int4):
        span: int = 64
        scale_type: ScaleType = ScaleType.FLOAT32

        number, name, recipe = 77, "toy", "toy"
        keeps_codes = False

        def encode(self, expert, *others):
            def rounded(matrix):
                spans = pad(matrix, (0, -matrix.shape[1] % 64)).unflatten(1, (-1, 64))
                scales = spans.abs().amax(-1) / 7
                codes = (spans / scales[..., None]).round().flatten(1) + 8
                return CodedMatrix(codes[:, : matrix.shape[1]].byte(), scales, group=64)

            return super().encode(Expert(*map(rounded, expert)), *others)

    yield Toy()
    FORMATS.pop(Toy.number, None)


@pytest.fixture
def toy_model(toy, tmp_path, empty_cache):
    tiny_model(tmp_path / "model")
    checkpoint = Checkpoint(tmp_path / "model")
    return checkpoint, open_pack(checkpoint, Settings.parse({"recipe": "toy"}))


def test_a_new_format_is_converted_stored_and_run_by_the_pool(toy, toy_model):
    checkpoint, pack = toy_model
    pack.verify()
    layer = pack.layers[1]
    assert layer.shape.format == toy
    for stored, exact in zip(layer.dequantise(2, True), checkpoint.expert(1, 2), strict=True):
        assert 0 < relative_error(stored.flatten(), exact.flatten()) < 0.12
    x, plan = random_input(5, layer.shape.hidden), random_plan(layer, 5)
    with LocalPool({1: layer}, 2, 1) as pool:
        assert relative_error(pool.run(1, x, plan), reference(x, plan, layer)) < ACTIVATION_ROUNDING


@pytest.mark.parametrize("device", DEVICES)
@both_forms
def test_a_new_format_is_run_by_the_gpus_kernels(toy, device, grouped):
    shape, ones = LayerShape.uniform(2, 128, 128, toy), torch.ones(128)
    experts = [toy.encode(each, shape.bits[0], ones, None) for each in random_experts(2, 128, 128)]
    layer = assemble_layer(shape, ones, experts, [])
    check(layer, random_input(1, 128), plan_for(layer, 1, grouped), grouped, device)


def test_an_unknown_format_is_refused(toy, toy_model):
    del FORMATS[toy.number]
    with pytest.raises(HybridMoEError, match=r"the weight format 77 .* Upgrade"):
        Pack(toy_model[1].path)


def test_two_formats_cannot_share_a_number():
    with pytest.raises(ValueError, match="copy has the number of int4"):
        type("Copy", (Int4,), {"number": Int4.number, "name": "copy"})
