"""Functions that are a few of the others put together."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from ..._plan import build, ops
from ..._plan.graph import Node
from ..._plan.sizes import Dim, product
from ..exactness import everywhere
from ..trace import Unsupported
from . import shapes
from .arithmetic import masked_fill
from .convolution import convolution
from .indexing import get_item
from .masks import true_places
from .reductions import mean, norm, reduce, softmax
from .registry import RULES, Index, apply, call, listed, result_dtype, rule, sizes, trace


@rule("uniform_noise")
def uniform_noise(key: Node, size: Sequence[Any]) -> Node:
    shape = sizes([size])
    return build.reshape(ops.uniform(key, product(shape)), shape)


@rule("diff")
def diff(x: Node, n: int = 1, dim: int = -1, prepend: Node | None = None, append: Node | None = None) -> Node:
    x = shapes.concat([part for part in (prepend, x, append) if part is not None], dim)
    for _ in range(n):
        count = trace().maximum(x.shape[dim] - 1, 0)
        later, earlier = (build.narrow(x, dim, start, count) for start in (1, 0))
        x = apply("ne" if result_dtype() == torch.bool else "sub", later, earlier)
    return x


def _trapezia(y: Node, x: Node | None, dx: Any, dim: int) -> Node:
    count = trace().maximum(y.shape[dim] - 1, 0)
    heights = apply("add", build.narrow(y, dim, 0, count), build.narrow(y, dim, 1, count))
    if x is not None:
        trailing = y.rank - 1 - dim % y.rank
        x = build.reshape(x, (*x.shape, *[1] * trailing)) if x.rank == 1 else x
        dx = diff(x, dim=-1 - trailing)
    return apply("mul", apply("mul", heights, dx), 0.5)


@rule("trapezoid trapz")
def trapezoid(y: Node, x: Node | None = None, dx: Any = 1, dim: int = -1) -> Node:
    return reduce("sum", _trapezia(y, x, dx, dim), dim)


@rule("cumulative_trapezoid")
def cumulative_trapezoid(y: Node, x: Node | None = None, dx: Any = 1, dim: int = -1) -> Node:
    return build.along(_trapezia(y, x, dx, dim), dim, ops.cumsum)


@rule("kron")
def kron(a: Node, b: Node) -> Node:
    rank = max(a.rank, b.rank)
    outer, inner = ((*[1] * (rank - x.rank), *x.shape) for x in (a, b))
    a = build.reshape(a, [n for size in outer for n in (size, 1)])
    b = build.reshape(b, [n for size in inner for n in (1, size)])
    return build.reshape(apply("mul", a, b), [m * n for m, n in zip(outer, inner)])


@rule("diagonal")
def diagonal(x: Node, offset: int = 0, dim1: int = 0, dim2: int = 1) -> Node:
    pair = [dim1 % x.rank, dim2 % x.rank]
    x = build.arrange(x, [*(k for k in range(x.rank) if k not in pair), *pair])
    rows, columns = x.shape[-2:]
    count = trace().maximum(trace().minimum(rows + min(offset, 0), columns - max(offset, 0)), 0)
    first = offset if offset >= 0 else -offset * columns
    flat = build.flatten(x, x.rank - 2)
    if isinstance(columns, int):
        return build.narrow(flat, -1, first, count, columns + 1)
    return build.take(flat, -1, apply("add", apply("mul", ops.iota(count), columns + 1), first))


@rule("diag_embed")
def diag_embed(x: Node) -> Node:
    on_diagonal = apply("eq", shapes.offsets_from_diagonal(x.shape[-1], x.shape[-1]), 0)
    return apply("where", on_diagonal, build.unsqueeze(x, -1), 0)


@rule("meshgrid")
def meshgrid(*tensors: Any, indexing: str | None = None) -> list[Node]:
    vectors = [build.flatten(x) for x in listed(tensors)]
    shape = [x.shape[0] for x in vectors]
    grids = [
        build.expand(build.reshape(x, (shape[k], *[1] * (len(shape) - 1 - k))), shape)
        for k, x in enumerate(vectors)
    ]
    return [shapes.transpose(x, 0, 1) for x in grids] if indexing == "xy" else grids


@rule("tensor_split")
def tensor_split(x: Node, sections: Any, dim: int = 0) -> list[Node]:
    size = x.shape[dim]
    if isinstance(sections, int):
        return shapes.split(x, [(size + sections - 1 - k) // sections for k in range(sections)], dim)
    edges = [0, *sections, None]
    return [get_item(x, (*[slice(None)] * (dim % x.rank), slice(a, b))) for a, b in itertools.pairwise(edges)]


@rule("unique_consecutive")
def unique_consecutive(x: Node, **options: Any) -> Node:
    """As in greedy CTC decoding."""
    if any(options.values()) or (options.get("dim") is not None and x.rank != 1):
        raise Unsupported("these options of unique_consecutive")
    x = build.flatten(x)
    trace().assume_at_least(x.shape[0], 1, "an empty tensor")
    changes = apply("ne", *(build.narrow(x, 0, start, x.shape[0] - 1) for start in (1, 0)))
    firsts = true_places(build.pad(changes, 0, 1, 0, ops.const(1)), len(call.get().result))
    return build.take(x, 0, firsts)


@rule("embedding_bag")
def embedding_bag(
    input: Node, weight: Node, offsets: Any = None, max_norm: Any = None, mode: str = "mean",
    per_sample_weights: Node | None = None, padding_idx: int | None = None, **_: Any,
) -> Node:  # fmt: skip
    if offsets is not None or max_norm is not None or (mode == "max" and padding_idx is not None):
        raise Unsupported("these options of embedding_bag")
    vectors = build.take(weight, 0, input)
    if per_sample_weights is not None:
        vectors = apply("mul", vectors, build.unsqueeze(per_sample_weights, -1))
    if padding_idx is None:
        return mean(vectors, 1) if mode == "mean" else reduce(mode, vectors, 1)
    counts = build.unsqueeze(apply("ne", input, padding_idx % trace().static(weight.shape[0])), -1)
    total = reduce("sum", apply("where", counts, vectors, 0), 1)
    return total if mode == "sum" else apply("div", total, apply("max", reduce("sum", counts, 1), 1))


@rule("affine_grid")
def affine_grid(theta: Node, size: Any, align_corners: bool | None = None) -> Node:
    _, _, height, width = sizes([size])

    def centres(count: Dim) -> Node:
        doubled = apply("sub", apply("mul", ops.iota(count), 2), count - 1)
        return apply("div", doubled, trace().maximum(count - 1, 1) if align_corners else count)

    across, down, shift = (build.arrange(build.select(theta, 2, k), (0, None, None, 1)) for k in range(3))
    columns, rows = build.reshape(centres(width), (width, 1)), build.reshape(centres(height), (height, 1, 1))
    return apply("add", apply("add", apply("mul", across, columns), apply("mul", down, rows)), shift)


@rule("local_response_norm")
def local_response_norm(x: Node, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1) -> Node:
    squares = build.pad(apply("mul", x, x), 1, size // 2, (size - 1) // 2, ops.const(0))
    nearby = mean(shapes.unfold(squares, 1, size, 1), -1)
    return apply("div", x, apply("pow", apply("add", apply("mul", nearby, alpha), k), beta))


@rule("repeat_interleave")
def repeat_interleave(x: Node, repeats: Any, dim: int | None = None, output_size: Any = None) -> Node:
    x, axis = (build.flatten(x), 0) if dim is None else (x, dim % x.rank)
    if not isinstance(repeats, Node) or product(repeats.shape) == 1:
        return shapes.repeated(x, axis, trace().dim(repeats), whole=False)
    trace().assume_equal(repeats.shape[0], x.shape[axis])
    trace().guard(everywhere(apply("le", 0, repeats)), "a negative number of repeats")
    total = reduce("sum", repeats)
    trace().scalars[total] = call.get().result.shape[axis]
    count = trace().dim(total, least=0)
    # Each place takes the item whose number is that of the runs that have ended by then.
    ends = build.put(build.full((count + 1,), 0), ops.cumsum(repeats), build.full(repeats.shape, 1), add=True)
    return build.take(x, axis, build.narrow(ops.cumsum(ends), 0, 0, count))


@rule("fill_diagonal")
def fill_diagonal(x: Node, fill_value: Any) -> Node:
    rows, columns = x.shape
    return masked_fill(x, apply("eq", shapes.offsets_from_diagonal(rows, columns), 0), fill_value)


@rule("rot90")
def rot90(x: Node, k: int = 1, dims: Sequence[int] = (0, 1)) -> Node:
    for _ in range(k % 4):
        x = shapes.transpose(shapes.flip(x, dims[1]), *dims)
    return x


@rule("linalg_cross")
def cross(a: Node, b: Node, dim: int = -1) -> Node:
    def term(shift: int) -> Node:
        return apply("mul", shapes.roll(a, shift, dim), shapes.roll(b, -shift, dim))

    return apply("sub", term(-1), term(1))


def _at_least_3d(x: Node) -> Node:
    return x if x.rank > 2 else build.reshape(x, (*(1, 1, *x.shape)[-2:], 1))


def _known(x: Node) -> Node:
    return apply("where", apply("eq", x, x), x, 0)


def _with_mean(
    spread: str, x: Node, dim: Any = None, unbiased: bool = True, keepdim: bool = False, **options: Any
) -> Any:
    return RULES[spread](x, dim, unbiased, keepdim, **options), mean(x, dim, keepdim)


rule("var_mean")(functools.partial(_with_mean, "var"))
rule("std_mean")(functools.partial(_with_mean, "std"))

_FORMULAS: dict[str, Callable[..., Any]] = {
    "aminmax": lambda x, dim=None, keepdim=False: [reduce(fn, x, dim, keepdim) for fn in ("min", "max")],
    "nansum": lambda x, dim=None, keepdim=False: reduce("sum", _known(x), dim, keepdim),
    "nanmean": lambda x, dim=None, keepdim=False: apply(
        "div", *(reduce("sum", each, dim, keepdim) for each in (_known(x), apply("eq", x, x)))
    ),
    "diag": lambda x: diag_embed(x) if x.rank == 1 else diagonal(x),
    "isin": lambda x, tests: reduce("max", apply("eq", build.unsqueeze(x, -1), build.flatten(tests)), -1),
    "take": lambda x, index: get_item(build.flatten(x), Index(index, is_mask=False)),
    "cdist": lambda a, b, p=2, *_, **__: norm(
        apply("sub", build.unsqueeze(a, -2), build.unsqueeze(b, -3)), p, -1
    ),
    "pairwise_distance": lambda a, b, p=2, eps=1e-6, keepdim=False: norm(
        apply("add", apply("sub", a, b), eps), p, -1, keepdim
    ),
    "cross": lambda a, b, dim: cross(a, b, dim),
    "dist": lambda a, b, p=2: norm(apply("sub", a, b), p),
    "trace": lambda x: reduce("sum", diagonal(x)),
    "inner": lambda a, b: RULES["tensordot"](a, b, ([-1], [-1])),
    "__rmatmul__": lambda a, b: RULES["matmul"](b, a),
    "__contains__": lambda x, element: reduce("max", apply("eq", x, element)),
    "__reversed__": lambda x: shapes.flip(x, 0),
    "atleast_1d": lambda x: build.expand(x, (*[1] * (1 - x.rank), *x.shape)),
    "atleast_2d": lambda x: build.expand(x, (*[1] * (2 - x.rank), *x.shape)),
    "atleast_3d": _at_least_3d,
    "dstack": lambda parts: shapes.concat([*map(_at_least_3d, parts)], 2),
    "row_stack": shapes.vstack,
    "column_stack": lambda parts: shapes.concat(
        [x if x.rank > 1 else build.reshape(x, (product(x.shape), 1)) for x in parts], 1
    ),
    "hsplit": lambda x, sections: tensor_split(x, sections, min(1, x.rank - 1)),
    "vsplit": lambda x, sections: tensor_split(x, sections, 0),
    "dsplit": lambda x, sections: tensor_split(x, sections, 2),
    "unsafe_chunk": shapes.chunk,
    "unsafe_split unsafe_split_with_sizes": shapes.split,
    "special_logsumexp": RULES["logsumexp"],
    "conv_tbc": lambda x, weight, bias, pad=0: build.move(
        convolution(build.move(x, 0, 2), shapes.reverse_axes(weight), bias, 1, pad), 2, 0
    ),
    "softmin": lambda x, dim=None, _stacklevel=None: softmax(apply("neg", x), dim),
    "linalg_vecdot": lambda a, b, dim=-1: reduce("sum", apply("mul", a, b), dim),
    "fliplr": lambda x: shapes.flip(x, 1),
    "flipud": lambda x: shapes.flip(x, 0),
}
for _names, _formula in _FORMULAS.items():
    rule(_names)(_formula)
