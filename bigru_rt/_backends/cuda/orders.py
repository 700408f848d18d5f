"""A request as the resident kernel's sampler reads it, and the result from that sampler's records."""

from __future__ import annotations

import itertools
import operator
from array import array
from typing import NamedTuple

import numpy as np

from ..interface import SETTINGS, Decoded, Request
from ..pytorch.rules import rows_of
from ..pytorch.sampler import entries_by_row
from .arguments import RECORD, WINDOW
from .sampler import has_bias, right_aligned

_MOST_IDS = 2**24  # tokens travel as float32
_FIELDS = list(SETTINGS.fields or ())
_STREAM = _FIELDS.index("stream")  # the fields before it are words too
_DECISIVE = operator.itemgetter(
    *map(_FIELDS.index, ["max_new_tokens", "no_repeat_ngram_size"]),
    *map(_FIELDS.index, ["repetition_penalty", "presence_penalty", "frequency_penalty"]),
)
_REST_OF_RECORD = bytes(RECORD.itemsize - SETTINGS.itemsize)


class Order(NamedTuple):
    mail: bytes  # the records, EOS ids, stops, recent tokens, prompts and bias
    places: list[int]  # of those in the mail, in bytes
    steps: int  # that it takes at most
    prompt_length: int
    opens_with_bos: bool
    counts: bool
    ranks_only: bool  # the logits may be off by a constant
    bias_rows: int
    sizes: tuple[int, int, int, bool]  # the last four fields of SamplerArguments


NO_ORDER = Order(b"", [0] * 6, 0, 0, False, False, False, 0, (0, 0, 0, False))


def _bias(request: Request, rows: int, vocab: int) -> np.ndarray:
    sparse, dense = request.bias, request.dense_bias
    is_shared = (sparse is None or sparse.rows == 1) and (dense is None or len(dense) == 1)
    bias = np.zeros((1 if is_shared else rows, vocab), np.float32)
    if dense is not None:
        bias[:] = dense
    if sparse is not None:
        owners, entries = entries_by_row(sparse, len(bias))
        bias[owners, entries["token"]] = entries["bias"]
    return bias


def _prompts(request: Request, rows: int) -> tuple[bytes, int] | None:
    """int32 [rows, longest], and that length. None if a row has no token, or one that cannot travel."""
    opening = [] if request.bos_id is None else [request.bos_id]
    prompts = [opening] if request.prompt is None else [opening + x for x in rows_of(request.prompt)]
    longest, table = max(map(len, prompts)), array("i")
    for prompt in prompts:
        if not prompt or min(prompt) < 0 or max(prompt) >= _MOST_IDS:
            return None
        table.extend(prompt + [-1] * (longest - len(prompt)))
    return table.tobytes() * (rows // len(prompts)), longest


def _records(request: Request, rows: int) -> bytes:
    settings = request.settings.tobytes()
    if rows == 1:
        return settings + _REST_OF_RECORD
    words = np.zeros((rows, RECORD.itemsize // 8), np.uint64)  # much quicker to fill than records
    words[:, : SETTINGS.itemsize // 8] = np.frombuffer(settings, np.uint64).reshape(len(request.settings), -1)
    if request.streams_count_up:
        words[:, _STREAM] += np.arange(rows, dtype=np.uint64)
    return words.tobytes()


def _stops(request: Request, rows: int) -> tuple[bytes, bytes, int, int]:
    """The stop sequences, the rows' recent tokens, how many sequences there are, and the longest's length."""
    if request.stops is None:
        return b"", b"", 0, 0
    stops = [stop for stop in rows_of(request.stops) if stop]
    length = max(map(len, stops), default=0)
    return (
        right_aligned(stops, (len(stops), length)).tobytes(),
        b"\xff" * (8 * rows * length),
        len(stops),
        length,
    )


def order_of(request: Request, rows: int, vocab: int) -> Order | None:
    """None if a rule needs the host between steps, or a row has nothing to start from or to draw."""
    host_rules = request.on_step, request.on_feed, request.processor, request.bad_words, request.stop_texts
    if request.attention or host_rules.count(None) < len(host_rules):
        return None
    budget, repeats, penalises = 0, False, False
    for most, ngram_size, repetition, *penalties in map(_DECISIVE, request.settings.tolist()):
        if ngram_size or not most:
            return None
        budget = max(budget, most)
        repeats |= repetition != 1
        penalises |= any(penalties)
    if (prompted := _prompts(request, rows)) is None:
        return None
    (prompts, longest), (stops, recent, stop_count, stop_length) = prompted, _stops(request, rows)
    bias = _bias(request, rows, vocab).tobytes() if has_bias(request) else b""
    parts = _records(request, rows), array("q", request.eos).tobytes(), stops, recent, prompts, bias
    *places, end = itertools.accumulate(map(len, parts), initial=0)
    return Order(
        b"".join(parts) + bytes(-end % 16),
        places,
        longest - 1 + budget,
        longest,
        request.bos_id is not None,
        repeats or penalises,
        not repeats,
        len(bias) // (4 * vocab),
        (len(request.eos), stop_count, stop_length, bool(request.logprobs)),
    )


def decoded_from(windows: list[np.ndarray], request: Request) -> Decoded:
    """Each of `windows` has the rows' records after a launch."""
    last = windows[-1]
    lengths = last["drawn"].copy()
    shortest, longest = min(counts := lengths.tolist()), max(counts)

    def gathered(field: str, padding: int, dtype: type) -> np.ndarray:
        if len(windows) == 1:
            whole: np.ndarray = last[field][:, :longest].astype(dtype)
        else:
            whole, before = np.empty((len(last), longest), dtype), np.zeros_like(lengths)
            for records in windows:
                rows, places = np.nonzero(np.arange(WINDOW) < (records["drawn"] - before)[:, None])
                places += before[rows]
                whole[rows, places], before = records[field][rows, places % WINDOW], records["drawn"]
        if shortest < longest:
            whole[np.arange(longest) >= lengths[:, None]] = padding
        return whole

    logprobs = gathered("logprobs", 0, np.float32) if request.logprobs else None
    finish, kept = last["finish"].astype(np.uint8), last["kept"].copy()
    return Decoded(gathered("tokens", request.pad_id, np.int64), lengths, finish, kept, logprobs, None, [])
