"""Results whose shape a recording cannot vouch for, such as that of `unique`.

A plan checks such a shape when it makes the result. But it makes only what its outputs need, so code that
uses the shape alone must be made to need the result.
"""

from __future__ import annotations

from collections.abc import Iterable

from .._plan import build
from .._plan.graph import Node
from .._plan.rewriting import fold_up
from .exactness import TOO_LARGE
from .trace import Trace


class GuessedShapes:
    def __init__(self, trace: Trace) -> None:
        self._trace = trace
        self._guessed: set[Node] = set()
        self._sources: dict[Node, tuple[Node, ...]] = {}

    def add(self, nodes: Iterable[Node]) -> None:
        self._guessed.update(nodes)

    def _combine(self, node: Node, below: list[tuple[Node, ...]]) -> tuple[Node, ...]:
        if node in self._guessed or (node.op == "unsupported" and node["reason"] != TOO_LARGE):
            return (node,)
        return tuple(dict.fromkeys(source for sources in below for source in sources))

    def rely_on(self, node: Node) -> None:
        """The node's shape has been used, and perhaps not its values."""
        for source in fold_up(node, self._sources, self._combine):
            nans = build.reduce(build.flatten(build.apply("ne", source, source)), 0, "sum")
            self._trace.guard(build.apply("le", 0, nans), "a size that depends on a tensor's values")
