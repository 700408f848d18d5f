"""Losses, which models return as scores of anomaly or beside their predictions."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

from ..._plan import build
from ..._plan.graph import Node
from ..trace import Unsupported
from .arithmetic import power, softplus
from .indexing import gather
from .reductions import mean, reduce, softmax
from .registry import apply, rule
from .special import times_log


def _reduced(losses: Node, reduction: str) -> Node:
    if reduction == "batchmean":
        return apply("div", reduce("sum", losses), losses.shape[0])
    return losses if reduction == "none" else mean(losses) if reduction == "mean" else reduce("sum", losses)


@rule("nll_loss")
def nll_loss(
    input: Node, target: Node, ignore_index: int = -100, reduction: str = "mean", **others: Any
) -> Node:
    is_plain = not others.pop("label_smoothing", 0) and all(value is None for value in others.values())
    if not is_plain or target.rank != input.rank - 1 or input.rank < 2:
        raise Unsupported("these options of a loss")
    counts = apply("ne", target, ignore_index)
    picked = build.select(gather(input, 1, build.unsqueeze(apply("mul", target, counts), 1)), 1, 0)
    losses = apply("where", counts, apply("neg", picked), 0)
    if reduction == "none":
        return losses
    return apply("div", reduce("sum", losses), reduce("sum", counts) if reduction == "mean" else 1)


@rule("cross_entropy")
def cross_entropy(input: Node, target: Node, **options: Any) -> Node:
    return nll_loss(softmax(input, 1, log=True), target, **options)


def _distance(a: Node, b: Node) -> Node:
    return apply("abs", apply("sub", a, b))


def _huber(a: Node, b: Node, delta: float = 1) -> Node:
    gap = _distance(a, b)
    near = apply("min", gap, delta)
    return apply("mul", near, apply("sub", gap, apply("mul", near, 0.5)))


def _smooth_distance(a: Node, b: Node, beta: float = 1) -> Node:
    return apply("div", _huber(a, b, beta), beta) if beta else _distance(a, b)


def _binary_cross_entropy(chance: Node, target: Node) -> Node:
    """PyTorch keeps each logarithm above -100."""
    yes, no = (apply("max", x, -100) for x in (apply("log", chance), apply("log1p", apply("neg", chance))))
    return apply("sub", apply("mul", apply("sub", target, 1), no), apply("mul", target, yes))


def _divergence(log_chance: Node, target: Node, log_target: bool = False) -> Node:
    if log_target:
        return apply("mul", apply("exp", target), apply("sub", target, log_chance))
    return apply("sub", times_log(target, apply("log", target)), apply("mul", target, log_chance))


_POINTWISE: dict[str, Callable[..., Node]] = {
    "l1_loss": _distance,
    "mse_loss": lambda a, b: power(apply("sub", a, b), 2),
    "huber_loss": _huber,
    "smooth_l1_loss": _smooth_distance,
    "binary_cross_entropy": _binary_cross_entropy,
    "binary_cross_entropy_with_logits": lambda a, b: apply(
        "add", apply("mul", apply("sub", 1, b), a), softplus(apply("neg", a))
    ),
    "kl_div": _divergence,
}


def _pointwise(
    formula: Callable[..., Node], input: Node, target: Node, *, reduction: str = "mean", **options: Any
) -> Node:
    own = {name: options.pop(name) for name in ("delta", "beta", "log_target") if name in options}
    weight = options.pop("weight", None) if reduction == "none" else None
    if any(value is not None for value in options.values()):
        raise Unsupported("these options of a loss")
    losses = formula(input, target, **own)
    return _reduced(losses if weight is None else apply("mul", losses, weight), reduction)


for _name, _formula in _POINTWISE.items():
    rule(_name)(functools.partial(_pointwise, _formula))
