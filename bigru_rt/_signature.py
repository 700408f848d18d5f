"""What a compiled model takes and gives, apart from its plan."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from ._plan.sizes import Shape


@dataclass(frozen=True)
class InputSpec:
    name: str
    dtype: str  # PyTorch's name, without its prefix
    shape: Shape  # of one row; each run-time size is a bare symbol
    batch_axis: int = 0  # where the model has its rows. `shape` lacks that axis

    @property
    def is_float(self) -> bool:
        return "float" in self.dtype


@dataclass(frozen=True)
class OutputSpec:
    """A forward pass's output. Rows are joined along `axis`, after one is added there if `adds_axis`."""

    index: int
    dtype: str
    axis: int
    adds_axis: bool
    block: int = 0  # if not 0, the rows take turns along the axis, with this many positions each


@dataclass(frozen=True)
class Signature:
    inputs: tuple[InputSpec, ...]
    # A forward pass:
    outputs: Any = None  # the model's own nest, with an OutputSpec for each tensor
    # A decoder:
    vocabulary: int = 0
    bos_id: int | None = None
    eos_ids: tuple[int, ...] = ()
    pad_id: int = 0
    scores: str = "logits"
    # Either:
    draws_noise: bool = False  # the plan then takes one more input, each row's key
    is_stream: bool = False  # a forward pass that was compiled for live signals
