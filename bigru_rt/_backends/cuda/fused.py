"""The fused operations on a GPU. Whatever a kernel does not take goes to its plain definition."""

from __future__ import annotations

import math
from collections.abc import Container
from typing import Any

import torch
from torch import Tensor

from ..._plan.ops import ACTIVATIONS
from ..pytorch.kernels import Kernels
from .arguments import Array, Matrix, Weights
from .device import Gpu

# Up to these, reading the weights once for every four lines should beat a cuBLAS product. Not yet tuned.
LINEAR_LINES = 8
GRU_LINES = 16


def _count(x: Tensor) -> int:
    return math.prod(x.shape[:-1])


def _lines(x: Tensor) -> Matrix:
    return Matrix(x.reshape(_count(x), x.shape[-1]))


class FusedKernels(Kernels):
    def __init__(self, gpu: Gpu, usable: Container[str]) -> None:
        self._gpu, self._usable = gpu, usable

    def linear(self, x: Tensor, weight: Tensor, addend: Tensor, activation: str) -> Tensor:
        if "linear" not in self._usable or _count(x) > LINEAR_LINES:
            return super().linear(x, weight, addend, activation)
        output = x.new_empty(addend.shape)
        sizes = (_count(x), len(weight), ACTIVATIONS.index(activation))
        self._gpu.launch("linear", _lines(x), _lines(addend), Weights(weight), Array(output), *sizes)
        return output

    def gru_gates(self, given: Tensor, own: Tensor, hidden: Tensor) -> Tensor:
        if "gates" not in self._usable:
            return super().gru_gates(given, own, hidden)
        output = hidden.new_empty(hidden.shape)
        operands = map(_lines, (given, own, hidden))
        self._gpu.launch("gates", *operands, Array(output), _count(hidden), hidden.shape[-1])
        return output

    def recurrent_step(
        self, gates: Tensor, state: Tensor, weight: Tensor, bias: Tensor, *fused: Tensor, cell: str = "gru"
    ) -> Tensor:
        if not self._takes(cell, state) or (fused and fused[1].dtype != weight.dtype):
            return super().recurrent_step(gates, state, weight, bias, *fused, cell=cell)
        return self._gru(gates, state, weight, bias, None, 1, *fused).view(state.shape)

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
        if not self._takes(cell, first):
            return super().recurrent_sequence(gates, first, weight, bias, lengths, *projection, cell=cell)
        return self._gru(gates, first, weight, bias, lengths, gates.shape[1])

    def _takes(self, cell: str, state: Tensor) -> bool:
        return cell == "gru" and "gru" in self._usable and _count(state) <= GRU_LINES

    def _gru(
        self,
        gates: Tensor,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        lengths: Tensor | None,
        length: int,
        x: Tensor | None = None,
        input_weight: Tensor | None = None,
    ) -> Tensor:
        lines, width = _count(hidden), weight.shape[-1]
        output = hidden.new_empty((lines, length, hidden.shape[-1]))
        self._gpu.launch(
            "gru",
            _lines(gates),
            _lines(hidden if hidden.stride(-1) == 1 else hidden.contiguous()),
            Weights(weight),
            Array(bias),
            Matrix(None) if x is None else _lines(x),
            Weights(input_weight),
            Array(None if lengths is None else lengths.contiguous(), torch.int64),
            Array(output),
            *(lines, length, hidden.shape[-1] // width, width),
        )
        return output

    def attention(self, *operands: Any) -> Tensor:
        keys, values = operands[0], operands[3]
        if "attention" not in self._usable or not keys.numel() or not values.numel():
            return super().attention(*operands)
        return self._gpu.attention(*operands)
