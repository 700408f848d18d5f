"""Loops. A body is made of ordinary nodes: those that depend on the loop's `position` run on every turn.

So rewrites work inside a body as they do outside, and what does not depend on the loop runs once, before it.
Shapes inside a body do not depend on the position.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..definitions import Kind, operation
from ..graph import Node, body_of, ordered
from ..sizes import Dim
from .nodes import new_node, require, unlisted
from .sources import iota

DEEPEST_LOOP = 8


@operation(kind=Kind.LOOP_INPUT, describe=unlisted)
def _position(places: Node, reverse: bool, depth: int) -> Node:
    require(places.rank == 1 and not places.loops and depth < DEEPEST_LOOP, "position has the wrong operand")
    return new_node("position", (places,), (), reverse=reverse, depth=depth)


def position(length: Dim, reverse: bool = False, depth: int = 0) -> Node:
    """A scalar that runs from 0 to length - 1, or back. `depth` is the number of loops around this one."""
    return _position(iota(length), reverse, depth)


def _length(position: Node) -> Dim:
    return position.inputs[0].shape[0]


def _require_outside(x: Node, position: Node) -> None:
    require(position.op == "position", f"{position} is not a loop's position")
    require(all(depth < position["depth"] for depth in x.loops), f"{x} is not known before the loop")


@operation(lambda x, position: x[int(position)], kind=Kind.OPAQUE, describe=unlisted)
def element(x: Node, position: Node) -> Node:
    """`x[position]`, for an x that has one entry for each position."""
    _require_outside(x, position)
    require(x.shape[:1] == (_length(position),), f"{x} does not have the loop's length")
    return new_node("element", (x, position), x.shape[1:])


@operation(kind=Kind.LOOP_INPUT, describe=unlisted)
def carried(position: Node, initial: Node, index: int) -> Node:
    """A state as a turn begins. `index` tells a loop's states apart."""
    _require_outside(initial, position)
    return new_node("carried", (position, initial), initial.shape, index=index)


class Loop(NamedTuple):
    """The operands of a `scan`."""

    position: Node
    updates: dict[Node, Node]  # each carried state's next value
    outputs: list[Node]
    stop: Node | None
    guards: list[Node]

    @staticmethod
    def of(scan: Node) -> Loop:
        return _split(scan.inputs[0], scan.inputs[1:], **scan.attrs)

    @property
    def length(self) -> Dim:
        return _length(self.position)


def _split(position: Node, operands: Sequence[Node], states: int, outputs: int, stops: bool) -> Loop:
    require(len(operands) >= 2 * states + outputs + stops, "scan has too few operands")
    rest = list(operands[2 * states :])
    stop = rest.pop(outputs) if stops else None
    # A guard that became something else always holds.
    guards = [x for x in rest[outputs:] if x.op == "guard"]
    return Loop(position, dict(zip(operands[:states], operands[states:])), rest[:outputs], stop, guards)


def _describe(scan: Node) -> str:
    counts = Counter(name for x in body_of(scan) if (name := x.definition.describe(x)))
    work = ", ".join(name + f" ({n} times)" * (n > 1) for name, n in counts.items())
    return f"loop {'until a stop' if scan['stops'] else 'over positions'}: {work}"


@operation(
    kind=Kind.OPAQUE,
    needs_host=lambda scan: scan["stops"] or any(x.definition.needs_host(x) for x in body_of(scan)),
    multiply_adds=lambda scan: (
        Loop.of(scan).length * sum(x.definition.multiply_adds(x) for x in body_of(scan))
    ),
    describe=_describe,
)
def _scan(position: Node, *operands: Node, states: int, outputs: int, stops: bool) -> Node:
    """Only `result` nodes read a scan."""
    require(position.op == "position", "scan has no position")
    parts, depth = _split(position, operands, states, outputs, stops), position["depth"]
    require(len(parts.updates) == states, "a state is carried twice")
    for state, update in parts.updates.items():
        require(state.op == "carried" and state.inputs[0] is position, f"{state} is not a state of this loop")
        require(state.shape == update.shape, f"a turn changes {state} to {update}")
    require(parts.stop is None or parts.stop.shape == (), "a loop's stop is not a scalar")
    require(all(inner <= depth for x in operands for inner in x.loops), "a value leaves an inner loop")
    values = operands[: 2 * states + outputs + stops]
    require(all(x.kind is not Kind.EFFECT and x.op != "scan" for x in values), "an operand has no value")
    scan = new_node(
        "scan", (position, *values, *parts.guards), (), states=states, outputs=outputs, stops=stops
    )
    for x in ordered(scan.inputs, through=lambda node: node.inputs if depth in node.loops else ()):
        if x.kind is Kind.LOOP_INPUT and max(x.loops) == depth:
            require(x is position or x in parts.updates, f"{x} belongs to another loop")
    return scan


@operation(lambda scan, index: scan[index], kind=Kind.OPAQUE, describe=unlisted)
def result(scan: Node, index: int) -> Node:
    """The final states come first, then the stacked outputs, and last the number of turns."""
    require(scan.op == "scan" and index <= scan["states"] + scan["outputs"], "no such result of a scan")
    parts = Loop.of(scan)
    shapes = [*(x.shape for x in parts.updates), *((parts.length, *x.shape) for x in parts.outputs), ()]
    return new_node("result", (scan,), shapes[index], index=index)


class LoopResults(NamedTuple):
    finals: list[Node]
    stacked: list[Node]  # each output as [length, ...], by position; zeros at positions after a stop
    turns: Node


def loop(
    position: Node,
    updates: Mapping[Node, Node],
    outputs: Sequence[Node] = (),
    stop: Node | None = None,
    guards: Sequence[Node] = (),
) -> LoopResults:
    """A turn for each position, or up to the first turn whose `stop` is not 0."""
    operands = [*updates, *updates.values(), *outputs, *([] if stop is None else [stop]), *guards]
    scan = _scan(position, *operands, states=len(updates), outputs=len(outputs), stops=stop is not None)
    *results, turns = (result(scan, index) for index in range(len(updates) + len(outputs) + 1))
    return LoopResults(results[: len(updates)], results[len(updates) :], turns)
