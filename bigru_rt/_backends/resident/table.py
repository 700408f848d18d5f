"""A program as the words of csrc/cuda/resident/program.h. Each is the value of one of few expressions."""

from __future__ import annotations

import enum
import functools
from collections.abc import Iterable, Sequence
from typing import NamedTuple, Protocol

import numpy as np

from ..._plan.graph import Node
from ..._plan.sizes import Dim, Number, evaluate, evaluate_real
from ..native.program import Space as Native
from ..native.strides import Buffer
from .instructions import Factor, Instruction, Op, Operand, Unsupported
from .lowering import Program
from .shares import Work, aligned

WORDS = 112  # of an instruction
SIZES, COUNT, SHARE = 94, 101, 103  # where these fields begin in it
OPERANDS, OPERAND_WORDS = 7, 12
STEP_STRIDE, ROW_STRIDE, OFFSET = 2, 3, 6  # in an operand. The kernel does not read the last


class Space(enum.IntEnum):
    MAIL, HOST, START, STEP = range(4)


class Stored(NamedTuple):
    """A matrix on the device, with its rows padded to a multiple of four."""

    address: int
    type: int
    item_bytes: int


class Constants(Protocol):
    def address(self, node: Node) -> int: ...

    def matrix(self, node: Node, depth: int) -> Stored: ...


class _Float(NamedTuple):
    number: Number


def _halves(address: int) -> list[int]:
    return [*map(int, np.array([address], np.uint64).view(np.int32))]


def _value(word: Dim | _Float, symbols: Sequence[int]) -> int:
    if not isinstance(word, _Float):
        return evaluate(word, symbols)
    with np.errstate(over="ignore"):
        return int(np.float32(evaluate_real(word.number, symbols)).view(np.int32))


def _values(words: Sequence[Dim | _Float], symbols: tuple[int, ...]) -> np.ndarray:
    return np.array([_value(word, symbols) for word in words], np.int64)


class Table:
    """Its arrays of expressions index `values(symbols)`. It keeps none of the plan's weights."""

    def __init__(self, program: Program, constants: Constants) -> None:
        self.ends: list[int] = np.cumsum([*map(len, program.sections)]).tolist()
        self.token_limit, self.bound_sizes = program.token_limit, program.bound_sizes
        encoder = _Encoder(program, constants)
        self.inputs, self.outputs, self.spaces = encoder.inputs, encoder.outputs, encoder.spaces
        self.works = [encoder.add(instruction) for section in program.sections for instruction in section]
        self.operands, self.buffers, self.steps_ahead = np.array(encoder.operands, np.intp).reshape(-1, 3).T

        numbers: dict[Dim | _Float, int] = {}

        def numbered(words: Iterable[Dim | _Float]) -> np.ndarray:
            return np.array([numbers.setdefault(word, len(numbers)) for word in words], np.intp)

        self.words, self.conditions = numbered(encoder.words), numbered(program.conditions)
        self.buffer_sizes = numbered(encoder.sizes)
        self.output_shapes = [numbered(shape) for _, shape in program.outputs]
        self.values = functools.lru_cache(1024)(functools.partial(_values, [*numbers]))


class _Encoder:
    def __init__(self, program: Program, constants: Constants) -> None:
        self._constants, self._slots = constants, program.slots
        self.words: list[Dim | _Float] = []
        # Of each that is no constant: its first word, its buffer, and whether it lies in the next area.
        self.operands: list[tuple[int, int, bool]] = []
        # Of each buffer. The first has the rows' tokens, and then whether each runs.
        self.spaces: list[Space] = [Space.STEP]
        self.sizes: list[Dim] = [2]
        self._numbers: dict[Buffer, int] = {}
        self._late: set[Buffer] = set()  # they depend on the step's token
        self.inputs = [self._number(buffer, Space.MAIL) for buffer in program.inputs]
        self.outputs = [self._number(buffer, Space.HOST) for buffer, _ in program.outputs]

    def _number(self, buffer: Buffer, space: Space) -> int:
        if buffer not in self._numbers:
            self._numbers[buffer] = len(self.spaces)
            self.spaces.append(space)
            self.sizes.append(buffer.size)
        return self._numbers[buffer]

    def _find(self, buffer: Buffer) -> int:
        if buffer.space == Native.INPUT:
            return 0
        is_of_start = buffer.space in (Native.START, Native.KEPT)
        return self._number(self._slots.get(buffer, buffer), Space.START if is_of_start else Space.STEP)

    def _operand(self, x: Operand) -> None:
        """`layout.py` adds the offset to the address, and fills in the strides of steps and rows."""
        if x.buffer.node is None:
            self.operands.append((len(self.words), self._find(x.buffer), x.buffer.space == Native.NEXT))
        address = _halves(self._constants.address(x.buffer.node) if x.buffer.node else 0)
        self.words += [*address, 0, 0, x.token_stride, x.turn_stride, x.offset, 0, *x.strides]

    def _factor(self, factor: Factor | None) -> tuple[int, int]:
        """Returns the padded length of a row, and its bytes."""
        if factor is None:
            self.words += [0] * 4
            return 0, 0
        stored, depth = self._constants.matrix(factor.node, factor.depth), aligned(factor.depth)
        row_bytes = depth * stored.item_bytes
        self.words += [*_halves(stored.address + factor.first_row * row_bytes), stored.type, factor.depth]
        return depth, row_bytes

    def add(self, instruction: Instruction) -> Work:
        """Returns what is known of its work without a batch."""
        op, bias, end = instruction.op, instruction.bias, len(self.words) + WORDS
        for x in [*instruction.operands, *[None] * OPERANDS][:OPERANDS]:
            if x is None:
                self.words += [0] * OPERAND_WORDS
            else:
                self._operand(x)
        if len({self._constants.matrix(x.node, x.depth).type for x in instruction.factors if x}) > 1:
            raise Unsupported("a cell whose matrices differ in precision")
        depth, row_bytes = map(sum, zip(*map(self._factor, instruction.factors)))
        self.words += _halves(self._constants.address(bias.node) + 4 * bias.first_row if bias else 0)
        self.words += [*instruction.sizes, op.value, int(instruction.function)]
        self.words += [_Float(instruction.number), instruction.count, instruction.split]
        self.words += [0] * (end - len(self.words))
        is_strided = any(x and x.strides[-1] not in (0, 1) for x in instruction.operands[1:])
        task_bytes = (3 if op == Op.GRU else 4) * row_bytes
        return Work(
            op, 0, 0, 0, depth, task_bytes, is_strided, instruction.side_by_side, self._is_early(instruction)
        )

    def _is_early(self, instruction: Instruction) -> bool:
        operands = [x for x in instruction.operands if x]
        if any(x.token_stride or x.buffer.space == Native.INPUT or x.buffer in self._late for x in operands):
            self._late.update(x.buffer for x in instruction.operands[:1] if x)
            return False
        return instruction.op != Op.SAMPLE
