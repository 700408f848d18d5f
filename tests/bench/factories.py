"""Tiny models as users would hand them to the benchmark."""

import torch
from torch import nn

from bigru_rt.bench._models import AttentionDecoder, SentenceEncoder


def lively(model):
    for weight in model.parameters():
        weight.data *= 3
    return model


def decoder():
    print("users' code prints")
    model = lively(AttentionDecoder(50, 8, 16))
    example = torch.randint(50, (2, 5))
    return {"start": model.start, "step": model.step, "example": example, "bos_id": 1, "eos_id": 2}


def encoder():
    return {"forward": lively(SentenceEncoder(50, 8, 16, 1)), "example": (torch.randint(50, (1, 5)),)}


def language_model():
    """Closures over modules in training mode, for one row, with probabilities and a prompt."""
    table, cell, drop, head = nn.Embedding(20, 8), lively(nn.GRUCell(8, 16)), nn.Dropout(), nn.Linear(16, 20)

    def step(token, state):
        state = cell(drop(table(token)), state)
        return head(state).softmax(-1), state

    pieces = {"start": lambda: torch.zeros(1, 16), "step": step, "example": ()}
    return pieces | {"scores": "probabilities", "prompt": [3, 4, 5]}


def packed():
    table, gru = nn.Embedding(30, 8), lively(nn.GRU(8, 16, batch_first=True))

    def forward(tokens, lengths):
        rows = nn.utils.rnn.pack_padded_sequence(table(tokens), lengths, True, enforce_sorted=False)
        return gru(rows)[1][0]

    return {"forward": forward, "example": (torch.randint(30, (2, 6)), torch.tensor([6, 4]))}


def guarded():
    """Its branch is taken from 5,000 positions on, where no plan is made."""
    model = lively(SentenceEncoder(50, 8, 16, 1))
    return {
        "forward": lambda x: -model(x) if x.size(1) >= 5000 else model(x),
        "example": torch.randint(50, (1, 5)),
    }


def unexportable():
    model = lively(SentenceEncoder(50, 8, 16, 1))
    return {"forward": lambda x: torch.special.i0(model(x)), "example": torch.randint(50, (1, 5))}


def incomplete():
    return {"step": None}


def broken():
    raise RuntimeError("no checkpoint here")
