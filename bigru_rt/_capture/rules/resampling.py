"""Changes of resolution: transposed convolutions, interpolation, and windows taken apart or added up."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Sequence
from typing import Any

from ..._plan import build, ops
from ..._plan.graph import Node
from ..._plan.sizes import Dim, product, real, to_int
from ..trace import Unsupported
from . import shapes
from .arithmetic import clamp
from .convolution import convolution, per_axis, slidings_of
from .pooling import adaptive_pool
from .reductions import reduce
from .registry import apply, call, expand, rule, trace


def _zero_padded(x: Node, axis: int, before: Dim, after: Dim) -> Node:
    return build.pad(x, axis, before, after, ops.const(0))


def _spread(x: Node, axis: int, gap: int) -> Node:
    """With gap - 1 zeros between neighbours along the axis."""
    axis %= x.rank
    size = x.shape[axis]
    spaced = _zero_padded(build.unsqueeze(x, axis + 1), axis + 1, 0, gap - 1)
    joined = build.reshape(spaced, (*x.shape[:axis], size * gap, *x.shape[axis + 1 :]))
    return build.narrow(joined, axis, 0, (size - 1) * gap + 1)


def _transposed_2d(x: Node, weight: Node, bias: Node | None, groups: int, options: list[list[int]]) -> Node:
    """An ordinary convolution with a filter for each phase of the stride, so that no zeros are multiplied."""
    (stride_y, stride_x), phases = options[0], product(options[0])
    (rows, _, *sizes), (channels, filters, *_) = x.shape, weight.shape
    taps, wanted = [], []
    for axis, (size, stride, padding, extra, dilation) in enumerate(zip(sizes, *options), 2):
        weight = _spread(weight, axis, dilation)
        span = trace().static(weight.shape[axis])
        taps.append(-(-(span + max(extra - padding, 0)) // stride))
        weight = _zero_padded(weight, axis, 0, taps[-1] * stride - span)
        wanted.append((size - 1) * stride - 2 * padding + span + extra)
    weight = build.reshape(weight, (channels, filters, taps[0], stride_y, taps[1], stride_x))
    weight = build.arrange(shapes.flip(weight, 2, 4), (0, 1, 3, 5, 2, 4))
    weight = build.reshape(weight, (groups, channels // groups, filters, phases, *taps))
    weight = build.reshape(
        build.arrange(weight, (0, 3, 2, 1, 4, 5)), (groups * phases * filters, channels // groups, *taps)
    )
    if bias is not None:
        bias = build.flatten(
            build.expand(build.reshape(bias, (groups, 1, filters)), (groups, phases, filters))
        )
    y = build.move(convolution(x, weight, bias, 1, [n - 1 for n in taps], 1, groups), 1, -1)
    _, height, width, _ = y.shape
    y = build.reshape(y, (rows * height, width, groups, stride_y, stride_x, filters))
    y = build.arrange(y, (0, 3, 1, 4, 2, 5))
    y = build.reshape(y, (rows, height * stride_y, width * stride_x, groups * filters))
    for axis, (padding, size) in enumerate(zip(options[1], wanted), 1):
        trace().assume_at_least(size, 1, "an input shorter than the padding")
        y = build.narrow(y, axis, padding, size)
    return build.move(y, -1, 1)


@rule("conv_transpose1d conv_transpose2d")
def transposed_convolution(
    input: Node, weight: Node, bias: Node | None = None, stride: Any = 1, padding: Any = 0,
    output_padding: Any = 0, groups: int = 1, dilation: Any = 1,
) -> Node:  # fmt: skip
    count = weight.rank - 2
    defaults = (stride, 1), (padding, 0), (output_padding, 0), (dilation, 1)
    options = [
        [none] * (2 - count) + [*map(trace().static, per_axis(given, count))] for given, none in defaults
    ]
    x = expand(input, (*(input.shape[: -count - 1] or (1,)), weight.shape[0], *input.shape[-count:]))
    if count == 1:
        x, weight = build.unsqueeze(x, 2), build.unsqueeze(weight, 2)
    y = _transposed_2d(x, weight, bias, groups, options)
    return build.reshape(y, (*input.shape[: -count - 1], y.shape[1], *y.shape[-count:]))


@rule("conv3d")
def convolution_3d(
    input: Node, weight: Node, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1,
    groups: int = 1,
) -> Node:  # fmt: skip
    """Each frame is an image, with the frames of its window as further channels."""
    (rows, *_), (filters, channels, depth, *kernel) = input.shape, weight.shape
    strides, paddings, dilations = (per_axis(each, 3) for each in (stride, padding, dilation))
    (sliding,) = slidings_of([depth], strides[0], paddings[0], dilations[0])
    windows = build.arrange(sliding.windows(input, 2, 0), (0, 2, 1, 5, 3, 4))
    frames = windows.shape[1]
    images = build.reshape(windows, (rows * frames, product(windows.shape[2:4]), *windows.shape[4:]))
    weight = build.reshape(weight, (filters, channels * depth, *kernel))
    y = convolution(images, weight, bias, strides[1:], paddings[1:], dilations[1:], groups)
    return build.move(build.reshape(y, (rows, frames, *y.shape[1:])), 1, 2)


@rule("im2col")
def image_windows(x: Node, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1) -> Node:
    kernel = [trace().dim(taps) for taps in per_axis(kernel_size, 2)]
    leading, channels = x.shape[:-3], x.shape[-3]
    for sliding in slidings_of(kernel, stride, padding, dilation):
        x = sliding.windows(x, -2, 0)
    x = build.move(build.move(x, -4, -1), -4, -1)
    return build.reshape(x, (*leading, channels * product(kernel), product(x.shape[-2:])))


@rule("unfold")
def unfold(*args: Any, **options: Any) -> Node:
    """`F.unfold` and `Tensor.unfold` share nothing but their name."""
    is_functional = getattr(call.get().function, "__module__", None) == "torch.nn.functional"
    return (image_windows if is_functional else shapes.unfold)(*args, **options)


def overlap_add(frames: Node, hop: int) -> Node:
    """[..., count, width] as one signal, each frame `hop` after the last."""
    *leading, count, width = frames.shape
    overlaps = -(-trace().static(width) // hop)
    padded = _zero_padded(_zero_padded(frames, -1, 0, overlaps * hop - width), -2, overlaps - 1, overlaps - 1)
    flat, width = build.reshape(padded, (product(leading), product(padded.shape[-2:]))), overlaps * hop
    shape = (flat.shape[0], count + overlaps - 1, hop, overlaps)
    terms = ops.view(flat, shape, (0, (overlaps - 1) * width), [(0, 1), (1, width), (1, 1), (1, hop - width)])
    signal = build.reshape(reduce("sum", terms, -1), (*leading, (count + overlaps - 1) * hop))
    return build.narrow(signal, -1, 0, (count - 1) * hop + frames.shape[-1])


@rule("fold col2im")
def fold(
    x: Node, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Node:
    sizes = [trace().dim(size) for size in per_axis(output_size, 2)]
    kernel, gaps, margins, hops = (
        [*map(trace().static, per_axis(each, 2))] for each in (kernel_size, dilation, padding, stride)
    )
    counts = [
        (n + 2 * m - g * (k - 1) - 1) // h + 1 for n, k, g, m, h in zip(sizes, kernel, gaps, margins, hops)
    ]
    leading = (*x.shape[:-2], x.shape[-2] // product(kernel))
    y = build.arrange(build.reshape(x, (product(leading), *kernel, *counts)), (0, 3, 1, 4, 2))
    for k in (1, 0):
        signal = overlap_add(_spread(y, -1, gaps[k]), hops[k])
        y = build.move(build.narrow(_zero_padded(signal, -1, 0, hops[k]), -1, margins[k], sizes[k]), -1, 1)
    return build.reshape(y, (*leading, *sizes))


def _nearest(x: Node, axis: int, count: Dim, scale: Node, offset: float) -> Node:
    size = x.shape[axis]
    for factor in (1, 2, 4, 8, 16):  # whose inverses are exact
        if count == size * factor and scale.op == "const" and scale["value"] == 1 / factor:
            return shapes.repeated(x, axis, factor, whole=False)
    sources = apply("floor", apply("mul", apply("add", ops.iota(count), offset), scale))
    return build.take(x, axis, apply("min", sources, size - 1))


def _cubic_weight(distance: Node, is_near: bool) -> Node:
    coefficients = (1.25, -2.25, 0, 1) if is_near else (-0.75, 3.75, -6, 3)
    total: Any = coefficients[0]
    for coefficient in coefficients[1:]:
        total = apply("add", apply("mul", total, distance), coefficient)
    return total


def _blended(x: Node, axis: int, count: Dim, scale: Node, aligned: bool, cubic: bool) -> Node:
    size, places = x.shape[axis], ops.iota(count)
    if aligned:
        sources = apply("mul", places, apply("div", size - 1, apply("max", count - 1, 1)))
    else:
        sources = apply("sub", apply("mul", apply("add", places, 0.5), scale), 0.5)
    sources = sources if cubic else apply("max", sources, 0)
    below = apply("min", apply("floor", sources), size - 1)
    past = clamp(apply("sub", sources, below), 0, 1)
    weights = {0: apply("sub", 1, past), 1: past}
    if cubic:
        weights = {k: _cubic_weight(apply("abs", apply("sub", past, k)), k in (0, 1)) for k in range(-1, 3)}
    terms = (
        apply(
            "mul",
            build.take(x, axis, clamp(apply("add", below, k), 0, size - 1)),
            build.reshape(weight, (count, *[1] * (x.rank - 1 - axis))),
        )
        for k, weight in weights.items()
    )
    return functools.reduce(functools.partial(apply, "add"), terms)


def _scaled_size(size: Dim, factor: float) -> Dim:
    numerator, denominator = float(factor).as_integer_ratio()
    return size * numerator // denominator if denominator <= 1024 else to_int(real("mul", size, factor))


@rule("interpolate")
def interpolate(
    input: Node, size: Any = None, scale_factor: Any = None, mode: str = "nearest",
    align_corners: bool | None = None, recompute_scale_factor: bool | None = None, antialias: bool = False,
) -> Node:  # fmt: skip
    if antialias or mode not in (
        "nearest",
        "nearest-exact",
        "area",
        "linear",
        "bilinear",
        "trilinear",
        "bicubic",
    ):
        raise Unsupported("this kind of interpolation")
    x, axes = input, range(2, input.rank)
    factors: Sequence[Any] = per_axis(scale_factor, len(axes))
    if size is None:
        counts = [_scaled_size(x.shape[axis], factor) for axis, factor in zip(axes, factors)]
    else:
        counts = [trace().dim(count) for count in per_axis(size, len(axes))]
    if mode == "area":
        return adaptive_pool("mean", len(axes), x, counts)
    for axis, count, factor in reversed([*zip(axes, counts, factors)]):
        trace().assume_at_least(count, 1, "an interpolation to no positions")
        if size is None and not recompute_scale_factor:
            scale = ops.const(1 / factor)
            if "linear" in mode and 1 < factor < 2:  # PyTorch copies an axis that keeps its size
                scale = apply("where", apply("eq", count, x.shape[axis]), 1, scale)
            elif input.rank > 3 and 1 < factor < 3 and factor != 2:  # only some of its other kernels round so
                trace().assume_different(count, int(factor) * x.shape[axis], "a factor lost in rounding")
        else:
            ratio = trace().value(count) // trace().value(x.shape[axis])
            scale = (
                ops.const(1 / ratio) if count == ratio * x.shape[axis] else apply("div", x.shape[axis], count)
            )
        if mode.startswith("nearest"):
            x = _nearest(x, axis, count, scale, 0.5 if mode == "nearest-exact" else 0)
        elif count != x.shape[axis]:
            x = _blended(x, axis, count, scale, bool(align_corners), mode == "bicubic")
    return x


@rule("grid_sample")
def grid_sample(
    input: Node,
    grid: Node,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Node:
    if input.rank != 4 or mode == "bicubic" or padding_mode == "reflection":
        raise Unsupported("this kind of grid_sample")
    rows, channels, height, width = input.shape

    def within(place: Node, size: Dim) -> Node:
        return apply("where", apply("lt", 0, place), apply("min", place, size - 1), 0)  # NaN too

    def neighbours(axis: int, size: Dim) -> list[tuple[Node, Node]]:
        """Their places along one axis, and their weights."""
        at = apply("add", build.select(grid, -1, axis), 1)
        at = apply("mul", at, size - 1) if align_corners else apply("sub", apply("mul", at, size), 1)
        at = apply("div", at, 2) if padding_mode == "zeros" else within(apply("div", at, 2), size)
        below = apply("round" if mode == "nearest" else "floor", at)
        past = apply("sub", at, below)
        pairs = (
            [(below, 1)]
            if mode == "nearest"
            else [(below, apply("sub", 1, past)), (apply("add", below, 1), past)]
        )
        inside = [within(place, size) for place, _ in pairs]
        return [
            (kept, apply("mul", weight, apply("eq", kept, place)))
            for kept, (place, weight) in zip(inside, pairs)
        ]

    pixels = build.reshape(build.move(input, 1, -1), (rows * height * width, channels))
    corners = build.reshape(apply("mul", ops.iota(rows), height * width), (rows, 1, 1))
    terms = []
    for (y, y_weight), (x, x_weight) in itertools.product(neighbours(1, height), neighbours(0, width)):
        values = build.take(pixels, 0, apply("add", apply("add", apply("mul", y, width), x), corners))
        terms.append(apply("mul", values, build.unsqueeze(apply("mul", y_weight, x_weight), -1)))
    return build.move(functools.reduce(functools.partial(apply, "add"), terms), -1, 1)


@rule("pixel_shuffle")
def pixel_shuffle(x: Node, upscale_factor: int) -> Node:
    (*leading, channels, height, width), r = x.shape, upscale_factor
    leading.append(channels // (r * r))
    blocks = build.reshape(x, (product(leading), r, r, height, width))
    return build.reshape(build.arrange(blocks, (0, 3, 1, 4, 2)), (*leading, height * r, width * r))


@rule("pixel_unshuffle")
def pixel_unshuffle(x: Node, downscale_factor: int) -> Node:
    (*leading, channels, height, width), r = x.shape, downscale_factor
    blocks = build.reshape(x, (product(leading) * channels, height // r, r, width // r, r))
    return build.reshape(
        build.arrange(blocks, (0, 2, 4, 1, 3)), (*leading, channels * r * r, height // r, width // r)
    )


@rule("channel_shuffle")
def channel_shuffle(x: Node, groups: int) -> Node:
    grouped = build.reshape(x, (x.shape[0], groups, x.shape[1] // groups, *x.shape[2:]))
    return build.reshape(build.move(grouped, 1, 2), x.shape)
