"""Beam search, by the rules in `interface.Rows.beam_search`. All rows' beams step as one batch."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..interface import Cause, Fault, Finish, Hypothesis, Request
from .decoding import feed_prefixes, initial_finish
from .rules import Rules
from .sampler import adjusted
from .stepped import SteppedRows, Want
from .tensors import download, isolated


class Beam(NamedTuple):
    parent: int  # its state's place in the last step's batch
    tokens: list[int]
    logprobs: list[float]
    total: float


class Search:
    """One row's beams and hypotheses."""

    def __init__(self, row: int, rules: Rules, width: int, length_penalty: float) -> None:
        self.row, self._rules, self._width, self._length_penalty = row, rules, width, length_penalty
        self.beams = [Beam(row, [], [], 0.0)]
        self.found: list[Hypothesis] = []

    def keep(self, beam: Beam, finish: Finish) -> None:
        score = self._score(beam.total, max(len(beam.tokens), 1))
        tokens, logprobs = np.array(beam.tokens, np.int64), np.array(beam.logprobs, np.float32)
        self.found = sorted(
            [*self.found, Hypothesis(tokens, logprobs, score, finish)], key=lambda h: -h.score
        )
        del self.found[self._width :]

    def _score(self, total: float, length: int) -> float:
        with np.errstate(all="ignore"):
            return float(total / np.float64(length) ** self._length_penalty) if total else 0.0

    def extend(self, offset: int, gains: np.ndarray, logprobs: np.ndarray) -> None:
        """`gains` and `logprobs` are [beams, vocab], and lie at `offset` in the step's batch."""
        rules, parents = self._rules, self.beams
        totals = (gains + np.array([beam.total for beam in parents])[:, None]).reshape(-1)
        self.beams = []
        for rank, place in enumerate(_best(totals, self._width * (1 + len(rules.eos) + len(rules.stops)))):
            k, token = divmod(place, gains.shape[1])
            tokens, chances = [*parents[k].tokens, token], [*parents[k].logprobs, logprobs[k, token]]
            beam = Beam(offset + k, tokens, chances, float(totals[place]))
            if (finish := rules.ending(self.row, tokens)) == Finish.RUNNING.value:
                self.beams.append(beam)
                if len(self.beams) == self._width:
                    break
            elif rank < self._width:
                self.keep(beam, finish)
        length, budget = len(parents[0].tokens) + 1, rules.budgets[self.row]
        if length >= budget:
            for beam in self.beams:
                self.keep(beam, Finish.LENGTH)
            self.beams = []
        elif self.beams and len(self.found) == self._width:
            reachable = max(self._score(self.beams[0].total, n) for n in (length + 1, budget))
            if reachable <= self.found[-1].score:
                self.beams = []


def _best(totals: np.ndarray, count: int) -> list[int]:
    """The places of the highest finite totals, best first, with ties in order."""
    cut = np.partition(totals, -count)[-count] if count < len(totals) else -math.inf
    places = np.flatnonzero((totals >= cut) & (totals > -math.inf))
    return places[np.argsort(-totals[places], kind="stable")][:count].tolist()


def _gains(logits: Tensor, draw: Request) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The log_softmax after and before bias and penalties, and which lines hold a NaN."""
    with isolated(logits.device):
        changed = adjusted(logits, draw, draw.settings)
        best, winners = map(download, changed.max(-1))
        gains, logprobs = download(changed.log_softmax(-1)), download(logits.float().log_softmax(-1))
    gains[~np.isfinite(best)] = -math.inf
    gains[best == math.inf, winners[best == math.inf]] = 0
    return gains, logprobs, np.isnan(best)


def beam_search(
    rows: SteppedRows, request: Request, width: int, length_penalty: float
) -> tuple[list[list[Hypothesis]], list[Fault]]:
    rules = Rules(request, len(rows))
    searches = [Search(row, rules, width, length_penalty) for row in range(len(rows))]
    state, finish = rows.select(np.arange(len(rows))), initial_finish(rules, rows.dead)
    last, faults = feed_prefixes(state, rules, finish == Finish.RUNNING.value)
    for search in searches:
        if finish[search.row] == Finish.LENGTH.value:
            search.keep(search.beams[0], Finish.LENGTH)
        if finish[search.row] != Finish.RUNNING.value or state.dead[search.row]:
            search.beams = []

    while live := [(search.row, beam) for search in searches for beam in search.beams]:
        state = state.select(np.array([beam.parent for _, beam in live], np.int64))
        tokens = np.array([beam.tokens[-1] if beam.tokens else last[row] for row, beam in live], np.int64)
        stepped = state.advance(np.arange(len(live)), tokens, Want.LOGITS)
        assert stepped.logits is not None
        draw = rules.next_draw([row for row, _ in live], [beam.tokens for _, beam in live])
        gains, logprobs, has_nan = _gains(stepped.logits, draw)
        trouble = [*stepped.faults, *(Fault(k, Cause.NAN) for k in np.flatnonzero(has_nan).tolist())]
        failed = {live[fault.row][0]: fault for fault in reversed(trouble)}
        end = 0
        for search in (search for search in searches if search.beams):
            begin, end = end, end + len(search.beams)
            if search.row in failed:
                search.beams, search.found = [], []
                faults.append(failed[search.row]._replace(row=search.row))
                continue
            search.extend(begin, gains[begin:end], logprobs[begin:end])
            if not search.beams and not search.found:
                faults.append(Fault(search.row, Cause.ALL_BANNED))
    return [search.found for search in searches], sorted(faults)
