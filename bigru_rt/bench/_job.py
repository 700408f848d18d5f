"""What is asked of every engine, and how an engine is driven. None of it needs torch."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, runtime_checkable

import numpy as np

OURS = "bigru_rt"


class UsageError(Exception):
    """Something that the user gave cannot be benchmarked."""


class Request(NamedTuple):
    inputs: tuple[np.ndarray, ...]
    prompt: np.ndarray | None = None

    @property
    def rows(self) -> int:
        return len(self.inputs[0] if self.prompt is None else self.prompt)

    def row(self, k: int) -> Request:
        prompt = None if self.prompt is None else self.prompt[k : k + 1]
        return Request(tuple(x[k : k + 1] for x in self.inputs), prompt)


@dataclass(frozen=True)
class Job:
    requests: list[Request]  # all of one shape
    length: int
    new_tokens: int  # 0 for a forward pass
    bos_id: int | None
    sampling: dict[str, Any]  # empty for greedy decoding

    @property
    def rows(self) -> int:
        return self.requests[0].rows

    def prefix(self, request: Request) -> list[np.ndarray]:
        """The tokens that are fed before the first new one, each [rows]."""
        first = [] if self.bos_id is None else [np.full(request.rows, self.bos_id, np.int64)]
        return first + ([] if request.prompt is None else list(np.ascontiguousarray(request.prompt.T)))


class Runner(Protocol):
    """One engine with one model loaded."""

    def activate(self) -> None:
        """Applies any setting that is global to the process."""

    def run(self, job: Job, request: Request) -> Any:
        """The new tokens [rows, new_tokens], or a forward pass's outputs."""


@runtime_checkable
class Streamer(Protocol):
    def stream(self, job: Job, request: Request) -> Iterator[Any]:
        """Yields once for each step."""


Opener = Callable[[], Runner]  # picklable, so that a fresh process can load the same engine


def brief(error: BaseException) -> str:
    """An exception on one line."""
    text = " ".join(str(error).split())
    return f"{type(error).__name__}: {text[:300]}{'...' * (len(text) > 300)}"
