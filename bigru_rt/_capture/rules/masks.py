"""Selections by a boolean mask. Their size comes from the mask's values, so it becomes a symbol."""

from __future__ import annotations

from ..._plan import build, ops
from ..._plan.graph import Node
from ..._plan.sizes import product
from .arithmetic import truth
from .registry import apply, call, expand, rule, trace


def _ranks(mask: Node) -> Node:
    """For each place of the flattened mask, how many true ones come before it."""
    flat = build.flatten(mask)
    return apply("sub", build.along(flat, 0, ops.cumsum), flat)


def true_places(mask: Node, recorded: int) -> Node:
    """The flat places at which the mask holds, given how many there are in this recording."""
    flat, places = build.flatten(mask), product(mask.shape)
    total = build.squeeze(build.reduce(flat, 0, "sum"))
    if recorded == 1 and mask.shape[0] == 1:
        # One for each row, as with a sequence's last position: the result then still begins with the rows.
        trace().guard(apply("eq", total, 1), "a mask that picks one entry")
        return build.reduce(flat, 0, "argmax")
    trace().scalars[total] = recorded
    count = trace().dim(total, least=0)
    targets = apply("where", flat, _ranks(mask), places)  # the others go to a spare place at the end
    return build.narrow(build.put(build.full((places + 1,), 0), targets, ops.iota(places)), 0, 0, count)


def coordinates(mask: Node, recorded: int) -> list[Node]:
    """Of the mask's true entries, along each of its axes."""
    places, found = true_places(mask, recorded), []
    for size in reversed(mask.shape[1:]):
        found.append(apply("fmod", places, size))
        places = apply("div", apply("sub", places, found[-1]), size)
    return [places, *reversed(found)]


def spread(mask: Node, values: Node) -> Node:
    """values [count, ...] as [*mask.shape, ...], each at its true entry. The rest is arbitrary."""
    padded = build.pad(values, 0, 0, 1, ops.const(0))
    return build.take(padded, 0, build.reshape(_ranks(mask), mask.shape))


@rule("nonzero argwhere")
def nonzero(x: Node, as_tuple: bool = False) -> Node | list[Node]:
    result = call.get().result
    found = coordinates(truth(x), len(result[0] if as_tuple else result))
    return found if as_tuple else build.concat([build.unsqueeze(each, 1) for each in found], 1)


@rule("masked_select")
def masked_select(x: Node, mask: Node) -> Node:
    shape = trace().assume_broadcast([x.shape, mask.shape])
    places = true_places(build.expand(mask, shape), len(call.get().result))
    return build.take(build.flatten(build.expand(x, shape)), 0, places)


@rule("masked_scatter")
def masked_scatter(x: Node, mask: Node, source: Node) -> Node:
    mask = expand(mask, x.shape)
    return apply("where", mask, spread(mask, build.flatten(source)), x)
