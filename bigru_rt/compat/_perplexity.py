"""Perplexity over a data loader of paired inputs."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

_LEAK = (
    "evaluate_perplexity gives the model input_ids_b, which is also the target, so the figure is too good. "
    "For an honest one, compile the model and use runtime.score(source, targets=...)"
)


def _logits(
    model: nn.Module, generator: nn.Module | None, batch: Mapping[str, Any], tokenizer: Any, device: Any
) -> Tensor:
    a, b = batch["input_ids_a"].to(device), batch["input_ids_b"].to(device)
    if generator is not None:
        return generator(a, b, target_proof=b, bos_id=tokenizer.bos_id, eos_id=tokenizer.eos_id)["logits"]
    names = ("images", "audios", "attn_mask_a", "attn_mask_b")
    given = {name: None if batch.get(name) is None else batch[name].to(device) for name in names}
    logits = model(a, b, **given, mode="generate")["logits"]
    return logits if logits.dim() == 3 else logits[:, None]  # one distribution then serves every position


@torch.no_grad()
def evaluate_perplexity(
    model: nn.Module,
    dataloader: Iterable[Mapping[str, Any]],
    tokenizer: Any,
    device: Any = "cpu",
    max_batches: int = 10,
    generator: nn.Module | None = None,
) -> dict[str, float]:
    """`loss`, `ppl`, `n_batches` and `used_generator`, for `input_ids_b` without its padding."""
    warnings.warn(_LEAK, UserWarning, stacklevel=3)
    for module in filter(lambda each: each is not None, (model, generator)):
        module.eval()  # type: ignore[union-attr]
    total, tokens, batches = 0.0, 0, 0
    for batch in itertools.islice(dataloader, max(max_batches, 0)):
        logprobs = _logits(model, generator, batch, tokenizer, device).float().log_softmax(-1)
        targets = batch["input_ids_b"].to(logprobs.device)
        counted = targets != tokenizer.pad_id
        if logprobs.shape[1] not in (1, targets.shape[1]):
            raise ValueError(
                f"the model scored {logprobs.shape[1]} positions, but there are {targets.shape[1]} targets"
            )
        picked = logprobs.expand(*targets.shape, -1).gather(-1, (targets * counted)[..., None])[..., 0]
        total -= picked[counted].double().sum().item()
        tokens, batches = tokens + int(counted.sum()), batches + 1
    if not tokens:
        return {"loss": math.inf, "ppl": math.inf, "n_batches": 0}
    loss = total / tokens
    perplexity = torch.tensor(loss, dtype=torch.float64).exp().item()  # inf where math.exp would raise
    return {"loss": loss, "ppl": perplexity, "n_batches": batches, "used_generator": generator is not None}
