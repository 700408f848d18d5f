"""New tensors."""

from __future__ import annotations

import functools
from typing import Any

import torch

from ..._plan import build, ops
from ..._plan.graph import Node
from ..._plan.sizes import Size, maximum
from ..numbers import as_node, ceil
from .arithmetic import converted
from .registry import apply, call, expand, result_dtype, rule, sizes, trace
from .shapes import offsets_from_diagonal, stack


@rule("full")
def full(size: Any, fill_value: Any) -> Node:
    if isinstance(fill_value, (int, float)):
        fill_value = torch.tensor(fill_value, dtype=torch.float64).to(result_dtype()).item()
    return expand(build.squeeze(as_node(fill_value)), sizes([size]))


def _filled(value: float, *dims: Any, size: Any = None) -> Node:
    return full(sizes(dims or [size]), value)


@rule("new_zeros new_empty")
def new_zeros(_: Node, *dims: Any, size: Any = None) -> Node:
    return _filled(0, *dims, size=size)


@rule("new_ones")
def new_ones(_: Node, *dims: Any, size: Any = None) -> Node:
    return _filled(1, *dims, size=size)


@rule("new_full")
def new_full(_: Node, size: Any, fill_value: Any) -> Node:
    return full(size, fill_value)


@rule("full_like fill")
def full_like(x: Node, fill_value: Any = None, value: Any = None) -> Node:
    return full(x.shape, value if fill_value is None else fill_value)


rule("zeros empty")(functools.partial(_filled, 0))
rule("ones")(functools.partial(_filled, 1))
rule("zeros_like empty_like zero")(functools.partial(full_like, value=0))
rule("ones_like")(functools.partial(full_like, value=1))


def assembled(data: Any) -> Node:
    return stack([assembled(item) for item in data]) if isinstance(data, (list, tuple)) else as_node(data)


@rule("tensor as_tensor asarray scalar_tensor")
def tensor(data: Any) -> Node:
    result = call.get().result
    node = build.reshape(
        assembled(data), data.shape if isinstance(data, Node) and data.rank else result.shape
    )
    given = call.get().args[-1]
    while isinstance(given, (list, tuple)):
        given = given[0]
    return converted(node, torch.as_tensor(given).dtype, result.dtype)


@rule("new_tensor")
def new_tensor(_: Node, data: Any) -> Node:
    return tensor(data)


@rule("new")
def new(x: Node, *data: Any) -> Node:
    """The old constructor, which takes contents or sizes."""
    if data and isinstance(data[0], (list, Node)):
        return tensor(data[0])
    return new_zeros(x, *data or [0])


@rule("arange")
def arange(*bounds: Any, start: Any = 0, end: Any = None, step: Any = 1) -> Node:
    if end is not None:
        bounds = (*bounds, end) if bounds else (start, end)
    start, end, step = (start, bounds[0], step) if len(bounds) == 1 else (*bounds, step)[:3]
    start, end = (int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, end))
    if isinstance(step, int) and isinstance(start, (int, Size)) and not isinstance(end, float):
        count = maximum(-((start - trace().dim(end)) // step), 0)
    else:
        steps = ceil(apply("div", apply("sub", end, start), step))
        trace().scalars[steps] = len(call.get().result)
        count = trace().dim(steps)
    return apply("add", apply("mul", ops.iota(count), step), start)


@rule("linspace")
def linspace(start: Any, end: Any, steps: Any) -> Node:
    count = trace().dim(steps)
    stride = apply("div", apply("sub", end, start), maximum(count - 1, 1))
    return apply("add", apply("mul", ops.iota(count), stride), start)


@rule("eye")
def eye(n: Any, m: Any = None) -> Node:
    return apply("eq", offsets_from_diagonal(*sizes([n, n if m is None else m])), 0)
