"""One node for each distinct computation."""

from __future__ import annotations

from collections.abc import Hashable

from .deferred import Deferred
from .graph import Node

COMPARED_BY_CONTENT = 4096  # elements; larger constants are the same only if they share their memory


def signature(node: Node) -> Hashable:
    """All that tells two nodes apart, but for their inputs."""
    if node.op == "const":
        value = node.attrs["value"]
        if isinstance(value, Deferred):
            return node.shape, value
        return node.shape, value.tobytes() if value.size <= COMPARED_BY_CONTENT else value.ctypes.data
    if node.op == "host":
        return (
            node.op,
            node.shape,
            getattr(node["call"], "key", node["call"]),
        )  # `key`: equal if they act alike
    # repr, so that a NaN attribute equals itself
    attrs = (repr(value) if isinstance(value, float) else value for value in node.attrs.values())
    return node.op, node.shape, *attrs


class Interner:
    def __init__(self) -> None:
        self._nodes: dict[Hashable, Node] = {}

    def __call__(self, node: Node) -> Node:
        """The first node like this one. Its inputs must have been interned."""
        return self._nodes.setdefault((signature(node), node.inputs), node)
