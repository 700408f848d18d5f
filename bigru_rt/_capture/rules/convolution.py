"""Convolution in one or two dimensions."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._plan import build, ops
from ..._plan.graph import Node
from ..._plan.rewriting import Facts
from ..._plan.sizes import Dim, minimum
from .registry import expand, listed, rule, trace


def per_axis(value: Any, count: int) -> list[Any]:
    values = listed([value])
    return values * count if len(values) == 1 else values


class Sliding(NamedTuple):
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


def slidings_of(kernel: Sequence[Dim], *options: Any) -> list[Sliding]:
    return [Sliding(*each) for each in zip(kernel, *(per_axis(value, len(kernel)) for value in options))]


def _fused(x: Node, weight: Node, bias: Node, slidings: list[Sliding]) -> Node:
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


def _as_products(x: Node, weight: Node, bias: Node, slidings: list[Sliding]) -> Node:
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
