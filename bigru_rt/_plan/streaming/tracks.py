"""What a step knows of each value of the whole-signal plan.

A value with a time axis is a `Track`. By the end of step k, its positions below `(k + 1) * rate - lag` can be
had. Positions that the sequence does not have hold anything, and never reach one that it has.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from .. import build, ops
from ..graph import Node
from ..rewriting import broadcast_axes
from ..sizes import Dim
from .lengths import Length, NotCausal
from .step import ALWAYS, Span, StepBuilder, across, ceil_div, rows_at


class Reading(NamedTuple):
    """A sequence that is followed to its end, at a lag."""

    length: Length
    lag: int

    def steps(self, frames: int) -> int:
        """How many steps it takes to get through a signal of this length."""
        return ceil_div(self.length.at(frames) + self.lag, self.length.rate)


@dataclass(frozen=True)
class Still:
    """A value without a time axis. With `readings` it is a summary: it covers the positions read so far."""

    node: Node
    ready: int = ALWAYS  # the first step in which it is known
    readings: frozenset[Reading] = frozenset()

    @staticmethod
    def of(node: Node, sources: Sequence[Still]) -> Still:
        readings = frozenset[Reading]().union(*(x.readings for x in sources))
        return Still(node, max((x.ready for x in sources), default=ALWAYS), readings)


@dataclass(frozen=True)
class Track:
    length: Length
    lag: int
    window: Callable[
        [int, Dim], Node
    ]  # from a span's `first` and `count`, its values with the positions first
    ready: int = ALWAYS  # the first step in which the padding before it is known
    # If not 1, its axis is so many sequences one after another, and so is each window of it. Its windows must
    # then begin and end with a step. 0 where all positions are alike, so that any order will do.
    folds: int = 1

    def at(self, span: Span) -> Node:
        return self.window(span.first, span.count)


def for_each_position(value: Still) -> Still:
    if value.readings:
        raise NotCausal("it gives each position something about the whole signal, such as its mean or length")
    return value


def require_one_rate(length: Length, operands: Sequence[Track | Still]) -> None:
    if any(isinstance(x, Track) and x.length.rate != length.rate for x in operands):
        raise NotCausal("it combines sequences that grow at different rates")


def common_block(step: StepBuilder, length: Length, operands: Sequence[Track | Still], least: int) -> Span:
    """The latest positions at which all the operands can be had."""
    require_one_rate(length, operands)
    lags = [x.lag for x in operands if isinstance(x, Track)] + [x.ready * length.rate for x in operands]
    lag = max([least, *lags])
    return step.block(length, lag if lag > ALWAYS // 2**16 else step.certain_lag(length))


def computed(step: StepBuilder, key: Hashable, span: Span, block: Node) -> Track:
    """A sequence of which each step computes a block. A slot keeps as much of its past as is read."""
    rate, kept, frame = span.length.rate, step.histories.get(key, 0), block.shape[1:]
    recent = block
    if kept:
        # The slot holds the block too, so that the step can compute `recent` in place.
        slot = step.slot((kept + rate, *frame))
        recent = build.concat([build.narrow(slot, 0, rate, kept), block], 0)
        step.updates[slot] = build.narrow(recent, 0, span.count - rate, kept + rate)

    def window(first: int, count: Dim) -> Node:
        past = span.first - first
        if past > kept:  # only in the dry run
            step.histories[key] = max(step.histories.get(key, 0), past)
            return build.full((count, *frame), 0)
        return (
            build.narrow(block, 0, -past, count) if past <= 0 else build.narrow(recent, 0, kept - past, count)
        )

    return Track(span.length, -span.first, window)


def sliding(
    source: Track, length: Length, stride: int, low: int, high: int, compute: Callable[[Node, Dim], Node]
) -> Track:
    """Position p is a function of the source's positions from `p * stride + low` to `p * stride + high`."""
    if stride * length.rate != source.length.rate:
        raise NotCausal("it reads positions ever further from the present one")

    def window(first: int, count: Dim) -> Node:
        return compute(source.window(first * stride + low, (count - 1) * stride + high - low + 1), count)

    lag = ALWAYS if source.lag == ALWAYS else ceil_div(high + source.lag + 1, stride) - 1
    return Track(length, lag, window, source.ready, max(source.folds, 1))


def repeated(value: Still, length: Length) -> Track:
    node = for_each_position(value).node
    return Track(length, ALWAYS, lambda _, count: build.expand(node, (count, *node.shape)), value.ready, 0)


def tabled(step: StepBuilder, table: Still, length: Length) -> Track:
    """The rows of a table. The stream ends with an error before it runs out of them."""
    node = for_each_position(table).node

    def window(first: int, count: Dim) -> Node:
        return rows_at(node, step.positions(Span(length, first, count)))

    return Track(length, ALWAYS, window, table.ready)


def padded(
    step: StepBuilder,
    source: Track,
    length: Length,
    left: Sequence[Still],
    right: Sequence[tuple[Length, Still]],
) -> Track:
    """Each part has its positions first. A part on the right comes with the place where it begins."""
    sizes = [ops.concrete(part.node.shape[:1], ())[0] for part in left]
    shift = sum(sizes)

    def rows(part: Node, places: Node) -> Node:
        if part.shape[0] == 1 or 0 in broadcast_axes(part):
            return build.narrow(part, 0, 0, 1)
        return rows_at(part, places)

    def window(first: int, count: Dim) -> Node:
        span, values, end = Span(length, first, count), source.window(first - shift, count), shift
        for part, size in zip(left[::-1], sizes[::-1]):
            if (early := step.before(span, end)) is not None:
                places = build.apply("sub", step.positions(span), end - size)
                values = build.apply("where", across(early, values), rows(part.node, places), values)
            end -= size
        for begin, part in right if step.is_edge else ():
            places = step.beyond(span, begin)
            late = across(build.apply("le", 0, places), values)
            values = build.apply("where", late, rows(part.node, places), values)
        return values

    lag = max(source.lag, step.certain_lag(source.length)) if right or source.lag == ALWAYS else source.lag
    parts = [*map(for_each_position, left), *(part for _, part in right)]
    # What follows the end may describe the signal, which must then have been read to its end.
    waits = [
        (reading.steps(frames) - 1) * length.rate - begin.at(frames)
        for begin, part in right
        for reading in part.readings
        for frames in range(step.hop)
    ]
    return Track(length, max([lag - shift, *waits]), window, max([source.ready, *(x.ready for x in parts)]))


def first_positions(step: StepBuilder, source: Track, low: int, count: int) -> Still:
    """Some fixed positions, which a slot keeps from the step in which the last of them arrives."""
    ready = max((low + count - 1 + source.lag) // source.length.rate, source.ready, 0)
    step.steady_step = max(step.steady_step, ready + 1)
    arriving = source.window(low - ready * source.length.rate, count)
    slot = step.slot(arriving.shape)
    if step.is_edge:
        step.updates[slot] = build.apply("where", build.apply("eq", step.number, ready), arriving, slot)
    return Still(step.updates[slot], ready)


def last_positions(step: StepBuilder, source: Track, count: int) -> Still:
    span = common_block(step, source.length, [source], step.certain_lag(source.length))
    block = source.at(span)
    slot = step.slot((count, *block.shape[1:]))
    recent = build.concat([slot, block], 0)
    if step.is_edge:
        present = build.apply("neg", build.select(step.beyond(span, source.length), 0, 0))
        moved = build.apply("min", build.apply("max", present, 0), ops.size(span.count))
        step.updates[slot] = rows_at(recent, build.apply("add", ops.iota(count), moved))
    else:
        step.updates[slot] = build.narrow(recent, 0, span.count, count)
    return Still(step.updates[slot], readings=frozenset([Reading(source.length, -span.first)]))
