"""A causal forward pass over token ids as a decoder, which does not read its earlier tokens again."""

from __future__ import annotations

from collections.abc import Sequence

from .. import build, ops
from ..graph import Node, Plan, Step, ordered
from ..optimise import optimise
from ..simplify import simplify
from ..sizes import Size, symbol
from .frame_plan import FramePlan
from .lengths import NotCausal
from .step import END_UNKNOWN


def _at_length(guard: Node, length: Node) -> Node:
    new: dict[Node, Node] = {}
    for node in ordered([guard]):
        if node.op != "size":
            new[node] = ops.rebuild(node, [new[x] for x in node.inputs])
        elif isinstance(node["dim"], Size) and isinstance(offset := node["dim"] - symbol(0), int):
            new[node] = build.apply("add", length, offset)
        else:
            raise NotCausal("it computes with its length")
    return new[guard]


def _step(frames: FramePlan, form: Plan, token: Node, states: Sequence[Node]) -> Step:
    """`states` are the number of tokens so far, and all slots but the summary."""
    count, *slots = states
    clock = build.concat([build.unsqueeze(count, 0), ops.const([END_UNKNOWN])], 0)
    new = dict(zip(form.inputs, [build.expand(token, (1, 1)), clock, *slots]))
    for node in ordered([*form.effects, *form.outputs], new):
        new[node] = ops.rebuild(node, [new[x] for x in node.inputs])
    _, *updates, scores = (new[x] for x in form.outputs)
    length = build.apply("add", count, 1)
    guards = (*(_at_length(guard, length) for guard in frames.length_guards), *(new[x] for x in form.effects))
    return Step(guards, (length, *updates), scores, scores)


def as_decoder(plan: Plan) -> Plan:
    """For a plan from token ids to the next token's logits. The decoder is fed those ids."""
    takes_ids = [x.shape for x in plan.inputs] == [(symbol(0),)]
    if not takes_ids or len(plan.outputs) != 1 or not plan.outputs[0].is_static:
        raise NotCausal("it does not map token ids to one vector")
    frames = FramePlan(optimise(plan))
    timing = frames.timing
    if timing.delay or timing.hop != 1 or timing.first_step or frames.shortest > 1:
        raise NotCausal("its scores are not ready after each token")
    shapes = [(), *frames.slot_shapes[:-1]]
    token, slots = ops.token(), tuple(ops.slot(shape, k) for k, shape in enumerate(shapes))
    zeros = tuple(build.full(shape, 0) for shape in shapes)
    if timing.steady_step > 1:
        return simplify(Plan((), 0, (), zeros, slots, _step(frames, frames.edge, token, slots)))
    return simplify(
        Plan(
            (),
            0,
            (),
            (),
            slots,
            _step(frames, frames.steady, token, slots),
            _step(frames, frames.edge, token, zeros),
        )
    )
