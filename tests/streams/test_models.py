"""However a signal is cut, a stream gives what the model gives for all of it."""

import copy
import functools
import itertools

import numpy as np
import pytest
import torch
from capture.reference import assert_close
from streams.models import CASES, made

import bigru_rt


def as_tuple(result):
    return result if isinstance(result, tuple) else (result,)


@functools.cache
def compiled(name):
    case = CASES[name]
    model, example = made(case.make), torch.randn(1, case.example, *case.frame)
    state = {"state": case.state[0]} if case.state else {}
    return model, bigru_rt.compile_stream(model, example=(example,), threads=1, strict=True, **state)


def expected(name, signal):
    case, model = CASES[name], copy.deepcopy(compiled(name)[0])
    state, results = case.state, []
    for piece in signal[None].split(case.call or len(signal), 1):
        if piece.size(1) >= case.call:
            result = model(piece, *state)
            result, *state = result if case.state else [result]
            results.append(result)
    return (torch.cat(results),) if case.call else tuple(x[0] for x in as_tuple(results[0]))


def streamed(stream, signal, cuts):
    pieces = [stream.feed(piece) for piece in signal.tensor_split(cuts)]
    return [torch.cat(each) for each in zip(*map(as_tuple, [*pieces, stream.flush()]))]


def random_cuts(generator, length):
    return sorted(generator.integers(0, length + 1, generator.integers(1, 8)).tolist())


@pytest.mark.parametrize("name", CASES)
def test_any_cutting_gives_the_models_result_in_the_same_bits(name):
    case, (_, streamer), generator = CASES[name], compiled(name), np.random.default_rng(0)
    stream = streamer.open()
    for length in (*range(case.shortest, case.shortest + 9), 70, 131):
        signal = torch.randn(length, *case.frame)
        whole = streamed(stream, signal, [])
        for got, wanted in zip(whole, expected(name, signal), strict=True):
            assert_close(got, wanted)
        for cuts in ([*range(length)], random_cuts(generator, length)):
            assert all(map(torch.equal, streamed(stream, signal, cuts), whole))


@pytest.mark.parametrize("name", CASES)
def test_the_delay_is_the_most_that_a_flush_gives(name):
    case, (_, streamer) = CASES[name], compiled(name)
    stream, held = streamer.open(), []
    stream.feed(torch.randn(40, *case.frame))
    for frame in torch.randn(16, 1, *case.frame):
        stream.feed(frame)
        held.append(len(as_tuple(stream.fork().flush())[0]))
    assert streamer.delay == max(held) == case.delay


@pytest.mark.parametrize("name", CASES)
def test_streams_of_any_age_advance_together(name):
    case, (_, streamer), generator = CASES[name], compiled(name), np.random.default_rng(1)
    signals = [torch.randn(length, *case.frame) for length in (50, 33, 64, 17, 41)]
    streams = [streamer.open() for _ in signals]
    pieces = [x.tensor_split(sorted(generator.integers(0, len(x), 6).tolist())) for x in signals]
    results = [streamer.feed(streams, list(chunks)) for chunks in zip(*pieces)] + [streamer.flush(streams)]
    for k, signal in enumerate(signals):
        together = [torch.cat([rows[k] for rows in each]) for each in zip(*map(as_tuple, results))]
        assert all(map(torch.equal, together, streamed(streamer.open(), signal, [])))


@pytest.mark.parametrize("name", CASES)
def test_a_loaded_streamer_goes_on_from_a_saved_stream_on_either_backend(name, tmp_path):
    case, (_, streamer) = CASES[name], compiled(name)
    streamer.save(tmp_path / "model")
    loaded = [bigru_rt.load(tmp_path / "model", backend=backend, threads=1) for backend in ("torch", "auto")]
    signal, results = torch.randn(75, *case.frame), []
    loaded[0].open().save(tmp_path / "stream")
    for each, piece in zip(itertools.cycle(loaded), signal.tensor_split([1, 2, 21, 30])):
        stream = each.restore(tmp_path / "stream")
        results.append(stream.feed(piece))
        stream.save(tmp_path / "stream")
    results.append(stream.flush())
    for got, wanted in zip(zip(*map(as_tuple, results)), expected(name, signal), strict=True):
        assert_close(torch.cat(got), wanted)
