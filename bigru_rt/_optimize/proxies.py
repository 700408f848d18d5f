"""What a function sees in place of the user's objects, so that its calls of them can be sent elsewhere.

A proxy passes reads and writes on. So the function's effects happen, and the model is untouched.
"""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Protocol


class Caller(Protocol):
    def wrapped(self, value: Any) -> Any: ...

    def call(self, part: Any, /, *args: Any, **kwargs: Any) -> Any: ...


def target_of(value: Any) -> Any:
    return object.__getattribute__(value, "target") if type(value) is Proxy else value


def _caller(proxy: Proxy) -> Caller:
    return object.__getattribute__(proxy, "caller")


class Proxy:
    __slots__ = ("caller", "target")

    def __init__(self, target: Any, caller: Caller) -> None:
        object.__setattr__(self, "target", target)
        object.__setattr__(self, "caller", caller)

    def __getattribute__(self, name: str) -> Any:
        return _caller(self).wrapped(getattr(target_of(self), name))

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(target_of(self), name, target_of(value))

    def __delattr__(self, name: str) -> None:
        delattr(target_of(self), name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return _caller(self).call(target_of(self), *args, **kwargs)

    def __getitem__(self, key: Any) -> Any:
        return _caller(self).wrapped(target_of(self)[key])

    def __setitem__(self, key: Any, value: Any) -> None:
        target_of(self)[key] = target_of(value)

    def __iter__(self) -> Iterator[Any]:
        return map(_caller(self).wrapped, target_of(self))

    def __len__(self) -> int:
        return len(target_of(self))

    def __bool__(self) -> bool:
        return bool(target_of(self))

    def __contains__(self, item: Any) -> bool:
        return target_of(item) in target_of(self)

    def __eq__(self, other: object) -> bool:
        return target_of(self) == target_of(other)

    def __hash__(self) -> int:
        return hash(target_of(self))

    def __repr__(self) -> str:
        return repr(target_of(self))


class ProxyGlobals(dict[str, Any]):
    def __init__(self, namespace: dict[str, Any], caller: Caller) -> None:
        super().__init__({name: value for name, value in namespace.items() if name.startswith("__")})
        self._namespace, self._caller = namespace, caller

    def __missing__(self, name: str) -> Any:
        return self._caller.wrapped(self._namespace[name])
