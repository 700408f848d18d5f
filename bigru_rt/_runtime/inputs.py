"""Checks a request's inputs against what the model takes."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._backends.interface import Batch
from .._plan.sizes import Size, symbols_in
from .._signature import InputSpec
from .arrays import CPU, as_array, as_rows, device_of, is_tensor
from .limits import Limits, check_limit


def shape_text(spec: InputSpec) -> str:
    axes = ["length" if isinstance(dim, Size) else str(dim) for dim in spec.shape]
    axes.insert(spec.batch_axis, "rows")
    return f"[{', '.join(axes)}]"


class InputReader:
    def __init__(self, specs: Sequence[InputSpec]) -> None:
        self._specs = specs
        self._symbols = [[min(symbols_in(dim), default=-1) for dim in spec.shape] for spec in specs]
        self._count = 1 + max((k for each in self._symbols for k in each), default=-1)
        self._kinds = ["f" if s.is_float else "biu" if s.dtype in ("bool", "uint8") else "iu" for s in specs]
        self.takes_ids = self._kinds == ["iu"] and self._symbols == [[0]] and not specs[0].batch_axis
        self._moved = [k for k, spec in enumerate(specs) if spec.batch_axis]

    def _check_values(self, k: int, array: np.ndarray, is_list: bool, row: int | None) -> None:
        spec, kind = self._specs[k], array.dtype.kind
        if kind not in self._kinds[k] and not (is_list and spec.is_float):  # a list has no dtype to get wrong
            raise ValueError(f"{spec.name} must have dtype {spec.dtype}, like the example, not {array.dtype}")
        if kind == "f" and math.isnan(array.min()):
            raise ValueError(
                f"row {np.argwhere(np.isnan(array))[0, 0] if row is None else row} of {spec.name} holds NaN"
            )
        if spec.dtype == "bool" and kind != "b" and not ((array == 0) | (array == 1)).all():
            raise ValueError(f"{spec.name} must hold only 0 and 1, since the example is bool")

    def _check_shape(
        self, k: int, shape: tuple[int, ...], sizes: list[int], limits: Limits, row: int
    ) -> str | None:
        """Fills in one row's symbols. Returns why the shape does not fit the plan, if it does not."""
        spec, misfit = self._specs[k], None
        if len(shape) != len(spec.shape):
            raise ValueError(
                f"{spec.name} must have shape {shape_text(spec)}, but its rows have shape {list(shape)}"
            )
        for size, dim, index in zip(shape, spec.shape, self._symbols[k]):
            if not size:
                raise ValueError(f"row {row} of {spec.name} is empty")
            if size > limits.max_length:
                check_limit(limits, "max_length", size, f"the length of {spec.name}")
            if index < 0 and size != dim:
                misfit = (
                    f"{spec.name} must have shape {shape_text(spec)}, but its rows have shape {list(shape)}"
                )
            elif index >= 0 and sizes[index] not in (0, size):
                misfit = f"{spec.name} must be as long as the input before it, {sizes[index]}, not {size}"
            elif index >= 0:
                sizes[index] = size
        return misfit

    def read(self, values: Sequence[Any], limits: Limits) -> tuple[Batch, Any]:
        """The batch, and the device for results: None for NumPy."""
        if self.takes_ids and len(values) == 1:
            # A matrix of ids needs few checks.
            ids: Any = values[0]
            device = None
            if type(ids) is not np.ndarray and is_tensor(ids):
                device = CPU if ids.is_cpu else ids.device
                ids = as_array(ids, self._specs[0].name)
            if type(ids) is np.ndarray and ids.ndim == 2 and ids.dtype.kind in "iu":
                rows, length = ids.shape
                if rows <= limits.max_rows and 0 < length <= limits.max_length:
                    lengths = np.empty((rows, 1), np.int64)
                    lengths.fill(length)
                    return Batch(lengths, [ids]), device
        if not self._moved or len(values) != len(self._specs):
            return self._checked(values, limits), device_of(values)
        is_batch_first = self._is_batch_first(values)
        batch = self._checked(self._with_rows_first(values, is_batch_first), limits)
        batch.is_batch_first = is_batch_first
        return batch, device_of(values)

    def _is_batch_first(self, values: Sequence[Any]) -> bool:
        """A one-layer h0, which the model has as [1, rows, hidden], may be given as [rows, 1, hidden]."""
        given = [(self._specs[k], values[k]) for k in self._moved]
        shapes = [(spec, (len(x),) if isinstance(x, (list, tuple)) else np.shape(x)) for spec, x in given]
        if any(shape[spec.batch_axis : spec.batch_axis + 1] > (1,) for spec, shape in shapes):
            return False
        return any(spec.shape[0] == 1 and shape[:1] > (1,) for spec, shape in shapes)

    def _with_rows_first(self, values: Sequence[Any], is_batch_first: bool) -> list[Any]:
        columns = list(values)
        for k in self._moved:
            spec = self._specs[k]
            if isinstance(values[k], (list, tuple)):  # a list holds rows
                continue
            array = as_array(values[k], spec.name)
            if array.ndim != len(spec.shape) + 1:
                raise ValueError(f"{spec.name} must have shape {shape_text(spec)}, not {list(array.shape)}")
            if is_batch_first:
                columns[k] = array.squeeze(spec.batch_axis)[:, None]
            else:
                columns[k] = np.ascontiguousarray(np.moveaxis(array, spec.batch_axis, 0))
        return columns

    def _checked(self, values: Sequence[Any], limits: Limits) -> Batch:
        specs = self._specs
        if len(values) != len(specs):
            names = ", ".join(spec.name for spec in specs) or "none"
            raise TypeError(f"the model takes {len(specs)} input(s) ({names}), but {len(values)} were given")
        if not specs:
            return Batch.without_inputs(1)
        columns, rows, is_ragged = [], None, False
        for value, spec in zip(values, specs):
            if isinstance(value, (list, tuple, range)):
                check_limit(limits, "max_rows", len(value), f"the number of rows of {spec.name}")
            column = as_rows(value, spec.name)
            if isinstance(column, list):
                is_ragged = True
            elif not column.ndim:
                raise ValueError(f"{spec.name} must have shape {shape_text(spec)}, but is a single number")
            if rows not in (None, len(column)):
                raise ValueError(f"{spec.name} has {len(column)} rows, but {specs[0].name} has {rows}")
            rows = len(column)
            columns.append(column)
        assert rows is not None
        if rows > limits.max_rows:
            check_limit(limits, "max_rows", rows, "the number of rows")
        symbols, misfit = np.empty((rows, self._count), np.int64), None
        for row in range(rows if is_ragged else min(rows, 1)):
            sizes = [0] * self._count
            for k, column in enumerate(columns):
                shape = column[row].shape if isinstance(column, list) else column.shape[1:]
                misfit = self._check_shape(k, shape, sizes, limits, row) or misfit
                if isinstance(column, list):
                    self._check_values(k, column[row], isinstance(values[k][row], (list, tuple)), row)
                elif not row:
                    self._check_values(k, column, isinstance(values[k], (list, tuple)), None)
            symbols[row if is_ragged else slice(None)] = sizes
        return Batch(symbols, columns, None, misfit)
