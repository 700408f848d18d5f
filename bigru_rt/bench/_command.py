"""From the command line to the exit status."""

from __future__ import annotations

import dataclasses
import json
import shlex
import sys
from collections.abc import Sequence
from pathlib import Path

from .._torch import require_torch
from . import _hardware, _table
from ._job import OURS, UsageError
from ._options import PEER_NEEDS, PROGRAM, Options, parse
from ._results import Report, Setup
from ._stdout import stdout_to


def _as_json(report: Report) -> str:
    plain = json.loads(
        json.dumps(dataclasses.asdict(report)), parse_constant=lambda _: None
    )  # JSON has no inf
    return json.dumps(plain, indent=2)


def _empty_report(options: Options, arguments: Sequence[str]) -> Report:
    try:
        hardware = _hardware.describe()
    except ValueError as error:  # an instruction set that the environment asks for
        raise UsageError(str(error)) from None
    for device in options.device:
        if device != "cpu" and int(device.partition(":")[2] or 0) >= len(hardware["gpus"]):
            raise UsageError(f"--device {device}: PyTorch sees {len(hardware['gpus'])} CUDA devices")
    packages = ["torch", *(PEER_NEEDS[peer][0] for peer in options.peers if PEER_NEEDS[peer])]
    command = f"{PROGRAM} {shlex.join(arguments)}".strip()
    return Report(command, hardware, _hardware.versions(packages), notes=list(options.absent_peers))


def _write(report: Report, options: Options) -> None:
    try:
        if options.save:
            Path(options.save).write_text(_as_json(report) + "\n")
        if options.plot:
            from ._plot import draw

            draw(report).savefig(options.plot, dpi=130)
    except OSError as error:
        raise UsageError(f"cannot write {error.filename or 'the output'}: {error.strerror}") from None
    finally:
        # After the files, which a closed pipe would cost; and even if the disk is full.
        print(_as_json(report) if options.json else _table.render(report), flush=True)


def _benchmark(arguments: Sequence[str]) -> int:
    options = parse(arguments)
    require_torch("the benchmark")
    report = _empty_report(options, arguments)
    from ._run import run  # it imports torch, which --help and a bad flag should not wait for

    try:
        with stdout_to(2):  # the user's model may print
            run(options, report)
    finally:
        if report.cases or report.loads or report.streams:
            _write(report, options)
    results: list[Setup] = [result for case in report.cases for result in case.results]
    results += [result for case in report.streams for result in case.results]
    ours = [result for result in results if result.engine == OURS]
    return int(any(result.error for result in ours) or any(load.error for load in report.loads))


def main(arguments: Sequence[str] | None = None) -> int:
    try:
        return _benchmark(sys.argv[1:] if arguments is None else arguments)
    except (UsageError, ImportError) as error:
        print(f"{PROGRAM}: error: {error}", file=sys.stderr)
        return 2
    except MemoryError:
        print(f"{PROGRAM}: error: out of memory; try fewer --rows or a shorter --length", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print(f"{PROGRAM}: interrupted", file=sys.stderr)
        return 130
