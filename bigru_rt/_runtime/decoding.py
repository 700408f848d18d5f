"""Runs a call on the model's engine: at once, with samples or beams, or a step at a time."""

from __future__ import annotations

import sys
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from .._backends.interface import Batch, Decoded, Finish, Hypothesis, Request
from .._backends.native import NativeEngine
from .._exit import pause_if_exiting
from .._text import Context, TextStream, Tokenizer
from .arrays import CPU
from .model import CompiledModel
from .requests import Call
from .results import Generation
from .settings import draw_seed


def generate(model: CompiledModel, call: Call) -> Generation:
    if call.request.search is not None:
        return ranked_generation(model, call, _search(model, call, call.request.search.beams))
    decoded = model.engine.generate(call.batch, call.request) if call.samples == 1 else _sample(model, call)
    return generation(model, call, decoded)


def generate_ids(model: CompiledModel, inputs: Sequence[Any], settings: Any) -> Generation | None:
    """The commonest call, which the native engine reads by itself. None for any that it leaves to us."""
    placement = model.engine.placement
    if placement is None or type(placement.engine) is not NativeEngine or placement.resident:
        return None
    if not model.reader.takes_ids or len(inputs) != 1:
        return None
    ids, device = inputs[0], None
    if type(ids) is not np.ndarray:
        pause_if_exiting()
        try:
            ids, device = sys.modules["torch"].Tensor.numpy(ids), CPU
        except (KeyError, TypeError, RuntimeError):  # it is not simply a tensor on the CPU
            return None
    fields = placement.engine.generate_ids(ids, settings, model.signature, model.limits, draw_seed)
    return None if fields is None else Generation(tuple.__new__(Decoded, fields), device, model.tokenizer)


def generation(
    model: CompiledModel, call: Call, decoded: Decoded, scores: np.ndarray | None = None
) -> Generation:
    result = Generation(decoded, call.device, model.tokenizer, scores)
    return result._after(call.contexts) if call.contexts else result


def ranked_generation(model: CompiledModel, call: Call, ranked: Sequence[list[Hypothesis]]) -> Generation:
    """`n_best` results for each source. Where a search found fewer, the rest are empty and score -inf."""
    best = call.best
    chosen = {row * best + k: each for row, found in enumerate(ranked) for k, each in enumerate(found[:best])}
    longest = max((len(each.tokens) for each in chosen.values()), default=0)
    decoded = Decoded.blank(len(ranked) * best, longest, call.request)
    scores = np.full(len(decoded.lengths), -np.inf, np.float32)
    for place, (tokens, logprobs, score, finish) in chosen.items():
        decoded.tokens[place, : len(tokens)] = tokens
        decoded.lengths[place], decoded.finish[place], scores[place] = len(tokens), finish.value, score
        if decoded.logprobs is not None:
            decoded.logprobs[place, : len(tokens)] = logprobs
    return generation(model, call, decoded, scores)


def _search(model: CompiledModel, call: Call, beams: int) -> list[list[Hypothesis]]:
    ranked = []
    for rows, chunk in call.batch.chunks(max(model.engine.chunk_rows // beams, 1)):
        session = model.engine.prefill(chunk)
        session.begin(call.request.select(rows))
        ranked += session.beam_search()
    return ranked


def _sample(model: CompiledModel, call: Call) -> Decoded:
    """Encodes each source once, and decodes it several times."""
    pieces, samples, at_once = [], call.samples, model.engine.chunk_rows
    for rows, chunk in call.batch.chunks(max(at_once // samples, 1)):
        sources, end = model.engine.prefill(chunk), (rows[-1] + 1) * samples
        for first in range(rows[0] * samples, end, at_once):
            results = np.arange(first, min(first + at_once, end))
            session = sources.fork(results // samples - rows[0])
            session.begin(call.samples_request(results))
            pieces.append((results, session.decode()))
    return Decoded.joined(len(call.batch) * samples, pieces, call.request)


def decoded_steps(model: CompiledModel, batch: Batch, request: Request) -> Iterator[Decoded]:
    """Each holds one token for every row that is still running. It is drawn when it is asked for."""
    session = model.engine.prefill(batch)
    session.begin(request)

    def steps() -> Iterator[Decoded]:
        while (decoded := session.decode(1)).tokens.size:
            yield decoded

    return steps()


class TextPieces:
    """Each row's new characters, step by step."""

    def __init__(self, tokenizer: Tokenizer, call: Call) -> None:
        contexts = call.contexts or [Context()]
        self._texts = [TextStream(tokenizer, contexts[k % len(contexts)]) for k in range(len(call.batch))]

    def add(self, step: Decoded) -> list[str]:
        is_text = (step.lengths > 0) & (step.finish != Finish.EOS.value)
        drawn = zip(self._texts, step.tokens[:, 0].tolist(), is_text)
        return [text.add(token) if counts else "" for text, token, counts in drawn]

    def rest(self) -> list[str] | None:
        """What was held back at the end, if anything was."""
        pieces = [text.flush() for text in self._texts]
        return pieces if any(pieces) else None
