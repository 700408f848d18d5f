"""Matrix products. Rewrites turn those with a constant side into `linear`."""

from __future__ import annotations

import string
from typing import Any

from ..._plan import build
from ..._plan.graph import Node
from ..._plan.sizes import Dim, product
from ..trace import Unsupported
from .reductions import reduce
from .registry import apply, expand, listed, rule, trace


@rule("linear")
def linear(input: Node, weight: Node, bias: Node | None = None) -> Node:
    if weight.rank == 1:
        return build.select(linear(input, build.unsqueeze(weight, 0), bias), -1, 0)
    return build.linear(expand(input, (*input.shape[:-1], weight.shape[1])), weight, bias)


@rule("matmul __matmul__ mm bmm mv dot linalg_matmul _sparse_mm spmm")
def matmul(a: Node, other: Node | None = None, mat2: Node | None = None) -> Node:
    b = other or mat2
    assert b is not None
    if b.rank == 1:
        return build.select(matmul(a, build.unsqueeze(b, 1)), -1, 0)
    if a.rank == 1:
        return build.select(matmul(build.unsqueeze(a, 0), b), -2, 0)
    trace().assume_equal(a.shape[-1], b.shape[-2])
    trace().assume_broadcast([a.shape[:-2], b.shape[:-2]])
    return build.matmul(a, b)


@rule("addmm baddbmm addmv")
def add_product(x: Node, a: Node, b: Node, beta: float = 1, alpha: float = 1) -> Node:
    scaled = apply("mul", matmul(a, b), alpha)
    return apply("add", scaled, apply("mul", x, beta)) if beta else scaled


@rule("outer ger")
def outer(a: Node, b: Node) -> Node:
    return apply("mul", build.unsqueeze(a, 1), b)


@rule("bilinear")
def bilinear(a: Node, b: Node, weight: Node, bias: Node | None = None) -> Node:
    result = einsum("...oj,...j->...o", einsum("...i,oij->...oj", a, weight), b)
    return result if bias is None else apply("add", result, bias)


def _spelled_out(equation: str, operands: list[Node]) -> tuple[list[str], str]:
    """Each operand's letters and the result's, with spare letters for the dots."""
    left, arrow, right = equation.replace(" ", "").partition("->")
    terms = left.split(",")
    spare = "".join(letter for letter in string.ascii_letters if letter not in equation)
    hidden = [x.rank - len(term.replace("...", "")) for term, x in zip(terms, operands)]
    dots = spare[: max(hidden)]
    if not arrow:
        right = "..." + "".join(sorted(c for c in left if c.isalpha() and left.count(c) == 1))
    terms = [term.replace("...", dots[len(dots) - count :]) for term, count in zip(terms, hidden)]
    if any(len(set(term)) < len(term) for term in terms):
        raise Unsupported("a diagonal")
    return terms, right.replace("...", dots)


def _summed(x: Node, letters: str, needed: str) -> tuple[Node, str]:
    axes = [k for k, letter in enumerate(letters) if letter not in needed]
    return reduce("sum", x, axes) if axes else x, "".join(c for c in letters if c in needed)


def _contract(a: Node, left: str, b: Node, right: str, needed: str) -> tuple[Node, str]:
    (a, left), (b, right) = _summed(a, left, needed + right), _summed(b, right, needed + left)
    size: dict[str, Dim] = dict(zip(left, a.shape))
    for letter, dim in zip(right, b.shape):
        size[letter] = trace().assume_broadcast([(size.get(letter, 1),), (dim,)])[0]
    batch = "".join(c for c in left if c in right and c in needed)
    inner = "".join(c for c in left if c in right and c not in needed)
    rows, columns = "".join(c for c in left if c not in right), "".join(c for c in right if c not in left)

    def matrices(x: Node, letters: str, first: str, second: str) -> Node:
        order = batch + first + second
        x = build.expand(build.arrange(x, [letters.index(c) for c in order]), [size[c] for c in order])
        return build.reshape(x, [product(size[c] for c in group) for group in (*batch, first, second)])

    result = build.matmul(matrices(a, left, rows, inner), matrices(b, right, inner, columns))
    return build.reshape(result, [size[c] for c in batch + rows + columns]), batch + rows + columns


@rule("einsum")
def einsum(equation: str, *given: Any) -> Node:
    operands = listed(given)
    terms, wanted = _spelled_out(equation, operands)
    x, letters = operands[0], terms[0]
    for k in range(1, len(operands)):
        x, letters = _contract(x, letters, operands[k], terms[k], wanted + "".join(terms[k + 1 :]))
    x, letters = _summed(x, letters, wanted)
    return build.arrange(x, [letters.index(c) for c in wanted])


@rule("tensordot")
def tensordot(a: Node, b: Node, dims: Any = 2) -> Node:
    mine, theirs = (range(a.rank - dims, a.rank), range(dims)) if isinstance(dims, int) else dims
    left, right = string.ascii_lowercase[: a.rank], list(string.ascii_uppercase[: b.rank])
    for i, j in zip(mine, theirs):
        right[j] = left[i]
    kept = "".join(c for c in [*left, *right] if (c in left) != (c in right))
    return einsum(f"{left},{''.join(right)}->{kept}", a, b)
