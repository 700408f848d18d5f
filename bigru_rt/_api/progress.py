"""What one row of a state has read and said. It is bounded by the vocabulary, not by the output."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from typing import NamedTuple

from .._backends.interface import Finish
from .._text import Context
from .requests import LONGEST_STOP

_MOST_RECENT = 128


class Tally(NamedTuple):
    """How often each token occurred. New ones wait in `recent`, so that adding one copies little."""

    earlier: Mapping[int, int] = {}
    recent: tuple[int, ...] = ()

    def counts(self) -> Counter[int]:
        counts = Counter(self.earlier)
        counts.update(self.recent)
        return counts

    def plus(self, tokens: list[int]) -> Tally:
        longer = Tally(self.earlier, (*self.recent, *tokens))
        return longer if len(longer.recent) <= _MOST_RECENT else Tally(longer.counts())


class Progress(NamedTuple):
    pending: tuple[int, ...] = ()  # the last token given or drawn, which the bank has not been fed
    prompt: Tally = Tally()
    output: Tally = Tally()
    position: int = 0  # the number of tokens drawn
    fed_at: int = 0  # the position when it was last fed, from which `min_new_tokens` counts
    tail: tuple[int, ...] = ()  # the last tokens drawn since then
    ended: int = Finish.RUNNING
    context: Context = Context()

    def given(self, tokens: list[int], bos_id: int | None, text: str = "") -> Progress:
        if not tokens:
            return self._replace(context=self.context.plus([], text))
        counted = tokens[1:] if not self.pending and tokens[0] == bos_id else tokens
        prompt, context = self.prompt.plus(counted), self.context.plus(counted, text)
        return Progress((tokens[-1],), prompt, self.output, self.position, self.position, context=context)

    def drew(self, tokens: list[int], finish: int) -> Progress:
        if not tokens:
            return self
        tail = (*self.tail, *tokens[-LONGEST_STOP:])[-LONGEST_STOP:]
        ended = finish if finish in (Finish.EOS, Finish.STOP) else Finish.RUNNING
        position = self.position + len(tokens)
        output, context = (
            self.output.plus(tokens),
            self.context.plus(tokens[: -1 if finish == Finish.EOS else None]),
        )
        return Progress(tail[-1:], self.prompt, output, position, self.fed_at, tail, ended, context)

    def seen(self, vocabulary: int) -> list[tuple[int, int, int]]:
        prompt, output = self.prompt.counts(), self.output.counts()
        return [(t, prompt[t], output[t]) for t in prompt.keys() | output.keys() if t < vocabulary]
