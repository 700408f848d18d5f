"""Scripted, traced, frozen and loaded modules, held to what TorchScript itself gives."""

import importlib.util
import io
import math
from pathlib import Path
from typing import Any, NamedTuple

import pytest
import torch
from capture.reference import assert_close, assert_same_decoder, compiled, lively
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import bigru_rt

pytestmark = [
    pytest.mark.filterwarnings("ignore:.*torch.jit.*:DeprecationWarning"),
    pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning"),
]
C, H = 6, 10
SILERO = importlib.util.find_spec("silero_vad")


def frames(rows, length):
    return (torch.randn(rows, length, C),)


def reloaded(module):
    file = io.BytesIO()
    torch.jit.save(module, file)
    file.seek(0)
    return torch.jit.load(file)


def assert_native(model, draw=frames, lengths=(4, 9, 33)):
    forward = bigru_rt.compile_forward(model, example=draw(2, 9), strict=True, device="cpu")
    for length in lengths:
        inputs = draw(3, length)
        torch.testing.assert_close(forward(*inputs), model(*inputs), atol=1e-4, rtol=1e-4)
    return forward


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(
            nn.Conv1d(C, H, 3, padding="same"), nn.BatchNorm1d(H), nn.ELU(), nn.MaxPool1d(2), nn.Dropout()
        )
        self.gru = nn.GRU(H, H, 2, batch_first=True, bidirectional=True)
        self.norm, self.embed = nn.LayerNorm(2 * H), nn.Embedding(2 * H, 4)

    def forward(self, x):
        y, hidden = self.gru(self.front(x.transpose(1, 2)).transpose(1, 2))
        y = self.norm(y[:, 1:] - 0.5 * y[:, :-1])
        halves = y.reshape(y.size(0), y.size(1) * 2, -1)
        return self.embed(y.argmax(-1)), halves.log_softmax(-1), hidden


FORMS = {
    "scripted": torch.jit.script,
    "traced": lambda model: torch.jit.trace(model, frames(2, 9)),
    "frozen": lambda model: torch.jit.freeze(torch.jit.script(model)),
    "loaded": lambda model: reloaded(torch.jit.script(model)),
    "traced and loaded": lambda model: reloaded(torch.jit.trace(model, frames(2, 9))),
    "method": lambda model: reloaded(torch.jit.script(model)).forward,
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_of_module_is_native(form):
    torch.manual_seed(0)
    assert_native(FORMS[form](lively(Tagger())))


def branches_on_constants(x: Tensor, gain: float = 2.0, bias: Tensor | None = None):
    if bias is not None:
        x = x + bias
    assert x.dim() == 3, "three axes are needed"
    return x * gain if x.dtype == torch.float32 else x


def containers(x: Tensor):
    parts: dict[str, list[Tensor]] = {"even": [], "odd": []}
    for k, column in enumerate(x.unbind(2)):
        parts["odd" if k % 2 else "even"].append(column * k)
    parts["even"].reverse()
    parts["odd"] += parts["even"][1:]
    return {name: torch.stack(columns, -1) for name, columns in parts.items()}


def loops(x: Tensor):
    turns = 0
    while True:
        x, turns = x.tanh() + turns, turns + 1
        if turns == 3:
            break
    for k in range(5, 0, -2):
        if k == 3:
            continue
        x = x * 0.5 + k
    return x


def arithmetic_on_sizes(x: Tensor):
    rows, length, width = x.shape
    half = (length + 1) // 2
    scaled = x[:, :half] / math.sqrt(width) + length % 3 + length / 4
    return scaled.reshape(rows, half * width), torch.arange(length).to(x)[None].expand(rows, -1)


def assignments(x: Tensor):
    y = torch.zeros([x.size(0), x.size(1) + 2, 6], dtype=x.dtype, device=x.device)
    y[:, 1:-1] = x
    y[:, 0, 2] = 7
    y[y < -1] = 0.5
    y[:, :, torch.tensor([0, 3])] = -y[:, :, torch.tensor([1, 2])]
    y *= 2
    return F.pad(y, (1, 2), mode="reflect").float().softmax(-1, torch.float32)


def without_gradients(x: Tensor):
    with torch.no_grad():
        return torch.add(x, x.flip(1), alpha=3)


def forked(x: Tensor):
    return torch.jit.wait(torch.jit.fork(loops, x)) + x


class Span:
    def __init__(self, start: int):
        self.start = start

    def of(self, x: Tensor):
        self.start += 1
        return x[:, :, self.start :]


def objects(x: Tensor):
    span = Span(1)
    return span.of(x), span.of(x)


@pytest.mark.parametrize(
    "function",
    [branches_on_constants, containers, loops, arithmetic_on_sizes, assignments, without_gradients, forked,
     objects],
)  # fmt: skip
def test_the_language(function):
    assert_native(torch.jit.script(function))


class Packed(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(C, H, batch_first=True, bidirectional=True)

    def forward(self, x, lengths):
        packed = pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
        return pad_packed_sequence(self.gru(packed)[0], batch_first=True, total_length=x.size(1))[0]


def test_packed_sequences():
    def draw(rows, length):
        return *frames(rows, length), torch.tensor([length, 2, length - 1][:rows])

    assert_native(torch.jit.script(lively(Packed())), draw)


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.layer = nn.TransformerEncoderLayer(C, 2, H, batch_first=True)
        self.attention = nn.MultiheadAttention(C, 2, batch_first=True)

    def forward(self, x):
        hidden = torch.arange(x.size(1)).expand(x.size(0), -1) == 1
        y = self.layer(x, src_key_padding_mask=hidden)
        return self.attention(y, y, y, key_padding_mask=hidden)


def test_fused_attention_layers():
    assert_native(torch.jit.script(lively(Attending())))


class Pair(NamedTuple):
    both: tuple[Tensor, Tensor]
    total: Tensor


def paired(x: Tensor, scale: float, axes: list[int]):
    return Pair((x, x * scale), x.sum(axes))


def test_eager_code_and_scripted_code_call_each_other():
    class Inner(nn.Module):
        @torch.jit.ignore
        def in_python(self, x):
            return x * self.gain

        def forward(self, x):
            return self.in_python(x) + 1

    class Outer(nn.Module):
        pair = staticmethod(torch.jit.script(paired))

        def forward(self, x):
            pair = self.pair(self.inner(x), self.inner.gain, axes=(1,))
            return pair.both[1] + pair.total[:, None]

    inner, model = Inner(), Outer()
    inner.gain = 3
    model.inner = torch.jit.script(inner)
    assert_native(model)


class Decoder(nn.Module):
    """Its state is on `self`."""

    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.out = nn.Embedding(20, C), nn.GRUCell(C, H), nn.Linear(H, 20)
        self.encoder, self.hidden = nn.GRU(C, H, batch_first=True), torch.zeros(1, H)

    @torch.jit.export
    def inputs(self, rows: int, length: int):
        return (torch.randn(rows, length, 6),)

    @torch.jit.export
    def start(self, x):
        self.hidden = self.encoder(x)[1][0]

    @torch.jit.export
    def step(self, token, state: None):
        self.hidden = self.cell(self.embed(token), self.hidden)
        return self.out(self.hidden), state


def test_a_decoder_from_exported_methods():
    torch.manual_seed(0)
    model = reloaded(torch.jit.script(lively(Decoder())))
    assert_same_decoder(compiled(model), model)


class Remembering(nn.Module):
    seen: list[Tensor]

    def __init__(self):
        super().__init__()
        self.calls, self.seen, self.last = 0, [], torch.zeros(1)
        self.register_buffer("total", torch.zeros(1))

    def forward(self, x):
        self.calls += 1
        self.seen.append(x)
        self.total += 1
        y = x * self.calls + len(self.seen) + self.total + self.last
        self.last = x.sum()
        return y


@pytest.mark.parametrize("replayed", [False, True])
def test_state_on_self_leaks_neither_between_rows_nor_between_calls(replayed):
    module = torch.jit.script(nn.Sequential(Remembering()))

    def model(x):
        return module(x) if x.sum() < 1000 else module(x) * 1

    with pytest.warns(UserWarning) as told:
        forward = bigru_rt.compile_forward(model, example=frames(1, 4), device="cpu")
        x = torch.randn(3, 4, C) + 100 * replayed
        for _ in range(2):
            assert_close(forward(x), x + 2)
    assert "keeps state in Remembering." in " ".join(str(warning.message) for warning in told)
    original = next(module.children())
    assert (original.calls, original.seen, original.total.item()) == (0, [], 0)


def test_later_training_changes_nothing_until_a_refresh():
    module = reloaded(torch.jit.script(nn.Sequential(nn.Linear(C, 3), nn.Dropout())))
    (x,) = frames(2, 3)
    forward = bigru_rt.compile_forward(module.forward, example=(x,), strict=True, device="cpu")
    assert module.training
    before = module.eval()(x).detach()
    dict(module.named_parameters())["0.bias"].data += 1
    assert_close(forward(x), before)
    forward.refresh()
    assert_close(forward(x), before + 1)


def refuses_long_rows(x: Tensor):
    if x.size(1) > 200:
        raise ValueError("too long a row")
    return x + 1


@pytest.mark.filterwarnings("ignore::bigru_rt.FallbackWarning")
def test_a_row_that_the_module_refuses_is_refused():
    forward = bigru_rt.compile_forward(torch.jit.script(refuses_long_rows), example=frames(1, 9))
    with pytest.raises(Exception, match="too long a row"):
        forward(*frames(1, 201))


def without_a_kernel(x: Tensor):
    return x.digamma() + 1


class Timer:
    def __init__(self):
        self.runs = 0

    def __enter__(self):
        return 0

    def __exit__(self, kind: Any, value: Any, traceback: Any):
        pass


def test_an_operation_without_a_kernel_is_named_with_its_line():
    function = torch.jit.script(without_a_kernel)
    line = without_a_kernel.__code__.co_firstlineno + 1
    with pytest.warns(
        bigru_rt.FallbackWarning, match=rf"digamma at test_torchscript.py:{line} \(TorchScript\)"
    ):
        forward = bigru_rt.compile_forward(function, example=frames(1, 9))
    (x,) = frames(2, 5)
    assert_close(forward(x), function(x))


def in_a_block(x: Tensor):
    with Timer():
        return x + 1


def test_a_node_that_cannot_be_followed_is_named_with_its_line():
    function = torch.jit.script(in_a_block)
    line = in_a_block.__code__.co_firstlineno + 1
    with pytest.warns(bigru_rt.FallbackWarning, match=rf"prim::Enter at test_torchscript.py:{line} \(TorchS"):
        forward = bigru_rt.compile_forward(function, example=frames(1, 9))
    (x,) = frames(2, 5)
    assert_close(forward(x), x + 1)


@pytest.mark.skipif(SILERO is None, reason="needs silero-vad's weights")
def test_the_silero_voice_detector_gives_its_own_probabilities(tmp_path):
    network = torch.jit.load(Path(SILERO.origin).parent / "data" / "silero_vad.jit")._model
    example = torch.randn(3, 576), torch.zeros(2, 3, 128)
    bigru_rt.compile_forward(network, example=example, strict=True, device="cpu").save(tmp_path / "vad.bigru")
    forward = bigru_rt.load(tmp_path / "vad.bigru", device="cpu")

    # A vowel (the harmonics of a gliding pitch, under three formants), noise, and silence.
    time = torch.arange(512 * 30 + 64) / 16000
    pitch, harmonics = 120 + 30 * torch.sin(6 * time), torch.arange(1, 30)[:, None]
    loudness = sum(1 / (1 + ((harmonics * pitch - formant) / 90) ** 2) for formant in (700, 1200, 2600))
    vowel = (loudness * torch.sin(2 * math.pi * harmonics * pitch.cumsum(0) / 16000)).sum(0) * 0.1
    audio = torch.stack([vowel, torch.randn(len(time)) * 0.01, torch.zeros(len(time))])

    state = expected_state = example[1]
    highest = torch.zeros(3, 1)
    for chunk in audio.unfold(1, 576, 512).unbind(1):
        probability, state = forward(chunk, state)
        with torch.no_grad():
            expected, expected_state = network(chunk, expected_state)
        torch.testing.assert_close(probability, expected, atol=1e-4, rtol=0)
        highest = highest.maximum(probability)
    assert_close(state, expected_state)
    assert highest[0] > 0.5 > highest[1:].max()
