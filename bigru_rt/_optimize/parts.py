"""Runs a function on the user's own objects, with a faster form of each module and method that it calls.

The function sees proxies, which pass reads and writes on. So its effects happen, and the model is untouched.
"""

from __future__ import annotations

import dis
import functools
import types
from collections.abc import Callable, Hashable, Iterator
from typing import Any

from torch import nn

from .._capture.sandbox.survey import contents_of, names_in, unwrapped
from .._nests import is_library, is_record

_WORTH_A_CALL = (nn.RNNBase, nn.RNNCellBase, nn.MultiheadAttention)  # of the modules without children


def _is_users(function: Any) -> bool:
    return isinstance(function, types.FunctionType) and not is_library(function.__module__)


def _holds_work(value: Any) -> bool:
    if isinstance(value, nn.Module):
        return isinstance(value, _WORTH_A_CALL) or bool(len(value._modules)) or _is_users(type(value).forward)
    return is_record(value) and any(isinstance(x, nn.Module) for x in getattr(value, "__dict__", {}).values())


@functools.lru_cache(maxsize=1024)
def _assigned_outside(code: types.CodeType) -> frozenset[str]:
    """The globals and the variables of enclosing functions that the code assigns."""
    writes = ("STORE_GLOBAL", "DELETE_GLOBAL", "STORE_DEREF")
    own = (each.argval for each in dis.get_instructions(code) if each.opname in writes)
    nested = (_assigned_outside(const) for const in code.co_consts if isinstance(const, types.CodeType))
    return frozenset(own).union(*nested) - set(code.co_cellvars)


def _target(value: Any) -> Any:
    return object.__getattribute__(value, "target") if type(value) is _Proxy else value


class _Proxy:
    __slots__ = ("parts", "target")

    def __init__(self, target: Any, parts: Parts) -> None:
        object.__setattr__(self, "target", target)
        object.__setattr__(self, "parts", parts)

    def __getattribute__(self, name: str) -> Any:
        return _parts(self).wrapped(getattr(_target(self), name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(_target(self), name, _target(value))

    def __delattr__(self, name: str) -> None:
        delattr(_target(self), name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return _parts(self).call(_target(self), *args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return _parts(self).wrapped(_target(self)[key])

    def __iter__(self) -> Iterator[Any]:
        return map(_parts(self).wrapped, _target(self))

    def __len__(self) -> int:
        return len(_target(self))

    def __bool__(self) -> bool:
        return bool(_target(self))

    def __contains__(self, item: Any) -> bool:
        return _target(item) in _target(self)

    def __eq__(self, other: object) -> bool:
        return _target(self) == _target(other)

    def __hash__(self) -> int:
        return hash(_target(self))

    def __repr__(self) -> str:
        return repr(_target(self))


def _parts(proxy: _Proxy) -> Parts:
    return object.__getattribute__(proxy, "parts")


class _Globals(dict[str, Any]):
    def __init__(self, namespace: dict[str, Any], parts: Parts) -> None:
        super().__init__({name: value for name, value in namespace.items() if name.startswith("__")})
        self._namespace, self._parts = namespace, parts

    def __missing__(self, name: str) -> Any:
        return self._parts.wrapped(self._namespace[name])


class Parts:
    def __init__(self, optimize: Callable[[Any, Parts], Callable[..., Any]]) -> None:
        self._optimize = optimize
        self.found: dict[Hashable, Any] = {}  # the faster form of each module and method
        self._proxies: dict[int, _Proxy] = {}
        self._globals: dict[int, _Globals] = {}

    def wrapped(self, value: Any) -> Any:
        if (proxy := self._proxies.get(id(value))) is not None:
            return proxy
        if (
            type(value) is types.MethodType
            and id(value.__self__) in self._proxies
            and _is_users(value.__func__)
        ):
            return functools.partial(self.call, value)
        if type(value) is _Proxy or unwrapped(value) is not value or not _holds_work(value):
            return value
        return self._proxies.setdefault(id(value), _Proxy(value, self))

    def call(self, part: Any, /, *args: Any, **kwargs: Any) -> Any:
        key = (id(part.__self__), part.__func__) if type(part) is types.MethodType else id(part)
        faster = self.found.get(key) or self.found.setdefault(key, self._optimize(part, self))
        return faster(*map(_target, args), **{name: _target(value) for name, value in kwargs.items()})

    def run(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Calls the function itself, with its parts replaced."""
        if isinstance(function, functools.partial):
            return self.run(function.func, *function.args, *args, **{**function.keywords, **kwargs})
        if isinstance(function, nn.Module) and not (function._forward_hooks or function._forward_pre_hooks):
            is_open = _is_users(type(function).forward) or isinstance(function, nn.Sequential)
            function = (
                function.forward if is_open and type(function).__call__ is nn.Module.__call__ else function
            )
        if isinstance(function, types.MethodType) and isinstance(function.__func__, types.FunctionType):
            function, args = function.__func__, (function.__self__, *args)
        if not isinstance(function, types.FunctionType):
            return function(*map(_target, args), **kwargs)
        named = {name: self.wrapped(value) for name, value in kwargs.items()}
        return _target(self._rebound(function)(*map(self.wrapped, args), **named))

    def _rebound(self, function: types.FunctionType) -> types.FunctionType:
        """The function with proxies for the modules in its closure and its globals."""
        code, namespace = function.__code__, function.__globals__
        assigned, cells = _assigned_outside(code), list(function.__closure__ or ())
        for index, name in enumerate(code.co_freevars):
            for value in contents_of(cells[index]) if name not in assigned else ():
                is_decorated = value is getattr(function, "__wrapped__", cells)
                new = functools.partial(self.run, value) if is_decorated else self.wrapped(value)
                cells[index] = cells[index] if new is value else types.CellType(new)
        names_modules = any(_holds_work(namespace[name]) for name in names_in(code) & namespace.keys())
        if names_modules and assigned <= set(code.co_freevars):
            namespace = self._globals.setdefault(id(namespace), _Globals(namespace, self))
        result = types.FunctionType(code, namespace, function.__name__, function.__defaults__, tuple(cells))
        result.__kwdefaults__ = function.__kwdefaults__
        return result
