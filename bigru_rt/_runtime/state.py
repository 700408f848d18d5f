"""Decoding that can stop and go on."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any, NamedTuple, NoReturn, Unpack

import numpy as np

from .._backends.interface import Batch, Column, Finish, Ragged
from .._fallback import FallbackSession
from .._files import container, state_file
from .._locks import ProcessLock
from .._plan.ops import require
from .._plan.ops.noise import KEY_SHAPE
from .._text import Context, texts_in
from .arrays import as_array, as_ids, device_of, id_rows, like, require_rows
from .limits import check_limit
from .model import CompiledModel
from .requests import parse_request
from .results import Generation
from .settings import Decoding


class Snapshot(NamedTuple):
    """All of a state. Calls work on forks and then replace it, so not even Ctrl-C leaves it half changed."""

    session: FallbackSession  # each row's last token waits, because drawing the next takes its scores
    device: Any  # where results go; None for NumPy
    ahead: FallbackSession | None = None  # the session after that token, if it is known
    after_space: frozenset[int] = frozenset()  # the rows whose text, as it was typed, ends in a space
    is_unsized: bool = False  # without inputs, and not used yet: the first tokens decide the rows


class State:
    """The hidden state of a batch, from `Runtime.prefill`. A call that raises leaves it as it was."""

    def __init__(self, model: CompiledModel, now: Snapshot) -> None:
        self._model, self._now = model, now
        self._lock = ProcessLock()

    def __len__(self) -> int:
        return len(self._now.session)

    def _selected(self, now: Snapshot, rows: np.ndarray) -> Snapshot:
        check_limit(self._model.limits, "max_rows", len(rows), "the number of rows")
        session = now.session.fork(rows)
        session.batch.numbers = None
        after_space = frozenset(np.flatnonzero(np.isin(rows, [*now.after_space])).tolist())
        return Snapshot(session, now.device, None, after_space)

    def _sized(self, rows: int) -> Snapshot:
        now = self._now
        return self._selected(now, np.zeros(rows, np.int64)) if now.is_unsized and rows != 1 else now

    def _contexts(self, now: Snapshot) -> list[Context]:
        """What each row's text goes on from."""
        if self._model.tokenizer is None:
            return []
        contexts = []
        for row, history in enumerate(now.session.histories()):
            tokens = history.tokens[:-1] if history.finish == Finish.EOS else history.tokens
            if history.is_whole and tokens[:1].tolist() == [self._model.signature.bos_id]:
                tokens = tokens[1:]
            contexts.append(Context(Context().plus(tokens).tokens, row in now.after_space))
        return contexts

    def step(self, token: Any) -> Any:
        """Feeds one token to each row, and returns what the model's step returns: [rows, vocab]."""
        given, device = as_array(token, "token"), device_of([token])
        with self._lock():
            now = self._sized(len(given) if given.ndim else 1)
            rows = len(now.session)
            if given.shape not in ((rows,), (rows, 1), ()):
                raise ValueError(f"token must have shape [{rows}], one id a row, not {list(given.shape)}")
            tokens = as_ids(given if given.ndim == 1 else np.resize(given, rows), "token")
            session = (now.session if now.ahead is None else now.ahead).fork()
            if now.ahead is None:
                session.feed()
            session.append(Ragged(tokens, np.arange(rows + 1)), "token")
            ahead = session.fork()
            scores = ahead.scores()
            self._now = Snapshot(session, now.device or device, ahead)
        return like(scores, device or now.device)

    def feed(self, tokens: Any) -> None:
        """Feeds each row its tokens, as that many calls of `step` would. Rows may differ in length."""
        model, texts = self._model, texts_in(tokens)
        with self._lock():
            ids = model.encoded(tokens, "tokens", after=self._contexts(self._now) if texts else ())
            ragged = id_rows(ids, "tokens", limits=model.limits)
            now = self._sized(ragged.rows)
            require_rows(ragged, len(now.session), "tokens")
            session = now.session.fork()
            session.append(ragged, "tokens")
            session.feed(spared=1)
            ahead = session.fork()
            ahead.feed()  # so that a bad id raises now
            after_space = {row for row in now.after_space if not len(ragged.row(row))}
            if texts:
                after_space |= {row for row in range(len(session)) if texts[row % len(texts)][-1:].isspace()}
            self._now = Snapshot(session, now.device or device_of([tokens]), ahead, frozenset(after_space))

    def generate(self, **settings: Unpack[Decoding]) -> Generation:
        """Goes on from here, with the settings of `Runtime.generate`. An ended row waits until it is fed."""
        with self._lock():
            now = self._now
            session = now.session.fork()
            session.begin(parse_request(self._model, settings, len(session), "State.generate"))
            decoded, contexts = session.decode(), self._contexts(now)
            after_space = frozenset(row for row in now.after_space if not decoded.lengths[row])
            self._now = Snapshot(session, now.device, None, after_space)
        return Generation(decoded, now.device, self._model.tokenizer)._after(contexts, goes_on=True)

    def fork(self, rows: Sequence[int] | None = None) -> State:
        """An independent copy, of all rows or of the listed ones, which may repeat."""
        now = self._now
        if rows is None:
            return State(self._model, now)
        chosen, size = as_array(rows, "rows"), len(now.session)
        check_limit(self._model.limits, "max_rows", chosen.size, "the number of rows")
        are_numbers = chosen.dtype.kind in "iu" and ((chosen >= 0) & (chosen < size)).all()
        if chosen.ndim != 1 or (chosen.size and not are_numbers):
            raise ValueError(f"rows must be a list of row numbers below {size}")
        return State(self._model, self._selected(now, chosen.astype(np.int64)))

    def __deepcopy__(self, memo: Any) -> State:
        return self.fork()

    __copy__ = fork

    def __reduce__(self) -> NoReturn:
        raise TypeError("a State cannot be pickled; use state.save() and runtime.restore()")

    def save(self, path: str | os.PathLike[str]) -> None:
        """Writes the state for `Runtime.restore`, atomically."""
        model, now = self._model, self._now
        session = now.session.fork()
        session.feed(spared=1)
        saved = state_file.SavedState(
            session.batch.columns,
            session.histories(),
            session.slots(),
            now.after_space,
            now.device is not None,
        )
        state_file.save(path, saved, model.signature, model.fingerprint)


def _batch_of(model: CompiledModel, columns: Sequence[Column]) -> Batch:
    """A file has the rows first, and so has a list."""
    specs = model.signature.inputs
    batch, _ = model.read(
        [list(column) if spec.batch_axis else column for column, spec in zip(columns, specs)]
    )
    return batch


def restored(model: CompiledModel, path: str | os.PathLike[str]) -> State:
    saved = state_file.load(path, model.signature, model.fingerprint)
    with container.malformed(os.fspath(path), "cannot be restored"):
        rows = len(saved.histories)
        batch = _batch_of(model, saved.columns) if model.signature.inputs else Batch.without_inputs(rows)
        require(len(batch) == rows, "the inputs have another number of rows")
        if keys := saved.columns[len(model.signature.inputs) :]:
            batch.columns = [*batch.columns, np.reshape(keys[0], (rows, *KEY_SHAPE))]
        session = model.engine.prefill(batch, saved.histories, saved.slots)
        session.feed(spared=1)
    torch = sys.modules.get("torch") if saved.gives_torch else None
    return State(model, Snapshot(session, torch and torch.device("cpu"), None, saved.after_space))
