"""Arguments and results, taken apart into the values that may change and the structure that holds them."""

from __future__ import annotations

import dataclasses
import enum
import types
from collections.abc import Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor

from .._nests import fields_of

# A tuple that begins with its kind. Equal structures can share a plan.
Structure: TypeAlias = tuple[Any, ...]
_CONSTANTS = (bool, str, bytes, type(None), type, enum.Enum, torch.dtype, torch.device, range, frozenset)
_LARGEST_NEST = 64  # beyond this it is a vocabulary


class Same:
    """Any other object: only it will do."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __hash__(self) -> int:
        return id(self.value)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Same) and other.value is self.value


def _number_kind(value: Any) -> type | None:
    """`int` or `float`, for a list of those, or a list of such lists of one length."""
    if not (type(value) is list and value):
        return None
    if type(value[0]) is list and len({len(row) if type(row) is list else 0 for row in value}) == 1:
        kinds = {_number_kind(row) for row in value}
    else:
        kinds = {item.__class__ for item in value}
    return kinds.pop() if kinds in ({int}, {float}) else None


def _are_turns(value: Any) -> bool:
    if not (type(value) in (list, tuple) and value and all(isinstance(item, Tensor) for item in value)):
        return False
    with torch._C.DisableTorchFunction():
        return len({(item.shape, item.dtype) for item in value}) == 1 and (
            type(value) is list or len(value) > 4
        )


def flatten(value: Any, leaves: list[Any], stack: bool = False) -> Structure:
    """With `stack`, a list of like tensors is one leaf, as a loop may have made any number of them."""
    kind = value.__class__
    if isinstance(value, Tensor):
        leaves.append(value)
        return "tensor", value.dtype, value.device, value.dim()
    if kind is int or kind is float:
        leaves.append(value)
        return "number", kind
    if isinstance(value, _CONSTANTS):
        is_table = isinstance(value, str) and not isinstance(value, enum.Enum)  # in the recorded copy
        return ("constant", str, str.__str__(value)) if is_table else ("constant", kind, value)
    if kind is np.ndarray and value.dtype.kind in "biuf":
        leaves.append(value)
        return "array", value.dtype, value.ndim
    if number_kind := _number_kind(value):
        leaves.append(value)
        return "numbers", number_kind
    if stack and _are_turns(value):
        leaves.append(value)
        return "turns", kind
    if isinstance(value, (tuple, list)) and len(value) <= _LARGEST_NEST:
        return "sequence", kind, *[flatten(item, leaves, stack) for item in value]
    if isinstance(value, dict) and len(value) <= _LARGEST_NEST:
        return "dict", kind, tuple(value), *[flatten(item, leaves, stack) for item in value.values()]
    if dataclasses.is_dataclass(value) or kind is types.SimpleNamespace:
        fields = fields_of(value)
        return "record", kind, tuple(fields), *[flatten(item, leaves, stack) for item in fields.values()]
    return "object", Same(value)


def parts_of(structure: Structure) -> Iterator[Structure]:
    """The structure and all that it holds."""
    yield structure
    first = {"sequence": 2, "dict": 3, "record": 3}.get(structure[0], len(structure))
    for part in structure[first:]:
        yield from parts_of(part)


def leaf_kinds(structure: Structure) -> list[Structure]:
    return [
        part for part in parts_of(structure) if part[0] in ("tensor", "number", "array", "numbers", "turns")
    ]


def objects_in(structure: Structure) -> list[Any]:
    return [part[1].value for part in parts_of(structure) if part[0] == "object"]


def without_text(structure: Structure) -> Structure:
    """What calls have in common that differ only in their strings."""
    return tuple(
        part[:2] if part[1] is str or part[0] in ("sequence", "dict") else part[:3]
        for part in parts_of(structure)
    )


def unflatten(structure: Structure, leaves: Iterator[Any], objects: Iterator[Any] | None = None) -> Any:
    tag, kind = structure[0], structure[1]
    if tag == "constant":
        return structure[2]
    if tag == "object":
        return kind.value if objects is None else next(objects)
    if tag == "sequence":
        items = [unflatten(part, leaves, objects) for part in structure[2:]]
        return kind._make(items) if hasattr(kind, "_make") else kind(items)
    if tag not in ("dict", "record"):
        return next(leaves)
    named = {key: unflatten(part, leaves, objects) for key, part in zip(structure[2], structure[3:])}
    if tag == "dict":
        return kind(named) if kind is dict or not dataclasses.is_dataclass(kind) else kind(**named)
    record = kind.__new__(kind)
    for name, item in named.items():
        object.__setattr__(record, name, item)
    return record


def as_tensor(kind: Structure, leaf: Any) -> Tensor:
    if kind[0] == "tensor":
        return leaf
    if kind[0] == "turns":
        return torch.stack(leaf)
    if kind[0] == "array":
        return (
            getattr(leaf, "tensor", None) if type(leaf) is not np.ndarray else torch.from_numpy(leaf.copy())
        )
    return torch.tensor(leaf, dtype=torch.int64 if kind[1] is int else torch.float64)


def from_tensor(kind: Structure, tensor: Tensor) -> Any:
    if kind[0] == "tensor":
        return tensor
    if kind[0] == "turns":
        return kind[1](tensor.unbind())
    if kind[0] == "array":
        return tensor.numpy()
    return tensor.item() if kind[0] == "number" else tensor.tolist()
