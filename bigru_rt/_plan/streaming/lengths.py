"""How a plan's sizes follow the length of its signal, and which lengths the plan takes."""

from __future__ import annotations

import bisect
import contextlib
import functools
import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple

from .. import ops
from ..evaluate import GuardError, evaluate_nodes
from ..graph import Node, Plan, ordered
from ..sizes import Dim, Number, Real, Size, evaluate, evaluate_real
from .patterns import Pattern, needs_no_input, pattern_of

_LONGEST_HOP = 2**16
_LONG = 2**24  # frames; no size changes its ways beyond this
_DOUBLINGS = 40
_ROUNDINGS = ("int", "floor", "ceil", "trunc", "round")


class NotCausal(Exception):
    """The model cannot be computed frame by frame."""


class Length(NamedTuple):
    """A size that grows by `rate` with every hop of the signal."""

    rate: int
    offsets: tuple[int, ...]  # for each remainder of the signal's length by the hop

    def at(self, frames: int) -> int:
        hops, remainder = divmod(frames, len(self.offsets))
        return hops * self.rate + self.offsets[remainder]


def _terms(x: Number) -> tuple[str, tuple[Number, ...]]:
    """A size or a Real as a function of simpler ones."""
    if isinstance(x, Real):
        return x.fn, x.operands
    assert isinstance(x, Size)
    (atoms, factor), *others = x.terms
    if others:
        return "add", tuple(Size((term,)) if term[0] else term[1] for term in x.terms)
    if factor != 1 or len(atoms) > 1:
        return "mul", (factor, *(Size((((atom,), 1),)) for atom in atoms))
    kind, left, right = atoms[0]
    return kind, {"symbol": (), "int": (left,)}.get(kind, (left, right))


@functools.lru_cache(4096)
def _slope(x: Number, frames: int) -> Fraction:
    """By how much it grows with each frame, on average, near this length."""
    if not isinstance(x, (Size, Real)):
        return Fraction(0)
    fn, operands = _terms(x)
    slopes = [_slope(operand, frames) for operand in operands]
    values = [Fraction(evaluate_real(each, [frames])).limit_denominator(_LONGEST_HOP) for each in operands]
    if fn == "symbol":
        return Fraction(1)
    if fn == "add" or fn in _ROUNDINGS or not any(slopes):
        return sum(slopes, Fraction(0))
    if fn == "sub":
        return slopes[0] - slopes[1]
    if fn in ("min", "max"):
        return slopes[values.index({"min": min, "max": max}[fn](values))]
    if fn == "div" and not slopes[1]:
        return slopes[0] / values[1]
    if fn == "mul" and sum(map(bool, slopes)) == 1:
        return math.prod((slope or value for slope, value in zip(slopes, values)), start=Fraction(1))
    raise NotCausal(f"a size, {x}, does not grow in step with the signal")


@functools.lru_cache(4096)
def _period(x: Number) -> int:
    """After how many frames all the roundings in it repeat."""
    if not isinstance(x, (Size, Real)):
        return 1
    fn, operands = _terms(x)
    period = math.lcm(*map(_period, operands))
    if fn in _ROUNDINGS or (fn == "div" and isinstance(x, Size)):
        with contextlib.suppress(NotCausal, ArithmeticError):  # whatever needs such a size is refused later
            return math.lcm(period, _slope(x, _LONG).denominator)
    return period


def _sizes_of(node: Node) -> list[Number]:
    return [*node.shape, *node.attrs.get("start", ()), *([node["dim"]] if node.op == "size" else [])]


def is_about_sizes(guard: Node) -> bool:
    return all(x.is_static and x.op not in ("given", "host") for x in ordered([guard]))


def holds_at(guard: Node, frames: int) -> bool:
    try:
        evaluate_nodes(ordered([guard]), {}, [frames])
    except (GuardError, ArithmeticError):
        return False
    return True


def _fits(size: Dim, frames: int) -> bool:
    try:
        return evaluate(size, [frames]) >= 0
    except ArithmeticError:
        return False


class Lengths:
    """Of a plan with one symbol."""

    def __init__(self, plan: Plan) -> None:
        sizes = dict.fromkeys(size for node in plan.nodes for size in _sizes_of(node))
        self.hop = math.lcm(*map(_period, sizes))
        if self.hop > _LONGEST_HOP:
            raise NotCausal(f"its strides repeat only after {self.hop} frames")
        self._conditions = list(
            dict.fromkeys(size for node in plan.nodes if node.op == "view" for size in ops.conditions(node))
        )
        limits = [
            (self._longest(functools.partial(holds_at, x), x["reason"]), x["reason"])
            for x in plan.effects
            if x.op == "guard" and is_about_sizes(x)
        ]
        table = "a table with too few positions"
        limits += [(self._longest(functools.partial(_fits, x), table), table) for x in self._conditions]
        # The longest signal that the plan takes, and why.
        self.longest, self.limit = min([(math.inf, ""), *limits])
        # Sizes are measured here, where slices no longer meet the ends of a short signal.
        self._usual = int(min(self.longest + 1, _LONG) // self.hop - 1) * self.hop
        self._known: dict[Dim, Length] = {}
        self.pattern = functools.cache(self._pattern)

    def _longest(self, holds: Callable[[int], bool], reason: str) -> float:
        trials = sorted({self.hop * (2**k + more) for k in range(_DOUBLINGS) for more in (0, 1)})
        if any(holds(trials[-1] + phase) for phase in range(self.hop)):
            return math.inf
        passed = [frames for frames in trials if holds(frames)]
        if len(passed) < 3 or passed != trials[trials.index(passed[0]) :][: len(passed)]:
            raise NotCausal(f"it depends on the signal's length, through {reason}")
        multiples = range(passed[-1], 2 * passed[-1] + 1, self.hop)
        longest = multiples[bisect.bisect(multiples, False, key=lambda n: not holds(n)) - 1]
        return next(frames for frames in range(longest, longest + self.hop + 1) if not holds(frames + 1))

    def of(self, dim: Dim) -> Length:
        if dim not in self._known:
            rate = _slope(dim, self._usual) * self.hop
            if rate.denominator != 1 or rate < 0:
                raise NotCausal(f"a size, {dim}, does not grow in step with the signal")
            before = self._usual // self.hop * int(rate)
            offsets = (evaluate(dim, [self._usual + k]) - before for k in range(self.hop))
            self._known[dim] = Length(int(rate), tuple(offsets))
        return self._known[dim]

    def fixed(self, dim: Dim) -> int | None:
        """Its value, if that is the same for all but short signals."""
        if isinstance(dim, int):
            return dim
        rate, offsets = self.of(dim)
        return offsets[0] if not rate and len(set(offsets)) == 1 else None

    def time_axis(self, node: Node) -> int | None:
        axes = [k for k, dim in enumerate(node.shape) if self.fixed(dim) is None]
        if len(axes) > 1:
            raise NotCausal("it relates every position to every other, as attention does")
        return axes[0] if axes else None

    def _pattern(self, node: Node, increase: int) -> Pattern | None:
        """For a node that repeats with every hop, but for this increase."""
        time = self.time_axis(node)
        if time is None or not (rate := self.of(node.shape[time]).rate) or not needs_no_input(node):
            return None
        return pattern_of(node, time, self.hop, rate, increase)

    def shortest(self) -> int:
        """The fewest frames for which the sizes that were asked for are as `of` says."""

        def is_regular(frames: int) -> bool:
            sizes = ((evaluate(dim, [frames]), known.at(frames)) for dim, known in self._known.items())
            fits = all(_fits(size, frames) for size in self._conditions)
            return fits and all(max(true, 0) == max(said, 0) for true, said in sizes)

        return 1 + bisect.bisect(range(1, self._usual), False, key=is_regular)
