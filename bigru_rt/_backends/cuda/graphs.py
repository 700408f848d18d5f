"""One engine's graphs, and when they are captured."""

from __future__ import annotations

import abc
import warnings
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from ..._errors import FallbackWarning
from ..._oom import is_out_of_memory
from .device import Gpu

MOST_GRAPHS = 256
MOST_MEMORY = 1 / 8  # of the device, not counting the newest graph
RUNS_BEFORE_CAPTURE = 2  # by then a shape has cost about as much as its capture will


class Graph(abc.ABC):
    """Work on fixed buffers. Until it is captured, Python launches the same kernels one by one."""

    uncaptured_runs = 0.0
    is_captured = False
    memory_bytes = 0  # that it holds, without the scratch memory that all graphs share

    @abc.abstractmethod
    def capture(self) -> None:
        """Leaves the buffers as they are."""


G = TypeVar("G", bound=Graph)


class Graphs:
    """Use it with the GPU borrowed."""

    def __init__(self, gpu: Gpu, fallback_reasons: list[str]) -> None:
        self.gpu, self.can_capture = gpu, True
        self._fallback_reasons = fallback_reasons
        self._cached: dict[Hashable, Any] = {}  # the least recently used comes first

    def get(self, key: Hashable, build: Callable[[], G]) -> G:
        if key not in self._cached:
            self._make_room()
        graph: G = self._cached.pop(key, None) or build()
        self._cached[key] = graph
        return graph

    def capture_if_due(self, graph: Graph) -> None:
        if self.can_capture and _is_due(graph) and self.gpu.other_threads.are_asleep():
            self._capture(graph)

    def capture_all(self) -> None:
        for graph in self._cached.values():
            if self.can_capture and graph.uncaptured_runs and not graph.is_captured:
                self._capture(graph)

    def describe(self) -> str:
        graphs = list(self._cached.values())
        text = f"shapes captured: {sum(graph.is_captured for graph in graphs)} of {len(graphs)} seen"
        if self.can_capture and any(g.uncaptured_runs > RUNS_BEFORE_CAPTURE and _is_due(g) for g in graphs):
            text += "; requests do not capture while other threads are at work, so call warm_up() first"
        return text

    def _make_room(self) -> None:
        cached, most_bytes = self._cached, MOST_MEMORY * self.gpu.memory_bytes
        while len(cached) >= MOST_GRAPHS or sum(graph.memory_bytes for graph in cached.values()) > most_bytes:
            self.gpu.synchronize()
            del cached[next(iter(cached))]

    def _capture(self, graph: Graph) -> None:
        try:
            graph.capture()
            graph.is_captured = True
        except (RuntimeError, ImportError) as error:
            if is_out_of_memory(error):
                raise
            cause = str(error).strip().partition("\n")[0]
            self.can_capture = False
            self._fallback_reasons.append(f"CUDA graphs are off, since a capture failed: {cause}")
            warnings.warn(f"bigru_rt: {self._fallback_reasons[-1]}", FallbackWarning, stacklevel=2)


def _is_due(graph: Graph) -> bool:
    return not graph.is_captured and graph.uncaptured_runs >= RUNS_BEFORE_CAPTURE
