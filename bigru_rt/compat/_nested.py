"""Find and replace the values inside nested arguments."""

import copy
import dataclasses
import functools
from collections import UserDict
from collections.abc import Callable
from typing import Any

from torch import nn


def map_leaves(convert: Callable[[Any], Any], nest: Any) -> Any:
    """Apply `convert` to everything inside lists, tuples, dicts, dataclasses and partials.

    A container is copied only if something in it changes, and an object that occurs twice is converted
    once, so whatever was shared stays shared.
    """
    return _visit(convert, nest, {})


def leaves(nest: Any) -> list[Any]:
    found = []

    def collect(leaf: Any) -> Any:
        found.append(leaf)
        return leaf

    map_leaves(collect, nest)
    return found


def _visit(convert: Callable[[Any], Any], value: Any, seen: dict[int, tuple[Any, Any]]) -> Any:
    # `seen` holds each original beside its result, so that no other object can take its id.
    if id(value) not in seen:
        seen[id(value)] = value, value  # Ends the walk if a container holds itself.
        children = _children(value)
        if children is None:
            seen[id(value)] = value, convert(value)
        else:
            visited = {key: _visit(convert, child, seen) for key, child in children.items()}
            if any(visited[key] is not child for key, child in children.items()):
                seen[id(value)] = value, _rebuild(value, visited)
    return seen[id(value)][1]


def _children(value: Any) -> dict[Any, Any] | None:
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if isinstance(value, dict | UserDict):
        return dict(value)
    if isinstance(value, functools.partial):
        return {"func": value.func, "args": value.args, "keywords": value.keywords}
    if dataclasses.is_dataclass(value) and not isinstance(value, type | nn.Module):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return None


def _rebuild(container: Any, children: dict[Any, Any]) -> Any:
    if isinstance(container, tuple):
        return getattr(container, "_make", type(container))(list(children.values()))
    if isinstance(container, functools.partial):
        return functools.partial(children["func"], *children["args"], **children["keywords"])
    rebuilt = copy.copy(container)
    for key, child in children.items():
        if isinstance(rebuilt, list | dict | UserDict):
            rebuilt[key] = child
        else:
            object.__setattr__(rebuilt, key, child)  # The dataclass may be frozen.
    return rebuilt
