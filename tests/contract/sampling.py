"""What every sampler must do. A subclass gives the `sample` fixture: (CPU logits, request) -> results."""

from math import inf, log, nan

import numpy as np
import pytest
import torch
from contract.plans import settings

from bigru_rt._backends.interface import BIAS, SEEN, Cause, Fault, Legacy, Ragged, Request
from bigru_rt._backends.pytorch.sampler import settings_by_row, uniforms

SUPPORT = {
    "temperature near zero": ([0, 9, 1], {"temperature": 1e-38, "min_p": 1e-9}, {1}),
    "the first +inf wins": ([0, inf, inf], {}, {1}),
    "banned stay banned": ([-inf, 0, -inf], {"top_k": 2}, {1}),
    "k above the vocabulary": ([0] * 3, {"top_k": 40}, {0, 1, 2}),
    "ties at k": ([0, -0.0, 1, 0], {"top_k": 3}, {0, 1, 2}),
    "legacy ties at k": ([1, 1, 0, 1], {"top_k": 2, "flags": Legacy.TOP_K_KEEPS_TIES}, {0, 1, 3}),
    "p is reached": ([0] * 4, {"top_p": 0.5}, {0, 1}),
    "legacy p is exceeded": ([0] * 4, {"top_p": 0.5, "flags": Legacy.TOP_P_MUST_EXCEED}, {0, 1, 2}),
    "ties at p": ([0] * 100, {"top_p": 0.025}, {0, 1, 2}),
    "p of zero": ([1, 2, 2], {"top_p": 0}, {1}),
    "p after k": ([log(p) for p in (0.4, 0.3, 0.2, 0.1)], {"top_k": 2, "top_p": 0.55}, {0}),
    "min-p": ([log(p) for p in (0.5, 0.3, 0.12, 0.08)], {"min_p": 0.5}, {0, 1}),
}


def by_the_rules(logits, own, seen, bias):
    """One row's token and the count kept, by sorting, as the rules read."""
    x = logits.astype(np.float32)
    for token, amount in bias.tolist():
        x[token] += np.float32(amount)
    for token in set(seen["token"].tolist()):
        prompt, output = (
            int(seen[name][seen["token"] == token].sum()) for name in ("in_prompt", "in_output")
        )
        times = prompt + output if own["flags"] & Legacy.COMPOUND_REPETITION else min(prompt + output, 1)
        for _ in range(times):
            x[token] = (
                x[token] / own["repetition_penalty"] if x[token] > 0 else x[token] * own["repetition_penalty"]
            )
        x[token] -= own["presence_penalty"] + output * own["frequency_penalty"] if output else 0
    if own["temperature"] == 0:
        return x.argmax(), 1
    order = np.argsort(-x, kind="stable")[: (x > -inf).sum()]
    weights, k = np.exp((x - x.max()) / own["temperature"]).astype(float), own["top_k"] or len(x)
    order = order[x[order] >= x[order[:k][-1]]] if own["flags"] & Legacy.TOP_K_KEEPS_TIES else order[:k]
    if own["top_p"] < 1:
        slack = 1e-9 if own["flags"] & Legacy.TOP_P_MUST_EXCEED else -1e-9
        mass = weights[order].cumsum()
        order = order[: np.searchsorted(mass, own["top_p"] * mass[-1] * (1 + slack)) + 1]
    kept = np.sort(order[weights[order] >= own["min_p"]])
    running = weights[kept].cumsum()
    return kept[np.searchsorted(running, uniforms(own[None])[0] * running[-1], "right")], len(kept)


def random_case(rows, vocab, seed):
    rng = np.random.default_rng(seed)
    logits = rng.normal(size=(rows, vocab)).astype(np.float32) * 3
    logits[::3] = logits[::3].round()
    choices = {
        "temperature": [0, 0.3, 1, 1, 4],
        "top_k": [0, 0, 1, 5, 40, 700],
        "top_p": [1, 1, 0.3, 0.9],
        "min_p": [0, 0, 0.05],
        "repetition_penalty": [1, 2, 0.5],
        "presence_penalty": [0, 0.5],
        "frequency_penalty": [0, -0.25],
        "flags": range(8),
        "seed": [0, 2**63 + 5],
        "stream": [0, 2**40],
        "position": [0, 3, 2**33],
    }
    values = {
        name: [options[k] for k in rng.integers(len(options), size=rows)] for name, options in choices.items()
    }
    likely = np.argsort(-logits)[:, :6]
    seen = [[(rng.choice(top), *rng.integers(2, size=2)) for _ in range(rng.integers(6))] for top in likely]
    bias = [[*zip(top[1:3], (-inf, 1.5))][: rng.integers(3)] for top in likely]
    return logits, Request(settings(rows, **values), True, Ragged.of(seen, SEEN), Ragged.of(bias, BIAS))


class SamplerContract:
    @pytest.mark.parametrize("name", SUPPORT)
    def test_support(self, sample, name):
        logits, options, expected = SUPPORT[name]
        request = Request(settings(**{"temperature": 1} | options), streams_count_up=True)
        tokens, kept, faults = sample(torch.tensor(logits, dtype=torch.float32).expand(24, -1), request)
        assert (set(tokens.tolist()), set(kept.tolist()), faults) == (expected, {len(expected)}, [])

    @pytest.mark.parametrize(("rows", "vocab"), [(9, 1), (40, 7), (60, 130), (40, 4001), (6, 50_001)])
    def test_random_settings_follow_the_rules(self, sample, rows, vocab):
        logits, request = random_case(rows, vocab, seed=vocab)
        tokens, kept, faults = sample(torch.from_numpy(logits), request)
        own = settings_by_row(request, rows)
        expected = [
            by_the_rules(logits[r], own[r], request.seen.row(r), request.bias.row(r)) for r in range(rows)
        ]
        assert [*zip(tokens, kept)] == expected and faults == []

    @pytest.mark.parametrize("temperature", [0, 1])
    def test_bad_rows_are_faults(self, sample, temperature):
        logits = torch.tensor([[inf, nan, 1], [-inf, inf, 0], [-inf, -inf, -inf]])
        request = Request(
            settings(temperature=temperature), bias=Ragged.of([[(1, 0)], [(1, -inf)], []], BIAS)
        )
        tokens, _, faults = sample(logits, request)
        assert faults == [Fault(0, Cause.NAN), Fault(2, Cause.ALL_BANNED)] and tokens[1] == 2
        assert logits[1, 1] == inf
