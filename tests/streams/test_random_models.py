"""Chains of layers along time, drawn at random, against the same chains on the whole signal."""

import os
import random

import pytest
import torch
import torch.nn.functional as F
from capture.reference import assert_close, lively
from torch import nn

import bigru_rt

C = 4
SEEDS = range(*map(int, os.environ.get("BIGRU_RT_STREAM_SEEDS", "0:16").split(":")))


class Function(nn.Module):
    def __init__(self, function, *layers):
        super().__init__()
        self.function, self.layers = function, nn.ModuleList(layers)

    def forward(self, x):
        return self.function(x, *self.layers)


def convolution(draw):
    taps, gap = draw.randint(1, 4), draw.randint(1, 3)
    margin = draw.randint(0, gap * (taps - 1))
    return nn.Conv1d(C, C, taps, draw.choice([1, 1, 2, 3]), margin, gap, draw.choice([1, 2, C]))


def transposed(draw):
    stride = draw.randint(1, 3)
    return nn.ConvTranspose1d(C, C, draw.randint(1, 5), stride, draw.randint(0, 2), draw.randrange(stride))


def padding(draw):
    mode = draw.choice(["constant", "constant", "replicate", "reflect"])
    amounts = [draw.randint(-2 * (mode == "constant"), 3) for _ in range(2)]
    return Function(lambda x: F.pad(x, amounts, mode, 0.5 if mode == "constant" else None))


def cut(draw):
    part = slice(draw.randint(0, 3), draw.choice([None, -1, -3]), draw.choice([1, 1, 2]))
    return Function(lambda x: x[..., part])


def recurrent(draw):
    kind = draw.choice([nn.GRU, nn.LSTM, nn.RNN])
    return Function(lambda x, layer: layer(x.permute(2, 0, 1))[0].permute(1, 2, 0), kind(C, C))


def pooling(draw):
    taps, options = draw.randint(2, 4), {"ceil_mode": draw.random() < 0.3}
    kind = draw.choice([nn.MaxPool1d, nn.AvgPool1d])
    if kind is nn.AvgPool1d:
        options["count_include_pad"] = draw.random() < 0.5
    return kind(taps, draw.randint(1, 2), draw.randint(0, taps // 2), **options)


def upsampling(draw):
    return nn.Upsample(scale_factor=2, mode=draw.choice(["nearest", "linear"]))


def running(draw):
    def counts(x):
        return torch.arange(1, x.size(2) + 1)

    return Function(
        draw.choice(
            [
                lambda x: x.cumsum(2) / counts(x),
                lambda x: x.cummax(2).values - x,
                lambda x: x * counts(x).cos(),
                lambda x: x - x[..., 1:2],
            ]
        )
    )


def skip(draw):
    def joined(x, down, up):
        y = up(down(x))
        length = min(x.size(2), y.size(2))
        return x[..., :length] + y[..., :length]

    stride, taps = draw.randint(1, 2), draw.randint(2, 4)
    down = nn.Sequential(nn.Conv1d(C, C, taps, stride, draw.randint(0, 1)), recurrent(draw))
    return Function(joined, down, nn.ConvTranspose1d(C, C, taps, stride))


LAYERS = [convolution, convolution, transposed, padding, cut, recurrent, pooling, upsampling, running, skip]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_random_chain_streams(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    chain = nn.Sequential(*(draw.choice(LAYERS)(draw) for _ in range(draw.randint(1, 4))))
    model = lively(Function(lambda x, chain: chain(x.transpose(1, 2)).transpose(1, 2), chain), 1.5)
    backend = "torch" if seed % 4 == 3 else "auto"
    stream = bigru_rt.compile_stream(model, example=torch.randn(1, 150, C), threads=1, backend=backend).open()
    for length in (*draw.sample(range(1, 30), 6), *range(150, 156)):
        signal = torch.randn(length, C)
        try:
            wanted = model(signal[None])[0]
        except RuntimeError:  # it is too short for the model
            continue
        cuts = sorted(draw.randint(0, length) for _ in range(6))
        pieces = [stream.feed(piece) for piece in signal.tensor_split(cuts)]
        try:
            pieces.append(stream.flush())
        except bigru_rt.StrictError:
            assert length < 30
            stream.reset()
        else:
            assert_close(torch.cat(pieces), wanted)
