"""Decides whether a plan holds for any number of turns of the model's loops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import dataclass, replace

import numpy as np

from .._plan.graph import Node, Plan
from .._plan.interning import signature
from .._plan.simplify import simplify
from .probes import Probe
from .stops import Steering, find_stop, never_stopping, with_turns
from .trace import Repeat, Stop, Trace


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


@dataclass(frozen=True)
class Recordings:
    """Two recordings of a model. Whatever still depends on how often a loop turned makes them differ."""

    record: Callable[[Probe, Stop | None], tuple[Plan, Trace]]
    run: Callable[[Probe], object]  # the model, unrecorded
    agrees: Callable[[Plan, Probe], bool]  # with the model
    probe: Probe
    other: Probe

    def _stop_of(self, trace: Trace, probe: Probe) -> Stop | None:
        return find_stop(trace, lambda: self.run(probe))

    def _common(self, first: tuple[Plan, Trace], stop: Stop | None) -> Plan | None:
        (plan, trace), (second, again) = first, self.record(self.other, stop)
        varied = [
            n for n, x in trace.repeats.items() if n in again.repeats and again.repeats[n].value != x.value
        ]
        general = _without(plan, (trace.repeats[n] for n in varied))
        return general if _same_plan(general, _without(second, (again.repeats[n] for n in varied))) else None

    def _until(self, stop: Stop, trace: Trace) -> Plan | None:
        taken = [x.value + near for x in trace.repeats.values() for near in (-1, 0, 1)]
        first, *others = with_turns(stop, taken)
        second = next(other for other in others if other.turns != first.turns)
        if trace.repeats:  # its bound may follow a length
            second = second._replace(most=(self._stop_of(trace, self.other) or second).most)
        plan = self._common(self.record(self.probe, first), second)
        if plan is None or stop.must_stop:
            return plan
        with Steering(stop.line, stop.goes_on, None):  # the one way through the loop that was not recorded
            ends_alike = self.agrees(never_stopping(plan), self.probe)
        return plan if ends_alike else self._until(stop._replace(must_stop=True), trace)

    def general_plan(self) -> Plan:
        """Simplified. A loop keeps its guards unless the second recording shows them needless."""
        plan, trace = self.record(self.probe, None)
        # Wherever rolling fails, the unrolled plan and its guards are still right.
        with contextlib.suppress(Exception):
            if (stop := self._stop_of(trace, self.probe)) and (general := self._until(stop, trace)):
                return general
        with contextlib.suppress(Exception):
            if trace.repeats and (general := self._common((plan, trace), None)):
                return general
        return simplify(plan)
