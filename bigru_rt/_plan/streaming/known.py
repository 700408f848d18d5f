"""What a step knows so far of the nodes of the whole-signal plan."""

from __future__ import annotations

from typing import TypeAlias

from .. import build, ops
from ..graph import Node
from ..sizes import Dim, Real, Shape
from .lengths import Length, Lengths, NotCausal
from .step import StepBuilder
from .tracks import Reading, Still, Track

Value: TypeAlias = Track | Still
FOLDED = "it reshapes the time axis together with an axis before it"


def frame_shape(node: Node, lengths: Lengths) -> tuple[int, ...]:
    """Its shape without the time axis."""
    return tuple(size for size in map(lengths.fixed, node.shape) if size is not None)


class Known:
    def __init__(self, lengths: Lengths, step: StepBuilder) -> None:
        self.lengths, self.step = lengths, step
        self._values: dict[Node, Value] = {}
        self.refused: dict[Node, NotCausal] = {}  # which matters only once something reads the node
        self.guards: list[tuple[Still, str]] = []  # what must not be 0 in loops, and why

    def maybe_folded(self, node: Node) -> Value:
        if node in self.refused:
            raise self.refused[node]
        return self._values[node]

    def __getitem__(self, node: Node) -> Value:
        value = self.maybe_folded(node)
        if isinstance(value, Track) and value.folds > 1:
            raise NotCausal(FOLDED)
        return value

    def still(self, node: Node) -> Still:
        value = self[node]
        assert isinstance(value, Still)
        return value

    def track(self, node: Node) -> Track:
        value = self[node]
        assert isinstance(value, Track)
        return value

    def time(self, node: Node) -> int:
        time = self.lengths.time_axis(node)
        assert time is not None
        return time

    def length(self, node: Node) -> Length:
        length = self.lengths.of(node.shape[self.time(node)])
        if not length.rate:
            raise NotCausal("a size depends on where the signal ends")
        return length

    def shape(self, node: Node, count: Dim = 0) -> Shape:
        """Its shape with `count` positions."""
        return tuple(count if size is None else size for size in map(self.lengths.fixed, node.shape))

    def in_place(self, node: Node, block: Node) -> Node:
        """A block of the node, with its time axis where the node has it."""
        return build.move(block, 0, self.time(node))

    def size(self, dim: Dim | Real) -> Still:
        if isinstance(dim, Real):
            raise NotCausal("it computes with the length of the whole signal")
        if (fixed := self.lengths.fixed(dim)) is not None:
            return Still(ops.const(fixed))
        length, hop = self.lengths.of(dim), self.step.hop
        signal = Reading(Length(hop, tuple(range(hop))), self.step.lead)
        return Still(self.step.size_so_far(length), readings=frozenset([signal]))
