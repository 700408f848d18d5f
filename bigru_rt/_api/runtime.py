"""A compiled decoder."""

from __future__ import annotations

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, Unpack

import numpy as np

from .._backends.interface import Decoded, Finish, Ragged, Request
from .._files import state_file
from .._text import Context, TextStream, contexts_after
from . import streaming
from .arrays import count_rows, device_of, id_rows, like, require_rows
from .bank import Bank
from .compiled import Compiled
from .core import Core
from .inputs import Inputs, without_inputs
from .limits import check_limit
from .progress import Progress
from .requests import Asked, Decoding, ask, for_rows
from .results import Generation, from_hypotheses, merged
from .settings import count, finite, seen_tokens
from .state import Snapshot, State

_REPLAY_CHUNK = 64
_ONE = 1  # compared by identity, which spares plain requests the checks


def _with_prompt(core: Core, values: Sequence[Any], prompt: Any) -> tuple[Inputs, Ragged, Ragged | None]:
    """The inputs, all that is fed before the first new token, and the prompt alone."""
    inputs = core.inputs(values)
    if prompt is None:
        if core.bos is None:
            raise ValueError("the model has no bos_id, so it needs a prompt")
        return inputs, core.bos, None
    ids = id_rows(core.encoded(prompt, "prompt"), "prompt", limits=core.limits)
    lengths = np.diff(ids.offsets)
    if not values:
        inputs = without_inputs(len(lengths), device_of([prompt]))
    require_rows(ids, len(inputs), "prompt")
    if core.bos is not None:
        data = np.insert(ids.data, ids.offsets[:-1], core.bos.data[0])
        return inputs, Ragged(data, ids.offsets + np.arange(len(ids.offsets))), ids
    if not lengths.all():
        raise ValueError(f"row {lengths.argmin()} of prompt is empty, and the model has no bos_id")
    return inputs, ids, ids


def _contexts(core: Core, prompt: Any, prefix: Ragged | None) -> list[Context]:
    """What the text after each row of the prompt goes on from."""
    if prompt is None or prefix is None or core.tokenizer is None:
        return []
    rows = [prefix.row(k)[core.bos is not None :] for k in range(count_rows(prefix))]
    return contexts_after([Context()] * len(rows), rows, prompt)


def _prepared(
    core: Core, values: Sequence[Any], prompt: Any, settings: Any, function: str
) -> tuple[Inputs, Asked]:
    inputs, prefix, ids = _with_prompt(core, values, prompt)
    asked = ask(core, settings, len(inputs), function)
    asked.request.prefix = prefix
    if ids is not None and asked.table.penalises:
        asked.request.seen = seen_tokens(ids, "in_prompt", core.signature.vocabulary)
    return inputs, asked


def _chunk_rows(core: Core, copies: int = 1) -> int:
    return max((core.placement.chunk_rows if core.placement else _REPLAY_CHUNK) // copies, 1)


def _decode_chunk(core: Core, inputs: Inputs, request: Request) -> Decoded:
    if not core.is_native(inputs):
        return Bank.start(core, inputs).decode(request)[1]
    batch = inputs.batch()
    decoded = core.run(lambda placement: placement.engine.generate(batch, request))
    if not decoded.faults:
        return decoded
    # A bank runs the start and the steps apart, so it can tell whose fault it is.
    lost = np.unique([fault.row for fault in decoded.faults])
    again = Bank.start(core, inputs.select(lost)).decode(for_rows(request, lost))[1]
    return merged(len(inputs), [(np.arange(len(inputs)), decoded), (lost, again)], request)


def decode(core: Core, inputs: Inputs, request: Request) -> Decoded:
    most = core.placement.chunk_rows if core.placement else _REPLAY_CHUNK
    if inputs.is_one_chunk(most):
        return _decode_chunk(core, inputs, request)
    pieces = [
        (rows, _decode_chunk(core, chunk, for_rows(request, rows))) for rows, chunk in inputs.chunks(most)
    ]
    return merged(len(inputs), pieces, request)


def _samples(core: Core, inputs: Inputs, request: Request, samples: int) -> Decoded:
    """Encodes each source once, and decodes it several times."""
    pieces = []
    for rows, chunk in inputs.chunks(_chunk_rows(core, samples)):
        bank, every = Bank.start(core, chunk), np.arange(rows[0] * samples, (rows[-1] + 1) * samples)
        for places in np.array_split(every, -(-len(every) // _chunk_rows(core))):
            own = for_rows(replace(request, streams_count_up=False), places // samples)
            own.settings["stream"] = places if request.streams_count_up else places % samples
            pieces.append((places, bank.select(places // samples - rows[0]).decode(own)[1]))
    return merged(len(inputs) * samples, pieces, request)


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
        **settings: Unpack[Decoding],
    ) -> Generation:
        """Decodes each row: greedily, unless given a temperature, a filter or beams."""
        core = self._core
        is_plain = num_samples is num_beams is n_best is _ONE and type(length_penalty) is float
        is_common = is_plain and prompt is None and len(inputs) == 1
        if is_common and (result := core.shortcut.generate(core, inputs[0], settings)):
            return result
        given, asked = _prepared(core, inputs, prompt, dict(settings), "generate")
        if is_common:
            core.shortcut.learn(core, given, settings, asked)
        contexts = _contexts(core, prompt, asked.request.prefix)
        if is_plain:
            return Generation(decode(core, given, asked.request), given.device, core.tokenizer)._after(
                contexts
            )
        samples, beams, best = (
            count("num_samples", num_samples),
            count("num_beams", num_beams),
            count("n_best", n_best),
        )
        check_limit(core.limits, "max_rows", len(given) * samples, "the number of rows times num_samples")
        check_limit(core.limits, "max_beams", beams, "num_beams")
        if best > beams:
            raise ValueError(f"n_best is {best}, but num_beams is only {beams}")
        penalty = finite("length_penalty", length_penalty)
        if beams == 1:
            decoded = _samples(core, given, asked.request, samples)
            return Generation(decoded, given.device, core.tokenizer)._after(contexts)
        if samples > 1 or asked.table.samples or asked.request.attention:
            raise ValueError("num_beams cannot be combined with sampling, num_samples or attention")
        ranked = [
            found
            for rows, chunk in given.chunks(_chunk_rows(core, beams))
            for found in Bank.start(core, chunk).beam_search(for_rows(asked.request, rows), beams, penalty)
        ]
        decoded, scores = from_hypotheses(ranked, best, asked.request)
        return Generation(decoded, given.device, core.tokenizer, scores)._after(contexts)

    def _steps(
        self, values: Sequence[Any], prompt: Any, settings: Any, function: str
    ) -> tuple[Inputs, Iterator[Decoded], Ragged | None]:
        core = self._core
        inputs, asked = _prepared(core, values, prompt, settings, function)
        if asked.request.logprobs or asked.request.attention:
            raise ValueError(
                f"{function}() yields neither logprobs nor attention; use prefill() and generate()"
            )
        return inputs, streaming.steps(Bank.start(core, inputs.copy()), asked), asked.request.prefix

    def stream(self, *inputs: Any, prompt: Any = None, **settings: Unpack[Decoding]) -> Iterator[Any]:
        """The tokens of `generate`, as int64 [rows] for each step, with `pad_id` for rows that have ended."""
        given, steps, _ = self._steps(inputs, prompt, settings, "stream")
        return (like(decoded.tokens[:, 0], given.device) for decoded in steps)

    def stream_text(
        self, *inputs: Any, prompt: Any = None, **settings: Unpack[Decoding]
    ) -> Iterator[list[str]]:
        """The text of `generate`, as each row's new characters for each step."""
        tokenizer = self._core.text("stream_text()")
        given, steps, prefix = self._steps(inputs, prompt, settings, "stream_text")
        contexts = _contexts(self._core, prompt, prefix) or [Context()]
        texts = [TextStream(tokenizer, contexts[k % len(contexts)]) for k in range(len(given))]

        def pieces() -> Iterator[list[str]]:
            for decoded in steps:
                said = zip(
                    texts,
                    decoded.tokens[:, 0].tolist(),
                    decoded.lengths * (decoded.finish != Finish.EOS.value),
                )
                yield [text.add(token) if counts else "" for text, token, counts in said]
            if any(rest := [text.flush() for text in texts]):
                yield rest

        return pieces()

    def prefill(self, *inputs: Any, rows: int | None = None) -> State:
        """Runs the start and feeds nothing. `rows` is for a model without inputs."""
        core = self._core
        given = core.inputs(inputs)
        if rows is not None:
            if inputs:
                raise ValueError("rows is for a model without inputs; use fork() to repeat rows")
            rows = count("rows", rows, least=0)
            check_limit(core.limits, "max_rows", rows, "rows")
            given = without_inputs(rows)
        bank, is_unsized = Bank.start(core, given.copy()), not inputs and rows is None
        return State(Snapshot(bank, [Progress()] * len(bank), given.device, bank, is_unsized))

    def restore(self, path: str | os.PathLike[str]) -> State:
        """A state that `State.save` wrote, for this model."""
        return State(Snapshot(*state_file.load(path, self._core)))

    def score(self, *inputs: Any, targets: Any, prompt: Any = None) -> Any:
        """Each target's log-probability after those before it: float32 [rows, longest], 0 past the end."""
        core = self._core
        given, prefix, _ = _with_prompt(core, inputs, prompt)
        ids = core.encoded(targets, "targets", after=_contexts(core, prompt, prefix))
        wanted = id_rows(ids, "targets", core.signature.vocabulary, core.limits)
        longest = int(np.diff(wanted.offsets).max(initial=0))
        if not inputs and len(given) == 1:
            given = without_inputs(count_rows(wanted), given.device)
        require_rows(wanted, len(given), "targets")
        logprobs = np.zeros((len(given), longest), np.float32)
        name = "targets" if prompt is None else "prompt or targets"
        for rows, chunk in given.chunks(_chunk_rows(core)):
            bank = Bank.start(core, chunk).feed(Ragged.of([prefix.row(k)[:-1] for k in rows]), "prompt")
            fed = Ragged.of([np.append(prefix.row(k)[-1], wanted.row(k))[:-1] for k in rows])
            for k, line in zip(rows, bank.score(fed, wanted.select(rows), name)):
                if np.isnan(line).any():
                    raise ValueError(f"the logits of row {k} hold NaN")
                logprobs[k, : len(line)] = line
        return like(logprobs, given.device or device_of([targets]))
