"""The life of streams: what they take and give, and what they do with bad chunks."""

import copy
import gc
import pickle
import signal
import subprocess
import sys
import tracemalloc
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from capture.reference import assert_close
from streams.models import CASES, C, Denoiser, H, Net, gru, made, plain
from torch import nn

import bigru_rt

MODEL = made(Denoiser)
SIGNALS = torch.randn(3, 30, C, generator=torch.Generator().manual_seed(0))
WANTED = MODEL(SIGNALS)


def compiled(model, example=SIGNALS, **options):
    return bigru_rt.compile_stream(model, example=example, strict=True, **{"threads": 1, **options})


@pytest.fixture(scope="module", params=["auto", "torch"])
def streamer(request):
    return compiled(MODEL, backend=request.param)


@pytest.mark.parametrize(
    "convert",
    [
        torch.clone,
        torch.Tensor.double,
        torch.Tensor.numpy,
        torch.Tensor.tolist,
        lambda x: x.clone().requires_grad_(),
        lambda x: np.asfortranarray(x.numpy()),
        lambda x: x.numpy().astype(">f4"),
    ],
)
def test_tensors_give_tensors_and_the_rest_arrays(streamer, convert):
    stream, chunks = streamer.open(), [convert(x) for x in SIGNALS[0].split([0, 1, 29])]
    results = [*map(stream.feed, chunks), stream.flush()]
    assert {type(x) for x in results} == {torch.Tensor if torch.is_tensor(chunks[0]) else np.ndarray}
    assert_close(np.concatenate(results), WANTED[0])


def test_stacked_chunks_give_an_array_and_a_list_gives_a_list(streamer):
    streams = [streamer.open() for _ in SIGNALS]
    assert_close(streamer.feed(streams, SIGNALS[:, :4].numpy()), WANTED[:, :4])
    assert_close(streamer.feed(tuple(streams), SIGNALS[:, 4:5]), WANTED[:, 4:5])
    for ends in ((6, 6, 6), (6, 30, 9)):
        begins = [stream.position for stream in streams]
        results = streamer.feed(streams, [x[a:b] for x, a, b in zip(SIGNALS, begins, ends)])
        assert type(results) is list
        for got, wanted, begin, end in zip(results, WANTED, begins, ends, strict=True):
            assert_close(got, wanted[begin:end])
    assert streamer.feed([], []) == streamer.flush([]) == []


def test_streams_in_different_phases_give_a_list():
    model = made(CASES["stride beyond the kernel"].make)
    streamer = compiled(model)
    streams = [streamer.open(), streamer.open()]
    streams[1].feed(SIGNALS[1, :1])
    first, second = streamer.feed(streams, torch.stack([SIGNALS[0, :4], SIGNALS[1, 1:5]]))
    assert_close(first, model(SIGNALS)[0, :1])
    assert_close(second, model(SIGNALS)[1, :2])


def test_a_stream_forks_resets_and_closes(streamer):
    with streamer.open() as stream:
        stream.feed(SIGNALS[0, :9])
        forks = [stream.fork(), copy.deepcopy(stream)]
        stream.feed(SIGNALS[1])
        stream.reset()
        assert_close(stream.feed(SIGNALS[2]), WANTED[2])
    for fork in forks:
        assert_close(fork.feed(SIGNALS[0, 9:]), WANTED[0, 9:])
    for call in (lambda: stream.feed(SIGNALS[0]), lambda: streamer.feed([stream], SIGNALS[:1]), stream.flush):
        with pytest.raises(ValueError, match="closed"):
            call()


def with_value(value):
    chunks = SIGNALS[:, 5:9].clone()
    chunks[2, 3, 1] = value
    return chunks


@pytest.mark.parametrize(
    ("chunks", "error", "message"),
    [
        (with_value(torch.nan), ValueError, "chunk 2 holds NaN"),
        ([*with_value(-torch.inf).numpy()], ValueError, "chunk 2 holds NaN or a value that is infinite"),
        (SIGNALS.double() * 1e300, ValueError, "infinite in float32"),
        (SIGNALS[:2], ValueError, "3 streams, but frames has 2 chunks"),
        (SIGNALS[..., 1:], ValueError, r"shape \[streams, time, 6\], not \[3, 30, 5\]"),
        ([SIGNALS[0], SIGNALS[1], SIGNALS[2, 0]], ValueError, r"shape \[time, 6\], not \[6\]"),
        (SIGNALS.long(), ValueError, "dtype float32"),
        (None, TypeError, "not NoneType"),
    ],
)
def test_a_bad_chunk_leaves_every_stream_as_it_was(streamer, chunks, error, message):
    streams = [streamer.open() for _ in SIGNALS]
    streamer.feed(streams, SIGNALS[:, :5])
    with pytest.raises(error, match=message):
        streamer.feed(streams, chunks)
    assert_close(streamer.feed(streams, SIGNALS[:, 5:]), WANTED[:, 5:])


def test_only_distinct_streams_of_this_streamer_go_together(streamer):
    stream, chunks = streamer.open(), SIGNALS[:2].numpy()
    with pytest.raises(ValueError, match="listed twice"):
        streamer.feed([stream, stream], chunks)
    with pytest.raises(ValueError, match="stream 1 is of another streamer"):
        streamer.feed([stream, pickle.loads(pickle.dumps(streamer)).open()], chunks)
    with pytest.raises(TypeError, match="not a Stream"):
        streamer.feed([stream, None], chunks)
    with pytest.raises(TypeError, match="list of streams"):
        streamer.feed(stream, chunks)
    assert_close(stream.feed(chunks[0]), WANTED[0])


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_fault_in_the_midst_of_a_call_undoes_the_call(backend):
    model = made(lambda: Net(lambda net, x: net.gru(net.embed(x))[0], embed=nn.Embedding(9, C), gru=gru()))
    ids = torch.randint(9, (200, 8))
    streamer, bad = compiled(model, ids, backend=backend, threads=2), ids[:, 3:].clone()
    streams, bad[199, 3] = [streamer.open() for _ in ids], 9
    streamer.feed(streams, ids[:, :3])
    with pytest.raises(ValueError, match=r"chunk 199: index 9 is outside \[0, 9\)"):
        streamer.feed(streams, bad)
    assert_close(streamer.feed(streams, ids[:, 3:]), model(ids)[:, 3:])


def test_several_inputs_and_outputs_keep_their_nest_layout_and_dtype():
    def conditioned(net, x, speaker, is_voiced):
        y, last = net.gru(x * is_voiced[..., None], speaker[None])
        return {"bands": y.transpose(1, 2), "best": y.argmax(2), "last": last, "mean": y.mean(1), "name": "x"}

    model = made(lambda: Net(conditioned, gru=gru()))
    inputs = SIGNALS, torch.randn(3, H), SIGNALS[..., 0] > 0
    streamer = compiled(model, inputs)
    streams = [streamer.open() for _ in SIGNALS]
    for begin, end in ((0, 1), (1, 12), (12, 30)):
        got = streamer.feed(streams, inputs[0][:, begin:end], inputs[1], inputs[2][:, begin:end])
        wanted = model(inputs[0][:, :end], inputs[1], inputs[2][:, :end])
        assert_close(got["bands"], wanted["bands"][..., begin:])
        assert got["best"].dtype == torch.int64 and got["best"].equal(wanted["best"][:, begin:])
        assert_close(got["last"], wanted["last"].transpose(0, 1))
        assert_close(got["mean"], wanted["mean"])
    assert streams[0].flush()["name"] == "x"
    with pytest.raises(ValueError, match="one length, not 2 and 3"):
        streams[0].feed(inputs[0][0, :2], inputs[1][0], inputs[2][0, :3])
    with pytest.raises(TypeError, match="takes 3 input"):
        streams[0].feed(inputs[0][0])


def test_a_first_state_may_have_the_examples_rows():
    model, state = made(lambda: nn.LSTM(C, H, 3, batch_first=True)), (torch.ones(3, 3, H),) * 2
    assert_close(compiled(model, state=state).open().feed(SIGNALS[1]), model(SIGNALS, state)[0][1])
    with pytest.raises(TypeError, match=r"must return \(output, state\), but it returned Tensor"):
        compiled(lambda x, state: x, state=None)


def test_the_model_is_left_as_it_was():
    model = made(CASES["state on self"].make).train()
    compiled(model).open().feed(SIGNALS[0])
    assert (model.h, model.seen, model.training, int(model.norm.num_batches_tracked)) == (None, 0, True, 0)


def test_open_streams_keep_the_old_weights(tmp_path):
    model = copy.deepcopy(MODEL)
    streamer = compiled(model)
    old = streamer.open()
    old.save(tmp_path / "stream")
    model.out.bias += 1
    streamer.refresh()
    assert_close(old.feed(SIGNALS[0]), WANTED[0])
    assert_close(streamer.open().feed(SIGNALS[0]), model(SIGNALS)[0])
    with pytest.raises(ValueError, match="another model, or of other weights"):
        streamer.restore(tmp_path / "stream")


def test_a_table_of_positions_ends_with_an_error():
    stream = compiled(made(CASES["table of positions"].make)).open()
    stream.feed(torch.zeros(199, C))
    with pytest.raises(bigru_rt.StrictError, match="more than 200 frames"):
        stream.feed(torch.zeros(2, C))
    assert len(stream.feed(torch.zeros(1, C))) == 1


def test_a_signal_too_short_for_its_padding_cannot_be_flushed():
    stream = compiled(made(CASES["reflected ends"].make)).open()
    stream.feed(SIGNALS[0, :2])
    with pytest.raises(bigru_rt.StrictError, match="ends before it has 3 frames"):
        stream.flush()


def test_an_old_stream_is_as_exact_and_as_small_as_a_new_one():
    stream = compiled(lambda x: x.cumsum(1) / torch.arange(1, x.size(1) + 1), SIGNALS[..., 0]).open()
    chunk = np.full(20_000, 0.1, np.float32)
    stream.feed(chunk)
    tracemalloc.start()
    means = [stream.feed(chunk)[-1] for _ in range(25)]
    gc.collect()
    kept = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert kept < chunk.nbytes
    np.testing.assert_allclose(means, 0.1, rtol=3e-7)


def test_an_interpolation_stays_exact_beyond_the_positions_that_float32_holds():
    streamer = compiled(made(CASES["interpolated"].make))
    young = streamer.open()
    young.feed(SIGNALS[0])
    old = young.fork()
    old._state.restore(2**33, young._state.save()[1])
    assert old.feed(SIGNALS[1]).equal(young.feed(SIGNALS[1])) and old.flush().equal(young.flush())


@pytest.mark.parametrize("name", ["denoiser", "explicit state", "spectral U-net", "separator"])
@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_a_long_chunk_and_threads_give_the_same_bits(name, precision):
    case = CASES[name]
    options = {"precision": precision, **({"state": None} if case.state else {})}
    frames = torch.randn(1, 3000, *case.frame)
    one, two = (
        compiled(made(case.make), frames[:, : case.example], threads=n, **options).open() for n in (1, 2)
    )
    short = torch.cat([one.feed(chunk) for chunk in frames[0].split(7)])
    assert torch.cat([two.feed(chunk) for chunk in frames[0].split([2990, 10])]).equal(short)
    # If a kernel's order of addition changes, long chunks stay right but go step by step.
    assert two._engine._feed.__self__._gives_the_same_bits


@pytest.mark.parametrize("count", [1, 20])
def test_an_interrupted_call_leaves_the_streams_as_they_were(count):
    def interrupt(*_):
        raise KeyboardInterrupt

    model = made(lambda: Net(lambda net, x: net.gru(x)[0][..., :1], gru=gru(C, 256)))
    streamer, long = compiled(model), np.ones((count, 100_000 // count, C), "f")
    streams = [streamer.open() for _ in range(count)]
    streamer.feed(streams, SIGNALS[[0] * count, :9])
    before = signal.signal(signal.SIGVTALRM, interrupt)
    try:
        with pytest.raises(KeyboardInterrupt):
            signal.setitimer(signal.ITIMER_VIRTUAL, 0.05)
            streamer.feed(streams, long)
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, before)
    assert_close(streams[-1].feed(SIGNALS[0, 9:]), model(SIGNALS)[0, 9:])


def test_threads_that_share_out_many_streams_give_the_same_bits():
    chunks = [torch.randn(k % 4, C) for k in range(301)]
    results = []
    for threads in (1, 3):
        streamer = compiled(MODEL, threads=threads)
        streams = [streamer.open() for _ in chunks]
        results.append(torch.cat([y for _ in range(3) for y in streamer.feed(streams, chunks)]))
    assert results[0].equal(results[1])


def test_threads_feed_their_own_streams_at_once(streamer):
    def listen(frames):
        stream = streamer.open()
        return torch.cat([stream.feed(chunk) for chunk in frames.split(2)])

    with ThreadPoolExecutor(4) as pool:
        for k, got in enumerate(pool.map(listen, [*SIGNALS] * 4)):
            assert_close(got, WANTED[k % 3])


def test_a_state_that_decays_in_silence_becomes_zero_and_not_denormal():
    layer = nn.RNN(1, 1, nonlinearity="relu", bias=False, batch_first=True)
    for weight in layer.parameters():
        nn.init.constant_(weight, 0.5)
    stream = compiled(layer, torch.ones(1, 9, 1), state=None).open()
    stream.feed(np.ones((1, 1), "f"))
    fading = np.concatenate([stream.feed(np.zeros((1, 1), "f")) for _ in range(200)])
    assert fading[-1] == 0 and fading[fading > 0].min() >= np.finfo("f").tiny


def test_a_saved_streamer_runs_without_torch(tmp_path):
    compiled(MODEL).save(tmp_path / "model")
    np.save(tmp_path / "signal.npy", SIGNALS[0])
    program = """
import sys
sys.modules["torch"] = None
import numpy as np, bigru_rt
streamer, signal = bigru_rt.load("model"), np.load("signal.npy")
stream = streamer.open()
head = stream.feed(signal[:7])
stream.save("stream")
np.save("result.npy", np.concatenate([head, streamer.restore("stream").feed(signal[7:])]))
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert_close(np.load(tmp_path / "result.npy"), WANTED[0])


def test_warming_up_changes_no_result(streamer):
    streamer.warm_up([SIGNALS[0], SIGNALS[1, :4]])
    assert_close(streamer.open().feed(SIGNALS[0]), WANTED[0])


def test_explain_names_the_work_and_the_delay():
    text = compiled(made(CASES["look-ahead"].make)).explain()
    assert "fused GRU step" in text and "Delay: 2 frame(s)" in text


def test_chunked_takes_causal_convolutions_but_no_look_ahead():
    chunks = bigru_rt.compile_forward(MODEL, example=SIGNALS, device="cpu").chunked()
    assert_close(torch.cat([chunks.feed(piece) for piece in SIGNALS.split([1, 9, 20], 1)], 1), WANTED)
    ahead = bigru_rt.compile_forward(
        made(plain(lambda y: y[:, 1:] - y[:, :-1])), example=SIGNALS, device="cpu"
    )
    assert ahead.chunked().feed(SIGNALS).shape == (3, 29, H)
    with pytest.raises(ValueError, match=r"looks 2 position.* ahead"):
        bigru_rt.compile_forward(made(CASES["look-ahead"].make), example=SIGNALS, device="cpu").chunked()
