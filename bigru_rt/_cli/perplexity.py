"""`bigru-rt perplexity`: how likely a model finds given tokens."""

from __future__ import annotations

import argparse
import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from .job import Job, add_job_arguments
from .messages import counted
from .model import Field, Model
from .output import add_output_arguments, json_line, line_writer, wants_json
from .rows import Row

HELP = "measure the perplexity of each target, and of all together"


@dataclass
class Likelihood:
    logprob: float = 0.0
    tokens: int = 0

    @property
    def perplexity(self) -> float:
        """NaN without tokens."""
        loss = -self.logprob / self.tokens if self.tokens else math.nan
        return math.inf if loss > math.log(sys.float_info.max) else math.exp(loss)

    def record(self) -> dict[str, Any]:
        return {"perplexity": self.perplexity, "logprob": self.logprob, "tokens": self.tokens}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add_job_arguments(parser, has_default_model=True)
    add = parser.add_argument_group("scoring").add_argument
    add("-t", "--target", action="append", help="for each TEXT; in a line, the target comes after a tab")
    add("--no-eos", action="store_true", help="do not add the model's EOS to each target")
    add_output_arguments(parser).add_argument("--total", action="store_true", help="write only the total")


def _likelihoods(model: Model, columns: list[list[Any]], adds_eos: bool) -> list[Likelihood]:
    *inputs, targets, prompts = columns
    signature = model.signature
    for k, target in enumerate(targets):
        if not target:
            raise ValueError("the target is empty")
        if adds_eos and target[-1] not in signature.eos_ids:
            targets[k] = [*target, *signature.eos_ids[:1]]
        if signature.bos_id is None and not prompts[k]:  # nothing predicts the first token
            prompts[k], targets[k] = targets[k][:1], targets[k][1:]
    logprobs = model.compiled.score(*inputs, targets=targets, prompt=prompts).tolist()
    return [Likelihood(math.fsum(row), len(target)) for row, target in zip(logprobs, targets)]


def run(args: argparse.Namespace) -> int:
    model = Model(args)
    model.require_decoder()
    if args.target and not model.inputs:
        raise ValueError(f"{model.name} has no source, so give the text to score without --target")
    if args.target:
        if len(args.target) != len(args.texts):
            raise ValueError(f"there must be one --target for each of the {len(args.texts)} text arguments")
        args.texts = [f"{text}\t{target}" for text, target in zip(args.texts, args.target)]
    fields = [Field("target", model.has_text), Field("prompt", model.has_text, is_optional=True)]
    job, total, is_json = Job(args, model, [*model.inputs, *fields]), Likelihood(), wants_json(args)

    with line_writer(args.output) as write_lines:

        def write(rows: Sequence[Row], results: Sequence[Likelihood]) -> None:
            for result in results:
                total.logprob += result.logprob
                total.tokens += result.tokens
            if not args.total:
                write_lines(
                    json_line(row.labels | result.record()) if is_json else f"{result.perplexity:.4f}"
                    for row, result in zip(rows, results)
                )

        job.run(lambda columns, _: _likelihoods(model, columns, not args.no_eos), write)
        if not total.tokens:
            raise ValueError("there are no tokens to score")
        amount = f"{counted(total.tokens, 'token')} in {counted(job.rows_done, 'row')}"
        summary = {"total": True, "rows": job.rows_done, **total.record()}
        write_lines([json_line(summary) if is_json else f"total {total.perplexity:.4f} ({amount})"])
    return 0
