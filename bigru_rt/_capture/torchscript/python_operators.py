"""TorchScript's operators on numbers, lists and dicts, as Python's own, which follow sizes."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from ..python.calls import followed

as_int, as_float, length, counted = map(followed, (int, float, len, range))


def is_integer(x: Any) -> bool:
    return isinstance(x, int) and not isinstance(x, bool)


def _range_length(start: Any, stop: Any, step: Any) -> Any:
    return followed(max)(-((start - stop) // step), 0)


def _changing(method: str) -> Callable[..., Any]:
    """A method that changes its list or dict, which the graph may go on with."""

    def change(container: Any, *args: Any) -> Any:
        getattr(container, method)(*args)
        return container

    return change


def _method(name: str) -> Callable[..., Any]:
    return lambda owner, *args: getattr(owner, name)(*args)


_OPERATORS: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub mul neg floordiv eq ne lt le gt ge".split()},
    **{name: getattr(operator, name) for name in "__and__ __or__ __xor__ __lshift__ __rshift__".split()},
    **{
        name: followed(getattr(math, name))
        for name in "floor ceil sqrt log log2 log10 log1p exp expm1 sin cos tan tanh fmod fabs".split()
    },
    **{name: _method(name) for name in "copy count get pop popitem setdefault".split()},
    **{name: _changing(name) for name in "append clear extend insert remove reverse update".split()},
    **dict.fromkeys(("Int", "IntImplicit"), as_int),
    **dict.fromkeys(("Float", "FloatImplicit"), as_float),
    **dict.fromkeys(("__getitem__", "select"), operator.getitem),
    "div": operator.truediv,
    "remainder": operator.mod,
    "pow": operator.pow,
    "divmod": divmod,
    "abs": abs,
    "round": round,
    "min": followed(min),
    "max": followed(max),
    "sum": sum,
    "any": any,
    "all": all,
    "Bool": bool,
    "__not__": operator.not_,
    "__is__": operator.is_,
    "__isnot__": operator.is_not,
    "_unwrap_optional": lambda x: x,
    "__range_length": _range_length,
    "__derive_index": lambda turn, start, step: start + turn * step,
    "len": length,
    "list": list,
    "dict": dict,
    "sorted": sorted,
    "sort": lambda items, reverse: items.sort(reverse=reverse),
    "index": _method("index"),
    "slice": lambda items, start, stop, step: items[start:stop:step],
    "__contains__": operator.contains,
    "_set_item": _changing("__setitem__"),
    "Delete": operator.delitem,
    "add_": operator.iadd,
    "mul_": operator.imul,
    "keys": lambda table: list(table),
    "values": lambda table: list(table.values()),
    "items": lambda table: list(table.items()),
}


def find(schema: Any) -> Callable[..., Any] | None:
    """Many names also belong to an operator on tensors."""
    namespace, _, name = schema.name.partition("::")
    kinds = [argument.type.kind() for argument in schema.arguments]
    is_on_container = kinds[:1] in (["ListType"], ["DictType"])
    if namespace in ("aten", "prim") and (is_on_container or "TensorType" not in kinds):
        return _OPERATORS.get(name)
    return None
