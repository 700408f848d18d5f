"""The pronouncer example, on a made-up lexicon in which each letter has one sound."""

import importlib
import itertools
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

event_accumulator = pytest.importorskip("tensorboard.backend.event_processing.event_accumulator")

SOUNDS = {"a": "AE1", "b": "B", "x": "K S", "e": ""}
WORDS = ["b" + "".join(rest) for length in (1, 2) for rest in itertools.product(SOUNDS, repeat=length)]
LEXICON = {word: [" ".join(" ".join(map(SOUNDS.get, word)).split())] for word in WORDS}


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "examples" / "pronouncer")
    names = ("lexicon", "pronouncer", "train")
    return SimpleNamespace(**{name: importlib.import_module(name) for name in names})


def test_training_lowers_the_loss_and_leaves_a_log_and_a_checkpoint(example, tmp_path):
    split = example.lexicon.Split(LEXICON, LEXICON, {})
    shape = example.pronouncer.Shape(*[16] * 8)
    model = example.train.train(split, shape, example.train.Recipe(epochs=12, learning_rate=0.03), tmp_path)

    log = event_accumulator.EventAccumulator(str(tmp_path)).Reload()
    losses = [event.value for event in log.Scalars("validation/loss")]
    assert losses[-1] < losses[0] / 2
    assert {"train/loss", "train/learning_rate", "validation/word_error_rate"} < set(log.Tags()["scalars"])
    restored = example.pronouncer.load_checkpoint(tmp_path)
    torch.testing.assert_close(restored.state_dict(), model.state_dict(), rtol=0, atol=0)


@torch.no_grad()
def test_a_padded_batch_agrees_with_its_rows_alone_and_unpadded(example):
    torch.manual_seed(0)
    model = example.pronouncer.Pronouncer(example.pronouncer.Shape()).double().eval()
    for weight in model.parameters():
        weight *= 3
    for batch in example.train.group_by_length(LEXICON):
        assert (batch.phonemes == example.lexicon.PAD_ID).any()
        expected = 0.0
        for letters, padded in zip(*batch):
            state = model.start(letters[None])
            for token, target in itertools.pairwise(padded[padded != example.lexicon.PAD_ID]):
                logits, state = model.step(token[None], state)
                expected -= float(logits.log_softmax(dim=1)[0, target])
        assert float(example.train.summed_loss(model, batch)) == pytest.approx(expected, rel=1e-10)

    alone = {word: example.train.pronounce(model, [word])[word] for word in WORDS[:6]}
    assert example.train.pronounce(model, WORDS[:6]) == alone


def test_the_tokenizers_clean_up_letters_and_space_out_phonemes(example):
    letters = example.lexicon.compiled(example.lexicon.letter_tokenizer())
    ids = letters.encode(" Café\N{RIGHT SINGLE QUOTATION MARK}s  St.9\n").ids
    assert [example.lexicon.LETTERS[index] for index in ids] == [*"cafe's-st.", "<unk>"]

    phonemes = example.lexicon.compiled(example.lexicon.phoneme_tokenizer())
    ids = [*phonemes.encode("HH AH0 L OW1").ids, example.lexicon.EOS_ID, example.lexicon.PAD_ID]
    assert phonemes.decode(ids) == "HH AH0 L OW1"


def test_any_listed_pronunciation_counts_as_right(example):
    listed = {"read": ["R EH1 D", "R IY1 D"], "a": ["AH0"], "be": ["B IY1"], "it": ["IH1 T"]}
    predicted = {"read": "R IY1 D", "a": "AH1", "be": "B", "it": "IH1 T"}
    assert example.lexicon.word_error_rate(predicted, listed) == 0.5
    assert example.lexicon.word_error_rate(predicted, listed, stress=False) == 0.25
