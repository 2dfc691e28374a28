"""PTX's matrix products, summed in float32.

A register of a warp is a fragment of 8 rows. Lanes 4 r to 4 r + 3 hold row r, in order.
"""

import numpy as np

from support.stand_in.accesses import in_shared
from support.stand_in.operands import bytes_in, codec

REGISTER_KINDS = {"f16": "f16x2", "bf16": "bf16x2", "tf32": "tf32"}
SWIZZLE_BYTES = np.array([0, 128, 64, 32])


def _fragments(i, registers, kind):
    reads = [i.reader(register, REGISTER_KINDS[kind]) for register in registers]

    def read_all(programs):
        for read in reads:
            values = read(programs).astype("f4")
            values = np.broadcast_to(values, programs.shape + values.shape[2:])
            yield values.reshape(programs.shape[0] * programs.threads // 32, 8, -1)

    return read_all


def _left(i, kind):
    """[warps, 16, k]"""
    read = _fragments(i, i.operands[1], kind)

    def left(programs):
        a, b, c, d = read(programs)
        return np.concatenate([np.concatenate([a, c], 2), np.concatenate([b, d], 2)], 1)

    return left


def _accumulator(i, sums):
    """For each 8 columns, four registers: two columns of the upper rows, then of the lower."""
    reads = [i.reader(register, "f32") for register in sums]
    writes = [i.writer(register, "f32") for register in i.operands[0]]

    def accumulate(programs, product, keeps=None):
        parts = product.reshape(len(product), 2, 8, -1, 4, 2).transpose(3, 1, 5, 0, 2, 4)
        before = [read(programs) for read in reads]
        for write, part, old in zip(
            writes, parts.reshape(-1, *programs.shape), before, strict=True
        ):
            write(programs, part + (old if keeps is None else np.where(keeps, old, 0)))

    return accumulate


def in_warp(i):
    kind = {"m16n8k16.row.col.f32.f16.f16.f32": "f16", "m16n8k8.row.col.f32.tf32.tf32.f32": "tf32"}[
        ".".join(i.modifiers[2:])
    ]
    left, right = _left(i, kind), _fragments(i, i.operands[2], kind)
    accumulate = _accumulator(i, i.operands[3])
    return lambda programs: accumulate(
        programs, left(programs) @ np.concatenate(list(right(programs)), 2).swapaxes(1, 2)
    )


def _described(i, operand, rows, transposed):
    """[warps, rows, k] from swizzled shared memory. `rows` is [warps or 1, rows]."""
    read, size = i.reader(operand, "s64"), bytes_in(i.kind)

    def matrix(programs):
        descriptor = np.broadcast_to(read(programs), programs.shape)[:, ::32, None, None]
        start, leading, stride = ((descriptor >> bit & 0x3FFF) << 4 for bit in (0, 16, 32))
        width, warps = SWIZZLE_BYTES[descriptor >> 62 & 3], np.arange(descriptor.shape[1])
        if not width.all():
            raise NotImplementedError("wgmma with no swizzle")
        # In pieces of 16 bytes, along lines that are rows, or if it is transposed, columns.
        own = rows[warps % len(rows)]
        line, byte = own[..., None], np.array([0, 16])
        if transposed:
            line, byte = np.arange(16)[:, None], own[:, None, ::8] * size
        places = start + line // 8 * stride + line % 8 * width
        places = places + byte // width * leading + byte % width
        places ^= (places >> 7) % (width >> 4) << 4
        data, offsets = in_shared(programs, places.reshape(len(places), -1), 16)
        pieces = np.ndarray(len(data) - 15, "V16", data, 0, (1,))[offsets]
        values = codec(i.kind)[0](pieces.view(f"u{size}")).astype("f4")
        values = values.reshape(len(places) * len(warps), places.shape[2], -1)
        return values.swapaxes(1, 2) if transposed else values

    return matrix


def in_warpgroup(i):
    sums, a, b, keeps, *options = i.operands
    if i.modifiers[-3] != "f32" or options[:2] != ["1", "1"]:
        raise ValueError("negated, or summed in 16 bits")
    *_, turns_a, turns_b = (option == "1" for option in ["0", "0", *options[2:]])
    if isinstance(a, list):
        left = _left(i, i.kind)
    else:
        left = _described(i, a, np.arange(64).reshape(4, 16), turns_a)
    right = _described(i, b, np.arange(2 * len(sums))[None], turns_b)
    accumulate, keeps = _accumulator(i, sums), i.reader(keeps, "pred")
    return lambda programs: accumulate(
        programs, left(programs) @ right(programs).swapaxes(1, 2), keeps(programs)
    )
