"""Square brackets, gathers and scatters."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch

from ..._plan import build, ops
from ..._plan.graph import Node
from ..._plan.sizes import Dim, Shape, Size, product
from ..numbers import as_node
from ..trace import Unsupported
from .arithmetic import in_result_dtype
from .masks import coordinates
from .registry import Index, apply, call, expand, result_dtype, rule, trace
from .sorting import sort


def _position(index: Any, size: Dim) -> Dim:
    """A Python index as an offset. A traced one must keep the sign that it has now."""
    dim = trace().dim(index, least=0)
    if trace().value(dim) < 0:
        trace().assume_at_least(-1, dim, "a negative index")
        return dim + size
    trace().assume_at_least(dim, 0, "an index that is not negative")
    return dim


def _is_window(part: slice, size: Dim) -> bool:
    """Whether the slice is like those of a loop over positions, which are all to have one shape."""
    bounds = part.start, part.stop
    if not (isinstance(size, Size) and all(isinstance(x, (int, Size)) for x in bounds) and part.step is None):
        return False
    width = part.stop - part.start
    fits = 0 <= trace().value(part.start) < trace().value(part.stop) <= trace().value(size)
    return fits and isinstance(width, int) and (width == 1 or (trace().has_loops and trace().phase == 0))


def _slice(x: Node, axis: int, part: slice) -> Node:
    size, step = x.shape[axis], 1 if part.step is None else trace().dim(part.step)
    first, last = (None if end is None else trace().dim(end, least=0) for end in (part.start, part.stop))
    part = slice(first, last, part.step)
    if _is_window(part, size):
        return build.narrow(x, axis, part.start, part.stop - part.start)  # past the end, the view faults
    start = 0 if part.start is None else trace().maximum(_position(part.start, size), 0)
    stop = size if part.stop is None else trace().minimum(_position(part.stop, size), size)
    trace().assume_at_least(step, 1, "a slice's step")
    count = trace().maximum((stop - start + step - 1) // step, 0)
    if isinstance(step, int):
        return build.narrow(x, axis, start, count, step)
    return build.take(x, axis, apply("add", apply("mul", ops.iota(count), step), start))


def _is_looked_up(index: Node) -> bool:
    """An index from a tensor becomes a size, and gives a view. In a loop, each turn would need its own."""
    return (trace().has_loops or trace().is_one_turn) and not trace().is_constant(index)


def _split_key(x: Node, key: Any) -> tuple[Node, dict[int, Index], dict[int, Node]]:
    """The view that the plain entries make; then by its axes, the tensor entries and the run-time scalars."""
    entries = list(key) if isinstance(key, tuple) else [key]
    spans = [
        0 if e is None or e is ... else e.node.rank if isinstance(e, Index) and e.is_mask else 1
        for e in entries
    ]
    rest, axis = x.rank - sum(spans), 0
    tensors: dict[int, Index] = {}
    scalars: dict[int, Node] = {}
    for entry, span in zip(entries, spans):
        if isinstance(entry, Index) and not entry.is_mask and not entry.node.rank:
            entry = entry.node
        if isinstance(entry, bool):
            raise Unsupported("indexing with a bool")
        if entry is ...:
            axis += rest
        elif entry is None:
            x, axis = build.unsqueeze(x, axis), axis + 1
        elif isinstance(entry, slice):
            x, axis = _slice(x, axis, entry), axis + 1
        elif isinstance(entry, Index):
            tensors[axis], axis = entry, axis + span
        elif isinstance(entry, Node) and (trace().needs_token(entry) or _is_looked_up(entry)):
            scalars[axis], axis = entry, axis + 1
        else:
            # If its sign changes, the view faults.
            index = trace().dim(entry, least=0)
            x = build.select(x, axis, index + x.shape[axis] if trace().value(index) < 0 else index)
    return x, tensors, scalars


def _wrapped(index: Node, size: Dim) -> Node:
    return apply("where", apply("lt", index, 0), apply("add", index, size), index)


def _checked(index: Node, size: Dim) -> Node:
    """The index itself, with a fault if it is out of range."""
    return build.take(ops.iota(size), 0, index)


def flat_places(shape: Shape) -> Node:
    return build.reshape(ops.iota(product(shape)), shape)


def _pick(x: Node, indices: dict[int, Node], as_one_block: bool) -> Node:
    """NumPy's indexing by several integer tensors."""
    axes = sorted(indices)
    shape = trace().assume_broadcast([index.shape for index in indices.values()])
    merged = as_node(0)
    for k, axis in enumerate(axes):
        index = _wrapped(indices[axis], x.shape[axis])
        index = _checked(index, x.shape[axis]) if len(axes) > 1 else index
        merged = apply("add", apply("mul", merged, x.shape[axis]), index) if k else index
    others = [k for k in range(x.rank) if k not in indices]
    at = axes[0] if as_one_block else 0
    moved = build.arrange(x, [*others[:at], *axes, *others[at:]])
    joint = product(x.shape[axis] for axis in axes)
    table = build.reshape(moved, (*moved.shape[:at], joint, *moved.shape[at + len(axes) :]))
    return build.take(table, at, build.expand(merged, shape))


def _advanced(x: Node, tensors: dict[int, Index], scalars: dict[int, Node]) -> Node:
    for axis, mask in [*tensors.items()]:
        if mask.is_mask:
            node = expand(mask.node, x.shape[axis : axis + mask.node.rank])
            tensors = tensors | {
                k: Index(each, False) for k, each in enumerate(coordinates(node, mask.trues), axis)
            }
    if not tensors and not scalars:
        return x
    for axis in sorted(scalars, reverse=True):
        x = _pick(x, {axis: scalars[axis]}, as_one_block=True)
    indices = {axis - sum(gone < axis for gone in scalars): index.node for axis, index in tensors.items()}
    return _pick(x, indices, max(indices) - min(indices) < len(indices)) if indices else x


@rule("__getitem__")
def get_item(x: Node, key: Any) -> Node:
    return _advanced(*_split_key(x, key))


def _put(x: Node, places: Node, values: Any, add: bool = False) -> Node:
    return build.put(x, places, expand(values, places.shape), add)


def _fitted(value: Any, rank: int) -> Node:
    """An assignment may have extra leading axes of size 1."""
    node = as_node(value)
    return build.arrange(node, range(max(node.rank - rank, 0), node.rank))


@rule("__setitem__")
def assigned(lens: Node, old: Node, key: Any, value: Any) -> tuple[Node, Node]:
    """For `x[key] = value`: the lens of the part of x that changes, and what it becomes."""
    lens, (part, tensors, scalars) = _split_key(lens, key)[0], _split_key(old, key)
    masks = {axis: index.node for axis, index in tensors.items() if index.is_mask}
    if masks and len(tensors) + len(scalars) == 1:
        ((axis, mask),) = masks.items()
        trailing, shape = part.rank - axis - mask.rank, as_node(value).shape
        if all(size == 1 for size in shape[: max(len(shape) - trailing, 0)]):  # the same for every true entry
            return lens, apply(
                "where", build.reshape(mask, (*mask.shape, *[1] * trailing)), _fitted(value, trailing), part
            )
    if not tensors and not scalars:
        return lens, expand(_fitted(value, part.rank), part.shape)
    places = _advanced(flat_places(part.shape), tensors, scalars)
    return lens, _put(part, places, _fitted(value, places.rank))


@rule("select")
def select(x: Node, dim: int, index: Any) -> Node:
    return get_item(x, (*[slice(None)] * (dim % x.rank), index))


@rule("narrow")
def narrow(x: Node, dim: int, start: Any, length: Any) -> Node:
    return build.narrow(x, dim, _position(start, x.shape[dim]), trace().dim(length))


@rule("index_select")
def index_select(x: Node, dim: int, index: Node) -> Node:
    if x.shape[dim] == 1 and index.shape in ((), (1,)):
        return x  # the sort order of one row; any other index would have been out of range
    return build.take(x, dim, build.flatten(index))


def _along(shape: Shape, dim: int, index: Node) -> Node:
    """The flat place that each entry of a gather's or scatter's index names."""
    dim %= len(shape)
    total = _checked(index, shape[dim])
    if product(shape[dim + 1 :]) != 1:
        total = apply("mul", total, product(shape[dim + 1 :]))
    for axis, size in enumerate(index.shape):
        if axis != dim and size != 1:
            steps = apply("mul", ops.iota(size), product(shape[axis + 1 :]))
            total = apply("add", total, build.reshape(steps, (size, *[1] * (len(shape) - axis - 1))))
    return total


@rule("gather")
def gather(x: Node, dim: int, index: Node) -> Node:
    return build.take(build.flatten(x), 0, _along(x.shape, dim, index))


@rule("take_along_dim")
def take_along_dim(x: Node, indices: Node, dim: int) -> Node:
    shape = list(x.shape)
    shape[dim] = indices.shape[dim]
    return gather(x, dim, expand(indices, shape))


def _scattered(x: Node, dim: int, index: Node, given: Any) -> tuple[Node, Node]:
    """The flat places that a scatter writes to, and its values."""
    source = as_node(given if isinstance(given, Node) else in_result_dtype(given))
    for axis in range(source.rank):
        source = build.narrow(source, axis, 0, index.shape[axis])
    return _along(x.shape, dim, index), source


def _indexed(x: Node, dim: int, index: Node, given: Any) -> tuple[Node, Node]:
    """The same for `index_copy` and its like."""
    places = build.take(flat_places(x.shape), dim, build.flatten(index))
    return places, as_node(given if isinstance(given, Node) else in_result_dtype(given))


def _combined(x: Node, places: Node, values: Node, reduce: str, include_self: bool = True) -> Node:
    """x with all the values for each place reduced to one."""
    if reduce == "sum":
        return _put(x if include_self else _put(x, places, 0), places, values, add=True)
    if reduce == "mean":
        if not result_dtype().is_floating_point and result_dtype().itemsize < 4:
            raise Unsupported("a mean of narrow integers, whose sum wraps")
        counts = _combined(build.full(x.shape, 1), places, as_node(1), "sum", include_self)
        means = apply("div", _combined(x, places, values, "sum", include_self), counts)
        return means if result_dtype().is_floating_point else apply("floor", means)
    if reduce == "amin":
        return apply("neg", _combined(apply("neg", x), places, apply("neg", values), "amax", include_self))
    if reduce != "amax":
        raise Unsupported(f"a scatter with reduce={reduce!r}")
    # The last write stands, so the values go in rising order.
    rising, order = sort(build.flatten(expand(values, places.shape)))
    highest = _put(x, build.take(build.flatten(places), 0, order), rising)
    return apply("max", highest, x) if include_self else highest


@rule("scatter")
def scatter(x: Node, dim: int, index: Node, src: Any = None, value: Any = None) -> Node:
    return _put(x, *_scattered(x, dim, index, value if src is None else src))


@rule("scatter_add scatter_reduce")
def scatter_reduce(
    x: Node, dim: int, index: Node, src: Node, reduce: str = "sum", include_self: bool = True
) -> Node:
    return _combined(x, *_scattered(x, dim, index, src), reduce, include_self)


@rule("index_fill index_copy")
def index_copy(x: Node, dim: int, index: Node, source: Any = None, value: Any = None) -> Node:
    return _put(x, *_indexed(x, dim, index, value if source is None else source))


@rule("index_add index_reduce")
def index_reduce(
    x: Node, dim: int, index: Node, source: Node, reduce: str = "sum", include_self: bool = True
) -> Node:
    return _combined(x, *_indexed(x, dim, index, source), reduce, include_self)


@rule("index_put")
def index_put(x: Node, indices: Sequence[Node], values: Node, accumulate: bool = False) -> Node:
    given = call.get().args[1]
    key = [Index(k, real.dtype == torch.bool, int(real.count_nonzero())) for k, real in zip(indices, given)]
    places = get_item(flat_places(x.shape), tuple(key))
    return _put(x, places, _fitted(values, places.rank), accumulate)


@rule("one_hot")
def one_hot(x: Node, num_classes: Any) -> Node:
    count = trace().dim(num_classes)
    return apply("eq", build.unsqueeze(_checked(x, count), -1), ops.iota(count))
