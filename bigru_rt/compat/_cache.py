"""One compiled form of each model, made again when the model has changed."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from torch import nn

from .. import StrictError
from .._runtime import Batch, CompiledModel, warn
from .._runtime.recording import Recording

T = TypeVar("T")
_MOST_FORMS = 8  # for one model; each holds a copy of its weights


@dataclass
class Form:
    recording: Recording
    told: set[str]

    def run(self, inputs: Sequence[Any], work: Callable[[CompiledModel, Batch], T]) -> T | None:
        """The work's result, or None if the caller must call the model instead."""
        model = self.recording.model
        if model is None:
            return None
        batch, _ = model.reader.read(inputs, model.limits)
        if batch.misfit:
            self.tell("inputs of another shape than the first call's")
            return None
        with contextlib.suppress(StrictError):
            return work(model, batch)
        self.tell("inputs on which the model takes another path than the recorded one")
        return None

    def tell(self, reason: str) -> None:
        if reason not in self.told:
            self.told.add(reason)
            warn(f"falling back: {reason}. The results are the same, but slower")


_forms: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Form]] = weakref.WeakKeyDictionary()


def compiled(model: nn.Module, key: Hashable, record: Callable[[Recording | None], Recording]) -> Form:
    """The model's form for the use that `key` names. `record` is given the recording that is out of date."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    # No lock, which a fork could leave held. Threads that find the same change each compile.
    forms = _forms.setdefault(model, {})
    old = forms.get(key)
    if old is not None and old.recording.is_current():
        return old
    recording = record(old.recording if old else None)
    if len(forms) >= _MOST_FORMS and old is None:
        forms.pop(list(forms)[0], None)  # noqa: RUF015 (a copy, as other threads may add to it)
    form = forms[key] = Form(recording, old.told if old else set())
    if recording.fallback_reasons:
        form.tell("; ".join(recording.fallback_reasons))
    return form
