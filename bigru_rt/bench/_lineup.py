"""The engines that take part in a case."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from . import _export
from ._eager import Eager, open_eager
from ._graph_peers import Graphs, open_onnxruntime, open_openvino
from ._job import OURS, Job, Opener, Runner, brief
from ._options import Options
from ._results import Case, Result
from ._subject import Subject

_REDUCED_PEERS = {"onnxruntime-int8": ("onnxruntime", "int8"), "openvino-bf16": ("openvino", "bfloat16_dot")}


@dataclass
class Entrant:
    result: Result
    opener: Opener
    runner: Runner | None = None


def _places(options: Options) -> list[tuple[str, int | None]]:
    return [
        (device, n) for device in options.device for n in (options.threads if device == "cpu" else [None])
    ]


def ours(subject: Subject, options: Options, job: Job) -> Iterator[Entrant]:
    open_model = subject.opener(job)
    for precision, (device, threads) in itertools.product(options.precision, _places(options)):
        if (precision, device) != ("float16", "cpu"):
            opener = functools.partial(open_model, threads=threads, precision=precision, device=device)
            yield Entrant(Result(OURS, precision, device, threads), opener)


def _eager(subject: Subject, options: Options, job: Job) -> Iterator[Entrant]:
    assert subject.pieces is not None
    for device, threads in _places(options):
        opener = functools.partial(
            open_eager, subject.name, job.requests[0].row(0).inputs, threads or 1, device
        )
        runner = Eager(subject.pieces, threads) if threads else None  # a GPU needs a copy of its own
        yield Entrant(Result("pytorch", "float32", device, threads), opener, runner)


def _int8(graphs: Graphs, case: Case) -> Graphs:
    converted, operators = _export.quantised(graphs)
    if "MatMulInteger" not in operators:
        case.note("onnxruntime int8: it found no product to quantise, so this is its float32 graph")
    elif "GRU" in operators:
        case.note("onnxruntime int8: its GRU operator has no int8 form, and stays float32")
    return converted


def peers(subject: Subject, options: Options, job: Job, case: Case, folder: Path) -> Iterator[Entrant]:
    if subject.pieces is None:
        if options.peers:
            case.note("a saved file holds no PyTorch model, so no peer ran; give MODULE:FUNCTION to compare")
        return
    exported: Callable[[], Graphs] = functools.cache(
        functools.partial(_export.export, subject.pieces, job, folder)
    )
    for peer in options.peers:
        if peer == "pytorch":
            yield from _eager(subject, options, job)
        elif "cpu" in options.device and (job.new_tokens or peer != "onnxruntime-loop"):
            engine, precision = _REDUCED_PEERS.get(peer, (peer, "float32"))
            try:
                if peer == "onnxruntime-loop":
                    from ._loop_export import export_loop  # it imports onnx

                    graphs: Any = export_loop(subject.pieces, job, folder)
                else:
                    graphs = _int8(exported(), case) if precision == "int8" else exported()
            except Exception as error:
                case.results.append(Result(engine, precision, "cpu", None, f"cannot export: {brief(error)}"))
                continue
            load: Callable[..., Runner] = open_onnxruntime
            if engine == "openvino":
                load = functools.partial(open_openvino, precision="f32" if precision == "float32" else "bf16")
            for threads in options.threads:
                yield Entrant(
                    Result(engine, precision, "cpu", threads), functools.partial(load, graphs, threads)
                )
