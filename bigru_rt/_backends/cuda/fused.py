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

    def gru_step(self, gates: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor, *fused: Tensor) -> Tensor:
        if (
            "gru" not in self._usable
            or _count(hidden) > GRU_LINES
            or (fused and fused[1].dtype != weight.dtype)
        ):
            return super().gru_step(gates, hidden, weight, bias, *fused)
        return self._gru(gates, hidden, weight, bias, None, 1, *fused).view(hidden.shape)

    def gru_sequence(
        self, gates: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor, lengths: Tensor | None
    ) -> Tensor:
        if "gru" not in self._usable or len(hidden) > GRU_LINES:
            return super().gru_sequence(gates, hidden, weight, bias, lengths)
        return self._gru(gates, hidden, weight, bias, lengths, gates.shape[1])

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
