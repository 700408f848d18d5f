"""Small PyTorch models, which the tests save and also use as their reference."""

import torch
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers
from torch import nn

import bigru_rt

ALPHABET = ["<pad>", "<s>", "</s>", *"abcdeé \n"]
BOS, EOS = 1, 2


def ids(text):
    return [ALPHABET.index(letter) for letter in text]


def characters():
    tokenizer = Tokenizer(models.WordLevel({symbol: k for k, symbol in enumerate(ALPHABET)}))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"[\s\S]"), behavior="isolated")
    tokenizer.decoder = decoders.Fuse()
    tokenizer.add_special_tokens(ALPHABET[:3])
    return tokenizer


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        with torch.random.fork_rng():
            torch.manual_seed(0)
            self.table, self.out = nn.Embedding(len(ALPHABET), 6), nn.Linear(8, len(ALPHABET))
            self.cell, self.gru = nn.GRUCell(6, 8), nn.GRU(6, 4, batch_first=True, bidirectional=True)
        for weight in self.requires_grad_(False).parameters():
            weight *= 3

    def start(self):
        return torch.zeros(1, 8)

    def step(self, token, hidden):
        hidden = self.cell(self.table(token), hidden)
        return self.out(hidden), hidden

    def logprob(self, tokens):
        """Of all but the first."""
        hidden, total = self.start(), 0.0
        for token, target in zip(tokens, tokens[1:]):  # noqa: RUF007
            logits, hidden = self.step(torch.tensor([token]), hidden)
            total += float(logits.double().log_softmax(1)[0, target])
        return total

    def outputs(self, tokens):
        states, last = self.gru(self.table(tokens))
        return {"states": states, "last": last, "mean": states.mean(1)}

    def vector(self, tokens):
        return self.outputs(tokens)["mean"]

    def features(self, frames, gain):
        return self.gru(frames)[0].mean(1) * gain[:, None]

    def language_model(self, **signature):
        return bigru_rt.compile(self.start, self.step, example=(), device="cpu", **signature)

    def forward_pass(self, name, example=None):
        example = example or (torch.tensor([[3, 4, 5]]),)
        return bigru_rt.compile_forward(getattr(self, name), example=example, device="cpu")
