"""Whether the user's code may be run on many rows at once, and still give each what it gives it alone.

Two things must hold, and are checked on the first batch of each shape and now and then after it. The code
never makes one number of a tensor, since a branch or a scale could then hang on another row, however rarely.
And some rows of the batch, run alone, agree with it.
"""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._backends.interface import Batch
from .._oom import is_out_of_memory

T = TypeVar("T")
_READS = {"__bool__", "__int__", "__float__", "__index__", "__contains__"}
_READS |= {"item", "equal", "allclose", "is_nonzero"}
_BATCHES_TRUSTED = 63
_MOST_SHAPES = 4096
_TOLERANCE = 1e-4  # of the largest value; a batch rounds its sums in another order


class _ScalarWatcher(TorchFunctionMode):
    has_seen = False

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **(kwargs or {}))
        if args and isinstance(args[0], Tensor) and not isinstance(args[0], nn.Parameter):
            is_reduced = isinstance(result, Tensor) and not result.dim() and args[0].dim()
            if is_reduced or getattr(function, "__name__", "") in _READS:
                self.has_seen = True
        return result


def _shape_of(batch: Batch) -> Hashable:
    return tuple(np.shape(column)[1:] for column in batch.columns)


class RowIndependence:
    def __init__(self) -> None:
        self.is_refuted = False
        self.steps_watched = 0  # of a decoder, whose code may change course late
        self._trusted: dict[Hashable, int] = {}  # how many more batches of each shape need no comparison

    def allows(self, batch: Batch) -> bool:
        has_one_shape = all(isinstance(column, np.ndarray) for column in batch.columns)
        return len(batch) > 1 and has_one_shape and not self.is_refuted

    def rows_to_compare(self, batch: Batch) -> list[int]:
        shape = _shape_of(batch)
        if self._trusted.get(shape, 0) > 0:
            self._trusted[shape] = self._trusted.get(shape, 0) - 1
            return []
        return sorted({0, len(batch) // 2, len(batch) - 1})

    def trust(self, batch: Batch) -> None:
        """Call once those rows have agreed. Rows that are all alike prove nothing."""
        if len(self._trusted) >= _MOST_SHAPES:
            self._trusted.clear()
        if any(not np.array_equal(column[0], column[-1]) for column in batch.columns):
            self._trusted[_shape_of(batch)] = _BATCHES_TRUSTED

    def together(self, work: Callable[[], T], is_watched: bool) -> T | None:
        """None if the rows must run alone instead. That also finds the row to blame for an error."""
        watcher = _ScalarWatcher()
        try:
            with watcher if is_watched else contextlib.nullcontext():
                result = work()
        except Exception as error:
            if isinstance(error, MemoryError) or is_out_of_memory(error):
                raise
            return None
        self.is_refuted |= watcher.has_seen
        return None if watcher.has_seen else result

    def agree(self, together: np.ndarray, alone: np.ndarray) -> bool:
        scale = np.abs(alone[np.isfinite(alone)]).max(initial=0) if alone.dtype.kind in "fc" else 0
        is_close = together.shape == alone.shape and np.allclose(together, alone, 0, _TOLERANCE * scale, True)
        self.is_refuted |= not is_close
        return is_close
