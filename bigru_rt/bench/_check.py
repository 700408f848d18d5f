"""Holds an engine's outputs to the reference before it is timed."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
import torch

from .._nests import leaves
from ._job import Job, Request, Runner
from ._peer_loop import Stepper
from ._results import Check

_TOLERANCE = 1e-3
_FLOAT32_ROWS, _REDUCED_ROWS = 4, 16  # an agreement is a statistic, so it needs more


def _flat(outputs: Any) -> np.ndarray:
    arrays = [leaf for _, leaf in leaves(outputs, "", objects=True) if isinstance(leaf, np.ndarray)]
    return np.concatenate([array.ravel() for array in arrays]) * 1.0


class Checker:
    """For one job. Engines that say the same share one run of the reference."""

    def __init__(self, reference: Stepper, job: Job) -> None:
        self._reference, self._job = reference, replace(job, sampling={})
        self._known: dict[object, Any] = {}

    def __call__(self, runner: Runner, is_float32: bool) -> Check:
        self._reference.activate()
        rows = _FLOAT32_ROWS if is_float32 else _REDUCED_ROWS
        requests = self._job.requests[: -(-rows // self._job.rows)]
        with torch.inference_mode():
            if not self._job.new_tokens:
                error = max(self._error(runner, number, request) for number, request in enumerate(requests))
                return Check(error <= _TOLERANCE or (not is_float32 and error < np.inf), relative_error=error)
            regrets = []
            for number, request in enumerate(requests):
                tokens = runner.run(self._job, request)
                if tokens.shape != (request.rows, self._job.new_tokens):
                    raise ValueError(f"it gave tokens of shape {list(tokens.shape)}")
                for row in np.unique(np.linspace(0, request.rows - 1, rows, dtype=int)):
                    key = number, row, tokens[row].tobytes()
                    if key not in self._known:
                        self._known[key] = self._regrets(request.row(row), tokens[row])
                    regrets += self._known[key]
        passed = not is_float32 or all(regret <= _TOLERANCE for regret in regrets)
        return Check(passed, token_agreement=regrets.count(0) / len(regrets), tokens=len(regrets))

    def _regrets(self, request: Request, tokens: np.ndarray) -> list[float]:
        """How far each token falls below the reference's best, as a share of the logits' range.

        The reference is fed the engine's own tokens, so one near tie does not spoil the rest of the row.
        """
        state, regrets = self._reference.start(request.inputs), []
        *earlier, last = self._job.prefix(request)
        for fed in earlier:
            _, state = self._reference.step(fed, state)
        for token in tokens:
            (logits,), state = self._reference.step(last, state)
            spread = np.ptp(logits[logits > -1e4] if logits.max() > -1e4 else logits)  # masked tokens apart
            regrets.append(float(logits.max() - logits[token]) / (float(spread) or 1))
            last = np.array([token])
        return regrets

    def _error(self, runner: Runner, number: int, request: Request) -> float:
        if number not in self._known:
            try:
                self._known[number] = request, _flat(self._reference.start(request.inputs))
            except Exception:  # many models are written for one row
                self._known[number] = request.row(0), _flat(self._reference.start(request.row(0).inputs))
        request, expected = self._known[number]
        got, finite = _flat(runner.run(self._job, request)), np.isfinite(expected)
        if got.shape != expected.shape or not np.isfinite(got[finite]).all():
            return np.inf
        return float(np.linalg.norm(got[finite] - expected[finite]) / (np.linalg.norm(expected[finite]) or 1))
