"""Inverses and factors of small matrices, as filters and multivariate distributions have them."""

from __future__ import annotations

from typing import Any, NamedTuple

from ..._plan import build, ops
from ..._plan.graph import Node
from ..exactness import everywhere
from ..trace import Unsupported
from .reductions import reduce
from .registry import apply, expand, rule, trace
from .shapes import offsets_from_diagonal, transpose, tril, triu

_LARGEST_ORDER = 16  # a plan has a few nodes for each column


def _order(matrix: Node) -> int:
    order = matrix.shape[-1]
    if not isinstance(order, int) or order > _LARGEST_ORDER:
        raise Unsupported("a large matrix")
    return order


def _identity(order: int) -> Node:
    return apply("eq", offsets_from_diagonal(order, order), 0)


class _Eliminated(NamedTuple):
    solution: Node
    determinant: Node


def _eliminated(matrix: Node, right: Node) -> _Eliminated:
    """Gauss and Jordan's method, with partial pivoting. A singular matrix is left to PyTorch."""
    order = _order(matrix)
    batch = trace().assume_broadcast([matrix.shape[:-2], right.shape[:-2]])
    table = build.concat([expand(x, (*batch, order, x.shape[-1])) for x in (matrix, right)], -1)
    places, determinant = build.unsqueeze(ops.iota(order), 1), ops.const(1)
    smallest = ops.const(1)
    for k in range(order):
        below = build.narrow(build.narrow(table, -1, k, 1), -2, k, order - k)
        offset = reduce("argmax", apply("abs", below), -2, keepdim=True)
        is_pivot = apply("eq", places, apply("add", offset, k))
        row = reduce("sum", apply("where", is_pivot, table, 0), -2, keepdim=True)
        pivot = build.narrow(row, -1, k, 1)
        row, table = apply("div", row, pivot), apply("where", is_pivot, build.narrow(table, -2, k, 1), table)
        cleared = apply("sub", table, apply("mul", build.narrow(table, -1, k, 1), row))
        table = apply("where", apply("eq", places, k), row, cleared)
        determinant = apply("mul", determinant, apply("where", offset, apply("neg", pivot), pivot))
        smallest = apply("min", smallest, apply("abs", pivot))
    trace().guard(everywhere(apply("lt", 0, smallest)), "a singular matrix")
    return _Eliminated(build.narrow(table, -1, order, right.shape[-1]), build.reshape(determinant, batch))


@rule("inverse linalg_inv")
def inverse(matrix: Node) -> Node:
    return _eliminated(matrix, _identity(_order(matrix))).solution


@rule("det linalg_det")
def determinant(matrix: Node) -> Node:
    return _eliminated(matrix, build.full((_order(matrix), 1), 0)).determinant


rule("logdet")(lambda matrix: apply("log", determinant(matrix)))


@rule("linalg_solve")
def solve(matrix: Node, right: Node, left: bool = True) -> Node:
    if not left:
        return transpose(solve(transpose(matrix), transpose(right)))
    if right.rank == 1 or right.shape == matrix.shape[:-1]:
        return build.select(_eliminated(matrix, build.unsqueeze(right, -1)).solution, -1, 0)
    return _eliminated(matrix, right).solution


@rule("linalg_solve_triangular")
def solve_triangular(matrix: Node, right: Node, *, upper: bool, left: bool = True) -> Node:
    matrix = triu(matrix) if upper else tril(matrix)
    if left:
        return _eliminated(matrix, right).solution
    return transpose(_eliminated(transpose(matrix), transpose(right)).solution)


@rule("linalg_cholesky cholesky")
def cholesky(matrix: Node, upper: bool = False) -> Node:
    order, columns = _order(matrix), []
    rest, smallest = transpose(matrix) if upper else matrix, ops.const(1)
    for k in range(order):
        column = build.narrow(rest, -1, k, 1)
        pivot = build.narrow(column, -2, k, 1)
        is_below = apply("le", k, build.unsqueeze(ops.iota(order), 1))
        columns.append(apply("where", is_below, apply("div", column, apply("sqrt", pivot)), 0))
        rest = apply("sub", rest, apply("mul", columns[-1], transpose(columns[-1])))
        smallest = apply("min", smallest, pivot)
    trace().guard(everywhere(apply("lt", 0, smallest)), "a matrix that is not positive definite")
    factor = build.concat(columns, -1)
    return transpose(factor) if upper else factor


@rule("linalg_cholesky_ex")
def cholesky_and_status(matrix: Node, upper: bool = False, check_errors: Any = False) -> tuple[Node, Node]:
    """The status is 0 for every row that passes the factor's guard."""
    return cholesky(matrix, upper), build.full(matrix.shape[:-2], 0)
