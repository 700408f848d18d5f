"""A restart drops the abandoned tail, and nothing else."""

import pytest

ABANDONED = 99


def train(file, steps, abandoned_from=1000, validation=None):
    """Log tags on three counters: steps, epochs of 10 steps, and samples."""
    for step in steps:
        value = ABANDONED if step >= abandoned_from else 1
        file.scalar("lr", step, value).scalar("train/loss", step, value).scalar("samples", 32 * step, value)
        if step % 10 == 9:
            (validation or file).scalar("eval/loss", step, value)
            file.scalar("by_epoch", step // 10, value)
    return file


def counts(data):
    return {tag: scalar["count"] for tag, scalar in data["metrics"]["scalars"].items()}


@pytest.mark.parametrize("new_file", [True, False])
@pytest.mark.parametrize("announced", [True, False])
def test_the_abandoned_tail_is_dropped(log, report, new_file, announced):
    file = train(log(), range(80), abandoned_from=30)
    file = log() if new_file else file
    train(file.purge(30) if announced else file, range(30, 60))
    data = report()
    assert counts(data) == {"lr": 60, "train/loss": 60, "samples": 60, "eval/loss": 6, "by_epoch": 6}
    assert {scalar["max"] for scalar in data["metrics"]["scalars"].values()} == {1}
    assert "dropped 160 abandoned points" in data["warnings"][0]


def test_validation_that_is_not_yet_logged_again_loses_its_tail(log, report):
    train(log(), range(80), abandoned_from=30)
    train(log(), range(30, 33))
    loss = report()["stats"]["eval_loss"]
    assert (loss["steps"], loss["current_step"], loss["max"]) == (3, 29, 1)


@pytest.mark.parametrize(("until", "evaluations"), [(33, 3), (50, 5)])
def test_validation_in_its_own_folder_follows_the_restart(log, report, until, evaluations):
    train(log("train"), range(80), abandoned_from=30, validation=log("eval"))
    validation = log("eval")
    train(log("train"), range(30, until), validation=validation)
    loss = report()["stats"]["eval_loss"]
    assert (loss["steps"], loss["max"]) == (evaluations, 1)


def test_an_announced_restart_spares_other_counters(log, report):
    log().curve("train/loss", [1] * 100).curve("tokens", {5000: 1, 10_000: 2}).curve("by_epoch", [1, 2])
    log().purge(50)
    assert counts(report()) == {"train/loss": 50, "tokens": 2, "by_epoch": 2}


def test_a_restart_announced_in_epochs_spares_the_steps(log, report):
    train(log(), range(80))
    train(log().purge(6), range(60, 70))
    assert counts(report())["train/loss"] == 70


def test_a_run_that_goes_on_in_a_new_file_loses_nothing(log, report):
    train(log(), range(30)).curve("since_launch", [1, 2, 3])
    train(log(), range(30, 60)).curve("since_launch", [1, 2])
    data = report()
    assert [counts(data)[tag] for tag in ("train/loss", "eval/loss", "by_epoch", "since_launch")] == [
        60,
        6,
        6,
        5,
    ]
    assert data["warnings"] == []


def test_a_new_start_in_the_same_folder_replaces_the_old(log, report):
    train(log(), range(50), abandoned_from=0)
    train(log(), range(20))
    assert {scalar["max"] for scalar in report()["metrics"]["scalars"].values()} == {1}


@pytest.mark.parametrize("steps", [[0, 1, 2, 0, 1, 2, 0, 1], [0, 0, 0, 0], [10, 30, 20, 40], [1, 2, 2, 3]])
def test_odd_counters_are_no_restart(log, report, steps):
    file = log()
    for value, step in enumerate(steps):
        file.scalar("loss", step, value)
    loss = report()["stats"]["train_loss"]
    assert (loss["steps"], loss["current"]) == (len(steps), len(steps) - 1)


def test_a_later_evaluation_alone_is_no_restart(log, report):
    train(log(), range(30))
    log().scalar("eval/loss", 0, 1)
    data = report()
    assert (counts(data)["eval/loss"], data["stats"]["eval_loss"]["current_step"]) == (4, 29)


def test_ranks_writing_side_by_side_are_no_restart(log, report):
    ranks = [log(), log()]
    for step in range(20):
        for rank in ranks:
            train(rank, [step])
    data = report()
    assert (counts(data)["train/loss"], data["warnings"]) == (40, [])


@pytest.mark.parametrize("stopped_at", [20, 35])
def test_the_checkpoints_own_evaluation_is_kept(log, report, stopped_at):
    file = log()
    for step in range(stopped_at):
        file.scalar("train/loss", step, 1)
        if step % 10 == 9:
            file.scalar("eval/loss", step + 1, 1)
    log().curve("train/loss", {20: 1, 21: 1})
    assert counts(report()) == {"train/loss": 22, "eval/loss": 2}
