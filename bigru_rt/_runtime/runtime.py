"""A compiled decoder."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any, Unpack

import numpy as np

from .._backends.interface import Batch, Ragged
from .._checks import count
from . import decoding
from .arrays import device_of, id_rows, like, require_rows
from .compiled import Compiled
from .limits import check_limit
from .requests import SEARCH_DEFAULTS, parse_call, parse_stream, read_prompted, set_search
from .results import Generation
from .settings import Decoding
from .state import Snapshot, State, restored

_NO_SEARCH = tuple(SEARCH_DEFAULTS.values())


class Runtime(Compiled):
    """A decoder, from `compile`, `accelerate` or `load`."""

    def generate(
        self,
        *inputs: Any,
        prompt: Any = None,
        num_samples: int = 1,
        num_beams: int = 1,
        length_penalty: float = 1.0,
        n_best: int = 1,
        early_stopping: bool | str = "never",
        **settings: Unpack[Decoding],
    ) -> Generation:
        """Decodes each row: greedily, unless given a temperature, a filter or beams."""
        model, search = self._model, (num_samples, num_beams, length_penalty, n_best, early_stopping)
        is_search = search != _NO_SEARCH or bool in map(type, search)  # True equals 1, but is no count
        if prompt is None and not is_search and (result := decoding.generate_ids(model, inputs, settings)):
            return result
        call = parse_call(model, inputs, prompt, settings)
        if is_search:
            set_search(model, call, *search)
        return decoding.generate(model, call)

    def warm_up(self, *inputs: Any, prompt: Any = None, **settings: Unpack[Decoding]) -> None:
        """Runs this request once. On a GPU it also captures the graphs for any with fewer or shorter rows."""
        model = self._model
        call = parse_call(model, inputs, prompt, {**settings, "seed": 0}, "warm_up")
        decoding.generate(model, call)
        model.engine.warm_up(call.batch, call.request)

    def stream(self, *inputs: Any, prompt: Any = None, **settings: Unpack[Decoding]) -> Iterator[Any]:
        """The tokens of `generate`, as int64 [rows] for each step, with `pad_id` for rows that have ended."""
        model = self._model
        call = parse_stream(model, inputs, prompt, settings, "stream")
        steps = decoding.decoded_steps(model, call.batch, call.request)
        return (like(step.tokens[:, 0], call.device) for step in steps)

    def stream_text(
        self, *inputs: Any, prompt: Any = None, **settings: Unpack[Decoding]
    ) -> Iterator[list[str]]:
        """The text of `generate`, as each row's new characters for each step."""
        model = self._model
        tokenizer = model.tokenizer_for("stream_text()")
        call = parse_stream(model, inputs, prompt, settings, "stream_text")
        steps, texts = (
            decoding.decoded_steps(model, call.batch, call.request),
            decoding.TextPieces(tokenizer, call),
        )

        def pieces() -> Iterator[list[str]]:
            yield from map(texts.add, steps)
            if rest := texts.rest():
                yield rest

        return pieces()

    def prefill(self, *inputs: Any, rows: int | None = None, seed: Any = None) -> State:
        """Runs the start and feeds nothing. `rows` is for a model without inputs, and `seed` for noise."""
        model = self._model
        batch, device = model.read(inputs)
        if rows is not None:
            if inputs:
                raise ValueError("rows is for a model without inputs; use fork() to repeat rows")
            rows = count("rows", rows, least=0)
            check_limit(model.limits, "max_rows", rows, "rows")
            batch = Batch.without_inputs(rows)
        session = model.engine.prefill(model.seeded(batch.copy(), seed))
        return State(model, Snapshot(session, device, is_unsized=not inputs and rows is None))

    def restore(self, path: str | os.PathLike[str]) -> State:
        """A state that `State.save` wrote, for this model."""
        return restored(self._model, path)

    def score(self, *inputs: Any, targets: Any, prompt: Any = None, seed: Any = None) -> Any:
        """Each target's log-probability after those before it: float32 [rows, longest], 0 past the end."""
        model, bos_id = self._model, self._model.signature.bos_id
        batch, device, prompts, contexts = read_prompted(model, inputs, prompt)
        ids = model.encoded(targets, "targets", after=contexts)
        wanted = id_rows(ids, "targets", model.signature.vocabulary, model.limits)
        if not inputs and len(batch) == 1:
            batch = Batch.without_inputs(wanted.rows)
        require_rows(wanted, len(batch), "targets")
        logprobs = np.zeros((len(batch), np.diff(wanted.offsets).max(initial=0)), np.float32)
        for rows, chunk in model.seeded(batch, seed).chunks(model.engine.chunk_rows):
            session = model.engine.prefill(chunk)
            if bos_id is not None:
                session.append(Ragged.of([[bos_id]]), "bos_id")
            if prompts is not None:
                session.append(prompts.select(rows), "prompt")
                session.feed(spared=1)
            fed = Ragged.of([wanted.row(row)[:-1] for row in rows])
            session.append(fed, "targets")
            for row, line in zip(rows, session.score(wanted.select(rows))):
                if np.isnan(line).any():
                    raise ValueError(f"the logits of row {row} hold NaN")
                logprobs[row, : len(line)] = line
        return like(logprobs, device or device_of([targets]))
