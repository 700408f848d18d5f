"""Between a model's tensors and a stream's frames, which hold all inputs or all outputs side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._backends.interface import Column, Frames
from ..._plan.streaming import Field, FramePlan
from ..._signature import InputSpec
from ..arrays import as_array


def _check(array: np.ndarray, spec: InputSpec, field: Field, is_stacked: bool) -> None:
    frame = tuple(size for axis, size in enumerate(array.shape[is_stacked:]) if axis != field.time_axis)
    if array.ndim != is_stacked + len(spec.shape) or frame != field.shape:
        sizes = ["streams"] * is_stacked + [str(n) if isinstance(n, int) else "time" for n in spec.shape]
        raise ValueError(f"{spec.name} must have shape [{', '.join(sizes)}], not {list(array.shape)}")
    if array.dtype.kind not in ("f" if spec.is_float else "biu"):
        raise ValueError(f"{spec.name} must have dtype {spec.dtype}, like the example, not {array.dtype}")


def _as_chunk(value: Any, spec: InputSpec, field: Field) -> np.ndarray:
    array = as_array(value, spec.name)
    if not isinstance(value, (list, tuple)):
        return array
    if not array.size and field.time_axis == 0:
        return np.empty((0, *field.shape), "f" if spec.is_float else "i")
    return array.astype(float) if spec.is_float else array  # a list has no dtype to get wrong


def read_column(value: Any, spec: InputSpec, field: Field) -> Column:
    """One input of all streams, checked: stacked, or a list of chunks."""
    column: Column
    if isinstance(value, (list, tuple)):
        column = [x if type(x) is np.ndarray else _as_chunk(x, spec, field) for x in value]
        for chunk in {(x.shape, x.dtype): x for x in column}.values():
            _check(chunk, spec, field, is_stacked=False)
    else:
        column = as_array(value, spec.name)
        _check(column, spec, field, is_stacked=True)
    if spec.dtype == "bool" and not all(((x == 0) | (x == 1)).all() for x in column):
        raise ValueError(f"{spec.name} must hold only 0 and 1, since the example is bool")
    return column


def _end_to_end(column: Column, time: int) -> tuple[np.ndarray, list[int]]:
    """All frames of all chunks, time first; and the length of each chunk."""
    if isinstance(column, list):
        joined = column[0] if len(column) == 1 else np.concatenate(column, time)
        return np.moveaxis(joined, time, 0) if time else joined, [x.shape[time] for x in column]
    return np.moveaxis(column, time + 1, 1) if time else column, [column.shape[time + 1]] * len(column)


def as_frames(columns: Sequence[Column], plan: FramePlan) -> Frames:
    """Of at least one stream. An input without a time axis is repeated."""
    pairs = list(zip(columns, plan.inputs))
    timed = {
        k: _end_to_end(x, field.time_axis)
        for k, (x, field) in enumerate(pairs)
        if field.time_axis is not None
    }
    lengths, *others = (each for _, each in timed.values())
    for other in others:
        for a, b in zip(lengths, other):
            if a != b:
                raise ValueError(f"a chunk's inputs must have one length, not {a} and {b}")
    values = np.empty((sum(lengths), plan.timing.input_width), np.float32)
    with np.errstate(over="ignore"):  # the stream refuses what becomes infinite
        for k, (column, field) in enumerate(pairs):
            part = values[:, field.columns]
            part[...] = (timed[k][0] if k in timed else np.repeat(column, lengths, 0)).reshape(part.shape)
    return Frames(values, lengths)


def split_frames(plan: FramePlan, outputs: Frames, summaries: np.ndarray) -> list[Column]:
    """For each of the plan's outputs, what each stream gave."""

    def sequence(given: np.ndarray, field: Field, axis: int) -> np.ndarray:
        return np.moveaxis(given[:, field.columns].reshape(len(given), *field.shape), 0, axis)

    return [
        summaries[:, field.columns].reshape(len(summaries), *field.shape)
        if field.time_axis is None
        else [sequence(given, field, field.time_axis) for given in outputs.chunks()]
        for field in plan.outputs
    ]
