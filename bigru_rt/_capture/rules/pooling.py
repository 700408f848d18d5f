"""Pooling, and its inverse."""

from __future__ import annotations

import functools
import math
from typing import Any

from ..._plan import build
from ..._plan.graph import Node
from ..._plan.sizes import Size, product
from ..trace import Unsupported
from .arithmetic import power
from .convolution import Sliding, per_axis, slidings_of
from .indexing import flat_places, scatter
from .reductions import mean, reduce
from .registry import apply, rule, sizes, trace


def _slidings(count: int, kernel: Any, stride: Any, padding: Any, dilation: Any, ceil: bool) -> list[Sliding]:
    widths = [trace().dim(width) for width in per_axis(kernel, count)]
    return slidings_of(widths, widths if stride in (None, [], ()) else stride, padding, dilation, ceil)


def _pooled(
    fn: str,
    count: int,
    x: Node,
    kernel: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    fill: float,
    ceil: bool,
) -> Node:
    """One axis at a time, channels last."""
    x = build.move(x, -count - 1, -1)
    for axis, sliding in enumerate(_slidings(count, kernel, stride, padding, dilation, ceil), -count - 1):
        x = reduce(fn, sliding.windows(x, axis, fill), -1)
    return build.move(x, -1, -count - 1)


def _place_of_best(x: Node, best: Node, places: Node, count: int) -> Node:
    """Over the last `count` axes, the place that PyTorch names: the last NaN, or else the first best."""
    of_best = apply("where", apply("eq", x, best), places, math.inf)
    ranks = apply("where", apply("ne", x, x), apply("sub", -1, places), of_best)
    least = reduce("min", ranks, list(range(-count, 0)))
    return apply("max", least, apply("sub", -1, least))


def _max_pool(
    count: int, x: Node, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Node | tuple[Node, Node]:  # fmt: skip
    best = _pooled("max", count, x, kernel_size, stride, padding, dilation, -math.inf, ceil_mode)
    if not return_indices:
        return best
    places = flat_places(x.shape[-count:])
    for sliding in _slidings(count, kernel_size, stride, padding, dilation, ceil_mode):
        # Each pass adds an axis of taps, so the next axis of the image comes to the same place.
        x, places = sliding.windows(x, -count, -math.inf), sliding.windows(places, -count, math.inf)
    return best, _place_of_best(x, build.reshape(best, (*best.shape, *[1] * count)), places, count)


def _max_unpool(
    count: int, x: Node, indices: Node, kernel_size: Any, stride: Any = None, padding: Any = 0,
    output_size: Any = None,
) -> Node:  # fmt: skip
    slidings = _slidings(count, kernel_size, stride, padding, 1, False)
    space = [
        (n - 1) * each.stride + each.taps - 2 * each.padding for n, each in zip(x.shape[-count:], slidings)
    ]
    if output_size is not None:
        wanted = sizes([output_size])[-count:]
        for size, usual, each in zip(wanted, space, slidings):
            trace().assume_at_least(size, usual - each.stride + 1, "an output_size that is too small")
            trace().assume_at_least(usual + each.stride - 1, size, "an output_size that is too large")
        space = wanted
    leading = x.shape[:-count]
    zeros = build.full((*leading, product(space)), 0)
    flat = scatter(zeros, -1, build.flatten(indices, len(leading)), build.flatten(x, len(leading)))
    return build.reshape(flat, (*leading, *space))


def _average_pool(
    count: int, x: Node, kernel_size: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Node:  # fmt: skip
    total = _pooled("sum", count, x, kernel_size, stride, padding, 1, 0, ceil_mode)
    if divisor_override or (count_include_pad and not ceil_mode):
        return apply("div", total, divisor_override or product(per_axis(kernel_size, count)))
    ones = build.full((1, *x.shape[-count:]), 1)
    if count_include_pad:
        ones = build.full((1, *(n + 2 * p for n, p in zip(x.shape[-count:], per_axis(padding, count)))), 1)
    covered = _pooled(
        "sum", count, ones, kernel_size, stride, 0 if count_include_pad else padding, 1, 0, ceil_mode
    )
    for axis in range(-count, 0):
        covered = build.narrow(covered, axis, 0, total.shape[axis])
    return apply("div", total, covered)


def adaptive_pool(fn: str, count: int, x: Node, output_size: Any) -> Node:
    for axis, bins in zip(range(x.rank - count, x.rank), per_axis(output_size, count)):
        size = x.shape[axis]
        if bins is None or bins == size:
            continue
        if isinstance(bins, Size):
            raise Unsupported("pooling to a run-time size")
        edges = [(k * size // bins, ((k + 1) * size + bins - 1) // bins) for k in range(bins)]
        pieces = [build.narrow(x, axis, start, stop - start) for start, stop in edges]
        x = build.concat(
            [mean(p, axis, True) if fn == "mean" else reduce(fn, p, axis, True) for p in pieces], axis
        )
    return x


def _adaptive_max_pool(
    count: int, x: Node, output_size: Any, return_indices: bool = False
) -> Node | tuple[Node, Node]:
    best = adaptive_pool("max", count, x, output_size)
    if not return_indices:
        return best
    if product(best.shape[-count:]) != 1:
        raise Unsupported("adaptive pooling with indices, to several bins")
    return best, build.reshape(_place_of_best(x, best, flat_places(x.shape[-count:]), count), best.shape)


def _power_pool(
    count: int, x: Node, norm_type: float, kernel_size: Any, stride: Any = None, ceil_mode: bool = False
) -> Node:
    if not 0 < norm_type < math.inf:
        raise Unsupported(f"pooling by the {norm_type} norm")
    means = _average_pool(count, power(x, norm_type), kernel_size, stride, 0, ceil_mode)
    return power(apply("mul", means, product(per_axis(kernel_size, count))), 1 / norm_type)


for _count in (1, 2, 3):
    rule(f"max_pool{_count}d")(functools.partial(_max_pool, _count))
    rule(f"max_pool{_count}d_with_indices")(functools.partial(_max_pool, _count, return_indices=True))
    rule(f"max_unpool{_count}d")(functools.partial(_max_unpool, _count))
    rule(f"lp_pool{_count}d")(functools.partial(_power_pool, _count))
    rule(f"avg_pool{_count}d")(functools.partial(_average_pool, _count))
    rule(f"adaptive_max_pool{_count}d adaptive_max_pool{_count}d_with_indices")(
        functools.partial(_adaptive_max_pool, _count)
    )
    rule(f"adaptive_avg_pool{_count}d")(functools.partial(adaptive_pool, "mean", _count))
