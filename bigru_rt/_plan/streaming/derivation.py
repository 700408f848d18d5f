"""Goes through the whole-signal plan, and gives each node to the rule for its operation."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Sequence

import numpy as np

from .. import build, ops
from ..graph import Node, Plan, ordered
from ..sizes import Dim, Real, symbol
from . import local_rules, running_rules, tracks
from .known import Known, Value, frame_shape
from .lengths import Lengths, NotCausal
from .patterns import SETTLED_HOPS
from .recurrences import NEUTRAL
from .step import ALWAYS, Span, StepBuilder, ceil_div, rows_at
from .tracks import Still, Track, common_block


class Derivation(Known):
    def __init__(self, lengths: Lengths, step: StepBuilder) -> None:
        super().__init__(lengths, step)
        self._results: dict[Node, list[Value]] = {}  # of each scan

    def take_inputs(self, inputs: Sequence[Node]) -> None:
        lengths, step = self.lengths, self.step
        signal, offset = lengths.of(symbol(0)), 0
        for node in inputs:
            shape = frame_shape(node, lengths)
            columns = build.narrow(step.frames, 1, offset, math.prod(shape))
            block = build.reshape(columns, (columns.shape[0], *shape))
            track = tracks.computed(step, node, step.block(signal, step.lead), block)
            # An input without a time axis comes again with every frame.
            self._values[node] = self._latest(track) if node.is_static else track
            offset += math.prod(shape)

    def _latest(self, track: Track) -> Still:
        return Still(build.select(tracks.last_positions(self.step, track, 1).node, 0, 0), ready=0)

    def derive(self, roots: Sequence[Node]) -> None:
        for node in ordered(roots, self._values, lambda each: each.reads):
            try:
                if node.op == "scan":
                    self._results[node] = running_rules.scan(self, node)
                else:
                    self._values[node] = self._value(node)
            except NotCausal as error:
                if (repeating := self._repeating(node)) is not None:
                    self._values[node] = repeating
                else:
                    self.refused[node] = error

    def _value(self, node: Node) -> Value:
        if node.op == "result":
            if node.inputs[0] in self.refused:
                raise self.refused[node.inputs[0]]
            return self._results[node.inputs[0]][node["index"]]
        if node.op == "reduce" and node.inputs[0].op == "reshape" and not node.rank and node["fn"] in NEUTRAL:
            return running_rules.reduce_all(self, node, node.inputs[0].inputs[0])
        time = self.lengths.time_axis(node)
        if node.op == "concat" and node["axis"] == time:
            return local_rules.concat(self, node)
        if node.op == "gather" and self.lengths.time_axis(node.inputs[0]) == 0:
            return self._resampled(node)
        operands = [*map(self.maybe_folded, node.inputs)]
        if node.op == "size":
            return self.size(node["dim"])
        if node.op == "view":
            return local_rules.view(self, node, node.shape)
        if node.op == "iota" and time is not None:
            length = self.length(node)
            return Track(length, ALWAYS, lambda first, count: self.step.positions(Span(length, first, count)))
        stills = [x for x in operands if isinstance(x, Still)]
        if time is None and len(stills) == len(operands):
            inputs = [x.node for x in stills]
            return Still.of(ops.construct(node.op, inputs, self.shape(node), node.attrs), stills)
        if time is None:
            if node.op == "reduce" and node["fn"] in NEUTRAL:
                return running_rules.reduce(self, node.inputs[0], node["fn"])
        elif node.op == "reshape":
            return local_rules.reshape(self, node)
        elif node.op == "cumulative" and time == node.rank - 1:
            return running_rules.cumulative(self, node)
        elif node.op == "convolution" and time >= node.rank - 3:
            return local_rules.convolution(self, node)
        elif node.definition.step and time == node.rank - 2:
            return running_rules.recurrence(self, node)
        elif local_rules.is_by_position(self, node, time):
            return local_rules.by_position(self, node, time)
        name = node.definition.describe(node) or node.op
        if node.op == "host":
            raise NotCausal(f"{node['label']} has no native kernel, so it may mix positions")
        raise NotCausal(f"its {name} needs all positions at once")

    def _pattern_at(self, node: Node, span: Span) -> tuple[Node, Node]:
        """The node at these positions, or at like ones of a younger stream; and that stream's step."""
        step = self.step.no_older_than(SETTLED_HOPS + 1 + max(ceil_div(-span.first, span.length.rate), 0))
        derivation = _KnowingTheEnd(self.lengths, step)
        derivation.derive([node])
        track = derivation.track(node)
        if track.lag != ALWAYS:
            raise NotCausal("it computes with the length of the whole signal")
        return track.at(span), step.number

    def _repeating(self, node: Node) -> Track | None:
        """A sequence that needs the signal's length only near its end."""
        with contextlib.suppress(NotCausal):
            if pattern := self.lengths.pattern(node, 0):
                length = self.length(node)
                lag = self.step.certain_lag(length) + pattern.margin
                self._pattern_at(node, Span(length, -lag, 1))
                return Track(length, lag, lambda *place: self._pattern_at(node, Span(length, *place))[0])
        return None

    def _resampled(self, node: Node) -> Track:
        """A gather of positions that keep pace with the present one, as in an interpolation."""
        source, index = self.track(node.inputs[0]), node.inputs[1]
        if not (pattern := self.lengths.pattern(index, source.length.rate)):
            raise NotCausal("which positions it reads depends on the signal or on its whole length")
        length, pace = self.length(node), source.length.rate

        def reach(lag: int, bounds: np.ndarray) -> np.ndarray:
            hops, phases = np.divmod(np.arange(-lag, length.rate - lag), length.rate)
            return np.asarray(hops * pace + bounds[phases], np.int64)

        lags = itertools.count(self.step.certain_lag(length) + pattern.margin)
        lag = next(lag for lag in lags if reach(lag, pattern.highest).max() < pace - source.lag)
        span = common_block(self.step, length, [Track(length, lag, source.window, source.ready)], ALWAYS)
        low, high = (
            int(reach(-span.first, pattern.lowest).min()),
            int(reach(-span.first, pattern.highest).max()),
        )
        places, number = self._pattern_at(index, span)
        places = build.apply("sub", places, build.apply("add", build.apply("mul", number, pace), low))
        table = source.window(low, pace * (self.step.steps - 1) + high - low + 1)
        return tracks.computed(self.step, node, span, rows_at(table, places))


class _KnowingTheEnd(Derivation):
    """For the nodes of a pattern, whose sizes stand for where the signal ends."""

    def size(self, dim: Dim | Real) -> Still:
        if isinstance(dim, Real) or self.lengths.fixed(dim) is not None:
            return super().size(dim)
        return Still(self.step.final_size(self.lengths.of(dim)))

    def _repeating(self, node: Node) -> None:
        return None


def input_width(plan: Plan, lengths: Lengths) -> int:
    return sum(math.prod(frame_shape(x, lengths)) for x in plan.inputs)


def refusals(plan: Plan) -> dict[Node, NotCausal]:
    """Why each output that cannot be computed frame by frame cannot."""
    lengths = Lengths(plan)
    step = StepBuilder(lengths.hop, 0, input_width(plan, lengths), True, 1, {})
    derivation = Derivation(lengths, step)
    derivation.take_inputs(plan.inputs)
    derivation.derive(plan.outputs)
    return {x: derivation.refused[x] for x in plan.outputs if x in derivation.refused}
