"""Moves work out of loops, to where it is done for all positions at once, and drops what nobody reads."""

from __future__ import annotations

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterable

from . import build, ops
from .definitions import Kind
from .graph import Node, Plan, body_of, ordered
from .ops import Loop
from .sizes import Dim, product

# Takes a scan and the indices of the results that are read. Gives their new nodes, or None for no change.
LoopRule = Callable[[Node, set[int]], "dict[int, Node] | None"]
_LARGEST_HOISTED = 8192  # elements a position; holding larger values for all positions would spoil the cache


def _rewritten(plan: Plan, rule: LoopRule) -> Plan:
    read: dict[Node, set[int]] = defaultdict(set)
    for node in plan.nodes:
        if node.op == "result":
            read[node.inputs[0]].add(node["index"])
    new: dict[Node, Node] = {}
    results: dict[Node, dict[int, Node]] = {}
    for node in plan.nodes:
        if node.op == "result" and node.inputs[0] in results:
            new[node] = results[node.inputs[0]][node["index"]]
        else:
            new[node] = ops.rebuild(node, [new[x] for x in node.inputs])
        if node.op == "scan" and (better := rule(new[node], read[node])) is not None:
            results[node] = better
    return plan.mapped(new.__getitem__) if results else plan


def _results(loop: Loop) -> list[Node]:
    finals, stacked, turns = ops.loop(*loop)
    return [*finals, *stacked, turns]


def _within(loop: Loop, roots: Iterable[Node]) -> list[Node]:
    """The roots, and what they need of the loop's body."""
    depth = loop.position["depth"]
    return ordered(roots, through=lambda node: node.reads if depth in node.loops else ())


def _without_unread(scan: Node, read: set[int]) -> dict[int, Node] | None:
    loop, states = Loop.of(scan), list(Loop.of(scan).updates)
    outputs = {k: x for k, x in enumerate(loop.outputs, len(states)) if k in read}
    needed = {*outputs.values(), *loop.guards, *(x for k, x in enumerate(states) if k in read)}
    needed |= set() if loop.stop is None else {loop.stop}
    while more := {*_within(loop, needed), *(loop.updates[x] for x in states if x in needed)} - needed:
        needed |= more
    kept = {k: x for k, x in enumerate(states) if x in needed}
    if len(kept) == len(states) and len(outputs) == len(loop.outputs):
        return None
    smaller = loop._replace(updates={x: loop.updates[x] for x in kept.values()}, outputs=[*outputs.values()])
    return dict(zip([*kept, *outputs, len(states) + len(loop.outputs)], _results(smaller)))


def prune(plan: Plan) -> Plan:
    while (smaller := _rewritten(plan, _without_unread)) is not plan:
        plan = smaller
    return plan


def _is_small(node: Node) -> bool:
    count = product(node.shape)
    return isinstance(count, int) and count <= _LARGEST_HOISTED and node.rank < ops.MAX_RANK


def _substituted(node: Node, new: dict[Node, Node], depth: int) -> Node:
    """The node with some of a body's values replaced. `new` gains all that is rebuilt."""
    for x in ordered([node], new, lambda each: each.inputs if depth in each.loops else ()):
        new[x] = ops.rebuild(x, [new[operand] for operand in x.inputs]) if depth in x.loops else x
    return new[node]


def _is_same(x: Node, whole: Node) -> bool:
    """Whether x is `whole`, or its pieces joined again."""
    if x.op != "concat" or x.shape != whole.shape:
        return x is whole
    start: Dim = 0
    for part in x.inputs:
        piece = build.narrow(whole, x["axis"], start, part.shape[x["axis"]])
        if (part.op, part.inputs, part.attrs) != (piece.op, piece.inputs, piece.attrs):
            return False
        start += part.shape[x["axis"]]
    return True


class _AllPositions:
    """The values of a body that can be had without running it, each as [length, ...]."""

    def __init__(self, scan: Node) -> None:
        self.loop, self.body = Loop.of(scan), body_of(scan)
        self.depth, self.reverse = self.loop.position["depth"], self.loop.position["reverse"]
        self.known = {self.loop.position: ops.iota(self.loop.length)}
        self.finals: dict[Node, Node] = {}

    def __getitem__(self, node: Node) -> Node:
        return self.known[node] if self.depth in node.loops else self._repeated(node)

    def __contains__(self, node: Node) -> bool:
        return node in self.known or (self.depth not in node.loops and node.rank < ops.MAX_RANK)

    def _repeated(self, node: Node) -> Node:
        return build.expand(node, (self.loop.length, *node.shape))

    def extend(self) -> None:
        count = 0
        while count < len(self.known):
            count = len(self.known)
            for node in self.body:
                with contextlib.suppress(ops.PlanError):  # it may have too many axes
                    if node not in self.known and (value := self._lifted(node)) is not None:
                        self.known[node] = value

    def _lifted(self, node: Node) -> Node | None:
        if node.op == "element":
            return node.inputs[0]
        if node.op == "carried":
            return self._shifted(node) if self.loop.updates[node] in self else None
        if node.op == "recurrent_step" and node.inputs[1] not in self:
            return self._sequence(node)
        definition, shape = node.definition, (self.loop.length, *node.shape)
        shared = [k in definition.weights or k == definition.table for k in range(len(node.inputs))]
        if not all(self.depth not in x.loops if once else x in self for x, once in zip(node.inputs, shared)):
            return None
        inputs = [x if once else self[x] for x, once in zip(node.inputs, shared)]
        if node.op == "view":
            axes = [ops.BROADCAST if axis < 0 else (axis + 1, step) for axis, step in node["axes"]]
            return ops.view(inputs[0], shape, (0, *node["start"]), [(0, 1), *axes])
        if not _is_small(node) or (definition.core_axes is None and node.op != "reshape"):
            return None
        attrs = {"axis": node["axis"] + 1} if node.op == "concat" else node.attrs
        return ops.construct(node.op, inputs, shape, attrs)

    def _shifted(self, state: Node) -> Node:
        """A state is its update at the turn before."""
        length, parts = (
            self.loop.length,
            [build.unsqueeze(state.inputs[1], 0), self[self.loop.updates[state]]],
        )
        history = ops.concat(*(parts[::-1] if self.reverse else parts), axis=0)
        self.finals[state] = build.select(history, 0, 0 if self.reverse else length)
        return build.narrow(history, 0, int(self.reverse), length)

    def _sequence(self, step: Node) -> Node | None:
        """A fused step that is fed its own last result is a fused sequence."""
        gates, state, weight, bias, *fused = step.inputs
        parts = [
            x for x in _within(self.loop, [state]) if self.depth in x.loops and x is not self.loop.position
        ]
        only_arranges = all(x.kind is Kind.VIEW or x.op in ("concat", "carried") for x in parts)
        if fused or gates not in self or not only_arranges or weight.loops or bias.loops:
            return None
        if not _is_same(_substituted(state, dict(self.loop.updates), self.depth), step):
            return None
        initial = _substituted(state, {x: x.inputs[1] for x in self.loop.updates}, self.depth)
        in_turns = build.move(self._in_running_order(self[gates]), 0, -2)
        weights = build.unsqueeze(weight, 0), build.unsqueeze(bias, 0)
        return self._in_running_order(
            build.move(ops.recurrent_sequence(in_turns, initial, *weights, **step.attrs), -2, 0)
        )

    def _in_running_order(self, x: Node) -> Node:
        return build.narrow(x, 0, self.loop.length - 1, self.loop.length, -1) if self.reverse else x


def _hoisted(scan: Node, read: set[int]) -> dict[int, Node] | None:
    """What needs no state, or only a state that a fused sequence can give, goes before the loop."""
    if scan["stops"]:  # positions that are never reached must neither cost nor fault
        return None
    values = _AllPositions(scan)
    values.extend()
    loop, states = values.loop, list(values.loop.updates)
    outside = {k: values.finals[x] for k, x in enumerate(states) if x in values.finals}
    outside |= {k: values[x] for k, x in enumerate(loop.outputs, len(states)) if x in values}
    # Views stay inside, where they cost nothing and show what is broadcast.
    moved = [x for x in values.known if x.kind is Kind.COMPUTE or x.op == "carried"]
    if not moved and not outside:
        return None
    new = {x: ops.element(values[x], loop.position) for x in moved}
    inside = functools.partial(_substituted, new=new, depth=values.depth)
    updates = {x: inside(update) for x, update in loop.updates.items() if x not in moved}
    rest = Loop(loop.position, updates, [*map(inside, loop.outputs)], None, [*map(inside, loop.guards)])
    indices = [k for k, x in enumerate(states) if x in updates]
    indices += range(len(states), len(states) + len(loop.outputs) + 1)
    results = dict(zip(indices, _results(rest)))
    # The guards must still run, so the loop is not left without a reader.
    return None if loop.guards and read <= outside.keys() else results | outside


def _sunk(scan: Node, read: set[int]) -> dict[int, Node] | None:
    """A layer whose result is only collected goes after the loop."""
    if scan["stops"]:
        return None
    values = _AllPositions(scan)
    loop, states = values.loop, len(values.loop.updates)
    recurring = set(_within(loop, [*loop.updates, *loop.updates.values(), *loop.guards]))
    kept = [
        x
        for x in values.body
        if x in recurring and _is_small(x) and (x.kind is Kind.COMPUTE or x.op == "carried")
    ]
    finals, stacked, turns = ops.loop(*loop._replace(outputs=[*loop.outputs, *kept]))
    values.known |= zip(kept, stacked[len(loop.outputs) :])
    values.extend()
    after = {
        k: values[output]
        for k, output in enumerate(loop.outputs, states)
        if output in values.known
        and any(x.definition.matrices and x in values.known for x in {*_within(loop, [output])} - recurring)
    }
    return dict(enumerate([*finals, *stacked[: len(loop.outputs)], turns])) | after if after else None


def hoist(plan: Plan) -> Plan:
    """The same plan if no loop changes."""
    for rule in (_hoisted, _sunk):
        plan = _rewritten(prune(plan), rule)
    return prune(plan)
