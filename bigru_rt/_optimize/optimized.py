"""The callable that `optimize` returns."""

from __future__ import annotations

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._capture.sandbox.survey import StandIn
from .._capture.user_model import parameters_of
from .._errors import StrictError, warn
from .._locks import ProcessLock
from .._runtime import Options
from .._runtime.entry_points import accelerate
from .._runtime.runtime import Runtime
from . import compiling
from .compiling import BadCall, Level, Recording, Refusal, Route, is_compiling, size_of
from .explain import explain
from .parts import Parts
from .structure import Structure, flatten, objects_in, unflatten, without_text
from .watch import Watch

_MOST_RECORDINGS = 16  # for one state of the model
_MOST_FOR_A_ROUTE = 8
_MOST_KEYS = 256
_PATIENCE = 8  # calls that fail a plan's guards before it is given up
_CALLS_BETWEEN_CHECKS = 32  # while the function runs itself
_MISS = object()


def _shape(leaf: Any) -> Any:
    return leaf.shape if isinstance(leaf, Tensor) else np.shape(leaf)


class Optimized(StandIn):
    """Any number of threads may call one at once."""

    def __init__(self, function: Callable[..., Any], options: Options, parts: Parts | None = None) -> None:
        """`parts` is given where the function is itself a part of an optimized one."""
        functools.update_wrapper(self, function, updated=())
        self.original, self.options, self._is_part = function, options, parts is not None
        self._parameters = parameters_of(function)
        self._parts = parts or Parts(lambda part, parts: Optimized(part, options, parts))
        self._watch, self._compiling = Watch(), ProcessLock()
        self._objects: dict[int, Any] = {}  # among the arguments, and watched like the model
        self._told: set[str] = set()
        self._example: tuple[Any, Any] | None = None
        self._unchecked_calls = 0
        self._forget()

    def _forget(self) -> None:
        self._routes: dict[Any, Route] = {}  # without strings
        self._by_structure: dict[Any, Route] = {}
        self._recorded = 0
        self._only_itself = False

    def refresh(self) -> None:
        """Forgets what was compiled. For a change that the check before each call cannot see."""
        self._watch = Watch()
        self._forget()
        for part in [] if self._is_part else list(self._parts.found.values()):
            part.refresh()

    def explain(self) -> str:
        """Which level runs for each kind of call so far, why, and what to change for more speed."""
        return explain(
            self._routes.values(), [(part.original, part._routes) for part in self._parts.found.values()]
        )

    @property
    def runtime(self) -> Runtime:
        """The decoding loop as a `Runtime`, to save or to serve. It takes the first call's tensors."""
        if self._example is None:
            raise ValueError("call the function once first, so that there is an example")
        leaves: list[Any] = []
        structure = flatten(self._example, leaves)
        call = functools.partial(_with_tensors, self.original, structure, leaves)
        options = {
            name: getattr(self.options, name) for name in ("device", "backend", "threads", "precision")
        }
        return accelerate(call, example=tuple(x for x in leaves if isinstance(x, Tensor)), **options)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if (
            self._only_itself
            and not torch.is_grad_enabled()
            and self._unchecked_calls < _CALLS_BETWEEN_CHECKS
        ):
            self._unchecked_calls += 1
            return self.original(*args, **kwargs)
        if is_compiling.get():
            return self.original(*args, **kwargs)
        self._unchecked_calls = 0
        if not self._watch.holds():
            self._forget()
            self._watch.take([self.original, *self._objects.values()])
        given = self._with_defaults(args, kwargs)
        for _ in range(3):  # a compile may find more state, and is then followed by another look
            result = self._attempt(given, args, kwargs)
            if result is not _MISS:
                return result
        return self.original(*args, **kwargs)

    def _with_defaults(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[Any, ...]:
        """One form for all the ways to pass the same arguments, so that they share a plan."""
        if len(args) >= len(self._parameters) and not kwargs:
            return args, kwargs
        positional, named = list(args), dict(kwargs)
        for parameter in self._parameters[len(args) :]:
            is_there = parameter.name in named or parameter.default is not parameter.empty
            if parameter.kind is not parameter.POSITIONAL_OR_KEYWORD or not is_there:
                break
            positional.append(named.pop(parameter.name, parameter.default))
        return tuple(positional), named

    def _attempt(self, given: tuple[Any, ...], args: Any, kwargs: Any) -> Any:
        leaves: list[Any] = []
        places = self._watch.places
        structure = flatten((*given, tuple([place.read() for place in places])), leaves)
        route = self._route(structure, leaves)
        itself = functools.partial(self.original, *args, **kwargs)
        reason = route.reason
        if route.level is Level.WHOLE:
            shapes = [_shape(leaf) for leaf in leaves]
            for recording in route.recordings.get(structure, ()):
                sizes = recording.native.sizes(leaves, shapes)
                if sizes is not None:
                    result, reason = self._run(recording, leaves, sizes, itself)
                    if not reason:
                        return result
                    if recording.misses > max(_PATIENCE, recording.hits) and not self.options.strict:
                        self._refuse(route, Refusal(Level.PARTS, reason))
            if self._compile(route, structure, leaves, given):
                return _MISS
            reason = route.reason or reason
        if self.options.strict and not self._is_part:
            itself()  # bad input deserves the function's own error
            raise StrictError(f"strict=True, but {reason or 'the call cannot be recorded'}")
        if route.level is not Level.PARTS:
            if reason:
                result = itself()
                self._tell(reason)
                return result
            return itself()
        return route.race.run(size_of(leaves), functools.partial(self._run_parts, args, kwargs), itself)

    def _run_parts(self, args: Any, kwargs: Any) -> Any:
        if not torch.is_grad_enabled():
            return self._parts.run(self.original, *args, **kwargs)
        with torch.no_grad():  # the result was seen to need no gradient
            return self._parts.run(self.original, *args, **kwargs)

    def _route(self, structure: Structure, leaves: list[Any]) -> Route:
        mode: Any = torch.is_autocast_enabled("cpu"), torch.is_autocast_enabled("cuda")
        if torch.is_grad_enabled():
            inputs = tuple(x.requires_grad for x in leaves if isinstance(x, Tensor))
            mode = mode, inputs, self._watch.wants_gradients()
        route = self._by_structure.get((structure, mode))
        if route is None:
            if len(self._by_structure) >= _MOST_KEYS:
                self._by_structure = {}
            key = without_text(structure), mode
            route = self._routes.get(key, Route())
            if len(self._routes) < _MOST_KEYS:
                self._by_structure[structure, mode] = self._routes[key] = route
        return route

    def _run(self, recording: Recording, leaves: list[Any], sizes: list[int], itself: Any) -> tuple[Any, str]:
        def natively() -> tuple[Any, str]:
            outcome, reason = recording.native.call(leaves, sizes)
            if reason is not None:
                recording.misses += 1
                return None, reason
            recording.hits += 1
            for place, value in zip(self._watch.places, outcome[1]):
                place.write(value)
            return outcome[0], ""

        if recording.race is None:
            return natively()
        return recording.race.run(size_of(leaves), natively, lambda: (itself(), ""))

    def _compile(self, route: Route, structure: Structure, leaves: list[Any], given: Any) -> bool:
        """Returns whether there is something new to try."""
        if route.level is not Level.WHOLE or not (self._watch.is_settled or self.options.strict):
            return False
        if route.attempts >= _MOST_FOR_A_ROUTE or self._recorded >= _MOST_RECORDINGS:
            if len(route.recordings) > 1 or not route.recordings:
                self._refuse(
                    route, Refusal(Level.PARTS, "its arguments keep changing in more than their values")
                )
            return False
        lock = self._compiling()
        if not lock.acquire(
            blocking=self.options.strict
        ):  # the function will do while another thread compiles
            return False
        token = is_compiling.set(True)
        try:
            self._add_recording(route, structure, leaves, given)
        except BadCall:
            return False
        except Refusal as refusal:
            self._refuse(route, refusal, if_unrecorded=True)
            return False
        finally:
            is_compiling.reset(token)
            lock.release()
        return True

    def _add_recording(self, route: Route, structure: Structure, leaves: list[Any], given: Any) -> None:
        effects, draws = compiling.study(self.original, *given)
        self._example = self._example or given
        objects = {id(value): value for value in objects_in(structure)}
        if effects.others or (draws and self._is_part):
            route.attempts += 1
            raise Refusal(Level.PARTS, (effects.others or ["it draws random numbers"])[0])
        has_more_state = self._watch.add(effects.places)
        if has_more_state or not objects.keys() <= self._objects.keys():
            self._objects |= objects
            self._watch.take([self.original, *self._objects.values()])
        if has_more_state:
            self._forget()
            return
        route.attempts, self._recorded = route.attempts + 1, self._recorded + 1
        recording = compiling.record(
            self.original, self._watch.places, structure, leaves, self.options, draws
        )
        route.recordings[structure] = [recording, *route.recordings.get(structure, ())]
        if recording.native.host_calls:
            self._tell(f"{recording.native.host_calls[0]} has no native kernel")

    def _refuse(self, route: Route, refusal: Refusal, if_unrecorded: bool = False) -> None:
        route.reason = refusal.reason
        if not (if_unrecorded and route.recordings):
            route.level, route.recordings = refusal.level, {}
        if not self.options.strict:
            self._tell(refusal.reason)

    def _tell(self, reason: str) -> None:
        if reason not in self._told and not self._is_part:
            self._told.add(reason)
            warn(f"{_name(self.original)} does not run natively as a whole: {reason}. See explain()")

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        """As a decorator on a method, it keeps a form for each instance."""
        if instance is None or not isinstance(self.original, types.FunctionType):
            return self
        method, name = types.MethodType(self.original, instance), f"_optimized_{self.original.__qualname__}"
        if is_compiling.get():
            return method
        bound = vars(instance).get(name)
        if not (isinstance(bound, Optimized) and bound.original == method):
            bound = vars(instance)[name] = Optimized(method, self.options)
        return bound

    def __reduce__(self) -> Any:
        if isinstance(self.original, types.FunctionType) and _is_found_by_name(self):
            return self.original.__qualname__
        return _restored, (self.original, self.options)


def _restored(function: Any, options: Options) -> Optimized:
    return Optimized(function.original if isinstance(function, Optimized) else function, options)


def _is_found_by_name(optimized: Optimized) -> bool:
    """Whether it was made by decorating a function, whose name it then has taken."""
    found: Any = inspect.getmodule(optimized.original)
    for name in optimized.original.__qualname__.split("."):
        found = getattr(found, name, None)
    return found is optimized


def _name(function: Any) -> str:
    return getattr(function, "__qualname__", type(function).__name__)


def _with_tensors(function: Any, structure: Structure, leaves: list[Any], *tensors: Tensor) -> Any:
    given = iter(tensors)
    args, kwargs = unflatten(structure, (next(given) if isinstance(x, Tensor) else x for x in leaves))
    return function(*args, **kwargs)
