"""Finds the step inside a user's own decoding loop, and drives that loop with tokens of our choosing."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._plan.graph import Node, Plan, ordered
from .._plan.rewriting import scalar_of
from .loop_watchers import FEWEST_STEPS, Driver, Enough, Search
from .noise import TRIAL_KEY, keyed
from .probes import Row
from .recorder import Recorder
from .sandbox import ModelCopy
from .trace import Unsupported
from .user_model import Decoder

_LOOK_AHEAD = 32
_SWEPT_IDS = 64  # at each end of the vocabulary, where special tokens are


class NoStepFound(ValueError):
    pass


def _tested_ids(guard: Node) -> set[int]:
    """The ids that a guard compares tokens with, if it depends on nothing else."""
    tokens: set[Node] = set()
    ids: set[int] = set()
    for node in ordered([guard]):
        fn, held = node.attrs.get("fn"), [x in tokens for x in node.inputs]
        is_moved = node.op in ("view", "reshape", "concat") or (fn == "where" and not held[0])
        values = [scalar_of(x) for x in node.inputs if x not in tokens]
        if node.op == "fed" or (any(held) and is_moved):
            tokens.add(node)
        elif (
            any(held) and fn in ("eq", "ne") and values and values[0] is not None and math.isfinite(values[0])
        ):
            ids.add(int(values[0]))
        elif any(held) or node.op in ("given", "size", "host", "unsupported"):
            return set()
    return ids


@dataclasses.dataclass
class _LoopCursor:
    """A loop cannot be paused, so it runs again from the start, and on ahead in case we follow it."""

    loop: OwnLoop
    row: Row
    key: Tensor | None
    fed: int = 0
    tokens: list[int] = dataclasses.field(default_factory=list)
    scores: list[np.ndarray] = dataclasses.field(default_factory=list)

    def step(self, token: int) -> np.ndarray:
        if not self.fed and token != self.loop.bos_id:
            raise ValueError(f"the model's loop always begins with token {self.loop.bos_id}, not {token}")
        if self.tokens[self.fed : self.fed + 1] != [token] or len(self.scores) <= self.fed:
            has_strayed = len(self.scores) > self.fed
            steps = self.fed + 1 if has_strayed else 2 * self.fed + _LOOK_AHEAD
            driver = self.loop.drive(self.row, [*self.tokens[: self.fed], token], steps, self.key)
            self.tokens, self.scores = driver.tokens, driver.scores
            if len(self.scores) <= self.fed:
                raise ValueError(f"the model's loop ended after {len(self.scores)} tokens, and cannot go on")
        self.fed += 1
        return self.scores[self.fed - 1].copy()

    def fork(self) -> _LoopCursor:
        return dataclasses.replace(self)


class OwnLoop(Decoder):
    def __init__(
        self, loop: Callable[..., Any], row: Row, eos_ids: Sequence[int], batch_axes: Sequence[int] = ()
    ) -> None:
        super().__init__(loop, batch_axes=batch_axes)
        self.bound: str | None = None  # the parameter that limits the loop
        search = Search(set(eos_ids))
        self._call(row, [search], {})
        if (cut := search.cut()) is None:
            raise NoStepFound(
                "found no decoding step in the function: no index from argmax, max, topk, sort or "
                "multinomial reaches an embedding or a one-hot. Give `compile` a start and a step instead"
            )
        self.cut, self.bos_id, width = cut, cut.bos_id, cut.width
        self.first_token_is_fed = False
        self._plain = [
            self.bos_id,
            *[t for t in (*range(5, width), *range(width)) if t not in eos_ids][:1] * 4096,
        ]
        self._row, self._width = row, width
        self._find_bound(row)
        self.stops = self._find_stops(row, eos_ids)

    def _call(
        self, row: Row, modes: Sequence[Any], options: dict[str, int], model: ModelCopy | None = None
    ) -> None:
        def call(copy: ModelCopy) -> None:
            given = self.arguments(row)
            with contextlib.ExitStack() as stack, contextlib.suppress(Enough):
                for mode in modes:
                    stack.enter_context(mode)
                copy.functions[0](*given, **options)

        self.on_copy(call, model)

    def _options(self, steps: int) -> dict[str, int]:
        return {} if self.bound is None else {self.bound: max(self._usual_bound, steps + 2)}

    def drive(
        self,
        row: Row,
        tokens: Sequence[int],
        steps: int,
        key: Tensor | None = None,
        model: ModelCopy | None = None,
    ) -> Driver:
        driver = Driver(self.cut, tokens, steps, None)
        try:
            self._call(row, [keyed(key), driver], self._options(steps), model)
        except Exception:
            if not driver.scores:  # else it has a longest output, or dislikes a forced token
                raise
            driver.failed = True
        if driver.passed_over is not None:
            raise NoStepFound(
                f"the loop does not always go on with the first of its best tokens: it passed over "
                f"{driver.passed_over}. Give `compile` a start and a step, and `generate` the rule"
            )
        return driver

    def _find_bound(self, row: Row) -> None:
        """An int parameter is the bound if raising it gives the same steps and more."""
        key = torch.tensor(TRIAL_KEY)
        usual = self.drive(row, self._plain, 256, key).scores
        for parameter in self.parameters[len(row) :] if len(usual) < 256 else ():
            if type(parameter.default) is not int and not (
                parameter.default is None and "len" in parameter.name
            ):
                continue
            self.bound, self._usual_bound = parameter.name, parameter.default or 0
            with contextlib.suppress(Exception):
                longer = self.drive(row, self._plain, len(usual) + 2, key).scores
                if len(longer) > len(usual) and np.array_equal(longer[: len(usual)], usual, equal_nan=True):
                    return
            self.bound = None

    def _stops_at(self, row: Row, token: int) -> bool:
        """Whether the loop ends on being given this token, where it would otherwise go on."""
        for usual in self._plain[1], self._plain[1] + 1:
            forced = self.drive(row, [self._plain[0], usual % self._width, token, usual % self._width], 4)
            if len(forced.scores) == 4 or forced.failed:
                return False
            if len(forced.scores) > 1:
                return len(self.drive(row, self._plain, 4).scores) == 4
        return False

    def _find_stops(self, row: Row, given: Sequence[int]) -> list[int]:
        """A test in plain Python leaves no trace, so ids are fed to the loop to see where it ends."""
        found = [token for token in given if token < self._width and self._stops_at(row, token)]
        waiting = [token for token in self._likely_special(_SWEPT_IDS) if token not in found]
        while waiting:
            driver = self.drive(row, [self._plain[0], *waiting], len(waiting) + 1)
            fed = max(len(driver.scores), 1)
            found += [token for token in waiting[fed - 1 : fed] if self._stops_at(row, token)]
            del waiting[:fed]
        return found

    def _plan(self, recorder: Recorder, inputs: list[Node], results: list[Node]) -> Plan:
        """A test for a token that ends the loop is no guard: that token is an EOS."""
        trace = recorder.trace
        tested = {
            guard: _tested_ids(trace.resolved(guard)) for guards in trace.guards.values() for guard in guards
        }
        suspects = set().union(*tested.values()) - set(self.stops)
        self.stops += [t for t in sorted(suspects) if 0 <= t < self._width and self._stops_at(self._row, t)]
        for guards in trace.guards.values():
            guards[:] = [
                guard for guard in guards if not (tested[guard] and tested[guard] <= set(self.stops))
            ]
        return super()._plan(recorder, inputs, results)

    def _likely_special(self, count: int) -> list[int]:
        return sorted({*range(self._width)[:count], *range(self._width)[::-1][:count]})

    def tokens_to_try(self) -> list[int]:
        return [self._plain[0], *(t for t in self._likely_special(_SWEPT_IDS) if t not in self.stops)]

    def cursor(self, row: Row, key: Tensor | None = None) -> _LoopCursor:
        return _LoopCursor(self, row, key)

    def run(self, row: Row, tokens: Sequence[int], model: ModelCopy | None = None) -> list[np.ndarray]:
        scores = self.drive(row, tokens, len(tokens), self.noise_key, model).scores
        if not scores:
            raise ValueError("the model's loop ended before its first token")
        return scores

    def _recorded(self, recorder: Recorder, row: list[Tensor], tokens: Sequence[int]) -> list[Node]:
        driver = Driver(self.cut, tokens, len(tokens), recorder)
        with recorder.recording(), driver, contextlib.suppress(Enough):
            recorder.model.functions[0](*row, **self._options(len(tokens)))
        if len(driver.nodes) < FEWEST_STEPS:
            raise Unsupported(
                f"the loop ends after {len(driver.nodes)} steps, too few to tell what it carries"
            )
        self.first_token_is_fed = recorder.trace.needs_token(driver.nodes[0])
        return driver.nodes
