"""All that it takes to compile a model, and to compile it again."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from .._capture.batch_axes import Observe, first_scores, loop_scores, outputs
from .._capture.capture import Captured, MakeEngine, capture
from .._capture.own_loop import NoStepFound, OwnLoop
from .._capture.precision import rounding_error
from .._capture.probes import Row
from .._capture.settings import for_capture
from .._capture.user_model import Decoder, ForwardPass, StartAndStep, UserModel
from .._errors import warn
from .._fallback import Options, on_cpu
from .._fallback.replay import Replay
from .._signature import Signature
from .example import count_rows, lengths_of, read_example
from .explain import rounding_note, warn_if_large
from .model import CompiledModel


@dataclass(frozen=True)
class ModelSource:
    kind: str  # "steps", "loop", "forward" or "stream"
    functions: tuple[Callable[..., Any], ...]
    rows: list[Row]
    signature: Signature  # as far as the user has stated it
    batch_axes: tuple[int, ...] = ()  # of each input; none if all are batch-first
    example_rows: int = 1  # `rows` has only the first few

    @staticmethod
    def of(
        kind: str, functions: tuple[Callable[..., Any], ...], example: Any, signature: Signature
    ) -> ModelSource:
        observers: dict[str, Observe] = {
            "forward": outputs,
            "steps": functools.partial(first_scores, signature.bos_id or 0),
            "loop": loop_scores,
        }
        rows, axes = read_example(example, functions, observers[kind])
        return ModelSource(kind, functions, rows, signature, axes, count_rows(example, rows[0]))

    def _user_model(self) -> UserModel:
        if self.kind == "forward":
            return ForwardPass(*self.functions, batch_axes=self.batch_axes)
        if self.kind == "steps":
            return StartAndStep(self.functions[0], self.functions[1], self.signature.bos_id, self.batch_axes)
        try:
            with for_capture():
                return OwnLoop(self.functions[0], self.rows[0], self.signature.eos_ids, self.batch_axes)
        except (NoStepFound, MemoryError):
            raise
        except Exception as error:
            raise ValueError(
                f"the model fails on the first row of `example`: {type(error).__name__}: {error}"
            ) from error

    def _captured(self, make: MakeEngine) -> tuple[Captured, UserModel]:
        user_model, signature = self._user_model(), self.signature
        if isinstance(user_model, OwnLoop) and user_model.cut.samples:
            signature = replace(signature, scores="probabilities")
        if isinstance(user_model, Decoder):
            user_model.are_probabilities = signature.scores == "probabilities"
        return capture(user_model, self.rows, signature, make, follows_noise=True), user_model

    def build(self, options: Options) -> CompiledModel:
        exact = replace(options, precision="float32")
        found, user_model = self._captured(lambda plan: on_cpu(plan, exact).engine)
        replay = Replay(user_model, found.signature, self.rows[0])
        for caution in found.cautions:
            warn(caution, UserWarning)
        notes = (*found.notes, *(f"Caution: {caution}." for caution in found.cautions))
        lengths = lengths_of(self.rows[0], found.signature)
        options = replace(options, expected_rows=self.example_rows, expected_lengths=lengths)
        model = CompiledModel(
            found.signature, found.plan, options, notes, found.fallback_reasons, replay, self, found.plans[1:]
        )
        if options.precision != "float32" and model.plan is not None:
            self._note_rounding(model, user_model)
        return model

    def _note_rounding(self, model: CompiledModel, user_model: UserModel) -> None:
        error = model.engine.run(lambda at: rounding_error(user_model, at.engine, self.rows, model.signature))
        if error is None:
            return
        precision = model.options.precision
        model.notes.append(rounding_note(precision, error))
        warn_if_large(precision, error)
