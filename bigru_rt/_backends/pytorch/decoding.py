"""The decode loop on the host. Finished rows drop out."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..interface import Decoded, Fault, Finish, Ragged, Request
from .rules import Rules
from .sampler import logprobs_of
from .stepped import SteppedRows, Want
from .tensors import upload

NO_TOKEN = -1


def table_of(rows: Sequence[Any], fill: float, dtype: type) -> np.ndarray:
    table: np.ndarray = np.full((len(rows), max(map(len, rows), default=0)), fill, dtype)
    for line, row in zip(table, rows):
        line[: len(row)] = row
    return table


def initial_finish(rules: Rules, dead: np.ndarray) -> np.ndarray:
    finish = np.where(rules.settings["max_new_tokens"] > 0, Finish.RUNNING.value, Finish.LENGTH.value)
    return np.where(dead, Finish.FAULT.value, finish).astype(np.uint8)


def feed_prefixes(rows: SteppedRows, rules: Rules, running: np.ndarray) -> tuple[np.ndarray, list[Fault]]:
    """Feeds the running rows all of their prefixes but the last token, which it returns."""
    prefixes = [rules.prefix(row)[: None if runs else 0] for row, runs in enumerate(running)]
    last = np.array([prefix[-1] if len(prefix) else NO_TOKEN for prefix in prefixes], np.int64)
    if max(map(len, prefixes), default=0) <= 1:
        return last, []
    return last, rows.feed(Ragged.of([prefix[:-1] for prefix in prefixes]))


class SteppedDecoding:
    def __init__(self, rows: SteppedRows, request: Request) -> None:
        self._rows, self._request, self._rules = rows, request, Rules(request, len(rows))
        self._finish = initial_finish(self._rules, rows.dead)
        self._kept = np.zeros(len(rows), np.int64)
        self._outputs: list[list[int]] = [[] for _ in range(len(rows))]
        self._unfed = np.empty(0, np.int64)  # each row's next token, once the prefixes have been fed
        self._begin_run()

    def _begin_run(self) -> None:
        self._faults: list[Fault] = []
        self._logprobs: list[list[float]] = [[] for _ in self._outputs]
        self._attention: list[list[np.ndarray]] = [[] for _ in self._outputs]

    def run(self, steps: int) -> Decoded:
        rows, request, before = self._rows, self._request, [len(output) for output in self._outputs]
        self._begin_run()
        if steps > 0 and not len(self._unfed):
            self._unfed, self._faults = feed_prefixes(rows, self._rules, self._finish == Finish.RUNNING.value)
        while steps > 0 and len(live := np.flatnonzero((self._finish == Finish.RUNNING.value) & ~rows.dead)):
            steps -= self._draw(live, steps)
        self._finish[rows.dead] = Finish.FAULT
        new = [output[count:] for output, count in zip(self._outputs, before)]
        maps = (np.stack(lines) if lines else np.zeros((0, 0), np.float32) for lines in self._attention)
        return Decoded(
            table_of(new, request.pad_id, np.int64),
            np.array([*map(len, new)], np.int64),
            self._finish.copy(),
            self._kept.copy(),
            table_of(self._logprobs, 0, np.float32) if request.logprobs else None,
            list(maps) if request.attention else None,
            sorted(self._faults),
        )

    def _draw(self, live: np.ndarray, steps: int) -> int:
        """Takes between 1 and `steps` steps for the live rows, and says how many."""
        rows = self._rows
        logits, weights = self._logits(live, self._unfed[live])
        draw = self._rules.next_draw(live.tolist(), [self._outputs[row] for row in live])
        tokens, kept, refused = rows.sampler(logits, draw)
        rows.note([fault._replace(row=int(live[fault.row])) for fault in refused], self._faults)
        tokens = np.where(rows.dead[live], 0, tokens)
        chances = logprobs_of(logits, tokens) if self._request.logprobs else None
        self._unfed[live], self._kept[live] = tokens, kept
        for k, row in enumerate(live.tolist()):
            if not rows.dead[row]:
                self._append(row, int(tokens[k]))
                self._logprobs[row] += [] if chances is None else [chances[k]]
                self._attention[row] += [] if weights is None else [weights[k]]
        return 1

    def _append(self, row: int, token: int) -> None:
        output = self._outputs[row]
        output.append(token)
        is_last = len(output) >= self._rules.budgets[row]
        self._finish[row] = self._rules.ending(row, output) or (Finish.LENGTH if is_last else Finish.RUNNING)

    def _logits(self, live: np.ndarray, tokens: np.ndarray) -> tuple[Tensor, list[np.ndarray] | None]:
        request, feeds = self._request, tokens != NO_TOKEN
        if feeds.any():
            want = Want.LOGITS | (Want.ATTENTION if request.attention else Want.NOTHING)
            stepped = self._rows.advance_noting(live[feeds], tokens[feeds], want, self._faults)
            assert stepped.logits is not None
            if feeds.all():
                return stepped.logits, stepped.attention if request.attention else None
        if request.logits is None:
            raise ValueError("a row has neither a prefix nor logits to draw its first token from")
        logits = upload(request.logits[live], torch.device("cpu"))
        if feeds.any() and stepped.logits is not None:
            logits[upload(feeds, logits.device)] = stepped.logits.detach().cpu()
        return logits, None
