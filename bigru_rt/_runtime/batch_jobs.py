"""For the command line and Ray: runs a part of a large batch, with the results of its rows in the whole."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from .._nests import leaves
from .._signature import OutputSpec
from . import decoding
from .forward import Forward, each_row, output_columns
from .requests import parse_keywords
from .results import Generation
from .runtime import Runtime


def generate_part(
    runtime: Runtime, inputs: Sequence[Any], prompt: Any, numbers: np.ndarray, settings: dict[str, Any]
) -> Generation:
    """`numbers` are the rows' places in the whole batch, which pick the random streams of a single seed."""
    model = runtime._model
    call = parse_keywords(model, inputs, prompt, dict(settings))
    model.seeded(call.batch, settings.get("seed"), numbers)
    if settings.get("seed") is not None and call.request.search is None:
        call = call.one_row_a_sample(numbers)
    return decoding.generate(model, call)


def check_settings(runtime: Runtime, settings: dict[str, Any]) -> None:
    """On no rows, so that a bad setting is not blamed on the first row."""
    inputs: list[list[Any]] = [[] for _ in runtime._model.signature.inputs]
    runtime.generate(*inputs, prompt=np.zeros((0, 1), np.int64), **settings)


def result_columns(generation: Generation, has_text: bool) -> dict[str, list[Any]]:
    """Plain values for each result, without padding."""
    lengths = generation.lengths.tolist()
    columns: dict[str, list[Any]] = {"text": generation.text} if has_text else {}
    columns["tokens"] = [row[:length] for row, length in zip(generation.tokens.tolist(), lengths)]
    columns["finish_reason"] = generation.finish_reasons
    if generation.logprobs is not None:
        columns["logprobs"] = [row[:length] for row, length in zip(generation.logprobs.tolist(), lengths)]
    if generation.scores is not None:
        columns["score"] = generation.scores.tolist()
    return columns


class OneOutput:
    """One of a forward pass's outputs, with the rows first."""

    def __init__(self, forward: Forward, name: str | int | None) -> None:
        self._forward = forward
        found = {
            path.replace("'", "").replace("][", ".").strip("[]."): spec
            for path, spec in leaves(forward._model.signature.outputs, "", objects=True)
            if isinstance(spec, OutputSpec)
        }
        if len(found) == 1 and (name is None or "" in found):
            name = next(iter(found))
        if str(name) not in found:
            raise ValueError(f"the model's outputs are {', '.join(found)}; select one of them")
        self._spec = found[str(name)]

    def __call__(self, inputs: Sequence[Any]) -> np.ndarray | list[np.ndarray]:
        """A list if the rows differ in shape."""
        model = self._forward._model
        batch, device = model.read(inputs)
        return each_row(
            output_columns(model, model.seeded(batch, None))[self._spec.index], self._spec, device
        )
