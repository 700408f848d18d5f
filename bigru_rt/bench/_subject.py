"""A model under test: compiled once, with its reference and its requests."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from .. import FallbackWarning, load
from .._runtime import CompiledModel
from . import _inputs, _ours
from ._eager import Eager, modules_of
from ._job import Job, Request, UsageError, brief
from ._options import Options
from ._peer_loop import Stepper
from ._sources import SHAPES, is_saved, pieces_of

_DEFAULT_LENGTH = _DEFAULT_NEW_TOKENS = 32
_DISTINCT_ROWS = 16
GROWTH = 10


class _PlanInPyTorch(Stepper):
    """The reference for a saved file, which holds no PyTorch model."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._model = load(path, device="cpu", backend="torch", precision="float32")

    def start(self, inputs: tuple[np.ndarray, ...]) -> Any:
        return self._model(*inputs) if callable(self._model) else self._model.prefill(*inputs)

    def step(self, tokens: np.ndarray, state: Any) -> tuple[np.ndarray, Any]:
        scores = state.step(tokens)
        with np.errstate(divide="ignore"):
            return np.log(scores) if self._model._model.signature.scores == "probabilities" else scores, state


class Subject:
    def __init__(self, name: str, inputs_file: str | None, folder: Path) -> None:
        torch.set_num_threads(1)  # for small models more only spin, and on a busy machine for a long time
        self.name = name
        self.pieces = None if is_saved(name) else pieces_of(name)
        self._example: Request | None = None
        self._path = name if self.pieces is None else None
        try:
            with warnings.catch_warnings(action="ignore", category=FallbackWarning):  # they become notes
                self._prepare(inputs_file, folder)
        except (OSError, TypeError, ValueError, RuntimeError) as error:
            raise UsageError(
                f"cannot {'compile' if self.pieces else 'load'} {name}: {brief(error)}"
            ) from error

    def _prepare(self, inputs_file: str | None, folder: Path) -> None:
        pieces = self.pieces
        model = _ours.compiled(pieces, device="cpu") if pieces else load(self.name, device="cpu")
        self.model: CompiledModel = model._model
        if self.model.signature.is_stream:
            raise UsageError(f"{self.name} holds a streamer, which needs --stream")
        if inputs_file:
            self._example = _inputs.from_file(self.model, inputs_file)
        elif pieces and self.name not in SHAPES:
            self._example = _inputs.from_example(self.model, pieces["example"], pieces.get("prompt"))
        self.reference: Stepper
        if pieces is None:
            self.reference = _PlanInPyTorch(self.name)
            return
        example = self._example or _inputs.from_example(self.model, pieces["example"], None)
        modules_of(pieces, example.row(0).inputs)
        self.reference = Eager(pieces, threads=1)
        if self.model.plan is not None and not self.model.why_unsavable():
            self._path = str(folder / "model.bigru")
            model.save(self._path)

    def _may_need_code(self, job: Job, path: str) -> bool:
        """Whether a guard may send a row to the model's own code, which a saved file lacks."""
        plan = self.model.plan
        if self.pieces is None or plan is None or not any(node.op == "guard" for node in plan.nodes):
            return False
        if job.new_tokens:  # its tokens may differ from run to run
            return True
        runner = _ours.open_file(path, device="cpu")
        try:
            for request in job.requests:
                runner.run(job, request)
        except (ValueError, RuntimeError):
            return True
        return False

    def opener(self, job: Job) -> Callable[..., _ours.OurRunner]:
        """From the saved file where that is enough, as in a service, which then needs no torch."""
        if self._path is None or self._may_need_code(job, self._path):
            return partial(_ours.open_source, self.name)
        return partial(_ours.open_file, self._path)

    def jobs(self, options: Options) -> Iterator[tuple[str | None, Job]]:
        """Each job, and what it has ten times as much of as the last one that names nothing."""
        shape, example = SHAPES.get(self.name), self._example
        usual = (
            _inputs.length_of(self.model, example) if example else shape.length if shape else _DEFAULT_LENGTH
        )
        length = usual and (options.length or usual)
        tokens = options.new_tokens or (shape.new_tokens if shape else _DEFAULT_NEW_TOKENS)
        tokens = tokens if self.model.signature.vocabulary else 0
        sampling = dict(shape.sampling if shape else {}) if options.sampling is None else options.sampling
        sampling = sampling if tokens else {}
        for rows in options.rows or [example.rows if example else shape.rows if shape else 1]:
            yield None, self._job(rows, length, tokens, sampling)
            if options.scaling:
                if length:
                    yield "length", self._job(rows, length * GROWTH, tokens, sampling)
                yield "rows", self._job(rows * GROWTH, length, tokens, sampling)
                if tokens:
                    yield "new tokens", self._job(rows, length, tokens * GROWTH, sampling)

    def _job(self, rows: int, length: int, new_tokens: int, sampling: dict[str, Any]) -> Job:
        if self._example is None:
            random = np.random.default_rng(0)
            requests = [
                _inputs.random_request(self.model, rows, length, random)
                for _ in range(0, _DISTINCT_ROWS, rows)
            ]
        else:
            firsts = range(0, min(self._example.rows, _DISTINCT_ROWS), rows)
            requests = [_inputs.resized(self.model, self._example, first, rows, length) for first in firsts]
        return Job(
            requests,
            _inputs.length_of(self.model, requests[0]),
            new_tokens,
            self.model.signature.bos_id,
            sampling,
        )
