"""Python numbers that remember where they came from: a tensor's size, or its value.

They are not `int` or `float`, whose values C code reads without asking. So each use is either followed here,
or goes through `escaped`, which guards that the value stays what it is.
"""

from __future__ import annotations

import math
import operator
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from .._plan import build, ops
from .._plan.graph import Node, ordered
from .._plan.sizes import Dim, Real, Size, maximum, minimum, real, to_int
from . import bytecode, exactness, list_lookups
from .trace import Trace, active, user_frame

ON_LENGTH, ON_VALUE = "a branch on a length", "a branch on a tensor's value"
_MOST_MEMBERS = 64  # of a set in which a number is looked for


def as_node(number: Any) -> Node:
    if isinstance(number, Node):
        return number
    return ops.size(number) if isinstance(number, (Size, Real)) else ops.const(number)


def is_token(source: object) -> bool:
    if not isinstance(source, Node):
        return False
    return is_token(source.inputs[0]) if source.op in ("view", "carry") else source.op == "fed"


def plain(number: Any) -> Any:
    return number.value if isinstance(number, Traced) else number


def traced(value: Any, source: Dim | Real | float | Node, trace: Trace) -> Any:
    if isinstance(source, (int, float)) or not isinstance(value, (int, float)):
        return value
    if isinstance(source, Node):
        trace.scalars[source] = value
    return (TracedInt if isinstance(value, int) else TracedFloat)(value, source, trace)


def is_traced(number: Any) -> bool:
    """Whether it is a number of the recording that is under way."""
    return isinstance(number, Traced) and number.trace is active.get(None)


def source_of(number: Any) -> Any:
    return number.source if is_traced(number) else plain(number)


def _in_float64(number: Any) -> Any:
    """The number as an operand of Python's float arithmetic. An integer from a tensor becomes a size."""
    source = source_of(number)
    if isinstance(source, Node) and isinstance(number, int) and not number.trace.needs_token(source):  # type: ignore[attr-defined]
        return active.get().dim(source, least=0)
    return source


def _quotient(a: Any, b: Any) -> Any:
    """Python's `a // b` for floats, which is not `floor(a / b)`."""
    return real("round", real("div", real("sub", a, _modulo(a, b)), b))


def _modulo(a: Any, b: Any) -> Any:
    rest = real("fmod", a, b)
    return real("add", rest, real("mul", b, real("lt", real("mul", rest, b), 0)))


_ON_SIZES: dict[str, Callable[..., Dim]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "floordiv": operator.floordiv,
    "mod": lambda a, b: a - a // b * b, "min": minimum, "max": maximum, "abs": lambda a: maximum(a, -a),
}  # fmt: skip
_ON_REALS: dict[str, Callable[..., Any]] = {"floordiv": _quotient, "mod": _modulo}
_ON_NODES: dict[str, Callable[..., Node]] = {
    "mod": exactness.remainder,
    "ceil": exactness.ceil,
    "log10": lambda x: build.apply("div", build.apply("log", x), math.log(10)),
}
_FLOAT32_ONLY = ("sin", "cos", "tanh", "log1p", "expm1", "erf")


def computed(fn: str, value: Any, *operands: Any) -> Any:
    """`value`, which Python has worked out as `fn(*operands)`, with its source."""
    if not any(map(is_traced, operands)):
        return value
    trace, sources = active.get(), [source_of(x) for x in operands]
    if isinstance(value, int) and fn in _ON_SIZES and all(isinstance(x, (int, Size)) for x in sources):
        return traced(value, _ON_SIZES[fn](*sources), trace)
    if isinstance(value, float) and all(isinstance(x, int) or not _is_node(x) for x in operands):
        sources = [_in_float64(x) for x in operands]
    if fn not in _FLOAT32_ONLY and not any(isinstance(x, Node) for x in sources):
        result = _ON_REALS[fn](*sources) if fn in _ON_REALS else real(fn, *sources)
        return traced(value, to_int(result) if isinstance(value, int) else result, trace)
    if isinstance(value, int) and max(abs(plain(x)) for x in (value, *operands)) >= exactness.FLOAT32_EXACT:
        for operand in operands:
            escaped(operand)
        return value
    nodes = [as_node(x) for x in sources]
    if trace.has_float64 and fn in ("floor", "ceil", "trunc", "round"):
        exactness.require_off_boundary(trace, nodes[0])
    if fn in ("div", "floordiv", "mod"):
        exactness.require_divisor(trace, nodes[1])
    of_integers = all(isinstance(x, int) for x in operands)
    if fn == "floordiv":
        node = exactness.floor_divide(nodes[0], nodes[1], of_integers)
    else:
        node = _ON_NODES[fn](*nodes) if fn in _ON_NODES else build.apply(fn, *nodes)
    if isinstance(value, int):
        exactness.require_integers(trace, node, nodes, of_integers)
    return traced(value, node, trace)


def _is_node(number: Any) -> bool:
    return isinstance(source_of(number), Node)


def _scalar(other: Any) -> Any:
    return other.item() if isinstance(other, np.generic) else other


def _binary(compute: Callable[[Any, Any], Any], fn: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    def run(a: Any, b: Any) -> Any:
        if not (isinstance(a, (int, float)) and isinstance(b, (int, float))):
            return NotImplemented
        return computed(fn, compute(plain(a), plain(b)), a, b)

    return lambda self, other: run(self, _scalar(other)), lambda self, other: run(_scalar(other), self)


def _unary(compute: Callable[[Any], Any], fn: str) -> Callable[..., Any]:
    return lambda self: computed(fn, compute(self.value), self)


def _assume_order(trace: Trace, fn: str, x: Dim, y: Dim, what: str) -> None:
    """Guards that a comparison of sizes keeps its outcome."""
    a, b = trace.value(x), trace.value(y)
    if fn in ("lt", "le"):
        strict = int(fn == "lt")
        larger, smaller = (y, x + strict) if b >= a + strict else (x, y + 1 - strict)
        trace.assume_at_least(larger, smaller, what)
    elif a == b:
        trace.assume_equal(x, y, what)
    else:
        trace.assume_different(x, y, what)


def _compared(fn: str, a: Any, b: Any, what: str | None = None) -> Any:
    if not (isinstance(a, (int, float)) and isinstance(b, (int, float))):
        return NotImplemented
    outcome = getattr(operator, fn)(plain(a), plain(b))
    if (a is b and isinstance(a, int)) or not (is_traced(a) or is_traced(b)):
        return outcome
    trace, x, y = active.get(), source_of(a), source_of(b)
    if what is None and isinstance(a, int) and isinstance(b, int) and is_traced(a) != is_traced(b):
        counter, bound = (y, x) if is_traced(a) else (x, y)
        test = build.apply(fn, as_node(x), as_node(y))
        if trace.counts(counter, bound, test, outcome, ON_VALUE if isinstance(bound, Node) else ON_LENGTH):
            return outcome
    if isinstance(x, (int, Size)) and isinstance(y, (int, Size)):
        _assume_order(trace, fn, x, y, what or ON_LENGTH)
        return outcome
    if isinstance(x, Node) or isinstance(y, Node):
        test = build.apply(fn, as_node(x), as_node(y))
    else:
        test = as_node(real("sub", 1, real("eq", x, y)) if fn == "ne" else real(fn, x, y))
    is_of_sizes = all(n.op in ("size", "const", "elementwise") for n in ordered([test]))
    return trace.branch(test, outcome, what or (ON_LENGTH if is_of_sizes else ON_VALUE))


def _comparison(fn: str) -> tuple[Callable[..., Any], Callable[..., Any]]:
    return lambda a, b: _compared(fn, a, _scalar(b)), lambda a, b: _compared(fn, _scalar(b), a)


def _opaque(name: str) -> Callable[..., Any]:
    """An operation that is not followed."""
    return lambda self, *others: getattr(self.escaped(), name)(*map(escaped, others))


def escaped(number: Any) -> Any:
    return number.escaped() if isinstance(number, Traced) else number


class _Guarded:
    """Answers C++, which asks a symbolic number's node for its value."""

    def __init__(self, number: Traced) -> None:
        self._number = number

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if not name.startswith("is_"):
            return lambda *_: self._number.escaped()
        facts = {"is_int": isinstance(self._number, int), "is_float": isinstance(self._number, float)}
        return lambda *_: facts.get(name, False)


class Traced:
    __add__, __radd__ = _binary(operator.add, "add")
    __sub__, __rsub__ = _binary(operator.sub, "sub")
    __mul__, __rmul__ = _binary(operator.mul, "mul")
    __floordiv__, __rfloordiv__ = _binary(operator.floordiv, "floordiv")
    __mod__, __rmod__ = _binary(operator.mod, "mod")
    __truediv__, __rtruediv__ = _binary(operator.truediv, "div")
    __pow__, __rpow__ = _binary(operator.pow, "pow")
    __abs__ = _unary(abs, "abs")
    __eq__, __ne__ = _comparison("eq")[0], _comparison("ne")[0]
    __lt__, __gt__ = _comparison("lt")
    __le__, __ge__ = _comparison("le")
    as_integer_ratio = _opaque("as_integer_ratio")

    def __init__(self, value: Any, source: Size | Real | Node, trace: Trace) -> None:
        self.value, self.source, self.trace = value, source, trace

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.value)  # for isinstance

    def escaped(self) -> Any:
        """The plain number, for code that cannot be followed."""
        if is_traced(self) and not bytecode.is_printing(user_frame()):
            kind = "token" if is_token(self.source) else "value" if _is_node(self) else "length"
            _compared("eq", self, self.value, f"a {kind} that Python uses as a plain number")
        return self.value

    def __index__(self) -> int:
        trace = self.trace
        if is_traced(self) and trace.has_loops and not trace.phase and bytecode.is_slicing(user_frame()):
            trace.repeat(trace.dim(self.source, least=0))  # type: ignore[arg-type]  # some turns of a loop
            return operator.index(self.value)
        if _is_node(self) and not trace.phase and list_lookups.follow(sys._getframe(1), self):
            return operator.index(self.value)
        return operator.index(self.escaped())

    def __int__(self) -> int:
        return int(self.escaped())

    def __float__(self) -> float:
        return float(self.escaped())

    @property
    def node(self) -> _Guarded:
        return _Guarded(self)

    def __hash__(self) -> int:
        if not is_traced(self):
            return hash(self.value)
        caller = sys._getframe(1)
        members = bytecode.searched(caller)
        if members is not None and len(members) <= _MOST_MEMBERS:
            any(self == member for member in members)  # each comparison leaves its guard
            return hash(self.value)
        if isinstance(self.source, Size) and "TypeError" in caller.f_code.co_names:
            # As with torch's own symbolic sizes, so that libraries such as einops skip their caches.
            raise TypeError("a length cannot be a key while the model is recorded")
        return hash(self.escaped())

    def __format__(self, spec: str) -> str:
        is_torchs = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")  # a message
        return format(self.value if is_torchs else self.escaped(), spec)

    def __repr__(self) -> str:
        is_torchs = sys._getframe(1).f_globals.get("__name__", "").startswith("torch.")
        return repr(self.value if is_torchs else self.escaped())

    def __bool__(self) -> bool:
        return self != 0

    def __neg__(self) -> Any:
        return self * -1

    def __pos__(self) -> Any:
        return self

    def __divmod__(self, other: Any) -> tuple[Any, Any]:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> tuple[Any, Any]:
        return other // self, other % self

    def __deepcopy__(self, memo: Any = None) -> Traced:
        return self

    __copy__ = item = __deepcopy__

    def __reduce_ex__(self, protocol: Any) -> tuple[type, tuple[Any]]:
        return type(self.value), (self.escaped(),)

    def astype(self, dtype: Any) -> Any:
        """For what NumPy would have returned as one of its scalars."""
        return as_float(self) if np.dtype(dtype).kind == "f" else math.trunc(self)  # type: ignore[arg-type]

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        return np.array(self.escaped(), dtype)

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *inputs: Any, **options: Any) -> Any:
        inputs = tuple(x.item() if type(x) is np.ndarray and not x.ndim else _scalar(x) for x in inputs)
        if method == "__call__" and not options and all(isinstance(x, (int, float)) for x in inputs):
            if ufunc.__name__ in _UFUNCS:
                return _UFUNCS[ufunc.__name__](*inputs)
        elif any(hasattr(x, "__torch_function__") for x in inputs):
            return NotImplemented  # a traced array or a tensor takes it from here
        return getattr(ufunc, method)(*map(escaped, inputs), **options)


class TracedInt(Traced, torch.SymInt):
    """A SymInt only so that PyTorch accepts it wherever it takes an integer."""

    __and__, __rand__, __or__, __ror__ = map(_opaque, ("__and__", "__rand__", "__or__", "__ror__"))
    __xor__, __rxor__, bit_length = map(_opaque, ("__xor__", "__rxor__", "bit_length"))
    __floor__ = __ceil__ = __trunc__ = Traced.__pos__
    numerator, denominator = property(Traced.escaped), 1

    def __round__(self, digits: int | None = None) -> Any:
        return self if digits is None or digits >= 0 else round(self.escaped(), digits)

    def __mul__(self, other: Any) -> Any:
        if not isinstance(other, (list, tuple)):
            return super().__mul__(other)
        if is_traced(self):
            self.trace.repeat(self.trace.dim(source_of(self)))
        return other * self.value

    __rmul__ = __mul__

    def __invert__(self) -> Any:
        return -self - 1

    def __rshift__(self, bits: Any) -> Any:
        return self // 2**bits

    def __lshift__(self, bits: Any) -> Any:
        return self * 2**bits

    def __rlshift__(self, other: Any) -> Any:
        return other * 2**self

    def __rrshift__(self, other: Any) -> Any:
        return other // 2**self


class TracedFloat(Traced, torch.SymFloat):
    __floor__ = _unary(math.floor, "floor")
    __ceil__ = _unary(math.ceil, "ceil")
    __trunc__ = _unary(math.trunc, "trunc")

    def __round__(self, digits: int | None = None) -> Any:
        if digits is None:
            return computed("round", round(self.value), self)
        if isinstance(self.source, Node):  # no less exact than the float32 that it came from
            return as_float(round(self * 10**digits)) / 10**digits
        return round(self.escaped(), digits)

    def is_integer(self) -> bool:
        return self == math.floor(self)


def as_float(number: Any) -> Any:
    if not (is_traced(number) and isinstance(number, int)):
        return number if is_traced(number) else float(plain(number))
    return number * 1.0


def extreme(fn: str, a: Any, b: Any) -> Any:
    """`min(a, b)` or `max(a, b)`. Where one is an int and one a float, the result's type is a branch."""
    choose = min if fn == "min" else max
    if isinstance(a, int) != isinstance(b, int):
        a, b = as_float(a), as_float(b)
    return computed(fn, choose(plain(a), plain(b)), a, b)


def function_of(fn: str) -> Callable[..., Any]:
    """A function of `math`."""
    return lambda *operands: computed(fn, getattr(math, fn)(*map(plain, operands)), *operands)


MATH = {fn: function_of(fn) for fn in ("sqrt", "log", "log2", "log10", "exp", "pow", "fmod", *_FLOAT32_ONLY)}
_UFUNCS: dict[str, Callable[..., Any]] = {
    **{name: MATH[name] for name in MATH.keys() - {"pow", "fmod"}},
    "add": operator.add, "subtract": operator.sub, "multiply": operator.mul, "divide": operator.truediv,
    "floor_divide": operator.floordiv, "remainder": operator.mod, "power": operator.pow, "absolute": abs,
    "negative": operator.neg, "square": lambda x: x * x, "equal": operator.eq, "not_equal": operator.ne,
    "less": operator.lt, "less_equal": operator.le, "greater": operator.gt, "greater_equal": operator.ge,
    "floor": lambda x: as_float(math.floor(x)), "ceil": lambda x: as_float(math.ceil(x)),
    "rint": lambda x: as_float(round(x)), "minimum": lambda a, b: extreme("min", a, b),
    "maximum": lambda a, b: extreme("max", a, b),
}  # fmt: skip
