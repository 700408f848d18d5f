"""The sampling rules of `interface.Request`, in PyTorch."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor

from ..interface import Cause, Fault, Legacy, Ragged, Request
from .tensors import download, isolated, upload

Sampler: TypeAlias = Callable[[Tensor, Request], tuple[np.ndarray, np.ndarray, list[Fault]]]
TOP_P_SLACK = 1e-9


def settings_by_row(request: Request, rows: int) -> np.ndarray:
    """A new array with one record for each row, and each row's own stream."""
    settings = np.broadcast_to(request.settings, rows).copy()
    if request.streams_count_up:
        settings["stream"] += np.arange(rows, dtype=np.uint64)
    return settings


def entries_by_row(ragged: Ragged, rows: int) -> tuple[np.ndarray, np.ndarray]:
    """Every row's entries end to end, after the row that each belongs to."""
    data, lengths = ragged.data[ragged.offsets[0] : ragged.offsets[-1]], np.diff(ragged.offsets)
    if len(lengths) == 1:
        data, lengths = np.tile(data, rows), np.repeat(lengths, rows)
    return np.repeat(np.arange(rows), lengths), data


def seen_counts(seen: Ragged, rows: int, vocab: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Distinct places in a flat [rows, vocab], with their counts in the prompt and in the output."""
    owners, entries = entries_by_row(seen, rows)
    places, which = np.unique(owners * vocab + entries["token"], return_inverse=True)
    prompt, output = (np.bincount(which, entries[name], len(places)) for name in ("in_prompt", "in_output"))
    return places, prompt, output


def uniforms(settings: np.ndarray) -> np.ndarray:
    """Each row's draw in [0, 1), by Philox4x32-10."""
    low, half = np.uint64(0xFFFFFFFF), np.uint64(32)
    position, stream, seed = (settings[name].astype(np.uint64) for name in ("position", "stream", "seed"))
    c0, c1, c2, c3 = position & low, position >> half, stream & low, stream >> half
    k0, k1 = seed & low, seed >> half
    for _ in range(10):
        p0, p1 = c0 * np.uint64(0xD2511F53), c2 * np.uint64(0xCD9E8D57)
        c0, c1, c2, c3 = (p1 >> half) ^ c1 ^ k0, p1 & low, (p0 >> half) ^ c3 ^ k1, p0 & low
        k0, k1 = (k0 + np.uint64(0x9E3779B9)) & low, (k1 + np.uint64(0xBB67AE85)) & low
    return ((c0 << half | c1) >> np.uint64(11)) / 2.0**53


def adjusted(logits: Tensor, request: Request, settings: np.ndarray) -> Tensor:
    """A float32 copy of the logits, after bias, bans and penalties."""
    (rows, vocab), device = logits.shape, logits.device
    result = logits.detach().to(torch.float32, copy=True, memory_format=torch.contiguous_format)
    flat = result.view(-1)
    if request.dense_bias is not None:
        dense = upload(request.dense_bias, device)
        result.add_(dense).masked_fill_(dense == -math.inf, -math.inf)
    if request.bias is not None and len(request.bias.data):
        owners, entries = entries_by_row(request.bias, rows)
        index, bias = (
            upload(owners * vocab + entries["token"], device),
            upload(entries["bias"].copy(), device),
        )
        flat[index] = (flat[index] + bias.float()).masked_fill_(bias == -math.inf, -math.inf)
    if request.seen is not None and len(request.seen.data):
        places, prompt, output = seen_counts(request.seen, rows, vocab)
        own, index = settings[places // vocab], upload(places, device)
        times = np.where(
            own["flags"] & Legacy.COMPOUND_REPETITION.value, prompt + output, prompt + output > 0
        )
        with np.errstate(over="ignore"):
            factor = np.clip(own["repetition_penalty"].astype(np.float64) ** times, 1e-300, 1e300)
            cost = own["presence_penalty"] + output.astype(np.float32) * own["frequency_penalty"]
        values, factors = flat[index].double(), upload(factor, device)
        values = torch.where(values > 0, values / factors, values * factors).float()
        flat[index] = values - upload(np.where(output > 0, cost, np.float32(0)), device)
    return result


def logprobs_of(logits: Tensor, tokens: np.ndarray) -> np.ndarray:
    with isolated(logits.device):
        return download(
            logits.float().log_softmax(-1).gather(1, upload(tokens, logits.device)[:, None])[:, 0]
        )


def faults_of(best: np.ndarray) -> list[Fault]:
    """From each row's highest logit, which is NaN if any is."""
    rows = np.flatnonzero(~(best > -math.inf)).tolist()
    return [Fault(row, Cause.NAN if np.isnan(best[row]) else Cause.ALL_BANNED) for row in rows]


def sample(logits: Tensor, request: Request) -> tuple[np.ndarray, np.ndarray, list[Fault]]:
    """A token for each row of [rows, vocab], how many tokens the filters kept, and the faults."""
    settings = settings_by_row(request, len(logits))
    with isolated(logits.device):
        logits = adjusted(logits, request, settings)
        best, tokens = map(download, logits.max(-1))
        kept = np.ones(len(logits), np.int64)
        drawn = np.flatnonzero(np.isfinite(best) & (settings["temperature"] > 0))
        if len(drawn):
            chosen = logits if len(drawn) == len(logits) else logits[upload(drawn, logits.device)]
            tokens[drawn], kept[drawn] = map(download, _draw(chosen, best[drawn], settings[drawn]))
    return tokens, kept, faults_of(best)


def _draw(logits: Tensor, best: np.ndarray, settings: np.ndarray) -> tuple[Tensor, Tensor]:
    def column(values: np.ndarray) -> Tensor:
        return upload(values.copy(), logits.device)[:, None]

    def weigh(values: Tensor) -> Tensor:
        return ((values - column(best)) / column(settings["temperature"])).exp_()

    vocab, flags = logits.shape[1], settings["flags"]
    top_k = np.where(settings["top_k"] > 0, np.minimum(settings["top_k"], vocab), vocab)
    keep = logits > -math.inf
    if (top_k < vocab).any() or (settings["top_p"] < 1).any():
        keeps_ties, must_exceed = (
            flags & Legacy.TOP_K_KEEPS_TIES.value != 0,
            flags & Legacy.TOP_P_MUST_EXCEED.value != 0,
        )
        ranked, count = logits.topk(vocab if keeps_ties.any() else int(top_k.max())).values, column(top_k)
        if keeps_ties.any():
            with_ties = (logits >= ranked.gather(1, count - 1)).sum(1, keepdim=True)
            count = torch.where(column(keeps_ties), with_ties, count)
        mass = weigh(ranked).double().cumsum(1)
        slack = np.where(must_exceed, 1 + TOP_P_SLACK, 1 - TOP_P_SLACK)
        goal = column(settings["top_p"]) * mass.gather(1, count - 1) * column(slack)
        short = torch.where(column(must_exceed), mass <= goal, mass < goal).sum(1, keepdim=True)
        count = torch.where(column(settings["top_p"] < 1), torch.minimum(count, short + 1), count)
        cut = ranked.gather(1, count - 1)
        above, level = logits > cut, logits == cut
        keep &= above | (level & (level.cumsum(1) <= count - above.sum(1, keepdim=True)))
    weights = weigh(logits)
    keep &= weights >= column(settings["min_p"])
    running = weights.masked_fill_(~keep, 0).double().cumsum(1)
    # A parallel scan can round past the goal on an id of no weight, so only weighted ids may be picked.
    passed = (running > column(uniforms(settings)) * running[:, -1:]) & (weights > 0)
    found, first = passed.max(1)
    return torch.where(found, first, weights.argmax(1)), keep.sum(1)
