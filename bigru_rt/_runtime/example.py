"""The example that a model is compiled with, as rows."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._capture.batch_axes import Axes, Observe, find_batch_axes
from .._capture.probes import Row
from .._capture.sandbox import ModelSandbox
from .._capture.settings import for_capture
from .._plan.sizes import symbols_in
from .._signature import Signature
from .arrays import as_array, as_rows, is_tensor

_ROWS_KEPT = 8


def _tensor(array: np.ndarray) -> Tensor:
    tensor = torch.from_numpy(np.array(array))
    return tensor.float() if tensor.dtype == torch.float64 else tensor


def _column(value: Any, name: str) -> Tensor | list[Tensor]:
    """A list holds rows, whatever the model's layout."""
    if is_tensor(value) and value.dim():
        return value.detach()
    if isinstance(value, (list, tuple)) and value and all(map(is_tensor, value)):
        return [row.detach() for row in value]
    if not isinstance(value, (list, tuple, np.ndarray)) or not getattr(value, "ndim", 1):
        raise TypeError(
            f"{name} must be a batch of rows (a tensor, an array or a list), not {type(value).__name__}. "
            "Fix any other argument with functools.partial"
        )
    if isinstance(value, np.ndarray):
        return _tensor(as_array(value, name))
    return [*map(_tensor, as_rows(value, name))]


def read_example(
    example: Any, functions: Sequence[Callable[..., Any]], observe: Observe
) -> tuple[list[Row], Axes]:
    """The first few rows, and the axis of each input that the model has its rows on; none if all are 0."""
    values = example if isinstance(example, tuple) else (example,)
    if not values:
        return [()], ()
    with torch.inference_mode(False):
        columns = [_column(value, f"input {k} of example") for k, value in enumerate(values)]
        parts = [[c] if isinstance(c, Tensor) else c[:_ROWS_KEPT] for c in columns]
        if not all(part and all(x.numel() for x in part) for part in parts):
            raise ValueError("example is empty")
        whole = [c if isinstance(c, Tensor) else c[0].expand(len(c), *c[0].shape) for c in columns]
        with for_capture():
            are_dense = [isinstance(column, Tensor) for column in columns]
            axes, given = find_batch_axes(ModelSandbox(*functions), observe, whole, are_dense)
        columns = [c.movedim(axis, 0) if isinstance(c, Tensor) else c for c, axis in zip(columns, given)]
        if len({len(column) for column in columns}) > 1:
            shapes = " and ".join(str([*x.shape]) for x in whole)
            raise ValueError(
                f"the inputs of example differ in their number of rows: they have shapes {shapes}, and the "
                "model accepts no slice of them as one row"
            )
        rows = [tuple(x[None].clone() for x in row) for row in zip(*(c[:_ROWS_KEPT] for c in columns))]
        if any(x.isnan().any() for row in rows for x in row):
            raise ValueError("example holds NaN")
        if axes != given:
            rows = [tuple(x.movedim(axis, 0) for x, axis in zip(row, axes)) for row in rows]
        return rows, axes if any(axes) else ()


def count_rows(example: Any, row: Row) -> int:
    """All of the example's, whichever axis they lie on."""
    if not row:
        return 1
    first = example[0] if isinstance(example, tuple) else example
    return len(first) if isinstance(first, (list, tuple)) else math.prod(first.shape) // row[0].numel()


def lengths_of(row: Row, signature: Signature) -> tuple[int, ...]:
    """The values of the inputs' symbols."""
    axes = (
        (dim, size) for spec, x in zip(signature.inputs, row) for dim, size in zip(spec.shape, x.shape[1:])
    )
    lengths = {index: size for dim, size in axes for index in symbols_in(dim)}
    return tuple(lengths[index] for index in sorted(lengths))
