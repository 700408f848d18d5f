"""Rewrites that move batch norm, activations and max pooling into the convolution before them."""

from __future__ import annotations

from typing import Any

from . import build, ops
from .graph import Node
from .rewriting import Facts, is_safe_factor, repeated_vector


def _convolution_under(x: Node, facts: Facts) -> Node | None:
    """The convolution that x is, or is a view of, if nothing else reads either."""
    source = x.inputs[0] if x.op == "view" else x
    return source if source.op == "convolution" and facts.is_private(x) and facts.is_private(source) else None


def _changed(x: Node, convolution: Node, *weights: Node, **attrs: Any) -> Node:
    """x, with other weights or attributes in its convolution."""
    inputs = (convolution.inputs[0], *weights) if weights else convolution.inputs
    new = ops.construct("convolution", inputs, (), convolution.attrs | attrs)
    return new if x is convolution else ops.rebuild(x, [new])


def _ends_in_channels(x: Node, convolution: Node) -> bool:
    if x is convolution:
        return True
    last = convolution.rank - 1
    along = [k for k, (axis, _) in enumerate(x["axes"]) if axis == last]
    is_whole = x.shape[-1:] == convolution.shape[-1:] and x["start"][last] == 0
    return is_whole and along == [x.rank - 1] and x["axes"][-1] == (last, 1)


def fold_affine(node: Node, facts: Facts) -> Node | None:
    """A constant scale or shift of each channel goes into the weights."""
    if node.op != "elementwise" or node["fn"] not in ("add", "sub", "mul", "div"):
        return None
    fn = node["fn"]
    for x, other in [node.inputs, node.inputs[::-1]] if fn in ("add", "mul") else [node.inputs]:
        convolution = _convolution_under(x, facts)
        if convolution is None or convolution["activation"] != "none" or convolution["pool"] != (1, 1):
            continue
        vector = repeated_vector(other, facts)
        if vector is None or not _ends_in_channels(x, convolution):
            continue
        _, weight, bias = convolution.inputs
        if fn in ("mul", "div"):
            if not is_safe_factor(vector):
                continue
            weight = build.apply(fn, weight, build.reshape(vector, (*weight.shape[:2], 1, 1, 1)))
        return _changed(x, convolution, weight, ops.elementwise(bias, vector, fn=fn))
    return None


def fuse_activation(node: Node, facts: Facts) -> Node | None:
    if node.op != "elementwise" or node["fn"] not in ops.ACTIVATIONS:
        return None
    convolution = _convolution_under(node.inputs[0], facts)
    if convolution is None or convolution["activation"] != "none":
        return None
    return _changed(node.inputs[0], convolution, activation=node["fn"])


def fuse_max_pool(node: Node, facts: Facts) -> Node | None:
    """The maximum of adjacent blocks along one axis. Every activation is monotonic, so it may come later."""
    windows = node.inputs[0] if node.op == "reduce" and node["fn"] == "max" else None
    convolution = _convolution_under(windows, facts) if windows and windows.op == "view" else None
    if windows is None or convolution is None:
        return None
    *outer, (axis, step) = windows["axes"]
    block, place, pool = windows.shape[-1], axis - (convolution.rank - 3), list(convolution["pool"])
    if place not in (0, 1) or step != 1 or not isinstance(block, int) or windows["start"][axis] != 0:
        return None
    if [step for a, step in outer if a == axis] not in ([], [block]):
        return None
    if pool[place] != 1 or not 1 < block <= ops.MOST_POOLED // pool[1 - place]:
        return None
    pool[place] = block
    pooled = _changed(convolution, convolution, pool=tuple(pool))
    return ops.view(
        pooled, node.shape, windows["start"], [(a, 1 if a == axis else step) for a, step in outer]
    )
