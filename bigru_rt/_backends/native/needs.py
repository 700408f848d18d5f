"""What lowering must know of a node's users before it reaches them."""

from __future__ import annotations

import numpy as np

from ..._plan.graph import Node, Plan, Step
from .program import Role
from .sections import LOWERINGS, Need

_LARGEST_FACTORED_NORM = 32


def results_of(step: Step) -> dict[Role, Node]:
    results = {Role.SCORES: step.scores, Role.LOGITS: step.logits, Role.RANKING: step.ranking}
    return results if step.attention is None else {**results, Role.ATTENTION: step.attention}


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
        and not node.inputs[0].loops
        and node.inputs[2].op == "const"
        and np.linalg.norm(node.inputs[2]["value"].astype(np.float64)) <= _LARGEST_FACTORED_NORM
    ]


def tabled_gates(plan: Plan) -> set[Node]:
    """The gathers that only give recurrent layers their gates. Those read the table, and need no copy."""
    gates: set[Node] = set()
    copied = {*plan.outputs, *(root for step in plan.steps for root in step.roots)}
    for node in plan.nodes:
        for place, x in enumerate(node.inputs):
            # A gather of the start stays there, so that a bad index is the start's fault.
            alongside = (x in plan.varying) == (node in plan.varying) and x.loops == node.loops
            (gates if place == 0 and node.op.startswith("recurrent_") and alongside else copied).add(x)
    return {x for x in gates - copied if x.op == "gather" and x.inputs[0].rank == 2}


def layout_needs(plan: Plan) -> dict[Node, Need]:
    needs: dict[Node, Need] = {}
    for node in plan.nodes:
        for operand, need in zip(node.inputs, LOWERINGS[node.op].needs(node) if node.op in LOWERINGS else ()):
            needs[operand] = max(need, needs.get(operand, need))
    exposed = [node for step in plan.steps for node in results_of(step).values()] or plan.outputs
    return needs | dict.fromkeys(exposed, Need.CONTIGUOUS)
