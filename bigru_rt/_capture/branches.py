"""Further plans, for the rows that the first one's guards turn away.

A plan holds one way through the model's Python. A row that goes another way is recorded too, and at run time
each row takes the first plan whose guards it passes.
"""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

from .._backends.interface import Engine
from .._plan.graph import Plan
from .._plan.optimise import optimise
from .edges import Affordable, edges
from .probes import Probe, Prober
from .time_loops import FEWEST_TURNS
from .user_model import UserModel
from .verify import Findings, batch_of

Pair = tuple[Probe, Probe]  # to record; the second is for loops
_MOST_RECORDINGS = 12  # of further plans, for one model
_MOST_FAILURES = 2  # for one guard
_MOST_EDGES = 24
# A plan for a row that fails one of these would be for that row alone.
_PINS = (" as a plain ", "a Python loop over a length", "a size that the plan needs fixed")


@dataclass(eq=False)
class Branch:
    plan: Plan  # with guards against the sizes that verification has excluded
    pair: Pair
    number: int  # among the plans that were recorded from that pair
    findings: Findings
    make: Callable[[Plan], Engine]

    @cached_property
    def _engine(self) -> Engine:
        return self.make(optimise(self.plan))

    def has_passed(self, probe: Probe) -> bool:
        return any(passed.row is probe.row for passed in self.findings.passed)

    def starts(self, model: UserModel, probe: Probe) -> bool:
        run = self._engine.forward if self.plan.step is None else self._engine.prefill
        return not run(batch_of(model, probe))[1]


def untaken(branches: Sequence[Branch]) -> list[tuple[Probe, str]]:
    """The rows that verification has tried and no plan takes, each with the first plan's reason."""
    others = branches[1:]
    return [each for each in branches[0].findings.tripped if not any(b.has_passed(each[0]) for b in others)]


def _may_stand_in(plan: Plan, first: Plan) -> bool:
    """It must not cost the model its file, or a request its attention."""

    def needs(each: Plan) -> set[str]:
        return {node["label"] for node in each.nodes if node.op == "host"}

    watched = {each.step is not None and each.step.attention is not None for each in (plan, first)}
    return needs(plan) <= needs(first) and len(watched) == 1


class BranchSearch:
    def __init__(self, prober: Prober, avoid: set[int]) -> None:
        self._prober, self._avoid = prober, avoid
        self._recordings_left = _MOST_RECORDINGS

    def _edges(self, model: UserModel, latest: Branch, branches: list[Branch]) -> list[tuple[Probe, str]]:
        """Rows that the model accepts, on the far side of the latest plan's guards, which no plan takes."""
        prober, found = self._prober, []
        sizes = edges(latest.plan, prober.example_sizes, prober.holds_lengths)
        trials = [(each, False, reason) for each, reason in sizes.items()]
        if prober.holds_lengths:  # with padding, and a length that is still beyond the edge
            trials += [(tuple(n * 3 // 2 for n in each), True, reason) for each, reason in sizes.items()]
        for each, shorten, reason in trials[:_MOST_EDGES]:
            with Affordable():
                probe = prober.at(each, shorten)._replace(is_ordinary=False)
            if any(branch.starts(model, probe) for branch in branches):
                continue
            with Affordable():
                found += [(probe, reason)] * prober.accepts(probe.row)
        return found

    def _pair(self, probes: list[Probe]) -> Pair:
        """The two best to record: long enough for a loop to show, and unlike the model's other numbers."""

        def fitness(probe: Probe) -> tuple[bool, bool, bool, int]:
            sizes = probe.sizes
            is_short = min(sizes, default=FEWEST_TURNS) <= FEWEST_TURNS
            shortest_first = -sum(sizes) if is_short else sum(sizes)
            return is_short, bool(self._avoid & set(sizes)), len(set(sizes)) < len(sizes), shortest_first

        first, *others = sorted(probes, key=fitness)
        differing = (x for x in others if all(a != b for a, b in zip(x.sizes, first.sizes)))
        return first, next(differing, first)

    def complete(
        self,
        model: UserModel,
        recorded: list[Branch],
        probes: list[Probe],
        record: Callable[[Pair, list[Probe]], list[Branch]],
    ) -> list[Branch]:
        """`record` verifies its plans on the rows that it is given, as it has verified these on `probes`."""
        first, branches, failures = recorded[0], [*recorded], Counter[str]()
        in_steps = {guard["reason"] for step in first.plan.steps for guard in step.guards}
        waiting = [
            (probe, reason)
            for probe, reason in untaken(branches)
            if reason not in in_steps
            and (min(probe.sizes, default=FEWEST_TURNS) < FEWEST_TURNS or not any(x in reason for x in _PINS))
        ]
        waiting += self._edges(model, first, branches)
        while self._recordings_left and (waiting := [x for x in waiting if failures[x[1]] < _MOST_FAILURES]):
            self._recordings_left -= 1
            reason, found = waiting[0][1], []
            pair = self._pair([probe for probe, other in waiting if other == reason])
            trials = {id(probe.row): probe for probe in (pair[0], *probes, *(x for x, _ in waiting))}
            with contextlib.suppress(Exception):
                found = [x for x in record(pair, [*trials.values()]) if _may_stand_in(x.plan, first.plan)]
            if any(branch.has_passed(pair[0]) for branch in found):
                branches += found
                waiting = [x for x in waiting if not any(branch.has_passed(x[0]) for branch in found)]
                waiting += self._edges(model, found[0], branches)
            else:
                failures[reason] += 1
                waiting = [x for x in waiting if x[0] is not pair[0]]
        return branches
