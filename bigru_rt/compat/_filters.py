"""The sampler's filters, for callers who want the filtered logits themselves."""

from __future__ import annotations

import math
from collections.abc import Mapping

import torch
from torch import Tensor


def _outside_nucleus(logits: Tensor, top_p: float) -> Tensor:
    ranked, ids = logits.sort(dim=-1, descending=True, stable=True)
    is_certain = ranked[:, :1] == math.inf  # softmax would give NaN
    ranked = torch.where(is_certain, torch.where(ranked == math.inf, 0.0, -math.inf), ranked)
    mass = ranked.softmax(-1).cumsum(-1)
    last_kept = (mass <= top_p).sum(-1, keepdim=True)
    is_dropped = torch.arange(logits.shape[-1], device=logits.device) > last_kept
    return torch.empty_like(is_dropped).scatter_(-1, ids, is_dropped)


def apply_sampling_filters(
    logits: Tensor,
    token_counts: Mapping[int, int],
    temperature: float,
    top_k: int,
    top_p: float,
    presence_penalty: float,
    frequency_penalty: float,
) -> tuple[Tensor, dict[str, int]]:
    """New logits [rows, vocab] with -inf for each token that is filtered out, and how many each filter kept.

    Top-k keeps ties, and top-p keeps the shortest prefix whose mass exceeds p. A filter that is off counts 0.
    """
    if logits.dim() != 2:
        raise ValueError(f"logits must have shape [rows, vocab], not {list(logits.shape)}")
    vocabulary, result = logits.shape[1], logits.clone()
    penalties = {
        t: presence_penalty + n * frequency_penalty for t, n in token_counts.items() if 0 <= t < vocabulary
    }
    if penalties:
        result[:, list(penalties)] -= result.new_tensor(list(penalties.values()))
    if temperature > 0:
        result = result / temperature
    counts = {"tokens_after_topk": 0, "tokens_after_topp": 0}
    if 0 < top_k < vocabulary:
        result = result.masked_fill(result < result.topk(top_k).values[:, -1:], -math.inf)
        counts["tokens_after_topk"] = top_k
    if top_p < 1 and len(result):
        dropped = _outside_nucleus(result, top_p)
        result = result.masked_fill(dropped, -math.inf)
        counts["tokens_after_topp"] = vocabulary - int(dropped[0].sum())
    return result, counts
