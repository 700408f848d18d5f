"""A session in Python, over any stepper: a plan in PyTorch, or the user's own code."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence

import numpy as np

from ..interface import ENDLESS, Decoded, Fault, History, Hypothesis, Ragged, Request, Session, Slots
from .beams import beam_search
from .decoding import Decoding
from .histories import after_output, after_prompt
from .rules import Rules
from .sampler import Sampler, logprobs_of, sample
from .stepper import Stepped, Stepper, Want
from .tensors import download


class SteppedSession(Session):
    def __init__(
        self,
        stepper: Stepper,
        keep_tokens: bool,
        sampler: Sampler = sample,
        decoding: Callable[..., Decoding] = Decoding,
    ) -> None:
        self._stepper, self._keep_tokens = stepper, keep_tokens
        self._sampler, self._new_decoding = sampler, decoding
        self._histories = [History()] * len(stepper)
        self._decoding: Decoding | None = None

    def __len__(self) -> int:
        return len(self._histories)

    def append(self, tokens: Ragged, bos_id: int | None = None) -> None:
        self._histories = [
            after_prompt(history, tokens.row(row), bos_id, self._keep_tokens)
            for row, history in enumerate(self._histories)
        ]

    def _steps(
        self, spared: Sequence[int], want: Want, faults: list[Fault]
    ) -> Iterator[tuple[np.ndarray, int, Stepped]]:
        """Feeds each row all but its last `spared` tokens. Yields each step's rows, number and results."""
        queues = [
            h.tokens[len(h.tokens) - h.unfed :][: max(h.unfed - n, 0)]
            for h, n in zip(self._histories, spared)
        ]
        lengths = np.array([*map(len, queues)])
        for t in range(lengths.max()):
            if len(rows := np.flatnonzero((lengths > t) & ~self._stepper.dead)):
                stepped = self._stepper.advance(rows, np.array([queues[row][t] for row in rows]), want)
                self._stepper.note(stepped.faults, faults)
                yield rows, t, stepped
        if lengths.any():
            self._histories = [
                h._replace(unfed=h.unfed - len(fed)) for h, fed in zip(self._histories, queues)
            ]

    def _feed(self, spared: Sequence[int], on_feed: Callable[[], None] | None = None) -> list[Fault]:
        faults: list[Fault] = []
        for _ in self._steps(spared, Want.NOTHING, faults):
            if on_feed:
                on_feed()
        return sorted(faults)

    def feed(self, spared: int = 0) -> list[Fault]:
        return self._feed([spared] * len(self))

    def scores(self) -> tuple[np.ndarray, list[Fault]]:
        faults, scores = self.feed(spared=1), np.zeros((len(self), self._stepper.vocab), np.float32)
        for rows, _, stepped in self._steps([0] * len(self), Want.SCORES, faults):
            assert stepped.scores is not None
            scores[rows] = download(stepped.scores)
        return scores, sorted(faults)

    def score(self, targets: Ragged) -> tuple[np.ndarray, list[Fault]]:
        faults, logprobs = (
            self._feed(np.diff(targets.offsets).tolist()),
            np.zeros(len(targets.data), np.float32),
        )
        for rows, t, stepped in self._steps([0] * len(self), Want.LOGITS, faults):
            assert stepped.logits is not None
            places = targets.offsets[rows] + t
            logprobs[places] = logprobs_of(stepped.logits, targets.data[places])
        return logprobs, sorted(faults)

    def begin(self, request: Request) -> None:
        settings = np.broadcast_to(request.settings, len(self))
        budgets, ngram_sizes = settings["max_new_tokens"].tolist(), settings["no_repeat_ngram_size"].tolist()
        bos_id, histories = request.bos_id, []
        for row, history in enumerate(self._histories):
            history = history._replace(rule_needs_all=bool(ngram_sizes[row] or request.processor))
            if budgets[row] and bos_id is not None and not len(history.tokens):
                history = after_prompt(history, np.array([bos_id]), bos_id, self._keep_tokens)
            if budgets[row] and request.prompt is not None:
                history = after_prompt(history, request.prompt.row(row), bos_id, self._keep_tokens)
            histories.append(history)
        self._histories = histories
        self._decoding = self._new_decoding(self._stepper, Rules(request, histories), self._sampler)

    def _feed_prompts(self, decoding: Decoding) -> list[Fault]:
        if all(history.unfed <= 1 for history in self._histories):
            return []
        spared = [1 if is_running else ENDLESS for is_running in decoding.running()]
        return self._feed(spared, decoding.rules.request.on_feed)

    def decode(self, steps: int = ENDLESS) -> Decoded:
        assert self._decoding is not None
        faults = self._feed_prompts(self._decoding) if steps else []
        decoded = self._decoding.run(steps, faults)
        drawn = zip(
            self._histories, decoded.tokens.tolist(), decoded.lengths.tolist(), decoded.finish.tolist()
        )
        self._histories = [after_output(h, row[:n], finish, self._keep_tokens) for h, row, n, finish in drawn]
        return decoded

    def beam_search(self) -> tuple[list[list[Hypothesis]], list[Fault]]:
        assert self._decoding is not None
        faults = self._feed_prompts(self._decoding)
        found, failures = beam_search(self._stepper, self._decoding.rules)
        self._stepper.note(failures, faults)
        return found, sorted(faults)

    def fork(self, rows: np.ndarray | None = None) -> SteppedSession:
        rows = np.arange(len(self)) if rows is None else rows
        copy = SteppedSession(
            self._stepper.select(rows), self._keep_tokens, self._sampler, self._new_decoding
        )
        copy._histories = [self._histories[row] for row in rows]
        return copy

    def histories(self) -> list[History]:
        return self._histories

    def slots(self) -> list[Slots]:
        return self._stepper.read_slots()

    def restore(self, histories: Sequence[History], slots: Sequence[Slots]) -> None:
        self._stepper.write_slots(slots)
        self._histories = list(histories)
