"""Modes that watch a user's loop choose its tokens, and choose others for it."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._plan.graph import Node
from .arguments import map_arguments, name_of, to_array, unwatched
from .recorder import Recorder

_CHOOSERS = ("argmax", "max", "topk")
_CONSUMERS = ("embedding", "one_hot", "scatter", "scatter_", "index_select", "__getitem__", "__setitem__")
FEWEST_STEPS = 4


class Enough(BaseException):
    """Leaves the user's loop. Not an Exception, so that the loop's own handlers let it pass."""


class Cut(NamedTuple):
    """Where one step of a loop ends and the next begins."""

    sites: set[tuple[Hashable, int]]  # the calls that choose a token, each with the number of scores
    tables: set[Hashable]  # the look-ups that read it
    bos_id: int | None


def _site(name: str) -> Hashable:
    frame = sys._getframe(2)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", __package__ or "")):
        frame = frame.f_back
    return name, frame.f_code, frame.f_lasti


def _choice(name: str, args: Any, kwargs: Any, result: Any) -> tuple[Tensor, Tensor] | None:
    """The scores and the index, if this call picked the best of one line of floats."""
    scores = args[0] if args else kwargs.get("input")
    index = result[1] if isinstance(result, tuple) else result
    is_line = (
        isinstance(scores, Tensor) and scores.is_floating_point() and 1 < scores.numel() == max(scores.shape)
    )
    if name not in _CHOOSERS or not is_line or index.dtype != torch.int64 or index.numel() != 1:
        return None
    return (scores, index) if kwargs.get("largest", True) else None


def _single_indices(args: Any, kwargs: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> None:
        is_tensor = isinstance(leaf, Tensor) and leaf.numel() == 1 and not leaf.is_floating_point()
        if is_tensor or isinstance(leaf, int):
            found.append(leaf)

    map_arguments((args, kwargs), note)
    return found


class _Watcher(TorchFunctionMode):
    """Calls `chose` after each choice of a best index, and `consuming` before each use of a single index."""

    def chose(self, site: Hashable, scores: Tensor, index: Tensor) -> None:
        raise NotImplementedError

    def consuming(self, table: Hashable, index: Any) -> None:
        raise NotImplementedError

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, kwargs = name_of(function), kwargs or {}
        if name in _CONSUMERS:
            with unwatched():
                tables = (
                    x.shape for x in (*args, *kwargs.values()) if isinstance(x, Tensor) and x.numel() > 1
                )
                table = name, next(tables, None)
                for index in _single_indices(args, kwargs):
                    self.consuming(table, index)
        result = function(*args, **kwargs)
        if name in _CHOOSERS:
            site = _site(name)
            with unwatched():
                if choice := _choice(name, args, kwargs, result):
                    self.chose(site, *choice)
        return result


class Search(_Watcher):
    """Plants a telltale id at each choice, and sees which ones reach a look-up."""

    def __init__(self, avoid: set[int]) -> None:
        super().__init__()
        self.reached: Counter[tuple[Hashable, int]] = Counter()  # by site and width
        self.tables: set[Hashable] = set()
        self.before: list[tuple[Hashable, int]] = []  # look-ups ahead of the first choice
        self._avoid, self._calls = avoid, 0
        self._planted: dict[int, tuple[Tensor, list[tuple[Hashable, int]]]] = {}

    def chose(self, site: Hashable, scores: Tensor, index: Tensor) -> None:
        self._calls += 1
        if self._calls > 8 * FEWEST_STEPS:
            raise Enough
        width = scores.numel()
        same = [token for token, (seen, _) in self._planted.items() if torch.equal(seen, scores.flatten())]
        free = [token for token in range(min(width, 64)) if token not in self._avoid] or [0]
        free = [token for token in free if token > 4] or free
        token = same[0] if same else free[self._calls % len(free)]
        if not same:
            self._planted[token] = scores.flatten().clone(), []
        self._planted[token][1].append((site, width))
        index.fill_(token)

    def consuming(self, table: Hashable, index: Any) -> None:
        if not self._calls and isinstance(index, Tensor):
            self.before.append((table, int(index)))
        if int(index) in self._planted:
            self.reached.update(self._planted[int(index)][1])
            self.tables.add(table)


class Driver(_Watcher):
    """Feeds the loop these tokens, then its own, and keeps the scores of each step."""

    def __init__(self, cut: Cut, tokens: Sequence[int], steps: int, recorder: Recorder | None) -> None:
        super().__init__()
        self.tokens, self.scores, self.nodes = list(tokens), list[np.ndarray](), list[Node]()
        self._cut, self._steps, self._recorder = cut, steps, recorder
        self._was_consumed = True
        self.failed = False

    def chose(self, site: Hashable, scores: Tensor, index: Tensor) -> None:
        if (site, scores.numel()) not in self._cut.sites:
            return
        if self._was_consumed:
            self.scores.append(to_array(scores).flatten())
            if self._recorder:
                self.nodes.append(self._recorder.node_of(scores))
            if len(self.scores) >= self._steps:
                raise Enough
            if len(self.tokens) <= len(self.scores):
                self.tokens.append(int(index))
        self._was_consumed = False
        index.fill_(self.tokens[len(self.scores)])
        if self._recorder:
            self._recorder.feed(index, len(self.scores) + 1)

    def consuming(self, table: Hashable, index: Any) -> None:
        if table not in self._cut.tables:
            return
        if self.scores:
            self._was_consumed = True
            return
        recorder = self._recorder
        is_bos = isinstance(index, Tensor) and int(index) == self._cut.bos_id
        if (
            recorder
            and is_bos
            and not recorder.trace.phase
            and recorder.trace.is_constant(recorder.node_of(index))
        ):
            recorder.feed(index, 1)
