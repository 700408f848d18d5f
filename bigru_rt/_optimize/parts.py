"""Runs a function on the user's own objects, with a faster form of each loop, module and method in it."""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._capture.sandbox.survey import contents_of, unwrapped
from .._nests import is_library, is_record
from .outlining import LOOPS, Loop, Outline, outline
from .proxies import Proxy, ProxyGlobals, target_of

_WORTH_A_CALL = (
    nn.RNNBase,
    nn.RNNCellBase,
    nn.MultiheadAttention,
    torch.jit.ScriptModule,
)  # of the modules without children
_PLAIN = {Tensor, int, float, str, bool, type(None), list, tuple, dict, types.ModuleType}
_MOST_OBJECTS = 256  # a function may make new ones at every call


def _is_users(function: Any) -> bool:
    return isinstance(function, types.FunctionType) and not is_library(function.__module__)


def _has_users_forward(module: nn.Module) -> bool:
    return not isinstance(module, torch.jit.ScriptModule) and _is_users(type(module).forward)


def _holds_work(value: Any) -> bool:
    if isinstance(value, nn.Module):
        return isinstance(value, _WORTH_A_CALL) or bool(len(value._modules)) or _has_users_forward(value)
    if isinstance(value, types.FunctionType):
        return _is_users(value) and "-packages" not in value.__code__.co_filename
    return is_record(value) and any(isinstance(x, nn.Module) for x in getattr(value, "__dict__", {}).values())


class _Globals(NamedTuple):
    read: frozenset[str]
    assigned: frozenset[str]  # the variables of enclosing functions too


@functools.lru_cache(maxsize=1024)
def _globals_of(code: types.CodeType) -> _Globals:
    instructions = list(dis.get_instructions(code))
    nested = [_globals_of(const) for const in code.co_consts if isinstance(const, types.CodeType)]
    read = (each.argval for each in instructions if each.opname == "LOAD_GLOBAL")
    assigned = (
        x.argval for x in instructions if x.opname in ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF")
    )
    return _Globals(
        frozenset(read).union(*(each.read for each in nested)),
        frozenset(assigned).union(*(each.assigned for each in nested)) - set(code.co_cellvars),
    )


def _with_code(
    function: types.FunctionType, code: types.CodeType, namespace: dict[str, Any], cells: dict[str, Any]
) -> types.FunctionType:
    return types.FunctionType(
        code, namespace, function.__name__, None, tuple(cells[name] for name in code.co_freevars)
    )


class Parts:
    def __init__(self, optimize: Callable[[Any, Parts], Callable[..., Any]]) -> None:
        self._optimize = optimize
        self.found: dict[Hashable, Any] = {}  # the faster form of each part
        self.loops: dict[types.FunctionType, Loop] = {}  # the parts that were loops
        self._proxies: dict[int, Proxy] = {}
        self._outlined: dict[types.FunctionType, tuple[types.CodeType, list[Callable[..., Any]]]] = {}

    def wrapped(self, value: Any) -> Any:
        kind = type(value)
        if kind in _PLAIN:
            return value
        if (proxy := self._proxies.get(id(value))) is not None:
            return proxy
        if kind is types.MethodType and id(value.__self__) in self._proxies and _is_users(value.__func__):
            return functools.partial(self.call, value)
        if kind is Proxy or unwrapped(value) is not value or not _holds_work(value):
            return value
        if len(self._proxies) >= _MOST_OBJECTS:
            return value
        return self._proxies.setdefault(id(value), Proxy(value, self))

    def call(self, part: Any, /, *args: Any, **kwargs: Any) -> Any:
        key = (id(part.__self__), part.__func__) if type(part) is types.MethodType else id(part)
        faster = self.found.get(key) or self.found.setdefault(key, self._optimize(part, self))
        return faster(*map(target_of, args), **{name: target_of(value) for name, value in kwargs.items()})

    def _call_loop(
        self, function: types.FunctionType, reads: tuple[str, ...], variables: dict[str, Any]
    ) -> Any:
        return self.call(function, **{name: variables[name] for name in reads if name in variables})

    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the function itself, with its parts replaced."""
        if isinstance(function, functools.partial):
            return self.run(function.func, *function.args, *args, **{**function.keywords, **kwargs})
        if isinstance(function, nn.Module) and not (function._forward_hooks or function._forward_pre_hooks):
            is_open = _has_users_forward(function) or isinstance(function, nn.Sequential)
            if is_open and type(function).__call__ is nn.Module.__call__:
                function = unwrapped(function.forward)
        elif _is_users(type(function).__call__) and not isinstance(function, nn.Module):
            function = function.__call__
        if isinstance(function, types.MethodType) and isinstance(function.__func__, types.FunctionType):
            function, args = function.__func__, (function.__self__, *args)
        # These would see through a proxy.
        if not isinstance(function, types.FunctionType) or _globals_of(function.__code__).read & {
            "type",
            "id",
        }:
            return function(*map(target_of, args), **kwargs)
        named = {name: self.wrapped(value) for name, value in kwargs.items()}
        return target_of(self._rebound(function)(*map(self.wrapped, args), **named))

    def _outline(self, function: types.FunctionType) -> tuple[types.CodeType, list[Callable[..., Any]]]:
        """The function's code without its loops, and what it calls in their place."""
        code, found = function.__code__, Outline(function.__code__, [])
        if function in self.loops:
            found = self.loops[function].inner or found
        elif _is_users(function):
            found = outline(code, code.co_filename) or found
        cells, calls = dict(zip(code.co_freevars, function.__closure__ or ())), list[Callable[..., Any]]()
        for loop in found.loops:
            part = _with_code(function, loop.code, function.__globals__, cells)
            part.__qualname__, self.loops[part] = loop.label, loop
            calls.append(functools.partial(self._call_loop, part, loop.reads))
        return found.code, calls

    def _rebound(self, function: types.FunctionType) -> types.FunctionType:
        """The function with its loops moved out, and with proxies in its closure and its globals."""
        code, loops = self._outlined.get(function) or self._outlined.setdefault(
            function, self._outline(function)
        )
        names, namespace = _globals_of(code), function.__globals__
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        for name in cells.keys() - names.assigned:
            for value in contents_of(cells[name]):
                is_decorated = value is getattr(function, "__wrapped__", cells)
                new = functools.partial(self.run, value) if is_decorated else self.wrapped(value)
                cells[name] = cells[name] if new is value else types.CellType(new)
        named = (namespace[name] for name in names.read & namespace.keys())
        if names.assigned <= cells.keys() and any(self.wrapped(value) is not value for value in named):
            namespace = ProxyGlobals(namespace, self)
        result = _with_code(function, code, namespace, cells)
        result.__defaults__ = function.__defaults__
        result.__kwdefaults__ = {**(function.__kwdefaults__ or {}), LOOPS: loops}
        return result
