"""Modes that watch a user's loop choose its tokens, and choose others for it."""

from __future__ import annotations

import enum
import sys
from collections import Counter, defaultdict
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._plan import build
from .._plan.graph import Node
from .arguments import map_arguments, name_of, to_array, unwatched
from .numbers import plain
from .recorder import Recorder

_RANKERS = ("argmax", "max", "topk", "sort", "argsort")
_CONSUMERS = ("embedding", "one_hot", "scatter", "scatter_", "index_select", "__getitem__", "__setitem__")
FEWEST_STEPS = 4


class Enough(BaseException):
    """Leaves the user's loop. Not an Exception, so that the loop's own handlers let it pass."""


class Rule(enum.Enum):
    BEST = enum.auto()
    FIRST_OF_SEVERAL = enum.auto()
    DRAW = enum.auto()  # from weights over the vocabulary
    RANKED_DRAW = enum.auto()  # from weights over a ranking's first tokens, as top-k and top-p sampling do


class Site(NamedTuple):
    """A call that chooses a token."""

    place: Hashable  # in the user's code
    rule: Rule
    width: int  # of the vocabulary


class Ranking(NamedTuple):
    ids: Tensor
    width: int


class Choice(NamedTuple):
    site: Site
    scores: Tensor  # of a draw, its weights
    chosen: Tensor  # an index of one element; what is written to it is what the loop goes on with
    ranking: Ranking | None = None  # which tokens the scores are for

    def over_vocabulary(self) -> np.ndarray:
        scores = to_array(self.scores).flatten()
        if self.ranking is None:
            return scores
        spread = np.zeros(self.site.width, np.float32)
        spread[self.ranking.ids.flatten().tolist()] = scores
        return spread

    def node(self, recorder: Recorder) -> Node:
        scores = recorder.node_of(self.scores)
        if self.ranking is None:
            return scores
        return build.put(build.full((self.site.width,), 0), recorder.node_of(self.ranking.ids), scores)


class Cut(NamedTuple):
    """Where one step of a loop ends and the next begins."""

    sites: set[Site]
    tables: set[Hashable]  # the look-ups that read it
    bos_id: int

    @property
    def width(self) -> int:
        return next(iter(self.sites)).width

    @property
    def samples(self) -> bool:
        return any(site.rule in (Rule.DRAW, Rule.RANKED_DRAW) for site in self.sites)


def _place() -> Hashable:
    frame = sys._getframe(1)
    while frame.f_back and frame.f_globals.get("__name__", "").startswith(("torch.", __package__ or "")):
        frame = frame.f_back
    return frame.f_code, frame.f_lasti


def _is_line(scores: Any) -> bool:
    with unwatched():
        return (
            isinstance(scores, Tensor)
            and scores.is_floating_point()
            and 1 < scores.numel() == max(scores.shape)
        )


def _argument(args: Any, kwargs: Any, position: int, name: str, default: Any = None) -> Any:
    return args[position] if len(args) > position else kwargs.get(name, default)


def _place_of_best(name: str, args: Any, kwargs: Any, ids: Tensor) -> int | None:
    """Where the best of a line of scores is, among the indices that a call has returned."""
    scores = _argument(args, kwargs, 0, "input")
    with unwatched():
        if ids.dtype != torch.int64 or not ids.numel():
            return None
        if name in ("sort", "argsort"):
            is_along_line = scores.shape[_argument(args, kwargs, 1, "dim", -1)] > 1
            return None if not is_along_line else 0 if _argument(args, kwargs, 2, "descending") else -1
        if name == "topk":
            dim = _argument(args, kwargs, 2, "dim")
            is_ordered = ids.numel() == 1 or _argument(args, kwargs, 4, "sorted", True)
            is_along_line = scores.shape[-1 if dim is None else dim] > 1
            return 0 if is_along_line and is_ordered and _argument(args, kwargs, 3, "largest", True) else None
        return 0 if ids.numel() == 1 else None


def _single_indices(args: Any, kwargs: Any) -> list[Any]:
    found: list[Any] = []

    def note(leaf: Any) -> None:
        is_tensor = isinstance(leaf, Tensor) and leaf.numel() == 1 and not leaf.is_floating_point()
        if is_tensor or isinstance(leaf, int):
            found.append(leaf)

    map_arguments((args, kwargs), note)
    return found


class _Watcher(TorchFunctionMode):
    """Calls `chose` after each choice of an index, and `consuming` before each use of a single index."""

    _ranking: Ranking | None = None  # the latest

    def watches(self, site: Site) -> bool:
        return True

    def chose(self, choice: Choice) -> None:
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
        scores = _argument(args, kwargs, 0, "input")
        is_draw = name == "multinomial" and _argument(args, kwargs, 1, "num_samples") == 1
        if is_draw and _is_line(scores) and (index := self._draw(scores)) is not None:
            return index
        result = function(*args, **kwargs)
        if name in _RANKERS and _is_line(scores):
            ids = result[1] if isinstance(result, tuple) else result
            if (best := _place_of_best(name, args, kwargs, ids)) is not None:
                self._ranked(scores, ids, best)
        return result

    def _ranked(self, scores: Tensor, ids: Tensor, best: int) -> None:
        with unwatched():
            is_single = ids.numel() == 1
            site = Site(_place(), Rule.BEST if is_single else Rule.FIRST_OF_SEVERAL, scores.numel())
        if not is_single:
            self._ranking = Ranking(ids, site.width)
        if self.watches(site):
            self._tell(Choice(site, scores, ids if is_single else ids.view(-1)[best]))

    def _draw(self, weights: Tensor) -> Tensor | None:
        """Stands in for a draw that is watched. What it would give is never used."""
        ranking, place = self._ranking, _place()
        with unwatched():
            direct = Site(place, Rule.DRAW, weights.numel())
            fits = ranking is not None and ranking.ids.numel() == direct.width
        ranked = Site(place, Rule.RANKED_DRAW, ranking.width) if ranking and fits else None
        if not self.watches(direct) and not (ranked and self.watches(ranked)):
            return None
        index = weights.argmax(-1, keepdim=True)
        if self.watches(direct):
            self._tell(Choice(direct, weights, index))
        else:
            index.zero_()
        if ranking and ranked and self.watches(ranked):
            with unwatched():
                drawn = int(index)
            self._tell(Choice(ranked, weights, ranking.ids.view(-1)[drawn], ranking))
        return index

    def _tell(self, choice: Choice) -> None:
        with unwatched():
            self.chose(choice)


class Search(_Watcher):
    """Plants a telltale id at each choice, and sees which ones reach a look-up."""

    def __init__(self, avoid: set[int]) -> None:
        super().__init__()
        self.reached: Counter[Site] = Counter()
        self.tables: dict[Site, set[Hashable]] = defaultdict(set)  # that each has reached
        self.before: list[tuple[Hashable, int]] = []  # look-ups ahead of the first choice
        self._avoid, self._calls = avoid, 0
        self._planted: dict[int, tuple[np.ndarray, list[Site]]] = {}

    def cut(self) -> Cut | None:
        # A place in a ranking is looked up too, but it is no token.
        ranked = {site.place for site in self.reached if site.rule is Rule.RANKED_DRAW}
        sites = [site for site in self.reached if site.rule is not Rule.DRAW or site.place not in ranked]
        if not sites:
            return None
        usual = max(sites, key=lambda site: (self.reached[site], site.width))
        sites = [site for site in sites if (site.rule, site.width) == (usual.rule, usual.width)]
        tables = set[Hashable]().union(*(self.tables[site] for site in sites))
        bos_id = next((token for table, token in reversed(self.before) if table in tables), 0)
        return Cut(set(sites), tables, bos_id)

    def chose(self, choice: Choice) -> None:
        self._calls += 1
        if self._calls > 12 * FEWEST_STEPS:
            raise Enough
        scores, site = choice.over_vocabulary(), choice.site
        same = [
            token
            for token, (seen, sites) in self._planted.items()
            if sites[0].rule is site.rule and np.array_equal(seen, scores)
        ]
        free = [token for token in range(min(site.width, 64)) if token not in self._avoid] or [0]
        free = [token for token in free if token > 4] or free
        token = same[0] if same else free[self._calls % len(free)]
        if not same:
            self._planted[token] = scores.copy(), []
        self._planted[token][1].append(site)
        choice.chosen.fill_(token)

    def consuming(self, table: Hashable, index: Any) -> None:
        if not self._calls and isinstance(index, Tensor):
            self.before.append((table, int(index)))
        for site in self._planted[int(index)][1] if int(index) in self._planted else ():
            self.reached[site] += 1
            self.tables[site].add(table)


class Driver(_Watcher):
    """Feeds the loop these tokens, then its likeliest, and keeps the scores of each step."""

    def __init__(self, cut: Cut, tokens: Sequence[int], steps: int, recorder: Recorder | None) -> None:
        super().__init__()
        self.tokens, self.scores, self.nodes = list(tokens), list[np.ndarray](), list[Node]()
        self._cut, self._steps, self._recorder = cut, steps, recorder
        self._was_consumed = True
        self._expected: int | None = None  # the first of several, until the loop reads it
        self.passed_over: int | None = None  # such a token, where the loop went on with another
        self.failed = False

    def watches(self, site: Site) -> bool:
        return site in self._cut.sites

    def chose(self, choice: Choice) -> None:
        if self._was_consumed:
            if self._expected is not None:
                self.passed_over = self._expected
            self.scores.append(choice.over_vocabulary())
            if self._recorder:
                self.nodes.append(choice.node(self._recorder))
            if len(self.scores) >= self._steps:
                raise Enough
            if len(self.tokens) <= len(self.scores):
                self.tokens.append(int(choice.chosen))
        self._was_consumed = False
        choice.chosen.fill_(self.tokens[len(self.scores)])
        if choice.site.rule is Rule.FIRST_OF_SEVERAL:
            self._expected = self.tokens[len(self.scores)]
        if self._recorder:
            self._recorder.feed(choice.chosen, len(self.scores) + 1)

    def consuming(self, table: Hashable, index: Any) -> None:
        if table not in self._cut.tables:
            return
        if self.scores:
            self._was_consumed = True
            if self._expected is not None and int(plain(index)) == self._expected:
                self._expected = None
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
