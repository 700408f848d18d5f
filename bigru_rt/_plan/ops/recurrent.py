"""The fused recurrences."""

from __future__ import annotations

import numpy as np

from ..definitions import operation
from ..graph import Node
from ..sizes import Dim, product
from .arithmetic import UNARY
from .layout import view
from .nodes import new_node, require

_sigmoid = UNARY["sigmoid"]


def _gru_multiply_adds(node: Node) -> Dim:
    return 3 * product(node.shape) * sum(weight.shape[-1] for weight in (node.inputs[2], *node.inputs[5:]))


def _gru_step(
    gates: np.ndarray, hidden: np.ndarray, weight: np.ndarray, bias: np.ndarray, *fused: np.ndarray
) -> np.ndarray:
    from_input = np.split(gates + fused[0] @ fused[1].T if fused else gates, 3, -1)
    from_hidden = np.split(hidden @ weight.T + bias, 3, -1)
    new = np.tanh(from_input[2] + _sigmoid(from_input[0] + from_hidden[0]) * from_hidden[2])
    return new + _sigmoid(from_input[1] + from_hidden[1]) * (hidden - new)


@operation(
    _gru_step,
    matrices=(2, 5),
    biases=(3,),
    core_axes=1,
    multiply_adds=_gru_multiply_adds,
    describe=lambda node: f"fused GRU step, {node.shape[-1]} wide",
)
def gru_step(gates: Node, hidden: Node, weight: Node, bias: Node, *fused: Node) -> Node:
    """PyTorch's GRUCell: hidden [..., h], its weight [3h, h] and bias [3h], gates in the order r, z, n.

    `gates` [..., 3h] is the input's side, bias included. With `fused = (x [..., k], input_weight [3h, k])`,
    `x @ input_weight.T` is added to it.
    """
    require(hidden.rank and len(fused) in (0, 2), "gru_step has the wrong operands")
    *leading, width = hidden.shape
    shapes = [(*leading, 3 * width), (3 * width, width), (3 * width,)]
    if fused:
        shapes += [(*leading, *fused[1].shape[-1:]), (3 * width, *fused[0].shape[-1:])]
    require([x.shape for x in (gates, weight, bias, *fused)] == shapes, "gru_step's operands do not fit")
    return new_node("gru_step", (gates, hidden, weight, bias, *fused), hidden.shape)


def _gru_sequence(gates: np.ndarray, hidden: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    output = np.empty((*gates.shape[:-1], hidden.shape[-1]), gates.dtype)
    directions = zip(*(np.split(x, len(weight), -1) for x in (gates, hidden, output)))
    for direction, (own_gates, state, out) in enumerate(directions):
        for t in range(gates.shape[-2])[:: -1 if direction else 1]:
            state = _gru_step(own_gates[..., t, :], state, weight[direction], bias[direction])
            out[..., t, :] = state
    return output


def _gru_position(gates: Node, hidden: Node, *weights: Node) -> Node | None:
    if weights[0].shape[0] != 1:
        return None
    forward = (view(x, x.shape[1:], (0,) * x.rank, [(k, 1) for k in range(1, x.rank)]) for x in weights)
    return gru_step(gates, hidden, *forward)


def _describe_gru_sequence(node: Node) -> str:
    directions, _, width = node.inputs[2].shape
    return f"fused GRU sequence, {width} wide, {'both directions' if directions == 2 else 'one direction'}"


@operation(
    _gru_sequence,
    matrices=(2,),
    biases=(3,),
    core_axes=2,
    step=_gru_position,
    multiply_adds=_gru_multiply_adds,
    describe=_describe_gru_sequence,
)
def gru_sequence(gates: Node, hidden: Node, weight: Node, bias: Node) -> Node:
    """One GRU layer in d directions (1 or 2; the second runs backwards), giving [..., length, d * h].

    gates [..., length, d * 3h] is the input's side, bias included; hidden [..., d * h] is the initial state;
    weight is [d, 3h, h] and bias [d, 3h].
    """
    require(weight.rank == 3 and gates.rank >= 2 and weight.shape[0] in (1, 2), "gru_sequence: wrong ranks")
    (d, _, h), (*leading, length, _) = weight.shape, gates.shape
    shapes = [(*leading, length, d * 3 * h), (*leading, d * h), (d, 3 * h, h), (d, 3 * h)]
    require([x.shape for x in (gates, hidden, weight, bias)] == shapes, "gru_sequence's operands do not fit")
    return new_node("gru_sequence", (gates, hidden, weight, bias), (*leading, length, d * h))
