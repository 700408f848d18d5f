"""A plan holds everything as float32. These give PyTorch's own integers and narrow floats all the same."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import torch

from .._plan import build, ops
from .._plan.graph import Node, ordered
from .._plan.rewriting import fold_up, scalar_of
from .._plan.sizes import Atom, Number, Size
from .arguments import map_arguments
from .trace import Trace, Unsupported

FLOAT32_EXACT = 2**24  # float32 holds every integer up to here
LARGEST_INPUT = 2**22  # leaves room for a few additions that then need no guard
TOO_LARGE = "integers too large for float32"
_GROWING = ("add", "sub", "mul", "pow", "prod", "trunc", "floor", "round")
_SUMS = ("sum", "matmul", "linear")
_COMPARISONS = ("eq", "ne", "lt", "le")


def require_exact_scalars(arguments: Any, results: Sequence[torch.Tensor]) -> None:
    """Leaves a call on integers to PyTorch, if float32 would round one of its Python integers."""
    scalars: list[Any] = []
    map_arguments(arguments, scalars.append)
    if not any(x.is_floating_point() for x in results) and any(map(_is_rounded, scalars)):
        raise Unsupported(TOO_LARGE)


def _is_rounded(scalar: Any) -> bool:
    return type(scalar) is int and int(np.float32(scalar)) != scalar


def ceil(x: Node) -> Node:
    return build.apply("neg", build.apply("floor", build.apply("neg", x)))


def _wrong_sign(rest: Node, divisor: Node) -> Node:
    negative = build.apply("lt", rest, 0), build.apply("lt", divisor, 0)
    return build.apply("min", build.apply("ne", rest, 0), build.apply("ne", *negative))


def remainder(a: Node, b: Node) -> Node:
    rest = build.apply("fmod", a, b)
    return build.apply("where", _wrong_sign(rest, b), build.apply("add", rest, b), rest)


def floor_divide(a: Node, b: Node, of_integers: bool) -> Node:
    if of_integers:
        return build.apply("floor", build.apply("div", a, b))
    # The remainder goes first, as `a / b` may round up to the next integer.
    rest = build.apply("fmod", a, b)
    quotient = build.apply("round", build.apply("div", build.apply("sub", a, rest), b))
    quotient = build.apply("sub", quotient, _wrong_sign(rest, b))
    return build.apply("where", build.apply("eq", b, 0), build.apply("div", a, b), quotient)


def everywhere(test: Node) -> Node:
    """Also true of no elements."""
    failures = build.reduce(build.flatten(build.apply("eq", test, 0)), 0, "sum")
    return build.apply("eq", failures, 0) if build.squeeze(test).rank else test


def require_divisor(trace: Trace, divisor: Node) -> None:
    """The model's own code then raises its own error."""
    trace.guard(everywhere(build.apply("ne", divisor, 0)), "a division by zero")


def require_off_boundary(trace: Trace, x: Node) -> None:
    """For float64 that is about to be rounded to an integer, which float32 could put on the other side."""
    doubled = build.apply("mul", x, 2)  # `round` steps at the halves
    distance = build.apply("abs", build.apply("sub", doubled, build.apply("round", doubled)))
    margin = build.apply("mul", build.apply("abs", doubled), 2**-20)
    trace.guard(everywhere(build.apply("le", margin, distance)), "float64 that is rounded to an integer")


def wrapped(x: Node, dtype: torch.dtype) -> Node:
    limits = torch.iinfo(dtype)
    span = limits.max - limits.min + 1
    turns = build.apply("floor", build.apply("div", build.apply("sub", x, limits.min), span))
    return build.apply("sub", x, build.apply("mul", turns, span))


def rounded(x: Node, dtype: torch.dtype) -> Node:
    """To the nearest float16 or bfloat16."""
    limits = torch.finfo(dtype)
    size = build.apply("min", build.apply("max", build.apply("abs", x), limits.tiny), limits.max)
    spacing = build.apply("pow", 2, build.apply("floor", build.apply("log2", size)))
    nearest = build.apply("round", build.apply("div", build.apply("div", x, spacing), limits.eps))
    result = build.apply("mul", build.apply("mul", nearest, limits.eps), spacing)
    overflows = build.apply("lt", limits.max, build.apply("abs", result))
    return build.apply("where", overflows, build.apply("mul", result, math.inf), result)


def _kind(node: Node) -> str:
    return node.attrs.get("fn", "sum" if node.attrs.get("add") else node.op)


def _largest(node: Node, below: list[float]) -> float:
    """A bound on the magnitude of integers, given that none is beyond FLOAT32_EXACT."""
    kind = _kind(node)
    if kind == "const":
        return float(np.abs(node["value"]).max(initial=0)) if node["value"].size <= 4096 else FLOAT32_EXACT
    if kind in _COMPARISONS:
        return 1
    if kind in ("given", "fed"):
        return LARGEST_INPUT
    if kind in ("view", "reshape", "concat", "neg", "abs", "min", "max", "where"):
        return max(below)
    if kind in ("add", "sub", "mul"):
        return min(math.prod(below) if kind == "mul" else sum(below), FLOAT32_EXACT)
    return min(below) if kind == "fmod" else FLOAT32_EXACT


@functools.lru_cache(maxsize=1024)
def _largest_size(size: Number) -> float:
    """A bound on its magnitude, for lengths up to LARGEST_INPUT."""

    def of_atom(atom: Atom) -> float:
        if atom.kind == "symbol":
            return LARGEST_INPUT
        return max(_largest_size(atom.left), _largest_size(atom.right))

    if isinstance(size, Size):
        return sum(abs(factor) * math.prod(map(of_atom, atoms)) for atoms, factor in size.terms)
    return abs(size) if isinstance(size, int) else math.inf


def _is_quotient(node: Node) -> bool:
    return _kind(node) in ("floor", "trunc") and _kind(node.inputs[0]) == "div"


def _may_outgrow(trace: Trace, node: Node) -> bool:
    kind, below = _kind(node), [fold_up(x, trace.magnitudes, _largest) for x in node.inputs]
    if kind == "sum" and len(below) == 1:
        return below[0] > 1  # an axis is no longer than FLOAT32_EXACT
    if trace.has_loops:  # a loop may turn more often than it did here
        return kind in (*_GROWING, *_SUMS)
    if kind in ("add", "sub", "mul"):
        return (math.prod(below) if kind == "mul" else sum(below)) > FLOAT32_EXACT
    return kind in (*_GROWING, *_SUMS)


def _below(x: Node, limit: int) -> Node:
    return build.squeeze(everywhere(build.apply("lt", build.apply("abs", x), limit)))


def require_input(trace: Trace, given: Node, name: str) -> None:
    guard = ops.guard(_below(given, LARGEST_INPUT), f"{TOO_LARGE} in {name}")
    trace.guards[0].append(guard)
    trace.integers[guard] = given


def _data_of(node: Node) -> Sequence[Node]:
    """The operands but for indices, which fault by themselves if they are too large."""
    return node.inputs[::2] if node.op in ("gather", "scatter") else node.inputs


def sources_of(trace: Trace, operands: Iterable[Node]) -> set[Node]:
    """The operands, and what a view of them or a rolled loop would read in their place."""
    found = {*operands, *trace.loops.sequences}
    for node in list(found):
        while node.op in ("view", "reshape"):
            found.add(node := node.inputs[0])
    return found


def _require_sizes(trace: Trace, nodes: Iterable[Node]) -> None:
    """Sizes are exact at any magnitude, but only until they become values."""
    for node in nodes:
        if (
            node.op == "size"
            and isinstance(node["dim"], Size)
            and _largest_size(node["dim"]) >= FLOAT32_EXACT
        ):
            trace.guard(_below(node, FLOAT32_EXACT), TOO_LARGE)


def require_integers(trace: Trace, result: Node, operands: Sequence[Node], of_integers: bool) -> bool:
    """Guards the integers that one call has made. Returns whether any could have left a narrow type."""
    made = [
        x for x in ordered([result], sources_of(trace, operands), _data_of) if x.op not in ("view", "reshape")
    ]
    _require_sizes(trace, [*operands, *made])
    made = [node for node in made if not _is_quotient(node)] if of_integers else made[-1:]
    growing = [node for node in made if _kind(node) in (*_GROWING, *_SUMS)]
    for node in growing:
        if _may_outgrow(trace, node):
            # A sum's parts may cancel after one of them has been rounded.
            sizes = [build.apply("abs", x) if x.op != "const" else x for x in node.inputs]
            is_sum = _kind(node) in _SUMS and node.op != "scatter"
            measured = ops.rebuild(node, sizes) if is_sum else node
            if guard := trace.guard(_below(measured, FLOAT32_EXACT), TOO_LARGE):
                trace.integers[guard] = node
    return bool(growing) or any(_kind(node) in ("neg", "abs") for node in made)


def _is_small(node: Node) -> bool:
    value = scalar_of(node)
    if value is not None:
        return abs(value) < FLOAT32_EXACT
    return (node.inputs[0] if node.op == "view" else node).op in ("iota", "size")


def computed_with(results: Sequence[Node], guards: Sequence[Node]) -> set[Node]:
    """The nodes whose exact values matter. An index that is too large for float32 faults by itself."""
    found = set(results)
    for node in reversed(ordered([*results, *guards])):
        if node.op == "gather":
            found.add(node.inputs[0])
        elif node.op in ("view", "reshape", "concat"):
            found.update(node.inputs if node in found else ())
        elif node.op != "bind" and not (_kind(node) in _COMPARISONS and any(map(_is_small, node.inputs))):
            found.update(node.inputs)
    return found
