"""Layers with weights and no state. Backends get the weights as `const` nodes; rewrites see to that."""

from __future__ import annotations

import numpy as np

from ..definitions import operation
from ..graph import Node
from ..sizes import product
from .arithmetic import FUNCTIONS, softmax_of
from .nodes import new_node, require

ACTIVATIONS = ("none", "relu", "tanh", "sigmoid")


def _describe_linear(node: Node) -> str:
    x, weight, _ = node.inputs
    source = x.inputs[0] if x.op == "reshape" else None
    slides = source and source.op == "view" and len({axis for axis, _ in source["axes"]}) < source.rank
    fused = "" if node["activation"] == "none" else f" fused with {node['activation']}"
    return f"{'convolution' if slides else 'linear'} {weight.shape[0]} x {weight.shape[1]}{fused}"


@operation(
    lambda x, weight, addend, activation: FUNCTIONS[activation](addend + x @ weight.T),
    matrices=(1,),
    core_axes=1,
    multiply_adds=lambda node: product(node.shape) * node.inputs[0].shape[-1],
    describe=_describe_linear,
)
def linear(x: Node, weight: Node, addend: Node, activation: str = "none") -> Node:
    """`activation(addend + x @ weight.T)` for x [..., k], weight [n, k] and addend [..., n].

    The addend is often a view that broadcasts a bias.
    """
    require(x.rank and weight.rank == 2 and x.shape[-1] == weight.shape[1], f"{x} does not fit {weight}")
    require(addend.shape == (*x.shape[:-1], weight.shape[0]), "linear's addend has the wrong shape")
    require(activation in ACTIVATIONS, f"no activation {activation}")
    return new_node("linear", (x, weight, addend), addend.shape, activation=activation)


def _attention(*operands: np.ndarray, fill: float) -> np.ndarray:
    keys, query, energy, values, bias, mask = operands
    weights = softmax_of(np.where(mask, fill, np.tanh(keys + query) @ energy + bias))
    return np.concatenate([weights @ values, weights])


@operation(
    _attention,
    biases=(2,),
    multiply_adds=lambda node: product(node.inputs[0].shape) + product(node.inputs[3].shape),
    describe=lambda node: f"fused Bahdanau attention, {node.inputs[1].shape[0]} wide",
)
def attention(
    keys: Node, query: Node, energy: Node, values: Node, bias: Node, mask: Node, fill: float
) -> Node:
    """Bahdanau attention, giving [v + length]: the context, then the weights.

    With keys [length, d], query [d], the weight energy [d], values [length, v] (d and v fixed), and bias
    and mask [length]: `weights = softmax(where(mask, fill, tanh(keys + query) @ energy + bias))` and
    `context = weights @ values`. `fill` may be -inf.
    """
    require(keys.rank == values.rank == 2, "attention takes matrices")
    (length, width), context = keys.shape, values.shape[1]
    shapes = [(width,), (width,), (length, context), (length,), (length,)]
    fits = [x.shape for x in (query, energy, values, bias, mask)] == shapes
    require(fits and isinstance(width + context, int), "attention's operands do not fit")
    return new_node("attention", (keys, query, energy, values, bias, mask), (context + length,), fill=fill)
