"""A rule for each operation, from what a step knows of its operands to what it knows of its result."""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
from collections.abc import Sequence
from typing import TypeAlias

import numpy as np

from .. import build, ops
from ..graph import Node, Plan, body_of, ordered, with_bodies
from ..sizes import Dim, Real, Shape, symbol
from . import tracks
from .lengths import Length, Lengths, NotCausal
from .patterns import SETTLED_HOPS
from .recurrences import NEUTRAL, Turn, recur, running_total, running_totals
from .step import ALWAYS, Span, StepBuilder, ceil_div, rows_at
from .tracks import Reading, Still, Track, common_block, for_each_position

Value: TypeAlias = Track | Still
_FOLDED = "it reshapes the time axis together with an axis before it"


def _replaced(items: Sequence[Dim], axis: int, item: Dim) -> Shape:
    return (*items[:axis], item, *items[axis + 1 :])


def frame_shape(node: Node, lengths: Lengths) -> tuple[int, ...]:
    """Its shape without the time axis."""
    return tuple(size for size in map(lengths.fixed, node.shape) if size is not None)


class Derivation:
    def __init__(self, lengths: Lengths, step: StepBuilder) -> None:
        self._lengths, self._step = lengths, step
        self._values: dict[Node, Value] = {}
        self._results: dict[Node, list[Value]] = {}  # of each scan
        self.refused: dict[Node, NotCausal] = {}  # which matters only once something reads the node
        self.guards: list[tuple[Still, str]] = []  # what must not be 0 in loops, and why

    def take_inputs(self, inputs: Sequence[Node]) -> None:
        lengths, step = self._lengths, self._step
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
        return Still(build.select(tracks.last_positions(self._step, track, 1).node, 0, 0), ready=0)

    def derive(self, roots: Sequence[Node]) -> None:
        for node in ordered(roots, self._values, lambda each: each.reads):
            try:
                if node.op == "scan":
                    self._results[node] = self._scan(node)
                else:
                    self._values[node] = self._value(node)
            except NotCausal as error:
                if (repeating := self._repeating(node)) is not None:
                    self._values[node] = repeating
                else:
                    self.refused[node] = error

    def _maybe_folded(self, node: Node) -> Value:
        if node in self.refused:
            raise self.refused[node]
        return self._values[node]

    def __getitem__(self, node: Node) -> Value:
        value = self._maybe_folded(node)
        if isinstance(value, Track) and value.folds > 1:
            raise NotCausal(_FOLDED)
        return value

    def _still(self, node: Node) -> Still:
        value = self[node]
        assert isinstance(value, Still)
        return value

    def _track(self, node: Node) -> Track:
        value = self[node]
        assert isinstance(value, Track)
        return value

    def _time(self, node: Node) -> int:
        time = self._lengths.time_axis(node)
        assert time is not None
        return time

    def _length(self, node: Node) -> Length:
        length = self._lengths.of(node.shape[self._time(node)])
        if not length.rate:
            raise NotCausal("a size depends on where the signal ends")
        return length

    def _shape(self, node: Node, count: Dim = 0) -> Shape:
        """Its shape with `count` positions."""
        return tuple(count if size is None else size for size in map(self._lengths.fixed, node.shape))

    def _in_place(self, node: Node, block: Node) -> Node:
        """A block of the node, with its time axis where the node has it."""
        return build.move(block, 0, self._time(node))

    def _computed(self, node: Node, span: Span, in_place: Node) -> Track:
        return tracks.computed(self._step, node, span, build.move(in_place, self._time(node), 0))

    def _value(self, node: Node) -> Value:
        if node.op == "result":
            if node.inputs[0] in self.refused:
                raise self.refused[node.inputs[0]]
            return self._results[node.inputs[0]][node["index"]]
        if node.op == "reduce" and node.inputs[0].op == "reshape" and not node.rank and node["fn"] in NEUTRAL:
            return self._reduce_all(node, node.inputs[0].inputs[0])
        time = self._lengths.time_axis(node)
        if node.op == "concat" and node["axis"] == time:
            return self._concat(node)
        if node.op == "gather" and self._lengths.time_axis(node.inputs[0]) == 0:
            return self._resampled(node)
        operands = [*map(self._maybe_folded, node.inputs)]
        if node.op == "size":
            return self._size(node["dim"])
        if node.op == "view":
            return self._view(node, node.shape)
        if node.op == "iota" and time is not None:
            length = self._length(node)
            return Track(
                length, ALWAYS, lambda first, count: self._step.positions(Span(length, first, count))
            )
        stills = [x for x in operands if isinstance(x, Still)]
        if time is None and len(stills) == len(operands):
            inputs = [x.node for x in stills]
            return Still.of(ops.construct(node.op, inputs, self._shape(node), node.attrs), stills)
        if time is None:
            if node.op == "reduce" and node["fn"] in NEUTRAL:
                return self._reduce(node.inputs[0], node["fn"])
        elif node.op == "reshape":
            return self._reshape(node)
        elif node.op == "cumulative" and time == node.rank - 1:
            return self._cumulative(node)
        elif node.op == "convolution" and time >= node.rank - 3:
            return self._convolution(node)
        elif node.definition.step and time == node.rank - 2:
            return self._recurrence(node)
        elif self._is_by_position(node, time):
            return self._by_position(node, time)
        name = node.definition.describe(node) or node.op
        if node.op == "host":
            raise NotCausal(f"{node['label']} has no native kernel, so it may mix positions")
        raise NotCausal(f"its {name} needs all positions at once")

    def _size(self, dim: Dim | Real) -> Still:
        if isinstance(dim, Real):
            raise NotCausal("it computes with the length of the whole signal")
        if (fixed := self._lengths.fixed(dim)) is not None:
            return Still(ops.const(fixed))
        length, hop = self._lengths.of(dim), self._step.hop
        signal = Reading(Length(hop, tuple(range(hop))), self._step.lead)
        return Still(self._step.size_so_far(length), readings=frozenset([signal]))

    def _is_by_position(self, node: Node, time: int) -> bool:
        core_axes = node.definition.core_axes
        if node.op == "matmul" and time >= node.rank - 2:  # the rows of one operand, or the other's columns
            return sum(isinstance(self._maybe_folded(x), Track) for x in node.inputs) == 1
        return core_axes is not None and time < node.rank - core_axes

    def _by_position(self, node: Node, time: int) -> Track:
        operands, length = [*map(self._maybe_folded, node.inputs)], self._length(node)
        sequences = [x for x in operands if isinstance(x, Track)]
        for value in operands:
            if isinstance(value, Still):
                for_each_position(value)
        folds = max(x.folds for x in sequences)
        if any(x.folds not in (0, folds) for x in sequences):
            raise NotCausal(_FOLDED)

        @functools.cache
        def window(first: int, count: Dim) -> Node:
            return self._at_positions(node, time, operands, Span(length, first, count))

        lag = max(x.lag for x in sequences)
        if folds > 1 or (lag == ALWAYS and not node.weights):
            tracks.require_one_rate(length, sequences)
            return Track(length, lag, window, max(x.ready for x in operands), folds)
        span = common_block(self._step, length, operands, ALWAYS)
        return tracks.computed(self._step, node, span, window(span.first, span.count))

    def _at_positions(self, node: Node, time: int, operands: list[Value], span: Span) -> Node:
        # Rewrites know an operation best without an axis of size 1.
        drops_axis = span.count == 1 and node.op != "matmul"
        inputs = []
        for source, value in zip(node.inputs, operands):
            if isinstance(value, Still):
                inputs.append(value.node)
                continue
            block = value.at(span)
            if node.op == "gather" and source is node.inputs[1]:
                block = self._step.blanked(self._track(source).at(span), span, 0)
            inputs.append(build.select(block, 0, 0) if drops_axis else self._in_place(source, block))
        if not drops_axis:
            return build.move(
                ops.construct(node.op, inputs, self._shape(node, span.count), node.attrs), time, 0
            )
        attrs = {"axis": node["axis"] - (node["axis"] > time)} if node.op == "concat" else node.attrs
        return build.unsqueeze(ops.construct(node.op, inputs, frame_shape(node, self._lengths), attrs), 0)

    def _pattern_at(self, node: Node, span: Span) -> tuple[Node, Node]:
        """The node at these positions, or at like ones of a younger stream; and that stream's step."""
        step = self._step.no_older_than(SETTLED_HOPS + 1 + max(ceil_div(-span.first, span.length.rate), 0))
        derivation = _KnowingTheEnd(self._lengths, step)
        derivation.derive([node])
        track = derivation._track(node)
        if track.lag != ALWAYS:
            raise NotCausal("it computes with the length of the whole signal")
        return track.at(span), step.number

    def _repeating(self, node: Node) -> Track | None:
        """A sequence that needs the signal's length only near its end."""
        with contextlib.suppress(NotCausal):
            if pattern := self._lengths.pattern(node, 0):
                length = self._length(node)
                lag = self._step.certain_lag(length) + pattern.margin
                self._pattern_at(node, Span(length, -lag, 1))
                return Track(length, lag, lambda *place: self._pattern_at(node, Span(length, *place))[0])
        return None

    def _resampled(self, node: Node) -> Track:
        """A gather of positions that keep pace with the present one, as in an interpolation."""
        source, index = self._track(node.inputs[0]), node.inputs[1]
        if not (pattern := self._lengths.pattern(index, source.length.rate)):
            raise NotCausal("which positions it reads depends on the signal or on its whole length")
        length, pace = self._length(node), source.length.rate

        def reach(lag: int, bounds: np.ndarray) -> np.ndarray:
            hops, phases = np.divmod(np.arange(-lag, length.rate - lag), length.rate)
            return np.asarray(hops * pace + bounds[phases], np.int64)

        lags = itertools.count(self._step.certain_lag(length) + pattern.margin)
        lag = next(lag for lag in lags if reach(lag, pattern.highest).max() < pace - source.lag)
        span = common_block(self._step, length, [Track(length, lag, source.window, source.ready)], ALWAYS)
        low, high = (
            int(reach(-span.first, pattern.lowest).min()),
            int(reach(-span.first, pattern.highest).max()),
        )
        places, number = self._pattern_at(index, span)
        places = build.apply("sub", places, build.apply("add", build.apply("mul", number, pace), low))
        table = source.window(low, pace * (self._step.steps - 1) + high - low + 1)
        return tracks.computed(self._step, node, span, rows_at(table, places))

    def _view(self, node: Node, sizes: Shape) -> Value:
        """`sizes` stands in for the node's shape."""
        lengths, source, axes = self._lengths, self._maybe_folded(node.inputs[0]), node["axes"]
        shape = [lengths.fixed(dim) for dim in sizes]
        time = shape.index(None) if None in shape else None
        along, stride = ops.BROADCAST if time is None else axes[time]
        own_time = lengths.time_axis(node.inputs[0])
        axis = along if own_time is None else own_time  # of the source, which a track has first
        start = [0 if k == own_time else lengths.fixed(dim) for k, dim in enumerate(node["start"])]
        if None in start or stride < 0 or (own_time is not None and along not in (-1, own_time)):
            raise NotCausal(
                "it reads the signal backwards" if stride < 0 else "it reads from the signal's end"
            )
        reaches = [step * (n - 1) for (a, step), n in zip(axes, shape) if a == axis and n is not None]
        low, high = sum(min(reach, 0) for reach in reaches), sum(max(reach, 0) for reach in reaches)

        def viewed(x: Node, origin: int | None, count: Dim) -> Node:
            """Of x, which has `axis` first unless there is no origin on that axis."""
            corner: Shape = tuple(n or 0 for n in start)
            if origin is not None:
                x, corner = build.move(x, 0, axis), _replaced(corner, axis, origin)
            result = ops.view(x, tuple(count if n is None else n for n in shape), corner, axes)
            return result if time is None else build.move(result, time, 0)

        if isinstance(source, Track) and source.folds > 1:
            is_whole = time is not None and node.shape[time] == node.inputs[0].shape[axis]
            if not is_whole or (along, stride, low, high) != (axis, 1, 0, 0):
                raise NotCausal(_FOLDED)
        if along < 0:
            if isinstance(source, Track):
                source, origin = self._fixed_positions(node, sizes, source, low, high), -low
            else:
                origin = None
            one = Still.of(viewed(source.node, origin, 1), [source])
            if time is None:
                return one
            return tracks.repeated(Still.of(build.select(one.node, 0, 0), [one]), self._length(node))
        length, first = self._length(node), lengths.fixed(node["start"][axis])
        if first is None:
            raise NotCausal("it reads from the signal's end")
        if isinstance(source, Still):
            table = Still.of(build.move(source.node, axis, 0), [source])
            source = tracks.tabled(self._step, table, length._replace(rate=length.rate * stride))
        return tracks.sliding(
            source, length, stride, first + low, first + high, lambda x, count: viewed(x, -low, count)
        )

    def _fixed_positions(self, view: Node, sizes: Shape, source: Track, low: int, high: int) -> Still:
        """Those from `low` to `high` around the view's start, which is near the signal's beginning or end."""
        time = self._time(view.inputs[0])
        start, count = view["start"][time], high - low + 1
        if (first := self._lengths.fixed(start)) is not None:
            return tracks.first_positions(self._step, source, first + low, count)
        behind = self._lengths.fixed(view.inputs[0].shape[time] - start)
        counted = [size for size, (axis, _) in zip(sizes, view["axes"]) if axis == time]
        if behind is None or not all(isinstance(size, int) for size in counted):
            raise NotCausal("which positions it reads depends on the length of the whole signal")
        last = tracks.last_positions(self._step, source, behind - low)
        return Still.of(build.narrow(last.node, 0, 0, count), [last])

    def _reshape(self, node: Node) -> Track:
        (x,), length = node.inputs, self._length(node)
        source = self._maybe_folded(x)
        assert isinstance(source, Track)
        (outer, before), (new_outer, after) = map(self._around_time, (x, node))
        old_folds = max(source.folds, 1)
        folds, remainder = divmod(outer * old_folds, new_outer)
        if remainder or length.rate % folds:
            raise NotCausal("it reshapes the time axis into an axis before it")
        # Both blocks must begin at the same element.
        common = math.lcm(before, after)
        old_grain, grain = common // before * old_folds, common // after * folds

        def window(first: int, count: Dim) -> Node:
            if first % grain or count // grain * grain != count:
                raise NotCausal(_FOLDED)
            block = self._in_place(x, source.window(first // grain * old_grain, count // grain * old_grain))
            return build.move(build.reshape(block, self._shape(node, count)), self._time(node), 0)

        lag = ceil_div(-common_block(self._step, source.length, [source], ALWAYS).first, old_grain) * grain
        if folds > 1:
            return Track(length, lag, window, folds=folds)
        span = self._step.block(length, lag)
        return tracks.computed(self._step, node, span, window(span.first, span.count))

    def _around_time(self, node: Node) -> tuple[int, int]:
        """The number of elements that its axes before the time axis span, and those after it."""
        shape, time = ops.concrete(self._shape(node), ()), self._time(node)
        return math.prod(shape[:time]), math.prod(shape[time + 1 :])

    def _concat(self, node: Node) -> Track:
        axis, lengths = node["axis"], self._lengths
        growing = [k for k, x in enumerate(node.inputs) if lengths.of(x.shape[axis]).rate]
        if len(growing) != 1:
            raise NotCausal("it puts one whole sequence after another")
        sequence, left, right = node.inputs[growing[0]], [], []
        place: Dim = 0
        for k, x in enumerate(node.inputs):
            if k != growing[0]:
                # Padding to a multiple has no fixed length, but all its positions are alike.
                is_filler = k > growing[0] and x.op == "view" and x["axes"][axis] == ops.BROADCAST
                part = self._view(x, _replaced(x.shape, axis, 1)) if is_filler else self[x]
                if not isinstance(part, Still):
                    raise NotCausal("its padding depends on where the signal ends")
                part = Still.of(build.move(part.node, axis, 0), [part])
                if k < growing[0]:
                    left.append(part)
                else:
                    right.append((lengths.of(place), part))
            place += x.shape[axis]
        return tracks.padded(self._step, self._track(sequence), self._length(node), left, right)

    def _convolution(self, node: Node) -> Track:
        x, weights = node.inputs[0], [self._still(weight).node for weight in node.inputs[1:]]
        place = self._time(node) - (node.rank - 3)
        stride, gap, pool = (node[name][place] for name in ("stride", "dilation", "pool"))
        reach = (pool - 1) * stride + gap * (weights[0].shape[2 + place] - 1)

        def convolved(window: Node, _: Dim) -> Node:
            return build.move(ops.rebuild(node, [self._in_place(x, window), *weights]), self._time(node), 0)

        track = tracks.sliding(self._track(x), self._length(node), stride * pool, 0, reach, convolved)
        span = common_block(self._step, track.length, [track], ALWAYS)
        return tracks.computed(self._step, node, span, track.at(span))

    def _reduce(self, x: Node, fn: str) -> Still:
        """Over its time axis."""
        source = self._track(x)
        span = common_block(self._step, source.length, [source], self._step.certain_lag(source.length))
        total = running_total(self._step, span, source.at(span), fn)
        return Still(total, readings=frozenset([Reading(source.length, -span.first)]))

    def _reduce_all(self, node: Node, x: Node) -> Still:
        value = self[x]
        rest = value if isinstance(value, Still) else self._reduce(x, node["fn"])
        return Still.of(ops.reduce(build.flatten(rest.node), node["fn"]), [rest])

    def _cumulative(self, node: Node) -> Track:
        source = self._track(node.inputs[0])
        span = common_block(self._step, source.length, [source], ALWAYS)
        return tracks.computed(
            self._step, node, span, running_totals(self._step, span, source.at(span), node["fn"])
        )

    def _recurrence(self, node: Node) -> Track:
        step, one_position = self._step, node.definition.step
        gates, initial = self._track(node.inputs[0]), for_each_position(self._still(node.inputs[1]))
        weights = [self._still(x).node for x in node.inputs[2:]]
        assert one_position is not None

        def turn(states: list[Node], elements: list[Node]) -> Turn:
            following = one_position(*elements, *states, *weights, **node.attrs)
            if following is None:
                raise NotCausal("a recurrent layer also runs backwards")
            return Turn([following], [following])

        span = common_block(step, gates.length, [gates, initial], ALWAYS)
        if step.is_edge or span.count == 1:
            return tracks.computed(
                step, node, span, recur(step, span, [initial.node], [gates.at(span)], turn).outputs[0]
            )
        slot = step.slot(initial.node.shape)
        states = ops.rebuild(node, [self._in_place(node, gates.at(span)), slot, *weights])
        step.updates[slot] = build.select(states, -2, span.count - 1)
        return self._computed(node, span, states)

    def _scan(self, scan: Node) -> list[Value]:
        """Its results."""
        loop, step, body = ops.Loop.of(scan), self._step, [*with_bodies(body_of(scan))]
        position, reads = loop.position, {x: self[x] for x in scan.reads}
        stills = {x: value for x, value in reads.items() if isinstance(value, Still)}
        if len(stills) == len(reads) and all(x.is_static for x in body):
            new = {x: value.node for x, value in stills.items()}
            for node in ordered([scan], new):
                new[node] = ops.rebuild(node, [new[x] for x in node.inputs])
            results = range(len(loop.updates) + len(loop.outputs) + 1)
            return [Still.of(ops.result(new[scan], k), [*stills.values()]) for k in results]
        if self._lengths.fixed(loop.length) is not None or position["reverse"] or scan["stops"]:
            raise NotCausal("a loop does not simply run forwards over all positions")
        elements = [x for x in body if x.op == "element" and x.inputs[1] is position]
        for node in (*(x for x in body if x is not position and x not in elements), *loop.outputs):
            if not node.is_static or any(x in reads and x not in stills for x in node.inputs):
                raise NotCausal("a turn of a loop reads the whole sequence")

        length = self._length(position.inputs[0])
        operands: list[Value] = [
            *map(for_each_position, stills.values()),
            *(self._track(x.inputs[0]) for x in elements),
        ]
        span = common_block(step, length, operands, step.certain_lag(length))
        blocks = [self._track(x.inputs[0]).at(span) for x in elements] + [step.positions(span)]
        blocks = [step.blanked(block, span, 0) for block in blocks]  # any of them may be an index

        def turn(states: list[Node], values: list[Node]) -> Turn:
            new = {x: value.node for x, value in stills.items()}
            new |= zip([*elements, position, *loop.updates], [*values, *states])
            for node in ordered(scan.inputs, new):
                new[node] = ops.rebuild(node, [new[x] for x in node.inputs])
            tests = [build.apply("ne", new[guard.inputs[0]], 0) for guard in loop.guards]
            held = [build.apply("min", *pair) for pair in zip(states[len(loop.updates) :], tests)]
            return Turn([*(new[x] for x in loop.updates.values()), *held], [new[x] for x in loop.outputs])

        # Whether each guard has held so far is one more state.
        initial = [stills[x.inputs[1]].node for x in loop.updates] + [ops.const(1)] * len(loop.guards)
        finals, outputs = recur(step, span, initial, blocks, turn)
        summaries = [Still(x, readings=frozenset([Reading(length, -span.first)])) for x in finals]
        self.guards += zip(summaries[len(loop.updates) :], (guard["reason"] for guard in loop.guards))
        stacked = [tracks.computed(step, (scan, k), span, block) for k, block in enumerate(outputs)]
        return [*summaries[: len(loop.updates)], *stacked, self._size(loop.length)]


class _KnowingTheEnd(Derivation):
    """For the nodes of a pattern, whose sizes stand for where the signal ends."""

    def _size(self, dim: Dim | Real) -> Still:
        if isinstance(dim, Real) or self._lengths.fixed(dim) is not None:
            return super()._size(dim)
        return Still(self._step.final_size(self._lengths.of(dim)))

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
