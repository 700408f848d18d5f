"""`optimize` itself. It imports PyTorch only when it is called."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from .._runtime import Options
from .._torch import require_torch


def optimize(
    fn: Callable[..., Any] | None = None,
    *,
    device: Any = "auto",
    backend: str = "auto",
    threads: int | None = None,
    precision: str = "float32",
    strict: bool = False,
) -> Any:
    """A function, method or module that takes the same calls and gives the same results, only faster.

    It compiles at its first call, and follows later changes to the model. It also works as a decorator.
    """
    options = Options(device, backend, threads, precision, strict)
    return functools.partial(_optimized, options=options) if fn is None else _optimized(fn, options)


def _optimized(fn: Any, options: Options) -> Any:
    require_torch("optimize")
    from torch import nn

    from .._capture.sandbox.survey import unwrapped
    from .modules import optimized_module
    from .optimized import Optimized

    if not callable(fn):
        raise TypeError(f"fn must be a function, a method or a module, not {type(fn).__name__}")
    fn = unwrapped(fn)
    return optimized_module(fn, options) if isinstance(fn, nn.Module) else Optimized(fn, options)
