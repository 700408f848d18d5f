"""New tensors."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch

from ..._plan import build, ops
from ..._plan.graph import Node
from ..._plan.sizes import Real, Size, maximum, real, to_int
from ..arguments import fits_float32, to_array
from ..exactness import ceil
from ..numbers import as_node
from ..trace import Unsupported
from .arithmetic import converted, in_result_dtype
from .registry import apply, call, expand, result_dtype, rule, sizes, trace
from .shapes import offsets_from_diagonal, stack


@rule("full")
def full(size: Any, fill_value: Any) -> Node:
    return expand(build.squeeze(as_node(in_result_dtype(fill_value))), sizes([size]))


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


def _is_plain(data: Any) -> bool:
    return (
        all(map(_is_plain, data)) if isinstance(data, (list, tuple)) else not isinstance(data, (Node, Size))
    )


def assembled(data: Any) -> Node:
    if not isinstance(data, (list, tuple)):
        return as_node(np.array(data) if isinstance(data, (np.ndarray, range)) else data)
    if _is_plain(data) and not trace().has_loops:
        return ops.const(data)
    # As an item of a list, a tensor of one element is a number.
    items = [build.squeeze(x) if isinstance(x, Node) else assembled(x) for x in data]
    return stack(items)


def _widest(data: Any) -> torch.dtype:
    if isinstance(data, (list, tuple)):
        return functools.reduce(torch.promote_types, map(_widest, data), torch.bool)
    return torch.as_tensor(data).dtype


@rule("tensor as_tensor asarray scalar_tensor")
def tensor(data: Any) -> Node:
    result = call.get().result
    if _is_plain(data) and not trace().has_loops:
        if not fits_float32(result):
            raise Unsupported("integers too large for float32")
        return ops.const(to_array(result).copy())
    return converted(assembled(data), _widest(call.get().args[-1]), result.dtype)


@rule("new_tensor")
def new_tensor(_: Node, data: Any) -> Node:
    return tensor(data)


def has_contents(args: Sequence[Any]) -> bool:
    """Of a call of `x.new`."""
    return len(args) == 2 and not isinstance(args[1], (int, np.integer, torch.Size))


@rule("new")
def new(x: Node, *data: Any) -> Node:
    """The old constructor, which takes contents or sizes."""
    if has_contents(call.get().args):
        return tensor(data[0])
    return new_zeros(x, *data or [0])


@rule("arange")
def arange(*bounds: Any, start: Any = 0, end: Any = None, step: Any = 1) -> Node:
    if end is not None:
        bounds = (*bounds, end) if bounds else (start, end)
    start, end, step = (start, bounds[0], step) if len(bounds) == 1 else (*bounds, step)[:3]
    start, end = (int(x) if isinstance(x, float) and x.is_integer() else x for x in (start, end))
    bounds = tuple(x["dim"] if isinstance(x, Node) and x.op == "size" else x for x in (start, end, step))
    is_whole = not any(isinstance(x, (float, Real)) for x in bounds)
    if is_whole and isinstance(step, int) and isinstance(start, (int, Size)):
        count = maximum(-((start - trace().dim(end)) // step), 0)
    elif not any(isinstance(x, Node) for x in bounds):
        count = maximum(to_int(real("ceil", real("div", real("sub", bounds[1], bounds[0]), bounds[2]))), 0)
    else:
        steps = ceil(apply("div", apply("sub", end, start), step))
        trace().scalars[steps] = len(call.get().result)
        count = trace().dim(steps)
    if not result_dtype().is_floating_point and any(isinstance(x, float) for x in (start, step)):
        raise Unsupported("integers in steps that are not whole")
    if isinstance(step, float) and np.float32(step) != step:
        return _multiply_add(ops.iota(count), step, start)
    return apply("add", apply("mul", ops.iota(count), step), start)


def _multiply_add(counts: Node, step: Any, start: Any) -> Node:
    """`counts * step + start`, rounded once: the step's first twelve bits make an exact product."""
    scaled = apply("mul", step, 2**12 + 1)
    high = apply("sub", scaled, apply("sub", scaled, step))
    low = apply("sub", step, high)
    if isinstance(step, float):
        low = apply("add", low, step - float(np.float32(step)))
    return apply("add", apply("add", apply("mul", counts, high), start), apply("mul", counts, low))


@rule("linspace")
def linspace(start: Any, end: Any, steps: Any) -> Node:
    """As in PyTorch, the second half counts back from the end, which it then reaches exactly."""
    if not result_dtype().is_floating_point:
        raise Unsupported("steps in float64")
    count = trace().dim(steps)
    step, places = apply("div", apply("sub", end, start), maximum(count - 1, 1)), ops.iota(count)
    rising = _multiply_add(places, step, start)
    falling = _multiply_add(apply("sub", places, count - 1), step, end)
    return apply("where", apply("lt", places, maximum(count // 2, 1)), rising, falling)


@rule("eye")
def eye(n: Any, m: Any = None) -> Node:
    return apply("eq", offsets_from_diagonal(*sizes([n, n if m is None else m])), 0)
