"""The built-in models: ordinary PyTorch, with seeded random weights."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

# Default weights forget within a few steps, which would hide a wrong state from the output check.
_GAIN = 2.5


class Transducer(nn.Module):
    """A GRU reads the source, and its last state starts a GRU decoder."""

    def __init__(self, letters: int, vocabulary: int, hidden: int) -> None:
        super().__init__()
        self.source_table, self.target_table = nn.Embedding(letters, hidden), nn.Embedding(vocabulary, hidden)
        self.reader = nn.GRU(hidden, hidden, batch_first=True)
        self.writer = nn.GRUCell(hidden, hidden)
        self.head = nn.Linear(hidden, vocabulary)

    def start(self, source: Tensor) -> Tensor:
        _, final = self.reader(self.source_table(source))
        return final.squeeze(0)

    def step(self, token: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        state = self.writer(self.target_table(token), state)
        return self.head(state), state


class AttentionDecoder(nn.Module):
    """A convolution and a BiGRU encode; a GRU decodes with additive attention, on keys projected once."""

    def __init__(self, vocabulary: int, width: int, hidden: int) -> None:
        super().__init__()
        self.table = nn.Embedding(vocabulary, width)
        self.window = nn.Conv1d(width, width, kernel_size=3, padding=1)
        self.reader = nn.GRU(width, hidden // 2, batch_first=True, bidirectional=True)
        self.to_state, self.to_query = nn.Linear(hidden, hidden), nn.Linear(hidden, hidden)
        self.to_keys, self.to_score = nn.Linear(hidden, hidden, bias=False), nn.Linear(hidden, 1, bias=False)
        self.writer = nn.GRUCell(width + hidden, hidden)
        self.head = nn.Linear(hidden, vocabulary)

    def start(self, source: Tensor) -> dict[str, Tensor]:
        features = torch.relu(self.window(self.table(source).permute(0, 2, 1)))
        values, finals = self.reader(features.permute(0, 2, 1))
        hidden = torch.tanh(self.to_state(torch.cat((finals[0], finals[1]), dim=1)))
        return {"hidden": hidden, "keys": self.to_keys(values), "values": values}

    def step(self, token: Tensor, state: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        mixed = torch.tanh(state["keys"] + self.to_query(state["hidden"])[:, None])
        weights = torch.softmax(self.to_score(mixed).squeeze(2), dim=1)
        context = (weights[:, None] @ state["values"]).squeeze(1)
        hidden = self.writer(torch.cat((self.table(token), context), dim=1), state["hidden"])
        return self.head(hidden), {**state, "hidden": hidden}


class StackedLanguageModel(nn.Module):
    def __init__(self, vocabulary: int, width: int, hidden: int, layers: int) -> None:
        super().__init__()
        self.table = nn.Embedding(vocabulary, width)
        self.stack = nn.GRU(width, hidden, layers)
        self.head = nn.Linear(hidden, vocabulary)

    def start(self, context: Tensor) -> Tensor:
        _, state = self.stack(self.table(context.transpose(0, 1)))
        return state

    def step(self, token: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        top, state = self.stack(self.table(token)[None], state)
        return self.head(top.squeeze(0)), state


class SentenceEncoder(nn.Module):
    def __init__(self, vocabulary: int, width: int, hidden: int, layers: int) -> None:
        super().__init__()
        self.table = nn.Embedding(vocabulary, width)
        self.stack = nn.GRU(width, hidden, layers, batch_first=True, bidirectional=True)

    def forward(self, tokens: Tensor) -> Tensor:
        states, _ = self.stack(self.table(tokens))
        return nn.functional.normalize(states.mean(dim=1), dim=1)


_KINDS = {
    kind.__name__: kind for kind in (Transducer, AttentionDecoder, StackedLanguageModel, SentenceEncoder)
}


def build(kind: str, sizes: tuple[int, ...], length: int) -> dict[str, Any]:
    """What a user's factory would return."""
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = _KINDS[kind](*sizes).requires_grad_(False)
        example = (torch.randint(sizes[0], (1, length)),)
    for layer in model.children():
        for weight in () if isinstance(layer, nn.Embedding) else layer.parameters():
            weight.mul_(_GAIN)
    if isinstance(model, SentenceEncoder):
        return {"forward": model, "example": example}
    return {"start": model.start, "step": model.step, "example": example, "bos_id": 1}
