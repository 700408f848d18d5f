"""Which tokens a bounded context keeps."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._runtime import count, one_of


@dataclass
class ContextWindowConfig:
    """`sliding` keeps the last `max_window` tokens. `sink_sliding` also keeps the first few.

    The three sizes of an attention cache are accepted and unused: a GRU has no such cache.
    """

    max_window: int = 256
    eviction_strategy: str = "sink_sliding"
    n_sink_tokens: int = 4
    embed_dim: int = 64
    n_heads: int = 4
    n_layers: int = 2
    device: Any = "cpu"

    def __post_init__(self) -> None:
        count("max_window", self.max_window)
        count("n_sink_tokens", self.n_sink_tokens, least=0)
        one_of("eviction_strategy", self.eviction_strategy, ("sliding", "sink_sliding"))


class ContextWindowManager:
    def __init__(self, config: ContextWindowConfig | None = None) -> None:
        self.config = config or ContextWindowConfig()
        self.tokens: Tensor | None = None  # the window so far

    def _kept(self, length: int) -> np.ndarray:
        width = self.config.max_window
        if length <= width:
            return np.arange(length)
        # The newest token always stays, or the window could never move.
        sinks = min(self.config.n_sink_tokens, width - 1) * (self.config.eviction_strategy == "sink_sliding")
        return np.r_[:sinks, length - width + sinks : length]

    def evict(self, tokens: Any) -> Tensor:
        """What a window would keep of these tokens, along the last axis. It changes nothing."""
        ids = torch.atleast_1d(torch.as_tensor(tokens))
        return ids[..., torch.from_numpy(self._kept(ids.shape[-1])).to(ids.device)]

    def append_tokens(self, tokens: Any) -> Tensor:
        """Adds tokens, [length] or [rows, length], to the window and returns it."""
        ids = torch.atleast_1d(torch.as_tensor(tokens, dtype=torch.int64, device=self.config.device))
        if self.tokens is not None:
            if ids.shape[:-1] != self.tokens.shape[:-1]:
                raise ValueError(
                    f"tokens of shape {list(ids.shape)} do not fit a window of {list(self.tokens.shape)}"
                )
            ids = torch.cat([self.tokens, ids], -1)
        self.tokens = self.evict(ids)
        return self.tokens

    def reset(self) -> None:
        self.tokens = None


def make_default_context_window(
    max_window: int = 256,
    n_sink: int = 4,
    embed_dim: int = 64,
    n_heads: int = 4,
    n_layers: int = 2,
    device: Any = "cpu",
) -> ContextWindowManager:
    return ContextWindowManager(
        ContextWindowConfig(max_window, "sink_sliding", n_sink, embed_dim, n_heads, n_layers, device)
    )
