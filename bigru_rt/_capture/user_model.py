"""The user's code, in the forms that it comes in: run as it is, or recorded."""

from __future__ import annotations

import abc
import contextlib
import dataclasses
import inspect
from collections.abc import Callable, Sequence
from typing import Any, Protocol, TypeVar

import numpy as np
import torch
from torch import Tensor, nn

from .._nests import leaves, map_nest
from .._plan import build, ops
from .._plan.graph import Node, Plan
from .._plan.ops.noise import KEY_SHAPE
from .._signature import OutputSpec, Signature
from . import exactness, steps
from .arguments import to_array, unwatched
from .batch_axes import output_spec
from .host_calls import tensors_in
from .noise import TRIAL_KEY, KeyedNoise, keyed
from .numbers import Traced, plain
from .probes import Row
from .python.copier import FollowingCopier
from .recorder import Recorder
from .sandbox import ModelCopy, ModelSandbox, Survey, inference
from .torchscript import signature_of
from .trace import Stop, Trace, Unsupported

T = TypeVar("T")


def parameters_of(function: Callable[..., Any]) -> list[inspect.Parameter]:
    try:
        function = function.forward if isinstance(function, nn.Module) else function
        is_scripted = isinstance(function, (torch.jit.ScriptFunction, torch._C.ScriptMethod))
        return [*(signature_of if is_scripted else inspect.signature)(function).parameters.values()]
    except (TypeError, ValueError):
        return []


class Cursor(Protocol):
    """One row in the midst of decoding, in the user's own code."""

    def step(self, token: int) -> np.ndarray: ...

    def fork(self) -> Cursor: ...


class UserModel(abc.ABC):
    noise_key: Tensor | None = None  # if the model draws random numbers: `run` and `record` hold them fixed

    def __init__(self, *functions: Callable[..., Any], batch_axes: Sequence[int] = ()) -> None:
        self.batch_axes = batch_axes  # of each input; none if all are batch-first
        self.sandbox = ModelSandbox(*functions)
        self.parameters = parameters_of(functions[0])

    def arguments(self, row: Row) -> list[Tensor]:
        """Copies of the inputs, with the rows where the model has them."""
        moved = map(torch.movedim, row, [0] * len(row), self.batch_axes) if self.batch_axes else row
        return [x.clone(memory_format=torch.contiguous_format) for x in moved]

    def names(self, count: int) -> list[str]:
        named = [p.name for p in self.parameters if p.kind in (p.POSITIONAL_ONLY, p.POSITIONAL_OR_KEYWORD)]
        return [named[k] if k < len(named) else f"input {k}" for k in range(count)]

    @abc.abstractmethod
    def run(self, row: Row, tokens: Sequence[int], model: ModelCopy | None = None) -> list[np.ndarray]:
        """The outputs, or the scores after each token. A decoder may give fewer, but at least one."""

    @abc.abstractmethod
    def _recorded(self, recorder: Recorder, row: list[Tensor], tokens: Sequence[int]) -> list[Node]: ...

    @abc.abstractmethod
    def _plan(self, recorder: Recorder, inputs: list[Node], results: list[Node]) -> Plan: ...

    def on_copy(self, work: Callable[[ModelCopy], T], model: ModelCopy | None) -> T:
        """Does the work on this copy of the model, or else on a fresh one."""
        if model is None:
            return self.sandbox.run(work)
        with inference():
            return work(model)

    def find_noise(self, row: Row, tokens: Sequence[int]) -> None:
        key = torch.tensor(TRIAL_KEY, dtype=torch.float32, device="cpu")
        with KeyedNoise(key) as noise:
            self.run(row, tokens)
        self.noise_key = key if noise.has_drawn else None

    def columns(self, row: Row) -> list[np.ndarray]:
        """What the plan takes, to give what `run` gives."""
        tensors = row if self.noise_key is None else (*row, self.noise_key[None])
        return [np.ascontiguousarray(to_array(x)) for x in tensors]

    def result_form(self, row: Row) -> object:
        """All of a result but its tensors."""
        return None

    def tokens_to_try(self) -> list[int]:
        """Tokens on which Python may branch without the recorder's knowing."""
        return []

    def record(
        self, row: Row, signature: Signature, sizes: Sequence[int], tokens: Sequence[int], stop: Stop | None
    ) -> tuple[Plan, Trace]:
        """The plan, with a guard on each loop over a length."""
        trace = Trace(list(sizes), signature.vocabulary, stop)
        recorder = Recorder(self.sandbox.fresh(FollowingCopier), trace, self.noise_key)
        inputs = [ops.given(spec.shape, index) for index, spec in enumerate(signature.inputs)]
        with inference():
            tensors = self.arguments(row)
            for tensor, node, spec in zip(tensors, inputs, signature.inputs):
                recorder.give(tensor, build.unsqueeze(node, spec.batch_axis))
                if not spec.is_float and tensor.element_size() > 2:
                    exactness.require_input(trace, node, spec.name)
            if self.noise_key is not None:
                inputs.append(ops.given(KEY_SHAPE, len(inputs)))
                recorder.give(self.noise_key, inputs[-1])
            results = self._recorded(recorder, tensors, tokens)
        return self._plan(recorder, inputs, results), trace


class ForwardPass(UserModel):
    def call(self, row: Row, key: Tensor | None = None, model: ModelCopy | None = None) -> Any:
        def work(copy: ModelCopy) -> Any:
            with keyed(key):
                return copy.functions[0](*self.arguments(row))

        return self.on_copy(work, model)

    def run(self, row: Row, tokens: Sequence[int], model: ModelCopy | None = None) -> list[np.ndarray]:
        return [to_array(tensor) for tensor in tensors_in(self.call(row, self.noise_key, model))]

    def result_form(self, row: Row) -> object:
        found = leaves(self.call(row, self.noise_key), "", objects=True)
        return {path: isinstance(leaf, Tensor) or repr(leaf) for path, leaf in found}

    def output_specs(self, row: Row) -> Any:
        """Finds each output's batch axis, by giving the model the row twice."""
        result = self.call(row)
        alone = tensors_in(result)
        if not alone:
            raise TypeError(f"the model must return tensors, but returned {type(result).__name__}")
        twice: list[Tensor] = []
        with contextlib.suppress(Exception):
            twice = tensors_in(self.call(tuple(torch.cat([x, x]) for x in row)))
        specs: dict[int, OutputSpec] = {}
        for index, one in enumerate(alone):
            two = twice[index] if len(twice) == len(alone) else one
            specs.setdefault(id(one), output_spec(index, one, two, max(self.batch_axes, default=0)))
        return map_nest(result, lambda leaf: specs.get(id(leaf), leaf), {}, objects=True)

    def _recorded(self, recorder: Recorder, row: list[Tensor], tokens: Sequence[int]) -> list[Node]:
        with recorder.recording():
            result = recorder.model.functions[0](*row)
            for path, leaf in leaves(result, "result", objects=True):
                if isinstance(leaf, (Traced, np.ndarray)):
                    raise Unsupported(f"{path} is not a tensor")
            return [recorder.node_of(tensor) for tensor in tensors_in(result)]

    def _plan(self, recorder: Recorder, inputs: list[Node], results: list[Node]) -> Plan:
        return steps.forward_plan(recorder.trace, inputs, results)


class Decoder(UserModel):
    bos_id: int | None
    are_probabilities = False

    @abc.abstractmethod
    def cursor(self, row: Row, key: Tensor | None = None) -> Cursor: ...

    def _plan(self, recorder: Recorder, inputs: list[Node], results: list[Node]) -> Plan:
        return steps.decoder_plan(recorder.trace, inputs, results, self.are_probabilities)


class BadStep(TypeError):
    """`step` does not return what it must."""


@dataclasses.dataclass
class _StepCursor:
    decoder: StartAndStep
    model: ModelCopy
    state: Any
    key: Tensor | None  # of the next random draw

    def step(self, token: int) -> np.ndarray:
        with inference(), keyed(self.key) as noise:
            scores, self.state = call_step(self.model, self.decoder.token(token), self.state)
            self.key = noise and noise.key
            return to_array(scores).flatten()

    def step_batch(self, tokens: np.ndarray) -> np.ndarray:
        """For a cursor that was started on several rows."""
        with inference():
            ids = torch.tensor(tokens, device=self.decoder.device)
            scores, self.state = self.model.functions[1](ids, self.state)
            return to_array(scores)

    def fork(self) -> _StepCursor:
        return _StepCursor(self.decoder, *self.model.fork(self.state), self.key)


def call_step(model: ModelCopy, token: Tensor, state: Any) -> tuple[Tensor, Any]:
    result = model.functions[1](token, state)
    if not (isinstance(result, (tuple, list)) and len(result) == 2 and isinstance(result[0], Tensor)):
        raise BadStep(f"step must return (scores, state), but returned {type(result).__name__}")
    scores = result[0]
    with unwatched():
        if not scores.is_floating_point() or not scores.dim() or scores.numel() != max(scores.shape):
            raise BadStep(f"step's scores must be floats [rows, vocab], not {scores.dtype} {[*scores.shape]}")
    return scores, result[1]


def python_values(survey: Survey, state: Any) -> dict[Any, Any]:
    """The plain numbers and strings in the state and on the modules."""
    found = [*(((0, path), leaf) for path, leaf in leaves(state, "state", True)), *survey.leaves()]
    return {place: plain(leaf) for place, leaf in found if isinstance(leaf, (int, float, str, np.number))}


class StartAndStep(Decoder):
    def __init__(
        self,
        start: Callable[..., Any],
        step: Callable[..., Any],
        bos_id: int | None,
        batch_axes: Sequence[int] = (),
    ) -> None:
        super().__init__(start, step, batch_axes=batch_axes)
        self.bos_id = bos_id
        self.device = next(
            (weight.device for weight in self.sandbox.weights if isinstance(weight, nn.Parameter)), "cpu"
        )

    def token(self, token: int) -> Tensor:
        with unwatched():
            return torch.tensor([token], device=self.device)

    def cursor(self, row: Row, key: Tensor | None = None, model: ModelCopy | None = None) -> _StepCursor:
        model = model or self.sandbox.fresh()
        with inference(), keyed(key) as noise:
            state = model.functions[0](*self.arguments(row))
            return _StepCursor(self, model, state, noise and noise.key)

    def run(self, row: Row, tokens: Sequence[int], model: ModelCopy | None = None) -> list[np.ndarray]:
        def decode(copy: ModelCopy) -> list[np.ndarray]:
            cursor = self.cursor(row, self.noise_key, copy)
            scores = [cursor.step(tokens[0]).copy()]
            with contextlib.suppress(Exception):  # a decoder may have a longest output
                scores.extend(cursor.step(token).copy() for token in tokens[1:])
            return scores

        return self.on_copy(decode, model)

    def _started(self, recorder: Recorder, row: list[Tensor]) -> Any:
        with recorder.recording():
            return recorder.model.functions[0](*row)

    def _recorded(self, recorder: Recorder, row: list[Tensor], tokens: Sequence[int]) -> list[Node]:
        state, scores, before = self._started(recorder, row), [], dict[Any, Any]()
        with recorder.recording():
            for phase, token in enumerate(map(self.token, tokens), 1):
                recorder.feed(token, phase)
                result, state = call_step(recorder.model, token, state)
                scores.append(recorder.node_of(result))
                now = python_values(recorder.survey, state)
                # Python could branch on a counter long after the last step that we verify.
                for place, value in before.items() if phase > 2 else ():
                    if repr(now.get(place, value)) != repr(value):
                        raise Unsupported(f"the Python value `{place[1]}` changes from step to step")
                before = now
        return scores
