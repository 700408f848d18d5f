"""Runs a hand-built forward plan on every backend, as written, optimised, and read back from JSON."""

import json

import numpy as np
from gpu.emulated import CapturedEngine, usual_engine

from bigru_rt._backends.interface import Batch
from bigru_rt._backends.native import NativeEngine
from bigru_rt._backends.pytorch import TorchEngine
from bigru_rt._plan import serial
from bigru_rt._plan.evaluate import evaluate_nodes
from bigru_rt._plan.optimise import optimise
from bigru_rt._plan.simplify import simplify


def saved_and_loaded(plan):
    description, tensors = serial.to_json(plan)
    return serial.from_json(json.loads(json.dumps(description)), tensors)


def engines(plan):
    for form in (plan, optimise(saved_and_loaded(simplify(plan)))):
        yield NativeEngine(form, 2)
        yield TorchEngine(form)
    yield CapturedEngine(form)
    yield usual_engine(form)


def batch_of(rows):
    """Each row is a tuple of arrays. Its one symbol is the length of the first."""
    columns = [np.concatenate([np.ravel(x) for x in column]).astype(np.float32) for column in zip(*rows)]
    return Batch(np.array([[len(row[0])] for row in rows], np.int64), columns)


def defined(plan, row):
    """The outputs by the operations' NumPy definitions."""
    values = {node: np.asarray(x, np.float32).astype(float) for node, x in zip(plan.inputs, row)}
    evaluate_nodes(plan.start_nodes, values, [len(row[0])])
    return [values[node] for node in plan.outputs]


def check_everywhere(plan, rows, reference, rtol=2e-4, atol=2e-5):
    """`reference` takes one row's inputs, and gives its outputs."""
    expected = [reference(*row) for row in rows]
    results = [[defined(plan, row) for row in rows]]
    for engine in engines(plan):
        outputs, faults = engine.forward(batch_of(rows))
        assert not faults
        results.append(list(zip(*outputs)))
    for result in results:
        for got, wanted in zip(result, expected, strict=True):
            for a, b in zip(got, wanted, strict=True):
                assert np.shape(a) == np.shape(b)
                np.testing.assert_allclose(a, b, rtol=rtol, atol=atol)


def faulted_rows(plan, rows):
    """The rows that have a fault, with its cause, on which all backends must agree."""
    found = [[(f.row, f.cause) for f in engine.forward(batch_of(rows))[1]] for engine in engines(plan)]
    assert all(each == found[0] for each in found), found
    return found[0]
