"""What decoders and forward passes have in common."""

from __future__ import annotations

import contextlib
import dataclasses
import os
import pickle
from typing import Any, Self

from .._files import model_file
from .._text import Tokenizer
from .core import Core
from .explain import explain
from .limits import Limits
from .warning import warn


class Compiled:
    """Any number of threads may use one at once."""

    def __init__(self, core: Core) -> None:
        self._core = core

    @property
    def limits(self) -> Limits:
        return self._core.limits

    @property
    def device(self) -> str:
        """Where requests run now."""
        return self._core.placement.device if self._core.placement else "cpu"

    def to(self, device: Any) -> Self:
        """Moves to "cpu", "cuda" or "auto"; for instance back to the GPU after it ran out of memory."""
        self._core.move(device)
        return self

    def explain(self) -> str:
        """What runs where, what was fused and verified, and what fell back and why."""
        return explain(self._core)

    def refresh(self) -> None:
        """Takes the model's weights again. States that exist keep the old ones."""
        if self._core.recipe is None:
            raise ValueError("a loaded model has no PyTorch model to take weights from")
        self._core = _with_extras(self._core.recipe.build(self._core.options), *_extras(self._core))

    def save(self, path: str | os.PathLike[str], tokenizer: Any = None, source_tokenizer: Any = None) -> None:
        """Writes one file for `bigru_rt.load`, atomically. `source_tokenizer` is for the inputs."""
        core = self._core
        given = [
            Tokenizer.of(new) or old for new, old in zip((tokenizer, source_tokenizer), _extras(core)[1:])
        ]
        model_file.save(path, core, *given)

    def __reduce__(self) -> tuple[Any, ...]:
        core, data, unsavable = self._core, None, None
        try:
            data = model_file.to_bytes(core, None, None)
        except ValueError as error:
            unsavable = str(error)
        code = _pickled_code(core, unsavable)
        outputs = None
        with contextlib.suppress(Exception):  # without the user's classes, the file's stand-ins will do
            outputs = pickle.dumps(core.signature.outputs)
        return _unpickled, (type(self), code, data, outputs, core.options, *_extras(core))


def _pickled_code(core: Core, unsavable: str | None) -> bytes | None:
    """The user's model, if a row may need it and it can be pickled."""
    may_replay = not core.options.strict and core.plan and any(n.op == "guard" for n in core.plan.nodes)
    if core.recipe is None or core.replay is None or not (unsavable or may_replay):
        return None
    recipe, sandbox = core.recipe, core.replay.subject.sandbox
    try:
        return sandbox.pickled(lambda copies: dataclasses.replace(recipe, functions=copies))
    except (pickle.PicklingError, AttributeError, TypeError, RuntimeError) as error:
        if unsavable:
            raise pickle.PicklingError(f"{unsavable}; and its code cannot be pickled: {error}") from error
    return None


def _extras(core: Core) -> tuple[Any, ...]:
    return core.limits, core.tokenizer, core.source_tokenizer


def _with_extras(core: Core, limits: Limits, tokenizer: Any, source_tokenizer: Any) -> Core:
    core.limits, core.tokenizer, core.source_tokenizer = limits, tokenizer, source_tokenizer
    return core


def _unpickled(
    kind: type[Compiled],
    code: bytes | None,
    data: bytes | None,
    outputs: bytes | None,
    options: Any,
    *extras: Any,
) -> Compiled:
    recipe = None
    try:
        recipe = code and pickle.loads(code)
    except (ImportError, AttributeError) as error:
        if data is None:
            raise
        warn(f"the model's code is not available here ({error}), so a row that fails a guard will raise")
    if recipe:
        return kind(_with_extras(recipe.build(options), *extras))
    assert data is not None
    core = model_file.from_bytes(data, "the pickled model", options)
    with contextlib.suppress(ImportError, AttributeError):
        if outputs:
            core.signature = dataclasses.replace(core.signature, outputs=pickle.loads(outputs))
    return kind(_with_extras(core, *extras))
