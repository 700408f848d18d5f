"""The native calls of each operation, and the layout that they need of their operands."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import replace
from itertools import repeat
from typing import TypeVar

from ..._plan import ops
from ..._plan.graph import Node, body_of
from ..._plan.sizes import Dim
from .program import CELLS, FUNCTIONS, Op, Space
from .sections import LOWERINGS, Lowering, Need, SectionBuilder
from .strides import Buffer, Strided

Emitter = TypeVar("Emitter", bound=Callable[..., Strided])


def lowers(
    *names: str, needs: Need | Callable[[Node], Iterable[Need]] = Need.NOTHING
) -> Callable[[Emitter], Emitter]:
    """`needs` holds for every operand, or is a function that lists one for each."""

    def enter(emit: Emitter) -> Emitter:
        listed = (lambda node: repeat(needs)) if isinstance(needs, Need) else needs
        LOWERINGS.update(dict.fromkeys(names, Lowering(emit, listed)))
        return emit

    return enter


@lowers("const")
def _const(section: SectionBuilder, node: Node) -> Strided:
    return Strided.filling(Buffer(node["value"].size, Space.CONSTANT, node["value"], node), node.shape)


@lowers("token")
def _token(section: SectionBuilder, node: Node) -> Strided:
    return Strided.filling(Buffer(1, Space.INPUT), ())


@lowers("view", "reshape")
def _view(section: SectionBuilder, node: Node, x: Strided) -> Strided:
    for size in ops.conditions(node):
        section.emit(Op.CHECK).size = size
    if node.op == "view":
        return x.viewed(node)
    return x.reshaped(node.shape) or Strided.filling(
        section.copy(x, section.fresh(x.sizes)).buffer, node.shape
    )


@lowers("guard")
def _guard(section: SectionBuilder, node: Node, x: Strided) -> Strided:
    section.emit(Op.GUARD, x).label = node["reason"]
    return x


@lowers("bind")
def _bind(section: SectionBuilder, node: Node, x: Strided) -> Strided:
    section.emit(Op.BIND, x, argument=node["symbol"])
    return x


@lowers("host", needs=Need.CONTIGUOUS)
@lowers("matmul", needs=lambda node: [Need.VECTORS, Need.VECTORS_OR_COLUMNS])
@lowers("uniform", "softmax", "layer_norm", needs=Need.VECTORS)
@lowers("size", "iota", "scatter")
def _one_call(section: SectionBuilder, node: Node, *operands: Strided) -> Strided:
    """The instruction of the same name. Each attribute goes in the field that has its type."""
    call = section.emit(Op[node.op.upper()], section.result(node), *operands)
    for name, value in node.attrs.items():
        if field := _FIELDS.get(node.definition.argument_types[name]):
            setattr(call, field, value)
    return call.operands[0]


_FIELDS = {
    "bool": "argument",
    "int": "argument",
    "Number": "size",
    "float": "number",
    "str": "label",
    "HostCall": "function",
}


@lowers("concat")
def _concat(section: SectionBuilder, node: Node, *parts: Strided) -> Strided:
    out, axis = section.result(node), node["axis"]
    start: Dim = 0
    for part in parts:
        section.copy(part, out.narrowed(axis, start, part.sizes[axis]))
        start += part.sizes[axis]
    return out


@lowers("gather", needs=lambda node: [Need.VECTORS if node.inputs[0].rank == 2 else Need.NOTHING])
def _gather(section: SectionBuilder, node: Node, table: Strided, index: Strided) -> Strided:
    index = index.with_axis(len(index.sizes))
    if node in section.prospects.tabled:
        return index  # it stands for the gates
    out = section.result(node)
    if len(table.sizes) == 1:
        section.emit(Op.GATHER, out.with_axis(node.rank), table.with_axis(1), index)
    else:
        section.emit(Op.GATHER, out, table, index)
    return out


@lowers("elementwise")
def _elementwise(section: SectionBuilder, node: Node, *operands: Strided) -> Strided:
    out = section.result(node)
    section.emit(Op.MAP, out, *operands, argument=FUNCTIONS.index(node["fn"]))
    return out


@lowers("reduce", needs=Need.VECTORS_OR_COLUMNS)
def _reduce(section: SectionBuilder, node: Node, x: Strided) -> Strided:
    out = section.result(node)
    section.emit(Op.REDUCE, out.with_axis(node.rank), x, argument=ops.REDUCTIONS.index(node["fn"]))
    return out


@lowers("cumulative", needs=Need.VECTORS)
def _cumulative(section: SectionBuilder, node: Node, x: Strided) -> Strided:
    out = section.result(node)
    section.emit(Op.CUMULATIVE, out, x, argument=[*ops.ACCUMULATIONS].index(node["fn"]))
    return out


@lowers("topk", needs=Need.VECTORS)
def _topk(section: SectionBuilder, node: Node, x: Strided) -> Strided:
    out = section.result(node)
    section.emit(Op.TOPK, out.selected(-2, 0), out.selected(-2, 1), x, argument=node["largest"])
    return out


@lowers("fft")
def _fft(section: SectionBuilder, node: Node, real: Strided, imag: Strided) -> Strided:
    out = section.result(node)
    section.emit(Op.FFT, out.selected(-1, 0), out.selected(-1, 1), real, imag)
    return out


@lowers("linear", needs=Need.VECTORS)
def _linear(section: SectionBuilder, node: Node, x: Strided, weight: Strided, addend: Strided) -> Strided:
    if node in section.prospects.input_layers:
        return x  # it stands for the gates
    out = section.result(node)
    if count := section.prospects.top_counts.get(node):
        call = section.emit(Op.TOP_LINEAR, out, x, addend, argument=count)
    else:
        call = section.emit(Op.LINEAR, out, x, addend, argument=FUNCTIONS.index(node["activation"]))
    call.weights = node.weights
    return out


@lowers("recurrent_step", "recurrent_sequence", needs=Need.VECTORS)
def _recurrent(section: SectionBuilder, node: Node, *operands: Strided) -> Strided:
    out, gates = section.result(node), node.inputs[0]
    values = [x for k, x in enumerate(operands) if k not in node.definition.weights]
    table = [section.tensors[gates.inputs[0]]] if gates in section.prospects.tabled else []
    call = section.emit(Op[node.op.upper()], out, *values, *table, argument=CELLS.index(node["cell"]))
    input_bias = section.prospects.input_layers.get(gates)
    call.weights = node.weights if input_bias is None else (*node.weights, *gates.weights, input_bias)
    return out


@lowers("convolution", needs=Need.VECTORS)
def _convolution(section: SectionBuilder, node: Node, x: Strided, weight: Strided, bias: Strided) -> Strided:
    out = section.result(node)
    images, results = (each.with_axis(0) if node.rank == 3 else each for each in (x, out))
    space = images.strides[1:3]
    places = [stride * step for stride, step in zip(space, node["stride"])]
    blocks = [stride * step for stride, step in zip(places, node["pool"])]
    taps = [stride * step for stride, step in zip(space, node["dilation"])]
    sizes = (*results.sizes[:3], *node["pool"], *weight.sizes[2:4], x.sizes[-1])
    windows = Strided(x.buffer, x.offset, sizes, (images.strides[0], *blocks, *places, *taps, 1))
    call = section.emit(Op.CONVOLUTION, results, windows, argument=FUNCTIONS.index(node["activation"]))
    call.weights, call.number = node.weights, float(node["direct"])
    return out


def exp_of_twice(section: SectionBuilder, x: Strided) -> Strided:
    twice, result = section.fresh(x.sizes), section.fresh(x.sizes)
    section.emit(Op.MAP, twice, x, x, argument=FUNCTIONS.index("add"))
    section.emit(Op.MAP, result, twice, argument=FUNCTIONS.index("exp"))
    return result


@lowers("attention", needs=lambda node: [Need.VECTORS] * 4)
def _attention(section: SectionBuilder, node: Node, *operands: Strided) -> Strided:
    keys, query, energy, values, bias, mask = operands
    out, (length, width) = section.result(node), values.sizes
    energies, weights = section.fresh((length,)), out.narrowed(0, width, length)
    factors = (section.key_factors[node], exp_of_twice(section, query)) if node in section.key_factors else ()
    section.emit(Op.ENERGY, energies, keys, query, energy, bias, mask, *factors).number = node["fill"]
    section.emit(Op.SOFTMAX, weights, energies)
    section.emit(Op.MATMUL, out.narrowed(0, 0, width).with_axis(0), weights.with_axis(0), values)
    return out


@lowers("element")
def _element(section: SectionBuilder, node: Node, x: Strided, position: Strided) -> Strided:
    return section.emit(Op.LOAD, section.fresh(node.shape), x, position).operands[0]


@lowers("result")
def _result(section: SectionBuilder, node: Node, _: Strided) -> Strided:
    return section.results[node.inputs[0]][node["index"]]


@lowers("scan")
def _scan(section: SectionBuilder, node: Node, *_: Strided) -> Strided:
    loop, body = ops.Loop.of(node), section.for_body()
    states = {x: section.copy(section.tensors[x.inputs[1]], section.fresh(x.shape)) for x in loop.updates}
    stacked = [section.fresh((loop.length, *x.shape)) for x in loop.outputs]
    places = section.emit(Op.IOTA, section.fresh((loop.length,))).operands[0]
    if loop.position["reverse"]:
        places = replace(places, offset=loop.length - 1, strides=(-1,))
    position, turns, stop = (section.fresh(()) for _ in range(3))
    if loop.stop is not None:
        zero = _const(section, ops.const(0))
        for x in stacked:
            section.copy(replace(zero, sizes=x.sizes, strides=(0,) * len(x.sizes)), x)
    header = section.emit(Op.LOOP, position, turns, places, *([] if loop.stop is None else [stop]))
    first = len(section.calls)

    body.tensors |= states | {loop.position: position}
    body.lower(body_of(node))
    for output, x in zip(loop.outputs, stacked):
        body.emit(Op.STORE, x, body.tensors[output], position)
    if loop.stop is not None:
        body.copy(body.tensors[loop.stop], stop)
    # All updates are read before any state is written.
    buffers = {x.buffer for x in states.values()}
    updates = [body.tensors[update] for update in loop.updates.values()]
    updates = [body.copy(x, body.fresh(x.sizes)) if x.buffer in buffers else x for x in updates]
    for update, state in zip(updates, states.values()):
        body.copy(update, state)
    header.argument = len(section.calls) - first
    section.results[node] = [*states.values(), *stacked, turns]
    return turns
