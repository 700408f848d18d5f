"""Text generation from two prompts, with or without an encoder-decoder generator."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from .. import StrictError
from .._runtime import Batch, CompiledModel, Legacy, Ragged, count, draw, one_of, parse_settings, seen_tokens
from .._runtime.recording import Recording, Row, record, relative_error
from ._cache import Form, compiled
from ._context_window import ContextWindowManager
from ._window import eager_logits, example_ids, float_logits, window_logits

_USUAL_WINDOW, _SHORTEST_INPUT = 64, 8
_MOST_LOGIT_ERROR = 0.01
Drawn = tuple[list[int], int]  # the tokens, EOS included, and how many the filters kept at the last draw


def _loop(generator: nn.Module, bos_id: int, eos_id: int, a: Tensor, b: Tensor, max_len: int = 8) -> Tensor:
    return generator(a, b, target_proof=None, bos_id=bos_id, eos_id=eos_id, max_len=max_len)["logits"]


def _first_logits(generator: nn.Module, bos_id: int, eos_id: int, a: Tensor, b: Tensor) -> Tensor:
    return _loop(generator, bos_id, eos_id, a, b, max_len=1)[:, -1]


def _model_logits(model: nn.Module, media: tuple[str, ...], a: Tensor, b: Tensor, *given: Tensor) -> Tensor:
    logits = model(a, b, **{"images": None, "audios": None, **dict(zip(media, given))}, mode="generate")[
        "logits"
    ]
    return logits[:, -1] if logits.dim() == 3 else logits


def _first_scores(decoder: CompiledModel, batch: Batch) -> np.ndarray:
    session = decoder.engine.prefill(batch)
    session.append(Ragged.of([[decoder.signature.bos_id]]), "bos_id")
    return session.scores()


def _returns_other_logits(loop: Callable[..., Tensor], decoder: CompiledModel, row: Row) -> bool:
    """The plan has the scores that the generator's loop chooses by. They must be those that it returns."""
    with torch.no_grad():
        returned = loop(*row, max_len=1)[:, -1].float().log_softmax(-1)
    try:
        scores = torch.from_numpy(_first_scores(decoder, decoder.read(row)[0])).log_softmax(-1)
    except StrictError:
        return False
    return relative_error(float_logits(scores), float_logits(returned)) > _MOST_LOGIT_ERROR


class _Job:
    def __init__(
        self, tokenizer: Any, given: dict[str, Any], device: Any, trim: Callable[[np.ndarray], np.ndarray]
    ):
        self.bos_id, self.eos_id, self.pad_id = tokenizer.bos_id, tokenizer.eos_id, tokenizer.pad_id
        self.device, self.trim = device, trim
        self.request, self.most_tokens = parse_settings(given, 1)
        self.request.settings["flags"] = Legacy.TOP_K_KEEPS_TIES | Legacy.TOP_P_MUST_EXCEED
        self.vocabulary = 0

    def example(self, prompts: np.ndarray, *media: Tensor) -> Row:
        ids = torch.from_numpy(prompts).to(self.device)
        return *(example_ids(ids[k : k + 1], ids.shape[1]) for k in (0, 1)), *media

    def token_by_token(self, logits_after: Callable[[list[int]], np.ndarray]) -> Drawn:
        tokens: list[int] = []
        kept = 0
        while len(tokens) < self.most_tokens and tokens[-1:] != [self.eos_id]:
            logits = logits_after(tokens)
            self.vocabulary = logits.shape[1]
            self.request.settings["position"] = len(tokens)
            self.request.seen = seen_tokens(Ragged.of([tokens]), "in_output", self.vocabulary)
            token, kept = (int(each[0]) for each in draw(logits, self.request))
            tokens.append(token)
        return tokens, kept

    def window(self, prompts: np.ndarray, tokens: list[int]) -> list[np.ndarray]:
        """Both prompts, each followed by the output so far."""
        both = self.trim(np.concatenate([prompts, np.array([tokens, tokens], np.int64)], 1))
        return [both[:1], both[1:]]

    def without_generator(self, model: nn.Module, prompts: np.ndarray, media: dict[str, Tensor]) -> Drawn:
        function = functools.partial(_model_logits, model, tuple(media))

        def recorded(previous: Recording | None) -> Recording:
            row = self.example(self.trim(prompts), *(x[:1].clone() for x in media.values()))
            return record(model, function, row, previous)

        key = ("generate", *((name, x.shape[1:-1], x.dtype) for name, x in media.items()))
        form = compiled(model, key, recorded)
        return self.token_by_token(
            lambda said: window_logits(
                form, function, [*self.window(prompts, said), *media.values()], self.device
            )
        )

    def _decoder(self, generator: nn.Module, prompts: np.ndarray) -> Form:
        loop = functools.partial(_loop, generator, self.bos_id, self.eos_id)

        def recorded(previous: Recording | None) -> Recording:
            row = self.example(self.trim(prompts))
            found = record(generator, loop, row, previous, loop_eos_ids=[self.eos_id], pad_id=self.pad_id)
            if found.model and _returns_other_logits(loop, found.model, row):
                return Recording(None, ["the generator returns other logits than it chooses by"])
            return found

        return compiled(generator, ("loop", self.bos_id, self.eos_id), recorded)

    def _decoded(self, decoder: CompiledModel, batch: Batch) -> Drawn:
        self.vocabulary = decoder.signature.vocabulary
        eos = [self.eos_id] * (self.eos_id is not None and 0 <= self.eos_id < self.vocabulary)
        decoded = decoder.engine.generate(
            batch, replace(self.request, bos_id=decoder.signature.bos_id, eos=eos)
        )
        return decoded.tokens[0].tolist(), int(decoded.kept[0])

    def incremental(self, generator: nn.Module, prompts: np.ndarray) -> Drawn:
        sources = self.window(prompts, [])
        if drawn := self._decoder(generator, prompts).run(sources, self._decoded):
            return drawn

        @torch.no_grad()
        def teacher_forced(said: list[int]) -> np.ndarray:
            a, b, target = (torch.tensor(x, device=self.device) for x in (*sources, [[*said, self.pad_id]]))
            logits = generator(a, b, target_proof=target, bos_id=self.bos_id, eos_id=self.eos_id)["logits"]
            return float_logits(logits[:, len(said)])

        return self.token_by_token(teacher_forced)

    def restarting(self, generator: nn.Module, prompts: np.ndarray) -> Drawn:
        form = self._decoder(generator, prompts)
        function = functools.partial(_first_logits, generator, self.bos_id, self.eos_id)

        def first_logits(said: list[int]) -> np.ndarray:
            sources = self.window(prompts, said)
            logits = form.run(sources, _first_scores)
            return eager_logits(function, sources, self.device) if logits is None else logits

        return self.token_by_token(first_logits)


def _prompts(tokenizer: Any, prompt_a: str, prompt_b: str) -> np.ndarray:
    """[2, length], padded."""
    rows: list[list[int]] = [
        tokenizer.encode(prompt_a, add_special=True),
        tokenizer.encode(prompt_b, add_special=True) if prompt_b else [],
    ]
    both = np.full((2, max(*map(len, rows), _SHORTEST_INPUT)), tokenizer.pad_id, np.int64)
    for line, ids in zip(both, rows):
        line[: len(ids)] = ids
    return both


def generate_with_sampling(
    model: nn.Module,
    tokenizer: Any,
    prompt_a: str,
    prompt_b: str = "",
    images: Tensor | None = None,
    audios: Tensor | None = None,
    max_new_tokens: int = 32,
    temperature: float = 0.7,
    top_k: int = 40,
    top_p: float = 0.9,
    presence_penalty: float = 0.3,
    frequency_penalty: float = 0.3,
    device: Any = "cpu",
    generator: nn.Module | None = None,
    context_window: ContextWindowManager | None = None,
    *,
    decoding: str = "incremental",
    evict: bool = False,
) -> dict[str, Any]:
    """Returns `text`, `token_ids` (without EOS), `metrics` and `used_generator`.

    A generator encodes the prompts once and carries its hidden state; `decoding="window"` restarts it for
    each token instead. Inputs keep their last `max_window` tokens, or with `evict` what the manager chooses.
    """
    one_of("decoding", decoding, ("incremental", "window"))
    if evict and not isinstance(context_window, ContextWindowManager):
        raise ValueError("evict=True needs a ContextWindowManager as context_window")
    width = count("max_window", getattr(getattr(context_window, "config", None), "max_window", _USUAL_WINDOW))

    def trim(ids: np.ndarray) -> np.ndarray:
        return ids[:, context_window._kept(ids.shape[1])] if evict and context_window else ids[:, -width:]

    given: dict[str, Any] = {"max_new_tokens": max(max_new_tokens, 0), "temperature": 0.0}
    if samples := not temperature <= 0:
        given |= {"temperature": temperature, "top_k": max(top_k, 0), "top_p": min(max(top_p, 1e-30), 1.0)}
        given |= {"presence_penalty": presence_penalty, "frequency_penalty": frequency_penalty}
    model.eval()
    job, prompts = _Job(tokenizer, given, device, trim), _prompts(tokenizer, prompt_a, prompt_b)
    if max_new_tokens <= 0:
        drawn, kept = list[int](), 0
    elif generator is None:
        media = {"images": images, "audios": audios}
        batched = {
            name: (x[None] if x.dim() == 3 else x).to(device) for name, x in media.items() if x is not None
        }
        drawn, kept = job.without_generator(model, prompts, batched)
    else:
        drawn, kept = (job.incremental if decoding == "incremental" else job.restarting)(
            generator.eval(), prompts
        )
    tokens = drawn[:-1] if drawn[-1:] == [job.eos_id] else drawn
    metrics = {
        "steps": len(drawn),
        "fallback_to_greedy": 0 if samples else len(tokens),
        "tokens_after_topk": top_k if samples and 0 < top_k < job.vocabulary else 0,
        "tokens_after_topp": kept if samples and top_p < 1 else 0,
        "used_generator": generator is not None,
    }
    text = tokenizer.decode(tokens, skip_special=True)
    return {"text": text, "token_ids": tokens, "metrics": metrics, "used_generator": generator is not None}
