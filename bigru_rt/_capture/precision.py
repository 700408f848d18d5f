"""What reduced precision costs: the engine's error against the model, on the user's example."""

from __future__ import annotations

import math
from collections.abc import Sequence

import numpy as np

from .._backends.interface import Batch, Engine
from .._nests import leaves
from .._plan.ops import concrete
from .._plan.sizes import symbols_in
from .._signature import OutputSpec, Signature
from .probes import Row
from .settings import for_capture
from .user_model import UserModel
from .verify import MASKED

_STEPS = 16
Pair = tuple[np.ndarray, np.ndarray]  # the engine's values and the model's, flat


def _batch_of(model: UserModel, row: Row, signature: Signature) -> Batch | None:
    """None for a row of another shape than the plan takes."""
    shapes = [(spec.shape, tuple(x.shape[1:])) for spec, x in zip(signature.inputs, row)]
    found = {k: size for dims, shape in shapes for dim, size in zip(dims, shape) for k in symbols_in(dim)}
    sizes = [found[k] for k in sorted(found)]
    if any(tuple(concrete(dims, sizes)) != shape for dims, shape in shapes):
        return None
    return Batch(np.array([sizes], np.int64), model.columns(row)[: len(row) + signature.draws_noise])


def _engine_results(engine: Engine, batch: Batch, signature: Signature) -> tuple[list[np.ndarray], list[int]]:
    """The outputs, or the scores of a greedy decode and the tokens that it was fed. Nothing after a fault."""
    if not signature.vocabulary:
        outputs, faults = engine.forward(batch)
        return [] if faults else [np.asarray(output[0]) for output in outputs], []
    session, faults = engine.prefill(batch)
    scores, tokens = list[np.ndarray](), [signature.bos_id or 0]
    while not faults and len(scores) < _STEPS and (not scores or tokens[-1] not in signature.eos_ids):
        step, faults = session.step(np.array(tokens[-1:]))
        if not faults:
            scores.append(step[0].copy())
            tokens.append(int(step[0].argmax()))
    return scores, tokens[:-1]


def unmasked(got: np.ndarray, expected: np.ndarray) -> Pair:
    """A mask's value comes through unchanged, and would only hide the error of the rest."""
    got, expected = got.ravel().astype(np.float64), expected.ravel().astype(np.float64)
    counts = np.isfinite(expected) & ((np.abs(expected) < MASKED) | (got != expected))
    return got[counts], expected[counts]


def error_of(pairs: Sequence[Pair], is_float: bool) -> float:
    got, expected = map(np.concatenate, zip(*pairs))
    if not is_float:
        return np.count_nonzero(got != expected) / max(got.size, 1)
    error = float(np.linalg.norm(got - expected)) / max(float(np.linalg.norm(expected)), 1e-30)
    return math.inf if math.isnan(error) else error


def rounding_error(
    model: UserModel, engine: Engine, rows: Sequence[Row], signature: Signature
) -> float | None:
    """For the worst output: its error's norm over its own, or if all are integers, the share that change.

    A decoder's scores are taken less their mean, which has no bearing on the choice of a token.
    None if the engine takes none of the rows.
    """
    outputs: dict[int, list[Pair]] = {}
    for row in rows:
        batch = _batch_of(model, row, signature)
        results, tokens = ([], []) if batch is None else _engine_results(engine, batch, signature)
        if not results:
            continue
        try:
            with for_capture():
                wanted = model.run(row, tokens)
        except Exception:  # the model need only accept the example's first row
            continue
        for index, (got, expected) in enumerate(zip(results, wanted)):
            if got.size != expected.size:
                return math.inf
            got, expected = unmasked(got, expected)
            if tokens and got.size:
                got, expected = got - got.mean(), expected - expected.mean()
            outputs.setdefault(0 if tokens else index, []).append((got, expected))
    specs = (leaf for _, leaf in leaves(signature.outputs, "", objects=True) if isinstance(leaf, OutputSpec))
    integers = {spec.index for spec in specs if "int" in spec.dtype or spec.dtype == "bool"}
    # Ranks change at any near tie, so they count only where there is nothing finer to go by.
    counted = outputs.keys() - integers or outputs.keys()
    return max((error_of(outputs[index], index not in integers) for index in counted), default=None)
