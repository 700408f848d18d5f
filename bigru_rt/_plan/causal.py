"""Forward passes that only look back, as plans that carry their state instead of reading everything again.

A node is a sequence if each of its positions depends on no later one, and a summary if it describes all
positions so far. Summaries may not feed sequences. That is the whole proof that both forms compute the same.
"""

from __future__ import annotations

import math
from collections.abc import Callable

from . import build, ops
from .graph import Node, Plan, Step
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
        self.carried: list[tuple[Node, Node, Node]] = []  # the state, its next value and its first
        self._summaries: set[Node] = set()
        self._count: Node | None = None
        self.new: dict[Node, Node] = {}
        for node in plan.nodes:
            is_sequence, reads_summary = (
                _time(node) is not None,
                any(x in self._summaries for x in node.inputs),
            )
            if is_sequence and reads_summary:
                raise NotCausal(f"{node} gives each position something about the whole sequence")
            if not is_sequence and (
                reads_summary or node.op == "size" or any(not x.is_static for x in node.inputs)
            ):
                self._summaries.add(node)
            self.new[node] = self._rebuilt(node, [self.new[x] for x in node.inputs])

    def _carry(self, first: Node, update: Callable[[Node], Node]) -> tuple[Node, Node]:
        """A state before and after this chunk."""
        if not self._one and self._count is not None:  # the caller's states begin as zeros
            state = self._state(first.shape, len(self.carried))
            before = build.apply("where", self._count, state, first)
        else:
            state = before = self._state(first.shape, len(self.carried))
        self.carried.append((state, after := update(before), first))
        return before, after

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


def in_chunks(plan: Plan) -> Plan:
    """The forward pass, with states as further inputs (zeros at first) and as further outputs."""
    carrier = _Carrier(
        plan, lambda node: node, lambda shape, k: ops.given(shape, len(plan.inputs) + k), False
    )
    carrier.count()
    states, updates, _ = zip(*carrier.carried)
    new = plan.mapped(carrier.new.__getitem__)
    return simplify(Plan((*plan.inputs, *states), 1, new.effects, (*new.outputs, *updates)))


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
    slots, updates, initial = zip(*carrier.carried) if carrier.carried else ((), (), ())
    scores = build.flatten(carrier.new[plan.outputs[0]])
    step = Step(tuple(carrier.new[guard] for guard in plan.effects), updates, scores, scores)
    return simplify(Plan((), 0, (), initial, slots, step))
