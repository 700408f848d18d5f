"""Functions as people write them. Each factory gives a function and its calls, as (args, kwargs)."""

import dataclasses
import heapq
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

PAD, BOS, EOS, VOCAB, WIDE = 0, 1, 2, 30, 24
WORDS = ["<pad>", "<s>", "</s>", *(f"w{k}" for k in range(3, VOCAB))]
IDS = {word: k for k, word in enumerate(WORDS)}
WHOLE, PARTLY, SAMPLING = {}, {}, {}


def among(group):
    def add(factory):
        group[factory.__name__] = factory
        return factory

    return add


def ready(model, eos_bias=0.0):
    """With weights large enough for the state to matter."""
    with torch.no_grad():
        for weight in model.parameters():
            weight *= 3
        if eos_bias:
            model.out.bias[EOS] += eos_bias
    return model.eval()


def padded(*lengths):
    lengths = torch.tensor(lengths)
    tokens = torch.randint(3, VOCAB, (len(lengths), int(lengths.max())))
    return tokens * (torch.arange(tokens.shape[1]) < lengths[:, None])


def sources():
    return [padded(*lengths) for lengths in ((7, 4, 6), (2, 9), (25, 3, 11, 8, 1), (6, 6), (12, 9, 5))]


def lone_sources():
    return [padded(length) for length in (6, 2, 19, 1, 9, 4, 12, 8)]


def each(values, **kwargs):
    return [((value,), kwargs) for value in values]


def texts():
    return [" ".join(WORDS[k] for k in row[0]) for row in lone_sources()]


class Seq2Seq(nn.Module):
    """Batch-first, with additive attention. Subclasses add a way to decode."""

    def __init__(self):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, WIDE, padding_idx=PAD)
        self.encoder = nn.GRU(WIDE, WIDE // 2, batch_first=True, bidirectional=True)
        self.key, self.query, self.energy = nn.Linear(WIDE, WIDE), nn.Linear(WIDE, WIDE), nn.Linear(WIDE, 1)
        self.cell, self.out = nn.GRUCell(2 * WIDE, WIDE), nn.Linear(WIDE, VOCAB)

    def encode(self, source):
        lengths = (source != PAD).sum(1).cpu()
        packed = pack_padded_sequence(self.embed(source), lengths, batch_first=True, enforce_sorted=False)
        memory, last = self.encoder(packed)
        memory, _ = pad_packed_sequence(memory, batch_first=True, total_length=source.size(1))
        return memory, torch.cat([last[0], last[1]], 1)

    def step(self, token, hidden, memory, mask):
        scores = self.energy(torch.tanh(self.key(memory) + self.query(hidden).unsqueeze(1))).squeeze(2)
        weights = F.softmax(scores.masked_fill(~mask, float("-inf")), 1)
        context = torch.bmm(weights.unsqueeze(1), memory).squeeze(1)
        hidden = self.cell(torch.cat([self.embed(token), context], 1), hidden)
        return self.out(hidden), hidden, weights


class TimeMajorLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.drop = nn.Embedding(VOCAB, WIDE), nn.Dropout(0.3)
        self.encoder, self.decoder = nn.LSTM(WIDE, WIDE, 2), nn.LSTM(WIDE, WIDE, 2)
        self.out = nn.Linear(WIDE, VOCAB)


@among(WHOLE)
def a_list_of_tokens_until_all_have_ended():
    class Model(Seq2Seq):
        @torch.no_grad()
        def generate(self, source, max_len=30):
            memory, hidden = self.encode(source)
            tokens, done = [source.new_full((len(source),), BOS)], torch.zeros(len(source), dtype=torch.bool)
            for _ in range(max_len):
                logits, hidden, _ = self.step(tokens[-1], hidden, memory, source != PAD)
                tokens.append(logits.argmax(-1).masked_fill(done, PAD))
                done |= tokens[-1] == EOS
                if done.all():
                    break
            return torch.stack(tokens, 1)

    limits = [((padded(5, 8), n), {}) for n in (1, 2, 3, 70)]
    return ready(Model(), 1).generate, limits + each(sources())


@among(WHOLE)
def a_buffer_of_tokens():
    class Model(Seq2Seq):
        def generate(self, source, max_len=25):
            memory, hidden = self.encode(source)
            result = torch.full((source.size(0), max_len), PAD, dtype=torch.long, device=source.device)
            token = torch.full((source.size(0),), BOS, dtype=torch.long)
            finished = torch.zeros_like(token, dtype=torch.bool)
            for t in range(max_len):
                logits, hidden, _ = self.step(token, hidden, memory, source.ne(PAD))
                token = logits.argmax(dim=-1)
                result[:, t] = torch.where(finished, torch.full_like(token, PAD), token)
                finished = finished | token.eq(EOS)
                if bool(finished.all()):
                    break
            return result

    return ready(Model(), 1).generate, each(sources(), max_len=9) + each(sources())


@among(WHOLE)
def a_buffer_that_is_cut_at_the_last_turn():
    class Model(Seq2Seq):
        def generate(self, source, max_len=25):
            memory, hidden = self.encode(source)
            result = source.new_zeros(len(source), max_len + 1)
            result[:, 0] = BOS
            alive = torch.ones(len(source), dtype=torch.bool)
            for t in range(1, max_len + 1):
                logits, hidden, _ = self.step(result[:, t - 1], hidden, memory, source != PAD)
                result[:, t] = logits.argmax(1) * alive
                alive &= result[:, t] != EOS
                if not alive.any():
                    break
            return result[:, : t + 1]

    return ready(Model(), 1).generate, each(sources(), max_len=9) + each(sources())


@among(WHOLE)
def a_tensor_that_grows():
    class Model(Seq2Seq):
        def generate(self, source, max_len=30, eos=EOS):
            memory, hidden = self.encode(source)
            ys = torch.full((source.size(0), 1), BOS)
            unfinished = torch.ones(source.size(0), dtype=torch.long)
            for _ in range(max_len - 1):
                logits, hidden, _ = self.step(ys[:, -1], hidden, memory, source != PAD)
                token = logits.argmax(-1) * unfinished + PAD * (1 - unfinished)
                ys = torch.cat([ys, token[:, None]], dim=1)
                unfinished = unfinished.mul((token != eos).long())
                if unfinished.max() == 0:
                    break
            return ys

    return ready(Model(), 1).generate, each(sources(), max_len=9, eos=7) + each(sources())


@among(WHOLE)
def a_while_loop_with_lengths_and_scores():
    @dataclasses.dataclass
    class Output:
        tokens: torch.Tensor
        lengths: torch.Tensor
        score: torch.Tensor
        attention: torch.Tensor

    class Model(Seq2Seq):
        max_len = 22

        def generate(self, source):
            memory, hidden = self.encode(source)
            token, done = torch.full((len(source),), BOS), torch.zeros(len(source), dtype=torch.bool)
            lengths, score, tokens, looks, t = torch.zeros_like(token), torch.zeros(len(source)), [], [], 0
            while t < self.max_len and not done.all():
                logits, hidden, weights = self.step(token, hidden, memory, source != PAD)
                best, token = logits.log_softmax(-1).max(-1)
                score += best * ~done
                lengths += ~done
                done = done | (token == EOS)
                tokens.append(token)
                looks.append(weights)
                t += 1
            return Output(torch.stack(tokens, 1), lengths, score / lengths, torch.stack(looks, 1))

    return ready(Model(), 1).generate, each(sources())


@among(WHOLE)
def a_counter_held_to_an_argument():
    class Model(Seq2Seq):
        def generate(self, source, max_len=20):
            memory, hidden = self.encode(source)
            token, tokens = torch.full((len(source),), BOS), []
            while len(tokens) < max_len:
                logits, hidden, _ = self.step(token, hidden, memory, source != PAD)
                token = logits.argmax(-1)
                tokens.append(token.unsqueeze(1))
                if (token == EOS).all():
                    break
            return torch.cat(tokens, 1)

    return ready(Model(), 1).generate, each(sources(), max_len=9) + each(sources())


@among(WHOLE)
def a_time_major_buffer_of_scores():
    class Model(TimeMajorLSTM):
        def forward(self, source, steps):
            _, (hidden, cell) = self.encoder(self.drop(self.embed(source)))
            outputs = torch.zeros(steps, source.shape[1], VOCAB)
            token = torch.full((source.shape[1],), BOS)
            for t in range(1, steps):
                output, (hidden, cell) = self.decoder(self.embed(token.unsqueeze(0)), (hidden, cell))
                outputs[t] = self.out(output.squeeze(0))
                token = outputs[t].argmax(1)
            return outputs, (hidden, cell)

    return ready(Model()), [((source.t(), 6 + 5 * k), {}) for k, source in enumerate(sources())]


@among(WHOLE)
def a_bound_that_follows_the_source():
    class Model(Seq2Seq):
        def generate(self, source, max_len=None):
            max_len = max_len or 2 * source.size(1) + 5
            memory, hidden = self.encode(source)
            token, done, tokens = torch.full((len(source),), BOS), torch.zeros(len(source)).bool(), []
            for _ in range(max_len):
                logits, hidden, _ = self.step(token, hidden, memory, source != PAD)
                token = logits.argmax(-1)
                tokens.append(token)
                done |= token == EOS
                if done.sum().item() == len(source):
                    break
            return torch.stack(tokens).t()

    return ready(Model(), 1).generate, each(sources())


@among(WHOLE)
def a_list_of_ids_without_its_end():
    class Model(Seq2Seq):
        def generate(self, source, max_len=30):
            memory, hidden = self.encode(source)
            token, ids = torch.tensor([BOS]), []
            for _ in range(max_len):
                logits, hidden, _ = self.step(token, hidden, memory, source != PAD)
                token = logits.argmax(-1)
                if token.item() == EOS:
                    break
                ids.append(token.item())
            return ids

    return ready(Model(), 1).generate, each(lone_sources(), max_len=4) + each(lone_sources())


@among(WHOLE)
def a_list_of_ids_that_feeds_itself():
    class Model(Seq2Seq):
        def generate(self, source, max_len=30):
            memory, hidden = self.encode(source)
            ids, looks = [BOS], torch.zeros(max_len, 1, source.size(1))
            for i in range(max_len):
                logits, hidden, looks[i] = self.step(
                    torch.LongTensor([ids[-1]]), hidden, memory, source != PAD
                )
                ids.append(logits.argmax(1).item())
                if ids[-1] == EOS:
                    break
            return ids[1:], looks[: len(ids) - 1]

    return ready(Model(), 1).generate, each(lone_sources(), max_len=4) + each(lone_sources())


@among(WHOLE)
def tokens_and_scores_joined_at_each_turn():
    class Model(TimeMajorLSTM):
        def forward(self, source, length, max_length):
            _, state = self.encoder(pack_padded_sequence(self.embed(source), length))
            token = torch.ones(1, 1, dtype=torch.long) * BOS
            tokens, scores = torch.zeros([0], dtype=torch.long), torch.zeros([0])
            for _ in range(max_length):
                output, state = self.decoder(self.embed(token), state)
                score, token = torch.max(F.softmax(self.out(output[0]), 1), dim=1)
                tokens, scores = torch.cat((tokens, token), 0), torch.cat((scores, score), 0)
                token = torch.unsqueeze(token, 0)
            return tokens, scores

    calls = [((x.t(), torch.tensor([x.shape[1]]), 5 + 3 * k), {}) for k, x in enumerate(lone_sources())]
    return ready(Model()), calls


@among(WHOLE)
def a_captioner_with_a_fixed_number_of_turns():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.lstm = nn.Embedding(VOCAB, WIDE), nn.LSTM(WIDE, 32, batch_first=True)
            self.out, self.longest = nn.Linear(32, VOCAB), 150

        def sample(self, features, states=None):
            ids, inputs = [], features.unsqueeze(1)
            for _ in range(self.longest):
                hiddens, states = self.lstm(inputs, states)
                _, predicted = self.out(hiddens.squeeze(1)).max(1)
                ids.append(predicted)
                inputs = self.embed(predicted).unsqueeze(1)
            return torch.stack(ids, 1)

    return ready(Model()).sample, each(torch.randn(rows, WIDE) for rows in (2, 5, 3))


@among(WHOLE)
def a_forecast_of_any_horizon():
    lstm, cell, head = nn.LSTM(3, WIDE, batch_first=True), nn.LSTMCell(3, WIDE), nn.Linear(WIDE, 3)

    def forecast(history: np.ndarray, horizon: int = 12, damping: float = 0.9):
        x = torch.as_tensor(history, dtype=torch.float32)
        mean, std = x.mean(1, keepdim=True), x.std(1, keepdim=True) + 1e-5
        _, (h, c) = lstm((x - mean) / std)
        h, c, y, steps = h[0], c[0], ((x - mean) / std)[:, -1], []
        for _ in range(horizon):
            h, c = cell(y, (h, c))
            y = damping * y + head(h)
            steps.append(y)
        return (torch.stack(steps, 1) * std + mean).detach().numpy()

    sizes = ((2, 20, 7, 0.5), (4, 9, 30, 0.7), (3, 50, 12, 0.9))
    return forecast, [((np.random.randn(rows, n, 3).astype("f"), *rest), {}) for rows, n, *rest in sizes]


@among(WHOLE)
def a_beam_search_in_tensors():
    class Model(Seq2Seq):
        def search(self, source, beams=3, max_len=12):
            memory, hidden = self.encode(source)
            rows = len(source)
            memory, hidden, mask = (x.repeat_interleave(beams, 0) for x in (memory, hidden, source != PAD))
            sums = torch.full((rows, beams), -1e9)
            sums[:, 0] = 0
            ys = torch.full((rows * beams, 1), BOS)
            for _ in range(max_len):
                logits, hidden, _ = self.step(ys[:, -1], hidden, memory, mask)
                totals = sums.view(-1, 1) + logits.log_softmax(-1)
                sums, best = totals.view(rows, -1).topk(beams)
                parents = (best // VOCAB + torch.arange(rows)[:, None] * beams).view(-1)
                ys = torch.cat([ys[parents], (best % VOCAB).view(-1, 1)], 1)
                hidden = hidden[parents]
            return ys.view(rows, beams, -1)[:, 0], sums[:, 0]

    return ready(Model()).search, each(sources())


@among(WHOLE)
def a_classifier_of_a_dict():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, WIDE)
            self.lstm, self.head = nn.LSTM(WIDE, 16, 2, bidirectional=True), nn.Linear(32, 4)

        def forward(self, batch, pooling="last", *, probabilities=False):
            packed = pack_padded_sequence(self.embed(batch["ids"]), batch["lengths"], enforce_sorted=False)
            output, (h, _) = self.lstm(packed)
            if pooling == "last":
                pooled = torch.cat((h[-2], h[-1]), 1)
            else:
                pooled = pad_packed_sequence(output, padding_value=-9)[0].max(0).values
            return self.head(pooled).softmax(-1) if probabilities else self.head(pooled)

    batches = [{"ids": x.t(), "lengths": (x != PAD).sum(1).tolist()} for x in sources()]
    return ready(Model()), each(batches, pooling="max", probabilities=True) + each(batches)


@among(PARTLY)
def lists_cut_at_their_ends():
    class Model(Seq2Seq):
        def translate(self, source, max_len=20):
            memory, hidden = self.encode(source)
            token, tokens = torch.full((len(source),), BOS), []
            for _ in range(max_len):
                logits, hidden, _ = self.step(token, hidden, memory, source != PAD)
                token = logits.argmax(-1)
                tokens.append(token)
            rows = torch.stack(tokens, 1).tolist()
            return [row[: row.index(EOS)] if EOS in row else row for row in rows]

    return ready(Model(), 1).translate, each(sources())


@among(PARTLY)
def a_list_for_each_row_filled_in_the_loop():
    class Model(Seq2Seq):
        def translate(self, source, max_len=20):
            memory, hidden = self.encode(source)
            token = torch.full((len(source),), BOS)
            results, ended = [[] for _ in source], [False] * len(source)
            for _ in range(max_len):
                logits, hidden, _ = self.step(token, hidden, memory, source != PAD)
                token = logits.argmax(-1)
                for row, k in enumerate(token.tolist()):
                    if k == EOS:
                        ended[row] = True
                    elif not ended[row]:
                        results[row].append(k)
                if all(ended):
                    break
            return results

    return ready(Model(), 1).translate, each(sources())


@among(PARTLY)
def words_in_and_words_out():
    model = ready(Seq2Seq(), 1)

    def translate(sentence, max_len=25):
        source = torch.tensor([[IDS.get(word, 3) for word in sentence.lower().split()]])
        with torch.no_grad():
            memory, hidden = model.encode(source)
            token, words = torch.tensor([BOS]), []
            for _ in range(max_len):
                logits, hidden, _ = model.step(token, hidden, memory, source != PAD)
                _, token = logits.topk(1)
                if token.item() == EOS:
                    words.append("<EOS>")
                    break
                words.append(WORDS[token.item()])
                token = token.squeeze(1).detach()
        return " ".join(words)

    return translate, each(texts())


@among(PARTLY)
def a_model_and_vocabularies_as_arguments():
    def translate(sentence, model, ids, words, max_len=25):
        model.eval()
        tokens = ["<s>", *sentence.split(), "</s>"]
        source = torch.LongTensor([ids[token] for token in tokens]).unsqueeze(1)
        with torch.no_grad():
            _, state = model.encoder(model.embed(source))
        indexes = [ids["<s>"]]
        for _ in range(max_len):
            previous = torch.LongTensor([indexes[-1]]).unsqueeze(0)
            with torch.no_grad():
                output, state = model.decoder(model.embed(previous), state)
            predicted = model.out(output[0]).argmax(1).item()
            indexes.append(predicted)
            if predicted == ids["</s>"]:
                break
        return [words[k] for k in indexes][1:]

    model = ready(TimeMajorLSTM(), 0.3)
    return translate, [((text, model, IDS, WORDS), {}) for text in texts()]


@among(PARTLY)
def a_beam_search_in_lists():
    class Model(Seq2Seq):
        def search(self, source, width=3, max_len=10):
            memory, hidden = self.encode(source)
            beams, ended = [(0.0, [BOS], hidden)], []
            for _ in range(max_len):
                candidates = []
                for total, ids, hidden in beams:
                    logits, hidden, _ = self.step(torch.tensor(ids[-1:]), hidden, memory, source != PAD)
                    values, indices = logits.log_softmax(-1)[0].topk(width)
                    for value, index in zip(values.tolist(), indices.tolist()):
                        (ended if index == EOS else candidates).append((total + value, [*ids, index], hidden))
                beams = heapq.nlargest(width, candidates, key=lambda beam: beam[0])
            return max(ended or beams, key=lambda beam: beam[0] / len(beam[1]))[1]

    return ready(Model(), 1).search, each(lone_sources())


@among(PARTLY)
def teacher_forcing_that_is_turned_off():
    class Decoder(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed, self.rnn = nn.Embedding(VOCAB, WIDE), nn.LSTM(WIDE, WIDE)
            self.out = nn.Linear(WIDE, VOCAB)

        def forward(self, token, hidden, cell):
            output, (hidden, cell) = self.rnn(self.embed(token.unsqueeze(0)), (hidden, cell))
            return self.out(output.squeeze(0)), hidden, cell

    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.encoder = nn.Sequential(nn.Embedding(VOCAB, WIDE), nn.LSTM(WIDE, WIDE))
            self.decoder = Decoder()

        def forward(self, source, target, teacher_forcing_ratio=0.5):
            outputs = torch.zeros(target.shape[0], target.shape[1], VOCAB)
            _, (hidden, cell) = self.encoder(source)
            token = target[0, :]
            for t in range(1, target.shape[0]):
                output, hidden, cell = self.decoder(token, hidden, cell)
                outputs[t] = output
                token = target[t] if random.random() < teacher_forcing_ratio else output.argmax(1)
            return outputs

    return ready(Model()), [((x.t(), x.t().repeat(2, 1), 0), {}) for x in sources()]


@among(PARTLY)
def a_recogniser_that_collapses_repeats():
    net = ready(nn.Sequential(nn.Conv1d(5, WIDE, 3, padding=1), nn.ReLU()))
    lstm, head = ready(nn.LSTM(WIDE, WIDE, bidirectional=True)), ready(nn.Linear(2 * WIDE, 7))

    def recognise(frames):
        best = head(lstm(net(frames).permute(2, 0, 1))[0]).argmax(2).t()
        found = []
        for row in best.tolist():
            kept = [k for k, before in zip(row, [0, *row]) if k and k != before]
            found.append("".join("-abcdef"[k] for k in kept))
        return found

    return recognise, each(torch.randn(rows, 5, n) for rows, n in ((1, 9), (3, 40), (2, 7), (2, 60)))


@among(PARTLY)
def viterbi_with_a_walk_back_in_python():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embed = nn.Embedding(VOCAB, WIDE)
            self.lstm = nn.LSTM(WIDE, 16, batch_first=True, bidirectional=True)
            self.emit, self.moves = nn.Linear(32, 5), nn.Parameter(torch.randn(5, 5) / 3)

        def decode(self, tokens):
            mask, emissions = (tokens != PAD).t(), self.emit(self.lstm(self.embed(tokens))[0]).transpose(0, 1)
            score, history = emissions[0], []
            for i in range(1, emissions.size(0)):
                following, indices = (score.unsqueeze(2) + self.moves + emissions[i].unsqueeze(1)).max(dim=1)
                score = torch.where(mask[i].unsqueeze(1), following, score)
                history.append(indices)
            ends, paths = mask.long().sum(0) - 1, []
            for row in range(len(tokens)):
                path = [score[row].argmax().item()]
                for indices in reversed(history[: ends[row]]):
                    path.append(indices[row][path[-1]].item())
                paths.append(path[::-1])
            return paths

    return ready(Model()).decode, each(sources())


class Characters(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.rnn = nn.Embedding(VOCAB, WIDE), nn.LSTM(WIDE, 32, 2, batch_first=True)
        self.out = nn.Linear(32, VOCAB)

    def forward(self, ids, state=None):
        output, state = self.rnn(self.embed(ids), state)
        return self.out(output), state


@among(SAMPLING)
def a_prompt_continued_with_top_k():
    class Model(Characters):
        @torch.no_grad()
        def generate(self, ids, max_new_tokens=20, temperature=1.0, top_k=None):
            logits, state = self(ids)
            for _ in range(max_new_tokens):
                logits = logits[:, -1, :] / temperature
                if top_k is not None:
                    v, _ = torch.topk(logits, min(top_k, logits.size(-1)))
                    logits[logits < v[:, [-1]]] = -float("inf")
                following = torch.multinomial(F.softmax(logits, dim=-1), num_samples=1)
                ids = torch.cat((ids, following), dim=1)
                logits, state = self(following, state)
            return ids

    prompts = [torch.randint(VOCAB, (rows, n)) for rows, n in ((2, 4), (3, 9))]
    return ready(Model()).generate, each(prompts, max_new_tokens=9, top_k=3) + each(
        prompts, temperature=0.7, top_k=8
    )


@among(SAMPLING)
def a_nucleus_until_all_have_ended():
    class Model(Seq2Seq):
        def sample(self, source, top_p=0.9, max_len=20):
            memory, hidden = self.encode(source)
            token, done, tokens = torch.full((len(source),), BOS), torch.zeros(len(source)).bool(), []
            for _ in range(max_len):
                logits, hidden, _ = self.step(token, hidden, memory, source != PAD)
                ranked, order = logits.sort(descending=True)
                beyond = ranked.softmax(-1).cumsum(-1) > top_p
                beyond[..., 1:] = beyond[..., :-1].clone()
                beyond[..., 0] = False
                logits = logits.masked_fill(beyond.scatter(1, order, beyond), float("-inf"))
                token = torch.distributions.Categorical(logits=logits).sample()
                tokens.append(token.masked_fill(done, PAD))
                done |= token == EOS
                if done.all():
                    break
            return torch.stack(tokens, 1)

    return ready(Model(), 1).sample, each(sources(), top_p=0.5) + each(sources())


@among(SAMPLING)
def text_from_a_primer():
    model, letters = ready(Characters()), "abcdefghijklmnopqrstuvwxyz .,!"

    def write(primer="a", length=40, temperature=0.8):
        ids, state, text = torch.tensor([[letters.index(c) for c in primer]]), None, primer
        for _ in range(length):
            logits, state = model(ids, state)
            k = torch.multinomial(logits[0, -1].div(temperature).exp(), 1)[0]
            text += letters[k]
            ids = k.view(1, 1)
        return text

    return write, each(["hello", "a", "the end", "so"], length=15) + each(["and", "it is"])


@among(SAMPLING)
def a_policy_that_acts():
    cell, actor, critic = nn.GRUCell(6, WIDE), nn.Linear(WIDE, 4), nn.Linear(WIDE, 1)

    @torch.no_grad()
    def act(observation, hidden):
        hidden = cell(torch.from_numpy(observation).float().unsqueeze(0), hidden)
        choices = torch.distributions.Categorical(logits=actor(hidden))
        action = choices.sample()
        return action.item(), choices.log_prob(action).item(), critic(hidden).item(), hidden

    return act, [((np.random.randn(6), torch.randn(1, WIDE)), {}) for _ in range(3)]
