"""The fused operations on a GPU. Whatever a kernel does not take goes to its plain definition."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from ..._plan.ops import ACTIVATIONS
from ..._plan.ops.recurrent import GATES
from ..pytorch.kernels import Kernels
from .arguments import Array, Matrix, Weights
from .device import Gpu

# The kernels read the weights once for every four lines. Up to either of these, that costs less on an H100
# than cuBLAS and the launches around it. A cell spares more launches, so it is allowed more multiply-adds.
FEW_LINES = 8
FEW_MULTIPLY_ADDS = 2**24
_CELL_ALLOWANCE = 3
_WARP_LOAD = 128  # a warp reads this many weights at once, so a narrower line costs as much


def _count(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def _lines(x: Tensor) -> Matrix:
    return Matrix(x.reshape(_count(x), x.shape[-1]))


def _is_small(x: Tensor, *weights: Tensor, allowance: int = 1) -> bool:
    each_line = sum(_count(weight) * max(weight.shape[-1], _WARP_LOAD) for weight in weights)
    return _count(x) <= FEW_LINES or _count(x) * each_line <= allowance * FEW_MULTIPLY_ADDS


class FusedKernels(Kernels):
    def __init__(self, gpu: Gpu, usable: Container[str]) -> None:
        self._gpu, self._usable = gpu, usable

    def linear(self, x: Tensor, weight: Tensor, addend: Tensor, activation: str) -> Tensor:
        if "linear" not in self._usable or not _is_small(x, weight):
            return super().linear(x, weight, addend, activation)
        output = x.new_empty(addend.shape)
        sizes = (_count(x), len(weight), ACTIVATIONS.index(activation))
        self._gpu.launch("linear", _lines(x), _lines(addend), Weights(weight), Array(output), *sizes)
        return output

    def gates(self, given: Tensor, own: Tensor, state: Tensor, cell: str) -> Tensor:
        if "gates" not in self._usable or cell not in ("gru", "lstm"):
            return super().gates(given, own, state, cell)
        width, is_lstm = given.shape[-1] // GATES[cell], cell == "lstm"
        output = state.new_empty((*state.shape[:-1], width * (1 + is_lstm)))
        operands = map(_lines, (given, own, state[..., -width:]))
        self._gpu.launch("gates", *operands, Array(output), _count(state), width, is_lstm)
        return output

    def recurrent_step(
        self, gates: Tensor, state: Tensor, weight: Tensor, bias: Tensor, *fused: Tensor, cell: str = "gru"
    ) -> Tensor:
        weights = (weight, *fused[1:])
        is_small = _is_small(state, *weights, allowance=_CELL_ALLOWANCE)
        if cell not in self._usable or not is_small or weights[-1].dtype != weight.dtype:
            return super().recurrent_step(gates, state, weight, bias, *fused, cell=cell)
        output = self._recurrent(cell, gates[..., None, :], state, weight[None], bias, None, *fused)
        return output.view(*state.shape[:-1], -1)

    def recurrent_sequence(
        self,
        gates: Tensor,
        first: Tensor,
        weight: Tensor,
        bias: Tensor,
        lengths: Tensor | None,
        *projection: Tensor,
        cell: str = "gru",
    ) -> Tensor:
        if cell not in self._usable or projection or not _is_small(first, weight, allowance=_CELL_ALLOWANCE):
            return super().recurrent_sequence(gates, first, weight, bias, lengths, *projection, cell=cell)
        return self._recurrent(cell, gates, first, weight, bias, lengths)

    def _recurrent(
        self,
        cell: str,
        gates: Tensor,
        state: Tensor,
        weight: Tensor,
        bias: Tensor,
        lengths: Tensor | None,
        x: Tensor | None = None,
        input_weight: Tensor | None = None,
    ) -> Tensor:
        lines, length, directions = _count(state), gates.shape[-2], len(weight)
        width = weight.shape[1] // GATES[cell]
        output = state.new_empty((lines, length, directions * width * (1 + (cell == "lstm"))))
        self._gpu.launch(
            cell,
            _lines(gates),
            _lines(state if state.stride(-1) == 1 else state.contiguous()),
            Weights(weight),
            Array(bias),
            Matrix(None) if x is None else _lines(x),
            Weights(input_weight),
            Array(None if lengths is None else lengths.contiguous(), torch.int64),
            Array(output),
            *(lines, length, directions, width),
        )
        return output

    def attention(self, *operands: Any) -> Tensor:
        keys, values = operands[0], operands[3]
        if "attention" not in self._usable or not keys.numel() or not values.numel():
            return super().attention(*operands)
        return self._gpu.attention(*operands)
