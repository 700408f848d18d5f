"""The parts that the figures rest on."""

import functools
import sys

import numpy as np
import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import bigru_rt
from bigru_rt._plan.inspection import flops_of_row
from bigru_rt.bench import _memory, _ours
from bigru_rt.bench._check import Checker
from bigru_rt.bench._eager import Eager
from bigru_rt.bench._job import Job, Request
from bigru_rt.bench._models import AttentionDecoder, build
from bigru_rt.bench._peer_loop import Sampler
from bigru_rt.bench._sources import SHAPES
from bigru_rt.bench._table import figure
from bigru_rt.bench._timing import Samples


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0.7}, {"temperature": 1, "top_p": 0.6}, {"temperature": 2, "top_k": 5, "top_p": 0.8}],
)
def test_the_peers_sample_from_the_same_distribution_as_ours(settings):
    logits = np.tile(np.random.default_rng(0).standard_normal(12, np.float32), (20_000, 1))
    theirs = np.bincount(Sampler(settings, np.random.default_rng(1))(logits), minlength=12) / len(logits)
    ours = np.bincount(bigru_rt.sample(logits, seed=1, **settings), minlength=12) / len(logits)
    assert np.array_equal(theirs > 0, ours > 0)
    np.testing.assert_allclose(theirs, ours, atol=0.015)


def test_the_peers_apply_the_same_penalties_as_ours():
    settings = {"temperature": 0, "presence_penalty": 0.4, "frequency_penalty": 0.25}
    logits = np.random.default_rng(0).standard_normal((1, 6), np.float32)
    draw, history = Sampler(settings, np.random.default_rng(0)), []
    for _ in range(20):
        expected = bigru_rt.sample(logits, history=[history], **settings)
        history.append(int(draw(logits)[0]))
        assert history[-1] == expected[0]


def test_flops_are_at_most_pytorchs_count_and_miss_only_folded_products():
    torch.manual_seed(0)
    width, hidden, length, steps = 8, 16, 7, 3
    model, source = AttentionDecoder(50, width, hidden), torch.randint(50, (1, length))
    with FlopCounterMode(display=False) as counter:
        state = model.start(source)
        for _ in range(steps):
            _, state = model.step(torch.tensor([1]), state)
    plan = bigru_rt.compile(model.start, model.step, example=(source,), bos_id=1, device="cpu")._model.plan
    foldable = 2 * steps * width * 3 * hidden  # the embedding times the decoder's input weights
    assert counter.get_total_flops() - flops_of_row(plan, [length], steps) in (0, foldable)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can restart a peak")
def test_memory_that_a_request_takes_and_frees_is_seen(tmp_path):
    table = torch.nn.Embedding(10, 1000)
    bigru_rt.compile_forward(table, example=(torch.tensor([[1, 2, 3]]),), device="cpu").save(
        tmp_path / "model"
    )
    job = Job([Request((np.ones((1, 10_000), np.int64),))], 10_000, 0, None, {})
    memory = _memory.measure(functools.partial(_ours.open_file, str(tmp_path / "model"), device="cpu"), job)
    assert 38 < memory.requests_mb < memory.peak_mb  # the output alone is 40 MB


def test_a_summary_of_known_samples():
    job = Job([Request((np.ones((2, 3)),))], 3, 5, 1, {})
    gaps = [k * 1e-3 for k in range(101)]
    timing = Samples([0.009, 0.01, 0.5], [0.002], [0.003], gaps).summary(job)
    assert (timing.request_ms, timing.first_token_ms, timing.fused_step_ms) == pytest.approx((10, 3, 2))
    assert (timing.token_p50_ms, timing.token_p99_ms, timing.tokens_per_second) == pytest.approx(
        (50, 99, 1000)
    )
    assert timing.request_p99_ms is None  # three samples have no p99


def test_figures_stay_short():
    values = [None, 0, 0.01234, 1.234, 123.4, 12345, 123456, 1234567]
    assert [*map(figure, values)] == ["-", "0", "0.012", "1.23", "123", "12345", "123k", "1.23M"]


@pytest.mark.parametrize("settings", [{"temperature": 0.7}, {"temperature": 2, "top_k": 5, "top_p": 0.8}])
def test_the_whole_loop_peer_samples_and_penalises_as_we_do(settings, tmp_path):
    pytest.importorskip("onnx")
    pytest.importorskip("onnxruntime")
    from bigru_rt.bench._graph_peers import open_onnxruntime
    from bigru_rt.bench._loop_export import export_loop

    pieces = build("Transducer", (9, 12, 8), 3)
    request = Request((pieces["example"][0].numpy().repeat(4000, 0),), prompt=np.full((4000, 2), [4, 7]))
    job = Job([request], 3, 3, 1, settings | {"presence_penalty": 1.5, "frequency_penalty": 0.5})
    runners = open_onnxruntime(export_loop(pieces, job, tmp_path), 1), _ours.OurRunner(_ours.compiled(pieces))
    theirs, ours = (runner.run(job, request) for runner in runners)
    for measure in (lambda tokens: np.eye(12)[tokens].mean(0), lambda tokens: (np.diff(tokens) == 0).mean()):
        np.testing.assert_allclose(measure(theirs), measure(ours), atol=0.06)


@pytest.mark.parametrize("name", ["lstm", "tagger", "ocr", "sensor"])
def test_a_built_in_shape_compiles_to_its_own_result(name):
    shape = SHAPES[name]
    pieces = build(shape.kind, shape.sizes, 16)
    job = Job([Request((pieces["example"][0].numpy(),))], 16, min(shape.new_tokens, 4), 1, {})
    assert Checker(Eager(pieces, 1), job)(_ours.OurRunner(_ours.compiled(pieces, device="cpu")), True).passed
