"""What the last release pickled still opens, and its seeds still give its tokens."""

import json
import pickle
import zipfile

import pytest
import torch
from api import models
from api.models import BATCH, ODD_SOURCE, SOURCES, close, expected, rows_of
from api.released import CALLS, DATA, NamedTagger

import bigru_rt


def unpickled(name):
    with zipfile.ZipFile(DATA / "released_pickles.zip") as archive:
        return pickle.loads(pickle.dumps(pickle.loads(archive.read(name))))


@pytest.mark.parametrize("name", CALLS)
def test_the_same_seeds_give_the_same_tokens(translator, name):
    assert CALLS[name](translator[1]) == json.loads((DATA / "released_tokens.json").read_text())[name]


def test_a_runtime_keeps_its_limits():
    runtime = unpickled("runtime")
    assert rows_of(runtime.generate(SOURCES)) == expected(models.lively(models.Translator), SOURCES)
    assert runtime.limits == unpickled("limits") == bigru_rt.Limits(max_beams=7)


@pytest.mark.parametrize(
    ("name", "kind"),
    [("guarded", models.Moody), ("accelerated", models.Moody), ("unrecorded", models.Counting)],
)
def test_a_runtime_keeps_the_models_code(name, kind):
    sources = [[4, 5], [ODD_SOURCE, 6]]
    with pytest.warns(bigru_rt.FallbackWarning):
        got = unpickled(name).generate(sources, max_new_tokens=12)
    assert rows_of(got) == expected(models.lively(kind), sources, max_new_tokens=12)


def test_forward_passes_and_their_outputs():
    wanted = models.lively(NamedTagger)(BATCH)
    for got in (unpickled("forward")(BATCH), unpickled("loaded forward")(BATCH), unpickled("outputs")):
        close(got.tags, wanted.tags)
        close(got.last, wanted.last)


def test_generations():
    runtime = models.shared(models.Translator)[1]
    old = unpickled("generation")
    new = runtime.generate(BATCH, logprobs=True, attention=True, max_new_tokens=5)
    assert torch.equal(old.tokens, new.tokens) and old.finish_reasons == new.finish_reasons
    close(old.logprobs, new.logprobs)
    close(old.attention[2], new.attention[2])
    beams = runtime.generate(SOURCES, num_beams=2, max_new_tokens=5)
    close(unpickled("beams").scores, torch.as_tensor(beams.scores))
    moved = expected(models.lively(models.Moody), [[4], [ODD_SOURCE]], max_new_tokens=5)
    assert rows_of(unpickled("moved generation")) == moved
    assert unpickled("text").text == ["HH EH1 L OW0"]
    assert isinstance(unpickled("error"), bigru_rt.StrictError)
