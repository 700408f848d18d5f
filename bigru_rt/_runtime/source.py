"""All that it takes to compile a model, and to compile it again."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch

from .._capture.capture import capture
from .._capture.own_loop import NoStepFound, OwnLoop
from .._capture.probes import Row
from .._capture.settings import for_capture
from .._capture.user_model import Decoder, ForwardPass, StartAndStep, UserModel
from .._errors import warn
from .._fallback import Options, on_cpu
from .._fallback.replay import Replay
from .._signature import Signature
from .arrays import as_rows, is_tensor
from .model import CompiledModel

_ROWS_KEPT = 8


def _column(value: Any, name: str) -> list[torch.Tensor]:
    if is_tensor(value) and value.dim():
        return list(value.detach()[:_ROWS_KEPT].clone())
    if isinstance(value, (list, tuple)) and value and all(map(is_tensor, value)):
        return [row.detach().clone() for row in value[:_ROWS_KEPT]]
    if not isinstance(value, (list, tuple, np.ndarray)) or not getattr(value, "ndim", 1):
        raise TypeError(
            f"{name} must be a batch of rows (a tensor, an array or a list), not {type(value).__name__}. "
            "Fix any other argument with functools.partial"
        )
    rows = [torch.from_numpy(np.array(row)) for row in as_rows(value, name)[:_ROWS_KEPT]]
    return [row.float() if row.dtype == torch.float64 else row for row in rows]


def example_rows(example: Any) -> list[Row]:
    values = example if isinstance(example, tuple) else (example,)
    with torch.inference_mode(False):
        columns = [_column(value, f"input {k} of example") for k, value in enumerate(values)]
        if len({len(column) for column in columns}) > 1:
            raise ValueError("the inputs of example differ in their number of rows; each must be batch-first")
        if any(not column or not all(row.numel() for row in column) for column in columns):
            raise ValueError("example is empty")
        if any(row.isnan().any() for column in columns for row in column):
            raise ValueError("example holds NaN")
        return [tuple(x[None] for x in row) for row in zip(*columns)] or [()]


@dataclass(frozen=True)
class ModelSource:
    kind: str  # "steps", "loop" or "forward"
    functions: tuple[Callable[..., Any], ...]
    rows: list[Row]
    signature: Signature  # as far as the user has stated it

    def _user_model(self) -> UserModel:
        if self.kind == "forward":
            return ForwardPass(*self.functions)
        if self.kind == "steps":
            return StartAndStep(self.functions[0], self.functions[1], self.signature.bos_id)
        try:
            with for_capture():
                return OwnLoop(self.functions[0], self.rows[0], self.signature.eos_ids)
        except (NoStepFound, MemoryError):
            raise
        except Exception as error:
            raise ValueError(
                f"the model fails on the first row of `example`: {type(error).__name__}: {error}"
            ) from error

    def build(self, options: Options) -> CompiledModel:
        user_model = self._user_model()
        if isinstance(user_model, Decoder):
            user_model.are_probabilities = self.signature.scores == "probabilities"
        exact = replace(options, precision="float32")
        found = capture(user_model, self.rows, self.signature, lambda plan: on_cpu(plan, exact).engine)
        replay = Replay(user_model, found.signature, self.rows[0])
        for caution in found.cautions:
            warn(caution)
        notes = (*found.notes, *(f"Caution: {caution}." for caution in found.cautions))
        return CompiledModel(found.signature, found.plan, options, notes, found.shortfalls, replay, self)
