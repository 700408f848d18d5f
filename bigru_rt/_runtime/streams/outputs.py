"""A model's outputs, as streams return them."""

from __future__ import annotations

import enum
import itertools
from typing import Any

import numpy as np

from ..._backends.interface import Frames
from ..._plan.streaming import Field
from ..._signature import OutputSpec
from ..forward import typed


class Grouping(enum.Enum):
    ONE = enum.auto()  # stream, without an axis for it
    STACKED = enum.auto()  # where all have one length
    LISTED = enum.auto()


class StreamOutput:
    """One tensor of the model's, without its batch axis."""

    def __init__(self, spec: OutputSpec, field: Field) -> None:
        self.spec, self._columns = spec, field.columns
        sizes: list[int | None] = [*field.shape]
        if field.time_axis is not None:
            sizes.insert(field.time_axis, None)
        if not spec.adds_axis and sizes[spec.axis] == 1:
            del sizes[spec.axis]
        self.time_axis = sizes.index(None) if None in sizes else None
        self.frame = tuple(size for size in sizes if size is not None)

    def arranged(self, values: np.ndarray, leading: tuple[int, ...], device: Any) -> Any:
        """The last of the leading axes is time, if the output has any."""
        array = values[..., self._columns].reshape(*leading, *self.frame)
        if self.time_axis:
            array = np.moveaxis(array, len(leading) - 1, len(leading) - 1 + self.time_axis)
        return typed(np.asarray(array, order="C"), self.spec, device)

    def of(self, outputs: Frames, summaries: np.ndarray, grouping: Grouping, device: Any) -> Any:
        values, lengths = outputs
        if self.time_axis is None:
            rows = self.arranged(summaries, (len(lengths),), device)
            if grouping is Grouping.STACKED:
                return rows
            return rows[0, ...] if grouping is Grouping.ONE else [rows[k, ...] for k in range(len(lengths))]
        if grouping is Grouping.STACKED and len(set(lengths)) == 1:
            return self.arranged(values, (len(lengths), lengths[0]), device)
        joined, before = self.arranged(values, (len(values),), device), [slice(None)] * self.time_axis
        if grouping is Grouping.ONE:
            return joined
        bounds = itertools.pairwise(itertools.accumulate(lengths, initial=0))
        return [joined[(*before, slice(*each))] for each in bounds]
