"""Walks and copies the containers in which models keep their tensors."""

from __future__ import annotations

import copy
import enum
import functools
import sys
import types
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

_LIBRARIES = {*sys.stdlib_module_names, "torch", "numpy", "bigru_rt"} - {"__main__", "test"}
_LARGEST_CONTAINER = 4096  # beyond this it is a vocabulary, not state


def is_library(module_name: object) -> bool:
    return str(module_name).partition(".")[0] in _LIBRARIES


def is_container(value: object) -> bool:
    return isinstance(value, (list, tuple, dict, set, deque)) and len(value) <= _LARGEST_CONTAINER


def map_nest(value: Any, change: Callable[[Any], Any], memo: dict[int, Any], objects: bool = False) -> Any:
    """A copy of a nest of containers, with each leaf changed. With `objects`, plain objects count too."""
    if id(value) in memo:
        return memo[id(value)]
    inner = functools.partial(map_nest, change=change, memo=memo, objects=objects)
    if type(value).__name__ == "Size":
        result = value
    elif is_container(value) and isinstance(value, tuple):
        items = [inner(item) for item in value]
        result = value._make(items) if hasattr(value, "_make") else type(value)(items)
    elif is_container(value):
        result = memo[id(value)] = copy.copy(value)
        if not isinstance(value, set):
            for key in list(value) if isinstance(value, dict) else range(len(value)):
                result[key] = inner(value[key])
    elif objects and is_record(value):
        result = memo[id(value)] = copy.copy(value)
        for name, item in fields_of(value).items():
            object.__setattr__(result, name, inner(item))
    else:
        result = change(value)
    memo[id(value)] = result
    return result


def is_record(value: object) -> bool:
    """Whether it is an object of the user's that only holds values."""
    is_users = isinstance(value, types.SimpleNamespace) or not is_library(type(value).__module__)
    is_plain = (
        not callable(value)
        and not hasattr(value, "__array__")
        and not isinstance(value, (enum.Enum, int, float, str))
    )
    return is_users and is_plain and (hasattr(value, "__dict__") or hasattr(value, "__slots__"))


def fields_of(record: Any) -> dict[str, Any]:
    members = (item for kind in reversed(type(record).__mro__) for item in vars(kind).items())
    slots = (name for name, member in members if isinstance(member, types.MemberDescriptorType))
    held = {name: getattr(record, name) for name in slots if name != "__dict__" and hasattr(record, name)}
    return held | getattr(record, "__dict__", {})


def leaves(value: Any, path: str, objects: bool = False, depth: int = 8) -> Iterator[tuple[str, Any]]:
    if depth and is_container(value) and not isinstance(value, set):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from leaves(item, f"{path}[{key!r}]", objects, depth - 1)
    elif depth and objects and is_record(value):
        for name, item in fields_of(value).items():
            yield from leaves(item, f"{path}.{name}", objects, depth - 1)
    else:
        yield path, value
