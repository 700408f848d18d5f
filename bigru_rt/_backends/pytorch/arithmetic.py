"""The operations that compute without weights, masked wherever they mix a row's elements."""

from __future__ import annotations

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional as F

from ..._plan.graph import Node
from ..._plan.ops import BINARY, UNARY
from ..._plan.ops.noise import noise_levels
from .extents import Extents
from .products import product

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
_ACCUMULATIONS: dict[str, Callable[[Tensor, int], Tensor]] = {
    "sum": torch.cumsum,
    "prod": torch.cumprod,
    "max": lambda x, axis: x.cummax(axis).values,
    "logsumexp": torch.logcumsumexp,
}


def elementwise(node: Node, extents: Extents, *operands: Tensor) -> Tensor:
    return _FUNCTIONS[node["fn"]](*operands).float()


def reduce(node: Node, extents: Extents, x: Tensor) -> Tensor:
    if x.shape[-1] == 0:
        return x.new_zeros(x.shape[:-1])
    function, neutral = _REDUCTIONS[node["fn"]]
    return function(extents.filled(x, node.inputs[0].shape, -1, neutral), -1).float()


def cumulative(node: Node, extents: Extents, x: Tensor) -> Tensor:
    return _ACCUMULATIONS[node["fn"]](extents.filled(x, node.shape, -1, 0.0), -1)


def topk(node: Node, extents: Extents, x: Tensor) -> Tensor:
    # The padding holds the worst value and comes last, so a stable sort leaves it there.
    x = extents.filled(x, node.inputs[0].shape, -1, -math.inf if node["largest"] else math.nan)
    ranked = x.sort(dim=-1, descending=node["largest"], stable=True)
    return torch.stack([each[..., : extents.padded(node.shape[-1])].float() for each in ranked], -2)


def fft(node: Node, extents: Extents, real: Tensor, imag: Tensor) -> Tensor:
    x, points = torch.complex(real, imag), node.inputs[0].shape[-1]
    if extents.is_full(points) and x.numel():
        return torch.view_as_real(torch.fft.fft(x))
    bins = torch.zeros_like(x)
    for n in set(extents.sizes(points)):
        if n > 0:
            rows = extents.tensor(points) == n
            bins[rows, ..., :n] = torch.fft.fft(x[rows, ..., :n])
    return torch.view_as_real(bins)


def uniform(node: Node, extents: Extents, key: Tensor) -> Tensor:
    return noise_levels(key.long(), extents.positions(node.shape[-1])[0]).float() / 2**24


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
    return product(extents.filled(a, left.shape, -1, 0.0), extents.filled(b, right.shape, -2, 0.0))


OPERATIONS: dict[str, Callable[..., Tensor]] = {
    f.__name__: f for f in (elementwise, reduce, cumulative, topk, fft, uniform, softmax, layer_norm, matmul)
}
