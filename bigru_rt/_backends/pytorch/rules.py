"""What a request means for a row after the tokens that it has drawn so far."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from ..interface import BIAS, RECENT_TOKENS, SEEN, Finish, History, Ragged, Request
from .histories import counted
from .sampler import settings_by_row


def rows_of(ragged: Ragged | None) -> list[list[int]]:
    return [] if ragged is None else [ragged.row(i).tolist() for i in range(ragged.rows)]


def has_penalties(settings: np.ndarray) -> bool:
    repeats, presence = settings["repetition_penalty"] != 1, settings["presence_penalty"] != 0
    return bool((repeats | presence | (settings["frequency_penalty"] != 0)).any())


class Rules:
    """Its methods take a row's `output`: the tokens that it has drawn under these rules."""

    def __init__(self, request: Request, histories: Sequence[History]) -> None:
        self.request, self.histories = request, histories
        self.settings = settings = settings_by_row(request, len(histories))
        settings["position"] += np.array([history.position for history in histories], np.int64)
        settings["min_new_tokens"] += np.array([history.prompted_at for history in histories], np.int64)
        self.budgets: list[int] = settings["max_new_tokens"].tolist()
        self.eos = set(request.eos)
        self.stops = {tuple(stop) for stop in rows_of(request.stops) if stop}
        self._stop_lengths = {*map(len, self.stops)}
        self._stop_texts = [*map(bytes, rows_of(request.stop_texts))]
        self._bad_words: dict[tuple[int, ...], list[int]] = {}
        for *beginning, last in rows_of(request.bad_words):
            self._bad_words.setdefault(tuple(beginning), []).append(last)
        self._bad_lengths = {*map(len, self._bad_words)}
        self._ngram_sizes: list[int] = settings["no_repeat_ngram_size"].tolist()
        self.constrains = bool(self._bad_words or any(self._ngram_sizes) or request.processor)
        self._quiet: list[int] = (settings["min_new_tokens"] - settings["position"]).tolist()
        self._penalised = has_penalties(settings)
        for row, history in enumerate(histories):
            self._check(row, history)

    def _check(self, row: int, history: History) -> None:
        knows_enough = not history.rule_needs_all and len(history.tokens) >= max(self._bad_lengths, default=0)
        if not history.is_whole and not knows_enough:
            raise ValueError(
                "this state has not kept all of its tokens, which no_repeat_ngram_size, bad_words_ids, "
                "prefix_allowed_tokens_fn or logits_processor needs; give the setting from the first call on"
            )
        if self.first_finish(row) == Finish.RUNNING and not history.unfed:
            raise ValueError("the model has no bos_id, so each row must be fed a token first")

    def first_finish(self, row: int) -> int:
        """RUNNING if the row has anything to draw."""
        return self.histories[row].finish or (
            Finish.RUNNING.value if self.budgets[row] else Finish.LENGTH.value
        )

    def tail(self, row: int) -> list[int]:
        """The last tokens that the row had drawn since its prompt, before these rules."""
        history = self.histories[row]
        drawn = min(history.position - history.prompted_at, RECENT_TOKENS)
        return history.tokens[-drawn:].tolist() if drawn else []

    def next_draw(self, rows: Sequence[int], outputs: Sequence[list[int]], vocab: int) -> Request:
        """The sampler's request for these rows."""
        bias, dense_bias = self.request.bias, self.request.dense_bias
        draw = Request(self.settings.take(rows), bias=bias and bias.select(rows), dense_bias=dense_bias)
        draw.settings["position"] += [*map(len, outputs)]
        if dense_bias is not None and len(dense_bias) > 1:
            draw.dense_bias = dense_bias[list(rows)]
        if self._penalised:
            seen = (
                np.concatenate([self.histories[k].counts, counted(x, "in_output")])
                for k, x in zip(rows, outputs)
            )
            draw.seen = Ragged.of([each[each["token"] < vocab] for each in seen], SEEN)
        if self.eos and any(early := [len(x) < self._quiet[k] for k, x in zip(rows, outputs)]):
            draw.bias = Ragged.of([*map(self._bias, rows, early)], BIAS)
        return draw

    def _bias(self, row: int, bans_eos: bool) -> np.ndarray:
        bias = {} if self.request.bias is None else dict(self.request.bias.row(row).tolist())
        return np.array([*(bias | dict.fromkeys(self.eos if bans_eos else (), -math.inf)).items()], BIAS)

    def constrain(self, scores: np.ndarray, row: int, output: list[int]) -> None:
        """Applies bad words, n-grams and the processor to the row's scores, in place."""
        tokens, size = [*self.histories[row].tokens.tolist(), *output], self._ngram_sizes[row]
        endings = {tuple(tokens[max(len(tokens) - length, 0) :]) for length in self._bad_lengths}
        banned = [token for ending in endings for token in self._bad_words.get(ending, ())]
        if size:
            last = len(tokens) - size + 1
            banned += [tokens[k + size - 1] for k in range(last) if tokens[k : k + size - 1] == tokens[last:]]
        scores[[token for token in banned if token < len(scores)]] = -math.inf
        if self.request.processor:
            scores[:] = self.request.processor(row, np.array(tokens, np.int64), scores.copy())

    def ending(self, row: int, output: list[int]) -> Finish:
        """EOS or STOP if the last token ends the row, else RUNNING."""
        if output[-1] in self.eos:
            return Finish.EOS
        if (self.stops or self._stop_texts) and len(output) > self._quiet[row]:
            recent = self.tail(row) + output[-RECENT_TOKENS:]
            if any(tuple(recent[-length:]) in self.stops for length in self._stop_lengths):
                return Finish.STOP
            if self._stop_texts and self._ends_in_stop_text(row, output):
                return Finish.STOP
        return Finish.RUNNING

    def _ends_in_stop_text(self, row: int, output: list[int]) -> bool:
        spellings, history, tail = self.request.spellings, self.histories[row], self.tail(row)
        assert spellings is not None
        prompt = history.tokens[: len(history.tokens) - len(tail)].tolist()
        spoken = (
            spellings.of(t) for t in prompt if t != self.request.bos_id and 2 * t + 1 < len(spellings.offsets)
        )
        has_begun = not history.is_whole or any(spoken)
        # Back only as far as the longest stop can reach.
        said, missing = tail + output, max(map(len, self._stop_texts))
        first = len(said) - 1
        while first and missing > 0:
            first -= 1
            missing -= len(spellings.of(said[first]))
        has_begun = has_begun or any(spellings.of(said[k]) for k in range(first))
        return spellings.ends_in_stop(said[first:], self._stop_texts, has_begun)
