"""The part of a model file that the C library reads: the lowered program, and how to call it.

`csrc/capi/model_file.cpp` is the reader. Python runs the file's plan instead.
"""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np

from .._backends.native.assembly import assemble, assemble_stream
from .._backends.native.program import FUNCTIONS, Instruction, Op, Program
from .._nests import leaves
from .._plan.graph import Plan
from .._plan.optimise import optimise
from .._plan.sizes import symbols_in
from .._plan.streaming import Field, FramePlan
from .._signature import InputSpec, OutputSpec, Signature
from .._text import Tokenizer
from . import container, fingerprint

VERSION = 1  # rises when an existing operation changes its meaning or its operands
_TAKE_A_FUNCTION = (Op.MAP, Op.LINEAR, Op.CONVOLUTION)
_WORTH_A_SEARCH = 1024  # elements
_COMPARED_AT_ONCE = 2**16  # elements
_PLACES_TRIED = 16  # in each tensor

Tensors = dict[str, np.ndarray]


def _bits(array: np.ndarray) -> np.ndarray:
    return np.ascontiguousarray(array, np.float32).reshape(-1).view(np.uint32)


def _are_equal(found: np.ndarray, rows: np.ndarray) -> bool:
    """A few rows at a time, so that it ends early and saving needs little memory."""
    step = max(_COMPARED_AT_ONCE // rows.shape[1], 1)
    return all(np.array_equal(found[k : k + step], rows[k : k + step]) for k in range(0, len(rows), step))


def _places(rows: np.ndarray, tensor: np.ndarray) -> Iterator[tuple[int, int]]:
    """Each offset and row stride at which the tensor holds these rows, whole or as some of its columns."""
    flat, (count, width) = _bits(tensor), rows.shape
    # The largest bits are rarely a zero that occurs all over the tensor.
    column = int(rows[0].argmax())
    starts = flat[column : column + flat.size - rows.size + 1] == rows[0, column]
    for offset in np.flatnonzero(starts)[:_PLACES_TRIED].tolist():
        windows = np.lib.stride_tricks.sliding_window_view(flat[offset:], width)
        for stride in dict.fromkeys((width, *tensor.shape[-1:])):
            found = windows[::stride][:count]
            if _are_equal(found, rows):
                yield offset, stride


def _constant(value: np.ndarray, tensors: Tensors) -> dict[str, Any]:
    """Refers to weights that the file has already, if it can. Otherwise it adds them to `tensors`."""
    width = value.shape[-1] if value.ndim else 1
    holders = [name for name, x in tensors.items() if x.dtype == np.float32 and x.size >= value.size > 0]
    for name in sorted(holders, key=lambda name: tensors[name].size):
        if tensors[name].size > value.size < _WORTH_A_SEARCH:
            break
        for offset, stride in _places(_bits(value).reshape(-1, width), tensors[name]):
            return {"shape": value.shape, "tensor": name, "offset": offset, "row_stride": stride}
    name = f"program.{len(tensors)}"
    tensors[name] = np.asarray(value, np.float32)
    return {"shape": value.shape, "tensor": name, "offset": 0, "row_stride": width}


def _instruction(instruction: Instruction) -> list[Any]:
    """Operations and functions go by name, so that adding one does not outdate a file."""
    op, argument, operands, weights, number, needed_for, label = instruction
    stored = FUNCTIONS[argument] if op in _TAKE_A_FUNCTION else int(argument)
    bits = int(np.float32(number).view(np.uint32))  # JSON has no infinity
    return [Op(op).name.lower(), stored, operands, weights, bits, needed_for, label]


def _program(program: Program, tensors: Tensors) -> dict[str, Any]:
    return {
        "input_symbols": program.input_symbols,
        "symbols": program.symbols,
        "expressions": program.expressions,
        "constants": [_constant(value, tensors) for value in program.constants],
        "buffers": program.buffers,
        "sections": [
            {"instructions": [*map(_instruction, section.instructions)], "screened": section.screened}
            for section in program.sections
        ],
    }


def _input(spec: InputSpec, is_stream: bool) -> dict[str, Any]:
    shape = [dim if isinstance(dim, int) else -1 - min(symbols_in(dim)) for dim in spec.shape]
    if is_stream:  # a frame has no time axis, and holds only floats
        return {"name": spec.name, "dtype": "float32", "shape": [size for size in shape if size >= 0]}
    return {"name": spec.name, "dtype": spec.dtype, "shape": shape}


def _output(name: str, spec: OutputSpec) -> dict[str, Any]:
    batch_axis = -1 if spec.adds_axis else spec.axis
    return {"name": name, "index": spec.index, "dtype": spec.dtype, "batch_axis": batch_axis}


def _field(field: Field, in_summary: bool = False) -> dict[str, Any]:
    columns = field.columns
    return {"offset": columns.start, "width": columns.stop - columns.start, "in_summary": in_summary}


def _stream(plan: Plan, frames: FramePlan, outputs: Iterable[OutputSpec]) -> dict[str, Any]:
    fields = [frames.outputs[spec.index] for spec in outputs]
    return {
        "timing": frames.timing._asdict(),
        "fingerprint": fingerprint.of_stream(fingerprint.of_plan(plan, container.VERSION), frames),
        "inputs": [*map(_field, frames.inputs)],
        "outputs": [_field(field, field.time_axis is None) for field in fields],
    }


def _entry(plans: Sequence[Plan], signature: Signature, tensors: Tensors) -> dict[str, Any]:
    named = leaves(signature.outputs, "output", objects=True)
    outputs = {name: spec for name, spec in named if isinstance(spec, OutputSpec)}
    entry: dict[str, Any] = {
        "inputs": [_input(spec, signature.is_stream) for spec in signature.inputs],
        "outputs": [*map(_output, outputs, outputs.values())],
        "draws_noise": signature.draws_noise,
        "vocabulary": signature.vocabulary,
        "bos_id": -1 if signature.bos_id is None else signature.bos_id,
        "eos_ids": signature.eos_ids,
    }
    if signature.is_stream:
        frames = FramePlan(optimise(plans[0]))
        entry["stream"], programs = _stream(plans[0], frames, outputs.values()), [assemble_stream(frames)]
    else:
        programs = [assemble(optimise(plan)) for plan in plans]
    return entry | {"programs": [_program(program, tensors) for program in programs]}


def _spellings(name: str, tokenizer: Tokenizer | None, vocabulary: int) -> Tensors:
    if tokenizer is None:
        return {}
    try:
        data, offsets = tokenizer.spellings(max(vocabulary, tokenizer.size))
    except (ImportError, ValueError):  # this installation cannot read it; C then says that it has no text
        return {}
    return {name: data, f"{name}.offsets": offsets}


def with_program(
    tensors: Tensors,
    plans: Sequence[Plan],
    signature: Signature,
    precision: str,
    tokenizer: Tokenizer | None,
    source_tokenizer: Tokenizer | None,
) -> Tensors:
    """The tensors of a file that holds these plans, and those that the C library needs besides."""
    tensors = dict(tensors)
    tensors |= _spellings("spellings", tokenizer, signature.vocabulary)
    tensors |= _spellings("source_spellings", source_tokenizer, 0)
    entry: dict[str, Any] = {"version": VERSION, "precision": precision}
    try:
        entry |= _entry(plans, signature, tensors)
    except ValueError as error:  # a plan for the PyTorch backend only
        entry["refusal"] = str(error)
    text = json.dumps(entry, ensure_ascii=False, separators=(",", ":"))
    return tensors | {"program": np.frombuffer(text.encode(errors="replace"), np.uint8)}
