"""What the C++ engine is given. `csrc/program/program.h` defines each field; the two must agree."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ..._plan.ops import BINARY, GATES, UNARY
from ..._plan.sizes import REAL_FUNCTIONS

FUNCTIONS = ("none", *UNARY, *BINARY, "where")
EXPRESSIONS: tuple[str, ...] = ("number", "symbol", "add", "mul", "div", "min", "max", "int", "float")
EXPRESSIONS += tuple(f"real {fn}" for fn in REAL_FUNCTIONS)
PRECISIONS = ("float32", "bfloat16", "int8", "bfloat16_dot")
CELLS = tuple(GATES)

HostFunction = Callable[[list[tuple[list[np.ndarray], list[int]]]], list[np.ndarray | None]]


class Space(enum.IntEnum):
    CONSTANT, START, KEPT, STEP, STATE, NEXT, INPUT = range(7)


class Op(enum.IntEnum):
    EXPOSE, CHECK, GUARD, BIND, SIZE, IOTA, MAP, GATHER, SCATTER, REDUCE = range(10)
    CUMULATIVE, SOFTMAX, LAYER_NORM, MATMUL, ENERGY, HOST, LOOP, LOAD, STORE = range(10, 19)
    TOPK, FFT, UNIFORM, LINEAR, TOP_LINEAR, RECURRENT_STEP, RECURRENT_SEQUENCE, CONVOLUTION = range(19, 27)


class Role(enum.IntEnum):
    FEED, SCORES, LOGITS, RANKING, ATTENTION, SCREEN, INPUTS, OUTPUTS, SLOTS = range(9)


ALWAYS = 0xFFFFFFFF


class Operand(NamedTuple):
    buffer: int
    offset: int  # this and the next two are indices of expressions
    sizes: list[int]
    strides: list[int]


class Instruction(NamedTuple):
    op: int
    argument: int
    operands: list[Operand]
    weights: list[int]
    number: float
    needed_for: int  # a bit for each Role
    label: str


class Section(NamedTuple):
    instructions: list[Instruction]
    screened: int = -1


class Program(NamedTuple):
    input_symbols: int
    symbols: int
    vocabulary: int
    expressions: list[tuple[int, int, int]]
    constants: list[np.ndarray]
    buffers: list[tuple[int, int]]
    sections: list[Section]  # the start, the first step and the other steps
    functions: list[HostFunction]
