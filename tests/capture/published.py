"""Small decoders in the manner of well-known tutorials and toolkits."""

import dataclasses
import math

import torch
from torch import nn
from torch.autograd import Variable
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

V, E, H = 43, 10, 22


class Base(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out = nn.Embedding(V, E), nn.Linear(H, V)

    def inputs(self, rows, length):
        return (torch.randint(3, V, (rows, length)),)


def padded(rows, length):
    lengths = torch.randint(1, length + 1, (rows,))
    lengths[0] = length
    return torch.randint(3, V, (rows, length)) * (torch.arange(length) < lengths[:, None]), lengths


class PositionByPosition(Base):
    """The encoder is called once for each token, into a buffer of a fixed size."""

    def __init__(self):
        super().__init__()
        self.encoder, self.where = nn.GRU(E, H), nn.Linear(E + H, 50)
        self.combine, self.gru = nn.Linear(E + H, H), nn.GRU(H, H)

    def start(self, source):
        hidden, outputs = torch.zeros(1, 1, H), torch.zeros(50, H)
        for t in range(source.size(1)):
            output, hidden = self.encoder(self.embed(source[0, t]).view(1, 1, -1), hidden)
            outputs[t] += output[0, 0]
        return hidden, outputs

    def step(self, token, state):
        hidden, outputs = state
        word = self.embed(token).view(1, 1, -1)
        weights = F.softmax(self.where(torch.cat((word[0], hidden[0]), 1)), dim=1)
        context = torch.bmm(weights.unsqueeze(0), outputs.unsqueeze(0))
        output = F.relu(self.combine(torch.cat((word[0], context[0]), 1)).unsqueeze(0))
        output, hidden = self.gru(output, hidden)
        return F.log_softmax(self.out(output[0]), dim=1), (hidden, outputs)


class CellsBothWays(Base):
    def __init__(self):
        super().__init__()
        self.ahead, self.above, self.back = nn.GRUCell(E, H), nn.GRUCell(H, H), nn.GRUCell(E, H)
        self.cell = nn.GRUCell(E + H, H)

    def start(self, source):
        words, forward, backward = self.embed(source), [], []
        low = high = back = words.new_zeros(len(source), H)
        for word in words.unbind(1):
            low = self.ahead(word, low)
            high = self.above(low.tanh(), high)
            forward.append(high)
        for t in reversed(range(source.shape[1])):
            back = self.back(words[:, t], back)
            backward.insert(0, back)
        return high + back, torch.stack(forward, 1) + torch.stack(backward, 1)

    def step(self, token, state):
        hidden, memory = state
        weights = (memory @ hidden[:, :, None] / math.sqrt(H)).softmax(1)
        hidden = self.cell(torch.cat([self.embed(token), (weights.mT @ memory)[:, 0]], 1), hidden)
        return self.out(hidden), (hidden, memory)


class RepeatedVector(Base):
    """The energy vector is repeated for bmm, and the lengths come from the padding."""

    def __init__(self):
        super().__init__()
        self.encoder, self.mix = nn.GRU(E, H, bidirectional=True), nn.Linear(2 * H, H)
        self.v, self.gru = nn.Parameter(torch.randn(H)), nn.GRU(E + H, H)

    def inputs(self, rows, length):
        return padded(rows, length)[:1]

    def start(self, source):
        lengths, order = (source != 0).sum(1).sort(descending=True)
        packed = pack_padded_sequence(self.embed(source[order].t()), [int(n) for n in lengths])
        self.encoder.flatten_parameters()
        memory, hidden = self.encoder(packed)
        memory = pad_packed_sequence(memory)[0][:, order.argsort()]
        return hidden[:1], memory[..., :H] + memory[..., H:], source[:, : len(memory)] != 0

    def step(self, token, state):
        hidden, memory, mask = state
        tiled = hidden[-1].repeat(memory.size(0), 1, 1).transpose(0, 1)
        energy = torch.tanh(self.mix(torch.cat([tiled, memory.transpose(0, 1)], 2))).transpose(1, 2)
        scores = torch.bmm(self.v.repeat(memory.size(1), 1).unsqueeze(1), energy).squeeze(1)
        context = (
            F.softmax(scores.masked_fill(mask == 0, -1e10), dim=1).unsqueeze(1).bmm(memory.transpose(0, 1))
        )
        output, hidden = self.gru(torch.cat([self.embed(token)[None], context.transpose(0, 1)], 2), hidden)
        return self.out(output.squeeze(0)), (hidden, memory, mask)


@dataclasses.dataclass
class PointerState:
    hidden: torch.Tensor
    memory: torch.Tensor
    source: torch.Tensor
    mask: torch.Tensor
    coverage: torch.Tensor | None = None


class PointerWithCoverage(Base):
    scores = "probabilities"

    def __init__(self):
        super().__init__()
        self.encoder, self.cell = nn.GRU(E, H, batch_first=True), nn.GRUCell(E, H)
        self.key, self.query, self.cover = nn.Linear(H, H), nn.Linear(H, H), nn.Linear(1, H)
        self.energy, self.gate = nn.Linear(H, 1), nn.Linear(2 * H, 1)

    def inputs(self, rows, length):
        source = padded(rows, length)[0]
        return source, (source != 0).float()

    def start(self, source, mask):
        memory, hidden = self.encoder(self.embed(source))
        return PointerState(hidden[0], memory, source, mask)

    def step(self, token, state):
        rows, length, _ = state.memory.size()
        state.hidden = self.cell(self.embed(token), state.hidden)
        query = self.query(state.hidden).unsqueeze(1).expand(rows, length, H).contiguous().view(-1, H)
        features = self.key(state.memory.reshape(-1, H)) + query
        if state.coverage is None:
            state.coverage = torch.zeros(rows, length)
        features = features + self.cover(state.coverage.view(-1, 1))
        weights = F.softmax(self.energy(features.tanh()).view(-1, length), dim=1) * state.mask
        weights = weights / weights.sum(1, keepdim=True)
        state.coverage += weights
        context = torch.bmm(weights.unsqueeze(1), state.memory).view(-1, H)
        own = torch.sigmoid(self.gate(torch.cat([context, state.hidden], 1)))
        words = own * F.softmax(self.out(state.hidden + context), 1)
        return words.scatter_add(1, state.source, (1 - own) * weights), state


class ConvolutionBank(Base):
    """A bank of convolutions, pooling, a residual and highways in front of a BiGRU."""

    def __init__(self):
        super().__init__()
        self.bank = nn.ModuleList(
            nn.Sequential(nn.Conv1d(E, 5, k, padding=k // 2, bias=False), nn.ReLU(), nn.BatchNorm1d(5))
            for k in range(1, 5)
        )
        self.pool, self.project = nn.MaxPool1d(2, 1, 1), nn.Conv1d(20, E, 3, padding=1)
        self.highways = nn.ModuleList(nn.Linear(E, 2 * E) for _ in range(2))
        self.encoder, self.cell = (
            nn.GRU(E, H // 2, batch_first=True, bidirectional=True),
            nn.GRUCell(E + H, H),
        )
        self.query, self.v = nn.Linear(H, H), nn.Linear(H, 1, bias=False)

    def inputs(self, rows, length):
        return padded(rows, length)

    def start(self, source, lengths):
        words, length = self.embed(source), source.size(-1)
        x = torch.cat([conv(words.transpose(1, 2))[:, :, :length] for conv in self.bank], 1)
        x = self.project(self.pool(x)[:, :, :length]).transpose(1, 2)
        x += words
        for highway in self.highways:
            new, gate = highway(x).chunk(2, -1)
            x = new.relu() * gate.sigmoid() + x * (1.0 - gate.sigmoid())
        memory = self.encoder(x)[0]
        mask = memory.data.new(memory.size(0), memory.size(1)).byte().zero_()
        for row, n in enumerate(lengths):
            mask[row][:n] = 1
        return Variable(memory.data.new(len(source), H).zero_()), memory, mask == 0

    def step(self, token, state):
        hidden, memory, mask = state
        scores = self.v(torch.tanh(self.query(hidden)[:, None] + memory)).squeeze(-1)
        scores[mask] = -float("inf")
        context = torch.bmm(F.softmax(scores, 1).unsqueeze(1), memory).squeeze(1)
        hidden = self.cell(torch.cat((self.embed(token), context), -1), hidden)
        return self.out(hidden), (hidden, memory, mask)


class TwoSources(Base):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.GRU(E, H, batch_first=True), nn.GRU(3, H, batch_first=True)
        self.speakers, self.cell, self.general = nn.Embedding(4, H), nn.GRUCell(E + H, H), nn.Linear(H, H)

    def inputs(self, rows, length):
        frames = torch.randn(rows, 2 * length + 1, 3)
        counts = torch.randint(1, frames.size(1) + 1, (rows,))
        return *padded(rows, length), frames, counts, torch.randint(1, 4, (rows,))

    @staticmethod
    def encoded(gru, x, lengths):
        memory, last = gru(pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False))
        memory = pad_packed_sequence(memory, batch_first=True)[0]
        if memory.size(1) < x.size(1):
            memory = F.pad(memory, (0, 0, 0, x.size(1) - memory.size(1)))
        return memory, last[0], torch.arange(x.size(1))[None] >= lengths[:, None]

    def start(self, source, lengths, frames, counts, speaker):
        a, b = (
            self.encoded(self.first, self.embed(source), lengths),
            self.encoded(self.second, frames, counts),
        )
        return a[1] + b[1] + self.speakers(speaker), torch.cat([a[0], b[0]], 1), torch.cat([a[2], b[2]], 1)

    def step(self, token, state):
        hidden, memory, mask = state
        scores = torch.einsum("bh,bth->bt", self.general(hidden), memory) + mask * -1e9
        context = torch.einsum("bt,bth->bh", scores.softmax(-1), memory)
        hidden = self.cell(torch.cat([self.embed(token), context], 1), hidden)
        return self.out(hidden), (hidden, memory, mask)


class TextInPictures(Base):
    """Channels first, with the length last; the token becomes a one-hot by scatter."""

    def __init__(self):
        super().__init__()
        self.cnn = nn.Sequential(
            nn.Conv2d(2, 6, 3, 1, 1), nn.ReLU(True), nn.MaxPool2d((2, 1)), nn.BatchNorm2d(6)
        )
        self.encoder, self.cell = nn.GRU(24, H, batch_first=True), nn.GRUCell(H + V, H)
        self.key, self.query, self.score = nn.Linear(H, H, bias=False), nn.Linear(H, H), nn.Linear(H, 1)

    def inputs(self, rows, length):
        return (torch.randn(rows, 2, 8, length),)

    def start(self, image):
        features = self.cnn(image)
        rows, channels, height, width = features.size()
        memory = self.encoder(features.view(rows, channels * height, width).permute(0, 2, 1))[0]
        return torch.FloatTensor(rows, H).fill_(0), memory

    def step(self, token, state):
        hidden, memory = state
        hot = torch.FloatTensor(token.size(0), V).zero_().scatter_(1, token.unsqueeze(1), 1)
        weights = F.softmax(self.score(torch.tanh(self.key(memory) + self.query(hidden).unsqueeze(1))), dim=1)
        hidden = self.cell(
            torch.cat([torch.bmm(weights.permute(0, 2, 1), memory).squeeze(1), hot], 1), hidden
        )
        return self.out(hidden), (hidden, memory)


class FixedWidth(Base):
    def __init__(self):
        super().__init__()
        self.latent, self.gru = nn.Linear(9 * E, H), nn.GRU(E + H, H, 2, batch_first=True)
        self.first = nn.Parameter(torch.randn(2, 1, H))

    def inputs(self, rows, length):
        return (torch.randint(3, V, (rows, 9)),)

    def start(self, source):
        return self.first.expand(-1, len(source), -1), F.selu(self.latent(self.embed(source).flatten(1)))

    def step(self, token, state):
        output, hidden = self.gru(
            torch.cat([self.embed(token), state[1]], -1)[:, None], state[0].contiguous()
        )
        return self.out(output), (hidden, state[1])


class StateInBuffers(Base):
    """All state is on the module: written in place, two steps old, or a counter."""

    def __init__(self):
        super().__init__()
        self.cell, self.places, self.seen = nn.GRUCell(E, H), nn.Embedding(500, E), []
        self.register_buffer("hidden", torch.zeros(1, H))

    def start(self, source):
        self.hidden.zero_()
        self.old = self.older = self.embed(source).mean(1)
        self.position, self.used = torch.zeros(1, dtype=torch.long), torch.zeros(1, V)

    def step(self, token, state):
        word = self.embed(token)
        self.hidden.copy_(self.cell(word + self.older + self.places(self.position), self.hidden))
        self.older, self.old = self.old, word
        self.position += 1
        self.used[0, token] += 1
        self.seen.append(self.hidden.clone())
        return self.out(self.hidden) - self.used, None


class FirstStepDiffers(Base):
    def __init__(self):
        super().__init__()
        self.gru, self.context = nn.GRU(E, H, batch_first=True), nn.Linear(E, H)

    def start(self, source):
        return {"summary": self.embed(source).sum(1), "hidden": None}

    def step(self, token, state):
        word = self.embed(token)
        if state["hidden"] is None:
            state = {**state, "opening": word.tanh()}
            word = word + state["summary"]
        output, hidden = self.gru(word[:, None], state["hidden"])
        return self.out(output[:, 0] + self.context(state["opening"])), {**state, "hidden": hidden}


class CharactersOfWords(Base):
    """A GRU over each word's characters, so one row holds many sequences."""

    def __init__(self):
        super().__init__()
        self.letters = nn.GRU(E, H // 2, batch_first=True, bidirectional=True)
        self.words, self.cell = nn.GRU(H, H, bias=False, batch_first=True), nn.LSTMCell(E, H)

    def inputs(self, rows, length):
        return (torch.randint(3, V, (rows, length, 5)),)

    def start(self, source):
        rows, words, letters = source.shape
        last = self.letters(self.embed(source.view(-1, letters)))[1]
        hidden = self.words(last.transpose(0, 1).reshape(rows, words, -1))[0][:, -1]
        return hidden, torch.zeros_like(hidden)

    def step(self, token, state):
        state = self.cell(self.embed(token), state)
        return self.out(state[0]), state


class ScoresOneByOne(Base):
    """Lengths go through NumPy, and both the encoder and the attention loop over positions."""

    def __init__(self):
        super().__init__()
        self.low, self.high = nn.GRU(E, H, batch_first=True), nn.GRU(H, H, batch_first=True)
        self.general, self.cell = nn.Linear(H, H), nn.GRUCell(E + H, H)

    def inputs(self, rows, length):
        return padded(rows, length)

    def start(self, source, lengths):
        packed = pack_padded_sequence(self.embed(source), list(lengths.cpu().numpy()), batch_first=True)
        low = pad_packed_sequence(self.low(packed)[0], True, total_length=source.size(1))[0]
        memory, mask, hidden = torch.zeros_like(low), torch.zeros(source.shape), None
        for t in range(source.size(1)):
            output, hidden = self.high(low[:, t : t + 1], hidden)
            memory[:, t] = output[:, 0]
        for row in range(len(source)):
            if lengths[row] < source.size(1):
                mask[row, lengths[row] :] = -math.inf
        return hidden[0], memory, mask

    def step(self, token, state):
        hidden, memory, mask = state
        energies = Variable(torch.zeros(memory.shape[:2]))
        for row in range(len(memory)):
            for t in range(memory.size(1)):
                energies[row, t] = hidden[row].dot(self.general(memory[row, t]))
        context = (energies + mask).softmax(1)[:, None].bmm(memory)[:, 0]
        hidden = self.cell(torch.cat([self.embed(token), context], 1), hidden)
        return self.out(hidden), (hidden, memory, mask)


MODELS = [
    ScoresOneByOne,
    PositionByPosition,
    CellsBothWays,
    RepeatedVector,
    PointerWithCoverage,
    ConvolutionBank,
    TwoSources,
    TextInPictures,
    FixedWidth,
    StateInBuffers,
    FirstStepDiffers,
    CharactersOfWords,
]
