"""Model and state files, and pickles."""

import copy
import json
import os
import pickle
import stat
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
import torch
from api import models
from api.models import BATCH, CHAT, SOURCES, expected, rows_of

import bigru_rt
from bigru_rt._files import container

DATA = Path(__file__).parent / "data"


@pytest.fixture
def saved(tmp_path):
    models.shared(models.Translator)[1].save(tmp_path / "model.bigru")
    return tmp_path / "model.bigru"


def test_a_loaded_model_is_the_model(saved, backend):
    model, runtime = models.shared(models.Translator)
    loaded = bigru_rt.load(saved, backend=backend, device="cpu", strict=True)
    assert rows_of(loaded.generate(SOURCES, seed=1, **CHAT)) == expected(model, SOURCES, seed=1, **CHAT)
    assert "Verified" in loaded.explain()
    state = runtime.prefill(BATCH)
    state.generate(max_new_tokens=2)
    state.save(saved.with_name("state"))
    assert torch.equal(loaded.restore(saved.with_name("state")).generate().tokens, state.generate().tokens)
    loaded.save(str(saved))
    assert rows_of(bigru_rt.load(str(saved), device="cpu").generate(SOURCES)) == expected(model, SOURCES)
    with pytest.raises(ValueError, match="no PyTorch model"):
        loaded.refresh()


@pytest.mark.parametrize("precision", ["bfloat16", "int8"])
def test_a_file_keeps_its_precision_and_its_exact_weights(saved, precision):
    exact = bigru_rt.load(saved, device="cpu").score(BATCH, targets=BATCH)
    bigru_rt.load(saved, device="cpu", precision=precision).save(saved)
    assert precision in bigru_rt.load(saved, device="cpu").explain()
    again = bigru_rt.load(saved, device="cpu", precision="float32")
    assert torch.equal(again.score(BATCH, targets=BATCH), exact)


def test_files_of_version_1_still_open(backend):
    """Never write these again. `version1.json` holds what the PyTorch model gave."""
    known = json.loads((DATA / "version1.json").read_text())
    runtime = bigru_rt.load(DATA / "version1.bigru", backend=backend, device="cpu")
    assert rows_of(runtime.generate(known["sources"], **known["settings"])) == known["tokens"]
    rest = runtime.restore(DATA / "version1.state").generate(**known["settings"] | {"max_new_tokens": 7})
    assert rows_of(rest) == [row[5:] for row in known["tokens"]]


def test_saving_is_atomic(saved, monkeypatch):
    def full(_):
        raise OSError("No space left on device")

    before = saved.read_bytes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        models.shared(models.Language)[1].save(saved)
    assert saved.read_bytes() == before and list(saved.parent.iterdir()) == [saved]


def test_saving_keeps_a_link_and_a_mode_and_replaces_only_files(saved):
    runtime, link, pipe = models.shared(models.Language)[1], saved.with_name("link"), saved.with_name("pipe")
    link.symlink_to(saved)
    saved.chmod(0o640)
    runtime.save(link)
    assert link.is_symlink() and stat.S_IMODE(saved.stat().st_mode) == 0o640
    assert rows_of(bigru_rt.load(saved, device="cpu").generate()) == rows_of(runtime.generate())
    os.mkfifo(pipe)
    for path, message in [(pipe, "regular file"), (saved.parent, "regular file"), (pipe / "x", "no folder")]:
        with pytest.raises(OSError, match=message):
            runtime.save(path)


def test_a_file_cut_anywhere_is_called_truncated(saved):
    data = saved.read_bytes()
    for size in [*range(12), *range(12, len(data), 211), len(data) - 1]:
        saved.write_bytes(data[:size])
        with pytest.raises(ValueError, match="is truncated"):
            bigru_rt.load(saved)


def test_a_change_to_any_byte_is_noticed():
    for kind, name in (("model", "version1.bigru"), ("state", "version1.state")):
        data = (DATA / name).read_bytes()
        header = 8 + int.from_bytes(data[:8], "little")
        for place in [*range(header), *range(header, len(data), 37), len(data) - 1]:
            changed = bytearray(data)
            changed[place] ^= 1 << place % 8
            with pytest.raises(ValueError, match=r"altered|damaged|truncated|not a bigru_rt|newer"):
                container.unpack(kind, bytes(changed), name)


def test_altered_newer_and_foreign_files_say_so(saved, monkeypatch):
    data, runtime = saved.read_bytes(), models.shared(models.Translator)[1]
    runtime.prefill(BATCH).save(state := saved.with_name("state"))
    torch.save({"weight": BATCH}, checkpoint := saved.with_name("checkpoint"))
    with monkeypatch.context() as patch:
        patch.setattr(container, "VERSION", 3)
        runtime.save(newer := saved.with_name("newer"))
    for contents, message in [
        (data[:-1] + bytes([data[-1] ^ 1]), "checksum does not match"),
        (data + b"\0", "damaged"),
        (newer.read_bytes(), "format version 3, newer than 2; upgrade"),
        (state.read_bytes(), "not a bigru_rt model file: its format is 'bigru_rt.state'"),
        (checkpoint.read_bytes(), "not a bigru_rt model file"),
        (safetensors.numpy.save({"weight": np.ones(3)}), "not a bigru_rt model file"),
        (container.pack("model", [], {}), "malformed"),
    ]:
        saved.write_bytes(contents)
        with pytest.raises(ValueError, match=f"model.bigru .*{message}"):
            bigru_rt.load(saved)
    with pytest.raises(FileNotFoundError):
        bigru_rt.load(saved.with_name("missing"))


@pytest.mark.parametrize("duplicate", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy])
def test_runtimes_and_results_pickle(translator, backend, duplicate):
    model, runtime = translator
    other = duplicate(runtime)
    other.limits.max_beams = 3
    assert duplicate(other).limits.max_beams == 3 != runtime.limits.max_beams
    assert ("PyTorch" in other.explain().splitlines()[1]) == (backend == "torch")
    assert rows_of(duplicate(other.generate(BATCH))) == expected(model, BATCH)


def test_a_pickle_opens_where_the_models_class_is_missing(monkeypatch):
    model, runtime = models.shared(models.Moody)
    data, calm = pickle.dumps(runtime), {"logit_bias": {models.ODD_TOKEN: -99}}
    wanted = expected(model, SOURCES, **calm)
    monkeypatch.delattr(models, "Moody")
    with pytest.warns(bigru_rt.FallbackWarning, match="code is not available"):
        assert rows_of(pickle.loads(data).generate(SOURCES, **calm)) == wanted
