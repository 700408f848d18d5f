"""The rules of operations that carry a value from each position to the next."""

from __future__ import annotations

from .. import build, ops
from ..graph import Node, body_of, ordered, with_bodies
from . import tracks
from .known import Known, Value
from .lengths import NotCausal
from .recurrences import Turn, recur, running_total, running_totals
from .step import ALWAYS
from .tracks import Reading, Still, Track, common_block, for_each_position


def reduce(known: Known, x: Node, fn: str) -> Still:
    """Over its time axis."""
    source = known.track(x)
    span = common_block(known.step, source.length, [source], known.step.certain_lag(source.length))
    total = running_total(known.step, span, source.at(span), fn)
    return Still(total, readings=frozenset([Reading(source.length, -span.first)]))


def reduce_all(known: Known, node: Node, x: Node) -> Still:
    value = known[x]
    rest = value if isinstance(value, Still) else reduce(known, x, node["fn"])
    return Still.of(ops.reduce(build.flatten(rest.node), node["fn"]), [rest])


def cumulative(known: Known, node: Node) -> Track:
    source = known.track(node.inputs[0])
    span = common_block(known.step, source.length, [source], ALWAYS)
    return tracks.computed(
        known.step, node, span, running_totals(known.step, span, source.at(span), node["fn"])
    )


def recurrence(known: Known, node: Node) -> Track:
    step, one_position = known.step, node.definition.step
    gates, initial = known.track(node.inputs[0]), for_each_position(known.still(node.inputs[1]))
    weights = [known.still(x).node for x in node.inputs[2:]]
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
    states = ops.rebuild(node, [known.in_place(node, gates.at(span)), slot, *weights])
    step.updates[slot] = build.select(states, -2, span.count - 1)
    return tracks.computed(step, node, span, build.move(states, -2, 0))


def scan(known: Known, scan_node: Node) -> list[Value]:
    """Its results."""
    loop, step, body = ops.Loop.of(scan_node), known.step, [*with_bodies(body_of(scan_node))]
    position, reads = loop.position, {x: known[x] for x in scan_node.reads}
    stills = {x: value for x, value in reads.items() if isinstance(value, Still)}
    if len(stills) == len(reads) and all(x.is_static for x in body):
        new = {x: value.node for x, value in stills.items()}
        for node in ordered([scan_node], new):
            new[node] = ops.rebuild(node, [new[x] for x in node.inputs])
        results = range(len(loop.updates) + len(loop.outputs) + 1)
        return [Still.of(ops.result(new[scan_node], k), [*stills.values()]) for k in results]
    if known.lengths.fixed(loop.length) is not None or position["reverse"] or scan_node["stops"]:
        raise NotCausal("a loop does not simply run forwards over all positions")
    elements = [x for x in body if x.op == "element" and x.inputs[1] is position]
    for node in (*(x for x in body if x is not position and x not in elements), *loop.outputs):
        if not node.is_static or any(x in reads and x not in stills for x in node.inputs):
            raise NotCausal("a turn of a loop reads the whole sequence")

    length = known.length(position.inputs[0])
    operands: list[Value] = [
        *map(for_each_position, stills.values()),
        *(known.track(x.inputs[0]) for x in elements),
    ]
    span = common_block(step, length, operands, step.certain_lag(length))
    blocks = [known.track(x.inputs[0]).at(span) for x in elements] + [step.positions(span)]
    blocks = [step.blanked(block, span, 0) for block in blocks]  # any of them may be an index

    def turn(states: list[Node], values: list[Node]) -> Turn:
        new = {x: value.node for x, value in stills.items()}
        new |= zip([*elements, position, *loop.updates], [*values, *states])
        for node in ordered(scan_node.inputs, new):
            new[node] = ops.rebuild(node, [new[x] for x in node.inputs])
        tests = [build.apply("ne", new[guard.inputs[0]], 0) for guard in loop.guards]
        held = [build.apply("min", *pair) for pair in zip(states[len(loop.updates) :], tests)]
        return Turn([*(new[x] for x in loop.updates.values()), *held], [new[x] for x in loop.outputs])

    # Whether each guard has held so far is one more state.
    initial = [stills[x.inputs[1]].node for x in loop.updates] + [ops.const(1)] * len(loop.guards)
    finals, outputs = recur(step, span, initial, blocks, turn)
    summaries = [Still(x, readings=frozenset([Reading(length, -span.first)])) for x in finals]
    known.guards += zip(summaries[len(loop.updates) :], (guard["reason"] for guard in loop.guards))
    stacked = [tracks.computed(step, (scan_node, k), span, block) for k, block in enumerate(outputs)]
    return [*summaries[: len(loop.updates)], *stacked, known.size(loop.length)]
