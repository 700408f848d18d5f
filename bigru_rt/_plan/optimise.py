"""Rewrites for speed: less arithmetic in each step, then fused operations."""

from __future__ import annotations

import functools
import math
from collections.abc import Hashable

import numpy as np

from . import build, fuse_convolution, ops, simplify
from .fuse_attention import fuse_attention
from .graph import Node, Plan
from .memory_order import concat_channels_last, reduce_channels_last
from .rewriting import (
    Facts,
    Variation,
    broadcast_axes,
    is_safe_factor,
    repeated_vector,
    rewrite,
    scalar_of,
    value_of,
)
from .sizes import Dim

# In elements. A table spares a product, but a loaded model should take little more memory than its weights.
_LARGEST_TABLE = 2**22
_SMALL_TABLE = 2**17
# In multiply-adds. BLAS keeps about a megabyte for each thread, which outweighs a small model.
_MOST_WITHOUT_BLAS = 2**24


def _largest_table(plan: Plan) -> int:
    weights = sum(math.prod(ops.concrete(node.shape, ())) for node in plan.nodes if node.op == "const")
    return min(_LARGEST_TABLE, max(_SMALL_TABLE, weights // 10))


def _is_plain_linear(node: Node) -> bool:
    return node.op == "linear" and node["activation"] == "none" and node.inputs[1].op == "const"


def fold_affine(node: Node, facts: Facts) -> Node | None:
    """A constant scale or shift after a linear, such as batch norm, goes into its weights."""
    if node.op != "elementwise" or node["fn"] not in ("add", "sub", "mul", "div"):
        return None
    fn = node["fn"]
    for product, other in [node.inputs, node.inputs[::-1]][: 2 if fn in ("add", "mul") else 1]:
        vector = (
            repeated_vector(other, facts) if _is_plain_linear(product) and facts.is_private(product) else None
        )
        if vector is None or repeated_vector(product.inputs[2], facts) is None:
            continue
        x, weight, addend = product.inputs
        if fn in ("mul", "div"):
            if not is_safe_factor(vector):
                continue
            weight = build.expand(build.apply(fn, weight, build.unsqueeze(vector, 1)), weight.shape)
        return ops.linear(x, weight, ops.elementwise(addend, other, fn=fn))
    return None


def _one_hot_index(x: Node, facts: Facts) -> Node | None:
    if x.op == "scatter" and x.inputs[1].shape == (1,) and (*map(scalar_of, x.inputs[::2]),) == (0, 1):
        return build.squeeze(x.inputs[1])
    if x.op != "elementwise" or x["fn"] != "eq" or x.rank - 1 not in broadcast_axes(x.inputs[0]):
        return None
    index, classes = build.arrange(x.inputs[0], range(x.rank - 1)), repeated_vector(x.inputs[1], facts)
    # Only an index that was checked against the same classes is sure to hit one of them.
    if classes is None or index.op != "gather" or not facts.is_constant(index.inputs[0]):
        return None
    counting = np.arange(len(value_of(classes)))
    is_counted = all(np.array_equal(value_of(each), counting) for each in (classes, index.inputs[0]))
    return index.inputs[1] if is_counted else None


def _is_lookup(x: Node, outputs: Dim, facts: Facts, largest: int) -> bool:
    """Whether a linear over x is better kept as a table."""
    if x.op != "gather" or x.inputs[0].op != "const" or x.inputs[0].rank != 2:
        return _one_hot_index(x, facts) is not None
    return x.inputs[0]["value"].shape[0] * ops.concrete((outputs,), ())[0] <= largest


def fold_into_table(node: Node, facts: Facts, largest: int) -> Node | None:
    """What depends only on a token is worked out for every token."""
    if node.op == "elementwise":
        looked_up = [x for x in node.inputs if x.op == "gather" and x.inputs[0].op == "const"]
        if (
            not looked_up
            or looked_up[0].inputs[0].rank != 2
            or not _is_lookup(looked_up[0], node.shape[-1], facts, largest)
        ):
            return None
        table, index = looked_up[0].inputs
        operands = [table if x is looked_up[0] else repeated_vector(x, facts) for x in node.inputs]
        known = [build.expand(x, table.shape) for x in operands if x is not None]
        return ops.gather(ops.rebuild(node, known), index) if len(known) == len(operands) else None
    if not _is_plain_linear(node) or not _is_lookup(node.inputs[0], node.shape[-1], facts, largest):
        return None
    x, weight, addend = node.inputs
    bias, hot = repeated_vector(addend, facts), _one_hot_index(x, facts)
    table = weight["value"].T
    if hot is None:
        lines = x.inputs[0]["value"].astype(np.float64)
        is_large = len(lines) * table.size > _MOST_WITHOUT_BLAS
        table = lines @ table if is_large else np.einsum("lk,kn->ln", lines, table.astype(np.float64))
    looked = ops.gather(ops.const(table if bias is None else table + value_of(bias)), hot or x.inputs[1])
    return looked if bias is not None else ops.elementwise(looked, addend, fn="add")


def _columns(x: Node) -> list[Node]:
    """The parts that were joined along the last axis."""
    joined = x.inputs[0] if x.op == "view" else x
    if joined.op != "concat":
        return [x]
    axis = joined["axis"]
    if joined is x:
        return list(x.inputs) if axis == x.rank - 1 else [x]
    alone = x["axes"][-1] == (axis, 1) and all(a != axis for a, _ in x["axes"][:-1])
    if not alone or x.shape[-1] != joined.shape[axis] or x["start"][axis] != 0:
        return [x]
    return [ops.view(p, (*x.shape[:-1], p.shape[axis]), x["start"], x["axes"]) for p in joined.inputs]


def split_linear(node: Node, facts: Facts, largest: int) -> Node | None:
    """`linear(cat(a, b))` in parts, where one never changes, is repeated, or can become a table."""
    parts = _columns(node.inputs[0]) if _is_plain_linear(node) else []
    if not all(isinstance(part.shape[-1], int) for part in parts):
        return None
    groups: dict[Hashable, list[tuple[Node, range]]] = {}
    offset = 0
    for part in parts:
        (width,) = ops.concrete(part.shape[-1:], ())
        lookup = part if _is_lookup(part, node.shape[-1], facts, largest) else None
        kind = facts.variation(part), frozenset(broadcast_axes(part) - {part.rank - 1}), lookup
        groups.setdefault(kind, []).append((part, range(offset, offset + width)))
        offset += width
    if len(groups) < 2:
        return None

    def product(members: list[tuple[Node, range]], addend: Node) -> Node:
        x = ops.concat(*(part for part, _ in members), axis=node.rank - 1)
        weight = node.inputs[1]["value"][:, [k for _, columns in members for k in columns]]
        return ops.linear(x, ops.const(weight), addend)

    def cost(members: list[tuple[Node, range]]) -> tuple[Variation, bool, int]:
        part = members[0][0]
        return (
            facts.variation(part),
            not _is_lookup(part, node.shape[-1], facts, largest),
            -len(broadcast_axes(part)),
        )

    *cheap, costliest = sorted(groups.values(), key=cost)
    zero, addend = build.full(node.shape, 0), node.inputs[2]
    is_bias = repeated_vector(addend, facts) is not None
    terms = [product(group, addend if is_bias and k == 0 else zero) for k, group in enumerate(cheap)]
    total = functools.reduce(functools.partial(ops.elementwise, fn="add"), terms + [addend] * (not is_bias))
    if broadcast_axes(costliest[0][0]):
        return ops.elementwise(total, product(costliest, zero), fn="add")
    return product(costliest, total)


def floor_as_relu(node: Node, _: Facts) -> Node | None:
    """ReLU6 and its like begin with `max(x, 0)`, which the layer before can then apply."""
    is_floor = node.op == "elementwise" and node["fn"] == "max" and scalar_of(node.inputs[1]) == 0
    return ops.elementwise(node.inputs[0], fn="relu") if is_floor else None


def fuse_activation(node: Node, facts: Facts) -> Node | None:
    if node.op != "elementwise" or node["fn"] not in ops.ACTIVATIONS:
        return None
    (product,) = node.inputs
    fits = _is_plain_linear(product) and facts.is_private(product)
    return ops.construct("linear", product.inputs, node.shape, {"activation": node["fn"]}) if fits else None


def fuse_input_product(node: Node, facts: Facts) -> Node | None:
    if node.op != "recurrent_step" or len(node.inputs) != 4:
        return None
    gates, state, weight, bias = node.inputs
    if (
        not _is_plain_linear(gates)
        or not facts.is_private(gates)
        or facts.variation(gates) != facts.variation(node)
    ):
        return None
    x, input_weight, addend = gates.inputs
    return ops.recurrent_step(addend, state, weight, bias, x, input_weight, cell=node["cell"])


def optimise(plan: Plan) -> Plan:
    tabling = (
        functools.partial(rule, largest=_largest_table(plan)) for rule in (split_linear, fold_into_table)
    )
    plan = simplify.rewrite_and_hoist(
        plan, (*simplify.RULES, fold_affine, fuse_convolution.fold_affine, *tabling)
    )
    fusions = (
        concat_channels_last,
        reduce_channels_last,
        floor_as_relu,
        fuse_activation,
        fuse_input_product,
        fuse_convolution.fuse_activation,
        fuse_convolution.fuse_max_pool,
    )
    plan = rewrite(fuse_attention(plan), (*simplify.RULES, *fusions))
    return simplify.require_settled(plan)
