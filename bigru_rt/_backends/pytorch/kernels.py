"""The plain definitions of the fused operations. A device's own kernels subclass them."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from .products import product

ACTIVATIONS = {"none": lambda x: x, "relu": torch.relu_, "tanh": torch.tanh_, "sigmoid": torch.sigmoid_}


class Kernels:
    """Operands are as in `_plan/ops` with a leading row axis, and may have any strides.

    Weights have no row axis and may be 16-bit. `lengths` is int64 [rows], or None where nothing is padded.
    """

    def linear(self, x: Tensor, weight: Tensor, addend: Tensor, activation: str) -> Tensor:
        return ACTIVATIONS[activation](product(x, weight.float().T).add_(addend))

    def convolution(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        stride: tuple[int, int],
        dilation: tuple[int, int],
        pool: tuple[int, int],
        activation: str,
    ) -> Tensor:
        """As a product of windows. cuDNN would round to TF32, and may spread a NaN out of the padding."""
        groups, _, *kernel, channels = weight.shape
        windows = x.unflatten(-1, (groups, channels))
        for taps, step, gap in zip(kernel, stride, dilation):  # each turn adds an axis at the end
            windows = windows.unfold(-4, gap * (taps - 1) + 1, step)[..., ::gap]
        lines = windows.movedim(-3, -1).flatten(-3)  # [..., groups, a filter's weights]
        filters = weight.flatten(2)
        if groups == 1:
            result = self.linear(lines[..., 0, :], filters[0], bias.expand(*lines.shape[:-2], -1), activation)
        else:
            sums = product(lines.flatten(0, -3).transpose(0, 1), filters.float().mT).transpose(0, 1)
            result = ACTIVATIONS[activation](sums.reshape(*lines.shape[:-2], len(bias)) + bias)
        for axis, block in zip((-3, -2), pool):  # no activation changes which value is largest
            result = result if block == 1 else result.unfold(axis, block, block).amax(-1)
        return result

    def gates(self, given: Tensor, own: Tensor, state: Tensor, cell: str) -> Tensor:
        """The new state, from the input's and the state's side of the gates."""
        if cell == "gru":
            width = state.shape[-1]
            reset, keep = (given[..., : 2 * width] + own[..., : 2 * width]).sigmoid_().chunk(2, -1)
            new = torch.addcmul(given[..., 2 * width :], reset, own[..., 2 * width :]).tanh_()
            return torch.addcmul(new, keep, state - new)
        if cell != "lstm":
            return ACTIVATIONS[cell](given + own)
        admit, keep, new, show = (given + own).unflatten(-1, (4, -1)).unbind(-2)
        memory = torch.addcmul(keep.sigmoid() * state[..., -new.shape[-1] :], admit.sigmoid(), new.tanh())
        return torch.cat([show.sigmoid() * memory.tanh(), memory], -1)

    def recurrent_step(
        self, gates: Tensor, state: Tensor, weight: Tensor, bias: Tensor, *fused: Tensor, cell: str = "gru"
    ) -> Tensor:
        given = self.linear(fused[0], fused[1], gates, "none") if fused else gates
        own = self.linear(state[..., : weight.shape[1]], weight, bias.expand(gates.shape), "none")
        return self.gates(given, own, state, cell)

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
        """gates [sequences, length, n] and the first state [sequences, m], with a length for each."""
        length, (directions, _, width) = gates.shape[1], weight.shape

        def in_running_order(x: Tensor) -> Tensor:
            """[directions, sequences, length, n], with time reversed for the second direction."""
            return x if directions == 1 else torch.stack([x[0], x[1].flip(1)])

        def by_direction(x: Tensor) -> Tensor:
            return x.unflatten(-1, (directions, x.shape[-1] // directions)).movedim(-2, 0)

        given = in_running_order(by_direction(gates))
        if lengths is not None:
            is_padding = torch.arange(length, dtype=torch.int64, device=gates.device) >= lengths[:, None]
            idle = in_running_order(is_padding[None, :, :, None].expand(directions, -1, -1, -1))
        state = torch.cat([*map(by_direction, first.tensor_split([directions * width], -1))], -1)
        matrices, *projections = (x.float().transpose(1, 2) for x in (weight, *projection))
        states = []
        for t in range(length):
            own = product(state[..., :width], matrices).add_(bias[:, None])
            new = self.gates(given[:, :, t], own, state, cell)
            if projections:
                unprojected, memory = new.chunk(2, -1)
                new = torch.cat([product(unprojected, projections[0]), memory], -1)
            state = new if lengths is None else torch.where(idle[:, :, t], state, new)
            states.append(state)
        output = in_running_order(torch.stack(states, 2))
        return torch.cat([x.movedim(0, -2).flatten(-2) for x in output.tensor_split([width], -1)], -1)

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
        scores = product((keys + query[:, None]).tanh_(), energy[:, :, None])[:, :, 0].add_(bias)
        scores.masked_fill_(mask != 0, fill)
        if lengths is None:
            weights = scores.softmax(-1)
        else:
            padding = torch.arange(keys.shape[1], dtype=torch.int64, device=keys.device) >= lengths[:, None]
            weights = scores.masked_fill_(padding, -math.inf).softmax(-1).masked_fill_(padding, 0)
            values = values.masked_fill(padding[:, :, None], 0)
        return torch.cat([product(weights[:, None], values)[:, 0], weights], 1)
