"""Text in and out."""

import pickle
import random

import pytest
from api import models
from api.models import EOS, rows_of

import bigru_rt
from bigru_rt._text import TextStream, Tokenizer

tokenizers = pytest.importorskip("tokenizers", minversion="1.0")

SPECIAL = ["<pad>", "<s>", "</s>"]
TEXT = "naïve 你好 🦜 café ok"


def byte_level():
    """As in GPT-2, with two tokens that each end one character and begin another."""
    shown = [*range(33, 127), *range(161, 173), *range(174, 256)]
    hidden = [byte for byte in range(256) if byte not in shown]
    letter = {byte: chr(byte) for byte in shown} | {byte: chr(256 + k) for k, byte in enumerate(hidden)}
    merges = [(letter[0xA0], letter[0xE5]), (letter[0xBD], letter[0x20])]
    pieces = [*SPECIAL, *(letter[byte] for byte in range(256)), *map("".join, merges)]
    vocabulary = {piece: k for k, piece in enumerate(pieces)}
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, merges, byte_level=True))
    tokenizer.decoder = tokenizers.decoders.ByteLevel()
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def byte_fallback():
    """As in Llama, where a word's space belongs to its token and the text's first space is dropped."""
    pieces = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256)), "▁", *"nacfvoke"]
    vocabulary, steps = {piece: k for k, piece in enumerate(pieces)}, tokenizers.decoders
    tokenizer = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], byte_fallback=True))
    tokenizer.normalizer = tokenizers.normalizers.Sequence(
        [tokenizers.normalizers.Prepend("▁"), tokenizers.normalizers.Replace(" ", "▁")]
    )
    tokenizer.decoder = steps.Sequence(
        [steps.Replace("▁", " "), steps.ByteFallback(), steps.Fuse(), steps.Strip(" ", 1, 0)]
    )
    tokenizer.add_special_tokens(SPECIAL)
    return tokenizer


def words():
    tokenizer = tokenizers.Tokenizer(tokenizers.models.WordLevel({"?": 0, "yes": 4, "no": 5}, unk_token="?"))
    tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    return tokenizer


def ids_of(text, make=byte_level):
    return list(make().compile().encode(text).ids)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "model.bigru"
    models.compiled(models.lively(models.Translator, 261)).save(path, tokenizer=byte_level())
    return path


@pytest.fixture
def runtime(path, backend):
    return bigru_rt.load(path, backend=backend, device="cpu")


def test_text_stands_for_its_ids_everywhere(runtime):
    texts, ids = [TEXT, "é"], [ids_of(TEXT), ids_of("é")]
    out = runtime.generate(texts, prompt=texts[::-1], logit_bias={EOS: 1})
    assert rows_of(out) == rows_of(runtime.generate(ids, prompt=ids[::-1], logit_bias={EOS: 1}))
    assert out.text == [byte_level().compile().decode(row) for row in rows_of(out)]
    assert (runtime.score(TEXT, targets="é") == runtime.score(ids[:1], targets=ids[1])).all()
    state = runtime.prefill(TEXT)
    state.feed([models.BOS])
    state.feed("é")
    assert state.generate(logit_bias={EOS: 1}).text == out.text[:1]
    stopped = runtime.generate(TEXT, stop="aa", logit_bias={ids_of("a")[0]: 99})
    assert (stopped.text, stopped.finish_reasons) == (["aa"], ["stop"])
    with pytest.raises(ValueError, match="row 1 of source is empty"):
        runtime.generate(["a", ""])


def test_streamed_text_adds_up_to_the_text(runtime):
    likely = dict.fromkeys([EOS, *ids_of("é你 ")], 8.0)
    settings = {
        "temperature": 1.5,
        "seed": 0,
        "logit_bias": likely,
        "min_new_tokens": 40,
        "max_new_tokens": 60,
    }
    pieces = list(runtime.stream_text([TEXT, "a", "b"], **settings))
    wanted = runtime.generate([TEXT, "a", "b"], **settings).text
    assert ["".join(row) for row in zip(*pieces)] == wanted and len(pieces) > 40


@pytest.mark.parametrize("make", [byte_level, byte_fallback])
def test_streamed_text_never_splits_a_character(make):
    generator = random.Random(0)
    for text in [TEXT, "你好" * 40, *("".join(generator.choices(TEXT, k=30)).strip() for _ in range(10))]:
        stream, ids = TextStream(Tokenizer.of(make())), ids_of(text, make)
        ids.insert(generator.randrange(len(ids)), models.PAD)
        assert "".join(map(stream.add, ids)) == text and stream.flush() == ""


def test_bytes_that_make_no_character_do_not_hold_up_the_stream():
    stream, stray = TextStream(Tokenizer.of(byte_level())), 3 + 0x80
    for count in range(28, 70):
        assert "".join(map(stream.add, [stray] * count + ids_of("🦜"))) == "\ufffd" * count + "🦜"
    assert len("".join(map(stream.add, [stray] * 200))) > 150


def test_inputs_may_have_their_own_tokenizer_and_both_are_kept(path, tmp_path):
    runtime = bigru_rt.load(path, device="cpu")
    runtime.save(tmp_path / "model", source_tokenizer=words())
    loaded = pickle.loads(pickle.dumps(bigru_rt.load(tmp_path / "model", device="cpu")))
    assert loaded.generate("no yes what", prompt="é").text == runtime.generate([[5, 4, 0]], prompt="é").text
    with pytest.raises(TypeError, match=r"must be a tokenizers\.Tokenizer, not str"):
        runtime.save(tmp_path / "model", tokenizer="gpt2")


def test_a_forward_pass_takes_text(tmp_path):
    forward = bigru_rt.compile_forward(models.lively(models.Tagger), example=models.EXAMPLE, device="cpu")
    forward.save(tmp_path / "model", tokenizer=words())
    got = bigru_rt.load(tmp_path / "model", device="cpu")(["yes no", "no"])
    assert (got["mean"] == forward([[4, 5], [5]])["mean"]).all()
