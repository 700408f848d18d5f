"""Finds the line that keeps a model from being streamed, by recording it again with all its values."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

from ..._plan.graph import Node
from ..._plan.simplify import simplify
from ..._plan.streaming import NotCausal, refusals
from ..capture import Captured
from ..host_calls import tensors_in
from ..recorder import Recorder
from ..trace import user_frame, user_line
from .model import Named, StreamedModel

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep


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


def blamed(refusal: NotCausal, model: StreamedModel, found: Captured) -> NotCausal:
    with contextlib.suppress(Exception):  # the reason is worth having without its line
        if (line := _line_of(refusal, model, found)) and line not in str(refusal):
            return NotCausal(f"at {line}, {refusal}")
    return refusal
