"""Python loops over the positions of a sequence, rolled back into operations on the whole of it.

A recording holds one copy of a loop's body for each turn. So many copies of one computation are taken for the
loop. That is a guess, which stands only if a recording with other numbers of turns gives the same plan.
Everything here takes nodes that are interned, so that equal ones are identical.
"""

from __future__ import annotations

import contextlib
import functools
import math
import operator
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import replace
from itertools import pairwise

from .._plan import build, ops
from .._plan.definitions import Kind
from .._plan.graph import Node
from .._plan.interning import signature
from .._plan.rewriting import fold_up
from .._plan.sizes import Dim, Number, Real, Size

Run = tuple[Node, ...]  # the same value in consecutive turns, from the first; the last few may be missing
FEWEST_TURNS = 5
_FEWEST_SAMPLES = 3
_WIDE = 2048  # values in a row, such as a vocabulary's scores, that are too many to keep for every turn
_EXTRAS = (0, 1, -1, 2)  # items in a list, beyond one for each turn
_MOST_GIVEN = 32  # items in a list from before or after its loop
_MOST_BACKTRACKS = 2000  # in one recording
_MOST_CALLS_A_TURN = 8  # from one place in the code, as in an inner loop over layers
_SMOOTH = ("add", "sub", "mul", "div", "pow", "exp", "sqrt", "log")  # so float32 will do for them


class _Uneven(Exception):
    """The turns do not all compute the same thing."""


def _flipped(x: Node) -> Node:
    return build.narrow(x, 0, x.shape[0] - 1, x.shape[0], -1)


def _is_whole(number: Number) -> bool:
    return isinstance(number, (int, Size)) or (isinstance(number, float) and number.is_integer())


def _are_alike(run: Run) -> bool:
    is_one_kind = len({(signature(node), len(node.inputs)) for node in run}) == 1
    return is_one_kind and bool(run[0].inputs) and not run[0].loops


def _is_wide(node: Node) -> bool:
    return math.prod(dim for dim in node.shape if isinstance(dim, int)) >= _WIDE


def _require_alike(run: Run) -> None:
    if not _are_alike(run):
        raise _Uneven


def _viewed(node: Node, like: Node) -> Node | None:
    """What the node is a view of, in the way that `like` is: views of views have been merged."""
    if like.op != "view" or any(start != 0 for start in like["start"]):
        return None
    places = {axis: k for k, (axis, step) in enumerate(like["axes"]) if step == 1}
    source = build.arrange(node, [places.get(axis) for axis in range(like.inputs[0].rank)])
    if source.shape != like.inputs[0].shape or source is node:
        return None
    again = ops.rebuild(like, [source])
    return source if (signature(again), again.inputs) == (signature(node), node.inputs) else None


class TimeLoops:
    def __init__(self, value: Callable[[Dim], int], interned: Callable[[Node], Node]) -> None:
        self.lengths: dict[int, Size] = {}  # the sizes that Python has looped over, by value
        self.rolled: list[Node] = []  # the turns' own nodes, which the plan no longer reads
        self.sequences: set[Node] = set()  # what it reads in their place
        self._counts_rolled: set[int] = set()
        self._value, self._backtracks = value, 0
        self._interned = interned
        self._stopped_at: int | None = None
        self._unfinished: list[Run] = []  # what a loop with a stop has stacked
        self._stacked: dict[Run, tuple[Run, Node]] = {}  # by a run's first two nodes
        self._finals: dict[tuple[Run, Dim], Node] = {}  # by the first two nodes, and the length
        self._uneven: set[tuple[Run, Dim]] = set()
        self._ancestors: dict[Node, int] = {}  # as a set of bits
        self._made: dict[Hashable, list[Node]] = defaultdict(list)  # by the place in the code

    def note(self, site: Hashable, node: Node) -> None:
        self._made[site].append(node)

    def backtrack(self) -> None:
        """The search for a body could take exponential time to find that there is none."""
        self._backtracks += 1
        if self._backtracks > _MOST_BACKTRACKS:
            raise _Uneven

    def length_of(self, count: int) -> Dim | None:
        """The size that a list of this many turns has. It may hold a first or last item besides."""
        extras = (extra for extra in _EXTRAS if count - extra in self.lengths)
        return next((self.lengths[count - extra] + extra for extra in extras), None)

    def was_rolled(self, turns: int) -> bool:
        return any(turns + extra in self._counts_rolled for extra in _EXTRAS)

    def counts(self) -> list[int]:
        """How often a loop that has ended has run each of its lines. A stop may skip one turn of some."""
        skipped = [] if self._stopped_at is None else [self._stopped_at - 1]
        return sorted({*self.lengths, *skipped}, reverse=True)

    def stacked(self, run: Sequence[Node]) -> Node | None:
        """[length, *shape], if there is one node for each turn of a loop."""
        length = self.length_of(len(run))
        with contextlib.suppress(_Uneven):
            if length is not None:
                result = self.stack(tuple(run), length)
                self.rolled += run
                self._counts_rolled.add(len(run))
                self.sequences.add(result)
                return result
        return None

    def joined(self, parts: Sequence[Node], axis: int) -> Node | None:
        """The parts end to end along an axis, if there is one for each turn of a loop."""
        if self.length_of(len(parts)) is None or len({x.shape for x in parts}) > 1:
            return None
        turns, shape = self.stacked([self._interned(build.squeeze(x)) for x in parts]), parts[0].shape
        if turns is None:
            return None
        turns = build.move(build.reshape(turns, (turns.shape[0], *shape)), 0, axis)
        return build.reshape(turns, (*shape[:axis], turns.shape[axis] * shape[axis], *shape[axis + 1 :]))

    def partly_joined(self, parts: Sequence[Node], axis: int) -> Sequence[Node]:
        """The parts, with those at either end as one if a loop has made them."""
        for count in (n for n in self.counts() if n < len(parts) < n + _MOST_GIVEN):
            if (start := self.joined(parts[:count], axis)) is not None:
                return [start, *parts[count:]]
            if (end := self.joined(parts[-count:], axis)) is not None:
                return [*parts[:-count], end]
        return parts

    def final_states(self, interned: Callable[[Node], Node]) -> Callable[[Node], Node | None]:
        """A function that gives the last value of a recurrence as the end of its loop."""
        places = {}
        for nodes in self._made.values():
            made = [interned(node) for node in nodes] if len(nodes) >= FEWEST_TURNS - 1 else []
            places.update({node: (made, index) for index, node in enumerate(made)})

        def final_state(node: Node) -> Node | None:
            made, index = places.get(node, ([], -1))
            counts = sorted({n - less for n in self.lengths for less in (0, 1)}, reverse=True)
            for count in counts:
                for stride in range(1, min(index // (count - 1), _MOST_CALLS_A_TURN) + 1):
                    run = tuple(made[index - stride * (count - 1) : index + 1 : stride])
                    is_recurrent = len(set(run)) == count and self.needs(run[-1], run[-2])
                    sequence = self.stacked(run) if is_recurrent else None
                    if sequence is not None and not self.needs(sequence, node):
                        length = sequence.shape[0]
                        return self._finals.get((run[:2], length)) or build.select(sequence, 0, length - 1)
            return None

        return final_state

    def _ancestry(self, node: Node) -> int:
        def combine(_: Node, below: list[int]) -> int:
            return functools.reduce(operator.or_, below, 1 << len(self._ancestors))

        return fold_up(node, self._ancestors, combine)

    def needs(self, node: Node, other: Node) -> bool:
        """Whether the node is computed from the other, or is it."""
        return self._ancestry(node) & self._ancestry(other) == self._ancestry(other)

    def stack(self, run: Run, length: Dim) -> Node:
        if len(set(run)) == 1:
            return build.expand(run[0], (length, *run[0].shape))
        known, sequence = self._stacked.get(run[:2], ((), None))
        is_known = sequence is not None and known[: len(run)] == run[: len(known)]
        if sequence is not None and is_known and self._value(sequence.shape[0]) >= self._value(length):
            return build.narrow(sequence, 0, 0, length)
        if (run, length) in self._uneven or len(run) < _FEWEST_SAMPLES or len({x.shape for x in run}) > 1:
            raise _Uneven
        # The earliest turn is the likeliest to be the odd one.
        is_backwards = self._ancestry(run[0]).bit_count() > self._ancestry(run[-1]).bit_count()
        peeled = (self._without_first, self._without_last)
        self._uneven.add((run, length))  # for now too: two recurrences may each lead to the other
        for attempt in (self._lifted, *(reversed(peeled) if is_backwards else peeled)):
            with contextlib.suppress(_Uneven, ops.PlanError):
                self._stacked[run[:2]] = run, attempt(run, length)
                self._uneven.remove((run, length))
                return self._stacked[run[:2]][1]
        raise _Uneven

    def for_each_turn(self, run: Run, length: Dim, may_stop: bool) -> Node:
        """A state's last update is never read, so it may lack an entry that would lie beyond an input."""
        sequence, missing = self.stack(run, length), self._value(length) - len(run)
        if may_stop or missing <= 0 or self._fits(sequence):
            return sequence
        del self._stacked[run[:2]]
        return build.pad(self.stack(run, length - missing), 0, 0, missing, ops.const(0))

    def _fits(self, sequence: Node) -> bool:
        return sequence.op != "view" or all(self._value(x) >= 0 for x in ops.conditions(sequence))

    def _shorter(self, length: Dim) -> Dim:
        if self._value(length) < min(self.lengths, default=0) - 1:
            raise _Uneven
        return length - 1

    def _without_first(self, run: Run, length: Dim) -> Node:
        return build.concat([build.unsqueeze(run[0], 0), self.stack(run[1:], self._shorter(length))], 0)

    def _without_last(self, run: Run, length: Dim) -> Node:
        if len(run) != self._value(length):
            raise _Uneven
        return build.concat([self.stack(run[:-1], self._shorter(length)), build.unsqueeze(run[-1], 0)], 0)

    def _lifted(self, run: Run, length: Dim) -> Node:
        first, middle = run[0], len(run) // 2
        if len({node.op for node in run}) > 1 or run[middle - 1] is run[middle]:
            raise _Uneven
        if first.op == "size" or (first.op == "const" and first["value"].size == 1):
            numbers = [node["dim"] if first.op == "size" else node["value"].item() for node in run]
            return build.reshape(self._counted(numbers, length), (length, *first.shape))
        if first.op == "view":
            return self._view(run, length)
        _require_alike(run)
        if self.needs(run[middle - 1], run[middle]):
            if len(run) != self._value(length):
                raise _Uneven
            return _flipped(self.stack(run[::-1], length))
        columns, shape = list(zip(*(node.inputs for node in run))), (length, *first.shape)
        if first.op == "carry":
            return replace(first, inputs=(self.stack(columns[0], length),), shape=shape)
        definition = first.definition
        shared = [k for k in (*definition.weights, definition.table) if k is not None and k < len(columns)]
        is_by_vector = first.kind is Kind.COMPUTE and definition.core_axes is not None
        takes_an_axis = is_by_vector or first.op == "reshape"
        is_recurrent = self.needs(run[middle], run[middle - 1])
        if is_recurrent or not takes_an_axis or any(len(set(columns[k])) > 1 for k in shared):
            return self._scanned(run, length)
        inputs = [x[0] if k in shared else self.stack(x, length) for k, x in enumerate(columns)]
        attrs = {"axis": first["axis"] + 1} if first.op == "concat" else first.attrs
        return ops.construct(first.op, inputs, shape, attrs)

    def _start(self, first: Dim, step: int, length: Dim) -> Dim:
        """A loop that counts down ends at a fixed place, unless it is counted from a size."""
        return first - step * (length - self._value(length)) if step < 0 and isinstance(first, int) else first

    def _counted(self, numbers: Sequence[Number], length: Dim) -> Node:
        """The loop's counter, or Python's arithmetic on it."""
        if len(set(numbers)) == 1:
            return build.expand(ops.size(numbers[0]), (length,))
        reals = [x for x in numbers if isinstance(x, Real)]
        if len(reals) == len(numbers) and len({x.fn for x in reals}) == 1 and reals[0].fn in _SMOOTH:
            operands = (self._counted(column, length) for column in zip(*(x.operands for x in reals)))
            return build.apply(reals[0].fn, *operands)
        sizes = [x if isinstance(x, Size) else int(x) for x in numbers if _is_whole(x)]  # type: ignore[arg-type]
        steps = {b - a for a, b in pairwise(sizes)}
        if len(sizes) < len(numbers) or len(steps) > 1 or not isinstance(step := steps.pop(), int):
            raise _Uneven
        offsets = build.apply("mul", ops.iota(length), step)
        return build.apply("add", offsets, ops.size(self._start(sizes[0], step, length)))

    def _view(self, run: Run, length: Dim) -> Node:
        first, sources = run[0], tuple(node.inputs[0] for node in run)
        shape = (length, *first.shape)
        if len({(node["axes"], node.inputs[0].rank) for node in run}) > 1:
            raise _Uneven
        strides = {tuple(b - a for a, b in zip(x["start"], y["start"])) for x, y in pairwise(run)}
        if len(strides) > 1:
            raise _Uneven
        moving = [(axis, step) for axis, step in enumerate(strides.pop()) if step != 0]
        if not moving:
            axes = [(axis + 1, step) if axis >= 0 else ops.BROADCAST for axis, step in first["axes"]]
            return ops.view(self.stack(sources, length), shape, (0, *first["start"]), [(0, 1), *axes])
        (axis, step), start = moving[0], list(first["start"])
        if len(moving) > 1 or len(set(sources)) > 1 or not isinstance(step, int):
            raise _Uneven
        start[axis] = self._start(start[axis], step, length)
        return ops.view(sources[0], shape, tuple(start), [(axis, step), *first["axes"]])

    def _scanned(self, run: Run, length: Dim) -> Node:
        self._close(Body(self, run, length), length)
        return self._stacked[run[:2]][1]

    def _narrowing_runs(self, turns: int) -> Iterator[Run]:
        """The values that each turn has made of wide ones."""
        for nodes in self._made.values():
            if len(nodes) == turns and not _is_wide(nodes[-1]) and any(map(_is_wide, nodes[-1].inputs)):
                yield tuple(map(self._interned, nodes))

    def _close(self, body: Body, length: Dim, stop: Node | None = None) -> Node:
        """Makes the scan, with all of its values as outputs; the unread ones go later. Returns its turns."""
        if any(_is_wide(node) for _, node in body.values.values()):
            for run in self._narrowing_runs(body.turns):
                body.try_to_include(run)
        values = [(column, node) for column, node in body.values.values() if node.op != "element"]
        results = ops.loop(body.position, body.updates, [node for _, node in values], stop)
        for (column, _), sequence in zip(values, results.stacked):
            self._stacked[column[:2]] = column, sequence
        finals = dict(zip(body.updates.values(), results.finals))
        self._finals.update({(x[:2], length): finals[node] for x, node in values if node in finals})
        return results.turns

    def until(self, stops: Run, most: Dim) -> tuple[Node, Node]:
        """The number of turns of a loop that ends once a test holds, and that test at each turn."""
        body = Body(self, stops, most, whole=True)
        self.rolled += stops
        self._counts_rolled.add(self._value(most))
        turns = self._close(body, most, body.value(stops))
        self._unfinished = [key for key, (_, node) in body.values.items() if node.op != "element"]
        return turns, self._stacked[stops[:2]][1]

    def ended(self, turns: int, length: Size, most: Dim) -> None:
        self.lengths[turns], self._stopped_at = length, turns
        for key in self._unfinished:  # they hold nothing beyond the stop
            run, sequence = self._stacked[key]
            self._stacked[key] = run, build.narrow(sequence, 0, 0, length)
        self._finals |= {
            (run, length): final for (run, bound), final in self._finals.items() if bound == most
        }


class Body:
    """One turn of the loop that computes a run. What does not need that run is stacked before the loop."""

    def __init__(self, loops: TimeLoops, run: Run, length: Dim, whole: bool = False) -> None:
        """With `whole`, all that changes from turn to turn is in the body."""
        self.position, self.turns = ops.position(length), len(run)
        self.values: dict[Run, tuple[Run, Node]] = {}  # by a run's first two nodes
        self.updates: dict[Node, Node] = {}
        self._loops, self._first, self._length, self._whole = loops, run[0], length, whole
        self._open: set[Run] = set()
        self._states: list[tuple[Node, Run]] = []
        self.include(run)

    def include(self, run: Run) -> Node:
        result = self.value(run)
        while len(self.updates) < len(self._states):
            state, column = self._states[len(self.updates)]
            self.updates[state] = self.value(column[1:])
        return result

    def try_to_include(self, run: Run) -> None:
        before = dict(self.values), list(self._states), set(self._open), dict(self.updates)
        try:
            if self._loops.needs(run[-1], self._first):
                self.include(run)
        except (_Uneven, ops.PlanError):
            self.values, self._states, self._open, self.updates = before

    def value(self, run: Run) -> Node:
        if len(set(run)) == 1 and len(run) > 1:
            return run[0]
        if len(run) < _FEWEST_SAMPLES - 1 or len({node.shape for node in run}) > 1:
            raise _Uneven
        if run[:2] not in self.values:
            self._open.add(run[:2])
            self.values[run[:2]] = run, self._computed(run)
        known, node = self.values[run[:2]]
        if known[: len(run)] != run[: len(known)]:
            raise _Uneven
        return node

    def _computed(self, run: Run) -> Node:
        is_source = not run[-1].inputs or (run[-1].op == "view" and run[-1].inputs == run[-2].inputs)
        is_bulky = _is_wide(run[-1]) and run[-1].op in ("elementwise", "reshape", "uniform")
        is_inside = self._whole or is_bulky or self._loops.needs(run[-1], self._first)
        if is_source or not is_inside:
            with contextlib.suppress(_Uneven):
                return ops.element(self._loops.for_each_turn(run, self._length, self._whole), self.position)
        if run[1:3] not in self._open:
            values, states, opened = dict(self.values), list(self._states), set(self._open)
            try:
                _require_alike(run)
                return ops.rebuild(run[-1], [self.value(x) for x in zip(*(node.inputs for node in run))])
            except _Uneven:  # the first is from before the loop
                self.values, self._states, self._open = values, states, opened
                self._loops.backtrack()
        # A value that is read several turns later passes through as many states.
        lags = range(1, max(len(run) // 2, 2))
        if run[0] is self._first or not any(_are_alike(run[lag:]) for lag in lags):
            raise _Uneven
        is_moved = len(run) > 2 and _are_alike(run[1:]) and run[1].inputs != run[2].inputs
        if is_moved and (initial := _viewed(run[0], like=run[1])) is not None:
            state = self.value((initial, *(node.inputs[0] for node in run[1:])))
            return ops.rebuild(run[1], [state])
        self._states.append((ops.carried(self.position, run[0], len(self._states)), run))
        return self._states[-1][0]
