"""What `optimize` costs at its first call, and what it gains afterwards: python bench/drop_in.py"""

import statistics
import time
import warnings
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

import bigru_rt
from bigru_rt.bench._models import AttentionDecoder, LstmDecoder, Transducer, seeded

BOS, EOS, STEPS, LENGTH = 1, 2, 32, 24
MODELS = {
    "GRU, 256 wide, 74 tokens": (Transducer, 74, 74, 256),
    "CNN, BiGRU and attention, 4,000 tokens": (AttentionDecoder, 4000, 128, 256),
    "LSTMs and attention, 8,000 tokens": (LstmDecoder, 8000, 256, 256),
}


def loops(model: Any) -> dict[str, Callable[..., Any]]:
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
    for name, (kind, *sizes) in MODELS.items():
        for form, function in loops(seeded(kind, *sizes)).items():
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
