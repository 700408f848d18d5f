"""Arguments that a call changes in place. They are further results, which are written back."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from torch import Tensor

from .._capture.arguments import to_array, unwatched
from .._capture.python.arrays import TracedArray
from .._capture.trace import Unsupported
from .._nests import fields_of, is_record

Key: TypeAlias = int | str  # an argument's position or name


def _items(value: Any) -> list[Any]:
    if isinstance(value, dict):
        return [*value, *value.values()]
    return list(value) if isinstance(value, (list, tuple)) else [*fields_of(value).values()]


class _Seen:
    """A value as it was before the call."""

    def __init__(self, value: Any, shared: Sequence[Any]) -> None:
        self._value = value.tensor if isinstance(value, TracedArray) else value
        is_nest = isinstance(value, (list, tuple, dict)) or is_record(value)
        is_own = is_nest and not any(value is each for each in shared)
        self._items = _items(value) if is_own else None
        self.parts = [_Seen(item, shared) for item in self._items or ()]
        self._contents = self._contents_now()

    def _contents_now(self) -> Any:
        if isinstance(self._value, Tensor):  # a write through `.data` leaves the version as it is
            return self._value._version, self._value.shape, to_array(self._value).tobytes()
        return self._value.tobytes() if isinstance(self._value, np.ndarray) else None

    def has_changed(self) -> bool:
        if self._items is None:
            return self._contents != self._contents_now()
        items = _items(self._value)
        return len(items) != len(self._items) or not all(map(operator.is_, items, self._items))

    def has_changed_within(self) -> bool:
        return any(part.has_changed() or part.has_changed_within() for part in self.parts)


class Changes:
    def __init__(self, args: Sequence[Any], kwargs: dict[str, Any], shared: Sequence[Any]) -> None:
        """`shared` are the objects that count as part of the model."""
        self._arguments: dict[Key, Any] = {**dict(enumerate(args)), **kwargs}  # type: ignore[dict-item]
        with unwatched():
            self._seen = {key: _Seen(value, shared) for key, value in self._arguments.items()}

    def has_changed(self, key: Key) -> bool:
        with unwatched():
            return self._seen[key].has_changed() or self._seen[key].has_changed_within()

    def found(self) -> dict[Key, Any]:
        with unwatched():
            changed = {key: self._arguments[key] for key, seen in self._seen.items() if seen.has_changed()}
            is_deep = any(seen.has_changed_within() for seen in self._seen.values())
        if is_deep or not all(isinstance(x, (Tensor, np.ndarray, list, dict)) for x in changed.values()):
            raise Unsupported("it changes something inside an argument")
        return changed


def write_back(changed: dict[Key, Any], args: Sequence[Any], kwargs: dict[str, Any]) -> None:
    for key, new in changed.items():
        old = args[key] if isinstance(key, int) else kwargs[key]
        if isinstance(old, Tensor):
            old.copy_(new)
        elif isinstance(old, dict):
            old.clear()
            old.update(new)
        else:
            old[:] = new
