"""Views, joins and padding."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any

from ..._plan import build, ops
from ..._plan.graph import Node
from ..._plan.sizes import Dim, Size, product
from ..numbers import as_node
from ..trace import Unsupported
from .arithmetic import in_result_dtype
from .registry import apply, axes_of, call, expand, listed, result_dtype, rule, sizes, trace


@rule("contiguous clone detach data real requires_grad pin_memory __pos__ positive __deepcopy__")
def identity(x: Node, *_: Any) -> Node:
    return x


@rule("view reshape")
def reshape(x: Node, *dims: Any, shape: Any = None, size: Any = None) -> Node:
    if call.get().args[0].dtype != result_dtype():
        raise Unsupported("a view as another dtype")
    wanted = sizes(dims or [size if shape is None else shape])
    if -1 in wanted:
        wanted[wanted.index(-1)] = product(x.shape) // product(dim for dim in wanted if dim != -1)
    return build.reshape(x, wanted)


@rule("view_as reshape_as")
def reshape_as(x: Node, other: Node) -> Node:
    return build.reshape(x, other.shape)


@rule("flatten ravel")
def flatten(x: Node, start_dim: int = 0, end_dim: int = -1) -> Node:
    first, last = (start_dim % x.rank, end_dim % x.rank + 1) if x.rank else (0, 0)
    return build.reshape(x, (*x.shape[:first], product(x.shape[first:last]), *x.shape[last:]))


@rule("unflatten")
def unflatten(x: Node, dim: int, sizes: Sequence[Any]) -> Node:
    return reshape(x, *x.shape[: dim % x.rank], *sizes, *x.shape[dim % x.rank + 1 :])


@rule("squeeze")
def squeeze(x: Node, dim: Any = None) -> Node:
    axes = axes_of(x, dim)
    for size in (x.shape[axis] for axis in axes if isinstance(x.shape[axis], Size)):
        assume = trace().assume_equal if trace().value(size) == 1 else trace().assume_different
        assume(size, 1, "a squeeze() of a length that may be 1")
    return build.arrange(x, [k for k in range(x.rank) if k not in axes or trace().value(x.shape[k]) != 1])


@rule("unsqueeze")
def unsqueeze(x: Node, dim: int) -> Node:
    return build.unsqueeze(x, dim)


@rule("permute")
def permute(x: Node, *order: Any, dims: Any = None) -> Node:
    return build.arrange(x, [axis % x.rank for axis in listed(order or [dims])])


@rule("transpose swapaxes swapdims mT")
def transpose(x: Node, dim0: int = -2, dim1: int = -1) -> Node:
    order = list(range(x.rank))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return build.arrange(x, order)


@rule("t T")
def reverse_axes(x: Node) -> Node:
    return build.arrange(x, range(x.rank)[::-1])


@rule("movedim moveaxis")
def movedim(x: Node, source: int, destination: int) -> Node:
    return build.move(x, source, destination)


@rule("expand broadcast_to")
def expand_to(x: Node, *dims: Any, size: Any = None) -> Node:
    wanted = sizes(dims or [size])
    return expand(x, [x.shape[k - len(wanted)] if dim == -1 else dim for k, dim in enumerate(wanted)])


@rule("expand_as")
def expand_as(x: Node, other: Node) -> Node:
    return expand(x, other.shape)


def repeated(x: Node, axis: int, times: Dim, whole: bool) -> Node:
    before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
    if times == 1 or size == 1:
        return build.expand(x, (*before, size * times, *after))
    pair = (times, size) if whole else (size, times)
    copies = build.expand(build.unsqueeze(x, axis if whole else axis + 1), (*before, *pair, *after))
    return build.reshape(copies, (*before, size * times, *after))


@rule("repeat tile")
def repeat(x: Node, *dims: Any) -> Node:
    counts = sizes(dims)
    x = build.expand(x, [1] * (len(counts) - x.rank) + list(x.shape))
    for axis, times in enumerate(counts, x.rank - len(counts)):
        x = repeated(x, axis, times, whole=True)
    return x


@rule("cat concat concatenate")
def concat(tensors: Sequence[Node], dim: int = 0) -> Node:
    parts = [x for x in tensors if x.shape != (0,)] or [tensors[0]]
    dim %= parts[0].rank
    if (rolled := trace().loops.joined(parts, dim)) is not None:
        return rolled
    parts = [*trace().loops.partly_joined(parts, dim)]
    shape = build.common_shape(x.shape for x in parts)
    return build.concat([expand(x, (*shape[:dim], x.shape[dim], *shape[dim + 1 :])) for x in parts], dim)


@rule("stack")
def stack(tensors: Sequence[Node], dim: int = 0) -> Node:
    return concat([build.unsqueeze(x, dim) for x in tensors], dim)


@rule("hstack")
def hstack(tensors: Sequence[Node]) -> Node:
    return concat(tensors, min(1, tensors[0].rank - 1))


@rule("vstack")
def vstack(tensors: Sequence[Node]) -> Node:
    return concat([build.unsqueeze(x, 0) if x.rank == 1 else x for x in tensors])


@rule("split split_with_sizes")
def split(x: Node, split_size_or_sections: Any = None, dim: int = 0, split_size: Any = None) -> list[Node]:
    each = split_size if split_size_or_sections is None else split_size_or_sections
    if isinstance(each, (list, tuple)):
        lengths = sizes(each)
    else:
        each, count = trace().dim(each), len(call.get().result)
        if each == 1 and isinstance(length := x.shape[dim], Size):
            trace().repeat(length)
            return [build.narrow(x, dim, k, 1) for k in range(count)]
        lengths = [each] * (count - 1) + [x.shape[dim] - each * (count - 1)]
        trace().assume_at_least(lengths[-1], 1, "a Python loop over a length")
        trace().assume_at_least(each, lengths[-1], "a Python loop over a length")
    starts: list[Dim] = [0, *itertools.accumulate(lengths)]
    return [build.narrow(x, dim, start, length) for start, length in zip(starts, lengths)]


@rule("chunk")
def chunk(x: Node, chunks: Any, dim: int = 0) -> list[Node]:
    if trace().dim(chunks) == x.shape[dim]:
        return split(x, 1, dim)
    count = trace().static(chunks)
    return split(x, (x.shape[dim] + count - 1) // count, dim)


@rule("unbind")
def unbind(x: Node, dim: int = 0) -> list[Node]:
    return [build.select(piece, dim, 0) for piece in split(x, 1, dim)]


@rule("flip")
def flip(x: Node, *axes: Any, dims: Any = None) -> Node:
    for axis in listed(axes or [dims]):
        x = build.narrow(x, axis, x.shape[axis] - 1, x.shape[axis], -1)
    return x


@rule("roll")
def roll(x: Node, shifts: Any, dims: Any) -> Node:
    for shift, axis in zip(sizes([shifts]), listed([dims])):
        size = x.shape[axis]
        cut = -shift - -shift // size * size
        x = build.concat([build.narrow(x, axis, cut, size - cut), build.narrow(x, axis, 0, cut)], axis)
    return x


def unfold(x: Node, dimension: int, size: Any, step: int) -> Node:
    axis, width, step = dimension % x.rank, trace().dim(size), trace().static(step)
    trace().assume_at_least(x.shape[axis], width, "an input shorter than the window")
    shape = (*x.shape[:axis], (x.shape[axis] - width) // step + 1, *x.shape[axis + 1 :], width)
    moves = [(k, step if k == axis else 1) for k in range(x.rank)]
    return ops.view(x, shape, (0,) * x.rank, [*moves, (axis, 1)])


@rule("pad constant_pad_nd")
def pad(x: Node, pad: Sequence[Any], mode: str = "constant", value: Any = None) -> Node:
    amounts = [trace().dim(amount, least=0) for amount in pad]
    for k, (before, after) in enumerate(zip(amounts[::2], amounts[1::2])):
        axis = x.rank - 1 - k
        first = -trace().minimum(before, 0)
        x = build.narrow(x, axis, first, x.shape[axis] - first + trace().minimum(after, 0))
        before, after, size = trace().maximum(before, 0), trace().maximum(after, 0), x.shape[axis]
        if mode == "constant":
            x = build.pad(x, axis, before, after, as_node(in_result_dtype(value or 0)))
            continue
        left, right, step = {
            "replicate": (0, size - 1, 0),
            "reflect": (before, size - 2, -1),
            "circular": (size - before, 0, 1),
        }[mode]
        edges = build.narrow(x, axis, left, before, step), build.narrow(x, axis, right, after, step)
        x = build.concat([edges[0], x, edges[1]], axis)
    return x


def offsets_from_diagonal(rows: Dim, columns: Dim) -> Node:
    return apply("sub", ops.iota(columns), build.unsqueeze(ops.iota(rows), 1))


@rule("triu")
def triu(x: Node, diagonal: Any = 0) -> Node:
    return apply("where", apply("le", diagonal, offsets_from_diagonal(*x.shape[-2:])), x, 0)


@rule("tril")
def tril(x: Node, diagonal: Any = 0) -> Node:
    return apply("where", apply("le", offsets_from_diagonal(*x.shape[-2:]), diagonal), x, 0)
