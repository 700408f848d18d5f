"""Carries a state from each position to the next: running totals, recurrent layers and loops."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from .. import build, ops
from ..graph import Node
from .step import Span, StepBuilder

NEUTRAL = {"sum": 0, "prod": 1, "max": -math.inf, "min": math.inf, "logsumexp": -math.inf}


class Turn(NamedTuple):
    states: list[Node]
    outputs: list[Node]


def _add(step: StepBuilder, addend: Node) -> Node:
    """Kahan's sum, so that an old stream's total does not drift."""
    total, error = step.slot(addend.shape), step.slot(addend.shape)
    corrected = build.apply("sub", addend, error)
    step.updates[total] = build.apply("add", total, corrected)
    lost = build.apply("sub", build.apply("sub", step.updates[total], total), corrected)
    step.updates[error] = build.apply("where", build.apply("lt", build.apply("abs", lost), math.inf), lost, 0)
    return total


def running_total(step: StepBuilder, span: Span, block: Node, fn: str) -> Node:
    """A reduction over all positions so far."""
    own = build.select(build.reduce(step.blanked(block, span, NEUTRAL[fn]), 0, fn), 0, 0)
    if fn == "sum":
        return step.updates[_add(step, own)]
    slot = step.slot(own.shape)
    step.updates[slot] = build.apply(fn, step.restarted(slot, span, NEUTRAL[fn]), own)
    return step.updates[slot]


def running_totals(step: StepBuilder, span: Span, block: Node, fn: str) -> Node:
    """The same, as of each position of the block."""

    def accumulated(x: Node) -> Node:
        return x if x.shape[0] == 1 else build.along(x, 0, lambda vectors: ops.cumulative(vectors, fn))

    block = step.blanked(block, span, NEUTRAL[fn])
    if fn == "sum":
        own = accumulated(block)
        total = _add(step, build.select(own, 0, span.count - 1))
        return build.unsqueeze(step.updates[total], 0) if span.count == 1 else build.apply("add", total, own)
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

    if span.count == 1:
        finals, outputs = masked_turn(slots, lambda block: build.select(block, 0, 0))
        outputs = [build.unsqueeze(x, 0) for x in outputs]
    else:
        position = ops.position(span.count)
        states = [ops.carried(position, slot, index=k) for k, slot in enumerate(slots)]
        updates, outputs = masked_turn(states, lambda block: ops.element(block, position))
        finals, outputs, _ = ops.loop(position, dict(zip(states, updates)), outputs)
    step.updates |= zip(slots, finals)
    return Turn(finals, outputs)
