"""Sizes and tokens that pass through Python are followed, or else guarded."""

import json
import logging
import math
import string
from fractions import Fraction
from math import sqrt

import numpy as np
import pytest
import torch
from capture.reference import assert_close, lively, scores_alone
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import bigru_rt

C, V = 4, 300
CPU = {"device": "cpu", "threads": 1}
torch.manual_seed(0)
TABLE, GRU = torch.randn(256, C), lively(nn.GRU(C, C, batch_first=True))


def signal(length):
    return torch.randn(1, length, C, generator=torch.Generator().manual_seed(length))


def positives(x):
    return (x[..., 0] > 0).sum(1) + (x[..., 0] > 0).logical_not().all(1)


def sorted_by_numpy(x):
    lengths = positives(x).cpu().numpy()
    order = np.argsort(-lengths)
    packed = pack_padded_sequence(x[torch.from_numpy(order)], np.sort(lengths)[::-1].copy(), True)
    return pad_packed_sequence(GRU(packed)[0], True)[0]


def logged(x):
    logging.getLogger(__name__).debug(f"{x.shape} at {x.size(1):4d}")
    return x * isinstance(x.size(1), int) * (type(x.size(1)) is int)


def viewed_if_possible(x):
    try:
        return x.transpose(1, 2).view(1, -1)
    except RuntimeError:
        return x.transpose(1, 2).reshape(1, -1)


def looked_up_in_lists(x):
    key, first = x[0, -1].argmax().item(), x[0, 0].argmax().item()
    steps = [[7, first, -3, 20], [0, 1, 4, 9]]
    picked, behind = steps[0][key], key - 4
    return x * picked + steps[1][behind] + sum(steps[0]) * 100  # the list itself must stay as it was


FOLLOWED = {
    "index into a list": looked_up_in_lists,
    "caught error of layout": viewed_if_possible,
    "round": lambda x: x[:, :: max(1, round(x.size(1) / 200))].mean(1),
    "float product": lambda x: x[:, : math.ceil(x.size(1) * 0.6)],
    "int of a product": lambda x: x[:, int(x.size(1) * 0.7) :],
    "logarithm": lambda x: x * max(1.0, math.log(x.size(1), 512)) / sqrt(len(x[0])),
    "float remainder": lambda x: x + x.size(1) % 0.3 + x.size(1) // 0.1,
    "min of an int": lambda x: x[:, : min(int(positives(x).max()), 200)],
    "map": lambda x: x[:, : max(map(int, positives(x)))],
    "numpy positions": lambda x: x + TABLE[torch.from_numpy(np.arange(x.size(1)) % 256)],
    "numpy mask": lambda x: torch.from_numpy(np.triu(np.ones((len(x[0]),) * 2), k=1).astype("float32")) @ x,
    "numpy integer": lambda x: x.repeat(1, 4, 1).view(1, np.prod([2, 2]) * x.size(1), C),
    "numpy product": lambda x: x.view(1, int(np.prod(x.shape[1:]))),
    "range as data": lambda x: x[:, torch.LongTensor(range(x.size(1) - 1, -1, -1))],
    "repeated list": lambda x: x * torch.tensor([[2.0]] * x.size(1)),
    "float from a tensor": lambda x: x * math.cos(x[0, 0, 0].item()) + float(x[0, -1, 1]),
    "squeeze": lambda x: x.squeeze() + x,
    "old type names": lambda x: x.type(torch.FloatTensor) * isinstance(x, torch.FloatTensor),
    "sorted by numpy": sorted_by_numpy,
    "set": lambda x: x * (1 + (x.size(1) in {90, 601})),
    "logged": logged,
}


@pytest.mark.parametrize("name", FOLLOWED)
def test_a_saved_model_follows_its_sizes(name, tmp_path):
    model = FOLLOWED[name]
    bigru_rt.compile_forward(model, example=signal(12), strict=True, **CPU).save(tmp_path / "model.bigru")
    loaded = bigru_rt.load(tmp_path / "model.bigru", **CPU)
    for x in map(signal, (1, 10, 25, 90, 601, 1100)):
        assert_close(loaded(x), model(x))


def far_position(x):
    try:
        return x[:, 256]
    except IndexError:
        return x[:, -1]


GUARDED = {
    "caught error": far_position,
    "fraction": lambda x: x * math.ceil(Fraction(x.size(1), 200)),
    "code that takes only a real int": lambda x: x * max(len(json.dumps(x.size(1))), 2),
    "bytes": lambda x: x * max(x.nbytes, 4000),
    "count of distinct values": lambda x: x * max(len((x * 99).round().unique()), 300),
    "shape of distinct values": lambda x: x * torch.ones_like((x * 99).round().unique()).sum().clamp(min=300),
    "list": lambda x: x * ([1] * 200 + [2] * 200)[x.size(1)],
    "dict": lambda x: x * {300: 2}.get(x.size(1), 1),
    "text": lambda x: x * max(len(f"{x.size(1)}!"), 3),
    "numel": lambda x: x * max(x.shape.numel(), 1000),
    "len of a library's": lambda x: x * max(x[0].__len__(), 200),
    "numpy": lambda x: x * np.clip(x.size(1), 200, 400),
    "chunks": lambda x: sum(x[:, start : start + 256].mean(1) for start in range(0, x.size(1), 256)),
}


@pytest.mark.parametrize("name", GUARDED)
def test_what_is_not_followed_is_guarded_and_its_line_is_named(name):
    model, x = GUARDED[name], signal(300)
    with pytest.warns(bigru_rt.FallbackWarning, match=r"at test_python.py:\d+"):
        assert_close(bigru_rt.compile_forward(model, example=signal(12), **CPU)(x), model(x))


@pytest.mark.filterwarnings("ignore::bigru_rt.FallbackWarning")
def test_a_list_that_a_branch_chooses_is_not_taken_for_the_other():
    def model(x):
        key, low, high = x[0, -1].argmax().item(), [1, 2, 3, 4], [1, 20, 30, 40]
        return x * (low if C else high)[key]

    example = signal(12).index_fill(2, torch.tensor(0), 9.0)
    forward = bigru_rt.compile_forward(model, example=example, **CPU)
    for x in map(signal, range(1, 9)):
        assert_close(forward(x), model(x))


def test_compiled_code_is_not_taken_for_a_constant():
    def hidden(x):
        with torch._C.DisableTorchFunction():
            return x.clamp(min=50)

    x = signal(12) * 100
    with pytest.warns(bigru_rt.FallbackWarning, match="compiled code at test_python.py"):
        forward = bigru_rt.compile_forward(lambda x: hidden(x.sum(1)), example=signal(12), **CPU)
    assert_close(forward(x), hidden(x.sum(1)))


@pytest.mark.parametrize("norm", [None, nn.LayerNorm(C)])
def test_a_transformer_encoder_zeroes_its_padding(norm):
    encoder = lively(nn.TransformerEncoder(nn.TransformerEncoderLayer(C, 2, 8, batch_first=True), 1, norm))

    def model(x, padding):
        return encoder(x, src_key_padding_mask=padding)

    x, places = signal(10), torch.arange(10)[None]
    forward = bigru_rt.compile_forward(model, example=(x, places < 0), strict=True, **CPU)
    for padding in (places > 5, places < 3):
        with torch.no_grad():
            assert_close(forward(x, padding), model(x, padding))


INTEGERS = {
    "large constant": lambda i: i + 100_000_001,
    "sum": lambda i: (i * 100).repeat(1, 999).sum(1),
    "parts that cancel": lambda i: torch.cat([i * 4000, -i * 4000], 1).repeat_interleave(9, 1).sum(1),
    "wrapping": lambda i: (i.byte() + 100) * 3 - i.char(),
    "fill": lambda i: i.masked_fill(i > 99, 2.5).float(),
    "dtype of a sum": lambda i: (i / 2).sum(1, dtype=torch.long),
    "host call": lambda i: (i << 13 | 1) % 7,
    "bfloat16": lambda i: i.bfloat16().float() + (i * 17).half(),
    "float64": lambda i: (i.double() * 0.7).long(),
}


@pytest.mark.filterwarnings("ignore::bigru_rt.FallbackWarning")
@pytest.mark.parametrize("name", INTEGERS)
def test_integers_are_exact(name):
    forward = bigru_rt.compile_forward(INTEGERS[name], example=torch.tensor([[1, 2, 3]]), **CPU)
    for i in torch.tensor([[[90, 171, 257]], [[3001, 2999, 4001]], [[-5, 0, 170]]]):
        assert torch.equal(forward(i), INTEGERS[name](i))


LARGE_SIZES = {
    "from the start": lambda x: torch.tensor([x.size(1) + 10**8]),
    "multiple": lambda x: torch.tensor([x.size(1) * 10**6 + 1]),
    "power": lambda x: torch.tensor([x.size(1) ** 4 + 1]),
    "operand": lambda x: x[:, 0, 0].long() * 0 + (x.size(1) * 10**6 + 1),
    "rounded float": lambda x: torch.tensor([int(x.size(1) * 1000000.5)]),
}


@pytest.mark.filterwarnings("ignore::bigru_rt.FallbackWarning")
@pytest.mark.parametrize("name", LARGE_SIZES)
def test_a_large_size_is_exact_in_a_tensor_of_integers(name):
    forward = bigru_rt.compile_forward(LARGE_SIZES[name], example=signal(12), **CPU)
    for x in map(signal, (1, 12, 27, 603)):
        assert torch.equal(forward(x), LARGE_SIZES[name](x))


def test_a_division_by_zero_raises():
    forward = bigru_rt.compile_forward(lambda i: 100 // i, example=torch.tensor([[1, 2, 3]]), **CPU)
    with pytest.raises(ValueError, match="ZeroDivisionError"):
        forward(torch.tensor([[1, 0]]))


class Speaker(nn.Module):
    def __init__(self, forgets):
        super().__init__()
        self.embed, self.cell, self.out = nn.Embedding(V, C), nn.GRUCell(C, C), nn.Linear(C, V)
        self.words = [f"word{k}" + "." * (k == 150) for k in range(V)]
        self.letters, self.by_text = string.ascii_letters * 6, {str(k): w for k, w in enumerate(self.words)}
        self.forgets = forgets

    def start(self):
        return torch.zeros(1, C)

    def step(self, token, hidden):
        hidden = self.cell(self.embed(token), hidden * (not self.forgets(self, token)))
        return self.out(hidden), hidden


@pytest.mark.parametrize(
    "forgets",
    [
        lambda self, token: int(token) == 150,
        lambda self, token: token.item() in {150, 151},
        lambda self, token: self.words[token] == "word150.",
        lambda self, token: self.words[token.item()].upper().endswith("."),
        lambda self, token: self.by_text[str(token.item())] in {"word150.", "!"},
        lambda self, token: self.letters[token.item()] == self.letters[150],
        lambda self, token: chr(token.item()) == chr(150),
    ],
)
def test_a_test_on_a_token_or_its_word_is_guarded(forgets):
    model = lively(Speaker(forgets))
    runtime = bigru_rt.compile(model.start, model.step, example=(), bos_id=1, strict=True, **CPU)
    usual, rare = torch.tensor([1, 140, 160]), torch.tensor([1, 140, 150, 160])
    state = runtime.prefill()
    assert_close(
        torch.cat([torch.as_tensor(state.step(t[None])) for t in usual]), scores_alone(model, (), usual)
    )
    state = bigru_rt.compile(model.start, model.step, example=(), bos_id=1, **CPU).prefill()
    with pytest.warns(bigru_rt.FallbackWarning, match="test_python.py"):
        scores = torch.cat([torch.as_tensor(state.step(t[None])) for t in rare])
    assert_close(scores, scores_alone(model, (), rare))
