"""What lowering must know of a node's users before it reaches them."""

from __future__ import annotations

import enum
from collections.abc import Sequence

import numpy as np

from ..._plan.graph import Node, Plan, Step
from .program import Role

_LARGEST_FACTORED_NORM = 32


class Need(enum.IntEnum):
    """What an operation asks of an operand's strides. Each one meets those before it."""

    NOTHING, LINES_OR_COLUMNS, LINES, CONTIGUOUS = range(4)


def _needs_of(node: Node) -> Sequence[Need]:
    match node.op:
        case "host":
            return [Need.CONTIGUOUS] * len(node.inputs)
        case "gather":
            return [Need.LINES if node.inputs[0].rank == 2 else Need.NOTHING]
        case "reduce":
            return [Need.LINES if node["fn"].startswith("arg") else Need.LINES_OR_COLUMNS]
        case "matmul":
            return [Need.LINES, Need.LINES_OR_COLUMNS]
        case "attention":
            return [Need.LINES] * 4
        case "cumsum" | "softmax" | "layer_norm" | "linear" | "gru_step" | "gru_sequence":
            return [Need.LINES] * len(node.inputs)
    return []


def results_of(step: Step) -> dict[Role, Node]:
    results = {Role.SCORES: step.scores, Role.LOGITS: step.logits, Role.RANKING: step.ranking}
    return results if step.attention is None else {**results, Role.ATTENTION: step.attention}


def layout_needs(plan: Plan) -> dict[Node, Need]:
    needs: dict[Node, Need] = {}
    for node in plan.nodes:
        for operand, need in zip(node.inputs, _needs_of(node)):
            needs[operand] = max(need, needs.get(operand, need))
    exposed = [node for step in plan.steps for node in results_of(step).values()] or plan.outputs
    return needs | dict.fromkeys(exposed, Need.CONTIGUOUS)


def factorable_attentions(plan: Plan) -> list[Node]:
    """The steps' attentions that can take tanh(key + query) from exp(2 * key), computed once.

    That errs by about 1e-7 in each term, however small the term is, so a large weight rules it out.
    """
    return [
        node
        for node in plan.nodes
        if node.op == "attention"
        and node in plan.varying
        and node.inputs[0] not in plan.varying
        and node.inputs[2].op == "const"
        and np.linalg.norm(node.inputs[2]["value"].astype(np.float64)) <= _LARGEST_FACTORED_NORM
    ]


def tabled_gates(plan: Plan) -> set[Node]:
    """The gathers that only give GRUs their gates. Those read the table, and need no copy of its lines."""
    gates: set[Node] = set()
    copied = {*plan.outputs, *(root for step in plan.steps for root in step.roots)}
    for node in plan.nodes:
        for place, x in enumerate(node.inputs):
            # A gather of the start stays there, so that a bad index is the start's fault.
            alongside = (x in plan.varying) == (node in plan.varying)
            (gates if place == 0 and node.op in ("gru_step", "gru_sequence") and alongside else copied).add(x)
    return {x for x in gates - copied if x.op == "gather" and x.inputs[0].rank == 2}
