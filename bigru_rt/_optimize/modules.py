"""An optimized module is a module too, so that it can take its original's place in a model."""

from __future__ import annotations

import copy
import functools
from typing import Any

from torch import nn

from .._capture.sandbox.survey import StandIn
from .._runtime import Options
from .optimized import Optimized


class _OptimizedModule(StandIn):
    """Comes ahead of the module's own class, and shares the module's attributes."""

    __slots__ = ()
    _optimized: Optimized

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._optimized(*args, **kwargs)

    @property
    def original(self) -> Any:
        return self._optimized.original

    @property
    def runtime(self) -> Any:
        return self._optimized.runtime

    def explain(self) -> str:
        return self._optimized.explain()

    def refresh(self) -> None:
        self._optimized.refresh()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return optimized_module, (self.original, self._optimized.options)

    def __deepcopy__(self, memo: dict[int, Any]) -> Any:
        return optimized_module(copy.deepcopy(self.original, memo), self._optimized.options)


@functools.cache
def _subclass(kind: type) -> type:
    facts = {"__slots__": ("_optimized",), "__module__": kind.__module__, "__doc__": kind.__doc__}
    return type(kind)(kind.__name__, (_OptimizedModule, kind), facts)


def optimized_module(module: nn.Module, options: Options) -> nn.Module:
    kind: type = type(module)
    stand_in: Any = object.__new__(_subclass(kind))
    object.__setattr__(stand_in, "__dict__", vars(module))
    object.__setattr__(stand_in, "_optimized", Optimized(module, options))
    return stand_in
