"""Everything that `Rows` offers, built on one primitive: feed a token to some of the rows."""

from __future__ import annotations

import abc
import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..interface import Decoding, Fault, Hypothesis, Ragged, Request
from .sampler import Sampler, logprobs_of, sample
from .tensors import download


class Want(enum.Flag):
    NOTHING = 0
    SCORES = 1
    LOGITS = 2
    ATTENTION = 4


class Stepped(NamedTuple):
    """One entry for each row that was fed, in order. What was not wanted may be None."""

    scores: Tensor | None = None  # float32 [fed rows, vocab]: what the model's step returns
    logits: Tensor | None = None  # float32 [fed rows, vocab]: what the sampler reads
    attention: list[np.ndarray] | None = None  # float32 [the row's length]
    faults: Sequence[Fault] = ()  # `row` counts within the whole batch; that row's entries may be anything


class SteppedRows(abc.ABC):
    """Gives `step`, `feed`, `score`, `decode` and `beam_search` to a subclass that has two primitives.

    `advance(rows, tokens, want)` feeds one token to each of some rows. `rows` is ascending, not empty,
    and names no dead row. The tensors that it returns are only read.

    `select(rows)` copies rows, repeats allowed. It passes `self.dead[rows]` on to the copy.

    `dead` is bool [rows], true for rows that faulted. This class keeps it up to date; `len` comes from it.
    `sampler(logits, request)` gets a tensor and a request with one record of settings for each of its rows.
    No torch mode is set around `advance`. `read_slots` and `write_slots` are left to the subclass.
    """

    def __init__(self, vocab: int, dead: np.ndarray, sampler: Sampler = sample) -> None:
        self.vocab, self.dead, self.sampler = vocab, dead, sampler

    @abc.abstractmethod
    def advance(self, rows: np.ndarray, tokens: np.ndarray, want: Want) -> Stepped: ...

    @abc.abstractmethod
    def select(self, rows: np.ndarray) -> SteppedRows: ...

    def __len__(self) -> int:
        return len(self.dead)

    def advance_noting(
        self, rows: np.ndarray, tokens: np.ndarray, want: Want, faults: list[Fault]
    ) -> Stepped:
        stepped = self.advance(rows, tokens, want)
        self.note(stepped.faults, faults)
        return stepped

    def note(self, new: Sequence[Fault], faults: list[Fault]) -> None:
        """Marks the rows dead, and adds each one's first fault to `faults`."""
        for fault in new:
            if not self.dead[fault.row]:
                self.dead[fault.row] = True
                faults.append(fault)

    def step(self, tokens: np.ndarray) -> tuple[np.ndarray, list[Fault]]:
        faults: list[Fault] = []
        scores, rows = np.zeros((len(self), self.vocab), np.float32), np.flatnonzero(~self.dead)
        if len(rows):
            stepped = self.advance_noting(rows, tokens[rows], Want.SCORES, faults)
            assert stepped.scores is not None
            scores[rows] = download(stepped.scores)
        return scores, faults

    def feed(self, tokens: Ragged) -> list[Fault]:
        faults: list[Fault] = []
        begins, lengths = spans(tokens, len(self))
        for t in range(lengths.max(initial=0)):
            if len(rows := np.flatnonzero((lengths > t) & ~self.dead)):
                self.advance_noting(rows, tokens.data[begins[rows] + t], Want.NOTHING, faults)
        return sorted(faults)

    def score(self, tokens: Ragged, targets: Ragged) -> tuple[np.ndarray, list[Fault]]:
        faults: list[Fault] = []
        begins, lengths = spans(tokens, len(self))
        logprobs = np.zeros(len(targets.data), np.float32)
        for t in range(lengths.max(initial=0)):
            if len(rows := np.flatnonzero((lengths > t) & ~self.dead)):
                places = begins[rows] + t
                stepped = self.advance_noting(rows, tokens.data[places], Want.LOGITS, faults)
                assert stepped.logits is not None
                logprobs[places] = logprobs_of(stepped.logits, targets.data[places])
        return logprobs, sorted(faults)

    def decode(self, request: Request) -> Decoding:
        from .decoding import SteppedDecoding

        return SteppedDecoding(self, request)

    def beam_search(
        self, request: Request, beams: int, length_penalty: float
    ) -> tuple[list[list[Hypothesis]], list[Fault]]:
        from .beams import beam_search

        return beam_search(self, request, beams, length_penalty)


def spans(ragged: Ragged, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Where each row begins in the data, and its length."""
    return np.broadcast_to(ragged.offsets[:-1], rows), np.broadcast_to(np.diff(ragged.offsets), rows)
