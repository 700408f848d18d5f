"""The memory that the resident kernel is given."""

from __future__ import annotations

from collections.abc import Callable

import torch
from torch import Tensor

from ..._plan.graph import Node
from ..pytorch.program import Program
from ..resident import Stored, Unsupported
from .arguments import WEIGHT_TYPES


class DeviceConstants:
    """A program's constants as the kernel reads them. It keeps them alive."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._padded: dict[Node, Tensor] = {}
        self._checked: set[Node] = set()

    def address(self, node: Node) -> int:
        constant = self._program.constants[node]
        if node not in self._checked and (constant.view(torch.int32) == -1).any():
            raise Unsupported("a constant with the NaN that marks a value as missing")
        self._checked.add(node)
        return constant.data_ptr()

    def matrix(self, node: Node, depth: int) -> Stored:
        weight = self._padded.get(node, self._program.weights[node])
        if depth % 4 and node not in self._padded:
            weight = self._padded[node] = torch.nn.functional.pad(weight.view(-1, depth), (0, -depth % 4))
        return Stored(weight.data_ptr(), WEIGHT_TYPES.index(weight.dtype), weight.element_size())


class Memory:
    """Floats on the device or the host. It only grows, and then forgets what it held."""

    def __init__(self, allocate: Callable[[int], Tensor], least: int) -> None:
        """`least` is enough for usual requests, since growing takes longer than they do."""
        self._allocate, self._least, self._size = allocate, least, 0
        self._tensor: Tensor | None = None

    def reserve(self, size: int) -> int:
        """Returns its address."""
        if size > self._size:
            self._size, self._tensor = 0, None
            self._tensor = self._allocate(max(1 << (size - 1).bit_length(), self._least))
            self._size, self._address = len(self._tensor), self._tensor.data_ptr()
            if self._tensor.is_cpu:
                self.floats = self._tensor.numpy()
                self.bytes = self.floats.data.cast("B")
        return self._address
