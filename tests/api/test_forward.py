"""`compile_forward`, whole and in chunks."""

import dataclasses
import math
import pickle
import warnings
from typing import NamedTuple

import numpy as np
import pytest
import torch
from api import models
from api.models import BATCH, EXAMPLE, SOURCES, close
from torch import nn

import bigru_rt


class Pair(NamedTuple):
    first: torch.Tensor
    second: object


@dataclasses.dataclass
class Record:
    pair: Pair
    label: str


TAGGER = models.lively(models.Tagger)
CONV = models.lively(nn.Conv1d, 3, 4, 3)


def forward_of(function, *example, **options):
    return bigru_rt.compile_forward(function, example=example or (EXAMPLE,), **{"device": "cpu"} | options)


def nested(tokens):
    tags = TAGGER(tokens)["tags"]
    return Record(Pair(tags.argmax(-1), [tags.transpose(0, 1), tags.flatten(0, 1), tags > 0, None]), "tags")


def branching(tokens):
    outputs = TAGGER(tokens)
    return outputs["tags"] * (2 if (tokens == models.ODD_SOURCE).any() else 1), outputs["last"]


def same_nest(got, wanted):
    assert got.label == wanted.label and got.pair.second[-1] is None
    torch.testing.assert_close([got.pair.first, *got.pair.second], [wanted.pair.first, *wanted.pair.second])


@pytest.fixture(scope="module", params=["auto", "torch"])
def tagger(request):
    return forward_of(TAGGER, backend=request.param)


@pytest.mark.parametrize("tokens", [BATCH, BATCH[:1], BATCH[:2, :1], BATCH.repeat(200, 1)])
def test_rows_are_joined_on_the_models_own_batch_axis(tagger, tokens):
    torch.testing.assert_close(tagger(tokens), TAGGER(tokens))
    assert all(type(output) is np.ndarray for output in tagger(tokens.tolist()).values())


@pytest.mark.parametrize("repeats", [1, 60])
def test_ragged_outputs_are_lists_of_rows(tagger, repeats):
    got = tagger(SOURCES * repeats)
    assert isinstance(got["tags"], list) and got["last"].shape == (2, 5 * repeats, 8)
    for k, source in enumerate(SOURCES, -5):
        wanted = TAGGER(torch.tensor([source]))
        close(got["tags"][k], wanted["tags"][0])
        close(got["last"][:, k], wanted["last"][:, 0])


def test_zero_rows(tagger):
    shapes = {name: output.shape for name, output in tagger(BATCH[:0]).items()}
    assert shapes == {"tags": (0, 4, 4), "last": (2, 0, 8), "mean": (0, 8)}
    assert tagger([])["mean"].shape == (0, 8)


def test_nests_and_dtypes_survive_pickling_and_files(backend, tmp_path):
    forward = forward_of(nested, backend=backend)
    forward.save(tmp_path / "model")
    loaded = bigru_rt.load(tmp_path / "model", backend=backend, device="cpu")
    for each in (forward, loaded, pickle.loads(pickle.dumps(forward)), pickle.loads(pickle.dumps(loaded))):
        same_nest(each(BATCH), nested(BATCH))
    assert type(forward(BATCH)) is type(pickle.loads(pickle.dumps(forward))(BATCH)) is Record
    same_nest(pickle.loads(pickle.dumps(loaded(BATCH))), nested(BATCH))


def test_float_inputs_with_their_length_last(backend):
    forward = forward_of(CONV, torch.randn(1, 3, 9), backend=backend)
    signal = torch.randn(2, 3, 14)
    for given in (signal, signal.double(), signal.clone().requires_grad_(), signal.tolist()):
        close(forward(given), CONV(signal))
    signal[1, 2, 5] = math.nan
    for given, message in [
        (signal, "row 1 of input holds NaN"),
        ([signal[0, :, :5], signal[1]], "row 1 of input holds NaN"),
        (torch.ones(2, 3, 9, dtype=torch.long), "input must have dtype float32"),
        (torch.ones(2, 5, 9), r"input must have shape \[rows, 3, length\]"),
        (torch.ones(2, 3, 2), "rejects row 0 of input"),
    ]:
        with pytest.raises(ValueError, match=message):
            forward(given)


def test_several_inputs(backend):
    def pooled(tokens, mask, lengths):
        return (TAGGER(tokens)["tags"] * mask[..., None]).sum(1) / lengths[:, None]

    forward = forward_of(pooled, EXAMPLE, EXAMPLE > 5, torch.tensor([6]), backend=backend)
    inputs = BATCH, BATCH > 0, torch.tensor([4, 2, 4])
    close(forward(*inputs), pooled(*inputs))
    close(forward(*(x.tolist() for x in inputs)), pooled(*inputs))
    with pytest.raises(ValueError, match="lengths has 2 rows, but tokens has 3"):
        forward(*inputs[:2], [4, 2])


def test_a_failed_guard_replays_its_row(backend):
    forward, sources = forward_of(branching, backend=backend), [[4, 5], [6, models.ODD_SOURCE, 7], [8]]
    with pytest.warns(bigru_rt.FallbackWarning):
        tags, last = forward(sources)
    for k, source in enumerate(sources):
        wanted = branching(torch.tensor([source]))
        close(tags[k], wanted[0][0])
        close(last[:, k], wanted[1][:, 0])


def test_other_widths_than_the_examples_warn_once():
    def doubled(x):
        return x * 2

    forward = forward_of(doubled, torch.randn(1, 5, 3))
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        for width in (4, 5, 6):
            close(forward(torch.ones(2, 5, width)), torch.full((2, 5, width), 2))
    assert len(said) == 1


def test_a_foreign_operation_runs_but_cannot_be_saved(backend, tmp_path):
    def spectrum(tokens):
        return torch.fft.ihfft(TAGGER(tokens)["tags"])

    with pytest.warns(bigru_rt.FallbackWarning, match="ihfft"):
        forward = forward_of(spectrum, backend=backend)
    torch.testing.assert_close(forward(BATCH), spectrum(BATCH))
    with pytest.raises(ValueError, match=r"cannot be saved.*ihfft"):
        forward.save(tmp_path / "model")
    with pytest.raises(pickle.PicklingError, match=r"ihfft.*its code cannot be pickled"):
        pickle.dumps(forward)


def test_chunks_give_what_the_whole_gives(tagger):
    tokens = torch.randint(models.VOCAB, (3, 17), generator=torch.Generator().manual_seed(0))
    chunked, other, begin = tagger.chunked(), tagger.chunked(), 0
    for end in (1, 6, 7, 17):
        other.feed(BATCH)
        for bad, message in ((BATCH + 50, "row 0 of tokens"), (BATCH[:2], "has 2 rows, but the first had 3")):
            with pytest.raises(ValueError, match=message):
                (chunked if begin else other).feed(bad)
        wanted = TAGGER(tokens[:, :end])
        wanted["tags"] = wanted["tags"][:, begin:]
        torch.testing.assert_close(chunked.feed(tokens[:, begin:end]), wanted)
        begin = end


def test_the_cutting_of_chunks_changes_no_bit_of_a_wide_image():
    torch.manual_seed(0)
    convolution, images = torch.nn.Conv2d(16, 16, 3), torch.randn(1, 30, 20, 16)

    def model(x):
        return convolution(torch.nn.functional.pad(x.movedim(3, 1), (0, 0, 2, 0))).movedim(1, 3)

    forward = bigru_rt.compile_forward(model, example=images, device="cpu", strict=True)
    chunked = forward.chunked()
    pieces = [chunked.feed(piece) for piece in images.split([1, 2, 7, 20], 1)]
    assert torch.equal(torch.cat(pieces, 1), forward.chunked().feed(images))


def test_chunks_may_be_ragged_and_come_from_a_file(tagger, tmp_path):
    tagger.save(tmp_path / "model")
    chunked = bigru_rt.load(tmp_path / "model", device="cpu").chunked()
    chunked.feed(SOURCES)
    for mean, first, second in zip(chunked.feed(SOURCES[::-1])["mean"], SOURCES, SOURCES[::-1]):
        close(mean, TAGGER(torch.tensor([first + second]))["mean"][0])


def test_a_model_that_looks_ahead_cannot_be_fed_in_chunks():
    with pytest.raises(ValueError, match=r"cannot be fed in chunks.*backwards"):
        forward_of(models.lively(models.Tagger, True)).chunked()
