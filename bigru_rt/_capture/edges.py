"""The lengths at which a model's branches go the other way, read from the guards of its plan."""

from __future__ import annotations

import bisect
import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._plan.graph import Node, Plan
from .._plan.sizes import Number, evaluate_real, symbol, symbols_in
from .numbers import ON_LENGTH, ON_VALUE
from .probes import LONG

Sizes = tuple[int, ...]
_LONGEST = 4200
_CLEAR_OF_EDGE = (0, 6, 10)  # the edge itself is verified, and lengths beyond it are recorded
_MOST_CALLS, _MOST_ELEMENTS = 20_000, 2**24
_HOLDS: dict[str, Callable[[float], bool]] = {
    "lt": lambda gap: gap < 0,
    "le": lambda gap: gap <= 0,
    "eq": lambda gap: gap == 0,
    "ne": lambda gap: gap != 0,
}


class Affordable(TorchFunctionMode):
    """Stops a run that would take too long, or too much memory, to record."""

    calls = 0

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        self.calls += 1
        if self.calls > _MOST_CALLS or (isinstance(result, Tensor) and _is_large_and_new(result)):
            raise OverflowError("too large to record")
        return result


def _is_large_and_new(tensor: Tensor) -> bool:
    return tensor.numel() > _MOST_ELEMENTS and not tensor._is_view()


def _comparison(test: Node, held: Number) -> tuple[Callable[[float], bool], Number, Number] | None:
    """How a test depends on the gap between two numbers. `held` stands for a number in a tensor."""
    if test.op == "size":
        return _HOLDS["ne"], test["dim"], 0
    if (holds := _HOLDS.get(test.attrs.get("fn", ""))) is None or test.rank:
        return None
    a, b = test.inputs
    if holds is _HOLDS["eq"] and b.op == "const" and not b["value"] and (inner := _comparison(a, held)):
        return (lambda gap: not inner[0](gap)), inner[1], inner[2]
    first, second = (
        x["dim"] if x.op == "size" else float(x["value"]) if x.op == "const" else held for x in (a, b)
    )
    return holds, first, second


def _failing(holds: Callable[[float], bool], gap: Callable[[int], float]) -> Iterator[int]:
    """A few lengths at which the comparison fails, next to those at which it holds."""

    def has_crossed(n: int) -> bool:
        return (gap(n) > 0, gap(n) < 0) != (gap(LONG) > 0, gap(LONG) < 0)

    lengths = [*range(1, LONG + 1)]
    if has_crossed(_LONGEST):
        crossing = bisect.bisect(range(_LONGEST), False, LONG, key=has_crossed)
        lengths += range(crossing, crossing + 2 * _CLEAR_OF_EDGE[-1])
    failing = [n for n in lengths if not holds(gap(n))]
    if failing[:1] == [1]:  # the edge is at their other end
        failing.reverse()
    return (failing[k] for k in _CLEAR_OF_EDGE if k < len(failing))


def edges(plan: Plan, usual: Sequence[int], holds_lengths: bool) -> dict[Sizes, str]:
    """Sizes that fail a guard, with its reason. With `holds_lengths`, an input may hold another's length."""
    found: dict[Sizes, str] = {}
    count, unknown = len(usual), plan.symbols
    for guard in (effect for effect in plan.effects if effect.op == "guard"):
        reason, test = guard["reason"], guard.inputs[0]
        is_branch = reason.startswith((ON_LENGTH, ON_VALUE)) or test.attrs.get("fn") == "ne"
        if not is_branch or not (comparison := _comparison(test, symbol(unknown))):
            continue
        holds, a, b = comparison
        used = symbols_in(a) | symbols_in(b)
        is_of_inputs = max(used, default=0) < count
        if not used or not (is_of_inputs or holds_lengths):
            continue
        for varied in ([k] for k in used) if is_of_inputs else [range(unknown + 1)]:

            def sizes(n: int, varied: Sequence[int] = varied) -> Sizes:
                return tuple(n if k in varied or k >= count else usual[k] for k in range(unknown + 1))

            def gap(n: int, a: Number = a, b: Number = b) -> float:
                return evaluate_real(a, sizes(n)) - evaluate_real(b, sizes(n))

            with contextlib.suppress(ArithmeticError):
                found |= {sizes(n)[:count]: reason for n in _failing(holds, gap)}
    return found
