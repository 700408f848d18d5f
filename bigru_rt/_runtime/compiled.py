"""What decoders and forward passes have in common."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
from typing import Any, Self

from .._errors import warn
from .._fallback import Options
from .._files import model_file
from .._text import Tokenizer
from .explain import explain
from .limits import Limits
from .model import CompiledModel


class Compiled:
    """Any number of threads may use one at once."""

    def __init__(self, model: CompiledModel) -> None:
        self._model = model

    @property
    def limits(self) -> Limits:
        return self._model.limits

    @property
    def device(self) -> str:
        """Where requests run now."""
        placement = self._model.engine.placement
        return placement.device if placement else "cpu"

    def to(self, device: Any) -> Self:
        """Moves to "cpu", "cuda" or "auto"; for instance back to the GPU after it ran out of memory."""
        self._model.engine.move(device)
        return self

    def explain(self) -> str:
        """What runs where, what was fused and verified, and what fell back and why."""
        return explain(self._model)

    def refresh(self) -> None:
        """Takes the model's weights again. States that exist keep the old ones."""
        old = self._model
        if old.source is None:
            raise ValueError("a loaded model has no PyTorch model to take weights from")
        self._model = _with_extras(old.source.build(old.options), *_extras(old))

    def save(self, path: str | os.PathLike[str], tokenizer: Any = None, source_tokenizer: Any = None) -> None:
        """Writes one file for `bigru_rt.load`, atomically. `source_tokenizer` is for the inputs."""
        model = self._model
        target = Tokenizer.of(tokenizer) or model.tokenizer
        source = Tokenizer.of(source_tokenizer) or model.source_tokenizer
        model_file.save(path, model.saved()._replace(tokenizer=target, source_tokenizer=source))

    def __reduce__(self) -> tuple[Any, ...]:
        model, data, unsavable = self._model, None, None
        try:
            data = model_file.to_bytes(model.saved())
        except ValueError as error:
            unsavable = str(error)
        code = _pickled_code(model, unsavable)
        outputs = None
        with contextlib.suppress(Exception):  # without the user's classes, the file's stand-ins will do
            outputs = pickle.dumps(model.signature.outputs)
        return _unpickled, (type(self), code, data, outputs, model.options, *_extras(model))


def _pickled_code(model: CompiledModel, unsavable: str | None) -> bytes | None:
    """The user's model, if a row may need it and it can be pickled."""
    if model.signature.is_stream:  # the user's code never takes over a stream
        if unsavable:
            raise pickle.PicklingError(unsavable)
        return None
    may_replay = not model.options.strict and model.plan and any(n.op == "guard" for n in model.plan.nodes)
    if model.source is None or model.engine.replay is None or not (unsavable or may_replay):
        return None
    source, sandbox = model.source, model.engine.replay.user_model.sandbox
    try:
        return sandbox.pickled(lambda copies: dataclasses.replace(source, functions=copies))
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        if unsavable:
            raise pickle.PicklingError(f"{unsavable}; and its code cannot be pickled: {error}") from error
    return None


def _extras(model: CompiledModel) -> tuple[Any, ...]:
    return model.limits, model.tokenizer, model.source_tokenizer


def _with_extras(
    model: CompiledModel, limits: Limits, tokenizer: Any, source_tokenizer: Any
) -> CompiledModel:
    model.limits, model.tokenizer, model.source_tokenizer = limits, tokenizer, source_tokenizer
    return model


def _unpickled(
    kind: type[Compiled],
    code: bytes | None,
    data: bytes | None,
    outputs: bytes | None,
    options: Options,
    *extras: Any,
) -> Compiled:
    source = None
    try:
        source = code and pickle.loads(code)
    except (ImportError, AttributeError) as error:
        if data is None:
            raise
        warn(f"the model's code is not available here ({error}), so a row that fails a guard will raise")
    if source:
        return kind(_with_extras(source.build(options), *extras))
    assert data is not None
    name = "the pickled model"
    saved = model_file.from_bytes(data, name)
    with contextlib.suppress(ImportError, AttributeError):
        if outputs:
            saved = saved._replace(
                signature=dataclasses.replace(saved.signature, outputs=pickle.loads(outputs))
            )
    return kind(_with_extras(CompiledModel.from_saved(saved, options, name), *extras))
