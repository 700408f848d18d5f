"""A backend's faults in the user's terms: an error of theirs, or a reason to run their own code."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from .._backends.interface import Batch, Cause, Fault, Ragged
from .._errors import StrictError
from .._signature import Signature


class Given(NamedTuple):
    """The tokens that some rows were last given, and the argument that they came from."""

    name: str
    tokens: Ragged | None


def reason_of(fault: Fault) -> str:
    return fault.detail if fault.cause == Cause.GUARD else "sizes that the recording does not fit"


def scores_error(row: int, cause: Cause) -> ValueError:
    problem = "hold NaN" if cause == Cause.NAN else "are all -inf, so no token can be chosen"
    return ValueError(f"the logits of row {row} {problem}")


def raise_errors(
    faults: list[Fault], batch: Batch, signature: Signature, given: Given | None, refusal: str | None
) -> None:
    """Returns only if the user's code may take over every faulted row. `refusal` is why it may take none."""
    for fault in faults:
        row = batch.number(fault.row)
        if fault.cause == Cause.INDEX:
            holder = _holder(fault, batch, signature, given)
            raise ValueError(f"row {row} of {holder}: index {fault.value:.0f} is outside [0, {fault.size})")
        if fault.cause in (Cause.NAN, Cause.ALL_BANNED):
            raise scores_error(row, fault.cause)
        if refusal:
            shapes = (f"{s.name} {list(c[fault.row].shape)}" for s, c in zip(signature.inputs, batch.columns))
            needs = f"needs the model's own code, because of {reason_of(fault)}"
            raise StrictError(f"row {row} ({', '.join(shapes) or 'no inputs'}) {needs}, but {refusal}")


def _holder(fault: Fault, batch: Batch, signature: Signature, given: Given | None) -> str:
    """The argument that a bad index came from. Nothing has been `given` while the start runs."""

    def holds(ids: np.ndarray) -> bool:
        return bool((np.asarray(ids, np.float32) == np.float32(fault.value)).any())

    if given and given.tokens and holds(given.tokens.row(fault.row)):
        return given.name
    ids = {s.name: c[fault.row] for s, c in zip(signature.inputs, batch.columns) if not s.is_float}
    holders = [name for name, values in ids.items() if holds(values)]
    otherwise = ["the model's own output"] if given else list(ids)
    return " or ".join(holders or otherwise) or "the input"
