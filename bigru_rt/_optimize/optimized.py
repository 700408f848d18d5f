"""The callable that `optimize` returns."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

from torch import Tensor

from .._capture.sandbox.survey import StandIn
from .._runtime import Options
from .._runtime.entry_points import accelerate
from .._runtime.runtime import Runtime
from .dispatcher import Dispatcher
from .explain import explain
from .structure import Structure, flatten, unflatten
from .study import is_compiling


class Optimized(StandIn):
    """Any number of threads may call one at once."""

    def __init__(self, function: Callable[..., Any], options: Options) -> None:
        functools.update_wrapper(self, function, updated=())
        self.original, self.options = function, options
        self.refresh()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._dispatcher(*args, **kwargs)

    def refresh(self) -> None:
        """Forgets what was compiled. For a change that the check before each call cannot see."""
        self._dispatcher = Dispatcher(self.original, self.options)

    def explain(self) -> str:
        """Which level runs for each kind of call so far, why, and what to change for more speed."""
        return explain(self._dispatcher)

    @property
    def runtime(self) -> Runtime:
        """The decoding loop as a `Runtime`, to save or to serve. It takes the first call's tensors."""
        if self._dispatcher.example is None:
            raise ValueError("call the function once first, so that there is an example")
        leaves: list[Any] = []
        structure = flatten(self._dispatcher.example, leaves)
        call = functools.partial(_with_tensors, self.original, structure, leaves)
        options = {
            name: getattr(self.options, name) for name in ("device", "backend", "threads", "precision")
        }
        return accelerate(call, example=tuple(x for x in leaves if isinstance(x, Tensor)), **options)

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a decorator on a method, it keeps a form for each instance."""
        if instance is None or not isinstance(self.original, types.FunctionType):
            return self
        method, name = types.MethodType(self.original, instance), f"_optimized_{self.original.__qualname__}"
        if is_compiling.get():
            return method
        bound = vars(instance).get(name)
        if not (isinstance(bound, Optimized) and bound.original == method):
            bound = vars(instance)[name] = Optimized(method, self.options)
        return bound

    def __reduce__(self) -> Any:
        if isinstance(self.original, types.FunctionType) and _is_found_by_name(self):
            return self.original.__qualname__
        return _restored, (self.original, self.options)


def _restored(function: Any, options: Options) -> Optimized:
    return Optimized(function.original if isinstance(function, Optimized) else function, options)


def _is_found_by_name(optimized: Optimized) -> bool:
    """Whether it was made by decorating a function, whose name it then has taken."""
    found: Any = inspect.getmodule(optimized.original)
    for name in optimized.original.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is optimized


def _with_tensors(function: Any, structure: Structure, leaves: list[Any], *tensors: Tensor) -> Any:
    given = iter(tensors)
    args, kwargs = unflatten(structure, (next(given) if isinstance(x, Tensor) else x for x in leaves))
    return function(*args, **kwargs)
