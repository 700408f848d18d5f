"""The table of operations. The modules of `ops` fill it, and the rest reads it as `node.definition`."""

from __future__ import annotations

import enum
import inspect
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar

from .sizes import Dim

if TYPE_CHECKING:
    from .graph import Node

Constructor = TypeVar("Constructor", bound=Callable[..., Any])


class Kind(enum.Enum):
    COMPUTE = enum.auto()  # a function of its operands and its shape, so constants fold through it
    VIEW = enum.auto()  # the same, but it only reads its operand in another order
    CONSTANT = enum.auto()
    INPUT = enum.auto()  # comes with the row
    STEP_INPUT = enum.auto()  # changes from step to step
    LOOP_INPUT = enum.auto()  # changes from turn to turn
    EFFECT = enum.auto()  # runs for what it checks or sets; nothing reads its value
    OPAQUE = enum.auto()  # depends on more than its operands


@dataclass(frozen=True)
class Definition:
    # The shape rule. Its annotations give the types of the attributes; a `shape` argument is told the shape.
    construct: Callable[..., Node] | None = None
    # The meaning, in NumPy. It takes the constructor's arguments, with arrays for nodes and ints for sizes.
    evaluate: Callable[..., Any] | None = None
    kind: Kind = Kind.COMPUTE

    matrices: tuple[int, ...] = ()  # the operands that backends pack, and round to the chosen precision
    biases: tuple[int, ...] = ()  # the other operands that must be constants
    table: int | None = None  # the operand whose first axis is indexed; an index outside it faults the row

    # How many of the result's last axes it mixes. The axes before them are independent, so one of them may be
    # time; every operand but the weights and the table begins with those. None where there are no such axes.
    core_axes: int | None = None
    # For a recurrence whose result [..., length, n] is its state at each position, from operand 1 on: the
    # operation for one position, on the same operands. It gives None if the recurrence looks ahead.
    step: Callable[..., Node | None] | None = None

    # Sizes that fault the row if they are negative, besides those of its shape.
    conditions: Callable[[Node], Iterable[Dim]] = lambda node: ()
    needs_host: Callable[[Node], bool] = lambda node: False  # so that it cannot be in a CUDA graph
    multiply_adds: Callable[[Node], Dim] = lambda node: 0
    describe: Callable[[Node], str] = lambda node: node.op.replace("_", " ")  # empty where it is no work

    @property
    def weights(self) -> list[int]:
        return sorted(self.matrices + self.biases)

    @cached_property
    def argument_types(self) -> dict[str, str]:
        assert self.construct is not None
        return inspect.get_annotations(self.construct)


DEFINITIONS: dict[str, Definition] = {}
UNDEFINED_OPERATION = Definition(kind=Kind.OPAQUE)  # of the markers that only a recording holds


def operation(
    evaluate: Callable[..., Any] | None = None, **traits: Any
) -> Callable[[Constructor], Constructor]:
    """Enters a constructor in the table, under its own name."""

    def enter(construct: Constructor) -> Constructor:
        DEFINITIONS[construct.__name__.lstrip("_")] = Definition(construct, evaluate, **traits)
        return construct

    return enter
