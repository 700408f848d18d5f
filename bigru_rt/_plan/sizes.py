"""Sizes that are known only when a row arrives, as polynomials in the row's symbols.

A symbol is the length of an input axis, or a number that a `bind` node reads from a tensor.
Every symbol is at least 1. Equal polynomials compare equal, and a constant is a plain int.
Python's float arithmetic on sizes is a `Real`, which `to_int` turns into a size again.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import operator
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

Dim: TypeAlias = "int | Size"
Shape: TypeAlias = "tuple[Dim, ...]"
Number: TypeAlias = "int | float | Size | Real"
Term: TypeAlias = "tuple[tuple[Atom, ...], int]"


class Atom(NamedTuple):
    """`symbol` (whose index is `left`), or `div` (rounding down), `min` or `max` of two sizes, or
    `int` of the Real `left`.
    """

    kind: str
    left: Any
    right: Any = 0


@dataclass(frozen=True)
class Size:
    """A sum of terms, each a product of atoms times an integer."""

    terms: tuple[Term, ...]

    def __add__(self, other: Dim) -> Dim:
        return _collect([*self.terms, *terms_of(other)])

    def __mul__(self, other: Dim) -> Dim:
        return _collect((a + b, m * n) for a, m in self.terms for b, n in terms_of(other))

    __radd__, __rmul__ = __add__, __mul__

    def __neg__(self) -> Dim:
        return self * -1

    def __sub__(self, other: Dim) -> Dim:
        return self + -other

    def __rsub__(self, other: Dim) -> Dim:
        return -self + other

    def __floordiv__(self, other: Dim) -> Dim:
        return floor_divide(self, other)

    def __rfloordiv__(self, other: Dim) -> Dim:
        return floor_divide(other, self)

    # Sizes share their parts, so without these caches a deep one would take exponential time.
    def __hash__(self) -> int:
        return self._hash

    def __repr__(self) -> str:
        return self._text

    @functools.cached_property
    def _hash(self) -> int:
        return hash(self.terms)

    def __reduce__(self) -> tuple[type, tuple[Any]]:
        return Size, (self.terms,)  # another process hashes strings differently

    @functools.cached_property
    def _text(self) -> str:
        def name(atom: Atom) -> str:
            if atom.kind == "int":
                return f"int({atom.left})"
            return f"n{atom.left}" if atom.kind == "symbol" else f"{atom.kind}({atom.left}, {atom.right})"

        products = ([str(n)] * (n != 1 or not atoms) + [*map(name, atoms)] for atoms, n in self.terms)
        return " + ".join("*".join(factors) for factors in products).replace("+ -", "- ")


@dataclass(frozen=True)
class Real:
    """A function of `REAL_FUNCTIONS` in float64. Its operands are Reals, sizes and floats."""

    fn: str
    operands: tuple[Number, ...]

    def __repr__(self) -> str:
        return f"{self.fn}({', '.join(map(repr, self.operands))})"


def terms_of(dim: Dim) -> tuple[Term, ...]:
    return dim.terms if isinstance(dim, Size) else (((), dim),)


def is_polynomial(dim: Dim) -> bool:
    return all(atom.kind == "symbol" for atoms, _ in terms_of(dim) for atom in atoms)


def _collect(terms: Iterable[Term]) -> Dim:
    total: Counter[tuple[Atom, ...]] = Counter()
    for atoms, factor in terms:
        total[tuple(sorted(atoms, key=repr))] += factor
    kept = sorted(((atoms, n) for atoms, n in total.items() if n), key=lambda t: (-len(t[0]), repr(t[0])))
    return Size(tuple(kept)) if any(atoms for atoms, _ in kept) else total[()]


def _atom(kind: str, left: Number, right: Dim = 0) -> Size:
    return Size((((Atom(kind, left, right),), 1),))


def symbol(index: int) -> Size:
    return _atom("symbol", index)


def product(dims: Iterable[Dim]) -> Dim:
    total: Dim = 1
    for dim in dims:
        total = total * dim
    return total


def floor_divide(a: Dim, b: Dim) -> Dim:
    if isinstance(b, int):
        if isinstance(a, int):
            return a // b
        if b < 0:
            return floor_divide(-a, -b)
        whole = _collect((atoms, n // b) for atoms, n in a.terms if not atoms or n % b == 0)
        rest = a - whole * b
        return whole if isinstance(rest, int) else whole + _atom("div", rest, b)
    quotient = _exact_quotient(a, b)
    return _atom("div", a, b) if quotient is None else quotient


def _exact_quotient(a: Dim, b: Size) -> Dim | None:
    """Polynomial long division, which is what resolves the -1 of a reshape."""
    lead, factor = b.terms[0]
    quotient: Dim = 0
    for _ in range(len(terms_of(a)) + 1):
        if a == 0:
            return quotient
        divisible = [(t, n) for t, n in terms_of(a) if n % factor == 0 and Counter(lead) <= Counter(t)]
        if not divisible:
            break
        atoms, n = divisible[0]
        part = _collect([(tuple((Counter(atoms) - Counter(lead)).elements()), n // factor)])
        a, quotient = a - part * b, quotient + part
    return None


@functools.lru_cache(maxsize=8192)
def bounds(dim: Dim) -> tuple[float, float]:
    """An interval that holds the size for every row."""
    low = high = 0.0
    for atoms, factor in terms_of(dim):
        span = (float(factor), float(factor))
        for atom in atoms:
            corners = [x * y if x and y else 0.0 for x in span for y in _atom_bounds(atom)]
            span = (min(corners), max(corners))
        low, high = low + span[0], high + span[1]
    return low, high


def _atom_bounds(atom: Atom) -> tuple[float, float]:
    if atom.kind == "symbol":
        return 1, math.inf
    if atom.kind == "int":
        return _real_bounds(Real("trunc", (atom.left,)))
    (a, b), (c, d) = bounds(atom.left), bounds(atom.right)
    if atom.kind != "div":
        return _OPERATORS[atom.kind](a, c), _OPERATORS[atom.kind](b, d)
    if a < 0 or c < 1:
        return -math.inf, math.inf
    return a // d, b if math.isinf(b) else b // c


def _real_bounds(x: Number) -> tuple[float, float]:
    if not isinstance(x, Real):
        return bounds(x) if isinstance(x, Size) else (x, x)
    spans = [_real_bounds(operand) for operand in x.operands]
    if x.fn in ("lt", "le", "eq", "abs"):
        return 0, math.inf if x.fn == "abs" else 1
    # The others are monotonic in each operand, so their extremes lie at the corners.
    if x.fn not in ("pow", "fmod") and not (x.fn == "div" and spans[1][0] <= 0 <= spans[1][1]):
        with contextlib.suppress(ArithmeticError, ValueError):
            corners = [REAL_FUNCTIONS[x.fn](*corner) for corner in itertools.product(*spans)]
            if not any(map(math.isnan, corners)):
                return min(corners), max(corners)
    return -math.inf, math.inf


def at_least(a: Dim, b: Dim) -> bool:
    """Whether a >= b is certain."""
    return bounds(a - b)[0] >= 0


def minimum(a: Dim, b: Dim) -> Dim:
    return b if at_least(a, b) else a if at_least(b, a) else _atom("min", *sorted((a, b), key=repr))


def maximum(a: Dim, b: Dim) -> Dim:
    return a if at_least(a, b) else b if at_least(b, a) else _atom("max", *sorted((a, b), key=repr))


_OPERATORS: dict[str, Callable[[Any, Any], Any]] = {"div": operator.floordiv, "min": min, "max": max}


def evaluate(dim: Dim, symbols: Sequence[int]) -> int:
    """The size for one row. Raises ArithmeticError where it has no value."""
    if isinstance(dim, int):
        return dim
    total = 0
    for atoms, factor in dim.terms:
        for kind, left, right in atoms:
            if kind == "symbol":
                factor *= int(symbols[left])
            elif kind == "int":
                factor *= _truncated(evaluate_real(left, symbols))
            else:
                factor *= _OPERATORS[kind](evaluate(left, symbols), evaluate(right, symbols))
        total += factor
    return total


def symbols_in(x: Number) -> set[int]:
    if not isinstance(x, Size):
        return set().union(*map(symbols_in, x.operands)) if isinstance(x, Real) else set()
    found: set[int] = set()
    for atoms, _ in x.terms:
        for kind, left, right in atoms:
            found |= {left} if kind == "symbol" else symbols_in(left) | symbols_in(right)
    return found


def _keeping_infinity(rounding: Callable[[float], int]) -> Callable[[float], float]:
    return lambda x: rounding(x) if math.isfinite(x) else x


_UNARY_REALS: dict[str, Callable[..., float]] = {
    "sqrt": math.sqrt, "log": math.log, "log2": math.log2, "log10": math.log10, "exp": math.exp, "abs": abs,
    "floor": _keeping_infinity(math.floor), "ceil": _keeping_infinity(math.ceil),
    "trunc": _keeping_infinity(math.trunc), "round": _keeping_infinity(round),
}  # fmt: skip
REAL_FUNCTIONS: dict[str, Callable[..., float]] = {
    **_UNARY_REALS, "add": operator.add, "sub": operator.sub, "mul": operator.mul, "div": operator.truediv,
    "pow": math.pow, "fmod": math.fmod, "min": min, "max": max, "lt": operator.lt, "le": operator.le,
    "eq": operator.eq,
}  # fmt: skip


def real(fn: str, *operands: Number) -> Real | float:
    """`fn` as Python computes it on floats: `round` goes to even, and comparisons give 0 or 1."""
    if fn not in REAL_FUNCTIONS or len(operands) != (1 if fn in _UNARY_REALS else 2):
        raise ValueError(f"no function {fn} of {len(operands)} numbers")
    result = Real(fn, tuple(x if isinstance(x, (Size, Real)) else float(x) for x in operands))
    return result if symbols_in(result) else evaluate_real(result, ())


def to_int(x: Number) -> Dim:
    """Python's `int(x)`. Apply `floor`, `ceil` or `round` first for another rounding."""
    if isinstance(x, Real):
        exact = _rounded_quotient(x)
        return _atom("int", x) if exact is None else exact
    return _truncated(x) if isinstance(x, float) else x


def _rounded_quotient(x: Real) -> Dim | None:
    """`int(n / k)`, `floor(n / k)` and `ceil(n / k)` in integers, which float64 gives exactly."""
    rounding, quotient = (x.fn, x.operands[0]) if x.fn in ("floor", "ceil", "trunc") else ("trunc", x)
    if not (isinstance(quotient, Real) and quotient.fn == "div"):
        return None
    size, divisor = quotient.operands
    if not (
        isinstance(size, Size) and isinstance(divisor, float) and divisor.is_integer() and 0 < divisor < 2**20
    ):
        return None
    if rounding == "ceil":
        return (size + int(divisor) - 1) // int(divisor)
    return size // int(divisor) if rounding == "floor" or at_least(size, 0) else None


def _truncated(x: float) -> int:
    if not abs(x) < 2**62:
        raise OverflowError(f"{x} is not a size")
    return int(x)


def evaluate_real(x: Number, symbols: Sequence[int]) -> float:
    """Raises ArithmeticError where a function gives NaN, or infinity from finite operands."""
    if not isinstance(x, Real):
        return float(evaluate(x, symbols) if isinstance(x, Size) else x)
    operands = [evaluate_real(operand, symbols) for operand in x.operands]
    try:
        result = float(REAL_FUNCTIONS[x.fn](*operands))
    except ValueError:
        result = math.nan
    overflowed = math.isinf(result) and all(map(math.isfinite, operands))
    if overflowed or any(map(math.isnan, [result, *operands])):
        raise ArithmeticError(f"{x} has no value")
    return result
