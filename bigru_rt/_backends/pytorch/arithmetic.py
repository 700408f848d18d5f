"""The operations that compute without weights, masked wherever they mix a row's elements."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._plan.graph import Node
from ..._plan.ops import BINARY, UNARY
from .extents import Extents

_FUNCTIONS: dict[str, Callable[..., Tensor]] = {
    **{name: getattr(torch, name) for name in UNARY | BINARY},
    "min": torch.minimum,
    "max": torch.maximum,
    "where": lambda test, yes, no: torch.where(test != 0, yes, no),
}
_REDUCTIONS: dict[str, tuple[Callable[..., Tensor], float]] = {
    "sum": (torch.sum, 0.0),
    "max": (torch.amax, -math.inf),
    "min": (torch.amin, math.inf),
    "argmax": (torch.argmax, -math.inf),
    "argmin": (torch.argmin, math.inf),
}


def elementwise(node: Node, extents: Extents, *operands: Tensor) -> Tensor:
    return _FUNCTIONS[node["fn"]](*operands).float()


def reduce(node: Node, extents: Extents, x: Tensor) -> Tensor:
    if x.shape[-1] == 0:
        return x.new_zeros(x.shape[:-1])
    function, neutral = _REDUCTIONS[node["fn"]]
    return function(extents.filled(x, node.inputs[0].shape, -1, neutral), -1).float()


def cumsum(node: Node, extents: Extents, x: Tensor) -> Tensor:
    return extents.filled(x, node.shape, -1, 0.0).cumsum(-1)


def softmax(node: Node, extents: Extents, x: Tensor) -> Tensor:
    x = extents.filled(x, node.shape, -1, -math.inf)
    return x.log_softmax(-1) if node["log"] else x.softmax(-1)


def layer_norm(node: Node, extents: Extents, x: Tensor) -> Tensor:
    lengths = extents.lengths(node.shape[-1])
    if lengths is None:
        return F.layer_norm(x, x.shape[-1:], eps=node["eps"])
    count = lengths.float().reshape(-1, *[1] * node.rank)

    def mean(values: Tensor) -> Tensor:
        return extents.filled(values, node.shape, -1, 0.0).sum(-1, keepdim=True) / count

    centred = x - mean(x)
    return centred / (mean(centred * centred) + node["eps"]).sqrt()


def matmul(node: Node, extents: Extents, a: Tensor, b: Tensor) -> Tensor:
    left, right = node.inputs
    return extents.filled(a, left.shape, -1, 0.0) @ extents.filled(b, right.shape, -2, 0.0)


OPERATIONS: dict[str, Callable[..., Tensor]] = {
    f.__name__: f for f in (elementwise, reduce, cumsum, softmax, layer_norm, matmul)
}
