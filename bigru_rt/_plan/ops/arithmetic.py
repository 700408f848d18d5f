"""The operations that compute without weights."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from ..definitions import operation
from ..graph import Node
from ..sizes import Dim, Shape, product
from .nodes import new_node, require


def _lgamma(x: float) -> float:
    return math.inf if x <= 0 and x == np.floor(x) else math.lgamma(x)


# As in PyTorch, NaN included. Comparisons give 0 or 1; `round` goes to even; `where` takes (test, yes, no).
UNARY: dict[str, Callable[..., np.ndarray]] = {
    "neg": np.negative, "abs": np.abs, "exp": np.exp, "expm1": np.expm1, "log": np.log, "log1p": np.log1p,
    "sqrt": np.sqrt, "tanh": np.tanh, "sigmoid": lambda x: 1 / (1 + np.exp(-x)),
    "relu": lambda x: np.maximum(x, 0), "erf": np.vectorize(math.erf, otypes=[float]), "sin": np.sin,
    "cos": np.cos, "floor": np.floor, "trunc": np.trunc, "round": np.rint, "log2": np.log2,
    "lgamma": np.vectorize(_lgamma, otypes=[float]),
}  # fmt: skip
BINARY: dict[str, Callable[..., np.ndarray]] = {
    "add": np.add, "sub": np.subtract, "mul": np.multiply, "div": np.divide, "pow": np.power,
    "min": np.minimum, "max": np.maximum, "eq": np.equal, "ne": np.not_equal, "lt": np.less,
    "le": np.less_equal, "fmod": np.fmod, "atan2": np.arctan2,
}  # fmt: skip
FUNCTIONS: dict[str, Callable[..., np.ndarray]] = {"none": lambda x: x, **UNARY, **BINARY, "where": np.where}
ARITY = {**dict.fromkeys(UNARY, 1), **dict.fromkeys(BINARY, 2), "where": 3}
REDUCTIONS = ("sum", "max", "min", "argmax", "argmin")
ACCUMULATIONS = {"sum": np.add, "prod": np.multiply, "max": np.maximum, "logsumexp": np.logaddexp}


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


@operation(
    lambda x, fn: ACCUMULATIONS[fn].accumulate(x, -1),
    core_axes=1,
    describe=lambda node: f"cumulative {node['fn']}",
)
def cumulative(x: Node, fn: str = "sum") -> Node:
    """Along the last axis."""
    require(fn in ACCUMULATIONS and x.rank, f"cannot accumulate {x} by {fn}")
    return new_node("cumulative", (x,), x.shape, fn=fn)


def cumsum(x: Node) -> Node:
    return cumulative(x)


def _best(x: np.ndarray, shape: tuple[int, ...], largest: bool) -> np.ndarray:
    require(shape[-1] <= x.shape[-1], "there are too few values")
    order = np.lexsort((-x, ~np.isnan(x))) if largest else np.argsort(x, kind="stable")
    best = order[..., : shape[-1]]
    return np.stack([np.take_along_axis(x, best, -1), best], -2)


@operation(
    _best,
    core_axes=2,
    conditions=lambda node: [node.inputs[0].shape[-1] - node.shape[-1]],
    describe=lambda node: "sort" if node.shape[-1] == node.inputs[0].shape[-1] else f"top {node.shape[-1]}",
)
def _topk(x: Node, shape: Shape, largest: bool) -> Node:
    require(x.rank and shape, "topk needs an axis")
    return new_node("topk", (x,), (*x.shape[:-1], 2, shape[-1]), largest=largest)


def topk(x: Node, k: Dim, largest: bool) -> Node:
    """[..., 2, k]: the best k along the last axis, best first, and then their indices.

    NaN counts as the largest value, and ties go to the lowest index.
    """
    return _topk(x, (k,), largest)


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


def _fft(real: np.ndarray, imag: np.ndarray, half: bool) -> np.ndarray:
    points = real.shape[-1]
    bins = np.fft.fft(real + 1j * imag.astype(np.complex128))[..., : points // 2 + 1 if half else points]
    return np.stack([bins.real, bins.imag], -1)


@operation(
    _fft,
    core_axes=2,
    conditions=lambda node: [node.inputs[0].shape[-1] - 1],
    needs_host=lambda node: not isinstance(node.inputs[0].shape[-1], int),
    describe=lambda node: f"FFT of {node.inputs[0].shape[-1]} points",
)
def fft(real: Node, imag: Node, half: bool) -> Node:
    """The unscaled forward transform along the last axis, as [..., bins, 2]. `half` keeps n // 2 + 1 bins."""
    require(real.rank and real.shape == imag.shape, "fft's operands do not fit")
    *leading, points = real.shape
    return new_node("fft", (real, imag), (*leading, points // 2 + 1 if half else points, 2), half=half)
