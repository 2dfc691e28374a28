"""Numbers that the pack, the Triton kernels and cpu_ext/formats.h agree on.

docs/pack-format.md describes the layout in full.
"""

from enum import IntEnum, IntFlag
from math import inf
from typing import NamedTuple

# Weights that share a scale and a rotation. Also the neurons in a block.
GROUP = 128
# A tile is TILE_ROWS rows of one group, interleaved word by word.
TILE_ROWS = 32
# A row's codes are packed CHUNK at a time, into one 32-bit word for each bit.
CHUNK = 32
# A code is cut into digits, highest first, whose widths divide a byte.
DIGITS = {0: (), 1: (1,), 2: (2,), 3: (2, 1), 4: (4,)}
# A scale byte b stands for fp16(b << SCALE_SHIFT) * SCALE_UNIT.
SCALE_SHIFT = 7
SCALE_UNIT = 2.0**-10
LARGEST_SCALE_BYTE = 247

GATE_UP, DOWN = 0, 1

BASE_BITS = (2, 3, 4)
RESIDUAL_BITS = (0, 1, 2, 3)

# The base and residual of a 4-bit source.
EXACT_BITS = (3, 1)
# With a larger scale, a weight would overflow the float16 of a GPU's prefill.
LARGEST_EXACT_SCALE = 2.0**12
# An MXFP4 weight is scale * unit * levels[code], with the codes in rising order. Its base stands
# for the mean of two neighbours in bell-shaped weights.
MXFP4_LEVELS, MXFP4_UNIT = (-12, -8, -6, -4, -3, -2, -1, 0, 1, 2, 3, 4, 6, 8, 12, 12), 0.5
MXFP4_BASE_LEVELS, MXFP4_BASE_UNIT = (-12, -7, -3, -1, 2, 5, 9, 16), 0.375

# The paper's recipe, [projection][base, residual]: ggml's types, and their bytes for a superblock.
GGML_TYPES = (("IQ1_M", "Q2_K"), ("IQ1_M", "Q4_K"))
GGML_BITS = ((1, 2), (1, 4))
GGML_BYTES = ((56, 84), (56, 144))
SUPERBLOCK = 256
CODEBOOK_SHAPE = (2048, 8)


class Activation(IntEnum):
    SILU = 0  # v * sigmoid(alpha * v)
    GELU = 1
    GELU_TANH = 2
    RELU2 = 3


class ActivationSpec(NamedTuple):
    """What a layer's experts compute. The defaults are plain SwiGLU.

    g = min(gate(x), limit), u = clamp(up(x), -limit, limit), y = down(activation(g) * (u + beta)).
    Ungated experts have no gate matrix, and y = down(activation(min(up(x), limit))).
    """

    activation: Activation = Activation.SILU
    gated: bool = True
    limit: float = inf
    alpha: float = 1.0
    beta: float = 0.0
    # The router's gate multiplies x, and not y.
    gate_on_input: bool = False
    # Every projection adds a bias.
    biased: bool = False

    @property
    def input_matrices(self) -> int:
        return 1 + self.gated


class CodeKind(IntEnum):
    NESTED = 0
    INT4 = 1
    MXFP4 = 2
    GGML = 3


class ScaleType(IntEnum):
    BYTE = 0  # of the nested code
    E8M0 = 1
    FLOAT16 = 2
    BFLOAT16 = 3
    FLOAT32 = 4

    @property
    def nbytes(self) -> int:
        return (1, 1, 2, 2, 4)[self]


class Code(NamedTuple):
    """How a layer's bytes stand for weights. Only the nested code is rotated."""

    kind: CodeKind = CodeKind.NESTED
    # Weights that share a scale: 32, 64 or 128.
    span: int = GROUP
    scale_type: ScaleType = ScaleType.BYTE
    # An int4 weight is scale * (code - zero point). Where none is stored, it is 8.
    zero_points: bool = False

    @property
    def scale_bytes(self) -> int:
        """In the scales plane, for one group of one row."""
        if self.kind == CodeKind.GGML:
            return 0
        return GROUP // self.span * (self.scale_type.nbytes + self.zero_points)

    @property
    def splits(self) -> bool:
        """Whether the residual can be read without the base, as Work.FINISH does."""
        return self.kind != CodeKind.MXFP4


SWIGLU = ActivationSpec()
NESTED = Code()
MXFP4 = Code(CodeKind.MXFP4, 32, ScaleType.E8M0)
GGML = Code(CodeKind.GGML)


class Work(IntEnum):
    """What a unit does for one (token, expert) pair."""

    SKIP = 0
    BASE = 1
    FULL = 2
    # Add the residual to the device's base gate/up, then the activation and the precise down.
    FINISH = 3


class TokenFlag(IntFlag):
    """A token with no flag is an ordinary prefill token."""

    FIRST = 1
    DECODE = 2
    PADDING = 4


def groups_in(size: int) -> int:
    return -(-size // GROUP)
