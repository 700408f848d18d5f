"""Decoding that can stop and go on."""

from __future__ import annotations

import os
import threading
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Unpack

import numpy as np

from .._backends.interface import SEEN, Finish, Ragged
from .._files import state_file
from .._text import texts_in
from .arrays import as_array, as_ids, count_rows, device_of, id_rows, like, require_rows
from .bank import Bank
from .limits import check_limit
from .progress import Progress
from .requests import Decoding, ask, for_rows
from .results import Generation


class Snapshot(NamedTuple):
    """All of a state. It is replaced in one assignment, so not even Ctrl-C leaves it half changed."""

    bank: Bank  # one token behind, because drawing the next token takes the scores of the last
    rows: list[Progress]
    device: Any  # where results go; None for NumPy
    ahead: Bank | None = None  # the bank after that token, if it is known
    is_unsized: bool = False  # without inputs, and not used yet: the first tokens decide the rows

    def select(self, chosen: np.ndarray) -> Snapshot:
        check_limit(self.bank.core.limits, "max_rows", len(chosen), "the number of rows")
        bank = self.bank.select(chosen)
        bank.inputs.numbers = range(len(chosen))
        return Snapshot(bank, [self.rows[k] for k in chosen.tolist()], self.device)

    def sized(self, rows: int) -> Snapshot:
        return self.select(np.zeros(rows, np.int64)) if self.is_unsized and rows != 1 else self


class State:
    """The hidden state of a batch, from `Runtime.prefill`. A call that raises leaves it as it was."""

    def __init__(self, now: Snapshot) -> None:
        self._now = now
        self._locks: dict[int, threading.Lock] = {}

    def _lock(self) -> threading.Lock:
        # One for each process: a forked child does not have the thread that holds its parent's.
        return self._locks.setdefault(os.getpid(), threading.Lock())

    def __len__(self) -> int:
        return len(self._now.rows)

    def step(self, token: Any) -> Any:
        """Feeds one token to each row, and returns what the model's step returns: [rows, vocab]."""
        given, device = as_array(token, "token"), device_of([token])
        with self._lock():
            now = self._now.sized(len(given) if given.ndim else 1)
            rows, bos_id = len(now.rows), now.bank.core.signature.bos_id
            if given.shape not in ((rows,), (rows, 1), ()):
                raise ValueError(f"token must have shape [{rows}], one id a row, not {list(given.shape)}")
            tokens = as_ids(given if given.ndim == 1 else np.resize(given, rows), "token")
            before = now.ahead
            if before is None:
                before = now.bank.feed(Ragged.of([row.pending for row in now.rows]), "the last token drawn")
            after, scores = before.step(tokens)
            progress = [row.given([each], bos_id) for row, each in zip(now.rows, tokens.tolist())]
            self._now = Snapshot(before, progress, now.device or device, after)
        return like(scores, device or now.device)

    def feed(self, tokens: Any) -> None:
        """Feeds each row its tokens, as that many calls of `step` would. Rows may differ in length."""
        core = self._now.bank.core
        texts = texts_in(tokens) or [""]
        with self._lock():
            ids = core.encoded(tokens, "tokens", after=[row.context for row in self._now.rows])
            ragged = id_rows(ids, "tokens", limits=core.limits)
            now = self._now.sized(count_rows(ragged))
            require_rows(ragged, len(now.rows), "tokens")
            new = [ragged.row(k).tolist() for k in range(len(now.rows))]
            queues = [[*row.pending, *more] for row, more in zip(now.rows, new)]
            before = now.bank.feed(Ragged.of([queue[:-1] for queue in queues]))
            after = before.feed(Ragged.of([queue[-1:] for queue in queues]))  # so that a bad id raises now
            progress = [
                row.given(new[k], core.signature.bos_id, texts[k % len(texts)])
                for k, row in enumerate(now.rows)
            ]
            self._now = Snapshot(before, progress, now.device or device_of([tokens]), after)

    def generate(self, **settings: Unpack[Decoding]) -> Generation:
        """Goes on from here, with the settings of `Runtime.generate`. An ended row waits until it is fed."""
        with self._lock():
            now = self._now
            core, rows, signature = now.bank.core, now.rows, now.bank.core.signature
            asked = ask(core, settings, len(rows), "State.generate")
            if signature.bos_id is None and not all(row.pending for row in rows):
                raise ValueError("the model has no bos_id, so each row must be fed a token first")
            request = for_rows(asked.request, np.arange(len(rows)))
            request.prefix = Ragged.of([row.pending or [signature.bos_id] for row in rows])
            ended = np.array([row.ended for row in rows], np.uint8)
            request.settings["position"] = [row.position for row in rows]
            request.settings["min_new_tokens"] += np.array([row.fed_at for row in rows], np.int64)
            request.settings["max_new_tokens"][ended != Finish.RUNNING.value] = 0
            if asked.table.penalises:
                request.seen = Ragged.of([row.seen(signature.vocabulary) for row in rows], SEEN)
            if request.stops is not None:
                request.tail = Ragged.of([row.tail for row in rows])
            bank, decoded = now.bank.decode(request)
            drawn = zip(rows, decoded.tokens, decoded.lengths.tolist(), decoded.finish.tolist())
            progress = [row.drew(tokens[:length].tolist(), finish) for row, tokens, length, finish in drawn]
            decoded = decoded._replace(finish=np.where(ended != Finish.RUNNING.value, ended, decoded.finish))
            self._now = Snapshot(bank, progress, now.device)
        return Generation(decoded, now.device, core.tokenizer)._after([row.context for row in rows], True)

    def fork(self, rows: Sequence[int] | None = None) -> State:
        """An independent copy, of all rows or of the listed ones, which may repeat."""
        now = self._now
        if rows is None:
            return State(now)
        chosen = as_array(rows, "rows")
        check_limit(now.bank.core.limits, "max_rows", chosen.size, "the number of rows")
        are_numbers = chosen.dtype.kind in "iu" and ((chosen >= 0) & (chosen < len(now.rows))).all()
        if chosen.ndim != 1 or (chosen.size and not are_numbers):
            raise ValueError(f"rows must be a list of row numbers below {len(now.rows)}")
        return State(now.select(chosen.astype(np.int64)))

    def __deepcopy__(self, memo: Any) -> State:
        return self.fork()

    __copy__ = fork

    def __reduce__(self) -> NoReturn:
        raise TypeError("a State cannot be pickled; use state.save() and runtime.restore()")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the state for `Runtime.restore`, atomically."""
        now = self._now
        state_file.save(path, now.bank, now.rows, now.device is not None)
