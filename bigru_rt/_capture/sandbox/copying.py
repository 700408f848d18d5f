"""Copies a model together with its code's closures and globals, so that running the copy changes nothing."""

from __future__ import annotations

import builtins
import copy
import functools
import sys
import types
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ..._nests import fields_of, is_container, map_nest
from . import nested_path
from .scripted import CppModule, ScriptState, rebind
from .survey import PrivateModule, Survey, contents_of, unwrapped

Function = types.FunctionType
_MODULE_FACTS = ("__name__", "__package__", "__spec__", "__file__", "__builtins__")


class _Super:
    """`super`, but with the copies of the base classes' functions."""

    def __init__(self, methods: dict[Function, Function], *arguments: Any) -> None:
        if not arguments:
            frame = sys._getframe(1)
            arguments = frame.f_locals["__class__"], frame.f_locals[frame.f_code.co_varnames[0]]
        self.found = methods, builtins.super(*arguments)

    def __getattribute__(self, name: str) -> Any:
        methods, parent = object.__getattribute__(self, "found")
        member = getattr(parent, name)
        if isinstance(member, types.MethodType) and member.__func__ in methods:
            return types.MethodType(methods[member.__func__], member.__self__)
        return member


class Copier:
    """Copies what a survey reached. Subclasses change how some of it is copied."""

    def __init__(self, survey: Survey, methods: dict[Function, Function]) -> None:
        self._survey = survey
        self._copies: dict[int, Any] = {}
        self._storages: dict[Any, Any] = {}  # deepcopy's memo: views of one buffer stay views of one
        self._script_modules: dict[int, Any] = {}  # by the hash of the original
        self.methods: dict[Function, Function] = {}  # the copy of each function of the user's classes
        self.originals: dict[Function, Function] = {}  # of each copied function
        self._source_methods = methods

    def roots(self, functions: tuple[Any, ...]) -> tuple[Any, ...]:
        self.methods.update({key: self.copy(function) for key, function in self._source_methods.items()})
        return tuple(map(self.copy, functions))

    def copy(self, value: Any) -> Any:
        if id(value) in self._copies:
            return self._copies[id(value)]
        if isinstance(value, weakref.ref) and id(value()) in self._survey.reached:  # as nn.GRU holds weights
            return weakref.ref(self.copy(value()))
        if id(value) not in self._survey.reached:
            return value
        return self._copies.setdefault(id(value), self._made(value))

    def parameter(self, value: nn.Parameter) -> nn.Parameter:
        return value

    def script_function(self, function: Any) -> Any:
        return function

    def script_module(self, state: ScriptState) -> Any:
        return state.copied(self.script_attribute)

    def script_wrapper(self, wrapper: torch.jit.ScriptModule, original: torch.jit.ScriptModule) -> None:
        rebind(wrapper, {name: self.copy(child) for name, child in original._modules.items()})

    def script_attribute(self, value: Any) -> Any:
        def copied(leaf: Any) -> Any:
            return self._script_module(leaf) if isinstance(leaf, CppModule) else self.copy(leaf)

        return map_nest(value, copied, {}, objects=True)

    def table(self, value: Any) -> Any:
        """A container that is too large to be state, such as a vocabulary."""
        return value

    def new_globals(self) -> dict[str, Any]:
        return {}

    def finish(self, instance: Any) -> None:
        """Called with each copied object, once it has its attributes."""

    def _made(self, value: Any) -> Any:
        if (inner := unwrapped(value)) is not value:
            return self.copy(inner)
        if isinstance(value, nn.Parameter):
            return self.parameter(value)
        if isinstance(value, Tensor):
            return copy.deepcopy(value.detach(), self._storages)
        if isinstance(value, np.ndarray):
            return value.copy()
        if isinstance(value, torch.jit.ScriptFunction):
            return self.script_function(value)
        if isinstance(value, torch._C.ScriptMethod):
            return self._script_module(value.owner)._get_method(value.name)
        if isinstance(value, CppModule):
            return self._script_module(value)
        if isinstance(value, types.MethodType):
            return types.MethodType(self.copy(value.__func__), self.copy(value.__self__))
        if isinstance(value, types.BuiltinMethodType):
            return getattr(self.copy(value.__self__), value.__name__)
        if isinstance(value, functools.partial):
            keywords = {name: self.copy(item) for name, item in value.keywords.items()}
            return functools.partial(self.copy(value.func), *map(self.copy, value.args), **keywords)
        if isinstance(value, Function):
            return self._function(value)
        if isinstance(value, (list, tuple, dict, set, deque)):
            return self.container(value) if is_container(value) else self.table(value)
        if isinstance(value, (types.ModuleType, PrivateModule)):
            return PrivateModule(getattr(value, "_original", value), self._globals(vars(value)))
        return self._instance(value)

    def container(self, value: Any) -> Any:
        if isinstance(value, tuple):
            items = [self.copy(item) for item in value]
            if all(new is old for new, old in zip(items, value)):
                return value
            return value._make(items) if hasattr(value, "_make") else type(value)(items)
        is_plain = type(value) in (dict, OrderedDict, list)  # their own method is quicker
        result = self._copies[id(value)] = value.copy() if is_plain else copy.copy(value)
        if isinstance(value, dict):
            result.clear()
            for key, item in value.items():
                result[self.copy(key)] = self.copy(item)
        elif isinstance(value, set):
            result.clear()
            result.update(map(self.copy, value))
        else:
            for index, item in enumerate(value):
                result[index] = self.copy(item)
        return result

    def _instance(self, value: Any) -> Any:
        kind: Any = type(value)
        result = self._copies[id(value)] = kind.__new__(kind)
        attributes = getattr(value, "__dict__", {})
        is_module = isinstance(value, nn.Module)
        for name, item in (attributes if is_module else fields_of(value)).items():
            is_named = is_module or name in self._survey.names or name not in attributes
            new = self.copy(item) if is_named else item
            if name in attributes:
                vars(result)[name] = new
            else:
                object.__setattr__(result, name, new)
        if is_module:
            vars(result).pop("_compiled_call_impl", None)
        if isinstance(value, torch.jit.RecursiveScriptModule):
            self.script_wrapper(result, value)
        self.finish(result)
        return result

    def _script_module(self, module: CppModule) -> Any:
        """Python may hold many objects for one module."""
        if hash(module) not in self._script_modules:
            state = self._survey.scripted[hash(module)]
            for weight in map(state.values.get, state.parameters):  # once loaded, they are plain tensors
                if weight is not None and id(weight) not in self._copies:
                    self._copies[id(weight)] = self.parameter(weight)
            self._script_modules[hash(module)] = self.script_module(state)
        return self._script_modules[hash(module)]

    def _globals(self, namespace: dict[str, Any]) -> dict[str, Any]:
        surveyed = self._survey.namespaces.get(id(namespace))
        if surveyed is None or surveyed.names is None:
            return namespace
        if id(namespace) not in self._copies:
            result = self._copies[id(namespace)] = self.new_globals()
            shared = namespace if surveyed.names & {"globals", "eval"} else _MODULE_FACTS
            result.update({name: namespace[name] for name in shared if name in namespace})
            result.update({name: self.copy(value) for name, value in surveyed.read().items()})
            if "super" in surveyed.names:
                result["super"] = functools.partial(_Super, self.methods)
        return self._copies[id(namespace)]

    def _function(self, function: Function) -> Function:
        namespace = self._globals(function.__globals__)
        if id(function) in self._copies:  # its globals name it
            return self._copies[id(function)]
        cells = function.__closure__ or ()
        unfilled = [cell for cell in cells if id(cell) not in self._copies]
        self._copies.update({id(cell): types.CellType() for cell in unfilled})
        closure = tuple(self._copies[id(cell)] for cell in cells)
        result = self._copies[id(function)] = Function(function.__code__, namespace, closure=closure)
        self.originals[result] = function
        result.__name__, result.__qualname__ = function.__name__, function.__qualname__
        result.__module__ = function.__module__
        vars(result).update({name: self.copy(item) for name, item in vars(function).items()})
        result.__defaults__ = tuple(map(self.copy, function.__defaults__ or ())) or None
        result.__kwdefaults__ = {k: self.copy(item) for k, item in (function.__kwdefaults__ or {}).items()}
        for cell in unfilled:
            for item in contents_of(cell):
                self._copies[id(cell)].cell_contents = self.copy(item)
        return result


class FirstCopier(Copier):
    """Copies the user's own model, weights and all."""

    def __init__(self, survey: Survey) -> None:
        super().__init__(survey, {function: function for function in survey.class_functions})
        self._instances: list[Any] = []

    def roots(self, functions: tuple[Any, ...]) -> tuple[Any, ...]:
        copies = super().roots(functions)
        for instance in self._instances:
            self._lend_methods(instance)
            if isinstance(instance, nn.RNNBase):  # or cuDNN would gather its weights on every call, and warn
                instance.flatten_parameters()
        return tuple(map(self._callable, copies))

    def _callable(self, root: Any) -> Any:
        """Python looks `__call__` up on the class, where it would miss the copy."""
        function = self.methods.get(self._survey.methods_of(type(root)).get("__call__", object))
        return root if function is None or isinstance(root, nn.Module) else types.MethodType(function, root)

    def parameter(self, value: nn.Parameter) -> nn.Parameter:
        return nn.Parameter(value.detach().clone(), requires_grad=False)

    def table(self, value: Any) -> Any:
        return copy.copy(value)

    def finish(self, instance: Any) -> None:
        self._instances += [instance] * hasattr(instance, "__dict__")

    def _lend_methods(self, instance: Any) -> None:
        """The class stays the user's, so the copies of its functions go on the instance."""
        if getattr(type(instance), "forward", None) is nn.TransformerEncoder.forward:
            vars(instance).setdefault("forward", types.MethodType(nested_path.forward, instance))
        for name, member in self._survey.methods_of(type(instance)).items():
            if isinstance(scripted := getattr(member, "__func__", member), torch.jit.ScriptFunction):
                vars(instance).setdefault(name, scripted)
            function = self.methods.get(getattr(member, "__func__", member)) if _is_method(member) else None
            if function is None or name in vars(instance) or name.endswith("__"):
                continue
            function.__name__ = name  # by which a bound method is pickled
            is_static = isinstance(member, staticmethod)
            owner = type(instance) if isinstance(member, classmethod) else instance
            vars(instance)[name] = function if is_static else types.MethodType(function, owner)


def _is_method(member: object) -> bool:
    return isinstance(member, (Function, staticmethod, classmethod))


class ReweightingCopier(Copier):
    def __init__(
        self, survey: Survey, methods: dict[Function, Function], change: Callable[[Tensor], Tensor]
    ) -> None:
        super().__init__(survey, methods)
        self._change = change

    def parameter(self, value: nn.Parameter) -> nn.Parameter:
        return nn.Parameter(self._change(value), requires_grad=False)
