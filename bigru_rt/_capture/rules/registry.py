"""The table of rules, and what they share."""

from __future__ import annotations

import contextvars
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch

from ..._plan import build
from ..._plan.graph import Node
from ..._plan.sizes import Dim
from ..numbers import as_node
from ..trace import Trace, active

F = TypeVar("F", bound=Callable[..., Any])
RULES: dict[str, Callable[..., Any]] = {}


class Call(NamedTuple):
    """The real call that a rule stands for, for the few rules that depend on dtypes."""

    args: tuple[Any, ...]
    options: dict[str, Any]
    result: Any
    function: Callable[..., Any]


@dataclass(frozen=True)
class Index:
    """A tensor between square brackets."""

    node: Node
    is_mask: bool
    trues: int = 0  # of a mask, in this recording


call: contextvars.ContextVar[Call] = contextvars.ContextVar("call")


def rule(names: str) -> Callable[[F], F]:
    def register(function: F) -> F:
        RULES.update(dict.fromkeys(names.split(), function))
        return function

    return register


def trace() -> Trace:
    return active.get()


def result_dtype() -> torch.dtype:
    return call.get().result.dtype


def apply(fn: str, *operands: Any) -> Node:
    nodes = [as_node(x) for x in operands]
    trace().assume_broadcast([x.shape for x in nodes])
    return build.apply(fn, *nodes)


def expand(x: Any, shape: Sequence[Dim]) -> Node:
    node = as_node(x)
    trace().assume_broadcast([node.shape], tuple(shape))
    return build.expand(node, shape)


def listed(values: Sequence[Any]) -> list[Any]:
    """`f(1, 2)` and `f((1, 2))` mean the same."""
    return list(values[0] if len(values) == 1 and isinstance(values[0], (list, tuple)) else values)


def sizes(values: Sequence[Any]) -> list[Dim]:
    return [trace().dim(value) for value in listed(values)]


def axes_of(x: Node, dim: Any) -> list[int]:
    """A reduction's axes: all of them unless some are named."""
    named = [] if dim is None else listed([dim])
    return sorted(axis % x.rank for axis in named) if named and x.rank else list(range(x.rank))
