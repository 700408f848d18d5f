"""Both sides of a branch on a length run natively, in a loaded model too."""

import pytest
import torch
from capture.reference import assert_close, assert_same_decoder, compiled, lively
from torch import nn
from torch.nn import functional as F

import bigru_rt

STRICT = {"strict": True, "device": "cpu"}
torch.manual_seed(0)
GRU, CELL = lively(nn.GRU(4, 4, batch_first=True)), lively(nn.GRUCell(4, 4))


def reloaded(runtime, tmp_path, **options):
    runtime.save(tmp_path / "model.bigru")
    return bigru_rt.load(tmp_path / "model.bigru", device="cpu", **options)


def in_a_loop(x):
    state, states = x[:, 0], []
    for frame in x.unbind(1):
        states.append(state := (CELL(frame, state) * (2 if x.size(1) > 40 else 1)).tanh())
    return torch.stack(states, 1)


def in_three_ways(x):
    if x.size(1) < 6:
        return GRU(F.pad(x, (0, 0, 0, 6 - x.size(1))))[0]
    return GRU(x if x.size(1) // 4 <= 128 else F.avg_pool1d(x.mT, 2).mT)[0]


MODELS = {
    "far beyond the example": lambda x: GRU(x[:, -300:].flip(1) if x.size(1) > 300 else x)[0],
    "padded to be even": lambda x: GRU(F.pad(x, (0, 0, 0, 1)) if x.size(1) % 2 else x)[0][:, 1::2],
    "at one length": lambda x: GRU(x)[0] * (-1 if x.size(1) == 200 else 1),
    "by float arithmetic": lambda x: GRU(x)[0] * (-1 if x.size(1) * 0.01 > 2.5 else 1),
    "squeezed": lambda x: GRU(x)[0].squeeze().softmax(0).view(len(x), -1),
    "in a loop": in_a_loop,
    "in three ways": in_three_ways,
}
LENGTHS = (1, 2, 5, 6, 40, 41, 199, 200, 201, 251, 300, 301, 515, 516, 777)


@pytest.mark.parametrize("name", MODELS)
def test_every_length_takes_its_own_branch(name, tmp_path):
    model = MODELS[name]
    fast = reloaded(bigru_rt.compile_forward(model, example=(torch.randn(1, 12, 4),), **STRICT), tmp_path)
    assert "further plan" in fast.explain()
    rows = [torch.randn(length, 4) for length in LENGTHS]
    for got, row in zip(fast(rows), rows, strict=True):
        assert_close(got, model(row[None])[0])


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_branch_on_a_length_that_a_tensor_holds(backend, tmp_path):
    def model(x, counts):
        y = GRU(x)[0]
        for row, count in enumerate(counts.tolist()):
            if count < y.size(1):
                y[row].narrow(0, count, y.size(1) - count).fill_(0)
            if count > 150:
                y[row] *= 2
        return y

    example = torch.randn(2, 10, 4), torch.tensor([10, 7])
    fast = reloaded(bigru_rt.compile_forward(model, example=example, **STRICT), tmp_path, backend=backend)
    inputs = torch.randn(5, 180, 4), torch.tensor([180, 1, 179, 150, 151])
    assert_close(fast(*inputs), model(*inputs))
    assert_close(fast(*example), model(*example))
    with bigru_rt.Batcher(fast) as batcher:
        assert_close(batcher.submit(*inputs).result(), model(*inputs))


def test_a_row_that_no_plan_takes_is_told_the_guard_that_it_failed(tmp_path):
    def model(x):
        x = x * 2 if x.size(1) > 20 else x
        return -x if x.max() > 1000 else x

    fast = reloaded(bigru_rt.compile_forward(model, example=(torch.randn(1, 12, 4),), **STRICT), tmp_path)
    for length in (9, 30):
        with pytest.raises(bigru_rt.StrictError, match=r"row 1 .* a tensor's value"):
            fast([torch.ones(25, 4), torch.full((length, 4), 1e4)])


def test_the_plans_share_the_weights_in_a_file(tmp_path):
    layer, x = nn.Linear(200, 200), torch.randn(1, 12, 200)
    sizes = []
    for model in (layer, lambda x: layer(x).tanh() if x.size(1) > 20 else layer(x)):
        loaded = reloaded(bigru_rt.compile_forward(model, example=(x,), **STRICT), tmp_path)
        sizes.append((tmp_path / "model.bigru").stat().st_size)
    assert sizes[1] < 1.2 * sizes[0]
    assert_close(reloaded(loaded, tmp_path)(x.repeat(1, 3, 1)), model(x.repeat(1, 3, 1)).detach())


class Translator(nn.Module):
    """A long source has a state of its own kind."""

    def __init__(self):
        super().__init__()
        self.embed, self.cell, self.out = nn.Embedding(20, 8), nn.GRUCell(8, 8), nn.Linear(8, 20)

    def inputs(self, rows, length):
        return (torch.randint(3, 20, (rows, length)),)

    def start(self, source):
        hidden = self.embed(source).mean(1)
        return hidden, (hidden.view(-1, 2, 4) if source.size(1) > 20 else None)

    def step(self, token, state):
        hidden, trail = self.cell(self.embed(token), state[0]), state[1]
        if trail is None:
            return self.out(hidden), (hidden, None)
        trail = trail.flip(1) * 0.5 + hidden.view(-1, 2, 4)
        return self.out(trail.flatten(1)), (hidden, trail)


def test_a_decoder_runs_each_row_in_its_own_plan(tmp_path):
    torch.manual_seed(0)
    model = lively(Translator())
    runtime = reloaded(compiled(model), tmp_path)
    assert_same_decoder(runtime, model)
    sources = [model.inputs(1, length)[0][0].tolist() for length in (30, 4, 21, 20)]
    for settings in ({}, {"num_beams": 3}, {"top_k": 5, "seed": [7] * 4}):
        alone = settings | ({"seed": [7]} if "seed" in settings else {})
        expected = [runtime.generate([row], max_new_tokens=9, **alone).tokens[0].tolist() for row in sources]
        assert runtime.generate(sources, max_new_tokens=9, **settings).tokens.tolist() == expected
    state = runtime.prefill(sources)
    state.generate(max_new_tokens=4)
    state.save(tmp_path / "state")
    rest = runtime.restore(tmp_path / "state").fork([3, 0]).generate(max_new_tokens=5).tokens
    assert rest.tolist() == runtime.generate(sources, max_new_tokens=9).tokens[[3, 0], 4:].tolist()
    with pytest.raises(ValueError, match="index 25 is outside"):
        runtime.generate([[3] * 30 + [25]])
