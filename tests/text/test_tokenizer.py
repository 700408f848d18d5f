"""Decoding and encoding in context, against what the tokenizer does with the whole text."""

import random

import pytest
from text import samples
from text.samples import PAD, TEXT, ready

from bigru_rt._text import Context, TextStream, Tokenizer

LONG = 10**6


def ids_of(make, text):
    return ready(make()).encode(text, add_special_tokens=False).ids


def streamed(tokenizer, tokens, context=None):
    stream = TextStream(tokenizer, context)
    return "".join(map(stream.add, tokens)) + stream.flush()


@pytest.mark.parametrize("make", samples.ALL)
def test_any_tokens_read_in_pieces_as_they_do_at_once(make):
    tokenizer, reference, generator = Tokenizer.of(make()), ready(make()), random.Random(0)
    size = reference.get_vocab_size() + 2  # a model's vocabulary is often padded
    spellings = tokenizer.spellings(size)
    for _ in range(300):
        tokens = [generator.randrange(size) for _ in range(generator.randrange(1, 9))]
        whole, cut = tokenizer.decode(tokens), generator.randrange(len(tokens))
        if make is not samples.byte_fallback or "\ufffd" not in reference.decode(tokens):
            assert whole == reference.decode(tokens)
        head, context = tokenizer.decode(tokens[:cut], final=False), Context().plus(tokens[:cut])
        assert head + tokenizer.decode(tokens[cut:], context) == whole
        assert head + streamed(tokenizer, tokens[cut:], context) == whole
        spoken = [token for token in tokens if spellings.of(token)]
        spelled = b"".join(spellings.of(token, opens_text=not k) for k, token in enumerate(spoken))
        assert spelled.decode(errors="replace") in (whole, whole + " " * (make is samples.word_ends))


@pytest.mark.parametrize("make", [samples.byte_level, samples.byte_fallback])
def test_streamed_text_never_splits_a_character(make):
    generator, tokenizer = random.Random(0), Tokenizer.of(make())
    for text in [TEXT, "你好" * 40, *("".join(generator.choices(TEXT, k=30)).strip() for _ in range(10))]:
        stream, ids = TextStream(tokenizer), ids_of(make, text)
        ids.insert(generator.randrange(len(ids)), PAD)
        assert "".join(map(stream.add, ids)) == text and stream.flush() == ""


@pytest.mark.parametrize("make", [samples.byte_level, samples.byte_fallback])
def test_broken_characters_cost_only_themselves(make):
    tokenizer, ids, stray = Tokenizer.of(make()), ids_of(make, "éü🦜"), 3 + 0x80
    assert tokenizer.decode(ids[:-1]) == "éü\ufffd"
    assert tokenizer.decode(ids[:-1], final=False) == "éü"
    assert tokenizer.decode([*ids, stray, *ids[-4:]]) == "éü🦜\ufffd🦜"
    assert "".join(map(TextStream(tokenizer).add, [stray] * 200)) == "\ufffd" * 200


@pytest.mark.parametrize("make", samples.SUBWORDS)
def test_text_that_is_cut_anywhere_goes_on_from_its_beginning(make):
    tokenizer, text = Tokenizer.of(make()), "red foxes ran, far red."
    whole = ids_of(make, text)
    for cut in range(len(text) + 1):
        head = tokenizer.encode_after(None, text[:cut], LONG, "prompt")
        rest = tokenizer.encode_after(Context().plus(head, text[:cut]), text[cut:], LONG, "targets")
        assert tokenizer.decode(head + rest) == text
        if whole[: len(head)] == head:
            assert head + rest == whole


def test_whole_words_that_cannot_be_joined_stay_words():
    tokenizer = Tokenizer.of(samples.words())
    assert tokenizer.encode_after(Context((4,)), "no yes", LONG, "targets") == [5, 4]


@pytest.mark.parametrize("make", samples.SUBWORDS)
def test_a_stop_string_ends_in_the_token_that_completes_it(make):
    tokenizer, reference = Tokenizer.of(make()), ready(make())
    tokens, spellings = ids_of(make, "red foxes ran, far."), tokenizer.spellings(reference.get_vocab_size())
    for stop in [" ", "d f", "xe", "es ran,", "r.", "red", " red", "RED"]:
        texts = [reference.decode(tokens[:count]) for count in range(len(tokens) + 1)]
        wanted = [after.count(stop) > before.count(stop) for before, after in zip(texts, texts[1:])]  # noqa: RUF007
        stops, sequences = tokenizer.stops([stop])
        ends = [spellings.ends_in_stop(tokens[: k + 1], stops, begun=False) for k in range(len(tokens))]
        assert ends == wanted and not sequences
    assert tokenizer.stops(["<pad>"])[1] == [[PAD]]
    with pytest.raises(ValueError, match="must not be empty"):
        tokenizer.stops([""])


def test_only_inputs_are_truncated_and_padded():
    truncation = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    padding = {
        "strategy": {"Fixed": 4},
        "direction": "Right",
        "pad_id": PAD,
        "pad_type_id": 0,
        "pad_token": "",
    }
    tokenizer = Tokenizer.of(samples.wordpiece(truncation=truncation, padding=padding))
    (red,) = ids_of(samples.wordpiece, "red")
    assert tokenizer.encode_input("red " * 9000, 4, "source") == [samples.BOS, red, red, samples.EOS]
    assert tokenizer.encode_input("red", 4, "source") == [samples.BOS, red, samples.EOS, PAD]
    assert tokenizer.encode_after(None, "red " * 9, LONG, "prompt") == [red] * 9
    assert tokenizer.encode_after(None, "red", LONG, "prompt") == [red]


def test_long_text_is_refused_only_if_it_has_too_many_tokens():
    tokenizer = Tokenizer.of(samples.unigram())
    assert len(tokenizer.encode_input("red " * 20_000, 20_000, "source")) == 20_000
    for text in ("red " * 20_000, " " * 20_000_000):
        with pytest.raises(ValueError, match=r"source has \d+ characters.*limits\.max_length"):
            tokenizer.encode_input(text, 19_000, "source")
