"""From several recorded steps to one: what is carried, and what stays the same."""

from __future__ import annotations

import functools
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import replace

from .._plan import build, ops
from .._plan.graph import Node, Plan, Step, ordered
from .._plan.interning import signature
from .._plan.rewriting import fold_up
from . import exactness
from .time_loops import FEWEST_TURNS
from .trace import Trace, Unsupported

Run = tuple[Node, ...]  # the same value in consecutive steps


class _Template:
    """The computation that all steps from `first` on have in common."""

    def __init__(self, trace: Trace, scores: Sequence[Node], first: int) -> None:
        self._trace, self._first = trace, first
        self.token = ops.token()
        self.slots: list[Node] = []
        self.entering: list[Run] = []  # each slot's value at the start of each step
        self._known: dict[Run, Node] = {}
        guards = [trace.guards[k] for k in range(first, len(scores) + 1)]
        if len(set(map(len, guards))) > 1:
            differing = max(guards, key=len)[-1]["reason"]
            raise Unsupported(f"the steps take different paths: {differing}")
        self.scores = self._unify(tuple(scores[first - 1 :]))
        self.guards = [self._unify(run) for run in zip(*guards)]
        self.updates: list[Node] = []
        while len(self.updates) < len(self.slots):
            self.updates.append(self._unify(self.entering[len(self.updates)][1:]))

    def _unify(self, run: Run) -> Node:
        if run not in self._known:
            self._known[run] = self._common(run)
        return self._known[run]

    def _common(self, run: Run) -> Node:
        trace, last = self._trace, run[-1]
        if len(run) < 2:
            raise Unsupported("something changes from step to step in Python, not in the state's tensors")
        if len({node.shape for node in run}) > 1:
            raise Unsupported(f"the state grows from step to step, from {run[-2].shape} to {last.shape}")
        resolved = [trace.resolved(node) for node in run]
        if len(set(resolved)) == 1 and not trace.needs_token(last):
            return resolved[0]
        steps = range(self._first, self._first + len(run))
        if all(node.op == "fed" and node["phase"] == k for node, k in zip(run, steps)):
            return self.token
        before = [self._before(node, k) for node, k in zip(run, steps)]
        if all(node is not None for node in before):
            return self._slot(tuple(filter(None, before)))
        if last.op in ("carry", "fed") or len({(signature(node), len(node.inputs)) for node in run}) > 1:
            raise Unsupported(f"the steps compute different things: {run[0]} and {last}")
        return ops.rebuild(last, [self._unify(inputs) for inputs in zip(*(node.inputs for node in run))])

    def _before(self, node: Node, step: int) -> Node | None:
        """The node as it was before the step began, if it was there then."""
        if node.op == "carry" and node["phase"] == step:
            return node.inputs[0]
        is_older = self._trace.phase_of(node) < step or (step == 1 and not self._trace.needs_token(node))
        return node if is_older else None

    def _slot(self, run: Run) -> Node:
        wanted = [*map(self._trace.resolved, run)]
        for slot, entering in zip(self.slots, self.entering):
            if all(self._trace.resolved(a) is b for a, b in zip(entering, wanted)):
                return slot
        self.slots.append(ops.slot(run[0].shape, len(self.slots)))
        self.entering.append(run)
        return self.slots[-1]


def _logits(scores: Node, are_probabilities: bool) -> Node:
    if not are_probabilities:
        return scores
    if scores.op == "softmax" and not scores["log"]:
        return ops.softmax(scores.inputs[0], log=True)
    return scores.inputs[0] if scores.attrs.get("fn") == "exp" else ops.elementwise(scores, fn="log")


def _with_attention(plan: Plan) -> Plan:
    """Picks the softmax that users will want to see: the last one over the source."""

    def watching(step: Step | None) -> Step | None:
        if step is None:
            return None
        nodes = plan.step_nodes([step.scores]) or plan.start_nodes
        found = [n for n in nodes + plan.kept if n.op == "softmax" and n.rank == 1 and not n["log"]]
        found = [n for n in found if n.shape != step.scores.shape and (n in nodes or step is plan.first)]
        return replace(step, attention=max(reversed(found), key=lambda n: not n.is_static, default=None))

    step, first = watching(plan.step), watching(plan.first)
    shapes = {each.attention and each.attention.shape for each in (step, first) if each is not None}
    return replace(plan, step=step, first=first) if len(shapes) == 1 else plan


def _settle_guards(trace: Trace, results: Sequence[Node]) -> None:
    """Drops the guards on integers that nothing computes with, and rolls up those of loops."""
    others = [g for guards in trace.guards.values() for g in guards if g not in trace.integers]
    roots = [*map(trace.resolved, (*results, *trace.loops.rolled))]
    used = exactness.computed_with(roots, [*map(trace.resolved, others)])
    # By the place in the code, as the last step's integers are read only by the next.
    needed = {
        (guard["reason"], x.op)
        for guard, x in trace.integers.items()
        if trace.resolved(build.squeeze(x)) in used or trace.resolved(x) in used
    }
    for guards in trace.guards.values():
        kept = (g for g in guards if g not in trace.integers or (g["reason"], trace.integers[g].op) in needed)
        guards[:] = _rolled_guards(trace, list(kept))


def _rolled_guards(trace: Trace, guards: list[Node]) -> list[Node]:
    """One guard for all the turns of a loop. Those on sizes stay, as the recording has relied on them."""
    by_reason: dict[str, list[Node]] = defaultdict(list)
    for guard in guards if trace.loops.lengths else ():
        if guard.op == "guard" and not all(x.op in ("size", "const") for x in guard.inputs[0].inputs):
            by_reason[guard["reason"]].append(guard)
    replaced, late = set[Node](), list[Node]()
    for reason, group in by_reason.items():
        tests = [trace.interned(guard.inputs[0]) for guard in group]
        for each_turn in (n for n in range(1, len(group) // FEWEST_TURNS + 1) if len(group) % n == 0):
            stacked = [trace.loops.stacked(tests[k::each_turn]) for k in range(each_turn)]
            if all(stacked):
                rolled = [
                    ops.guard(build.squeeze(exactness.everywhere(x)), reason) for x in filter(None, stacked)
                ]
                replaced.update(group)
                late += rolled  # a loop with a stop has its length only at its end
                break
    return [*(guard for guard in guards if guard not in replaced), *late]


def _with_loops_rolled(trace: Trace, plan: Plan) -> Plan:
    """Replaces the last value of each recurrence that nothing has stacked."""
    if not trace.loops.lengths:
        return plan
    final_state = trace.loops.final_states(trace.resolved)
    ends: dict[Node, Node] = {}
    waiting = [*plan.effects, *plan.outputs, *(root for step in plan.steps for root in step.roots)]
    seen: set[Node] = set()
    while waiting:
        node = waiting.pop()
        if node not in seen:
            seen.add(node)
            if (end := final_state(node)) is not None:
                ends[node] = end = trace.resolved(end)
            waiting += [end] if end is not None else node.inputs
    memo: dict[Node, Node] = {}

    def rolled(root: Node) -> Node:
        for node in ordered([root], memo, through=lambda x: (ends[x],) if x in ends else x.inputs):
            memo[node] = (
                memo[ends[node]] if node in ends else ops.rebuild(node, [memo[x] for x in node.inputs])
            )
        return memo[root]

    return plan.mapped(rolled)


def _finished(trace: Trace, plan: Plan) -> Plan:
    for node in plan.nodes:
        if node.op == "unsupported":
            raise Unsupported(node["reason"])
    effects = list(plan.effects)

    def guarded(step: Step | None) -> Step | None:
        if step is None:
            return None
        effects.extend(guard for guard in step.guards if guard not in plan.varying)
        return replace(step, guards=tuple(guard for guard in step.guards if guard in plan.varying))

    step, first = guarded(plan.step), guarded(plan.first)
    return _with_loops_rolled(trace, replace(plan, effects=tuple(effects), step=step, first=first))


def _start(trace: Trace, inputs: Sequence[Node]) -> Plan:
    inputs = tuple(map(trace.resolved, inputs))
    return Plan(inputs, trace.input_symbols, tuple(map(trace.resolved, trace.guards[0])), ())


def forward_plan(trace: Trace, inputs: Sequence[Node], outputs: Sequence[Node]) -> Plan:
    _settle_guards(trace, outputs)
    return _finished(trace, replace(_start(trace, inputs), outputs=tuple(map(trace.resolved, outputs))))


def decoder_plan(
    trace: Trace, inputs: Sequence[Node], scores: Sequence[Node], are_probabilities: bool
) -> Plan:
    scores = [build.flatten(node) for node in scores]
    if not scores[0].is_static:
        raise Unsupported("the number of scores depends on the input")
    _settle_guards(trace, scores)
    try:
        template, first = _Template(trace, scores, 1), None
        initial = tuple(trace.resolved(run[0]) for run in template.entering)
    except Unsupported:
        template, initial = _Template(trace, scores, 2), ()

        def with_token(node: Node, inputs: list[Node]) -> Node:
            return template.token if node.op == "fed" else ops.rebuild(node, inputs)

        lift = functools.partial(fold_up, memo={}, combine=with_token)
        recorded = Step(
            tuple(trace.guards[1]), tuple(run[0] for run in template.entering), scores[0], scores[0]
        )
        first = recorded.mapped(lambda node: lift(trace.resolved(node)))
        first = replace(first, logits=_logits(first.scores, are_probabilities))
    logits = _logits(template.scores, are_probabilities)
    step = Step(tuple(template.guards), tuple(template.updates), template.scores, logits)
    plan = replace(
        _start(trace, inputs), outputs=initial, slots=tuple(template.slots), step=step, first=first
    )
    return _with_attention(_finished(trace, plan))
