"""Between a model's tensors and a stream's frames, which hold all inputs or all outputs side by side."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from ..._backends.interface import Column
from ..._plan.streaming import Field, FramePlan
from ..._signature import InputSpec, OutputSpec, Signature
from ..arrays import as_array


def _expected_shape(field: Field, stacked: bool) -> str:
    sizes = [*map(str, field.shape)]
    if field.time_axis is not None:
        sizes.insert(field.time_axis, "time")
    return f"[{', '.join(['streams'] * stacked + sizes)}]"


def read_chunk(value: Any, spec: InputSpec, field: Field, stacked: bool = False) -> np.ndarray:
    """One input of one stream, or of several that are stacked, checked."""
    array = as_array(value, spec.name)
    if isinstance(value, (list, tuple)) and not array.size and field.time_axis == 0 and not stacked:
        return np.empty((0, *field.shape), np.float32)
    shape = array.shape[stacked:]
    has_time = field.time_axis is not None
    frame = tuple(size for axis, size in enumerate(shape) if axis != field.time_axis)
    if array.ndim != stacked + has_time + len(field.shape) or frame != field.shape:
        expected = _expected_shape(field, stacked)
        raise ValueError(f"{spec.name} must have shape {expected}, not {list(array.shape)}")
    # A list has no dtype to get wrong.
    kinds = ("biuf" if isinstance(value, (list, tuple)) else "f") if spec.is_float else "biu"
    if array.dtype.kind not in kinds:
        raise ValueError(f"{spec.name} must have dtype {spec.dtype}, like the example, not {array.dtype}")
    if spec.dtype == "bool" and not ((array == 0) | (array == 1)).all():
        raise ValueError(f"{spec.name} must hold only 0 and 1, since the example is bool")
    return array


def as_frames(inputs: Sequence[np.ndarray], plan: FramePlan) -> np.ndarray:
    """One stream's inputs as [time, floats]. An input without a time axis is repeated."""
    pairs = list(zip(inputs, plan.inputs))
    lengths = [x.shape[field.time_axis] for x, field in pairs if field.time_axis is not None]
    if len(set(lengths)) > 1:
        raise ValueError(f"a chunk's inputs must have one length, not {' and '.join(map(str, lengths))}")
    frames = np.empty((lengths[0], plan.timing.input_width), np.float32)
    with np.errstate(over="ignore"):  # the stream refuses what becomes infinite
        for x, field in pairs:
            time_first = np.moveaxis(x, field.time_axis, 0) if field.time_axis else x
            frames[:, field.columns] = time_first.reshape(-1, field.columns.stop - field.columns.start)
    return frames


def split_frames(plan: FramePlan, frames: Sequence[np.ndarray], summaries: np.ndarray) -> list[Column]:
    """For each of the plan's outputs, what each stream gave."""

    def sequence(given: np.ndarray, field: Field, axis: int) -> np.ndarray:
        return np.moveaxis(given[:, field.columns].reshape(len(given), *field.shape), 0, axis)

    return [
        summaries[:, field.columns].reshape(len(summaries), *field.shape)
        if field.time_axis is None
        else [sequence(given, field, field.time_axis) for given in frames]
        for field in plan.outputs
    ]


def plain_frames(signature: Signature, plan: FramePlan) -> tuple[tuple[int, ...], tuple[int, ...]] | None:
    """The shapes of a frame in and out, if one float32 tensor goes each way with its time first."""
    spec, (given, *others), result = signature.outputs, plan.inputs, plan.outputs[0]
    if others or given.time_axis != 0 or not signature.inputs[0].is_float:
        return None
    if not isinstance(spec, OutputSpec) or spec.dtype != "float32" or result.time_axis is None:
        return None
    shape: list[int | None] = [*result.shape]
    shape.insert(result.time_axis, None)
    if not spec.adds_axis and shape[spec.axis] == 1:
        del shape[spec.axis]
    return (given.shape, tuple(n for n in shape if n is not None)) if shape[0] is None else None
