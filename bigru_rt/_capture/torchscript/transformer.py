"""PyTorch's fused attention operators, which scripted layers use in eval mode, in terms of their parts."""

from __future__ import annotations

import functools
import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

_KEY_PADDING = 1  # of the kinds of mask


def attention(
    query: Tensor, key: Tensor, value: Tensor, width: int, heads: int, in_weight: Tensor, in_bias: Tensor,
    out_weight: Tensor, out_bias: Tensor, mask: Tensor | None, need_weights: bool = False,
    average_weights: bool = False, mask_type: int | None = None,
) -> tuple[Tensor, Tensor | None]:  # fmt: skip
    def projected(x: Tensor, part: int) -> Tensor:
        own = slice(part * width, (part + 1) * width)
        return F.linear(x, in_weight[own], in_bias[own]).unflatten(2, (heads, -1)).transpose(1, 2)

    scores = projected(query, 0) / math.sqrt(width // heads) @ projected(key, 1).transpose(2, 3)
    if mask is not None:
        mask = mask[:, None, None] if mask_type == _KEY_PADDING else mask
        scores = scores.masked_fill(mask.bool(), -math.inf)
    weights = scores.softmax(-1)
    output = F.linear((weights @ projected(value, 2)).transpose(1, 2).flatten(2), out_weight, out_bias)
    return output, (weights.mean(1) if average_weights else weights) if need_weights else None


def encoder_layer(
    x: Tensor, width: int, heads: int, in_weight: Tensor, in_bias: Tensor, out_weight: Tensor,
    out_bias: Tensor, use_gelu: bool, norm_first: bool, eps: float, *rest: Any,
) -> Tensor:  # fmt: skip
    scale1, shift1, scale2, shift2, weight1, bias1, weight2, bias2, mask, mask_type = rest
    projections = in_weight, in_bias, out_weight, out_bias

    def attend(x: Tensor) -> Tensor:
        return attention(x, x, x, width, heads, *projections, mask, mask_type=mask_type)[0]

    def feed_forward(x: Tensor) -> Tensor:
        return F.linear((F.gelu if use_gelu else torch.relu)(F.linear(x, weight1, bias1)), weight2, bias2)

    for block, scale, shift in ((attend, scale1, shift1), (feed_forward, scale2, shift2)):
        norm = functools.partial(F.layer_norm, normalized_shape=(width,), weight=scale, bias=shift, eps=eps)
        x = x + block(norm(x)) if norm_first else norm(x + block(x))
    return x
