"""For `compat`, which runs the model itself where a plan will not do. Unlike `_runtime`, it needs torch."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .._backends import native
from .._capture.capture import Precedent, capture
from .._capture.own_loop import NoStepFound, OwnLoop
from .._capture.probes import Row
from .._capture.sandbox import Snapshot, Survey
from .._capture.user_model import ForwardPass
from .._capture.verify import relative_error
from .._fallback import Options, on_cpu
from .._plan import ops
from .._plan.streaming import NotCausal, as_decoder
from .._signature import Signature
from .model import CompiledModel

__all__ = ["Recording", "Row", "record", "relative_error"]


def _bytes_of(tensor: Tensor) -> np.ndarray:
    try:
        return tensor.detach().numpy()
    except (TypeError, RuntimeError):  # on a GPU, or of a dtype that NumPy lacks
        return tensor.detach().to_dense().cpu().contiguous().flatten().view(torch.uint8).numpy()


class _Watch:
    """Reads every weight too, because an edit of one element through `weight.data` leaves no other trace."""

    def __init__(self, module: nn.Module, names: Iterable[str]) -> None:
        survey = Survey([module], names)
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
class Recording:
    """It does not hold the module, which can therefore be freed. A row that fails a guard raises."""

    model: CompiledModel | None  # None if the function cannot be recorded
    fallback_reasons: Sequence[str]
    watch: _Watch | None = None
    precedent: Precedent | None = None

    def is_current(self) -> bool:
        """Other weights will not make a function recordable, so one that is not needs no watching."""
        return self.watch is None or self.watch.holds()

    @cached_property
    def decoder(self) -> CompiledModel | None:
        """A forward pass over token ids as a decoder, where that is provably the same function."""
        if self.model is None or self.model.unoptimised_plan is None:
            return None
        try:
            plan = as_decoder(self.model.unoptimised_plan)
        except NotCausal:
            return None
        (vocabulary,) = ops.concrete(plan.steps[0].scores.shape, ())
        return CompiledModel(Signature((), vocabulary=vocabulary), plan, self.model.options)


def record(
    module: nn.Module,
    function: Callable[..., Any],
    row: Row,
    previous: Recording | None,
    *,
    loop_eos_ids: Sequence[int] | None = None,
    pad_id: int = 0,
) -> Recording:
    """Compiles a function of the module, where its weights are: a greedy loop if it has `loop_eos_ids`.

    With the `previous` recording of the same function, new weights need less work.
    """
    device = next(module.parameters(), torch.empty(0)).device
    options = Options(str(device) if device.type == "cuda" else "cpu")
    try:
        user_model = ForwardPass(function) if loop_eos_ids is None else OwnLoop(function, row, loop_eos_ids)
        if isinstance(user_model, OwnLoop) and user_model.cut.samples:
            return Recording(None, ["the generator draws its own tokens"])
        found = capture(
            user_model,
            [row],
            Signature((), pad_id=pad_id),
            lambda plan: on_cpu(plan, options).engine,
            previous.precedent if previous else None,
        )
    except NoStepFound:
        return Recording(None, ["no decoding step was found in the generator"])
    except ValueError as error:
        cause = error.__cause__ or error  # these callers gave no `example`
        raise ValueError(f"the model fails on this input: {type(cause).__name__}: {cause}") from cause
    if found.plan is None:
        return Recording(None, found.fallback_reasons)
    model = CompiledModel(found.signature, found.plan, options, found.notes, branches=found.plans[1:])
    return Recording(
        model, found.fallback_reasons, _Watch(module, user_model.sandbox.survey.names), found.precedent
    )
