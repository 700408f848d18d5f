"""The last resort: rows run through the user's own code, one at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import numpy as np
import torch

from .._backends import native
from .._backends.interface import Batch, Column, Fault, Request, Session
from .._backends.pytorch import Stepped, SteppedSession, Stepper, Want, sample
from .._capture.host_calls import tensors_in
from .._capture.probes import Row
from .._capture.user_model import Cursor, Decoder, ForwardPass, UserModel
from .._exit import pause_if_exiting
from .._nests import leaves
from .._oom import is_out_of_memory, raise_if_host_memory
from .._signature import OutputSpec, Signature


def _native_sample(logits: torch.Tensor, request: Request) -> tuple[np.ndarray, np.ndarray, list[Fault]]:
    return native.sample(logits.contiguous().numpy(), request, 1)


@contextlib.contextmanager
def _blamed_on(what: str, misfit: str | None = None) -> Iterator[None]:
    pause_if_exiting()
    try:
        yield
    except Exception as error:
        raise_if_host_memory(error)
        if isinstance(error, MemoryError) or is_out_of_memory(error):
            raise
        raise ValueError(misfit or f"the model rejects {what}: {type(error).__name__}: {error}") from error


class ReplayStepper(Stepper):
    def __init__(
        self, signature: Signature, cursors: list[Cursor], numbers: list[int], dead: np.ndarray
    ) -> None:
        super().__init__(signature.vocabulary, dead)
        self._signature, self._cursors, self._numbers = signature, cursors, numbers

    def advance(self, rows: np.ndarray, tokens: np.ndarray, want: Want) -> Stepped:
        if want & Want.ATTENTION:
            raise ValueError(
                f"row {self._numbers[rows[0]]} runs in the model's own code, which hides its attention"
            )
        lines = []
        for row, token in zip(rows, tokens.tolist()):
            with _blamed_on(f"the token id {token} in row {self._numbers[row]}"):
                lines.append(self._cursors[row].step(token).copy())
            if len(lines[-1]) != self.vocab:
                raise ValueError(
                    f"the model gave row {self._numbers[row]} {len(lines[-1])} scores, not {self.vocab}"
                )
        scores = torch.from_numpy(np.stack(lines))
        return Stepped(scores, scores.log() if self._signature.scores == "probabilities" else scores)

    def select(self, rows: np.ndarray) -> ReplayStepper:
        cursors, numbers = [self._cursors[k].fork() for k in rows], [self._numbers[k] for k in rows]
        return ReplayStepper(self._signature, cursors, numbers, self.dead[rows])


class Replay:
    def __init__(self, user_model: UserModel, signature: Signature, example: Row) -> None:
        self.user_model, self._signature, self._example = user_model, signature, example

    def _name(self, number: int) -> str:
        return f"row {number} of {' and '.join(spec.name for spec in self._signature.inputs) or 'the batch'}"

    def _row(self, batch: Batch, row: int) -> Row:
        arrays = (np.array(column[row])[None] for column in batch.columns)
        return tuple(torch.from_numpy(array).to(example) for array, example in zip(arrays, self._example))

    def weights(self, version: int) -> list[torch.Tensor]:
        """Those by which a state file of that version knows its model."""
        sandbox = self.user_model.sandbox
        held = sandbox.attribute_tensors if version == 1 else sandbox.weights
        return [weight for weight in held if not weight.is_complex()]

    def prefill(self, batch: Batch) -> Session:
        assert isinstance(self.user_model, Decoder)
        cursors, numbers = [], [*map(batch.number, range(len(batch)))]
        for row, number in enumerate(numbers):
            with _blamed_on(self._name(number), batch.misfit):
                cursors.append(self.user_model.cursor(self._row(batch, row)))
        stepper = ReplayStepper(self._signature, cursors, numbers, np.zeros(len(batch), bool))
        return SteppedSession(stepper, True, sample if native.unavailable_reason() else _native_sample)

    def forward(self, batch: Batch) -> list[Column]:
        return [list(column) for column in zip(*(self._forward_row(batch, row) for row in range(len(batch))))]

    def _forward_row(self, batch: Batch, row: int) -> list[np.ndarray]:
        assert isinstance(self.user_model, ForwardPass)
        with _blamed_on(self._name(batch.number(row)), batch.misfit):
            result = self.user_model.call(self._row(batch, row))
        now, then = (dict(leaves(nest, "result", objects=True)) for nest in (result, self._signature.outputs))
        for path in sorted(now.keys() | then.keys()):
            is_tensor = isinstance(now.get(path), torch.Tensor) and isinstance(then.get(path), OutputSpec)
            if not is_tensor and (path not in now or path not in then or repr(now[path]) != repr(then[path])):
                raise ValueError(f"{path} differs from the example's, and only tensors may")
        tensors = (x.float() if x.dtype == torch.bfloat16 else x for x in tensors_in(result))
        return [tensor.numpy(force=True).copy() for tensor in tensors]
