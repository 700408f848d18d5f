import math

import numpy as np
import torch
from torch import nn
from torch.autograd import Variable
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from .common import Model, counts, words


class MaskedConvolutionsAndSummedDirections(Model):
    """A recogniser after Deep Speech 2."""

    def __init__(self):
        super().__init__()
        self.front = nn.Sequential(
            nn.Conv2d(1, 3, (5, 5), (2, 2), (2, 2)), nn.BatchNorm2d(3), nn.Hardtanh(0, 20, inplace=True),
            nn.Conv2d(3, 3, (3, 3), (2, 1), (1, 1)), nn.Hardtanh(0, 20, inplace=True),
        )  # fmt: skip
        self.norm, self.lstm = nn.BatchNorm1d(12), nn.LSTM(12, 8, bidirectional=True)
        self.ahead, self.out = nn.Conv1d(8, 8, 4, groups=8, bias=False), nn.Linear(8, 7)

    def inputs(self, rows, length):
        return torch.randn(rows, 1, 16, length), counts(rows, length).int()

    def forward(self, x, frames):
        frames = frames.cpu().int()
        for layer in self.front.modules():
            if type(layer) is nn.Conv2d:
                reach = layer.dilation[1] * (layer.kernel_size[1] - 1)
                frames = (frames + 2 * layer.padding[1] - reach - 1) // layer.stride[1] + 1
        for layer in self.front:
            x = layer(x)
            beyond = torch.BoolTensor(x.size()).fill_(0)
            for row, count in enumerate(frames):
                spare = beyond[row].size(2) - count.item()
                if spare > 0:
                    beyond[row].narrow(2, count.item(), spare).fill_(1)
            x = x.masked_fill(beyond, 0)
        shape = x.size()
        x = x.view(shape[0], shape[1] * shape[2], shape[3]).transpose(1, 2).transpose(0, 1).contiguous()
        x = self.norm(x.view(x.size(0) * x.size(1), -1)).view(x.size(0), x.size(1), -1)
        self.lstm.flatten_parameters()
        x, _ = pad_packed_sequence(self.lstm(pack_padded_sequence(x, frames))[0], total_length=shape[3])
        x = x.view(x.size(0), x.size(1), 2, -1).sum(2).view(x.size(0), x.size(1), -1)
        x = self.ahead(F.pad(x.permute(1, 2, 0), (0, 3), value=0)).permute(0, 2, 1).contiguous()
        return self.out(x).softmax(-1), frames


class PyramidListener(Model):
    """The encoder of Listen, Attend and Spell: each layer halves the time axis."""

    lengths = (13, 4, 5, 6, 7, 38, 151)

    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.LSTM(n, 4, bidirectional=True, batch_first=True) for n in (12, 16))

    def forward(self, x):
        for layer in self.layers:
            rows, steps, width = x.shape
            if steps % 2 != 0:
                x, steps = x[:, :-1, :], steps - 1
            x, _ = layer(x.contiguous().view(rows, int(steps / 2), width * 2))
        return x


class StackedFramesAndJoint(Model):
    """A transducer's lattice of scores."""

    def __init__(self):
        super().__init__()
        self.before, self.after = nn.LSTM(6, 8), nn.LSTM(16, 8, proj_size=5)
        self.embed, self.predict = nn.Embedding(30, 8), nn.LSTM(8, 8)
        self.joint = nn.Sequential(nn.Linear(13, 8), nn.ReLU(), nn.Linear(8, 9))

    def inputs(self, rows, length):
        return torch.randn(rows, length, 6), words(rows, length // 3 + 2)

    def forward(self, x, labels):
        x, _ = self.before(x.transpose(0, 1))
        shifted = torch.zeros_like(x)
        shifted[:-1] = x[1:]
        heard = self.after(torch.cat([x, shifted], dim=2)[::2])[0].transpose(0, 1)
        start = torch.zeros((labels.size(0), 1, 8), device=x.device, dtype=x.dtype)
        said = self.predict(torch.cat([start, self.embed(labels)], 1).transpose(0, 1))[0].transpose(0, 1)
        (rows, steps, width), places = heard.shape, said.size(1)
        heard = heard.unsqueeze(2).expand((rows, steps, places, width))
        return self.joint(torch.cat([heard, said.unsqueeze(1).expand(rows, steps, places, -1)], 3))


class LightGatedUnits(Model):
    """Li-GRU: both directions as one doubled batch, in a loop of its own."""

    def __init__(self):
        super().__init__()
        self.w, self.u, self.norm = nn.Linear(6, 16, False), nn.Linear(8, 16, False), nn.BatchNorm1d(16)
        self.register_buffer("first", torch.zeros(1, 8))

    def forward(self, x):
        x = torch.cat([x, x.flip(1)], dim=0)
        w = self.w(x)
        w = self.norm(w.reshape(w.shape[0] * w.shape[1], w.shape[2])).reshape(w.shape)
        state, states = self.first, []
        for k in range(w.shape[1]):
            candidate, gate = (w[:, k] + self.u(state)).chunk(2, 1)
            gate = torch.sigmoid(gate)
            state = gate * state + (1 - gate) * torch.tanh(candidate)
            states.append(state)
        ahead, back = torch.stack(states, dim=1).chunk(2, dim=0)
        return torch.cat([ahead, back.flip(1)], dim=2)


class SpeakerVectorsOfWindows(Model):
    """GE2E: overlapping windows run as one batch, and their vectors are averaged."""

    lengths, takes_batches = (21, 8, 9, 40, 163), False

    def __init__(self):
        super().__init__()
        self.lstm, self.linear = nn.LSTM(6, 8, 3, batch_first=True), nn.Linear(8, 5)

    def forward(self, x):
        windows = x[0].unfold(0, 8, 4).transpose(1, 2)
        _, (hidden, _) = self.lstm(windows)
        vectors = F.relu(self.linear(hidden[-1])) + 1e-3
        mean = (vectors / torch.norm(vectors, dim=1, keepdim=True)).mean(0, keepdim=True)
        return mean / torch.linalg.norm(mean, 2)


class SincFiltersForDiarisation(Model):
    lengths = (200, 90, 333, 1601)

    def __init__(self):
        super().__init__()
        self.low, self.band = nn.Parameter(torch.rand(5, 1) * 0.1), nn.Parameter(torch.rand(5, 1) * 0.1)
        self.norms = nn.ModuleList([nn.InstanceNorm1d(1, affine=True), nn.InstanceNorm1d(5, affine=True)])
        self.lstm, self.out = nn.LSTM(5, 8, 2, batch_first=True, bidirectional=True), nn.Linear(16, 3)
        self.steps, self.window = (
            torch.arange(-10, 0).view(1, -1) * 2 * math.pi,
            torch.hamming_window(21)[:10],
        )

    def inputs(self, rows, length):
        return (torch.randn(rows, 1, length),)

    def forward(self, wave):
        self.steps = self.steps.to(wave.device)
        low = 0.01 + self.low.abs()
        high = torch.clamp(low + self.band.abs(), 0.01, 0.5)
        left = (torch.sin(high @ self.steps) - torch.sin(low @ self.steps)) / (self.steps / 2) * self.window
        self.filters = torch.cat([left, 2 * (high - low), torch.flip(left, dims=[1])], 1).view(5, 1, 21)
        x = F.conv1d(self.norms[0](wave), self.filters, stride=5).abs()
        x = F.leaky_relu(self.norms[1](F.max_pool1d(x, 3)))
        return self.out(self.lstm(x.transpose(1, 2))[0]).log_softmax(-1)


class ComplexRecurrenceBetweenConvolutions(Model):
    """An enhancer after DCCRN, whose transforms are convolutions."""

    lengths = (96, 16, 50, 403)

    def __init__(self):
        super().__init__()
        basis = np.fft.rfft(np.eye(16))
        kernel = np.concatenate([basis.real, basis.imag], 1).T
        window = np.hanning(17)[:-1] ** 0.5
        self.register_buffer("analysis", torch.from_numpy(kernel * window).float()[:, None])
        self.register_buffer(
            "synthesis", torch.from_numpy(np.linalg.pinv(kernel).T * window).float()[:, None]
        )
        self.register_buffer("window", torch.from_numpy(window).float()[None, :, None])
        self.down = nn.Sequential(nn.Conv2d(2, 4, (3, 2), (2, 1), (1, 0)), nn.BatchNorm2d(4), nn.PReLU())
        self.real, self.imag = nn.LSTM(8, 8), nn.LSTM(8, 8)
        self.up = nn.ConvTranspose2d(8, 2, (3, 2), (2, 1), (1, 0), (1, 0))

    def inputs(self, rows, length):
        return (torch.randn(rows, length),)

    def forward(self, wave):
        spectrum = F.conv1d(F.pad(wave.unsqueeze(1), [12, 12]), self.analysis, stride=4)
        real, imag = spectrum[:, :9], spectrum[:, 9:]
        size, phase = torch.sqrt(real**2 + imag**2 + 1e-8), torch.atan2(imag, real)
        skip = self.down(F.pad(torch.stack([real, imag], 1)[:, :, 1:], [1, 0, 0, 0]))
        rows, channels, bins, steps = skip.size()
        a, b = (x.reshape(steps, rows, -1) for x in skip.permute(3, 0, 1, 2).chunk(2, 2))
        parts = self.real(a)[0] - self.imag(b)[0], self.real(b)[0] + self.imag(a)[0]
        x = torch.cat([torch.reshape(x, [steps, rows, channels // 2, bins]) for x in parts], 2)
        mask = F.pad(self.up(torch.cat([x.permute(1, 2, 3, 0), skip], 1))[..., 1:], [0, 0, 1, 0])
        gain = (mask[:, 0] ** 2 + mask[:, 1] ** 2) ** 0.5
        phase = phase + torch.atan2(mask[:, 1] / (gain + 1e-8), mask[:, 0] / (gain + 1e-8))
        size = torch.tanh(gain) * size
        wave = F.conv_transpose1d(
            torch.cat([size * phase.cos(), size * phase.sin()], 1), self.synthesis, stride=4
        )
        weights = F.conv_transpose1d(self.window.repeat(1, 1, steps) ** 2, torch.eye(16)[:, None], stride=4)
        return torch.clamp_(torch.squeeze((wave / (weights + 1e-8))[..., 12:-12], 1), -1, 1)


class DualPathSeparator(Model):
    """DPRNN: half-overlapping segments, with one recurrence within them and one across."""

    lengths = (45, 4, 18, 25, 26, 301)

    def __init__(self):
        super().__init__()
        self.encode, self.decode = (
            nn.Conv1d(1, 6, 4, 2, bias=False),
            nn.ConvTranspose1d(6, 1, 4, 2, bias=False),
        )
        self.within = nn.LSTM(6, 3, batch_first=True, bidirectional=True)
        self.across, self.norm = nn.GRU(6, 6, batch_first=True), nn.GroupNorm(1, 6, eps=1e-8)
        self.masks = nn.Sequential(nn.PReLU(), nn.Conv2d(6, 12, 1))

    def inputs(self, rows, length):
        return (torch.randn(rows, length),)

    def forward(self, wave):
        mixture = F.relu(self.encode(wave[:, None]))
        (rows, width, steps), size, hop = mixture.shape, 8, 4
        x, gap = mixture, size - (hop + steps % size) % size
        if gap > 0:
            x = torch.cat([x, Variable(torch.zeros(rows, width, gap)).type(x.type())], 2)
        edge = torch.Tensor(torch.zeros(rows, width, hop)).type(x.type())
        x = torch.cat([edge, x, edge], 2)
        halves = [part.contiguous().view(rows, width, -1, size) for part in (x[:, :, :-hop], x[:, :, hop:])]
        x = torch.cat(halves, 3).view(rows, width, -1, size).transpose(2, 3).contiguous()
        count = x.size(3)
        y = self.within(x.permute(0, 3, 2, 1).contiguous().view(rows * count, size, -1))[0]
        x = x + self.norm(y.contiguous().view(rows, count, size, -1).permute(0, 3, 2, 1))
        y = self.across(x.permute(0, 2, 3, 1).contiguous().view(rows * size, count, -1))[0]
        x = x + self.norm(y.contiguous().view(rows, size, count, -1).permute(0, 3, 1, 2))
        x = self.masks(x).view(rows * 2, width, size, count).transpose(2, 3).contiguous()
        x = x.view(rows * 2, width, -1, size * 2)
        x = x[..., :size].reshape(rows * 2, width, -1)[..., hop:] + x[..., size:].flatten(2)[..., :-hop]
        if gap > 0:
            x = x[:, :, :-gap]
        sources = mixture.unsqueeze(1) * x.view(rows, 2, width, -1).sigmoid()
        out = self.decode(sources.view(rows * 2, width, -1)).view(rows, 2, -1)
        if wave.size(-1) > out.size(-1):
            return F.pad(out, (0, wave.size(-1) - out.size(-1)))
        return out[..., : wave.size(-1)]


class FullBandAndSubBand(Model):
    """FullSubNet: a recurrence for each frequency, on its neighbours."""

    lengths = (100, 20, 57, 420)

    def __init__(self):
        super().__init__()
        self.full, self.sub = nn.LSTM(9, 9, 2, batch_first=True), nn.GRU(6, 2, batch_first=True)

    def inputs(self, rows, length):
        return (torch.randn(rows, length),)

    def forward(self, wave):
        window = torch.hann_window(16, device=wave.device)
        spectrum = torch.stft(wave, 16, 8, 16, window=window, return_complex=True)
        size = F.pad(spectrum.abs().unsqueeze(1), [0, 2])
        rows, channels, bins, steps = size.size()
        assert channels == 1, f"{type(self).__name__} takes one channel, not {channels}"
        seen = torch.arange(bins, bins * steps + 1, bins, dtype=size.dtype).reshape(1, steps)
        mean = size.reshape(rows, bins, steps).sum(1).cumsum(-1) / seen.expand(rows, steps)
        size = size / (mean.reshape(rows, 1, 1, steps) + 1e-5)
        full = self.full(size.reshape(rows, bins, steps).permute(0, 2, 1))[0].permute(0, 2, 1)
        near = F.unfold(F.pad(size, [0, 0, 2, 2], mode="reflect"), (5, steps))
        near = near.reshape(rows, 5, steps, bins).permute(0, 3, 1, 2)
        x = torch.cat([near, full.unsqueeze(2)], dim=2).reshape(rows * bins, 6, steps)
        mask = self.sub(x.permute(0, 2, 1))[0].reshape(rows, bins, steps, 2)[:, :, 2:] * 9
        mask = 9.9 * (mask >= 9.9) - 9.9 * (mask <= -9.9) + mask * (torch.abs(mask) < 9.9)
        mask = -10 * torch.log((10 - mask) / (10 + mask))
        clean = torch.complex(mask[..., 0], mask[..., 1]) * spectrum
        return torch.istft(clean, 16, 8, 16, window=window, length=wave.size(-1))


class WaveUNet(Model):
    """Demucs: it pads to a length that its strides divide, and trims its skips."""

    lengths = (200, 2, 9, 64, 1333)

    def __init__(self):
        super().__init__()
        self.down = nn.ModuleList(
            nn.Sequential(nn.Conv1d(a, b, 4, 2), nn.ReLU(), nn.Conv1d(b, 2 * b, 1), nn.GLU(1))
            for a, b in ((1, 4), (4, 4), (4, 4), (4, 4), (4, 6))
        )
        self.up = nn.ModuleList(
            nn.ConvTranspose1d(a, b, 4, 2) for a, b in ((6, 4), (4, 4), (4, 4), (4, 4), (4, 1))
        )
        self.lstm = nn.LSTM(6, 6, 2)

    def inputs(self, rows, length):
        return (torch.randn(rows, 1, length),)

    def forward(self, wave):
        spread = wave.mean(dim=1, keepdim=True).std(dim=-1, keepdim=True)
        length = valid = wave.shape[-1]
        for _ in self.down:
            valid = max(math.ceil((valid - 4) / 2) + 1, 1)
        for _ in self.up:
            valid = (valid - 1) * 2 + 4
        x, skips = F.pad(wave / (1e-3 + spread), (0, math.ceil(valid / 1) - length)), []
        for layer in self.down:
            skips.append(x := layer(x))
        x = self.lstm(x.permute(2, 0, 1))[0].permute(1, 2, 0)
        for layer in self.up:
            x = layer(x + skips.pop(-1)[..., : x.shape[-1]])
        return spread * x[..., :length]


class BandSplitFilter(Model):
    """Grouped recurrences on bands, and complex filter taps over past frames as in DeepFilterNet."""

    def __init__(self):
        super().__init__()
        self.mix = nn.Parameter(torch.randn(2, 6, 4))
        self.groups = nn.ModuleList(nn.GRU(4, 4, batch_first=True) for _ in range(2))
        self.taps = nn.Linear(8, 3 * 4 * 2)

    def inputs(self, rows, length):
        return (torch.randn(rows, 1, length, 6, 2),)

    def forward(self, spec):
        x = torch.einsum("btgi,gih->btgh", spec[:, 0].flatten(2).unflatten(-1, (2, -1)), self.mix)
        x = torch.cat([gru(x[:, :, k])[0] for k, gru in enumerate(self.groups)], dim=-1)
        rows, steps, _ = x.shape
        x = x.view(rows, steps, -1, 2).transpose(2, 3).reshape(rows, steps, -1)
        taps = torch.view_as_complex(torch.tanh(self.taps(x)).view(rows, steps, 4, 3, 2))
        past = F.pad(torch.view_as_complex(spec), (0, 0, 2, 0)).unfold(2, 3, 1)
        filtered = torch.einsum("...tfn,...tfn->...tf", past.narrow(-2, 0, 4), taps.unsqueeze(1))
        spec = spec.clone()
        spec[..., :4, :] = torch.view_as_real(filtered)
        return spec


class FramesUntilTheGateCloses(Model):
    """Tacotron 2: state on `self`, attention by location, and dropout that stays on."""

    takes_batches = False

    def __init__(self):
        super().__init__()
        self.embed, self.encoder = nn.Embedding(30, 8), nn.LSTM(8, 4, batch_first=True, bidirectional=True)
        self.prenet, self.cell = nn.Linear(5, 6, bias=False), nn.LSTMCell(14, 8)
        self.location = nn.Conv1d(2, 8, 3, padding=1, bias=False)
        self.query, self.keys, self.energy = nn.Linear(8, 8), nn.Linear(8, 8), nn.Linear(8, 1)
        self.frame, self.gate, self.postnet = (
            nn.Linear(16, 5),
            nn.Linear(16, 1),
            nn.Conv1d(5, 5, 3, padding=1),
        )

    def inputs(self, rows, length):
        return (words(rows, length),)

    def decode(self, frame):
        x = F.dropout(F.relu(self.prenet(frame)), p=0.5, training=True)
        self.hidden, self.memo = self.cell(torch.cat((x, self.context), -1), (self.hidden, self.memo))
        places = self.location(torch.cat((self.weights.unsqueeze(1), self.total.unsqueeze(1)), dim=1))
        sums = self.query(self.hidden.unsqueeze(1)) + places.transpose(1, 2) + self.processed
        self.weights = F.softmax(self.energy(torch.tanh(sums)).squeeze(-1), dim=1)
        self.context = torch.bmm(self.weights.unsqueeze(1), self.memory).squeeze(1)
        self.total += self.weights
        both = torch.cat((self.hidden, self.context), dim=1)
        return self.frame(both), self.gate(both) + self.total.sum(1, keepdim=True) / 5 - 2, self.weights

    def forward(self, text):
        self.memory = memory = self.encoder(self.embed(text))[0]
        self.processed, (rows, length) = self.keys(memory), text.size()
        self.hidden, self.memo, self.context = (Variable(memory.data.new(rows, 8).zero_()) for _ in range(3))
        self.weights, self.total = (Variable(memory.data.new(rows, length).zero_()) for _ in range(2))
        frame, frames, alignments = memory.data.new(rows, 5).zero_(), [], []
        while True:
            frame, gate, alignment = self.decode(frame)
            frames += [frame.squeeze(1)]
            alignments += [alignment]
            if torch.sigmoid(gate.data) > 0.5:
                break
            elif len(frames) == 60:
                print("reached the most steps")
                break
        mel = torch.stack(frames).transpose(0, 1).contiguous().view(rows, -1, 5).transpose(1, 2)
        return mel + self.postnet(mel), torch.stack(alignments).transpose(0, 1)


class DurationsRepeatTheStates(Model):
    """A synthesiser without attention: each symbol lasts as many frames as is predicted for it."""

    takes_batches = False

    def __init__(self):
        super().__init__()
        self.embed, self.duration = nn.Embedding(30, 8), nn.Linear(8, 1)
        self.bank = nn.ModuleList(nn.Conv1d(8, 2, k, padding=k // 2) for k in range(1, 5))
        self.gru, self.lstm = (
            nn.GRU(8, 4, batch_first=True, bidirectional=True),
            nn.LSTM(8, 5, batch_first=True),
        )

    def inputs(self, rows, length):
        return (words(rows, length),)

    def forward(self, text):
        x = self.embed(text).transpose(1, 2)
        x = torch.cat([layer(x)[:, :, : text.size(1)] for layer in self.bank], dim=1)
        x = self.gru(F.max_pool1d(x, 2, 1, 1)[:, :, : text.size(1)].transpose(1, 2))[0]
        durations = torch.clamp(torch.round(torch.exp(self.duration(x).squeeze(-1)) * 2), min=1).long()
        frames = [torch.repeat_interleave(row, repeats, dim=0) for row, repeats in zip(x, durations)]
        return self.lstm(nn.utils.rnn.pad_sequence(frames, batch_first=True))[0], durations


class SampleBySample(Model):
    """WaveRNN: a draw at each position is the next input."""

    lengths = (9, 1, 4, 40)

    def __init__(self):
        super().__init__()
        self.into, self.gru, self.out = nn.Linear(7, 8), nn.GRU(8, 8, batch_first=True), nn.Linear(8, 16)

    def forward(self, mels):
        cell = nn.GRUCell(self.gru.input_size, self.gru.hidden_size)
        cell.weight_hh.data, cell.weight_ih.data = self.gru.weight_hh_l0.data, self.gru.weight_ih_l0.data
        cell.bias_hh.data, cell.bias_ih.data = self.gru.bias_hh_l0.data, self.gru.bias_ih_l0.data
        rows, steps, width = mels.size()
        mels = mels.unsqueeze(2).repeat(1, 1, 2, 1).view(rows, steps * 2, width)
        hidden, sample, wave = torch.zeros(rows, 8), torch.zeros(rows, 1), []
        for k in range(mels.size(1)):
            x = self.into(torch.cat([sample, mels[:, k, :]], dim=1))
            hidden = cell(x, hidden)
            level = torch.distributions.Categorical(F.softmax(self.out(x + hidden), dim=1)).sample()
            wave.append(2 * level.float() / 15.0 - 1.0)
            sample = wave[-1].unsqueeze(-1)
        wave = torch.stack(wave).transpose(0, 1)
        return torch.sign(wave) / 15 * (16 ** torch.abs(wave) - 1)


class GroupedRecurrencesOverBands(Model):
    def __init__(self):
        super().__init__()
        self.neighbours = nn.Unfold((1, 3), padding=(0, 1))
        self.down = nn.Sequential(nn.Conv2d(6, 8, (1, 5), (1, 2), (0, 2), groups=2), nn.PReLU())
        self.past = nn.ConvTranspose2d(8, 8, 3, padding=(4, 1), dilation=(2, 1), groups=8)
        self.loudness = nn.GRU(8, 8, batch_first=True)
        self.halves = nn.ModuleList(nn.GRU(4, 2, batch_first=True, bidirectional=True) for _ in range(2))
        self.norm, self.up = nn.LayerNorm((5, 8)), nn.ConvTranspose2d(8, 2, (1, 5), (1, 2), (0, 2))

    def inputs(self, rows, length):
        return (torch.randn(rows, 9, length, 2),)

    def forward(self, spectrum):
        x = spectrum.permute(0, 3, 2, 1)
        rows, parts, frames, bins = x.shape
        x = self.down(self.neighbours(x).reshape(rows, 3 * parts, frames, bins))
        x = self.past(F.pad(x, [0, 0, 4, 0]))
        x = x * self.loudness(x.pow(2).mean(-1).mT)[0].mT.sigmoid()[..., None]
        bands = x.unflatten(1, (2, 4)).permute(0, 3, 4, 2, 1).reshape(rows * frames, 5, 8)
        bands = torch.cat([gru(half)[0] for gru, half in zip(self.halves, bands.chunk(2, -1))], -1)
        mask = self.up(self.norm(bands.view(rows, -1, 5, 8)).permute(0, 3, 1, 2)).tanh()
        return mask.permute(0, 3, 2, 1) * spectrum
