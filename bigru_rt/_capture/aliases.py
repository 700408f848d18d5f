"""Which node each tensor holds, through views and in-place writes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._plan import build, ops
from .._plan.graph import Node
from .._plan.interning import signature
from .._plan.simplify import extent, without_concats
from .._plan.sizes import Dim, at_least, product
from .arguments import fits_float32, to_array
from .exactness import TOO_LARGE
from .trace import Trace, Unsupported


def unsupported(reason: str, shape: tuple[Dim, ...]) -> Node:
    return Node("unsupported", (), shape, {"reason": reason})


def storage_of(tensor: Tensor) -> int:
    return tensor.untyped_storage().data_ptr() if tensor.layout == torch.strided else id(tensor)


class Write(NamedTuple):
    before: Node
    lens: Node
    value: Node


class Growth(NamedTuple):
    """A tensor that a loop has made by `x = cat([x, item])`."""

    first: Node
    items: tuple[Node, ...]
    axis: int
    site: Hashable  # of the `cat`


@dataclass(eq=False)
class Cell:
    """One storage. A write replaces its node."""

    node: Node
    phase: int | None  # of the last write; None for what the model had before it ran
    writable: bool = True
    writes: list[Write] = field(default_factory=list)  # in that phase
    is_rolled: bool = False  # a loop has filled it
    readers: set[Hashable] = field(default_factory=set)  # the places in that loop that read it
    growth: Growth | None = None
    known_loops: int = 0  # how many there were when it was last tried for rolling


@dataclass(frozen=True, eq=False)
class Alias:
    """A tensor: views, reshapes and gathers (`lens`) of a `hole`, which stands for its cell's node."""

    cell: Cell
    lens: Node


def _through(lens: Node, whole: Node) -> Node:
    if lens.op == "hole":
        return whole
    return ops.rebuild(lens, [_through(lens.inputs[0], whole), *lens.inputs[1:]])


def is_lens(node: Node) -> bool:
    return node.op == "hole" or (node.op in ("view", "reshape", "gather") and is_lens(node.inputs[0]))


def _is_direct(lens: Node) -> bool:
    return lens.op == "view" and lens.inputs[0].op == "hole"


def _is_grid(lens: Node) -> bool:
    """Whether it slices each axis, with steps only along those of fixed size, as `x[..., ::2]` does."""
    if lens.op != "view":
        return False
    sizes = [
        size
        for (axis, step), count in zip(lens["axes"], lens.shape)
        if step not in (0, 1)
        for size in (count, lens["start"][axis], lens.inputs[0].shape[axis])
    ]
    moving = {axis for axis, _ in lens["axes"] if axis >= 0}
    return len(moving) == sum(n != 1 for n in lens.shape) and all(isinstance(size, int) for size in sizes)


def _is_box(lens: Node) -> bool:
    return _is_grid(lens) and all(step in (0, 1) for _, step in lens["axes"])


def _block(box: Node, value: Node) -> Node:
    """A value that is written to a box, with the axes of what it is written to."""
    moving = {axis: k for k, (axis, _) in enumerate(box["axes"]) if axis >= 0}
    return build.arrange(value, [moving.get(axis) for axis in range(box.inputs[0].rank)])


def _forwarded(cell: Cell, lens: Node) -> Node:
    """What a view shows, taken from the write that put it there. So each turn of a loop reads alike."""
    whole = cell.node
    wanted = [extent(lens, axis) for axis in range(whole.rank)]
    for write in reversed(cell.writes):
        if not (_is_direct(write.lens) and _is_box(write.lens)):
            break
        spans = [(*extent(write.lens, axis), *span) for axis, span in enumerate(wanted)]
        if all(at_least(first, low) and at_least(high, last) for low, high, first, last in spans):
            start = tuple(a - b for a, b in zip(lens["start"], write.lens["start"]))
            return ops.view(_block(write.lens, write.value), lens.shape, start, lens["axes"])
        if not any(at_least(first, high + 1) or at_least(low, last + 1) for low, high, first, last in spans):
            break
        whole = write.before
    return _through(lens, whole)


def _written(lens: Node, whole: Node, value: Node) -> Node:
    if lens.op == "hole":
        return value
    parent = lens.inputs[0]
    if lens.op == "reshape":
        return _written(parent, whole, ops.reshape(value, parent.shape))
    return _written(parent, whole, _overlay(_through(parent, whole), lens, value))


def _overlay(base: Node, view: Node, value: Node) -> Node:
    """`base`, with `value` in the part that `view` shows."""
    if not _is_grid(view):
        places = ops.reshape(ops.iota(product(base.shape)), base.shape)
        return build.put(base, ops.rebuild(view, [places, *view.inputs[1:]]), value)

    def splice(outer: Node, axis: int) -> Node:
        if axis == outer.rank:
            return block
        start, length = view["start"][axis], block.shape[axis]
        step = next((step for along, step in view["axes"] if along == axis), 1)
        middle = splice(build.narrow(outer, axis, start, length, step), axis + 1)
        if step != 1:
            size, count = ops.concrete((outer.shape[axis], length), ())
            order = np.arange(size)
            order[start::step][:count] = size + np.arange(count)
            return build.take(build.concat([outer, middle], axis), axis, ops.const(order))
        after = build.narrow(outer, axis, start + length, outer.shape[axis] - start - length)
        return build.concat([build.narrow(outer, axis, 0, start), middle, after], axis)

    block = _block(view, value)
    return splice(base, 0)


class Aliases:
    def __init__(self, trace: Trace, weights: Iterable[Tensor]) -> None:
        self._trace = trace
        self._weights = {id(x) for x in weights if isinstance(x, nn.Parameter)}  # nobody else can change them
        self._by_identity: dict[int, Alias] = {}
        self._by_layout: dict[Hashable, Alias] = {}  # for wrappers that torch makes unseen, such as Variable
        self._cells: dict[int, Cell] = {}
        self._alive: list[Tensor] = []  # so that no address is used twice
        self._carried: dict[tuple[Alias | Cell, Node, int], Node] = {}

    @staticmethod
    def _layout(tensor: Tensor) -> Hashable:
        if tensor.layout != torch.strided:
            return id(tensor)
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
        elif not fits_float32(tensor):
            node = unsupported(TOO_LARGE, array.shape)
        else:
            node = ops.const(array if id(tensor) in self._weights else array.copy())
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

    def grow(self, result: Tensor, old: Tensor, item: Tensor, axis: int) -> None:
        """Says that a new tensor is an old one with an item joined to its end."""
        before, cell, last = self.of(old), self.of(result).cell, self.read(item)
        axis %= last.rank
        growth = before.cell.growth if before.lens.op == "hole" else None
        if growth is None or growth.axis != axis:
            first = self.read(old) if old.numel() else build.narrow(last, axis, 0, 0)
            growth = Growth(first, (), axis, self._trace.site)
        cell.growth = growth._replace(items=(*growth.items, last))
        # As a write, so that the next turn reads the item itself.
        hole, size = self.of(result).lens, last.shape[axis]
        cell.writes = [Write(cell.node, build.narrow(hole, axis, hole.shape[axis] - size, size), last)]

    def _rolled_late(self, tensor: Tensor) -> Alias:
        """A loop with a stop has its length only after its last turn has filled or grown the tensor."""
        alias, trace = self.of(tensor), self._trace
        cell, loops = alias.cell, trace.loops
        if cell.known_loops == len(loops.lengths) or cell.phase != trace.phase or trace.site in cell.readers:
            return alias
        cell.known_loops = len(loops.lengths)
        if (growth := cell.growth) is not None:
            grown = self._grown(growth) if alias.lens.op == "hole" else None
            return alias if grown is None else self._regrown(tensor, grown)
        if not cell.is_rolled and (rolled := self._filled_by_loop(cell.writes)) is not None:
            cell.node, cell.is_rolled = rolled, True
        return alias

    def _grown(self, growth: Growth) -> Node | None:
        trace, (first, items, axis, site) = self._trace, growth
        if len(items) in trace.loops.counts():
            joined = trace.loops.joined(items, axis)
            return joined and build.concat([first, joined], axis)
        # The first turn may have begun the tensor, as in `x = item if x is None else cat([x, item])`.
        has_ended = len(items) + 1 in trace.loops.counts() and trace.site != site
        return trace.loops.joined([first, *items], axis) if has_ended else None

    def _regrown(self, tensor: Tensor, node: Node) -> Alias:
        cell = self.of(tensor).cell
        cell.node, cell.growth, cell.writes, cell.is_rolled = node, None, [], True
        return self.bind(tensor, Alias(cell, Node("hole", (), node.shape)))

    def read(self, tensor: Tensor) -> Node:
        alias, trace = self._rolled_late(tensor), self._trace
        cell = alias.cell
        is_in_loop = trace.site in cell.readers or (trace.has_loops and not cell.is_rolled)
        if is_in_loop and cell.phase == trace.phase and _is_direct(alias.lens):
            cell.readers.add(trace.site)
            return without_concats(_forwarded(cell, alias.lens))
        return self._entering(alias, cell, without_concats(_through(alias.lens, cell.node)))

    def write(self, tensor: Tensor, value: Node, part: Node | None = None) -> None:
        """Writes all of a tensor, or the part of its cell that another lens shows."""
        alias = self.of(tensor)
        cell, lens = alias.cell, alias.lens if part is None else part
        if not cell.writable:
            raise Unsupported("a write to memory that an unknown operation shares")
        if cell.growth is not None:
            cell.growth, cell.writes = None, []
        whole = self._entering(cell, cell, cell.node)
        value = build.expand(value, lens.shape)
        cell.writes = [*cell.writes * (cell.phase == self._trace.phase), Write(whole, lens, value)]
        rolled = self._filled_by_loop(cell.writes)
        cell.is_rolled |= rolled is not None
        cell.node, cell.phase = rolled or _written(lens, whole, value), self._trace.phase

    def _filled_by_loop(self, writes: list[Write]) -> Node | None:
        """A cell's contents, if its last writes were a loop that filled it one position at a time."""
        trace = self._trace
        for count in (n for n in trace.loops.counts() if n <= len(writes)):
            run = writes[-count:]
            if not all(_is_direct(each.lens) for each in run):
                continue
            places = trace.loops.stacked([each.lens for each in run])
            if places is None or not (places.op == "hole" or _is_direct(places)):
                continue
            step = 1 if places.op == "hole" else places["axes"][0][1]
            if not step:
                continue
            values = trace.loops.stacked([trace.interned(build.squeeze(each.value)) for each in run])
            if values is None:
                continue
            values = build.reshape(values, places.shape)
            if step < 0:
                places, values = (
                    build.narrow(x, 0, x.shape[0] - 1, x.shape[0], -1) for x in (places, values)
                )
            return _written(places, run[0].before, values)
        return None
