"""Seeded random layers and plans, and the one error measure."""

import numpy as np
import torch
from torch.nn.functional import pad

from vllm_hybrid_moe.formats import MXFP4, NESTED, NVFP4, PAPER, TRELLIS, Int4, in_rows
from vllm_hybrid_moe.formats.base import RowTables
from vllm_hybrid_moe.formats.blocks import encode_biases, join_parts
from vllm_hybrid_moe.formats.expert import Biases, CodedMatrix, Expert
from vllm_hybrid_moe.formats.paper import GGML_BYTES, GGML_TYPES
from vllm_hybrid_moe.formats.rotation import random_signs, rotate_row
from vllm_hybrid_moe.formats.trellis import encode_plainly
from vllm_hybrid_moe.layout import (
    BASE_BITS,
    COVER_STEP,
    DOWN,
    GATE_UP,
    GROUP,
    RESIDUAL_BITS,
    SWIGLU,
    Activation,
    ActivationSpec,
    ScaleType,
)
from vllm_hybrid_moe.moe.reference import reference
from vllm_hybrid_moe.native.memory import allocate
from vllm_hybrid_moe.pack.layer import LayerShape, PackedLayer
from vllm_hybrid_moe.routing.plan import Plan

# Two roundings to int8 (the input, and the neurons) cost about 0.7 % each, and gate and up
# both carry the first. Any fault in the layout or the plan costs 10 % or more.
ACTIVATION_ROUNDING = 0.02
# The trellis cannot rotate its neurons. A block that one of them rules costs √(128 / 12) / 127,
# which is 2.6 %, and the input's rounding adds to that.
TRELLIS_ROUNDING = 0.03
# The limits are low, so that they bite on inputs of unit size.
ACTIVATION_SPECS = {
    "gpt-oss": ActivationSpec(limit=1.0, alpha=1.702, beta=1.0, biased=True),
    "clamped": ActivationSpec(limit=0.75),
    "gelu": ActivationSpec(Activation.GELU),
    "gelu-tanh": ActivationSpec(Activation.GELU_TANH),
    "step": ActivationSpec(Activation.STEP, limit=0.75),
    "situ": ActivationSpec(Activation.SITU, limit=1.5, alpha=0.75),
    "ungated": ActivationSpec(Activation.RELU2, gated=False),
    "ungated-biased": ActivationSpec(Activation.RELU2, gated=False, biased=True),
    "gate-on-input": ActivationSpec(gate_on_input=True),
    "gate-on-input-biased": ActivationSpec(gate_on_input=True, biased=True),
}
WEIGHT_FORMATS = {
    "nested": NESTED,
    "mxfp4": MXFP4,
    "int4-32-bf16": Int4.of(32, torch.bfloat16, zero_points=False),
    "int4-64-fp32-zeros": Int4.of(64, torch.float32, zero_points=True),
    "int4-128-fp16-zeros": Int4.of(128, torch.float16, zero_points=True),
    "paper": PAPER,
}
ROW_FORMATS = {"trellis": TRELLIS, "nvfp4-rows": NVFP4} | {
    f"{name}-rows": in_rows(code) for name, code in WEIGHT_FORMATS.items() if code.keeps_codes
}
WEIGHT_FORMATS |= ROW_FORMATS
E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])


def quantise_layer(experts, shape, input_scale=None):
    if input_scale is None:
        input_scale = random_signs(shape.hidden)
    quantised = [
        shape.format.encode(expert, bits, input_scale, None)
        for expert, bits in zip(experts, shape.bits, strict=True)
    ]
    return assemble_layer(shape, input_scale, quantised, [expert.biases for expert in experts])


def assemble_layer(shape, input_scale, experts, biases, grid=None, row_tables=None):
    # In pages of their own: a GPU locks whole pages, and refuses copies that straddle their end.
    planes = tuple(
        torch.from_numpy(allocate(len(plane))).copy_(plane)
        for plane in map(torch.cat, zip(*experts, strict=True))
    )
    rows = [encode_biases(row) for row in biases if row is not None]
    if len(rows) != shape.experts * shape.activation_spec.biased:
        raise ValueError("the experts' biases do not match the layer's mathematics")
    biases, row_tables = (
        torch.stack(rows) if rows else None,
        row_tables or shape.format.row_tables(shape.hidden),
    )
    return PackedLayer(shape, input_scale, planes, biases, grid, row_tables)


def generator(seed):
    return torch.Generator().manual_seed(seed)


def random_experts(count, hidden, intermediate, seed=0, activation_spec=SWIGLU):
    random = generator(seed)

    def matrix(rows, columns):
        return torch.randn(rows, columns, generator=random) * columns**-0.5

    def biases():
        return Biases(*(torch.randn(rows, generator=random) / 2 for rows, _ in sizes))

    gate_rows = intermediate * activation_spec.gated
    sizes = (gate_rows, hidden), (intermediate, hidden), (hidden, intermediate)
    return [
        Expert(*(matrix(*size) for size in sizes), biases() if activation_spec.biased else None)
        for _ in range(count)
    ]


def random_layer(
    experts=4, hidden=256, intermediate=256, bits=None, seed=0, activation_spec=SWIGLU
):
    """With no `bits`, every expert and projection draws its own."""
    shape = LayerShape.uniform(experts, hidden, intermediate, bits or (0, 0), activation_spec)
    if bits is None:
        random = np.random.default_rng(seed)
        shape.bits[..., 0] = random.choice(BASE_BITS, (experts, 2))
        shape.bits[..., 1] = random.choice(RESIDUAL_BITS, (experts, 2))
    weights = random_experts(experts, hidden, intermediate, seed, activation_spec)
    return quantise_layer(weights, shape, random_scale(hidden, seed))


def random_scale(hidden, seed):
    scale = torch.randn(hidden, generator=generator(seed))
    return scale.sign() * (0.7 + 0.3 * scale.abs())


def random_trellis_layer(
    experts=4, hidden=256, intermediate=256, covered=None, seed=0, activation_spec=SWIGLU
):
    """With no `covered`, every expert and projection draws how many rows have the later planes."""
    shape = LayerShape.uniform(experts, hidden, intermediate, TRELLIS, activation_spec)
    drawn = np.random.default_rng(seed).integers(-2, GROUP // COVER_STEP + 3, shape.bits.shape)
    shape.bits[:] = covered or np.sort(drawn * COVER_STEP).clip(0, GROUP)[..., ::-1]
    scales = random_scale(hidden, seed), random_scale(hidden, seed + 1)
    weights = random_experts(experts, hidden, intermediate, seed, activation_spec)
    planes = [encode_plainly(*both, *scales) for both in zip(weights, shape.bits, strict=True)]
    tables = RowTables(scales[1], torch.tensor([1.1]), torch.zeros(1))
    return assemble_layer(shape, scales[0], planes, [e.biases for e in weights], row_tables=tables)


def random_coded_expert(code, hidden, intermediate, seed=0, activation_spec=SWIGLU, group=None):
    """Bell-shaped weights rounded as a 4-bit source would, and the floats that they stand for."""
    (expert,) = random_experts(1, hidden, intermediate, seed, activation_spec)
    random, group = generator(seed + 3000), group or code.span

    def rounded(matrix):
        rows, columns = matrix.shape
        size = columns if group < 0 else group
        spans = pad(matrix, (0, -columns % size)).view(rows, -(-columns // size), size)
        largest, zeros = spans.abs().amax(-1, keepdim=True), None
        whole = None
        if code == NVFP4:
            # Each matrix has its own, and some have subnormal scales.
            top = 448 * 2 ** (-15 * torch.rand((), generator=random))
            unit = largest.max() / 6 / top if rows else top
            scales = (largest / 6 / unit).to(torch.float8_e4m3fn)
            codes = (spans[..., None] / (scales.float() * unit)[..., None] - E2M1).abs().argmin(-1)
            values = E2M1[codes] * (scales.float() * unit)
            whole = torch.tensor([4 * unit, 4]).expand(rows, 2)
        elif code.scale_type == ScaleType.E8M0:
            exponents = largest.log2().floor() - 2
            nibbles = (spans[..., None] / exponents.exp2()[..., None] - E2M1).abs().argmin(-1)
            codes, scales, values = (
                nibbles,
                (exponents + 127).byte(),
                E2M1[nibbles] * exponents.exp2(),
            )
        else:
            scales = (largest / 7).to(getattr(torch, code.scale_type.name.lower()))
            points = torch.randint(6, 10, scales.shape, generator=random) if code.zero_points else 8
            codes = ((spans / scales).round() + points).clamp(0, 15)
            values = (codes - points) * scales.float()
            zeros = points[..., 0].byte() if code.zero_points else None
        coded = CodedMatrix(
            codes.flatten(1)[:, :columns].byte(), scales[..., 0], zeros, size, whole
        )
        return coded, values.flatten(1)[:, :columns]

    (gate, up, down), values = zip(*map(rounded, expert), strict=True)
    return Expert(gate, up, down, expert.biases), Expert(*values, expert.biases)


def _random_superblocks(shape, seed):
    """Any bytes are valid, but for the float16 scales. So this needs no quantiser."""
    random = generator(seed)

    def part(plane, projection):
        name, size = GGML_TYPES[projection][plane], GGML_BYTES[projection][plane]
        count = shape.blocks * int(shape.part_bytes[plane, 0, projection]) // size
        data = torch.randint(256, (count, size), generator=random, dtype=torch.uint8)
        scale = (1 + torch.rand(count, generator=random) / 2) * shape.hidden**-0.5
        if name == "IQ1_M":
            digits = (scale / 9).half().view(torch.int16)[:, None] >> torch.tensor([0, 4, 8, 12])
            data[:, 49::2] = data[:, 49::2] & 15 | (digits.byte() & 15) << 4
        else:
            start, step, middle = (80, 48, 1.5) if name == "Q2_K" else (0, 320, 7.5)
            pair = torch.stack([scale, scale * middle], 1) / step
            data[:, start : start + 4] = pair.half().view(torch.uint8)
        if projection == GATE_UP:
            pairs = data.view(shape.blocks, shape.activation_spec.input_matrices, GROUP // 2, -1)
            pairs[-1, :, (shape.intermediate - 1) % GROUP // 2 + 1 :] = 0  # the padding
        return data.flatten()

    empty = torch.empty(0, dtype=torch.uint8)
    return join_parts(*((part(0, n), part(1, n), empty) for n in (GATE_UP, DOWN)), shape.blocks)


def random_coded_layer(
    code, experts=4, hidden=256, intermediate=256, seed=0, activation_spec=SWIGLU
):
    if code == NESTED:
        return random_layer(experts, hidden, intermediate, None, seed, activation_spec)
    if code == TRELLIS:
        return random_trellis_layer(experts, hidden, intermediate, None, seed, activation_spec)
    shape = LayerShape.uniform(experts, hidden, intermediate, code, activation_spec)
    seeds = range(seed * experts, (seed + 1) * experts)
    if code == PAPER:
        planes = [_random_superblocks(shape, n) for n in seeds]
        weights = random_experts(experts, hidden, intermediate, seed, activation_spec)
    else:
        weights = [
            random_coded_expert(code, hidden, intermediate, n, activation_spec)[0] for n in seeds
        ]
        planes = [
            code.encode(expert, shape.bits[0], torch.ones(hidden), None) for expert in weights
        ]
    biases = [expert.biases for expert in weights]
    return assemble_layer(shape, torch.ones(hidden), planes, biases, code.codebook())


def random_input(tokens, hidden, seed=0):
    return torch.randn(tokens, hidden, generator=generator(seed + 1000))


def random_plan(layer, tokens, top_k=2, seed=0, widths=True):
    random, shape = generator(seed + 2000), layer.shape
    experts = torch.rand(tokens, shape.experts, generator=random).argsort(-1)[:, :top_k]
    gates = torch.rand(tokens, top_k, generator=random) + 0.1
    critical = torch.rand(tokens, top_k, generator=random) < 0.5
    narrowest = 1 if widths else shape.blocks
    blocks = torch.randint(narrowest, shape.blocks + 1, (tokens, top_k), generator=random)
    return Plan.unpriced(experts.int(), gates / gates.sum(-1, keepdim=True), critical, blocks.int())


def with_prices(plan, seed=0):
    """Most pairs become critical. Their prices run from reading nearly all to reading little."""
    random = generator(seed + 4000)
    prices = 10 ** (-3.5 * torch.rand(plan.gates.shape, generator=random) - 0.5)
    is_priced = torch.rand(plan.gates.shape, generator=random) < 0.75
    return plan._replace(critical=plan.critical | is_priced, prices=prices * is_priced)


def without_ties(layer, x, plan):
    """With no price for a token that has a row so near its bar that a kernel may differ on it."""
    low, high = (
        reference(x, plan._replace(prices=plan.prices * f), layer) for f in (0.9999, 1.0001)
    )
    return plan._replace(prices=plan.prices * (low == high).all(1, keepdim=True))


def rounding_of(layer):
    return TRELLIS_ROUNDING if layer.shape.format == TRELLIS else ACTIVATION_ROUNDING


def exact_input(layer, tokens, seed=0):
    """An x that the CPU rounds to itself, so that rounding tips no choice of a row."""
    hidden = layer.shape.hidden
    assert hidden % GROUP == 0
    codes = (random_input(tokens, hidden, seed) * 40).round().clamp(-127, 127)
    codes[:, ::32] = 127 * codes[:, ::32].sign().add(0.5).sign()
    if layer.shape.format == TRELLIS:
        # Or AVX2 would take a coarser step, to keep to kLargestRun.
        runs = codes.view(-1, 8)
        runs.mul_((500 / (runs.abs().sum(1) + runs.sum(1).abs())).clamp(max=1)[:, None]).trunc_()
        codes[:, :8] = torch.tensor([127] + [0] * 7)
        codes = rotate_row(codes)
    return codes / 40 / layer.input_scale


def relative_error(actual, expected):
    """Of the worst row, so that one wrong token cannot hide among many right ones."""
    actual, expected = actual.double().cpu(), expected.double().cpu()
    assert actual.shape == expected.shape
    misses = (actual - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-30)
    return misses.max().item()
