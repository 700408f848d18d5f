"""Carries a state from each position to the next: running totals, recurrent layers and loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import build, ops
from ..graph import Node
from ..sizes import Dim
from .step import Span, StepBuilder

NEUTRAL = {"sum": 0, "prod": 1, "max": -math.inf, "min": math.inf, "logsumexp": -math.inf}


class Turn(NamedTuple):
    states: list[Node]
    outputs: list[Node]


def _carry(
    step: StepBuilder,
    slots: list[Node],
    count: Dim,
    turn: Callable[[list[Node], Callable[[Node], Node]], Turn],
) -> Turn:
    """Takes the slots through so many turns. Each is told how to get its own element of a block."""
    if count == 1:
        finals, outputs = turn(slots, lambda block: build.select(block, 0, 0))
        outputs = [build.unsqueeze(x, 0) for x in outputs]
    else:
        position = ops.position(count)
        states = [ops.carried(position, slot, index=k) for k, slot in enumerate(slots)]
        updates, outputs = turn(states, lambda block: ops.element(block, position))
        finals, outputs, _ = ops.loop(position, dict(zip(states, updates)), outputs)
    step.updates |= zip(slots, finals)
    return Turn(finals, outputs)


def _added(total: Node, error: Node, addend: Node) -> list[Node]:
    """Kahan's sum, so that an old stream's total does not drift."""
    corrected = build.apply("sub", addend, error)
    following = build.apply("add", total, corrected)
    lost = build.apply("sub", build.apply("sub", following, total), corrected)
    return [following, build.apply("where", build.apply("lt", build.apply("abs", lost), math.inf), lost, 0)]


def _add(step: StepBuilder, addends: Node) -> tuple[Node, Node]:
    """Adds each in turn to a slot. Gives its values before and after each."""

    def turn(states: list[Node], element: Callable[[Node], Node]) -> Turn:
        following = _added(states[0], states[1], element(addends))
        return Turn(following, [states[0], following[0]])

    slots = [step.slot(addends.shape[1:]) for _ in range(2)]
    before, after = _carry(step, slots, addends.shape[0], turn).outputs
    return before, after


def running_total(step: StepBuilder, span: Span, block: Node, fn: str) -> Node:
    """A reduction over all positions so far."""
    own = build.select(build.reduce(step.blanked(block, span, NEUTRAL[fn]), 0, fn), 0, 0)
    if fn == "sum":
        return build.select(_add(step, build.unsqueeze(own, 0))[1], 0, 0)
    slot = step.slot(own.shape)
    step.updates[slot] = build.apply(fn, step.restarted(slot, span, NEUTRAL[fn]), own)
    return step.updates[slot]


def running_totals(step: StepBuilder, span: Span, block: Node, fn: str) -> Node:
    """The same, as of each position of the block."""

    def accumulated(x: Node, axis: int = 0) -> Node:
        return x if x.shape[axis] == 1 else build.along(x, axis, lambda vectors: ops.cumulative(vectors, fn))

    block = step.blanked(block, span, NEUTRAL[fn])
    if fn == "sum":
        parts, size = (step.steps, span.length.rate) if step.adds_by_step else (1, span.count)
        own = accumulated(build.reshape(block, (parts, size, *block.shape[1:])), 1)
        before, after = _add(step, build.select(own, 1, size - 1))
        totals = after if size == 1 else build.apply("add", build.unsqueeze(before, 1), own)
        return build.reshape(totals, block.shape)
    slot = step.slot(block.shape[1:])
    totals = accumulated(
        build.concat([build.unsqueeze(step.restarted(slot, span, NEUTRAL[fn]), 0), block], 0)
    )
    step.updates[slot] = build.select(totals, 0, span.count)
    return build.narrow(totals, 0, 1, span.count)


def recur(
    step: StepBuilder,
    span: Span,
    initial: Sequence[Node],
    blocks: Sequence[Node],
    turn: Callable[[list[Node], list[Node]], Turn],
) -> Turn:
    """Runs `turn(states, each block's element)` along the span. Gives the last states, and blocks."""
    slots = [step.slot(x.shape) for x in initial]
    opening, outside = step.before(span, 1), step.outside(span)

    def masked_turn(states: list[Node], element: Callable[[Node], Node]) -> Turn:
        if opening is None or outside is None:
            return turn(states, [*map(element, blocks)])
        before = [build.apply("where", element(opening), *pair) for pair in zip(initial, states)]
        after, outputs = turn(before, [*map(element, blocks)])
        return Turn([build.apply("where", element(outside), *pair) for pair in zip(before, after)], outputs)

    return _carry(step, slots, span.count, masked_turn)
