"""PyTorch's recurrent and convolutional layers, from recording to a saved file, against float64."""

import copy

import numpy as np
import pytest
import torch
from torch import nn

import bigru_rt

LAYERS = {
    "lstm": lambda: nn.LSTM(6, 9, batch_first=True),
    "deep bilstm": lambda: nn.LSTM(6, 9, 3, bidirectional=True),
    "projected lstm": lambda: nn.LSTM(6, 9, 2, proj_size=4, batch_first=True),
    "projected bilstm without bias": lambda: nn.LSTM(6, 9, 2, bias=False, proj_size=4, bidirectional=True),
    "tanh rnn": lambda: nn.RNN(6, 9, 2, bidirectional=True, batch_first=True),
    "relu rnn without bias": lambda: nn.RNN(6, 9, nonlinearity="relu", bias=False),
    "gru without bias": lambda: nn.GRU(6, 9, 2, bias=False, bidirectional=True),
}
pytestmark = pytest.mark.filterwarnings("ignore:LSTM with projections")


def remembering(model):
    """Default weights forget too fast to show a mistake in the state."""
    torch.manual_seed(0)
    for parameter in model.parameters():
        nn.init.normal_(parameter, std=0.4)
    return model.eval().requires_grad_(False)


def in_float64(model, x):
    return copy.deepcopy(model).double()(x.double() if x.is_floating_point() else x)


def assert_close(found, expected):
    np.testing.assert_allclose(np.asarray(found), expected, rtol=1e-4, atol=1e-4)


class Reader(nn.Module):
    """Gives the outputs, and all of the final state."""

    def __init__(self, layer, packs):
        super().__init__()
        self.layer, self.packs = layer, packs

    def forward(self, x):
        if self.packs:
            lengths = (x[..., 0] < 100).sum(1)
            packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
            output, state = self.layer(packed)
            output = nn.utils.rnn.pad_packed_sequence(output, batch_first=True)[0]
        else:
            output, state = self.layer(x if self.layer.batch_first else x.transpose(0, 1))
            output = output if self.layer.batch_first else output.transpose(0, 1)
        final = torch.cat(state, -1) if isinstance(state, tuple) else state
        return output, final.transpose(0, 1)


@pytest.mark.parametrize("packs", [False, True], ids=["padded", "packed"])
@pytest.mark.parametrize("name", LAYERS)
def test_recurrent_layer_over_a_sequence(name, packs, tmp_path):
    model = remembering(Reader(LAYERS[name](), packs))
    compiled = bigru_rt.compile_forward(model, example=(torch.randn(1, 5, 6),), device="cpu", strict=True)
    assert " sequence, 9 wide" in compiled.explain()
    compiled.save(tmp_path / "model.bigru")
    rows = [torch.randn(n, 6) for n in (1, 12, 3)]
    for backend in ("auto", "torch"):
        results = bigru_rt.load(tmp_path / "model.bigru", device="cpu", backend=backend)(rows)
        for k, row in enumerate(rows):
            for found, expected in zip(results, in_float64(model, row[None]), strict=True):
                assert_close(found[k], expected[0])


class Speaker(nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.embed, self.layer = nn.Embedding(11, 6), layer
        self.out = nn.Linear(getattr(layer, "proj_size", 0) or 9, 11)

    def start(self, prompt):
        return self.step(prompt[:, 0], None)[1]

    def step(self, token, state):
        if isinstance(self.layer, nn.RNNCellBase):
            state = self.layer(self.embed(token), state)
            return self.out(state[0] if isinstance(state, tuple) else state), state
        output, state = self.layer(self.embed(token)[None], state)
        return self.out(output[0]), state


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize(
    "make",
    [
        lambda: nn.LSTMCell(6, 9),
        lambda: nn.LSTMCell(6, 9, bias=False),
        lambda: nn.RNNCell(6, 9, nonlinearity="relu"),
        lambda: nn.LSTM(6, 9, 2),
        lambda: nn.LSTM(6, 9, 2, proj_size=4),
        lambda: nn.RNN(6, 9, 2),
    ],
)
def test_recurrent_layer_as_a_step(make, backend):
    model, prompt = remembering(Speaker(make())), torch.tensor([[3], [7]])
    options = {"example": (prompt,), "bos_id": 1, "device": "cpu", "backend": backend, "strict": True}
    runtime = bigru_rt.compile(model.start, model.step, **options)
    assert " step, 9 wide" in runtime.explain()
    exact = copy.deepcopy(model).double()
    ours, state = runtime.prefill(prompt), exact.start(prompt)
    for token in torch.randint(11, (6, 2)):
        logits, state = exact.step(token, state)
        assert_close(ours.step(token), logits)


def normalised(channels, kind=nn.BatchNorm2d):
    norm = kind(channels)
    norm.running_mean.normal_()
    norm.running_var.uniform_(0.5, 2)
    return norm


# With the shape of one row but for its length, and what the convolution is said to have absorbed.
CONVOLUTIONS = {
    "block": (
        lambda: [nn.Conv2d(3, 8, 3, padding=1), normalised(8), nn.ReLU(), nn.MaxPool2d(2)],
        (3, 9),
        "8 x 27 fused with relu and max pooling",
    ),
    "pool first": (
        lambda: [nn.Conv2d(1, 5, (7, 3), (2, 1), bias=False), nn.MaxPool2d((2, 3)), nn.Tanh(), normalised(5)],
        (1, 9),
        "5 x 21 fused with tanh and max pooling",
    ),
    "norm after the pool": (
        lambda: [nn.Conv2d(2, 5, 2), nn.MaxPool2d(2), normalised(5)],
        (2, 5),
        "with max pooling",
    ),
    "overlapping pool": (
        lambda: [nn.Conv2d(2, 4, 3, padding="same", dilation=2), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2, 1)],
        (2, 6),
        "convolution 4 x 18\n",
    ),
    "grouped": (lambda: [nn.Conv2d(6, 4, (2, 3), groups=2)], (6, 2), "4 x 18 in 2 groups"),
    "depthwise signal": (
        lambda: [
            nn.Conv1d(5, 10, 4, 2, 3, groups=5),
            normalised(10, nn.BatchNorm1d),
            nn.ReLU(),
            nn.MaxPool1d(2),
        ],
        (5,),
        "10 x 4, depthwise fused with relu and max pooling",
    ),
}


@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution(name, tmp_path):
    make, shape, described = CONVOLUTIONS[name]
    layers = remembering(nn.Sequential(*make()))
    model = Wrapped(layers)
    compiled = bigru_rt.compile_forward(
        model, example=(torch.randn(1, 23, *shape),), device="cpu", strict=True
    )
    assert described in compiled.explain()
    compiled.save(tmp_path / "model.bigru")
    rows = [torch.randn(n, *shape) for n in (8, 31, 14)]
    for backend in ("auto", "torch"):
        results = bigru_rt.load(tmp_path / "model.bigru", device="cpu", backend=backend)(rows)
        for found, row in zip(results, rows, strict=True):
            assert_close(found, in_float64(model, row[None])[0])


class Wrapped(nn.Module):
    """Layers that want time last, for rows that have it first."""

    def __init__(self, layers):
        super().__init__()
        self.layers = layers

    def forward(self, x):
        return self.layers(x.movedim(1, -1)).movedim(-1, 1)
