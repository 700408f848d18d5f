"""Tensors, arrays and lists in; the same kind out."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._backends.interface import Ragged
from .._errors import warn
from .._exit import pause_if_exiting
from .._oom import is_out_of_memory
from .limits import Limits, check_limit

CPU = "cpu"  # stands for the device where that is known without asking


def is_tensor(value: object) -> bool:
    return isinstance(value, getattr(sys.modules.get("torch"), "Tensor", ()))


def device_of(values: Sequence[Any]) -> Any:
    """The device of the first tensor among the values or their rows; None if results should be NumPy."""
    for value in values:
        first = value[0] if isinstance(value, (list, tuple)) and value else value
        if is_tensor(first):
            return first.device
    return None


def like(array: np.ndarray, device: Any) -> Any:
    if device is None:
        return array
    pause_if_exiting()
    tensor = sys.modules["torch"].from_numpy(array)
    if device is CPU or device == tensor.device:
        return tensor
    try:
        return tensor.to(device)
    except RuntimeError as error:
        if not is_out_of_memory(error):
            raise
    warn(f"{device} has no room for a result, so it is returned on the CPU")
    return tensor


def _from_tensor(tensor: Any, name: str) -> np.ndarray:
    try:
        return tensor.numpy()  # the usual case, and much the quickest
    except (TypeError, RuntimeError):
        if tensor.is_meta or tensor.layout != sys.modules["torch"].strided:
            raise TypeError(f"{name} must be a dense tensor that holds data") from None
        return (tensor.float() if tensor.is_floating_point() else tensor).numpy(force=True)


def as_array(value: Any, name: str) -> np.ndarray:
    if isinstance(value, np.ndarray):
        array = np.asarray(value)
    elif is_tensor(value):
        array = _from_tensor(value, name)
    elif isinstance(value, (list, tuple, range, int, float, np.generic)) and not isinstance(value, str):
        has_tensors = isinstance(value, (list, tuple)) and value and is_tensor(value[0])
        items = [as_array(item, name) for item in value] if has_tensors else value  # type: ignore[union-attr]
        try:
            array = np.array(items)
        except ValueError:
            raise ValueError(f"{name} has items of different shapes") from None
    else:
        hint = "; text needs a model that was saved with a tokenizer" * isinstance(value, str)
        raise TypeError(f"{name} must be a tensor, an array or a list, not {type(value).__name__}{hint}")
    if array.dtype.kind not in "biuf":
        if array.dtype.kind == "O" and array.size and all(isinstance(x, int) for x in array.flat):
            raise ValueError(f"{name} holds an integer that does not fit 64 bits")
        kind = ValueError if array.dtype.kind == "c" else TypeError
        raise kind(f"{name} must hold real numbers, not {array.dtype}")
    return array


def as_rows(value: Any, name: str) -> np.ndarray | list[np.ndarray]:
    """One array, or for a ragged list an array for each row."""
    if (
        not isinstance(value, (list, tuple))
        or not value
        or isinstance(value[0], (int, float, np.number, np.bool_))
    ):
        return as_array(value, name)
    rows = [as_array(row, f"row {k} of {name}") for k, row in enumerate(value)]
    return np.stack(rows) if len({(row.shape, row.dtype.kind) for row in rows}) == 1 else rows


def as_ids(array: np.ndarray, name: str, vocabulary: int | None = None) -> np.ndarray:
    if array.size and array.dtype.kind not in "iu":
        raise ValueError(f"{name} must hold integer token ids, not {array.dtype}")
    ids = np.ascontiguousarray(array, np.int64)
    outside = ids.view(np.uint64) >= (vocabulary or 2**24)
    if outside.any():
        span = f"the vocabulary of {vocabulary}" if vocabulary else "the vocabulary"
        where = f"row {np.argwhere(outside)[0, 0]} of " if ids.ndim > 1 else ""
        raise ValueError(
            f"{where}{name} holds the token id {array[outside.reshape(array.shape)].flat[0]}, outside {span}"
        )
    return ids


def id_rows(value: Any, name: str, vocabulary: int | None = None, limits: Limits | None = None) -> Ragged:
    """A copy of the token ids for each row, of any lengths. A flat list is one row."""
    rows = as_rows(value, name)
    if limits is not None:
        shape = (len(rows), max(map(np.size, rows))) if isinstance(rows, list) else (1, 1, *rows.shape)
        check_limit(limits, "max_rows", shape[-2], f"the number of rows of {name}")
        check_limit(limits, "max_length", shape[-1], f"the length of {name}")
    if isinstance(rows, list):
        if any(row.ndim != 1 for row in rows):
            raise ValueError(f"each row of {name} must be a list of token ids")
        return Ragged.of([as_ids(row, f"row {k} of {name}", vocabulary) for k, row in enumerate(rows)])
    if rows.ndim not in (1, 2):
        raise ValueError(f"{name} must have shape [rows, length], not {list(rows.shape)}")
    ids = as_ids(np.atleast_2d(rows), name, vocabulary)
    return Ragged.of_matrix(ids)


def require_rows(ragged: Ragged, rows: int, name: str) -> None:
    if ragged.rows not in (1, rows):
        raise ValueError(f"{name} has {ragged.rows} rows, but the batch has {rows}")
