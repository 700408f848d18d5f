"""Every operation of a plan, as a constructor that checks its operands and works out its shape.

Nothing broadcasts by itself: a `view` does that. `...` stands for any leading axes, the same in every
operand. Any axis may be a run-time size, and may then be 0, unless it is said to be fixed.
A row is faulted, and nothing is read, where a size is negative or a view or reshape does not fit.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from .graph import Node
from .sizes import Dim, Shape, evaluate, product

MAX_RANK = 6
BROADCAST = (-1, 0)

# As in PyTorch, NaN included. Comparisons give 0 or 1; `round` goes to even; `where` takes (test, yes, no).
UNARY = ("neg", "abs", "exp", "expm1", "log", "log1p", "sqrt", "tanh", "sigmoid", "relu", "erf", "sin", "cos",
         "floor", "trunc", "round")  # fmt: skip
BINARY = ("add", "sub", "mul", "div", "pow", "min", "max", "eq", "ne", "lt", "le")
ARITY = {**dict.fromkeys(UNARY, 1), **dict.fromkeys(BINARY, 2), "where": 3}
REDUCTIONS = ("sum", "max", "min", "argmax", "argmin")
ACTIVATIONS = ("none", "relu", "tanh", "sigmoid")

HostCall = Callable[[list[np.ndarray], Sequence[int]], np.ndarray]


class PlanError(ValueError):
    """The operands do not fit the operation."""


def require(condition: object, message: str) -> None:
    if not condition:
        raise PlanError(message)


def _node(op: str, inputs: Sequence[Node], shape: Sequence[Dim], **attrs: Any) -> Node:
    require(len(shape) <= MAX_RANK, f"{op} has more than {MAX_RANK} axes")
    require(all(not isinstance(dim, int) or dim >= 0 for dim in shape), f"{op} has a negative size")
    return Node(op, tuple(inputs), tuple(shape), attrs)


def given(shape: Shape, index: int) -> Node:
    """The row's input number `index`."""
    return _node("given", (), shape, index=index)


def token() -> Node:
    """The id that the step is fed, a scalar."""
    return _node("token", (), ())


def slot(shape: Shape, index: int) -> Node:
    """State that is carried from step to step."""
    return _node("slot", (), shape, index=index)


def const(value: Any) -> Node:
    """A C-contiguous array, the same for every row."""
    array = np.asarray(value, np.float32, order="C")
    return _node("const", (), array.shape, value=array)


def size(dim: Dim) -> Node:
    """A run-time size as a scalar."""
    return const(dim) if isinstance(dim, int) else _node("size", (), (), dim=dim)


def iota(length: Dim) -> Node:
    """0, 1, 2 and so on."""
    return _node("iota", (), (length,))


def bind(x: Node, symbol: int) -> Node:
    """Sets a symbol to a scalar; faults the row unless that is a whole number in [1, 2**24]. Start only."""
    require(x.shape == (), "bind takes a scalar")
    return _node("bind", (x,), (), symbol=symbol)


def guard(x: Node, reason: str) -> Node:
    """Faults the row if the scalar is 0. Nothing reads a guard's or a bind's own value."""
    require(x.shape == (), "guard takes a scalar")
    return _node("guard", (x,), (), reason=reason)


def view(x: Node, shape: Shape, start: Shape, axes: Sequence[tuple[int, int]]) -> Node:
    """Transposes, slices, flips, broadcasts and slides windows.

    `axes[k] = (a, step)` says that output axis k moves along axis a of x, or is `BROADCAST`. The element
    at (i0, i1, ...) is read from x where axis a has the index `start[a] + sum(step * ik)`, over the output
    axes that move along a. That index must lie within axis a, unless the view is empty.
    """
    require(len(start) == x.rank and len(axes) == len(shape), "view has the wrong number of axes")
    require(all(-1 <= axis < x.rank for axis, _ in axes), "view names a missing axis")
    if x.op == "view":
        inner, origin = x["axes"], list(x["start"])
        for (axis, step), offset in zip(inner, start):
            if axis >= 0:
                origin[axis] += step * offset
        moves = [BROADCAST if a < 0 else (inner[a][0], inner[a][1] * step) for a, step in axes]
        return view(x.inputs[0], shape, tuple(origin), moves)
    axes = tuple(
        BROADCAST if a < 0 or step == 0 or n == 1 else (a, step) for (a, step), n in zip(axes, shape)
    )
    unmoved = all(move == (k, 1) or n == 1 for k, (move, n) in enumerate(zip(axes, shape)))
    if tuple(shape) == x.shape and unmoved and all(offset == 0 for offset in start):
        return x
    return _node("view", (x,), shape, start=tuple(start), axes=axes)


def reshape(x: Node, shape: Shape) -> Node:
    """The same elements in row-major order."""
    if x.is_static and all(isinstance(dim, int) for dim in shape):
        require(product(shape) == product(x.shape), "reshape changes the number of elements")
    x = x.inputs[0] if x.op == "reshape" else x
    return x if x.shape == tuple(shape) else _node("reshape", (x,), shape)


def concat(*parts: Node, axis: int) -> Node:
    require(parts and 0 <= axis < parts[0].rank, "concat names a missing axis")
    rest = {(part.rank, part.shape[:axis], part.shape[axis + 1 :]) for part in parts}
    require(len(rest) == 1, "concat's parts differ in shape")
    parts = tuple(part for part in parts if part.shape[axis] != 0) or parts[:1]
    shape = (*parts[0].shape[:axis], sum(part.shape[axis] for part in parts), *parts[0].shape[axis + 1 :])
    return parts[0] if len(parts) == 1 else _node("concat", parts, shape, axis=axis)


def gather(table: Node, index: Node) -> Node:
    """`table[index]` for a table [n] or [n, width]. An index outside [0, n) is an INDEX fault."""
    require(table.rank in (1, 2), "gather takes a vector or a matrix")
    return _node("gather", (table, index), index.shape + table.shape[1:])


def scatter(base: Node, index: Node, values: Node, add: bool) -> Node:
    """base [n], with values [m] written (or added) at index [m], in order. INDEX faults as in gather."""
    require(base.rank == index.rank == 1 and index.shape == values.shape, "scatter takes vectors")
    return _node("scatter", (base, index, values), base.shape, add=add)


def elementwise(*operands: Node, fn: str) -> Node:
    require(ARITY.get(fn) == len(operands), f"no function {fn} of {len(operands)} operands")
    require(len({x.shape for x in operands}) == 1, f"the operands of {fn} differ in shape")
    return _node("elementwise", operands, operands[0].shape, fn=fn)


def reduce(x: Node, fn: str) -> Node:
    """Over the last axis. Ties go to the lowest index; NaN wins. Only a sum may be empty."""
    require(fn in REDUCTIONS and x.rank, f"cannot reduce {x} by {fn}")
    return _node("reduce", (x,), x.shape[:-1], fn=fn)


def cumsum(x: Node) -> Node:
    """Along the last axis."""
    require(x.rank, "cumsum needs an axis")
    return _node("cumsum", (x,), x.shape)


def softmax(x: Node, log: bool) -> Node:
    """Over the last axis. As in PyTorch, -inf gets weight 0, and a line that is all -inf gives NaN."""
    require(x.rank, "softmax needs an axis")
    return _node("softmax", (x,), x.shape, log=log)


def layer_norm(x: Node, eps: float) -> Node:
    """`(x - mean) / sqrt(variance + eps)` over the last axis, with no scale or shift."""
    require(x.rank, "layer_norm needs an axis")
    return _node("layer_norm", (x,), x.shape, eps=eps)


def matmul(a: Node, b: Node) -> Node:
    """[..., m, k] times [..., k, n], for operands that belong to the row."""
    fits = a.rank == b.rank >= 2 and a.shape[:-2] == b.shape[:-2] and a.shape[-1] == b.shape[-2]
    require(fits, f"cannot multiply {a} by {b}")
    return _node("matmul", (a, b), a.shape[:-1] + b.shape[-1:])


# Backends get the weights of the next four operations as `const` nodes; rewrites see to that.


def linear(x: Node, weight: Node, addend: Node, activation: str = "none") -> Node:
    """`activation(addend + x @ weight.T)` for x [..., k], weight [n, k] and addend [..., n].

    The addend is often a view that broadcasts a bias. A convolution is a linear over a reshaped
    view of sliding windows, whose lines overlap in memory and need no copy.
    """
    require(x.rank and weight.rank == 2 and x.shape[-1] == weight.shape[1], f"{x} does not fit {weight}")
    require(addend.shape == (*x.shape[:-1], weight.shape[0]), "linear's addend has the wrong shape")
    require(activation in ACTIVATIONS, f"no activation {activation}")
    return _node("linear", (x, weight, addend), addend.shape, activation=activation)


def gru_step(gates: Node, hidden: Node, weight: Node, bias: Node, *fused: Node) -> Node:
    """PyTorch's GRUCell: hidden [..., h], its weight [3h, h] and bias [3h], gates in the order r, z, n.

    `gates` [..., 3h] is the input's side, bias included. With `fused = (x [..., k], input_weight [3h, k])`,
    `x @ input_weight.T` is added to it.
    """
    require(hidden.rank and len(fused) in (0, 2), "gru_step has the wrong operands")
    *lines, width = hidden.shape
    shapes = [(*lines, 3 * width), (3 * width, width), (3 * width,)]
    if fused:
        shapes += [(*lines, *fused[1].shape[-1:]), (3 * width, *fused[0].shape[-1:])]
    require([x.shape for x in (gates, weight, bias, *fused)] == shapes, "gru_step's operands do not fit")
    return _node("gru_step", (gates, hidden, weight, bias, *fused), hidden.shape)


def gru_sequence(gates: Node, hidden: Node, weight: Node, bias: Node) -> Node:
    """One GRU layer in d directions (1 or 2; the second runs backwards), giving [..., length, d * h].

    gates [..., length, d * 3h] is the input's side, bias included; hidden [..., d * h] is the initial state;
    weight is [d, 3h, h] and bias [d, 3h].
    """
    require(weight.rank == 3 and gates.rank >= 2 and weight.shape[0] in (1, 2), "gru_sequence: wrong ranks")
    (ways, _, width), (*lines, length, _) = weight.shape, gates.shape
    shapes = [(*lines, length, ways * 3 * width), (*lines, ways * width), (ways, 3 * width, width)]
    fits = [gates.shape, hidden.shape, weight.shape] == shapes and bias.shape == (ways, 3 * width)
    require(fits, "gru_sequence's operands do not fit")
    return _node("gru_sequence", (gates, hidden, weight, bias), (*lines, length, ways * width))


def attention(
    keys: Node, query: Node, energy: Node, values: Node, bias: Node, mask: Node, fill: float
) -> Node:
    """Bahdanau attention, giving [v + length]: the context, then the weights.

    With keys [length, d], query [d], the weight energy [d], values [length, v] (d and v fixed), and bias
    and mask [length]: `weights = softmax(where(mask, fill, tanh(keys + query) @ energy + bias))` and
    `context = weights @ values`. `fill` may be -inf.
    """
    require(keys.rank == values.rank == 2, "attention takes matrices")
    length, width = keys.shape
    fits = query.shape == energy.shape == (width,) and bias.shape == mask.shape == values.shape[:1] == (
        length,
    )
    require(fits and isinstance(width + values.shape[1], int), "attention's operands do not fit")
    return _node(
        "attention", (keys, query, energy, values, bias, mask), (values.shape[1] + length,), fill=fill
    )


def host(*operands: Node, shape: Shape, call: HostCall, label: str) -> Node:
    """`call(one row's operands, its symbols)` in Python, giving a float32 array.

    The row gets a GUARD fault if the call raises an Exception or returns another shape.
    """
    return _node("host", operands, shape, call=call, label=label)


CONSTRUCTORS: dict[str, Callable[..., Node]] = {
    f.__name__: f
    for f in (given, token, slot, const, size, bind, guard, view, reshape, concat, gather, scatter,
              elementwise, reduce, cumsum, softmax, layer_norm, matmul, linear, gru_step, gru_sequence,
              attention, host)
} | {"iota": lambda shape: iota(*shape)}  # fmt: skip
_TOLD_THEIR_SHAPE = ("given", "slot", "iota", "view", "reshape", "host")


def construct(op: str, inputs: Sequence[Node], shape: Shape, attrs: dict[str, Any]) -> Node:
    """Any operation by name. `shape` counts only where the operands do not decide it."""
    return CONSTRUCTORS[op](*inputs, **attrs, **({"shape": shape} if op in _TOLD_THEIR_SHAPE else {}))


def rebuild(node: Node, inputs: Sequence[Node]) -> Node:
    """The same operation on other inputs."""
    return node if tuple(inputs) == node.inputs else construct(node.op, inputs, node.shape, node.attrs)


def concrete(shape: Shape, symbols: Sequence[int]) -> tuple[int, ...]:
    return tuple(evaluate(dim, symbols) for dim in shape)
