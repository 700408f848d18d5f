"""`nn.TransformerEncoder` zeroes padded positions, except while a mode watches its calls."""

from __future__ import annotations

import copy
from typing import Any

import torch
from torch import Tensor, nn


def _zeroes_padding(encoder: nn.TransformerEncoder, src: Tensor) -> bool:
    """PyTorch has a dozen conditions for that path, so this asks it."""
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        padding = torch.tensor([[False, True]], device=src.device)
        pair = src.new_ones(1, 2, src.shape[-1])
        return not nn.TransformerEncoder.forward(encoder, pair, src_key_padding_mask=padding)[0, 1].any()


def forward(
    self: nn.TransformerEncoder,
    src: Tensor,
    mask: Tensor | None = None,
    src_key_padding_mask: Tensor | None = None,
    is_causal: Any = None,
) -> Tensor:
    may_differ = torch.overrides.has_torch_function((src,)) and mask is None and src.dim() == 3
    if src_key_padding_mask is None or not may_differ or not self.layers[0].self_attn.batch_first:
        return nn.TransformerEncoder.forward(self, src, mask, src_key_padding_mask, is_causal)
    layers = copy.copy(self)
    vars(layers)["_modules"] = {"layers": self.layers, "norm": None}
    vars(layers).update(norm=None, mask_check=False)
    output = nn.TransformerEncoder.forward(layers, src, None, src_key_padding_mask, is_causal)
    if _zeroes_padding(layers, src):
        padding = src_key_padding_mask != 0
        is_only_at_the_end = (padding.cumsum(1) > 0).eq(padding).all()
        output = output.masked_fill((padding & is_only_at_the_end)[..., None], 0)
    return output if self.norm is None else self.norm(output)
