"""The last resort: rows run through the user's own code, together where they are independent."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from .._backends import native
from .._backends.interface import Batch, Column, Decoded, Fault, Request, Session
from .._backends.pytorch import Stepped, SteppedSession, Stepper, Want, sample
from .._capture.independence import RowIndependence
from .._capture.probes import Row
from .._capture.sandbox import ModelCopy
from .._capture.user_model import Cursor, Decoder, ForwardPass, StartAndStep, UserModel
from .._exit import pause_if_exiting
from .._nests import leaves, map_nest
from .._oom import is_out_of_memory, raise_if_host_memory
from .._signature import OutputSpec, Signature
from .hosted import HostedDecoder

T = TypeVar("T")
_STEPS_TO_TRUST = 4


def _native_sample(logits: torch.Tensor, request: Request) -> tuple[np.ndarray, np.ndarray, list[Fault]]:
    return native.sample(logits.numpy(), request, 1)


def _blamed(work: Callable[[], T], what: Callable[[], str], misfit: str | None = None) -> T:
    pause_if_exiting()
    try:
        return work()
    except Exception as error:
        raise_if_host_memory(error)
        if isinstance(error, MemoryError) or is_out_of_memory(error):
            raise
        raise ValueError(misfit or f"the model rejects {what()}: {type(error).__name__}: {error}") from error


class Replay:
    def __init__(self, user_model: UserModel, signature: Signature, example: Row) -> None:
        self.user_model, self.signature, self._example = user_model, signature, example
        self.independence = RowIndependence()
        self._outputs = dict(leaves(signature.outputs, "result", objects=True))
        self._specs = [leaf for leaf in self._outputs.values() if isinstance(leaf, OutputSpec)]
        self._dtypes = [x.dtype for x in example]
        self._is_plain = all(x.is_cpu for x in example) and not any(spec.adds_axis for spec in self._specs)
        self._hosted: HostedDecoder | None = None

    def weights(self, version: int) -> list[torch.Tensor]:
        """Those by which a state file of that version knows its model."""
        sandbox = self.user_model.sandbox
        held = sandbox.attribute_tensors if version == 1 else sandbox.weights
        return [weight for weight in held if not weight.is_complex()]

    def inputs(self, batch: Batch, row: int | None = None) -> Row:
        """As the model takes them: one row, or all."""
        arrays = (np.array(column if row is None else column[row][None]) for column in batch.columns)
        return tuple(torch.from_numpy(array).to(example) for array, example in zip(arrays, self._example))

    def has_keys(self, batch: Batch) -> bool:
        """Each row then draws its own random numbers, as it would in the plan."""
        return len(batch.columns) > len(self._example)

    def may_share(self, batch: Batch) -> bool:
        return self.independence.allows(batch) and not self.has_keys(batch)

    def _name_of_row(self, number: int) -> str:
        return f"row {number} of {' and '.join(spec.name for spec in self.signature.inputs) or 'the batch'}"

    def alone(self, run: Callable[[Row, torch.Tensor | None], T], batch: Batch, row: int) -> T:
        key = torch.tensor(batch.columns[-1][row]) if self.has_keys(batch) else None
        return _blamed(
            lambda: run(self.inputs(batch, row), key),
            lambda: self._name_of_row(batch.number(row)),
            batch.misfit,
        )

    def prefill(self, batch: Batch) -> Session:
        stepper = ReplayStepper(self, batch)
        stepper.start()
        return SteppedSession(stepper, True, sample if native.unavailable_reason() else _native_sample)

    def generate(self, batch: Batch, request: Request) -> Decoded | None:
        """A quicker way for rows that run alone. None where a session must do it, or explain a fault."""
        model = self.user_model
        if not isinstance(model, StartAndStep) or request.attention or native.unavailable_reason():
            return None
        if self.independence.allows(batch) or self.has_keys(batch):
            return None
        hosted = self._hosted = self._hosted or HostedDecoder(model, self.signature.vocabulary)
        pieces = []
        for row in range(len(batch)):
            place = np.array([row])
            decoded = hosted.generate(
                self.inputs(batch, row), request if len(batch) == 1 else request.select(place)
            )
            if decoded is None or decoded.faults:
                return None
            pieces.append((place, decoded))
        return Decoded.joined(len(batch), pieces, request)

    def takes_as_given(self, inputs: Sequence[Any]) -> bool:
        """Whether the model's result for one row of these is already what `Forward` would make of it."""
        for given, dtype in zip(inputs, self._dtypes):
            if type(given) is not torch.Tensor or given.dtype is not dtype or not given.is_cpu:
                return False
        return self._is_plain

    def forward_as_given(self, inputs: Sequence[torch.Tensor]) -> Any:
        """A small model takes less time than the way through NumPy and back."""

        def call(model: ModelCopy) -> Any:
            result = model.functions[0](*[x.clone(memory_format=torch.contiguous_format) for x in inputs])
            if isinstance(result, torch.Tensor):
                return result.clone()  # it may be a weight, or state that is about to be put back
            return map_nest(
                result, lambda x: x.clone() if isinstance(x, torch.Tensor) else x, {}, objects=True
            )

        result = _blamed(lambda: self.user_model.sandbox.run(call), lambda: self._name_of_row(0))
        if not (isinstance(result, torch.Tensor) and isinstance(self.signature.outputs, OutputSpec)):
            self._tensors(result)
        return result

    def forward(self, batch: Batch) -> list[Column]:
        assert isinstance(self.user_model, ForwardPass)
        call = self.user_model.call

        def alone(row: int) -> list[np.ndarray]:
            return self._arrays(self.alone(call, batch, row))

        def together() -> list[np.ndarray]:
            arrays = self._arrays(call(self.inputs(batch)))
            return [_by_row(array, spec, len(batch)) for array, spec in zip(arrays, self._specs)]

        if len(batch) == 1:
            return [array[None] for array in alone(0)]
        check = self.independence
        if self.may_share(batch):
            compared = check.rows_to_compare(batch)
            outputs = check.together(together, is_watched=bool(compared))
            if outputs and all(check.agree(x[k], y) for k in compared for x, y in zip(outputs, alone(k))):
                if compared:
                    check.trust(batch)
                return [*outputs]
        return [list(column) for column in zip(*map(alone, range(len(batch))))]

    def _tensors(self, result: Any) -> list[torch.Tensor]:
        found = dict(leaves(result, "result", objects=True))
        differing = [*(found.keys() ^ self._outputs.keys())]
        tensors = []
        for path, value in () if differing else found.items():
            expected = self._outputs[path]
            if isinstance(value, torch.Tensor) and isinstance(expected, OutputSpec):
                tensors.append(value)
            elif repr(value) != repr(expected):
                differing.append(path)
        if differing:
            raise ValueError(f"{min(differing)} differs from the example's, and only tensors may")
        return tensors

    def _arrays(self, result: Any) -> list[np.ndarray]:
        tensors = (x.float() if x.dtype == torch.bfloat16 else x for x in self._tensors(result))
        return [tensor.numpy(force=True).copy() for tensor in tensors]


def _by_row(output: np.ndarray, spec: OutputSpec, rows: int) -> np.ndarray:
    """[rows, the shape that a row gets alone]."""
    if not spec.adds_axis:
        output = output.reshape(*output.shape[: spec.axis], rows, -1, *output.shape[spec.axis + 1 :])
    if output.shape[spec.axis] != rows:
        raise ValueError("an output does not have the rows on its batch axis")
    return np.moveaxis(output, spec.axis, 0)


class ReplayStepper(Stepper):
    """Independent rows share one cursor while they keep in step. Others get their own, and catch up."""

    def __init__(self, replay: Replay, batch: Batch) -> None:
        super().__init__(replay.signature.vocabulary, np.zeros(len(batch), bool))
        self._replay, self._batch = replay, batch
        self._cursors: dict[int, Cursor] = {}
        self._shared: Any = None
        self._shared_steps: list[np.ndarray] = []  # the tokens of every row, for each
        self._steps_taken = np.zeros(len(batch), np.int64)  # how many of those each row was part of
        self._compared: list[int] = []  # the rows that also run alone

    def start(self) -> None:
        model, batch, check = self._replay.user_model, self._batch, self._replay.independence
        if isinstance(model, StartAndStep) and self._replay.may_share(batch):
            self._compared = check.rows_to_compare(batch)
            inputs = self._replay.inputs(batch)
            self._shared = check.together(lambda: model.cursor(inputs), is_watched=bool(self._compared))
        for row in self._compared if self._shared else range(len(batch)):
            self._cursor(row)

    def _cursor(self, row: int) -> Cursor:
        if row not in self._cursors:
            assert isinstance(self._replay.user_model, Decoder)
            cursor = self._replay.alone(self._replay.user_model.cursor, self._batch, row)
            for tokens in self._shared_steps[: self._steps_taken[row]]:
                self._step(cursor, row, int(tokens[row]))
            self._cursors[row] = cursor
        return self._cursors[row]

    def _step(self, cursor: Cursor, row: int, token: int) -> np.ndarray:
        number = self._batch.number(row)
        scores = _blamed(lambda: cursor.step(token), lambda: f"the token id {token} in row {number}")
        if len(scores) != self.vocab:
            raise ValueError(f"the model gave row {number} {len(scores)} scores, not {self.vocab}")
        return scores

    def advance(self, rows: np.ndarray, tokens: np.ndarray, want: Want) -> Stepped:
        if Want.ATTENTION in want:
            number = self._batch.number(rows[0])
            raise ValueError(f"row {number} runs in the model's own code, which hides its attention")
        lines = np.empty((len(rows), self.vocab), np.float32)
        done: dict[int, np.ndarray] = {}
        if self._shared is None or not self._advance_together(rows, tokens, lines, done):
            self._shared = None
            for k, (row, token) in enumerate(zip(rows.tolist(), tokens.tolist())):
                lines[k] = done[row] if row in done else self._step(self._cursor(row), row, token)
        scores = torch.from_numpy(lines)
        return Stepped(scores, scores.log() if self._replay.signature.scores == "probabilities" else scores)

    def _advance_together(
        self, rows: np.ndarray, tokens: np.ndarray, lines: np.ndarray, done: dict[int, np.ndarray]
    ) -> bool:
        """Fills the lines if it can. `done` gets the scores of rows that it has also advanced alone."""
        check, steps = self._replay.independence, len(self._shared_steps)
        if (self._steps_taken[rows] < steps).any():
            return False
        every = np.full(len(self), tokens[0])  # a row that has dropped out follows another
        every[rows] = tokens
        is_watched = bool(self._compared) or steps >= check.steps_watched
        scores = check.together(
            lambda: self._shared.step_batch(every).reshape(len(self), self.vocab), is_watched
        )
        if scores is None:
            return False
        for row in np.intersect1d(self._compared, rows).tolist() if self._compared else ():
            done[row] = self._step(self._cursors[row], row, int(every[row])).copy()
            if not check.agree(scores[row], done[row]):
                return False
        self._shared_steps.append(every)
        self._steps_taken[rows] += 1
        check.steps_watched = max(check.steps_watched, steps + 1)
        if self._compared and steps + 1 == _STEPS_TO_TRUST:
            check.trust(self._batch)
        lines[:] = scores[rows]
        return True

    def select(self, rows: np.ndarray) -> ReplayStepper:
        chosen = ReplayStepper(self._replay, self._batch.select(rows))
        chosen.dead = self.dead[rows]
        chosen._cursors = {k: self._cursor(row).fork() for k, row in enumerate(rows.tolist())}
        return chosen
