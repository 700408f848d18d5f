"""The public API as a guest in someone else's process."""

import ast
import os
import subprocess
import sys
import warnings
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
from api import models
from api.models import BATCH, CHAT, SOURCES, rows_of

import bigru_rt

DATA = Path(__file__).parent / "data"
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="it relies on Linux's fork and memory limits")


def run(module, *arguments):
    command = [sys.executable, "-W", "ignore", "-m", module, *map(str, arguments)]
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join([str(Path(__file__).parents[1]), *sys.path])}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=120)
    assert done.returncode == 0, done.stderr[-3000:]
    return done


@on_linux
@pytest.mark.parametrize(
    ("scenario", "backend"),
    [
        ("torch_is_not_imported", "auto"),
        ("fork", "auto"),
        ("exit_while_generating", "auto"),
        ("exit_while_generating", "torch"),
        ("exit_while_handling_tensors", "auto"),
        ("interrupt", "auto"),
        ("interrupt", "torch"),
        ("memory_cap", "auto"),
        ("memory_cap", "torch"),
        ("many_rows", "auto"),
        ("memory_is_flat", "auto"),
    ],
)
def test_in_its_own_process(scenario, backend):
    assert run("api.scenarios", scenario, DATA / "version1.bigru", backend).stderr == ""


@on_linux
def test_no_resealed_file_does_worse_than_raise(tmp_path):
    tagger = bigru_rt.compile_forward(models.lively(models.Tagger), example=models.EXAMPLE, device="cpu")
    tagger.save(tmp_path / "tagger.bigru")
    guarded = models.shared(models.Moody)[1]
    guarded.save(tmp_path / "guarded.bigru")
    state = guarded.prefill(SOURCES)
    state.feed([4, 5, 6])
    state.save(tmp_path / "guarded.state")
    done = run("api.fuzz", 0, 450, DATA / "version1.bigru", *sorted(tmp_path.glob("*.bigru")))
    outcomes = ast.literal_eval(done.stdout)
    assert outcomes["ran"] > 20 and outcomes["refused"] > 20


@pytest.mark.parametrize(
    ("kind", "backend"), [(models.Translator, "auto"), (models.Translator, "torch"), (models.Moody, "auto")]
)
def test_many_threads_get_the_serial_results(kind, backend):
    runtime = models.shared(kind, backend)[1]
    state = runtime.prefill(BATCH)

    def work(seed):
        settings = {**CHAT, "seed": seed, "max_new_tokens": 6, "logit_bias": {models.ODD_TOKEN: 2.0}}
        return (
            rows_of(runtime.generate(BATCH[:, seed % 4 :], **settings)),
            models.streamed(runtime.stream(SOURCES[seed % 5 :], **settings)),
            rows_of(state.fork().generate(**settings)),
            rows_of(runtime.generate(BATCH, num_beams=2, max_new_tokens=3)),
        )

    with warnings.catch_warnings(action="ignore"), ThreadPoolExecutor(6) as pool:
        assert list(pool.map(work, range(12))) == [*map(work, range(12))]


def test_threads_that_share_a_state_take_turns(translator):
    state, settings = translator[1].prefill(BATCH), {**CHAT, "seed": 0, "eos_id": []}
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: state.generate(max_new_tokens=2, **settings), range(8)))
    whole = translator[1].generate(BATCH, max_new_tokens=20, **settings).tokens
    assert torch.equal(state.generate(max_new_tokens=4, **settings).tokens, whole[:, 16:])


def test_a_stream_draws_only_what_is_taken():
    runtime = models.shared(models.Translator)[1]
    engine = runtime._model.engine.placement.engine
    before = sum(engine.draws()[:2])
    stream = runtime.stream(SOURCES[:1], max_new_tokens=10**7, eos_id=[])
    next(stream), next(stream)
    stream.close()
    assert sum(engine.draws()[:2]) == before + 2 and list(stream) == []


def test_the_callers_torch_modes_change_nothing(translator):
    model, runtime = translator
    with torch.inference_mode(), torch.autocast("cpu"), torch.device("meta"):
        got = runtime.generate(BATCH, top_k=1)
    assert rows_of(got) == models.expected(model, BATCH)
