"""The command line's flags."""

from __future__ import annotations

import argparse
import importlib.util
import math
import os
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from .._runtime import default_threads
from ._job import UsageError
from ._sources import SHAPES, STREAM_SHAPES, require_known

PROGRAM = "python -m bigru_rt.bench"
PEER_NEEDS = {
    "pytorch": (),
    "onnxruntime": ("onnxruntime", "onnx"),
    "onnxruntime-loop": ("onnxruntime", "onnx"),
    "openvino": ("openvino", "onnx"),
    "onnxruntime-int8": ("onnxruntime", "onnx"),
    "openvino-bf16": ("openvino", "onnx"),
}
_USUAL_PEERS = ("pytorch", "onnxruntime", "onnxruntime-loop", "openvino")
_QUICK_SHAPES = ("g2p", "small", "embed")
_PLOT_FORMATS = (".png", ".svg", ".pdf")


@dataclass
class Options:
    models: list[str]
    inputs: str | None
    rows: list[int] | None
    threads: list[int]
    precision: list[str]
    device: list[str]
    length: int | None
    new_tokens: int | None
    sampling: dict[str, Any] | None  # None leaves each model its own
    peers: list[str]
    absent_peers: list[str]
    scaling: bool
    tails: bool
    memory: bool
    stream: bool
    load: bool
    rate: list[float] | None
    p99: float | None
    max_rows: int
    rounds: int
    seconds: float
    json: bool
    save: str | None
    plot: str | None
    quiet: bool


def _number(kind: type, fits: Callable[[Any], bool], wanted: str) -> Callable[[str], Any]:
    def parse(text: str) -> Any:
        try:
            if fits(value := kind(text)):
                return value
        except ValueError:
            pass
        raise argparse.ArgumentTypeError(f"must be {wanted}, not {text!r}")

    return parse


def _parser() -> argparse.ArgumentParser:
    count = _number(int, lambda n: n > 0, "a whole number above 0")
    threads = _number(int, lambda n: 0 < n <= 1024, "a whole number from 1 to 1024")
    amount = _number(float, lambda x: 0 <= x < math.inf, "a number, 0 or more")
    positive = _number(float, lambda x: 0 < x < math.inf, "a number above 0")
    share = _number(float, lambda x: 0 < x <= 1, "above 0 and at most 1")
    device = _number(str, lambda text: bool(re.fullmatch(r"cpu|cuda(:\d+)?", text)), "cpu, cuda or cuda:N")
    parser = argparse.ArgumentParser(
        PROGRAM,
        usage="%(prog)s [MODEL ...] [options]",
        description="Check and time bigru_rt beside other engines on this machine.",
        epilog="built-in shapes:\n"
        + "\n".join(f"  {name:11}{shape.about}" for name, shape in SHAPES.items())
        + "\nand for --stream:\n"
        + "\n".join(f"  {name:11}{shape.about}" for name, shape in STREAM_SHAPES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "models",
        nargs="*",
        metavar="MODEL",
        help="a built-in shape, all, a saved model file, MODULE:FUNCTION or FILE.py:FUNCTION "
        f"(default: {' '.join(_QUICK_SHAPES)})",
    )
    add = parser.add_argument_group("sweeps, each of one or more values").add_argument
    add("--rows", nargs="+", type=count, metavar="N", help="rows in a request (default: the model's own)")
    add("--threads", nargs="+", type=threads, metavar="N", help="default: 1, and the runtime's default")
    precisions = ["float32", "bfloat16", "bfloat16_dot", "float16", "int8"]
    add(
        "--precision",
        nargs="+",
        choices=precisions,
        default=["float32"],
        metavar="P",
        help=", ".join(precisions),
    )
    add(
        "--device", nargs="+", type=device, default=["cpu"], metavar="D", help="cpu (default), cuda or cuda:N"
    )
    add(
        "--peers",
        nargs="+",
        choices=[*PEER_NEEDS, "none"],
        metavar="PEER",
        help=f"{', '.join(PEER_NEEDS)} or none (default: the first four, where installed)",
    )
    add = parser.add_argument_group("the request").add_argument
    add("--inputs", metavar="FILE", help="the model's inputs, from numpy.savez")
    add("--length", type=count, metavar="N", help="source length")
    add("--new-tokens", type=count, metavar="N", help="tokens to generate for each row")
    add("--temperature", type=amount, metavar="T", help="0 is greedy")
    add("--top-k", type=count, metavar="K", help="sample among the best K tokens")
    add("--top-p", type=share, metavar="P", help="sample among the best tokens that reach P")
    add = parser.add_argument_group("measurement").add_argument
    add("--scaling", action="store_true", help="also run ten times the length, the rows and the new tokens")
    add("--tails", action="store_true", help="also time while a busy process takes one core")
    add("--no-memory", dest="memory", action="store_false", help="skip peak memory, which is slow to measure")
    add("--rounds", type=count, default=3, metavar="N", help="turns for each engine (default: 3)")
    add("--seconds", type=amount, metavar="S", help="least length of a turn (default: 0.15; with --load, 2)")
    add = parser.add_argument_group("live signals").add_argument
    add("--stream", action="store_true", help="time calls that give --rows streams --length frames each")
    add = parser.add_argument_group("many clients").add_argument
    add("--load", action="store_true", help="send requests to a Batcher at set rates, and time their answers")
    add(
        "--rate",
        nargs="+",
        type=positive,
        metavar="R",
        help="requests a second (default: up to the capacity)",
    )
    add(
        "--p99", type=positive, metavar="MS", help="the latency to meet (default: ten times a lone request's)"
    )
    add("--max-rows", type=count, metavar="N", help="the Batcher's (default: 64)")
    add = parser.add_argument_group("output").add_argument
    add("--json", action="store_true", help="print JSON in place of the table")
    add("--save", metavar="FILE", help="also write the JSON to a file")
    add("--plot", metavar="FILE", help=f"draw a chart ({', '.join(_PLOT_FORMATS)})")
    add("--quiet", action="store_true", help="show no progress")
    return parser


def _missing(peer: str) -> list[str]:
    return [package for package in PEER_NEEDS[peer] if importlib.util.find_spec(package) is None]


def _peers(asked: list[str] | None, scaling: bool) -> tuple[list[str], list[str]]:
    """Those to run, and a note on each usual one that is absent."""
    if asked == ["none"] or (asked is None and scaling):
        return [], []
    if asked and "none" in asked:
        raise UsageError("--peers none cannot be combined with other peers")
    wanted = asked or _USUAL_PEERS
    absent = [f"{peer} needs `pip install {' '.join(_missing(peer))}`" for peer in wanted if _missing(peer)]
    if asked and absent:
        raise UsageError(f"--peers {absent[0]}")
    return [peer for peer in wanted if not _missing(peer)], absent


def _require_writable(flag: str, path: str) -> None:
    folder = os.path.dirname(path) or "."
    if not os.path.isdir(folder):
        raise UsageError(f"{flag} {path}: there is no folder {folder}")
    if os.path.isdir(path) or not os.access(path if os.path.exists(path) else folder, os.W_OK):
        raise UsageError(f"{flag} {path}: it cannot be written as a file")


def _check(options: Options) -> None:
    """All that can be refused before minutes are spent."""
    for name in options.models:
        require_known(name)
    if options.inputs and len(options.models) > 1:
        raise UsageError("--inputs needs exactly one MODEL")
    if options.inputs and not os.path.isfile(options.inputs):
        raise UsageError(f"--inputs {options.inputs}: there is no such file")
    if "float16" in options.precision and options.device == ["cpu"]:
        raise UsageError("--precision float16 needs --device cuda")
    if options.save:
        _require_writable("--save", options.save)
    if options.plot:
        if not options.plot.lower().endswith(_PLOT_FORMATS):
            raise UsageError(f"--plot {options.plot}: the name must end in {', '.join(_PLOT_FORMATS)}")
        _require_writable("--plot", options.plot)
        if importlib.util.find_spec("matplotlib") is None:
            raise UsageError("--plot needs matplotlib: pip install 'bigru_rt[plot]'")


def _settle_stream(given: dict[str, Any]) -> None:
    given["stream"] |= any(name in STREAM_SHAPES for name in given["models"])
    if not given["stream"]:
        return
    others = ("load", "scaling", "tails", "inputs", "plot", "new_tokens", "temperature", "top_k", "top_p")
    for flag in (f"--{name.replace('_', '-')}" for name in others if given[name]):
        raise UsageError(f"{flag} cannot be combined with --stream")
    names = given["models"] or ["all"]
    given["models"] = [each for name in names for each in (STREAM_SHAPES if name == "all" else [name])]


def _settle_load(given: dict[str, Any]) -> None:
    """Refuses the flags of the other mode, and fills in the defaults of this one."""
    others = ("peers", "scaling", "tails") if given["load"] else ("rate", "p99", "max_rows")
    for flag in (f"--{name.replace('_', '-')}" for name in others if given[name]):
        raise UsageError(
            f"{flag} cannot be combined with --load" if given["load"] else f"{flag} needs --load"
        )
    defaults: dict[str, Any] = {"max_rows": 64, "seconds": 0.15}
    if given["load"]:
        defaults |= {"seconds": 2.0, "rows": [1], "threads": [default_threads()], "peers": ["none"]}
        given["models"] = given["models"] or ["small"]
    given.update({name: value for name, value in defaults.items() if given[name] is None})


def parse(arguments: Sequence[str]) -> Options:
    given = vars(_parser().parse_intermixed_args(arguments))
    _settle_stream(given)
    _settle_load(given)
    filters = {
        key: value for key in ("temperature", "top_k", "top_p") if (value := given.pop(key)) is not None
    }
    sampling = {} if filters.get("temperature") == 0 else {"temperature": 1.0, **filters}
    given["sampling"] = sampling if filters else None
    names = given["models"] or _QUICK_SHAPES
    given["models"] = [each for name in names for each in (SHAPES if name == "all" else [name])]
    given["threads"] = given["threads"] or [1, default_threads()]
    given["peers"], given["absent_peers"] = _peers(given["peers"], given["scaling"])
    given.update({key: list(dict.fromkeys(value)) for key, value in given.items() if isinstance(value, list)})
    options = Options(**given)
    _check(options)
    return options
