"""The user's code only ever runs on private copies of the model.

So the model is left as it was found, later training does not leak in, rows do not share state on `self`,
and neither threads nor forks need a lock.
"""

from __future__ import annotations

import contextlib
import io
import operator
import pickle
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from .copying import Copier, FirstCopier, Function, ReweightingCopier
from .scripted import ScriptState
from .snapshot import Snapshot
from .survey import Survey

T = TypeVar("T")
_MOST_IDLE_COPIES = 8


@contextlib.contextmanager
def inference() -> Iterator[None]:
    """The modes in which the user's code runs, whatever the caller's are."""
    grad = torch.is_grad_enabled()
    autocast = torch.is_autocast_enabled("cpu") or torch.is_autocast_enabled("cuda")
    if not (grad or autocast or torch.is_inference_mode_enabled()):
        yield
    elif not (autocast or torch.is_inference_mode_enabled()):
        with torch.no_grad():
            yield
    else:
        with (
            torch.inference_mode(False),
            torch.no_grad(),
            torch.autocast("cpu", enabled=False),
            torch.autocast("cuda", enabled=False),
        ):
            yield


@dataclass(eq=False)
class ModelCopy:
    functions: tuple[Any, ...]  # and whatever else the sandbox was given
    methods: dict[Function, Function]

    def survey(self, *others: object) -> Survey:
        return Survey([*self.functions, *self.methods.values(), *others], of_copy=True)

    def copied(self, copier: Copier) -> ModelCopy:
        with inference():
            return ModelCopy(copier.roots(self.functions), copier.methods)

    def fork(self, state: Any) -> tuple[ModelCopy, Any]:
        """A copy of the model as it is now, and of a state that may share tensors with it."""
        copier = Copier(self.survey(state), self.methods)
        with inference():
            return self.copied(copier), copier.copy(state)


class _Reusable:
    """A copy that is put back as it was after each call."""

    def __init__(self, model: ModelCopy) -> None:
        self.model = model
        survey = model.survey()
        survey.classes.clear()  # state on a class is outside the model
        for namespace in survey.namespaces.values():
            namespace.names = None  # it is ours, so a new name is a change too
        self._snapshot = Snapshot(survey, [x for x in survey.tensors if not isinstance(x, nn.Parameter)])
        dicts = [namespace.attributes for namespace in survey.namespaces.values()]
        self._saved = [(holder, holder.copy()) for holder in dicts]
        self._written: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._scripted = list(survey.scripted.values())
        self._written_scripted: list[ScriptState] = []

    def restore(self) -> bool:
        """Undoes assignments to attributes. Returns whether that was all that changed."""
        for holder, saved in self._written:
            _assign(holder, saved)
        for state in self._written_scripted:
            state.restore()
        if self._snapshot.holds():
            return True
        self._written_scripted += [state for state in self._scripted if state.restore()]
        written = [(now, then) for now, then in self._saved if _identities(now) != _identities(then)]
        for holder, saved in written:
            _assign(holder, saved)
        self._written += written
        return self._snapshot.holds()


def _identities(holder: dict[str, Any]) -> list[int]:
    return [id(value) for value in holder.values()]


def _assign(holder: dict[str, Any], saved: dict[str, Any]) -> None:
    holder.clear()
    holder.update(saved)


def depends_on_mode(module: nn.Module) -> bool:
    kind = type(module).__name__
    drops = "Dropout" in kind or isinstance(module, (nn.RNNBase, nn.MultiheadAttention, nn.RReLU))
    rate = getattr(module, "p", getattr(module, "dropout", 1))
    return bool(drops and rate) or getattr(module, "running_mean", None) is not None


class ModelSandbox:
    def __init__(self, *functions: Any, evaluating: bool = True) -> None:
        survey = Survey(functions)
        copier = FirstCopier(survey)
        self._frozen = ModelCopy(functions, {}).copied(copier)
        self._originals = copier.originals
        self.overruled = _switched_on(survey.modules) if evaluating else []  # layers that eval() turns off
        if evaluating:
            with inference():
                frozen = self._frozen.survey()
                for state in frozen.scripted.values():  # a scripted method comes with no module to ask
                    if state.values.get("training"):
                        state.module.setattr("training", False)
                for module in _outermost(frozen.modules):
                    if any(getattr(part, "training", False) for part in module.modules()):
                        module.eval()
        self._idle: list[_Reusable] = []

    @cached_property
    def survey(self) -> Survey:
        return self._frozen.survey()

    @property
    def weights(self) -> list[Tensor]:
        return self.survey.tensors

    @property
    def attribute_tensors(self) -> list[Tensor]:
        """The weights by which a state file of version 1 knows its model."""
        return [leaf for _, leaf in self.survey.leaves() if isinstance(leaf, Tensor)]

    def fresh(self, copier: Callable[[Survey, dict[Function, Function]], Copier] = Copier) -> ModelCopy:
        """The model as it was when the sandbox was made. Such copies share their weights."""
        return self._frozen.copied(copier(self.survey, self._frozen.methods))

    def nudged(self) -> ModelCopy:
        """With each weight moved by about one rounding error."""
        generator = torch.Generator().manual_seed(0)

        def nudge(weight: Tensor) -> Tensor:
            if not weight.is_floating_point():
                return weight
            noise = torch.randn(weight.shape, generator=generator, device="cpu")
            return weight + weight * noise.to(weight) * torch.finfo(weight.dtype).eps

        return self.fresh(lambda survey, methods: ReweightingCopier(survey, methods, nudge))

    def run(self, work: Callable[[ModelCopy], T]) -> T:
        """Does the work on a copy that is as good as fresh. After an exception the copy is dropped."""
        try:
            reusable = self._idle.pop()
        except IndexError:
            reusable = _Reusable(self.fresh())
        with inference():
            result = work(reusable.model)
        if len(self._idle) < _MOST_IDLE_COPIES and reusable.restore():
            self._idle.append(reusable)
        return result

    def pickled(self, holder: Callable[[tuple[Callable[..., Any], ...]], Any]) -> bytes:
        """A pickle of `holder(functions)`, with the weights that the sandbox took."""
        file = io.BytesIO()
        _Pickler(file, self._originals).dump(holder(self._frozen.functions))
        return file.getvalue()


def _outermost(modules: list[nn.Module]) -> list[nn.Module]:
    children = {id(child) for module in modules for child in module.children()}
    return [module for module in modules if id(module) not in children]


def _switched_on(modules: list[nn.Module]) -> list[str]:
    """The layers in training mode inside a model that is not."""
    return [
        f"{name} ({type(layer).__name__})"
        for model in _outermost(modules)
        for name, layer in model.named_modules()
        if getattr(layer, "training", False)
        and not getattr(model, "training", False)
        and depends_on_mode(layer)
    ]


class _Pickler(pickle.Pickler):
    """Functions are pickled by name, and only the user's own have one."""

    def __init__(self, file: io.BytesIO, originals: dict[Function, Function]) -> None:
        super().__init__(file)
        self._originals = originals

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, Function) and value in self._originals:
            return operator.getitem, ([self._originals[value]], 0)
        return NotImplemented
