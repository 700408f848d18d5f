"""Python loops over the positions of a sequence, rolled back into operations on the whole of it.

A recording holds one copy of the loop's body for each position. Its length is unlike any other number in the
model, so that many copies of one computation are taken for a loop over that length. Verification judges.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise

from .._plan import build, ops
from .._plan.graph import Node
from .._plan.interning import signature
from .._plan.sizes import Size

Run = tuple[Node, ...]  # the same value at each position
_BY_LINE = ("elementwise", "reduce", "softmax", "layer_norm", "cumsum", "matmul", "concat", "reshape")


class _Uneven(Exception):
    """The positions do not all compute the same thing."""


def _chain(last: Node) -> Run:
    """The GRU steps with the same weights that lead up to this one, earliest first."""
    chain = [last]
    while (before := chain[-1].inputs[1]).op == last.op and before.inputs[2:] == last.inputs[2:]:
        chain.append(before)
    return tuple(reversed(chain))


class TimeLoops:
    """Takes nodes that are interned, so that equal ones are identical."""

    def __init__(self) -> None:
        self.lengths: dict[int, Size] = {}  # the sizes that Python has seen, by value
        self._stacked: dict[Run, Node] = {}

    def stacked(self, run: Sequence[Node]) -> Node | None:
        """[length, *shape], if there is one node for each position."""
        try:
            return self._stack(tuple(run)) if len(run) in self.lengths else None
        except (_Uneven, ops.PlanError):
            return None

    def final_state(self, node: Node) -> Node | None:
        """The last of a GRU's steps over all positions, as the end of one sequence."""
        sequence = self.stacked(_chain(node)) if node.op == "recurrent_step" else None
        return sequence and build.select(sequence, 0, sequence.shape[0] - 1)

    def _stack(self, run: Run) -> Node:
        if run not in self._stacked:
            self._stacked[run] = self._lifted(run, self.lengths[len(run)])
        return self._stacked[run]

    def _lifted(self, run: Run, length: Size) -> Node:
        first = run[0]
        shape = (length, *first.shape)
        if len(set(run)) == 1:
            return build.expand(first, shape)
        if len({(node.op, node.shape, len(node.inputs)) for node in run}) > 1:
            raise _Uneven
        if first.op == "view":
            return self._view(run, length)
        if len(set(map(signature, run))) > 1:
            raise _Uneven
        if first.op == "recurrent_step":
            return self._recurrence(run, length)
        columns = list(zip(*(node.inputs for node in run)))
        if first.op == "carry":
            return replace(first, inputs=(self._stack(columns[0]),), shape=shape)
        shared = {"linear": 1, "gather": 0}.get(first.op)
        if not (first.op in _BY_LINE if shared is None else len(set(columns[shared])) == 1):
            raise _Uneven
        inputs = [column[0] if k == shared else self._stack(column) for k, column in enumerate(columns)]
        attrs = {"axis": first["axis"] + 1} if first.op == "concat" else first.attrs
        return ops.construct(first.op, inputs, shape, attrs)

    def _view(self, run: Run, length: Size) -> Node:
        first, sources = run[0], tuple(node.inputs[0] for node in run)
        shape = (length, *first.shape)
        strides = {tuple(b - a for a, b in zip(x["start"], y["start"])) for x, y in pairwise(run)}
        if len(strides) > 1 or len({node["axes"] for node in run}) > 1:
            raise _Uneven
        moving = [(axis, step) for axis, step in enumerate(strides.pop()) if step != 0]
        if not moving:
            axes = [(axis + 1, step) if axis >= 0 else ops.BROADCAST for axis, step in first["axes"]]
            return ops.view(self._stack(sources), shape, (0, *first["start"]), [(0, 1), *axes])
        (axis, step), start = moving[0], list(first["start"])
        if len(moving) > 1 or len(set(sources)) > 1 or not isinstance(step, int):
            raise _Uneven
        if step < 0 and isinstance(start[axis], int):  # a loop that counts down ends at a fixed place
            start[axis] -= step * (length - len(run))
        return ops.view(sources[0], shape, tuple(start), [(axis, step), *first["axes"]])

    def _recurrence(self, run: Run, length: Size) -> Node:
        if _chain(run[0])[-len(run) :] == run[::-1]:
            return build.narrow(self._stack(run[::-1]), 0, length - 1, length, -1)
        if _chain(run[-1])[-len(run) :] != run:
            raise _Uneven
        _, hidden, weight, bias = run[0].inputs
        gates = build.move(self._stack(tuple(node.inputs[0] for node in run)), 0, -2)
        weights = build.unsqueeze(weight, 0), build.unsqueeze(bias, 0)
        sequence = ops.recurrent_sequence(gates, hidden, *weights, **run[0].attrs)
        return build.move(sequence, -2, 0)
