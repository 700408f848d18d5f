"""Loops that end on a tensor's value, as a speech synthesiser's does.

The branch is told which way to go, so that the loop can be recorded with any number of turns.
"""

from __future__ import annotations

import contextlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch.overrides import TorchFunctionMode

from .._plan import ops
from .._plan.graph import Node, Plan
from .._plan.rewriting import fold_up
from .arguments import name_of
from .loop_watchers import Enough
from .time_loops import FEWEST_TURNS
from .trace import Stop, Trace, user_line

MOST_TURNS = 4096  # a loop with no bound of its own goes to the model's code beyond this


class Steering(TorchFunctionMode):
    """Makes the branch at a line go on for some turns, without recording anything."""

    def __init__(self, line: str, goes_on: bool, turns: int | None) -> None:
        super().__init__()
        self.asked = 0
        self._line, self._goes_on, self._turns = line, goes_on, turns

    def answer(self, outcome: bool) -> bool:
        if user_line() != self._line:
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
    __lt__, __le__, __gt__, __ge__, __eq__, __ne__ = map(_steered, ("lt", "le", "gt", "ge", "eq", "ne"))  # type: ignore[assignment]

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


def find_stop(trace: Trace, run: Callable[[], object]) -> Stop | None:
    """The first repeated branch of a recording that ends its loop. `run` calls the model."""
    for line, outcomes in trace.branches.items():
        goes_on = outcomes[0] if len(outcomes) > 1 else not outcomes[0]
        if len(set(outcomes[:-1])) > 1:
            continue
        with contextlib.suppress(Exception):  # it may be an assertion
            if _turns(run, Steering(line, goes_on, FEWEST_TURNS)) == FEWEST_TURNS:
                most = _turns(run, Steering(line, goes_on, None))
                if most > FEWEST_TURNS + 2:
                    return Stop(line, goes_on, 0, min(most, MOST_TURNS), must_stop=most > MOST_TURNS)
    return None


def with_turns(stop: Stop, taken: Sequence[int]) -> Iterator[Stop]:
    """The stop at numbers of turns that are unlike these."""
    counts = sorted(range(FEWEST_TURNS, min(stop.most, 24)), key=lambda n: (n in taken, abs(n - 9)))
    return (stop._replace(turns=count) for count in counts)


def never_stopping(plan: Plan) -> Plan:
    """The plan with each loop running to its bound."""

    def combine(node: Node, inputs: list[Node]) -> Node:
        if node.op == "scan" and node["stops"]:
            inputs[1 + 2 * node["states"] + node["outputs"]] = ops.const(0)
        return ops.rebuild(node, inputs)

    memo: dict[Node, Node] = {}
    return plan.mapped(lambda node: fold_up(node, memo, combine))
