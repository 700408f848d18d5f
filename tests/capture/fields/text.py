import numpy as np
import torch
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import PackedSequence, pack_padded_sequence, pad_packed_sequence

from .common import Model, counts, padded_words, words


class _Tagger:
    def build(self):
        self.embed, self.tags = nn.Embedding(30, 6, padding_idx=0), nn.Linear(8, 5)
        self.lstm = nn.LSTM(6, 4, bidirectional=True, batch_first=True)
        self.moves, self.first, self.last = (nn.Parameter(torch.randn(*n)) for n in ((5, 5), (5,), (5,)))

    def emissions(self, ids):
        return self.tags(self.lstm(self.embed(ids))[0])


class MaskedViterbi(_Tagger, Model):
    """As the CRF packages decode: a masked forward sweep, and a walk back for each row."""

    takes_batches = False

    def __init__(self):
        super().__init__()
        self.build()

    def inputs(self, rows, length):
        ids, _ = padded_words(rows, length)
        return ids, ids > 0

    def forward(self, ids, mask):
        if not mask[:, 0].all():
            raise ValueError("the first position must be on")
        local, mask = self.emissions(ids).transpose(0, 1), mask.transpose(0, 1)
        score, history = self.first + local[0], []
        for k in range(1, mask.shape[0]):
            best, origins = (score.unsqueeze(2) + self.moves + local[k].unsqueeze(1)).max(dim=1)
            score = torch.where(mask[k].unsqueeze(1), best, score)
            history.append(origins)
        score += self.last
        ends, paths = mask.long().sum(dim=0) - 1, []
        for row in range(mask.shape[1]):
            path = [score[row].max(dim=0)[1].item()]
            for origins in reversed(history[: ends[row]]):
                path.append(origins[row][path[-1]].item())
            path.reverse()
            paths.append(path)
        return torch.tensor(paths)


class ViterbiInLists(_Tagger, Model):
    """An inner loop over the tags, and a walk back through lists."""

    takes_batches, lengths = False, (9, 1, 3, 60)

    def __init__(self):
        super().__init__()
        self.build()

    def inputs(self, rows, length):
        return (words(rows, length),)

    def forward(self, ids):
        scores, pointers = torch.full((1, 5), -10000.0), []
        scores[0][3] = 0
        for local in self.emissions(ids)[0]:
            bests, origins = zip(*((scores + self.moves[tag]).max(1) for tag in range(5)))
            scores = (torch.cat(bests) + local).view(1, -1)
            pointers.append(torch.cat(origins).tolist())
        path = [tag := scores.argmax().item()]
        for origins in reversed(pointers):
            path.append(tag := origins[tag])
        return scores.max(1).values, torch.tensor([path[-2::-1]])


class ViterbiInBuffers(_Tagger, Model):
    """The pointers go into a tensor, and the walk back gathers for the whole batch."""

    def __init__(self):
        super().__init__()
        self.build()

    def inputs(self, rows, length):
        return padded_words(rows, length)

    def forward(self, ids, lengths):
        local, mask = self.emissions(ids), (ids != 0).float()
        rows, steps, tags = local.shape
        pointers, score = torch.zeros(rows, steps, tags, dtype=torch.long), self.first.expand(rows, tags)
        totals = torch.zeros(rows, steps, tags)
        totals[:, 0, :] = local[:, 0]
        for t in range(steps):
            on = mask[:, t].unsqueeze(1)
            best, pointers[:, t, :] = (score.unsqueeze(1) + self.moves).max(dim=-1)
            best += local[:, t]
            score = best * on + score * (1 - on)
        for t in range(1, steps):
            totals[:, t, :] = torch.logsumexp(totals[:, t - 1, :, None] + self.moves, dim=1) + local[:, t]
        total = torch.gather(totals, 1, lengths.view(rows, 1, 1).expand(rows, 1, tags) - 1).logsumexp(-1)
        path, tag = torch.zeros(steps, rows, dtype=torch.long), score.argmax(-1)
        for t in range(steps - 1, -1, -1):
            path[t] = tag * mask[:, t].long()
            tag = torch.where(mask[:, t] > 0, pointers[:, t].gather(1, tag.view(-1, 1)).view(-1), tag)
        return path.t(), total


class ViterbiBackInNumpy(_Tagger, Model):
    takes_batches = False

    def __init__(self):
        super().__init__()
        self.build()

    def inputs(self, rows, length):
        return (words(rows, length),)

    def forward(self, ids):
        score, pointers = self.first[None], []
        for local in self.emissions(ids).unbind(1):
            score, origins = (score.unsqueeze(1) + self.moves).max(dim=-1)
            score = score + local
            pointers.append(origins)
        pointers, path = torch.stack(pointers, 1).cpu().numpy(), [score[0].argmax().item()]
        for origins in reversed(pointers[0]):
            path.append(origins[path[-1]])
        return torch.LongTensor([path[-2::-1]])


class CharactersThenWords(Model):
    """Each word's characters are a packed sequence of their own."""

    takes_batches = False

    def __init__(self):
        super().__init__()
        self.letters, self.embed = nn.Embedding(30, 4), nn.Embedding(30, 4)
        self.spell = nn.LSTM(4, 3, bidirectional=True, batch_first=True)
        self.lstm, self.out = nn.LSTM(10, 8, batch_first=True), nn.Linear(8, 5)

    def inputs(self, rows, length):
        letters = words(rows * length, 7) * (torch.arange(7) < torch.randint(1, 8, (rows * length, 1)))
        return words(rows, length), letters.view(rows, length, 7)

    def forward(self, ids, letters):
        flat = letters.view(-1, letters.size(-1))
        sizes, order = flat.ne(0).sum(-1).sort(0, descending=True)
        _, (hidden, _) = self.spell(pack_padded_sequence(self.letters(flat[order]), sizes.cpu(), True))
        spelled = torch.cat(torch.unbind(hidden), -1)[order.sort(0)[1]].view(*ids.shape, -1)
        return self.out(self.lstm(torch.cat([self.embed(ids), spelled], -1))[0])


class BiaffineParser(Model):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(30, 6), nn.LSTM(6, 4, 2, bidirectional=True, batch_first=True)
        self.head, self.child, self.weight = (
            nn.Linear(8, 5),
            nn.Linear(8, 5),
            nn.Parameter(torch.randn(3, 6, 5)),
        )

    def inputs(self, rows, length):
        return padded_words(rows, length)[:1]

    def forward(self, ids):
        mask = ids.ne(0)
        ids = ids.masked_fill(ids.ge(25), 1)
        packed = pack_padded_sequence(self.embed(ids), mask.sum(1).tolist(), True, False)
        packed = packed._replace(data=packed.data * 0.5)
        x, _ = pad_packed_sequence(self.lstm(packed)[0], True, total_length=ids.shape[1])
        child = F.leaky_relu(self.child(x), 0.1)
        child = torch.cat((child, torch.ones_like(child[..., :1])), -1)
        scores = torch.einsum("bxi,oij,byj->boxy", child, self.weight, self.head(x)).permute(0, 2, 3, 1)
        arcs = scores[..., 0].masked_fill_(~mask.unsqueeze(1), float("-inf"))
        arcs.diagonal(0, 1, 2)[:, 1:].fill_(float("-inf"))
        heads = arcs.argmax(-1)
        return heads, scores.argmax(-1).gather(-1, heads.unsqueeze(-1)).squeeze(-1)


class AttentionOverWordsAndSentences(Model):
    """A hierarchical classifier, which works on the data of packed sequences."""

    def __init__(self):
        super().__init__()
        self.embed, self.score, self.out = nn.Embedding(30, 6), nn.Linear(8, 1), nn.Linear(8, 3)
        self.words = nn.GRU(6, 4, bidirectional=True, batch_first=True)
        self.sentences = nn.GRU(8, 4, bidirectional=True, batch_first=True)

    def inputs(self, rows, length):
        return words(rows, length * 5).view(rows, length, 5), counts(rows, length)

    def forward(self, documents, lengths):
        packed = pack_padded_sequence(documents, lengths.tolist(), batch_first=True, enforce_sorted=False)
        x = self.words(self.embed(packed.data))[0]
        x = (x * self.score(x).softmax(1)).sum(1)
        x = self.sentences(PackedSequence(x, *packed[1:]))[0]
        scores = self.score(torch.tanh(x.data)).squeeze(1)
        weights = PackedSequence(torch.exp(scores - scores.max()), *x[1:])
        weights, _ = pad_packed_sequence(weights, batch_first=True)
        weights = weights / torch.sum(weights, dim=1, keepdim=True)
        return self.out((pad_packed_sequence(x, batch_first=True)[0] * weights.unsqueeze(2)).sum(dim=1))


class SortedInNumpy(Model):
    """InferSent: it sorts by length itself, and pools by the maximum."""

    def __init__(self):
        super().__init__()
        self.lstm = nn.LSTM(6, 4, bidirectional=True)

    def inputs(self, rows, length):
        return torch.randn(length, rows, 6), counts(rows, length).flip(0)

    def forward(self, x, lengths):
        lengths = lengths.numpy()
        ordered, order = np.sort(lengths)[::-1].copy(), np.argsort(-lengths)
        x = pack_padded_sequence(x.index_select(1, torch.from_numpy(order)), ordered)
        x = pad_packed_sequence(self.lstm(x)[0])[0].index_select(1, torch.from_numpy(np.argsort(order)))
        mean = torch.sum(x, 0) / torch.FloatTensor(lengths.copy()).unsqueeze(1)
        x[x == 0] = -1e9
        return torch.cat([torch.max(x, 0)[0], mean], 1)


class ConcatPooling(Model):
    """ULMFiT: weights that are set at each call, and three kinds of pooling."""

    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(30, 6), nn.LSTM(6, 8, batch_first=True)
        self.raw = nn.Parameter(self.lstm.weight_hh_l0.data.clone())
        self.head = nn.Sequential(nn.BatchNorm1d(24), nn.Dropout(), nn.Linear(24, 3))

    def inputs(self, rows, length):
        return (words(rows, length),)

    def forward(self, ids):
        self.lstm.weight_hh_l0.data = F.dropout(self.raw, 0.5, self.training)
        x, _ = self.lstm(self.embed(ids))
        pools = [
            f(x.transpose(1, 2), 1).view(len(ids), -1) for f in (F.adaptive_max_pool1d, F.adaptive_avg_pool1d)
        ]
        return self.head(torch.cat([x[:, -1], *pools], 1))


class OrderedNeurons(Model):
    """ON-LSTM: stacked cells of its own, whose states are lists."""

    def __init__(self):
        super().__init__()
        self.into = nn.ModuleList(nn.Linear(6, 28) for _ in range(2))
        self.back = nn.ModuleList(nn.Linear(6, 28) for _ in range(2))

    def inputs(self, rows, length):
        return (torch.randn(length, rows, 6),)

    def forward(self, x):
        length, rows, _ = x.size()
        states, distances = [(x.new(rows, 6).zero_(), x.new(rows, 2, 3).zero_()) for _ in self.into], []
        for layer in range(2):
            outputs, depths, given = [None] * length, [None] * length, self.into[layer](x)
            for t in range(length):
                hidden, cell = states[layer]
                gates = given[t] + self.back[layer](hidden)
                write, keep = (torch.cumsum(F.softmax(g, dim=-1), dim=-1) for g in gates[:, :4].chunk(2, 1))
                out, new, admit, forget = gates[:, 4:].view(-1, 8, 3).chunk(4, 1)
                depths[t], write, keep = 1.0 - keep.sum(dim=-1) / 2, 1.0 - write[:, :, None], keep[:, :, None]
                both = write * keep
                cell = (forget.sigmoid() * both + keep - both) * cell + (admit.sigmoid() * both) * new.tanh()
                states[layer] = (out.sigmoid() * cell.tanh()).view(-1, 6), cell
                outputs[t] = states[layer][0]
            x = torch.stack(outputs)
            distances.append(torch.stack(depths))
        return x, torch.stack(distances)


class QuasiRecurrent(Model):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(12, 15)

    def inputs(self, rows, length):
        return (torch.randn(length, rows, 6),)

    def forward(self, x):
        earlier = [x[:1] * 0]
        if len(x) > 1:
            earlier.append(x[:-1])
        new, forget, out = self.linear(torch.cat([x, torch.cat(earlier, 0)], 2)).chunk(3, dim=2)
        forget, previous, states = forget.sigmoid(), None, []
        gates = forget.split(1, dim=0)
        for k, state in enumerate((forget * new.tanh()).split(1, dim=0)):
            if previous is not None:
                state = state + (1 - gates[k]) * previous
            states.append(previous := state.view(state.size()[1:]))
        return out.sigmoid() * torch.stack(states)


class AlignedSentencePairs(Model):
    """ESIM, and a span picked as reading comprehension does."""

    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(30, 6), nn.LSTM(6, 4, bidirectional=True, batch_first=True)
        self.compose = nn.GRU(32, 2, batch_first=True)

    def inputs(self, rows, length):
        return padded_words(rows, length)[0], words(rows, length // 2 + 3)

    def forward(self, passage, question):
        a, b = (self.lstm(self.embed(ids))[0] for ids in (passage, question))
        similar, mask = a.bmm(b.transpose(2, 1).contiguous()), (question != 0).float()
        while mask.dim() < similar.dim():
            mask = mask.unsqueeze(1)
        flat = mask.expand_as(similar).contiguous().view(-1, similar.size()[-1])
        weights = F.softmax(similar.view(-1, similar.size()[-1]) * flat, dim=-1) * flat
        aligned = (weights / (weights.sum(dim=-1, keepdim=True) + 1e-13)).view(*similar.size()).bmm(b)
        x = self.compose(torch.cat([a, aligned, a - aligned, a * aligned], dim=-1))[0]
        x.data.masked_fill_(passage.eq(0).unsqueeze(2).data, -float("inf"))
        first, last = x.softmax(1).unbind(2)
        spans = torch.stack([torch.ger(p, q).triu_().tril_(4) for p, q in zip(first, last)]).flatten(1)
        return spans.max(1).values, spans.argmax(1) // passage.size(1), spans.argmax(1) % passage.size(1)


class PointerNetwork(Model):
    """It points at each input once, so it turns as often as the input is long."""

    lengths = (11, 1, 4, 40)

    def __init__(self):
        super().__init__()
        self.encoder, self.cell = nn.LSTM(6, 8, batch_first=True), nn.LSTMCell(6, 8)
        self.keys, self.query, self.v = nn.Conv1d(8, 8, 1), nn.Linear(8, 8), nn.Parameter(torch.randn(8))

    def forward(self, points):
        memory, (hidden, cell) = self.encoder(points)
        rows, count, _ = points.size()
        state, x, keys = (hidden[-1], cell[-1]), points.new_zeros(rows, 6), self.keys(memory.permute(0, 2, 1))
        visited, tour = torch.zeros(rows, count, dtype=torch.bool), []
        for _ in range(count):
            state = self.cell(x, state)
            scores = torch.matmul(self.v, torch.tanh(keys + self.query(state[0]).unsqueeze(2)))
            scores[visited] = -np.inf
            tour.append(scores.softmax(1).max(1)[1])
            visited = visited.clone()
            visited[list(range(rows)), tour[-1]] = True
            x = points[torch.arange(rows), tour[-1].data, :]
        return torch.stack(tour, 1)


class WordsFromPieces(Model):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm = nn.Embedding(30, 8), nn.LSTM(16, 8, batch_first=True)

    def inputs(self, rows, length):
        return (words(rows, length),)

    def forward(self, pieces):
        x = self.embed(pieces)
        word = (pieces % 3 == 0).cumsum(1).clamp(max=pieces.size(1) - 1)[..., None].expand_as(x)
        pooled = [
            torch.zeros_like(x).scatter_reduce(1, word, x, kind, include_self=False)
            for kind in ("mean", "amax")
        ]
        return self.lstm(torch.cat(pooled, -1))[0]


def _best_place(scores):
    return torch.max(scores, 1)[1].item()


class ViterbiByAppending(ViterbiInLists):
    """Each pointer is read out alone, and the walk back indexes plain lists."""

    def forward(self, ids):
        scores, pointers = torch.full((1, 5), -10000.0), []
        scores[0][3] = 0
        for local in self.emissions(ids)[0]:
            origins, bests = [], []
            for tag in range(5):
                offers = scores + self.moves[tag]
                origins.append(_best_place(offers))
                bests.append(offers[0][origins[-1]].view(1))
            scores = (torch.cat(bests) + local).view(1, -1)
            pointers.append(origins)
        tag = _best_place(scores)
        total, path = scores[0][tag], [tag]
        for origins in reversed(pointers):
            tag = origins[tag]
            path.append(tag)
        assert path.pop() == 3
        path.reverse()
        return total[None], torch.tensor([path])
