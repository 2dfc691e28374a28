"""The exact codes and the paper's recipe, and every kind of mathematics in a file."""

import pytest
import torch

from support.layers import (
    ACTIVATION_SPECS,
    WEIGHT_FORMATS,
    assemble_layer,
    random_coded_expert,
    random_coded_layer,
    random_experts,
    relative_error,
)
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats import MXFP4, PAPER, Int4
from vllm_hybrid_moe.formats.expert import Importance
from vllm_hybrid_moe.native import ggml
from vllm_hybrid_moe.pack.container import Origin
from vllm_hybrid_moe.pack.layer import LayerShape, Plane, bits_for_each_weight
from vllm_hybrid_moe.pack.reader import Pack
from vllm_hybrid_moe.pack.writer import relabel, write_pack

# Each with the source's group and its bits for a weight.
SOURCES = [(MXFP4, 32, 4.25)] + [
    (
        Int4.of(group, dtype, zeros),
        group,
        4 + (8 * dtype.itemsize + 4 * zeros) / abs(group) * (group > 0),
    )
    for group in (32, 64, 128, 256, -1)
    for dtype, zeros in ((torch.bfloat16, False), (torch.float16, True))
]


def layer_of(coded, code):
    hidden, intermediate = coded.down.codes.shape
    shape = LayerShape.uniform(1, hidden, intermediate, code)
    planes = code.encode(coded, shape.bits[0], torch.ones(hidden), None)
    return assemble_layer(shape, torch.ones(hidden), [planes], [None])


@pytest.mark.parametrize(("code", "group", "source_bits"), SOURCES)
def test_a_four_bit_source_is_kept_exactly(code, group, source_bits):
    coded, source = random_coded_expert(code, 320, 416, group=group)
    layer = layer_of(coded, code)
    assert all(map(torch.equal, layer.dequantise(0, precise=True), source))
    for base, exact in zip(layer.dequantise(0, precise=False), source, strict=True):
        # The best 3-bit quantiser of a Gaussian misses by 0.186. Int4's grid is its source's.
        assert relative_error(base.flatten(), exact.flatten()) < (0.186 if code == MXFP4 else 0.24)
    shape = LayerShape.uniform(1, 7168, 2048, code)
    assert bits_for_each_weight([shape], *Plane) <= source_bits + 0.3


def test_gpt_oss_is_within_the_allowance_with_its_padding_and_biases():
    shape = LayerShape.uniform(128, 2880, 2880, MXFP4, ACTIVATION_SPECS["gpt-oss"])
    biases = 32 * shape.bias_floats / shape.expert_weights
    assert bits_for_each_weight([shape], *Plane) + biases <= 4.25 + 0.3


@pytest.mark.parametrize("name", ["mxfp4", "int4-32-bf16"])
def test_zero_weights_have_a_zero_base_whatever_their_scale(name):
    coded, _ = random_coded_expert(WEIGHT_FORMATS[name], 128, 128)
    coded.up.codes[5], coded.up.scales[5] = 8, 127
    assert (
        layer_of(coded, WEIGHT_FORMATS[name]).dequantise(0, precise=False).up[5].abs().max() < 1e-30
    )


@pytest.mark.parametrize(
    ("name", "scale", "cause"),
    [
        ("mxfp4", 255, "NaN"),
        ("int4-32-bf16", torch.inf, "infinite"),
        ("mxfp4", 140, "absurdly large"),
        ("nvfp4-rows", -1, "negative"),
        ("int4-32-bf16", -5000, "absurdly large"),
    ],
)
def test_an_impossible_scale_is_refused(name, scale, cause):
    coded, _ = random_coded_expert(WEIGHT_FORMATS[name], 128, 128)
    coded.down.scales[3, 1] = scale
    with pytest.raises(HybridMoEError, match=cause):
        layer_of(coded, WEIGHT_FORMATS[name])


def test_a_group_that_cannot_be_kept_is_refused():
    with pytest.raises(HybridMoEError, match="groups of 16"):
        Int4.of(16, torch.float16, zero_points=False)


@pytest.mark.parametrize("code", WEIGHT_FORMATS)
@pytest.mark.parametrize("activation_spec", ["gpt-oss", "ungated-biased", "gelu"])
def test_code_and_mathematics_survive_the_file(tmp_path, code, activation_spec):
    layer = random_coded_layer(
        WEIGHT_FORMATS[code], 2, 160, 96, activation_spec=ACTIVATION_SPECS[activation_spec]
    )
    write_pack(path := tmp_path / "experts.gguf", Origin("model", "0000", code), {4: layer})
    relabel(path, "1234")
    (pack := Pack(path)).verify()
    shape = pack.layers[4].shape
    assert (shape.format, shape.activation_spec) == (
        WEIGHT_FORMATS[code],
        ACTIVATION_SPECS[activation_spec],
    )
    assert pack.origin == ("model", "1234", code)
    read, written = (each.dequantise(1, precise=True) for each in (pack.layers[4], layer))
    assert all(map(torch.equal, (*read, *(read.biases or ())), (*written, *(written.biases or ()))))


@pytest.mark.parametrize("name", ["gpt-oss", "ungated-biased"])
def test_biases_are_stored_as_they_came(name):
    layer = random_coded_layer(
        WEIGHT_FORMATS["nested"], 2, 160, 300, activation_spec=ACTIVATION_SPECS[name]
    )
    source = random_experts(2, 160, 300, activation_spec=ACTIVATION_SPECS[name])[1]
    assert all(map(torch.equal, layer.dequantise(1, precise=False).biases, source.biases))


def test_the_papers_recipe_reads_the_papers_bits():
    shape = LayerShape.uniform(1, 1024, 512, PAPER)
    bits = 8 * shape.read_bytes[:, 0] * shape.blocks / shape.expert_weights
    assert bits.tolist() == pytest.approx([1.75, (2 * (1.75 + 2.625) + 4.5) / 3])


def test_the_papers_recipe_spends_its_bits_on_the_important_columns():
    try:
        ggml.ggml()
    except HybridMoEError:
        pytest.skip("needs llama-cpp-python, or HYBRID_MOE_GGML")
    (expert,) = random_experts(1, 300, 200)
    importance = Importance(*(1 + 99 * (torch.arange(size) % 3 == 0) for size in (300.0, 200.0)))
    shape = LayerShape.uniform(1, 300, 200, PAPER)
    guide = Importance(*(part.float() for part in importance))
    planes = PAPER.encode(expert, shape.bits[0], torch.ones(300), guide)
    layer = assemble_layer(shape, torch.ones(300), [planes], [None], PAPER.codebook())
    for precise, most in ((False, 0.45), (True, 0.2)):
        for stored, exact in zip(layer.dequantise(0, precise), expert, strict=True):
            errors = [
                relative_error(stored[:, n::3].flatten(), exact[:, n::3].flatten()) for n in (0, 1)
            ]
            assert errors[0] < min(most, errors[1])


def test_the_papers_recipe_without_ggml_says_where_to_get_it(tmp_path, monkeypatch):
    monkeypatch.setenv("HYBRID_MOE_GGML", str(tmp_path))
    with pytest.raises(HybridMoEError, match="Install llama-cpp-python"):
        ggml.ggml.__wrapped__()
