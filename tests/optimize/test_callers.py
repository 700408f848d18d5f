"""Functions as people write them get their own results, and the level that their form allows."""

import numpy as np
import pytest
import torch
from optimize import callers
from optimize.comparing import assert_same, pytorch_products

import bigru_rt

pytestmark = pytest.mark.filterwarnings("ignore::bigru_rt.FallbackWarning")


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)
    np.random.seed(0)
    with torch.no_grad():
        yield


@pytest.mark.parametrize("name", callers.WHOLE)
def test_a_whole_function_is_one_native_call(name):
    function, calls = callers.WHOLE[name]()
    fast = bigru_rt.optimize(function, device="cpu", strict=True)
    for args, kwargs in calls:
        assert_same(fast(*args, **kwargs), function(*args, **kwargs))
    assert pytorch_products(lambda: fast(*args, **kwargs)) == 0


@pytest.mark.parametrize("name", callers.PARTLY)
def test_python_around_the_layers_does_not_forfeit_them(name, without_the_clock):
    function, calls = callers.PARTLY[name]()
    fast = bigru_rt.optimize(function, device="cpu")
    with pytest.warns(bigru_rt.FallbackWarning, match="does not run natively as a whole"):
        for args, kwargs in calls:
            assert_same(fast(*args, **kwargs), function(*args, **kwargs))
    assert "Level 2" in fast.explain()
    assert pytorch_products(lambda: fast(*args, **kwargs), "gru", "lstm") == 0


@pytest.mark.parametrize("name", callers.SAMPLING)
def test_a_seed_repeats_what_is_drawn(name):
    function, calls = callers.SAMPLING[name]()
    fast, runs = bigru_rt.optimize(function, device="cpu"), []
    for seed in (1, 1, 2):
        torch.manual_seed(seed)
        runs.append([fast(*args, **kwargs) for args, kwargs in calls * 3])
    assert_same(runs[0], runs[1])
    with pytest.raises((AssertionError, ValueError)):
        assert_same(runs[0], runs[2])


def test_a_sampling_loop_keeps_no_scores_of_past_turns():
    embed, cell, out = torch.nn.Embedding(3000, 4), torch.nn.GRUCell(4, 4), torch.nn.Linear(4, 3000)

    def sample(hidden, turns, top_k):
        tokens = []
        for _ in range(turns):
            logits = out(hidden)
            logits = logits.masked_fill(logits < logits.topk(top_k).values[:, -1:], -1e9)
            tokens.append(torch.distributions.Categorical(logits=logits).sample())
            hidden = cell(embed(tokens[-1]), hidden)
        return torch.stack(tokens)

    fast, hidden = bigru_rt.optimize(sample, device="cpu", strict=True), torch.randn(2, 4)
    assert fast(hidden, 9, 5).shape == (9, 2)
    assert_same(fast(hidden, 12, 1), sample(hidden, 12, 1))
    (route,) = fast._dispatcher.routes.values()
    plan = next(iter(route.recordings.values()))[-1].native.plan
    assert not [node for node in plan.nodes if node.rank == 3 and 3000 in node.shape]


def test_a_loop_that_may_end_either_way_draws_from_the_functions_distribution():
    """It has a plan for each ending. Trying the second with new noise would favour the first."""
    table = torch.nn.Embedding(4, 4)
    table.weight.copy_(torch.tensor([[0.3, 0.3, 0.1, 0.3]] * 4))

    def sample(token, most):
        ids = []
        for _ in range(most):
            token = torch.multinomial(table(token), 1)[0]
            if token.item() == 2:
                break
            ids.append(token.item())
        return ids

    fast = bigru_rt.optimize(sample, device="cpu", strict=True)
    lengths = np.bincount([len(fast(torch.tensor([0]), 8)) for _ in range(4000)]) / 4000
    np.testing.assert_allclose(lengths, [*(0.1 * 0.9 ** np.arange(8)), 0.9**8], atol=0.025)
