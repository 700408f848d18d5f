"""A generator for models that score the next token from a whole context."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from .._api import settings, streaming
from .._api.arrays import as_array, as_ids
from .._api.bank import Bank
from .._api.core import Core
from .._api.inputs import without_inputs
from .._api.requests import Asked, for_rows
from .._api.runtime import decode
from .._api.sampling import draw
from .._backends.interface import Legacy, Ragged, Request
from .._capture.user_model import ForwardPass
from .._errors import StrictError
from ._cache import Form, compiled
from ._window import example_ids, window_logits

_COLDEST = 1e-8


def _next_logits(model: nn.Module, ids: Tensor) -> Tensor:
    result = model(ids, temperature=1.0, use_hypothesis=False)
    return result[0] if isinstance(result, tuple) else result


def _as_ragged(ids: np.ndarray) -> Ragged:
    return Ragged(ids.ravel(), np.arange(len(ids) + 1) * ids.shape[1])


class BiGRUTGenerator:
    """Generates from `model(ids, temperature=1.0, use_hypothesis=False)`, which gives logits [rows, vocab].

    The model sees the last `max_seq_len` tokens. It is compiled on first use, and again after it has changed.
    """

    def __init__(
        self, model: nn.Module, eos_token_id: int = 2, pad_token_id: int = 1, max_seq_len: int = 64
    ) -> None:
        self.model, self.max_seq_len = model, max_seq_len
        self.eos_token_id, self.pad_token_id = eos_token_id, pad_token_id
        self.device = next(model.parameters(), torch.empty(0)).device

    def generate(
        self,
        input_ids: Tensor,
        max_new_tokens: int = 32,
        temperature: float = 1.0,
        top_k: int = 0,
        repetition_penalty: float = 1.0,
        do_sample: bool = False,
    ) -> Tensor:
        """The prompt and the new tokens, EOS included. A row that has ended is padded."""
        ids, asked = self._prepared(
            input_ids, max_new_tokens, temperature, top_k, repetition_penalty, do_sample
        )
        tokens = np.concatenate([ids, *self._blocks(ids, asked, one_by_one=False)], 1)
        return torch.from_numpy(tokens).to(self.device)

    def stream_generate(
        self,
        input_ids: Tensor,
        max_new_tokens: int = 32,
        temperature: float = 1.0,
        top_k: int = 0,
        repetition_penalty: float = 1.0,
        do_sample: bool = False,
    ) -> Iterator[Tensor]:
        """The new tokens of `generate`, as [rows, 1] for each step."""
        ids, asked = self._prepared(
            input_ids, max_new_tokens, temperature, top_k, repetition_penalty, do_sample
        )
        for block in self._blocks(ids, asked, one_by_one=True):
            yield torch.tensor(block, device=self.device)

    def _prepared(
        self, input_ids: Tensor, most: int, temperature: float, top_k: int, penalty: float, do_sample: bool
    ) -> tuple[np.ndarray, Asked]:
        ids = as_ids(as_array(input_ids, "input_ids"), "input_ids").copy()
        if ids.ndim != 2 or not ids.shape[1]:
            raise ValueError(
                f"input_ids must have shape [rows, length], and not be empty; got {list(ids.shape)}"
            )
        settings.count("max_seq_len", self.max_seq_len)
        samples = do_sample and not temperature <= 0
        given = {
            "max_new_tokens": max(most, 0),
            "temperature": max(temperature, _COLDEST) if samples else 0.0,
            "top_k": max(top_k, 0) if samples else 0,
            "repetition_penalty": penalty,
        }
        table = settings.table(given, len(ids))
        records = settings.seeded(table, None, len(ids))[0].copy()
        records["flags"] = Legacy.COMPOUND_REPETITION | Legacy.TOP_K_KEEPS_TIES
        return ids, Asked(Request(records, streams_count_up=True, pad_id=self.pad_token_id or 0), table)

    def _form(self, ids: np.ndarray) -> Form:
        self.model.eval()
        return compiled(
            self.model,
            "next token",
            lambda: (
                example_ids(torch.from_numpy(ids[:, -self.max_seq_len :]).to(self.device), self.max_seq_len),
            ),
            lambda _: ForwardPass(functools.partial(_next_logits, self.model)),
        )

    def _carried(
        self, core: Core, ids: np.ndarray, asked: Asked, steps: int, one_by_one: bool
    ) -> Iterator[np.ndarray]:
        """While the window still holds every token, the hidden state stands in for reading it again."""
        vocabulary, eos = core.signature.vocabulary, self.eos_token_id
        request = replace(asked.request, settings=asked.request.settings.copy(), prefix=_as_ragged(ids))
        request.settings["max_new_tokens"] = steps
        request.eos = np.array([eos] if eos is not None and 0 <= eos < vocabulary else [], np.int64)
        if asked.table.penalises:
            request.seen = settings.seen_tokens(_as_ragged(ids), "in_prompt", vocabulary)
        inputs = without_inputs(len(ids))
        try:
            if one_by_one:
                for decoded in streaming.steps(Bank.start(core, inputs), replace(asked, request=request)):
                    yield decoded.tokens
            else:
                yield decode(core, inputs, request).tokens
        except StrictError:  # a guard failed: the window's plan takes over, and says so if it fails too
            return

    def _blocks(self, ids: np.ndarray, asked: Asked, one_by_one: bool) -> Iterator[np.ndarray]:
        """The new tokens, as arrays [rows, steps]."""
        most, begin = asked.table.most_tokens, ids.shape[1]
        if not most or not len(ids):
            return
        form, function = self._form(ids), functools.partial(_next_logits, self.model)
        inside = min(most, self.max_seq_len - begin + 1)
        if inside > 0 and form.decoder is not None:
            blocks = [ids]
            for block in self._carried(form.decoder, ids, asked, inside, one_by_one):
                blocks.append(block)
                yield block
            ids = np.concatenate(blocks, 1)
        rows = np.flatnonzero((ids[:, begin:] != self.eos_token_id).all(1))
        while len(rows) and ids.shape[1] < begin + most:
            logits = window_logits(form, function, [ids[rows, -self.max_seq_len :]], self.device)
            request = for_rows(asked.request, rows)
            request.settings["position"] = ids.shape[1] - begin
            if asked.table.penalises:
                request.seen = settings.seen_tokens(_as_ragged(ids[rows]), "in_prompt", logits.shape[1])
            block = np.full((len(ids), 1), request.pad_id, np.int64)
            block[rows, 0] = draw(logits, request)[0]
            ids, rows = np.concatenate([ids, block], 1), rows[block[rows, 0] != self.eos_token_id]
            yield block
