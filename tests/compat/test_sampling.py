import math

import pytest
import torch
from capture.reference import lively
from torch import nn

import bigru_rt
from bigru_rt import compat

V, H = 40, 14


class Tokenizer:
    pad_id, bos_id, eos_id = 0, 1, 2

    def encode(self, text, add_special=True):
        return [1, *(3 + ord(c) % (V - 3) for c in text), 2]

    def decode(self, ids, skip_special=True):
        return ",".join(map(str, ids))


class Generator(nn.Module):
    def __init__(self, choose=lambda logits: logits.argmax(-1)):
        super().__init__()
        self.embed, self.out, self.choose = nn.Embedding(V, H), nn.Linear(H, V), choose
        self.encoder, self.cell = nn.GRU(2 * H, H, batch_first=True), nn.GRUCell(H, H)

    def forward(self, a, b, target_proof=None, bos_id=1, eos_id=2, max_len=20):
        memory = self.encoder(torch.cat([self.embed(a), self.embed(b)], -1))[0]
        hidden, token, steps = memory[:, 0] + memory[:, -1], torch.full((len(a),), bos_id), []
        for t in range(max_len if target_proof is None else target_proof.size(1)):
            hidden = self.cell(self.embed(token), hidden)
            steps.append(self.out(hidden))
            token = self.choose(steps[-1]) if target_proof is None else target_proof[:, t]
            if target_proof is None and (token == eos_id).all():
                break
        return {"logits": torch.stack(steps, 1)}


class Multimodal(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.out, self.gru = nn.Embedding(V, H), nn.Linear(H, V), nn.GRU(H, H, batch_first=True)
        self.eye = nn.Sequential(nn.Conv2d(3, H, 3), nn.AdaptiveAvgPool2d(1), nn.Flatten())

    def forward(self, a, b, images=None, audios=None, mode=None, attn_mask_a=None, attn_mask_b=None):
        assert mode == "generate"
        seen = 0 if images is None else 9 * self.eye(images)
        heard = 0 if audios is None else audios.mean((1, 3))
        states = self.gru(self.embed(a) - self.embed(b).flip(1))[0]
        return {"logits": self.out(states[:, -1] + states[:, 0] + seen + heard)}


def built(kind, *args):
    torch.manual_seed(2)
    return lively(kind(*args), gain=3)


def prompts(first, second):
    rows = [Tokenizer().encode(first), Tokenizer().encode(second) if second else []]
    return [torch.tensor([row + [0] * (max(8, *map(len, rows)) - len(row))]) for row in rows]


def by_window(logits_of, a, b, steps, keep=lambda ids: ids[:, -64:]):
    tokens = []
    while len(tokens) < steps and (token := int(logits_of(keep(a), keep(b)).argmax())) != 2:
        tokens.append(token)
        a, b = (torch.cat([ids, torch.tensor([[token]])], 1) for ids in (a, b))
    return tokens


def greedy(model, *texts, **options):
    return compat.generate_with_sampling(
        model, Tokenizer(), *texts, temperature=0, max_new_tokens=20, **options
    )


@pytest.mark.parametrize("texts", [("hi", ""), ("one prompt", "and a longer other"), ("long " * 30, "x")])
def test_the_generator_carries_its_state_or_restarts_on_request(texts):
    generator, (a, b) = built(Generator), prompts(*texts)
    own = generator(a[:, -64:], b[:, -64:])["logits"][0].argmax(-1).tolist()
    result = greedy(generator, *texts, generator=generator)
    tokens = [token for token in own if token != 2]
    metrics = {"steps": len(own), "fallback_to_greedy": len(tokens), "tokens_after_topk": 0}
    assert result == {
        "text": Tokenizer().decode(tokens),
        "token_ids": tokens,
        "metrics": metrics | {"tokens_after_topp": 0, "used_generator": True},
        "used_generator": True,
    }
    restarted = by_window(lambda a, b: generator(a, b, max_len=1)["logits"], a, b, 20)
    assert (
        greedy(generator, *texts, generator=generator, decoding="window")["token_ids"] == restarted != tokens
    )


def test_eos_ends_the_text_and_is_left_out():
    generator = built(Generator)
    generator.out.bias[2] = 99
    result = greedy(generator, "hello", generator=generator)
    assert (result["token_ids"], result["metrics"]["steps"]) == ([], 1)


def test_a_generator_whose_step_cannot_be_found_is_teacher_forced():
    generator = built(Generator, lambda logits: torch.tensor(logits.numpy().argmax(-1)))
    with pytest.warns(bigru_rt.FallbackWarning, match="no decoding step"):
        result = greedy(generator, "hello", generator=generator)
    own = generator(*prompts("hello", ""))["logits"][0].argmax(-1).tolist()
    assert result["token_ids"] == [token for token in own if token != 2]


def test_without_a_generator_images_and_audio_reach_the_model():
    model, seen = built(Multimodal), set()
    for media in ({}, *({"images": torch.randn(3, 6, n), "audios": torch.randn(1, H, n)} for n in (5, 9))):
        batched = {name: x[None] for name, x in media.items()}
        own = by_window(
            lambda a, b, x=batched: model(a, b, **x, mode="generate")["logits"], *prompts("ab", "c"), 20
        )
        result = greedy(model, "ab", "c", **media)
        assert result["token_ids"] == own and not result["used_generator"]
        seen.add(tuple(own))
    assert len(seen) == 3


def test_eviction_keeps_the_sinks_only_on_request():
    model, window, text = built(Multimodal), compat.make_default_context_window(10, 3), "a longer prompt"
    kept = {False: lambda ids: ids[:, -10:], True: lambda ids: torch.cat([ids[:, :3], ids[:, -7:]], 1)}
    for evict, keep in kept.items():
        own = by_window(lambda a, b: model(a, b, mode="generate")["logits"], *prompts(text, ""), 20, keep)
        assert greedy(model, text, context_window=window, evict=evict)["token_ids"] == own


def test_sampling_draws_what_the_filters_keep():
    generator, settings = built(Generator), {"temperature": 3.0, "top_k": 9, "top_p": 0.6}
    logits = generator(*prompts("hello", ""), max_len=1)["logits"][:, 0]
    kept, counts = compat.apply_sampling_filters(logits, {}, *settings.values(), 0.3, 0.3)
    torch.manual_seed(0)
    results = [
        compat.generate_with_sampling(
            generator, Tokenizer(), "hello", max_new_tokens=1, generator=generator, **settings
        )
        for _ in range(120)
    ]
    assert {[*r["token_ids"], 2][0] for r in results} == set(kept[0].isfinite().nonzero()[:, 0].tolist())
    assert counts.items() <= results[0]["metrics"].items()


def test_errors_are_not_swallowed():
    class Broken(Multimodal):
        def forward(self, *args, **options):
            raise RuntimeError("no such layer")

    with pytest.raises(ValueError, match="no such layer"):
        greedy(Broken(), "hello")
    model = built(Multimodal)
    model.out.bias[5] = math.inf
    assert compat.generate_with_sampling(model, Tokenizer(), "a", max_new_tokens=3)["token_ids"] == [5] * 3


@pytest.mark.parametrize(
    ("logits", "arguments", "expected", "counts"),
    [
        ([2, 2, 2, 0], ({}, 1, 2, 1, 0, 0), [2, 2, 2, -math.inf], (2, 0)),
        ([0, 0, 0, 0], ({}, 1, 0, 0.5, 0, 0), [0, 0, 0, -math.inf], (0, 3)),
        ([4, 2, 0, 0], ({0: 3, 9: 1}, 2, 9, 1, 0.5, 0.5), [1, 1, 0, 0], (0, 0)),
        ([0, math.inf, 1, 0], ({}, 1, 0, 0.9, 0, 0), [-math.inf, math.inf, -math.inf, -math.inf], (0, 1)),
    ],
)
def test_filters(logits, arguments, expected, counts):
    given = torch.tensor([logits], dtype=torch.float32)
    filtered, metrics = compat.apply_sampling_filters(given, *arguments)
    assert filtered.tolist() == [expected] and given.tolist() == [logits]
    assert (metrics["tokens_after_topk"], metrics["tokens_after_topp"]) == counts


@pytest.mark.parametrize("with_generator", [False, True])
def test_perplexity_warns_of_its_leak_and_is_not_capped(with_generator):
    model = built(Generator if with_generator else Multimodal)
    model.out.weight *= 30
    a, b = torch.randint(3, V, (2, 4, 9))
    b[0, 5:] = 0
    batch = {"input_ids_a": a, "input_ids_b": b, "attn_mask_a": a > 0, "attn_mask_b": b > 0}
    with pytest.warns(UserWarning, match="runtime.score"):
        result = compat.evaluate_perplexity(
            model, [batch] * 5, Tokenizer(), "cpu", 3, model if with_generator else None
        )
    logits = model(a, b, b)["logits"] if with_generator else model(a, b, mode="generate")["logits"][:, None]
    loss = nn.functional.cross_entropy(logits.expand(4, 9, V).mT.double(), b, ignore_index=0).item()
    expected = {"loss": loss, "ppl": math.exp(loss), "n_batches": 3, "used_generator": with_generator}
    assert loss > 20 and result == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("strategy", "kept"), [("sliding", [5, 6, 7, 8, 9]), ("sink_sliding", [0, 1, 7, 8, 9])]
)
def test_the_manager_evicts(strategy, kept):
    manager = compat.ContextWindowManager(compat.ContextWindowConfig(5, strategy, 2))
    assert manager.append_tokens([0, 1, 2]).tolist() == [0, 1, 2]
    manager.append_tokens([3, 4, 5, 6])
    assert manager.append_tokens([7, 8, 9]).tolist() == manager.evict(range(10)).tolist() == kept
    manager.reset()
    assert manager.append_tokens([[4], [5]]).tolist() == [[4], [5]]
