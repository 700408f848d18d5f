"""Sums, extremes, norms and softmax."""

from __future__ import annotations

import functools
import math
from typing import Any

from ..._plan import build, ops
from ..._plan.graph import Node
from ..._plan.sizes import product
from ..trace import Unsupported
from .arithmetic import converted, truth
from .registry import apply, axes_of, call, result_dtype, rule


def _dropped(x: Node, axes: list[int], keepdim: bool) -> Node:
    return x if keepdim else build.arrange(x, [k for k in range(x.rank) if k not in axes])


def reduce(fn: str, x: Node, dim: Any = None, keepdim: bool = False) -> Node:
    axes = axes_of(x, dim)
    for axis in reversed(axes):
        x = build.reduce(x, axis, fn)
    return _dropped(x, axes, keepdim)


def as_result_dtype(x: Node) -> Node:
    """`dtype=` converts the operand, not the sum."""
    return converted(x, call.get().args[0].dtype, result_dtype())


rule("sum")(lambda x, dim=None, keepdim=False: reduce("sum", as_result_dtype(x), dim, keepdim))
rule("amax")(functools.partial(reduce, "max"))
rule("amin")(functools.partial(reduce, "min"))
rule("any")(lambda x, dim=None, keepdim=False: reduce("max", truth(x), dim, keepdim))
rule("all")(lambda x, dim=None, keepdim=False: reduce("min", truth(x), dim, keepdim))
rule("count_nonzero")(lambda x, dim=None: reduce("sum", truth(x), dim))
rule("equal")(lambda x, other: reduce("min", apply("eq", x, other)))
rule("is_nonzero")(truth)


def _arg_extreme(fn: str, x: Node, dim: int | None = None, keepdim: bool = False) -> Node:
    if dim is None:
        return build.reshape(reduce(fn, build.flatten(x), 0), [1] * x.rank * keepdim)
    return reduce(fn, x, dim, keepdim)


def _extreme(fn: str, x: Node, dim: Any = None, keepdim: bool = False, other: Node | None = None) -> Any:
    if other is not None or isinstance(dim, Node):
        return apply(fn, x, dim if other is None else other)
    if dim is None:
        return reduce(fn, x)
    return reduce(fn, x, dim, keepdim), reduce(f"arg{fn}", x, dim, keepdim)


for _fn in ("max", "min"):
    rule(_fn)(functools.partial(_extreme, _fn))
    rule(f"arg{_fn}")(functools.partial(_arg_extreme, f"arg{_fn}"))


@rule("mean")
def mean(x: Node, dim: Any = None, keepdim: bool = False) -> Node:
    return apply("div", reduce("sum", x, dim, keepdim), product(x.shape[axis] for axis in axes_of(x, dim)))


@rule("var")
def variance(
    x: Node, dim: Any = None, unbiased: bool = True, keepdim: bool = False, correction: int | None = None
) -> Node:
    if isinstance(dim, bool):
        dim, unbiased = None, dim
    centred = apply("sub", x, mean(x, dim, keepdim=True))
    count = product(x.shape[axis] for axis in axes_of(x, dim))
    free = apply("max", apply("sub", count, int(unbiased) if correction is None else correction), 0)
    return apply("div", reduce("sum", apply("mul", centred, centred), dim, keepdim), free)


rule("std")(lambda *args, **options: apply("sqrt", variance(*args, **options)))


@rule("norm linalg_vector_norm")
def norm(x: Node, p: Any = 2, dim: Any = None, keepdim: bool = False, ord: Any = None) -> Node:
    p = p if ord is None else ord
    if p in (None, "fro", 2):
        return apply("sqrt", reduce("sum", apply("mul", x, x), dim, keepdim))
    if p in (1, math.inf):
        return reduce("sum" if p == 1 else "max", apply("abs", x), dim, keepdim)
    if not p > 0:
        raise Unsupported(f"the {p} norm")
    return apply("pow", reduce("sum", apply("pow", apply("abs", x), p), dim, keepdim), 1 / p)


@rule("linalg_norm")
def vector_or_frobenius_norm(x: Node, ord: Any = None, dim: Any = None, keepdim: bool = False) -> Node:
    is_vector = sum(x.shape[axis] != 1 for axis in axes_of(x, dim)) <= 1
    if ord not in (None, "fro") and len(axes_of(x, dim)) > 1 and not (ord == 2 and is_vector):
        raise Unsupported("a matrix norm")
    return norm(x, ord, dim, keepdim)


@rule("normalize")
def normalize(x: Node, p: float = 2, dim: Any = 1, eps: float = 1e-12) -> Node:
    return apply("div", x, apply("max", norm(x, p, dim, keepdim=True), eps))


@rule("cosine_similarity")
def cosine_similarity(x1: Node, x2: Node, dim: int = 1, eps: float = 1e-8) -> Node:
    shape = build.common_shape([x1.shape, x2.shape])
    return reduce(
        "sum", apply("mul", *(normalize(build.expand(x, shape), 2, dim, eps) for x in (x1, x2))), dim
    )


@rule("logsumexp")
def logsumexp(x: Node, dim: Any, keepdim: bool = False) -> Node:
    best = reduce("max", x, dim, keepdim=True)
    best = apply("where", apply("eq", apply("abs", best), math.inf), 0, best)
    total = reduce("sum", apply("exp", apply("sub", x, best)), dim, keepdim=True)
    return _dropped(apply("add", apply("log", total), best), axes_of(x, dim), keepdim)


@rule("cumsum")
def cumsum(x: Node, dim: int) -> Node:
    return build.along(as_result_dtype(x), dim, ops.cumsum)


def softmax(x: Node, dim: int | None = None, _stacklevel: Any = None, log: bool = False) -> Node:
    if dim is None:
        dim = 0 if x.rank in (0, 1, 3) else 1  # PyTorch's old implicit choice
    return build.along(x, dim, functools.partial(ops.softmax, log=log))


rule("softmax special_softmax")(softmax)
rule("log_softmax special_log_softmax")(functools.partial(softmax, log=True))
