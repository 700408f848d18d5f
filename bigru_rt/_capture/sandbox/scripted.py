"""The state of scripted modules, which TorchScript keeps in C++."""

from __future__ import annotations

import copy
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.jit._script import OrderedDictWrapper, OrderedModuleDict

from ..._nests import fields_of, is_record

CppModule = torch._C.ScriptModule  # what a `torch.jit.ScriptModule` has as `_c`. Its hash is its address

_UNREAD = ("_is_full_backward_hook",)


@dataclass(eq=False)
class Unreadable:
    """An instance of a class that came with a loaded module, and that Python does not know."""

    type_name: str


def _holds_objects(kind: Any) -> bool:
    if kind.kind() == "ClassType":
        return not kind.qualified_name().startswith("__torch__.torch.classes.")  # such as packed weights
    return any(map(_holds_objects, kind.containedTypes()))


def contents(value: Any) -> list[Any]:
    """All that a value holds, in order. Each read of an attribute gives new containers."""
    if isinstance(value, dict):
        value = list(value.items())
    elif is_record(value):
        value = list(fields_of(value).values())
    if isinstance(value, (list, tuple)):
        return [len(value), *(leaf for item in value for leaf in contents(item))]
    return [value]


def _is_same(now: Any, then: Any) -> bool:
    if now is then:
        return True
    if type(now) is not type(then) or isinstance(now, Tensor):
        return False
    return hash(now) == hash(then) if isinstance(now, torch._C.ScriptObject) else now == then


def _holds(now: Any, then: Any) -> bool:
    if now is then:
        return True
    now, then = contents(now), contents(then)
    return len(now) == len(then) and all(map(_is_same, now, then))


def _is_constant(value: Any) -> bool:
    return not is_record(value) and all(isinstance(leaf, (int, float, str)) for leaf in contents(value))


class ScriptState:
    """The attributes of one scripted module as they were, its submodules among them."""

    def __init__(self, module: Any) -> None:
        self.module = module
        described: Any = torch._C.ConcreteModuleType.from_jit_type(self.module._type())
        attributes: dict[str, Any] = described.get_attributes()
        self.name = self.module._type().name()
        self.parameters = [name for name, (_, is_parameter) in attributes.items() if is_parameter]
        self._types = {name: kind for name, (kind, _) in attributes.items()}
        self._objects = {name for name, kind in self._types.items() if _holds_objects(kind)}
        names = [*attributes, *(name for name, _ in described.get_modules())]
        self.values = {name: self.read(name) for name in names}

    def read(self, name: str) -> Any:
        try:
            return self.module.getattr(name)
        except (AttributeError, RuntimeError):
            return Unreadable(self._types[name].annotation_str)

    def changed(self) -> list[str]:
        return [name for name, value in self.values.items() if not _holds(self.read(name), value)]

    def restore(self) -> bool:
        """Undoes assignments. Returns whether there were any."""
        changed = self.changed()
        for name in changed:
            self._write(self.module, name, self.values[name])
        return bool(changed)

    def copied(self, change: Callable[[Any], Any]) -> CppModule:
        """A module with the same code, and `change` of each attribute."""
        result = (copy.deepcopy if self._objects else copy.copy)(self.module)
        for name, value in self.values.items():
            self._write(result, name, change(value))
        return result

    def _write(self, module: Any, name: str, value: Any) -> None:
        if name not in self._objects and not isinstance(value, Unreadable):  # these only C++ can make
            module.setattr(name, value)


class ScriptWatch:
    """Tells quickly whether any of many scripted modules has changed."""

    def __init__(self, states: Sequence[ScriptState]) -> None:
        attributes = [
            (state, name, x) for state in states for name, x in state.values.items() if name not in _UNREAD
        ]
        self._tensors = _Reader([each for each in attributes if isinstance(each[2], (Tensor, type(None)))])
        self._constants = _Reader([each for each in attributes if _is_constant(each[2])])
        # Python keeps its own table of the submodules, which is watched like any other.
        quick = (Tensor, type(None), CppModule)
        self._others = [
            each for each in attributes if not (isinstance(each[2], quick) or _is_constant(each[2]))
        ]

    def holds(self) -> bool:
        return (
            all(map(operator.is_, self._tensors.now(), self._tensors.then))
            and list(self._constants.now()) == self._constants.then
            and all(_holds(state.read(name), then) for state, name, then in self._others)
        )


class _Reader:
    def __init__(self, attributes: Sequence[tuple[ScriptState, str, Any]]) -> None:
        self._getters = [state.module.getattr for state, _, _ in attributes]
        self._names, self.then = [name for _, name, _ in attributes], [x for _, _, x in attributes]

    def now(self) -> Iterator[Any]:
        return map(operator.call, self._getters, self._names)


def rebind(wrapper: torch.jit.ScriptModule, children: dict[str, Any]) -> None:
    """Points a copied wrapper's tables at its own module."""
    attributes = vars(wrapper)
    module = attributes["_c"]
    attributes["_parameters"] = OrderedDictWrapper(torch._C.ParameterDict(module))
    attributes["_buffers"] = OrderedDictWrapper(torch._C.BufferDict(module))
    attributes["_modules"] = OrderedModuleDict(module, children)
