"""The fused recurrences: PyTorch's GRU, LSTM and plain RNN, as one step or over a sequence.

A cell has g gates of h units each, in PyTorch's order. Its state is the hidden vector, followed in an LSTM by
the memory (PyTorch's c). `gates` is always the input's side, bias included.
"""

from __future__ import annotations

import numpy as np

from ..definitions import operation
from ..graph import Node
from ..sizes import Dim, product
from .arithmetic import UNARY
from .layers import linear
from .layout import BROADCAST, concat, view
from .nodes import PlanError, new_node, require
from .sources import const

GATES = {"gru": 3, "lstm": 4, "tanh": 1, "relu": 1}  # of each kind of cell
_NAMES = {"gru": "GRU", "lstm": "LSTM", "tanh": "tanh RNN", "relu": "ReLU RNN"}
_sigmoid = UNARY["sigmoid"]


def _widths(weight: Node, cell: str) -> tuple[int, int, int]:
    """The units, and the widths of the hidden vector and of the memory, from the weight [..., g * h, p]."""
    require(cell in GATES, f"no cell {cell}")
    rows, hidden = weight.shape[-2:]
    if not isinstance(rows, int) or not isinstance(hidden, int):
        raise PlanError("a recurrent layer needs a fixed width")
    units = rows // GATES[cell]
    require(rows == units * GATES[cell] and (hidden == units or cell == "lstm"), f"{weight} is no {cell}'s")
    return units, hidden, units if cell == "lstm" else 0


def _multiply_adds(node: Node) -> Dim:
    matrices = (node.inputs[k] for k in node.definition.matrices if k < len(node.inputs))
    return product(node.shape[:-1]) * sum(product(matrix.shape) for matrix in matrices)


def _step(
    gates: np.ndarray, state: np.ndarray, weight: np.ndarray, bias: np.ndarray, *fused: np.ndarray, cell: str
) -> np.ndarray:
    hidden, memory = np.split(state, [weight.shape[1]], -1)
    from_input, from_hidden = gates + fused[0] @ fused[1].T if fused else gates, hidden @ weight.T + bias
    if cell == "gru":
        reset, update, _ = np.split(_sigmoid(from_input + from_hidden), 3, -1)
        new = np.tanh(np.split(from_input, 3, -1)[2] + reset * np.split(from_hidden, 3, -1)[2])
        return new + update * (hidden - new)
    if cell == "lstm":
        admit, keep, new, show = np.split(from_input + from_hidden, 4, -1)
        memory = _sigmoid(keep) * memory + _sigmoid(admit) * np.tanh(new)
        return np.concatenate([_sigmoid(show) * np.tanh(memory), memory], -1)
    return np.asarray(UNARY[cell](from_input + from_hidden))


def _describe_step(node: Node) -> str:
    return f"fused {_NAMES[node['cell']]} step, {_widths(node.inputs[2], node['cell'])[0]} wide"


@operation(
    _step, matrices=(2, 5), biases=(3,), core_axes=1, multiply_adds=_multiply_adds, describe=_describe_step
)
def recurrent_step(
    gates: Node, state: Node, weight: Node, bias: Node, *fused: Node, cell: str = "gru"
) -> Node:
    """The next state, from gates [..., g * h], the state, its weight [g * h, p] and bias [g * h].

    p is the width of the hidden vector that comes in. It is h, except in a projected LSTM, whose new hidden
    vector comes out unprojected. With `fused = (x [..., k], input_weight [g * h, k])`, `x @ input_weight.T`
    is added to the gates.
    """
    require(state.rank and weight.rank == 2 and len(fused) in (0, 2), "recurrent_step has the wrong operands")
    (units, hidden, memory), leading, rows = _widths(weight, cell), state.shape[:-1], weight.shape[0]
    shapes = [(*leading, rows), (*leading, hidden + memory), (rows,)]
    if fused:
        shapes += [(*leading, *fused[1].shape[-1:]), (rows, *fused[0].shape[-1:])]
    require([x.shape for x in (gates, state, bias, *fused)] == shapes, "recurrent_step's operands do not fit")
    return new_node(
        "recurrent_step", (gates, state, weight, bias, *fused), (*leading, units + memory), cell=cell
    )


def _sequence(
    gates: np.ndarray,
    state: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    *projection: np.ndarray,
    cell: str,
) -> np.ndarray:
    directions, _, width = weight.shape
    output = np.empty((*gates.shape[:-1], state.shape[-1]), gates.dtype)
    hidden, memory = (
        np.split(x, directions) for x in np.split(np.arange(state.shape[-1]), [directions * width])
    )
    for d, own_gates in enumerate(np.split(gates, directions, -1)):
        columns = np.concatenate([hidden[d], memory[d]])
        own = state[..., columns]
        for t in range(gates.shape[-2])[:: -1 if d else 1]:
            own = _step(own_gates[..., t, :], own, weight[d], bias[d], cell=cell)
            if projection:
                unprojected, rest = np.split(own, 2, -1)
                own = np.concatenate([unprojected @ projection[0][d].T, rest], -1)
            output[..., t, :][..., columns] = own
    return output


def _columns(x: Node, start: int, width: int) -> Node:
    return view(x, (*x.shape[:-1], width), (*[0] * (x.rank - 1), start), [(k, 1) for k in range(x.rank)])


def one_position(gates: Node, state: Node, *weights: Node, cell: str) -> Node | None:
    """`recurrent_sequence` for gates without a time axis. None if it has a second direction."""
    if weights[0].shape[0] != 1:
        return None
    weight, bias, *projection = (
        view(x, x.shape[1:], (0,) * x.rank, [(k, 1) for k in range(1, x.rank)]) for x in weights
    )
    following = recurrent_step(gates, state, weight, bias, cell=cell)
    if not projection:
        return following
    units, hidden, _ = _widths(weight, cell)
    zeros = view(const(0), (*state.shape[:-1], hidden), (), [BROADCAST] * state.rank)
    projected = linear(_columns(following, 0, units), projection[0], zeros)
    return concat(projected, _columns(following, units, units), axis=state.rank - 1)


def _describe_sequence(node: Node) -> str:
    units, hidden, _ = _widths(node.inputs[2], node["cell"])
    projected = f", projected to {hidden}" if len(node.inputs) == 5 else ""
    directions = "both directions" if node.inputs[2].shape[0] == 2 else "one direction"
    return f"fused {_NAMES[node['cell']]} sequence, {units} wide{projected}, {directions}"


@operation(
    _sequence,
    matrices=(2, 4),
    biases=(3,),
    core_axes=2,
    step=one_position,
    multiply_adds=_multiply_adds,
    describe=_describe_sequence,
)
def recurrent_sequence(
    gates: Node, state: Node, weight: Node, bias: Node, *projection: Node, cell: str = "gru"
) -> Node:
    """One layer in d directions (1 or 2; the second runs backwards), giving the state at each position.

    gates is [..., length, d * g * h], weight [d, g * h, p] and bias [d, g * h]. The state is each direction's
    hidden vector, and then each direction's memory. p is h, unless an LSTM has a projection [d, p, h].
    """
    fits = weight.rank == 3 and gates.rank >= 2 and weight.shape[0] in (1, 2)
    require(fits and len(projection) <= (cell == "lstm"), "recurrent_sequence has the wrong operands")
    (units, hidden, memory), (d, rows, _) = _widths(weight, cell), weight.shape
    *leading, length, _ = gates.shape
    shapes = [(*leading, length, d * rows), (*leading, d * (hidden + memory)), (d, rows)]
    if projection or hidden != units:
        shapes.append((d, hidden, units))
    operands = (gates, state, bias, *projection)
    require([x.shape for x in operands] == shapes, "recurrent_sequence's operands do not fit")
    shape = (*leading, length, state.shape[-1])
    return new_node("recurrent_sequence", (gates, state, weight, bias, *projection), shape, cell=cell)
