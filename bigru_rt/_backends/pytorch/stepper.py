"""The one primitive that a session in Python needs of a model: feed a token to some of the rows."""

from __future__ import annotations

import abc
import enum
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from ..interface import Fault, Slots


class Want(enum.Flag):
    NOTHING = 0
    SCORES = 1
    LOGITS = 2
    ATTENTION = 4


class Stepped(NamedTuple):
    """One entry for each row that was fed, in order. What was not wanted may be None."""

    scores: Tensor | None = None  # float32 [fed rows, vocab]: what the model's step returns
    logits: Tensor | None = None  # float32 [fed rows, vocab]: what the sampler reads
    attention: list[np.ndarray] | None = None  # float32 [the row's length]
    faults: Sequence[Fault] = ()  # `row` counts within the whole batch; that row's entries may be anything


class Stepper(abc.ABC):
    """The model's state for each row of a batch."""

    def __init__(self, vocab: int, dead: np.ndarray) -> None:
        self.vocab = vocab
        self.dead = dead  # bool [rows]: those that have a fault

    def __len__(self) -> int:
        return len(self.dead)

    @abc.abstractmethod
    def advance(self, rows: np.ndarray, tokens: np.ndarray, want: Want) -> Stepped:
        """`rows` is ascending, not empty, and names no dead row. The results are only read."""

    @abc.abstractmethod
    def select(self, rows: np.ndarray) -> Stepper:
        """A copy of these rows, repeats allowed."""

    def read_slots(self) -> list[Slots]:
        return [None] * len(self)

    def write_slots(self, slots: Sequence[Slots]) -> None:
        if any(saved is not None for saved in slots):
            raise ValueError("the model's own code cannot take a saved state's tensors")

    def note(self, new: Sequence[Fault], faults: list[Fault]) -> None:
        """Marks the rows dead, and adds each one's first fault to `faults`."""
        for fault in new:
            if not self.dead[fault.row]:
                self.dead[fault.row] = True
                faults.append(fault)
