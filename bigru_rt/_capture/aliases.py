"""Which node each tensor holds, through views and in-place writes."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._plan import build, ops
from .._plan.graph import Node
from .._plan.interning import signature
from .._plan.simplify import without_concats
from .._plan.sizes import Dim, product
from .trace import Trace, Unsupported

FLOAT32_EXACT = 2**24


def to_array(tensor: Tensor) -> np.ndarray:
    """A tensor as the plan holds it: float32, a complex number as a last axis of 2."""
    tensor = tensor.detach().cpu()
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).float().numpy()


def unsupported(reason: str, shape: tuple[Dim, ...]) -> Node:
    return Node("unsupported", (), shape, {"reason": reason})


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr()


class Write(NamedTuple):
    before: Node
    lens: Node
    value: Node


@dataclass(eq=False)
class Cell:
    """One storage. A write replaces its node."""

    node: Node
    phase: int | None  # of the last write; None for what the model had before it ran
    writable: bool = True
    writes: list[Write] = field(default_factory=list)  # in that phase


@dataclass(frozen=True, eq=False)
class Alias:
    """A tensor: views and reshapes (`lens`) of a `hole`, which stands for its cell's node."""

    cell: Cell
    lens: Node


def _through(lens: Node, whole: Node) -> Node:
    return whole if lens.op == "hole" else ops.rebuild(lens, [_through(lens.inputs[0], whole)])


def _written(lens: Node, whole: Node, value: Node) -> Node:
    if lens.op == "hole":
        return value
    parent = lens.inputs[0]
    if lens.op == "reshape":
        return _written(parent, whole, ops.reshape(value, parent.shape))
    if lens.op != "view":
        raise Unsupported("a write through an unusual view")
    return _written(parent, whole, _overlay(_through(parent, whole), lens, value))


def _overlay(base: Node, view: Node, value: Node) -> Node:
    """`base`, with `value` in the part that `view` shows."""
    moving = {axis: k for k, (axis, _) in enumerate(view["axes"]) if axis >= 0}
    is_box = len(moving) == sum(n != 1 for n in view.shape) and all(s in (0, 1) for _, s in view["axes"])
    if not is_box:
        places = ops.rebuild(view, [ops.reshape(ops.iota(product(base.shape)), base.shape)])
        return build.put(base, places, value)

    def splice(outer: Node, axis: int) -> Node:
        if axis == outer.rank:
            return block
        start, length = view["start"][axis], block.shape[axis]
        middle = splice(build.narrow(outer, axis, start, length), axis + 1)
        after = build.narrow(outer, axis, start + length, outer.shape[axis] - start - length)
        return build.concat([build.narrow(outer, axis, 0, start), middle, after], axis)

    block = build.arrange(value, [moving.get(axis) for axis in range(base.rank)])
    return splice(base, 0)


class Aliases:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._by_identity: dict[int, Alias] = {}
        self._by_layout: dict[Hashable, Alias] = {}  # for wrappers that torch makes unseen, such as Variable
        self._cells: dict[int, Cell] = {}
        self._alive: list[Tensor] = []  # so that no address is used twice
        self._carried: dict[tuple[Alias | Cell, Node, int], Node] = {}

    @staticmethod
    def _layout(tensor: Tensor) -> Hashable:
        return tensor.data_ptr(), tensor.shape, tensor.stride(), tensor.dtype

    def knows(self, tensor: Tensor) -> bool:
        return id(tensor) in self._by_identity or self._layout(tensor) in self._by_layout

    def bind(self, tensor: Tensor, alias: Alias) -> Alias:
        self._alive += [tensor, tensor.detach()]
        self._by_identity[id(tensor)] = self._by_layout[self._layout(tensor)] = alias
        if tensor.numel():
            self._cells.setdefault(storage_of(tensor), alias.cell)
        return alias

    def define(self, tensor: Tensor, node: Node, existing: bool = False) -> Alias:
        """A tensor with contents of its own."""
        cell = Cell(node, None if existing else self._trace.phase)
        shared = self._cells.get(storage_of(tensor))
        if shared is not None:
            shared.writable = cell.writable = False
        return self.bind(tensor, Alias(cell, Node("hole", (), node.shape)))

    def of(self, tensor: Tensor) -> Alias:
        alias = self._by_identity.get(id(tensor)) or self._by_layout.get(self._layout(tensor))
        if alias is not None:
            return alias
        shared, array = self._cells.get(storage_of(tensor)), to_array(tensor)
        if shared is not None and shared.phase is not None:
            node = unsupported("a view that was made outside PyTorch's Python API", array.shape)
        elif not tensor.is_floating_point() and np.abs(array).max(initial=0) >= FLOAT32_EXACT:
            node = unsupported("integers too large for float32", array.shape)
        else:
            node = ops.const(array if isinstance(tensor, nn.Parameter) else array.copy())
        return self.define(tensor, node, existing=True)

    def shows(self, value: object, cell: Cell, lens: Node) -> bool:
        """Whether the value is a tensor that shows just this part of the cell."""
        alias = self._by_identity.get(id(value))
        if alias is None or alias.cell is not cell:
            return False
        return (signature(alias.lens), alias.lens.inputs) == (signature(lens), lens.inputs)

    def _entering(self, key: Alias | Cell, cell: Cell, node: Node) -> Node:
        phase = self._trace.phase
        if cell.phase is None or cell.phase == phase:
            return node
        if (key, cell.node, phase) not in self._carried:
            core = build.squeeze(node)
            carry = Node("carry", (core,), core.shape, {"phase": phase})
            self._carried[key, cell.node, phase] = build.reshape(carry, node.shape)
        return self._carried[key, cell.node, phase]

    def read(self, tensor: Tensor) -> Node:
        alias = self.of(tensor)
        return self._entering(alias, alias.cell, without_concats(_through(alias.lens, alias.cell.node)))

    def write(self, tensor: Tensor, value: Node, part: Node | None = None) -> None:
        """Writes all of a tensor, or the part of its cell that another lens shows."""
        alias = self.of(tensor)
        cell, lens = alias.cell, alias.lens if part is None else part
        if not cell.writable:
            raise Unsupported("a write to memory that an unknown operation shares")
        whole = self._entering(cell, cell, cell.node)
        value = build.expand(value, lens.shape)
        cell.writes = [*cell.writes * (cell.phase == self._trace.phase), Write(whole, lens, value)]
        rolled = self._filled_by_loop(cell.writes)
        cell.node, cell.phase = rolled or _written(lens, whole, value), self._trace.phase

    def _filled_by_loop(self, writes: list[Write]) -> Node | None:
        """A cell's contents, if its last writes were a loop that filled it one position at a time."""
        trace = self._trace
        for count in sorted((n for n in trace.loops.lengths if n <= len(writes)), reverse=True):
            run = writes[-count:]
            if not all(each.lens.op == "view" and each.lens.inputs[0].op == "hole" for each in run):
                continue
            places = trace.loops.stacked([each.lens for each in run])
            values = places and trace.loops.stacked(
                [trace.interned(build.squeeze(each.value)) for each in run]
            )
            if places is None or values is None or places["axes"][0] == ops.BROADCAST:
                continue
            values = build.reshape(values, places.shape)
            if places["axes"][0][1] < 0:
                places, values = (
                    build.narrow(x, 0, x.shape[0] - 1, x.shape[0], -1) for x in (places, values)
                )
            return _written(places, run[0].before, values)
        return None
