"""Getting values out of event files, whole or damaged."""

import numpy as np
import pytest
from tensorboard.compat.proto.summary_pb2 import Summary
from tensorboard.plugins.histogram.summary_v2 import histogram_pb
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.util.tensor_util import make_tensor_proto


def test_tensor_style_scalars(log, report):
    file = log().event(step=0, summary=scalar_pb("train_loss", 8.0))
    for step, value in enumerate([np.float32(4), np.float64(0.1), np.int64(2), np.float32([3])], start=1):
        bare = Summary.Value(tag="train_loss", tensor=make_tensor_proto(value))  # metadata comes once
        file.event(step=step, summary=Summary(value=[bare]))
    file.event(summary=histogram_pb("weights", np.arange(100.0), buckets=100))
    data = report()
    loss = data["stats"]["train_loss"]
    assert (loss["steps"], loss["initial"], loss["min"], loss["current"]) == (5, 8, 0.1, 3)
    assert (list(data["metrics"]["scalars"]), data["warnings"]) == (["train_loss"], [])


def test_every_one_of_30000_points_counts(log, report):
    values = np.random.default_rng(0).uniform(1, 2, 30_000).astype(np.float32)
    values[12_345], values[23_456] = 0.25, 9
    log().curve("train/loss", values.tolist())
    stats = report()["stats"]
    assert [stats["train_loss"][key] for key in ("steps", "min", "max")] == [30_000, 0.25, 9]
    assert stats["best"]["step"] == 12_345


def test_a_file_cut_anywhere_in_a_record(log, report):
    file = log().curve("loss", [3, 2])
    offset = file.size
    content = file.scalar("loss", 2, 1).path.read_bytes()
    for size in range(offset + 1, len(content)):
        file.path.write_bytes(content[:size])
        data = report()
        assert data["stats"]["train_loss"]["steps"] == 2
        (warning,) = data["warnings"]
        assert warning.startswith(f"{file.path.name}: cut off at byte offset {offset};")


def test_any_damaged_byte_costs_only_its_record(log, report):
    file = log().scalar("loss", 0, 3)
    start = file.size
    end = file.scalar("loss", 1, 100).size
    content = file.scalar("loss", 2, 1).path.read_bytes()
    for position in range(start, end):
        file.path.write_bytes(
            content[:position] + bytes([content[position] ^ 0x41]) + content[position + 1 :]
        )
        data = report()
        assert [data["stats"]["train_loss"][key] for key in ("steps", "max", "current")] == [2, 3, 1]
        (warning,) = data["warnings"]
        assert f"damaged at byte offset {start}; skipped {end - start} bytes" in warning


@pytest.mark.parametrize("junk", [bytes(5000), np.random.default_rng(0).bytes(5000)], ids=["zeros", "noise"])
def test_reading_goes_on_after_a_block_of_junk(log, report, junk):
    file = log().scalar("loss", 0, 3)
    offset = file.size
    file.file.write(junk)
    file.scalar("loss", 1, 2)
    data = report()
    assert data["stats"]["train_loss"]["steps"] == 2
    assert f"offset {offset}; skipped 5000 bytes" in data["warnings"][0]


def test_useless_files_do_not_spoil_the_run(log, report, tmp_path):
    log().curve("loss", [2, 1])
    (tmp_path / "events.out.tfevents.1.empty").touch()
    (tmp_path / "events.out.tfevents.2.pointer").write_text("version of a Git LFS pointer\n")
    (tmp_path / "events.out.tfevents.3.dangling").symlink_to(tmp_path / "gone")
    data = report()
    assert data["stats"]["train_loss"]["steps"] == 2
    for warning, cause in zip(data["warnings"], ["is empty", "damaged", "cannot be read"], strict=True):
        assert cause in warning
