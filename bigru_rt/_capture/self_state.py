"""What a call does besides returning: the state that it keeps on `self`, and any other effects."""

from __future__ import annotations

import contextlib
import gc
import random
import sys
import threading
import types
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from .._nests import leaves
from .sandbox import ModelCopy, Survey
from .sandbox.copying import FirstCopier
from .sandbox.sandbox import depends_on_mode
from .sandbox.scripted import ScriptState
from .settings import same_random_state

_MACHINERY = ("_buffers", "__builtins__", "_flat_weights", "_flat_weight_refs")
_OUTSIDE_WORLD = {"print", "write", "open", "put", "send", "time", "perf_counter", "monotonic", "manual_seed"}


class Missing:
    """The value of an attribute that is not there yet."""


class Place(NamedTuple):
    """An attribute that a call writes."""

    owner: Any
    name: str
    in_place: bool  # the call changes the tensor or list that is there, and does not assign another

    def read(self) -> Any:
        return getattr(self.owner, self.name, Missing)

    def assign(self, value: Any) -> None:
        if value is not Missing:
            setattr(self.owner, self.name, value)
        elif hasattr(self.owner, self.name):
            delattr(self.owner, self.name)

    def write(self, value: Any) -> None:
        """As the model's own code would."""
        old = self.read()
        if not (self.in_place and type(old) is type(value)):
            self.assign(value)
        elif isinstance(old, Tensor):
            old.detach().copy_(value)
        elif isinstance(old, dict):
            old.update(value)
        elif isinstance(old, list):
            old[:] = value
        else:
            self.assign(value)


def call_with_state(
    function: Callable[..., Any], places: Sequence[Place], state: Sequence[Any], /, *args: Any, **kwargs: Any
) -> tuple[Any, tuple[Any, ...]]:
    """The function with its state as an input and an output. Give a sandbox the function and the places."""
    for place, value in zip(places, state, strict=True):
        place.assign(value)
    return function(*args, **kwargs), tuple(place.read() for place in places)


class Effects(NamedTuple):
    places: list[Place]  # on the user's own objects
    others: list[str]
    logs: list[tuple[Any, str]]  # what else it changes: an attribute, or without an owner a variable
    result: Any
    training_layer: str | None  # one that ran in training mode, and gives other results there
    keeps_gradients: bool  # it uses autograd, or stores a tensor that requires grad


class _Copier(FirstCopier):
    """Keeps what needs a gradient, and which object each copy is of."""

    def __init__(self, survey: Survey) -> None:
        super().__init__(survey)
        self.owners: dict[int, Any] = {}  # by the id of the copy's attributes, or a scripted copy's hash

    def copy(self, value: Any) -> Any:
        result = super().copy(value)
        if result is not value and isinstance(value, Tensor) and value.is_leaf:
            result.requires_grad_(value.requires_grad)
        return result

    def script_module(self, state: ScriptState) -> Any:
        result = super().script_module(state)
        self.owners[hash(result)] = state.module
        return result

    def _instance(self, value: Any) -> Any:
        result = super()._instance(value)
        if hasattr(result, "__dict__"):
            self.owners[id(vars(result))] = value
        return result


def _summary(leaf: Any) -> Hashable:
    if isinstance(leaf, nn.Parameter):
        return id(leaf), leaf._version
    if isinstance(leaf, Tensor):
        return id(leaf), hash(
            leaf.detach().to_dense().cpu().flatten().contiguous().view(torch.uint8).numpy().tobytes()
        )
    if isinstance(leaf, np.ndarray):
        return id(leaf), hash(leaf.tobytes())
    return repr(leaf) if isinstance(leaf, (int, float, str)) else (id(leaf), _length(leaf))


def _length(leaf: Any) -> int:
    return len(leaf) if isinstance(leaf, (set, list, dict)) else 0


class _Seen(NamedTuple):
    value: Any
    paths: list[str]
    summaries: list[Hashable]
    held: list[Any]  # so that no id is used twice


_Contents = dict[tuple[int, str, str], _Seen]  # by the holder, its label and the name


def _seen(value: Any) -> _Seen:
    found = list(leaves(value, ""))
    return _Seen(value, [path for path, _ in found], [_summary(leaf) for _, leaf in found], found)


def _everything(survey: Survey) -> _Contents:
    found: dict[tuple[int, str, str], Any] = {}
    for key, namespace in survey.namespaces.items():
        values = namespace.read() if namespace.names is None else namespace.attributes
        for name, value in {**values, **values.get("_buffers", {})}.items():
            if name not in _MACHINERY and not isinstance(value, torch._C.ScriptMethod):  # cached when read
                found[key, namespace.label, name] = value
    for key, (name, cell) in survey.cells.items():
        with contextlib.suppress(ValueError):
            found[key, "", name] = cell.cell_contents
    for key, state in survey.scripted.items():
        names = (name for name, value in state.values.items() if not isinstance(value, torch._C.ScriptObject))
        found |= {(key, f"{state.name}.", name): state.read(name) for name in names}
    return {place: _seen(value) for place, value in found.items()}


def _changed(before: _Contents, survey: Survey) -> Iterator[tuple[tuple[int, str, str], _Seen | None, _Seen]]:
    for place, now in _everything(survey).items():
        then = before.get(place)
        if then is None or (then.paths, then.summaries) != (now.paths, now.summaries):
            yield place, then, now


@contextlib.contextmanager
def written_names(survey: Survey) -> Iterator[list[str]]:
    """Gives a list, and fills it with what the block has changed."""
    before, names = _everything(survey), list[str]()
    yield names
    changed = (label + name for (_, label, name), _, _ in _changed(before, survey))
    # A scripted module's buffers are also listed under the name of its own class.
    names += [name for name in changed if not name.startswith("RecursiveScriptModule.")]


def _is_state(before: _Seen | None, after: _Seen) -> bool:
    """A list that grows is a log, and no state."""
    kinds = (Tensor, np.ndarray, int, float, str, type(None))
    holds_values = all(
        isinstance(leaf, kinds) and not isinstance(leaf, nn.Parameter) for _, leaf in after.held
    )
    return holds_values and not (before and before.value is after.value and before.paths != after.paths)


class _Calls:
    """What the calls that Python makes tell about the code."""

    def __init__(self) -> None:
        self.effects: list[str] = []
        self.training_layer: str | None = None
        self.uses_autograd = False
        self._collector: int | None = None  # the thread that is collecting garbage

    def _before_collecting(self, phase: str, _: object) -> None:
        if phase == "start":
            self._collector = threading.get_ident()

    def _after_collecting(self, phase: str, _: object) -> None:
        if phase == "stop":
            self._collector = None

    def _see_layer(self, layer: Any) -> None:
        if isinstance(layer, nn.Module) and getattr(layer, "training", False) and depends_on_mode(layer):
            self.training_layer = self.training_layer or type(layer).__name__

    def _see(self, frame: types.FrameType, event: str, called: Any) -> None:
        if self._collector == threading.get_ident():  # finalizers and callbacks are other code's
            return
        module, function = frame.f_globals.get("__name__", ""), frame.f_code.co_name
        if event == "c_call" and (name := getattr(called, "__name__", "")) in _OUTSIDE_WORLD:
            if "seed" in name or not module.startswith(
                ("torch.", "importlib", "_frozen", "linecache", "tokenize")
            ):
                self.effects.append(f"it calls {name}()")
        elif event == "call" and function == "callHandlers":
            self.effects.append("it logs")
        elif event == "call" and function == "forward":
            self._see_layer(frame.f_locals.get("self"))
        elif event == "call" and module == "torch.autograd" and function in ("backward", "grad"):
            self.uses_autograd = True

    @contextlib.contextmanager
    def watching(self, modules: Sequence[nn.Module]) -> Iterator[None]:
        python, numpy = random.getstate(), _numpy_state()
        with contextlib.ExitStack() as stack:
            if sys.getprofile() is None:  # a profiler could not be put back
                # In this order, or a collection in between would be seen to begin and never to end.
                gc.callbacks.append(self._after_collecting)
                stack.callback(gc.callbacks.remove, self._after_collecting)
                gc.callbacks.insert(0, self._before_collecting)
                stack.callback(gc.callbacks.remove, self._before_collecting)
                sys.setprofile(self._see)
                stack.callback(sys.setprofile, None)
            else:
                for layer in modules:
                    self._see_layer(layer)
            yield
        if python != random.getstate() or numpy != _numpy_state():
            self.effects.append("it draws Python's or NumPy's random numbers")


def _numpy_state() -> tuple[bytes, int]:
    state: Any = np.random.get_state()
    return state[1].tobytes(), state[2]


def effects_of(roots: Sequence[Any], call: Callable[..., Any]) -> Effects:
    """Runs `call(*copies)` on a private copy of the roots, in the caller's grad mode."""
    original = Survey(roots)
    copier = _Copier(original)
    model = ModelCopy(tuple(roots), {}).copied(copier)
    survey, calls = model.survey(), _Calls()
    shared = [member for kind in original.classes for member in original.named_members(kind).values()]
    before, shared_before = _everything(survey), _seen(shared)
    with same_random_state(), calls.watching(survey.modules):
        result = call(*model.functions)
    places, logs, others, keeps_gradients = [], [], calls.effects, calls.uses_autograd
    for (holder, label, name), then, now in _changed(before, survey):
        keeps_gradients |= any(isinstance(x, Tensor) and x.grad_fn is not None for _, x in now.held)
        owner = copier.owners.get(holder)
        if owner is not None and _is_state(then, now):
            places.append(Place(owner, name, then is not None and then.value is now.value))
        else:
            others.append(f"it changes {label}{name}")
            logs.append((owner, name))
    shared = [member for kind in original.classes for member in original.named_members(kind).values()]
    if _seen(shared).summaries != shared_before.summaries:
        others.append("it changes an attribute of a class")
    return Effects(places, list(dict.fromkeys(others)), logs, result, calls.training_layer, keeps_gradients)
