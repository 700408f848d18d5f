"""Records a model for live signals, as one plan over the whole signal that `_plan.streaming` can take.

`whole` records one call over all of the signal. `stepwise` is for a model that carries its own state and
must be called on one piece at a time: it records one call, and puts that in a loop.
"""

from __future__ import annotations

from ..._plan.streaming import NotCausal
from ..capture import Captured, MakeEngine
from ..settings import for_capture
from ..user_model import ForwardPass
from .model import StreamedModel, whole_signal
from .stepwise import capture_stepwise
from .whole import capture_whole

__all__ = ["StreamedModel", "capture_stream", "whole_signal"]


def _captured(model: StreamedModel, make: MakeEngine) -> tuple[Captured, ForwardPass]:
    if not model.has_state:
        return capture_whole(model, make)
    grows, length = model.output_grows(), model.example_length
    is_cuttable = model.agrees_with_calls_of(length)
    # An example of one frame says how the model is meant to be called.
    if not (grows and is_cuttable if length == 1 else grows or is_cuttable):
        return capture_stepwise(model, length, make)
    try:
        return capture_whole(model, make)
    except NotCausal as refusal:
        if not (grows and is_cuttable):
            raise
        try:
            return capture_stepwise(model, 1 if model.agrees_with_calls_of(1) else length, make)
        except NotCausal as second:
            raise NotCausal(f"{refusal}; and when it is called on pieces, {second}") from None


def capture_stream(model: StreamedModel, make: MakeEngine) -> tuple[Captured, ForwardPass]:
    """The plan, and the forward pass that it stands for."""
    try:
        with for_capture():
            return _captured(model, make)
    except NotCausal as error:
        raise ValueError(f"the model cannot be streamed: {error}") from None
