"""Finds the Python state that a model's code can reach."""

from __future__ import annotations

import argparse
import enum
import functools
import types
from collections import deque
from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.jit._script import OrderedModuleDict

from ..._nests import fields_of, is_container, is_library, leaves
from .scripted import CppModule, ScriptState, Unreadable, contents

_CALLED_UNNAMED = {"forward", "__call__", "__getattr__", "__getitem__"}
_MODULE_CONTENTS = {"training", "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks"}
_MODULE_MACHINERY = frozenset(vars(nn.Module())) - _MODULE_CONTENTS


@functools.lru_cache(maxsize=4096)
def names_in(code: types.CodeType) -> frozenset[str]:
    nested = (names_in(const) for const in code.co_consts if isinstance(const, types.CodeType))
    groups = (const if isinstance(const, (tuple, frozenset)) else (const,) for const in code.co_consts)
    texts = (const for group in groups for const in group if isinstance(const, str))  # for getattr
    return frozenset(code.co_names).union(texts, *nested)


class StandIn:
    """What `optimize` returns. A private copy has the original in its place."""

    __slots__ = ()
    original: Any


def unwrapped(value: Any) -> Any:
    """What `optimize` or `torch.compile` was given, if the value came from one of them."""
    if issubclass(type(value), StandIn):
        return value.original
    if isinstance(value, nn.Module):
        return value._modules["_orig_mod"] if type(value).__name__ == "OptimizedModule" else value
    # functools.wraps hands the attribute on to other decorators, whose own work must stay.
    if isinstance(value, types.FunctionType) and "_dynamo" in value.__code__.co_filename:
        return vars(value).get("_torchdynamo_orig_callable", value)
    return value


def _package(module_name: object) -> str:
    return str(module_name).partition(".")[0]


def _is_record(value: object) -> bool:
    kind = type(value)
    if hasattr(kind, "__del__") or isinstance(value, enum.Enum):  # a copy would not stand for these
        return False
    if kind in (types.SimpleNamespace, argparse.Namespace):
        return True
    return not is_library(kind.__module__) and kind.__new__ is object.__new__


class PrivateModule:
    """Stands for a Python module of the user's, whose globals have been copied."""

    __slots__ = ("__dict__", "_original")

    def __init__(self, original: Any, namespace: dict[str, Any]) -> None:
        self._original, self.__dict__ = original, namespace

    def __getattr__(self, name: str) -> Any:
        return getattr(self._original, name)


@dataclass
class Namespace:
    """A module's attributes, or those that the code names of an object or of a Python module."""

    label: str
    attributes: dict[str, Any]
    names: set[str] | None = None
    skipped: Collection[str] = ()

    def read(self) -> dict[str, Any]:
        if self.names is None:
            names = [name for name in self.attributes if name not in _MODULE_MACHINERY]
        else:
            names = sorted(self.names & self.attributes.keys())
        return {name: self.attributes[name] for name in names if name not in self.skipped}


class Survey:
    """Walks from functions to all that they name, and no further: other threads may use the rest.

    An installed package counts as a library, and is not entered, unless part of the model comes from it.
    """

    def __init__(
        self,
        roots: Iterable[object],
        names: Iterable[str] = (),
        of_copy: bool = False,
        skipped: Collection[tuple[Any, str]] = (),
    ) -> None:
        """A copy's classes are the user's, and lead back to the original. So `of_copy` keeps out of them.

        `skipped` has attributes to leave out, each with its owner; and without one, variables.
        """
        self._of_copy = of_copy
        self._skipped: dict[int, set[str]] = {}  # by the id of the dict, or the hash of the scripted module
        self._skipped_variables = {name for owner, name in skipped if owner is None}
        for owner, name in (pair for pair in skipped if pair[0] is not None):
            is_buffer = isinstance(owner, nn.Module) and name in owner._buffers
            key = (
                hash(owner)
                if isinstance(owner, CppModule)
                else id(owner._buffers if is_buffer else vars(owner))
            )
            self._skipped.setdefault(key, set()).add(name)
        self.names = {*_CALLED_UNNAMED, *names}
        self.reached: dict[int, Any] = {}  # all that a private copy needs its own of, by id
        self.namespaces: dict[int, Namespace] = {}  # by the id of the dict
        self.cells: dict[int, tuple[str, types.CellType]] = {}
        self.containers: list[Any] = []
        self.modules: list[nn.Module] = []
        self.scripted: dict[int, ScriptState] = {}  # by the hash of the module
        self.tensors: list[Tensor] = []
        self.arrays: list[np.ndarray] = []
        self.classes: dict[type, None] = {}
        self._seen: dict[int, object] = {}
        self._put_off: list[Any] = []
        pending = list(roots)
        self._packages = {_package(getattr(getattr(r, "func", r), "__module__", None)) for r in pending}
        while pending:
            while pending:
                value = pending.pop()
                if id(value) not in self._seen:
                    self._seen[id(value)] = value
                    pending.extend(self._visit(value))
            pending = [value for value in self._named_by_now() if id(value) not in self._seen]

    def _named_by_now(self) -> Iterator[object]:
        """Newly seen code may name further attributes of objects that were seen before."""
        members = [member for kind in self.classes for member in self.named_members(kind).values()]
        if self._of_copy:
            self.names.update(*(names_in(f.__code__) for f in members if isinstance(f, types.FunctionType)))
        else:
            yield from members
        for namespace in self.namespaces.values():
            yield from namespace.read().values()
        waiting, self._put_off = self._put_off, []
        for value in waiting:
            yield from self._visit(value)

    def named_members(self, kind: type) -> dict[str, Any]:
        return {name: member for name, member in vars(kind).items() if name in self.names}

    def methods_of(self, kind: type) -> dict[str, Any]:
        """The members of the user's own classes that the code may look up on an instance."""
        found: dict[str, Any] = {}
        for base in reversed(kind.__mro__):
            if base in self.classes:
                found |= self.named_members(base)
            else:
                found = {name: member for name, member in found.items() if name not in vars(base)}
        return found

    @property
    def class_functions(self) -> list[types.FunctionType]:
        members = (member for kind in self.classes for member in self.named_members(kind).values())
        functions = (getattr(member, "__func__", member) for member in members)
        return [f for f in functions if isinstance(f, types.FunctionType) and id(f) in self.reached]

    def is_users(self, namespace: dict[str, Any]) -> bool:
        """Whether these globals are of the model's own code."""
        name = namespace.get("__name__")
        is_installed = "-packages" in str(namespace.get("__file__"))
        return not is_library(name) and (not is_installed or _package(name) in self._packages)

    def _visit(self, value: Any) -> Iterable[object]:
        if isinstance(value, type):
            self.classes |= dict.fromkeys(kind for kind in value.__mro__ if not is_library(kind.__module__))
            return ()
        if isinstance(value, (staticmethod, classmethod)):
            return (value.__func__,)
        if isinstance(value, property):
            return (value.fget,)
        parts = self._parts(value)
        if parts is not None:
            self.reached[id(value)] = value
        return parts or ()

    def _parts(self, value: Any) -> Iterable[object] | None:
        """What the value holds, or None if all copies of the model are to share it."""
        if (inner := unwrapped(value)) is not value:
            return (inner,)
        if isinstance(value, Tensor):
            self.tensors.append(value)
            return ()
        if isinstance(value, np.ndarray):
            self.arrays.append(value)
            return ()
        if isinstance(value, nn.Module):
            return self._module_parts(value)
        if isinstance(value, types.MethodType):
            return value.__self__, value.__func__
        if isinstance(value, types.BuiltinMethodType) and isinstance(value.__self__, Tensor):
            return (value.__self__,)
        if isinstance(value, functools.partial):
            return value.func, *value.args, *value.keywords.values()
        if isinstance(value, types.FunctionType):
            return self._function_parts(value)
        if isinstance(value, dict) and id(value) in self._skipped:
            return self._add_namespace("", value, None)
        if isinstance(value, (list, tuple, dict, set, deque)):
            self.containers += [value] * (not isinstance(value, tuple))
            return (value.values() if isinstance(value, dict) else value) if is_container(value) else ()
        if isinstance(value, (types.ModuleType, PrivateModule)):
            return self._globals(value, vars(value), self.names)
        if isinstance(value, torch.jit.ScriptFunction):
            return ()
        if isinstance(value, torch._C.ScriptMethod):
            return self._script_parts(value.owner)
        if isinstance(value, CppModule):
            return self._script_parts(value)
        if _is_record(value):
            attributes = getattr(value, "__dict__", {})
            self._add_namespace(f"{type(value).__name__}.", attributes, self.names)
            return type(value), *(item for name, item in fields_of(value).items() if name not in attributes)
        return None

    def _add_namespace(self, label: str, attributes: dict[str, Any], names: set[str] | None) -> tuple[()]:
        skipped = self._skipped.get(id(attributes), ())
        self.namespaces[id(attributes)] = Namespace(label, attributes, names, skipped)
        return ()

    def _module_parts(self, module: nn.Module) -> Iterable[object]:
        self.modules.append(module)
        self._packages.add(_package(type(module).__module__))
        self._add_namespace(f"{type(module).__name__}.", vars(module), None)
        if isinstance(module._modules, OrderedModuleDict):  # a scripted module's
            self.containers.append(module._modules._python_modules)
        return type(module), *(module.children() if isinstance(module, torch.jit.ScriptModule) else ())

    def _script_parts(self, module: CppModule) -> Iterable[object]:
        if hash(module) in self.scripted:
            return ()
        state = self.scripted[hash(module)] = ScriptState(module)
        for name in self._skipped.get(hash(module), ()):
            del state.values[name]
        return [leaf for leaf in contents(state.values) if isinstance(leaf, (Tensor, CppModule))]

    def _globals(self, owner: object, attributes: dict[str, Any], names: Iterable[str]) -> tuple[()] | None:
        if not self.is_users(attributes):
            self._put_off += [owner] * (not is_library(attributes.get("__name__")))
            return None
        namespace = self.namespaces.setdefault(
            id(attributes), Namespace("", attributes, set(), self._skipped_variables)
        )
        if names is self.names:  # a Python module, of which any code may name anything
            namespace.names = self.names
        elif namespace.names is not None:
            namespace.names.update(names)
        return ()

    def _function_parts(self, function: types.FunctionType) -> Iterable[object] | None:
        names = names_in(function.__code__)
        self.names |= names
        is_decorator = hasattr(function, "__wrapped__") and not is_library(function.__module__)
        if self._globals(function, function.__globals__, names) is None and not is_decorator:
            return None
        parts = [*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()]
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            if name not in self._skipped_variables:
                self.cells[id(cell)] = name, cell
                parts += contents_of(cell)
        return parts

    def leaves(self) -> Iterator[tuple[tuple[int, str], Any]]:
        """Every value as it is now, with its place."""
        for key, namespace in self.namespaces.items():
            for name, value in namespace.read().items():
                for path, leaf in leaves(value, namespace.label + name):
                    yield (key, path), leaf
        for key, state in self.scripted.items():
            for name in state.values:
                for path, leaf in leaves(state.read(name), f"{state.name}.{name}", objects=True):
                    if not isinstance(leaf, (torch._C.ScriptObject, Unreadable)):  # new at each read
                        yield (key, path), leaf
        for key, (name, cell) in self.cells.items():
            for value in contents_of(cell):
                for path, leaf in leaves(value, name):
                    yield (key, path), leaf


def contents_of(cell: types.CellType) -> list[Any]:
    try:
        return [cell.cell_contents]
    except ValueError:
        return []
