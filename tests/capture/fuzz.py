"""Random programs of tensor operations, dtypes and Python on sizes, held to PyTorch.

Each is compiled at one length, and compared at far-off lengths and on edge values.

    python tests/capture/fuzz.py --minutes 10
    python tests/capture/fuzz.py --seed 123      # prints that program
"""

import argparse
import itertools
import math
import random
import re
import time
import warnings
from collections import Counter

import numpy as np
import torch
from torch import nn

import bigru_rt

C = 4
LENGTHS = (1, 2, 3, 5, 16, 25, 40, 131, 257, 600)

# A program has one variable of each kind, which each statement may replace:
#   x: floats [1, n, C]   e: floats [1, n] with PyTorch's own bits, so that they may be rounded
#   i: integers [1, n]    b: booleans [1, n]    k: a Python int    r: a Python float    n: the length
# {a|b} is a choice, K a small integer, BIG a large one, R a float and INT an integer dtype.
STATEMENTS = """
k = {n|len(x[0])|x.numel() // C|x.shape[1:].numel()|int(b.sum())|i.abs().max().item() % 9} {+|-|*|//|%} K
k = {int|round|math.ceil|math.floor}({r|n * R|n / K|math.sqrt(n)|math.log2(n)|np.ceil(n / K)})
k = {min|max}(k, {K|200|n}) + {abs(k - K)|(n & 1)|n >> 1|-k // K|2 ** (n % 3)|n * np.int64(K)}
k = [K, K, K][{n|k} % 3] + {dict(a=1).get(n, 2)|(n in (16, 25))|(n in set([5, 131]))|len(str(n))}
k = k + (K if {n > 30|n % 2|k == K|r < 2.5|n * R > 9|bool(b.any())|float(e[0, 0]) > 0} else 1)
k = {k + BIG|n * BIG|n ** 4|int(b.sum()) * BIG|int(r * BIG)}{| % 1999| // 3}
r = {n|k|r} {*|/|//|%} R
r = {math.log(n + 1)|math.sqrt(n)|n ** -0.5|float(k)|np.sqrt(n)|max(1.0, n / 100)|math.log(n, 2)|K / n}
x = x {*|+|-} {r|k|float(k)|torch.tensor(r)|torch.LongTensor([k])|torch.FloatTensor(n, C).fill_(R)}
x = x + {i.clamp(-9, 9)|b|e.clamp(-9, 9)}[..., None]
x = {x.tanh()|x.softmax(1)|x.cumsum(1) / n|F.layer_norm(x, [C])|LINEAR(x)|GRU(x)[0]|x.flip(1)|x.roll(k, 1)}
x = x + x[:, {: abs(k) + 1|-abs(k) - 1 :|:: abs(k) % 7 + 1|: int(n * R) + 1|n // 2 :}].{mean|amax}(1)
x = x + x[:, {k % n|-1|n // 2|int(i.abs().max()) % n|(i[0, 0] % n).long()|b.sum() % n}]
x = x + x[:, torch.linspace(0, n - 1, K + 1).long()].mean(1)
x = {x.sort(1).values|x.cummax(1).values|x.logcumsumexp(1) / n|x + x.topk(min(n, K), 1).values.mean(1)}
x = x + x[{b|~b|i > K}].{sum|cumsum}(0).sum(0) / n
x = x + F.interpolate(x.mT, {size=abs(k) % 50 + 1|scale_factor=1 + R}, mode={'nearest'|'linear'}).mean(2)
x = x + F.conv_transpose1d(x.mT, torch.eye(C)[..., None].repeat(1, 1, 3), None, K).mean(2)
x = torch.fft.irfft(torch.fft.rfft(x, {n|n + K}, 1) * {R|1j}, n, 1)
x = x + {x.quantile(0.3, 1)|x.repeat_interleave(b[0] + 1, 1).mean(1)|F.l1_loss(x, x.flip(1))}
x = x + x.squeeze().{softmax(0)|cumsum(-1)|mean(0)}
x = x + {x[:, : (k % n) + 1]|x[:, ::2]}.squeeze(1).sum(-2)
x = x + torch.from_numpy({np.arange(n) % 256|np.ones(n) * k|np.arange(n)[::-1].copy()}).float()[:, None] / 99
x = x + torch.from_numpy(i.numpy() {% K|// K|> K}).clamp(0, 9)[..., None]
x = torch.stack([item * {r|R} for item in {x.unbind(1)|x.transpose(0, 1)}], 1)
x = torch.cat([x[:, t : t + 1] {* (t < k)|+ t / n|* (t % 2)|- x[:, n - 1 - t]} for t in range(n)], 1)
x = x + sum({x[0]|x[0, 1:]|x[0, : k % n + 1]|x.split(K, 1)[-1][0]}) / n
x = recur(x, {range(n)|reversed(range(n))|range(1, n)|range(0, n, 2)|range(min(n, 20))}, {0|1|2})
x = x + torch.trapezoid(x, {dx=R|x=e.clamp(-9, 9)[0]}, dim=1) / n
x = F.max_unpool1d(*F.max_pool1d(x, 2, return_indices=True), 2)
j, ks = int(b.sum()) % 3 - {0|3}, [k, {K|BIG|i[0, 0].item()}, n]; k = ks[j] + ks[0]
e = e.scatter_reduce(1, i.long() % n, e.flip(1), {'amax'|'amin'}, include_self={True|False})
i = i.scatter_reduce(1, i.long() % n, i, {'sum'|'mean'|'amax'|'amin'}, include_self={True|False})
i = F.max_pool1d(e, {3, 1, 1|5, 1, 2}, return_indices=True)[1]
e = e {*|+|/|//|%} {R|-R|K}
e = {e.floor()|e.round()|e.abs().add(1).log2().floor()|e.bfloat16().float()|e.half().float()|e.fmod(R)}
e = {i.float()|torch.arange(n)[None] * R|torch.arange(n).bfloat16().float()[None]|e * k}
e = (torch.arange(n).double() * R).floor().float()[None]
i = i {+|-|*} {K|BIG|i|k|b.to(i.dtype)}
i = i {//|%} {K|-K|i|k}
i = torch.{div|floor_divide|fmod|remainder}(i, K).to(i.dtype)
i = {i.cumsum(1)|i.sum(1, keepdim=True).expand(1, n)|-i|i.abs()|i ** 2|i.clamp(-K, BIG)|i.flip(1)|i & K}
i = i.to(INT)
i = {e.clamp(-99, 99).long()|b.long()|torch.arange(n)[None] * {K|BIG}}
i = e.clamp(-9, 9).cumsum(1, dtype=torch.long)
i = {i.masked_fill(b, R)|torch.where(b, i, K)|torch.full_like(i, R) + i|F.pad(i[:, 1:], (1, 0), value=R)}
i = i.clone(); i[{b|:, 0|:, k % n|:, ::2}] = {K|R|e[0, 0].clamp(0, 9)}
b = {i > K|i == BIG|e < R|~b|b.where(i > K, True)|i.bool()|b ^ (e > 0)|torch.arange(n)[None] < {k|r}}
""".strip().splitlines()


def recur(x, positions, form):
    state, kept, buffer = x[:, 0], [], torch.zeros_like(x)
    for t in positions:
        state = CELL(x[:, t], state) if form else (LINEAR(state) + x[:, t]).tanh()
        buffer[:, t] = state
        kept.append(state)
    return (buffer, x + state, x + torch.stack([x[:, 0], *kept]).mean(0))[form]


torch.manual_seed(0)
LINEAR, GRU, CELL = nn.Linear(C, C), nn.GRU(C, C, batch_first=True), nn.GRUCell(C, C)


def _expanded(template, pick):
    while "}" in template:
        end = template.index("}")
        start = template.rindex("{", 0, end)
        template = template[:start] + pick.choice(template[start + 1 : end].split("|")) + template[end + 1 :]
    words = {
        "BIG": lambda: pick.choice([30_000, 1_000_003, 2**24 - 3, 2**24 + 1, 10**8]),
        "INT": lambda: pick.choice(["torch.uint8", "torch.int8", "torch.int16", "torch.int32"]),
        "K": lambda: pick.choice([1, 2, 3, 5, 7, 100]),
        "R": lambda: pick.choice([0.1, 0.25, 0.6, 0.7, 2.5]),
    }
    return re.sub(r"\b(BIG|INT|K|R)\b", lambda found: str(words[found[0]]()), template)


def program(seed):
    pick = random.Random(seed)
    lines = ["next(CALLS)", "n = x.size(1)", "e, b, k, r = x[..., 0], i > 20, n, 1.5"]
    lines += [_expanded(pick.choice(STATEMENTS), pick) for _ in range(pick.randint(2, 6))]
    lines.append("return x, e, i, b, torch.tensor([k]), torch.tensor([float(r)])")
    return "def model(x, i):\n" + "".join(f"    {line}\n" for line in lines)


def inputs(length, seed, edges=False):
    generator = torch.Generator().manual_seed(seed + length)
    x, i = (
        torch.randn(1, length, C, generator=generator),
        torch.randint(1, 50, (1, length), generator=generator),
    )
    if edges:
        floats = torch.tensor([0.0, 0.5, -0.5, 1.0, 1.5, 2.5, -3.0, 0.3, 0.7, 7.0])
        integers = torch.tensor([0, 1, -1, -7, 127, 128, 255, 256, 29_999, 2**22 - 1, 2**24 + 1])
        x[..., 0] = floats[torch.randint(len(floats), i.shape, generator=generator)]
        i = integers[torch.randint(len(integers) - seed % 3, i.shape, generator=generator)]
    return x, i


def _outcome(function, given):
    try:
        return function(*(x.clone() for x in given))
    except (ValueError, RuntimeError, IndexError, ArithmeticError, TypeError) as error:
        return error


def _require_same(got, expected):
    for name, a, b in zip("xeibkr", got, expected, strict=True):
        finite = b[b.isfinite()] if b.is_floating_point() else b
        scale = float(finite.abs().max()) if name in "xr" and finite.numel() else 0
        tolerance = {"rtol": 0, "atol": 2e-3 * scale + 1e-4 * (name in "xr")}
        torch.testing.assert_close(a, b, equal_nan=True, msg=lambda text, n=name: f"{n}: {text}", **tolerance)


def check(seed, lengths=LENGTHS):
    """Returns how many rows ran natively, and how many by a fallback."""
    namespace = {**globals(), "__name__": "fuzzed", "math": math, "np": np, "F": nn.functional}
    exec(program(seed), namespace)
    model, counts = namespace["model"], Counter()
    with torch.no_grad(), warnings.catch_warnings(action="ignore"):
        example = inputs(12, seed)
        if isinstance(_outcome(model, example), Exception):
            return counts
        fast = bigru_rt.compile_forward(model, example=example, device="cpu", threads=1)
        for length, edges in itertools.product(lengths, (False, True)):
            given = inputs(length, seed, edges)
            expected, calls = _outcome(model, given), next(CALLS)
            got = _outcome(fast, given)
            if isinstance(expected, Exception):
                continue
            where = f"seed {seed}, length {length}, edges {edges}:\n{program(seed)}"
            assert not isinstance(got, Exception), f"{got!r}, {where}"
            try:
                _require_same(got, expected)
            except AssertionError as error:
                raise AssertionError(f"{error}\n{where}") from None
            counts["native" if next(CALLS) == calls + 1 else "fallback"] += 1
    return counts


CALLS = itertools.count()  # of the model; no copy of it has its own


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--minutes", type=float, default=0)
    parser.add_argument("--seed", type=int, default=0)
    options = parser.parse_args()
    torch.set_num_threads(1)
    end, counts = time.monotonic() + 60 * options.minutes, Counter()
    for seed in itertools.count(options.seed):
        if not options.minutes:
            print(program(seed))
        try:
            counts += check(seed) + Counter(programs=1)
        except AssertionError as error:
            counts["failures"] += 1
            print(error, flush=True)
        if time.monotonic() > end:
            break
    print(dict(counts))
    return bool(counts["failures"])


if __name__ == "__main__":
    raise SystemExit(main())
