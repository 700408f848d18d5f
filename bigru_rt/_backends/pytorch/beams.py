"""Beam search, by the rules in `interface.Session.beam_search`. All rows' beams step as one batch."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..interface import Cause, Fault, Finish, Hypothesis, Request
from .rules import Rules
from .sampler import adjusted
from .stepper import Stepper, Want
from .tensors import download, isolated


class Beam(NamedTuple):
    parent: int  # its state's place in the last step's batch
    tokens: list[int]
    logprobs: list[float]
    total: float


class BeamSearch:
    """One row's beams and hypotheses."""

    def __init__(self, row: int, rules: Rules) -> None:
        assert rules.request.search is not None
        self.row, self._rules = row, rules
        self._width, self._length_penalty, self._early_stopping = rules.request.search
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
        for rank, place in enumerate(_best_first(totals, 2 * self._width)):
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
        elif self.beams and self._is_settled(length, budget):
            self.beams = []

    def _is_settled(self, length: int, budget: int) -> bool:
        if len(self.found) < self._width:
            return False
        if self._early_stopping is True:
            return True
        lengths = (length,) if self._early_stopping is False else (length + 1, budget)
        return max(self._score(self.beams[0].total, n) for n in lengths) <= self.found[-1].score


def _best_first(totals: np.ndarray, count: int) -> Iterator[int]:
    """The places of the finite totals, with ties in order. It sorts `count` of them, and more if need be."""
    done = 0
    while done < len(totals):
        cut = np.partition(totals, -count)[-count] if count < len(totals) else -math.inf
        places = np.flatnonzero((totals >= cut) & (totals > -math.inf))
        yield from places[np.argsort(-totals[places], kind="stable")][done:count].tolist()
        done, count = count, 4 * count


def _gains(logits: Tensor, draw: Request) -> tuple[np.ndarray, np.ndarray]:
    """The log_softmax after and before bias and penalties. A line whose best is not finite stays as it is."""
    with isolated(logits.device):
        changed = adjusted(logits, draw, draw.settings)
        gains = changed.log_softmax(-1).where(changed.amax(-1, keepdim=True).isfinite(), changed)
        return download(gains), download(logits.float().log_softmax(-1))


def beam_search(roots: Stepper, rules: Rules) -> tuple[list[list[Hypothesis]], list[Fault]]:
    """The roots have been fed all but their last token, and are left as they are."""
    searches = [BeamSearch(row, rules) for row in range(len(roots))]
    stepper, faults = roots, []
    for search in searches:
        if roots.dead[search.row]:
            search.beams = []
        elif rules.first_finish(search.row) != Finish.RUNNING:
            search.keep(search.beams.pop(), Finish.LENGTH)

    while live := [(search.row, beam) for search in searches for beam in search.beams]:
        stepper = stepper.select(np.array([beam.parent for _, beam in live], np.int64))
        tokens = [beam.tokens[-1] if beam.tokens else rules.histories[row].tokens[-1] for row, beam in live]
        stepped = stepper.advance(np.arange(len(live)), np.array(tokens, np.int64), Want.LOGITS)
        assert stepped.logits is not None
        draw = rules.next_draw([row for row, _ in live], [beam.tokens for _, beam in live], roots.vocab)
        gains, logprobs = _gains(stepped.logits, draw)
        failed = {live[fault.row][0]: fault for fault in reversed(stepped.faults)}
        for line, (row, beam) in zip(gains, live):
            if rules.constrains and row not in failed:
                rules.constrain(line, row, beam.tokens)
            if math.isnan(line[best := line.argmax()]):
                failed.setdefault(row, Fault(row, Cause.NAN))
            elif line[best] == math.inf:  # it is certain
                line[:], line[best] = -math.inf, 0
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
        if rules.request.on_step:
            rules.request.on_step()
    return [search.found for search in searches], faults
