import json

import numpy as np
import pytest
import torch
from cli.small_models import ids

TEXTS = ["abc", "é", "dead bee", "cab"] * 3
ID_LINES = "\n".join(" ".join(map(str, ids(text))) for text in TEXTS).encode()


def reference(saved, texts):
    return [saved.module.outputs(torch.tensor([ids(text)])) for text in texts]


def assert_saved(rows):
    written = np.load("out.npy")
    assert written.dtype == np.float32
    np.testing.assert_allclose(written, np.stack(rows), atol=1e-5)


@pytest.mark.parametrize("batch", [1, 5, 256])
def test_each_row_gets_pytorchs_vector(cli, saved, batch):
    assert cli("embed", "-m", saved.embedder, "-o", "out.npy", "--batch-size", batch, *TEXTS).status == 0
    assert_saved([each["mean"][0] for each in reference(saved, TEXTS)])


@pytest.mark.parametrize(
    ("options", "part"),
    [
        (["last"], lambda out: out["last"][:, 0]),  # the model has its rows on the second axis
        (["states", "--pool", "mean"], lambda out: out["mean"][0]),
        (["states", "--pool", "max", "--batch-size", 1], lambda out: out["states"][0].amax(0)),
        (["states", "--pool", "last"], lambda out: out["states"][0, -1]),
    ],
)
def test_one_of_several_outputs(cli, saved, options, part):
    assert cli("embed", "-m", saved.tagger, "-o", "out.npy", "--select", *options, stdin=ID_LINES).status == 0
    assert_saved([part(each) for each in reference(saved, TEXTS)])


def test_several_inputs_of_floats(cli, saved):
    rows = [{"frames": np.sin(np.arange(n * 6)).reshape(n, 6).tolist(), "gain": n} for n in (2, 5)]
    cli("embed", "-m", saved.sensor, "-o", "out.npy", stdin="\n".join(map(json.dumps, rows)).encode())
    assert_saved(
        [saved.module.features(torch.tensor([r["frames"]]), torch.tensor([r["gain"]]))[0] for r in rows]
    )


def test_the_rows_before_a_bad_line_stay_in_a_whole_file(cli, saved):
    done = cli("embed", "-m", saved.embedder, "-o", "out.npy", stdin="\n".join([*TEXTS, "xyz", "a"]).encode())
    assert done.status == 1
    assert "line 13" in done.err
    assert_saved([each["mean"][0] for each in reference(saved, TEXTS)])


def test_outputs_of_different_shapes_name_the_line_and_the_cure(cli, saved):
    done = cli("embed", "-m", saved.tagger, "-o", "out.npy", "--select", "states", stdin=ID_LINES)
    assert "line 2" in done.err
    assert "--pool" in done.err
    assert_saved([reference(saved, TEXTS[:1])[0]["states"][0]])


def test_no_rows_keep_the_width(cli, saved):
    assert cli("embed", "-m", saved.embedder, "-o", "out.npy").status == 0
    assert np.load("out.npy").shape == (0, 8)


def test_the_wrong_model_or_output_is_refused(cli, saved):
    assert "states, last, mean; select" in cli("embed", "-m", saved.tagger, "-o", "out.npy", "3").err
    assert "compile_forward" in cli("embed", "-m", saved.writer, "-o", "out.npy", "a").err
    assert "--pool needs" in cli("embed", "-m", saved.embedder, "-o", "out.npy", "--pool", "max", "a").err
