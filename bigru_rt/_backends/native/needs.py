"""What lowering must know of a node's users before it reaches them."""

from __future__ import annotations

import numpy as np

from ..._plan import ops
from ..._plan.graph import Node, Plan, Step
from ..._plan.rewriting import Facts, repeated_vector, value_of
from .program import Role
from .sections import LOWERINGS, Need, Prospects

_LARGEST_FACTORED_NORM = 32
_WRITE_ANYWHERE = ("concat", "convolution", "elementwise", "linear")  # their results may have gaps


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


def _run_together(plan: Plan, node: Node, reader: Node) -> bool:
    """Whether both lie in the same section and the same loops."""
    return (node in plan.varying) == (reader in plan.varying) and node.loops == reader.loops


def tabled_gates(plan: Plan) -> set[Node]:
    """The gathers that only give recurrent layers their gates. Those read the table, and need no copy."""
    gates: set[Node] = set()
    copied = {*plan.outputs, *(root for step in plan.steps for root in step.roots)}
    for node in plan.nodes:
        for place, x in enumerate(node.inputs):
            # A gather of the start stays there, so that a bad index is the start's fault.
            alongside = _run_together(plan, x, node)
            (gates if place == 0 and node.op.startswith("recurrent_") and alongside else copied).add(x)
    return {x for x in gates - copied if x.op == "gather" and x.inputs[0].rank == 2}


def layout_needs(plan: Plan) -> dict[Node, Need]:
    needs: dict[Node, Need] = {}
    for node in plan.nodes:
        for operand, need in zip(node.inputs, LOWERINGS[node.op].needs(node) if node.op in LOWERINGS else ()):
            needs[operand] = max(need, needs.get(operand, need))
    exposed = [node for step in plan.steps for node in results_of(step).values()] or plan.outputs
    return needs | dict.fromkeys(exposed, Need.CONTIGUOUS)


def _readers(plan: Plan) -> dict[Node, list[Node]]:
    """Of each node that the outside does not read. A reader is listed once for each use."""
    readers: dict[Node, list[Node]] = {}
    for node in plan.nodes:
        for x in node.inputs:
            readers.setdefault(x, []).append(node)
    exposed = {*plan.outputs, *(root for step in plan.steps for root in step.roots)}
    return {node: found for node, found in readers.items() if node not in exposed}


def _count_wanted(reader: Node) -> int | None:
    """How many of each vector's largest values the reader looks at, if it needs no others."""
    if reader.op == "topk" and reader["largest"] and isinstance(reader.shape[-1], int):
        return reader.shape[-1] or None
    return 1 if reader.op == "reduce" and reader["fn"] in ("max", "argmax") else None


def top_counts(plan: Plan) -> dict[Node, int]:
    """The linear layers of which only the largest few outputs are read, so that they can be screened."""
    counts = {}
    for node, readers in _readers(plan).items():
        wanted = [_count_wanted(reader) for reader in readers]
        if node.op == "linear" and node["activation"] == "none" and all(wanted):
            counts[node] = max(filter(None, wanted))
    return counts


def input_layers(plan: Plan) -> dict[Node, Node]:
    """The linear layers that only give a recurrent sequence its gates, and so run in it, with their bias."""
    layers, facts = {}, Facts()
    for node, (reader, *others) in _readers(plan).items():
        if others or reader.op != "recurrent_sequence" or node is not reader.inputs[0] or node.op != "linear":
            continue
        bias = repeated_vector(node.inputs[2], facts)
        if bias is not None and node["activation"] == "none" and _run_together(plan, node, reader):
            layers[node] = ops.const(value_of(bias))
    return layers


def joined_parts(plan: Plan) -> dict[Node, Node]:
    """The nodes that can be computed inside the concat that is their one reader, such as a padded image."""
    joined = {}
    for node, (reader, *others) in _readers(plan).items():
        if others or reader.op != "concat" or node.op not in _WRITE_ANYWHERE:
            continue
        # The concat's size must be known when the part is computed.
        fixed = all(isinstance(x.shape[reader["axis"]], int) for x in reader.inputs if x is not node)
        if fixed and _run_together(plan, node, reader):
            joined[node] = reader
    return joined


def prospects_of(plan: Plan) -> Prospects:
    return Prospects(
        layout_needs(plan),
        tabled_gates(plan),
        top_counts(plan),
        input_layers(plan),
        joined_parts(plan),
        factorable_attentions(plan),
    )
