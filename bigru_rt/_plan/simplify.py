"""Brings a recorded plan to its canonical form: constants folded, each idiom spelled one way.

This is the form that is saved. `optimise.py` goes on from it.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from . import build, ops
from .graph import Node, Plan
from .hoisting import hoist, prune
from .rewriting import Facts, Rule, broadcast_axes, rewrite, scalar_of, value_of
from .sizes import Dim, at_least, maximum, minimum

_LARGEST_FOLD = 2**22  # elements that a fold may create beyond those that it reads


def _stored(node: Node) -> int:
    base = node.inputs[0] if node.op == "view" else node
    return base["value"].size if base.op == "const" else 0


def _worth_folding(node: Node, sources: tuple[Node, ...]) -> bool:
    room = _LARGEST_FOLD + 2 * sum(map(_stored, sources))
    settled = all(_stored(x) or 0 in x.shape for x in sources)
    return settled and all(math.prod(ops.concrete(x.shape, ())) <= room for x in (node, *sources))


def fold_constants(node: Node, facts: Facts) -> Node | None:
    if node.op == "guard":
        return ops.const(1) if facts.is_constant(node.inputs[0]) and value_of(node.inputs[0]) else None
    if node.op in ("const", "view") or not facts.is_constant(node) or not _worth_folding(node, node.inputs):
        return None
    return ops.const(value_of(node, np.float64 if node.op in ("linear", "matmul") else np.float32))


def settle_weights(node: Node, facts: Facts) -> Node | None:
    """Backends pack weights, so each must be one array."""
    inputs, definition = list(node.inputs), node.definition
    for k, x in enumerate(node.inputs):
        is_stored = k in definition.weights or k == definition.table
        if is_stored and x.op == "view" and facts.is_constant(x) and _worth_folding(x, (x,)):
            inputs[k] = ops.const(value_of(x))
    return ops.rebuild(node, inputs)


def extent(view: Node, axis: int) -> tuple[Dim, Dim]:
    spans = [step * (n - 1) for (a, step), n in zip(view["axes"], view.shape) if a == axis]
    start = view["start"][axis]
    return start + sum(minimum(s, 0) for s in spans), start + sum(maximum(s, 0) for s in spans)


def look_into_concat(node: Node, _: Facts | None) -> Node | None:
    if node.op != "view" or node.inputs[0].op != "concat":
        return None
    axis, start = node.inputs[0]["axis"], list(node["start"])
    low, high = extent(node, axis)
    offset: Dim = 0
    for part in node.inputs[0].inputs:
        if at_least(low, offset) and at_least(offset + part.shape[axis], high + 1):
            start[axis] -= offset
            return ops.view(part, node.shape, tuple(start), node["axes"])
        offset += part.shape[axis]
    return None


def without_concats(node: Node) -> Node:
    """Only along fixed axes, so that all the positions of a sequence keep one source."""
    while (inner := look_into_concat(node, None)) is not None:
        if not isinstance(node.inputs[0].shape[node.inputs[0]["axis"]], int):
            break
        node = inner
    return node


def flatten_concat(node: Node, _: Facts) -> Node | None:
    if node.op != "concat":
        return None
    nested = (x.inputs if x.op == "concat" and x["axis"] == node["axis"] else (x,) for x in node.inputs)
    return ops.rebuild(node, [part for parts in nested for part in parts])


def join_slices(node: Node, _: Facts) -> Node | None:
    """Neighbouring slices of one tensor, put together again, as the halves of an LSTM's state often are."""
    if node.op != "concat" or any(x.op != "view" or x.inputs != node.inputs[0].inputs for x in node.inputs):
        return None
    first, axis = node.inputs[0], node["axis"]
    source, step = first["axes"][axis]
    if source < 0:
        return None
    start = list(first["start"])
    for part in node.inputs:
        if part["axes"] != first["axes"] or list(part["start"]) != start:
            return None
        start[source] += step * part.shape[axis]
    return ops.view(first.inputs[0], node.shape, first["start"], first["axes"])


def drop_identity(node: Node, _: Facts) -> Node | None:
    neutral = {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(node["fn"]) if node.op == "elementwise" else None
    if neutral is None:
        return None
    a, b = node.inputs
    if scalar_of(b) == neutral:
        return a
    return b if scalar_of(a) == neutral and node["fn"] in ("add", "mul") else None


def memory_order(node: Node) -> list[int]:
    if node.op != "view":
        return list(range(node.rank))
    return sorted(range(node.rank), key=lambda k: node["axes"][k][0])


def sink_views(node: Node, facts: Facts) -> Node | None:
    """Computes once what would be the same along an axis, and in the order of the operand's memory."""
    if node.op == "elementwise":
        operands, leading = node.inputs, node.rank
    elif node.op == "linear":
        operands, leading = node.inputs[::2], node.rank - 1
    else:
        return None
    repeated = set(range(leading)).intersection(*map(broadcast_axes, operands))
    order = [k for k in range(node.rank) if k not in repeated]
    whole = [x for x in operands if broadcast_axes(x) <= repeated]
    if node.op == "elementwise" and whole:
        orders = [[k for k in memory_order(x) if k not in repeated] for x in whole]
        order = orders[0] if all(each == orders[0] for each in orders) else order
    if order == list(range(node.rank)):
        return None
    inner = [build.arrange(x, order) if x in operands else x for x in node.inputs]
    moves = [(order.index(k), 1) if k in order else ops.BROADCAST for k in range(node.rank)]
    return ops.view(ops.rebuild(node, inner), node.shape, (0,) * len(order), moves)


def _shared_matrix(x: Node, facts: Facts) -> Node | None:
    matrix = build.arrange(x, [x.rank - 2, x.rank - 1])
    return matrix if set(range(x.rank - 2)) <= broadcast_axes(x) and facts.is_constant(matrix) else None


def _transposed(x: Node) -> Node:
    return build.move(x, -1, -2)


def choose_product(node: Node, facts: Facts) -> Node | None:
    """A product with weights is a `linear`; any other is a `matmul`."""
    if node.op == "linear" and not facts.is_constant(node.inputs[1]):
        x, weight, addend = node.inputs
        product = build.reshape(build.matmul(build.unsqueeze(x, -2), _transposed(weight)), node.shape)
        return build.apply("add", product, addend) if node["activation"] == "none" else None
    if node.op != "matmul":
        return None
    a, b = node.inputs
    if (right := _shared_matrix(b, facts)) is not None:
        return build.linear(a, _transposed(right))
    if (left := _shared_matrix(a, facts)) is not None:
        return _transposed(build.linear(_transposed(b), left))
    return None


def sum_of_products(node: Node, facts: Facts) -> Node | None:
    """`(matrix * vector).sum(axis)` is a matrix product."""
    if node.op != "reduce" or node["fn"] != "sum" or node.inputs[0].rank != 2:
        return None
    outer = node.inputs[0]
    inner = outer.inputs[0] if outer.op == "view" else outer
    if inner.op != "elementwise" or inner["fn"] != "mul":
        return None
    a, b = inner.inputs if inner is outer else (ops.rebuild(outer, [x]) for x in inner.inputs)
    for vector, matrix in ((a, b), (b, a)):
        if broadcast_axes(vector) == {0} and not broadcast_axes(matrix):
            return build.select(ops.matmul(build.narrow(vector, 0, 0, 1), _transposed(matrix)), 0, 0)
    return None


RULES = (look_into_concat, flatten_concat, join_slices, drop_identity, sink_views, fold_constants,
         choose_product, sum_of_products, settle_weights)  # fmt: skip


def require_settled(plan: Plan) -> Plan:
    for node in plan.nodes:
        is_settled = all(x.op == "const" for x in node.weights)
        ops.require(is_settled, f"the weights of a {node.op} depend on the input")
    return plan


def rewrite_and_hoist(plan: Plan, rules: Sequence[Rule]) -> Plan:
    plan = rewrite(prune(plan), rules)
    hoisted = hoist(plan)
    return plan if hoisted is plan else rewrite(hoisted, rules)


def simplify(plan: Plan) -> Plan:
    return require_settled(rewrite_and_hoist(plan, RULES))
