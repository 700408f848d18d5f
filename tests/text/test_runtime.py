"""Text through the public API."""

import pickle
import subprocess
import sys

import numpy as np
import pytest
import torch
from api import models
from api.models import rows_of
from text import samples
from text.samples import BOS, EOS, TEXT, byte_level, ready

import bigru_rt


def reciter(tokenizer, ids, vocabulary, folder, **options):
    """A language model that says `ids` and then EOS. Each token that it is fed counts as one said."""
    script, every = torch.tensor([*ids, vocabulary]), torch.arange(vocabulary + 1)

    def step(token, place):
        scores = (every == script[place][:, None]) * 30.0 + token[:, None] * 1e-9
        return scores, (place + 1).clamp(max=len(ids))

    def start():
        return torch.zeros(1, dtype=torch.long)

    compiled = bigru_rt.compile(start, step, example=(), bos_id=BOS, eos_id=vocabulary, device="cpu")
    compiled.save(folder / "reciter.bigru", tokenizer=tokenizer)
    return bigru_rt.load(folder / "reciter.bigru", device="cpu", **options)


def ids_of(text, make=byte_level):
    return ready(make()).encode(text, add_special_tokens=False).ids


def telling(story, make, folder, **options):
    return reciter(make(), ids_of(story, make), ready(make()).get_vocab_size(), folder, **options)


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    path = tmp_path_factory.mktemp("text") / "model.bigru"
    size = ready(byte_level()).get_vocab_size()
    models.compiled(models.lively(models.Translator, size)).save(path, tokenizer=byte_level())
    return path


@pytest.fixture(params=["auto", "torch"])
def runtime(path, request):
    return bigru_rt.load(path, backend=request.param, device="cpu")


def test_text_stands_for_its_ids_everywhere(runtime):
    texts, ids = [TEXT, "é"], [ids_of(TEXT), ids_of("é")]
    out = runtime.generate(texts, prompt=texts[::-1], logit_bias={EOS: 1})
    assert rows_of(out) == rows_of(runtime.generate(ids, prompt=ids[::-1], logit_bias={EOS: 1}))
    assert out.text == [ready(byte_level()).decode(row) for row in rows_of(out)]
    assert (runtime.score(TEXT, targets="é") == runtime.score(ids[:1], targets=ids[1])).all()
    state = runtime.prefill(TEXT)
    state.feed([BOS])
    state.feed("é")
    assert rows_of(state.generate(logit_bias={EOS: 1})) == rows_of(out)[:1]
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


@pytest.mark.parametrize("make", samples.SUBWORDS)
def test_prompt_and_output_read_as_the_whole(make, tmp_path):
    story = "red foxes ran, far"
    runtime, prompts = telling(story, make, tmp_path), ["red", "red fox", "red foxes ran"]
    rests = [story[len(prompt) :] for prompt in prompts]
    assert runtime.generate(prompt=prompts).text == rests
    assert runtime.generate(prompt=[ids_of(prompt, make) for prompt in prompts]).text == rests
    assert ["".join(row) for row in zip(*runtime.stream_text(prompt=prompts))] == rests
    assert runtime.generate(prompt=prompts, num_samples=2, top_k=1).text[1::2] == rests
    assert runtime.generate(prompt=prompts, num_beams=2, n_best=2, length_penalty=0).text[::2] == rests
    scores = runtime.score(prompt=prompts, targets=rests)
    assert scores.shape == (3, len(ids_of(story, make)) - len(ids_of("red", make))) and scores.min() > -1e-3
    assert pickle.loads(pickle.dumps(runtime.generate(prompt=prompts))).text == rests


@pytest.mark.parametrize("make", [byte_level, samples.byte_fallback])
def test_a_state_says_the_text_in_pieces_across_files(make, tmp_path):
    story = "red fox é🦜 ran"
    runtime = telling(story, make, tmp_path)
    state, pieces = runtime.prefill(), []
    for _ in range(len(ids_of(story, make)) + 2):
        pieces += state.generate(max_new_tokens=1).text
        state.save(tmp_path / "state")
        state = runtime.restore(tmp_path / "state")
    assert "".join(pieces) == story
    assert runtime.generate(max_new_tokens=len(ids_of(story, make)) - 2).text == ["red fox é\ufffd"]


@pytest.mark.parametrize("backend", ["auto", "torch"])
@pytest.mark.parametrize("make", samples.SUBWORDS)
def test_a_stop_string_ends_every_kind_of_request(make, backend, tmp_path):
    runtime = telling("red foxes ran, far", make, tmp_path, backend=backend)
    settings, wanted = {"prompt": "red", "stop": ["red", "s ra"]}, [" foxes ran"]
    assert runtime.generate(**settings).text == runtime.generate(num_beams=2, **settings).text == wanted
    assert ["".join(piece for (piece,) in runtime.stream_text(**settings))] == wanted
    with bigru_rt.Batcher(runtime) as batcher:
        assert batcher.submit(**settings).result().text == wanted
    state = runtime.prefill()
    assert (
        "".join(state.generate(max_new_tokens=1, stop="s ra").text[0] for _ in range(20)) == "red foxes ran"
    )
    assert runtime.generate(stop=" ").text == ["red fox"]
    assert runtime.generate(prompt="red", stop=" ").text == [" fox"]


@pytest.mark.parametrize("make", [samples.unigram, samples.wordpiece])
def test_text_fed_in_pieces_is_the_whole_text(make, tmp_path):
    runtime = telling("red foxes ran far", make, tmp_path)
    state = runtime.prefill()
    state.feed([BOS])
    for piece in ("red ", "fox", "es", " ", "ran"):
        state.feed(piece)
    assert state.generate().text == [" far"]


def test_inputs_may_have_their_own_tokenizer_and_both_are_kept(path, tmp_path):
    runtime = bigru_rt.load(path, device="cpu")
    runtime.save(tmp_path / "model", source_tokenizer=samples.words())
    loaded = pickle.loads(pickle.dumps(bigru_rt.load(tmp_path / "model", device="cpu")))
    assert loaded.generate("no yes what", prompt="é").text == runtime.generate([[5, 4, 3]], prompt="é").text
    with pytest.raises(TypeError, match=r"must be a tokenizers\.Tokenizer, not str"):
        runtime.save(tmp_path / "model", tokenizer="gpt2")


def test_a_forward_pass_takes_text(tmp_path):
    forward = bigru_rt.compile_forward(models.lively(models.Tagger), example=models.EXAMPLE, device="cpu")
    forward.save(tmp_path / "model", tokenizer=samples.words())
    got = bigru_rt.load(tmp_path / "model", device="cpu")(["yes no", "no"])
    assert np.array_equal(got["mean"], forward([[4, 5], [5]])["mean"])


def test_oversized_text_is_refused_in_little_memory():
    code = """
import psutil, pytest, resource
from bigru_rt.models import pronouncer
runtime = pronouncer(threads=1)
runtime.generate("a").text
resource.setrlimit(resource.RLIMIT_AS, (psutil.Process().memory_info().vms + 300 * 2**20,) * 2)
for limit, length in [(2048, 30_000_000), (2048, 9_000_000), (100_000, 9_000_000)]:
    runtime.limits.max_length = limit
    with pytest.raises(ValueError, match="max_length"):
        runtime.generate("a" * length)
"""
    subprocess.run([sys.executable, "-c", code], check=True, timeout=120)
