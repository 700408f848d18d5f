"""What `optimize` costs at its first call, and what it gains afterwards: python bench/drop_in.py"""

import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import bigru_rt

BOS, EOS, STEPS, LENGTH = 1, 2, 32, 24
MODELS = {"128 wide, 100 tokens": (100, 128), "256 wide, 4,000 tokens": (4000, 256)}


class Translator(nn.Module):
    """A BiGRU encoder, and a GRU decoder with additive attention."""

    def __init__(self, vocabulary: int, width: int) -> None:
        super().__init__()
        self.embed, self.out = nn.Embedding(vocabulary, width), nn.Linear(width, vocabulary)
        self.encoder = nn.GRU(width, width // 2, batch_first=True, bidirectional=True)
        self.key, self.query, self.energy = (
            nn.Linear(width, width),
            nn.Linear(width, width),
            nn.Linear(width, 1),
        )
        self.cell = nn.GRUCell(2 * width, width)

    def start(self, source: Tensor) -> tuple[Tensor, ...]:
        memory, last = self.encoder(self.embed(source))
        return torch.cat([last[0], last[1]], 1), self.key(memory), memory

    def step(self, token: Tensor, state: tuple[Tensor, ...]) -> tuple[Tensor, tuple[Tensor, ...]]:
        hidden, keys, memory = state
        weights = self.energy(torch.tanh(keys + self.query(hidden)[:, None])).softmax(1)
        hidden = self.cell(torch.cat([self.embed(token), (weights * memory).sum(1)], 1), hidden)
        return self.out(hidden), (hidden, keys, memory)


def loops(model: Translator) -> dict[str, Callable[..., Any]]:
    def tensors(source: Tensor, max_len: int = STEPS) -> Tensor:
        state, token = model.start(source), torch.full((len(source),), BOS)
        tokens, done = [], torch.zeros(len(source), dtype=torch.bool)
        for _ in range(max_len):
            scores, state = model.step(token, state)
            token = scores.argmax(-1)
            tokens.append(token)
            done |= token == EOS
            if done.all():
                break
        return torch.stack(tokens, 1)

    def own_rule(source: Tensor) -> list[list[int]]:
        state, rows = model.start(source), [[BOS] for _ in source]
        for _ in range(STEPS):
            scores, state = model.step(torch.tensor([row[-1] for row in rows]), state)
            for row, ranked in zip(rows, scores.topk(2).indices.tolist()):
                row.append(ranked[ranked[0] == row[-1]])
        return rows

    return {"in tensors": tensors, "with a Python rule": own_rule}


def seconds(function: Callable[..., Any], source: Tensor) -> float:
    begun = time.perf_counter()
    function(source)
    return time.perf_counter() - begun


@torch.no_grad()
def main() -> None:
    warnings.simplefilter("ignore", bigru_rt.FallbackWarning)
    print(
        "| Model | Loop | Rows | First call, s | PyTorch, ms | Optimized, ms | Gain |\n" + "| --- " * 7 + "|"
    )
    for name, sizes in MODELS.items():
        torch.manual_seed(0)
        for form, function in loops(Translator(*sizes)).items():
            for rows in (1, 32):
                source = torch.randint(3, 74, (rows, LENGTH), generator=torch.Generator().manual_seed(0))
                fast = bigru_rt.optimize(function, device="cpu")
                first = seconds(fast, source)
                theirs, ours = (
                    1000 * statistics.median([seconds(f, source) for _ in range(25)][10:])
                    for f in (function, fast)
                )
                figures = f"{first:.1f} | {theirs:.2f} | {ours:.2f} | {theirs / ours:.1f}x"
                print(f"| {name} | {form} | {rows} | {figures} |", flush=True)


if __name__ == "__main__":
    main()
