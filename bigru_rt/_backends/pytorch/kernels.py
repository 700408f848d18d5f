"""The plain definitions of the fused operations. A device's own kernels subclass them."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional as F

ACTIVATIONS = {"none": lambda x: x, "relu": torch.relu_, "tanh": torch.tanh_, "sigmoid": torch.sigmoid_}


class Kernels:
    """Operands are as in `_plan/ops` with a leading row axis, and may have any strides.

    Weights have no row axis and may be 16-bit. `lengths` is int64 [rows], or None where nothing is padded.
    """

    def linear(self, x: Tensor, weight: Tensor, addend: Tensor, activation: str) -> Tensor:
        return ACTIVATIONS[activation](F.linear(x, weight.float()).add_(addend))

    def gru_gates(self, given: Tensor, own: Tensor, hidden: Tensor) -> Tensor:
        """The new state, from the input's and the state's side of the gates."""
        width = hidden.shape[-1]
        reset, keep = (given[..., : 2 * width] + own[..., : 2 * width]).sigmoid_().chunk(2, -1)
        new = torch.addcmul(given[..., 2 * width :], reset, own[..., 2 * width :]).tanh_()
        return torch.addcmul(new, keep, hidden - new)

    def gru_step(self, gates: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor, *fused: Tensor) -> Tensor:
        given = self.linear(fused[0], fused[1], gates, "none") if fused else gates
        return self.gru_gates(given, F.linear(hidden, weight.float(), bias), hidden)

    def gru_sequence(
        self, gates: Tensor, hidden: Tensor, weight: Tensor, bias: Tensor, lengths: Tensor | None
    ) -> Tensor:
        """gates [lines, length, d * 3h] and hidden [lines, d * h], with a length for each line."""
        (lines, length, _), (ways, _, width) = gates.shape, weight.shape

        def in_running_order(x: Tensor) -> Tensor:
            """[ways, lines, length, n], with time reversed for the second direction."""
            return x if ways == 1 else torch.stack([x[0], x[1].flip(1)])

        given = in_running_order(gates.unflatten(2, (ways, -1)).permute(2, 0, 1, 3))
        if lengths is not None:
            times = torch.arange(length, dtype=torch.int64, device=gates.device)
            idle = in_running_order((times >= lengths[:, None])[None, :, :, None].expand(ways, -1, -1, -1))
        state = hidden.unflatten(1, (ways, width)).transpose(0, 1)
        matrices, states = weight.float().transpose(1, 2), []
        for t in range(length):
            new = self.gru_gates(given[:, :, t], torch.baddbmm(bias[:, None], state, matrices), state)
            state = new if lengths is None else torch.where(idle[:, :, t], state, new)
            states.append(state)
        output = in_running_order(torch.stack(states, 2))
        return output.permute(1, 2, 0, 3).reshape(lines, length, ways * width)

    def attention(
        self,
        keys: Tensor,
        query: Tensor,
        energy: Tensor,
        values: Tensor,
        bias: Tensor,
        mask: Tensor,
        fill: float,
        lengths: Tensor | None,
    ) -> Tensor:
        scores = torch.bmm((keys + query[:, None]).tanh_(), energy[:, :, None])[:, :, 0].add_(bias)
        scores.masked_fill_(mask != 0, fill)
        if lengths is None:
            weights = scores.softmax(-1)
        else:
            padding = torch.arange(keys.shape[1], dtype=torch.int64, device=keys.device) >= lengths[:, None]
            weights = scores.masked_fill_(padding, -math.inf).softmax(-1).masked_fill_(padding, 0)
            values = values.masked_fill(padding[:, :, None], 0)
        return torch.cat([torch.bmm(weights[:, None], values)[:, 0], weights], 1)
