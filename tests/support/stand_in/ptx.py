"""Runs a kernel's PTX: every thread of many programs in lockstep.

A register is an array [programs, threads] of unsigned integers, or of bools. An axis along which
its value does not vary has length 1.
"""

import re

import numpy as np

from support.stand_in.instructions import translate
from support.stand_in.memory import POISON, Fault
from support.stand_in.operands import Instruction, bytes_in

THREADS_AT_ONCE = 1 << 14
LABEL_OR_BRACE = re.compile(r"\s*(?:[{}]|([$\w]+):(?!:))")
STATEMENT = re.compile(r"(?:@(!?)(\S+)\s+)?(\S+)\s*(.*)", re.DOTALL)
OPERAND = re.compile(r"\{([^}]*)\}|([^,{]+)")


class Programs(dict):
    """The registers of programs that have taken the same branches so far."""

    def __init__(self, registers, memory, shared, threads):
        super().__init__(registers)
        self.memory, self.shared, self.threads = memory, shared, threads
        self.shape = len(self["program"]), threads
        self.guard = None  # the threads that run the present instruction, unless all do

    def select(self, rows):
        registers = {name: value[rows] if len(value) > 1 else value for name, value in self.items()}
        return Programs(registers, self.memory, self.shared, self.threads)


class Kernel:
    def __init__(self, ptx):
        text = re.sub(r"//.*|^\s*\.(loc|file)\s.*", "", ptx, flags=re.MULTILINE).partition(
            ".section"
        )[0]
        self.name, head, body = re.search(r"\.entry (\w+)\((.*?)\).*?\{(.*)", text, re.S).groups()
        parameters = re.findall(r"\.param \.(\w+)[^,]*?(\w+)\s*(?:,|$)", head)
        self._parameters = [name for _, name in parameters]
        self.sizes = [bytes_in(kind) for kind, _ in parameters]
        self._code, self._labels = [], {}
        widths = dict(zip(self._parameters, self.sizes, strict=True))
        for statement in body.split(";"):
            while found := LABEL_OR_BRACE.match(statement):
                self._labels[found[1]], statement = len(self._code), statement[found.end() :]
            if declared := re.match(r"\s*\.reg\s+\.(\w+)\s+([^<]*)", statement):
                widths |= dict.fromkeys(re.findall(r"[%\w]+", declared[2]), bytes_in(declared[1]))
            elif (statement := statement.strip()) and not statement.startswith(".pragma"):
                self._add(statement, widths)

    def _add(self, statement, widths):
        negated, guard, opcode, rest = STATEMENT.match(statement).groups()
        operands = [
            vector.split(",") if vector else single
            for vector, single in OPERAND.findall("".join(rest.split()))
        ]
        if opcode.startswith(("bra", "ret")):
            action = operands[0] if operands else "the end"
        else:
            try:
                action = translate(Instruction(opcode, operands, widths))
            except (KeyError, ValueError) as error:
                raise NotImplementedError(f"{self.name}: `{statement}`") from error
        if action:
            self._code.append((guard, bool(negated), action, statement))

    def run(self, memory, values, grid, threads, shared_bytes):
        lanes = np.arange(threads, dtype="u4")[None]
        common = {"%tid.x": lanes, "%laneid": lanes % 32, "%lanemask_eq": 1 << lanes % 32}
        for name, value in zip(self._parameters, values, strict=True):
            common[name] = np.frombuffer(value, f"u{len(value)}")[None]
        for axis, size in zip("xyz", grid, strict=True):
            common[f"%nctaid.{axis}"] = np.full((1, 1), size, "u4")
        # Last first, since nothing promises their order.
        places = np.indices(grid, "u4").reshape(3, -1, 1)[:, ::-1]
        for first in range(0, places.shape[1], THREADS_AT_ONCE // threads):
            x, y, z = places[:, first : first + THREADS_AT_ONCE // threads]
            own = {
                "%ctaid.x": x,
                "%ctaid.y": y,
                "%ctaid.z": z,
                "program": np.arange(len(x))[:, None],
            }
            shared = np.full((len(x), shared_bytes), POISON, np.uint8)
            waiting = [(0, Programs(common | own, memory, shared, threads))]
            with np.errstate(all="ignore"):
                while waiting:
                    waiting += self._run_until_they_part(*waiting.pop())

    def _run_until_they_part(self, at, programs):
        code = self._code
        while at < len(code):
            guard, negated, action, statement = code[at]
            at, programs.guard = at + 1, None
            if guard:
                on = programs[guard] ^ negated
                if not (count := np.count_nonzero(on)):
                    continue
                programs.guard = None if count == on.size else on
            if callable(action):
                try:
                    action(programs)
                except Fault as fault:
                    raise Fault(f"{self.name}: `{statement}`: {fault}") from None
                continue
            target = len(code) if action == "the end" else self._labels[action]
            if programs.guard is None:
                at = target
            elif (on == on[:, :1]).all():
                return [(target, programs.select(on[:, 0])), (at, programs.select(~on[:, 0]))]
            else:
                raise NotImplementedError(f"{self.name}: a program's threads part at `{statement}`")
        return []
