"""Recurrent layers and cells."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

from ..._plan import build, ops
from ..._plan.graph import Node
from ..._plan.sizes import Dim
from ..trace import Unsupported
from .packing import Packing, packing_of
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


def _packed_layer(
    cell: str,
    x: Node,
    initial: list[list[Node]],
    directions: list[list[Node]],
    packing: Packing,
    finals: list[list[Node]],
) -> Node:
    """The output of sequences that end at different places. Their last states are added to `finals`."""
    outputs = []
    for direction, weights in enumerate(directions):
        own = [[part[direction]] for part in initial]
        parts = _layer(cell, packing.reversed(x) if direction else x, own, [weights])
        for part, final in zip(parts, finals):
            final.append(packing.last(part))
        outputs.append(packing.reversed(parts[0]) if direction else parts[0])
    return build.concat(outputs, 2)


def _layers(cell: str, x: Node, *args: Any) -> tuple[Node, ...]:
    packed = not isinstance(args[2], bool)  # then the batch sizes come first, and `batch_first` is left out
    packing = packing_of(args[0], call.get().args[1]) if packed else None
    if packed:
        x, args = packing.padded(x) if packing else build.unsqueeze(x, 0), (*args[1:], True)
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
        if packing:
            x = _packed_layer(cell, x, initial, [weights[k] for k in places], packing, finals)
            continue
        parts = _layer(cell, x, initial, [weights[k] for k in places])
        for part, first, final in zip(parts, state, finals):
            by_direction = _parts(part, first.shape[-1:] * directions)
            final += [build.select(own, 1, end) for own, end in zip(by_direction, (x.shape[1] - 1, 0))]
        x = parts[0]
    if packed:
        x = packing.packed(x) if packing else build.select(x, 0, 0)
    return x if batch_first else build.move(x, 0, 1), *map(stack, finals)


for _cell_kind, _name in {"gru": "gru", "lstm": "lstm", "tanh": "rnn_tanh", "relu": "rnn_relu"}.items():
    rule(_name)(functools.partial(_layers, _cell_kind))
    rule(f"{_name}_cell")(functools.partial(_cell, _cell_kind))
