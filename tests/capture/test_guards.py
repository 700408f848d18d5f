"""Models that would fool a plain tracer. Whatever runs them, the results must be their own."""

import copy
import itertools
import math
import operator
import random
import warnings

import numpy as np
import pytest
import torch
from capture.reference import assert_close, assert_same_decoder, compiled, lively, scores_alone
from torch import nn

import bigru_rt

V, H = 60, 14
SHARED = {}


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out, self.drop = nn.Embedding(V, H), nn.Linear(H, V), nn.Dropout()
        self.encoder, self.cell = nn.GRU(H, H, batch_first=True), nn.GRUCell(H, H)

    def inputs(self, rows, length):
        return (torch.randint(3, V, (rows, length)),)

    def start(self, source):
        return self.encoder(self.drop(self.embed(source)))[1][0]

    def step(self, token, hidden):
        hidden = self.cell(self.embed(token), hidden)
        return self.out(hidden), hidden


class BranchOnARareLength(Plain):
    def start(self, source):
        return -super().start(source) if source.size(1) == 41 else super().start(source)


class BranchOnLen(Plain):
    def start(self, source):
        return super().start(source) * (2 if len(source[0]) % 41 == 0 else 1)


class BranchOnAPlainInt(Plain):
    def start(self, source):
        return super().start(source) * (2 if int(source.size(1)) > 1200 else 1)


class SizeInADict(Plain):
    def start(self, source):
        return super().start(source) * {41: 3}.get(source.size(1), 1)


class TokenInASet(Plain):
    def step(self, token, hidden):
        return super().step(token, hidden * (token.item() not in {7, 11}))


class TokenInAList(Plain):
    def step(self, token, hidden):
        return super().step(token, hidden * ([1] * 7 + [0] + [1] * V)[token.item()])


class ThroughNumpy(Plain):
    def start(self, source):
        return super().start(torch.from_numpy(np.roll(source.numpy(), 1, 1)))


class ThroughMath(Plain):
    def step(self, token, hidden):
        return super().step(token, hidden * math.atan(hidden.sum().item()))


class Counts(Plain):
    def start(self, source):
        return super().start(source), 0

    def step(self, token, state):
        scores, hidden = super().step(token, state[0])
        return scores * (2 if state[1] > 200 else 1), (hidden, state[1] + 1)


class RemembersEverything(Plain):
    def start(self, source):
        self.past = [super().start(source)]

    def step(self, token, state):
        scores, hidden = super().step(token, torch.stack(self.past).mean(0))
        self.past.append(hidden)
        return scores, None


class SqueezesEverything(Plain):
    def start(self, source):
        return self.encoder(self.embed(source))[0].squeeze().softmax(0).view(1, -1, H)[:, 0]


class HandWrittenEncoder(Plain):
    def start(self, source):
        self.bias = hidden = torch.zeros(len(source), H)
        for place, word in enumerate(self.embed(source).transpose(0, 1)):
            hidden = self.cell(word, hidden) * (1 + place % 2)
            self.bias = self.bias + hidden / 9
        return hidden

    def step(self, token, hidden):
        return super().step(token, hidden + self.bias)


class KeepsDistinctTokens(Plain):
    def start(self, source):
        return super().start(source.unique()[None])


class WithAForeignOperation(Plain):
    def start(self, source):
        return self.encoder(torch.special.i0e(self.embed(source)))[1][0]


class StateInAGlobal(Plain):
    def start(self, source):
        SHARED["hidden"] = super().start(source)

    def step(self, token, state):
        scores, SHARED["hidden"] = super().step(token, SHARED["hidden"] * (1 if token != 7 else 0))
        return scores, None


TRICKY = [
    SizeInADict,
    TokenInASet,
    TokenInAList,
    ThroughNumpy,
    ThroughMath,
    Counts,
    RemembersEverything,
    HandWrittenEncoder,
    KeepsDistinctTokens,
    WithAForeignOperation,
    StateInAGlobal,
]


def built(kind):
    torch.manual_seed(0)
    return lively(kind())


@pytest.mark.parametrize("kind", TRICKY)
def test_falls_back_aloud_and_keeps_the_results(kind):
    model = built(kind)
    with pytest.warns(bigru_rt.FallbackWarning):
        runtime = compiled(model, strict=False)
        assert_same_decoder(runtime, model)
    assert "Fallbacks: none" not in runtime.explain()


@pytest.mark.parametrize("kind", [BranchOnARareLength, BranchOnLen, SqueezesEverything])
def test_the_rare_side_of_a_branch_is_native_too(kind):
    model = built(kind)
    assert_same_decoder(compiled(model), model)


@pytest.mark.filterwarnings("ignore::bigru_rt.FallbackWarning")
@pytest.mark.parametrize(("kind", "length", "steps"), [(BranchOnAPlainInt, 1300, 2), (Counts, 3, 210)])
def test_a_branch_beyond_what_was_verified(kind, length, steps):
    model = built(kind)
    source, tokens = model.inputs(1, length), torch.randint(3, V, (steps,))
    state = compiled(model, strict=False).prefill(*source)
    assert_close(torch.cat([state.step(t[None]) for t in tokens]), scores_alone(model, source, tokens))


@pytest.mark.parametrize(
    ("kind", "native", "cause"),
    [
        (WithAForeignOperation, "fused GRU sequence", r"i0e at test_guards.py:\d+"),
        (HandWrittenEncoder, "fused GRU step", "start runs in PyTorch"),
        (ThroughNumpy, "fused GRU step", r"plain array or list at test_guards.py:\d+"),
    ],
)
def test_the_rest_of_the_model_stays_native(kind, native, cause):
    with pytest.warns(bigru_rt.FallbackWarning, match=cause):
        assert native in compiled(built(kind), strict=False).explain()
    with pytest.raises(bigru_rt.StrictError, match=cause):
        compiled(built(kind))


def test_a_random_model_is_not_frozen_into_one_draw():
    class Noisy(Plain):
        def step(self, token, hidden):
            return super().step(token, hidden * random.random())

    model = built(Noisy)
    with pytest.warns(bigru_rt.FallbackWarning, match="different results each time"):
        runtime = compiled(model, strict=False)
    source = model.inputs(1, 5)
    assert not torch.equal(*(runtime.prefill(*source).step(torch.tensor([1])) for _ in range(2)))


def test_a_chaotic_model_is_not_mistaken_for_a_wrong_recording():
    torch.manual_seed(0)
    model = Plain()
    model.cell.weight_hh.data *= 40
    assert "Fallbacks: none" in compiled(model).explain()


def test_the_model_is_left_as_it_was_found():
    class Restless(Plain):
        def __init__(self):
            super().__init__()
            self.norm, self.log, self.embed = nn.BatchNorm1d(H), [], nn.Embedding(V, H, max_norm=1)
            self.register_buffer("total", torch.zeros(1, H))

        def start(self, source):
            self.total += 1
            self.new = random.random() * 0 + torch.rand(1).item() * 0
            self.log.append("start")
            return self.norm(super().start(source))

    model = Restless()
    model.out.eval()
    example = model.inputs(2, 7)
    before, states = copy.deepcopy(model), (torch.get_rng_state(), random.getstate())
    with warnings.catch_warnings(action="ignore"):
        bigru_rt.compile(model.start, model.step, example=example, bos_id=1)
    assert [m.training for m in model.modules()] == [m.training for m in before.modules()]
    assert vars(model).keys() == vars(before).keys() and model.log == [] and "len" not in globals()
    assert all(map(torch.equal, model.state_dict().values(), before.state_dict().values()))
    assert torch.equal(torch.get_rng_state(), states[0]) and random.getstate() == states[1]
    model.step(torch.tensor([1, 1]), model.start(*example))[0].sum().backward()
    assert model.encoder.weight_hh_l0.grad.abs().sum() > 0


@pytest.mark.parametrize("mode", [torch.inference_mode, lambda: torch.autocast("cpu"), torch.enable_grad])
def test_the_callers_mode_does_not_matter(mode):
    model = built(Plain)
    with mode():
        runtime = compiled(model)
    assert_same_decoder(runtime, model)


@pytest.mark.parametrize("dtype", [torch.float64, torch.bfloat16])
def test_weights_of_another_dtype_are_run_in_float32(dtype):
    model = built(Plain).to(dtype)
    assert_same_decoder(compiled(model), copy.deepcopy(model).float())


def test_functions_over_closures_and_bare_tensors():
    model, scale = built(Plain).train(), torch.full((V,), 2.0)
    runtime = bigru_rt.compile(
        lambda source: model.start(source),
        lambda token, hidden: (model.step(token, hidden)[0] * scale, model.step(token, hidden)[1]),
        example=([[4, 5, 6], [7]],),
        bos_id=1,
        strict=True,
    )
    source, token = torch.tensor([[9, 8, 7, 6]]), torch.tensor([1])
    expected = scores_alone(model.eval(), [source], token) * 2
    scale.zero_()
    assert_close(runtime.prefill(source).step(token), expected)


def test_what_the_model_does_not_name_is_not_touched():
    class Service:
        def __init__(self):
            self.model, self.queue = built(Plain), []

        def start(self, source):
            arrive()
            return self.model.start(source)

        def enqueue(self):
            self.queue.append("request")

    service, arrivals = Service(), itertools.count()
    enqueue = operator.methodcaller("enqueue")  # as another thread would call it, unseen

    def arrive():
        enqueue(service)
        next(arrivals)

    bigru_rt.compile(service.start, service.model.step, example=service.model.inputs(1, 5), bos_id=1)
    assert len(service.queue) == next(arrivals) > 0


def test_a_length_that_the_model_rejects_is_an_error():
    class Wide(Plain):
        def __init__(self):
            super().__init__()
            self.conv = nn.Conv1d(H, H, 5)

        def start(self, source):
            return self.conv(self.embed(source).mT).sum(2)

    model = built(Wide)
    runtime = compiled(model, strict=False)
    with pytest.raises(ValueError, match="row 1"):
        runtime.generate([[3] * 9, [3] * 4])
    assert_same_decoder(runtime, model, shapes=[(2, 5)])
