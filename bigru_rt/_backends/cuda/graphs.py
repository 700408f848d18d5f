"""One engine's cache of captured graphs."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple, TypeVar

from ..._errors import FallbackWarning
from ..._oom import is_out_of_memory
from .device import Gpu

T = TypeVar("T")
MOST_GRAPHS = 48
MOST_MEMORY = 1 / 8  # of the device, not counting the newest graph


class Entry(NamedTuple):
    graph: Any
    memory: float


class Graphs:
    def __init__(self, gpu: Gpu, fallback_reasons: list[str]) -> None:
        self.gpu, self.can_capture = gpu, True
        self._fallback_reasons = fallback_reasons
        self._cached: dict[Hashable, Entry] = {}  # the least recently used comes first

    def get(self, key: Hashable, build: Callable[[], T]) -> T | None:
        """What `build` captures, or None once a capture has failed. The GPU must be borrowed."""
        if key not in self._cached and self.can_capture:
            self._make_room()
            self._add(key, build)
        if key not in self._cached:
            return None
        self._cached[key] = entry = self._cached.pop(key)
        return entry.graph

    def _make_room(self) -> None:
        while len(self._cached) >= MOST_GRAPHS or sum(e.memory for e in self._cached.values()) > MOST_MEMORY:
            self.gpu.synchronize()
            del self._cached[next(iter(self._cached))]

    def _add(self, key: Hashable, build: Callable[[], Any]) -> None:
        before = self.gpu.reserved_share()
        try:
            self._cached[key] = Entry(build(), max(self.gpu.reserved_share() - before, 0))
        except RuntimeError as error:
            if is_out_of_memory(error):
                raise
            cause = str(error).strip().partition("\n")[0]
            self.can_capture = False
            self._fallback_reasons.append(f"CUDA graphs are off, since a capture failed: {cause}")
            warnings.warn(f"bigru_rt: {self._fallback_reasons[-1]}", FallbackWarning, stacklevel=2)
