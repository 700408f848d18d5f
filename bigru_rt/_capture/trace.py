"""What a recording has learned so far: symbols, guards, and the step that each belongs to.

Besides the plan's operations, a trace holds three of its own, which `steps.py` removes: `carry` marks
a value entering a step from an earlier one, `fed` is the token of one step, and `unsupported` stands for
a result that has no plan, which matters only if something needs it.
"""

from __future__ import annotations

import contextvars
import math
import os
import sys
from collections import defaultdict
from collections.abc import Callable
from dataclasses import replace
from typing import Any, NamedTuple

import torch

from .._plan import build, ops
from .._plan.graph import Node, ordered
from .._plan.interning import Interner
from .._plan.rewriting import fold_up, is_fixed, value_of
from .._plan.simplify import without_concats
from .._plan.sizes import Dim, Shape, Size, at_least, evaluate, maximum, minimum, product, symbol
from .time_loops import TimeLoops

_OURS = tuple(os.path.join(folder, "") for folder in (*torch.__path__, os.path.dirname(__file__)))
active: contextvars.ContextVar[Trace] = contextvars.ContextVar("trace")
# While a TorchScript graph runs, what gives the source line of its present node.
interpreted_line = contextvars.ContextVar[Callable[[], str] | None]("interpreted_line", default=None)


class Unsupported(Exception):
    """The model does something that a plan cannot express."""


def user_line() -> str:
    if source_line := interpreted_line.get():
        return source_line()
    frame = sys._getframe(1)
    while frame.f_back and frame.f_code.co_filename.startswith(_OURS):
        frame = frame.f_back
    return f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"


class Pin(NamedTuple):
    """A guard that a tensor which Python has read still holds the same values."""

    phase: int
    guard: Node
    line: str


class Trace:
    def __init__(self, symbols: list[int]) -> None:
        self.symbols = list(symbols)  # their values in this recording
        self.input_symbols = len(symbols)
        self.phase = 0  # 0 is the start, and k the k-th step
        self.guards: dict[int, list[Node]] = defaultdict(list)  # phase 0 holds the binds too
        self.scalars: dict[Node, float] = {}  # what single-element tensors held
        self.exact: set[Node] = set()  # integers that could outgrow float32
        self.pins: dict[Node, Pin] = {}
        self.escaped: dict[float, Size | Node] = {}  # plain numbers that Python may have derived from these
        self.numbers: dict[float, Size | Node] = {}  # the traced numbers that Python holds, by value
        self.size_escaped = False
        self.is_own_loop = False
        self.loops = TimeLoops()
        self._not_negative: list[Dim] = [0]  # what guards have made certain
        self._bound: dict[Node, Size] = {}
        self._intern = Interner()
        self._resolved: dict[Node, Node] = {}
        self._interned: dict[Node, Node] = {}
        self._phases: dict[Node, int] = {}
        self._constant: dict[Node, bool] = {}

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
            leaves = ("given", "size", "fed", "carry", "host", "unsupported")
            return is_fixed(each) and each.op not in leaves and all(below)

        return fold_up(node, self._constant, combine)

    def guard(self, test: Node, what: str) -> None:
        node = ops.guard(build.squeeze(test), f"{what} at {user_line()}")
        if not self.is_constant(test):
            self.guards[self.phase if self.phase_of(test) else 0].append(node)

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

    def assume_equal(self, a: Dim, b: Dim) -> None:
        if self.value(a) != self.value(b):
            raise Unsupported(f"the sizes {a} and {b} differ")
        if not (self.at_least(a, b) and self.at_least(b, a)):
            self.guard(build.apply("eq", ops.size(a), ops.size(b)), "sizes that must agree")
            self._not_negative += [a - b, b - a]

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
        self.assume_equal(dim, self.value(dim))
        return self.value(dim)

    def dim(self, number: Dim | Node, least: int = 1) -> Dim:
        """A number as a size. One that comes from a tensor becomes a symbol, and must be `least` or more."""
        if not isinstance(number, Node):
            if not isinstance(number, (int, Size)):
                raise Unsupported(f"{number!r} is used as a size")
            return number
        self.used(number)
        scalar = build.squeeze(number)
        if self.is_constant(scalar):
            return int(value_of(scalar))
        key = self.resolved(scalar)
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

    def pin(self, node: Node, seen: Node, what: str) -> None:
        """Python has read a tensor. Unless it uses the value in a way that we follow, it must not change."""
        # Padded, so that at another size it is this guard that fails.
        count = product(seen.shape)
        values = build.narrow(build.concat([build.flatten(node), build.flatten(seen)], 0), 0, 0, count)
        same = build.reduce(build.apply("eq", values, build.flatten(seen)), 0, "min")
        for dim, fixed in zip(node.shape, seen.shape):
            same = build.apply("min", same, build.apply("eq", ops.size(dim), ops.size(fixed)))
        self.pins[node] = Pin(
            self.phase, ops.guard(build.squeeze(same), f"{what} at {user_line()}"), user_line()
        )

    def used(self, node: Node) -> None:
        """Python's use of a number is in the trace, so the reads behind it need no pin."""
        waiting = [node]
        while waiting and self.pins:
            each = waiting.pop()
            if self.pins.pop(each, None) is None and each in self.scalars:
                waiting.extend(each.inputs)

    def handed_out(self, size: Size) -> None:
        """`math` and NumPy give plain floats, but those of a size are easy to tell by their value."""
        value, node = self.value(size), ops.size(size)
        if value > 4:
            self.loops.lengths.setdefault(value, size)
        if value > 2 and math.log(value) not in self.escaped:
            root = build.apply("sqrt", node)
            self.escaped[math.log(value)] = build.apply("log", node)
            if value & (value - 1) and 1000 % value and not math.sqrt(value).is_integer():
                self.escaped[math.sqrt(value)] = root
                self.escaped[1 / math.sqrt(value)] = self.escaped[value**-0.5] = build.apply("div", 1, root)
                self.escaped[1 / value] = build.apply("div", 1, node)

    def recognised(self, value: float, otherwise: Any) -> Any:
        """The source of a number that comes back as a tensor's contents, through code we cannot see."""
        source = self.escaped.get(value, self.numbers.get(value))
        is_token = isinstance(source, Node) and source.op == "fed" and source["phase"] == self.phase
        return source if source is not None and (abs(value) > 4 or is_token) else otherwise

    def escape(self, value: float, source: Size | Node) -> None:
        """Python has made a plain number. If the same value comes back, it is taken to be that one."""
        is_size = isinstance(source, Size) or not any(n.op in ("given", "fed") for n in ordered([source]))
        self.size_escaped |= is_size
        if abs(value) > 4:  # smaller ones are as likely to be axes
            self.escaped[value] = source
