"""Finds Bahdanau attention, however it was spelled, and replaces it with the fused operation."""

from __future__ import annotations

import functools
import math

from . import build, ops
from .graph import Node, Plan, ordered
from .rewriting import broadcast_axes, fold_up, scalar_of


def _fn(node: Node) -> str | None:
    return node["fn"] if node.op == "elementwise" else None


def _terms(node: Node) -> list[Node]:
    return [term for x in node.inputs for term in _terms(x)] if _fn(node) == "add" else [node]


def _total(terms: list[Node], like: Node) -> Node:
    return functools.reduce(
        functools.partial(ops.elementwise, fn="add"), terms or [build.full(like.shape, 0)]
    )


def _energies(scores: Node) -> tuple[Node, Node, Node] | None:
    """For `tanh(x) @ energy + bias`, scaled or not: x, the energy and the bias."""
    if _fn(scores) in ("add", "sub", "mul", "div"):
        fn = scores["fn"]
        for inner, other in [scores.inputs, scores.inputs[::-1]][: 2 if fn in ("add", "mul") else 1]:
            factor = scalar_of(other)
            if (fn in ("add", "sub") or (factor and math.isfinite(factor))) and (found := _energies(inner)):
                x, energy, bias = found
                energy = build.apply(fn, energy, factor) if fn in ("mul", "div") and factor else energy
                return x, energy, ops.elementwise(bias, other, fn=fn)
        return None
    product = scores.inputs[0] if scores.op == "view" else scores
    if product.op != "linear" or product.shape != (*scores.shape, 1) or _fn(product.inputs[0]) != "tanh":
        return None
    if product["activation"] != "none" or scores["axes"] != ((0, 1),) or scores["start"] != (0, 0):
        return None
    squashed, weight, addend = product.inputs
    return squashed.inputs[0], build.select(weight, 0, 0), build.select(addend, 1, 0)


def _fused(weights: Node, values: Node) -> Node | None:
    (scores,) = weights.inputs
    mask, fill = build.full(scores.shape, 0), 0.0
    if _fn(scores) == "where":
        test, yes, no = scores.inputs
        if (value := scalar_of(yes)) is not None:
            mask, fill, scores = test, value, no
        elif (value := scalar_of(no)) is not None:
            mask, fill, scores = build.apply("eq", test, 0), value, yes
    found = _energies(scores)
    if found is None or not isinstance(found[0].shape[1] + values.shape[1], int):
        return None
    x, energy, bias = found
    if x.op == "linear" and x["activation"] == "none":  # a split linear keeps its other parts in its addend
        terms = [ops.rebuild(x, [*x.inputs[:2], build.full(x.shape, 0)]), *_terms(x.inputs[2])]
    else:
        terms = _terms(x)
    queries = [build.select(term, 0, 0) for term in terms if 0 in broadcast_axes(term)]
    keys = _total([term for term in terms if 0 not in broadcast_axes(term)], x)
    return ops.attention(keys, _total(queries, energy), energy, values, bias, mask, fill)


def _weighted_sum(node: Node) -> tuple[Node, Node] | None:
    """For `softmax weights @ values`, either way round: the softmax and the values."""
    if node.op != "matmul" or node.rank != 2:
        return None
    a, b = node.inputs
    for row, values in ((a, b), (build.move(b, 0, 1), build.move(a, 0, 1))):
        weights = build.select(row, 0, 0)
        is_softmax = row.shape[0] == 1 and weights.op == "softmax" and not weights["log"]
        if is_softmax and weights not in ordered([values]):
            return weights, values
    return None


def fuse_attention(plan: Plan) -> Plan:
    tried = 0
    while tried < len(sums := [(node, pair) for node in plan.nodes if (pair := _weighted_sum(node))]):
        context, (weights, values) = sums[tried]
        fused = _fused(weights, values)
        if fused is None:
            tried += 1
            continue
        new = {
            context: build.reshape(build.narrow(fused, 0, 0, values.shape[1]), context.shape),
            weights: build.narrow(fused, 0, values.shape[1], weights.shape[0]),
        }
        plan = plan.mapped(functools.partial(fold_up, memo=new, combine=ops.rebuild))
    return plan
