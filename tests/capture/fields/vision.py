import numpy as np
import torch
from torch import nn
from torch.nn import functional as F

from .common import Model


class ColumnsToCharacters(Model):
    """CRNN, with the greedy decoding of CTC."""

    lengths, takes_batches = (40, 4, 9, 210), False

    def __init__(self):
        super().__init__()
        self.cnn = nn.Sequential(
            nn.Conv2d(1, 4, 3, 1, 1),
            nn.ReLU(True),
            nn.MaxPool2d(2, 2),
            nn.Conv2d(4, 6, 3, 1, 1),
            nn.BatchNorm2d(6),
            nn.LeakyReLU(0.2, True),
            nn.MaxPool2d((2, 2), (2, 1), (0, 1)),
            nn.Conv2d(6, 6, 2),
        )
        self.lstm, self.out = nn.LSTM(6, 8, bidirectional=True), nn.Linear(16, 4)

    def inputs(self, rows, length):
        return (torch.randn(rows, 1, 8, length),)

    def forward(self, image):
        x = self.cnn(image)
        assert x.size(2) == 1, "the height must come down to 1"
        x, _ = self.lstm(x.squeeze(2).permute(2, 0, 1))
        steps, rows, width = x.size()
        best = (self.out(x.view(steps * rows, width)) - self.out.bias).view(steps, rows, -1).argmax(2)[:, 0]
        labels = torch.unique_consecutive(best)
        return F.pad(labels[labels != 0], (0, steps))[None, :steps]


class RectifiedTextWithAttention(Model):
    """A thin-plate spline in front, and a fixed number of greedy steps into a buffer."""

    lengths = (24, 9, 70)

    def __init__(self):
        super().__init__()
        self.locate = nn.Sequential(
            nn.Conv2d(1, 3, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 8)
        )
        self.register_buffer("spline", torch.randn(8 * 16, 7) * 0.4)
        self.cnn, self.pool = nn.Conv2d(1, 6, 3, 2, 1), nn.AdaptiveAvgPool2d((None, 1))
        self.lstm, self.cell = nn.LSTM(6, 4, bidirectional=True, batch_first=True), nn.LSTMCell(8 + 9, 8)
        self.keys, self.query, self.score, self.out = (nn.Linear(8, n) for n in (8, 8, 1, 9))

    def inputs(self, rows, length):
        return (torch.randn(rows, 1, 8, length),)

    def forward(self, image):
        rows = image.size(0)
        points = torch.cat((self.locate(image).view(rows, 4, 2), torch.zeros(rows, 3, 2).float()), dim=1)
        grid = torch.bmm(self.spline.repeat(rows, 1, 1), points).reshape([rows, 8, 16, 2])
        image = F.grid_sample(image, grid, padding_mode="border", align_corners=True)
        memory = self.lstm(self.pool(self.cnn(image).permute(0, 3, 1, 2)).squeeze(3))[0]
        state = torch.FloatTensor(rows, 8).fill_(0), torch.FloatTensor(rows, 8).fill_(0)
        previous, scores = torch.LongTensor(rows).fill_(0), torch.FloatTensor(rows, 7, 9).fill_(0)
        for k in range(7):
            one_hot = torch.FloatTensor(rows, 9).zero_().scatter_(1, previous.unsqueeze(1), 1)
            weights = self.score(torch.tanh(self.keys(memory) + self.query(state[0]).unsqueeze(1))).softmax(1)
            state = self.cell(
                torch.cat([torch.bmm(weights.permute(0, 2, 1), memory).squeeze(1), one_hot], 1), state
            )
            scores[:, k, :] = step = self.out(state[0])
            _, previous = step.max(1)
        return scores


class ConvolutionalLstm(Model):
    """Frames of a video, layer by layer, and then some frames into the future."""

    lengths = (7, 1, 3, 33)

    def __init__(self):
        super().__init__()
        self.gates = nn.ModuleList(nn.Conv2d(n + 3, 12, 3, padding=1) for n in (2, 3))
        self.out = nn.Conv3d(3, 1, (1, 3, 3), padding=(0, 1, 1))

    def inputs(self, rows, length):
        return (torch.randn(rows, length, 2, 5, 4),)

    def advance(self, layer, x, hidden, cell):
        admit, forget, out, new = torch.split(layer(torch.cat([x, hidden], dim=1)), 3, dim=1)
        cell = torch.sigmoid(forget) * cell + torch.sigmoid(admit) * torch.tanh(new)
        return torch.sigmoid(out) * torch.tanh(cell), cell

    def forward(self, video):
        rows, steps, _, height, width = video.size()
        for layer in self.gates:
            hidden, cell, outputs = (
                torch.zeros(rows, 3, height, width),
                torch.zeros(rows, 3, height, width),
                [],
            )
            for t in range(steps):
                hidden, cell = self.advance(layer, video[:, t, :, :, :], hidden, cell)
                outputs.append(hidden)
            video = torch.stack(outputs, dim=1)
        future = []
        for _ in range(3):
            hidden, cell = self.advance(self.gates[1], hidden, hidden, cell)
            future += [hidden]
        return video, self.out(torch.stack(future, 1).permute(0, 2, 1, 3, 4)).sigmoid()


class FeaturesOfEachFrame(Model):
    """A video classifier that calls its CNN in a loop, and a step of `nn.LSTM` for each frame."""

    lengths = (8, 1, 3, 45)

    def __init__(self):
        super().__init__()
        self.cnn = nn.Sequential(nn.Conv2d(3, 4, 3), nn.ReLU(), nn.AdaptiveAvgPool2d((2, 1)))
        self.lstm, self.out = nn.LSTM(8, 6, 2), nn.Linear(6, 3)

    def inputs(self, rows, length):
        return (torch.randint(256, (rows, 3, length, 6, 7), dtype=torch.uint8),)

    def forward(self, clip):
        state = None
        for t in range(clip.size(2)):
            with torch.no_grad():
                x = self.cnn(clip[:, :, t].float() / 255)
            out, state = self.lstm(x.view(x.size(0), -1).unsqueeze(0), state)
        return self.out(out[-1, :, :])


class FlowByRefinement(Model):
    """RAFT: a convolutional GRU looks its correlations up again at each turn."""

    lengths = (10, 4, 22)

    def __init__(self):
        super().__init__()
        self.features, self.delta = nn.Conv2d(1, 4, 3, 2, 1), nn.Conv2d(4, 2, 3, padding=1)
        self.gates, self.new = (
            nn.Conv2d(15, 8, (1, 3), padding=(0, 1)),
            nn.Conv2d(15, 4, (3, 1), padding=(1, 0)),
        )

    def inputs(self, rows, length):
        return torch.randn(rows, 1, 6, length), torch.randn(rows, 1, 6, length)

    def forward(self, first, second):
        a, b = self.features(torch.cat([first, second], 0)).split([first.shape[0]] * 2, dim=0)
        rows, width, height, breadth = a.shape
        similar = torch.matmul(a.flatten(2).transpose(1, 2), b.flatten(2)) / torch.sqrt(
            torch.tensor(width).float()
        )
        similar = similar.reshape(rows * height * breadth, 1, height, breadth)
        axes = torch.meshgrid(torch.arange(height), torch.arange(breadth), indexing="ij")
        origin = torch.stack(axes[::-1], dim=0).float()[None].repeat(rows, 1, 1, 1)
        near = torch.stack(
            torch.meshgrid(torch.linspace(-1, 1, 3), torch.linspace(-1, 1, 3), indexing="ij"), -1
        )
        places, hidden = origin, a.tanh()
        for _ in range(3):
            x, y = (places.detach().permute(0, 2, 3, 1).reshape(-1, 1, 1, 2) + near).split([1, 1], dim=-1)
            grid = torch.cat([2 * x / (breadth - 1) - 1, 2 * y / (height - 1) - 1], dim=-1)
            found = F.grid_sample(similar, grid, align_corners=True).view(rows, height, breadth, -1)
            given = torch.cat([found.permute(0, 3, 1, 2), places - origin], 1)
            keep, reset = self.gates(torch.cat([hidden, given], 1)).sigmoid().chunk(2, 1)
            hidden = (1 - keep) * hidden + keep * self.new(torch.cat([reset * hidden, given], 1)).tanh()
            places = places + self.delta(hidden)
        return 2 * F.interpolate(places - origin, size=first.shape[-2:], mode="bilinear", align_corners=True)


class StrokesFromAMixture(Model):
    """Handwriting: a window that moves over the text, and a draw from a mixture at each step."""

    def __init__(self):
        super().__init__()
        self.cell, self.window, self.out = nn.LSTMCell(9, 8), nn.Linear(8, 6), nn.Linear(8, 16)

    def forward(self, text):
        rows, length, _ = text.shape
        point, seen, where, state, strokes = (
            torch.zeros(rows, 3),
            text[:, 0],
            torch.zeros(rows, 2, 1),
            None,
            [],
        )
        places = torch.from_numpy(np.arange(length, dtype=np.float32))
        for _ in range(6):
            state = self.cell(torch.cat([point, seen], 1), state)
            weight, sharpness, advance = self.window(state[0]).exp().unsqueeze(2).chunk(3, 1)
            where = where + advance
            seen = (
                (weight * torch.exp(-sharpness * (where - places) ** 2)).sum(1, keepdim=True).bmm(text)[:, 0]
            )
            lift, odds, mean, spread = self.out(state[0]).split([1, 3, 6, 6], 1)
            parts = torch.distributions.Normal(mean.view(rows, 3, 2), spread.view(rows, 3, 2).exp())
            mixture = torch.distributions.MixtureSameFamily(
                torch.distributions.Categorical(logits=odds), torch.distributions.Independent(parts, 1)
            )
            point = torch.cat([torch.bernoulli(lift.sigmoid()), mixture.sample()], 1)
            strokes.append(point)
        return torch.stack(strokes, 1)
