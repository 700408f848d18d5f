"""The Python state that a model's code can reach, and private copies of it.

The user's code runs only inside `World.entered`, with copies of its weights and attributes swapped in.
So the model is left as it was found, later training does not leak in, and rows do not share state on `self`.
"""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import functools
import os
import threading
import types
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._nests import is_container, is_library, leaves, map_nest

Contents = list[dict[str, Any]]
_lock = threading.RLock()  # one for the process: two runtimes may share a module
_MODULE_MACHINERY = frozenset(vars(nn.Module())) - {"training", "_parameters", "_buffers", "_modules"}
_CALLED_UNNAMED = {"forward", "__call__", "__getattr__", "__getitem__"}


def _new_lock() -> None:
    global _lock
    _lock = threading.RLock()


os.register_at_fork(after_in_child=_new_lock)


def _names_in(code: types.CodeType) -> set[str]:
    nested = (_names_in(const) for const in code.co_consts if isinstance(const, types.CodeType))
    texts = (const for const in code.co_consts if isinstance(const, str))  # for getattr
    return set(code.co_names).union(texts, *nested)


@dataclasses.dataclass
class _Space:
    """A closure's cell, a module's attributes, or the listed names of any other namespace."""

    label: str
    holder: Any
    names: set[str] | None = None

    def read(self) -> dict[str, Any]:
        if isinstance(self.holder, types.CellType):
            with contextlib.suppress(ValueError):
                return {"": self.holder.cell_contents}
            return {}
        if self.names is None:
            return {name: value for name, value in self.holder.items() if name not in _MODULE_MACHINERY}
        return {name: self.holder[name] for name in sorted(self.names & self.holder.keys())}

    def write(self, contents: dict[str, Any]) -> None:
        if isinstance(self.holder, types.CellType):
            if contents:
                self.holder.cell_contents = contents[""]
            return
        for name in self.read().keys() - contents.keys():
            del self.holder[name]
        self.holder.update(contents)


class _Survey:
    """Walks from functions to all that they name, and no further: other threads may use the rest."""

    def __init__(self, roots: Iterable[object]) -> None:
        self.spaces: dict[int, _Space] = {}
        self.modules: list[nn.Module] = []
        self.globals: dict[int, dict[str, Any]] = {}
        self._names = set(_CALLED_UNNAMED)
        self._classes: list[type] = []
        self._seen: dict[int, object] = {}
        pending = list(roots)
        while pending:
            while pending:
                value = pending.pop()
                if id(value) not in self._seen:
                    self._seen[id(value)] = value
                    pending.extend(self._visit(value))
            # Newly seen code may name further attributes of objects that were seen before.
            named = [value for space in self.spaces.values() for value in space.read().values()]
            named += [
                value for kind in self._classes for name, value in vars(kind).items() if name in self._names
            ]
            pending = [value for value in named if id(value) not in self._seen]

    def _visit(self, value: Any) -> Iterable[object]:
        if isinstance(value, types.MethodType):
            return value.__self__, value.__func__
        if isinstance(value, functools.partial):
            return value.func, *value.args, *value.keywords.values()
        if isinstance(value, (staticmethod, classmethod)):
            return (value.__func__,)
        if isinstance(value, property):
            return (value.fget,)
        if isinstance(value, types.FunctionType):
            return self._visit_function(value)
        if is_container(value):
            return value.values() if isinstance(value, dict) else value
        if isinstance(value, type):
            self._classes += [kind for kind in value.__mro__ if not is_library(kind.__module__)]
            return ()
        if isinstance(value, nn.Module):
            self.modules.append(value)
            if isinstance(value, torch.jit.ScriptModule):
                return value.children()
            self.spaces[id(value)] = _Space(f"{type(value).__name__}.", vars(value))
            return type(value), *value.children()
        is_users = isinstance(value, types.SimpleNamespace) or not is_library(type(value).__module__)
        if is_users and isinstance(getattr(value, "__dict__", None), dict) and not isinstance(value, Tensor):
            self.spaces[id(value)] = _Space(f"{type(value).__name__}.", vars(value), self._names)
            return (type(value),)
        return ()

    def _visit_function(self, function: types.FunctionType) -> Iterable[object]:
        namespace = function.__globals__
        if is_library(namespace.get("__name__")):
            return (getattr(function, "__wrapped__", None),)
        names = _names_in(function.__code__)
        self._names |= names
        self.globals[id(namespace)] = namespace
        space = self.spaces.setdefault(id(namespace), _Space("", namespace, set()))
        space.names = (space.names or set()) | names
        for name, cell in zip(function.__code__.co_freevars, function.__closure__ or ()):
            self.spaces[id(cell)] = _Space(name, cell)
        return *(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()


def _copier(parameters: bool) -> Callable[[Any], Any]:
    storages: dict[Any, Any] = {}  # deepcopy's memo, through which views of one buffer stay views of one

    def copied(value: Any) -> Any:
        if isinstance(value, nn.Parameter):
            return nn.Parameter(value.detach().clone(), requires_grad=False) if parameters else value
        if isinstance(value, Tensor):
            return copy.deepcopy(value.detach(), storages)
        return value.copy() if isinstance(value, np.ndarray) else value

    return copied


class World:
    def __init__(self, *roots: object) -> None:
        with _lock, torch.inference_mode(False):
            survey = _Survey(roots)
            self._spaces, self.modules = list(survey.spaces.values()), survey.modules
            self.globals = list(survey.globals.values())
            self._frozen: Contents = map_nest(self._read(), _copier(parameters=True), {})
        for space, contents in zip(self._spaces, self._frozen):
            if space.names is None and "training" in contents:
                contents["training"] = False
        self._scripted = [m for m in self.modules if isinstance(m, torch.jit.ScriptModule)]

    def _read(self) -> Contents:
        return [space.read() for space in self._spaces]

    def _write(self, contents: Contents) -> None:
        for space, values in zip(self._spaces, contents):
            space.write(values)

    def fresh(self) -> Contents:
        """The state as it was when the world was made. Weights are shared between such copies."""
        return self.fork(self._frozen, None)[0]

    def fork(self, contents: Contents, state: Any) -> tuple[Contents, Any]:
        memo: dict[int, Any] = {}
        change = _copier(parameters=False)
        with torch.inference_mode(False):
            return [map_nest(values, change, memo) for values in contents], map_nest(
                state, change, memo, True
            )

    def nudged(self) -> Contents:
        """With each weight moved by about one rounding error."""
        generator = torch.Generator().manual_seed(0)

        def nudge(value: Any) -> Any:
            if not (isinstance(value, nn.Parameter) and value.is_floating_point()):
                return value
            noise = torch.randn(value.shape, generator=generator, device="cpu") * torch.finfo(value.dtype).eps
            return nn.Parameter(value + value * noise.to(value), requires_grad=False)

        return map_nest(self.fresh(), nudge, {})

    def leaves(self, contents: Contents | None = None) -> Iterator[tuple[tuple[int, str], Any]]:
        """Every value with its place; by default as they are right now."""
        for index, (space, values) in enumerate(zip(self._spaces, contents or self._read())):
            for name, value in values.items():
                for path, leaf in leaves(value, space.label + name):
                    yield (index, path), leaf

    @property
    def weights(self) -> list[Tensor]:
        return [leaf for _, leaf in self.leaves(self._frozen) if isinstance(leaf, Tensor)]

    @contextlib.contextmanager
    def entered(self, contents: Contents) -> Iterator[None]:
        """Swaps `contents` in, and afterwards updates it with what the code has changed."""
        with _lock, torch.inference_mode(False), torch.no_grad(), torch.autocast("cpu", enabled=False):
            users, flags = self._read(), [module.training for module in self._scripted]
            try:
                self._write(contents)
                for module in self._scripted:
                    module.training = False
                yield
            finally:
                contents[:] = self._read()
                self._write(users)
                for module, flag in zip(self._scripted, flags):
                    module.training = flag
