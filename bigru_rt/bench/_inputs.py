"""Requests of any number of rows and any length, from an example or from the plan alone."""

from __future__ import annotations

import zipfile
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._runtime import CompiledModel, table_rows
from .._signature import InputSpec
from ._job import Request, UsageError, brief


def _has_length(spec: InputSpec) -> bool:
    return bool(spec.shape) and not isinstance(spec.shape[0], int)


def _require_batch_first(specs: Sequence[InputSpec]) -> None:
    for spec in specs:
        if spec.batch_axis and spec.shape[0] != 1:
            raise UsageError(f"the benchmark takes only batch-first inputs, and {spec.name} is not one")


def random_request(model: CompiledModel, rows: int, length: int, random: np.random.Generator) -> Request:
    assert model.plan is not None
    _require_batch_first(model.signature.inputs)
    inputs = []
    for index, spec in enumerate(model.signature.inputs):
        shape = (rows, *(dim if isinstance(dim, int) else length for dim in spec.shape))
        values: np.ndarray
        if spec.is_float:
            values = random.standard_normal(shape)
        elif size := table_rows(model.plan, index):
            values = random.integers(min(3, size - 1), size, shape)  # low ids are often padding
        else:  # a mask, or each row's length
            values = np.full(shape, 1 if spec.shape else length)
        inputs.append(values.astype("float32" if spec.is_float else spec.dtype))
    needs_prompt = model.signature.vocabulary and (not inputs or model.signature.bos_id is None)
    prompts = (rows, 1 if inputs else length)
    return Request(
        tuple(inputs), random.integers(model.signature.vocabulary, size=prompts) if needs_prompt else None
    )


def from_example(model: CompiledModel, example: Sequence[Any], prompt: Any) -> Request:
    def array(value: Any, name: str, dtype: str) -> np.ndarray:
        try:
            plain = value.detach().cpu() if hasattr(value, "detach") else value
            return np.asarray(plain).astype(dtype, casting="same_kind")
        except (TypeError, ValueError) as error:
            raise UsageError(f"{name} must be one {dtype} array, with rows of one length: {error}") from None

    specs = model.signature.inputs
    _require_batch_first(specs)
    if len(example) != len(specs):
        names = ", ".join(spec.name for spec in specs) or "none"
        raise UsageError(f"the model takes {len(specs)} input(s) ({names}), but {len(example)} were given")
    inputs = tuple(array(x, s.name, "float32" if s.is_float else s.dtype) for x, s in zip(example, specs))
    if not len(model.read(inputs)[0]):
        raise UsageError("the inputs have no rows")
    if prompt is not None:
        prompt = np.atleast_2d(array(prompt, "prompt", "int64"))
    elif model.signature.vocabulary and model.signature.bos_id is None:
        raise UsageError("the model has no bos_id, so it needs a prompt")
    elif not inputs:
        prompt = np.empty((1, 0), np.int64)
    return Request(inputs, prompt)


def from_file(model: CompiledModel, path: str) -> Request:
    try:
        if not zipfile.is_zipfile(path):
            raise ValueError("it is not a file from numpy.savez")
        with np.load(path) as file:
            arrays = dict(file)
    except (OSError, ValueError, zipfile.BadZipFile) as error:
        raise UsageError(f"cannot read --inputs {path}: {brief(error)}") from None
    prompt = arrays.pop("prompt", None)
    names = [spec.name for spec in model.signature.inputs]
    return from_example(
        model, [arrays[name] for name in (names if set(names) == set(arrays) else arrays)], prompt
    )


def length_of(model: CompiledModel, request: Request) -> int:
    """Of the first input that has one, else of the prompt. 0 where nothing has."""
    lengths = [x.shape[1] for x, spec in zip(request.inputs, model.signature.inputs) if _has_length(spec)]
    return lengths[0] if lengths else 0 if request.prompt is None else request.prompt.shape[1]


def resized(model: CompiledModel, example: Request, first_row: int, rows: int, length: int) -> Request:
    """The example, with its rows and positions repeated or cut."""
    old, specs = length_of(model, example), model.signature.inputs

    def fitted(x: np.ndarray, stretch: bool) -> np.ndarray:
        x = x.take(range(first_row, first_row + rows), axis=0, mode="wrap")
        return x.take(range(max(x.shape[1] * length // old, 1)), axis=1, mode="wrap") if stretch else x

    inputs = [fitted(x, _has_length(spec)) for x, spec in zip(example.inputs, specs)]
    for index, x in enumerate(inputs):
        is_id = model.plan is not None and table_rows(model.plan, index)
        if (
            length != old
            and x.ndim == 1
            and x.dtype.kind in "iu"
            and not is_id
            and 0 < x.min() <= x.max() <= old
        ):
            x[:] = length
    if example.prompt is None:
        return Request(tuple(inputs))
    return Request(tuple(inputs), fitted(example.prompt, old > 0 and not any(map(_has_length, specs))))
