"""The ways in which people write a decoding loop."""

import math

import pytest
import torch
from capture.reference import lively
from torch import nn
from torch.distributions import Categorical
from torch.nn import functional as F

import bigru_rt

V, H, EOS = 23, 18, 2
WORDS = {k: f"word{k}" for k in range(V)}


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out, self.drop = nn.Embedding(V, H), nn.Linear(H, V), nn.Dropout()
        self.encoder, self.gru = nn.GRU(H, H, batch_first=True), nn.GRU(H, H, batch_first=True)

    def encode(self, source):
        return self.encoder(self.drop(self.embed(source)))

    def decode(self, token, hidden, memory):
        self.weights = (memory @ hidden[0, :, :, None]).softmax(1)
        output, hidden = self.gru(self.embed(token) + self.weights.mT @ memory, hidden)
        return self.out(output), hidden

    def with_item(self, source, max_len=12):
        (memory, hidden), tokens = self.encode(source), [1]
        for _ in range(max_len):
            logits, hidden = self.decode(torch.LongTensor([tokens[-1]])[None], hidden, memory)
            tokens.append(logits.argmax(-1).item())
            if tokens[-1] == EOS:
                break
        return tokens[1:]

    def with_int_and_while(self, source):
        (memory, hidden), token, tokens = self.encode(source), 1, []
        while token != EOS and len(tokens) < 12:
            logits, hidden = self.decode(torch.tensor([[token]]), hidden, memory)
            token = int(torch.argmax(logits))
            tokens.append(token)
        return tokens

    @torch.no_grad()
    def with_words_and_logs(self, source, max_length=12):
        (memory, hidden), token, words, total = self.encode(source), torch.tensor([[1]]), [], 0.0
        attention, kept = torch.zeros(max_length, source.size(1)), []
        for t in range(max_length):
            logits, hidden = self.decode(token, hidden, memory)
            attention[t] = self.weights.data.view(-1)
            kept.append(self.weights.cpu().numpy())
            best, index = F.log_softmax(logits[0], 1).data.topk(1)
            total += math.exp(best.item())
            words.append(WORDS[index.item()])
            if index == EOS:
                break
            token = index.squeeze().detach().view(1, 1)
        return [int(word[4:]) for word in words]

    @torch.inference_mode()
    def batched(self, source, beam=1, steps=12):
        memory, hidden = self.encode(source)
        tokens, done = source.new_ones(len(source), beam), torch.zeros(len(source), dtype=torch.bool)
        for _ in range(steps):
            logits, hidden = self.decode(tokens[:, -1:], hidden, memory)
            _, token = torch.max(logits[:, -1], dim=1)
            token = token.masked_fill(done, 0)
            tokens, done = torch.cat([tokens, token[:, None]], 1), done | (token == EOS)
            if done.all():
                break
        return tokens[0, 1:].tolist()

    def until_any_is_eos(self, source, max_len=12):
        (memory, hidden), tokens = self.encode(source), torch.ones(len(source), 1).long()
        while tokens.size(1) <= max_len and not (tokens == EOS).any(1).all():
            logits, hidden = self.decode(tokens[:, -1:], hidden, memory)
            tokens = torch.cat([tokens, logits.argmax(-1)], 1)
        return tokens[0, 1:].tolist()

    def into_a_buffer(self, source, max_len=12):
        memory, hidden = self.encode(source)
        tokens, outputs = torch.ones(len(source), max_len + 1).long(), torch.zeros(max_len, len(source), V)
        for t in range(max_len):
            logits, hidden = self.decode(tokens[:, t, None], hidden, memory)
            outputs[t] = logits[:, 0]
            tokens[:, t + 1] = logits.argmax(2)[:, 0]
        return outputs.argmax(-1)[:, 0].tolist()

    def choosing_twice(self, source, max_len=12):
        (memory, hidden), token, tokens = self.encode(source), torch.full((1, 1), 1), []
        for _ in range(max_len):
            logits, hidden = self.decode(token, hidden, memory)
            logits[..., 0] = -math.inf
            tokens.append(logits.argmax().tolist())
            token = logits.argmax(-1)
        return tokens

    def continuing_a_prompt(self, source, new_tokens=12):
        tokens, hidden = [], None
        for _ in range(new_tokens):
            output, hidden = self.gru(self.embed(source), hidden)
            source = self.out(output[:, -1]).argmax(-1, keepdim=True)
            tokens.append(source.item())
        return tokens

    def from_the_last_input(self, source, new_tokens=12):
        (memory, hidden), token, tokens = self.encode(source), source[:, -1:], []
        for _ in range(new_tokens):
            logits, hidden = self.decode(token, hidden, memory)
            token = logits.argmax(-1)
            tokens.append(token.item())
        return tokens

    def with_a_shortest_output(self, source, max_len=12):
        (memory, hidden), token, tokens = self.encode(source), torch.tensor([[1]]), []
        for t in range(max_len):
            logits, hidden = self.decode(token, hidden, memory)
            token = (logits + (t >= 9) * torch.arange(V)).argmax(-1)
            tokens.append(token.item())
        return tokens

    def reading_everything_again(self, source, max_len=12):
        for _ in range(max_len):
            source = torch.cat([source, self.out(self.encode(source)[0].mean(1)).argmax(-1)[:, None]], 1)
        return source[0, -max_len:].tolist()

    def forgetting_at_some_words(self, source, max_len=12):
        (memory, hidden), token, tokens = self.encode(source), torch.tensor([[1]]), []
        for _ in range(max_len):
            logits, hidden = self.decode(token, hidden, memory)
            token = logits.argmax(-1)
            tokens.append(token.item())
            hidden = hidden * (tokens[-1] not in set(range(0, V, 2)))
        return tokens

    def unsure_of_itself(self, source, max_len=12):
        (memory, hidden), token, tokens = self.encode(source), torch.tensor([[1]]), []
        for _ in range(max_len):
            logits, hidden = self.decode(token, hidden, memory)
            best, token = logits.log_softmax(-1).max(-1)
            if math.exp(best.item()) < 0.13:
                hidden = hidden * 0
            tokens.append(token.item())
        return tokens


STOPPING = ["with_item", "with_int_and_while", "with_words_and_logs", "batched", "until_any_is_eos"]


@pytest.fixture
def model():
    torch.manual_seed(3)
    model = lively(Model(), gain=3)
    model.out.bias[EOS] += 0.6
    return model


def assert_same_tokens(runtime, loop):
    lengths = set()
    for length in (1, 2, 5, 8, 13, 21, 34, 70) * 2:
        source = torch.randint(3, V, (1, length))
        expected = loop(source)
        lengths.add(len(expected))
        assert runtime.generate(source, max_new_tokens=12).tokens[0].tolist() == expected
    return lengths


@pytest.mark.parametrize("name", STOPPING)
def test_a_loop_that_stops_at_eos(model, name):
    loop = getattr(model, name)
    runtime = bigru_rt.accelerate(loop, example=(torch.randint(3, V, (1, 6)),), eos_id=EOS, strict=True)
    assert min(assert_same_tokens(runtime, loop)) < 12


@pytest.mark.parametrize("name", STOPPING)
def test_the_loops_own_eos_is_found(model, name):
    loop = getattr(model, name)
    runtime = bigru_rt.accelerate(loop, example=(torch.randint(3, V, (1, 6)),), strict=True)
    assert min(assert_same_tokens(runtime, loop)) < 12


@pytest.mark.parametrize(
    "name", ["into_a_buffer", "choosing_twice", "continuing_a_prompt", "from_the_last_input"]
)
def test_a_loop_of_fixed_length(model, name):
    loop = getattr(model, name)
    runtime = bigru_rt.accelerate(loop, example=(torch.randint(3, V, (1, 6)),), strict=True)
    assert_same_tokens(runtime, loop)
    assert "over 160 steps" in runtime.explain()  # its bound was raised


@pytest.mark.parametrize(
    "name",
    ["with_a_shortest_output", "reading_everything_again", "unsure_of_itself", "forgetting_at_some_words"],
)
def test_a_loop_that_no_plan_can_follow_keeps_its_results(model, name):
    loop = getattr(model, name)
    with pytest.warns(bigru_rt.FallbackWarning):
        runtime = bigru_rt.accelerate(loop, example=(torch.randint(3, V, (1, 6)),))
    assert_same_tokens(runtime, loop)


def test_a_function_without_a_loop_is_refused(model):
    with pytest.raises(ValueError, match="no decoding step"):
        bigru_rt.accelerate(model.encode, example=(torch.randint(3, V, (1, 6)),))


def loop_with(model, choose):
    def loop(source, max_len=12):
        (memory, hidden), tokens = model.encode(source), [1]
        for _ in range(max_len):
            logits, hidden = model.decode(torch.tensor([tokens[-1:]]), hidden, memory)
            tokens.append(choose(logits[0]).item())
            if tokens[-1] == EOS:
                break
        return tokens[1:]

    return loop


FIRST_OF_SEVERAL = {
    "topk": lambda logits: logits.topk(4).indices[0, 0],
    "topk of a vector": lambda logits: torch.topk(logits.squeeze().softmax(0), k=3)[1][0],
    "sort": lambda logits: logits.sort(descending=True)[1][:, 0],
    "last of argsort": lambda logits: logits.argsort()[0, -1],
}


@pytest.mark.parametrize("name", FIRST_OF_SEVERAL)
def test_a_loop_that_takes_the_first_of_several_best(model, name):
    loop = loop_with(model, FIRST_OF_SEVERAL[name])
    runtime = bigru_rt.accelerate(loop, example=(torch.randint(3, V, (1, 6)),), strict=True)
    assert min(assert_same_tokens(runtime, loop)) < 12
    assert "top" not in runtime.explain().partition("Each step:")[2].partition("Carried")[0]


def test_the_second_best_is_not_taken_for_the_best(model):
    loop = loop_with(model, lambda logits: logits.topk(4).indices[0, 1])
    with pytest.raises(ValueError, match="no decoding step"):
        bigru_rt.accelerate(loop, example=(torch.randint(3, V, (1, 6)),))


def test_a_loop_that_passes_over_a_token_is_refused(model):
    def best_but_unknown(logits):
        ids = logits.topk(2).indices[0]
        return ids[1] if ids[0] == 3 else ids[0]

    with pytest.raises(ValueError, match="passed over 3"):
        bigru_rt.accelerate(loop_with(model, best_but_unknown), example=(torch.randint(3, V, (1, 6)),))


def masked_below_top_k(logits):
    logits[logits < logits.topk(6).values[:, [-1]]] = -math.inf
    return torch.multinomial(logits.softmax(-1), num_samples=1)


def among_top_k(logits, k=3):
    best, ids = logits[0].topk(k)
    return ids[torch.multinomial((best / 2).softmax(-1), 1)]


def nucleus(logits):
    ordered, ids = logits.softmax(-1).sort(dim=-1, descending=True)
    ordered[ordered.cumsum(-1) - ordered > 0.6] = 0.0
    return ids.gather(-1, torch.multinomial(ordered.div_(ordered.sum(-1, keepdim=True)), 1))


def nucleus_scattered_back(logits):
    ordered, ids = logits.sort()
    dropped = ordered.softmax(-1).cumsum(-1) <= 0.4
    return logits.masked_fill(dropped.scatter(1, ids, dropped), -math.inf).softmax(-1).multinomial(1)


DRAWS = {
    "multinomial": lambda logits: torch.multinomial(logits.softmax(-1), 1),
    "unnormalised": lambda logits: torch.multinomial(logits.data.view(-1).div(0.7).exp(), 1)[0],
    "Categorical of logits": lambda logits: Categorical(logits=logits / 0.5).sample(),
    "Categorical of probabilities": lambda logits: Categorical(logits[0].softmax(0)).sample(),
    "masked below the top k": masked_below_top_k,
    "among the top 3": among_top_k,
    "among the top 9": lambda logits: among_top_k(logits, 9),
    "nucleus": nucleus,
    "nucleus scattered back": nucleus_scattered_back,
}


@pytest.mark.parametrize("name", DRAWS)
def test_a_loop_that_samples_keeps_its_distribution(model, name):
    source, draws = torch.randint(3, V, (1, 9)), 2000
    runtime = bigru_rt.accelerate(loop_with(model, DRAWS[name]), example=(source[:, :6],), strict=True)
    memory, hidden = model.encode(source)
    for token in (1, 7, 11):
        logits, hidden = model.decode(torch.tensor([[token]]), hidden, memory)
    theirs = torch.tensor([DRAWS[name](logits[0].clone()).item() for _ in range(draws)]).bincount(minlength=V)
    ours = runtime.generate(
        source, prompt=[7, 11], max_new_tokens=1, temperature=1, num_samples=draws, seed=0
    )
    ours = ours.tokens[:, 0].bincount(minlength=V)
    assert ((ours - theirs).abs() <= 4 * (ours + theirs).sqrt()).all()
    assert (ours > 0).sum() > 1
