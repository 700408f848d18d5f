"""Turns a plan into the calls of its start and its steps."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, field

from ..._plan.graph import Node, Plan, Step, ordered
from ..._plan.sizes import product
from ..._plan.streaming import FramePlan
from .needs import prospects_of, results_of
from .operations import exp_of_twice
from .program import Op, Role, Space
from .sections import Call, Prospects, SectionBuilder
from .strides import Buffer, Strided


@dataclass
class Lowered:
    calls: list[Call] = field(default_factory=list)
    screened: int = -1
    following: Sequence[Buffer] = ()  # of the start: where the steps write each slot's next value


def _placed(slots: Sequence[Node], space: Space) -> list[Strided]:
    return [Strided.filling(Buffer(product(slot.shape), space), slot.shape) for slot in slots]


def _lower_step(plan: Plan, step: Step, section: SectionBuilder, following: list[Strided]) -> Lowered:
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


def lower(plan: Plan, prospects: Prospects | None = None) -> list[Lowered]:
    """The start, the first step and the other steps. A step that the plan lacks has no calls."""
    state, following = _placed(plan.slots, Space.STATE), _placed(plan.slots, Space.NEXT)
    start = SectionBuilder(Space.START, prospects or prospects_of(plan))
    start.tensors = {node: start.fresh(node.shape) for node in plan.inputs}
    start.emit(Op.EXPOSE, *(start.tensors[node] for node in plan.inputs), argument=Role.INPUTS)
    start.lower(plan.start_nodes)
    attentions = start.prospects.factorable
    factors = {
        keys: exp_of_twice(start, start.tensors[keys])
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


def _lower_frame_step(plan: Plan, state: list[Strided], following: list[Strided]) -> Lowered:
    (frames, clock, *slots), (result, *updates) = plan.inputs, plan.outputs
    section = SectionBuilder(Space.STEP, prospects_of(plan))
    given = Buffer(product(frames.shape) + product(clock.shape), Space.INPUT)
    section.tensors = dict(zip(slots, state)) | {
        frames: Strided.filling(given, frames.shape),
        clock: Strided(given, product(frames.shape), clock.shape, (1,)),
    }
    for update, target in zip(updates, following):
        section.aim(update, target.buffer, 0)

    def lower_root(root: Node) -> Strided:
        section.lower(ordered([root], section.tensors, lambda node: node.reads))
        return section.tensors[root]

    *carried, (summary, summary_target) = zip(updates, following)
    for update, target in carried:
        section.copy(lower_root(update), target)
    section.emit(Op.EXPOSE, lower_root(result), argument=Role.OUTPUTS)
    in_every_step = len(section.calls)
    for guard in plan.effects:
        lower_root(guard)
    section.copy(lower_root(summary), summary_target)
    for call in section.calls[in_every_step:]:
        call.needed_for = 1 << Role.SLOTS
    return Lowered(section.calls)


def lower_stream(frames: FramePlan) -> list[Lowered]:
    """A start that only lists the slots, the edge step and the steady step."""
    slots = frames.edge.inputs[2:]
    state, following = _placed(slots, Space.STATE), _placed(slots, Space.NEXT)
    start = SectionBuilder(Space.START, prospects_of(frames.edge))
    for role, values in ((Role.INPUTS, []), (Role.OUTPUTS, []), (Role.SLOTS, state)):
        start.emit(Op.EXPOSE, *values, argument=role)
    steps = (_lower_frame_step(plan, state, following) for plan in (frames.edge, frames.steady))
    return [Lowered(start.calls, following=[x.buffer for x in following]), *steps]
