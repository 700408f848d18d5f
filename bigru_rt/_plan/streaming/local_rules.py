"""The rules of operations that read one position, or a window of them."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from .. import build, ops
from ..graph import Node
from ..sizes import Dim, Shape
from . import tracks
from .known import FOLDED, Known, Value, frame_shape
from .lengths import NotCausal
from .step import ALWAYS, Span, ceil_div
from .tracks import Still, Track, common_block, for_each_position


def _replaced(items: Sequence[Dim], axis: int, item: Dim) -> Shape:
    return (*items[:axis], item, *items[axis + 1 :])


def is_by_position(known: Known, node: Node, time: int) -> bool:
    core_axes = node.definition.core_axes
    if node.op == "matmul" and time >= node.rank - 2:  # the rows of one operand, or the other's columns
        return sum(isinstance(known.maybe_folded(x), Track) for x in node.inputs) == 1
    return core_axes is not None and time < node.rank - core_axes


def by_position(known: Known, node: Node, time: int) -> Track:
    operands, length = [*map(known.maybe_folded, node.inputs)], known.length(node)
    sequences = [x for x in operands if isinstance(x, Track)]
    for value in operands:
        if isinstance(value, Still):
            for_each_position(value)
    folds = max(x.folds for x in sequences)
    if any(x.folds not in (0, folds) for x in sequences):
        raise NotCausal(FOLDED)

    @functools.cache
    def window(first: int, count: Dim) -> Node:
        return _at_positions(known, node, time, operands, Span(length, first, count))

    lag = max(x.lag for x in sequences)
    if folds > 1 or (lag == ALWAYS and not node.weights):
        tracks.require_one_rate(length, sequences)
        return Track(length, lag, window, max(x.ready for x in operands), folds)
    span = common_block(known.step, length, operands, ALWAYS)
    return tracks.computed(known.step, node, span, window(span.first, span.count))


def _at_positions(known: Known, node: Node, time: int, operands: list[Value], span: Span) -> Node:
    # Rewrites know an operation best without an axis of size 1.
    drops_axis = span.count == 1 and node.op != "matmul"
    inputs = []
    for source, value in zip(node.inputs, operands):
        if isinstance(value, Still):
            inputs.append(value.node)
            continue
        block = value.at(span)
        if node.op == "gather" and source is node.inputs[1]:
            block = known.step.blanked(known.track(source).at(span), span, 0)
        inputs.append(build.select(block, 0, 0) if drops_axis else known.in_place(source, block))
    if not drops_axis:
        return build.move(ops.construct(node.op, inputs, known.shape(node, span.count), node.attrs), time, 0)
    attrs = {"axis": node["axis"] - (node["axis"] > time)} if node.op == "concat" else node.attrs
    return build.unsqueeze(ops.construct(node.op, inputs, frame_shape(node, known.lengths), attrs), 0)


def view(known: Known, node: Node, sizes: Shape) -> Value:
    """`sizes` stands in for the node's shape."""
    lengths, source, axes = known.lengths, known.maybe_folded(node.inputs[0]), node["axes"]
    shape = [lengths.fixed(dim) for dim in sizes]
    time = shape.index(None) if None in shape else None
    along, stride = ops.BROADCAST if time is None else axes[time]
    own_time = lengths.time_axis(node.inputs[0])
    axis = along if own_time is None else own_time  # of the source, which a track has first
    start = [0 if k == own_time else lengths.fixed(dim) for k, dim in enumerate(node["start"])]
    if None in start or stride < 0 or (own_time is not None and along not in (-1, own_time)):
        raise NotCausal("it reads the signal backwards" if stride < 0 else "it reads from the signal's end")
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
            raise NotCausal(FOLDED)
    if along < 0:
        if isinstance(source, Track):
            source, origin = _fixed_positions(known, node, sizes, source, low, high), -low
        else:
            origin = None
        one = Still.of(viewed(source.node, origin, 1), [source])
        if time is None:
            return one
        return tracks.repeated(Still.of(build.select(one.node, 0, 0), [one]), known.length(node))
    length, first = known.length(node), lengths.fixed(node["start"][axis])
    if first is None:
        raise NotCausal("it reads from the signal's end")
    if isinstance(source, Still):
        table = Still.of(build.move(source.node, axis, 0), [source])
        source = tracks.tabled(known.step, table, length._replace(rate=length.rate * stride))
    return tracks.sliding(
        source, length, stride, first + low, first + high, lambda x, count: viewed(x, -low, count)
    )


def _fixed_positions(known: Known, view: Node, sizes: Shape, source: Track, low: int, high: int) -> Still:
    """Those from `low` to `high` around the view's start, which is near the signal's beginning or end."""
    time = known.time(view.inputs[0])
    start, count = view["start"][time], high - low + 1
    if (first := known.lengths.fixed(start)) is not None:
        return tracks.first_positions(known.step, source, first + low, count)
    behind = known.lengths.fixed(view.inputs[0].shape[time] - start)
    counted = [size for size, (axis, _) in zip(sizes, view["axes"]) if axis == time]
    if behind is None or not all(isinstance(size, int) for size in counted):
        raise NotCausal("which positions it reads depends on the length of the whole signal")
    last = tracks.last_positions(known.step, source, behind - low)
    return Still.of(build.narrow(last.node, 0, 0, count), [last])


def reshape(known: Known, node: Node) -> Track:
    (x,), length = node.inputs, known.length(node)
    source = known.maybe_folded(x)
    assert isinstance(source, Track)
    (outer, before), (new_outer, after) = _around_time(known, x), _around_time(known, node)
    old_folds = max(source.folds, 1)
    folds, remainder = divmod(outer * old_folds, new_outer)
    if remainder or length.rate % folds:
        raise NotCausal("it reshapes the time axis into an axis before it")
    # Both blocks must begin at the same element.
    common = math.lcm(before, after)
    old_grain, grain = common // before * old_folds, common // after * folds

    def window(first: int, count: Dim) -> Node:
        if first % grain or count // grain * grain != count:
            raise NotCausal(FOLDED)
        block = known.in_place(x, source.window(first // grain * old_grain, count // grain * old_grain))
        return build.move(build.reshape(block, known.shape(node, count)), known.time(node), 0)

    lag = ceil_div(-common_block(known.step, source.length, [source], ALWAYS).first, old_grain) * grain
    if folds > 1:
        return Track(length, lag, window, folds=folds)
    span = known.step.block(length, lag)
    return tracks.computed(known.step, node, span, window(span.first, span.count))


def _around_time(known: Known, node: Node) -> tuple[int, int]:
    """The number of elements that its axes before the time axis span, and those after it."""
    shape, time = ops.concrete(known.shape(node), ()), known.time(node)
    return math.prod(shape[:time]), math.prod(shape[time + 1 :])


def concat(known: Known, node: Node) -> Track:
    axis, lengths = node["axis"], known.lengths
    growing = [k for k, x in enumerate(node.inputs) if lengths.of(x.shape[axis]).rate]
    if len(growing) != 1:
        raise NotCausal("it puts one whole sequence after another")
    sequence, left, right = node.inputs[growing[0]], [], []
    place: Dim = 0
    for k, x in enumerate(node.inputs):
        if k != growing[0]:
            # Padding to a multiple has no fixed length, but all its positions are alike.
            is_filler = k > growing[0] and x.op == "view" and x["axes"][axis] == ops.BROADCAST
            part = view(known, x, _replaced(x.shape, axis, 1)) if is_filler else known[x]
            if not isinstance(part, Still):
                raise NotCausal("its padding depends on where the signal ends")
            part = Still.of(build.move(part.node, axis, 0), [part])
            if k < growing[0]:
                left.append(part)
            else:
                right.append((lengths.of(place), part))
        place += x.shape[axis]
    return tracks.padded(known.step, known.track(sequence), known.length(node), left, right)


def convolution(known: Known, node: Node) -> Track:
    x, weights = node.inputs[0], [known.still(weight).node for weight in node.inputs[1:]]
    place = known.time(node) - (node.rank - 3)
    stride, gap, pool = (node[name][place] for name in ("stride", "dilation", "pool"))
    reach = (pool - 1) * stride + gap * (weights[0].shape[2 + place] - 1)

    def convolved(window: Node, _: Dim) -> Node:
        attrs = node.attrs | {"direct": True}  # or the bits would follow the cutting of the signal
        result = ops.construct("convolution", [known.in_place(x, window), *weights], (), attrs)
        return build.move(result, known.time(node), 0)

    track = tracks.sliding(known.track(x), known.length(node), stride * pool, 0, reach, convolved)
    span = common_block(known.step, track.length, [track], ALWAYS)
    return tracks.computed(known.step, node, span, track.at(span))
