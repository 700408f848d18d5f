"""One compiled form of each model, made again when the model has changed."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor, nn

from .._api.core import Core, warn
from .._api.engines import Options, on_cpu
from .._backends import native
from .._capture.capture import Captured, Precedent, capture
from .._capture.own_loop import NoStepFound
from .._capture.probes import Row
from .._capture.sandbox import Snapshot, Survey
from .._capture.user_model import UserModel
from .._plan import ops
from .._plan.causal import NotCausal, as_decoder
from .._signature import Signature

_MOST_FORMS = 8  # for one model; each holds a copy of its weights


def _bytes_of(tensor: Tensor) -> np.ndarray:
    try:
        return tensor.detach().numpy()
    except (TypeError, RuntimeError):  # on a GPU, or of a dtype that NumPy lacks
        return tensor.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy()


class _Watch:
    """Reads every weight too, because an edit of one element through `weight.data` leaves no other trace."""

    def __init__(self, model: nn.Module, names: Iterable[str]) -> None:
        survey = Survey([model], names)
        self._snapshot = Snapshot(survey, survey.tensors, whole_tables=True)
        self._tensors, self._arrays = survey.tensors, [x for x in survey.arrays if x.dtype != object]
        self._digest = self._digest_now()

    def _digest_now(self) -> Hashable:
        arrays = [*map(_bytes_of, self._tensors), *self._arrays]
        if native.unavailable_reason():
            return tuple(hash(array.tobytes()) for array in arrays)
        return native.fingerprint(arrays, native.default_threads())

    def holds(self) -> bool:
        return self._snapshot.holds() and self._digest_now() == self._digest


@dataclass
class Form:
    """Does not hold the model, so that it can be freed. Without a core, callers call the model."""

    watch: _Watch | None
    core: Core | None
    precedent: Precedent | None
    told: set[str]

    @cached_property
    def decoder(self) -> Core | None:
        """A forward pass over token ids as a decoder, where that is provably the same function."""
        if self.core is None or self.core.plain is None:
            return None
        try:
            plan = as_decoder(self.core.plain)
        except NotCausal:
            return None
        (vocabulary,) = ops.concrete(plan.steps[0].scores.shape, ())
        return Core(Signature((), vocabulary=vocabulary), plan, self.core.options)

    def tell(self, reason: str) -> None:
        if reason not in self.told:
            self.told.add(reason)
            warn(f"falling back: {reason}. The results are the same, but slower")


_forms: weakref.WeakKeyDictionary[nn.Module, dict[Hashable, Form]] = weakref.WeakKeyDictionary()


def _captured(
    subject: UserModel, row: Row, signature: Signature, options: Options, old: Form | None
) -> Captured:
    return capture(
        subject, [row], signature, lambda plan: on_cpu(plan, options).engine, old.precedent if old else None
    )


def compiled(
    model: nn.Module,
    key: Hashable,
    example: Callable[[], Row],
    subject: Callable[[Row], UserModel],
    signature: Signature | None = None,
    objection: Callable[[Core, Row], str | None] = lambda core, row: None,
) -> Form:
    """The model's form for the use that `key` names. `objection` may turn down a plan that verified."""
    if not isinstance(model, nn.Module):
        raise TypeError(f"the model must be a torch.nn.Module, not {type(model).__name__}")
    # No lock, which a fork could leave held. Threads that find the same change each compile.
    forms = _forms.setdefault(model, {})
    old = forms.get(key)
    if old is not None and (old.watch is None or old.watch.holds()):
        return old
    device = next(model.parameters(), torch.empty(0)).device
    options, row = Options(str(device) if device.type == "cuda" else "cpu"), example()
    watch, core, precedent = None, None, None
    try:
        recorded = subject(row)
        found = _captured(recorded, row, signature or Signature(()), options, old)
        reasons = list(found.shortfalls)
        if found.plan is not None:
            candidate = Core(found.signature, found.plan, options, found.notes)
            if reason := objection(candidate, row):
                reasons.append(reason)
            else:
                core, precedent = candidate, found.precedent
                watch = _Watch(model, recorded.sandbox.survey.names)
    except NoStepFound:
        reasons = ["no decoding step was found in the generator"]
    except ValueError as error:
        cause = error.__cause__ or error  # these callers gave no `example`
        raise ValueError(f"the model fails on this input: {type(cause).__name__}: {cause}") from cause
    if len(forms) >= _MOST_FORMS and old is None:
        forms.pop(list(forms)[0], None)  # noqa: RUF015 (a copy, as other threads may add to it)
    # Other weights will not make a model recordable, so one that is not needs no watching.
    form = forms[key] = Form(watch, core, precedent, old.told if old else set())
    if reasons:
        form.tell("; ".join(reasons))
    return form
