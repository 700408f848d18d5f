"""Sends each call of a function to a plan, to its parts or to the function, and compiles where it must."""

from __future__ import annotations

import functools
import inspect
import time
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from .._capture.noise import keyed
from .._errors import StrictError, warn
from .._locks import ProcessLock
from .._plan.ops.noise import KEY_BITS
from .._runtime import Options
from .._runtime.explain import warn_if_large
from . import compiler
from .call import Call, plain_parameters
from .changes import write_back
from .parts import Parts
from .race import size_of
from .routes import Level, Recording, Refusal, Route
from .structure import flatten, objects_in, outline_of
from .study import BadCall, is_compiling, study
from .watch import Watch

_MOST_ATTEMPTS, _MOST_FOR_A_ROUTE = 24, 6  # at a recording, for one state of the model
_MOST_KEYS = 256
_PATIENCE = 8  # calls that no plan takes, before the plans are given up
_EVER_CHANGING = "its arguments change in more than their values and sizes"
_NOT_TAKEN, _MISSED, _AGAIN = object(), object(), object()


def name_of(function: Any) -> str:
    return getattr(function, "__qualname__", type(function).__name__)


def _unchecked_calls(streak: int) -> int:
    """Choosing costs microseconds. So a function that keeps running as it is gets asked about less often."""
    return 2 ** min(streak, 7) if streak >= 4 else 0


class Dispatcher:
    def __init__(
        self, function: Callable[..., Any], options: Options, outer: Dispatcher | None = None
    ) -> None:
        """`outer` is given where the function is itself a part of an optimized one."""
        self.function, self._options, self._is_part = function, options, outer is not None
        self.parts: Parts = outer.parts if outer else self._new_parts()
        self.example: tuple[Any, Any] | None = None
        self._parameters = plain_parameters(function)
        self._watch: Watch = Watch(function, outer._watch if outer else None)
        self._compiling = ProcessLock()
        self._told: set[str] = set()
        self._streak = self._unchecked = 0
        self._draws = self._had_grad = False
        self._forget()

    def _new_parts(self) -> Parts:
        return Parts(lambda part, _: Dispatcher(part, self._options, self))

    def _forget(self) -> None:
        self.routes: dict[Any, Route] = {}
        self._by_structure: dict[Any, tuple[Route, list[Recording]]] = {}
        self._attempts = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if self._unchecked > 0 and torch.is_grad_enabled() is self._had_grad:
            self._unchecked -= 1
            return self.function(*args, **kwargs)
        if is_compiling.get():
            return self.function(*args, **kwargs)
        call = Call(args, kwargs, self._parameters)
        if not self._watch.holds(1 + _unchecked_calls(self._streak) - self._unchecked):
            self._forget()
        streak, self._streak, self._unchecked = self._streak, 0, 0
        while (result := self._attempt(call)) is _AGAIN:
            call.begun = time.perf_counter()
        if result is not _NOT_TAKEN:
            return result
        # Which way a call that draws runs must not depend on the calls before it.
        self._streak = 0 if self._draws or call.reason else streak + 1
        self._unchecked, self._had_grad = _unchecked_calls(self._streak), torch.is_grad_enabled()
        with keyed(None if call.key is None else torch.tensor(call.key, dtype=torch.float32)):
            result = self.function(*args, **kwargs)
        if call.failed is not None:  # the input was not to blame
            call.failed.level, call.failed.reason = Level.ITSELF, call.reason
        self._tell(call.reason)  # only now, since bad input deserves its error and no warning
        return result

    def _attempt(self, call: Call) -> Any:
        places, call.leaves, call.reason = self._watch.places, [], ""
        state = tuple([place.read() for place in places])
        call.structure = flatten((call.args, call.kwargs, state), call.leaves)
        route, recordings = self._route(call)
        if route.level is Level.WHOLE:
            result = self._by_plan(call, route, recordings)
            if result is not _MISSED:
                return result
            if self._compile(call, route):
                return _AGAIN
        if self._options.strict and not self._is_part:
            self.function(*call.args, **call.kwargs)  # bad input deserves the function's own error
            raise StrictError(f"strict=True, but {call.reason or route.reason}")
        if route.level is not Level.PARTS or call.key is not None:
            return _NOT_TAKEN
        if not route.is_timed or (size := size_of(call.leaves)) in route.race.won:
            return self._by_parts(call)
        if route.race.is_lost(size):
            return _NOT_TAKEN
        by_parts = functools.partial(self._by_parts, call)
        return route.race.in_turns(size, call.begun, by_parts, self._itself(call))

    def _itself(self, call: Call) -> Callable[[], Any]:
        return functools.partial(self.function, *call.args, **call.kwargs)

    def _route(self, call: Call) -> tuple[Route, list[Recording]]:
        mode: Any = torch._C._is_any_autocast_enabled()
        if torch.is_grad_enabled():
            inputs = tuple([x.requires_grad for x in call.leaves if isinstance(x, Tensor)])
            mode = mode, inputs, self._watch.wants_gradients()
        found = self._by_structure.get((call.structure, mode))
        if found is None:
            key = outline_of(call.structure, self._watch.names), mode
            route = self.routes.get(key, Route())
            if len(self.routes) < _MOST_KEYS:
                self.routes[key] = route
            found = route, route.recordings.get(call.structure, [])
            # An object that is not watched is data, and must not be kept alive.
            if (found[1] or route.level is not Level.WHOLE) and self._watch.has(objects_in(call.structure)):
                if len(self._by_structure) >= _MOST_KEYS:
                    self._by_structure = {}
                self._by_structure[call.structure, mode] = found
        return found

    def _by_plan(self, call: Call, route: Route, recordings: list[Recording]) -> Any:
        """The result; or _MISSED if no plan takes the call, or _NOT_TAKEN if the function is faster."""
        for recording in recordings:
            native, domain, race = recording.native, recording.domain, recording.race
            if (sizes := domain.sizes(call.leaves)) is None:
                continue
            if race is not None and (size := size_of(call.leaves)) not in race.won and race.is_lost(size):
                return _NOT_TAKEN
            if native.draws and call.key is None:
                call.key = [*torch.randint(2**KEY_BITS, (3,), device="cpu").tolist(), 0]
            outcome, reason = native.call(domain.used(call.leaves), sizes, call.key)
            if reason is not None:
                call.reason = call.reason or reason
                continue
            route.count_hit(recording, recordings)
            if race is not None and size not in race.won:
                return race.side_by_side(size, call.begun, self._itself(call))
            result, state, changed = outcome
            for index, value in state.items():
                self._watch.places[index].write(value)
            write_back(changed, call.args, call.kwargs)
            return result
        return _MISSED

    def _by_parts(self, call: Call) -> Any:
        if not torch.is_grad_enabled():
            return self.parts.run(self.function, *call.args, **call.kwargs)
        with torch.no_grad():  # it was seen to need no gradient
            return self.parts.run(self.function, *call.args, **call.kwargs)

    def _compile(self, call: Call, route: Route) -> bool:
        """For a call that no plan takes. Returns whether there is something new to try."""
        strict = self._options.strict
        if not (self._watch.is_settled or strict):
            return False
        is_spent = route.attempts >= _MOST_FOR_A_ROUTE or self._attempts >= _MOST_ATTEMPTS
        if gives_up := is_spent or call.reason in route.hopeless:
            route.misses += 1
            call.reason = call.reason or route.reason or _EVER_CHANGING
            if strict or (route.recordings and route.misses <= max(_PATIENCE, route.hits)):
                return False
        # The function will do while another thread compiles.
        lock, attempts = self._compiling(), route.attempts
        if not lock.acquire(blocking=strict or self._draws):
            return False
        token = is_compiling.set(True)
        try:
            if attempts == route.attempts:  # or another thread was first
                self._settle(call, route, gives_up)
        except BadCall as error:
            call.reason, call.failed = f"it fails on a private copy, with {error.__cause__!r}", route
            return False
        finally:
            is_compiling.reset(token)
            lock.release()
        return not strict or route.level is Level.WHOLE

    def _settle(self, call: Call, route: Route, gives_up: bool) -> None:
        function, structure, leaves, found = self.function, call.structure, call.leaves, None
        self.example = self.example or (call.args, call.kwargs)
        try:
            compiler.require_tensors(function, structure, leaves)
            found = study(function, structure, leaves)
            if self._watch.add(found.effects, objects_in(structure)):
                self.parts = self.parts if self._is_part else self._new_parts()
                return self._forget()
            result = found.effects.result
            route.is_timed &= not (found.draws or inspect.isgenerator(result) or inspect.iscoroutine(result))
            self._draws |= found.draws
            route.attempts, self._attempts = route.attempts + 1, self._attempts + 1
            if gives_up:
                route.recordings = {}
                raise Refusal(Level.PARTS, call.reason)
            if found.effects.others or self._watch.logs:
                raise Refusal(Level.PARTS, (found.effects.others or ["some of its calls have effects"])[0])
            is_loop = function in self.parts.loops
            new = compiler.plans_for(
                function, self._watch.places, structure, leaves, self._options, found, is_loop
            )
            route.recordings[structure] = [*new, *route.recordings.get(structure, ())]
            warn_if_large(self._options.precision, max(x.native.rounding_error or 0 for x in new))
            self._tell(*(f"{label} has no native kernel" for label in new[0].native.host_calls[:1]))
        except Refusal as refusal:
            route.reason = refusal.reason
            route.hopeless.add(call.reason or refusal.reason)
            if not route.recordings:
                can_split = found is not None and compiler.parts_agree(function, structure, leaves, found)
                route.level = refusal.level if can_split else Level.ITSELF
            elif not call.reason:  # other shapes are likely to fail in the same way
                route.attempts = max(route.attempts, _MOST_FOR_A_ROUTE - 1) if found else _MOST_FOR_A_ROUTE
            self._tell(refusal.reason)
        self._by_structure = {}

    def _tell(self, reason: str = "") -> None:
        if reason and reason not in self._told and not self._is_part and not self._options.strict:
            self._told.add(reason)
            warn(f"{name_of(self.function)} does not run natively as a whole: {reason}. See explain()")
