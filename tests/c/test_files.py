"""What a model file holds for C, and what the loader says of files that it cannot run."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
from api import models
from api.models import SOURCES, rows_of
from c.library import Failure, Model

import bigru_rt
from bigru_rt._backends.native import program
from bigru_rt._cli import main
from bigru_rt._files import container

DATA = Path(__file__).parents[1] / "api" / "data"


def changed(path, change):
    """The file, sealed again after `change` has been at its program."""
    description, tensors, _ = container.load(path, "model")
    change(entry := json.loads(tensors["program"].tobytes()))
    tensors["program"] = np.frombuffer(json.dumps(entry).encode(), np.uint8)
    return container.pack("model", description, tensors)


def test_version_1_names_the_command_that_converts_it(tmp_path):
    known, path = json.loads((DATA / "version1.json").read_text()), tmp_path / "model.bigru"
    shutil.copy(DATA / "version1.bigru", path)
    with pytest.raises(Failure, match=r"UNSUPPORTED: .*model.bigru has format version 1.*`bigru-rt convert "):
        Model(path)
    assert main(["convert", str(path), str(path)]) == 0
    found = Model(path).generate([(source,) for source in known["sources"]], **known["settings"])
    assert [each.tokens for each in found] == known["tokens"]
    state = bigru_rt.load(path, device="cpu").restore(DATA / "version1.state")
    rest = state.generate(**known["settings"] | {"max_new_tokens": 7})
    assert rows_of(rest) == [row[5:] for row in known["tokens"]]


def test_the_program_shares_the_plans_weights(tmp_path):
    model = models.lively(models.Language, 40_000)
    models.compiled(model).save(path := tmp_path / "model.bigru")
    _, tensors, _ = container.load(path, "model")
    added = [x.shape for name, x in tensors.items() if name.startswith("program.") and x.size > 1000]
    assert added in ([], [(40_000, 36)])  # at most a table of each token's gates


def test_a_failed_guard_says_that_the_row_needs_python(both):
    model, _ = both(models.shared(models.Moody)[1])
    with pytest.raises(
        Failure, match=r"UNSUPPORTED: row 1 needs the model's own code, because of .*models.py"
    ):
        model.generate([([4],), ([models.ODD_SOURCE],)], max_new_tokens=1)


def test_bad_files(translator_file, tmp_path):
    data, runtime = translator_file.read_bytes(), models.shared(models.Translator)[1]
    runtime.prefill(SOURCES).save(tmp_path / "state")
    description, tensors, _ = container.load(translator_file, "model")
    del tensors["program"]

    def rename(entry):
        entry["programs"][0]["sections"][0]["instructions"][1][0] = "teleport"

    for source, message in [
        (tmp_path / "missing", "IO_ERROR: cannot read .*missing: No such file"),
        (tmp_path, "IO_ERROR: .*Is a directory"),
        (tmp_path / "state", "BAD_FILE: .*state is not a bigru_rt model file"),
        (b"PK\3\4" * 9, "BAD_FILE: the model is not a bigru_rt model file"),
        (data + b"\0", "BAD_FILE: .*is damaged"),
        (data[:-1] + bytes([data[-1] ^ 1]), "BAD_FILE: .*checksum does not match"),
        (data.replace(b'"version":"2"', b'"version":"3"'), "UNSUPPORTED: .*version 3, newer"),
        (container.pack("model", description, tensors), "UNSUPPORTED: .*no program.*bigru-rt convert"),
        (changed(translator_file, lambda x: x.update(version=0)), "UNSUPPORTED: .*bigru-rt convert"),
        (changed(translator_file, lambda x: x.update(version=99)), "UNSUPPORTED: .*upgrade"),
        (changed(translator_file, lambda x: x.update(programs=[])), "BAD_FILE: .*is malformed"),
        (changed(translator_file, lambda x: x.update(precision="x")), "UNSUPPORTED: .*precision x"),
        (changed(translator_file, rename), "UNSUPPORTED: .*'teleport', which needs a newer library"),
        *((data[:size], "BAD_FILE: .*is truncated") for size in [*range(12), *range(12, len(data), 211)]),
    ]:
        with pytest.raises(Failure, match=message):
            Model(source)


def test_a_change_to_any_byte_is_noticed(translator_file):
    data = translator_file.read_bytes()
    header = 8 + int.from_bytes(data[:8], "little")
    for place in [*range(0, header, 3), *range(header, len(data), 97), len(data) - 1]:
        with pytest.raises(Failure, match=r"BAD_FILE|format version"):
            Model(data[:place] + bytes([data[place] ^ 1 << place % 8]) + data[place + 1 :])


def test_the_loader_knows_each_name_that_python_writes(translator_file):
    names = [(0, op.name.lower()) for op in program.Op if op != program.Op.HOST]
    for field, name in names + [(1, function) for function in program.FUNCTIONS]:

        def rename(entry, field=field, name=name):
            entry["programs"][0]["sections"][0]["instructions"][0][field] = name

        try:
            Model(changed(translator_file, rename))
        except Failure as failure:
            assert "the program is malformed" in str(failure)


def test_the_numbers_that_files_hold_keep_their_meaning():
    """Add new ones at the end, or else raise the program's version."""
    for known, names in [
        ("constant start kept step state next input", [x.name.lower() for x in program.Space]),
        (
            "feed scores logits ranking attention screen inputs outputs slots",
            [x.name.lower() for x in program.Role],
        ),
        ("gru lstm tanh relu", program.CELLS),
        (
            "number symbol add mul div min max int float sqrt log log2 log10 exp abs floor ceil trunc round "
            "add sub mul div pow fmod min max lt le eq",
            [name.removeprefix("real ") for name in program.EXPRESSIONS],
        ),
    ]:
        assert " ".join(names).startswith(known)
