"""Models composed at random from common idioms run natively and agree with PyTorch in float64."""

import copy
import math
import random

import pytest
import torch
from capture.reference import assert_same_decoder, compiled, lively
from torch import nn
from torch.nn import functional as F
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

import bigru_rt

CHOICES = {
    "source": ["tokens", "frames"],
    "front": ["none", "conv", "strided", "pooled", "highway"],
    "batch_first": [False, True],
    "both_ways": [False, True],
    "layers": [1, 2],
    "packing": ["none", "padded", "trimmed"],
    "mask": ["none", "fill", "assign", "add"],
    "attention": ["none", "additive", "concat", "dot", "general", "location", "coverage"],
    "context": ["bmm", "sum", "einsum"],
    "token": ["embed", "one_hot", "tied"],
    "cell": ["cell", "gru", "by_hand"],
    "feeding": [False, True],
    "state": ["tuple", "self", "in_place"],
    "scores": ["logits", "log_softmax", "probabilities"],
}


class Composed(nn.Module):
    def __init__(self, seed):
        super().__init__()
        pick = random.Random(seed)
        self.kind = kind = {name: pick.choice(options) for name, options in CHOICES.items()}
        self.v, self.h = v, h = pick.randint(21, 70), pick.randint(3, 40)
        self.m = m = h * (1 + kind["both_ways"])
        self.scores = "probabilities" if kind["scores"] == "probabilities" else "logits"
        self.embed, self.out, self.gate = nn.Embedding(v, h), nn.Linear(h, v), nn.Linear(h, h)
        if kind["token"] == "tied":
            self.out.weight = self.embed.weight
        activation = pick.choice([nn.ReLU, nn.Tanh, nn.GELU, nn.ELU])()
        conv = nn.Conv1d(h, h, 3, 1 + (kind["front"] == "strided"), 1)
        pool = nn.MaxPool1d(3, 2, 1) if kind["front"] == "pooled" else nn.Identity()
        self.front = nn.Sequential(conv, nn.BatchNorm1d(h), activation, pool)
        self.encoder = nn.GRU(
            h, h, kind["layers"], True, kind["batch_first"], bidirectional=kind["both_ways"]
        )
        self.key, self.query, self.both = nn.Linear(m, h), nn.Linear(h, h), nn.Linear(h + m, h)
        self.energy, self.where = nn.Linear(h, 1), nn.Conv1d(1, h, 3, padding=1)
        width = (v if kind["token"] == "one_hot" else h) + h * kind["feeding"]
        self.cell, self.gru = nn.GRUCell(width, h), nn.GRU(width, h)
        self.gates, self.new, self.blend = (
            nn.Linear(width + h, 2 * h),
            nn.Linear(width + h, h),
            nn.Linear(h + m, h),
        )

    def inputs(self, rows, length):
        is_tokens = self.kind["source"] == "tokens"
        source = torch.randint(3, self.v, (rows, length)) if is_tokens else torch.randn(rows, length, self.h)
        return source, torch.randint(1, length + 1, (rows,))

    def start(self, source, lengths):
        kind = self.kind
        x = self.embed(source) if kind["source"] == "tokens" else source.to(self.out.bias)
        if kind["front"] == "highway":
            gate = self.gate(x).sigmoid()
            x = gate * self.query(x).relu() + (1 - gate) * x
        elif kind["front"] != "none":
            x = self.front(x.transpose(1, 2)).permute(0, 2, 1)
            lengths = lengths if kind["front"] == "conv" else (lengths + 1) // 2
        width, x = x.size(1), x if kind["batch_first"] else x.transpose(0, 1)
        if kind["packing"] == "none":
            memory, last = self.encoder(x)
        else:
            memory, last = self.encoder(pack_padded_sequence(x, lengths, kind["batch_first"], False))
            total = width if kind["packing"] == "padded" else None
            memory = pad_packed_sequence(memory, kind["batch_first"], total_length=total)[0]
        memory = memory if kind["batch_first"] else memory.transpose(0, 1)
        mask = torch.arange(memory.size(1)) >= lengths[:, None]
        state = last[-1].clone(), torch.zeros_like(last[0]), memory.new_zeros(memory.shape[:2]), memory, mask
        return self.kept(state)

    def kept(self, state):
        self.state = state if self.kind["state"] == "self" else None
        return None if self.state else state

    def advanced(self, x, hidden):
        if self.kind["cell"] == "cell":
            return self.cell(x, hidden)
        if self.kind["cell"] == "gru":
            return self.gru(x[None], hidden[None])[1][0]
        reset, keep = self.gates(torch.cat([x, hidden], 1)).sigmoid().chunk(2, 1)
        return keep * hidden + (1 - keep) * self.new(torch.cat([x, reset * hidden], 1)).tanh()

    def weights(self, hidden, past, memory, mask):
        kind = self.kind
        if kind["attention"] in ("dot", "general", "none"):
            keys = self.key(memory) if kind["attention"] == "general" else memory[..., : self.h]
            scores = torch.bmm(keys, hidden[..., None]).squeeze(2) / math.sqrt(self.h)
        elif kind["attention"] == "concat":
            tiled = hidden[:, None].expand(-1, memory.size(1), -1)
            scores = self.energy(self.both(torch.cat([tiled, memory], 2)).tanh())[..., 0]
        else:
            mixed = self.key(memory) + self.query(hidden)[:, None]
            if kind["attention"] != "additive":
                mixed += self.where(past[:, None]).mT
            scores = self.energy(torch.tanh(mixed)).squeeze(-1)
        if kind["mask"] == "fill":
            scores = scores.masked_fill(mask, -1e9)
        elif kind["mask"] == "assign":
            scores[mask] = -math.inf
        elif kind["mask"] == "add":
            scores = scores - 1e4 * mask
        return scores.softmax(1)

    def step(self, token, state):
        kind, (before, fed, past, memory, mask) = self.kind, state or self.state
        x = F.one_hot(token, self.v).to(memory) if kind["token"] == "one_hot" else self.embed(token)
        hidden = self.advanced(torch.cat([x, fed], 1) if kind["feeding"] else x, before)
        weights = self.weights(hidden, past, memory, mask)
        context = {
            "bmm": lambda: torch.bmm(weights[:, None], memory)[:, 0],
            "sum": lambda: (memory * weights[..., None]).sum(1),
            "einsum": lambda: torch.einsum("bt,btd->bd", weights, memory),
        }[kind["context"]]()
        fed = hidden if kind["attention"] == "none" else self.blend(torch.cat([hidden, context], 1)).tanh()
        past = past + weights if kind["attention"] == "coverage" else weights
        logits = self.out(fed)
        scores = {"logits": logits, "log_softmax": logits.log_softmax(1), "probabilities": logits.softmax(1)}
        hidden = before.copy_(hidden) if kind["state"] == "in_place" else hidden
        return scores[kind["scores"]], self.kept((hidden, fed.clone(), past, memory, mask))

    def greedy(self, source, lengths, most=8):
        state, token = self.start(source, lengths), torch.ones(len(source), dtype=torch.long)
        for _ in range(most):
            scores, state = self.step(token, state)
            token = scores.max(1)[1]


@pytest.mark.parametrize("seed", range(36))
def test_agrees_with_pytorch(seed):
    torch.manual_seed(seed)
    model = lively(Composed(seed), gain=1.5)
    if seed % 3 == 0:
        runtime = bigru_rt.accelerate(
            model.greedy, example=model.inputs(2, 7), scores=model.scores, strict=True
        )
    else:
        runtime = compiled(model, backend="torch" if seed % 6 == 1 else "auto")
    assert_same_decoder(runtime, copy.deepcopy(model).double(), shapes=[(1, 1), (3, 14)])
    is_additive = model.kind["attention"] in ("additive", "concat", "location", "coverage")
    assert ("fused Bahdanau attention" in runtime.explain()) == is_additive
