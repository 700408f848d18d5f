"""bigru_rt as one of the engines, driven through its public API."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from .. import compile, compile_forward, load
from ._job import Job, Request
from ._sources import pieces_of


class OurRunner:
    def __init__(self, model: Any) -> None:
        self.model = model
        self._endless = {"eos_id": ()} if model._model.signature.eos_ids else {}

    def activate(self) -> None:
        pass

    def settings(self, job: Job, request: Request) -> dict[str, Any]:
        if not job.new_tokens:
            return {}
        return {"prompt": request.prompt, "max_new_tokens": job.new_tokens, **job.sampling, **self._endless}

    def run(self, job: Job, request: Request) -> Any:
        if not job.new_tokens:
            return self.model(*request.inputs)
        return self.model.generate(*request.inputs, **self.settings(job, request)).tokens

    def stream(self, job: Job, request: Request) -> Iterator[Any]:
        return self.model.stream(*request.inputs, **self.settings(job, request))


def compiled(pieces: dict[str, Any], **options: Any) -> Any:
    if "state" in pieces:
        raise ValueError("a model with a state needs --stream")
    if "forward" in pieces:
        return compile_forward(pieces["forward"], example=pieces["example"], **options)
    given = {key: pieces[key] for key in ("example", "bos_id", "scores") if key in pieces}
    return compile(pieces["start"], pieces["step"], **given, **options)


def open_file(path: str, **options: Any) -> OurRunner:
    return OurRunner(load(path, **options))


def open_source(name: str, **options: Any) -> OurRunner:
    return OurRunner(compiled(pieces_of(name), **options))
