"""One row of a plan in plain NumPy: how constants are folded, and what backends are tested against."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np

from .definitions import Kind
from .graph import Node, body_of
from .ops import GuardError as GuardError
from .ops import Loop, concrete
from .sizes import evaluate_real


@functools.cache
def _takes_symbols(function: Callable[..., Any]) -> bool:
    return inspect.isfunction(function) and "symbols" in inspect.signature(function).parameters


def compute(node: Node, operands: list[np.ndarray], symbols: list[int]) -> Any:
    """One node's value. A `bind` appends its symbol."""
    definition, arguments = node.definition, {name: node[name] for name in node.attrs}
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
    """Adds each node to `values`, in order. Inputs, slots and the token must be there already.

    Nodes inside a loop are left to their scan.
    """
    for node in nodes:
        if not node.loops:
            _evaluate(node, values, symbols, dtype)


def _evaluate(node: Node, values: dict[Node, Any], symbols: list[int], dtype: type) -> None:
    if node.op == "scan":
        values[node] = _run_scan(node, values, symbols, dtype)
    elif node.kind not in (Kind.INPUT, Kind.STEP_INPUT, Kind.LOOP_INPUT):
        values[node] = np.asarray(compute(node, [values[x] for x in node.inputs], symbols), dtype)


def _run_scan(scan: Node, outer: dict[Node, Any], symbols: list[int], dtype: type) -> list[Any]:
    loop = Loop.of(scan)
    positions = range(*concrete((loop.length,), symbols))[:: -1 if loop.position["reverse"] else 1]
    states = {state: outer[state.inputs[1]] for state in loop.updates}
    stacked: list[np.ndarray] = [
        np.zeros((len(positions), *concrete(x.shape, symbols)), dtype) for x in loop.outputs
    ]
    values, turns = {x: outer[x] for x in scan.reads}, 0
    for position in positions:
        values |= states | {loop.position: np.asarray(position, dtype)}
        for node in body_of(scan):
            _evaluate(node, values, symbols, dtype)
        for array, output in zip(stacked, loop.outputs):
            array[position] = values[output]
        states, turns = {state: values[update] for state, update in loop.updates.items()}, turns + 1
        if loop.stop is not None and values[loop.stop]:
            break
    return [*states.values(), *stacked, turns]
