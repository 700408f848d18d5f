"""`--stream`."""

import pytest
import torch
from torch import nn

import bigru_rt


def test_a_built_in_shape_is_checked_and_timed_beside_pytorch(bench):
    status, report, table, _ = bench("voice", "--rows", 1, 3, "--length", 2, "--peers", "pytorch")
    assert status == 0 and "voice: 3 streams, 2 frames a call" in table
    for case in report["streams"]:
        ours, peer = case["results"]
        assert max(ours["relative_error"], peer["relative_error"]) < 1e-5
        assert case["speedups"][0]["times"] == pytest.approx(peer["p50_us"] / ours["p50_us"])


def test_a_graph_peer_carries_its_state(bench):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("onnx")
    (case,) = bench("tiny", "--peers", "onnxruntime")[1]["streams"]
    assert [(each["engine"], each["error"]) for each in case["results"]][1] == ("onnxruntime", None)


def test_a_saved_streamer_needs_the_flag(bench, tmp_path):
    model, path = nn.GRU(3, 5, batch_first=True), tmp_path / "model"
    bigru_rt.compile_stream(model, example=torch.randn(1, 4, 3), state=None).save(path)
    status, report, *_ = bench(path, "--stream", "--precision", "float32", "int8")
    exact, rounded = (each["relative_error"] for each in report["streams"][0]["results"])
    assert status == 0 and exact < 1e-5 < rounded
    status, _, _, errors = bench(path)
    assert status == 2 and "needs --stream" in errors


@pytest.mark.parametrize(
    ("arguments", "message"),
    [(["--stream", "--load"], "--load cannot be combined"), (["g2p", "--stream"], "g2p decodes")],
)
def test_what_cannot_be_streamed_is_refused(bench, arguments, message):
    status, _, _, errors = bench(*arguments)
    assert status == 2 and message in errors
