"""A step that is being built: its inputs, its slots, and where in the signal it is."""

from __future__ import annotations

import copy
from collections.abc import Hashable
from dataclasses import dataclass

from .. import build, ops
from ..graph import Node
from ..sizes import Dim, Shape
from .lengths import Length

END_UNKNOWN = 2**22  # stands for the number of frames that remain, until the stream is flushed
ALWAYS = -(2**40)  # the lag of what can be had for any position, and the step from which a constant is known


@dataclass(frozen=True)
class Span:
    """In step k, `count` positions of a sequence, from position `k * length.rate + first` on."""

    length: Length
    first: int
    count: Dim


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def across(mask: Node, x: Node) -> Node:
    """A value for each position, against x, which has its positions first."""
    return build.arrange(mask, [0, *[None] * (x.rank - 1)])


class StepBuilder:
    """An edge step checks its positions against both ends of the signal. A steady step is clear of both.

    A steady step may stand for several: `steps` is then a symbol. All kinds have the same slots.
    """

    def __init__(
        self, hop: int, lead: int, width: int, is_edge: bool, steps: Dim, histories: dict[Hashable, int]
    ) -> None:
        self.hop, self.lead, self.is_edge, self.steps = hop, lead, is_edge, steps
        self.histories = histories  # how many past positions are read of each sequence; a dry run fills it
        self.frames, self.clock = ops.given((hop * steps, width), 0), ops.given((2,), 1)
        # `remaining` is how many frames the signal has from `number * hop` on.
        self.number, self.remaining = (build.select(self.clock, 0, k) for k in range(2))
        self.updates: dict[Node, Node] = {}  # each slot's next value
        self.first_step, self.steady_step = 0, 0
        self.adds_by_step = False  # whether several steps add up a running sum as single steps would

    def slot(self, shape: Shape) -> Node:
        """It begins as zeros."""
        slot = ops.given(shape, 2 + len(self.updates))
        self.updates[slot] = slot
        return slot

    def block(self, length: Length, lag: int) -> Span:
        """The positions that a step computes of a sequence. Position 0 may be due before the first frame."""
        self.first_step = min(self.first_step, lag // length.rate)
        return Span(length, -lag, length.rate * self.steps)

    def certain_lag(self, length: Length) -> int:
        """The least lag at which a position exists whenever the signal may end."""
        return length.rate - length.at(self.hop - self.lead)

    def positions(self, span: Span) -> Node:
        return build.apply("add", self._offsets(span), build.apply("mul", self.number, span.length.rate))

    def _offsets(self, span: Span) -> Node:
        return build.apply("add", ops.iota(span.count), span.first)

    def _size(self, length: Length, frames: Node) -> Node:
        if self.hop == 1:
            return build.apply("add", build.apply("mul", frames, length.rate), length.offsets[0])
        hops = build.apply("floor", build.apply("div", frames, self.hop))
        remainder = build.apply("sub", frames, build.apply("mul", hops, self.hop))
        offset = ops.gather(ops.const(length.offsets), remainder)
        return build.apply("add", build.apply("mul", hops, length.rate), offset)

    def size_so_far(self, length: Length) -> Node:
        """The size, if the signal ended with this step's frames."""
        taken = ops.size(self.hop * self.steps - self.lead)
        own = self._size(length, build.apply("min", taken, self.remaining) if self.is_edge else taken)
        return build.apply("add", build.apply("mul", self.number, length.rate), own)

    def final_size(self, length: Length) -> Node:
        """The size once the signal has ended, and until then a size that is far off."""
        rest = self._size(length, self.remaining)
        return build.apply("add", build.apply("mul", self.number, length.rate), rest)

    def no_older_than(self, number: int) -> StepBuilder:
        """For what repeats with every step, which float32 could not compute at an old stream's positions."""
        younger = copy.copy(self)
        younger.number = build.apply("min", self.number, number)
        return younger

    def beyond(self, span: Span, end: Length) -> Node:
        """How far each position lies past a place that moves with the signal's end. For edge steps."""
        return build.apply("sub", self._offsets(span), self._size(end, self.remaining))

    def before(self, span: Span, place: int) -> Node | None:
        """Which positions lie before a fixed place. None in a steady step, where none does."""
        self.steady_step = max(self.steady_step, ceil_div(place - span.first, span.length.rate))
        return build.apply("lt", self.positions(span), place) if self.is_edge else None

    def outside(self, span: Span) -> Node | None:
        """Which positions the sequence does not have. None in a steady step."""
        early = self.before(span, 0)
        if early is None:
            return None
        return build.apply("max", early, build.apply("le", 0, self.beyond(span, span.length)))

    def blanked(self, x: Node, span: Span, value: float) -> Node:
        """x, with this value at the positions that its sequence does not have."""
        outside = self.outside(span)
        return x if outside is None else build.apply("where", across(outside, x), value, x)

    def restarted(self, slot: Node, span: Span, value: float) -> Node:
        """The slot, or this value while the span has no position behind it."""
        early = self.before(span, 1)
        return slot if early is None else build.apply("where", build.select(early, 0, 0), value, slot)


def rows_at(table: Node, places: Node) -> Node:
    """The table's nearest row to each place."""
    return build.take(
        table, 0, build.apply("min", build.apply("max", places, 0), ops.size(table.shape[0] - 1))
    )
