"""Model files that between them use all that the C library reads."""

import functools
import tempfile
from pathlib import Path

import numpy as np
import torch
from api import models
from contract import operations
from contract.plans import M, N
from streams.models import CASES, made
from text.samples import words

import bigru_rt
from bigru_rt._files import model_file
from bigru_rt._plan import ops
from bigru_rt._plan.graph import Plan
from bigru_rt._signature import InputSpec, OutputSpec, Signature


def every_operation():
    a, b = ops.given((N, M), 0), ops.given((N, 4), 1)
    outputs = operations.every_output(a, b, np.random.default_rng(0))
    signature = Signature(
        (InputSpec("a", "float32", a.shape), InputSpec("b", "float32", b.shape)),
        {name: OutputSpec(k, "float32", 0, True) for k, name in enumerate(outputs)},
    )
    return model_file.SavedModel(signature, Plan((a, b), 2, (), tuple(outputs.values())), "float32", [])


def looping(frames):
    """A loop, a size that is read from a tensor, a spectrum and a ranking."""
    frames = frames[:, : int((frames[0, :, 0] > -9).sum())]
    state, states = frames[:, 0], []
    for position in range(frames.shape[1]):
        states.append(state := (state * 0.5 + frames[:, position]).tanh())
    return torch.fft.rfft(torch.stack(states, 1)).abs().topk(2)


def compile_forward(function, *example):
    return bigru_rt.compile_forward(function, example=example, device="cpu", strict=True)


def branching():
    """A decoder with a program for short sources, and one for long ones."""
    model = models.lively(models.Translator)

    def start(source):
        return model.start(source[:, ::2] if source.size(1) > 40 else source)

    ids = {"bos_id": models.BOS, "eos_id": models.EOS}
    return bigru_rt.compile(start, model.step, example=(models.EXAMPLE,), device="cpu", strict=True, **ids)


@functools.cache
def streamer(name, **options):
    case = CASES[name]
    options |= {"state": case.state[0]} if case.state else {}
    example = torch.randn(1, case.example, *case.frame)
    return bigru_rt.compile_stream(made(case.make), example=(example,), threads=1, strict=True, **options)


def files():
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory() as folder:
        model_file.save(Path(folder, "0"), every_operation())
        models.shared(models.Translator)[1].save(Path(folder, "1"), tokenizer=words())
        models.compiled(models.lively(models.Language), precision="int8").save(Path(folder, "2"))
        compile_forward(looping, torch.randn(1, 5, 6)).save(Path(folder, "3"))
        streamer("denoiser").save(Path(folder, "4"))
        streamer("separator").save(Path(folder, "5"))
        branching().save(Path(folder, "6"))
        return [path.read_bytes() for path in sorted(Path(folder).iterdir())]
