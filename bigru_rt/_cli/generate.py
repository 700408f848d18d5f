"""`bigru-rt generate`: decodes each row."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np

from .._runtime import check_settings, generate_part, result_columns
from .job import Job, add_job_arguments, positive
from .messages import counted, say
from .model import Field, Model
from .output import add_output_arguments, json_line, line_writer, wants_json
from .rows import Row

HELP = "decode each input; by default, pronounce English words"

_NUMBERS: dict[str, tuple[Any, str]] = {
    "max_new_tokens": (int, "the most tokens for a result (default: 32)"),
    "min_new_tokens": (int, "no EOS before this many tokens"),
    "temperature": (float, "0 is greedy"),
    "top_k": (int, "sample among this many tokens"),
    "top_p": (float, "sample among the tokens that make up this probability"),
    "min_p": (float, "leave out tokens below this share of the best one's probability"),
    "repetition_penalty": (float, "divides the logits of tokens in the prompt and output"),
    "presence_penalty": (float, "subtracted for a token in the output"),
    "frequency_penalty": (float, "subtracted for each time a token is in the output"),
    "no_repeat_ngram_size": (int, "no run of this many tokens occurs twice"),
    "seed": (int, "makes sampling repeatable"),
    "num_samples": (positive, "results for each input"),
    "num_beams": (positive, "search with this many beams"),
    "n_best": (positive, "results of the search for each input"),
    "length_penalty": (float, "above 0 favours longer results in the search (default: 1)"),
}
_EARLY_STOPPING = {"true": True, "false": False, "never": "never"}
_LINE_BREAKS = str.maketrans({"\n": r"\n", "\r": r"\r"})


def _bias(text: str) -> tuple[int, float]:
    token, _, bias = text.partition("=")
    try:
        return int(token), float(bias)
    except ValueError:
        raise argparse.ArgumentTypeError(f"must look like 17=-2.5 or 17=-inf, not {text!r}") from None


def _ids(text: str) -> list[int]:
    try:
        return [int(item) for item in text.replace(",", " ").split()]
    except ValueError:
        raise argparse.ArgumentTypeError(f"must be token ids, such as 3,14, not {text!r}") from None


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser, has_default_model=True)
    add = add_output_arguments(parser).add_argument
    add("--print-ids", action="store_true", help="write token ids instead of text")
    add("--logprobs", action="store_true", help="add each token's log-probability; implies --json")
    add = parser.add_argument_group("decoding (greedy by default)").add_argument
    for name, (kind, about) in _NUMBERS.items():
        add(f"--{name.replace('_', '-')}", type=kind, metavar="X" if kind is float else "N", help=about)
    add(
        "--early-stopping",
        type=str.lower,
        choices=_EARLY_STOPPING,
        help="whether a search ends once it has --num-beams results (default: never)",
    )
    add("--eos-id", type=int, action="append", metavar="ID", help="replaces the model's; may be repeated")
    add("--stop", action="append", metavar="TEXT", help="end after this text; may be repeated")
    add("--stop-ids", type=_ids, action="append", dest="stop", metavar="IDS", help="the same, as token ids")
    add("--bad-words-ids", type=_ids, action="append", metavar="IDS", help="never say these; may be repeated")
    add("--logit-bias", type=_bias, action="append", metavar="ID=X", help="added to a token's logit")


def _settings(args: argparse.Namespace) -> dict[str, Any]:
    given = {name: getattr(args, name) for name in (*_NUMBERS, "eos_id", "stop", "bad_words_ids", "logprobs")}
    given["early_stopping"] = _EARLY_STOPPING.get(args.early_stopping)
    given["logit_bias"] = args.logit_bias and dict(args.logit_bias)
    return {name: value for name, value in given.items() if value is not None}


def _plain(result: dict[str, Any], args: argparse.Namespace) -> str:
    if args.print_ids or "text" not in result:
        return " ".join(map(str, result["tokens"]))
    # A program counts on one line for each result; a person wants to read the text.
    is_read = args.output is None and sys.stdout.isatty()
    return result["text"] if is_read else result["text"].translate(_LINE_BREAKS)


def run(args: argparse.Namespace) -> int:
    model, settings = Model(args), _settings(args)
    model.require_decoder()
    check_settings(model.compiled, settings)
    job = Job(args, model, [*model.inputs, Field("prompt", model.has_text, is_optional=bool(model.inputs))])
    each = settings.get("num_samples", 1) * settings.get("n_best", 1)
    is_json = wants_json(args) or args.logprobs
    cut_short = 0

    def compute(columns: list[list[Any]], first: int) -> list[list[dict[str, Any]]]:
        *inputs, prompts = columns
        numbers = np.arange(first, first + len(prompts))
        prompt = prompts if any(prompts) or not inputs else None
        generation = generate_part(model.compiled, inputs, prompt, numbers, settings)
        table = result_columns(generation, model.has_text)
        results = [dict(zip(table, values)) for values in zip(*table.values())]
        return [results[k : k + each] for k in range(0, len(results), each)]

    with line_writer(args.output) as write_lines:

        def write(rows: Sequence[Row], answers: Sequence[list[dict[str, Any]]]) -> None:
            nonlocal cut_short
            results = [row.labels | result for row, answer in zip(rows, answers) for result in answer]
            write_lines(json_line(result) if is_json else _plain(result, args) for result in results)
            cut_short += sum(
                result["finish_reason"] == "length" and result.get("score") != -math.inf for result in results
            )

        job.run(compute, write)
    if cut_short and model.signature.eos_ids and args.max_new_tokens is None:
        say("warning", f"{counted(cut_short, 'result')} reached the length limit; raise --max-new-tokens")
    return 0
