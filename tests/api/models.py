"""Small models, and plain PyTorch loops in float64 that say what the runtime must give for them."""

import copy
import functools

import torch
from torch import nn

import bigru_rt

VOCAB, BOS, EOS, PAD = 23, 1, 2, 0
EXAMPLE = torch.tensor([[5, 8, 11, 6, 14, 7]])
SOURCES = [[4, 9, 12, 5, 7], [13], [6, 6, 10, 3, 15, 8, 11, 4], [17, 5, 9], [8, 12]]
BATCH = torch.tensor([[4, 9, 12, 5], [13, 3, 0, 0], [6, 6, 10, 16]])
CHAT = {"temperature": 0.9, "top_k": 12, "top_p": 0.95, "repetition_penalty": 1.3, "frequency_penalty": 0.2}
# Moody branches on these. Compiling never happens to try them.
ODD_TOKEN, ODD_SOURCE = 3, 21


def lively(kind, *arguments, seed=0):
    """Default weights forget their state too quickly to show a fault in it."""
    with torch.random.fork_rng(devices=()):
        torch.manual_seed(seed)
        model = kind(*arguments).eval().requires_grad_(False)
    for name, weight in model.named_parameters():
        weight *= 1 if "embed" in name or "bias" in name else 4
    return model


class Translator(nn.Module):
    def __init__(self, vocab=VOCAB):
        super().__init__()
        self.embed, self.embed_source = nn.Embedding(vocab, 6), nn.Embedding(vocab + 7, 6)
        self.encoder = nn.GRU(6, 5, batch_first=True, bidirectional=True)
        self.key, self.query, self.energy = nn.Linear(10, 7), nn.Linear(10, 7), nn.Linear(7, 1)
        self.cell, self.out = nn.GRUCell(16, 10), nn.Linear(10, vocab)

    def start(self, source):
        memory, last = self.encoder(self.embed_source(source))
        return torch.cat([last[0], last[1]], -1), memory

    def attend(self, hidden, memory):
        return self.energy((self.key(memory) + self.query(hidden)[:, None]).tanh()).softmax(1)

    def step(self, token, state):
        hidden, memory = state
        context = (self.attend(hidden, memory) * memory).sum(1)
        hidden = self.cell(torch.cat([self.embed(token), context], -1), hidden)
        return self.out(hidden), (hidden, memory)

    def translate(self, source, max_length=12):
        state, token, said = self.start(source), source.new_full((len(source),), BOS), []
        for _ in range(max_length):
            scores, state = self.step(token, state)
            said.append(token := scores.argmax(-1))
        return torch.stack(said, 1)


class Language(nn.Module):
    def __init__(self, vocab=VOCAB):
        super().__init__()
        self.embed, self.cell, self.out = nn.Embedding(vocab, 6), nn.GRUCell(6, 12), nn.Linear(12, vocab)

    def start(self):
        return self.out.weight.new_zeros(1, 12)

    def step(self, token, hidden):
        hidden = self.cell(self.embed(token), hidden)
        return self.out(hidden), hidden


class Moody(Translator):
    """Keeps its state on `self`, and takes other branches for a rare token and a rare source."""

    def start(self, source):
        self.hidden, self.memory = super().start(source)
        if (source == ODD_SOURCE).any():
            self.memory = self.memory * 2

    def step(self, token, state):
        if (token == ODD_TOKEN).any():
            self.hidden = -self.hidden
        scores, (self.hidden, _) = super().step(token, (self.hidden, self.memory))
        return scores, None


class Counting(Translator):
    """Cannot be recorded, since Python counts its steps."""

    def start(self, source):
        self.steps = 0
        return super().start(source)

    def step(self, token, state):
        self.steps += 1
        scores, state = super().step(token, state)
        return scores * (-1 if self.steps % 11 == 0 else 1), state


class Tagger(nn.Module):
    def __init__(self, both_ways=False):
        super().__init__()
        self.embed = nn.Embedding(VOCAB, 6)
        self.gru = nn.GRU(6, 8, 2, batch_first=True, bidirectional=both_ways)
        self.out = nn.Linear(16 if both_ways else 8, 4)

    def forward(self, tokens):
        states, last = self.gru(self.embed(tokens))
        return {"tags": self.out(states), "last": last, "mean": states.mean(1)}


def compiled(model, **options):
    example = () if isinstance(model, Language) else (EXAMPLE,)
    options = {"bos_id": BOS, "eos_id": EOS, "device": "cpu"} | options
    return bigru_rt.compile(model.start, model.step, example=example, **options)


@functools.cache
def shared(kind, backend="auto"):
    """A model and its runtime, for tests that change neither."""
    model = lively(kind)
    return model, compiled(model, backend=backend)


def scores_after(model, source, fed):
    """[len(fed), vocab], for one row alone."""
    model, lines = copy.deepcopy(model).double(), []
    state = model.start() if source is None else model.start(torch.as_tensor(source)[None])
    for token in fed:
        scores, state = model.step(torch.tensor([token]), state)
        lines.append(scores[0])
    return torch.stack(lines)


def adjusted(logits, prompt, said, eos, min_new_tokens=0, logit_bias=None, **penalties):
    logits = logits.clone()
    for token, bias in (logit_bias or {}).items():
        logits[token] += bias
    if len(said) < min_new_tokens:
        logits[list(eos)] = -torch.inf
    factor = penalties.get("repetition_penalty", 1)
    for token in {*prompt, *said}:
        logits[token] *= 1 / factor if logits[token] > 0 else factor
    for token in set(said):
        logits[token] -= penalties.get("presence_penalty", 0)
        logits[token] -= penalties.get("frequency_penalty", 0) * said.count(token)
    return logits


def decoded(model, source, prompt=(), stream=0, max_new_tokens=32, eos_id=(EOS,), stop=(), **settings):
    """One row's tokens. Only the draw itself is left to `sample`, which has tests of its own."""
    drawing = {k: settings.pop(k) for k in ("temperature", "top_k", "top_p", "seed") if k in settings}
    model, said = copy.deepcopy(model).double(), []
    state = model.start() if source is None else model.start(torch.as_tensor(source)[None])
    for token in (BOS, *prompt):
        scores, state = model.step(torch.tensor([token]), state)
    while len(said) < max_new_tokens:
        logits = adjusted(scores[0], prompt, said, eos_id, **settings)
        token = logits.argmax()
        if drawing:
            token = bigru_rt.sample(logits.expand(stream + 1, -1), history=said, **drawing)[stream]
        said.append(int(token))
        may_stop = len(said) > settings.get("min_new_tokens", 0)
        if said[-1] in eos_id or (may_stop and any(said[-len(each) :] == each for each in stop)):
            break
        scores, state = model.step(token[None], state)
    return said


def expected(model, sources, **settings):
    return [decoded(model, source, stream=row, **settings) for row, source in enumerate(sources)]


def beams_of(model, source, width, steps, length_penalty=1.0, **settings):
    """(score, tokens) of a textbook beam search that never stops early."""
    running, ended = [(0.0, [])], []
    for _ in range(steps):
        options = []
        for total, said in running:
            logits = adjusted(scores_after(model, source, [BOS, *said])[-1], (), said, [EOS], **settings)
            options += [(total + x, [*said, t]) for t, x in enumerate(logits.log_softmax(0).tolist())]
        options = sorted((each for each in options if each[0] > -torch.inf), key=lambda each: -each[0])
        ended += [each for each in options[:width] if each[1][-1] == EOS]
        running = [each for each in options if each[1][-1] != EOS][:width]
    scored = [(total / len(said) ** length_penalty, said) for total, said in ended + running]
    return sorted(scored, key=lambda each: -each[0])[:width]


def rows_of(generation):
    return [row[:n] for row, n in zip(generation.tokens.tolist(), generation.lengths.tolist())]


def streamed(steps):
    """As `tokens` would be."""
    return [list(row) for row in zip(*(step.tolist() for step in steps))]


def padded(rows):
    return [row + [PAD] * (max(map(len, rows)) - len(row)) for row in rows]


def in_pieces(state, sizes, **settings):
    pieces = [rows_of(state.generate(max_new_tokens=size, **settings)) for size in sizes]
    return [[token for piece in row for token in piece] for row in zip(*pieces)]


def close(got, wanted):
    torch.testing.assert_close(torch.as_tensor(got).double(), wanted.double(), atol=2e-4, rtol=2e-4)
