"""Batch generation and embedding on Ray Data, with the same results as one process."""

from __future__ import annotations

import functools
import itertools
import os
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from . import Forward, Runtime, load
from ._runtime import OneOutput, check_settings, count, generate_part, result_columns

try:
    import pyarrow
    import ray.data
    from ray.data.extensions import ArrowTensorArray
except ImportError as error:
    raise ImportError('bigru_rt.ray needs Ray Data: pip install "ray[data]"') from error

__all__ = ["embed", "generate"]

_NUMBER = "__bigru_rt_row__"
_LISTS_FOR_ALL_ROWS = ("stop", "eos_id")
_TYPES = {
    "text": pyarrow.string(),
    "tokens": pyarrow.list_(pyarrow.int64()),
    "finish_reason": pyarrow.string(),
    "logprobs": pyarrow.list_(pyarrow.float32()),
    "score": pyarrow.float32(),
}


def generate(
    model: Runtime | str | os.PathLike[str],
    dataset: ray.data.Dataset,
    *columns: str,
    prompt_column: str | None = None,
    setting_columns: Mapping[str, str] | None = None,
    prefix: str = "generated_",
    batch_size: int = 256,
    num_cpus: int = 1,
    num_gpus: float = 0,
    **settings: Any,
) -> ray.data.Dataset:
    """Adds what `model.generate(*columns, **settings)` gives for the whole dataset, in order.

    `setting_columns` maps a setting, such as "seed", to the column with each row's own value.
    """
    runtime, own = _compiled(model, Runtime, columns), dict(setting_columns or {})
    for name, value in settings.items():
        if name in own:
            raise ValueError(f"{name} is given both as a setting and in setting_columns")
        if name not in _LISTS_FOR_ALL_ROWS and np.ndim(value):
            raise ValueError(f"{name} has a value for each row; put those in a column, see setting_columns")
    if settings.get("attention"):
        raise ValueError("attention weights are not available on Ray")
    check_settings(runtime, settings | {name: [] for name in own})
    if settings.get("seed") is not None:
        dataset = _numbered(dataset)
    work = functools.partial(_generated, columns, prompt_column, own, prefix, settings)
    return _mapped(work, runtime, dataset, batch_size, num_cpus, num_gpus)


def embed(
    model: Forward | str | os.PathLike[str],
    dataset: ray.data.Dataset,
    *columns: str,
    output_column: str = "embedding",
    select: str | int | None = None,
    batch_size: int = 256,
    num_cpus: int = 1,
    num_gpus: float = 0,
) -> ray.data.Dataset:
    """Adds each row's part of `model(*columns)`, in order. `select` picks one of several outputs."""
    forward = _compiled(model, Forward, columns)
    OneOutput(forward, select)  # refuses a wrong `select` here, not on a worker
    work = functools.partial(_embedded, columns, output_column, select)
    return _mapped(work, forward, dataset, batch_size, num_cpus, num_gpus)


def _compiled(model: Any, kind: type, columns: Sequence[str]) -> Any:
    """A file is read here and sent to the workers, which then need no shared disk."""
    compiled: Any = load(model, device="cpu") if isinstance(model, (str, os.PathLike)) else model
    if not isinstance(compiled, kind):
        raise TypeError(f"model must be a {kind.__name__} or the file of one, not {type(compiled).__name__}")
    names = [spec.name for spec in compiled._model.signature.inputs]  # type: ignore[attr-defined]
    if len(columns) != len(names):
        wanted = ", ".join(names) or "none; see prompt_column"
        raise TypeError(f"name one column for each of the model's inputs ({wanted}), not {len(columns)}")
    return compiled


def _in_order(dataset: ray.data.Dataset) -> ray.data.Dataset:
    dataset.context.execution_options.preserve_order = True  # the dataset's own copy of the context
    return dataset


def _numbered(dataset: ray.data.Dataset) -> ray.data.Dataset:
    """A row's random stream is its number, which is known only once the blocks before it are counted."""

    @ray.remote
    def count_rows(table: Any) -> int:
        return len(table)

    @ray.remote
    def number_rows(table: Any, first: int) -> Any:
        return table.append_column(_NUMBER, pyarrow.array(np.arange(first, first + len(table))))

    blocks = _in_order(dataset).to_arrow_refs()
    sizes = ray.get([count_rows.remote(block) for block in blocks])
    firsts = itertools.accumulate(sizes, initial=0)
    numbered: list[Any] = [
        number_rows.remote(block, first) for block, first, size in zip(blocks, firsts, sizes) if size
    ]
    return ray.data.from_arrow_refs(numbered) if numbered else dataset


def _mapped(
    work: Callable[..., Any], model: Any, dataset: ray.data.Dataset, rows: int, cpus: int, gpus: float
) -> ray.data.Dataset:
    rows, cpus = count("batch_size", rows), count("num_cpus", cpus)
    stored = ray.put(model)

    # Tasks, not actors: a model loads in milliseconds, and tasks never starve the stages around them.
    def bigru_rt(table: Any) -> Any:
        return work(_on_worker(stored, cpus, "cuda" if gpus else "cpu"), table)

    return _in_order(dataset).map_batches(
        bigru_rt, batch_size=rows, batch_format="pyarrow", num_cpus=cpus, num_gpus=gpus or None
    )


@functools.lru_cache(2)
def _on_worker(stored: Any, threads: int, device: str) -> Any:
    """Ray shares a machine among workers, so each keeps to the cores that it was given."""
    model = ray.get(stored)
    model._model.engine.options = replace(model._model.options, threads=threads)
    return model.to(device)


def _values(table: Any, name: str) -> list[Any]:
    if name not in table.column_names:
        found = ", ".join(column for column in table.column_names if column != _NUMBER)
        raise ValueError(f"the dataset has no column {name!r}; it has {found}")
    if table[name].null_count:
        raise ValueError(f"the column {name!r} holds a null")
    return table[name].to_pylist()


def _with_column(table: Any, name: str, values: Any) -> Any:
    if name in table.column_names:
        raise ValueError(f"the dataset already has a column {name!r}; pass another prefix or output_column")
    return table.append_column(name, values)


def _generated(
    columns: Sequence[str],
    prompt_column: str | None,
    own: Mapping[str, str],
    prefix: str,
    settings: dict[str, Any],
    runtime: Runtime,
    table: Any,
) -> Any:
    numbers = np.arange(len(table))
    if _NUMBER in table.column_names:
        numbers, table = table[_NUMBER].to_numpy(), table.drop_columns(_NUMBER)
    inputs = [_values(table, name) for name in columns]
    prompt = _values(table, prompt_column) if prompt_column else None if columns else [[]] * len(table)
    settings = settings | {name: _values(table, column) for name, column in own.items()}
    generation = generate_part(runtime, inputs, prompt, numbers, settings)
    if (each := len(generation.lengths) // max(len(table), 1)) > 1:
        table = table.take(np.arange(len(table)).repeat(each))
    for name, values in result_columns(generation, runtime._model.tokenizer is not None).items():
        table = _with_column(table, prefix + name, pyarrow.array(values, _TYPES[name]))
    return table


def _embedded(
    columns: Sequence[str], name: str, select: str | int | None, forward: Forward, table: Any
) -> Any:
    rows = OneOutput(forward, select)([_values(table, column) for column in columns])
    is_flat = isinstance(rows, np.ndarray) and rows.ndim == 1
    return _with_column(table, name, pyarrow.array(rows) if is_flat else ArrowTensorArray.from_numpy(rows))
