"""Packed sequences. For one sequence, packing is a slice."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from ..._plan import build, ops
from ..._plan.graph import Node
from ..._plan.sizes import Dim
from ..exactness import everywhere
from ..numbers import as_node
from ..trace import Unsupported
from .arithmetic import in_result_dtype
from .registry import apply, call, rule, trace
from .shapes import stack


class Packing(NamedTuple):
    """Several sequences, longest first, whose elements lie position by position."""

    lengths: Node  # [sequences]
    is_real: Node  # [sequences, longest]
    places: Node  # [sequences, longest]: where each element lies; 0 beyond a sequence's end
    sources: Node  # [elements]: the reverse of that, into the flattened [sequences, longest]

    def padded(self, data: Node) -> Node:
        """[sequences, longest, ...], with anything beyond the ends."""
        return build.take(data, 0, self.places)

    def packed(self, x: Node) -> Node:
        return build.take(build.reshape(x, (x.shape[0] * x.shape[1], *x.shape[2:])), 0, self.sources)

    def _along_time(self, x: Node, positions: Node) -> Node:
        sequences, longest = self.is_real.shape
        starts = build.unsqueeze(apply("mul", ops.iota(sequences), longest), 1)
        return build.take(
            build.reshape(x, (sequences * longest, *x.shape[2:])), 0, apply("add", starts, positions)
        )

    def reversed(self, x: Node) -> Node:
        """Each sequence from its own end."""
        last = build.unsqueeze(apply("sub", self.lengths, 1), 1)
        return self._along_time(x, apply("max", apply("sub", last, ops.iota(self.is_real.shape[1])), 0))

    def last(self, x: Node) -> Node:
        return build.select(self._along_time(x, build.unsqueeze(apply("sub", self.lengths, 1), 1)), 1, 0)


def packing_of(batch_sizes: Node, real: Any) -> Packing | None:
    """None for one sequence. `real` is the tensor of batch sizes."""
    packing = trace().packings.get(trace().resolved(batch_sizes))
    if packing is None and real[0] != 1:
        raise Unsupported("a packed sequence that was not packed here")
    return packing


def _size(scalar: Node, value: int) -> Dim:
    trace().scalars[scalar] = value
    return trace().dim(scalar)


def _pack_several(x: Node, lengths: Node) -> tuple[Node, Node]:
    data, real_sizes = call.get().result
    count = lengths.shape[0]
    trace().assume_equal(x.shape[0], count)
    following = build.concat([build.narrow(lengths, 0, 1, count - 1), build.full((1,), 1)], 0)
    trace().guard(everywhere(apply("le", following, lengths)), "lengths that must be positive and sorted")
    longest = _size(build.select(lengths, 0, 0), len(real_sizes))
    trace().assume_at_least(x.shape[1], longest, "a length that is more than the input has")
    elements = _size(build.squeeze(build.reduce(lengths, 0, "sum")), len(data))
    is_real = apply("lt", ops.iota(longest), build.unsqueeze(lengths, 1))
    batch_sizes = build.select(build.reduce(is_real, 0, "sum"), 0, 0)
    starts = apply("sub", ops.cumsum(batch_sizes), batch_sizes)
    places = apply("add", starts, build.unsqueeze(ops.iota(count), 1))
    # What lies beyond an end goes to one spare place.
    targets = apply("where", is_real, places, elements)
    sources = build.put(build.full((elements + 1,), 0), targets, ops.iota(count * longest))
    packing = Packing(lengths, is_real, apply("mul", places, is_real), build.narrow(sources, 0, 0, elements))
    trace().packings[trace().resolved(batch_sizes)] = packing
    # PyTorch's layers read the number of sequences from the first batch size.
    trace().equate(build.select(batch_sizes, 0, 0), count)
    return packing.packed(build.narrow(x, 1, 0, longest)), batch_sizes


@rule("_pack_padded_sequence")
def pack(x: Node, lengths: Node, batch_first: bool) -> tuple[Node, Node]:
    x = x if batch_first else build.move(x, 0, 1)
    if lengths.shape != (1,):
        return _pack_several(x, lengths)
    length = trace().dim(lengths)
    trace().assume_at_least(x.shape[1], length, "a length that is more than the input has")
    return build.narrow(build.select(x, 0, 0), 0, 0, length), build.full((length,), 1)


@rule("_pad_packed_sequence")
def unpack(data: Node, batch_sizes: Node, batch_first: bool, padding: Any, total: Any) -> tuple[Node, Node]:
    packing = packing_of(batch_sizes, call.get().args[1])
    if packing is None:
        x, lengths = build.unsqueeze(data, 0), build.unsqueeze(ops.size(data.shape[0]), 0)
    else:
        is_real = build.reshape(packing.is_real, (*packing.is_real.shape, *[1] * (data.rank - 1)))
        x, lengths = apply("where", is_real, packing.padded(data), padding), packing.lengths
    x = build.pad(x, 1, 0, trace().maximum(trace().dim(total) - x.shape[1], 0), as_node(padding))
    return x if batch_first else build.move(x, 0, 1), lengths


@rule("pad_sequence")
def pad_sequence(
    sequences: Sequence[Node], batch_first: bool = False, padding_value: Any = 0, padding_side: str = "right"
) -> Node:
    longest = functools.reduce(trace().maximum, (x.shape[0] for x in sequences))
    padded = []
    for x in sequences:
        gaps = (0, longest - x.shape[0])[:: 1 if padding_side == "right" else -1]
        padded.append(build.pad(x, 0, gaps[0], gaps[1], as_node(in_result_dtype(padding_value))))
    return stack(padded, 0 if batch_first else 1)
