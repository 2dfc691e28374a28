"""Device functions for what an expert does around its products. formats/expert.py defines it."""

import math

import triton
import triton.language as tl

from vllm_hybrid_moe.layout import Activation
from vllm_hybrid_moe.triton_kernels.planes import GROUP, whole_block

SILU, GELU, GELU_TANH, RELU2, STEP, SITU = (tl.constexpr(kind.value) for kind in Activation)
INFINITY = tl.constexpr(math.inf)
ROOT_HALF = tl.constexpr(math.sqrt(0.5))
# (1 + tanh(v)) / 2 is sigmoid(2 v).
TANH_SLOPE = tl.constexpr(2 * math.sqrt(2 / math.pi))


@triton.jit
def sigmoid(values):
    decay = tl.exp(-tl.abs(values))
    return tl.where(values < 0, decay, 1.0) / (1.0 + decay)


@triton.jit
def capped(values, CAP: tl.constexpr):
    return CAP * (2 * sigmoid(values * (2 / CAP)) - 1)


@triton.jit
def activation(values, LAYER: tl.constexpr):
    if LAYER.limit < INFINITY and LAYER.activation < STEP:
        values = tl.minimum(values, LAYER.limit)
    if LAYER.activation == SILU:
        factor = sigmoid(values * LAYER.alpha)
    elif LAYER.activation == GELU:
        factor = 0.5 + 0.5 * tl.erf(values * ROOT_HALF)
    elif LAYER.activation == GELU_TANH:
        factor = sigmoid(values * TANH_SLOPE * (1 + 0.044715 * values * values))
    elif LAYER.activation == RELU2:
        factor = tl.maximum(values, 0.0)
    elif LAYER.activation == STEP:
        values, factor = tl.minimum(values * sigmoid(values), LAYER.limit), 1.0
    else:
        values, factor = capped(values, LAYER.alpha), sigmoid(values)
    return values * factor


@triton.jit
def multiplier(up, LAYER: tl.constexpr):
    if LAYER.limit < INFINITY and LAYER.activation == SITU:
        up = capped(up, LAYER.limit)
    elif LAYER.limit < INFINITY:
        up = tl.maximum(tl.minimum(up, LAYER.limit), -LAYER.limit)
    if LAYER.beta != 0:
        up += LAYER.beta
    return up


@triton.jit
def gated(gate, up, LAYER: tl.constexpr):
    return activation(gate, LAYER) * multiplier(up, LAYER)


@triton.jit
def neuron_inputs(products, gates, biases, expert, block, rows, LAYER: tl.constexpr):
    """From the bare products of these rows of a block. `gates` points to the pairs' own."""
    if LAYER.gate_on_input:
        products *= tl.load(gates)
    if biases is not None:
        first = whole_block(expert, block, LAYER) * (LAYER.matrices * GROUP)
        products += tl.load(biases + expert * LAYER.bias_floats + first + rows)
    return products


@triton.jit
def down_biases(biases, expert, rows, LAYER: tl.constexpr):
    """The shard with block 0 adds them."""
    first = (expert + 1) * LAYER.bias_floats - LAYER.groups * GROUP
    return tl.load(biases + first + rows, whole_block(expert, 0, LAYER) == 0, 0.0)


@triton.jit
def weighted_outputs(products, gates, biases, expert, rows, LAYER: tl.constexpr):
    """From the bare products of these rows of down. `combine` adds the trellis's biases."""
    if biases is not None and not LAYER.trellis:
        products += down_biases(biases, expert, rows, LAYER)
    if not LAYER.gate_on_input:
        products *= tl.load(gates)
    return products
