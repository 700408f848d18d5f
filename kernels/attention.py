"""Bahdanau attention in one launch: add, tanh, score, masked online softmax and context.

No [rows, length, width] tensor is made. Each program serves one row and one block of the context.
"""

# Triton reads a kernel's annotations as types of its own, so only constants carry one.
# mypy: allow-untyped-defs, allow-incomplete-defs

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

WARPS = 8
_BLOCK_TIMES = 32
_WIDEST_BLOCK = 256


# What changes with the length is not specialised on, since each variant would be compiled anew.
@triton.jit(do_not_specialize=["padded", "bias_row", "mask_row", "query_row"])
def attention_kernel(
    keys, query, energy, values, bias, mask, lengths, scores, output, fill, padded,
    keys_row, keys_time, query_row, energy_row, values_row, values_time,
    bias_row, bias_time, mask_row, mask_time,
    WIDTH: tl.constexpr, CONTEXT: tl.constexpr, RAGGED: tl.constexpr,
    BLOCK_TIMES: tl.constexpr, BLOCK_WIDTH: tl.constexpr, BLOCK_CONTEXT: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    to_write = tl.where(tl.program_id(1) == 0, padded, 0)  # a row's first program writes its weights
    columns = tl.program_id(1) * BLOCK_CONTEXT + tl.arange(0, BLOCK_CONTEXT)
    length = padded
    if RAGGED:
        length = tl.minimum(tl.load(lengths + row), padded).to(tl.int32)

    best = tl.full((1,), float("-inf"), tl.float32)
    shift = tl.zeros((1,), tl.float32)
    total = tl.zeros((1,), tl.float32)
    context = tl.zeros((BLOCK_CONTEXT,), tl.float32)
    start = 0
    while start < length:
        times = (start + tl.arange(0, BLOCK_TIMES)).to(tl.int64)
        live = times < length
        value_places = row * values_row + times[:, None] * values_time + columns[None, :]
        value = tl.load(values + value_places, mask=live[:, None] & (columns < CONTEXT)[None, :], other=0.0)
        score = tl.load(bias + row * bias_row + times * bias_time, mask=live, other=0.0)
        hidden = tl.load(mask + row * mask_row + times * mask_time, mask=live, other=0.0)
        for first in range(0, WIDTH, BLOCK_WIDTH):
            units = first + tl.arange(0, BLOCK_WIDTH)
            real = units < WIDTH
            key_places = row * keys_row + times[:, None] * keys_time + units[None, :]
            key = tl.load(keys + key_places, mask=live[:, None] & real[None, :], other=0.0)
            asked = tl.load(query + row * query_row + units, mask=real, other=0.0)
            weight = tl.load(energy + row * energy_row + units, mask=real, other=0.0)
            score += tl.sum((2 * tl.sigmoid(2 * (key + asked[None, :])) - 1) * weight[None, :], axis=1)
        score = tl.where(live, tl.where(hidden == 0, score, fill), float("-inf"))
        tl.store(scores + row * padded + times, score, mask=live & (times < to_write))

        new_best = tl.maximum(best, tl.max(score, axis=0))
        shift = tl.where(new_best == float("-inf"), 0.0, new_best)  # all may be masked so far
        decay = tl.exp(best - shift)
        share = tl.exp(score - shift)
        total = total * decay + tl.sum(share, axis=0)
        context = context * decay + tl.sum(share[:, None] * value, axis=0)
        best = new_best
        start += BLOCK_TIMES

    line = output + row * (CONTEXT + padded)
    tl.store(line + columns, context / tl.where(length > 0, total, 1.0), mask=columns < CONTEXT)
    tl.debug_barrier()  # other threads of this program wrote the scores
    start = 0
    while start < to_write:
        places = start + tl.arange(0, BLOCK_TIMES)
        saved = tl.load(scores + row * padded + places, mask=places < length, other=0.0)
        weights = tl.where(places < length, tl.exp(saved - shift) / total, 0.0)
        tl.store(line + CONTEXT + places, weights, mask=places < padded)
        start += BLOCK_TIMES


def constants(width: int, context: int, ragged: bool) -> dict[str, Any]:
    blocks = [min(triton.next_power_of_2(max(n, 16)), _WIDEST_BLOCK) for n in (width, context)]
    sizes = {"BLOCK_TIMES": _BLOCK_TIMES, "BLOCK_WIDTH": blocks[0], "BLOCK_CONTEXT": blocks[1]}
    return {"WIDTH": width, "CONTEXT": context, "RAGGED": ragged, **sizes}


def attention(
    keys: Tensor,
    query: Tensor,
    energy: Tensor,
    values: Tensor,
    bias: Tensor,
    mask: Tensor,
    fill: float,
    lengths: Tensor | None,
    kernel: Any = attention_kernel,
) -> Tensor:
    """float32 [rows, context + length]: the context, then the weights. It runs on the current device.

    keys is [rows, length, width], query and energy [rows, width], values [rows, length, context], and bias
    and mask [rows, length], all float32 and not empty. `lengths` is contiguous int64 [rows], or None.
    """
    keys, query, energy, values = (
        x if x.stride(-1) == 1 else x.contiguous() for x in (keys, query, energy, values)
    )
    (rows, padded, width), context = keys.shape, values.shape[2]
    scores = torch.empty((rows, padded), dtype=torch.float32, device=keys.device)
    output = torch.empty((rows, context + padded), dtype=torch.float32, device=keys.device)
    fixed = constants(width, context, lengths is not None)
    kernel[rows, triton.cdiv(context, fixed["BLOCK_CONTEXT"])](
        keys, query, energy, values, bias, mask, scores if lengths is None else lengths, scores, output,
        float(fill), padded, *keys.stride()[:2], query.stride(0), energy.stride(0), *values.stride()[:2],
        *bias.stride(), *mask.stride(), **fixed, num_warps=WARPS,
    )  # fmt: skip
    return output
