"""Turns the native engine's calls into the resident kernel's instructions.

The calls are taken before their buffers are reused, so each place is written once, as the kernel needs.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..._plan import ops
from ..._plan.graph import Node, Plan
from ..._plan.sizes import Dim, Shape, product
from ..native import lowering as native
from ..native.needs import joined_parts
from ..native.program import CELLS, FUNCTIONS, Role, Space
from ..native.program import Op as Native
from ..native.sections import Call, Need, Prospects
from ..native.strides import Buffer, Strided
from .bound_sizes import BoundSizes
from .instructions import Factor, Instruction, Op, Operand, Unsupported

MOST_INSTRUCTIONS = 72  # they take shared memory, of which a GPU may have only 64 KB
_MOST_ELEMENTS = 2**31 - 1


@dataclass
class Program:
    bound_sizes: BoundSizes
    sections: list[list[Instruction]] = field(
        default_factory=list
    )  # the start, the first step and the others
    inputs: list[Buffer] = field(default_factory=list)
    outputs: list[tuple[Buffer, Shape]] = field(default_factory=list)  # of a forward pass
    slots: dict[Buffer, Buffer] = field(default_factory=dict)  # the slot of which each is the next value
    token_limit: int = 2**24  # the lines of the shortest table that operands read by the token
    conditions: list[Dim] = field(default_factory=list)  # must not be negative


def _walks(sizes: Shape, strides: Sequence[Shape], rank: int) -> list[tuple[Dim, ...]]:
    """The sizes, and then each operand's strides, with axes joined or added until there are `rank`."""
    axes: list[tuple[Dim, ...]] = []
    for size, *steps in zip(sizes, *strides):
        if size != 1:
            joins = bool(axes) and all(outer == size * inner for outer, inner in zip(axes[-1][1:], steps))
            axes.append((axes.pop()[0] * size if joins else size, *steps))
    if len(axes) > rank:
        raise Unsupported(f"an operation over {len(axes)} strided axes")
    return list(zip(*[(1, *[0] * len(strides))] * (rank - len(axes)), *axes))


def _with_axis(x: Strided, axis: int) -> Strided:
    """It gives the same value all along the new axis, which is counted in the result."""
    axis %= len(x.sizes) + 1
    return replace(x.with_axis(axis), strides=(*x.strides[:axis], 0, *x.strides[axis:]))


def _columns(x: Strided, start: Dim, width: Dim) -> Strided:
    return x.narrowed(len(x.sizes) - 1, start, width)


def _is_plain(convolution: Call, windows: Strided) -> bool:
    """Whether it has neither groups nor pooling."""
    return convolution.weights[0].shape[0] == 1 and windows.sizes[3:5] == (1, 1)


class _Section:
    def __init__(self, program: Program, scratch: Space) -> None:
        self.instructions: list[Instruction] = []
        self._program, self._scratch = program, scratch
        self._looked_up: dict[Buffer, Strided] = {}  # the table of which each is the token's line
        self._copies: dict[Buffer, list[tuple[Strided, Strided]]] = {}  # into each: the target and the source

    def _operand(self, x: Strided, strides: Shape) -> Operand:
        if x.buffer.space == Space.CONSTANT and x.buffer.node is None:
            raise Unsupported("a convolution of a constant")
        if (table := self._looked_up.get(x.buffer)) is None:
            return Operand(x.buffer, x.offset, strides)
        return Operand(table.buffer, table.offset + x.offset, strides, token_stride=table.strides[0])

    def emit(self, op: Op, sizes: Shape, *values: Strided | None, **fields: Any) -> Instruction:
        """Each value has the axes of `sizes`. Only a map treats the last like the others."""
        given = [x for x in values if x is not None]
        if op == Op.MAP:
            sizes, *strides = _walks(sizes, [x.strides for x in given], 4)
        else:
            leading, *strides = _walks(sizes[:-1], [x.strides[:-1] for x in given], 3)
            sizes, strides = (*leading, sizes[-1]), [(*own, x.strides[-1]) for own, x in zip(strides, given)]
        made = map(self._operand, given, strides)
        operands = [None if x is None else next(made) for x in values]
        self.instructions.append(Instruction(op, sizes, operands, **fields))
        return self.instructions[-1]

    def copy(self, x: Strided) -> Strided:
        dense = Strided.filling(Buffer(product(x.sizes), self._scratch), x.sizes)
        self.emit(Op.MAP, x.sizes, dense, x)
        return dense

    def add(self, call: Call) -> None:
        match call.op, call.operands:
            case Native.EXPOSE | Native.CHECK | Native.BIND, _:
                pass
            case Native.MAP, [out, *arguments]:
                self.emit(Op.MAP, out.sizes, out, *arguments, function=call.argument)
                if FUNCTIONS[call.argument] == "none":
                    self._copies.setdefault(out.buffer, []).append((out, arguments[0]))
            case Native.SIZE, [out]:
                self.emit(Op.IOTA, (1,), _with_axis(out, 0), number=call.size)
            case Native.IOTA, [out]:
                self.emit(Op.IOTA, out.sizes, out)
            case Native.GUARD, [x]:
                self.emit(Op.GUARD, (1,), None, _with_axis(x, 0))
            case Native.GATHER, [out, table, index]:
                self._gather(out, table, index)
            case Native.SOFTMAX | Native.LAYER_NORM | Native.REDUCE, [out, x]:
                self.emit(Op[call.op.name], x.sizes, out, x, function=call.argument, number=call.number)
            case Native.MATMUL, [out, a, b]:
                turned = replace(b, strides=(*b.strides[:-2], b.strides[-1], b.strides[-2]))
                operands = _with_axis(out, -1), _with_axis(a, -2), _with_axis(turned, -3)
                self.emit(Op.DOT, (*out.sizes, a.sizes[-1]), *operands)
            case Native.ENERGY, [out, keys, query, energy, bias, mask]:
                out, bias, mask = (_with_axis(x, 1) for x in (out, bias, mask))
                shared = _with_axis(query, 0), _with_axis(energy, 0)
                self.emit(Op.ENERGY, keys.sizes, out, keys, *shared, bias, mask, number=call.number)
            case Native.LINEAR, [out, x, addend]:
                self._linear(call, out, x, addend)
            case Native.CONVOLUTION, [out, windows] if _is_plain(call, windows):
                self._convolution(call, out, windows)
            case Native.RECURRENT_STEP, [out, gates, state, *fused]:
                self._cell(call, out, gates, state, fused[0] if fused else None, 0)
            case Native.RECURRENT_SEQUENCE, [out, gates, state] if len(call.weights) == 2:
                self._sequence(call, out, gates, state)
            case _:
                description = call.node.definition.describe(call.node) if call.node else ""
                raise Unsupported(description.partition(":")[0] or call.op.name.lower())

    def _gather(self, out: Strided, table: Strided, index: Strided) -> None:
        lines, is_whole = table.sizes[0], out.buffer.size == out.sizes[-1] and out.buffer.space == Space.STEP
        is_plain = table.buffer.space == Space.CONSTANT and table.has_dense_vectors
        if index.buffer.space == Space.INPUT and is_whole and is_plain and isinstance(lines, int):
            # Its readers find the token's line for themselves, which spares a hand-over.
            self._looked_up[out.buffer] = table
            self._program.token_limit = min(self._program.token_limit, lines)
            return
        line = replace(table, strides=(*[0] * (len(out.sizes) - 1), table.strides[1]))
        _turn(self.emit(Op.GATHER, out.sizes, out, line, index, count=lines), 1, table.strides[0])

    def _parts(self, x: Strided) -> tuple[tuple[Strided, ...], int]:
        """Where a layer finds its input soonest: if two copies make it, at their sources."""
        match self._copies.get(x.buffer):
            case [(head, first), (tail, second)] if head.sizes and isinstance(split := head.sizes[-1], int):
                front, back = _columns(x, 0, split), _columns(x, split, x.sizes[-1] - split)
                if split and head.is_same_as(front) and tail.is_same_as(back):
                    return (first, second), split
        return (x,), 0

    def without_unread(self) -> list[Instruction]:
        read = {x.buffer for each in self.instructions for x in each.operands[1:] if x}
        unread = {x for x in self._copies if x.space == self._scratch and x not in read}
        return [
            each
            for each in self.instructions
            if each.op != Op.MAP or not (out := each.operands[0]) or out.buffer not in unread
        ]

    def _linear(self, call: Call, out: Strided, x: Strided, addend: Strided) -> None:
        activation, factor = ops.ACTIVATIONS.index(FUNCTIONS[call.argument]), _factor(call.weights[0], x)
        parts, split = self._parts(x)
        operands = out, addend, None, None, None, *parts
        self.emit(Op.LINEAR, out.sizes, *operands, function=activation, factors=(None, factor), split=split)

    def _convolution(self, call: Call, out: Strided, windows: Strided) -> None:
        shape = (*out.sizes[:-1], product(windows.sizes[3:]))
        x = windows.reshaped(shape) or Strided.filling(self.copy(windows).buffer, shape)
        bias = Buffer(out.sizes[-1], Space.CONSTANT, node=call.weights[1])
        self._linear(call, out, x, Strided(bias, 0, out.sizes, (0, 0, 0, 1)))

    def _cell(
        self, call: Call, out: Strided, gates: Strided, state: Strided, x: Strided | None, way: int
    ) -> Instruction:
        """One direction of a step. The state is each direction's hidden vector, then each one's memory."""
        cell, (weight, bias, *more) = CELLS[call.argument], call.weights
        *directions, rows, width = ops.concrete(weight.shape, ())
        ways = math.prod(directions)
        units = rows // ops.GATES[cell]
        hidden = carried = _columns(state, way * width, width)
        memory = None
        if cell == "lstm":
            memory = _columns(out, (ways + way) * units, units)
            carried = _columns(state, ways * width + way * units, units)
        out = _columns(out, way * units, units)
        parts, split = self._parts(x) if x else ((), 0)
        return self.emit(
            {"gru": Op.GRU, "lstm": Op.LSTM}.get(cell, Op.LINEAR),
            out.sizes,
            *(out, _columns(gates, way * rows, rows), memory, carried, hidden, *parts),
            split=split,
            function=ops.ACTIVATIONS.index(cell) if cell in ops.ACTIVATIONS else 0,
            factors=(Factor(weight, width, way * rows), x and _factor(more[0], x)),
            bias=Factor(bias, 1, way * rows),
            side_by_side=ways,
        )

    def _sequence(self, call: Call, out: Strided, gates: Strided, state: Strided) -> None:
        length = out.sizes[-2]
        for way in range(ops.concrete(call.weights[0].shape, ())[0]):
            first_out, first_gates = (x.selected(-2, way * (length - 1)) for x in (out, gates))
            instruction = self._cell(call, first_out, first_gates, state, None, way)
            instruction.count = length
            for place, x in ((0, out), (1, gates), (2, out)):
                _turn(instruction, place, (1 - 2 * way) * x.strides[-2])


def _factor(weight: Node, x: Strided) -> Factor:
    return Factor(weight, ops.concrete(x.sizes[-1:], ())[0])


def _turn(instruction: Instruction, place: int, stride: Dim) -> None:
    if operand := instruction.operands[place]:
        instruction.operands[place] = operand._replace(turn_stride=stride)


def _exposed(calls: Sequence[Call], role: Role) -> Sequence[Strided]:
    return next(call.operands for call in calls if call.op == Native.EXPOSE and call.argument == role)


def lower(plan: Plan, ranks_only: bool = False) -> Program:
    """With `ranks_only`, the sampler gets logits that may be off by a constant. Raises Unsupported."""
    for shape in (ops.concrete(node.shape, ()) for node in plan.nodes if node.op == "const"):
        if not 0 < math.prod(shape) <= _MOST_ELEMENTS:
            raise Unsupported(f"a constant of shape {list(shape)}")
    needs = {node.inputs[0]: Need.VECTORS for node in plan.nodes if node.op == "convolution"}
    start, *steps = native.lower(plan, Prospects(needs, set(), {}, {}, joined_parts(plan), []))
    program = Program(BoundSizes(plan))
    program.inputs = [x.buffer for x in _exposed(start.calls, Role.INPUTS)]
    program.slots = dict(zip(start.following, (x.buffer for x in _exposed(start.calls, Role.SLOTS))))
    program.conditions = [*dict.fromkeys(size for node in plan.nodes for size in ops.conditions(node))]

    section = _Section(program, Space.START)
    for call in start.calls:
        section.add(call)
    program.outputs = [(section.copy(x).buffer, x.sizes) for x in _exposed(start.calls, Role.OUTPUTS)]
    program.sections.append(section.without_unread())

    role = Role.RANKING if ranks_only else Role.LOGITS
    for step in steps:
        section = _Section(program, Space.STEP)
        for call in step.calls:
            if call.needed_for & (1 << Role.FEED | 1 << role):
                section.add(call)
        for logits in _exposed(step.calls, role) if step.calls else ():
            section.emit(Op.SAMPLE, logits.sizes, None, logits)
        program.sections.append(section.without_unread())
    if sum(map(len, program.sections)) > MOST_INSTRUCTIONS:
        raise Unsupported(f"more than {MOST_INSTRUCTIONS} operations")
    return program
