"""Pronounce English words with a model that was trained elsewhere, with and without `bigru_rt.optimize`.

The weights and symbols are those of g2p_en, by Kyubyong Park and Jongseok Kim (Apache-2.0,
https://github.com/Kyubyong/g2p). Install it with `pip install --no-deps g2p_en`. Only its weights file is
read, since importing the package starts downloads.
"""

import argparse
import importlib.metadata
import statistics
import string
import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

import bigru_rt

LETTERS = ["<pad>", "<unk>", "</s>", *string.ascii_lowercase]
VOWELS = "AA AE AH AO AW AY EH ER EY IH IY OW OY UH UW".split()
UNSTRESSED = "B CH D DH F G HH JH K L M N NG P R S SH T TH UW V W Y Z ZH".split()
PHONEMES = ["<pad>", "<unk>", "<s>", "</s>", *sorted([v + s for v in VOWELS for s in "012"] + UNSTRESSED)]
BOS_ID, EOS_ID = PHONEMES.index("<s>"), PHONEMES.index("</s>")
MAX_PHONEMES = 32
NEAR_TIE = 1e-4  # two float32 programs may order logits that are this close differently
WORDS = "hello world recurrent attention activationist thoroughly psychology rhythm".split()


class G2P(nn.Module):
    """A GRU reads the letters, and another writes the phonemes."""

    def __init__(self) -> None:
        super().__init__()
        file = importlib.metadata.distribution("g2p_en").locate_file("g2p_en/checkpoint20.npz")
        with np.load(str(file)) as arrays:
            weights = {name: torch.tensor(arrays[name]) for name in arrays}
        width, hidden = weights["dec_w_ih"].shape[1], weights["dec_w_hh"].shape[1]
        self.enc_emb, self.dec_emb = nn.Embedding(len(LETTERS), width), nn.Embedding(len(PHONEMES), width)
        self.enc, self.dec = nn.GRU(width, hidden, batch_first=True), nn.GRUCell(width, hidden)
        self.fc = nn.Linear(hidden, len(PHONEMES))
        self.load_state_dict({name: weights[saved_name(name)] for name in self.state_dict()})
        self.eval()

    def start(self, letters: Tensor) -> Tensor:
        _, last = self.enc(self.enc_emb(letters))
        return last[0]

    def step(self, token: Tensor, hidden: Tensor) -> tuple[Tensor, Tensor]:
        hidden = self.dec(self.dec_emb(token), hidden)
        return self.fc(hidden), hidden

    @torch.inference_mode()
    def generate(self, letters: Tensor, max_len: int = MAX_PHONEMES) -> list[int]:
        """The usual PyTorch loop, for one word."""
        hidden, token = self.start(letters), torch.tensor([BOS_ID])
        tokens = []
        for _ in range(max_len):
            logits, hidden = self.step(token, hidden)
            token = logits.argmax(dim=1)
            tokens.append(int(token))
            if tokens[-1] == EOS_ID:
                break
        return tokens


def saved_name(parameter: str) -> str:
    """enc.weight_ih_l0 is enc_w_ih in the file."""
    short = parameter.removesuffix("_l0").replace("_emb.weight", "_emb")
    return short.replace(".weight", "_w").replace(".bias", "_b")


def spelled(word: str) -> Tensor:
    """[1, letters]"""
    symbols = [letter if letter in LETTERS else "<unk>" for letter in word.lower()]
    return torch.tensor([[LETTERS.index(symbol) for symbol in (*symbols, "</s>")]])


@torch.inference_mode()
def margin(model: G2P, letters: Tensor, expected: Sequence[int], found: Sequence[int]) -> float:
    """How far apart PyTorch scores the two tokens at which the results part."""
    hidden, previous = model.start(letters), BOS_ID
    for wanted, got in zip(expected, found):
        logits, hidden = model.step(torch.tensor([previous]), hidden)
        if wanted != got:
            return abs(float(logits[0, wanted] - logits[0, got]))
        previous = wanted
    return 0.0 if len(expected) == len(found) else float("inf")


def compile_model(model: G2P, precision: str = "float32") -> bigru_rt.Runtime:
    options: dict[str, Any] = {"device": "cpu", "precision": precision, "strict": True}
    example = (spelled("example"),)
    return bigru_rt.compile(model.start, model.step, example=example, bos_id=BOS_ID, eos_id=EOS_ID, **options)


def milliseconds(pronounce: Callable[[Tensor], Any], words: Sequence[Tensor], seconds: float) -> float:
    """For one word: the median of passes over all of them."""
    passes: list[float] = []
    while sum(passes) < seconds or len(passes) < 3:
        began = time.perf_counter()
        for letters in words:
            pronounce(letters)
        passes.append(time.perf_counter() - began)
    return 1000 * statistics.median(passes) / len(words)


def pytorch_milliseconds(generate: Callable[[Tensor], Any], words: Sequence[Tensor], seconds: float) -> float:
    """With the better of one thread and its default, since threads can slow a small model down."""
    times = []
    for threads in sorted({1, torch.get_num_threads()}):
        torch.set_num_threads(threads)
        times.append(milliseconds(generate, words, seconds))
    return min(times)


def main(argv: Sequence[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("words", nargs="*", default=WORDS)
    parser.add_argument("--seconds", type=float, default=1.0, help="for each timing (default: 1)")
    args = parser.parse_args(argv)
    try:
        model = G2P()
    except importlib.metadata.PackageNotFoundError:
        sys.exit("The demo needs the weights in g2p_en: pip install --no-deps g2p_en")
    plain = model.generate
    model.generate = bigru_rt.optimize(model.generate, device="cpu")  # the whole change
    words = [spelled(word) for word in args.words]

    ties = 0
    for word, letters in zip(args.words, words):
        tokens = model.generate(letters)
        print(f"{word:<16} {' '.join(PHONEMES[token] for token in tokens if token != EOS_ID)}")
        if tokens != (expected := plain(letters)):
            if margin(model, letters, expected, tokens) > NEAR_TIE:
                sys.exit(f"PyTorch gives {expected} for {word!r}, but bigru_rt gives {tokens}")
            ties += 1
    others = f"; the other {ties} part at a near tie" if ties else ""
    print(f"\nThe tokens equal PyTorch's for {len(words) - ties} of {len(words)} words{others}.")
    print(model.generate.explain().splitlines()[0])

    ours = milliseconds(model.generate, words, args.seconds)
    theirs = pytorch_milliseconds(plain, words, args.seconds)
    print(f"\nPyTorch   {theirs:.3f} ms a word\nbigru_rt  {ours:.3f} ms a word")
    print(f"speed-up  {theirs / ours:.1f}x, one word at a time on the CPU")


if __name__ == "__main__":
    main()
