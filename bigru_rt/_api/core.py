"""A compiled model: its plan, the engine that runs it, and what happens when that engine cannot."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any, NamedTuple, TypeVar

import numpy as np

from .._backends.interface import Cause, Fault, Ragged
from .._errors import StrictError
from .._exit import pause_if_exiting
from .._oom import is_out_of_memory
from .._plan.graph import Plan
from .._plan.optimise import optimise
from .._signature import Signature
from .._text import Context, Tokenizer, missing_tokenizer, texts_in
from . import engines
from .engines import OUT_OF_MEMORY, Options, Placement
from .inputs import Inputs, Reader
from .limits import Limits, check_limit
from .shortcut import Shortcut
from .warning import warn

if TYPE_CHECKING:
    from .recipe import Recipe
    from .replay import Replay

T = TypeVar("T")
_MISFIT = "another shape than the example's"


class Fed(NamedTuple):
    """The argument that a step's tokens came from, for errors."""

    name: str
    tokens: Ragged


class Core:
    def __init__(
        self,
        signature: Signature,
        plain: Plan | None,
        options: Options,
        notes: Sequence[str] = (),
        shortfalls: Sequence[str] = (),
        replay: Replay | None = None,
        recipe: Recipe | None = None,
    ) -> None:
        self.signature, self.plain, self.options, self.notes = signature, plain, options, list(notes)
        self.replay, self.recipe = replay, recipe
        self.plan = plain and optimise(plain)
        self.limits = Limits()
        self.tokenizer: Tokenizer | None = None
        self.source_tokenizer: Tokenizer | None = None
        self.read, self.shortcut = Reader(signature.inputs), Shortcut()
        self.eos = np.array(signature.eos_ids, np.int64)
        self.bos = None if signature.bos_id is None else Ragged.of([[signature.bos_id]])
        self.fallbacks: dict[str, None] = {}  # all that has been said, in order
        self.placement: Placement | None = None
        self.identity: dict[int, str] = {}  # of the weights, by format version; made for the first state file
        self._moving = threading.Lock()
        self._about_device: list[str] = []  # the fallbacks that a move ends
        steps_may_fail = self.plan is None or any(node.op in ("guard", "host") for node in self.plan.varying)
        self.steps_may_fall_back = steps_may_fail and replay is not None and not options.strict
        self.move(options.device, shortfalls)

    def move(self, device: Any, shortfalls: Sequence[str] = ()) -> None:
        options = replace(self.options, device=device)
        if self.placement and self.placement.device == options.device and not self._about_device:
            self.options = options
            return
        placement, moved = engines.place(self.plan, options) if self.plan else (None, None)
        about_device = [*([moved] if moved else ()), *(placement.shortfalls if placement else ())]
        refused = [reason for reason in (*shortfalls, *about_device) if reason != OUT_OF_MEMORY]
        if refused and options.strict:
            raise StrictError("strict=True, but " + "; ".join(refused))
        with self._moving:
            had_gpu = self.placement is not None and self.placement.is_gpu
            self._settle(placement, options, about_device)
        if had_gpu:
            engines.release_gpu_memory()
        self.tell(*shortfalls, *about_device)

    def _settle(self, placement: Placement | None, options: Options, about_device: list[str]) -> None:
        for reason in self._about_device:
            self.fallbacks.pop(reason, None)
        self.options = replace(options, device="cpu") if OUT_OF_MEMORY in about_device else options
        self.placement, self._about_device = placement, about_device

    def tell(self, *reasons: str) -> None:
        """One warning, for the reasons that are new."""
        new = [reason for reason in dict.fromkeys(reasons) if reason not in self.fallbacks]
        self.fallbacks.update(dict.fromkeys(new))
        if new:
            warn(f"falling back: {'; '.join(new)}. The results are the same, but slower. See explain()")

    def run(self, work: Callable[[Placement], T]) -> T:
        """Does the work where the model is, or if the GPU has no room for it, on the CPU from now on."""
        while True:
            pause_if_exiting()
            placement = self.placement
            assert placement is not None
            try:
                return work(placement)
            except Exception as error:
                engines.raise_if_host_memory(error)
                if not placement.is_gpu or not is_out_of_memory(error):
                    raise
            # Out here the traceback is gone, and with it the failed call's tensors.
            reasons = self._leave_gpu(placement)
            del placement
            engines.release_gpu_memory()
            self.tell(*reasons)

    def _leave_gpu(self, failed: Placement) -> list[str]:
        assert self.plan is not None
        with self._moving:
            if self.placement is not failed:  # another thread was first
                return []
            placement = engines.on_cpu(self.plan, self.options)
            self._settle(placement, self.options, [OUT_OF_MEMORY, *placement.shortfalls])
            return self._about_device

    def text(self, what: str, source: bool = False) -> Tokenizer:
        tokenizer = (self.source_tokenizer if source else None) or self.tokenizer
        if tokenizer is None:
            raise missing_tokenizer(what)
        return tokenizer

    def inputs(self, values: Sequence[Any]) -> Inputs:
        if (self.tokenizer or self.source_tokenizer) and len(values) == len(self.signature.inputs):
            values = [
                self.encoded(value, spec.name, source=True)
                for value, spec in zip(values, self.signature.inputs)
            ]
        inputs = self.read(values, self.limits)
        if inputs.misfit and (self.replay is None or self.options.strict):
            raise ValueError(inputs.misfit)
        return inputs

    def encoded(self, value: Any, name: str, source: bool = False, after: Sequence[Context] = ()) -> Any:
        """Token ids for a text or a list of texts; anything else as it is. `after` has one context a row."""
        texts = texts_in(value)
        if texts is None:
            return value
        tokenizer, most = self.text(f"text as {name}", source), self.limits.max_length
        check_limit(self.limits, "max_rows", len(texts), f"the number of rows of {name}")
        if source:
            return [np.array(tokenizer.encode_input(text, most, name), np.int64) for text in texts]
        return [np.array(ids, np.int64) for ids in tokenizer.encode_rows(after, texts, most, name)]

    def is_native(self, inputs: Inputs) -> bool:
        return self.placement is not None and inputs.misfit is None

    def rows_to_replay(
        self, faults: Sequence[Fault], inputs: Inputs, fed: Fed | None = None, refusal: str | None = None
    ) -> np.ndarray:
        """The rows that the user's own code must take over. Any other fault is the caller's error."""
        if self.replay is None:
            refusal = refusal or "a loaded model does not have the code"
        elif self.options.strict:
            refusal = refusal or "strict=True"
        for row, cause, detail in faults:
            where = f"row {inputs.numbers[row]}"
            if cause == Cause.INDEX:
                raise ValueError(f"{where} of {self._holder(detail, inputs, row, fed)}: {detail}")
            if cause in (Cause.NAN, Cause.ALL_BANNED):
                raise scores_error(where, cause)
            if refusal:
                shapes = [
                    f"{s.name} {list(c[row].shape)}" for s, c in zip(self.signature.inputs, inputs.columns)
                ]
                needs = f"needs the model's own code, because of {reason_of(cause, detail)}"
                raise StrictError(f"{where} ({', '.join(shapes) or 'no inputs'}) {needs}, but {refusal}")
        return np.array(sorted({fault.row for fault in faults}), np.int64)

    def replayed(self, faults: Sequence[Fault], inputs: Inputs) -> None:
        """Call once the model has accepted the rows: a bad input deserves its error, not a warning."""
        reasons = [reason_of(cause, detail) for _, cause, detail in faults]
        if inputs.misfit and not any(reason.startswith(_MISFIT) for reason in list(self.fallbacks)):
            reasons.append(f"{_MISFIT} ({inputs.misfit})")
        self.tell(*reasons)

    def _holder(self, detail: str, inputs: Inputs, row: int, fed: Fed | None) -> str:
        """The argument that a bad index came from."""
        number = re.search(r"-?\d+", detail)
        index = float(number[0]) if number else np.nan

        def holds(ids: np.ndarray) -> bool:
            return bool((np.asarray(ids, np.float32).astype(float) == index).any())

        if fed and holds(fed.tokens.row(row)):
            return fed.name
        ids = [(s.name, c[row]) for s, c in zip(self.signature.inputs, inputs.columns) if not s.is_float]
        holders = [name for name, values in ids if holds(values)]
        otherwise = ["the model's own output"] if fed else [name for name, _ in ids]
        return " or ".join(holders or otherwise) or "the input"


def reason_of(cause: Cause, detail: str) -> str:
    return detail if cause == Cause.GUARD else "sizes that the recording does not fit"


def scores_error(where: str, cause: Cause) -> ValueError:
    problem = "hold NaN" if cause == Cause.NAN else "are all -inf, so no token can be chosen"
    return ValueError(f"the logits of {where} {problem}")
