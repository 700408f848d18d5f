"""Where device="auto" puts a model, on a machine that has a GPU."""

import pickle
import subprocess
import sys

import pytest
import torch
from gpu import emulated
from gpu.benchmark import Translator
from torch import nn

import bigru_rt
from bigru_rt._fallback.cost import estimate
from bigru_rt._plan.optimise import optimise


class Encoder(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.gru = nn.GRU(8, width, batch_first=True)

    def forward(self, frames):
        return self.gru(frames)[1][0]


@pytest.fixture
def gpu(monkeypatch):
    return emulated.install(monkeypatch, emulated.EmulatedGpu(interpret=False))


def encoder(rows, length=20, width=128, **options):
    example = (torch.randn(rows, length, 8),)
    return bigru_rt.compile_forward(Encoder(width).eval(), example=example, threads=2, **options)


def test_it_chooses_by_the_examples_size_and_says_why(gpu):
    small, large = encoder(1), encoder(512)
    assert "chose the CPU: a GPU would not clearly be faster; a request of 1 row of" in small.explain()
    assert "native CPU engine" in small.explain()
    assert "chose the GPU: a request of 512 rows of length 20 reads" in large.explain()
    assert "backend: CUDA" in large.explain() and "Fallbacks: none" in large.explain()
    large.refresh()
    for same in (large, pickle.loads(pickle.dumps(large)), large.to("cpu").to("auto")):
        assert same.device == "cuda"


def test_a_device_that_is_named_is_obeyed(gpu):
    on_gpu, on_cpu = encoder(1, device="cuda"), encoder(512, device="cpu")
    assert (on_gpu.device, on_cpu.device) == ("cuda", "cpu") and "chose" not in on_gpu.explain()


def test_it_takes_the_gpu_for_what_the_native_engine_cannot_do(gpu):
    assert encoder(1, precision="float16", strict=True).device == "cuda"


def refuse(*_):
    raise RuntimeError("no kernel image is available")


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("name", "replacement", "reason"),
    [
        ("_fallback.placement.count_gpus", lambda: 0, "there is no GPU"),
        ("_fallback.placement.has_cuda_extension", lambda: False, "bigru_rt was built without its CUDA"),
        ("_backends.cuda.engine.gpu_for", refuse, "the GPU cannot be used: no kernel image"),
        ("_backends.cuda.device.Gpu.launch", refuse, "plain PyTorch replaces the GPU's linear"),
    ],
)
def test_a_large_request_stays_if_the_gpu_path_is_not_whole(gpu, monkeypatch, name, replacement, reason):
    monkeypatch.setattr(f"bigru_rt.{name}", replacement)
    assert f"chose the CPU: {reason}" in encoder(512, strict=True).explain()


@pytest.fixture
def events(gpu):
    gpu.cuda.before = (seen := []).append
    return seen


def translator(**options):
    """One request is quick only in the resident kernel, so a stream is quicker on the CPU."""
    torch.manual_seed(0)
    model, source = Translator(6000, 16, 256).eval(), torch.randint(3, 6000, (1, 5))
    return bigru_rt.compile(
        model.start, model.step, example=(source,), bos_id=1, threads=1, **options
    ), source


@pytest.mark.filterwarnings("error")
def test_only_whole_requests_go_where_streams_would_be_slower(events):
    runtime, source = translator()
    assert runtime.device == "cuda" and "the rest stays on the CPU" in runtime.explain()
    events.clear()
    streamed = torch.stack(list(runtime.stream(source, max_new_tokens=3)), 1)
    assert runtime.generate(source, max_new_tokens=3, no_repeat_ngram_size=3).tokens.equal(streamed)
    assert events == []
    assert runtime.generate(source, max_new_tokens=3).tokens.equal(streamed) and events == ["resident"]
    assert "backend: CUDA" in runtime.to("cuda").explain()
    assert "resident kernel on" not in runtime.to("auto").to("cpu").explain()


@pytest.mark.parametrize(
    ("message", "reason"), [("CUDA out of memory", "ran out of memory"), ("forked", "cannot be used: forked")]
)
def test_the_cpu_takes_over_whole_requests_when_the_gpu_fails(gpu, message, reason):
    def fail(event):
        raise RuntimeError(message)

    runtime, source = translator()
    state, gpu.cuda.before = runtime.prefill(source), fail
    with pytest.warns(bigru_rt.FallbackWarning, match=reason):
        tokens = runtime.generate(source, max_new_tokens=3).tokens
    assert runtime.device == "cpu" and state.generate(max_new_tokens=3).tokens.equal(tokens)


def test_a_chain_of_tiny_steps_stays_however_long_it_is(gpu):
    assert encoder(1, length=1000, width=16).device == "cpu"


def test_the_estimate_counts_what_the_model_computes():
    model, source = Translator(300, 16, 32).eval(), torch.randint(3, 300, (2, 9))
    runtime = bigru_rt.compile(model.start, model.step, example=(source,), bos_id=1, device="cpu")
    plan = optimise(runtime._model.unoptimised_plan)
    one, many = (estimate(plan, rows, [10], 2, "float32") for rows in (1, 100))
    step = 32 * 32 + 2 * 96 * 32 + 300 * 32  # the query, the GRU without its embedding, and the output layer
    each_position = 48 * 16 + 2 * 96 * 16 + 32 * 32  # the convolution, the encoder and the keys
    assert one.flops == pytest.approx(2 * (10 * each_position + 32 * (step + 2 * 10 * 32)), rel=0.03)
    assert many.flops == 100 * one.flops
    assert one.weight_bytes == many.weight_bytes == pytest.approx(32 * 4 * step, rel=0.1)


STAYS = """
import os, sys
exists = os.path.exists
os.path.exists = lambda path: path == "/dev/nvidiactl" or exists(path)
from bigru_rt.models import pronouncer
runtime = pronouncer(device="auto")
runtime.warm_up("hello")
assert runtime.device == "cpu" and "would not clearly be faster" in runtime.explain()
assert "torch" not in sys.modules and "bigru_rt._cuda" not in sys.modules
"""


def test_staying_imports_no_torch_even_where_there_is_a_driver():
    subprocess.run([sys.executable, "-c", STAYS], check=True)
