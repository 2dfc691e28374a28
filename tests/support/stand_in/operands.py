"""PTX's types, and reading and writing an instruction's operands as them."""

import re
from functools import cache

import numpy as np

from support.stand_in.memory import POISON


@cache
def bytes_in(kind):
    """0 for a predicate."""
    if kind == "pred":
        return 0
    return 4 if kind.endswith("x2") else int(re.fullmatch(r"(?:[busf]|bf|tf)(\d+)", kind)[1]) // 8


@cache
def _unsigned(size):
    return np.dtype(f"u{size}" if size else bool)


def _round_to_bfloat16(values):
    bits = values.astype("f4").view("u4")
    return np.where(np.isnan(values), 0x7FFF, bits + 0x7FFF + (bits >> 16 & 1) >> 16).astype("u2")


@cache
def codec(kind):
    """Functions from a register's bits to numbers, and back. A pair is a last axis of 2."""
    if kind.endswith("x2"):
        decode, encode = codec(kind[:-2])
        return (
            lambda bits: decode(bits[..., None].view("u2")),
            lambda values: np.ascontiguousarray(encode(values)).view("u4")[..., 0],
        )
    if kind == "bf16":
        return lambda bits: (bits.astype("u4") << 16).view("f4"), _round_to_bfloat16
    if kind == "tf32":  # the low bits are ignored, and `cvt.rna` rounds ties away from 0
        return lambda bits: (bits & 0xFFFFE000).view(
            "f4"
        ), lambda x: x.view("u4") + 0x1000 & 0xFFFFE000
    raw = _unsigned(size := bytes_in(kind))
    dtype = np.dtype({"s": f"i{size}", "f": f"f{size}"}.get(kind[0], raw))
    return lambda bits: bits.view(dtype), lambda values: values.astype(dtype, copy=False).view(raw)


class Instruction:
    def __init__(self, opcode, operands, widths):
        self.name, *self.modifiers = opcode.split(".")
        self.kind, self.operands, self._widths = opcode.rpartition(".")[2], operands, widths

    def _width(self, register):
        if re.match(r"%(n?ctaid|tid|lane)", register):
            return 4
        return self._widths.get(register, self._widths.get(register.rstrip("0123456789")))

    def reader(self, operand, kind):
        decode, raw = codec(kind)[0], _unsigned(bytes_in(kind))
        if (width := self._width(operand)) is None:
            literal = re.sub(r"^0[fd]", "0x", operand.replace("global_smem", "0").rstrip("U"))
            constant = decode(np.full((1, 1), int(literal, 0) % 2**64, "u8").astype(raw))
            return lambda programs: constant
        unwritten = np.full((1, 8), POISON, "u1").view("u8").astype(raw)
        if width == bytes_in(kind):
            return lambda programs: decode(programs.get(operand, unwritten))
        return lambda programs: decode(programs.get(operand, unwritten).astype(raw))

    def writer(self, register, kind):
        if register == "_":
            return lambda programs, values: None
        (decode, encode), width = codec(kind), self._width(register)
        raw = _unsigned(width)
        old = self.reader(register, f"b{8 * width}" if width else "pred")

        def write(programs, values):
            bits = encode(values)
            if bits.dtype != raw:
                bits = (decode(bits) if kind[0] == "s" else bits).astype(raw)
            if programs.guard is not None:
                bits = np.where(programs.guard, bits, old(programs))
            programs[register] = bits

        return write

    def address(self, operand, kind):
        base, _, offset = operand.strip("[]").partition("+")
        read, add = self.reader(base, kind), self.reader(offset or "0", kind)
        return read if offset in ("", "0") else lambda programs: read(programs) + add(programs)

    def computing(self, function, *kinds, result=None):
        """The first operand becomes `function` of the others. Unless `kinds` and `result` say
        otherwise, all have the instruction's own type."""
        target, *sources = self.operands
        kinds = kinds or [self.kind] * len(sources)
        reads = [self.reader(*pair) for pair in zip(sources, kinds, strict=True)]
        write = self.writer(target, result or self.kind)
        return lambda programs: write(programs, function(*[read(programs) for read in reads]))
