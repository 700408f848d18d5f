"""Recurrent layers and cells, and packing, which for one row is a slice."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ..._plan import build, ops
from ..._plan.graph import Node
from ..._plan.sizes import Dim
from ..numbers import as_node
from ..trace import Unsupported
from .products import linear
from .registry import call, expand, rule, trace
from .shapes import stack


def _step(cell: str, x: Node, state: Sequence[Node], weights: Sequence[Node]) -> Node:
    """The next state [..., n], from its parts and one direction's w_ih, w_hh, b_ih, b_hh and any w_hr."""
    w_ih, w_hh, b_ih, b_hh, *projection = weights
    gates = linear(x, w_ih, b_ih)
    joined = build.concat([expand(part, (*gates.shape[:-1], part.shape[-1])) for part in state], -1)
    own = (build.unsqueeze(weight, 0) for weight in (w_hh, b_hh, *projection))
    following = ops.one_position(build.squeeze(gates, 1), build.squeeze(joined, 1), *own, cell=cell)
    assert following is not None
    return build.reshape(following, joined.shape)


def _parts(state: Node, widths: Sequence[Dim]) -> list[Node]:
    return [build.narrow(state, -1, sum(widths[:k]), width) for k, width in enumerate(widths)]


def _cell(cell: str, x: Node, hx: Any, w_ih: Node, w_hh: Node, b_ih: Any = None, b_hh: Any = None) -> Any:
    state, no_bias = list(hx) if cell == "lstm" else [hx], build.full(w_hh.shape[:1], 0)
    following = _step(cell, x, state, (w_ih, w_hh, b_ih or no_bias, b_hh or no_bias))
    return tuple(_parts(following, [part.shape[-1] for part in state])) if cell == "lstm" else following


def _layer(cell: str, x: Node, initial: list[list[Node]], directions: list[list[Node]]) -> list[Node]:
    """Each part of the state [sequences, length, directions * width], over x [sequences, length, n].

    `initial` has each part's value for each direction, and `directions` each direction's weights.
    """
    widths = [part[0].shape[-1] for part in initial]
    if x.shape[1] == 1:
        position = build.select(x, 1, 0)
        steps = [_parts(_step(cell, position, *each), widths) for each in zip(zip(*initial), directions)]
        return [build.unsqueeze(build.concat(part, 1), 1) for part in zip(*steps)]
    w_ih, w_hh, b_ih, b_hh, *projection = zip(*directions)
    gates = linear(x, build.concat(w_ih, 0), build.concat(b_ih, 0))
    first = build.concat([expand(h, (x.shape[0], h.shape[1])) for part in initial for h in part], 1)
    weights = (stack(each) for each in (w_hh, b_hh, *projection))
    states = ops.recurrent_sequence(build.squeeze(gates, 2), build.squeeze(first, 1), *weights, cell=cell)
    states = build.reshape(states, (*x.shape[:2], states.shape[-1]))
    return _parts(states, [len(directions) * width for width in widths])


def _layers(cell: str, x: Node, *args: Any) -> tuple[Node, ...]:
    packed = not isinstance(args[2], bool)  # then the batch sizes come first, and `batch_first` is left out
    if packed:
        _require_one_row(call.get().args[1])
        x, args = build.unsqueeze(x, 0), (*args[1:], True)
    hx, parameters, has_bias, layers, dropout, training, bidirectional, batch_first = args
    if training and dropout and layers > 1:
        raise Unsupported("dropout in training mode")
    x = x if batch_first else build.move(x, 0, 1)
    trace().assume_at_least(x.shape[1], 1, "a recurrent layer's input being empty")
    state, directions = list(hx) if cell == "lstm" else [hx], 1 + bidirectional
    each = len(parameters) // (layers * directions)
    weights = [list(parameters[k : k + each]) for k in range(0, len(parameters), each)]
    if not has_bias:
        weights = [[*own[:2], *[build.full(own[1].shape[:1], 0)] * 2, *own[2:]] for own in weights]
    finals: list[list[Node]] = [[] for _ in state]
    for layer in range(layers):
        places = range(layer * directions, (layer + 1) * directions)
        initial = [[build.select(part, 0, k) for k in places] for part in state]
        parts = _layer(cell, x, initial, [weights[k] for k in places])
        for part, first, final in zip(parts, state, finals):
            by_direction = _parts(part, first.shape[-1:] * directions)
            final += [build.select(own, 1, end) for own, end in zip(by_direction, (x.shape[1] - 1, 0))]
        x = parts[0]
    if packed:
        x = build.select(x, 0, 0)
    return x if batch_first else build.move(x, 0, 1), *map(stack, finals)


for _cell_kind, _name in {"gru": "gru", "lstm": "lstm", "tanh": "rnn_tanh", "relu": "rnn_relu"}.items():
    rule(_name)(functools.partial(_layers, _cell_kind))
    rule(f"{_name}_cell")(functools.partial(_cell, _cell_kind))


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
