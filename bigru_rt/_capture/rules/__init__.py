"""PyTorch's functions in terms of the plan's operations.

A rule takes a function's arguments, with nodes for tensors and sizes for traced integers. One that raises
leaves the call to PyTorch, as a host call.
"""

from . import arithmetic, convolution, creation, indexing, layers, products, recurrent, reductions, shapes
from .registry import RULES, Call, Index, call

__all__ = ["RULES", "Call", "Index", "call"]
_REGISTERED = (arithmetic, convolution, creation, indexing, layers, products, recurrent, reductions, shapes)
