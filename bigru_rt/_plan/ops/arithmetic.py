"""The operations that compute without weights."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ..definitions import operation
from ..graph import Node
from ..sizes import product
from .nodes import new_node, require

# As in PyTorch, NaN included. Comparisons give 0 or 1; `round` goes to even; `where` takes (test, yes, no).
UNARY: dict[str, Callable[..., np.ndarray]] = {
    "neg": np.negative, "abs": np.abs, "exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p,
    "sqrt": np.sqrt, "tanh": np.tanh, "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0), "erf": np.vectorize(math.erf, otypes=[float]), "sin": np.sin,
    "cos": np.cos, "floor": np.floor, "trunc": np.trunc, "round": np.rint, "log2": np.log2,
}  # fmt: skip
BINARY: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power,
    "min": np.minimum, "max": np.maximum, "eq": np.equal, "ne": np.not_equal, "lt": np.less,
    "le": np.less_equal, "fmod": np.fmod,
}  # fmt: skip
FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {"none": lambda x: x, **UNARY, **BINARY, "where": np.where}
ARITY = {**dict.fromkeys(UNARY, 1), **dict.fromkeys(BINARY, 2), "where": 3}
REDUCTIONS = ("sum", "max", "min", "argmax", "argmin")


@operation(lambda *operands, fn: FUNCTIONS[fn](*operands), core_axes=0)
def elementwise(*operands: Node, fn: str) -> Node:
    require(ARITY.get(fn) == len(operands), f"no function {fn} of {len(operands)} operands")
    require(len({x.shape for x in operands}) == 1, f"the operands of {fn} differ in shape")
    return new_node("elementwise", operands, operands[0].shape, fn=fn)


@operation(
    lambda x, fn: getattr(x, fn)(-1),
    core_axes=0,
    conditions=lambda node: [] if node["fn"] == "sum" else [node.inputs[0].shape[-1] - 1],
    describe=lambda node: node["fn"],
)
def reduce(x: Node, fn: str) -> Node:
    """Over the last axis. Ties go to the lowest index; NaN wins. Only a sum may be empty."""
    require(fn in REDUCTIONS and x.rank, f"cannot reduce {x} by {fn}")
    return new_node("reduce", (x,), x.shape[:-1], fn=fn)


@operation(lambda x: x.cumsum(-1), core_axes=1)
def cumsum(x: Node) -> Node:
    """Along the last axis."""
    require(x.rank, "cumsum needs an axis")
    return new_node("cumsum", (x,), x.shape)


def softmax_of(x: np.ndarray, log: bool = False) -> np.ndarray:
    shifted = x - x.max(-1, keepdims=True, initial=-np.inf)
    logs = shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))
    return logs if log else np.exp(logs)


@operation(softmax_of, core_axes=1)
def softmax(x: Node, log: bool) -> Node:
    """Over the last axis. As in PyTorch, -inf gets weight 0, and a vector that is all -inf gives NaN."""
    require(x.rank, "softmax needs an axis")
    return new_node("softmax", (x,), x.shape, log=log)


@operation(
    lambda x, eps: (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + eps), core_axes=1
)
def layer_norm(x: Node, eps: float) -> Node:
    """Over the last axis, with no scale or shift."""
    require(x.rank, "layer_norm needs an axis")
    return new_node("layer_norm", (x,), x.shape, eps=eps)


@operation(np.matmul, core_axes=2, multiply_adds=lambda node: product(node.shape) * node.inputs[0].shape[-1])
def matmul(a: Node, b: Node) -> Node:
    """[..., m, k] times [..., k, n], for operands that belong to the row."""
    fits = a.rank == b.rank >= 2 and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    require(fits, f"cannot multiply {a} by {b}")
    return new_node("matmul", (a, b), a.shape[:-1] + b.shape[-1:])
