"""The operations that only move elements."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TypeAlias

import numpy as np

from ..definitions import Kind, operation
from ..graph import Node
from ..sizes import Dim, Shape, at_least, maximum, product
from .nodes import new_node, require, unlisted

Axes: TypeAlias = Sequence[tuple[int, int]]
BROADCAST = (-1, 0)


def _margins(source: Shape, shape: Shape, start: Shape, axes: Axes) -> Iterator[Dim]:
    """How far a view stays from each end of each axis."""
    for axis, (origin, size) in enumerate(zip(start, source)):
        spans = [(step, step * (n - 1)) for (a, step), n in zip(axes, shape) if a == axis]
        yield origin + sum(span for step, span in spans if step < 0)
        yield size - 1 - origin - sum(span for step, span in spans if step > 0)


def _view_conditions(node: Node) -> list[Dim]:
    margins = _margins(node.inputs[0].shape, node.shape, node["start"], node["axes"])
    return [maximum(margin, -product(node.shape)) for margin in margins if not at_least(margin, 0)]


def _view(x: np.ndarray, shape: tuple[int, ...], start: tuple[int, ...], axes: Axes) -> np.ndarray:
    if 0 in shape:
        return np.empty(shape, x.dtype)
    require(all(at_least(n, 0) for n in _margins(x.shape, shape, start, axes)), "a view does not fit")
    corner = x[tuple(slice(origin, None) for origin in start)]
    strides = [0 if axis < 0 else step * x.strides[axis] for axis, step in axes]
    return np.lib.stride_tricks.as_strided(corner, shape, strides, writeable=False)


@operation(_view, kind=Kind.VIEW, conditions=_view_conditions, describe=unlisted)
def view(x: Node, shape: Shape, start: Shape, axes: Axes) -> Node:
    """Transposes, slices, flips, broadcasts and slides windows.

    `axes[k] = (a, step)` says that output axis k moves along axis a of x, or is `BROADCAST`. The element
    at (i0, i1, ...) is read from x where axis a has the index `start[a] + sum(step * ik)`, over the output
    axes that move along a. That index must lie within axis a, unless the view is empty.
    """
    require(len(start) == x.rank and len(axes) == len(shape), "view has the wrong number of axes")
    require(all(-1 <= axis < x.rank for axis, _ in axes), "view names a missing axis")
    if x.op == "view":
        inner, origin = x["axes"], list(x["start"])
        for (axis, step), offset in zip(inner, start):
            if axis >= 0:
                origin[axis] += step * offset
        moves = [BROADCAST if a < 0 else (inner[a][0], inner[a][1] * step) for a, step in axes]
        return view(x.inputs[0], shape, tuple(origin), moves)
    axes = tuple(
        BROADCAST if a < 0 or step == 0 or n == 1 else (a, step) for (a, step), n in zip(axes, shape)
    )
    unmoved = all(move == (k, 1) or n == 1 for k, (move, n) in enumerate(zip(axes, shape)))
    if tuple(shape) == x.shape and unmoved and all(offset == 0 for offset in start):
        return x
    return new_node("view", (x,), shape, start=tuple(start), axes=axes)


def _reshape_conditions(node: Node) -> list[Dim]:
    excess = product(node.shape) - product(node.inputs[0].shape)
    return [excess, -excess]


@operation(
    lambda x, shape: x.reshape(shape), kind=Kind.VIEW, conditions=_reshape_conditions, describe=unlisted
)
def reshape(x: Node, shape: Shape) -> Node:
    """The same elements in row-major order."""
    if x.is_static and all(isinstance(dim, int) for dim in shape):
        require(product(shape) == product(x.shape), "reshape changes the number of elements")
    x = x.inputs[0] if x.op == "reshape" else x
    return x if x.shape == tuple(shape) else new_node("reshape", (x,), shape)


@operation(lambda *parts, axis: np.concatenate(parts, axis), core_axes=0)
def concat(*parts: Node, axis: int) -> Node:
    require(parts and 0 <= axis < parts[0].rank, "concat names a missing axis")
    rest = {(part.rank, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    require(len(rest) == 1, "concat's parts differ in shape")
    parts = tuple(part for part in parts if part.shape[axis] != 0) or parts[:1]
    shape = (*parts[0].shape[:axis], sum(part.shape[axis] for part in parts), *parts[0].shape[axis + 1 :])
    return parts[0] if len(parts) == 1 else new_node("concat", parts, shape, axis=axis)


def _checked(index: np.ndarray, count: int) -> np.ndarray:
    outside = ~((index >= 0) & (index < count))
    if outside.any():
        raise IndexError(f"index {index[outside].flat[0]:.0f} is outside [0, {count})")
    return index.astype(np.int64)


def _describe_gather(node: Node) -> str:
    table = node.inputs[0]
    is_embedding = table.op == "const" and table.rank == 2
    return f"table look-up {table.shape[0]} x {table.shape[1]}" if is_embedding else "gather"


@operation(
    lambda table, index: table[_checked(index, len(table))], table=0, core_axes=0, describe=_describe_gather
)
def gather(table: Node, index: Node) -> Node:
    """`table[index]` for a table [n] or [n, width]."""
    require(table.rank in (1, 2), "gather takes a vector or a matrix")
    return new_node("gather", (table, index), index.shape + table.shape[1:])


def _scatter(base: np.ndarray, index: np.ndarray, values: np.ndarray, add: bool) -> np.ndarray:
    result = base.copy()
    (np.add.at if add else np.put)(result, _checked(index, len(base)), values)
    return result


@operation(_scatter, table=0)
def scatter(base: Node, index: Node, values: Node, add: bool) -> Node:
    """base [n], with values [m] written (or added) at index [m], in order."""
    require(base.rank == index.rank == 1 and index.shape == values.shape, "scatter takes vectors")
    return new_node("scatter", (base, index, values), base.shape, add=add)
