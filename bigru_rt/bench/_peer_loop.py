"""The decode loop that a peer needs around its model, with a NumPy sampler that sorts only what it must."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any

import numpy as np

from ._job import Job, Request


class Sampler:
    """For one request: it remembers the penalties."""

    def __init__(self, settings: dict[str, Any], random: np.random.Generator) -> None:
        self._temperature = settings.get("temperature", 0)
        self._top_k, self._top_p = settings.get("top_k", 0), settings.get("top_p", 1)
        self._presence = settings.get("presence_penalty", 0)
        self._frequency = settings.get("frequency_penalty", 0)
        self._random = random
        self._penalties: np.ndarray | None = None

    def __call__(self, logits: np.ndarray) -> np.ndarray:
        if self._penalties is not None:
            logits = logits - self._penalties
        tokens = self._draw(logits) if self._temperature else logits.argmax(1)
        if self._presence or self._frequency:
            if self._penalties is None:
                self._penalties = np.zeros_like(logits)
            drawn = np.arange(len(tokens)), tokens
            before = self._penalties[drawn]
            self._penalties[drawn] = np.where(before, before, self._presence) + self._frequency
        return tokens

    def _draw(self, logits: np.ndarray) -> np.ndarray:
        rows, ids = np.arange(len(logits))[:, None], None
        if 0 < self._top_k < logits.shape[1]:
            ids = logits.argpartition(-self._top_k)[:, -self._top_k :]
            logits = logits[rows, ids]
        if self._top_p < 1:
            order = (-logits).argsort()
            ids, logits = order if ids is None else ids[rows, order], logits[rows, order]
        running = np.exp((logits - logits.max(1, keepdims=True)) / self._temperature).cumsum(1)
        total = running[:, -1:]
        if self._top_p < 1:
            total = running[rows, (running >= self._top_p * total).argmax(1, keepdims=True)]
        places = (running >= total * (1 - self._random.random(rows.shape, np.float32))).argmax(1)
        return places if ids is None else ids[rows[:, 0], places]


class Stepper(ABC):
    """An engine that gives logits a step at a time."""

    def __init__(self) -> None:
        self._random = np.random.default_rng(0)

    @abstractmethod
    def start(self, inputs: tuple[np.ndarray, ...]) -> Any:
        """The state, or a forward pass's outputs."""

    @abstractmethod
    def step(self, tokens: np.ndarray, state: Any) -> tuple[np.ndarray, Any]:
        """The logits [rows, vocabulary] and the next state."""

    def activate(self) -> None:  # noqa: B027
        pass

    def stream(self, job: Job, request: Request) -> Iterator[np.ndarray]:
        state, draw = self.start(request.inputs), Sampler(job.sampling, self._random)
        *earlier, tokens = job.prefix(request)
        for fed in earlier:
            _, state = self.step(fed, state)
        for _ in range(job.new_tokens):
            logits, state = self.step(tokens, state)
            tokens = draw(logits)
            yield tokens

    def run(self, job: Job, request: Request) -> Any:
        return np.stack([*self.stream(job, request)], 1) if job.new_tokens else self.start(request.inputs)
