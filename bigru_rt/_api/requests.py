"""From the keywords of `generate` to a backend's request."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import numpy as np

from .._backends.interface import Ragged, Request
from . import settings
from .arrays import as_array, as_ids
from .limits import check_limit

if TYPE_CHECKING:
    from .core import Core

LONGEST_STOP = 256


class Decoding(settings.Sampling, total=False):
    max_new_tokens: Any
    min_new_tokens: Any
    eos_id: int | Sequence[int] | None
    stop: Sequence[Sequence[int] | str] | str | None
    logprobs: bool
    attention: bool


@dataclass(slots=True)
class Asked:
    request: Request
    table: settings.Table


def _stops(core: Core, stop: Any) -> Ragged | None:
    if stop is None:
        return None
    stop = [stop] if isinstance(stop, str) else settings.plain_values(stop)
    if not isinstance(stop, (list, tuple)):
        raise TypeError(f"stop must be a list of token sequences, not {type(stop).__name__}")
    sequences = []
    for each in stop:
        ids = as_array(core.encoded(each, "stop")[0] if isinstance(each, str) else each, "stop")
        if ids.ndim != 1 or not 0 < len(ids) <= LONGEST_STOP:
            raise ValueError(f"stop must be a list of sequences, each of 1 to {LONGEST_STOP} token ids")
        sequences.append(as_ids(ids, "stop", core.signature.vocabulary))
    return Ragged.of(sequences) if sequences else None


def ask(core: Core, given: Any, rows: int, function: str) -> Asked:
    """Takes `given` apart."""
    signature = core.signature
    request = Request(None, eos=core.eos, pad_id=signature.pad_id)  # type: ignore[arg-type]
    seed = given.pop("seed", None)
    if not settings.NUMERIC.issuperset(given):
        request.bias = settings.biases(given.pop("logit_bias", None), rows, signature.vocabulary)
        if (eos_id := given.pop("eos_id", None)) is not None:
            request.eos = np.array(settings.token_ids("eos_id", eos_id, signature.vocabulary), np.int64)
        request.stops = _stops(core, given.pop("stop", None))
        request.logprobs, request.attention = (
            bool(given.pop("logprobs", False)),
            bool(given.pop("attention", False)),
        )
        settings.refuse_unknown(given.keys() - settings.NUMERIC, function)
        if request.attention and not (core.plan and core.plan.step and core.plan.step.attention):
            raise ValueError("attention=True, but no attention weights were found in the model's step")
    table = settings.table(given, rows)
    if table.most_tokens > core.limits.max_new_tokens:
        check_limit(core.limits, "max_new_tokens", table.most_tokens, "max_new_tokens")
    request.settings, request.streams_count_up = settings.seeded(table, seed, rows)
    return Asked(request, table)


def for_rows(request: Request, rows: np.ndarray) -> Request:
    """The request for some of its rows, with a record of its own for each."""
    records = request.settings[rows if len(request.settings) > 1 else np.zeros_like(rows)]
    if request.streams_count_up:
        records["stream"] += rows.astype(np.uint64)
    ragged = {name: getattr(request, name) for name in ("seen", "bias", "prefix", "tail")}
    chosen = {name: value.select(rows) for name, value in ragged.items() if value is not None}
    return replace(request, settings=records, streams_count_up=False, **chosen)
