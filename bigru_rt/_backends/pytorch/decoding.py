"""The decode loop on the host. Finished rows drop out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from torch import Tensor

from ..interface import Decoded, Fault, Finish, Request
from .rules import Rules
from .sampler import Sampler, adjusted, logprobs_of
from .stepper import Stepper, Want
from .tensors import download, isolated, upload


def table_of(rows: Sequence[Any], fill: float, dtype: type) -> np.ndarray:
    table: np.ndarray = np.full((len(rows), max(map(len, rows), default=0)), fill, dtype)
    for line, row in zip(table, rows):
        line[: len(row)] = row
    return table


class Decoding:
    """Runs rows that have been fed all but their last token."""

    def __init__(self, stepper: Stepper, rules: Rules, sampler: Sampler) -> None:
        self._stepper, self.rules, self._sampler, self._request = stepper, rules, sampler, rules.request
        rows = range(len(stepper))
        self._finish = np.array([*map(rules.first_finish, rows)], np.uint8)
        self._kept = np.zeros(len(rows), np.int64)
        self._outputs: list[list[int]] = [[] for _ in rows]
        self._unfed = np.array([h.tokens[-1] if h.unfed else 0 for h in rules.histories], np.int64)
        self._want = Want.LOGITS | Want.ATTENTION if rules.request.attention else Want.LOGITS

    def running(self) -> np.ndarray:
        return (self._finish == Finish.RUNNING.value) & ~self._stepper.dead

    def run(self, steps: int, faults: list[Fault]) -> Decoded:
        """`faults` are those that the call has met so far."""
        request, before = self._request, [len(output) for output in self._outputs]
        self._faults = faults
        self._logprobs: list[list[float]] = [[] for _ in before]
        self._attention: list[list[np.ndarray]] = [[] for _ in before]
        while steps > 0 and len(live := np.flatnonzero(self.running())):
            steps -= self._draw(live, steps)
            if request.on_step:
                request.on_step()
        self._finish[self._stepper.dead] = Finish.FAULT.value
        new = [output[count:] for output, count in zip(self._outputs, before)]
        maps = (np.stack(lines) if lines else np.zeros((0, 0), np.float32) for lines in self._attention)
        return Decoded(
            table_of(new, request.pad_id, np.int64),
            np.array([*map(len, new)], np.int64),
            self._finish.copy(),
            self._kept.copy(),
            table_of(self._logprobs, 0, np.float32) if request.logprobs else None,
            list(maps) if request.attention else None,
            sorted(faults),
        )

    def _draw(self, live: np.ndarray, steps: int) -> int:
        """Takes between 1 and `steps` steps for the live rows, and says how many."""
        stepper, rows = self._stepper, live.tolist()
        _, logits, weights, faults = stepper.advance(live, self._unfed[live], self._want)
        assert logits is not None
        stepper.note(faults, self._faults)
        tokens, kept, refused = self._sample(logits, rows)
        stepper.note([fault._replace(row=rows[fault.row]) for fault in refused], self._faults)
        tokens = np.where(stepper.dead[live], 0, tokens)
        chances = logprobs_of(logits, tokens) if self._request.logprobs else None
        self._unfed[live], self._kept[live] = tokens, kept
        for k, (row, token) in enumerate(zip(rows, tokens.tolist())):
            if stepper.dead[row]:
                continue
            self._append(row, token)
            if chances is not None:
                self._logprobs[row].append(chances[k])
            if weights is not None:
                self._attention[row].append(weights[k])
        return 1

    def _sample(self, logits: Tensor, rows: list[int]) -> tuple[np.ndarray, np.ndarray, list[Fault]]:
        outputs = [self._outputs[row] for row in rows]
        draw = self.rules.next_draw(rows, outputs, self._stepper.vocab)
        if not self.rules.constrains:
            return self._sampler(logits, draw)
        with isolated(logits.device):
            scores = download(adjusted(logits, draw, draw.settings))
        for line, row, output in zip(scores, rows, outputs):
            if not self._stepper.dead[row]:
                self.rules.constrain(line, row, output)
        return self._sampler(upload(scores, logits.device), Request(draw.settings))

    def _append(self, row: int, token: int) -> None:
        output = self._outputs[row]
        output.append(token)
        if finish := self.rules.ending(row, output):
            self._finish[row] = finish.value
        elif len(output) >= self.rules.budgets[row]:
            self._finish[row] = Finish.LENGTH.value
