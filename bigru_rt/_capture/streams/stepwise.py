"""A model that is called on one piece after another, as a loop around the recording of one call."""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..._nests import leaves, map_nest
from ..._plan import build, ops
from ..._plan.graph import Node, Plan, ordered
from ..._plan.optimise import optimise
from ..._plan.simplify import simplify
from ..._plan.sizes import Dim, symbol
from ..._plan.streaming import NotCausal
from ..._signature import InputSpec, Signature
from ..arguments import to_array
from ..capture import Captured, MakeEngine
from ..host_calls import tensors_in
from ..probes import Probe, Row
from ..recorder import Recorder
from ..trace import Unsupported
from ..user_model import ForwardPass
from ..verify import verify
from .model import Advance, Named, State, StreamedModel, pieces_of
from .whole import host_reasons

_CALLS_VERIFIED = (1, 2, 7, 40)


def _leaves(state: State) -> dict[str, Any]:
    return dict(leaves(state, "state", objects=True))


def _with_leaves(template: Any, values: dict[str, Any], path: str = "state") -> Any:
    """Leaves are told apart by their paths, since two of them may be one object."""
    if path in values:
        return values[path]
    if isinstance(template, (tuple, list)):
        items = [_with_leaves(item, values, f"{path}[{k!r}]") for k, item in enumerate(template)]
        return template._make(items) if hasattr(template, "_make") else type(template)(items)
    by_identity = {id(leaf): values[at] for at, leaf in leaves(template, path, objects=True) if at in values}
    return map_nest(template, lambda leaf: by_identity.get(id(leaf), leaf), {}, objects=True)


def _states_after(advance: Advance, state: State, *piece: Tensor) -> list[State]:
    states = []
    for _ in range(3):
        state = advance(state, *(x.clone() for x in piece))[1]
        states.append(map_nest(state, lambda x: x.clone() if isinstance(x, Tensor) else x, {}, objects=True))
    return states


def _carried(states: Sequence[State]) -> dict[str, Tensor]:
    """The leaves that are slots, each with a value. Python's numbers that change become tensors."""
    first, *later = map(_leaves, states)
    if any(each.keys() != first.keys() for each in later):
        raise NotCausal("its state grows from call to call")
    carried = {}
    for path, leaf in first.items():
        if isinstance(leaf, Tensor):
            if (
                shape := next((x[path].shape for x in later if x[path].shape != leaf.shape), None)
            ) is not None:
                raise NotCausal(f"its state grows from call to call, from {[*leaf.shape]} to {[*shape]}")
            carried[path] = leaf
        elif any(repr(each[path]) != repr(leaf) for each in later):
            if not isinstance(leaf, (int, float)):
                raise NotCausal(f"its state holds a {type(leaf).__name__} that changes from call to call")
            carried[path] = torch.tensor(leaf)
    return carried


def _one_call(advance: Advance, template: State, paths: list[str], count: int, *row: Tensor) -> Any:
    """Takes `count` inputs and then the slots, if any, and gives the outputs and the slots."""
    state = _with_leaves(template, {path: x[0] for path, x in zip(paths, row[count:])})
    result, state = advance(state, *row[:count])
    after = _leaves(state)
    return [x.clone() for x in (*tensors_in(result), *(torch.as_tensor(after[path]) for path in paths))]


def _adds_time(output: Sequence[Dim], piece: Sequence[Dim]) -> bool:
    """Whether the output of a call is one frame, and not [rows, time, ...]."""
    return len(output) < 2 or (len(output) == 2 and tuple(output) != tuple(piece))


def _all_calls(advance: Advance, state: State, timed: Sequence[bool], length: int, *inputs: Tensor) -> Any:
    calls = []
    for piece in pieces_of(inputs, timed, length):
        result, state = advance(state, *piece)
        calls.append([x.clone() for x in tensors_in(result)])
    joined = {
        id(last): (torch.stack if _adds_time(last.shape, piece[0].shape) else torch.cat)(
            each, min(last.dim(), 1)
        )
        for last, each in zip(tensors_in(result), zip(*calls))
    }
    return map_nest(result, lambda leaf: joined.get(id(leaf), leaf), {}, objects=True)


def _specs(user_model: ForwardPass, row: Row) -> tuple[InputSpec, ...]:
    return tuple(
        InputSpec(name, str(x.dtype).removeprefix("torch."), tuple(x.shape[1:]))
        for name, x in zip(user_model.names(len(row)), row)
    )


def _recorded(call: ForwardPass, row: Row) -> Plan:
    try:
        plan = simplify(call.record(row, Signature(_specs(call, row)), [], [], None)[0])
    except (Unsupported, ops.PlanError) as error:
        raise NotCausal(f"the model cannot be recorded: {error}") from None
    if plan.symbols:
        raise NotCausal("it reads a size from a tensor")
    return plan


def _applied(plan: Plan, inputs: Sequence[Node]) -> tuple[list[Node], list[Node]]:
    """The plan's guards and outputs, inside a loop."""
    new = dict(zip(plan.inputs, inputs))
    for node in ordered([*plan.effects, *plan.outputs], new):
        attrs = {**node.attrs, "depth": node["depth"] + 1} if node.op == "position" else node.attrs
        operands = [new[x] for x in node.inputs]
        new[node] = ops.construct(node.op, operands, node.shape, attrs) if operands else node
    return [new[x] for x in plan.effects], [new[x] for x in plan.outputs]


class _OneTurn(Named):
    def _recorded(self, recorder: Recorder, row: list[Tensor], tokens: Sequence[int]) -> list[Node]:
        recorder.trace.is_one_turn = True
        return super()._recorded(recorder, row, tokens)


class _Calls:
    def __init__(self, model: StreamedModel, length: int) -> None:
        self._model, self._length, self._piece = model, length, model.signal(length)
        advance, first, count = model.advance, model.first_state, len(self._piece)
        states = Named(partial(_states_after, advance, first), model).call(self._piece)
        self._slots = _carried(states)
        paths = [*self._slots]
        self._first = _OneTurn(partial(_one_call, advance, first, paths, count), model)
        self._later = _OneTurn(partial(_one_call, advance, states[-1], paths, count), model)

    def _initial_slots(self) -> list[Tensor] | None:
        """Values with which a later call does what the first does, as zeros often do for a missing state."""
        given = _leaves(self._model.first_state)
        values = []
        for path, like in self._slots.items():
            value = given.get(path)
            is_usable = isinstance(value, (Tensor, int, float)) and torch.as_tensor(value).shape == like.shape
            values.append(torch.as_tensor(value).detach().to(like) if is_usable else torch.zeros_like(like))
        for piece in (self._model.signal(self._length, seed) for seed in range(3)):
            with contextlib.suppress(Exception):
                later = self._later.call((*piece, *(x[None] for x in values)))
                if all(map(torch.equal, later, self._first.call(piece))):
                    continue
            return None
        return values

    def plan(self, inputs: Sequence[Node]) -> Plan:
        length, calls = self._length, symbol(0) // self._length
        position, pieces = ops.position(calls), list(inputs)
        for k, x in enumerate(inputs):
            if self._model.timed[k]:
                axes = [(0, length), *((axis, 1) for axis in range(x.rank))]
                pieces[k] = ops.element(
                    ops.view(x, (calls, length, *x.shape[1:]), (0,) * x.rank, axes), position
                )
        initial = self._initial_slots()
        values = initial or [*map(torch.zeros_like, self._slots.values())]
        slots = [ops.carried(position, ops.const(to_array(x)), index=k) for k, x in enumerate(values)]
        later = _recorded(self._later, (*self._piece, *(x[None] for x in self._slots.values())))
        guards, results = _applied(later, [*pieces, *slots])
        if initial is None:
            first_guards, first_results = _applied(_recorded(self._first, self._piece), pieces)
            if [x.shape for x in first_results] != [x.shape for x in results]:
                raise NotCausal("its first call gives another shape than the others")
            results = [build.apply("where", position, *pair) for pair in zip(results, first_results)]
            guards = [
                *(ops.rebuild(x, [build.apply("where", position, x.inputs[0], 1)]) for x in guards),
                *(ops.rebuild(x, [build.apply("where", position, 1, x.inputs[0])]) for x in first_guards),
            ]
        count = len(results) - len(slots)
        stacked = ops.loop(position, dict(zip(slots, results[count:])), results[:count], None, guards).stacked
        return simplify(Plan(tuple(inputs), 1, (), tuple(map(self._joined, stacked))))

    def _joined(self, stacked: Node) -> Node:
        """As `_all_calls` joins the outputs."""
        calls, *shape = stacked.shape
        moved = build.move(stacked, 0, min(len(shape), 1))
        if _adds_time(shape, self._piece[0].shape):
            return moved
        return build.reshape(moved, (shape[0], calls * shape[1], *shape[2:]))


def capture_stepwise(model: StreamedModel, length: int, make: MakeEngine) -> tuple[Captured, ForwardPass]:
    whole = Named(partial(_all_calls, model.advance, model.first_state, model.timed, length), model)
    specs = tuple(
        replace(spec, shape=(symbol(0), *spec.shape[1:])) if has_time else spec
        for spec, has_time in zip(_specs(whole, model.rows[0]), model.timed)
    )
    plan = _Calls(model, length).plan([ops.given(spec.shape, k) for k, spec in enumerate(specs)])
    probes = [Probe(model.signal(n * length, n), (n * length,)) for n in _CALLS_VERIFIED]
    try:
        findings = verify(whole, make(optimise(plan)), probes, lambda _: [])
    except Unsupported as error:
        raise NotCausal(str(error)) from None
    if len(findings.passed) < len(probes):
        reason = next((reason for _, reason in findings.tripped), "what it rejects")
        raise NotCausal(f"its calls differ, through {reason}")
    note = (
        f"The model is called on {length} frame(s) at a time. Verified against it over up to "
        f"{max(_CALLS_VERIFIED)} calls (largest relative error {findings.error:.0e})."
    )
    signature = Signature(specs, whole.output_specs(probes[1].row))
    return Captured(signature, (plan,), (note,), host_reasons(plan)), whole
