"""Convolution and pooling in one or two dimensions, as products and reductions over sliding windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

from ..._plan import build, ops
from ..._plan.graph import Node
from ..._plan.sizes import Dim, Size, minimum, product
from ..trace import Unsupported
from .reductions import mean, reduce
from .registry import apply, expand, listed, rule, trace


def _each(value: Any, count: int) -> list[Any]:
    values = listed([value])
    return values * count if len(values) == 1 else values


def _windows(
    x: Node, kernel: Sequence[Dim], stride: Any, padding: Any, dilation: Any, fill: float, ceil: bool = False
) -> Node:
    """From [..., channels, *space] to [..., *places, *kernel, channels]."""
    count = len(kernel)
    x = build.move(x, -count - 1, -1)
    first = x.rank - count - 1
    places, slides, taps = [], [], []
    for k, (width, step, margin, gap) in enumerate(
        zip(kernel, *(_each(v, count) for v in (stride, padding, dilation)))
    ):
        axis, span = first + k, gap * (width - 1) + 1
        before, after = {"same": ((span - 1) // 2, span // 2), "valid": (0, 0)}.get(margin, (margin, margin))
        size = x.shape[axis]
        room = size + before + after - span
        trace().assume_at_least(
            room, 1 - step if ceil and room != 0 else 0, "an input shorter than the window"
        )
        step = 1 if room == 0 else trace().static(step)
        last = minimum((room + step - 1) // step, (size + before - 1) // step) if ceil else room // step
        x = build.pad(x, axis, before, after + ceil * (step - 1), ops.const(fill))
        places.append(last + 1)
        slides.append((axis, step))
        taps.append((axis, gap))
    axes = [*((k, 1) for k in range(first)), *slides, *taps, (x.rank - 1, 1)]
    return ops.view(x, (*x.shape[:first], *places, *kernel, x.shape[-1]), (0,) * x.rank, axes)


@rule("conv1d conv2d")
def convolution(
    input: Node,
    weight: Node,
    bias: Any = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Node:
    filters, depth, *kernel = weight.shape
    count = len(kernel)
    x = expand(input, (*input.shape[: -count - 1], depth * groups, *input.shape[-count:]))
    windows, weight = _windows(x, kernel, stride, padding, dilation, 0), build.move(weight, 1, -1)
    if groups > 1 and depth == 1 and filters == groups:
        taps = build.move(build.select(weight, -1, 0), 0, -1)
        result = reduce("sum", apply("mul", windows, taps), list(range(-count - 1, -1)))
        return build.move(result if bias is None else apply("add", result, bias), -1, -count - 1)
    share, parts = filters // groups, []
    for group in range(groups):
        lines = build.flatten(build.narrow(windows, -1, group * depth, depth), windows.rank - count - 1)
        own = build.flatten(build.narrow(weight, 0, group * share, share), 1)
        parts.append(build.linear(lines, own, bias and build.narrow(bias, 0, group * share, share)))
    return build.move(build.concat(parts, -1), -1, -count - 1)


def _pooled(fn: str, count: int, x: Node, kernel: Any, stride: Any, *options: Any) -> Node:
    widths = [trace().dim(width) for width in _each(kernel, count)]
    windows = _windows(x, widths, widths if stride in (None, [], ()) else stride, *options)
    return build.move(reduce(fn, windows, list(range(-count - 1, -1))), -1, -count - 1)


def _max_pool(
    count: int, x: Node, kernel_size: Any, stride: Any = None, padding: Any = 0, dilation: Any = 1,
    ceil_mode: bool = False, return_indices: bool = False,
) -> Node:  # fmt: skip
    if return_indices:
        raise Unsupported("pooling with indices")
    return _pooled("max", count, x, kernel_size, stride, padding, dilation, -math.inf, ceil_mode)


def _average_pool(
    count: int, x: Node, kernel_size: Any, stride: Any = None, padding: Any = 0, ceil_mode: bool = False,
    count_include_pad: bool = True, divisor_override: int | None = None,
) -> Node:  # fmt: skip
    total = _pooled("sum", count, x, kernel_size, stride, padding, 1, 0, ceil_mode)
    if divisor_override or (count_include_pad and not ceil_mode):
        return apply("div", total, divisor_override or product(_each(kernel_size, count)))
    ones = build.full((1, *x.shape[-count:]), 1)
    if count_include_pad:
        ones = build.full((1, *(n + 2 * p for n, p in zip(x.shape[-count:], _each(padding, count)))), 1)
    covered = _pooled(
        "sum", count, ones, kernel_size, stride, 0 if count_include_pad else padding, 1, 0, ceil_mode
    )
    for axis in range(-count, 0):
        covered = build.narrow(covered, axis, 0, total.shape[axis])
    return apply("div", total, covered)


def _adaptive(fn: str, count: int, x: Node, output_size: Any, return_indices: bool = False) -> Node:
    if return_indices:
        raise Unsupported("pooling with indices")
    for axis, bins in zip(range(x.rank - count, x.rank), _each(output_size, count)):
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


for _count in (1, 2):
    rule(f"max_pool{_count}d")(functools.partial(_max_pool, _count))
    rule(f"avg_pool{_count}d")(functools.partial(_average_pool, _count))
    rule(f"adaptive_max_pool{_count}d")(functools.partial(_adaptive, "max", _count))
    rule(f"adaptive_avg_pool{_count}d")(functools.partial(_adaptive, "mean", _count))
