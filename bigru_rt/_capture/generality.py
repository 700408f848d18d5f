"""Decides whether a plan holds for any number of turns of the model's loops."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace

import numpy as np

from .._plan import build, ops
from .._plan.graph import Node, Plan
from .._plan.interning import signature
from .._plan.simplify import simplify
from .probes import Probe
from .stops import MOST_TURNS, Steering, find_stop, most_turns, stopping_at, with_turns
from .trace import AT_ONCE, RUNS_OUT, Repeat, Stop, Trace

Recording = tuple[Plan, Trace]
_CONFUSABLE = 3  # a list may have that many more items than another loop has turns


def _same_node(a: Node, b: Node) -> bool:
    if a.op == b.op == "const":
        return a["value"] is b["value"] or np.array_equal(a["value"], b["value"], equal_nan=True)
    return signature(a) == signature(b)


def _wiring(plan: Plan) -> list[list[int]]:
    numbers = {node: index for index, node in enumerate(plan.nodes)}
    groups = [*(node.inputs for node in plan.nodes), plan.effects, plan.outputs]
    groups += [tuple(step.roots) for step in plan.steps]
    return [[numbers[node] for node in group] for group in groups]


def _same_plan(a: Plan, b: Plan) -> bool:
    return _wiring(a) == _wiring(b) and all(map(_same_node, a.nodes, b.nodes))


def _without(plan: Plan, repeats: Iterable[Repeat]) -> Plan:
    def key(guard: Node) -> object:
        return guard.attrs.get("reason"), *map(signature, guard.inputs[0].inputs)

    dropped = {key(repeat.guard) for repeat in repeats}
    return simplify(replace(plan, effects=tuple(x for x in plan.effects if key(x) not in dropped)))


def _coincidences(loops: list[tuple[Repeat, Repeat]]) -> Iterator[Node]:
    """Guards on the loops whose turns were as close in both recordings, so that they were not told apart."""
    for (a, later_a), (b, later_b) in itertools.combinations(loops, 2):
        gap = a.value - b.value
        if abs(gap) <= _CONFUSABLE and gap == later_a.value - later_b.value and a.turns - b.turns != gap:
            is_same = build.apply("eq", ops.size(a.turns - b.turns), gap)
            yield ops.guard(
                is_same, b.guard["reason"].replace("a Python loop over a length", "a loop as long as another")
            )


def _unguarded(plan: Plan, *reasons: str) -> Plan:
    kept = (x for x in plan.effects if not x.attrs.get("reason", "").startswith(reasons))
    return replace(plan, effects=tuple(kept))


@dataclass(frozen=True)
class Recordings:
    """Two recordings of a model. Whatever still depends on how often a loop turned makes them differ."""

    record: Callable[[Probe, Stop | None], Recording]
    run: Callable[[Probe], object]  # the model, unrecorded
    agrees: Callable[[Plan, Probe], bool]  # with the model
    probe: Probe
    other: Probe

    def _common(self, first: Recording, stop: Stop | None) -> Recording | None:
        (plan, trace), (second, again) = first, self.record(self.other, stop)
        varied = [
            n for n, x in trace.repeats.items() if n in again.repeats and again.repeats[n].value != x.value
        ]
        # A loop that left nothing to roll may have computed in Python alone.
        varied = [n for n in varied if trace.loops.was_rolled(trace.repeats[n].value)]
        general = _without(plan, (trace.repeats[n] for n in varied))
        is_same = _same_plan(general, _without(second, (again.repeats[n] for n in varied)))
        if not is_same:
            return None
        guards = _coincidences([(trace.repeats[n], again.repeats[n]) for n in varied])
        return replace(general, effects=(*general.effects, *guards)), trace

    def _ends_alike(self, plan: Plan, stop: Stop, turns: int | None) -> bool:
        with Steering(stop.place, stop.goes_on, turns):
            return self.agrees(stopping_at(_unguarded(plan, RUNS_OUT, AT_ONCE), turns), self.probe)

    def _with_stop(self, trace: Trace) -> Iterator[Recording | None]:
        stop = other = find_stop(trace, lambda: self.run(self.probe))
        if stop is None or other is None:
            return
        if trace.has_loops:  # its bound may follow a length
            other = stop._replace(most=most_turns(lambda: self.run(self.other), stop.place, stop.goes_on))
        first, second = with_turns(stop, other)
        general = self._common(self.record(self.probe, first), second)
        # Few probes would take the following ways through the loop by themselves.
        if general is None or not self._ends_alike(general[0], stop, 2):
            return
        plan, is_bounded = general[0], stop.most < MOST_TURNS
        may_run_out = is_bounded and self._ends_alike(plan, stop, None)
        needless = [AT_ONCE] * self._ends_alike(plan, stop, 1) + [RUNS_OUT] * may_run_out
        yield simplify(_unguarded(plan, *needless)), general[1]
        if is_bounded and not may_run_out:
            yield self._common(self.record(self.probe, stop), other)

    def general(self) -> Iterator[Recording]:
        """A simplified plan; or one for a loop that stops, and one for the same loop that runs to its bound.

        A loop keeps its guards unless the second recording shows them needless.
        """
        plan, trace = first = self.record(self.probe, None)
        general = None
        # Wherever rolling fails, the unrolled plan and its guards are still right.
        with contextlib.suppress(Exception):
            for general in filter(None, self._with_stop(trace)):
                yield general
        if general is None:
            with contextlib.suppress(Exception):
                general = self._common(first, None) if trace.repeats else None
            yield general or (simplify(plan), trace)
