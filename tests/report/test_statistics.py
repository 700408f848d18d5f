import math
from statistics import linear_regression

import numpy as np
import pytest

from bigru_rt.report import training_report


def test_statistics_of_a_plain_run(log, report):
    file = log().curve("train/loss", {10: 4, 20: 2, 30: 1}).curve("eval/loss", {10: 4, 20: 1.5, 30: 2})
    file.curve("train/learning_rate", {10: 0.5, 30: 0.25})
    data = report()
    expected = {
        "train_loss": {
            "current": 1,
            "initial": 4,
            "improvement": 3,
            "improvement_pct": 75,
            "min": 1,
            "max": 4,
        },
        "eval_loss": {"current": 2, "min": 1.5, "steps": 3, "perplexity": math.exp(2)},
        "learning_rate": {"current": 0.25, "initial": 0.5, "final": 0.25, "steps": 2},
        "overfitting": {"gap": 1, "gap_pct": 100, "status": "overfitting"},
        "best": {"step": 20, "loss": 1.5, "perplexity": math.exp(1.5)},
    }
    for section, figures in expected.items():
        assert figures.items() <= data["stats"][section].items()
    assert {"latest": 2, "latest_step": 30, "count": 3}.items() <= data["metrics"]["scalars"][
        "eval/loss"
    ].items()
    assert any("checkpoint nearest step 20" in advice for advice in data["recommendations"])


@pytest.mark.parametrize(
    ("training", "validation", "status", "percent"),
    [
        (1, 1.25, "overfitting", 25),
        (1, 1.125, "ok", 12.5),
        (1, 0.5, "underfitting", -50),
        (0, 0.5, "overfitting", None),
        (1, 0, "underfitting", -100),
        (-2, -1.75, "ok", 12.5),
        (-2, -1, "overfitting", 50),
    ],
)
def test_overfitting_status(log, report, training, validation, status, percent):
    log().scalar("train/loss", 5, training).scalar("eval/loss", 5, validation)
    check = report()["stats"]["overfitting"]
    assert (check["status"], check["gap"], check["gap_pct"]) == (status, validation - training, percent)


def test_zero_and_negative_are_values(log, tmp_path):
    log().curve("train/loss", [2, 0]).curve("eval/loss", [-1, -3]).curve("train/learning_rate", [0, 1, 0])
    result = training_report(tmp_path)
    training, validation, rate = (
        result.data["stats"][k] for k in ("train_loss", "eval_loss", "learning_rate")
    )
    assert (training["improvement"], training["improvement_pct"], training["perplexity"]) == (2, 100, 1)
    assert (validation["improvement_pct"], validation["perplexity"]) == (200, None)
    assert (rate["initial"], rate["final"]) == (0, 0)
    text = " ".join(result.text.split())
    assert "Current 0 at step 1" in text
    assert "Current -3 at step 1" in text
    assert "Current 0 Initial 0" in text


@pytest.mark.parametrize("bad", [math.nan, math.inf])
@pytest.mark.parametrize("tag", ["train/loss", "eval/loss"])
def test_a_loss_that_is_not_finite_has_diverged(log, report, tag, bad):
    other = "eval/loss" if tag == "train/loss" else "train/loss"
    log().curve(tag, [3, 2, bad, bad]).curve(other, [3, 2, 2, 2])
    data = report()
    assert data["status"] == data["stats"]["overfitting"]["status"] == "diverged"
    assert data["stats"]["diverged"] == {"tag": tag, "step": 2, "recovered": False}
    assert [data["metrics"]["scalars"][tag][key] for key in ("latest", "min", "max")] == [None, 2, 3]


@pytest.mark.parametrize(("values", "recovered"), [([math.nan], False), ([math.nan, 2, 1], True)])
def test_divergence_needs_no_validation_loss(log, report, values, recovered):
    log().curve("loss", values)
    data = report()
    assert (data["status"], data["stats"]["diverged"]["recovered"]) == ("diverged", recovered)


def test_a_huge_loss_has_no_perplexity(log, report):
    log().curve("loss", [1e30])
    assert report()["stats"]["train_loss"]["perplexity"] is None


@pytest.mark.parametrize(
    ("validation", "step", "gap", "method"),
    [
        ({10: 9, 20: 4.5}, 20, 0.5, "same step"),
        ({20: 4.5, 90: 1}, 20, 0.5, "same step"),
        ({10: 9, 25: 3.5}, 25, 0.5, "interpolated"),
        ({20: 9, 43: 1.5}, 43, 0.5, "nearest step"),
    ],
)
def test_losses_are_compared_at_one_step(log, report, validation, step, gap, method):
    log().curve("train/loss", {10: 8, 20: 4, 30: 2, 40: 1}).curve("eval/loss", validation)
    check = report()["stats"]["overfitting"]
    assert (check["step"], check["gap"], check["method"]) == (step, gap, method)


def test_losses_with_no_common_steps_are_not_compared(log, report):
    log().curve("train/loss", {10: 2, 20: 1}).curve("eval/loss", {500: 9})
    data = report()
    assert data["status"] == "unknown"
    assert any("no common steps" in advice for advice in data["recommendations"])


def test_validation_by_epoch_meets_training_by_time(log, report):
    file = log()
    for step in range(45):
        file.scalar("Loss/train", step, 50 - step)
        if step % 10 == 9:
            file.scalar("Loss/val", step // 10, 51 - step)
    check = report()["stats"]["overfitting"]
    assert (check["step"], check["train_step"], check["gap"], check["method"]) == (3, 39, 1, "same time")


def test_one_lucky_batch_does_not_decide_the_status(log, report):
    values = np.random.default_rng(0).normal(1, 0.15, 500)
    values[-1] = 0.5
    log().curve("train/loss", values.tolist()).scalar("eval/loss", 499, 1.1)
    check = report()["stats"]["overfitting"]
    assert (check["status"], check["method"]) == ("ok", "smoothed")
    assert check["train_loss"] == pytest.approx(linear_regression(range(-49, 1), values[-50:]).intercept)
