"""Rewrites that work on a transposed value in the order of its memory, so that it need not be copied."""

from __future__ import annotations

from collections.abc import Sequence

from . import build, ops
from .graph import Node
from .rewriting import Facts, broadcast_axes
from .simplify import memory_order


def _innermost_axis(x: Node) -> int | None:
    repeated = broadcast_axes(x)
    return next((k for k in memory_order(x)[::-1] if x.shape[k] != 1 and k not in repeated), None)


def _moved_back(x: Node, order: Sequence[int]) -> Node:
    return build.arrange(x, [order.index(k) for k in range(len(order))])


def concat_channels_last(node: Node, _: Facts) -> Node | None:
    """Images or signals that are joined along their channels, as in a skip connection."""
    if node.op != "concat" or node.rank < 2 or node["axis"] == node.rank - 1:
        return None
    axis = node["axis"]
    if all(size == 1 for size in node.shape[axis + 1 :]) or axis not in map(_innermost_axis, node.inputs):
        return None
    order = [*(k for k in range(node.rank) if k != axis), axis]
    return _moved_back(ops.concat(*(build.arrange(x, order) for x in node.inputs), axis=node.rank - 1), order)


def reduce_channels_last(node: Node, _: Facts) -> Node | None:
    """A reduction along another axis takes neighbouring channels together, as in a mean over the height."""
    axis = _innermost_axis(node.inputs[0]) if node.op == "reduce" else None
    if axis is None or axis >= node.rank - 1:
        return None
    order = [*(k for k in range(node.rank) if k != axis), axis]
    return _moved_back(ops.reduce(build.arrange(node.inputs[0], [*order, node.rank]), node["fn"]), order)
