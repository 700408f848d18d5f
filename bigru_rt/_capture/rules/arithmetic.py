"""Elementwise functions, casts and activations."""

from __future__ import annotations

import functools
import inspect
import math
from collections.abc import Callable
from typing import Any

import torch

from ..._plan import build, ops
from ..._plan.graph import Node
from .. import exactness, numbers
from ..trace import Unsupported
from .registry import RULES, apply, call, expand, result_dtype, rule, trace

for _fn in ops.UNARY:
    RULES[_fn] = functools.partial(apply, _fn)
for _names, _fn in {
    "negative __neg__": "neg", "absolute __abs__": "abs", "special_expit": "sigmoid", "special_erf": "erf",
    "maximum": "max", "minimum": "min", "eq __eq__": "eq", "ne __ne__ not_equal": "ne",
    "lt __lt__ less": "lt", "le __le__ less_equal": "le",
}.items():  # fmt: skip
    rule(_names)(functools.partial(apply, _fn))


def truth(x: Any) -> Node:
    return apply("ne", x, 0)


def _scaled(x: Any, factor: Any) -> Any:
    return x if isinstance(factor, (int, float)) and factor == 1 else apply("mul", x, factor)


@rule("add __add__ __radd__")
def add(x: Any, other: Any, alpha: Any = 1) -> Node:
    return apply("max" if result_dtype() == torch.bool else "add", x, _scaled(other, alpha))


@rule("sub subtract __sub__")
def subtract(x: Any, other: Any, alpha: Any = 1) -> Node:
    return apply("sub", x, _scaled(other, alpha))


@rule("mul multiply __mul__ __rmul__")
def multiply(x: Any, other: Any) -> Node:
    return apply("mul", x, other)


def _division(x: Any, other: Any) -> tuple[Node, Node]:
    a, b = numbers.as_node(x), numbers.as_node(other)
    trace().assume_broadcast([a.shape, b.shape])
    if not result_dtype().is_floating_point:
        exactness.require_divisor(trace(), b)
    return a, b


@rule("div divide true_divide __truediv__ __div__")
def divide(x: Any, other: Any, rounding_mode: str | None = None) -> Node:
    a, b = _division(x, other)
    if rounding_mode is not None and result_dtype() == torch.float64:
        exactness.require_off_boundary(trace(), apply("div", a, b))
    if rounding_mode == "floor":
        return exactness.floor_divide(a, b, of_integers=not result_dtype().is_floating_point)
    return apply("div", a, b) if rounding_mode is None else apply("trunc", apply("div", a, b))


def _rounding(fn: str, x: Node) -> Node:
    if call.get().args[0].dtype == torch.float64:
        exactness.require_off_boundary(trace(), x)
    return exactness.ceil(x) if fn == "ceil" else apply(fn, x)


for _fn in ("floor", "ceil", "trunc", "round"):
    RULES[_fn] = functools.partial(_rounding, _fn)


@rule("pow __pow__")
def power(x: Any, exponent: Any) -> Node:
    if isinstance(exponent, (int, float)) and exponent == 0.5:
        return apply("sqrt", x)
    if isinstance(exponent, (int, float)) and exponent in (2, 3):
        square = apply("mul", x, x)
        return square if exponent == 2 else apply("mul", square, x)
    result = apply("pow", x, exponent)
    return result if result_dtype().is_floating_point else apply("trunc", result)


def in_result_dtype(value: Any) -> Any:
    """A value to fill in, as PyTorch converts it."""
    if isinstance(value, (int, float)):
        exact = torch.tensor(value, dtype=torch.float64 if isinstance(value, float) else torch.int64)
        return exact.to(result_dtype()).real.item()
    node = numbers.as_node(value)
    return node if result_dtype().is_floating_point else converted(node, torch.float32, result_dtype())


@rule("clamp clip")
def clamp(x: Node, min: Any = None, max: Any = None) -> Node:
    x = x if min is None else apply("max", x, min)
    return x if max is None else apply("min", x, max)


@rule("where")
def where(condition: Node, input: Any = None, other: Any = None) -> Any:
    if other is None:
        return RULES["nonzero"](condition, as_tuple=True)
    is_method = not inspect.isbuiltin(call.get().function)  # x.where(condition, y)
    return apply("where", *((input, condition) if is_method else (condition, input)), other)


@rule("masked_fill")
def masked_fill(x: Node, mask: Node, value: Any) -> Node:
    return apply("where", mask, in_result_dtype(value), x)


def _bitwise(fn: str) -> Callable[..., Node]:
    def lower(*operands: Any) -> Node:
        if result_dtype() != torch.bool:
            raise Unsupported("bit operations on integers")
        return apply(fn, *operands, *[0] * (2 - len(operands)))

    return lower


rule("__and__ __rand__ bitwise_and")(_bitwise("min"))
rule("__or__ __ror__ bitwise_or")(_bitwise("max"))
rule("__xor__ __rxor__ bitwise_xor")(_bitwise("ne"))
rule("__invert__ bitwise_not")(_bitwise("eq"))


def converted(x: Node, source: torch.dtype, target: torch.dtype) -> Node:
    if source == target or target.is_floating_point or target.is_complex:
        return x
    if target == torch.bool:
        return truth(x)
    if source == torch.float64:
        exactness.require_off_boundary(trace(), x)
    x = apply("trunc", x) if source.is_floating_point else x
    if target.itemsize >= 4 or source == torch.bool:
        return x
    if source.is_floating_point:  # C++ leaves the others undefined
        limits = torch.iinfo(target)
        fits = apply("eq", clamp(x, limits.min, limits.max), x)
        trace().guard(exactness.everywhere(fits), f"a conversion to {target}")
        return x
    return exactness.wrapped(x, target)


@rule("to type type_as float double half bfloat16 long int short byte char bool cpu cuda")
def cast(x: Node, *_: Any, **__: Any) -> Node:
    return converted(x, call.get().args[0].dtype, result_dtype())


@rule("copy")
def copy(x: Node, source: Any, *_: Any) -> Node:
    dtype = getattr(call.get().args[1], "dtype", result_dtype())
    return expand(converted(numbers.as_node(source), dtype, result_dtype()), x.shape)


@rule("gelu")
def gelu(x: Node, approximate: str = "none") -> Node:
    if approximate == "tanh":
        cubic = apply("add", x, apply("mul", apply("mul", apply("mul", x, x), x), 0.044715))
        curve = apply("tanh", apply("mul", cubic, math.sqrt(2 / math.pi)))
    else:
        curve = apply("erf", apply("mul", x, math.sqrt(0.5)))
    return apply("mul", apply("mul", x, 0.5), apply("add", curve, 1))


@rule("softplus")
def softplus(x: Node, beta: float = 1, threshold: float = 20) -> Node:
    scaled = _scaled(x, beta)
    return apply(
        "where", apply("lt", threshold, scaled), x, _scaled(apply("log1p", apply("exp", scaled)), 1 / beta)
    )


def _below_zero(x: Node, instead: Node) -> Node:
    return apply("where", apply("lt", 0, x), x, instead)


@rule("elu")
def elu(x: Node, alpha: float = 1) -> Node:
    return _below_zero(x, _scaled(apply("expm1", x), alpha))


@rule("prelu")
def prelu(x: Node, weight: Node) -> Node:
    slopes = build.reshape(weight, [*weight.shape, *[1] * (x.rank - 2)] if x.rank > 1 else [])
    return _below_zero(x, apply("mul", x, slopes))


@rule("hardsigmoid")
def hardsigmoid(x: Node) -> Node:
    return apply("div", clamp(apply("add", x, 3), 0, 6), 6)


@rule("glu")
def glu(x: Node, dim: int = -1) -> Node:
    half = x.shape[dim] // 2
    return apply("mul", build.narrow(x, dim, 0, half), apply("sigmoid", build.narrow(x, dim, half, half)))


@rule("nan_to_num")
def nan_to_num(x: Node, nan: float = 0, posinf: float | None = None, neginf: float | None = None) -> Node:
    largest = torch.finfo(torch.float32).max
    x = apply("where", apply("eq", x, math.inf), largest if posinf is None else posinf, x)
    x = apply("where", apply("eq", x, -math.inf), -largest if neginf is None else neginf, x)
    return apply("where", apply("ne", x, x), nan, x)


_FORMULAS: dict[str, Callable[..., Node]] = {
    "gt __gt__ greater": lambda x, other: apply("lt", other, x),
    "ge __ge__ greater_equal": lambda x, other: apply("le", other, x),
    "rsub __rsub__": lambda x, other: apply("sub", other, x),
    "__rdiv__ __rtruediv__": lambda x, other: apply("div", other, x),
    "__rpow__": lambda x, other: power(other, x),
    "floor_divide __floordiv__": lambda x, other: divide(x, other, "floor"),
    "__rfloordiv__": lambda x, other: divide(other, x, "floor"),
    "remainder __mod__": lambda x, other: exactness.remainder(*_division(x, other)),
    "__rmod__": lambda x, other: exactness.remainder(*_division(other, x)),
    "fmod": lambda x, other: apply("fmod", *_division(x, other)),
    "square": lambda x: power(x, 2),
    "reciprocal": lambda x: apply("div", 1, x),
    "rsqrt": lambda x: apply("div", 1, apply("sqrt", x)),
    "log10": lambda x: apply("div", apply("log", x), math.log(10)),
    "sign": lambda x: apply("sub", apply("lt", 0, x), apply("lt", x, 0)),
    "clamp_min": lambda x, min: clamp(x, min),
    "clamp_max": lambda x, max: clamp(x, None, max),
    "lerp": lambda x, end, weight: apply("add", x, apply("mul", weight, apply("sub", end, x))),
    "addcmul": lambda x, a, b, value=1: apply("add", x, _scaled(apply("mul", a, b), value)),
    "addcdiv": lambda x, a, b, value=1: apply("add", x, _scaled(apply("div", a, b), value)),
    "logical_not": lambda x: apply("eq", x, 0),
    "logical_and": lambda x, other: apply("min", truth(x), truth(other)),
    "logical_or": lambda x, other: apply("max", truth(x), truth(other)),
    "logical_xor": lambda x, other: apply("ne", truth(x), truth(other)),
    "isnan": lambda x: apply("ne", x, x),
    "isinf": lambda x: apply("eq", apply("abs", x), math.inf),
    "isfinite": lambda x: apply("lt", apply("abs", x), math.inf),
    "leaky_relu": lambda x, negative_slope=0.01: _below_zero(x, apply("mul", x, negative_slope)),
    "selu": lambda x: apply("mul", elu(x, 1.6732632423543772), 1.0507009873554805),
    "celu": lambda x, alpha=1: _below_zero(x, _scaled(apply("expm1", _scaled(x, 1 / alpha)), alpha)),
    "silu": lambda x: apply("mul", x, apply("sigmoid", x)),
    "mish": lambda x: apply("mul", x, apply("tanh", softplus(x))),
    "log_sigmoid": lambda x: apply("neg", softplus(apply("neg", x))),
    "softsign": lambda x: apply("div", x, apply("add", apply("abs", x), 1)),
    "tanhshrink": lambda x: apply("sub", x, apply("tanh", x)),
    "hardtanh": lambda x, min_val=-1, max_val=1: clamp(x, min_val, max_val),
    "relu6": lambda x: clamp(x, 0, 6),
    "hardswish": lambda x: apply("mul", x, hardsigmoid(x)),
    "threshold _threshold": lambda x, threshold, value: apply("where", apply("le", x, threshold), value, x),
}
for _names, _formula in _FORMULAS.items():
    rule(_names)(_formula)
