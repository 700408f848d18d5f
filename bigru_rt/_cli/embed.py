"""`bigru-rt embed`: a forward pass's output for each row, as one .npy file."""

from __future__ import annotations

import argparse
import sys
from typing import Any

import numpy as np

from .._runtime import OneOutput
from .job import Job, add_job_arguments
from .messages import counted
from .model import Model
from .output import GrowingArray

HELP = "write a model's output for each input to a .npy file"

_POOLS = {
    "mean": lambda row: row.mean(0),
    "max": lambda row: row.max(0),
    "first": lambda row: row[0],
    "last": lambda row: row[-1],
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser, has_default_model=False)
    add = parser.add_argument_group("output").add_argument
    add("-o", "--output", required=True, metavar="FILE", help="the .npy file to write")
    add("--select", metavar="NAME", help="the position or key of the output, if the model has several")
    add("--pool", choices=_POOLS, help="reduce an output for each position to one for the row")


def run(args: argparse.Namespace) -> int:
    model = Model(args)
    if model.signature.vocabulary:
        raise ValueError(f"{model.name} is a decoder; embed needs a model from compile_forward()")
    if args.output == "-":
        raise ValueError("embed writes a .npy file, not standard output")
    try:
        output = OneOutput(model.compiled, args.select)
    except ValueError as error:
        raise ValueError(f"{error} with --select") from None
    empty = np.asarray(output([[] for _ in model.inputs]))
    if args.pool and empty.ndim < 3:
        raise ValueError("--pool needs a vector for each position, but the model gives one for the whole row")
    job = Job(args, model, model.inputs)

    with open(args.output, "wb") as file:
        array = GrowingArray(file, np.empty((0, *empty.shape[2:]), empty.dtype) if args.pool else empty)

        def compute(columns: list[list[Any]], first: int) -> list[np.ndarray]:
            rows = [_POOLS[args.pool](row) if args.pool else row for row in output(columns)]
            wanted = array.shape[1:] if first else rows[0].shape
            if odd := [row.shape for row in rows if row.shape != wanted]:
                raise ValueError(f"its output has shape {odd[0]}, but those before have {wanted}; try --pool")
            return rows

        job.run(compute, lambda _, rows: array.append(np.stack(rows)))
    print(f"Wrote {counted(array.shape[0], 'row')} to {args.output}: shape {array.shape}", file=sys.stderr)
    return 0
