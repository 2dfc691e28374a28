"""Each native op against plain torch."""

import pytest
import torch
from torch.nn import functional
from torch.testing import assert_close

from support.layers import relative_error
from vllm_hybrid_moe.cpu_engine.native import ops
from vllm_hybrid_moe.cpu_engine.native.matrices import WeightArena
from vllm_hybrid_moe.errors import HybridMoEError
from vllm_hybrid_moe.formats.rotation import random_signs

DTYPES = [torch.float32, torch.bfloat16, torch.float16]
# Tokens, inputs, outputs: ragged in each, and past one stretch of tokens and of weights.
SHAPES = [(1, 128, 32), (2, 200, 45), (7, 1024, 300), (101, 384, 65)]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.mark.parametrize("dtype", DTYPES)
def test_embedding(on, dtype):
    table = (torch.randn(50, 37) * torch.logspace(-8, 3, 37)).to(dtype)
    ids = torch.randint(50, (3, 5), dtype=torch.int32)
    assert torch.equal(ops.embed(on, ids, table), table[ids].float())


@pytest.mark.parametrize("index", [-1, 4])
def test_an_index_out_of_range_is_refused(on, index):
    with pytest.raises(HybridMoEError, match="embedding step"):
        ops.embed(on, torch.tensor([index]), torch.ones(4, 8))
    with pytest.raises(HybridMoEError, match="rotary step"):
        ops.rotate(on, torch.ones(1, 8), torch.tensor([index]), torch.ones(4, 8), 8, False)


@pytest.mark.parametrize("shape", [(40,), (1, 1024), (300, 77), (5, 3, 64), (2, 3, 4, 16), (0, 8)])
@pytest.mark.parametrize("weighted", [True, False])
def test_rms_norm(on, shape, weighted):
    x = torch.randn(*shape[:-1], shape[-1] + 3)[..., 3:] * 30
    weight = torch.randn(shape[-1]) if weighted else None
    assert_close(ops.rms_norm(on, x, weight, 0.1), functional.rms_norm(x, shape[-1:], weight, 0.1))


@pytest.mark.parametrize("interleaved", [True, False])
@pytest.mark.parametrize("rotated", [64, 20])
def test_rotary_is_a_complex_product(on, interleaved, rotated):
    angles, positions = torch.randn(100, rotated // 2), torch.randint(100, (9,))
    x = torch.randn(9, 4 * 64)[:, 64:]
    expected = x.unflatten(1, (3, 64)).clone()
    part = expected[..., :rotated]
    real, imaginary = (part[..., ::2], part[..., 1::2]) if interleaved else part.chunk(2, -1)
    turned = torch.complex(real, imaginary) * torch.exp(1j * angles[positions, None])
    real[:], imaginary[:] = turned.real, turned.imag
    table = torch.cat([angles.cos(), angles.sin()], 1)
    assert_close(ops.rotate(on, x, positions, table, 64, interleaved), expected.flatten(1))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "inputs", "outputs"), SHAPES)
def test_source_precision_linear(on, dtype, tokens, inputs, outputs):
    weight = (torch.randn(outputs, inputs) / inputs**0.5).to(dtype)
    x, bias = torch.randn(tokens, inputs + 5)[:, 5:], torch.randn(outputs)
    result = ops.linear(on, x, WeightArena(on).exact(weight), outputs, bias)
    assert_close(result, functional.linear(x, weight.float(), bias))


@pytest.mark.parametrize(("tokens", "inputs", "outputs"), SHAPES)
def test_quantised_linear(on, tokens, inputs, outputs):
    weight, x = torch.randn(outputs, inputs).bfloat16(), torch.randn(1, tokens, inputs)
    x[..., 3] *= 50
    bias, matrix = torch.randn(outputs), WeightArena(on).rounded(weight, random_signs(inputs))
    result = ops.linear(on, x, matrix, outputs, bias)
    # Rounding to 8 bits leaves 0.65 % of a Gaussian, in the weights and again in x.
    assert relative_error(result, functional.linear(x, weight.float(), bias)) < 0.015
    assert torch.equal(ops.linear(on, x[0, -1:], matrix, outputs, bias), result[0, -1:])


def test_quantised_linear_does_not_saturate_on_the_largest_codes(on):
    # After the rotation, every weight and every activation is 127 or -127.
    weight, x = torch.zeros(32, 128), torch.zeros(5, 128)
    weight[:, 0], x[:, 0] = torch.arange(32) - 16, torch.arange(5) - 2
    result = ops.linear(on, x, WeightArena(on).rounded(weight, torch.ones(128)), 32, None)
    assert_close(result, x @ weight.T)


def plain_attention(query, key, value, form):
    """The last len(query) tokens of one sequence."""
    group = query.shape[1] // key.shape[1]
    key, value = (t.half().float().repeat_interleave(group, 1) for t in (key, value))
    scores = torch.einsum("qhd,khd->hqk", query, key) * form.scale
    if form.soft_cap:
        scores = torch.tanh(scores / form.soft_cap) * form.soft_cap
    behind = torch.arange(len(key))[-len(query) :, None] - torch.arange(len(key))
    scores.masked_fill_((behind < 0) | (behind >= (form.window or len(key))), -torch.inf)
    sinks = torch.full((query.shape[1],), -torch.inf) if form.sinks is None else form.sinks
    scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(query), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :-1], value)


class Paged:
    """Sequences in shuffled blocks of a cache that starts full of NaN."""

    def __init__(self, lengths, heads, cache_heads, width, block_size):
        blocks = -(-max(lengths) // block_size)
        self.table = torch.randperm(len(lengths) * blocks).view(-1, blocks).int()
        shape = self.table.numel(), cache_heads, block_size, 2 * width
        self.cache = torch.full(shape, torch.nan, dtype=torch.float16)
        self.sequences = [
            [torch.randn(length, count, width) for count in (heads, cache_heads, cache_heads)]
            for length in lengths
        ]

    def step(self, on, starts, ends, form):
        spans = list(zip(self.sequences, starts, ends, strict=True))
        query, key, value = (torch.cat([s[i][a:b] for s, a, b in spans]) for i in range(3))
        query_starts = torch.tensor([0] + [b - a for _, a, b in spans]).cumsum(0).int()
        batch = ops.Sequences(query_starts, torch.tensor(ends).int(), self.table)
        result = ops.attend(on, query, key, value, self.cache, batch, form, torch.empty_like(query))
        expected = [plain_attention(q[a:b], k[:b], v[:b], form) for (q, k, v), a, b in spans]
        assert_close(result, torch.cat(expected), atol=2e-5, rtol=1e-4)
        return result


@pytest.mark.parametrize(
    ("heads", "cache_heads", "width", "block_size"),
    [(4, 2, 64, 16), (3, 3, 16, 48), (28, 1, 80, 32), (7, 1, 512, 16)],
)
@pytest.mark.parametrize(
    "features", [(), ("window",), ("soft_cap",), ("sinks",), ("window", "soft_cap", "sinks")]
)
def test_attention_over_prefill_chunks_and_decode(
    on, heads, cache_heads, width, block_size, features
):
    options = {"window": 21, "soft_cap": 1.5, "sinks": torch.randn(heads) * 3}
    form = ops.AttentionForm(2 * width**-0.5, **{name: options[name] for name in features})
    paged = Paged([150, 3, 66], heads, cache_heads, width, block_size)
    paged.step(on, [0, 0, 0], [37, 1, 64], form)
    paged.step(on, [37, 1, 64], [149, 2, 65], form)
    paged.step(on, [149, 2, 65], [150, 3, 66], form)


def test_attention_reads_no_block_behind_the_window(on):
    form, paged = ops.AttentionForm(0.2, window=20), Paged([101], 2, 1, 32, 16)
    paged.step(on, [0], [100], form)
    paged.cache[paged.table[0, :5]] = torch.nan
    paged.step(on, [100], [101], form)


def test_attention_has_the_same_bits_in_any_batch(on):
    form, paged = ops.AttentionForm(0.2), Paged([140], 4, 2, 32, 16)
    whole = paged.step(on, [0], [140], form)
    assert torch.equal(paged.step(on, [70], [71], form), whole[70:71])


def test_the_cache_rounds_as_torch_does_and_saturates(on):
    value = (torch.randn(512) * torch.logspace(-9, 6, 512)).view(1, 1, 512)
    zeros, cache = torch.zeros_like(value), torch.zeros(1, 1, 16, 1024, dtype=torch.float16)
    batch = ops.Sequences(*(torch.tensor(n).int() for n in ([0, 1], [1], [[0]])))
    result = ops.attend(on, zeros, zeros, value, cache, batch, ops.AttentionForm(1), zeros.clone())
    assert torch.equal(result, value.clamp(-65504, 65504).half().float())
