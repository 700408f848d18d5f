"""Checks a request's inputs against what the model takes."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from .._backends.interface import Batch
from .._plan.sizes import Size, symbols_in
from .._signature import InputSpec
from .arrays import as_array, as_rows, device_of, is_tensor
from .limits import Limits, check_limit

Column = np.ndarray | list[np.ndarray]
_CHUNK_POSITIONS = 2**16  # rows times length; what the encoder's buffers are sized by
_KNOWN_SHAPES, _KNOWN_ROWS = 1024, 64


@dataclass(slots=True)
class Inputs:
    columns: list[Column]
    symbols: np.ndarray  # int64 [rows, symbols]
    numbers: Sequence[int]  # of the rows, as the user counts them
    device: Any  # where results go; None for NumPy
    misfit: str | None = None  # why the plan cannot take these shapes, though the model might

    def __len__(self) -> int:
        return len(self.symbols)

    def batch(self) -> Batch:
        return Batch(self.symbols, [_flat(column) for column in self.columns])

    def copy(self) -> Inputs:
        """One that later changes to the user's arrays do not reach."""
        return self.select(np.arange(len(self)))

    def select(self, rows: np.ndarray) -> Inputs:
        columns: list[Column] = [
            [column[k].copy() for k in rows] if isinstance(column, list) else column[rows]
            for column in self.columns
        ]
        return Inputs(columns, self.symbols[rows], [self.numbers[k] for k in rows], self.device, self.misfit)

    def chunks(self, most_rows: int) -> Iterator[tuple[np.ndarray, Inputs]]:
        """Runs of rows small enough that memory does not grow with the batch."""
        positions = np.cumsum(self.symbols.sum(1))
        begin = 0
        while begin < len(self):
            fitting = np.searchsorted(
                positions, (positions[begin - 1] if begin else 0) + _CHUNK_POSITIONS, "right"
            )
            end = min(max(int(fitting), begin + 4), begin + most_rows, len(self))
            yield np.arange(begin, end), self.select(np.arange(begin, end))
            begin = end

    def is_one_chunk(self, most_rows: int) -> bool:
        rows = len(self.symbols)
        return 0 < rows <= 4 or (0 < rows <= most_rows and self.symbols.sum() <= _CHUNK_POSITIONS)


def _flat(column: Column) -> np.ndarray:
    if isinstance(column, list):
        return np.concatenate([row.ravel() for row in column], dtype=np.float32, casting="unsafe")
    return np.ascontiguousarray(column, np.float32)


def without_inputs(rows: int, device: Any = None) -> Inputs:
    return Inputs([], np.empty((rows, 0), np.int64), range(rows), device)


def shape_text(spec: InputSpec) -> str:
    return "[" + ", ".join(["rows", *("length" if isinstance(d, Size) else str(d) for d in spec.shape)]) + "]"


class Reader:
    def __init__(self, specs: Sequence[InputSpec]) -> None:
        self._specs = specs
        self._symbols = [[min(symbols_in(dim), default=-1) for dim in spec.shape] for spec in specs]
        self._count = 1 + max((k for each in self._symbols for k in each), default=-1)
        self._kinds = ["f" if s.is_float else "biu" if s.dtype in ("bool", "uint8") else "iu" for s in specs]
        # Token ids have no values to check here, so a shape and dtype that passed once will pass again.
        self.takes_ids = self._kinds == ["iu"]
        self._known: dict[tuple[tuple[int, ...], np.dtype], np.ndarray] = {}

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

    def __call__(self, values: Sequence[Any], limits: Limits) -> Inputs:
        value = values[0] if self.takes_ids and len(values) == 1 else None
        if type(value) is np.ndarray:
            array, device = value, None
        elif value is not None and is_tensor(value):
            array, device = as_array(value, self._specs[0].name), value.device
        else:
            return self._checked(values, limits)
        symbols = self._known.get(key := (array.shape, array.dtype))
        if symbols is not None and len(array) <= limits.max_rows and array.size <= limits.max_length:
            return Inputs([array], symbols, range(len(array)), device)
        inputs = self._checked([array], limits)
        if not inputs.misfit and len(inputs) <= _KNOWN_ROWS and len(self._known) < _KNOWN_SHAPES:
            self._known[key] = inputs.symbols
        inputs.device = device
        return inputs

    def _checked(self, values: Sequence[Any], limits: Limits) -> Inputs:
        specs = self._specs
        if len(values) != len(specs):
            names = ", ".join(spec.name for spec in specs) or "none"
            raise TypeError(f"the model takes {len(specs)} input(s) ({names}), but {len(values)} were given")
        if not specs:
            return without_inputs(1)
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
        return Inputs(columns, symbols, range(rows), device_of(values), misfit)
