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

# The formats with a row for each neuron store a row as up to MAX_DEPTH planes of so many bits.
PLANE_BITS, MAX_DEPTH = 2, 3
# The rows of a block that have a plane are a multiple of this.
COVER_STEP = 16
# A weight is its row's scale times the sum of TRELLIS_LEVELS[plane][digit + 4 * next digit].
# They were fitted to Gaussian weights of TRELLIS_SPREAD, and any sum of them fits 7 bits.
TRELLIS_LEVELS = (
    (-15, 42, 0, 18, -42, 15, -18, 0, 27, -27, 9, -9, 6, -6, 27, -27),
    (6, -8, 0, -4, -4, 4, 10, 2, -9, -2, 4, 9, 1, 16, -6, -16),
    (-3, -1, 3, 1, 0, 5, 2, -2, -1, -3, 0, 2, 2, 1, -2, 0),
)
# The root mean square of a row's weights over their scale.
TRELLIS_SPREAD, FOUR_BIT_SPREAD = 18.75, 2.875
# The squared error of a row at depth 0, 1 and so on, as a share of its own square.
TRELLIS_ERRORS, FOUR_BIT_ERRORS = (1, 0.093, 0.0096, 0.001), (1, 0.14, 0, 0)


class RowLevels(NamedTuple):
    """A 4-bit weight is scale * (level - middle) / 2. A stored zero point is half of a middle."""

    base: tuple[int, ...]  # by the code's top two bits
    whole: tuple[int, ...]
    middle: int


INT4_ROW_LEVELS = RowLevels((4, 12, 18, 26), tuple(range(0, 32, 2)), 16)
MXFP4_ROW_LEVELS = RowLevels(
    (5, 11, 14, 20), (0, 4, 6, 8, 9, 10, 11, 12, 13, 14, 15, 16, 18, 20, 24, 24), 12
)
# NVFP4 has those levels too. A block ends its scales with so many bytes for each matrix: a float32
# that multiplies them all, one that divides them, and zeros that keep the next block aligned.
GLOBAL_SCALE_BYTES = 64


class Activation(IntEnum):
    SILU = 0  # v * sigmoid(alpha * v)
    GELU = 1
    GELU_TANH = 2
    RELU2 = 3
    # These two apply the limit in their own way, and have no ungated form.
    STEP = 4  # min(silu(gate), limit) * u
    SITU = 5  # cap(gate, alpha) * sigmoid(gate) * cap(up, limit); cap(v, c) = c * tanh(v / c)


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


class FormatKind(IntEnum):
    """The rows of cpu_ext/descriptors.h."""

    NESTED = 0
    INT4 = 1
    MXFP4 = 2
    GGML = 3
    TRELLIS = 4
    INT4_ROWS = 5
    MXFP4_ROWS = 6
    NVFP4_ROWS = 7


class ScaleType(IntEnum):
    BYTE = 0  # of the nested format; and with no SCALE_UNIT, of NVFP4
    E8M0 = 1
    FLOAT16 = 2
    BFLOAT16 = 3
    FLOAT32 = 4

    @property
    def nbytes(self) -> int:
        return (1, 1, 2, 2, 4)[self]


class CpuDescriptor(NamedTuple):
    """A weight format, as the CPU's kernels are told of it."""

    kind: FormatKind
    span: int
    scale_type: ScaleType
    zero_points: bool


class GpuDescriptor(NamedTuple):
    """A weight format, as the Triton kernels are told of it: a weight is scale * unit * level."""

    # Activations are rotated first.
    rotated: bool = False
    # The planes hold ggml's superblocks, and not tiles. Nothing below counts then.
    superblocks: bool = False
    unit: float = 1.0
    # A level is the code's distance from the middle of the grid,
    centred: bool = False
    # or from this code of four bits, unless zero points are stored,
    zero: int = 0
    # or it is looked up: by a code of four bits, or by a base of three.
    levels: tuple[int, ...] = ()
    base_levels: tuple[int, ...] = ()
    base_unit: float = 1.0
    # Tensor cores take tiles' scales times this, so that the largest weight fits float16.
    headroom: float = 0.5
    # With a row for each neuron: each plane's levels, of which `zero` stands for 0.
    row_levels: tuple[tuple[int, ...], ...] = ()
    # Those planes add up, and a row is rotated as a whole and has one scale.
    trellis: bool = False


SWIGLU = ActivationSpec()


class Work(IntEnum):
    """What a unit does for one (token, expert) pair."""

    SKIP = 0
    BASE = 1
    # Every plane; or if the pair has a price, those rows of them that are worth it.
    FULL = 2
    # Add the residual to the device's base gate/up, then the activation and the precise down.
    FINISH = 3


class TokenFlag(IntFlag):
    """A token with no flag is an ordinary prefill token."""

    # Reads every plane at full width.
    FIRST = 1
    DECODE = 2
    PADDING = 4
    # When it decodes, its shares count as if divided by FAST_DISCOUNT.
    FAST = 8


FAST_DISCOUNT = 2
# The flag that all tokens of a request get at each level of quality.
LEVELS = {"best": TokenFlag.FIRST.value, "balanced": 0, "fast": TokenFlag.FAST.value}
USUAL_LEVEL = "balanced"


def groups_in(size: int) -> int:
    return -(-size // GROUP)
