"""Forward passes that only look back, as plans that carry their state instead of reading everything again.

A node is a sequence if each of its positions depends on no later one, and a summary if it describes all
positions so far. Summaries may not feed sequences. That is the whole proof that both forms compute the same.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from . import build, ops
from .graph import Node, Plan, Step, body_of, ordered, with_bodies
from .simplify import simplify
from .sizes import Shape, Size, symbol

_LENGTH = symbol(0)
_RUNNING = {"sum": "add", "max": "max", "min": "min"}


class NotCausal(Exception):
    """A position's result may depend on later positions."""


def _time(node: Node) -> int | None:
    varying = [k for k, dim in enumerate(node.shape) if isinstance(dim, Size)]
    if [node.shape[k] for k in varying] not in ([], [_LENGTH]):
        raise NotCausal(f"{node} does not have one entry for each position")
    return varying[0] if varying else None


class _Carrier:
    """Rebuilds a plan for one chunk, or with `one_position` for one token, whose time axis is left out."""

    def __init__(
        self,
        plan: Plan,
        source: Callable[[Node], Node],
        state: Callable[[Shape, int], Node],
        one_position: bool,
    ):
        if plan.symbols != 1:
            raise NotCausal("it does not have exactly one length")
        self._source, self._state, self._one = source, state, one_position
        self.states: list[Node] = []
        self.firsts: list[Node] = []  # each state's first value
        self.updates: dict[int, Node] = {}  # and its next
        self._summaries: set[Node] = set()
        self._results: dict[Node, list[Node]] = {}  # of each scan
        self._count: Node | None = None
        self.new: dict[Node, Node] = {}
        for node in plan.start_nodes:
            if node.op == "scan":
                self._results[node] = self._scan(node)
                continue
            is_sequence = _time(node) is not None
            reads_summary = any(x in self._summaries for x in node.inputs)
            if is_sequence and reads_summary:
                raise NotCausal(f"{node} gives each position something about the whole sequence")
            reads_sequence = node.op in ("size", "result") or any(not x.is_static for x in node.inputs)
            if not is_sequence and (reads_summary or reads_sequence):
                self._summaries.add(node)
            if node.op == "result":
                self.new[node] = self._results[node.inputs[0]][node["index"]]
            else:
                self.new[node] = self._rebuilt(node, [self.new[x] for x in node.inputs])

    @property
    def next_states(self) -> tuple[Node, ...]:
        return tuple(self.updates[k] for k in range(len(self.states)))

    def _new_state(self, first: Node) -> tuple[int, Node]:
        """Its number, and its value before this chunk."""
        state = self._state(first.shape, len(self.states))
        self.states.append(state)
        self.firsts.append(first)
        if not self._one and self._count is not None:  # the caller's states begin as zeros
            state = build.apply("where", self._count, state, first)
        return len(self.states) - 1, state

    def _carry(self, first: Node, update: Callable[[Node], Node]) -> tuple[Node, Node]:
        """A state before and after this chunk."""
        number, before = self._new_state(first)
        self.updates[number] = update(before)
        return before, self.updates[number]

    def count(self) -> Node:
        """The number of positions before this chunk."""
        if self._count is None:
            self._count = self._carry(ops.const(0), lambda n: build.apply("add", n, self._chunk_length()))[0]
        return self._count

    def _chunk_length(self) -> Node:
        return ops.size(1 if self._one else _LENGTH)

    def _recur(self, first: Node, update: Callable[[Node], Node]) -> tuple[Node, Node]:
        if not self._one:
            self.count()
        return self._carry(first, update)

    def _rebuilt(self, node: Node, inputs: list[Node]) -> Node:
        time = _time(node)
        if node.op == "given":
            return self._source(node)
        if node.op == "size" and node["dim"] == _LENGTH:
            return build.apply("add", self.count(), self._chunk_length())
        if node.op == "size":
            raise NotCausal("it computes with its length")
        if node.op == "iota" and time is not None:
            return self.count() if self._one else build.apply("add", node, self.count())
        if node.op == "view":
            return self._view(node, inputs[0])
        if time is None and all(x.is_static for x in node.inputs):
            return ops.rebuild(node, inputs)
        if node.definition.step and time == node.rank - 2:
            return self._recurrence(node, inputs)
        if node.op == "reduce" and time is None and node["fn"] in _RUNNING:
            fn, first = _RUNNING[node["fn"]], {"sum": 0, "max": -math.inf, "min": math.inf}[node["fn"]]
            own = inputs[0] if self._one else ops.rebuild(node, inputs)
            return self._recur(build.full(node.shape, first), lambda total: build.apply(fn, total, own))[1]
        return self._by_position(node, inputs, time)

    def _by_position(self, node: Node, inputs: list[Node], time: int | None) -> Node:
        core_axes, table = node.definition.core_axes, node.definition.table
        if node.op == "reshape":
            is_local = time == _time(node.inputs[0]) == 0
        else:
            is_local = time is not None and core_axes is not None and time < node.rank - core_axes
        if not is_local or time is None or (table is not None and not node.inputs[table].is_static):
            raise NotCausal(f"the operation {node} mixes positions")
        if not self._one:
            return ops.rebuild(node, inputs)
        attrs = (
            {**node.attrs, "axis": node["axis"] - (node["axis"] > time)}
            if node.op == "concat"
            else node.attrs
        )
        return ops.construct(node.op, inputs, node.shape[:time] + node.shape[time + 1 :], attrs)

    def _view(self, node: Node, x: Node) -> Node:
        time, source = _time(node), _time(node.inputs[0])
        start, axes = list(node["start"]), list(node["axes"])
        along = [k for k, (axis, _) in enumerate(axes) if axis == source]
        if source is None:
            fits = time is None or axes[time] == ops.BROADCAST
        elif time is None:
            fits = not along and start[source] == _LENGTH - 1
        else:
            fits = along == [time] and axes[time][1] == 1 and start[source] == 0
        if not fits or any(isinstance(dim, Size) for k, dim in enumerate(start) if k != source):
            raise NotCausal("it reads positions other than the current one or the last")
        if not self._one:
            return ops.rebuild(node, [x])
        if source is not None:
            del start[source]
            axes = [(axis - (axis > source), step) for axis, step in axes]
        kept = [k for k in range(node.rank) if k != time]
        return ops.view(x, tuple(node.shape[k] for k in kept), tuple(start), [axes[k] for k in kept])

    def _recurrence(self, node: Node, inputs: list[Node]) -> Node:
        sequence, first, *weights = inputs
        step = node.definition.step
        assert step is not None
        if step(build.select(node.inputs[0], -2, 0), *node.inputs[1:], **node.attrs) is None:
            raise NotCausal("a recurrent layer that also runs backwards mixes positions")
        results: list[Node] = []

        def advance(state: Node) -> Node:
            operands = [sequence, state, *weights]
            result = step(*operands, **node.attrs) if self._one else ops.rebuild(node, operands)
            assert result is not None
            results.append(result)
            return result if self._one else build.select(result, -2, _LENGTH - 1)

        self._recur(first, advance)
        return results[0]

    def _scan(self, scan: Node) -> list[Node]:
        """The new nodes of its results."""
        loop, body = ops.Loop.of(scan), [*with_bodies(body_of(scan))]
        position = loop.position
        if loop.length != _LENGTH or position["reverse"] or scan["stops"] or (self._one and loop.guards):
            raise NotCausal("a loop does not simply run forwards over all positions")
        for node in body:
            is_per_position = node is position or (node.op == "element" and node.inputs[1] is position)
            outside = [] if is_per_position else [x for x in node.inputs if not x.loops]
            if not all(x.is_static and x not in self._summaries for x in (node, *outside)):
                raise NotCausal("a turn of a loop reads the whole sequence")
        count = self.count()
        states = {x: self._new_state(self.new[x.inputs[1]]) for x in loop.updates}
        new = self.new | {position: count if self._one else build.apply("add", position, count)}
        for node in ordered(scan.inputs, new):
            if node in states:
                before = states[node][1]
                new[node] = before if self._one else ops.rebuild(node, [position, before])
            elif node.op == "element" and node.inputs[1] is position:
                sequence = new[node.inputs[0]]
                new[node] = sequence if self._one else ops.element(sequence, position)
            else:
                new[node] = ops.rebuild(node, [new[x] for x in node.inputs])
        finals, outputs = [new[x] for x in loop.updates.values()], [new[x] for x in loop.outputs]
        if not self._one:
            updates = dict(zip((new[x] for x in states), finals))
            finals, outputs, _ = ops.loop(position, updates, outputs, None, [new[x] for x in loop.guards])
        self.updates |= zip((number for number, _ in states.values()), finals)
        return [*finals, *outputs, build.apply("add", count, self._chunk_length())]


def in_chunks(plan: Plan) -> Plan:
    """The forward pass, with states as further inputs (zeros at first) and as further outputs."""
    carrier = _Carrier(
        plan, lambda node: node, lambda shape, k: ops.given(shape, len(plan.inputs) + k), False
    )
    carrier.count()
    new = plan.mapped(carrier.new.__getitem__)
    return simplify(
        Plan((*plan.inputs, *carrier.states), 1, new.effects, (*new.outputs, *carrier.next_states))
    )


def as_decoder(plan: Plan) -> Plan:
    """A forward pass from token ids to the next token's logits, as a decoder that is fed those ids."""
    if (
        [x.shape for x in plan.inputs] != [(_LENGTH,)]
        or len(plan.outputs) != 1
        or not plan.outputs[0].is_static
    ):
        raise NotCausal("it does not map token ids to one vector")
    token = ops.token()
    carrier = _Carrier(plan, lambda _: token, ops.slot, True)
    scores = build.flatten(carrier.new[plan.outputs[0]])
    step = Step(tuple(carrier.new[guard] for guard in plan.effects), carrier.next_states, scores, scores)
    return simplify(Plan((), 0, (), tuple(carrier.firsts), tuple(carrier.states), step))
