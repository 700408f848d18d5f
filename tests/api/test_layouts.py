"""Inputs with their rows and their time on any axis."""

import asyncio
import json
import pickle

import numpy as np
import pytest
import torch
from capture.reference import assert_close, lively
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import bigru_rt

C, H, V = 5, 8, 20
STRICT = {"strict": True, "device": "cpu"}


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def same(got, expected):
    torch.testing.assert_close(got, expected, atol=1e-4, rtol=1e-4)


def reloaded(compiled, tmp_path):
    compiled.save(tmp_path / "model.bigru")
    return bigru_rt.load(tmp_path / "model.bigru", device="cpu")


def assert_native(model, draw, tmp_path, example=(2, 7)):
    forward = reloaded(bigru_rt.compile_forward(model, example=draw(*example), **STRICT), tmp_path)
    for rows, length in ((1, 4), (3, 3), (4, 21)):
        inputs = draw(rows, length)
        same(forward(*inputs), model(*inputs))
    return forward


@pytest.mark.parametrize("example", [(1, 1), (1, 7), (3, 1), (2, 2), (2, 7)])
@pytest.mark.parametrize("layers", [0, 1, 2])
@pytest.mark.parametrize("batch_first", [False, True])
def test_a_layer_in_each_of_pytorchs_layouts(batch_first, layers, example, tmp_path):
    """Without layers, there is no h0."""

    def draw(rows, length):
        x = torch.randn(rows, length, C) if batch_first else torch.randn(length, rows, C)
        return (x, torch.randn(layers, rows, H)) if layers else (x,)

    assert_native(lively(nn.GRU(C, H, layers or 1, batch_first=batch_first)), draw, tmp_path, example)


@pytest.mark.parametrize("example", [torch.zeros(7, 2, dtype=torch.long), torch.randint(V, (7, 2))])
def test_a_language_model_that_merges_time_and_rows(example, tmp_path):
    embed, lstm, out = lively(nn.ModuleList([nn.Embedding(V, C), nn.LSTM(C, H), nn.Linear(H, V)]))

    def model(ids):
        y = lstm(embed(ids))[0]
        return out(y).view(-1, V), y.flatten(), y.transpose(0, 1).flatten(0, 1), y[-1]

    forward = reloaded(bigru_rt.compile_forward(model, example=(example,), **STRICT), tmp_path)
    assert "ids int64 [length, rows]" in forward.explain()
    ids = torch.randint(V, (11, 3))
    same(forward(ids), model(ids))
    np.testing.assert_allclose(forward(ids.numpy())[0], model(ids)[0], atol=1e-4)
    assert forward(ids[:, :0])[3].shape == (0, H)


def test_time_major_ids_with_lengths(tmp_path):
    embed, gru = lively(nn.ModuleList([nn.Embedding(V, C), nn.GRU(C, H, bidirectional=True)]))

    def model(ids, lengths):
        y, hidden = gru(pack_padded_sequence(embed(ids), lengths, enforce_sorted=False))
        return pad_packed_sequence(y, total_length=len(ids))[0], hidden

    def draw(rows, length):
        return torch.randint(V, (length, rows)), torch.tensor([length, 2, 3, 1][:rows])

    assert_native(model, draw, tmp_path)


def test_a_list_holds_rows_in_any_layout():
    gru = lively(nn.GRU(C, H, 2))
    forward = bigru_rt.compile_forward(gru, example=(torch.randn(7, 3, C), torch.randn(2, 3, H)), **STRICT)
    rows, h0 = [torch.randn(4, C), torch.randn(9, C)], torch.randn(2, 2, H)
    for given in (h0, list(h0.unbind(1))):
        y, hidden = forward(rows, given)
        for k, row in enumerate(rows):
            same((y[k], hidden[:, k]), gru(row, h0[:, k]))


@pytest.mark.parametrize("example_rows", [1, 3])
def test_a_one_layer_h0_may_be_batch_first_and_the_results_follow(example_rows, tmp_path):
    gru = lively(nn.GRU(C, H, batch_first=True))
    example = torch.randn(example_rows, 5, C), torch.randn(example_rows, 1, H)
    forward = reloaded(bigru_rt.compile_forward(gru, example=example, **STRICT), tmp_path)
    x, h0 = torch.randn(4, 6, C), torch.randn(1, 4, H)
    y, hidden = gru(x, h0)
    with bigru_rt.Batcher(forward) as batcher:
        for run in (forward, lambda *inputs: batcher.submit(*inputs).result()):
            same(run(x, h0), (y, hidden))
            same(run(x, h0.transpose(0, 1)), (y, hidden.transpose(0, 1)))
            same(run(x, list(h0.transpose(0, 1))), (y, hidden.transpose(0, 1)))


def test_a_model_of_one_time_major_row():
    gru = lively(nn.GRU(C, H))

    def model(letters):
        return gru(letters, torch.zeros(1, 1, H))

    forward = bigru_rt.compile_forward(model, example=(torch.randn(6, 1, C),), **STRICT)
    x = torch.randn(9, 2, C)
    same(forward(x), gru(x))


@pytest.mark.parametrize("first", [lambda x: x[0], lambda x: x.view(x.size(1), C), lambda x: x.squeeze(0)])
def test_a_model_of_one_batch_first_row_stays_batch_first(first):
    linear = lively(nn.Linear(C, H))
    forward = bigru_rt.compile_forward(lambda x: linear(first(x)), example=(torch.randn(1, 6, C),), **STRICT)
    x = torch.randn(3, 4, C)
    same(forward(x).reshape(3, 4, H), linear(x))


def test_shapes_that_do_not_fit_are_named():
    gru = nn.GRU(C, H, 2)
    forward = bigru_rt.compile_forward(gru, example=(torch.randn(7, 3, C), torch.randn(2, 3, H)), **STRICT)
    with pytest.raises(ValueError, match="hx has 4 rows, but input has 3"):
        forward(torch.randn(7, 3, C), torch.randn(2, 4, H))
    with pytest.raises(ValueError, match=rf"hx must have shape \[2, rows, {H}\], not \[2, {H}\]"):
        forward(torch.randn(7, 3, C), torch.randn(2, H))
    with pytest.raises(ValueError, match=r"number of rows: they have shapes \[7, 3, 5\] and \[2, 4, 8\]"):
        bigru_rt.compile_forward(gru, example=(torch.randn(7, 3, C), torch.randn(2, 4, H)))


def test_a_replayed_row_is_given_in_the_models_layout():
    gru = lively(nn.GRU(C, H))

    def model(x):
        return gru(x.view(len(x), -1, C))[0] + len(json.dumps(x.tolist())) % 1

    with pytest.warns(bigru_rt.FallbackWarning):
        forward = bigru_rt.compile_forward(model, example=(torch.randn(7, 3, C),), device="cpu")
    x = torch.randn(4, 2, C)
    same(forward(x), model(x))


class Translator(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(V, C), nn.Linear(H, V)
        self.encoder, self.decoder = nn.GRU(C, H, 2), nn.GRU(C, H, 2)

    def start(self, source, h0):
        return self.encoder(self.embed(source), h0)[1]

    def step(self, token, hidden):
        y, hidden = self.decoder(self.embed(token)[None], hidden)
        return self.out(y[0]), hidden

    def greedy(self, source, h0, steps=6):
        hidden, tokens = self.start(source, h0), [torch.ones(source.size(1), dtype=torch.long)]
        for _ in range(steps):
            scores, hidden = self.step(tokens[-1], hidden)
            tokens.append(scores.argmax(-1))
        return torch.stack(tokens[1:], 1)

    @staticmethod
    def inputs(rows, length):
        return torch.randint(V, (length, rows)), torch.randn(2, rows, H)


def test_a_time_major_decoder(tmp_path):
    model = lively(Translator(), gain=4)
    compiled = bigru_rt.compile(model.start, model.step, example=model.inputs(2, 2), bos_id=1, **STRICT)
    own_loop = bigru_rt.accelerate(model.greedy, example=model.inputs(1, 5), **STRICT)
    inputs = model.inputs(3, 9)
    expected = model.greedy(*inputs)
    for runtime in (compiled, own_loop, reloaded(compiled, tmp_path), pickle.loads(pickle.dumps(own_loop))):
        assert torch.equal(runtime.generate(*inputs, max_new_tokens=6).tokens, expected)

    async def served():
        with bigru_rt.Batcher(compiled) as batcher:
            return await batcher.generate(*inputs, max_new_tokens=6)

    assert torch.equal(asyncio.run(served()).tokens, expected)
    compiled.prefill(*inputs).save(tmp_path / "state")
    assert torch.equal(compiled.restore(tmp_path / "state").generate(max_new_tokens=6).tokens, expected)
    compiled.refresh()
    assert torch.equal(compiled.generate(*inputs, max_new_tokens=6).tokens, expected)


def test_a_time_major_loop_that_takes_one_row():
    model = lively(Translator(), gain=4)

    def translate(source):
        hidden, tokens = model.start(source, torch.zeros(2, 1, H)), [1]
        for _ in range(6):
            scores, hidden = model.step(torch.tensor(tokens[-1:]), hidden)
            tokens.append(scores.argmax().item())
        return tokens[1:]

    runtime = bigru_rt.accelerate(translate, example=(torch.randint(V, (5, 1)),), **STRICT)
    source = torch.randint(V, (8, 1))
    assert runtime.generate(source, max_new_tokens=6).tokens.tolist() == [translate(source)]


TIME_AXES = {
    "between bins and parts": (lambda x: x.transpose(1, 2).flatten(2), lambda rows, n: [(rows, 2, n, 3)]),
    "after one channel": (
        lambda x: x[:, 0].mean(2, True).expand(-1, -1, 6),
        lambda rows, n: [(rows, 1, n, 4)],
    ),
    "after channels that may vary": (lambda x: x.mean(1), lambda rows, n: [(rows, 4, n, 6)]),
    "on two axes": (lambda x, mask: x.mT * mask[..., None], lambda rows, n: [(rows, 6, n), (rows, n)]),
    "of a square": (lambda x, edges: edges @ x, lambda rows, n: [(rows, n, 6), (rows, n, n)]),
}


@pytest.mark.parametrize("name", TIME_AXES)
def test_time_on_any_axis(name, tmp_path):
    (front, shapes), gru = TIME_AXES[name], lively(nn.GRU(6, H, batch_first=True))

    def draw(rows, length):
        return tuple(map(torch.randn, shapes(rows, length)))

    assert_native(lambda *inputs: gru(front(*inputs))[0], draw, tmp_path)


def test_a_width_that_could_vary_stays_fixed():
    gru = lively(nn.GRU(1, H, batch_first=True))
    forward = bigru_rt.compile_forward(lambda x: gru(x.sum(2, True))[0], example=(torch.randn(2, 7, C),))
    assert f"[rows, length, {C}]" in forward.explain()
    assert_close(forward(x := torch.randn(1, 3, C)), gru(x.sum(2, True))[0])
