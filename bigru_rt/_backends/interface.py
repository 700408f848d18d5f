"""What every backend offers: an `Engine`, and its `Session`s. Everything crosses as NumPy arrays on the host.

A backend reports trouble with one row as a `Fault` and goes on with the others. A faulted row is skipped by
later calls, and its results are unspecified, but its history stays right.
"""

from __future__ import annotations

import abc
import enum
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import numpy as np

if TYPE_CHECKING:
    from .._text import Spellings

SETTINGS = np.dtype(
    [
        ("seed", np.uint64),
        ("stream", np.uint64),
        ("position", np.int64),  # output tokens beyond those of the history
        ("max_new_tokens", np.int64),  # with 0 the row is left as it is, without its prompt
        ("min_new_tokens", np.int64),  # until this many since the prompt, EOS is banned and stops are ignored
        ("top_k", np.int64),  # 0 keeps all
        ("no_repeat_ngram_size", np.int64),  # 0 allows all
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
RECENT_TOKENS = 256  # a history always knows this many of its latest tokens
ENDLESS = 2**62  # steps
MOST_GRAPHED_POSITIONS = 2048  # rows times length, of a start that a GPU runs as one graph
_CHUNK_POSITIONS = 2**16  # rows times length; what the encoder's buffers are sized by

Column: TypeAlias = np.ndarray | list[np.ndarray]  # a list where the rows differ in shape
Slots: TypeAlias = list[np.ndarray] | None  # one row's state; None if it has not been fed
Processor: TypeAlias = Callable[[int, np.ndarray, np.ndarray], np.ndarray]  # (row, tokens, scores) -> scores


def flat(column: Column) -> np.ndarray:
    """Its rows' elements, end to end."""
    return np.concatenate([row.ravel() for row in column]) if isinstance(column, list) else column.ravel()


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
    INDEX = 3  # `value` is outside [0, size)
    NAN = 4  # among the logits, after bias and penalties
    ALL_BANNED = 5


class Fault(NamedTuple):
    row: int
    cause: Cause
    detail: str = ""
    value: float = 0
    size: int = 0


class Frames(NamedTuple):
    """The chunks of some live streams, end to end."""

    values: np.ndarray  # float32 [frames, width]
    lengths: list[int]

    def chunks(self) -> list[np.ndarray]:
        return np.split(self.values, np.cumsum(self.lengths[:-1], dtype=np.int64))


Fed = tuple[Frames, np.ndarray, list[Fault]]  # what streams give: frames, a summary for each, and faults


class Ragged(NamedTuple):
    """Row i is `data[offsets[i]:offsets[i + 1]]`. A single row stands for every row."""

    data: np.ndarray  # int64, unless said otherwise
    offsets: np.ndarray  # int64

    @staticmethod
    def of(rows: Sequence[Any], dtype: Any = np.int64) -> Ragged:
        arrays = [np.asarray(row, dtype) for row in rows]
        offsets = np.cumsum([0, *map(len, arrays)], dtype=np.int64)
        return Ragged(np.concatenate(arrays) if arrays else np.empty(0, dtype), offsets)

    @staticmethod
    def of_matrix(matrix: np.ndarray) -> Ragged:
        return Ragged(matrix.flatten(), np.arange(len(matrix) + 1) * matrix.shape[1])

    @property
    def rows(self) -> int:
        return len(self.offsets) - 1

    def row(self, index: int) -> np.ndarray:
        index = index if len(self.offsets) > 2 else 0
        return self.data[self.offsets[index] : self.offsets[index + 1]]

    def select(self, rows: Sequence[int] | np.ndarray) -> Ragged:
        return Ragged.of([self.row(i) for i in rows], self.data.dtype) if len(self.offsets) > 2 else self


@dataclass(slots=True)
class Batch:
    """The inputs of some rows. A backend reads each column's elements in order, as float32."""

    symbols: np.ndarray  # int64 [rows, plan.input_symbols]
    columns: Sequence[Column]
    numbers: np.ndarray | None = None  # of the rows as the user counts them, if that is not from 0
    misfit: str | None = None  # why the plan cannot take these shapes, though the model might
    is_batch_first: bool = False  # given so, though the model has its rows elsewhere; the results follow

    @staticmethod
    def without_inputs(rows: int) -> Batch:
        return Batch(np.empty((rows, 0), np.int64), [])

    def __len__(self) -> int:
        return len(self.symbols)

    def number(self, row: int) -> int:
        return row if self.numbers is None else int(self.numbers[row])

    def select(self, rows: np.ndarray) -> Batch:
        columns = [[c[k] for k in rows] if isinstance(c, list) else c[rows] for c in self.columns]
        return Batch(
            self.symbols[rows], columns, rows if self.numbers is None else self.numbers[rows], self.misfit
        )

    def copy(self) -> Batch:
        """One that later changes to the user's arrays do not reach."""
        columns = [[row.copy() for row in c] if isinstance(c, list) else c.copy() for c in self.columns]
        return Batch(self.symbols, columns, self.numbers, self.misfit, self.is_batch_first)

    def chunks(self, most_rows: int) -> Iterator[tuple[np.ndarray, Batch]]:
        """Runs of rows small enough that memory does not grow with the batch."""
        positions = np.cumsum(self.symbols.sum(1))
        begin = 0
        while begin < len(self):
            limit = (positions[begin - 1] if begin else 0) + _CHUNK_POSITIONS
            fitting = int(np.searchsorted(positions, limit, "right"))
            rows = np.arange(begin, min(max(fitting, begin + 4), begin + most_rows, len(self)))
            yield rows, self.select(rows)
            begin += len(rows)

    def is_one_chunk(self, most_rows: int) -> bool:
        rows = len(self.symbols)
        return 0 < rows <= 4 or (0 < rows <= most_rows and self.symbols.sum() <= _CHUNK_POSITIONS)


class History(NamedTuple):
    """What one row has been given and has drawn. Its state follows from this and its inputs."""

    tokens: np.ndarray = np.empty(0, np.int64)  # the latest, or all of them if `is_whole`
    unfed: int = 0  # how many of the last wait for the model
    counts: np.ndarray = np.empty(0, SEEN)  # of all tokens, but for a BOS that opens the row
    position: int = 0  # the number of tokens drawn
    prompted_at: int = 0  # the position when it was last given tokens
    finish: int = Finish.RUNNING.value  # EOS or STOP until it is given more
    is_whole: bool = True  # until it grows beyond RECENT_TOKENS while nothing needs all of it
    rule_needs_all: bool = False  # by its last request


class Search(NamedTuple):
    beams: int
    length_penalty: float = 1.0
    early_stopping: bool | str = "never"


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
    seen: Ragged | None = None  # SEEN: for a sampler alone, which has no history to count
    bias: Ragged | None = None  # BIAS
    dense_bias: np.ndarray | None = None  # float32 [1 or rows, vocab]
    # The rest is for decoding only.
    bos_id: int | None = None  # given first to a row that has had no token
    prompt: Ragged | None = None
    eos: Sequence[int] = ()
    pad_id: int = 0
    stops: Ragged | None = None  # each ends a row whose output since its prompt ends with it
    stop_texts: Ragged | None = None  # bytes; each ends a row once the `spellings` of that output hold it
    spellings: Spellings | None = None
    bad_words: Ragged | None = None  # the last token of each is banned after the others
    processor: Processor | None = None  # has the last word before temperature and filters
    logprobs: bool = False  # log_softmax of the step's logits, before bias, penalties and temperature
    attention: bool = False  # only where the plan has `attention`
    search: Search | None = None
    on_step: Callable[[], None] | None = None  # after each step, or GPU graph; what it raises ends the call
    on_feed: Callable[[], None] | None = None  # the same, for the steps that only feed the prompt

    def select(self, rows: np.ndarray) -> Request:
        """The request for some of its rows, with a record of its own for each."""
        chosen = replace(self, streams_count_up=False)
        chosen.settings = self.settings[rows if len(self.settings) > 1 else np.zeros_like(rows)]
        if self.streams_count_up:
            chosen.settings["stream"] += rows.astype(np.uint64)
        chosen.seen, chosen.bias, chosen.prompt = (
            x and x.select(rows) for x in (self.seen, self.bias, self.prompt)
        )
        if self.dense_bias is not None and len(self.dense_bias) > 1:
            chosen.dense_bias = self.dense_bias[rows]
        if processor := self.processor:
            chosen.processor = lambda row, tokens, scores: processor(int(rows[row]), tokens, scores)
        return chosen


class Decoded(NamedTuple):
    """The tokens of one call. A row's last token has been drawn but not fed."""

    tokens: np.ndarray  # int64 [rows, longest], with `pad_id` after each row's end; faulted rows keep theirs
    lengths: np.ndarray  # int64 [rows]
    finish: np.ndarray  # uint8 [rows] of Finish
    kept: np.ndarray  # int64 [rows]: how many tokens the filters left at the row's last draw
    logprobs: np.ndarray | None  # float32 [rows, longest], 0 after the end
    attention: list[np.ndarray] | None  # for each row, float32 [its tokens, its length]
    faults: list[Fault]

    @staticmethod
    def blank(rows: int, longest: int, request: Request) -> Decoded:
        return Decoded(
            np.full((rows, longest), request.pad_id, np.int64),
            np.zeros(rows, np.int64),
            np.full(rows, Finish.LENGTH.value, np.uint8),
            np.zeros(rows, np.int64),
            np.zeros((rows, longest), np.float32) if request.logprobs else None,
            [np.zeros((0, 0), np.float32)] * rows if request.attention else None,
            [],
        )

    @staticmethod
    def joined(rows: int, pieces: Sequence[tuple[np.ndarray, Decoded]], request: Request) -> Decoded:
        """Results for some of a batch's rows each, as one. A row's later pieces go on from its earlier."""
        if len(pieces) == 1:
            return pieces[0][1]
        lengths = np.zeros(rows, np.int64)
        for places, piece in pieces:
            lengths[places] += piece.lengths
        whole = Decoded.blank(rows, int(lengths.max(initial=0)), request)
        for places, piece in pieces:
            drawn = np.nonzero(np.arange(piece.tokens.shape[1]) < piece.lengths[:, None])
            owners = places[drawn[0]]
            targets = owners, whole.lengths[owners] + drawn[1]
            whole.tokens[targets] = piece.tokens[drawn]
            if whole.logprobs is not None and piece.logprobs is not None:
                whole.logprobs[targets] = piece.logprobs[drawn]
            if whole.attention is not None:
                for place, weights in zip(places, piece.attention or ()):
                    whole.attention[place] = weights
            whole.lengths[places] += piece.lengths
            whole.finish[places], whole.kept[places] = piece.finish, piece.kept
        return whole


class Hypothesis(NamedTuple):
    tokens: np.ndarray
    logprobs: np.ndarray
    score: float
    finish: Finish


class Session(abc.ABC):
    """Some rows in the midst of decoding. One thread uses it at a time. After an exception it is thrown away.

    Tokens wait in a row's history until a call needs the model to have read them.
    """

    @abc.abstractmethod
    def __len__(self) -> int: ...

    @abc.abstractmethod
    def append(self, tokens: Ragged, bos_id: int | None = None) -> None:
        """Gives each row its tokens, which may be none, as a prompt."""

    @abc.abstractmethod
    def feed(self, spared: int = 0) -> list[Fault]:
        """Feeds each row all of its waiting tokens but the last `spared`."""

    @abc.abstractmethod
    def scores(self) -> tuple[np.ndarray, list[Fault]]:
        """Feeds all that wait, at least one a row. Gives the last step's scores, float32 [rows, vocab]."""

    @abc.abstractmethod
    def score(self, targets: Ragged) -> tuple[np.ndarray, list[Fault]]:
        """Feeds all that wait. A row's n targets are scored after its last n; laid out as `targets.data`."""

    @abc.abstractmethod
    def begin(self, request: Request) -> None:
        """Gives each row its prompt, and the rules for `decode` or `beam_search`.

        Raises ValueError if a rule looks further back than a row's history goes.
        """

    @abc.abstractmethod
    def decode(self, steps: int = ENDLESS) -> Decoded:
        """Draws up to `steps` more tokens for each running row. Memory follows the tokens drawn."""

    @abc.abstractmethod
    def beam_search(self) -> tuple[list[list[Hypothesis]], list[Fault]]:
        """Up to `beams` hypotheses for each row, best first. The rows draw nothing themselves.

        Temperature and filters are ignored. A continuation's sum is its parent's plus its log_softmax after
        bias and penalties, as bad words, n-grams and the processor leave it. Each step ranks all finite
        continuations by sum (ties: earlier parent, lower id) and walks down until `beams` unfinished ones go
        on; one that ends becomes a hypothesis if it is among the first `beams`. Its score is
        `sum / length**length_penalty`. At `max_new_tokens` those that go on become hypotheses too.
        A row with `beams` hypotheses stops: at once if `early_stopping` is True; if it is False, when no
        running sum beats the worst at its present length; otherwise when none could at any length.
        """

    @abc.abstractmethod
    def fork(self, rows: np.ndarray | None = None) -> Session:
        """A cheap copy of all rows or of these, repeats allowed. It does not have the request."""

    @abc.abstractmethod
    def histories(self) -> list[History]: ...

    @abc.abstractmethod
    def slots(self) -> list[Slots]: ...

    @abc.abstractmethod
    def restore(self, histories: Sequence[History], slots: Sequence[Slots]) -> None:
        """The reverse of those two, on rows fresh from `prefill`. Raises ValueError if a shape is wrong."""

    def step(self, tokens: np.ndarray) -> tuple[np.ndarray, list[Fault]]:
        """The scores after one more token for each row."""
        self.append(Ragged(tokens, np.arange(len(tokens) + 1)))
        return self.scores()


class Engine(Protocol):
    """A plan, ready to run on batches of at least one row. Any number of threads may call it at once."""

    def describe(self) -> list[str]:
        """Lines for `explain()`: where it runs, and what it chose."""
        ...

    def forward(self, batch: Batch) -> tuple[list[Column], list[Fault]]:
        """Each output as float32 [rows, *shape] where the rows agree in shape, else as a list of rows."""
        ...

    def prefill(self, batch: Batch, keep_tokens: bool = False) -> tuple[Session, list[Fault]]:
        """Runs the start. With `keep_tokens` the histories stay whole, so that a row can move."""
        ...

    def generate(self, batch: Batch, request: Request) -> Decoded:
        """Prefills, begins and decodes to the end."""
        ...


@runtime_checkable
class PreparesShapes(Protocol):
    """An engine on which the first requests of each shape are slow."""

    def warm_up(self, batch: Batch, request: Request | None) -> None:
        """Prepares for this batch and for any with fewer or shorter rows. A forward pass has no request."""
        ...
