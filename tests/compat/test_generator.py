import gc
import weakref

import pytest
import torch
from capture.reference import lively
from torch import nn

import bigru_rt
from bigru_rt.compat import BiGRUTGenerator

V, H, WINDOW = 29, 16, 12


class Scorer(nn.Module):
    calls = [0]  # noqa: RUF012 (on the class, so that the compiler's copy of the model counts too)

    def __init__(self, both_ways=False, twist=lambda ids, logits: logits):
        super().__init__()
        self.embed, self.out, self.twist = nn.Embedding(V, H), nn.Linear(H, V), twist
        self.gru = nn.GRU(H, H // (1 + both_ways), 2, batch_first=True, bidirectional=both_ways, dropout=0.5)
        self.scale = 1.0

    def forward(self, ids, temperature, use_hypothesis):
        assert temperature == 1.0 and not use_hypothesis
        type(self).calls[0] += 1
        states = self.gru(self.embed(ids))[0]
        return self.twist(ids, self.out(states[:, -1] * self.scale + states.mean(1))), "more"


def scorer(**options):
    torch.manual_seed(1)
    return lively(Scorer(**options), gain=3)


def expected(model, prompt, steps, penalty=1.0, eos=-1, pad=1):
    rows = []
    for ids in prompt.tolist():
        for _ in range(steps):
            logits = model(torch.tensor([ids[-WINDOW:]]), 1.0, False)[0][0].double()
            factor = penalty ** torch.tensor(ids).bincount(minlength=V).double()
            ids.append(int(torch.where(logits > 0, logits / factor, logits * factor).argmax()))
            if ids[-1] == eos:
                break
        rows.append(torch.tensor(ids))
    return nn.utils.rnn.pad_sequence(rows, True, pad)


@pytest.mark.parametrize("both_ways", [False, True])
@pytest.mark.parametrize("length", [1, 5, WINDOW, 20])
@pytest.mark.parametrize("penalty", [1.0, 1.3])
def test_greedy_tokens_inside_and_beyond_the_window(both_ways, length, penalty):
    model, prompt = scorer(both_ways=both_ways), torch.randint(V, (3, length))
    generator = BiGRUTGenerator(model.train(), eos_token_id=-1, max_seq_len=WINDOW)
    tokens = generator.generate(prompt, 18, repetition_penalty=penalty)
    assert torch.equal(tokens, expected(model, prompt, 18, penalty))
    streamed = list(generator.stream_generate(prompt, 18, repetition_penalty=penalty))
    assert torch.equal(torch.cat(streamed, 1), tokens[:, length:]) and streamed[0].shape == (3, 1)


@pytest.mark.parametrize("both_ways", [False, True])
def test_rows_are_padded_after_eos(both_ways):
    model, prompt = scorer(both_ways=both_ways), torch.randint(V, (6, 7))
    eos = int(expected(model, prompt, 9, 1.5)[0, -1])
    generator = BiGRUTGenerator(model, eos, pad_token_id=V + 1, max_seq_len=WINDOW)
    tokens = generator.generate(prompt, 30, repetition_penalty=1.5)
    assert torch.equal(tokens, expected(model, prompt, 30, 1.5, eos, V + 1)) and (tokens == V + 1).any()
    assert torch.equal(
        torch.cat(list(generator.stream_generate(prompt, 30, repetition_penalty=1.5)), 1), tokens[:, 7:]
    )


def test_top_k_samples_from_the_best_and_follows_the_torch_seed():
    model, prompt = scorer(), torch.randint(V, (1, 4))
    generator, draws = BiGRUTGenerator(model), []
    for _ in range(2):
        torch.manual_seed(5)
        draws.append(
            generator.generate(prompt.repeat(400, 1), 1, temperature=5, top_k=3, do_sample=True)[:, -1]
        )
    assert set(draws[0].tolist()) == set(model(prompt, 1.0, False)[0].topk(3).indices[0].tolist())
    assert torch.equal(*draws)


@pytest.mark.parametrize(
    "change",
    [
        lambda model: model.gru.weight_hh_l1.data.neg_(),
        lambda model: model.out.bias.data[7].add_(3),
        lambda model: setattr(model, "out", nn.Linear(H, V)),
        lambda model: setattr(model, "scale", -2.0),
    ],
)
def test_compiles_once_and_notices_changes(change):
    model, prompt = scorer(), torch.randint(V, (4, 5))
    before = BiGRUTGenerator(model, -1, max_seq_len=WINDOW).generate(prompt, 15)
    calls = Scorer.calls[0]
    assert torch.equal(BiGRUTGenerator(model, -1, max_seq_len=WINDOW).generate(prompt, 15), before)
    assert Scorer.calls[0] == calls
    change(model)
    after = BiGRUTGenerator(model, -1, max_seq_len=WINDOW).generate(prompt, 15)
    assert torch.equal(after, expected(model, prompt, 15)) and not torch.equal(after, before)


@pytest.mark.parametrize(
    "twist",
    [
        lambda ids, logits: logits.flip(1) if len(str(ids.size(1))) == 2 else logits,
        lambda ids, logits: logits + logits.nanquantile(0.3, 1, keepdim=True),
        lambda ids, logits: logits.roll(len(set(ids[0].tolist())), 1),
    ],
)
def test_a_model_that_is_not_all_native_keeps_its_tokens(twist):
    model, prompt = scorer(twist=twist), torch.randint(V, (1, 5))
    with pytest.warns(bigru_rt.FallbackWarning):
        tokens = BiGRUTGenerator(model, -1, max_seq_len=WINDOW).generate(prompt, 12)
    assert torch.equal(tokens, expected(model, prompt, 12))


def test_the_compiled_form_does_not_keep_the_model_alive():
    model = scorer()
    BiGRUTGenerator(model).generate(torch.tensor([[3, 4]]), 2)
    alive = weakref.ref(model)
    del model
    gc.collect()
    assert alive() is None


def test_bad_and_empty_requests():
    generator = BiGRUTGenerator(scorer())
    for ids, cause in (([[3, V]], "out of range"), ([[]], "empty"), ([3, 4], "shape"), ([[0.5]], "integer")):
        with pytest.raises(ValueError, match=cause):
            generator.generate(torch.tensor(ids))
    assert generator.generate(torch.tensor([[3, 4]]), 0).tolist() == [[3, 4]]
    assert generator.generate(torch.empty(0, 4, dtype=torch.long)).shape == (0, 4)
