"""What a recording has learned so far: symbols, guards, and the step that each belongs to.

Besides the plan's operations, a trace holds three of its own, which `steps.py` removes: `carry` marks
a value entering a step from an earlier one, `fed` is the token of one step, and `unsupported` stands for
a result that has no plan, which matters only if something needs it.
"""

from __future__ import annotations

import contextvars
import functools
import os
import sys
import traceback
from collections import defaultdict
from collections.abc import Callable, Hashable
from dataclasses import dataclass, field, replace
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import torch

from .._plan import build, ops
from .._plan.definitions import Kind
from .._plan.graph import Node
from .._plan.interning import Interner
from .._plan.rewriting import fold_up, is_fixed, value_of
from .._plan.simplify import without_concats
from .._plan.sizes import Dim, Shape, Size, at_least, evaluate, maximum, minimum, product, symbol
from . import bytecode
from .arguments import to_array
from .time_loops import FEWEST_TURNS, TimeLoops

SourcePlace = tuple[str, Hashable]  # a line, and an expression on it
_OURS = tuple(
    os.path.join(folder, "") for folder in (*torch.__path__, *np.__path__, os.path.dirname(__file__))
)
_PACKAGE = os.path.join(os.path.dirname(os.path.dirname(__file__)), "")
_PYTHONS = os.path.join(os.path.dirname(os.__file__), "")
RUNS_OUT, STOPS = "a loop that does not stop", "a loop that stops early"
AT_ONCE = "a loop that stops at its first turn"
active: contextvars.ContextVar[Trace] = contextvars.ContextVar("trace")
# While a TorchScript graph runs, what gives the source line of its present node.
interpreted_line = contextvars.ContextVar[Callable[[], str] | None]("interpreted_line", default=None)


class Unsupported(Exception):
    """The model does something that a plan cannot express."""


@functools.lru_cache(maxsize=1024)
def is_library_file(filename: str) -> bool:
    return filename.startswith(_OURS) or (filename.startswith(_PYTHONS) and "-packages" not in filename)


def user_frame() -> FrameType:
    frame = sys._getframe(1)
    while frame.f_back and is_library_file(frame.f_code.co_filename):
        frame = frame.f_back
    return frame


def user_line() -> str:
    if source_line := interpreted_line.get():
        return source_line()
    frame = user_frame()
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


def raised_at(error: Exception) -> str:
    """Words for the user's last line on the way to the error, if there was one."""
    for frame in reversed(traceback.extract_tb(error.__traceback__)):
        if not is_library_file(frame.filename) and not frame.filename.startswith(_PACKAGE):
            return f" at {os.path.basename(frame.filename)}:{frame.lineno}"
    return ""


def user_place() -> SourcePlace:
    """Tells apart the tests on one line."""
    return user_line(), bytecode.position(user_frame())


def call_site() -> Hashable:
    """The whole way to the running instruction, which is the same in each turn of a loop."""
    frame, places = sys._getframe(1).f_back, []
    while frame is not None:
        places.append((id(frame.f_code), frame.f_lasti))
        frame = frame.f_back
    return *places, interpreted_line.get() and user_line()


class Repeat(NamedTuple):
    """Python has made one thing for each of a run-time number of positions."""

    turns: Size
    value: int
    guard: Node  # that the count keeps its value; it goes if the loop is rolled


class Stop(NamedTuple):
    """A branch on a tensor's value that ends a loop."""

    place: SourcePlace
    goes_on: bool  # the outcome with which the loop turns again
    turns: int | None  # to record; None runs the loop to its bound, which is then guarded
    most: int  # the loop's own bound


@dataclass
class _Counter:
    """A plain integer that rises by one between comparisons with a run-time number, as in `while t < n`."""

    bound: Dim | Node
    first: int
    last: int
    outcome: bool  # of the first comparison
    guards: list[Node] = field(default_factory=list)  # of the later ones


class Trace:
    def __init__(self, symbols: list[int], vocabulary: int = 0, stop: Stop | None = None) -> None:
        self.symbols = list(symbols)  # their values in this recording
        self.input_symbols, self.vocabulary = len(symbols), vocabulary
        self.is_one_turn = False  # whether the whole recording is to become the body of a loop
        self.phase = 0  # 0 is the start, and k the k-th step
        self.site: Hashable = None  # of the call that is being recorded, once there is a loop
        self.guards: dict[int, list[Node]] = defaultdict(list)  # phase 0 holds the binds too
        self.scalars: dict[Node, float] = {}  # what single-element tensors held
        self.integers: dict[Node, Node] = {}  # for each guard that integers are exact, those integers
        self.magnitudes: dict[Node, float] = {}
        self.repeats: dict[Size, Repeat] = {}
        self.branches: dict[SourcePlace, list[bool]] = defaultdict(list)  # the start's outcomes, by place
        self.packings: dict[Node, Any] = {}  # of several sequences, by their batch sizes
        self.spells = False  # words may be results
        self.has_float64 = False  # Python's floats come in as tensors
        self.stop, self._stop_tests = stop, list[Node]()
        self._is_past_stop = False
        self._counters: dict[SourcePlace, _Counter] = {}
        self.loops = TimeLoops(self.value, self.interned)
        self._not_negative: list[Dim] = [0]  # what guards have made certain
        self._not_zero: set[Dim] = set()
        self._bound: dict[Node, Dim] = {}
        self._intern = Interner()
        self._resolved: dict[Node, Node] = {}
        self._interned: dict[Node, Node] = {}
        self._phases: dict[Node, int] = {}
        self._constant: dict[Node, bool] = {}

    @property
    def has_loops(self) -> bool:
        return bool(self.repeats or self.stop) or any(x.guards for x in self._counters.values())

    def value(self, dim: Dim) -> int:
        return evaluate(dim, self.symbols)

    def resolved(self, node: Node) -> Node:
        """The node as a function of inputs and tokens alone. Equal computations give the same object."""

        def combine(each: Node, inputs: list[Node]) -> Node:
            if each.op == "carry":
                return inputs[0]
            return self._intern(without_concats(ops.rebuild(each, inputs)))

        return fold_up(node, self._resolved, combine)

    def interned(self, node: Node) -> Node:
        """Like `resolved`, but within one step: what enters it stays marked."""

        def combine(each: Node, inputs: list[Node]) -> Node:
            new = replace(each, inputs=tuple(inputs)) if each.op == "carry" else ops.rebuild(each, inputs)
            return self._intern(without_concats(new))

        return fold_up(node, self._interned, combine)

    def phase_of(self, node: Node) -> int:
        """The last step whose token or state the node needs."""
        return fold_up(node, self._phases, lambda each, below: max([each.attrs.get("phase", 0), *below]))

    def needs_token(self, node: Node) -> bool:
        return self.phase_of(self.resolved(node)) > 0

    def is_constant(self, node: Node) -> bool:
        def combine(each: Node, below: list[bool]) -> bool:
            return each.kind in (Kind.COMPUTE, Kind.VIEW, Kind.CONSTANT) and is_fixed(each) and all(below)

        return fold_up(node, self._constant, combine)

    def guard(self, test: Node, what: str) -> Node | None:
        if self.is_constant(test):
            if not value_of(test).all():
                raise Unsupported(f"{what} at {user_line()}")
            return None
        node = ops.guard(build.squeeze(test), f"{what} at {user_line()}")
        self.guards[self.phase if self.phase_of(test) else 0].append(node)
        return node

    def branch(self, test: Node, outcome: bool, what: str) -> bool:
        """Python has asked whether the test holds."""
        if self.stop is not None and self.stop.place == user_place() and not self.phase:
            return self._turn(test, self.stop)
        if self._guard_outcome(test, outcome, what) and not self.phase:
            self.branches[user_place()].append(outcome)
        return outcome

    def _guard_outcome(self, test: Node, outcome: bool, what: str) -> Node | None:
        return self.guard(test if outcome else build.apply("eq", test, 0), what)

    def _turn(self, test: Node, stop: Stop) -> bool:
        """Sends the loop round again, or ends it and makes its number of turns a size."""
        self._stop_tests.append(self.interned(build.apply("eq" if stop.goes_on else "ne", test, 0)))
        self._is_past_stop = len(self._stop_tests) >= (stop.turns or stop.most)
        if stop.turns is None:
            self._guard_outcome(test, stop.goes_on, STOPS)
        if stop.turns is None or not self._is_past_stop:
            return stop.goes_on
        most = self._bound_of(stop)
        turns, stopped = self.loops.until(tuple(self._stop_tests), most)
        self.scalars[turns] = stop.turns
        length = self.dim(turns)
        assert isinstance(length, Size)
        self.loops.ended(stop.turns, length, most)
        # Each goes if the plan turns out to be right without it.
        self.guard(build.select(stopped, 0, length - 1), RUNS_OUT)
        self.guard(build.apply("le", 2, ops.size(length)), AT_ONCE)
        return not stop.goes_on

    def _bound_of(self, stop: Stop) -> Dim:
        """The size that bounds the loop, if one does. A loop may test once more or less than it turns."""
        for counter in self._counters.values():
            if counter.guards and abs(self.value(self._turns_of(counter)) - stop.most) <= 1:
                self._end_count(counter)
        near = (x for offset in (0, 1, -1) for x in self.repeats.values() if x.value + offset == stop.most)
        return next((x.turns + stop.most - x.value for x in near), stop.most)

    def counts(self, value: int, bound: Dim | Node, test: Node, outcome: bool, what: str) -> bool:
        """Python has compared a plain integer with the bound. Returns whether it is a loop's counter."""
        if self.phase:
            return False
        if isinstance(bound, Node):
            self.scalars[self.resolved(bound)] = self.scalars[bound]
            bound = self.resolved(bound)
        counter = self._counters.get(user_place())
        if counter is None or counter.bound != bound or counter.last + 1 != value:
            self._counters[user_place()] = _Counter(bound, value, value, outcome)
            return False
        counter.last = value
        self.branches.pop(user_place(), None)
        counter.guards += filter(None, [self._guard_outcome(test, outcome, what)])
        if outcome != counter.outcome:
            self._end_count(counter)
        return True

    def counter_bounds(self) -> list[Node]:
        return [x.bound for x in self._counters.values() if x.guards and isinstance(x.bound, Node)]

    def _turns_of(self, counter: _Counter) -> Dim:
        return self.dim(counter.bound, least=0) - counter.first

    def _end_count(self, counter: _Counter) -> None:
        """The counter bounds a loop, so it is one over a range."""
        self.repeat(self._turns_of(counter))
        self.guards[0] = [guard for guard in self.guards[0] if guard not in counter.guards]

    def counted(self, number: int) -> Dim:
        """After a loop with a stop, a plain number that is near its number of turns is taken to follow it."""
        length = self.loops.length_of(number) if self._is_past_stop else None
        return number if length is None else length

    def repeat(self, count: Dim) -> None:
        if isinstance(count, Size) and count not in self.repeats:
            value = self.value(count)
            same = build.apply("eq", ops.size(count), value)
            guard = ops.guard(same, f"a Python loop over a length at {user_line()}")
            self.guards[0].append(guard)
            self.repeats[count] = Repeat(count, value, guard)
            if value >= FEWEST_TURNS:
                self.loops.lengths.setdefault(value, count)

    def at_least(self, a: Dim, b: Dim) -> bool:
        return any(at_least(a - b, known) for known in self._not_negative)

    def minimum(self, a: Dim, b: Dim) -> Dim:
        return b if self.at_least(a, b) else a if self.at_least(b, a) else minimum(a, b)

    def maximum(self, a: Dim, b: Dim) -> Dim:
        return a if self.at_least(a, b) else b if self.at_least(b, a) else maximum(a, b)

    def assume_at_least(self, a: Dim, b: Dim, what: str) -> None:
        if not self.at_least(a, b):
            self.guard(build.apply("le", ops.size(b), ops.size(a)), what)
            self._not_negative.append(a - b)

    def assume_equal(self, a: Dim, b: Dim, what: str = "sizes that must agree") -> None:
        if self.value(a) != self.value(b):
            raise Unsupported(f"the sizes {a} and {b} differ")
        if not (self.at_least(a, b) and self.at_least(b, a)):
            self.guard(build.apply("eq", ops.size(a), ops.size(b)), what)
            self._not_negative += [a - b, b - a]

    def assume_different(self, a: Dim, b: Dim, what: str) -> None:
        if not (self.at_least(a, b + 1) or self.at_least(b, a + 1) or a - b in self._not_zero):
            self.guard(build.apply("ne", ops.size(a), ops.size(b)), what)
            self._not_zero |= {a - b, b - a}

    def assume_broadcast(self, shapes: list[Shape], target: Shape | None = None) -> Shape:
        target = build.common_shape(shapes) if target is None else target
        for shape in shapes:
            for dim, wanted in zip(reversed(shape), reversed(target)):
                if dim != 1:
                    self.assume_equal(dim, wanted)
        return target

    def static(self, dim: Dim | Node) -> int:
        """A size that the plan needs fixed."""
        dim = self.dim(dim)
        self.assume_equal(dim, self.value(dim), "a size that the plan needs fixed")
        return self.value(dim)

    def dim(self, number: Dim | Node, least: int = 1) -> Dim:
        """A number as a size. One that comes from a tensor becomes a symbol, and must be `least` or more."""
        if not isinstance(number, Node):
            if not isinstance(number, (int, Size)):
                raise Unsupported(f"{number!r} is used as a size")
            return number
        scalar = build.squeeze(number)
        if self.is_constant(scalar):
            return int(value_of(scalar))
        key = self.resolved(scalar)
        if key.op == "size" and isinstance(key["dim"], Size):
            return key["dim"]
        if key not in self._bound:
            if self.needs_token(scalar) or number not in self.scalars:
                raise Unsupported("a size depends on the decoded tokens")
            value = int(self.scalars[number])
            sign, shift = (-1, 0) if value < 0 else (1, 1 - min(least, value))
            bound = (
                key if (sign, shift) == (1, 0) else build.apply("add", build.apply("mul", key, sign), shift)
            )
            self.guards[0].append(ops.bind(bound, len(self.symbols)))
            size = (symbol(len(self.symbols)) - shift) * sign
            assert isinstance(size, Size)
            self._bound[key] = size
            self.symbols.append(sign * value + shift)
        return self._bound[key]

    def equate(self, scalar: Node, size: Dim) -> None:
        """Says that a tensor always holds this size."""
        self._bound[self.resolved(scalar)] = size

    def pin(self, node: Node, tensor: torch.Tensor, what: str) -> None:
        """Python has read all of a tensor, so it must not change."""
        seen = ops.const(to_array(tensor).copy())
        # Padded, so that at another size it is this guard that fails.
        count = product(seen.shape)
        values = build.narrow(build.concat([build.flatten(node), build.flatten(seen)], 0), 0, 0, count)
        differing = build.reduce(build.apply("ne", values, build.flatten(seen)), 0, "sum")
        for dim, fixed in zip(node.shape, seen.shape):
            differing = build.apply("add", differing, build.apply("ne", ops.size(dim), ops.size(fixed)))
        self.guard(build.apply("eq", differing, 0), what)
