"""What Python gets when it asks a tensor for its size or its values."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
import torch

from .._plan import build
from .._plan.graph import Node
from .._plan.sizes import product
from . import bytecode
from .numbers import ON_VALUE, escaped, is_traced, traced
from .python.arrays import TracedArray
from .trace import Trace, user_frame

OF_SIZES = {"size", "shape", "numel", "nelement", "__len__", "stride", "nbytes", "untyped_storage"}
_AS_PLAIN_NUMBER = {"__int__", "__index__", "__float__"}
NAMES = {"item", "tolist", "numpy", "__array__", "__bool__", *_AS_PLAIN_NUMBER, *OF_SIZES}
_LONGEST_TRACED_LIST = 512


def outcome(trace: Trace, node: Node, value: Any) -> Any:
    """A Python bool or number that was computed from tensors."""
    node = build.squeeze(node)
    if trace.is_constant(node):
        return value
    for dim in node.shape:  # it has one element now, and PyTorch raises where it has more
        trace.assume_equal(dim, 1)
    node = build.arrange(node, [])
    return trace.branch(node, value, ON_VALUE) if isinstance(value, bool) else traced(value, node, trace)


class _Listed(list[Any]):
    """What `tolist` gives. An index that came from a tensor looks into the tensor, as a walk back does."""

    def __init__(self, items: list[Any], tensor: torch.Tensor, place: tuple[int, ...]) -> None:
        super().__init__(items)
        self._items, self._tensor, self._place, self._version = items, tensor, place, tensor._version

    def __getitem__(self, key: Any) -> Any:
        if is_traced(key) or (isinstance(key, torch.Tensor) and not key.dim()):
            is_unchanged = len(self) == len(self._items) and all(map(operator.is_, self, self._items))
            if is_unchanged and self._tensor._version == self._version:
                return self._tensor[(*self._place, key)].tolist()
        return super().__getitem__(key)


def _listed(trace: Trace, node: Node, values: Any, tensor: torch.Tensor, place: tuple[int, ...] = ()) -> Any:
    if not isinstance(values, list):
        return outcome(trace, node, values)
    trace.repeat(node.shape[0])
    items = [_listed(trace, build.select(node, 0, k), x, tensor, (*place, k)) for k, x in enumerate(values)]
    return _Listed(items, tensor, place) if tensor.dtype == torch.int64 and trace.has_loops else items


def _read_size(trace: Trace, name: str, node: Node, result: Any, args: Any, kwargs: Any) -> Any:
    if isinstance(result, torch.Size):
        return torch.Size([traced(n, dim, trace) for n, dim in zip(result, node.shape)])
    if name == "size":
        return traced(result, node.shape[args[0] if args else kwargs["dim"]], trace)
    if name in ("numel", "nelement"):
        return traced(result, product(node.shape), trace)
    if name == "__len__" and bytecode.is_unpacking(user_frame()):
        trace.repeat(node.shape[0])
    else:
        for dim in node.shape[:1] if name == "__len__" else node.shape:
            escaped(traced(trace.value(dim), dim, trace))
    return result


def read(trace: Trace, name: str, node: Node, result: Any, args: Any, kwargs: Any) -> Any:
    tensor, *args = args
    if name in OF_SIZES:
        shape = node.shape[: tensor.dim()]  # a complex tensor has one more axis in the plan
        return _read_size(trace, name, Node("hole", (), shape), result, args, kwargs)
    if trace.is_constant(node) and not (name == "tolist" and trace.has_loops and tensor.dtype == torch.int64):
        return result
    if name in ("item", "__bool__") and not tensor.is_complex():
        return outcome(trace, node, result)
    if name in _AS_PLAIN_NUMBER:
        number = outcome(trace, node, tensor.item())
        if name == "__index__":
            number.__index__()  # a list's slice may be followed
        else:
            escaped(number)
        return result
    if name == "tolist" and np.size(result) <= _LONGEST_TRACED_LIST and not tensor.is_complex():
        return _listed(trace, node, result, tensor)
    if name == "numpy":
        return TracedArray(tensor)
    if not (bytecode.is_printing(user_frame()) or trace.is_constant(node)):
        trace.pin(node, tensor, "values that Python reads as a plain array or list")
    if isinstance(result, np.ndarray):
        result.flags.writeable = False  # a write would reach the tensor unseen
    return result
