"""Applies local rules to a plan until none fits."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeVar

import numpy as np

from . import build, ops
from .definitions import Kind
from .evaluate import evaluate_nodes
from .graph import Node, Plan, ordered
from .interning import Interner

T = TypeVar("T")
Rule = Callable[[Node, "Facts"], "Node | None"]
_MOST_PASSES = 32
_FOLDABLE = (Kind.CONSTANT, Kind.VIEW, Kind.COMPUTE)


def fold_up(node: Node, memo: dict[Node, T], combine: Callable[[Node, list[T]], T]) -> T:
    """A memoised recursion over a node's inputs, without the stack."""
    for each in ordered([node], memo):
        memo[each] = combine(each, [memo[x] for x in each.inputs])
    return memo[node]


def is_fixed(node: Node) -> bool:
    """Whether the node's own sizes are the same for every row."""
    return node.is_static and all(isinstance(dim, int) for dim in node.attrs.get("start", ()))


def value_of(node: Node, dtype: type = np.float32) -> np.ndarray:
    values: dict[Node, np.ndarray] = {}
    evaluate_nodes(ordered([node]), values, [], dtype)
    return values[node]


class Variation(NamedTuple):
    """When a value changes. One that must be computed less often compares as less."""

    loops: tuple[int, ...]  # the depths of those that it is in
    states: tuple[int, ...]  # and of those whose state it needs, so that it cannot be hoisted
    by_step: bool


class Facts:
    """What rules may ask about any node, old or new."""

    def __init__(self) -> None:
        self.readers: Counter[Node] = Counter()
        self._constant: dict[Node, bool] = {}
        self._variation: dict[Node, Variation] = {}

    def is_constant(self, node: Node) -> bool:
        return fold_up(
            node, self._constant, lambda n, below: n.kind in _FOLDABLE and is_fixed(n) and all(below)
        )

    def variation(self, node: Node) -> Variation:
        def combine(each: Node, below: list[Variation]) -> Variation:
            states = {each.inputs[0]["depth"]} if each.op == "carried" else set()
            states = states.union(*(x.states for x in below)) & each.loops
            by_step = each.kind is Kind.STEP_INPUT or any(x.by_step for x in below)
            return Variation(tuple(sorted(each.loops)), tuple(sorted(states)), by_step)

        return fold_up(node, self._variation, combine)

    def is_private(self, node: Node) -> bool:
        """Whether one reader has the node to itself."""
        return self.readers[node] <= 1


def _one_pass(plan: Plan, rules: Sequence[Rule]) -> tuple[Plan, bool]:
    readers = Counter(x for node in plan.nodes for x in set(node.inputs))
    readers.update({*plan.outputs, *(root for step in plan.steps for root in step.roots)})
    facts, intern, new, changed = Facts(), Interner(), dict[Node, Node](), False
    for old in plan.nodes:
        node = ops.rebuild(old, [new[x] for x in old.inputs])
        better = next((found for rule in rules if (found := rule(node, facts)) not in (None, node)), None)
        if better is not None:
            ops.require(better.shape == node.shape, f"a rewrite changed the shape of {node}")
        new[old] = intern(better or node)
        facts.readers[new[old]] += readers[old]
        changed |= new[old] is not old
    return plan.mapped(new.__getitem__), changed


def rewrite(plan: Plan, rules: Sequence[Rule]) -> Plan:
    for _ in range(_MOST_PASSES):
        plan, changed = _one_pass(plan, rules)
        if not changed:
            break
    return plan


def broadcast_axes(node: Node) -> set[int]:
    """The axes along which the node repeats itself."""
    if node.op != "view":
        return set()
    return {k for k, move in enumerate(node["axes"]) if move == ops.BROADCAST}


def scalar_of(node: Node) -> float | None:
    """The value of a constant that is the same everywhere."""
    base = node.inputs[0] if node.op == "view" else node
    return float(base["value"].flat[0]) if base.op == "const" and base["value"].size == 1 else None


def repeated_vector(x: Node, facts: Facts) -> Node | None:
    """The one constant vector that x repeats along its leading axes."""
    if not x.rank or not set(range(x.rank - 1)) <= broadcast_axes(x):
        return None
    vector = build.arrange(x, [x.rank - 1])
    return vector if facts.is_constant(vector) else None


def is_safe_factor(constant: Node) -> bool:
    """Whether weights can be multiplied or divided by it without overflowing or vanishing."""
    size = np.abs(value_of(constant))
    return bool(((size > 1e-12) & (size < 1e12)).all())
