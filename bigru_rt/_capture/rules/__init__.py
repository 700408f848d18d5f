"""PyTorch's functions in terms of the plan's operations.

A rule takes a function's arguments, with nodes for tensors and sizes for traced integers. One that raises
leaves the call to PyTorch, as a host call.
"""

# ruff: noqa: F401
from . import (
    arithmetic,
    assorted,
    convolution,
    creation,
    fourier,
    indexing,
    layers,
    linear_algebra,
    losses,
    masks,
    pooling,
    products,
    recurrent,
    reductions,
    resampling,
    shapes,
    sorting,
    special,
)  # fmt: skip
from .complex_numbers import COMPLEX_RULES
from .registry import RULES, Call, Index, call
