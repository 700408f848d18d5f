"""What users do on a GPU. Without one, `test_emulated.py` runs this file under `host_cuda`."""

import asyncio
import copy
import pickle
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from api import models
from api.models import BATCH, CHAT, EXAMPLE, SOURCES, expected, rows_of
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import bigru_rt

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.filterwarnings("error::bigru_rt.FallbackWarning"),
]


class PackedLstm(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(models.VOCAB, 6), nn.LSTM(6, 8, 2, bidirectional=True)

    def forward(self, tokens, lengths):
        self.lstm.flatten_parameters()
        packed = pack_padded_sequence(self.embed(tokens), lengths.cpu(), True, enforce_sorted=False)
        states, _ = pad_packed_sequence(self.lstm(packed)[0], batch_first=True)
        return states.sum(1) / lengths[:, None]


class Listener(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.lstm = nn.Conv1d(3, 4, 3, padding=1), nn.LSTM(4, 8, batch_first=True)

    def forward(self, frames):
        return self.lstm(self.conv(frames.mT).mT)[0]


def on_gpu(model, dtype=torch.float32):
    return copy.deepcopy(model).to("cuda", dtype)


def compiled(model, **options):
    options = {"bos_id": models.BOS, "eos_id": models.EOS, "strict": True} | options
    return bigru_rt.compile(model.start, model.step, example=(EXAMPLE.cuda(),), **options)


def assert_close_on_gpu(found, wanted):
    assert found.is_cuda
    torch.testing.assert_close(found.cpu(), wanted, rtol=1e-4, atol=2e-5)


@pytest.fixture(scope="module")
def model():
    return models.lively(models.Translator)


@pytest.fixture(scope="module")
def runtime(model):
    return compiled(on_gpu(model), device="cuda")


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_small_model_on_the_gpu_runs_on_the_cpu_and_answers_on_the_gpu(model, dtype):
    runtime = compiled(on_gpu(model, dtype))
    out = runtime.generate(BATCH.cuda(), max_new_tokens=6)
    assert runtime.device == "cpu" and out.tokens.is_cuda
    assert rows_of(out) == expected(copy.deepcopy(model).to(dtype), BATCH.tolist(), max_new_tokens=6)


def test_the_callers_autocast_is_not_compiled_in(model):
    with torch.autocast("cuda"):
        runtime = compiled(on_gpu(model))
    assert rows_of(runtime.generate(SOURCES)) == expected(model, SOURCES)
    assert float(runtime.explain().split("largest relative error ")[1].split(")")[0]) < 1e-4


def test_its_own_loop(model):
    runtime = bigru_rt.accelerate(on_gpu(model).translate, example=EXAMPLE.cuda(), device="cuda", strict=True)
    assert_close_on_gpu(runtime.generate(BATCH.cuda(), max_new_tokens=12).tokens, model.translate(BATCH))


def test_a_packed_lstm():
    model, inputs = models.lively(PackedLstm), (BATCH, torch.tensor([4, 2, 3]))
    example = tuple(x.cuda() for x in inputs)
    forward = bigru_rt.compile_forward(on_gpu(model), example=example, device="cuda", strict=True)
    forward.warm_up(*example)
    assert_close_on_gpu(forward(*example), model(*inputs))
    assert "lstm" in forward.explain()


def test_branches_on_a_length_and_random_draws():
    def noisy(x):
        return (x.flip(1) if x.size(1) > 4 else x).cumsum(1) + torch.randn(x.shape)

    signal = torch.linspace(0, 1, 36).view(2, 6, 3)
    on_cpu = bigru_rt.compile_forward(noisy, example=signal, strict=True)
    with torch.device("cuda"):
        forward = bigru_rt.compile_forward(noisy, example=signal.cuda(), device="cuda", strict=True)
    forward.warm_up(signal.cuda())
    for x in (signal, signal[:, :3]):
        assert_close_on_gpu(forward(x.cuda(), seed=3), on_cpu(x, seed=3))


def test_an_operation_without_a_kernel_runs_where_the_model_ran_it():
    layer, x = models.lively(nn.Linear, 3, 4), torch.linspace(-1, 1, 54).view(3, 6, 3)
    moved = on_gpu(layer)
    with pytest.warns(bigru_rt.FallbackWarning, match="no native kernel"):
        forward = bigru_rt.compile_forward(lambda x: moved(x).i0(), example=x.cuda(), device="cuda")
    assert_close_on_gpu(forward(x.cuda()), layer(x).i0())


@pytest.mark.parametrize(
    "convert", [torch.jit.script, lambda m: torch.jit.trace(m, torch.ones(1, 5, 3).cuda())]
)
def test_torchscript(convert):
    model, x = models.lively(Listener), torch.linspace(-1, 1, 36).view(2, 6, 3)
    forward = bigru_rt.compile_forward(convert(on_gpu(model)), example=x.cuda(), device="cuda", strict=True)
    assert_close_on_gpu(forward(x.cuda()), model(x))


@pytest.mark.parametrize("kind", [models.Moody, models.Counting])
def test_rows_fall_back_to_a_model_on_the_gpu(kind):
    model, sources = models.lively(kind), [SOURCES[0], [models.ODD_SOURCE]]
    with pytest.warns(bigru_rt.FallbackWarning):
        out = compiled(on_gpu(model), device="cuda", strict=False).generate(sources, max_new_tokens=4)
    assert rows_of(out) == expected(model, sources, max_new_tokens=4)


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_optimize(model, device):
    translate = bigru_rt.optimize(on_gpu(model).translate, device=device, strict=True)
    for batch in (BATCH, BATCH[:2, :3]):
        assert_close_on_gpu(translate(batch.cuda()), model.translate(batch))


@pytest.mark.parametrize("device", ["auto", "cuda"])
def test_frame_streams(device):
    model, signals = models.lively(Listener), torch.randn(2, 9, 3, generator=torch.Generator().manual_seed(0))
    streamer = bigru_rt.compile_stream(on_gpu(model), example=signals.cuda(), device=device, strict=True)
    streamer.warm_up(signals[:, :3].cuda())
    streams = [streamer.open(), streamer.open()]
    pieces = [streamer.feed(streams, chunks) for chunks in signals.cuda().split([1, 3, 1, 4], 1)]
    assert_close_on_gpu(torch.cat([*pieces, torch.stack(streamer.flush(streams))], 1), model(signals))


@pytest.mark.parametrize(
    "settings",
    [
        {"num_beams": 2, "n_best": 2},
        {"num_samples": 2, "seed": 0, **CHAT},
        {"no_repeat_ngram_size": 2, "bad_words_ids": [[4]], "prompt": [5, 6]},
    ],
)
def test_decoding_rules_are_the_cpus(runtime, settings):
    found, wanted = (
        rows_of(each.generate(SOURCES[:2], max_new_tokens=4, **settings))
        for each in (runtime, models.shared(models.Translator)[1])
    )
    assert found == wanted


def test_a_batcher(model, runtime):
    async def streamed(batcher):
        return [int(tokens[0]) async for tokens in batcher.stream(SOURCES[:1], max_new_tokens=10)]

    with bigru_rt.Batcher(runtime) as batcher:
        futures = [batcher.submit(torch.tensor([row]).cuda(), max_new_tokens=10) for row in SOURCES[:3]]
        wanted = expected(model, SOURCES[:3], max_new_tokens=10)
        assert asyncio.run(streamed(batcher)) == wanted[0]
        assert [rows_of(future.result())[0] for future in futures] == wanted


def test_files_and_pickles(model, runtime, tmp_path):
    runtime.save(tmp_path / "model")
    for same in (bigru_rt.load(tmp_path / "model", device="cuda"), pickle.loads(pickle.dumps(runtime))):
        assert "backend: CUDA" in same.explain()
        assert rows_of(same.generate(SOURCES[:1])) == expected(model, SOURCES[:1])


def test_warm_up_draws_none_of_torchs_random_numbers(runtime):
    before = torch.get_rng_state()
    runtime.warm_up([[4, 9]], max_new_tokens=1, **CHAT)
    assert torch.equal(before, torch.get_rng_state()) and "shapes captured: 0" not in runtime.explain()


def test_tf32_changes_no_score(runtime, monkeypatch):
    monkeypatch.setattr("bigru_rt._backends.cuda.fused.FEW_MULTIPLY_ADDS", 0)
    sources, on_cpu = BATCH.repeat(16, 1), models.shared(models.Translator)[1]
    torch.set_float32_matmul_precision("high")
    try:
        scores = runtime.prefill(sources.cuda()).step([1] * len(sources))
    finally:
        torch.set_float32_matmul_precision("highest")
    assert_close_on_gpu(scores, on_cpu.prefill(sources).step([1] * len(sources)))


def test_a_thread_trains_on_while_new_shapes_arrive(model, runtime):
    done = threading.Event()

    def train():
        while not done.is_set():
            nn.functional.dropout(torch.ones(300, 300, device="cuda")).sum().item()
            torch.cuda.synchronize()

    with ThreadPoolExecutor(1) as pool:
        training = pool.submit(train)
        try:
            for source in [[[5] * 20]] * 4:
                assert rows_of(runtime.generate(source, max_new_tokens=3)) == expected(
                    model, source, max_new_tokens=3
                )
        finally:
            done.set()
        training.result()
