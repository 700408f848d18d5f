"""Arguments and results, taken apart into the values that may change and the structure that holds them."""

from __future__ import annotations

import collections
import dataclasses
import enum
import types
from collections.abc import Collection, Iterator
from typing import Any, TypeAlias

import numpy as np
import torch
from torch import Tensor, nn

from .._capture.exactness import LARGEST_INPUT
from .._capture.python.spelled import spelling_of
from .._nests import fields_of, is_record

# A tuple that begins with its kind. Equal structures can share a plan.
Structure: TypeAlias = tuple[Any, ...]
_CONSTANTS = (bool, str, bytes, type(None), type, enum.Enum, torch.dtype, torch.device, range, frozenset)
_LARGEST_NEST = 16  # beyond this it is a vocabulary
_CPU = torch.device("cpu")
_LEAVES = ("tensor", "number", "array", "scalar", "numbers", "turns", "words")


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


def _holds_tensors(value: Any) -> bool:
    """An object such as a batch. One that holds layers is part of the model."""
    fields = fields_of(value).values() if is_record(value) else ()
    return any(isinstance(x, Tensor) for x in fields) and not any(isinstance(x, nn.Module) for x in fields)


def flatten(value: Any, leaves: list[Any], stack: bool = False, whole: bool = False) -> Structure:
    """With `stack`, for a recorded result, a list of like tensors is one leaf: a loop may make any number.

    Without `whole`, a large container is an object.
    """
    kind = value.__class__
    if kind is Tensor or kind is nn.Parameter:
        leaves.append(value)
        return "tensor", value.dtype, _CPU if value.is_cpu else value.device, value.ndim
    if stack and (type(value) is float or (type(value) is int and abs(value) >= LARGEST_INPUT)):
        return "constant", kind, value
    if kind is int or kind is float:
        leaves.append(value)
        return "number", kind
    if kind is tuple and not stack and len(value) <= _LARGEST_NEST:
        return "sequence", kind, *[flatten(item, leaves, stack, whole) for item in value]
    if isinstance(value, _CONSTANTS):
        is_text = isinstance(value, str) and not isinstance(value, enum.Enum)  # the recorded copy has others
        return ("constant", str, str.__str__(str(value))) if is_text else ("constant", kind, value)
    if kind is np.ndarray and value.dtype.kind in "biuf":
        leaves.append(value)
        return "array", value.dtype, value.ndim
    if isinstance(value, np.generic) and value.dtype.kind in "biuf":
        leaves.append(value)
        return "scalar", kind
    if number_kind := _number_kind(value):
        leaves.append(value)
        return "numbers", number_kind
    if stack and kind is list and (spelling := spelling_of(value)) is not None:
        leaves.append(spelling.keys_of(value))
        return "words", spelling
    if stack and _are_turns(value):
        leaves.append(value)
        return "turns", kind
    if isinstance(value, (tuple, list)) and (whole or len(value) <= _LARGEST_NEST):
        return "sequence", kind, *[flatten(item, leaves, stack, whole) for item in value]
    is_dict = isinstance(value, dict) and kind is not collections.defaultdict
    if is_dict and (whole or len(value) <= _LARGEST_NEST):
        return "dict", kind, tuple(value), *[flatten(item, leaves, stack, whole) for item in value.values()]
    if kind is types.SimpleNamespace or _holds_tensors(value) or dataclasses.is_dataclass(kind):
        fields = fields_of(value)
        return "record", kind, tuple(fields), *[flatten(x, leaves, stack, whole) for x in fields.values()]
    return "object", Same(value)


def parts_of(structure: Structure) -> Iterator[Structure]:
    """The structure and all that it holds."""
    yield structure
    first = {"sequence": 2, "dict": 3, "record": 3}.get(structure[0], len(structure))
    for part in structure[first:]:
        yield from parts_of(part)


def leaf_kinds(structure: Structure) -> list[Structure]:
    return [part for part in parts_of(structure) if part[0] in _LEAVES]


def objects_in(structure: Structure) -> list[Any]:
    return [part[1].value for part in parts_of(structure) if part[0] == "object"]


def has_text(structure: Structure) -> bool:
    return any(part[0] == "constant" and part[1] in (str, bytes) for part in parts_of(structure))


def outline_of(structure: Structure, flags: Collection[str]) -> Structure:
    """What calls have in common that differ only in their objects, their lists' lengths and their text.

    A string counts as text unless it is among the `flags`.
    """
    tag, kind = structure[:2]
    if tag == "object":
        return tag, type(kind.value)
    if tag == "sequence":
        parts = (outline_of(part, () if kind is list else flags) for part in structure[2:])
        return tag, kind, *(dict.fromkeys(parts) if kind is list else parts)
    if tag in ("dict", "record"):
        return *structure[:3], *(outline_of(part, flags) for part in structure[3:])
    return structure[:2] if kind in (str, bytes) and structure[2] not in flags else structure


def unflatten(structure: Structure, leaves: Iterator[Any], objects: Iterator[Any] | None = None) -> Any:
    tag, kind = structure[0], structure[1]
    if tag in _LEAVES:
        return next(leaves)
    if tag == "constant":
        return structure[2]
    if tag == "object":
        return kind.value if objects is None else next(objects)
    if tag == "sequence":
        items = [unflatten(part, leaves, objects) for part in structure[2:]]
        return kind._make(items) if kind is not tuple and hasattr(kind, "_make") else kind(items)
    named = {key: unflatten(part, leaves, objects) for key, part in zip(structure[2], structure[3:])}
    if tag == "dict":
        mapping = kind.__new__(kind)
        for key, item in named.items():
            mapping[key] = item
        return mapping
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
        return torch.from_numpy(leaf.copy()) if type(leaf) is np.ndarray else leaf.tensor
    if kind[0] == "scalar":
        return torch.tensor(leaf)
    return torch.tensor(leaf, dtype=torch.float64 if kind[1] is float else torch.int64)


def from_tensor(kind: Structure, tensor: Tensor) -> Any:
    if kind[0] == "tensor":
        return tensor
    if kind[0] == "turns":
        return kind[1](tensor.unbind())
    if kind[0] == "array":
        return tensor.numpy()
    if kind[0] == "words":
        return kind[1].words(tensor.tolist())
    if kind[0] == "scalar":
        return kind[1](tensor.item())
    return tensor.item() if kind[0] == "number" else tensor.tolist()
