"""Ranks, and running extremes and products."""

from __future__ import annotations

import functools
from typing import Any

from ..._plan import build, ops
from ..._plan.graph import Node
from ..exactness import ceil
from ..numbers import as_node
from ..trace import Unsupported
from .reductions import as_result_dtype, reduce
from .registry import apply, rule, trace

Ranked = tuple[Node, Node]  # values and indices


@rule("topk")
def topk(x: Node, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True) -> Ranked:
    count = trace().dim(k)
    if not x.rank or x.shape[dim] == count == 1:  # models sort their rows for packing, and a plan has one row
        return x, build.full(x.shape, 0)
    if count == 1 and largest:
        return reduce("max", x, dim, True), reduce("argmax", x, dim, True)
    trace().assume_at_least(x.shape[dim], count, "fewer values than topk asks for")
    moved = build.move(x, dim, -1)
    best = ops.topk(build.squeeze(moved, keep_last=1), count, bool(largest))
    values, indices = (build.reshape(build.select(best, -2, k), (*moved.shape[:-1], count)) for k in range(2))
    return build.move(values, -1, dim), build.move(indices, -1, dim)


@rule("sort")
def sort(x: Node, dim: int = -1, descending: bool = False, stable: bool = False) -> Ranked:
    return topk(x, x.shape[dim] if x.rank else 1, dim, descending)


rule("argsort")(lambda *args, **options: sort(*args, **options)[1])
rule("msort")(lambda x: sort(x, 0)[0])


@rule("kthvalue")
def kth_value(x: Node, k: Any, dim: int = -1, keepdim: bool = False) -> Ranked:
    count = trace().dim(k)
    values, indices = (build.narrow(each, dim, count - 1, 1) for each in topk(x, count, dim, largest=False))
    return (values, indices) if keepdim else (build.select(values, dim, 0), build.select(indices, dim, 0))


@rule("median")
def median(x: Node, dim: int | None = None, keepdim: bool = False) -> Node | Ranked:
    if dim is None:
        return median(build.flatten(x), 0)[0]  # type: ignore[index]
    values, indices = kth_value(x, (x.shape[dim] + 1) // 2, dim, keepdim)
    highest = reduce("max", x, dim, keepdim)
    has_nan = apply("ne", highest, highest)
    return apply("where", has_nan, highest, values), apply(
        "where", has_nan, reduce("argmax", x, dim, keepdim), indices
    )


@rule("quantile")
def quantile(
    x: Node, q: Any, dim: int | None = None, keepdim: bool = False, interpolation: str = "linear"
) -> Node:
    if interpolation != "linear" or (dim is None and keepdim):
        raise Unsupported("these options of quantile")
    x, axis = (build.flatten(x), 0) if dim is None else (x, dim % x.rank)
    ordered, shares = build.move(sort(x, axis)[0], axis, 0), as_node(q)
    ranks = apply("mul", shares, x.shape[axis] - 1)
    lower = apply("floor", ranks)
    below, above = (build.take(ordered, 0, places) for places in (lower, ceil(ranks)))
    weights = build.reshape(apply("sub", ranks, lower), (*shares.shape, *[1] * (x.rank - 1)))
    result = apply("add", below, apply("mul", weights, apply("sub", above, below)))
    highest = reduce("max", x, axis)
    result = apply("where", apply("ne", highest, highest), highest, result)
    return build.unsqueeze(result, shares.rank + axis) if keepdim else result


@rule("searchsorted")
def search_sorted(
    sorted_sequence: Node, values: Any, out_int32: bool = False, right: bool = False, side: str | None = None
) -> Node:
    bounds = sorted_sequence if sorted_sequence.rank == 1 else build.unsqueeze(sorted_sequence, -2)
    values = build.unsqueeze(values, -1) if isinstance(values, Node) else values
    # Counted from above, so that NaN comes last.
    above = reduce("sum", apply("lt" if right or side == "right" else "le", values, bounds), -1)
    return apply("sub", bounds.shape[-1], above)


rule("bucketize")(lambda x, boundaries, **options: search_sorted(boundaries, x, **options))


def _running(fn: str, x: Node, dim: int) -> Node:
    return build.along(x, dim, functools.partial(ops.cumulative, fn=fn))


rule("logcumsumexp")(functools.partial(_running, "logsumexp"))
rule("cumprod")(lambda x, dim: _running("prod", as_result_dtype(x), dim))


@rule("prod")
def prod(x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    x, axis = (build.flatten(x), 0) if dim is None else (x, dim)
    running = _running("prod", as_result_dtype(x), axis)
    last = build.narrow(running, axis, x.shape[axis] - 1, 1)
    return last if keepdim else build.select(last, axis, 0)


@rule("cummax")
def running_max(x: Node, dim: int) -> Ranked:
    """As in PyTorch, a tie or a NaN takes the later index."""
    values = _running("max", x, dim)
    places = build.reshape(ops.iota(x.shape[dim]), (x.shape[dim], *[1] * (x.rank - 1 - dim % x.rank)))
    is_record = apply("max", apply("eq", x, values), apply("ne", x, x))
    return values, _running("max", apply("mul", is_record, places), dim)


@rule("cummin")
def running_min(x: Node, dim: int) -> Ranked:
    values, indices = running_max(apply("neg", x), dim)
    return apply("neg", values), indices
