"""One row of a plan in plain NumPy: how constants are folded, and what the operations mean."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import numpy as np

from .graph import Node
from .ops import concrete, require
from .sizes import evaluate


class GuardError(Exception):
    """A guard did not hold."""


def _sigmoid(x: np.ndarray) -> np.ndarray:
    return 1 / (1 + np.exp(-x))


FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {
    **{name: getattr(np, name) for name in "abs exp expm1 log log1p sqrt tanh sin cos floor trunc".split()},
    "none": lambda x: x, "neg": np.negative, "sigmoid": _sigmoid, "relu": lambda x: np.maximum(x, 0),
    "erf": np.vectorize(math.erf, otypes=[float]), "round": np.rint, "sub": np.subtract, "mul": np.multiply,
    "div": np.divide, "pow": np.power, "min": np.minimum, "max": np.maximum, "eq": np.equal,
    "add": np.add, "ne": np.not_equal, "lt": np.less, "le": np.less_equal, "where": np.where,
}  # fmt: skip


def _view(x: np.ndarray, node: Node, symbols: Sequence[int]) -> np.ndarray:
    shape, start = concrete(node.shape, symbols), concrete(node["start"], symbols)
    if 0 in shape:
        return np.empty(shape, x.dtype)
    for axis, origin in enumerate(start):
        spans = [step * (n - 1) for (a, step), n in zip(node["axes"], shape) if a == axis]
        low, high = sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans)
        require(origin + low >= 0 and origin + high < x.shape[axis], "a view does not fit")
    corner = x[tuple(slice(origin, None) for origin in start)]
    strides = [0 if axis < 0 else step * x.strides[axis] for axis, step in node["axes"]]
    return np.lib.stride_tricks.as_strided(corner, shape, strides, writeable=False)


def _indices(index: np.ndarray, count: int) -> np.ndarray:
    outside = ~((index >= 0) & (index < count))
    if outside.any():
        raise IndexError(f"index {index[outside].flat[0]:.0f} is outside [0, {count})")
    return index.astype(np.int64)


def _scatter(base: np.ndarray, index: np.ndarray, values: np.ndarray, add: bool) -> np.ndarray:
    result = base.copy()
    (np.add.at if add else np.put)(result, _indices(index, len(base)), values)
    return result


def _softmax(x: np.ndarray, log: bool = False) -> np.ndarray:
    shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
    logs = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return logs if log else np.exp(logs)


def _gru_step(
    gates: np.ndarray, hidden: np.ndarray, weight: np.ndarray, bias: np.ndarray, *fused: np.ndarray
) -> np.ndarray:
    given = np.split(gates + fused[0] @ fused[1].T if fused else gates, 3, -1)
    own = np.split(hidden @ weight.T + bias, 3, -1)
    new = np.tanh(given[2] + _sigmoid(given[0] + own[0]) * own[2])
    return new + _sigmoid(given[1] + own[1]) * (hidden - new)


def _gru_sequence(gates: np.ndarray, hidden: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> np.ndarray:
    ways, length = len(weight), gates.shape[-2]
    output = np.empty((*gates.shape[:-1], hidden.shape[-1]), gates.dtype)
    for way, (given, state, out) in enumerate(zip(*(np.split(x, ways, -1) for x in (gates, hidden, output)))):
        for t in reversed(range(length)) if way else range(length):
            out[..., t, :] = state = _gru_step(given[..., t, :], state, weight[way], bias[way])
    return output


def _attention(*operands: np.ndarray, fill: float) -> np.ndarray:
    keys, query, energy, values, bias, mask = operands
    weights = _softmax(np.where(mask, fill, np.tanh(keys + query) @ energy + bias))
    return np.concatenate([weights @ values, weights])


_DEFINITIONS: dict[str, Callable[..., Any]] = {
    "concat": lambda *parts, axis: np.concatenate(parts, axis),
    "gather": lambda table, index: table[_indices(index, len(table))],
    "scatter": _scatter,
    "elementwise": lambda *operands, fn: FUNCTIONS[fn](*operands),
    "reduce": lambda x, fn: getattr(x, fn)(-1),
    "cumsum": lambda x: x.cumsum(-1),
    "softmax": _softmax,
    "layer_norm": lambda x, eps: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps),
    "matmul": np.matmul,
    "linear": lambda x, weight, addend, activation: FUNCTIONS[activation](addend + x @ weight.T),
    "gru_step": _gru_step,
    "gru_sequence": _gru_sequence,
    "attention": _attention,
}


def compute(node: Node, operands: list[np.ndarray], symbols: list[int]) -> Any:
    """One node's value. A `bind` appends its symbol."""
    match node.op:
        case "const":
            return node["value"]
        case "size":
            return evaluate(node["dim"], symbols)
        case "iota":
            return np.arange(evaluate(node.shape[0], symbols))
        case "view":
            return _view(operands[0], node, symbols)
        case "reshape":
            return operands[0].reshape(concrete(node.shape, symbols))
        case "host":
            return node["call"]([np.array(x, np.float32) for x in operands], symbols)
        case "bind":
            require(operands[0] >= 1, "a size read from a tensor is below 1")
            symbols.append(int(operands[0]))
            return 0
        case "guard":
            if not operands[0]:
                raise GuardError(node["reason"])
            return 0
    with np.errstate(all="ignore"):
        return _DEFINITIONS[node.op](*operands, **node.attrs)


def evaluate_nodes(
    nodes: Iterable[Node], values: dict[Node, np.ndarray], symbols: list[int], dtype: type = np.float64
) -> None:
    """Adds each node to `values`, in order. Inputs, slots and the token must be there already."""
    for node in nodes:
        if node.op not in ("given", "slot", "token"):
            values[node] = np.asarray(compute(node, [values[x] for x in node.inputs], symbols), dtype)
