"""The benchmark as users run it."""

import importlib.util
import json
import os
import runpy
import subprocess
import sys

import numpy as np
import psutil
import pytest

import bigru_rt
from bigru_rt.bench import _graph_peers, _ours, _timing


def needs(*packages):
    absent = [name for name in packages if importlib.util.find_spec(name) is None]
    return pytest.mark.skipif(bool(absent), reason=f"needs {absent}")


def by_engine(case):
    return {(result["engine"], result["precision"]): result for result in case["results"]}


def test_a_built_in_shape_gets_every_figure(bench):
    status, report, out, err = bench("g2p", "--peers", "pytorch", "--seconds", "0.02")
    (case,) = report["cases"]
    ours, peer = case["results"]
    assert status == 0 and report["hardware"]["processor"] in " ".join(out.split())
    assert ours["check"]["passed"] and ours["check"]["tokens"] == 4 * 8
    assert ours["timing"]["tokens_timed"] >= 100
    assert ours["timing"]["token_p50_ms"] <= ours["timing"]["token_p99_ms"]
    assert ours["timing"]["tokens_per_second"] == pytest.approx(8e3 / ours["timing"]["request_ms"])
    ratio = peer["timing"]["request_ms"] / ours["timing"]["request_ms"]
    assert case["speedups"] == [{"engine": "bigru_rt", "over": "pytorch", "times": ratio}]
    # Both input products are folded into tables, which leaves the two recurrences and the output layer.
    recurrence, head = 3 * 256 * 256, 74 * 256
    assert ours["shares"]["flops_per_request"] == 2 * 8 * (2 * recurrence + head)
    assert ours["shares"]["working_set_bytes"] == pytest.approx(4 * (recurrence + head), rel=0.05)
    assert max(map(len, out.splitlines())) <= 80 and "timing" in err


@needs("onnx", "onnxruntime", "openvino")
@pytest.mark.parametrize("factory", ["decoder", "encoder", "language_model"])
def test_every_peer_runs_a_users_model(bench, factories, factory):
    peers = ["pytorch", "onnxruntime", "onnxruntime-loop", "openvino", "onnxruntime-int8"]
    status, report, out, _ = bench(
        f"{factories}:{factory}",
        "--peers",
        *peers,
        "--precision",
        "float32",
        "int8",
        "--new-tokens",
        9,
        "--json",
    )
    (case,) = report["cases"]
    assert status == 0 and json.loads(out) == report
    assert [result["error"] for result in case["results"]] == [None] * (6 if factory == "encoder" else 7)
    assert case["speedups"][1]["over"] == "onnxruntime int8"
    check = by_engine(case)["bigru_rt", "int8"]["check"]
    assert 0 < check["relative_error"] < 0.1 if factory == "encoder" else check["token_agreement"] > 0.5


@needs("onnx", "openvino")
def test_bfloat16_dot_is_compared_with_openvino_in_bfloat16(bench, factories):
    peers = "openvino", "openvino-bf16"
    status, report, _, _ = bench(
        f"{factories}:encoder", "--peers", *peers, "--precision", "bfloat16_dot", "--json"
    )
    (case,) = report["cases"]
    assert status == 0 and case["speedups"][0]["over"] == "openvino bfloat16_dot"


@needs("onnx", "onnxruntime")
def test_a_peer_that_cannot_export_is_reported(bench, factories):
    status, report, out, _ = bench(f"{factories}:unexportable", "--peers", "onnxruntime", "pytorch", "--json")
    (case,) = json.loads(out)["cases"]
    results = by_engine(case)
    assert status == 0 and results["onnxruntime", "float32"]["error"].startswith("cannot export")
    assert results["bigru_rt", "float32"]["timing"] and results["pytorch", "float32"]["timing"]
    assert any("fell back" in note for note in report["cases"][0]["notes"])


@needs("onnx", "onnxruntime")
def test_a_peer_that_loses_its_state_is_not_timed(bench, monkeypatch):
    step = _graph_peers.GraphRunner.step
    monkeypatch.setattr(
        _graph_peers.GraphRunner, "step", lambda self, x, state: (step(self, x, [*state])[0], state)
    )
    status, report, out, _ = bench("g2p", "--peers", "onnxruntime")
    peer = report["cases"][0]["results"][1]
    assert status == 0 and peer["timing"] is None and not peer["check"]["passed"]
    assert "outputs differ" in out and not report["cases"][0]["speedups"]


@pytest.mark.parametrize("factory", ["decoder", "encoder"])
def test_wrong_outputs_of_ours_fail_the_run(bench, factories, monkeypatch, factory):
    run = _ours.OurRunner.run
    monkeypatch.setattr(_ours.OurRunner, "run", lambda *given: run(*given) * 0 + 7)
    status, report, _, _ = bench(f"{factories}:{factory}", "--peers", "none")
    assert status == 1 and report["cases"][0]["results"][0]["timing"] is None


def test_a_saved_file_with_made_up_and_given_inputs(bench, factories, tmp_path):
    pieces = runpy.run_path(factories)["decoder"]()
    path = tmp_path / "model.bigru"
    bigru_rt.compile(pieces.pop("start"), pieces.pop("step"), **pieces).save(path)
    status, report, out, _ = bench(path, "--rows", 1, 3, "--length", 7, "--new-tokens", 12, "--top-k", 5)
    assert status == 0 and "no peer ran" in out
    assert [(case["rows"], case["length"]) for case in report["cases"]] == [(1, 7), (3, 7)]
    assert report["cases"][0]["sampling"] == {"temperature": 1.0, "top_k": 5}

    np.savez(tmp_path / "inputs.npz", np.full((2, 9), 4))
    status, report, _, _ = bench(path, "--inputs", tmp_path / "inputs.npz", "--new-tokens", 5)
    assert status == 0 and (report["cases"][0]["rows"], report["cases"][0]["length"]) == (2, 9)

    np.savez(tmp_path / "inputs.npz", np.full((2, 9), 0.5))
    status, _, _, err = bench(path, "--inputs", tmp_path / "inputs.npz")
    assert status == 2 and "source must be one int64 array" in err


def test_a_module_is_found_and_its_lengths_follow_the_source(bench, factories, monkeypatch):
    monkeypatch.chdir(os.path.dirname(factories))
    monkeypatch.setattr(sys, "path", [*sys.path])
    status, report, _, _ = bench("factories:packed", "--length", 3, "--peers", "pytorch")
    sys.modules.pop("factories")
    assert status == 0 and [result["error"] for result in report["cases"][0]["results"]] == [None, None]


def test_scaling_tails_and_memory(bench, factories):
    status, report, out, _ = bench(
        f"{factories}:decoder", "--scaling", "--tails", "--new-tokens", 6, memory=True
    )
    sizes = [
        (case["ten_times"], case["length"], case["rows"], case["new_tokens"]) for case in report["cases"]
    ]
    assert sizes == [(None, 5, 2, 6), ("length", 50, 2, 6), ("rows", 5, 20, 6), ("new tokens", 5, 2, 60)]
    assert status == 0 and "Scaling from" in out and "busy p50" in out
    for (result,) in (case["results"] for case in report["cases"]):
        assert result["busy_timing"]["token_p99_ms"] is not None
        # The fresh process has no torch, and is not charged for this one's.
        assert 10 < result["memory"]["peak_mb"] < psutil.Process().memory_info().rss / 2e6


def test_a_guarded_model_is_weighed_without_torch_unless_it_needs_its_code(bench, factories):
    _, report, _, _ = bench(f"{factories}:guarded", "--peers", "none", memory=True)
    (result,) = report["cases"][0]["results"]
    assert result["memory"]["peak_mb"] < psutil.Process().memory_info().rss / 2e6
    status, report, _, _ = bench(f"{factories}:guarded", "--peers", "none", "--length", 5000)
    assert status == 0 and report["cases"][0]["results"][0]["error"] is None


def test_the_busy_process_ends_with_its_block():
    with pytest.raises(KeyboardInterrupt), _timing.busy_core() as busy:
        assert psutil.Process(busy).is_running()
        raise KeyboardInterrupt
    assert not psutil.pid_exists(busy)


@needs("matplotlib")
def test_the_plot_holds_each_engine(bench, factories, tmp_path):
    status, *_ = bench(f"{factories}:encoder", "--peers", "pytorch", "--plot", tmp_path / "chart.svg")
    drawn = (tmp_path / "chart.svg").read_text()
    assert status == 0 and "bigru_rt (1)" in drawn and "pytorch (1)" in drawn


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["huge"], "'huge' is not a built-in shape"),
        (["--rows", "0"], "--rows: must be a whole number above 0"),
        (["--threads", "many"], "--threads: must be a whole number"),
        (["--seconds", "nan"], "--seconds: must be a number"),
        (["--top-p", "2"], "--top-p: must be above 0 and at most 1"),
        (["--device", "tpu"], "cpu, cuda or cuda:N"),
        (["--device", "cuda:99"], "CUDA devices"),
        (["--precision", "float16"], "needs --device cuda"),
        (["--peers", "none", "pytorch"], "cannot be combined"),
        (["--plot", "chart.txt"], "must end in .png"),
        (["--save", "absent/report.json"], "there is no folder absent"),
        (["--inputs", "x.npz"], "exactly one MODEL"),
        (["absent.py:make"], "there is no file absent.py"),
        (["absent_module:make"], "cannot import absent_module"),
        (["FACTORIES"], "name the function"),
        (["FACTORIES:absent"], "has no function 'absent'"),
        (["FACTORIES:incomplete"], "but it returned the keys step"),
        (["FACTORIES:broken"], "no checkpoint here"),
        (["notes.txt"], "cannot load notes.txt"),
    ],
)
def test_bad_arguments_name_their_cause(bench, factories, tmp_path, monkeypatch, arguments, cause):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").write_text("not a model")
    status, report, out, err = bench(*(each.replace("FACTORIES", factories) for each in arguments))
    assert (status, report, out) == (2, None, "") and cause in err


@pytest.mark.parametrize(
    ("package", "arguments", "advice"),
    [
        ("matplotlib", ["--plot", "x.png"], "bigru_rt[plot]"),
        ("openvino", ["--peers", "openvino"], "install openvino"),
    ],
)
def test_a_missing_package_is_named(bench, monkeypatch, package, arguments, advice):
    monkeypatch.setitem(sys.modules, package, None)
    status, _, _, err = bench(*arguments)
    assert status == 2 and advice in err


def test_help_does_not_wait_for_torch():
    command = [sys.executable, "-X", "importtime", "-m", "bigru_rt.bench", "--help"]
    done = subprocess.run(command, capture_output=True, text=True, check=True)
    assert "--scaling" in done.stdout and " torch\n" not in done.stderr
