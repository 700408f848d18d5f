"""The native decode loop around the user's own step, which costs far less a token than a loop in Python."""

from __future__ import annotations

import threading
from collections.abc import Sequence

import numpy as np
import torch

from .._backends.interface import Batch, Decoded, Request
from .._backends.native import NativeEngine
from .._capture.arguments import to_array
from .._capture.probes import Row
from .._capture.sandbox import ModelCopy
from .._capture.user_model import StartAndStep
from .._exit import pause_if_exiting
from .._plan import ops
from .._plan.graph import Plan, Step


class HostedDecoder:
    """A plan whose whole step is one host call. The state stays in Python, so its rows cannot be forked."""

    def __init__(self, user_model: StartAndStep, vocabulary: int) -> None:
        self._user_model = user_model
        self._device = None if str(user_model.device) == "cpu" else user_model.device
        self._running = threading.local()  # a host call runs on the thread that called the engine
        scores = ops.host(ops.token(), shape=(vocabulary,), call=self._step, label="the model's own step")
        logits = ops.elementwise(scores, fn="log") if user_model.are_probabilities else scores
        # As a slot's next value, the call is also made for a prompt's tokens, whose scores nobody reads.
        slot, initial = ops.slot((vocabulary,), 0), ops.const(np.zeros(vocabulary))
        plan = Plan((), 0, (), (initial,), (slot,), Step((), (scores,), scores, logits))
        self._engine = NativeEngine(plan, threads=1)

    def generate(self, row: Row, request: Request) -> Decoded | None:
        """For one row. None if the user's start raises; an error in their step is a fault."""

        def decode(model: ModelCopy) -> Decoded | None:
            running = self._running
            try:
                running.step, running.state = model.functions[1], model.functions[0](*row)
            except Exception:
                return None
            try:
                return self._engine.generate(Batch.without_inputs(1), request)
            finally:
                running.step = running.state = None

        return self._user_model.sandbox.run(decode)

    def _step(self, operands: list[np.ndarray], symbols: Sequence[int]) -> np.ndarray:
        pause_if_exiting()
        running = self._running
        token = torch.from_numpy(operands[0].astype(np.int64)[None])
        scores, running.state = running.step(token.to(self._device) if self._device else token, running.state)
        return (
            scores.numpy().ravel()
            if scores.dtype is torch.float32 and scores.is_cpu
            else to_array(scores).ravel()
        )
