"""One call's arguments."""

from __future__ import annotations

import inspect
import time
from collections.abc import Callable, Sequence
from typing import Any

from torch import nn

from .._capture.trace import is_library_file
from .._capture.user_model import parameters_of
from .routes import Route
from .structure import Structure


def plain_parameters(function: Callable[..., Any]) -> list[inspect.Parameter]:
    """Those that may be passed by position or by name. None where the function could tell which."""
    layer: Any = function.forward if isinstance(function, nn.Module) else function
    while hasattr(layer, "__wrapped__"):
        if not (hasattr(layer, "__code__") and is_library_file(layer.__code__.co_filename)):
            return []  # the user's own decorator
        layer = layer.__wrapped__
    parameters = parameters_of(function)
    if any(each.kind is each.POSITIONAL_ONLY for each in parameters):
        return []
    return [each for each in parameters if each.kind is each.POSITIONAL_OR_KEYWORD]


class Call:
    """All the ways to pass the same arguments get one form, so that they share a plan."""

    __slots__ = ("args", "begun", "failed", "key", "kwargs", "leaves", "reason", "structure")

    def __init__(
        self, args: tuple[Any, ...], kwargs: dict[str, Any], parameters: Sequence[inspect.Parameter]
    ) -> None:
        self.begun = time.perf_counter()
        if len(args) < len(parameters):
            kwargs = dict(kwargs)
            for parameter in parameters[len(args) :]:
                if parameter.name not in kwargs and parameter.default is parameter.empty:
                    break
                args = (*args, kwargs.pop(parameter.name, parameter.default))
        self.args, self.kwargs = args, kwargs
        self.structure: Structure = ()  # of `(args, kwargs, state)`
        self.leaves: list[Any] = []
        # Its noise is drawn once. New noise after a miss would favour what the first plan takes.
        self.key: list[int] | None = None
        self.reason = ""  # why no plan took it
        self.failed: Route | None = None  # if the function raised on its private copy
