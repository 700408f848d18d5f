"""PyTorch leaves the order of equal values in `topk` and `sort` open. A plan puts the lowest index first."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .arguments import name_of


def _sort(input: Tensor, dim: int = -1, descending: bool = False, stable: Any = None) -> Any:
    return torch.sort(input, dim=dim, descending=descending, stable=True)


def _topk(input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True) -> Any:
    values, indices = (x.narrow(dim, 0, k).contiguous() for x in _sort(input, dim, largest))
    return torch.return_types.topk((values, indices))


def _kth_value(input: Tensor, k: int, dim: int = -1, keepdim: bool = False) -> Any:
    ranked = (x.narrow(dim, k - 1, 1) for x in _sort(input, dim))
    values, indices = (x if keepdim else x.squeeze(dim) for x in ranked)
    return torch.return_types.kthvalue((values, indices))


_STABLE: dict[str, Callable[..., Any]] = {
    "sort": _sort,
    "argsort": lambda *args, **options: _sort(*args, **options).indices,
    "topk": _topk,
    "kthvalue": _kth_value,
}


class StableTies(TorchFunctionMode):
    """Makes a model break ties as its plan does, so that the two can be compared."""

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        options = kwargs or {}
        is_plain = not {"out", "axis"} & options.keys()
        return (_STABLE.get(name_of(function), function) if is_plain else function)(*args, **options)
