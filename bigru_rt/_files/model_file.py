"""A compiled model as one file."""

from __future__ import annotations

import collections
import dataclasses
import functools
import json
import os
import types
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from .._nests import fields_of, is_record
from .._plan import serial
from .._plan.graph import Plan
from .._plan.ops import require
from .._plan.ops.noise import KEY_SHAPE
from .._plan.sizes import symbol
from .._signature import InputSpec, OutputSpec, Signature
from .._text import Tokenizer
from . import container, program_file

_DTYPES = {"bool", "bfloat16", "float16", "float32", "float64", "complex64", "complex128"}
_DTYPES |= {f"{kind}{bits}" for kind in ("int", "uint") for bits in (8, 16, 32, 64)}


class SavedModel(NamedTuple):
    signature: Signature
    plan: Plan  # before it is optimised
    precision: str
    notes: list[str]
    tokenizer: Tokenizer | None = None
    source_tokenizer: Tokenizer | None = None
    branches: Sequence[Plan] = ()  # tried in turn for a row that fails a guard of the plan's start


def _nest_to_json(value: Any) -> Any:
    """A file cannot hold the user's classes, so it keeps the names of their fields."""
    if isinstance(value, OutputSpec):
        return {"tensor": dataclasses.astuple(value)}
    if isinstance(value, tuple) and (names := getattr(value, "__match_args__", None)):
        return {"named": [[name, _nest_to_json(item)] for name, item in zip(names, value)]}
    if isinstance(value, (list, tuple)):
        return {"list" if isinstance(value, list) else "tuple": [*map(_nest_to_json, value)]}
    if isinstance(value, Mapping):
        return {"dict": [[_nest_to_json(key), _nest_to_json(item)] for key, item in value.items()]}
    if is_record(value):
        return {"record": [[name, _nest_to_json(item)] for name, item in fields_of(value).items()]}
    if value is None or isinstance(value, (int, float, str)):
        return {"value": value}
    raise ValueError(f"the model cannot be saved: it returns a {type(value).__name__}")


@functools.cache
def _tuple_class(names: tuple[str, ...]) -> Any:
    def reduce(self: Any) -> tuple[Any, ...]:  # pickle could not find the class by its name
        return _named_tuple, (names, tuple(self))

    base = collections.namedtuple("Outputs", names, rename=True)  # type: ignore[misc]
    return type("Outputs", (base,), {"__slots__": (), "__reduce__": reduce})


def _named_tuple(names: tuple[str, ...], values: tuple[Any, ...]) -> Any:
    return _tuple_class(names)(*values)


def _nest_from_json(entry: Any, ranks: list[int]) -> Any:
    ((kind, value),) = entry.items()
    if kind == "tensor":
        index, dtype, axis, adds_axis, *block = value
        spec = OutputSpec(
            serial.whole(index), dtype, serial.whole(axis), bool(adds_axis), *map(serial.whole, block)
        )
        require(spec.dtype in _DTYPES and spec.axis < ranks[spec.index] + spec.adds_axis, "bad output")
        return spec
    if kind == "dict":
        return {_nest_from_json(key, ranks): _nest_from_json(item, ranks) for key, item in value}
    if kind in ("named", "record"):
        fields = {name: _nest_from_json(item, ranks) for name, item in value}
        if kind == "record":
            return types.SimpleNamespace(**fields)
        return _named_tuple(tuple(fields), tuple(fields.values()))
    if kind == "value":
        return value
    return {"list": list, "tuple": tuple}[kind](_nest_from_json(item, ranks) for item in value)


def _contents(model: SavedModel) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    names: dict[Any, str] = {}
    plans, constants = zip(*(serial.to_json(plan, names) for plan in (model.plan, *model.branches)))
    tensors = {name: value for each in constants for name, value in each.items()}
    signature = model.signature
    description = {
        "plan": plans[0],
        "branches": plans[1:],
        "inputs": [[spec.name, spec.dtype, spec.batch_axis] for spec in signature.inputs],
        "outputs": _nest_to_json(signature.outputs),
        "bos_id": signature.bos_id,
        "eos_ids": signature.eos_ids,
        "pad_id": signature.pad_id,
        "scores": signature.scores,
        "draws_noise": signature.draws_noise,
        "precision": model.precision,
        "notes": model.notes,
        "stream": signature.is_stream,
    }
    with container.malformed("the model", "cannot be saved"):  # better now than when it is loaded
        stored = json.loads(json.dumps(description))
        _signature(stored, _plans(stored, tensors)[0])
    for name, each in (("tokenizer", model.tokenizer), ("source_tokenizer", model.source_tokenizer)):
        if each is not None:
            tensors[name] = np.frombuffer(each.json.encode(), np.uint8)
    return description, tensors


def _plans(description: Any, tensors: dict[str, np.ndarray]) -> list[Plan]:
    def outline(plan: Plan) -> object:
        gives = (plan.step.scores.shape, plan.step.attention is None) if plan.step else len(plan.outputs)
        return [x.shape for x in plan.inputs], plan.input_symbols, gives

    plans = [serial.from_json(x, tensors) for x in (description["plan"], *description.get("branches", ()))]
    require(all(outline(plan) == outline(plans[0]) for plan in plans), "the plans are not of one model")
    return plans


def _signature(description: Any, plan: Any) -> Signature:
    draws_noise, given = bool(description.get("draws_noise")), [*plan.inputs]
    require(not draws_noise or given.pop().shape == KEY_SHAPE, "the noise has no key")
    inputs = tuple(
        InputSpec(str(name), dtype, x.shape, *map(serial.whole, batch_axis))  # which version 1 lacks
        for (name, dtype, *batch_axis), x in zip(description["inputs"], given, strict=True)
    )
    require(all(spec.batch_axis <= len(spec.shape) for spec in inputs), "bad batch axis")
    sizes = {dim for spec in inputs for dim in spec.shape if not isinstance(dim, int)}
    require(sizes == {symbol(k) for k in range(plan.input_symbols)}, "the inputs do not give the symbols")
    require(all(spec.dtype in _DTYPES for spec in inputs), "unknown dtype")
    if plan.step is None:
        outputs = _nest_from_json(description["outputs"], [x.rank for x in plan.outputs])
        return Signature(inputs, outputs, draws_noise=draws_noise, is_stream=bool(description.get("stream")))
    (vocabulary,), bos_id = plan.step.scores.shape, description["bos_id"]
    eos_ids, pad_id = tuple(map(serial.whole, description["eos_ids"])), description["pad_id"]
    require(all(token < vocabulary for token in eos_ids), "an EOS id is outside the vocabulary")
    require(type(pad_id) is int and -(2**63) <= pad_id < 2**63, "bad pad_id")
    bos_id = None if bos_id is None else serial.whole(bos_id)
    return Signature(
        inputs, None, vocabulary, bos_id, eos_ids, pad_id, str(description["scores"]), draws_noise
    )


def _from_contents(stored: container.Contents, name: str) -> SavedModel:
    description, tensors, _ = stored
    with container.malformed(name):
        plan, *branches = _plans(description, tensors)
        signature, notes = _signature(description, plan), [*map(str, description["notes"])]
        target, source = [
            Tokenizer(tensors[key].tobytes().decode()) if key in tensors else None
            for key in ("tokenizer", "source_tokenizer")
        ]
        return SavedModel(signature, plan, description["precision"], notes, target, source, branches)


def to_bytes(model: SavedModel) -> bytes:
    return container.pack("model", *_contents(model))


def from_bytes(data: bytes, name: str) -> SavedModel:
    return _from_contents(container.unpack("model", data, name), name)


def save(path: str | os.PathLike[str], model: SavedModel) -> None:
    description, tensors = _contents(model)
    plans = _plans(description, tensors)  # as `load` will have them, for the same bits
    tensors = program_file.with_program(
        tensors, plans, model.signature, model.precision, model.tokenizer, model.source_tokenizer
    )
    container.save(path, "model", description, tensors)


def load(path: str | os.PathLike[str]) -> SavedModel:
    return _from_contents(container.load(path, "model"), os.fspath(path))
