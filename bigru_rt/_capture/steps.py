"""From several recorded steps to one: what is carried, and what stays the same."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import replace

from .._plan import build, ops
from .._plan.graph import Node, Plan, Step
from .._plan.interning import signature
from .._plan.rewriting import fold_up, scalar_of
from .aliases import FLOAT32_EXACT
from .trace import Trace, Unsupported

_COMPARISONS = ("eq", "ne", "lt", "le")
Run = tuple[Node, ...]  # the same value in consecutive steps


class _Template:
    """The computation that all steps from `first` on have in common."""

    def __init__(self, trace: Trace, scores: Sequence[Node], first: int) -> None:
        self._trace, self._first = trace, first
        self.token = ops.token()
        self.slots: list[Node] = []
        self.entering: list[Run] = []  # each slot's value at the start of each step
        self.origins: dict[Node, Node] = {}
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
            self.origins[self._known[run]] = run[-1]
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
    return ops.elementwise(scores, fn="log")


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


def _fits_float32(x: Node) -> Node:
    # The margin leaves room for the additions that are not checked.
    largest = build.reduce(build.flatten(build.apply("abs", x)), 0, "max")
    return ops.guard(
        build.squeeze(build.apply("lt", largest, FLOAT32_EXACT / 4)), "integers too large for float32"
    )


def _computed_with(plan: Plan) -> set[Node]:
    """The nodes whose exact values matter. An index that is too large for float32 faults by itself."""
    found = {*plan.outputs, *(x for step in plan.steps for x in step.updates)}
    for node in reversed(plan.nodes):
        if node.op == "gather":
            found.add(node.inputs[0])
        elif node.op in ("view", "reshape", "concat"):
            found.update(node.inputs if node in found else ())
        elif node.op != "bind" and not (
            node.attrs.get("fn") in _COMPARISONS and any(map(_is_small, node.inputs))
        ):
            found.update(node.inputs)
    return found


def _is_small(node: Node) -> bool:
    value = scalar_of(node)
    return (
        abs(value) < FLOAT32_EXACT
        if value is not None
        else (node.inputs[0] if node.op == "view" else node).op in ("iota", "size")
    )


def _with_loops_rolled(trace: Trace, plan: Plan) -> Plan:
    ends = {node: trace.loops.final_state(node) for node in plan.start_nodes}
    memo: dict[Node, Node] = {}

    def rolled(node: Node, inputs: list[Node]) -> Node:
        end = ends.get(node)
        return ops.rebuild(node, inputs) if end is None else fold_up(end, memo, rolled)

    return plan.mapped(lambda node: fold_up(node, memo, rolled)) if any(ends.values()) else plan


def _finished(plan: Plan, exact: set[Node]) -> Plan:
    for node in plan.nodes:
        if node.op == "unsupported":
            raise Unsupported(node["reason"])
    exact &= _computed_with(plan)
    checked = [node for node in plan.nodes if node in exact]
    effects = [*plan.effects, *(_fits_float32(node) for node in checked if node not in plan.varying)]

    def guarded(step: Step | None) -> Step | None:
        if step is None:
            return None
        effects.extend(guard for guard in step.guards if guard not in plan.varying)
        own = [_fits_float32(node) for node in plan.step_nodes(step.roots) if node in exact]
        return replace(step, guards=(*(guard for guard in step.guards if guard in plan.varying), *own))

    step, first = guarded(plan.step), guarded(plan.first)
    return replace(plan, effects=tuple(effects), step=step, first=first)


def _start(trace: Trace, inputs: Sequence[Node]) -> Plan:
    inputs = tuple(map(trace.resolved, inputs))
    return Plan(inputs, trace.input_symbols, tuple(map(trace.resolved, trace.guards[0])), ())


def forward_plan(trace: Trace, inputs: Sequence[Node], outputs: Sequence[Node]) -> Plan:
    plan = replace(_start(trace, inputs), outputs=tuple(map(trace.resolved, outputs)))
    return _with_loops_rolled(trace, _finished(plan, {*map(trace.resolved, trace.exact)}))


def decoder_plan(
    trace: Trace, inputs: Sequence[Node], scores: Sequence[Node], are_probabilities: bool
) -> Plan:
    scores = [build.flatten(node) for node in scores]
    if not scores[0].is_static:
        raise Unsupported("the number of scores depends on the input")
    exact = {*map(trace.resolved, trace.exact)}
    try:
        template, first = _Template(trace, scores, 1), None
        initial = tuple(trace.resolved(run[0]) for run in template.entering)
    except Unsupported:
        template, initial = _Template(trace, scores, 2), ()

        def with_token(node: Node, inputs: list[Node]) -> Node:
            new = template.token if node.op == "fed" else ops.rebuild(node, inputs)
            if node in exact:
                exact.add(new)
            return new

        lift = functools.partial(fold_up, memo={}, combine=with_token)
        recorded = Step(
            tuple(trace.guards[1]), tuple(run[0] for run in template.entering), scores[0], scores[0]
        )
        first = recorded.mapped(lambda node: lift(trace.resolved(node)))
        first = replace(first, logits=_logits(first.scores, are_probabilities))
    exact |= {node for node, origin in template.origins.items() if origin in trace.exact}
    logits = _logits(template.scores, are_probabilities)
    step = Step(tuple(template.guards), tuple(template.updates), template.scores, logits)
    plan = replace(
        _start(trace, inputs), outputs=initial, slots=tuple(template.slots), step=step, first=first
    )
    return _with_attention(_with_loops_rolled(trace, _finished(plan, exact)))
