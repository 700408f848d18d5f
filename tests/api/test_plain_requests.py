"""The native engine reads a plain request by itself, which must not make it differ in anything."""

import numpy as np
import pytest
import torch
from capture.reference import lively
from torch import nn

import bigru_rt

V = 50


def compiled(width=16, **options):
    torch.manual_seed(0)
    embed, gru, out = nn.Embedding(V, width), lively(nn.GRU(width, width, 2)), nn.Linear(width, V)

    def step(token, hidden):
        output, hidden = gru(embed(token)[None], hidden)
        return out(output[0]), hidden

    example = (torch.randint(V, (1, 5)),)
    return bigru_rt.compile(lambda ids: gru(embed(ids.T))[1], step, example=example, bos_id=1, **options)


@pytest.mark.parametrize("settings", [{}, {"max_new_tokens": 9, "temperature": 2.0, "top_k": 20}])
def test_a_matrix_of_ids_gives_what_a_list_of_rows_gives(settings):
    used = compiled()
    source, results = torch.randint(V, (2, 6)), []
    for runtime, given in ((used, list(source)), (used, source), (used, source.numpy())):
        torch.manual_seed(1)
        results.append(runtime.generate(given, **settings))
    assert [type(each.tokens) for each in results] == [torch.Tensor, torch.Tensor, np.ndarray]
    assert results[0].tokens.tolist() == results[1].tokens.tolist() == results[2].tokens.tolist()
    assert results[0].lengths.tolist() == results[1].lengths.tolist()
    assert torch.equal(used.generate(source, **settings).tokens, results[0].tokens) == (not settings)


def test_a_plain_request_is_still_checked():
    runtime, source = compiled(), torch.randint(V, (1, 6))
    runtime.generate(source, max_new_tokens=1)
    with pytest.raises(ValueError, match="row 0 of ids"):
        runtime.generate(source + V, max_new_tokens=1)
    with pytest.raises(ValueError, match="dtype"):
        runtime.generate(source.float(), max_new_tokens=1)
    with pytest.raises(TypeError, match="max_new_tokens"):
        runtime.generate(source, max_new_tokens=True)
    runtime.limits.max_length = 5
    with pytest.raises(ValueError, match="max_length"):
        runtime.generate(source, max_new_tokens=1)


def test_large_products_that_threads_share_out_keep_their_bits():
    source, token = torch.randint(V, (40, 2)), torch.ones(40, dtype=torch.long)
    alone = compiled(411, threads=1)
    expected = torch.cat([alone.prefill(row[None]).step(token[:1]) for row in source])
    assert torch.equal(compiled(411, threads=3).prefill(source).step(token), expected)


@pytest.mark.parametrize("settings", [{}, {"temperature": 0}, {"top_k": 7, "top_p": 0.8}, {"min_p": 0.1}])
@pytest.mark.parametrize("seed", [None, 5, 2**64 - 1])
def test_one_float32_row_is_sampled_like_any_other(settings, seed):
    logits, draws = torch.randn(1, 5000, generator=torch.Generator().manual_seed(0)), []
    for given in (logits.double(), logits, logits.numpy(), logits.numpy().repeat(2, 1)[:, ::2]):
        torch.manual_seed(1)
        tokens = bigru_rt.sample(given, seed=seed, **settings)
        assert type(tokens) is type(given)
        draws.append((tokens.tolist(), torch.rand(()).item()))
    assert draws == draws[:1] * 4


def test_a_plain_sample_that_fails_a_guard_keeps_its_seed():
    """A new seed would make the outputs that fail the guard rarer than the model has them."""
    torch.manual_seed(0)
    embed, cell, out = nn.Embedding(V, 8), lively(nn.GRUCell(8, 8)), nn.Linear(8, V)

    def step(token, hidden):
        hidden = cell(embed(token), hidden)
        return out(-hidden if (token > 44).any() else hidden), hidden

    source, settings = torch.randint(V, (1, 5)), {"temperature": 1.0, "max_new_tokens": 8}
    runtime = bigru_rt.compile(lambda ids: embed(ids).mean(1), step, example=(source,), bos_id=1)
    with pytest.warns(bigru_rt.FallbackWarning, match="branch"):  # it warns only once
        runtime.generate(source, logit_bias={45: 99.0})
    failed = 0
    for seed in range(20):
        results = []
        for given in (source.tolist(), source):  # a list always takes the general path
            torch.manual_seed(seed)
            results.append(runtime.generate(given, **settings).tokens.tolist())
        assert results[0] == results[1]
        failed += max(results[0][0][:-1]) > 44
    assert 0 < failed < 20


def test_a_plain_sample_keeps_its_logprobs():
    runtime, source = compiled(), torch.randint(V, (1, 6))
    for _ in range(2):
        assert runtime.generate(source, temperature=1.0, logprobs=1).logprobs.shape == (1, 32)


@pytest.mark.parametrize("name", ["logit_bias", "eos_id", "stop", "logprobs", "seed"])
def test_a_request_leaves_nothing_to_a_plainer_one(name):
    runtime, source = compiled(), torch.randint(V, (1, 6))
    expected = compiled().generate(source).tokens
    first = expected[0, 0].item()
    settings = {"logit_bias": {first: -99.0}, "eos_id": first, "stop": [[first]], "logprobs": 1, "seed": 3}
    runtime.generate(source, **{name: settings[name]})
    plain = runtime.generate(source)
    assert torch.equal(plain.tokens, expected)
    assert plain.logprobs is None
