"""An optimized function takes the same calls, raises the same errors, and says how it runs."""

import collections
import concurrent.futures
import functools
import inspect
import warnings

import numpy as np
import pytest
import torch
from optimize import callers
from optimize.callers import BOS, PAD, Seq2Seq, padded, ready
from optimize.comparing import assert_same, pytorch_products
from torch import nn

import bigru_rt
from bigru_rt._optimize import race


@pytest.fixture(autouse=True)
def quiet(without_the_clock):
    torch.manual_seed(0)
    with warnings.catch_warnings(), torch.no_grad():
        warnings.simplefilter("error", bigru_rt.FallbackWarning)
        yield


class Translator(Seq2Seq):
    def generate(self, source, max_len=10, *, sharpness=1.0, masked=True):
        """Greedy tokens."""
        memory, hidden = self.encode(source)
        token, tokens = torch.full((len(source),), BOS), []
        for _ in range(max_len):
            logits, hidden, _ = self.step(token, hidden * sharpness, memory, (source != PAD) | (not masked))
            tokens.append(token := logits.argmax(-1))
        return torch.stack(tokens, 1)


def plans(fast):
    return fast.explain().count("A plan for")


def test_it_keeps_the_name_the_docstring_and_the_signature():
    model = ready(Translator())
    original, source = model.generate, padded(5, 3)
    model.generate = bigru_rt.optimize(model.generate)
    assert (model.generate.__name__, model.generate.__doc__) == ("generate", "Greedy tokens.")
    assert inspect.signature(model.generate) == inspect.signature(original)
    assert_same(model.generate(source), original(source))
    assert_same(bigru_rt.optimize(model.generate)(source), original(source))


def test_numbers_change_without_a_new_plan_and_flags_with_one():
    generate = ready(Translator()).generate
    fast = bigru_rt.optimize(generate)
    for call in (
        lambda f: f(padded(5, 3), sharpness=1.0),
        lambda f: f(padded(2, 9, 4), 1, sharpness=0.5),
        lambda f: f(max_len=60, source=padded(7, 7), sharpness=0.9),
    ):
        with torch.random.fork_rng():
            got = call(fast)
        assert_same(got, call(generate))
    assert plans(fast) == 1
    source = padded(9, 2, 4)
    assert_same(fast(source, masked=False), generate(source, masked=False))
    assert not torch.equal(fast(source, masked=False)[1:2], fast(source[1:2, :2], masked=False))


BAD_CALLS = [
    ((torch.tensor([[3, 99], [4, 5]]),), IndexError),
    ((torch.tensor([[3, -1], [4, 5]]),), IndexError),
    ((padded(4, 3), 0), RuntimeError),
    ((padded(4, 3), "5"), TypeError),
    ((), TypeError),
    ((torch.zeros(2, 3, dtype=torch.long),), RuntimeError),
    ((padded(4, 3).float(),), RuntimeError),
]


def test_bad_input_raises_the_functions_own_error():
    generate = ready(Translator()).generate
    fast, source = bigru_rt.optimize(generate), padded(5, 3)
    for args, error in BAD_CALLS * 2:
        with pytest.raises(error) as own:
            generate(*args)
        with pytest.raises(error) as raised:
            fast(*args)
        assert str(raised.value) == str(own.value)
        assert_same(fast(source), generate(source))


def test_a_cap_on_the_loops_counter_holds_beyond_the_recorded_turns():
    cell = ready(nn.GRUCell(3, 3))

    def roll(x, steps):
        for t in range(steps):
            if t >= 40:
                break
            x = cell(x, x) + 0.1 * t
        return x

    fast, x = bigru_rt.optimize(roll), torch.randn(2, 3)
    with warnings.catch_warnings(action="ignore"):
        for steps in (8, 20, 45, 300):
            assert_same(fast(x, steps), roll(x, steps))


def test_arguments_that_never_repeat_do_not_compile_without_end():
    gru = nn.GRU(4, 8)

    def encode(x, request_id):
        return gru(x)[1], request_id.upper()

    fast, x = bigru_rt.optimize(encode), torch.randn(5, 2, 4)
    with pytest.warns(bigru_rt.FallbackWarning, match="its arguments change"):
        for k in range(40):
            assert_same(fast(x, f"r{k}"), encode(x, f"r{k}"))
    assert plans(fast) == 1
    assert pytorch_products(lambda: fast(x, "last")) == 0


def test_a_batch_object_is_data():
    class Batch:
        def __init__(self, source):
            self.source, self.rows = source, len(source)

    model = ready(Seq2Seq())

    def encode(batch):
        return model.encode(batch.source)[1].view(batch.rows, 2, -1)

    fast = bigru_rt.optimize(encode, strict=True)
    for source in callers.sources() * 3:
        assert_same(fast(Batch(source)), encode(Batch(source)))


def test_strict_raises_with_the_line_to_change():
    function, calls = callers.lists_cut_at_their_ends()
    with pytest.raises(bigru_rt.StrictError, match=r"callers\.py:\d+"):
        bigru_rt.optimize(function, strict=True)(*calls[0][0])


def test_a_loop_between_python_statements_is_one_native_call():
    function, calls = callers.lists_cut_at_their_ends()
    fast = bigru_rt.optimize(function)
    with pytest.warns(bigru_rt.FallbackWarning):
        fast(*calls[0][0])
    assert "Part: the loop at callers.py" in fast.explain() and "Seq2Seq.step" not in fast.explain()


def test_a_function_without_source_still_has_parts():
    names = {"gru": nn.GRU(4, 8)}
    exec("def last(x):\n for _ in range(2):\n  y = gru(x)[1]\n return str(y.argmax().item())", names)
    fast, x = bigru_rt.optimize(names["last"]), torch.randn(5, 1, 4)
    with warnings.catch_warnings(action="ignore"):
        for x in torch.randn(30, 5, 1, 4):
            assert fast(x) == names["last"](x)
    assert pytorch_products(lambda: fast(x)) == 0


def test_a_generator_runs_its_parts_natively():
    model = ready(Seq2Seq())

    def stream(source):
        (memory, hidden), token = model.encode(source), torch.tensor([BOS])
        for _ in range(5):
            logits, hidden, _ = model.step(token, hidden, memory, source != PAD)
            yield (token := logits.argmax(-1)).item()

    fast, source = bigru_rt.optimize(stream), padded(6)
    with pytest.warns(bigru_rt.FallbackWarning, match="generator"):
        assert list(fast(source)) == list(stream(source))
    assert pytorch_products(lambda: list(fast(source))) == 0


def test_nests_come_back_whole_in_inference_mode():
    pair, gru = collections.namedtuple("pair", "output rows"), nn.GRU(4, 8)

    def encode(x, mask):
        y = gru(x)[0] * mask[..., None]
        return pair(y, x.size(1)), collections.OrderedDict(shape=y.shape, none=None, rate=0.1, x=[x])

    fast = bigru_rt.optimize(encode, strict=True)
    with torch.inference_mode():
        for length in (3, 8):
            x, mask = torch.randn(2, length, 4).transpose(0, 1), torch.rand(length, 2) > 0.5
            assert_same(fast(x, mask), encode(x, mask))


def test_reduced_precision_reports_its_error():
    layers = nn.Sequential(nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 4))
    layers[0].weight[:, 0] /= 1e4
    x = torch.randn(8, 64) * torch.tensor([1e4] + [1.0] * 63)
    fast = bigru_rt.optimize(layers, precision="int8")
    with pytest.warns(UserWarning, match="off by"):
        error = (fast(x) - layers(x)).norm() / layers(x).norm()
    assert f"Error at int8 on the example: {error:.2%}" in fast.explain()


def test_a_function_that_fails_only_on_a_copy_runs_as_it_is():
    gru = nn.GRU(4, 8)
    address = id(gru)

    def encode(x):
        assert id(gru) == address
        return gru(x)[1]

    fast, x = bigru_rt.optimize(encode), torch.randn(5, 2, 4)
    with pytest.warns(bigru_rt.FallbackWarning, match="private copy"):
        assert_same(fast(x), encode(x))
    assert "Level 3" in fast.explain()


def test_threads_call_it_at_once():
    generate = ready(Translator()).generate
    fast, sources = bigru_rt.optimize(generate), [padded(3 + k % 7, 2, 5) for k in range(60)]
    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        assert_same(list(pool.map(fast, sources)), [generate(source) for source in sources])
    assert plans(fast) == 1


def test_it_is_a_decorator_with_or_without_options():
    gru = nn.GRU(4, 8)

    @bigru_rt.optimize(strict=True, threads=1)
    @torch.inference_mode()
    def encode(x, /, *others, scale=2, **named):
        return gru(x + sum(others) + named["shift"])[1] * scale

    x = torch.randn(5, 2, 4)
    assert_same(encode(x, x, 1.0, shift=np.float32(0.5)), gru(2 * x + 1.5)[1] * 2)
    assert_same(bigru_rt.optimize(functools.partial(gru, hx=None))(x), gru(x))
    with pytest.raises(TypeError, match="fn must be"):
        bigru_rt.optimize("generate")


def test_a_users_decorator_sees_the_arguments_as_they_were_passed():
    gru = nn.GRU(4, 8)

    def last(x, sign=1):
        return gru(x)[1] * sign

    @functools.wraps(last)
    def decorated(*args, **kwargs):
        return last(*args, **kwargs) + len(kwargs)

    x = torch.randn(5, 2, 4)
    assert_same(bigru_rt.optimize(decorated)(x, sign=-1), decorated(x, sign=-1))


def test_the_runtime_of_a_loop_saves_and_serves(tmp_path):
    model, source = ready(Translator()), padded(6)
    fast = bigru_rt.optimize(model.generate)
    with pytest.raises(ValueError, match="call the function once"):
        _ = fast.runtime
    tokens = fast(source)
    fast.runtime.save(tmp_path / "model.bigru")
    assert_same(bigru_rt.load(tmp_path / "model.bigru").generate(source, max_new_tokens=10).tokens, tokens)


@pytest.mark.parametrize("gain", [0.5, 2])
def test_the_clock_keeps_the_faster_form(monkeypatch, gain):
    monkeypatch.undo()
    now, ran = [0.0], []
    monkeypatch.setattr(race.time, "perf_counter", lambda: now[0])

    def job(name, seconds):
        now[0] += seconds
        ran.append(name)

    contest = race.Race()
    for _ in range(20):
        if 5 not in contest.won and 5 not in contest.lost:
            contest.in_turns(5, now[0], lambda: job("ours", 1), lambda: job("theirs", gain))
    assert (5 in contest.won, contest.is_lost(5)) == (gain > 1, gain < 1)
    assert ran.count("theirs") == 3
