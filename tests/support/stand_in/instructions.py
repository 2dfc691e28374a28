"""The PTX instructions that the kernels use, each as a function of `Programs`."""

import operator

import numpy as np

from support.stand_in import accesses, tensor_cores
from support.stand_in.operands import bytes_in, codec

ELEMENTWISE = {
    "abs": np.abs,
    "add": np.add,
    "and": np.bitwise_and,
    "copysign": lambda sign, size: np.copysign(size, sign),
    "ex2": np.exp2,
    "fma": lambda a, b, c: a.astype("f8") * b + c,
    "max": np.fmax,
    "min": np.fmin,
    "neg": np.negative,
    "not": np.invert,
    "or": np.bitwise_or,
    "rcp": np.reciprocal,
    "rem": np.fmod,
    "sqrt": np.sqrt,
    "sub": np.subtract,
    "xor": np.bitwise_xor,
}
# Modifiers that change an elementwise result by no more than its last bits.
HARMLESS = {"rn", "ftz", "approx", "full"}
ROUNDINGS = {"rni": np.rint, "rzi": np.trunc, "rmi": np.floor, "rpi": np.ceil}
# In lockstep, and with every copy done at once, nothing is left to wait for.
WAITS = (
    *("bar.", "fence.", "createpolicy.", "cp.async.commit_group", "cp.async.wait_group"),
    *("wgmma.fence", "wgmma.commit_group", "wgmma.wait_group"),
)
BYTES = np.arange(4, dtype="u4")[:, None, None]


def translate(i):
    """None if it does nothing here. Raises KeyError or ValueError for one that is unknown."""
    if ".".join([i.name, *i.modifiers]).startswith(WAITS):
        return None
    if i.name in ELEMENTWISE and HARMLESS.issuperset(i.modifiers[:-1]):
        return i.computing(ELEMENTWISE[i.name])
    return OTHERS[i.name](i)


def _move(i):
    target, source = i.operands
    if isinstance(source, str) and isinstance(target, str):
        return i.computing(lambda value: value)
    parts = target if isinstance(target, list) else source
    bits = 8 * bytes_in(i.kind) // len(parts)
    if parts is source:
        i.operands, whole = [target, *parts], f"u{bytes_in(i.kind)}"
        return i.computing(
            lambda *values: sum(v.astype(whole) << n * bits for n, v in enumerate(values)),
            *[f"b{bits}"] * len(parts),
        )
    read, writes = i.reader(source, i.kind), [i.writer(part, f"b{bits}") for part in parts]

    def unpack(programs):
        value = read(programs)
        for n, write in enumerate(writes):
            write(programs, value >> n * bits)

    return unpack


def _convert(i):
    *modifiers, to, of = i.modifiers
    if to.endswith("x2"):
        return i.computing(lambda a, b: np.stack(np.broadcast_arrays(b, a), -1), of, of, result=to)
    (rounding,) = [ROUNDINGS[m] for m in modifiers if m not in ("rn", "rna", "ftz")] or [np.asarray]
    if to[0] in "su" and of[0] not in "su":
        limits = np.iinfo(codec(to)[0](np.zeros(1, f"u{bytes_in(to)}")).dtype)

        def saturate(x):
            return np.nan_to_num(rounding(x).astype("f8")).clip(limits.min, limits.max)

        return i.computing(saturate, result=to)
    return i.computing(rounding, result=to)


def _multiply(i):
    if HARMLESS.issuperset(i.modifiers[:-1]):
        return i.computing(np.multiply)
    (half, kind), bits = i.modifiers, 8 * bytes_in(i.kind)
    result = f"{kind[0]}{2 * bits}" if half == "wide" else kind
    wide = np.dtype(f"{'i' if kind[0] == 's' else 'u'}{min(bits // 4, 8)}")
    if half != "lo" and bits == 64:
        raise ValueError("a product of 128 bits")
    product = {
        "lo": np.multiply,
        "wide": lambda a, b: a.astype(wide) * b,
        "hi": lambda a, b: a.astype(wide) * b >> bits,
    }[half]
    if i.name == "mul":
        return i.computing(product, result=result)
    return i.computing(lambda a, b, c: product(a, b) + c, kind, kind, result, result=result)


def _divide(i):
    return i.computing(np.divide if i.kind[0] == "f" else lambda a, b: (a - np.fmod(a, b)) // b)


def _compare(i):
    test, kind = i.modifiers
    if test in ("num", "nan"):
        return i.computing(
            lambda a, b: (np.isnan(a) | np.isnan(b)) ^ (test == "num"), result="pred"
        )
    holds = vars(operator)[test[:2]]
    if "f" not in kind:
        return i.computing(holds, result="pred")
    unordered = test.endswith("u")
    return i.computing(
        lambda a, b: np.where(np.isnan(a) | np.isnan(b), unordered, holds(a, b)), result="pred"
    )


def _shift(i):
    """numpy too shifts every bit out when the count is the width or more."""
    shift = np.left_shift if i.name == "shl" else np.right_shift
    return i.computing(lambda a, n: shift(a, np.minimum(n, 64).astype(a.dtype)), i.kind, "u32")


def _joined(low, high):
    return high.astype("u8") << 32 | low


def _funnel_shift(i):
    shifts = {
        ("l", "wrap"): lambda low, high, n: _joined(low, high) << (n & 31) >> 32,
        ("r", "wrap"): lambda low, high, n: _joined(low, high) >> (n & 31),
    }
    return i.computing(shifts[tuple(i.modifiers[:2])])


def _extract_field(i):
    bits, (start, length) = 8 * bytes_in(i.kind), map(int, i.operands[2:])
    length = min(length, bits - start)
    return i.computing(lambda a, *_: a << bits - start - length >> bits - length)


def _insert_field(i):
    start, length = map(int, i.operands[3:])
    mask = (1 << length) - 1 << start & (1 << 8 * bytes_in(i.kind)) - 1
    return i.computing(lambda field, a, *_: a ^ (a ^ field << start) & mask)


def _permute(i):
    def permute(low, high, selectors):
        nibbles = selectors >> 4 * BYTES
        chosen = (_joined(low, high) >> (nibbles & 7) * 8).astype("u1")
        if (signs := nibbles & 8).any():
            chosen = np.where(signs, (chosen >> 7) * 255, chosen)
        return np.bitwise_or.reduce(chosen << 8 * BYTES)

    (_,) = i.modifiers
    return i.computing(permute)


def _dot2(i):
    first = {("lo", "s32", "u32"): 0, ("hi", "s32", "u32"): 16}[tuple(i.modifiers)]

    def dot(halves, codes, total):
        low, high = codes >> first & 255, codes >> first + 8 & 255
        return total + (halves << 16 >> 16) * low + (halves >> 16) * high

    return i.computing(dot, "s32", "s32", "s32")


def _in_warps(i, function, *kinds):
    """`function` takes arrays [programs, warps, 32]. Every lane must take part."""
    target, *sources = i.operands[:-1]
    reads = [i.reader(*pair) for pair in zip(sources, kinds, strict=True)]
    write = i.writer(target, i.kind)

    def run(programs):
        given = [read(programs) for read in reads]
        shape = max(map(len, given)), programs.threads
        warps = [np.broadcast_to(value, shape).reshape(shape[0], -1, 32) for value in given]
        write(programs, function(*warps).reshape(shape))

    return run


def _shuffle(i):
    lanes = np.arange(32)
    source = {
        ("bfly", "31"): lambda n: lanes ^ n,
        ("idx", "31"): lambda n: n,
        ("up", "0"): lambda n: np.where(lanes >= n, lanes - n, lanes),
    }[i.modifiers[1], i.operands.pop(3)]
    if i.operands[2].isdigit():
        fixed = np.broadcast_to(source(int(i.operands.pop(2))), 32)
        return _in_warps(i, lambda a: a.take(fixed, -1), "b32")
    return _in_warps(i, lambda a, n: np.take_along_axis(a, source(n & 31), -1), "b32", "s32")


def _reduce(i):
    (_, name, kind) = i.modifiers
    return _in_warps(
        i, lambda a: ELEMENTWISE[name].reduce(a, -1, keepdims=True).repeat(32, -1), kind
    )


OTHERS = {
    "mov": _move,
    "cvt": _convert,
    "mul": _multiply,
    "mad": _multiply,
    "div": _divide,
    "setp": _compare,
    "selp": lambda i: i.computing(lambda a, b, p: np.where(p, a, b), i.kind, i.kind, "pred"),
    "shl": _shift,
    "shr": _shift,
    "shf": _funnel_shift,
    "bfe": _extract_field,
    "bfi": _insert_field,
    "popc": lambda i: i.computing(np.bitwise_count, result="u32"),
    "prmt": _permute,
    "dp2a": _dot2,
    "shfl": _shuffle,
    "redux": _reduce,
    "ld": accesses.load,
    "st": accesses.store,
    "atom": accesses.add_atomically,
    "cp": accesses.copy_to_shared,
    "ldmatrix": accesses.move_matrices,
    "stmatrix": accesses.move_matrices,
    "mma": tensor_cores.in_warp,
    "wgmma": tensor_cores.in_warpgroup,
}
