"""Calls from Python into a graph."""

from __future__ import annotations

import inspect
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from ..._nests import map_nest
from .interpreter import Interpreter
from .python_operators import as_float, as_int
from .tensor_operators import code_of


def signature_of(function: Any) -> inspect.Signature:
    """Of a scripted function, or of a scripted method without its `self`."""
    parameters = [
        inspect.Parameter(
            argument.name,
            inspect.Parameter.KEYWORD_ONLY
            if argument.kwarg_only
            else inspect.Parameter.POSITIONAL_OR_KEYWORD,
            default=argument.default_value if argument.has_default_value() else inspect.Parameter.empty,
        )
        for argument in _arguments(function)
    ]
    return inspect.Signature(parameters)


def _arguments(function: Any) -> list[Any]:
    return function.schema.arguments[isinstance(function, torch._C.ScriptMethod) :]


def by_value(value: Any) -> Any:
    """Lists, dicts and objects are copied as they cross between Python and TorchScript."""
    return map_nest(value, lambda leaf: leaf, {}, objects=True)


def _converted(value: Any, kind: Any) -> Any:
    """What TorchScript makes of a Python value that it is given as this type."""
    name, parts = kind.kind(), kind.containedTypes()
    if value is None:
        return None
    if name == "OptionalType":
        return _converted(value, parts[0])
    if name == "ListType":
        return [_converted(item, parts[0]) for item in value]
    if name == "TupleType":
        return tuple(map(_converted, value, parts))
    if name == "IntType":
        return code_of(value) if isinstance(value, torch.dtype) else as_int(value)
    if name == "FloatType":
        return as_float(value)
    if isinstance(value, torch.jit.ScriptModule):
        return value._c
    return value if isinstance(value, Tensor) else by_value(value)


class Interpreted:
    """Stands for a scripted function, or for a scripted method that is yet to be given its `self`."""

    def __init__(self, function: Any) -> None:
        self._function = function

    @cached_property
    def interpreter(self) -> Interpreter:
        return Interpreter(self._function.inlined_graph)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        first = int(isinstance(self._function, torch._C.ScriptMethod))
        given = signature_of(self._function).bind(*args[first:], **kwargs).arguments
        values = [
            _converted(given[argument.name], argument.type)
            if argument.name in given
            else self.interpreter.constant(argument.name, argument.default_value)
            for argument in _arguments(self._function)
        ]
        return by_value(self.interpreter.run(*args[:first], *values))
