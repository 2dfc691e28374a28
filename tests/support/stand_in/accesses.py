"""PTX's loads and stores. Each must be aligned, and lie wholly in memory that it may use."""

import numpy as np

from support.stand_in.memory import Fault
from support.stand_in.operands import bytes_in


def _require_aligned(addresses, size):
    if np.bitwise_or.reduce(addresses, None) % size:
        raise Fault(f"not aligned to {size} bytes")


def in_shared(programs, addresses, size):
    """Each program's own shared memory, as one array, and the offsets of `addresses` in it."""
    room = programs.shared.shape[1]
    _require_aligned(addresses, size)
    if int(addresses.max()) + size > room:
        raise Fault(f"out of bounds: byte {int(addresses.max()) + size - 1} of {room} shared")
    return programs.shared.reshape(-1), addresses + programs["program"] * room


class Access:
    """Of `size` bytes by each thread. Values are bytes [programs, threads, size]."""

    def __init__(self, i, operand, size, space):
        self._is_global, self._size = {"global": True, "shared": False}[space], size
        self._address = i.address(operand, "u64" if self._is_global else "u32")

    def _reach(self, programs, addresses, on, writes):
        """Views whose rows are such accesses, which threads reach each, and their rows."""
        size = self._size
        if self._is_global:
            addresses = addresses if on is None else addresses[on]
            _require_aligned(addresses, size)
            parts = programs.memory.reach(addresses, size, writes)
        else:
            data, offsets = in_shared(programs, addresses if on is None else addresses * on, size)
            parts = [(data, ..., offsets if on is None else offsets[on])]
        for data, threads, offsets in parts:
            # A program's shared memory need not begin at a multiple of the size.
            yield np.ndarray(len(data) - size + 1, f"V{size}", data, 0, (1,)), threads, offsets

    def read(self, programs, on):
        """Zeros where `on` is false."""
        addresses = self._address(programs)
        if on is not None or not self._is_global:
            shape = programs.shape if on is not None else (programs.shape[0], addresses.shape[1])
            addresses = np.broadcast_to(addresses, shape)
        values = np.zeros(addresses.shape, f"V{self._size}")
        on = None if on is None else np.broadcast_to(on, programs.shape)
        found = values if on is None else values[on]
        if found.size:
            for rows, threads, offsets in self._reach(programs, addresses, on, False):
                found[threads] = rows[offsets]
        if on is not None:
            values[on] = found
        return values[..., None].view("u1")

    def write(self, programs, values):
        addresses = np.broadcast_to(self._address(programs), programs.shape)
        values = np.broadcast_to(values.view(f"V{self._size}")[..., 0], programs.shape)
        if (on := programs.guard) is not None:
            values = values[on := np.broadcast_to(on, programs.shape)]
        for rows, threads, offsets in self._reach(programs, addresses, on, True):
            rows[offsets] = values[threads]


def _space(i):
    (space,) = {"global", "shared", "param"} & {m.partition("::")[0] for m in i.modifiers}
    return space


def _registers(operand):
    return operand if isinstance(operand, list) else [operand]


def load(i):
    if _space(i) == "param":
        i.operands[1] = i.operands[1].strip("[]")
        return i.computing(lambda value: value)
    size, kind = bytes_in(i.kind), i.kind.replace("f", "b")
    writes = [i.writer(register, kind) for register in _registers(i.operands[0])]
    access = Access(i, i.operands[1], size * len(writes), _space(i))

    def run(programs):
        values = access.read(programs, programs.guard).view(f"u{size}")
        for n, write in enumerate(writes):
            write(programs, values[..., n])

    return run


def store(i):
    reads = [i.reader(register, i.kind) for register in _registers(i.operands[1])]
    access = Access(i, i.operands[0], bytes_in(i.kind) * len(reads), _space(i))

    def run(programs):
        values = np.broadcast_arrays(*(read(programs) for read in reads))
        access.write(programs, np.stack(values, -1).view("u1"))

    return run


def add_atomically(i):
    if i.modifiers[0] != "global" or i.modifiers[-2] != "add":
        raise ValueError("only sums in global memory")
    write, size = i.writer(i.operands[0], i.kind), bytes_in(i.kind)
    address, term = i.address(i.operands[1], "u64"), i.reader(i.operands[2], i.kind)

    def run(programs):
        on = True if programs.guard is None else programs.guard
        given = address(programs), term(programs), on
        addresses, terms, on = (np.broadcast_to(value, programs.shape) for value in given)
        _require_aligned(addresses[on], size)
        before = np.zeros_like(terms)
        for thread in zip(*on.nonzero(), strict=True):
            total = programs.memory.at(int(addresses[thread]), size, True).view(terms.dtype)
            before[thread] = total[0]
            total += terms[thread]
        write(programs, before)

    return run


def copy_to_shared(i):
    """Triton copies all the bytes or none, and the rest are zeroed."""
    size, wanted = int(i.operands[2], 0), i.reader(i.operands[:4][-1], "u32")
    target, source = (
        Access(i, i.operands[0], size, "shared"),
        Access(i, i.operands[1], size, "global"),
    )

    def run(programs):
        on = wanted(programs) > 0
        on = on if programs.guard is None else on & programs.guard
        target.write(programs, source.read(programs, None if on.all() else on))

    return run


def move_matrices(i):
    """8 × 8 of 16 bits, one in each register. Lane 8 m + r names row r of matrix m."""
    if i.modifiers[2] != "m8n8":
        raise ValueError("another shape")
    loads = i.name == "ldmatrix"
    registers, operand = i.operands if loads else i.operands[::-1]
    address, count = i.address(operand, "u32"), len(registers)
    moves = [(i.writer if loads else i.reader)(register, "b32") for register in registers]

    def run(programs):
        warps = np.broadcast_to(address(programs), programs.shape).reshape(
            programs.shape[0], -1, 32
        )
        data, rows = in_shared(programs, warps[..., : 8 * count].reshape(len(warps), -1), 16)
        places = rows.reshape(-1, count, 8, 1) // 2 + np.arange(8)
        places = places.swapaxes(2, 3) if "trans" in i.modifiers else places
        for n, move in enumerate(moves):
            pairs = places[:, n].reshape(*programs.shape, 2)
            if loads:
                move(programs, data.view("u2").take(pairs).view("u4")[..., 0])
            else:
                data.view("u2")[pairs] = move(programs)[..., None].view("u2")

    return run
