"""A generator for models that score the next token from a whole context."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor, nn

from .. import StrictError
from .._runtime import (
    Batch,
    CompiledModel,
    Legacy,
    Ragged,
    Request,
    as_array,
    as_ids,
    count,
    decoded_steps,
    draw,
    parse_settings,
    seen_tokens,
)
from .._runtime.recording import Recording, record
from ._cache import Form, compiled
from ._window import example_ids, window_logits

_COLDEST = 1e-8


def _next_logits(model: nn.Module, ids: Tensor) -> Tensor:
    result = model(ids, temperature=1.0, use_hypothesis=False)
    return result[0] if isinstance(result, tuple) else result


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
        ids, request = self._prepared(
            input_ids, max_new_tokens, temperature, top_k, repetition_penalty, do_sample
        )
        tokens = np.concatenate([ids, *self._blocks(ids, request, one_by_one=False)], 1)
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
        ids, request = self._prepared(
            input_ids, max_new_tokens, temperature, top_k, repetition_penalty, do_sample
        )
        for block in self._blocks(ids, request, one_by_one=True):
            yield torch.tensor(block, device=self.device)

    def _prepared(
        self, input_ids: Tensor, most: int, temperature: float, top_k: int, penalty: float, do_sample: bool
    ) -> tuple[np.ndarray, Request]:
        ids = as_ids(as_array(input_ids, "input_ids"), "input_ids").copy()
        if ids.ndim != 2 or not ids.shape[1]:
            raise ValueError(
                f"input_ids must have shape [rows, length], and not be empty; got {list(ids.shape)}"
            )
        count("max_seq_len", self.max_seq_len)
        samples = do_sample and not temperature <= 0
        given = {
            "max_new_tokens": max(most, 0),
            "temperature": max(temperature, _COLDEST) if samples else 0.0,
            "top_k": max(top_k, 0) if samples else 0,
            "repetition_penalty": penalty,
        }
        request, _ = parse_settings(given, len(ids))
        request.settings["flags"] = Legacy.COMPOUND_REPETITION | Legacy.TOP_K_KEEPS_TIES
        request.pad_id = self.pad_token_id or 0
        return ids, request

    def _form(self, function: Callable[[Tensor], Tensor], ids: np.ndarray) -> Form:
        def recorded(previous: Recording | None) -> Recording:
            window = torch.from_numpy(ids[:, -self.max_seq_len :]).to(self.device)
            return record(self.model, function, (example_ids(window, self.max_seq_len),), previous)

        self.model.eval()
        return compiled(self.model, "next token", recorded)

    def _carried(
        self, decoder: CompiledModel, ids: np.ndarray, request: Request, steps: int, one_by_one: bool
    ) -> Iterator[np.ndarray]:
        """While the window still holds every token, the hidden state stands in for reading it again."""
        request = replace(request, settings=request.settings.copy(), prompt=Ragged.of_matrix(ids))
        request.settings["max_new_tokens"] = steps
        if self.eos_token_id in range(decoder.signature.vocabulary):
            request.eos = [self.eos_token_id]
        batch = Batch.without_inputs(len(ids))
        try:
            if one_by_one:
                for decoded in decoded_steps(decoder, batch, request):
                    yield decoded.tokens
            else:
                yield decoder.engine.generate(batch, request).tokens
        except StrictError:  # a guard failed: the window's plan takes over, and says so if it fails too
            return

    def _blocks(self, ids: np.ndarray, request: Request, one_by_one: bool) -> Iterator[np.ndarray]:
        """The new tokens, as arrays [rows, steps]."""
        most, begin = int(request.settings["max_new_tokens"].max()), ids.shape[1]
        if not most or not len(ids):
            return
        function = functools.partial(_next_logits, self.model)
        form = self._form(function, ids)
        inside = min(most, self.max_seq_len - begin + 1)
        if inside > 0 and (decoder := form.recording.decoder):
            blocks = [ids]
            for block in self._carried(decoder, ids, request, inside, one_by_one):
                blocks.append(block)
                yield block
            ids = np.concatenate(blocks, 1)
        rows = np.flatnonzero((ids[:, begin:] != self.eos_token_id).all(1))
        while len(rows) and ids.shape[1] < begin + most:
            logits = window_logits(form, function, [ids[rows, -self.max_seq_len :]], self.device)
            own = request.select(rows)
            own.settings["position"] = ids.shape[1] - begin
            own.seen = seen_tokens(Ragged.of_matrix(ids[rows]), "in_prompt", logits.shape[1])
            block = np.full((len(ids), 1), request.pad_id, np.int64)
            block[rows, 0] = draw(logits, own)[0]
            ids, rows = np.concatenate([ids, block], 1), rows[block[rows, 0] != self.eos_token_id]
            yield block
