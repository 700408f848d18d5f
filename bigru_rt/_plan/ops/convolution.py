"""Convolution, channels last. Padding is a `concat` before it, and a signal is an image of height 1."""

from __future__ import annotations

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from ..definitions import operation
from ..graph import Node
from ..sizes import Dim, Shape, product
from .arithmetic import FUNCTIONS
from .layers import ACTIVATIONS
from .nodes import concrete, new_node, require

MOST_POOLED = 16  # positions in one window of a fused pool


def _convolution(
    x: np.ndarray,
    weight: np.ndarray,
    bias: np.ndarray,
    stride: tuple[int, int],
    dilation: tuple[int, int],
    pool: tuple[int, int],
    activation: str,
    direct: bool,
) -> np.ndarray:
    groups, _, *kernel, channels = weight.shape
    spans = [gap * (taps - 1) + 1 for taps, gap in zip(kernel, dilation)]
    height, width = (((n - span) // s + 1) // p for n, span, s, p in zip(x.shape[-3:-1], spans, stride, pool))
    if not height or not width:
        return np.empty((*x.shape[:-3], height, width, len(bias)))
    grouped = x.reshape(*x.shape[:-1], groups, channels)
    windows = sliding_window_view(grouped, spans, (-4, -3))
    windows = windows[..., :: stride[0], :: stride[1], :, :, :: dilation[0], :: dilation[1]]
    sums = np.einsum("...gcyx,gfyxc->...gf", windows, weight)[
        ..., : height * pool[0], : width * pool[1], :, :
    ]
    pools = sums.reshape(*x.shape[:-3], height, pool[0], width, pool[1], len(bias))
    return np.asarray(FUNCTIONS[activation](pools.max((-4, -2)) + bias))


def _multiply_adds(node: Node) -> Dim:
    return product((*node.shape, *node["pool"], *node.inputs[1].shape[2:]))


def _describe(node: Node) -> str:
    groups, filters, height, width, channels = node.inputs[1].shape
    grouping = "" if groups == 1 else ", depthwise" if filters == channels == 1 else f" in {groups} groups"
    fused = [node["activation"]] * (node["activation"] != "none") + ["max pooling"] * (node["pool"] != (1, 1))
    size = f"{groups * filters} x {height * width * channels}"
    return f"convolution {size}{grouping}{' fused with ' * bool(fused)}{' and '.join(fused)}"


@operation(
    _convolution, matrices=(1,), biases=(2,), core_axes=3, multiply_adds=_multiply_adds, describe=_describe
)
def convolution(
    x: Node,
    weight: Node,
    bias: Node,
    stride: Shape = (1, 1),
    dilation: Shape = (1, 1),
    pool: Shape = (1, 1),
    activation: str = "none",
    direct: bool = False,
) -> Node:
    """x [images?, height, width, g * c] by weight [g, f, kernel height, kernel width, c] and bias [g * f].

    g is the number of groups. The windows lie wholly inside x. Then comes the maximum of each block of `pool`
    positions, without the blocks that are not whole, and last the activation. If it is `direct`, a window's
    bits must not depend on the size of its image or on its place there, as they do with Winograd's method.
    """
    require(x.rank in (3, 4) and weight.rank == 5, "convolution has the wrong operands")
    numbers = (*weight.shape, *stride, *dilation, *pool)
    require(all(isinstance(n, int) and n >= 1 for n in numbers), "convolution needs fixed, positive sizes")
    require(len(stride) == len(dilation) == len(pool) == 2, "convolution has two axes")
    groups, filters, *kernel, channels = weight.shape
    require(
        x.shape[-1] == groups * channels and bias.shape == (groups * filters,), f"{x} does not fit {weight}"
    )
    require(activation in ACTIVATIONS, f"no activation {activation}")
    require(concrete((product(pool),), ())[0] <= MOST_POOLED, "convolution's pool is too large")
    places = [
        ((size - gap * (taps - 1) - 1) // step + 1) // block
        for size, taps, step, gap, block in zip(x.shape[-3:-1], kernel, stride, dilation, pool)
    ]
    attrs = {
        "stride": tuple(stride),
        "dilation": tuple(dilation),
        "pool": tuple(pool),
        "activation": activation,
        "direct": direct,
    }
    return new_node("convolution", (x, weight, bias), (*x.shape[:-3], *places, groups * filters), **attrs)
