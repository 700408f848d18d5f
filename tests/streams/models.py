"""Models of live signals, written for whole sequences as they would be for training."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from capture.reference import lively
from torch import nn

C, H = 6, 10


def on_channels(layer, x):
    return layer(x.transpose(1, 2)).transpose(1, 2)


class Net(nn.Module):
    """Layers, and a function of them."""

    def __init__(self, function, **layers):
        super().__init__()
        self.function = function
        for name, layer in layers.items():
            setattr(self, name, layer)

    def forward(self, *inputs):
        return self.function(self, *inputs)


class Denoiser(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv, self.gru = nn.Conv1d(C, H, 3), nn.GRU(H, H, 2, batch_first=True)
        self.out = nn.Linear(H, C)

    def forward(self, frames):
        local = on_channels(self.conv, F.pad(frames, (0, 0, 2, 0))).tanh()
        return self.out(self.gru(local)[0]).sigmoid() * frames


class BandGains(nn.Module):
    """Unpadded convolutions, three GRUs whose states are joined, and two outputs."""

    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Conv1d(C, H, 3), nn.Conv1d(H, H, 3)
        self.grus = nn.ModuleList(nn.GRU(H, H, batch_first=True) for _ in range(3))
        self.gains, self.voice = nn.Linear(4 * H, C), nn.Linear(4 * H, 1)

    def forward(self, features):
        parts = [self.second(self.first(features.permute(0, 2, 1)).tanh()).tanh().permute(0, 2, 1)]
        for gru in self.grus:
            parts.append(gru(parts[-1])[0])
        joined = torch.cat(parts, -1)
        return self.gains(joined).sigmoid(), self.voice(joined).sigmoid()


class SpectralUNet(nn.Module):
    """Causal 2-D convolutions down the bins and up again, with skips and a dual-path recurrence between."""

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(
            nn.Sequential(nn.Conv2d(a, b, (2, 3), (1, 2), (0, 1)), nn.BatchNorm2d(b), nn.PReLU())
            for a, b in ((2, 4), (4, 8))
        )
        self.depthwise = nn.Conv2d(8, 8, 3, padding=(0, 1), dilation=(2, 1), groups=8)
        self.across = nn.GRU(8, 4, batch_first=True, bidirectional=True)
        self.along, self.norm = nn.LSTM(8, 8, batch_first=True), nn.LayerNorm((5, 8))
        self.up = nn.ModuleList(
            nn.ConvTranspose2d(a, b, (2, 3), (1, 2), (0, 1)) for a, b in ((16, 4), (8, 2))
        )

    def forward(self, spectrum):
        x, skips = spectrum.permute(0, 3, 1, 2), []
        for layer in self.down:
            x = layer(F.pad(x, (0, 0, 1, 0)))
            skips.append(x)
        x = self.depthwise(F.pad(x, (0, 0, 4, 0)))
        rows, channels, time, bins = x.shape
        x = (
            x.view(rows, 2, 4, time, bins)
            .transpose(1, 2)
            .reshape(rows, channels, time, bins)
            .permute(0, 2, 3, 1)
        )
        x = x + self.norm(
            self.across(x.reshape(rows * time, bins, channels))[0].reshape(rows, time, bins, -1)
        )
        x = self.along(x.transpose(1, 2).reshape(rows * bins, time, channels))[0]
        x = x.reshape(rows, bins, time, channels).permute(0, 3, 2, 1)
        for layer in self.up:
            x = layer(torch.cat([x, skips.pop()], 1))[:, :, :-1].tanh()
        masked = torch.view_as_complex(spectrum.contiguous()) * torch.complex(x[:, 0], x[:, 1])
        return torch.view_as_real(masked)


class CumulativeNorm(nn.Module):
    def forward(self, x):
        counts = torch.arange(x.size(1), x.size(1) * (x.size(2) + 1), x.size(1)).type(x.type())
        mean = x.sum(1).cumsum(1) / counts
        variance = x.pow(2).sum(1).cumsum(1) / counts - mean.pow(2)
        return (x - mean[:, None]) / (variance + 1e-2).sqrt()[:, None]


class Separator(nn.Module):
    """A strided encoder, dilated blocks that pad both ends and chop one, and a transposed decoder."""

    def __init__(self):
        super().__init__()
        self.encode, self.decode = nn.Conv1d(1, H, 8, 4), nn.ConvTranspose1d(H, 1, 8, 4)
        self.convs = nn.ModuleList(nn.Conv1d(H, H, 3, padding=2 * d, dilation=d, groups=H) for d in (1, 2, 4))
        self.mixes, self.norm = nn.ModuleList(nn.Conv1d(H, H, 1) for _ in range(3)), CumulativeNorm()

    def forward(self, samples):
        x = coded = self.encode(samples[:, None]).relu()
        for conv, mix in zip(self.convs, self.mixes):
            x = x + mix(self.norm(conv(x)[..., : -conv.padding[0]].contiguous()))
        return self.decode(coded * x.sigmoid())[:, 0]


class WaveUNet(nn.Module):
    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(nn.Conv1d(a, 2 * b, 4, 2) for a, b in ((1, 4), (4, 8)))
        self.up = nn.ModuleList(nn.ConvTranspose1d(a, b, 4, 2) for a, b in ((8, 4), (4, 1)))
        self.lstm = nn.LSTM(8, 8)

    def forward(self, samples):
        length = padded = samples.shape[-1]
        for _ in self.down:
            padded = max(math.ceil((padded - 4) / 2) + 1, 1)
        for _ in self.up:
            padded = (padded - 1) * 2 + 4
        x, skips = F.pad(samples[:, None], (0, padded - length)), []
        for layer in self.down:
            x = F.glu(layer(x), 1)
            skips.append(x)
        x = self.lstm(x.permute(2, 0, 1))[0].permute(1, 2, 0)
        for layer in self.up:
            x = layer(x + skips.pop()[..., : x.shape[-1]])
        return x[:, 0, :length]


class Explicit(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(C, H, 2, batch_first=True, proj_size=4), nn.Linear(4, 2)

    def forward(self, x, state):
        y, state = self.lstm(x, state)
        return self.out(y), state


class Cached(nn.Module):
    """Its state is a dict, with the frames that its convolution needs again."""

    def __init__(self):
        super().__init__()
        self.conv, self.gru = nn.Conv1d(C, H, 3, dilation=2), nn.GRU(H, H, batch_first=True)

    def forward(self, x, state):
        state = state or {"past": x.new_ones(len(x), 4, C), "h": None}
        window = torch.cat([state["past"], x], 1)
        y, h = self.gru(on_channels(self.conv, window), state["h"])
        return y, {"past": window[:, -4:], "h": h}


class OnSelf(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru, self.norm, self.h, self.seen = nn.GRU(C, H, batch_first=True), nn.BatchNorm1d(H), None, 0

    def forward(self, x):
        y, h = self.gru(x, self.h)
        places = self.seen + torch.arange(x.size(1))
        self.h, self.seen = h.detach(), self.seen + x.size(1)
        return on_channels(self.norm, y) + (places / 7).sin()[:, None]


class OneFrame(nn.Module):
    """It takes one frame a call, and begins from that frame."""

    def __init__(self):
        super().__init__()
        self.cell, self.begin = nn.GRUCell(C, H), nn.Linear(C, H)

    def forward(self, x, state):
        h, count = (self.begin(x[:, 0]), 0) if state is None else state
        h = self.cell(x[:, 0], h)
        return h / (count + 1), (h, count + 1)


class Detector(nn.Module):
    """It takes 16 samples a call, keeps a few of them and an LSTM's state, and gives one probability."""

    def __init__(self):
        super().__init__()
        self.conv, self.cell, self.out = nn.Conv1d(1, H, 8, 4), nn.LSTMCell(H, H), nn.Linear(H, 1)
        self.context, self.state = torch.zeros(0), None

    def forward(self, x):
        if x.shape[-1] != 16:
            raise ValueError("it takes 16 samples")
        x = torch.cat([self.context if len(self.context) else x.new_zeros(len(x), 4), x], 1)
        self.context = x[:, -4:]
        self.state = self.cell(self.conv(F.pad(x[:, None], (0, 4), "reflect")).abs().mean(2), self.state)
        return self.out(self.state[0]).sigmoid()


class RingBuffer(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frames", torch.zeros(4, C))
        self.count = 0

    def forward(self, x):
        sums = []
        for frame in x[0]:
            self.frames[self.count % 4] = frame
            self.count += 1
            sums.append(self.frames.sum(0) * self.frames[(self.count - 3) % 4])
        return torch.stack(sums)[None]


class Windowed(nn.Module):
    """Attention over the last few frames, which it keeps."""

    def __init__(self):
        super().__init__()
        self.query = nn.Linear(C, C)

    def forward(self, x, memory):
        memory, time = torch.cat([memory, x], 1), x.size(1)
        ages = torch.arange(time)[:, None] + 3 - torch.arange(time + 3)
        scores = (self.query(x) @ memory.transpose(1, 2)).masked_fill((ages < 0) | (ages > 3), -math.inf)
        return scores.softmax(-1) @ memory, memory[:, -3:]


def own_loop(net, x):
    h, level, outputs = x.new_zeros(len(x), H), x[:, 0].abs(), []
    for t in range(x.size(1)):
        level = 0.9 * level + 0.1 * x[:, t].abs()
        h = net.cell(x[:, t] / (level + 1), h)
        outputs.append(h)
    return torch.stack(outputs, 1)


def sinusoids(net, x):
    angles = torch.arange(x.size(1))[:, None] * torch.exp(-torch.arange(0, C, 2) / 2)
    places = torch.zeros(x.size(1), C)
    places[:, 0::2], places[:, 1::2] = angles.sin(), angles.cos()
    return net.gru(x + places)[0]


def shifted_in_place(y):
    before = torch.zeros_like(y)
    before[:, 1:] = y[:, :-1]
    return y - before


def folded_bands(net, x):
    bands = net.gru(x)[0].unflatten(2, (5, 2)).transpose(1, 2)
    mixed = net.mix(bands.reshape(-1, 2)).softmax(1) + bands.reshape(-1, 2)[:, :1]
    return mixed.view(len(x), 5, -1, 3).transpose(1, 2).cumsum(1)


def windows_by_index(y):
    places = torch.arange(y.size(1))[:, None] + torch.tensor([-3, 0, 1])
    return y[:, places.clamp(0, y.size(1) - 1)].flatten(2)


def spectrogram(net, samples):
    bins = torch.stft(samples, 16, 4, window=torch.hann_window(16), center=net.center, return_complex=True)
    return net.gru((bins.abs() + 1e-2).log().transpose(1, 2))[0]


def filtered_spectrum(net, samples):
    window = torch.hann_window(16)
    bins = torch.stft(samples, 16, 4, window=window, return_complex=True)
    gains = net.gru(bins.abs().transpose(1, 2))[0].sigmoid().transpose(1, 2)
    return torch.istft(bins * gains, 16, 4, window=window, length=samples.size(1))


def local_attention(net, x):
    windows = F.pad(x, (0, 0, 3, 0)).unfold(1, 4, 1)
    weights = torch.einsum("btc,btcw->btw", net.query(x), windows).softmax(-1)
    return torch.einsum("btw,btcw->btc", weights, windows)


def stacked_frames(net, x):
    rows, time, width = x.shape
    return net.gru(x[:, : time // 3 * 3].reshape(rows, time // 3, 3 * width))[0]


def whole_frames(net, samples):
    length = samples.size(1)
    if length % 4:
        samples = F.pad(samples, (0, 4 - length % 4))
    return net.gru(samples.reshape(len(samples), -1, 4))[0].flatten(1)[:, :length]


def slow_and_fast(net, x):
    slow = net.gru(on_channels(net.pool, x))[0]
    return slow.repeat_interleave(2, 1)[:, : x.size(1)] + x


def gru(inputs=C, width=H):
    return nn.GRU(inputs, width, batch_first=True)


def conv(function=on_channels, kind=nn.Conv1d, **options):
    return lambda: Net(
        lambda net, x: function(net.conv, net.gru(x)[0]), gru=gru(), conv=kind(H, 4, **options)
    )


def plain(function):
    return lambda: Net(lambda net, x: function(net.gru(x)[0]), gru=gru())


class Case(NamedTuple):
    make: object
    frame: tuple = (C,)
    delay: int = 0
    example: int = 9  # frames
    shortest: int = 1
    state: tuple = ()  # empty, or the first state
    call: int = 0  # the frames that each call takes, if that is fixed


CASES = {
    "denoiser": Case(Denoiser),
    "band gains": Case(BandGains, shortest=5),
    "spectral U-net": Case(SpectralUNet, (17, 2)),
    "separator": Case(Separator, (), 4, 64, 8),
    "wave U-net": Case(WaveUNet, (), 9, 64, 10),
    "look-ahead": Case(conv(kernel_size=5, padding=2), delay=2),
    "same padding": Case(conv(kernel_size=4, dilation=2, padding="same"), delay=3),
    "replicated ends": Case(conv(kernel_size=5, padding=2, padding_mode="replicate"), delay=2),
    "reflected ends": Case(conv(kernel_size=5, padding=2, padding_mode="reflect"), delay=2, shortest=3),
    "stride": Case(conv(kernel_size=3, stride=2, padding=1, groups=2), delay=1),
    "stride beyond the kernel": Case(conv(kernel_size=2, stride=3), shortest=2),
    "transposed": Case(conv(kind=nn.ConvTranspose1d, kernel_size=5, stride=2, padding=1), delay=2),
    "look-ahead before the recurrence": Case(
        lambda: Net(lambda net, x: net.gru(F.pad(x, (0, 0, 0, 2))[:, 2:] + x)[0], gru=gru()), delay=2
    ),
    "differences": Case(plain(lambda y: y.diff(dim=1, prepend=y[:, :1]))),
    "since the first frame": Case(plain(lambda y: y - y[:, :1])),
    "shift in place": Case(plain(shifted_in_place)),
    "chosen bands": Case(plain(lambda y: y.unflatten(2, (2, 5)).transpose(1, 2)[..., [4, 0, 0, 2]].sum(1))),
    "bands folded into time": Case(lambda: Net(folded_bands, gru=gru(), mix=nn.Linear(2, 3))),
    "windows by index": Case(plain(windows_by_index), delay=1),
    "all but the last": Case(
        plain(lambda y: y * (torch.arange(y.size(1)) < y.size(1) - 2)[:, None]), delay=2
    ),
    "running mean": Case(plain(lambda y: y - y.cumsum(1) / torch.arange(1, y.size(1) + 1)[:, None])),
    "running peak": Case(plain(lambda y: y.cummax(1).values + y.logcumsumexp(1) + y.cos().cumprod(1))),
    "moving average": Case(plain(lambda y: on_channels(nn.AvgPool1d(4, 1), F.pad(y, (0, 0, 3, 0))))),
    "max pool": Case(plain(lambda y: on_channels(nn.MaxPool1d(3, 2, 1), y)), delay=1),
    "upsampled": Case(plain(lambda y: on_channels(nn.Upsample(scale_factor=3), y))),
    "interpolated": Case(
        plain(lambda y: on_channels(nn.Upsample(scale_factor=2, mode="linear"), y)), delay=2
    ),
    "stacked frames": Case(lambda: Net(stacked_frames, gru=gru(3 * C)), shortest=3),
    "two rates": Case(
        lambda: Net(slow_and_fast, gru=gru(C, C), pool=nn.AvgPool1d(2, ceil_mode=True)), delay=1
    ),
    "padded to whole frames": Case(lambda: Net(whole_frames, gru=gru(4, 4)), (), 3, 32),
    "sinusoids": Case(lambda: Net(sinusoids, gru=gru())),
    "table of positions": Case(
        lambda: Net(
            lambda net, x: net.gru(x + net.table[: x.size(1)])[0],
            gru=gru(),
            table=nn.Parameter(torch.randn(200, C)),
        )
    ),
    "own loop": Case(lambda: Net(own_loop, cell=nn.GRUCell(C, H))),
    "local attention": Case(lambda: Net(local_attention, query=nn.Linear(C, C))),
    "spectrogram": Case(lambda: Net(spectrogram, gru=gru(9), center=False), (), 0, 64, 16),
    "centred spectrogram": Case(lambda: Net(spectrogram, gru=gru(9), center=True), (), 3, 64, 9),
    "filtered spectrum": Case(lambda: Net(filtered_spectrum, gru=gru(9, 9)), (), 16, 64, 9),
    "explicit state": Case(Explicit, state=(None,)),
    "given first state": Case(Explicit, state=((torch.full((2, 1, 4), 0.5), torch.full((2, 1, H), -0.5)),)),
    "cached frames": Case(Cached, state=(None,)),
    "state on self": Case(OnSelf),
    "one frame a call": Case(OneFrame, example=1, state=(None,), call=1),
    "ring buffer": Case(RingBuffer),
    "detector": Case(Detector, (), example=16, shortest=16, call=16),
    "attention with a memory": Case(Windowed, state=(torch.zeros(1, 3, C),)),
}


def made(make):
    torch.manual_seed(0)
    return lively(make())
