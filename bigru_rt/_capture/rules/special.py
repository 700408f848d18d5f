"""The rarer elementwise functions, and what `torch.distributions` calls."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from ..._plan import build
from ..._plan.graph import Node
from ..numbers import as_node
from .arithmetic import clamp, truth
from .reductions import reduce
from .registry import apply, rule, trace


@rule("broadcast_tensors")
def broadcast_tensors(*tensors: Node) -> list[Node]:
    shape = trace().assume_broadcast([x.shape for x in tensors])
    return [build.expand(x, shape) for x in tensors]


@rule("sinh")
def sinh(x: Node) -> Node:
    return apply("mul", apply("sub", apply("expm1", x), apply("expm1", apply("neg", x))), 0.5)


@rule("asinh arcsinh")
def asinh(x: Node) -> Node:
    size = apply("min", apply("abs", x), 2.0**60)  # so that its square is finite
    square = apply("mul", size, size)
    excess = apply("div", square, apply("add", apply("sqrt", apply("add", square, 1)), 1))
    is_large = apply("lt", size, apply("abs", x))
    beyond = apply("add", apply("log", apply("abs", x)), math.log(2))
    result = apply("where", is_large, beyond, apply("log1p", apply("add", size, excess)))
    return apply("where", apply("lt", x, 0), apply("neg", result), result)


def _other_leg(x: Node) -> Node:
    """sqrt(1 - x * x), without cancellation."""
    return apply("sqrt", apply("mul", apply("sub", 1, x), apply("add", 1, x)))


@rule("logaddexp")
def logaddexp(x: Node, other: Node) -> Node:
    gap = apply("where", apply("eq", x, other), 0, apply("abs", apply("sub", x, other)))  # equal infinities
    return apply("add", apply("max", x, other), apply("log1p", apply("exp", apply("neg", gap))))


@rule("logit special_logit")
def logit(x: Node, eps: float | None = None) -> Node:
    x = x if eps is None else clamp(x, eps, 1 - eps)
    return apply("log", apply("div", x, apply("sub", 1, x)))


def times_log(x: Any, logarithm: Node) -> Node:
    """0 where x is, unless the logarithm is NaN."""
    vanishes = apply("min", apply("eq", x, 0), apply("eq", logarithm, logarithm))
    return apply("where", vanishes, 0, apply("mul", x, logarithm))


@rule("isclose")
def is_close(x: Node, other: Node, rtol: float = 1e-5, atol: float = 1e-8) -> Node:
    gap = apply("abs", apply("sub", x, other))
    is_near = apply("le", gap, apply("add", apply("mul", apply("abs", other), rtol), atol))
    return apply("max", apply("eq", x, other), apply("min", is_near, apply("lt", gap, math.inf)))


def _shrunk(x: Node, lambd: float, by: Any) -> Node:
    return apply("where", apply("le", apply("abs", x), lambd), 0, apply("sub", x, by))


_FORMULAS: dict[str, Callable[..., Node]] = {
    "_is_all_true": lambda x: apply("eq", reduce("sum", apply("eq", x, 0)), 0),
    "_is_any_true": lambda x: truth(reduce("sum", x)),
    "allclose": lambda *args, **options: reduce("min", is_close(*args, **options)),
    "atan2 arctan2": lambda y, other: apply("atan2", y, other),
    "atan arctan": lambda x: apply("atan2", x, 1),
    "asin arcsin": lambda x: apply("atan2", x, _other_leg(x)),
    "acos arccos": lambda x: apply("atan2", _other_leg(x), x),
    "tan": lambda x: apply("div", apply("sin", x), apply("cos", x)),
    "cosh": lambda x: apply("mul", apply("add", apply("exp", x), apply("exp", apply("neg", x))), 0.5),
    "atanh arctanh": lambda x: apply(
        "mul", apply("sub", apply("log1p", x), apply("log1p", apply("neg", x))), 0.5
    ),
    "hypot": lambda x, other: apply("sqrt", apply("add", apply("mul", x, x), apply("mul", other, other))),
    "acosh arccosh": lambda x: apply(
        "log", apply("add", x, apply("mul", *(apply("sqrt", apply("add", x, n)) for n in (-1, 1))))
    ),
    "sinc special_sinc": lambda x: apply(
        "where", apply("eq", x, 0), 1, apply("div", apply("sin", turn := apply("mul", x, math.pi)), turn)
    ),
    "special_entr": lambda x: apply(
        "where", apply("lt", x, 0), -math.inf, apply("neg", times_log(x, apply("log", x)))
    ),
    "fmax": lambda x, other: apply("where", apply("max", apply("lt", x, other), apply("ne", x, x)), other, x),
    "fmin": lambda x, other: apply("where", apply("max", apply("lt", other, x), apply("ne", x, x)), other, x),
    "special_expm1": lambda x: apply("expm1", x),
    "special_log1p": lambda x: apply("log1p", x),
    "exp2 special_exp2": lambda x: apply("pow", 2, x),
    "special_gammaln": lambda x: apply("lgamma", x),
    "xlogy special_xlogy": lambda x, other: times_log(x, apply("log", other)),
    "special_xlog1py": lambda x, other: times_log(x, apply("log1p", other)),
    "frac": lambda x: apply("sub", x, apply("trunc", x)),
    "sgn": lambda x: apply("sub", apply("lt", 0, x), apply("lt", x, 0)),
    "heaviside": lambda x, values: apply("where", apply("eq", x, 0), values, apply("lt", 0, x)),
    "isposinf": lambda x: apply("eq", x, math.inf),
    "isneginf": lambda x: apply("eq", x, -math.inf),
    "deg2rad": lambda x: apply("mul", x, math.pi / 180),
    "rad2deg": lambda x: apply("mul", x, 180 / math.pi),
    "conj resolve_conj": as_node,
    "hardshrink": lambda x, lambd=0.5: _shrunk(x, lambd, 0),
    "softshrink": lambda x, lambd=0.5: _shrunk(x, lambd, clamp(x, -lambd, lambd)),
}
for _names, _formula in _FORMULAS.items():
    rule(_names)(_formula)
