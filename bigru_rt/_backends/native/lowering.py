"""Turns a plan's nodes into calls on strided tensors, with a copy only where a kernel needs one."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from ..._plan.graph import Node, Plan, Step
from ..._plan.ops import REDUCTIONS, require
from ..._plan.sizes import Dim, Shape, minimum, product
from .needs import Need, factorable_attentions, layout_needs, results_of, tabled_gates
from .program import ALWAYS, FUNCTIONS, Op, Role, Space
from .strides import Buffer, Strided, conditions, dense_strides, keeps_order


@dataclass
class Call:
    op: Op
    operands: Sequence[Strided]
    node: Node | None = None
    argument: int = 0
    size: Dim | None = None  # the argument, where that is an expression
    weights: Sequence[Node] = ()
    number: float = 0.0
    label: str = ""
    needed_for: int = ALWAYS


@dataclass
class Lowered:
    calls: list[Call] = field(default_factory=list)
    screened: int = -1
    following: Sequence[Buffer] = ()  # of the start: where the steps write each slot's next value


class _SectionLowering:
    """The start, or one step."""

    def __init__(self, scratch: Space, needs: dict[Node, Need], tabled: set[Node]) -> None:
        self.scratch, self.needs, self.tabled = scratch, needs, tabled
        self.tensors: dict[Node, Strided] = {}
        self.calls: list[Call] = []
        self.destinations: dict[Node, tuple[Buffer, Dim]] = {}  # with an offset
        self.key_factors: dict[Node, Strided] = {}  # for each attention that has them
        self.node: Node | None = None

    def for_step(self, slots: dict[Node, Strided]) -> _SectionLowering:
        step = _SectionLowering(Space.STEP, self.needs, self.tabled)
        step.tensors, step.key_factors = self.tensors | slots, self.key_factors
        return step

    def fresh(self, shape: Shape) -> Strided:
        return Strided.filling(Buffer(product(shape), self.scratch), shape)

    def emit(self, op: Op, *operands: Strided, argument: int = 0) -> Call:
        self.calls.append(Call(op, operands, self.node, argument))
        return self.calls[-1]

    def copy(self, source: Strided, target: Strided) -> Strided:
        if not source.is_same_as(target):
            self.emit(Op.MAP, target, source, argument=FUNCTIONS.index("none"))
        return target

    def aim(self, node: Node, buffer: Buffer, offset: Dim) -> None:
        """Has a value that must end up here computed here, also through reshapes and stacking."""
        if keeps_order(node):
            self.aim(node.inputs[0], buffer, offset)
        elif node not in self.destinations and node not in self.tensors:
            self.destinations[node] = buffer, offset
            is_stack = node.op == "concat" and product(node.shape[: node["axis"]]) == 1
            for part in node.inputs if is_stack else ():
                self.aim(part, buffer, offset)
                offset += product(part.shape)

    def exp_of_twice(self, x: Strided) -> Strided:
        twice, result = self.fresh(x.sizes), self.fresh(x.sizes)
        self.emit(Op.MAP, twice, x, x, argument=FUNCTIONS.index("add"))
        self.emit(Op.MAP, result, twice, argument=FUNCTIONS.index("exp"))
        return result

    def lower(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.node = node
            if node not in self.tensors:
                self.tensors[node] = self._meeting(self._value(node), self.needs.get(node, Need.NOTHING))
        self.node = None

    def _meeting(self, x: Strided, need: Need) -> Strided:
        if need == Need.CONTIGUOUS:
            return x if x.is_contiguous else self.copy(x, self.fresh(x.sizes))
        if need == Need.NOTHING or x.has_dense_lines:
            return x
        if need == Need.LINES_OR_COLUMNS and x.strides[-2:-1] == (1,):
            return x
        # A line that a broadcast repeats is copied once.
        *leading, width = x.sizes
        distinct = (*(1 if stride == 0 else n for n, stride in zip(leading, x.strides)), width)
        value = x.buffer.value
        if value is not None and value.size == 1 and isinstance(width, int) and not any(x.strides):
            lines = Strided.filling(
                Buffer(width, Space.CONSTANT, np.full(width, value.item(), "f4")), distinct
            )
        else:
            # An empty broadcast may have no line to copy.
            sizes = (*map(minimum, leading, distinct), width)
            lines = self.copy(replace(x, sizes=sizes), replace(self.fresh(distinct), sizes=sizes))
        strides = tuple(0 if n == 1 else stride for n, stride in zip(distinct, lines.strides))
        return Strided(lines.buffer, 0, x.sizes, strides)

    def _value(self, node: Node) -> Strided:
        if node.op == "const":
            return Strided.filling(Buffer(node["value"].size, Space.CONSTANT, node["value"]), node.shape)
        if node.op == "token":
            return Strided.filling(Buffer(1, Space.TOKEN), ())
        require(node.op not in ("given", "slot"), f"the plan does not list one of its {node.op} nodes")
        operands = [self.tensors[x] for x in node.inputs]
        if node.op in ("view", "reshape"):
            for size in conditions(node):
                self.emit(Op.CHECK).size = size
            return operands[0].viewed(node) if node.op == "view" else self._reshape(operands[0], node.shape)
        if node.op == "guard":
            self.emit(Op.GUARD, *operands).label = node["reason"]
            return operands[0]
        if node.op == "bind":
            self.emit(Op.BIND, *operands, argument=node["symbol"])
            return operands[0]
        if node in self.tabled:
            return operands[1].with_axis(node.rank - 1)  # the index stands for it
        aimed = self.destinations.get(node)
        out = (
            self.fresh(node.shape)
            if aimed is None
            else Strided(*aimed, node.shape, dense_strides(node.shape))
        )
        self._compute(node, out, operands)
        return out

    def _reshape(self, x: Strided, shape: Shape) -> Strided:
        return x.reshaped(shape) or Strided.filling(self.copy(x, self.fresh(x.sizes)).buffer, shape)

    def _compute(self, node: Node, out: Strided, x: list[Strided]) -> None:
        match node.op:
            case "size":
                self.emit(Op.SIZE, out).size = node["dim"]
            case "iota" | "cumsum" | "matmul":
                self.emit(Op[node.op.upper()], out, *x)
            case "concat":
                axis, start = node["axis"], 0
                for part in x:
                    self.copy(part, out.narrowed(axis, start, part.sizes[axis]))
                    start += part.sizes[axis]
            case "gather":
                table, index = x
                if len(table.sizes) == 1:
                    out, table = out.with_axis(node.rank), table.with_axis(1)
                self.emit(Op.GATHER, out, table, index.with_axis(len(index.sizes)))
            case "scatter":
                self.emit(Op.SCATTER, out, *x, argument=bool(node["add"]))
            case "elementwise":
                self.emit(Op.MAP, out, *x, argument=FUNCTIONS.index(node["fn"]))
            case "reduce":
                self.emit(Op.REDUCE, out.with_axis(node.rank), *x, argument=REDUCTIONS.index(node["fn"]))
            case "softmax":
                self.emit(Op.SOFTMAX, out, *x, argument=bool(node["log"]))
            case "layer_norm":
                self.emit(Op.LAYER_NORM, out, *x).number = node["eps"]
            case "linear":
                activation = FUNCTIONS.index(node["activation"])
                self.emit(Op.LINEAR, out, x[0], x[2], argument=activation).weights = node.inputs[1:2]
            case "gru_step" | "gru_sequence":
                gates = node.inputs[0]
                extra = [self.tensors[gates.inputs[0]]] if gates in self.tabled else []
                call = self.emit(Op[node.op.upper()], out, *x[:2], *x[4:5], *extra, argument=len(extra))
                call.weights = node.inputs[2:4] + node.inputs[5:]
            case "attention":
                self._attention(node, out, x)
            case _:
                require(node.op == "host", f"the native engine has no operation {node.op}")
                self.emit(Op.HOST, out, *x).label = node["label"]

    def _attention(self, node: Node, out: Strided, operands: list[Strided]) -> None:
        keys, query, energy, values, bias, mask = operands
        length, width = values.sizes
        energies, weights = self.fresh((length,)), out.narrowed(0, width, length)
        factors = (self.key_factors[node], self.exp_of_twice(query)) if node in self.key_factors else ()
        self.emit(Op.ENERGY, energies, keys, query, energy, bias, mask, *factors).number = node["fill"]
        self.emit(Op.SOFTMAX, weights, energies)
        self.emit(Op.MATMUL, out.narrowed(0, 0, width).with_axis(0), weights.with_axis(0), values)


def _lower_step(plan: Plan, step: Step, section: _SectionLowering, following: list[Strided]) -> Lowered:
    for update, target in zip(step.updates, following):
        section.aim(update, target.buffer, 0)
    section.lower(plan.step_nodes(step.roots))
    for update, target in zip(step.updates, following):
        section.copy(section.tensors[update], target)

    lowered = Lowered(section.calls)
    roots = {Role.FEED: [*step.guards, *step.updates]} | {role: [x] for role, x in results_of(step).items()}
    needed = {role: set(plan.step_nodes(nodes)) for role, nodes in roots.items()}
    ranking = section.tensors[step.ranking]
    for place, call in enumerate(lowered.calls):
        layer = call.node
        if call.op != Op.LINEAR or layer is None or call.operands[0].buffer is not ranking.buffer:
            continue
        whole = product(layer.shape) == layer.shape[-1] == ranking.sizes[0]
        wanted_anyway = any(layer in needed.get(role, ()) for role in (Role.FEED, Role.ATTENTION))
        if whole and layer["activation"] == "none" and not wanted_anyway:
            lowered.screened, needed[Role.SCREEN] = place, set(plan.step_nodes(layer.inputs))
    for call in lowered.calls:
        if call.node is not None:
            call.needed_for = sum(1 << role for role, nodes in needed.items() if call.node in nodes)
    for role, node in results_of(step).items():
        section.emit(Op.EXPOSE, section.tensors[node], argument=role).needed_for = 1 << role
    return lowered


def lower(plan: Plan) -> list[Lowered]:
    """The start, the first step and the other steps. A step that the plan lacks has no calls."""
    state, following = (
        [Strided.filling(Buffer(product(slot.shape), space), slot.shape) for slot in plan.slots]
        for space in (Space.STATE, Space.NEXT)
    )
    start = _SectionLowering(Space.START, layout_needs(plan), tabled_gates(plan))
    start.tensors = {node: start.fresh(node.shape) for node in plan.inputs}
    start.emit(Op.EXPOSE, *(start.tensors[node] for node in plan.inputs), argument=Role.INPUTS)
    start.lower(plan.start_nodes)
    attentions = factorable_attentions(plan)
    factors = {
        keys: start.exp_of_twice(start.tensors[keys])
        for keys in dict.fromkeys(x.inputs[0] for x in attentions)
    }
    start.key_factors = {node: factors[node.inputs[0]] for node in attentions}
    outputs = [start.tensors[node] for node in plan.outputs]
    for initial, slot in zip(outputs, state):
        start.copy(initial, slot)
    start.emit(Op.EXPOSE, *([] if plan.steps else outputs), argument=Role.OUTPUTS)
    start.emit(Op.EXPOSE, *state, argument=Role.SLOTS)

    slots = dict(zip(plan.slots, state))
    steps = [
        _lower_step(plan, step, start.for_step(slots), following) if step else Lowered()
        for step in (plan.first, plan.step)
    ]
    lasting = [start.calls[-2], *(call for step in steps for call in step.calls)]
    for operand in (x for call in lasting for x in call.operands if x.buffer.space == Space.START):
        operand.buffer.space = Space.KEPT
    return [Lowered(start.calls, following=[x.buffer for x in following]), *steps]
