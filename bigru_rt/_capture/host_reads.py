"""What Python gets when it asks a tensor for its size or its values."""

from __future__ import annotations

from typing import Any

import numpy as np
import torch

from .._plan import build, ops
from .._plan.graph import Node
from .._plan.sizes import Size, product
from .numbers import is_token, traced
from .trace import Trace

OF_VALUES = {"item", "tolist", "numpy", "__array__", "__bool__", "__int__", "__index__", "__float__"}
NAMES = {"size", "shape", "numel", "nelement", "__len__", *OF_VALUES}
_LONGEST_TRACED_LIST = 8


def outcome(trace: Trace, node: Node, value: Any, name: str) -> Any:
    """A Python bool or number that was computed from tensors."""
    node = build.squeeze(node)
    if trace.is_constant(node):
        return value
    if isinstance(value, bool):
        trace.guard(node if value else build.apply("eq", node, 0), "a branch on a tensor's value")
        return value
    if not (trace.is_own_loop and is_token(node)):  # a loop collects its tokens
        trace.pin(node, ops.const(value), f"a value that Python reads with {name}")
    return traced(value, node, trace)


def _listed(trace: Trace, node: Node, values: Any) -> Any:
    if not isinstance(values, list):
        return outcome(trace, node, values, "tolist")
    trace.static(node.shape[0])
    return [_listed(trace, build.select(node, 0, k), item) for k, item in enumerate(values)]


def read(trace: Trace, name: str, node: Node, result: Any, args: Any, kwargs: Any) -> Any:
    if isinstance(result, torch.Size):
        return torch.Size([traced(n, dim, trace) for n, dim in zip(result, node.shape)])
    if name == "size":
        return traced(result, node.shape[args[0] if args else kwargs["dim"]], trace)
    if name in ("numel", "nelement"):
        return traced(result, product(node.shape), trace)
    if name == "__len__":
        if isinstance(node.shape[0], Size):
            trace.escape(result, node.shape[0])
        return result
    if trace.is_constant(node):
        return result
    if name in ("item", "__bool__"):
        return outcome(trace, node, result, name)
    if name in ("__int__", "__index__", "__float__"):  # Python insists on a plain number here
        number = outcome(trace, node, result, name.strip("_"))
        trace.escape(result, number.source)
        return result
    if name == "tolist" and node.is_static and np.size(result) <= _LONGEST_TRACED_LIST:
        return _listed(trace, node, result)
    seen = np.array(result, np.float32)
    if seen.size == 1 and node.is_static:
        outcome(trace, node, float(seen.item()), name)
    else:
        trace.pin(node, ops.const(seen), f"values that Python reads with {name}")
    return result
