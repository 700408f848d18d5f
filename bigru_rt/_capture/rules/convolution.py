"""Convolution in one or two dimensions, and pooling."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._plan import build, ops
from ..._plan.graph import Node
from ..._plan.rewriting import Facts
from ..._plan.sizes import Dim, Size, minimum, product
from ..trace import Unsupported
from .reductions import mean, reduce
from .registry import apply, expand, listed, rule, trace


def per_axis(value: Any, count: int) -> list[Any]:
    values = listed([value])
    return values * count if len(values) == 1 else values


class _Sliding(NamedTuple):
    """How a window moves along one axis."""

    taps: Dim
    stride: int
    padding: Any  # a number, "same" or "valid"
    dilation: int
    ceil: bool = False

    def padded(self, x: Node, axis: int, fill: float) -> tuple[Node, Dim, int]:
        """x with its padding, the number of windows, and the step between them."""
        size, span = x.shape[axis], self.dilation * (self.taps - 1) + 1
        named = {"same": ((span - 1) // 2, span // 2), "valid": (0, 0)}
        before, after = named.get(self.padding, (self.padding, self.padding))
        room = size + before + after - span
        least = 1 - self.stride if self.ceil and room != 0 else 0
        trace().assume_at_least(room, least, "an input shorter than the window")
        step = 1 if room == 0 else trace().static(self.stride)
        last = minimum((room + step - 1) // step, (size + before - 1) // step) if self.ceil else room // step
        return build.pad(x, axis, before, after + self.ceil * (step - 1), ops.const(fill)), last + 1, step

    def windows(self, x: Node, axis: int, fill: float) -> Node:
        """x with the windows along this axis, and their taps as a new last axis."""
        axis %= x.rank
        x, places, step = self.padded(x, axis, fill)
        shape = (*x.shape[:axis], places, *x.shape[axis + 1 :], self.taps)
        moves = [(k, step if k == axis else 1) for k in range(x.rank)]
        return ops.view(x, shape, (0,) * x.rank, [*moves, (axis, self.dilation)])


def slidings_of(kernel: Sequence[Dim], *options: Any) -> list[_Sliding]:
    return [_Sliding(*each) for each in zip(kernel, *(per_axis(value, len(kernel)) for value in options))]


def _fused(x: Node, weight: Node, bias: Node, slidings: list[_Sliding]) -> Node:
    """x [..., *space, channels] by a constant weight [groups, filters, *kernel, channels]."""
    count, (groups, filters, *kernel, channels) = len(slidings), ops.concrete(weight.shape, ())
    if groups > 1 and channels == 1 and filters != 1:  # with its own copy of a channel, it is depthwise
        copies = build.expand(build.unsqueeze(x, -1), (*x.shape, filters))
        x = build.flatten(copies, x.rank - 1)
        weight = build.reshape(weight, (groups * filters, 1, *kernel, 1))
    leading, strides = x.shape[: -count - 1], []
    for axis, sliding in enumerate(slidings, -count - 1):
        x, _, step = sliding.padded(x, axis, 0)
        strides.append(step)
    dilations = [trace().static(sliding.dilation) for sliding in slidings]
    if count == 1:
        x, weight, strides, dilations = (
            build.unsqueeze(x, -3),
            build.unsqueeze(weight, 2),
            [1, *strides],
            [1, *dilations],
        )
    result = ops.convolution(build.squeeze(x, keep_last=3), weight, bias, tuple(strides), tuple(dilations))
    return build.reshape(result, (*leading, *result.shape[-count - 1 :]))


def _as_products(x: Node, weight: Node, bias: Node, slidings: list[_Sliding]) -> Node:
    """The same for any weight, as a linear layer over each group's windows."""
    count, (groups, filters, *_, channels) = len(slidings), weight.shape
    for sliding in slidings:
        x = sliding.windows(x, -count - 1, 0)
    x = build.move(x, -count - 1, -1)
    parts = []
    for group in range(trace().static(groups)):
        inputs = build.flatten(build.narrow(x, -1, group * channels, channels), x.rank - count - 1)
        own = build.flatten(build.select(weight, 0, group), 1)
        parts.append(build.linear(inputs, own, build.narrow(bias, 0, group * filters, filters)))
    return build.concat(parts, -1)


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
    filters, channels, *kernel = weight.shape
    count = len(kernel)
    x = expand(input, (*input.shape[: -count - 1], channels * groups, *input.shape[-count:]))
    bias, facts = bias or build.full((filters,), 0), Facts()
    is_pointwise = groups == 1 and all(taps == 1 for taps in kernel)
    is_fixed = facts.is_constant(weight) and facts.is_constant(bias)
    grouped = build.reshape(build.move(weight, 1, -1), (groups, filters // groups, *kernel, channels))
    convolve = _fused if is_fixed and not is_pointwise else _as_products
    result = convolve(
        build.move(x, -count - 1, -1), grouped, bias, slidings_of(kernel, stride, padding, dilation)
    )
    return build.move(result, -1, -count - 1)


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
    widths = [trace().dim(width) for width in per_axis(kernel, count)]
    slidings = slidings_of(widths, widths if stride in (None, [], ()) else stride, padding, dilation, ceil)
    x = build.move(x, -count - 1, -1)
    for axis, sliding in enumerate(slidings, -count - 1):
        x = reduce(fn, sliding.windows(x, axis, fill), -1)
    return build.move(x, -1, -count - 1)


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


def adaptive_pool(fn: str, count: int, x: Node, output_size: Any, return_indices: bool = False) -> Node:
    if return_indices:
        raise Unsupported("pooling with indices")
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


for _count in (1, 2, 3):
    rule(f"max_pool{_count}d")(functools.partial(_max_pool, _count))
    rule(f"avg_pool{_count}d")(functools.partial(_average_pool, _count))
    rule(f"adaptive_max_pool{_count}d")(functools.partial(adaptive_pool, "max", _count))
    rule(f"adaptive_avg_pool{_count}d")(functools.partial(adaptive_pool, "mean", _count))
