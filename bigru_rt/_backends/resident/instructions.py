"""The instructions of csrc/cuda/resident/program.h, with expressions for sizes."""

from __future__ import annotations

import enum
from dataclasses import dataclass
from typing import NamedTuple

from ..._plan.graph import Node
from ..._plan.sizes import Dim, Number, Shape
from ..native.strides import Buffer


class Unsupported(Exception):
    """It names what the kernel lacks."""


class Op(enum.IntEnum):
    LINEAR, GRU, LSTM, SAMPLE, MAP, IOTA, GATHER, GUARD, SOFTMAX, LAYER_NORM, REDUCE, DOT, ENERGY = range(13)

    @property
    def is_layer(self) -> bool:
        return self < Op.SAMPLE

    @property
    def is_elementwise(self) -> bool:
        return Op.SAMPLE < self < Op.SOFTMAX


class Operand(NamedTuple):
    buffer: Buffer
    offset: Dim
    strides: Shape  # four
    turn_stride: Dim = 0
    token_stride: Dim = 0


class Factor(NamedTuple):
    """A constant as a matrix whose rows are `depth` long, from `first_row` on."""

    node: Node
    depth: int
    first_row: int = 0


@dataclass
class Instruction:
    op: Op
    sizes: Shape  # four
    operands: list[Operand | None]
    function: int = 0
    number: Number = 0
    count: Dim = 1
    factors: tuple[Factor | None, Factor | None] = (None, None)
    bias: Factor | None = None  # with a depth of 1
    split: int = 0  # where a layer's input goes on in its last operand
    side_by_side: int = 1  # it is one of so many that can run at once, such as a sequence's directions
