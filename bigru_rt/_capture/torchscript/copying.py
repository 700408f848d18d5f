"""Copies a model so that its scripted modules and functions are interpreted."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import nn

from ..sandbox.copying import Copier
from ..sandbox.scripted import ScriptState
from .calls import Interpreted, by_value


class InterpretedModule(nn.Module):
    """Stands for a scripted module's C++ object. Its attributes and methods are plain Python attributes."""

    def hasattr(self, name: str) -> bool:
        return name in vars(self)

    def getattr(self, name: str) -> Any:
        return by_value(vars(self)[name])

    def setattr(self, name: str, value: Any) -> None:
        vars(self)[name] = by_value(value)

    def _has_method(self, name: str) -> bool:
        return False

    _get_method = getattr


class InterpretingCopier(Copier):
    def script_function(self, function: Any) -> Any:
        return Interpreted(function)

    def script_module(self, state: ScriptState) -> Any:
        module = type(state.name, (InterpretedModule,), {"__module__": __name__})()  # for messages
        for name in state.module._method_names():
            vars(module)[name] = functools.partial(Interpreted(state.module._get_method(name)), module)
        vars(module).update({name: self.script_attribute(state.read(name)) for name in state.values})
        return module

    def script_wrapper(self, wrapper: torch.jit.ScriptModule, original: torch.jit.ScriptModule) -> None:
        for table in ("_parameters", "_buffers", "_modules"):
            vars(wrapper)[table] = {name: self.copy(item) for name, item in vars(original)[table].items()}
