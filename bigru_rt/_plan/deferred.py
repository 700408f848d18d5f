"""A constant that an engine holds in its own form, so that the plan need not hold it a second time."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np


class Deferred:
    """Takes an array's place among a node's attributes. Reading the attribute gives the array."""

    def __init__(self, recover: Callable[[], np.ndarray]) -> None:
        self._recover = recover
        self._in_use: Callable[[], np.ndarray | None] = lambda: None

    def array(self) -> np.ndarray:
        """The same object for as long as anybody keeps it."""
        array = self._in_use()
        if array is None:
            array = self._recover()
            self._in_use = weakref.ref(array)
        return array

    def __reduce__(self) -> tuple[Any, ...]:
        return np.asarray, (self.array(),)


def _estimate(scaled: np.ndarray, factors: np.ndarray) -> np.ndarray:
    """The bits of each row times its factor."""
    return (scaled.reshape(len(factors), -1) * factors).view(np.int32)


def _unscale(scaled: Deferred, factors: np.ndarray, corrections: np.ndarray) -> np.ndarray:
    values = scaled.array()
    return (_estimate(values, factors) + corrections).view(np.float32).reshape(values.shape)


def defer_unscaled(weight: np.ndarray, scaled: np.ndarray, held: Deferred) -> Deferred | None:
    """`weight`, if `scaled` is the same with a factor for each output, as after folding a batch norm.

    Undoing the factor misses each value by a few units in the last place, and a byte holds that correction.
    """
    if weight.shape != scaled.shape or weight.ndim < 2:
        return None
    outputs = weight.shape[0] * weight.shape[1] if weight.ndim > 3 else weight.shape[0]
    rows, scaled_rows = weight.reshape(outputs, -1), scaled.reshape(outputs, -1)
    largest = np.arange(outputs), np.abs(scaled_rows).argmax(1)
    with np.errstate(all="ignore"):
        before, after = rows[largest], scaled_rows[largest]
        signs = np.copysign(1, before) * np.copysign(1, after)  # all that a row of zeros has
        factors = np.where(after == 0, signs, before / after)[:, None]
        corrections = rows.view(np.int32) - _estimate(scaled, factors)
    small = corrections.astype(np.int8)
    return Deferred(partial(_unscale, held, factors, small)) if np.array_equal(small, corrections) else None
