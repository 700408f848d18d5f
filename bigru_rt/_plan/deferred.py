"""A constant that an engine holds in its own form, so that the plan need not hold it a second time."""

from __future__ import annotations

import weakref
from collections.abc import Callable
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
