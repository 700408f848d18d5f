"""Turns nodes into calls on strided tensors, with a copy only where a kernel needs one."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from ..._plan.graph import Node
from ..._plan.ops import HostCall, require
from ..._plan.sizes import Dim, Number, Shape, minimum, product
from .program import ALWAYS, FUNCTIONS, Op, Space
from .strides import Buffer, Strided, dense_strides, keeps_order


class Need(enum.IntEnum):
    """What an operation asks of an operand's strides. Each one meets those before it."""

    NOTHING, VECTORS_OR_COLUMNS, VECTORS, CONTIGUOUS = range(4)


class Lowering(NamedTuple):
    emit: Callable[..., Strided]  # takes the builder, the node and its operands, and gives its value
    needs: Callable[[Node], Iterable[Need]]  # for each operand


LOWERINGS: dict[str, Lowering] = {}  # filled by `operations.py`


class Prospects(NamedTuple):
    """What a node's readers will do with it. `needs.py` works out each field."""

    needs: dict[Node, Need]
    tabled: set[Node]
    top_counts: dict[Node, int]
    input_layers: dict[Node, Node]
    joined: dict[Node, Node]
    factorable: list[Node]


@dataclass
class Call:
    op: Op
    operands: Sequence[Strided]
    node: Node | None = None
    argument: int = 0
    size: Number | None = None  # the argument, where that is an expression
    weights: Sequence[Node] = ()
    number: float = 0.0
    label: str = ""
    function: HostCall | None = None
    needed_for: int = ALWAYS


class SectionBuilder:
    """The start, or one step."""

    def __init__(self, scratch: Space, prospects: Prospects) -> None:
        self.scratch, self.prospects = scratch, prospects
        self._places: dict[Node, Strided] = {}  # of the concats that a part has been computed in
        self.tensors: dict[Node, Strided] = {}
        self.calls: list[Call] = []
        self.destinations: dict[Node, tuple[Buffer, Dim]] = {}  # with an offset
        self.key_factors: dict[Node, Strided] = {}  # for each attention that has them
        self.results: dict[Node, list[Strided]] = {}  # of each scan
        self.node: Node | None = None  # what the calls are for; inside loops, the outermost scan

    def for_step(self, slots: dict[Node, Strided]) -> SectionBuilder:
        step = SectionBuilder(Space.STEP, self.prospects)
        step.tensors, step.key_factors = self.tensors | slots, self.key_factors
        return step

    def for_body(self) -> SectionBuilder:
        """Adds its calls to this section. What it computes is not known outside."""
        body = SectionBuilder(self.scratch, self.prospects)
        body.tensors, body.key_factors = dict(self.tensors), dict(self.key_factors)
        body.calls, body.node = self.calls, self.node
        return body

    def fresh(self, shape: Shape) -> Strided:
        return Strided.filling(Buffer(product(shape), self.scratch), shape)

    def result(self, node: Node) -> Strided:
        """Where to compute a node."""
        if node in self.destinations:
            return Strided(*self.destinations[node], node.shape, dense_strides(node.shape))
        if (whole := self.prospects.joined.get(node)) is None:
            return self._places.get(node) or self.fresh(node.shape)
        axis, before = whole["axis"], whole.inputs[: whole.inputs.index(node)]
        self._places[whole] = self.result(whole)
        return self._places[whole].narrowed(axis, sum(x.shape[axis] for x in before), node.shape[axis])

    def emit(self, op: Op, *operands: Strided, argument: int = 0) -> Call:
        self.calls.append(Call(op, operands, self.node, argument))
        return self.calls[-1]

    def copy(self, source: Strided, target: Strided) -> Strided:
        if not source.is_same_as(target):
            self.emit(Op.MAP, target, source, argument=FUNCTIONS.index("none"))
        return target

    def aim(self, node: Node, buffer: Buffer, offset: Dim) -> None:
        """Has a value that must end up here computed here, also through reshapes and stacking."""
        if keeps_order(node):
            self.aim(node.inputs[0], buffer, offset)
        elif node not in self.destinations and node not in self.tensors:
            self.destinations[node] = buffer, offset
            is_stack = node.op == "concat" and product(node.shape[: node["axis"]]) == 1
            for part in node.inputs if is_stack else ():
                self.aim(part, buffer, offset)
                offset += product(part.shape)

    def lower(self, nodes: Iterable[Node]) -> None:
        around = self.node
        for node in nodes:
            self.node = around or node
            if node not in self.tensors:
                require(node.op in LOWERINGS, f"the plan does not list one of its {node.op} nodes")
                value = LOWERINGS[node.op].emit(self, node, *(self.tensors[x] for x in node.reads))
                self.tensors[node] = self._meeting(value, self.prospects.needs.get(node, Need.NOTHING))
        self.node = around

    def _meeting(self, x: Strided, need: Need) -> Strided:
        if need == Need.CONTIGUOUS:
            return x if x.is_contiguous else self.copy(x, self.fresh(x.sizes))
        if need == Need.NOTHING or x.has_dense_vectors:
            return x
        if need == Need.VECTORS_OR_COLUMNS and x.strides[-2:-1] == (1,):
            return x
        # A vector that a broadcast repeats is copied once.
        *leading, width = x.sizes
        distinct = (*(1 if stride == 0 else n for n, stride in zip(leading, x.strides)), width)
        value = x.buffer.value
        if value is not None and value.size == 1 and isinstance(width, int) and not any(x.strides):
            vectors = Strided.filling(
                Buffer(width, Space.CONSTANT, np.full(width, value.item(), "f4")), distinct
            )
        else:
            # An empty broadcast may have no vector to copy.
            sizes = (*map(minimum, leading, distinct), width)
            vectors = self.copy(replace(x, sizes=sizes), replace(self.fresh(distinct), sizes=sizes))
        strides = tuple(0 if n == 1 else stride for n, stride in zip(distinct, vectors.strides))
        return Strided(vectors.buffer, 0, x.sizes, strides)
