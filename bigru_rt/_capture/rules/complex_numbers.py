"""Complex tensors. A plan holds one with a last axis of 2, and computes on its two parts."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from ..._plan import build, ops
from ..._plan.graph import Node, ordered
from ..arguments import map_arguments
from ..numbers import as_node
from ..trace import Unsupported
from .arithmetic import truth
from .indexing import assigned
from .registry import RULES, apply, call, result_dtype

COMPLEX_RULES: dict[str, Callable[..., Any]] = {}  # for the calls that take or give a complex tensor


@dataclass(frozen=True)
class Complex:
    real: Node
    imag: Node

    @staticmethod
    def of(x: Any) -> Complex:
        if isinstance(x, Complex):
            return x
        return Complex(as_node(x), build.full(as_node(x).shape, 0))

    @staticmethod
    def from_pairs(pairs: Node) -> Complex:
        return Complex(build.select(pairs, -1, 0), build.select(pairs, -1, 1))

    def pairs(self) -> Node:
        shape = build.common_shape([self.real.shape, self.imag.shape])
        return build.concat([build.unsqueeze(build.expand(x, shape), -1) for x in (self.real, self.imag)], -1)

    def map(self, function: Callable[[Node], Node]) -> Complex:
        return Complex(function(self.real), function(self.imag))


def _split(symbolic: Any, actual: Any) -> Any:
    """An argument, with its complex tensors and numbers in parts."""
    if isinstance(actual, (list, tuple)) and isinstance(symbolic, (list, tuple)):
        return type(symbolic)(map(_split, symbolic, actual))
    if isinstance(actual, complex):
        return Complex(ops.const(actual.real), ops.const(actual.imag))
    return Complex.from_pairs(symbolic) if isinstance(actual, Tensor) and actual.is_complex() else symbolic


def _in_parts(args: tuple[Any, ...], options: dict[str, Any]) -> tuple[tuple[Any, ...], dict[str, Any]]:
    actual = call.get()
    named = {name: _split(value, actual.options.get(name)) for name, value in options.items()}
    return _split(args, actual.args), named


def complex_rule(names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """For a function that takes and gives `Complex` in the place of complex tensors."""

    def register(function: Callable[..., Any]) -> Callable[..., Any]:
        def on_pairs(*args: Any, **options: Any) -> Any:
            args, options = _in_parts(args, options)
            result = function(*args, **options)
            return (
                Complex.of(result).pairs()
                if isinstance(result, Complex) or result_dtype().is_complex
                else result
            )

        COMPLEX_RULES.update(dict.fromkeys(names.split(), on_pairs))
        return function

    return register


def _with_pairs(lens: Node, pairs: Node) -> Node:
    """The same views and reshapes, of a tensor that has one more axis."""
    if lens.op == "hole":
        return pairs
    source = _with_pairs(lens.inputs[0], pairs)
    if lens.op == "reshape":
        return ops.reshape(source, (*lens.shape, 2))
    return ops.view(source, (*lens.shape, 2), (*lens["start"], 0), [*lens["axes"], (source.rank - 1, 1)])


def _part_by_part(name: str, *args: Any, **options: Any) -> Any:
    """For a function that is linear in its complex operands."""
    split = _in_parts(args, options)

    def on(part: str) -> Any:
        args, options = map_arguments(split, lambda x: getattr(x, part) if isinstance(x, Complex) else x)
        return RULES[name](*args, **options)

    real, imag = on("real"), on("imag")
    return (
        Complex(real, imag).pairs()
        if isinstance(real, Node)
        else [Complex(*x).pairs() for x in zip(real, imag)]
    )


def _rearranged(name: str, pairs: Node, *args: Any, **options: Any) -> Any:
    """A view stays a view, so that a write through it is seen."""
    hole = Node("hole", (), pairs.shape[:-1])
    rest, named = map_arguments(
        _in_parts((pairs, *args), options), lambda x: getattr(x, "real", x) if isinstance(x, Complex) else x
    )
    result = RULES[name](hole, *rest[1:], **named)
    lenses = [result] if isinstance(result, Node) else result
    if any(x.op not in ("hole", "view", "reshape") for x in ordered(lenses)):
        return _part_by_part(name, pairs, *args, **options)
    return [_with_pairs(lens, pairs) for lens in lenses]


_REARRANGEMENTS = """
    __getitem__ select narrow view reshape flatten unflatten squeeze unsqueeze permute transpose swapaxes t T
    mT movedim moveaxis expand broadcast_to split chunk unbind unfold contiguous clone detach data flip roll
    repeat tile repeat_interleave index_select gather view_as reshape_as expand_as
"""
for _name in _REARRANGEMENTS.split():
    COMPLEX_RULES[_name] = functools.partial(_rearranged, _name)
for _name in "sum mean cumsum neg __neg__ zeros new_zeros zeros_like zero empty new_empty empty_like".split():
    COMPLEX_RULES[_name] = functools.partial(_part_by_part, _name)
COMPLEX_RULES["view_as_real"] = COMPLEX_RULES["view_as_complex"] = lambda pairs: pairs
COMPLEX_RULES["real"] = lambda pairs: build.select(pairs, -1, 0)
COMPLEX_RULES["imag"] = lambda pairs: build.select(pairs, -1, 1)
COMPLEX_RULES["resolve_conj"] = COMPLEX_RULES["view_as_real"]


def assigned_pairs(lens: Node, old: Node, key: Any, value: Any) -> tuple[Node, Node]:
    """`assigned`, for a complex tensor."""
    entries = key if isinstance(key, tuple) else (key,)
    if any(entry is ... for entry in entries):
        entries = (*entries, slice(None))
    return assigned(lens, old, entries, Complex.of(_split(value, call.get().args[2])).pairs())


COMPLEX_RULES["__setitem__"] = assigned_pairs


def _joined(name: str, tensors: Any, dim: int = 0) -> Complex:
    parts = [Complex.of(x) for x in tensors]
    return Complex(RULES[name]([x.real for x in parts], dim), RULES[name]([x.imag for x in parts], dim))


complex_rule("cat concat concatenate")(functools.partial(_joined, "cat"))
complex_rule("stack")(functools.partial(_joined, "stack"))
complex_rule("complex")(Complex)


@complex_rule("pad constant_pad_nd")
def pad(z: Complex, pad: Any, mode: str = "constant", value: Any = None) -> Complex:
    return Complex(RULES["pad"](z.real, pad, mode, value), RULES["pad"](z.imag, pad, mode))


@complex_rule("to type type_as cfloat cdouble cpu cuda")
def cast(z: Any, *_: Any, **__: Any) -> Any:
    if not result_dtype().is_complex and isinstance(z, Complex):
        raise Unsupported("a conversion that drops the imaginary part")
    return z


def _sum(fn: str, a: Any, other: Any) -> Complex:
    a, b = Complex.of(a), Complex.of(other)
    return Complex(apply(fn, a.real, b.real), apply(fn, a.imag, b.imag))


def _product(times: Callable[[Node, Node], Node], a: Any, other: Any) -> Complex:
    if not isinstance(other, Complex):
        return a.map(lambda part: times(part, as_node(other)))
    if not isinstance(a, Complex):
        return other.map(lambda part: times(as_node(a), part))
    real = apply("sub", times(a.real, other.real), times(a.imag, other.imag))
    return Complex(real, apply("add", times(a.real, other.imag), times(a.imag, other.real)))


multiply = functools.partial(_product, functools.partial(apply, "mul"))
complex_rule("add __add__ __radd__")(functools.partial(_sum, "add"))
complex_rule("sub subtract __sub__")(functools.partial(_sum, "sub"))
complex_rule("rsub __rsub__")(lambda a, other: _sum("sub", other, a))
complex_rule("mul multiply __mul__ __rmul__")(multiply)
complex_rule("matmul __matmul__ mm bmm mv")(functools.partial(_product, lambda a, b: RULES["matmul"](a, b)))


@complex_rule("einsum")
def einsum(equation: str, *given: Any) -> Complex:
    a, b = given[0] if len(given) == 1 else given
    return _product(functools.partial(RULES["einsum"], equation), a, b)


@complex_rule("conj conj_physical")
def conjugate(z: Complex) -> Complex:
    return Complex(z.real, apply("neg", z.imag))


def _squared_length(z: Complex) -> Node:
    return apply("add", apply("mul", z.real, z.real), apply("mul", z.imag, z.imag))


def _scaled_down(z: Complex) -> tuple[Complex, Node]:
    """z over its larger part, and that part: the squares of z's own could overflow or vanish."""
    larger = apply("max", apply("abs", z.real), apply("abs", z.imag))
    larger = apply("min", apply("max", larger, 2.0**-100), 2.0**100)
    return z.map(lambda part: apply("div", part, larger)), larger


@complex_rule("abs absolute __abs__")
def magnitude(z: Complex) -> Node:
    unit, scale = _scaled_down(z)
    return apply("mul", apply("sqrt", _squared_length(unit)), scale)


@complex_rule("div divide true_divide __truediv__ __div__")
def divide(a: Any, other: Any) -> Complex:
    if isinstance(other, Complex):
        unit, scale = _scaled_down(other)
        a, other = multiply(a, conjugate(unit)), apply("mul", _squared_length(unit), scale)
    return a.map(lambda part: apply("div", part, other))


@complex_rule("angle")
def angle(z: Complex) -> Node:
    return apply("atan2", z.imag, z.real)


@complex_rule("polar")
def polar(abs: Node, angle: Node) -> Complex:
    return multiply(Complex(apply("cos", angle), apply("sin", angle)), abs)


@complex_rule("pow __pow__")
def power(z: Complex, exponent: Any) -> Complex:
    if isinstance(exponent, int) and exponent == 2:
        return multiply(z, z)
    return polar(apply("pow", magnitude(z), exponent), apply("mul", angle(z), exponent))


@complex_rule("where")
def where(condition: Node, input: Any, other: Any) -> Complex:
    yes, no = Complex.of(input), Complex.of(other)
    return Complex(apply("where", condition, yes.real, no.real), apply("where", condition, yes.imag, no.imag))


@complex_rule("sgn")
def direction(z: Complex) -> Complex:
    length = magnitude(z)
    return where(truth(length), divide(z, length), 0)


complex_rule("__rdiv__ __rtruediv__")(lambda z, other: divide(other, z))
complex_rule("reciprocal")(lambda z: divide(1, z))
complex_rule("square")(lambda z: multiply(z, z))
complex_rule("sqrt")(lambda z: power(z, 0.5))
complex_rule("exp")(lambda z: polar(apply("exp", z.real), z.imag))
complex_rule("log")(lambda z: Complex(apply("log", magnitude(z)), angle(z)))
complex_rule("masked_fill")(lambda z, mask, value: where(mask, value, z))
complex_rule("copy")(lambda z, source: Complex.of(source).map(lambda part: RULES["expand_as"](part, z.real)))
