"""Python numbers that remember where they came from: a tensor's size, or its value."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import Any

from .._plan import build, ops
from .._plan.graph import Node, ordered
from .._plan.sizes import Dim, Size
from .trace import Trace, active, user_line

_ON_LENGTH = "a branch on a length"


def as_node(number: Any) -> Node:
    if isinstance(number, Node):
        return number
    return ops.size(number) if isinstance(number, Size) else ops.const(number)


def floor_divide(a: Node, b: Node) -> Node:
    return build.apply("floor", build.apply("div", a, b))


def remainder(a: Node, b: Node) -> Node:
    return build.apply("sub", a, build.apply("mul", floor_divide(a, b), b))


def ceil(x: Node) -> Node:
    return build.apply("neg", build.apply("floor", build.apply("neg", x)))


def is_token(source: Size | Node) -> bool:
    if isinstance(source, Size):
        return False
    return is_token(source.inputs[0]) if source.op in ("view", "carry") else source.op == "fed"


def plain(number: Any) -> Any:
    if isinstance(number, TracedInt):
        return int.__int__(number)
    return float.__float__(number) if isinstance(number, TracedFloat) else number


def traced(value: Any, source: Dim | Node, trace: Trace) -> Any:
    if isinstance(source, int) or not isinstance(value, (int, float)):
        return value
    number: Any = TracedInt(value) if isinstance(value, int) else TracedFloat(value)
    number.source, number.trace = source, trace
    trace.numbers[plain(value)] = source
    if isinstance(source, Size):
        trace.handed_out(source)
    else:
        trace.scalars[source] = value
    return number


def _operand(number: Any) -> Any:
    return number.source if isinstance(number, _Traced) else number


def _arithmetic(
    compute: Callable[[Any, Any], Any],
    on_nodes: str | Callable[[Node, Node], Node],
    on_sizes: Callable[[Any, Any], Dim] | None = None,
) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def run(trace: Trace, a: Any, b: Any) -> Any:
        if not (isinstance(a, (int, float)) and isinstance(b, (int, float))):
            return NotImplemented
        value, x, y = compute(plain(a), plain(b)), _operand(a), _operand(b)
        if active.get(None) is not trace:
            return value
        if on_sizes and isinstance(x, (int, Size)) and isinstance(y, (int, Size)):
            return traced(value, on_sizes(x, y), trace)
        x, y = as_node(x), as_node(y)
        node = build.apply(on_nodes, x, y) if isinstance(on_nodes, str) else on_nodes(x, y)
        if isinstance(value, int) and on_nodes in ("mul", "pow"):
            trace.exact.add(node)
        return traced(value, node, trace)

    return lambda self, other: run(self.trace, self, other), lambda self, other: run(self.trace, other, self)


def _unary(compute: Callable[[Any], Any], on_node: Callable[[Node], Node]) -> Callable[..., Any]:
    def run(self: _Traced) -> Any:
        return traced(compute(plain(self)), on_node(as_node(self.source)), self.trace)

    return run


def _assume_order(trace: Trace, fn: str, x: Dim, y: Dim) -> None:
    """Guards that a comparison of sizes keeps its outcome."""
    a, b = trace.value(x), trace.value(y)
    if fn in ("lt", "le"):
        strict = int(fn == "lt")
        larger, smaller = (y, x + strict) if b >= a + strict else (x, y + 1 - strict)
        trace.assume_at_least(larger, smaller, _ON_LENGTH)
    elif a == b:
        trace.assume_at_least(x, y, _ON_LENGTH)
        trace.assume_at_least(y, x, _ON_LENGTH)
    elif not (trace.at_least(x, y + 1) or trace.at_least(y, x + 1)):
        trace.guard(build.apply("ne", ops.size(x), ops.size(y)), _ON_LENGTH)


def _comparison(fn: str, swap: bool = False) -> Callable[..., Any]:
    def run(self: _Traced, other: Any) -> Any:
        if not isinstance(other, (int, float)):
            return NotImplemented
        a, b = (other, self) if swap else (self, other)
        outcome, x, y, trace = getattr(operator, fn)(plain(a), plain(b)), _operand(a), _operand(b), self.trace
        if active.get(None) is not trace or (self.is_key and fn == "eq" and outcome):
            self.is_key = False
            return outcome
        on_sizes = isinstance(x, (int, Size)) and isinstance(y, (int, Size))
        if on_sizes:
            _assume_order(trace, fn, x, y)
            return outcome
        x, y = as_node(x), as_node(y)
        trace.used(x)
        trace.used(y)
        test = build.apply(fn, x, y)
        is_of_sizes = all(n.op in ("size", "const", "elementwise") for n in ordered([test]))
        what = _ON_LENGTH if is_of_sizes else "a branch on a tensor's value"
        trace.guard(test if outcome else build.apply("eq", test, 0), what)
        return outcome

    return run


class _Traced:
    source: Size | Node
    trace: Trace
    is_key = False  # a dict has just taken its hash, and will compare it with the key that it finds

    __add__, __radd__ = _arithmetic(operator.add, "add", operator.add)
    __sub__, __rsub__ = _arithmetic(operator.sub, "sub", operator.sub)
    __mul__, __rmul__ = _arithmetic(operator.mul, "mul", operator.mul)
    __floordiv__, __rfloordiv__ = _arithmetic(operator.floordiv, floor_divide, operator.floordiv)
    __mod__, __rmod__ = _arithmetic(operator.mod, remainder, lambda a, b: a - a // b * b)
    __truediv__, __rtruediv__ = _arithmetic(operator.truediv, "div")
    __pow__, __rpow__ = _arithmetic(operator.pow, "pow")
    __abs__ = _unary(abs, lambda x: build.apply("abs", x))
    __floor__ = _unary(math.floor, lambda x: build.apply("floor", x))
    __ceil__ = _unary(math.ceil, ceil)
    __eq__, __ne__ = _comparison("eq"), _comparison("ne")
    __lt__, __gt__ = _comparison("lt"), _comparison("lt", swap=True)
    __le__, __ge__ = _comparison("le"), _comparison("le", swap=True)

    def __neg__(self) -> Any:
        return 0 - self

    def __bool__(self) -> bool:
        return self != 0

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __int__(self) -> int:
        value = int(plain(self))
        source = self.source if isinstance(self, int) else build.apply("trunc", as_node(self.source))
        if isinstance(source, Node):
            self.trace.scalars[source] = value
        self.trace.escape(value, source)
        return value

    def __float__(self) -> float:
        self.trace.escape(plain(self), self.source)
        return float(plain(self))

    def __hash__(self) -> int:
        if isinstance(self.source, Size) and active.get(None) is self.trace:
            # As with torch's own symbolic sizes, so that libraries such as einops skip their caches.
            raise TypeError(f"a length is used as a key at {user_line()}")
        # A look-up by a token is how a loop prints its words; any other is a branch that we cannot follow.
        self.is_key = self.trace.is_own_loop and is_token(self.source)
        if not self.is_key:
            self.__eq__(plain(self))
        return hash(plain(self))

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return type(plain(self)), (plain(self),)


def _opaque(name: str) -> Callable[..., Any]:
    """Bit operations are not followed, so the number has to stay what it is."""

    def run(self: TracedInt, other: Any) -> Any:
        self.__eq__(plain(self))
        return getattr(plain(self), name)(plain(other))

    return run


class TracedInt(_Traced, int):
    __and__ = __rand__ = _opaque("__and__")
    __or__ = __ror__ = _opaque("__or__")
    __xor__ = __rxor__ = _opaque("__xor__")

    def __rshift__(self, bits: int) -> Any:
        return self // 2**bits

    def __lshift__(self, bits: int) -> Any:
        return self * 2**bits


class TracedFloat(_Traced, float):
    pass
