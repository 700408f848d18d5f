"""What a benchmark needs to know of a plan."""

from __future__ import annotations

from collections.abc import Iterable, Sequence

from .graph import Node, Plan, ordered
from .ops import concrete
from .sizes import evaluate


def flops_of_row(plan: Plan, symbols: Sequence[int], steps: int) -> int:
    """Two for each multiply-add of the products that remain after the rewrites."""

    def total(nodes: Iterable[Node]) -> int:
        return 2 * sum(evaluate(node.definition.multiply_adds(node), symbols) for node in nodes)

    return total(plan.start_nodes) + (steps * total(plan.step_nodes(plan.step.roots)) if plan.step else 0)


def recurrent_weights(plan: Plan, symbols: Sequence[int]) -> list[tuple[int, int]]:
    """For each recurrent layer over a sequence: the weights that it reads at a position, and its length."""
    layers = (node for node in plan.nodes if node.definition.step)
    return [(node.inputs[2]["value"].size, concrete(node.shape, symbols)[-2]) for node in layers]


def table_rows(plan: Plan, index: int) -> int | None:
    """The size of the smallest embedding table that this input indexes."""
    lookups = (node for node in plan.nodes if node.op == "gather" and node.inputs[0].op == "const")
    tables = (node.inputs[0] for node in lookups if plan.inputs[index] in ordered(node.inputs[1:]))
    return min((len(table["value"]) for table in tables), default=None)
