"""Some of a batch's rows, in one place: on the CPU, on a GPU, or in the user's own code."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any, NamedTuple, TypeVar

import numpy as np

from .._exit import pause_if_exiting
from .core import Core
from .engines import Placement, raise_if_host_memory

T = TypeVar("T")


class Located(NamedTuple):
    places: np.ndarray  # in the batch, ascending
    value: Any  # a backend's `Rows` or `Decoding`
    placement: Placement | None  # None in the user's code


class Part:
    """A `Located` to keep between calls. It does not keep a GPU's memory once the model has left it."""

    __slots__ = ("__weakref__", "is_replayed", "on_host", "places")

    def __init__(self, located: Located) -> None:
        self.places, value, placement = located
        self.is_replayed = placement is None
        self.on_host: Located | None = located
        if placement is not None and placement.is_gpu:
            self.on_host, placement.held[self] = None, value


def visit(
    core: Core,
    part: Part,
    use: Callable[[Located], T],
    rebuild: Callable[[Placement, np.ndarray], Iterable[Located]],
) -> list[T]:
    """The results of `use` on the part; or, if it has lost its GPU, on whatever `rebuild` makes of its rows.

    `use` may run again after it has run out of GPU memory, so it must change nothing but its argument.
    """
    pause_if_exiting()
    if part.on_host is not None:
        try:
            return [use(part.on_host)]
        except RuntimeError as error:
            raise_if_host_memory(error)
            raise

    def attempt(placement: Placement) -> list[T]:
        value = placement.held.get(part)
        if value is None:
            return [*map(use, rebuild(placement, part.places))]
        return [use(Located(part.places, value, placement))]

    return core.run(attempt)
