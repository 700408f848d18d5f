"""One call over the whole signal, and the line that keeps it from being streamed."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._plan.graph import Node, Plan
from ..._plan.optimise import optimise
from ..._plan.simplify import simplify
from ..._plan.streaming import FramePlan, NotCausal, refusals
from ..._signature import Signature
from ..capture import Captured, MakeEngine, capture
from ..host_calls import tensors_in
from ..probes import Prober, Row
from ..recorder import Recorder
from ..trace import user_frame, user_line
from ..user_model import ForwardPass
from .model import Named, StreamedModel

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


class _WholeSignal(Named):
    """It takes rows that differ from the example in time alone, whatever else the model would take."""

    def __init__(self, model: StreamedModel) -> None:
        super().__init__(model.whole, model)
        self._example = model.rows[0]
        self._time_axes = next(iter(Prober(model.rows, self._accepts).groups), [])

    def _accepts(self, row: Row) -> bool:
        with contextlib.suppress(Exception):
            self.call(row)
            return True
        return False

    def run(self, row: Row, *arguments: Any, **options: Any) -> Any:
        for k, (x, example) in enumerate(zip(row, self._example)):
            resized = {(k, axis) for axis, size in enumerate(example.shape) if x.shape[axis] != size}
            if not resized <= {*self._time_axes}:
                raise ValueError("only the time axis of a stream can vary")
        return super().run(row, *arguments, **options)


class _Lines(TorchFunctionMode):
    """Notes the user's line at which each value is made."""

    def __init__(self, recorder: Recorder) -> None:
        super().__init__()
        self._recorder, self.lines = recorder, dict[Node, str]()

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = function(*args, **kwargs or {})
        if not user_frame().f_code.co_filename.startswith(_PACKAGE):
            for tensor in tensors_in(args[:1] if result is None else result):
                self.lines.setdefault(self._recorder.node_of(tensor), user_line())
        return result


class _EveryValue(Named):
    """Its recording has all the values that the model computes as outputs."""

    lines: list[str]

    def _recorded(self, recorder: Recorder, row: list[Tensor], tokens: Sequence[int]) -> list[Node]:
        with recorder.recording(), _Lines(recorder) as watcher:
            recorder.model.functions[0](*row)
        made = {node: line for node, line in watcher.lines.items() if node.op != "unsupported"}
        self.lines = [*made.values()]
        return [*made]


def _line_of(refusal: NotCausal, model: StreamedModel, found: Captured) -> str | None:
    """Where the model first makes a value that is refused for this reason."""
    assert found.precedent is not None
    every_value, (row, sizes, _) = _EveryValue(model.whole, model), found.precedent.plans[0].pair[0]
    plan, _ = every_value.record(row, found.signature, sizes, [], None)
    plan = simplify(replace(plan, effects=tuple(x for x in plan.effects if x.op != "guard")))
    refused = refusals(plan)
    lines = [(line, str(refused[x])) for x, line in zip(plan.outputs, every_value.lines) if x in refused]
    return next((line for line, reason in lines if reason == str(refusal)), lines[0][0] if lines else None)


def host_reasons(plan: Plan) -> tuple[str, ...]:
    return tuple({f"{x['label']} has no native kernel": None for x in plan.nodes if x.op == "host"})


def capture_whole(model: StreamedModel, make: MakeEngine) -> tuple[Captured, ForwardPass]:
    user_model = _WholeSignal(model)
    found = capture(user_model, model.rows, Signature(()), make)
    if found.plan is None:
        raise NotCausal(found.fallback_reasons[0])
    try:
        FramePlan(optimise(found.plan))
    except NotCausal as refusal:
        line = None
        with contextlib.suppress(Exception):  # the reason is worth having without its line
            line = _line_of(refusal, model, found)
        raise NotCausal(f"at {line}, {refusal}" if line else str(refusal)) from None
    # What the plan lacks for very short signals does not concern a stream, and `self` is where its state is.
    cautions = tuple(caution for caution in found.cautions if "keeps state" not in caution)
    return replace(
        found, plans=found.plans[:1], fallback_reasons=host_reasons(found.plan), cautions=cautions
    ), user_model
