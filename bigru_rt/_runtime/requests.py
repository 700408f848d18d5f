"""From the arguments of `generate` to a backend's request."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from .._backends.interface import RECENT_TOKENS, Batch, Ragged, Request, Search
from .._checks import count, finite, plain_values, token_ids
from .._text import Context, contexts_after
from .arrays import as_array, as_ids, device_of, id_rows, require_rows
from .limits import check_limit
from .model import CompiledModel
from .settings import NUMERIC, Decoding, draw_seed, processor_of, refuse_unknown, set_bias

SEARCH_DEFAULTS = {
    "num_samples": 1,
    "num_beams": 1,
    "length_penalty": 1.0,
    "n_best": 1,
    "early_stopping": "never",
}
_DECODING = frozenset(Decoding.__annotations__)


@dataclass(slots=True)
class Call:
    """The arguments of one `generate` or stream, checked."""

    batch: Batch
    request: Request
    device: Any  # where results go; None for NumPy
    contexts: Sequence[Context]  # what the text goes on from, for all rows or for each
    samples: int = 1
    best: int = 1

    def samples_request(self, results: np.ndarray, sources: np.ndarray | None = None) -> Request:
        """For some results of `num_samples`. `sources` numbers the rows, if they are part of a batch."""
        rows, turns = np.divmod(results, self.samples)
        request = replace(self.request, streams_count_up=False).select(rows)
        first = (rows if sources is None else sources[rows]) * self.samples
        request.settings["stream"] = first + turns if self.request.streams_count_up else turns
        return request

    def one_row_a_sample(self, sources: np.ndarray | None = None) -> Call:
        """The same results, with each source repeated."""
        results = np.arange(len(self.batch) * self.samples)
        request = self.samples_request(results, sources)
        return replace(self, batch=self.batch.select(results // self.samples), request=request, samples=1)


def read_prompted(
    model: CompiledModel, inputs: Sequence[Any], prompt: Any
) -> tuple[Batch, Any, Ragged | None, Sequence[Context]]:
    """The inputs, the device for results, the prompt's ids, and what text after it goes on from."""
    batch, device = model.read(inputs)
    has_bos = model.signature.bos_id is not None
    if prompt is None:
        if not has_bos:
            raise ValueError("the model has no bos_id, so it needs a prompt")
        return batch, device, None, ()
    ids = id_rows(model.encoded(prompt, "prompt"), "prompt", limits=model.limits)
    if not inputs:
        batch, device = Batch.without_inputs(ids.rows), device_of([prompt])
    require_rows(ids, len(batch), "prompt")
    if not has_bos and not (lengths := np.diff(ids.offsets)).all():
        raise ValueError(f"row {lengths.argmin()} of prompt is empty, and the model has no bos_id")
    if model.tokenizer is None:
        return batch, device, ids, ()
    return (
        batch,
        device,
        ids,
        contexts_after([Context()] * ids.rows, [*map(ids.row, range(ids.rows))], prompt),
    )


def parse_call(
    model: CompiledModel, inputs: Sequence[Any], prompt: Any, settings: Any, function: str = "generate"
) -> Call:
    batch, device, ids, contexts = read_prompted(model, inputs, prompt)
    request = parse_request(model, settings, len(batch.symbols), function)
    if model.signature.draws_noise:
        model.seeded(batch, settings.get("seed"))
    request.prompt = ids
    return Call(batch, request, device, contexts)


def parse_keywords(model: CompiledModel, inputs: Sequence[Any], prompt: Any, settings: Any) -> Call:
    """For settings that may include those of samples and beams."""
    if SEARCH_DEFAULTS.keys().isdisjoint(settings):
        return parse_call(model, inputs, prompt, settings)
    search = [settings.pop(name, default) for name, default in SEARCH_DEFAULTS.items()]
    call = parse_call(model, inputs, prompt, settings)
    set_search(model, call, *search)
    return call


def parse_stream(
    model: CompiledModel, inputs: Sequence[Any], prompt: Any, settings: Any, function: str
) -> Call:
    call = parse_call(model, inputs, prompt, settings, function)
    if call.request.logprobs or call.request.attention:
        raise ValueError(f"{function}() yields neither logprobs nor attention; use prefill() and generate()")
    call.batch = call.batch.copy()
    return call


def parse_request(model: CompiledModel, settings: Any, rows: int, function: str) -> Request:
    signature, others = model.signature, None
    if not NUMERIC.issuperset(settings):
        refuse_unknown(settings, _DECODING, function)
        others = {name: settings.pop(name) for name in settings.keys() - NUMERIC}
    records, streams_count_up, most_tokens = model.parse_settings(settings, rows, False, draw_seed)
    if most_tokens > model.limits.max_new_tokens:
        check_limit(model.limits, "max_new_tokens", most_tokens, "max_new_tokens")
    request = Request(records, streams_count_up)
    request.bos_id, request.eos, request.pad_id = signature.bos_id, signature.eos_ids, signature.pad_id
    if others:
        _set_others(model, request, others, rows)
    return request


def _set_others(model: CompiledModel, request: Request, settings: dict[str, Any], rows: int) -> None:
    vocabulary = model.signature.vocabulary
    set_bias(request, settings.get("logit_bias"), rows, vocabulary)
    if (eos_id := settings.get("eos_id")) is not None:
        request.eos = token_ids("eos_id", eos_id, vocabulary)
    if (stop := settings.get("stop")) is not None:
        _set_stops(model, request, [stop] if isinstance(stop, str) else _listed(stop, "stop"))
    if (bad_words := settings.get("bad_words_ids")) is not None:
        words = _sequences(_listed(bad_words, "bad_words_ids"), "bad_words_ids", vocabulary)
        # As in transformers, an EOS by itself is no bad word.
        allowed = [
            k for k in range(words.rows) if len(word := words.row(k)) > 1 or word[0] not in request.eos
        ]
        request.bad_words = words.select(allowed) if allowed else None
    request.processor = processor_of(
        settings.get("prefix_allowed_tokens_fn"), settings.get("logits_processor")
    )
    request.logprobs, request.attention = bool(settings.get("logprobs")), bool(settings.get("attention"))
    if request.attention and not (model.plan and model.plan.step and model.plan.step.attention):
        raise ValueError("attention=True, but no attention weights were found in the model's step")


def _listed(value: Any, name: str) -> Sequence[Any]:
    value = plain_values(value)
    if not isinstance(value, (list, tuple)):
        raise TypeError(f"{name} must be a list of token sequences, not {type(value).__name__}")
    return value


def _sequences(lists: Sequence[Any], name: str, vocabulary: int) -> Ragged:
    lists = [*map(plain_values, lists)]
    if all(isinstance(each, (list, tuple, range)) and 0 < len(each) <= RECENT_TOKENS for each in lists):
        ids = as_array([*itertools.chain.from_iterable(lists)], name)
        if ids.ndim == 1:
            return Ragged(as_ids(ids, name, vocabulary), np.cumsum([0, *map(len, lists)]))
    raise ValueError(f"{name} must be a list of sequences, each of 1 to {RECENT_TOKENS} token ids")


def _set_stops(model: CompiledModel, request: Request, stops: Sequence[Any]) -> None:
    vocabulary = model.signature.vocabulary
    sequences = [stop for stop in stops if not isinstance(stop, str)]
    if strings := [stop for stop in stops if isinstance(stop, str)]:
        tokenizer = model.tokenizer_for("stop")
        texts, special = tokenizer.stops(strings)
        if max(map(len, texts)) > RECENT_TOKENS:
            raise ValueError(f"a stop string must be at most {RECENT_TOKENS} bytes long in UTF-8")
        request.stop_texts, request.spellings = (
            Ragged.of([[*x] for x in texts]),
            tokenizer.spellings(vocabulary),
        )
        sequences += [ids for ids in special if ids and max(ids) < vocabulary]
    request.stops = _sequences(sequences, "stop", vocabulary) if sequences else None


def set_search(
    model: CompiledModel,
    call: Call,
    num_samples: Any,
    num_beams: Any,
    length_penalty: Any,
    n_best: Any,
    early_stopping: Any,
) -> None:
    call.samples, call.best = count("num_samples", num_samples), count("n_best", n_best)
    beams, request = count("num_beams", num_beams), call.request
    check_limit(
        model.limits, "max_rows", len(call.batch) * call.samples, "the number of rows times num_samples"
    )
    check_limit(model.limits, "max_beams", beams, "num_beams")
    if call.best > beams:
        raise ValueError(f"n_best is {call.best}, but num_beams is only {beams}")
    penalty = 1.0 if length_penalty is None else finite("length_penalty", length_penalty)
    early_stopping = "never" if early_stopping is None else plain_values(early_stopping)
    if not isinstance(early_stopping, bool) and early_stopping != "never":
        raise ValueError(f"early_stopping must be True, False or 'never', not {early_stopping!r}")
    if beams == 1:
        return
    if call.samples > 1 or request.settings["temperature"].any() or request.attention:
        raise ValueError("num_beams cannot be combined with sampling, num_samples or attention")
    request.search = Search(beams, penalty, early_stopping)
