"""Where values come from, and what a plan does besides computing them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from ..definitions import Kind, operation
from ..graph import Node
from ..sizes import Dim, Number, Real, Shape, Size
from .nodes import new_node, require, unlisted

HostCall = Callable[[list[np.ndarray], Sequence[int]], np.ndarray]


class GuardError(Exception):
    """A guard did not hold."""


@operation(kind=Kind.INPUT, describe=unlisted)
def given(shape: Shape, index: int) -> Node:
    """The row's input number `index`."""
    return new_node("given", (), shape, index=index)


@operation(kind=Kind.STEP_INPUT, describe=unlisted)
def token() -> Node:
    """The id that the step is fed, a scalar."""
    return new_node("token", (), ())


@operation(kind=Kind.STEP_INPUT, describe=unlisted)
def slot(shape: Shape, index: int) -> Node:
    """State that is carried from step to step."""
    return new_node("slot", (), shape, index=index)


@operation(lambda value: value, kind=Kind.CONSTANT, describe=unlisted)
def const(value: Any) -> Node:
    """A C-contiguous array, the same for every row."""
    array = np.asarray(value, np.float32, order="C")
    return new_node("const", (), array.shape, value=array)


@operation(lambda dim: dim, kind=Kind.OPAQUE, describe=unlisted)
def size(dim: Number) -> Node:
    """A run-time size or a Real as a scalar, rounded once. The row is faulted where it has no value."""
    return new_node("size", (), (), dim=dim) if isinstance(dim, (Size, Real)) else const(dim)


@operation(lambda shape: np.arange(*shape))
def _iota(shape: Shape) -> Node:
    require(len(shape) == 1, "iota is a vector")
    return new_node("iota", (), shape)


def iota(length: Dim) -> Node:
    """0, 1, 2 and so on."""
    return _iota((length,))


def _bind(x: np.ndarray, symbol: int, symbols: list[int]) -> int:
    require(x >= 1, "a size read from a tensor is below 1")
    symbols.append(int(x))
    return 0


@operation(_bind, kind=Kind.EFFECT, needs_host=lambda node: True, describe=unlisted)
def bind(x: Node, symbol: int) -> Node:
    """Sets a symbol to a scalar; faults the row unless that is a whole number in [1, 2**24]. Start only."""
    require(x.shape == (), "bind takes a scalar")
    return new_node("bind", (x,), (), symbol=symbol)


def _guard(x: np.ndarray, reason: str) -> int:
    if not x:
        raise GuardError(reason)
    return 0


@operation(_guard, kind=Kind.EFFECT, describe=unlisted)
def guard(x: Node, reason: str) -> Node:
    """Faults the row if the scalar is 0."""
    require(x.shape == (), "guard takes a scalar")
    return new_node("guard", (x,), (), reason=reason)


def _host(*operands: np.ndarray, call: HostCall, symbols: list[int], **_: Any) -> np.ndarray:
    return call([np.array(x, np.float32) for x in operands], symbols)


@operation(
    _host, kind=Kind.OPAQUE, needs_host=lambda node: True, describe=lambda n: f"{n['label']} (in PyTorch)"
)
def host(*operands: Node, shape: Shape, call: HostCall, label: str) -> Node:
    """`call(one row's operands, its symbols)` in Python, giving a float32 array.

    The row gets a GUARD fault if the call raises an Exception or returns another shape. The call may have a
    method `together(each row's operands, their symbols)`, which gives every row's result or else None.
    """
    return new_node("host", operands, shape, call=call, label=label)
