"""One row of a plan in plain NumPy: how constants are folded, and what backends are tested against."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .definitions import Kind
from .graph import Node
from .ops import GuardError as GuardError
from .ops import concrete
from .sizes import evaluate_real


@functools.cache
def _takes_symbols(function: Callable[..., Any]) -> bool:
    return inspect.isfunction(function) and "symbols" in inspect.signature(function).parameters


def compute(node: Node, operands: list[np.ndarray], symbols: list[int]) -> Any:
    """One node's value. A `bind` appends its symbol."""
    definition, arguments = node.definition, dict(node.attrs)
    assert definition.evaluate is not None
    for name, annotation in definition.argument_types.items():
        if annotation == "Shape":
            arguments[name] = concrete(arguments.get(name, node.shape), symbols)
        elif annotation == "Number":
            arguments[name] = evaluate_real(arguments[name], symbols)
    if _takes_symbols(definition.evaluate):
        arguments["symbols"] = symbols
    with np.errstate(all="ignore"):
        return definition.evaluate(*operands, **arguments)


def evaluate_nodes(
    nodes: Iterable[Node], values: dict[Node, np.ndarray], symbols: list[int], dtype: type = np.float64
) -> None:
    """Adds each node to `values`, in order. Inputs, slots and the token must be there already."""
    for node in nodes:
        if node.kind not in (Kind.INPUT, Kind.STEP_INPUT):
            values[node] = np.asarray(compute(node, [values[x] for x in node.inputs], symbols), dtype)
