"""What the API asks of a backend. Everything crosses as NumPy arrays on the host.

The API has checked types and ranges. A backend reports trouble with one row as a `Fault` and goes on with
the others; a faulted row is dead, is skipped by later calls, and its results are unspecified.
"""

from __future__ import annotations

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

import numpy as np

SETTINGS = np.dtype(
    [
        ("seed", np.uint64),
        ("stream", np.uint64),
        ("position", np.int64),  # output tokens before this call
        ("max_new_tokens", np.int64),  # in this call; with 0 the row is left as it is, its prefix unfed
        ("min_new_tokens", np.int64),  # below this position, EOS ids are banned and stop sequences ignored
        ("top_k", np.int64),  # 0 keeps all
        ("top_p", np.float64),
        ("min_p", np.float32),
        ("temperature", np.float32),
        ("repetition_penalty", np.float32),
        ("presence_penalty", np.float32),
        ("frequency_penalty", np.float32),
        ("flags", np.uint32),
    ]
)
SEEN = np.dtype([("token", np.int64), ("in_prompt", np.int64), ("in_output", np.int64)])  # repeats add up
BIAS = np.dtype([("token", np.int64), ("bias", np.float64)])  # one entry a token; -inf bans it, even +inf


class Legacy(enum.IntFlag):
    """The sampling rules that `bigru_rt.compat` keeps."""

    COMPOUND_REPETITION = 1  # the penalty applies once for each occurrence, in prompt and output
    TOP_K_KEEPS_TIES = 2  # all that equal the k-th best stay
    TOP_P_MUST_EXCEED = 4  # the shortest prefix whose mass is above top_p


class Finish(enum.IntEnum):
    """Give NumPy the `value`: on Python 3.11 it can swallow a Ctrl-C while it inspects an enum."""

    RUNNING = 0
    EOS = 1
    STOP = 2
    LENGTH = 3
    FAULT = 4


class Cause(enum.IntEnum):
    GUARD = 1  # `detail` is the guard's reason, or the host call's label
    SHAPE = 2  # the row's sizes do not fit the plan
    INDEX = 3  # `detail` reads "index 57 is outside [0, 53)"
    NAN = 4  # among the logits, after bias and penalties
    ALL_BANNED = 5


class Fault(NamedTuple):
    row: int
    cause: Cause
    detail: str = ""


class Ragged(NamedTuple):
    """Row i is `data[offsets[i]:offsets[i + 1]]`. A single row stands for every row."""

    data: np.ndarray  # int64, unless said otherwise
    offsets: np.ndarray  # int64

    @staticmethod
    def of(rows: Sequence[Any], dtype: Any = np.int64) -> Ragged:
        arrays = [np.asarray(row, dtype) for row in rows]
        offsets = np.cumsum([0, *map(len, arrays)], dtype=np.int64)
        return Ragged(np.concatenate(arrays) if arrays else np.empty(0, dtype), offsets)

    def row(self, index: int) -> np.ndarray:
        index = index if len(self.offsets) > 2 else 0
        return self.data[self.offsets[index] : self.offsets[index + 1]]

    def select(self, rows: Sequence[int] | np.ndarray) -> Ragged:
        return Ragged.of([self.row(i) for i in rows], self.data.dtype) if len(self.offsets) > 2 else self


class Batch(NamedTuple):
    symbols: np.ndarray  # int64 [rows, plan.input_symbols]; there is at least one row
    columns: list[
        np.ndarray
    ]  # for each input, all rows' elements end to end: float32, C-contiguous, any rank


@dataclass(slots=True)
class Request:
    """How to sample. Without `streams_count_up`, one record of settings is the same for every row.

    The draw for a row is made with Philox4x32-10, key (seed low, seed high) and counter (position low,
    position high, stream low, stream high): `u = ((word0 << 32 | word1) >> 11) / 2**53`. With float32 weights
    `exp((logit - best) / temperature)`, it picks the first kept id whose running sum exceeds `u * total`.
    top_p is reached at `top_p * total * (1 - 1e-9)`, and exceeded above `top_p * total * (1 + 1e-9)`.
    min_p keeps weights >= min_p. The lowest id among +inf logits wins outright.
    """

    settings: np.ndarray  # SETTINGS [1] or [rows]
    streams_count_up: bool = False  # row i adds i to its `stream`
    seen: Ragged | None = None  # SEEN: the tokens before this call; the prefix is not counted by itself
    bias: Ragged | None = None  # BIAS
    # The rest is for decoding only.
    prefix: Ragged | None = None  # fed first; the scores after its last token give the first draw
    logits: np.ndarray | None = None  # float32 [rows, vocab]: for the first draw of rows with an empty prefix
    eos: np.ndarray | None = None  # int64 ids within the vocabulary
    stops: Ragged | None = None  # sequences, each of which ends any row whose output ends with it
    tail: Ragged | None = None  # each row's last output tokens before this call, for `stops`
    pad_id: int = 0
    logprobs: bool = False  # log_softmax of the step's logits, before bias, penalties and temperature
    attention: bool = False  # only with a prefix for every row, and where the plan has `attention`


class Decoded(NamedTuple):
    """The tokens of one call. A row's last token has been drawn but not fed."""

    tokens: np.ndarray  # int64 [rows, longest], with `pad_id` after each row's end; faulted rows keep theirs
    lengths: np.ndarray  # int64 [rows]
    finish: np.ndarray  # uint8 [rows] of Finish
    kept: np.ndarray  # int64 [rows]: how many tokens the filters left at the row's last draw
    logprobs: np.ndarray | None  # float32 [rows, longest], 0 after the end
    attention: list[np.ndarray] | None  # for each row, float32 [its tokens, its length]
    faults: list[Fault]


class Hypothesis(NamedTuple):
    tokens: np.ndarray
    logprobs: np.ndarray
    score: float
    finish: Finish


class Decoding(Protocol):
    def run(self, steps: int) -> Decoded:
        """Draw up to `steps` more tokens for each running row. Memory follows the tokens drawn."""
        ...


class Rows(Protocol):
    """The state of a batch. One thread uses it at a time. After an exception it is thrown away."""

    def __len__(self) -> int: ...

    def step(self, tokens: np.ndarray) -> tuple[np.ndarray, list[Fault]]:
        """Feed int64 [rows]; return the step's `scores`, float32 [rows, vocab]."""
        ...

    def feed(self, tokens: Ragged) -> list[Fault]:
        """Feed each row its tokens, which may be none, without computing scores."""
        ...

    def score(self, tokens: Ragged, targets: Ragged) -> tuple[np.ndarray, list[Fault]]:
        """Feed the tokens; return each target's log-probability, laid out as `targets.data`.

        Both have one entry for each row, and the same offsets.
        """
        ...

    def select(self, rows: np.ndarray) -> Rows:
        """An independent copy of these rows, repeats allowed. Cheap: the start's results are shared."""
        ...

    def decode(self, request: Request) -> Decoding:
        """Begin to decode; running it advances these rows."""
        ...

    def beam_search(
        self, request: Request, beams: int, length_penalty: float
    ) -> tuple[list[list[Hypothesis]], list[Fault]]:
        """Up to `beams` hypotheses for each row, best first. The rows are left as they were.

        Every row has a prefix. Temperature and filters are ignored. A continuation's sum is its parent's plus
        its log_softmax after bias, bans and penalties. Each step ranks all finite continuations by sum (ties:
        earlier parent, lower id) and walks down until `beams` unfinished ones go on; one that ends (EOS or
        stop sequence) becomes a hypothesis if it is among the first `beams`. Its score is
        `sum / length**length_penalty`. At `max_new_tokens` those that go on become hypotheses too. A row
        stops early once it has `beams` hypotheses and no running sum could beat the worst at any length.
        """
        ...

    def read_slots(self) -> list[list[np.ndarray] | None]:
        """Each row's slots, in their own shapes; None for a row that has not been fed yet."""
        ...

    def write_slots(self, slots: list[list[np.ndarray] | None]) -> None:
        """The reverse, on rows fresh from `prefill`. Raises ValueError if a shape is wrong."""
        ...


class Engine(Protocol):
    """A plan, ready to run. Any number of threads may call it at once."""

    def describe(self) -> list[str]:
        """Lines for `explain()`: where it runs, and what it chose."""
        ...

    def forward(self, batch: Batch) -> tuple[list[np.ndarray | list[np.ndarray]], list[Fault]]:
        """Each output as float32 [rows, *shape] where the rows agree in shape, else as a list of rows."""
        ...

    def prefill(self, batch: Batch) -> tuple[Rows, list[Fault]]: ...

    def generate(self, batch: Batch, request: Request) -> Decoded:
        """Prefill and decode to the end."""
        ...
