"""Embeddings, normalisation, dropout and dot-product attention."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch

from ..._plan import build, ops
from ..._plan.graph import Node
from ..trace import Unsupported
from .products import linear, matmul
from .reductions import mean, norm, reduce, softmax
from .registry import apply, call, expand, rule
from .shapes import offsets_from_diagonal, transpose


@rule("embedding")
def embedding(
    input: Node, weight: Node, padding_idx: Any = None, max_norm: float | None = None, norm_type: float = 2,
    scale_grad_by_freq: bool = False, sparse: bool = False,
) -> Node:  # fmt: skip
    if max_norm is not None:
        length = norm(weight, norm_type, 1, keepdim=True)
        shrunk = apply("mul", weight, apply("div", max_norm, apply("add", length, 1e-7)))
        weight = apply("where", apply("lt", max_norm, length), shrunk, weight)
    return build.take(weight, 0, input)


@rule("dropout dropout1d dropout2d dropout3d alpha_dropout feature_alpha_dropout feature_dropout")
def dropout(x: Node, p: float = 0.5, training: bool = True, train: bool | None = None) -> Node:
    if p and (training if train is None else train):
        raise Unsupported("dropout in training mode")
    return x


def _affine(x: Node, weight: Node | None, bias: Node | None) -> Node:
    x = x if weight is None else apply("mul", x, weight)
    return x if bias is None else apply("add", x, bias)


def _standardised(x: Node, first: int, eps: float) -> Node:
    """Over all axes from `first` on."""
    lines = build.along(build.flatten(x, first), -1, functools.partial(ops.layer_norm, eps=eps))
    return build.reshape(lines, x.shape)


def _by_channel(x: Node, weight: Node | None, bias: Node | None) -> Node:
    return build.move(_affine(build.move(x, 1, -1), weight, bias), -1, 1)


@rule("layer_norm")
def layer_norm(
    x: Node, normalized_shape: Sequence[int], weight: Any = None, bias: Any = None, eps: float = 1e-5
) -> Node:
    return _affine(_standardised(x, x.rank - len(normalized_shape), eps), weight, bias)


@rule("rms_norm")
def rms_norm(x: Node, normalized_shape: Sequence[int], weight: Any = None, eps: float | None = None) -> Node:
    power = mean(apply("mul", x, x), list(range(-len(normalized_shape), 0)), keepdim=True)
    floor = torch.finfo(call.get().result.dtype).eps if eps is None else eps
    return _affine(apply("div", x, apply("sqrt", apply("add", power, floor))), weight, None)


@rule("group_norm")
def group_norm(x: Node, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Node:
    groups = build.reshape(x, (x.shape[0], num_groups, x.shape[1] // num_groups, *x.shape[2:]))
    return _by_channel(build.reshape(_standardised(groups, 2, eps), x.shape), weight, bias)


@rule("batch_norm")
def batch_norm(
    x: Node, running_mean: Any, running_var: Any, weight: Any = None, bias: Any = None,
    training: bool = False, momentum: Any = None, eps: float = 1e-5,
) -> Node:  # fmt: skip
    if training:
        if running_mean is not None:
            raise Unsupported("batch norm in training mode")
        return _by_channel(build.move(_standardised(build.move(x, 1, 0), 1, eps), 0, 1), weight, bias)
    scale = apply("div", weight or 1, apply("sqrt", apply("add", running_var, eps)))
    return _by_channel(x, scale, apply("sub", bias or 0, apply("mul", running_mean, scale)))


@rule("instance_norm")
def instance_norm(
    x: Node, running_mean: Any = None, running_var: Any = None, weight: Any = None, bias: Any = None,
    use_input_stats: bool = True, momentum: Any = None, eps: float = 1e-5,
) -> Node:  # fmt: skip
    if use_input_stats:
        return _by_channel(_standardised(x, 2, eps), weight, bias)
    return batch_norm(x, running_mean, running_var, weight, bias, eps=eps)


@rule("_weight_norm")
def weight_norm(v: Node, g: Node, dim: int = 0) -> Node:
    others = [k for k in range(v.rank) if k != dim]
    return apply("mul", v, apply("div", g, norm(v, 2, others, keepdim=True)))


def _real(position: int, name: str) -> Any:
    args, options = call.get().args, call.get().options
    return args[position] if position < len(args) else options.get(name)


def _attention_weights(query: Node, key: Node, biases: list[Node], scale: Any, zero_if_masked: bool) -> Node:
    scale = apply("div", 1, apply("sqrt", query.shape[-1])) if scale is None else scale
    scores = matmul(apply("mul", query, scale), transpose(key))
    for bias in biases:
        scores = apply("add", scores, bias)
    weights = softmax(scores, -1)
    if biases and zero_if_masked:
        weights = apply("where", apply("eq", reduce("max", scores, -1, True), -math.inf), 0, weights)
    return weights


@rule("scaled_dot_product_attention")
def dot_product_attention(
    query: Node, key: Node, value: Node, attn_mask: Any = None, dropout_p: float = 0, is_causal: bool = False,
    scale: Any = None,
) -> Node:  # fmt: skip
    biases = []
    if attn_mask is not None:
        is_bool = _real(3, "attn_mask").dtype == torch.bool
        biases.append(apply("where", attn_mask, 0, -math.inf) if is_bool else attn_mask)
    if is_causal:
        ahead = apply("lt", 0, offsets_from_diagonal(query.shape[-2], key.shape[-2]))
        biases.append(apply("where", ahead, -math.inf, 0))
    return matmul(dropout(_attention_weights(query, key, biases, scale, True), dropout_p), value)


@rule("multi_head_attention_forward")
def multi_head_attention(
    query: Node, key: Node, value: Node, width: int, heads: int, in_weight: Any, in_bias: Any, bias_k: Any,
    bias_v: Any, add_zero_attn: bool, dropout_p: float, out_weight: Node, out_bias: Any, *, training: bool,
    key_padding_mask: Any, need_weights: bool, attn_mask: Any, average_attn_weights: bool, **rest: Any,
) -> tuple[Node, Node | None]:  # fmt: skip
    if query.rank != 3 or bias_k or bias_v or add_zero_attn or rest["static_k"] or rest["static_v"]:
        raise Unsupported("these options of multi-head attention")
    length, rows, _ = query.shape

    def projected(k: int, x: Node) -> Node:
        separate = rest["use_separate_proj_weight"]
        weight = rest[f"{'qkv'[k]}_proj_weight"] if separate else build.narrow(in_weight, 0, k * width, width)
        x = linear(x, weight, in_bias and build.narrow(in_bias, 0, k * width, width))
        return build.arrange(build.reshape(x, (*x.shape[:2], heads, width // heads)), (1, 2, 0, 3))

    def bias(name: str, mask: Node) -> Node:
        return apply("where", mask, -math.inf, 0) if call.get().options[name].dtype == torch.bool else mask

    biases = []
    if attn_mask is not None:
        mask = (
            attn_mask
            if attn_mask.rank == 2
            else build.reshape(attn_mask, (rows, heads, *attn_mask.shape[1:]))
        )
        biases.append(bias("attn_mask", mask))
    if key_padding_mask is not None:
        biases.append(bias("key_padding_mask", build.arrange(key_padding_mask, (0, None, None, 1))))
    weights = _attention_weights(projected(0, query), projected(1, key), biases, None, not need_weights)
    mixed = matmul(
        dropout(weights, dropout_p, training), projected(2, expand(value, (key.shape[0], *value.shape[1:])))
    )
    output = linear(
        build.reshape(build.arrange(mixed, (2, 0, 1, 3)), (length, rows, width)), out_weight, out_bias
    )
    return output, (mean(weights, 1) if average_attn_weights else weights) if need_weights else None
