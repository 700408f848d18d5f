"""Decides whether a plan holds for any number of turns of the model's loops."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterable
from dataclasses import replace

import numpy as np

from .._plan.graph import Node, Plan
from .._plan.interning import signature
from .._plan.simplify import simplify
from .probes import Probe
from .trace import Repeat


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


def general_plan(record: Callable[[Probe], tuple[Plan, list[Repeat]]], probe: Probe, other: Probe) -> Plan:
    """The recorded plan, simplified. A loop keeps its guard unless a second recording shows it needless.

    Whatever still depends on how often a loop turned makes the two plans differ.
    """
    plan, repeats = record(probe)
    with contextlib.suppress(Exception):
        if repeats and other is not probe:
            second, again = record(other)
            values = {repeat.turns: repeat.value for repeat in again}
            varied = {x.turns for x in repeats if values.get(x.turns, x.value) != x.value}
            general = _without(plan, (repeat for repeat in repeats if repeat.turns in varied))
            if _same_plan(general, _without(second, (repeat for repeat in again if repeat.turns in varied))):
                return general
    return simplify(plan)
