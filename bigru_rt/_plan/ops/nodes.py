"""What every constructor needs, and construction by name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..definitions import DEFINITIONS
from ..graph import Node
from ..sizes import Dim, Shape, at_least, evaluate

MAX_RANK = 6


class PlanError(ValueError):
    """The operands do not fit the operation."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise PlanError(message)


def new_node(op: str, inputs: Sequence[Node], shape: Sequence[Dim], **attrs: Any) -> Node:
    require(len(shape) <= MAX_RANK, f"{op} has more than {MAX_RANK} axes")
    require(all(not isinstance(dim, int) or dim >= 0 for dim in shape), f"{op} has a negative size")
    return Node(op, tuple(inputs), tuple(shape), attrs)


def construct(op: str, inputs: Sequence[Node], shape: Shape, attrs: dict[str, Any]) -> Node:
    """Any operation by name. `shape` counts only where the operands do not decide it."""
    definition = DEFINITIONS[op]
    assert definition.construct is not None
    told = {"shape": shape} if "shape" in definition.argument_types else {}
    return definition.construct(*inputs, **attrs, **told)


def rebuild(node: Node, inputs: Sequence[Node]) -> Node:
    """The same operation on other inputs."""
    return node if tuple(inputs) == node.inputs else construct(node.op, inputs, node.shape, node.attrs)


def conditions(node: Node) -> list[Dim]:
    """The sizes that must not be negative for the node to fit a row, less those that never are."""
    wanted = dict.fromkeys([*node.shape, *node.definition.conditions(node)])
    return [size for size in wanted if not at_least(size, 0)]


def concrete(shape: Shape, symbols: Sequence[int]) -> tuple[int, ...]:
    return tuple(evaluate(dim, symbols) for dim in shape)


def unlisted(node: Node) -> str:
    """The description of an operation that is no work."""
    return ""
