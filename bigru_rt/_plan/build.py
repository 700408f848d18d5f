"""Tensor idioms in terms of the plan's operations.

Whatever computes does so without axes of size 1, and a view puts them back. Views compose, so the
batch axis and a model's squeezes cancel out, and rewrites see one form of each idiom.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence

from . import ops
from .graph import Node
from .ops import BROADCAST
from .sizes import Dim, Shape, product


def arrange(x: Node, order: Sequence[int | None]) -> Node:
    """The listed axes of x, with a new axis of size 1 for each None. An axis left out is read at 0."""
    shape = tuple(1 if axis is None else x.shape[axis] for axis in order)
    return ops.view(x, shape, (0,) * x.rank, [BROADCAST if axis is None else (axis, 1) for axis in order])


def move(x: Node, source: int, target: int) -> Node:
    order = [axis for axis in range(x.rank) if axis != source % x.rank]
    order.insert(target % x.rank, source % x.rank)
    return arrange(x, order)


def unsqueeze(x: Node, axis: int) -> Node:
    axis %= x.rank + 1
    return arrange(x, [*range(axis), None, *range(axis, x.rank)])


def narrow(x: Node, axis: int, start: Dim, length: Dim, step: int = 1) -> Node:
    axis %= x.rank
    shape = (*x.shape[:axis], length, *x.shape[axis + 1 :])
    origin = tuple(start if k == axis else 0 for k in range(x.rank))
    return ops.view(x, shape, origin, [(k, step if k == axis else 1) for k in range(x.rank)])


def select(x: Node, axis: int, index: Dim) -> Node:
    return arrange(narrow(x, axis, index, 1), [k for k in range(x.rank) if k != axis % x.rank])


def expand(x: Node, shape: Sequence[Dim]) -> Node:
    """Broadcasts from the right. Where sizes are spelled differently, the caller knows them to be equal."""
    new = len(shape) - x.rank
    axes = [BROADCAST if k < new or x.shape[k - new] == 1 else (k - new, 1) for k in range(len(shape))]
    return ops.view(x, tuple(shape), (0,) * x.rank, axes)


def full(shape: Sequence[Dim], value: float) -> Node:
    return expand(ops.const(value), shape)


def squeeze(x: Node, keep_last: int = 0) -> Node:
    return arrange(x, [k for k, dim in enumerate(x.shape) if dim != 1 or k >= x.rank - keep_last])


def reshape(x: Node, shape: Sequence[Dim]) -> Node:
    """A view where only axes of size 1 come or go."""
    core = ops.reshape(squeeze(x), tuple(dim for dim in shape if dim != 1))
    moving = iter(range(core.rank))
    return arrange(core, [None if dim == 1 else next(moving) for dim in shape])


def flatten(x: Node, first: int = 0) -> Node:
    """Merges the axes from `first` on."""
    return reshape(x, (*x.shape[:first], product(x.shape[first:])))


def common_shape(shapes: Iterable[Shape]) -> Shape:
    result: list[Dim] = []
    for shape in shapes:
        result = [1] * (len(shape) - len(result)) + result
        for k, dim in enumerate(shape, len(result) - len(shape)):
            if result[k] == 1 or (isinstance(dim, int) and dim != 1):
                result[k] = dim
    return tuple(result)


def apply(fn: str, *operands: Node | float) -> Node:
    """An elementwise function, with broadcasting."""
    nodes = [x if isinstance(x, Node) else ops.const(x) for x in operands]
    shape = common_shape(x.shape for x in nodes)
    return reshape(ops.elementwise(*(squeeze(expand(x, shape)) for x in nodes), fn=fn), shape)


def along(x: Node, axis: int, operation: Callable[[Node], Node]) -> Node:
    """Runs an operation on the last axis along any axis. A reduced axis stays, with size 1."""
    moved = move(x, axis, -1)
    vectors = squeeze(moved, keep_last=1)
    result = operation(vectors)
    last = result.shape[-1] if result.rank == vectors.rank else 1
    return move(reshape(result, (*moved.shape[:-1], last)), -1, axis)


def reduce(x: Node, axis: int, fn: str) -> Node:
    if x.shape[axis] == 1:
        return full(x.shape, 0) if fn.startswith("arg") else x
    return along(x, axis, lambda vectors: ops.reduce(vectors, fn))


def concat(parts: Sequence[Node], axis: int) -> Node:
    first = parts[0]
    axis %= first.rank
    kept = [k for k, dim in enumerate(first.shape) if dim != 1 or k == axis]
    joined = ops.concat(*(arrange(part, kept) for part in parts), axis=kept.index(axis))
    return arrange(joined, [kept.index(k) if k in kept else None for k in range(first.rank)])


def pad(x: Node, axis: int, before: Dim, after: Dim, value: Node) -> Node:
    axis %= x.rank
    edges = [expand(value, (*x.shape[:axis], n, *x.shape[axis + 1 :])) for n in (before, after)]
    return concat([edges[0], x, edges[1]], axis)


def linear(x: Node, weight: Node, addend: Node | None = None) -> Node:
    shape = (*x.shape[:-1], weight.shape[0])
    addend = expand(ops.const(0) if addend is None else addend, shape)
    return reshape(ops.linear(squeeze(x, keep_last=1), weight, squeeze(addend, keep_last=1)), shape)


def matmul(a: Node, b: Node) -> Node:
    """For operands of rank 2 or more, with broadcasting."""
    batch = common_shape([a.shape[:-2], b.shape[:-2]])
    a, b = expand(a, (*batch, *a.shape[-2:])), expand(b, (*batch, a.shape[-1], b.shape[-1]))
    result = ops.matmul(squeeze(a, keep_last=2), squeeze(b, keep_last=2))
    return reshape(result, (*a.shape[:-1], b.shape[-1]))


def put(x: Node, places: Node, values: Node, add: bool = False) -> Node:
    """x with values written, or added, at places in its flattened form."""
    return reshape(ops.scatter(flatten(x), flatten(places), flatten(values), add), x.shape)


def take(x: Node, axis: int, index: Node) -> Node:
    """x with one axis replaced by the axes of `index`."""
    axis %= x.rank
    moved = move(x, axis, 0)
    rest = moved.shape[1:]
    table = reshape(moved, moved.shape[:1]) if product(rest) == 1 else flatten(moved, 1)
    rows = reshape(ops.gather(table, squeeze(index)), index.shape + rest)
    new, old = range(index.rank), range(index.rank, rows.rank)
    return arrange(rows, [*old[:axis], *new, *old[axis:]])
