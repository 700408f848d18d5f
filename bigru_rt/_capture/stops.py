"""Loops that end on a tensor's value, as a speech synthesiser's does.

The branch is told which way to go, so that the loop can be recorded with any number of turns.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator
from typing import Any

from torch.overrides import TorchFunctionMode

from .._plan import build, ops
from .._plan.graph import Node, Plan
from .._plan.rewriting import fold_up
from .arguments import name_of
from .loop_watchers import Enough
from .time_loops import FEWEST_TURNS
from .trace import SourcePlace, Stop, Trace, user_place

_RECORDED_TURNS = 7
MOST_TURNS = 4096  # a loop with no bound of its own goes to the model's code beyond this


class Steering(TorchFunctionMode):
    """Makes the branch at a place go on for some turns, without recording anything."""

    def __init__(self, place: SourcePlace, goes_on: bool, turns: int | None) -> None:
        super().__init__()
        self.asked = 0
        self._place, self._goes_on, self._turns = place, goes_on, turns

    def answer(self, outcome: bool) -> bool:
        if user_place() != self._place:
            return outcome
        self.asked += 1
        if self.asked > MOST_TURNS:
            raise Enough
        return self._goes_on != (self.asked == self._turns)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = function(*args, **(kwargs or {})), name_of(function)
        if name in ("__bool__", "item") and isinstance(result, bool):
            return self.answer(result)
        if name == "item" and isinstance(result, (int, float)):
            result = (_SteeredInt if isinstance(result, int) else _SteeredFloat)(result)
            result.steering = self
        return result


def _steered(name: str) -> Callable[..., Any]:
    def compare(self: Any, other: Any) -> Any:
        outcome = getattr(operator, name)(self.real, other)
        return self.steering.answer(outcome) if isinstance(outcome, bool) else outcome

    return compare


class _Steered:
    steering: Steering
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_steered, ("lt", "le", "gt", "ge", "eq", "ne"))

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.real)  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self.real)  # type: ignore[attr-defined]


class _SteeredInt(_Steered, int):
    pass


class _SteeredFloat(_Steered, float):
    pass


def _turns(run: Callable[[], object], steering: Steering) -> int:
    with steering, contextlib.suppress(Enough):
        run()
    return steering.asked


def most_turns(run: Callable[[], object], place: SourcePlace, goes_on: bool) -> int:
    return min(_turns(run, Steering(place, goes_on, None)), MOST_TURNS)


def find_stop(trace: Trace, run: Callable[[], object]) -> Stop | None:
    """A repeated branch of a recording that ends its loop; first one that did. `run` calls the model."""
    for place, outcomes in sorted(trace.branches.items(), key=lambda item: len(set(item[1])) == 1):
        if len(set(outcomes[:-1])) > 1:
            continue
        for goes_on in [outcomes[0]] if len(outcomes) > 1 else [not outcomes[0], outcomes[0]]:
            with contextlib.suppress(Exception):  # it may be an assertion
                if _turns(run, Steering(place, goes_on, FEWEST_TURNS)) == FEWEST_TURNS:
                    most = most_turns(run, place, goes_on)
                    if most > FEWEST_TURNS + 2:
                        return Stop(place, goes_on, None, most)
    return None


def with_turns(*stops: Stop) -> Iterator[Stop]:
    """Each with a number of turns of its own, which is not taken for its bound."""
    taken: list[int] = []
    for stop in stops:
        choices = (n for n in range(FEWEST_TURNS, stop.most) if n not in taken)
        taken.append(min(choices, key=lambda n: (stop.most - n <= 3, abs(n - _RECORDED_TURNS))))
        yield stop._replace(turns=taken[-1])


def stopping_at(plan: Plan, turns: int | None) -> Plan:
    """The plan with each loop taking so many turns, or running to its bound."""

    def combine(node: Node, inputs: list[Node]) -> Node:
        if node.op == "scan" and node["stops"]:
            stop = ops.const(0) if turns is None else build.apply("eq", inputs[0], turns - 1)
            inputs[1 + 2 * node["states"] + node["outputs"]] = stop
        return ops.rebuild(node, inputs)

    memo: dict[Node, Node] = {}
    return plan.mapped(lambda node: fold_up(node, memo, combine))
