"""Which folders make a run, and which tags play which part."""

import os

import pytest

from bigru_rt.report import training_report


@pytest.mark.parametrize("folder", ["a/b/runs/c", "run[1]", "two words*"])
def test_logs_are_found_at_any_depth_and_name(log, report, tmp_path, folder):
    log(folder).curve("train/loss", [2, 1])
    assert report()["name"] == folder
    assert training_report(tmp_path / folder).data["stats"]["train_loss"]["current"] == 1


def test_keras_pair_is_one_run(log, report):
    log("fit/train").curve("epoch_loss", [4, 2]).curve("epoch_learning_rate", [1, 0.5])
    log("fit/validation").curve("evaluation_loss_vs_iterations", {50: 5, 100: 3}).curve("epoch_loss", [5, 3])
    data = report()
    assert [run["name"] for run in data["runs"]] == ["fit"]
    assert data["stats"]["eval_loss"]["tag"] == "validation/epoch_loss"
    assert data["stats"]["overfitting"]["gap"] == 1
    assert data["stats"]["learning_rate"]["final"] == 0.5


def test_flags_reach_into_a_keras_pair(log, report):
    log("train").curve("epoch_mse", [4, 2])
    log("validation").curve("epoch_mse", [5, 3])
    assert report(train_tag="epoch_mse", eval_tag="epoch_mse")["stats"]["overfitting"]["gap"] == 1


def test_keras_validation_folder_alone_holds_no_training_loss(log, report):
    log("validation").curve("epoch_loss", [5, 3])
    assert report()["stats"].keys() == {"eval_loss", "best"}


def test_an_experiment_called_test_is_its_own_run(log, report):
    log("baseline").curve("loss", [2, 1])
    log("test").curve("loss", [3, 2])
    assert [run["name"] for run in report()["runs"]] == ["test", "baseline"]


def test_runs_are_kept_apart_and_the_newest_is_on_top(log, report, tmp_path):
    old = log("z_old").curve("train/loss", [2, 1]).curve("eval/loss", [2, 1.125])
    log("a_new").curve("train/loss", [4, 2]).curve("eval/loss", [3, 5])
    os.utime(old.path, (2e9, 2e9))  # as after a copy
    data = report()
    assert (data["name"], data["stats"]) == ("a_new", data["runs"][0]["stats"])
    assert [(row["name"], row["status"], row["best_eval_loss"]) for row in data["comparison"]] == [
        ("a_new", "overfitting", 3),
        ("z_old", "ok", 1.125),
    ]
    assert "Lowest validation loss: z_old, at step 1" in training_report(tmp_path).text


def test_links_are_followed_once(log, tmp_path):
    log("logs/run7").curve("loss", [1])
    log("elsewhere").curve("loss", [2])
    for name, target in {"latest": "logs/run7", "far": "elsewhere", "run7/loop": "logs", "up": "."}.items():
        (tmp_path / "logs" / name).symlink_to(tmp_path / target)
    assert [run["name"] for run in training_report(tmp_path / "logs").data["runs"]] == ["far", "run7"]


def test_what_summary_writer_spreads_over_sub_folders_is_one_run(report, tmp_path):
    from torch.utils.tensorboard import SummaryWriter

    with SummaryWriter(tmp_path / "run") as writer:
        for step in range(3):
            writer.add_scalars("Loss", {"train": 3 - step, "val": 4 - step}, step)
            writer.add_scalar("lr", 0.5, step, new_style=True)
        writer.add_hparams({"hidden": 64, "cell": "gru", "api_key": "abc"}, {"hparam/accuracy": 0.75})
    (run,) = report()["runs"]
    assert run["metrics"]["scalars"].keys() == {"Loss/train", "Loss/val", "lr", "hparam/accuracy"}
    assert run["stats"]["overfitting"]["gap"] == 1
    assert run["config"]["training_args"] == {"hidden": 64, "cell": "gru", "api_key": "<redacted>"}


@pytest.mark.parametrize(
    ("training", "validation", "rate", "decoys"),
    [
        ("train/loss", "eval/loss", "train/learning_rate", ["train/train_loss", "train/loss_scale"]),
        ("train_loss", "val_loss", "lr-Adam", ["lr-Adam-momentum", "test_loss", "train_kl_loss"]),
        ("Loss/train", "Loss/test", "LR", ["Accuracy/train"]),
        ("epoch_loss", "epoch_val_loss", "epoch_lr", ["batch_loss"]),
        ("train_loss_epoch", "valid_loss_epoch", "lr", ["train_loss_step", "valid_loss_step/epoch_0"]),
        ("TrainingLoss", "devLoss", "LearningRate", ["glossary"]),
        ("train/ctc_loss", "val/ctc_loss", "optim/lr", ["train/loss_scale"]),
    ],
)
def test_usual_tags_are_recognised(log, report, training, validation, rate, decoys):
    file = log()
    for tag in [*decoys, rate, validation, training]:
        file.curve(tag, [2, 1])
    stats = report()["stats"]
    found = [stats[key]["tag"] for key in ("train_loss", "eval_loss", "learning_rate")]
    assert found == [training, validation, rate]


def test_one_term_of_a_loss_is_not_taken_for_the_loss(log, report):
    log().curve("train/kl_loss", [1]).curve("train/ctc_loss", [2])
    data = report()
    assert data["stats"] == {}
    assert "--train-tag" in data["recommendations"][0]


def test_a_chosen_tag_must_exist(log, report):
    log("a").curve("objective", [1])
    log("b").curve("loss", [1])
    assert report(train_tag="objective")["warnings"] == ["this run has no scalar 'objective'"]
    with pytest.raises(ValueError, match="no run has a scalar 'typo'; the tags are: loss, objective"):
        report(eval_tag="typo")
