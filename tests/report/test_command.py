"""The command, its files and the plot."""

import argparse
import errno
import json
import math
import subprocess
import sys
from pathlib import Path

import pytest
from matplotlib.image import imread

from bigru_rt._cli import report as command
from bigru_rt.report import training_report
from bigru_rt.report._plot import draw

FILES = {"training_metrics_report.txt", "training_metrics.json", "training_curves.png"}


def run(*arguments):
    parser = argparse.ArgumentParser()
    command.add_arguments(parser)
    return command.run(parser.parse_args(map(str, arguments)))


def test_the_files_are_written_in_the_current_folder(log, tmp_path, monkeypatch, capsys):
    file = log("run").curve("train/loss", [2, 1, math.nan])
    file.file.write(b"cut")
    monkeypatch.chdir(tmp_path)
    assert run() == 0
    text = (tmp_path / "training_metrics_report.txt").read_text()
    assert text == capsys.readouterr().out
    assert "diverged" in text
    assert "cut off at byte offset" in text
    data = json.loads((tmp_path / "training_metrics.json").read_text(), parse_constant=pytest.fail)
    assert data.keys() >= {"config", "metrics", "stats", "generated_at"}
    assert imread(tmp_path / "training_curves.png").std() > 0


def test_flags_choose_tags_and_the_output_folder(log, tmp_path):
    log().curve("a", [1]).curve("b", [2]).curve("c", [3]).curve("train/loss", [4])
    output = tmp_path / "new" / "folder"
    assert run(tmp_path, "--train-tag", "a", "--eval-tag", "b", "--lr-tag", "c", "-o", output) == 0
    assert {path.name for path in output.iterdir()} == FILES
    stats = json.loads((output / "training_metrics.json").read_text())["stats"]
    assert [stats[key]["current"] for key in ("train_loss", "eval_loss", "learning_rate")] == [1, 2, 3]


def test_no_logs_is_an_error(tmp_path):
    with pytest.raises(FileNotFoundError, match="no TensorBoard logs"):
        run(tmp_path)
    with pytest.raises(FileNotFoundError, match="does not exist"):
        run(tmp_path / "missing")
    assert not list(tmp_path.iterdir())


def test_read_only_logs_still_get_a_printed_report(log, tmp_path, monkeypatch, capsys):
    def refuse(path, *_, **__):  # file modes would not stop root
        raise OSError(errno.EROFS, "Read-only file system", str(path))

    log().curve("loss", [2, 1])
    monkeypatch.setattr(Path, "write_text", refuse)
    assert run(tmp_path) == 0
    printed = capsys.readouterr()
    assert "Training loss (loss)" in printed.out
    assert "pass --output" in printed.err
    with pytest.raises(OSError, match="Read-only"):
        run(tmp_path, "--output", tmp_path)


@pytest.mark.parametrize("package", ["tensorboard", "matplotlib"])
def test_a_missing_extra_is_named(log, tmp_path, monkeypatch, package):
    log().curve("loss", [1])
    monkeypatch.setitem(sys.modules, package, None)
    with pytest.raises(ImportError, match=rf"needs {package}: pip install 'bigru_rt\[report\]'"):
        run(tmp_path)


def test_torch_is_never_imported_and_the_extra_only_on_use(log, tmp_path):
    log().curve("loss", [1])
    script = (
        "import sys, bigru_rt._cli.report, bigru_rt.report as report\n"
        "print(sorted({'torch', 'tensorboard', 'matplotlib'} & sys.modules.keys()))\n"
        "report.training_report(sys.argv[1])\n"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True).split() == [
        "[]",
        "False",
    ]


def test_the_plot_shows_the_curves_and_the_best_step(log, tmp_path):
    log().curve("train/loss", {1: 4, 2: 2, 3: 1}).curve("eval/loss", {2: 2.5, 3: 3}).curve("lr", [1, 0])
    losses, rate = draw(training_report(tmp_path)._runs).axes
    assert {line.get_label(): line.get_xydata().tolist() for line in losses.lines} == {
        "training (train/loss)": [[1, 4], [2, 2], [3, 1]],
        "validation (eval/loss)": [[2, 2.5], [3, 3]],
        "best: 2.5 at step 2": [[2, 2.5]],
    }
    assert rate.lines[0].get_ydata().tolist() == [1, 0]


def test_the_plot_of_several_runs_names_each(log, tmp_path):
    log("$\\odd$").curve("loss", [math.nan] * 300)
    log("_b").curve("loss", [100, 0, -1])
    log("empty")
    result = training_report(tmp_path)
    assert [text.get_text() for text in draw(result._runs).legends[0].texts] == [" _b", r"\$\odd\$"]
    assert {path.name for path in result.save()} == FILES


def test_a_run_without_scalars_gets_all_its_files(log, tmp_path):
    log().config("args", {"logging_steps": 500})
    result = training_report(tmp_path)
    assert "logging_steps=500" in result.text
    assert all(path.stat().st_size for path in result.save())
