"""GRU layers and cells, and packing, which for one row is a slice."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ..._plan import build, ops
from ..._plan.graph import Node
from ..numbers import as_node
from ..trace import Unsupported
from .products import linear
from .registry import apply, call, expand, rule, trace
from .shapes import stack


@rule("gru_cell")
def gru_cell(x: Node, hidden: Node, w_ih: Node, w_hh: Node, b_ih: Any = None, b_hh: Any = None) -> Node:
    gates = linear(x, w_ih, b_ih)
    hidden = expand(hidden, (*gates.shape[:-1], w_hh.shape[1]))
    bias = b_hh or build.full(w_hh.shape[:1], 0)
    return build.reshape(
        ops.gru_step(build.squeeze(gates, 1), build.squeeze(hidden, 1), w_hh, bias), hidden.shape
    )


def _layer(x: Node, initial: list[Node], ways: list[Sequence[Node]]) -> Node:
    """One layer over x [sequences, length, width], with each direction's state and parameters."""
    if x.shape[1] == 1:
        cells = [gru_cell(build.select(x, 1, 0), hidden, *way) for hidden, way in zip(initial, ways)]
        return build.unsqueeze(build.concat(cells, 1), 1)
    w_ih, w_hh, *biases = zip(*ways)
    b_ih, b_hh = biases or [(build.full(w_hh[0].shape[:1], 0),) * len(ways)] * 2
    gates = linear(x, build.concat(w_ih, 0), build.concat(b_ih, 0))
    hidden = build.concat([expand(h, (x.shape[0], h.shape[1])) for h in initial], 1)
    output = ops.gru_sequence(build.squeeze(gates, 2), build.squeeze(hidden, 1), stack(w_hh), stack(b_hh))
    return build.reshape(output, (*x.shape[:2], output.shape[-1]))


@rule("gru")
def gru(x: Node, *args: Any) -> tuple[Node, Node]:
    packed = isinstance(args[1], Node)
    if packed:
        _require_one_row(call.get().args[1])
        x, args = build.unsqueeze(x, 0), (*args[1:], True)
    hidden, weights, has_bias, layers, dropout, training, both_ways, batch_first = args
    if training and dropout and layers > 1:
        raise Unsupported("dropout in training mode")
    x = x if batch_first else build.move(x, 0, 1)
    trace().assume_at_least(x.shape[1], 1, "a GRU's input being empty")
    ways, each, width = 1 + both_ways, 4 if has_bias else 2, hidden.shape[2]
    finals = []
    for layer in range(layers):
        places = range(layer * ways, (layer + 1) * ways)
        initial = [build.select(hidden, 0, k) for k in places]
        x = _layer(x, initial, [weights[k * each : (k + 1) * each] for k in places])
        for way, end in enumerate((x.shape[1] - 1, 0)[:ways]):
            finals.append(build.narrow(build.select(x, 1, end), 1, way * width, width))
    return build.select(x, 0, 0) if packed else x if batch_first else build.move(x, 0, 1), stack(finals)


def _require_one_row(batch_sizes: Any) -> None:
    if batch_sizes[0] != 1:
        raise Unsupported("several packed sequences in one row")


@rule("_pack_padded_sequence")
def pack(x: Node, lengths: Node, batch_first: bool) -> tuple[Node, Node]:
    _require_one_row(call.get().result[1])
    length = trace().dim(lengths)
    row = build.select(x, 0 if batch_first else 1, 0)
    trace().assume_at_least(row.shape[0], length, "a length that is more than the input has")
    return build.narrow(row, 0, 0, length), build.full((length,), 1)


@rule("_pad_packed_sequence")
def unpack(data: Node, _: Node, batch_first: bool, padding: Any, total: Any) -> tuple[Node, Node]:
    _require_one_row(call.get().args[1])
    length = data.shape[0]
    padded = build.pad(data, 0, 0, trace().maximum(trace().dim(total) - length, 0), as_node(padding))
    return build.unsqueeze(padded, 0 if batch_first else 1), build.unsqueeze(ops.size(length), 0)


@rule("pad_sequence")
def pad_sequence(sequences: Sequence[Node], batch_first: bool = False, *_: Any) -> Node:
    (only,) = sequences
    return build.unsqueeze(only, 0 if batch_first else 1)


@rule("lstm_cell")
def lstm_cell(
    x: Node, state: Sequence[Node], w_ih: Node, w_hh: Node, b_ih: Any, b_hh: Any
) -> tuple[Node, Node]:
    gates, width = apply("add", linear(x, w_ih, b_ih), linear(state[0], w_hh, b_hh)), w_hh.shape[1]
    curves = ("sigmoid", "sigmoid", "tanh", "sigmoid")
    admit, keep, new, show = (
        apply(fn, build.narrow(gates, -1, k * width, width)) for k, fn in enumerate(curves)
    )
    cell = apply("add", apply("mul", keep, state[1]), apply("mul", admit, new))
    return apply("mul", show, apply("tanh", cell)), cell
