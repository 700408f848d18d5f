import gc
import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch
from api.models import lively
from c import samples
from c.library import EXAMPLES, Failure, check, compiled, ffi, floats, lib
from streams.models import CASES

import bigru_rt

NAMES = [
    "denoiser",
    "band gains",
    "separator",
    "transposed",
    "centred spectrogram",
    "own loop",
    "stride",
]


def signal(name, length, seed=0):
    return np.random.default_rng(seed).normal(size=(length, *CASES[name].frame)).astype(np.float32)


def as_frames(result):
    """Python's outputs, side by side."""
    outputs = result if isinstance(result, tuple) else [result]
    return np.concatenate([x.reshape(len(x), np.prod(x.shape[1:], dtype=int)) for x in outputs], 1)


@pytest.fixture(scope="module")
def real_time(tmp_path_factory):
    return compiled(
        Path(__file__).with_name("real_time.c"), tmp_path_factory.mktemp("c") / "real_time", "-ldl"
    )


@pytest.mark.parametrize("name", NAMES)
def test_each_chunk_has_pythons_bits(both, name):
    model, streamer = both(samples.streamer(name))
    assert (model.info.kind, model.info.stream.delay) == (lib.BIGRU_STREAMER, streamer.delay)
    ours, theirs = model.open(), streamer.open()
    for cuts in ([1, 2, 2, 3, 30], [*range(1, 61)]):
        for chunk in np.split(signal(name, 61), cuts):
            found = ours.feed(chunk)
            assert np.array_equal(found, as_frames(theirs.feed(chunk)))
            most = len(found) + lib.bigru_stream_frames_out(ours.handle, 0, True)
            assert most <= lib.bigru_stream_capacity(model.handle, len(chunk))
        assert np.array_equal(ours.flush(), as_frames(theirs.flush()))


@pytest.mark.parametrize(("name", "precision"), [*((x, "float32") for x in NAMES), ("denoiser", "int8")])
def test_feeding_allocates_nothing_and_takes_no_lock(tmp_path, real_time, name, precision):
    samples.streamer(name).save(path := tmp_path / "model.bigru")
    bigru_rt.load(path, precision=precision).save(path)
    opening, feeding = map(int, subprocess.check_output([real_time, path]).split())
    assert opening > 0 and feeding == 0


def test_a_guard_that_silence_fails_leaves_nothing_to_allocate(tmp_path, real_time):
    layer = lively(torch.nn.Linear, 6, 6)

    def run(x):
        if (x[..., 0] == 0).any():
            raise ValueError("no signal")
        return layer(x)

    bigru_rt.compile_stream(run, example=(torch.randn(1, 9, 6),)).save(path := tmp_path / "model.bigru")
    assert subprocess.check_output([real_time, path]).split()[1] == b"0"


@pytest.mark.parametrize("threads", [1, 2])
def test_many_streams_in_one_call(both, threads):
    model, _ = both(samples.streamer("separator"), threads=threads)
    signals = [signal("separator", 30 + k % 9, k) for k in range(150)]
    streams = [model.open() for _ in signals]
    first, _ = model.feed(streams, [x[: k % 13] for k, x in enumerate(signals)])
    rest, _ = model.feed(streams, [x[k % 13 :] for k, x in enumerate(signals)], flush=True)
    for whole, stream, *pieces in zip(signals, streams, first, rest):
        assert np.array_equal(np.concatenate(pieces), np.concatenate([stream.feed(whole), stream.flush()]))


def test_several_inputs_lie_side_by_side_and_a_summary_apart(both):
    gru, embed = lively(torch.nn.GRU, 3, 4, 1, True, True), lively(torch.nn.Embedding, 9, 3)

    def run(frames, ids):
        states = gru(frames + embed(ids))[0]
        return {"mean": states.mean(1), "states": states, "peak": states.amax(-1)}

    frames, ids = torch.randn(1, 7, 3), torch.randint(9, (1, 7))
    model, streamer = both(bigru_rt.compile_stream(run, example=(frames, ids), strict=True))
    info, wanted = model.info.stream, streamer.open().feed(frames[0], ids[0])
    assert [(x.offset, x.width) for x in info.inputs[0:2]] == [(0, 3), (3, 1)]
    given = torch.cat([frames, ids[..., None]], -1)[0].numpy()
    (output,), (summary,) = model.feed([model.open()], [given])
    for k, (key, value) in enumerate(wanted.items()):
        assert ffi.string(model.info.output_names[k]).decode() == f"output[{key!r}]"
        field = info.outputs[k]
        found = (summary if field.in_summary else output)[..., field.offset : field.offset + field.width]
        assert np.array_equal(found.ravel(), value.ravel())
    with pytest.raises(Failure, match=r"chunk 1: index 9 is outside \[0, 9\)"):
        model.feed([model.open(), model.open()], [given, np.full_like(given, 9)])


def test_streams_fork_reset_and_go_to_and_from_python(both, tmp_path):
    model, streamer = both(samples.streamer("separator"))
    whole, stream, path = signal("separator", 60), model.open(), tmp_path / "stream"
    wanted = stream.fork().feed(whole)
    pieces = [stream.feed(whole[:21])]
    path.write_bytes(stream.fork().save())
    theirs = streamer.restore(path)
    pieces.append(as_frames(theirs.feed(whole[21:39])))
    theirs.save(path)
    stream.restore(path.read_bytes())
    assert np.array_equal(np.concatenate([*pieces, stream.feed(whole[39:])]), wanted)
    lib.bigru_stream_reset(stream.handle)
    assert np.array_equal(stream.feed(whole), wanted)


def test_a_failure_leaves_every_stream_as_it_was(both):
    (other, _), (model, _) = both(samples.streamer("separator")), both(samples.streamer("denoiser"))
    stream, chunk = model.open(), signal("denoiser", 5)
    stream.feed(chunk)
    before, room, size = stream.save(), stream.room(5), ffi.new("size_t*")

    def feed(*arguments):
        check(lib.bigru_stream_feed(stream.handle, *arguments, size))

    for fails, message in [
        (lambda: stream.feed(chunk * np.inf), "chunk 0 holds NaN or infinity"),
        (lambda: model.feed([stream, model.open()], [chunk, chunk * np.nan]), "chunk 1 holds NaN"),
        (lambda: model.feed([stream, stream], [chunk, chunk]), "listed twice"),
        (lambda: model.feed([stream, other.open()], [chunk, chunk]), "another model"),
        (lambda: feed(floats(chunk), 5, floats(room), 4), "room for too few frames"),
        (lambda: feed(floats(chunk), 5, floats(chunk), 5), "overlaps"),
        (lambda: feed(floats(chunk), 2**63, floats(room), 2**63), "too many frames"),
        (lambda: feed(floats(chunk), 5, ffi.NULL, 5), "output is NULL"),
        (lambda: stream.restore(other.open().save()), "another model"),
        (lambda: stream.restore(before[:-1]), "BAD_FILE: the saved stream is truncated"),
        (lambda: check(lib.bigru_stream_save(stream.handle, floats(room), 9, size)), r"takes \d+ bytes"),
        (lambda: model.forward([]), "the model is a streamer"),
    ]:
        with pytest.raises(Failure, match=message):
            fails()
    assert stream.save() == before and size[0] == 0


def test_a_stream_outlives_its_model(both):
    model, streamer = both(samples.streamer("denoiser"))
    stream, chunk = model.open(), signal("denoiser", 5)
    del model
    gc.collect()
    assert np.array_equal(stream.feed(chunk), streamer.open().feed(chunk))


def test_the_example(tmp_path):
    streamer, given = samples.streamer("transposed"), signal("transposed", 40)
    streamer.save(path := tmp_path / "model.bigru")
    program, stream = compiled(EXAMPLES / "live_stream.c", tmp_path / "live_stream"), streamer.open()
    wanted = stream.feed(given).tobytes() + stream.flush().tobytes()
    assert subprocess.check_output([program, path], input=given.tobytes()) == wanted
