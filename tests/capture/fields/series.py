"""Forecasting, medicine and physics."""

import math

import torch
from torch import distributions, nn
from torch.nn import functional as F

from .common import Model


class SkipsAndAHighway(Model):
    """LSTNet."""

    lengths = (20, 9, 14, 170)

    def __init__(self):
        super().__init__()
        self.conv, self.gru, self.skipping = nn.Conv2d(1, 5, (3, 6)), nn.GRU(5, 8), nn.GRU(5, 2)
        self.out, self.highway = nn.Linear(8 + 4 * 2, 6), nn.Linear(3, 1)

    def forward(self, x):
        rows, window = x.size(0), x.size(1)
        c, periods = torch.squeeze(F.relu(self.conv(x.view(-1, 1, window, 6))), 3), int((window - 3) / 4)
        recent = torch.squeeze(self.gru(c.permute(2, 0, 1).contiguous())[1], 0)
        s = c[:, :, int(-periods * 4) :].contiguous().view(rows, 5, periods, 4).permute(2, 0, 3, 1)
        s = self.skipping(s.contiguous().view(periods, rows * 4, 5))[1].view(rows, 8)
        linear = self.highway(x[:, -3:, :].permute(0, 2, 1).contiguous().view(-1, 3)).view(-1, 6)
        return self.out(torch.cat((recent, s), 1)) + linear


class SampledFutures(Model):
    """DeepAR: lagged values that grow by each draw, many paths at once, and their quantiles."""

    lengths = (15, 8, 9, 140)

    def __init__(self):
        super().__init__()
        self.lstm, self.head = nn.LSTM(4, 8, 2, batch_first=True), nn.Linear(8, 3)

    def inputs(self, rows, length):
        return (torch.rand(rows, length) * 5,)

    def lagged(self, series, count):
        return torch.stack(
            [series[:, -lag - count + 1 : -lag + 1 if lag > 1 else None] for lag in (1, 2, 7)], -1
        )

    def forward(self, past):
        scale = past.abs().mean(1, keepdim=True).clamp(min=1e-3)
        past, context = past / scale, past.size(1) - 7
        level = scale.log().unsqueeze(1)
        _, state = self.lstm(
            torch.cat((self.lagged(past[:, :-1], context), level.expand(-1, context, -1)), -1)
        )
        past, level = (x.repeat_interleave(repeats=9, dim=0) for x in (past, level))
        state, future = [part.repeat_interleave(repeats=9, dim=1) for part in state], []
        for _ in range(4):
            x, state = self.lstm(torch.cat((self.lagged(past, 1), level), dim=-1), state)
            freedom, mean, spread = self.head(x).unbind(-1)
            future.append(distributions.StudentT(2 + F.softplus(freedom), mean, F.softplus(spread)).sample())
            past = torch.cat((past, future[-1]), dim=1)
        paths = torch.cat(future, dim=1).reshape((-1, 9, 4)) * scale[..., None]
        return paths.median(1)[0], torch.quantile(paths, torch.tensor([0.1, 0.9]), dim=1).permute(1, 2, 0)


class FusedWithAttention(Model):
    """A temporal fusion transformer: gated selection, a recurrence, and masked attention."""

    lengths = (14, 4, 5, 133)

    def __init__(self):
        super().__init__()
        self.each = nn.ModuleDict({name: nn.Linear(1, 8) for name in "abcdef"})
        self.select, self.gate, self.norm = nn.Linear(48, 6), nn.Linear(8, 16), nn.LayerNorm(8)
        self.past, self.future = nn.LSTM(8, 8, batch_first=True), nn.LSTM(8, 8, batch_first=True)
        self.attention, self.out = nn.MultiheadAttention(8, 2, batch_first=True), nn.Linear(8, 3)

    def forward(self, x):
        parts = [layer(x[..., k].unsqueeze(-1)) for k, layer in enumerate(self.each.values())]
        chosen = (torch.stack(parts, -1) * self.select(torch.cat(parts, -1)).softmax(-1).unsqueeze(-2)).sum(
            -1
        )
        resized = F.interpolate(x.reshape(-1, 1, 6), 8, mode="linear", align_corners=True).view(len(x), -1, 8)
        known = x.size(1) - 3
        before, state = self.past(chosen[:, :known])
        x = torch.cat([before, self.future(chosen[:, known:], state)[0]], dim=1)
        x = self.norm(F.glu(self.gate(x), dim=-1) + resized)
        mask = torch.cat([torch.zeros(3, known).bool(), torch.arange(3) > torch.arange(3)[:, None]], dim=1)
        attended, weights = self.attention(x[:, known:], x, x, attn_mask=mask)
        return self.out(attended), weights


class SmoothedLevelsAndSeasons(Model):
    """ES-RNN: a list of seasons that each turn reads some turns back."""

    lengths = (13, 1, 3, 4, 50)

    def __init__(self):
        super().__init__()
        self.rates, self.seasons, self.gru = (
            nn.Parameter(torch.randn(2)),
            nn.Parameter(torch.randn(4)),
            nn.GRU(1, 3),
        )

    def inputs(self, rows, length):
        return (torch.rand(rows, length) + 1,)

    def forward(self, y):
        a, b = self.rates.sigmoid()
        seasons = [(season * 0.1).exp().expand(len(y)) for season in self.seasons]
        seasons.append(seasons[0])
        levels = [y[:, 0] / seasons[0]]
        for t in range(1, y.shape[1]):
            levels.append(a * y[:, t] / seasons[t] + (1 - a) * levels[t - 1])
            seasons.append(b * y[:, t] / levels[t] + (1 - b) * seasons[t])
        normal = (y.t() / torch.stack(seasons)[: y.shape[1]] / torch.stack(levels)).log()
        return self.gru(normal[..., None])[0].transpose(0, 1)


class DilatedRecurrences(Model):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.GRU(6, 6) for _ in range(3))

    def forward(self, x):
        x = x.transpose(0, 1)
        for k, layer in enumerate(self.layers):
            rate, (steps, rows, width) = 2**k, x.shape
            if steps % rate != 0:
                x = torch.cat((x, torch.zeros((steps // rate + 1) * rate - x.size(0), rows, width)))
            y, _ = layer(torch.cat([x[j::rate, :, :] for j in range(rate)], 1))
            y = torch.stack([y[:, j * rows : (j + 1) * rows, :] for j in range(rate)]).transpose(1, 0)
            x = y.contiguous().view(y.size(0) * rate, rows, width)[:steps]
        return x.transpose(0, 1)


class DecayBetweenVisits(Model):
    """GRU-D and BRITS: missing values, a result that grows by `cat`, and a loss summed on the way."""

    takes_batches = False

    def __init__(self):
        super().__init__()
        self.fade, self.guess, self.cell = nn.Linear(6, 8), nn.Linear(8, 6), nn.GRUCell(12, 8)
        self.own = nn.Parameter(torch.randn(6, 6))

    def inputs(self, rows, length):
        return (
            torch.randn(rows, length, 6),
            (torch.rand(rows, length, 6) > 0.4).float(),
            torch.rand(rows, length, 6),
        )

    def forward(self, values, known, gaps):
        hidden, outputs, loss = torch.zeros(values.size(0), 8), None, 0.0
        for t in range(values.size(1)):
            x, m, gap = (torch.squeeze(each[:, t : t + 1, :], 1) for each in (values, known, gaps))
            hidden = hidden * torch.exp(-torch.max(torch.zeros(8), self.fade(gap)))
            guess = self.guess(hidden) + F.linear(x * m, self.own * (1 - torch.eye(6)))
            loss += torch.sum(torch.abs(x - guess) * m) / (torch.sum(m) + 1e-5)
            hidden = self.cell(torch.cat([m * x + (1 - m) * guess, m], dim=1), hidden)
            outputs = hidden.unsqueeze(1) if outputs is None else torch.cat((outputs, hidden.unsqueeze(1)), 1)
        return outputs, (loss / values.size(1))[None]


class DiffusionOverAGraph(Model):
    """DCRNN: a sparse matrix in each gate, and stacked states."""

    lengths = (8, 1, 3, 40)

    def __init__(self):
        super().__init__()
        self.roads = (torch.rand(6, 6) * (torch.rand(6, 6) < 0.4) / 3).to_sparse()
        self.gates, self.new = nn.Linear(3 * 5, 8), nn.Linear(3 * 5, 4)

    def spread(self, layer, x, state):
        x = torch.cat([x.view(len(x), 6, -1), state.view(len(x), 6, -1)], 2)
        rows, nodes, width = x.shape
        first = x.permute(1, 2, 0).reshape(nodes, width * rows)
        second = torch.sparse.mm(self.roads, first)
        hops = torch.stack([first, second, 2 * torch.sparse.mm(self.roads, second) - first])
        return layer(hops.reshape(3, nodes, width, rows).permute(3, 1, 2, 0).reshape(rows, nodes, -1))

    def forward(self, x):
        state = torch.zeros(len(x), 6, 4)
        for t in range(x.size(1)):
            reset, keep = self.spread(self.gates, x[:, t], state).sigmoid().split(4, dim=-1)
            state = keep * state + (1.0 - keep) * self.spread(self.new, x[:, t], reset * state).tanh()
        return state


class EvolvedBetweenObservations(Model):
    """An ODE-RNN that runs backwards, with Euler steps inside each turn."""

    def __init__(self):
        super().__init__()
        self.slope, self.cell = nn.Sequential(nn.Linear(8, 8), nn.Tanh()), nn.GRUCell(6, 8)

    def inputs(self, rows, length):
        return torch.randn(rows, length, 6), torch.rand(rows, length).cumsum(1)

    def forward(self, x, times):
        hidden, later, path = torch.zeros(len(x), 8), times[:, -1] + 0.01, []
        for k in reversed(range(x.size(1))):
            for _ in range(3):
                hidden = hidden + (later - times[:, k]).unsqueeze(1) / 3 * self.slope(hidden)
            hidden, later = self.cell(x[:, k], hidden), times[:, k]
            path.insert(0, hidden)
        return torch.stack(path, 1)


class LearnedKalmanFilter(Model):
    def __init__(self):
        super().__init__()
        self.motion, self.sensor = nn.Parameter(torch.eye(4) * 0.4), nn.Parameter(torch.randn(2, 4))
        self.gru = nn.GRU(6, 2, batch_first=True)

    def forward(self, x):
        noise = torch.diag_embed(F.softplus(self.gru(x)[0]))
        mean, spread, means = x.new_zeros(len(x), 4, 1), torch.eye(4).repeat(len(x), 1, 1), []
        for t in range(x.size(1)):
            mean, spread = self.motion @ mean, self.motion @ spread @ self.motion.T + 0.1 * torch.eye(4)
            gain = (
                spread @ self.sensor.T @ torch.linalg.inv(self.sensor @ spread @ self.sensor.T + noise[:, t])
            )
            mean = mean + gain @ (x[:, t, :2, None] - self.sensor @ mean)
            spread = (torch.eye(4) - gain @ self.sensor) @ spread
            means.append(mean.squeeze(-1))
        return torch.stack(means, 1)


class _Spike(torch.autograd.Function):
    @staticmethod
    def forward(context, voltage):
        context.save_for_backward(voltage)
        spikes = torch.zeros_like(voltage)
        spikes[voltage > 0] = 1.0
        return spikes


class SpikingNeurons(Model):
    def __init__(self):
        super().__init__()
        self.into, self.back = nn.Linear(6, 8), nn.Linear(8, 8)

    def forward(self, x):
        voltage = spikes = total = torch.zeros(len(x), 8)
        for current in self.into(x).transpose(0, 1):
            voltage = math.exp(-0.2) * voltage * (1 - spikes.detach()) + current + self.back(spikes)
            spikes = _Spike.apply(voltage - 1.0)
            total = total + spikes
        return total / x.size(1)


class SelectiveScan(Model):
    """The plain forms of Mamba, of a complex linear recurrence, and of RWKV's running averages."""

    def __init__(self):
        super().__init__()
        self.conv, self.parts = nn.Conv1d(6, 6, 3, groups=6, padding=2), nn.Linear(6, 6 + 4 + 4)
        self.decay, self.turn = nn.Parameter(torch.rand(6, 4)), nn.Parameter(torch.rand(6))

    def forward(self, x):
        rows, length, width = x.shape
        x = F.silu(self.conv(x.transpose(1, 2))[:, :, :length].transpose(1, 2))
        step, write, read = self.parts(x).split([6, 4, 4], dim=-1)
        fade = torch.exp(torch.einsum("bld,dn->bldn", F.softplus(step), -self.decay.exp()))
        state, outputs = torch.zeros((rows, width, 4)), []
        rotation, phasor = torch.exp(-0.1 + 1j * self.turn), torch.zeros(rows, 6, dtype=torch.complex64)
        top, above, below = torch.full((rows, 6), -1e38), torch.zeros(rows, 6), torch.zeros(rows, 6)
        for k in range(length):
            state = fade[:, k] * state + x[:, k, :, None] * write[:, k, None, :]
            phasor = rotation * phasor + x[:, k]
            highest = torch.maximum(top - self.turn, step[:, k])
            old, new = torch.exp(top - self.turn - highest), torch.exp(step[:, k] - highest)
            top, above, below = highest, old * above + new * x[:, k], old * below + new
            outputs.append(torch.einsum("bdn,bn->bd", state, read[:, k, :]) + phasor.real + above / below)
        return torch.stack(outputs, dim=1)


class RebuiltBackwards(Model):
    """An autoencoder for anomalies: it decodes the signal from its end, into a buffer."""

    def __init__(self):
        super().__init__()
        self.encoder, self.decoder = nn.LSTM(6, 8, batch_first=True), nn.LSTM(6, 8, batch_first=True)
        self.out = nn.Linear(8, 6)

    def forward(self, x):
        _, state = self.encoder(x.float())
        rebuilt = torch.Tensor(x.size()).zero_()
        for k in reversed(range(x.shape[1])):
            rebuilt[:, k, :] = self.out(state[0][0, :])
            _, state = self.decoder(rebuilt[:, k].unsqueeze(1), state)
        return nn.L1Loss(reduction="none")(rebuilt, x).mean(2), F.mse_loss(rebuilt, x, reduction="none")


class AttentionOverDrivers(Model):
    """DA-RNN: a fixed window, whose input attention sees whole series."""

    lengths = (9,)

    def __init__(self):
        super().__init__()
        self.lstm, self.score = nn.LSTM(6, 8), nn.Linear(16 + 9, 1)

    def forward(self, x):
        hidden, cell = (x.data.new(1, x.size(0), 8).zero_() for _ in range(2))
        encoded = x.data.new(x.size(0), 9, 8).zero_()
        for t in range(9):
            seen = [each.repeat(6, 1, 1).permute(1, 0, 2) for each in (hidden, cell)]
            weights = self.score(torch.cat((*seen, x.permute(0, 2, 1)), dim=2).view(-1, 25)).view(-1, 6)
            _, (hidden, cell) = self.lstm(torch.mul(F.softmax(weights, 1), x[:, t, :])[None], (hidden, cell))
            encoded[:, t, :] = hidden
        return encoded


class SineWavesAndTheirFuture(Model):
    """As in the tutorial: one chunk for each position, and then some steps on its own outputs."""

    def __init__(self):
        super().__init__()
        self.cell, self.out = nn.LSTMCell(6, 8), nn.Linear(8, 6)

    def forward(self, x):
        state, outputs = None, []
        for piece in x.chunk(x.size(1), dim=1):
            state = self.cell(piece[:, 0], state)
            outputs += [self.out(state[0])]
        for _ in range(4):
            state = self.cell(outputs[-1], state)
            outputs += [self.out(state[0])]
        return torch.stack(outputs, 1)


class FirstTurnWithoutFeedback(Model):
    def __init__(self):
        super().__init__()
        self.cell = nn.LSTMCell(6, 6)

    def forward(self, x):
        state, outputs = None, []
        for t, frame in enumerate(x.unbind(1)):
            state = self.cell(frame if t == 0 else frame + state[0], state)
            outputs.append(state[0][:, None])
        return torch.cat(outputs, 1)


class HeartbeatsPooledAndUnpooled(Model):
    lengths = (12, 2, 5, 37, 150)

    def __init__(self):
        super().__init__()
        self.filters, self.gru = nn.Conv1d(6, 8, 3, padding=1), nn.GRU(8, 8, batch_first=True)
        self.pool, self.unpool = nn.MaxPool1d(2, return_indices=True), nn.MaxUnpool1d(2)

    def forward(self, signal):
        x = self.filters(signal.mT)
        peaks, places = self.pool(x)
        return self.unpool(self.gru(peaks.mT)[0].mT, places, output_size=x.size())
