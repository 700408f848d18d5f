"""The built-in models: ordinary PyTorch, with seeded random weights."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

Model = TypeVar("Model", bound=nn.Module)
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


class LstmDecoder(nn.Module):
    """Two BiLSTM layers encode; an LSTM decodes, and attends with dot products."""

    def __init__(self, vocabulary: int, width: int, hidden: int) -> None:
        super().__init__()
        self.table = nn.Embedding(vocabulary, width)
        self.reader = nn.LSTM(width, hidden // 2, num_layers=2, batch_first=True, bidirectional=True)
        self.writer = nn.LSTM(width, hidden, batch_first=True)
        self.combine, self.head = nn.Linear(2 * hidden, hidden), nn.Linear(hidden, vocabulary)

    def start(self, source: Tensor) -> dict[str, Tensor]:
        values, finals = self.reader(self.table(source))
        hidden, cell = (torch.cat((final[2:3], final[3:4]), dim=2) for final in finals)
        return {"hidden": hidden, "cell": cell, "values": values}

    def step(self, token: Tensor, state: dict[str, Tensor]) -> tuple[Tensor, dict[str, Tensor]]:
        top, (hidden, cell) = self.writer(self.table(token)[:, None], (state["hidden"], state["cell"]))
        weights = torch.softmax(torch.bmm(top, state["values"].permute(0, 2, 1)), dim=2)
        features = torch.cat((top, torch.bmm(weights, state["values"])), dim=2).squeeze(1)
        return self.head(torch.tanh(self.combine(features))), {**state, "hidden": hidden, "cell": cell}


class SequenceLabeller(nn.Module):
    def __init__(self, vocabulary: int, width: int, hidden: int, labels: int) -> None:
        super().__init__()
        self.table = nn.Embedding(vocabulary, width)
        self.reader = nn.LSTM(width, hidden, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * hidden, labels)

    def forward(self, tokens: Tensor) -> Tensor:
        states, _ = self.reader(self.table(tokens))
        return self.head(states)


class TextLineRecogniser(nn.Module):
    """Reads a grey image as columns, [rows, width, height], and scores characters for every fourth one."""

    def __init__(self, height: int, hidden: int, characters: int) -> None:
        super().__init__()
        channels = (1, 32, 64, 128, 128)
        self.blocks = nn.Sequential()
        for k, (inputs, outputs) in enumerate(itertools.pairwise(channels)):
            pool = nn.MaxPool2d((2, 2) if k < 2 else (2, 1))
            window = nn.Conv2d(inputs, outputs, kernel_size=3, padding=1)
            self.blocks.append(nn.Sequential(window, nn.BatchNorm2d(outputs), nn.ReLU(), pool))
        features = channels[-1] * (height // 2 ** len(self.blocks))
        self.stack = nn.GRU(features, hidden, num_layers=2, batch_first=True, bidirectional=True)
        self.head = nn.Linear(2 * hidden, characters)

    def forward(self, columns: Tensor) -> Tensor:
        maps = self.blocks(columns.permute(0, 2, 1)[:, None])
        states, _ = self.stack(maps.permute(0, 3, 1, 2).flatten(2))
        return torch.log_softmax(self.head(states), dim=2)


class EventDetector(nn.Module):
    def __init__(self, channels: int, hidden: int) -> None:
        super().__init__()
        self.reader = nn.GRU(channels, hidden, batch_first=True)
        self.head = nn.Linear(hidden, 1)

    def forward(self, samples: Tensor) -> Tensor:
        states, _ = self.reader(samples)
        return torch.sigmoid(self.head(states))


class NextItemRanker(nn.Module):
    def __init__(self, items: int, width: int, hidden: int, best: int) -> None:
        super().__init__()
        self.table = nn.Embedding(items, width)
        self.reader = nn.GRU(width, hidden, batch_first=True)
        self.head, self.best = nn.Linear(hidden, items), best

    def forward(self, history: Tensor) -> Tensor:
        _, final = self.reader(self.table(history))
        _, items = torch.topk(self.head(final.squeeze(0)), self.best)
        return items


class LiveDenoiser(nn.Module):
    """A causal convolution, recurrent layers, and a gain for each band."""

    def __init__(self, cell: str, bands: int, hidden: int, layers: int) -> None:
        super().__init__()
        self.window = nn.Conv1d(bands, hidden, kernel_size=3)
        self.stack = getattr(nn, cell)(hidden, hidden, layers, batch_first=True)
        self.head = nn.Linear(hidden, bands)

    def forward(self, frames: Tensor) -> Tensor:
        return self.advance(frames, frames.new_zeros(len(frames), 2, frames.size(2)))[0]

    def first_state(self, streams: int) -> list[Tensor]:
        shape = (self.stack.num_layers, streams, self.stack.hidden_size)
        recurrent = [torch.zeros(shape) for _ in range(2 if isinstance(self.stack, nn.LSTM) else 1)]
        return [torch.zeros(streams, 2, self.head.out_features), *recurrent]

    def advance(self, frames: Tensor, past: Tensor, *recurrent: Tensor) -> list[Tensor]:
        """The gains and the next state, as the peers need it."""
        recent = torch.cat((past, frames), dim=1)
        features = torch.tanh(self.window(recent.permute(0, 2, 1))).permute(0, 2, 1)
        states, finals = self.stack(features, recurrent[0] if len(recurrent) == 1 else recurrent or None)
        finals = finals if isinstance(finals, tuple) else (finals,)
        return [torch.sigmoid(self.head(states)), recent[:, -2:], *finals]


def seeded(kind: Callable[..., Model], *sizes: Any) -> Model:
    with torch.random.fork_rng(devices=[]):
        torch.manual_seed(0)
        model = kind(*sizes).eval().requires_grad_(False)
    for layer in model.modules():
        for weight in () if isinstance(layer, (nn.Embedding, nn.BatchNorm2d)) else layer.parameters(False):
            weight.mul_(_GAIN)
    return model


def build(kind: str, sizes: tuple[int, ...], length: int) -> dict[str, Any]:
    """What a user's factory would return. The first size is the number of input tokens or features."""
    model, random = seeded(globals()[kind], *sizes), torch.Generator().manual_seed(0)
    if any(isinstance(layer, nn.Embedding) for layer in model.children()):
        example = torch.randint(sizes[0], (1, length), generator=random)
    else:
        example = torch.randn(1, length, sizes[0], generator=random)
    if not hasattr(model, "step"):
        return {"forward": model, "example": (example,)}
    return {"start": model.start, "step": model.step, "example": (example,), "bos_id": 1}
