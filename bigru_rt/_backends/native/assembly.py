"""Numbers the sizes, constants and buffers of a lowered plan, reusing buffers whose values are dead."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import partial, reduce

import numpy as np

from ..._plan.graph import Node, Plan
from ..._plan.ops import require
from ..._plan.sizes import Atom, Dim, Number, Real
from ..._plan.streaming import FramePlan
from ..host_calls import call_for_rows
from .lowering import Lowered, lower, lower_stream
from .program import EXPRESSIONS, HostFunction, Instruction, Op, Operand, Program, Section, Space
from .sections import Call
from .strides import Buffer, Strided


def _overwritable(call: Call, last_use: dict[Buffer, Call]) -> Buffer | None:
    """An operand that an elementwise call can overwrite, which keeps a chain of them in the cache."""
    if call.op != Op.MAP or call.operands[0].buffer.space not in (Space.START, Space.STEP):
        return None
    out, *operands = call.operands
    for buffer in (x.buffer for x in operands):
        in_place = replace(out, buffer=buffer)
        is_aligned = all(x.is_same_as(in_place) for x in operands if x.buffer is buffer)
        if (
            is_aligned
            and last_use[buffer] is call
            and (buffer.size, buffer.space) == (out.buffer.size, out.buffer.space)
        ):
            return buffer
    return None


class _Assembler:
    def __init__(self) -> None:
        self.expressions: dict[tuple[int, int, int], int] = {}
        self.constants: list[np.ndarray] = []
        self.buffers: list[tuple[int, int]] = []
        self.functions: list[HostFunction] = []
        self._sizes: dict[Dim, int] = {}
        self._constant_numbers: dict[int, int] = {}
        self._buffer_numbers: dict[Buffer, int] = {}

    def _expression(self, kind: str, left: int, right: int = 0) -> int:
        return self.expressions.setdefault((EXPRESSIONS.index(kind), left, right), len(self.expressions))

    def _atom(self, atom: Atom) -> int:
        if atom.kind == "symbol":
            return self._expression("symbol", atom.left)
        return self._expression(atom.kind, self.size(atom.left), self.size(atom.right))

    def size(self, dim: Number) -> int:
        if isinstance(dim, Real):
            return self._expression(f"real {dim.fn}", *map(self.size, dim.operands))
        if isinstance(dim, float):
            return self._expression("float", int(np.float64(dim).view(np.int64)))
        if isinstance(dim, int):
            return self._expression("number", dim)
        if dim not in self._sizes:
            add, multiply = partial(self._expression, "add"), partial(self._expression, "mul")
            terms = (reduce(multiply, map(self._atom, atoms), self.size(n)) for atoms, n in dim.terms)
            self._sizes[dim] = reduce(add, terms)
        return self._sizes[dim]

    def _constant(self, value: np.ndarray) -> int:
        if id(value) not in self._constant_numbers:
            self._constant_numbers[id(value)] = len(self.constants)
            self.constants.append(value)
        return self._constant_numbers[id(value)]

    def _weight(self, node: Node) -> int:
        require(node.op == "const", "the native engine needs constant weights")
        return self._constant(node["value"])

    def number(self, buffer: Buffer) -> int:
        if buffer not in self._buffer_numbers:
            self._buffer_numbers[buffer] = len(self.buffers)
            size = self.size(buffer.size) if buffer.value is None else self._constant(buffer.value)
            self.buffers.append((buffer.space, size))
        return self._buffer_numbers[buffer]

    def _operand(self, x: Strided) -> Operand:
        sizes, strides = ([*map(self.size, dims)] for dims in (x.sizes, x.strides))
        return Operand(self.number(x.buffer), self.size(x.offset), sizes, strides)

    def _instruction(self, call: Call) -> Instruction:
        argument = call.argument if call.size is None else self.size(call.size)
        if call.function is not None:
            argument = len(self.functions)
            self.functions.append(partial(call_for_rows, call.function))
        operands, weights = [*map(self._operand, call.operands)], [*map(self._weight, call.weights)]
        return Instruction(call.op, argument, operands, weights, call.number, call.needed_for, call.label)

    def section(self, lowered: Lowered) -> Section:
        calls = lowered.calls
        last_use = {x.buffer: call for call in calls for x in call.operands}
        # What is exposed or screened is read after the last call.
        for call in calls:
            if call is calls[lowered.screened] or (call.op == Op.EXPOSE and call is not calls[0]):
                last_use |= {x.buffer: calls[-1] for x in call.operands}
        free: dict[Dim, list[int]] = defaultdict(list)
        instructions: list[Instruction] = []
        while len(instructions) < len(calls):
            # A loop's turns come back to each of its buffers, so it counts as one call.
            first = calls[len(instructions)]
            unit = calls[len(instructions) :][: 1 + first.argument] if first.op == Op.LOOP else [first]
            used = dict.fromkeys(x.buffer for call in unit for x in call.operands)
            scratch = [buffer for buffer in used if buffer.space in (Space.START, Space.STEP)]
            spent = _overwritable(first, last_use)
            if spent is not None and first.operands[0].buffer not in self._buffer_numbers:
                self._buffer_numbers[first.operands[0].buffer] = self.number(spent)
                scratch.remove(spent)
            for buffer in scratch:
                if buffer not in self._buffer_numbers and free[buffer.size]:
                    self._buffer_numbers[buffer] = free[buffer.size].pop()
            instructions += map(self._instruction, unit)
            for buffer in scratch:
                if any(last_use[buffer] is call for call in unit):
                    free[buffer.size].append(self.number(buffer))
        return Section(instructions, lowered.screened)


def assemble(plan: Plan) -> Program:
    vocabulary = plan.step.logits.shape[0] if plan.step else 0
    if not isinstance(vocabulary, int):
        raise ValueError("the native engine needs a vocabulary of fixed size")
    return _program(lower(plan), plan.input_symbols, plan.symbols, vocabulary)


def assemble_stream(frames: FramePlan) -> Program:
    """For `csrc/session/stream.h`."""
    return _program(lower_stream(frames), 0, 0, 0)


def _program(lowered: list[Lowered], input_symbols: int, symbols: int, vocabulary: int) -> Program:
    assembler = _Assembler()
    start, *steps = lowered
    sections = [assembler.section(start)]
    # The two halves of the state trade places, so each slot must lie at the same offset in both.
    for buffer in start.following:
        assembler.number(buffer)
    sections += map(assembler.section, steps)
    return Program(
        input_symbols,
        symbols,
        vocabulary,
        list(assembler.expressions),
        assembler.constants,
        assembler.buffers,
        sections,
        assembler.functions,
    )
