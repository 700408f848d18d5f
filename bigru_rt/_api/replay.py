"""The last resort: rows run through the user's own code, one at a time."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from .._backends import native
from .._backends.interface import Fault, Request
from .._backends.pytorch import sample
from .._backends.pytorch.stepped import Stepped, SteppedRows, Want
from .._capture.host_calls import tensors_in
from .._capture.probes import Row
from .._capture.user_model import Cursor, Decoder, ForwardPass, UserModel
from .._exit import pause_if_exiting
from .._nests import leaves
from .._oom import is_out_of_memory
from .._signature import OutputSpec, Signature
from .engines import raise_if_host_memory
from .inputs import Inputs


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


class ReplayedRows(SteppedRows):
    def __init__(
        self, signature: Signature, cursors: list[Cursor], numbers: list[int], dead: np.ndarray
    ) -> None:
        super().__init__(
            signature.vocabulary, dead, sample if native.unavailable_reason() else _native_sample
        )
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

    def select(self, rows: np.ndarray) -> ReplayedRows:
        cursors, numbers = [self._cursors[k].fork() for k in rows], [self._numbers[k] for k in rows]
        return ReplayedRows(self._signature, cursors, numbers, self.dead[rows])


class Replay:
    def __init__(self, subject: UserModel, signature: Signature, example: Row) -> None:
        self.subject, self._signature, self._example = subject, signature, example

    def _name(self, number: int) -> str:
        return f"row {number} of {' and '.join(spec.name for spec in self._signature.inputs) or 'the batch'}"

    def _row(self, inputs: Inputs, row: int) -> Row:
        arrays = (np.array(column[row])[None] for column in inputs.columns)
        return tuple(torch.from_numpy(array).to(example) for array, example in zip(arrays, self._example))

    def prefill(self, inputs: Inputs) -> Any:
        assert isinstance(self.subject, Decoder)
        cursors = []
        for row, number in enumerate(inputs.numbers):
            with _blamed_on(self._name(number), inputs.misfit):
                cursors.append(self.subject.cursor(self._row(inputs, row)))
        return ReplayedRows(self._signature, cursors, list(inputs.numbers), np.zeros(len(inputs), bool))

    def forward(self, inputs: Inputs, row: int) -> list[np.ndarray]:
        assert isinstance(self.subject, ForwardPass)
        with _blamed_on(self._name(inputs.numbers[row]), inputs.misfit):
            result = self.subject.call(self._row(inputs, row))
        now, then = (dict(leaves(nest, "result", objects=True)) for nest in (result, self._signature.outputs))
        for path in sorted(now.keys() | then.keys()):
            is_tensor = isinstance(now.get(path), torch.Tensor) and isinstance(then.get(path), OutputSpec)
            if not is_tensor and (path not in now or path not in then or repr(now[path]) != repr(then[path])):
                raise ValueError(f"{path} differs from the example's, and only tensors may")
        tensors = (x.float() if x.dtype == torch.bfloat16 else x for x in tensors_in(result))
        return [tensor.numpy(force=True).copy() for tensor in tensors]
