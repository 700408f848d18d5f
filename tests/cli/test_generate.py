import json
from pathlib import Path

import pytest
from cli.small_models import ids

import bigru_rt
from bigru_rt.models import pronouncer

WORDS = ["cat", "thorough", "pneumonia", "cat", "squirrel", "a", "worcestershire"]


def flags(settings):
    return [f"--{name.replace('_', '-')}={value}" for name, value in settings.items()]


def test_the_built_in_model_is_the_default(cli):
    done = cli("generate", "cat", "--threads", 1, "world")
    assert (done.status, done.lines, done.err) == (0, ["K AE1 T", "W ER1 L D"], "")


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 2.0, "seed": 7},
        {"temperature": 2.0, "seed": 7, "num_samples": 3, "top_k": 9, "top_p": 0.99, "min_p": 0.01},
        {"repetition_penalty": 3.0, "presence_penalty": 1.0, "frequency_penalty": 2.0, "min_new_tokens": 6},
        {"num_beams": 3, "n_best": 2, "length_penalty": 0.5, "seed": 1},
        {"num_beams": 3, "n_best": 3, "length_penalty": 3.0, "early_stopping": True},
        {"max_new_tokens": 2, "seed": 0},
        {"max_new_tokens": 0},
    ],
)
def test_results_are_those_of_one_call_whatever_the_batching(cli, settings):
    expected = pronouncer().generate(WORDS, **settings).text
    Path("a.txt").write_text("\n".join(WORDS[:2]))
    Path("b.jsonl").write_text("\n".join(map(json.dumps, WORDS[2:])))
    for size in (1, 3, 256):
        assert cli("generate", *WORDS, *flags(settings), "--batch-size", size).lines == expected
    assert cli("generate", "-i", "a.txt", "b.jsonl", *flags(settings)).lines == expected


def test_bad_words_and_repeated_ngrams(cli):
    def said(word, *options):
        return cli("generate", word, "--print-ids", *options).lines[0].split()

    first, second = said("cat")[:2]
    banned = said("cat", "--bad-words-ids", f"{first},{second}")
    assert banned[0] == first and banned[1] != second
    usual, once_each = said("mississippi"), said("mississippi", "--no-repeat-ngram-size", 1)
    assert len(set(usual)) < len(usual) and len(set(once_each)) == len(once_each)


def test_stops_biases_and_eos_ids(cli):
    k, vowel = pronouncer().generate("cat").tokens[0, :2]
    for stop in (["--stop", "AE1"], ["--stop-ids", f"{k},{vowel}"]):
        assert cli("generate", "cat", *stop).lines == ["K AE1"]
    assert cli("generate", "cat", "--eos-id", vowel, "--print-ids").lines == [f"{k} {vowel}"]
    assert "K" not in cli("generate", "cat", "--logit-bias", f"{k}=-inf").lines[0]


def test_json_ties_each_result_to_its_input(cli):
    assert cli("generate", "--logprobs", "-o", "out", stdin=b'{"id": 9, "text": "cat", "n": 1}').status == 0
    expected = pronouncer().generate("cat", logprobs=True)
    assert json.loads(Path("out").read_text()) == {
        "id": 9,
        "input": "cat",
        "text": "K AE1 T",
        "tokens": expected.tokens[0].tolist(),
        "finish_reason": "eos",
        "logprobs": expected.logprobs[0].tolist(),
    }
    cli("generate", "cat", "-o", "out.jsonl")
    assert json.loads(Path("out.jsonl").read_text())["text"] == "K AE1 T"


def test_a_language_model_continues_each_prompt_on_one_line(cli, saved):
    settings = {"temperature": 3.0, "seed": 1, "min_new_tokens": 30, "max_new_tokens": 30}
    expected = bigru_rt.load(saved.writer).generate(prompt=[ids("ab é "), [], ids("c")], **settings).text
    assert "\n" in "".join(expected)
    done = cli("generate", "-m", saved.writer, "ab é ", "", "c", *flags(settings))
    assert done.lines == [text.replace("\n", r"\n") for text in expected]


def test_a_model_without_a_tokenizer_reads_and_writes_ids(cli, saved):
    tokens = bigru_rt.load(saved.bare).generate(prompt=[[3, 4]]).tokens[0]
    for line in ("3 4", "3,4", "[3, 4]", '{"prompt": [3, 4]}'):
        done = cli("generate", "-m", saved.bare, line)
        assert (done.lines, done.err) == ([" ".join(map(str, tokens))], "")
    assert "no tokenizer" in cli("generate", "-m", saved.bare, "hello").err


def test_a_result_that_the_default_limit_cuts_is_reported(cli):
    assert "1 result reached the length limit" in cli("generate", "cat", "--logit-bias", "2=-inf").err
    assert not cli("generate", "cat", "--max-new-tokens", 1).err


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["cat", "--top-p", 2], "error: top_p must be"),
        (["cat", "--num-beams", 2, "--temperature", 1], "error: num_beams cannot"),
        (["cat", "--precision", "int3"], "precision must be"),
        (["cat", "-m", "absent.bigru"], "absent.bigru"),
        (["cat", "-m", "kept.txt"], "kept.txt"),
        (["-i", "absent.txt"], "absent.txt: No such file"),
        (["-i", "."], "Is a directory"),
        (["cat", "-i", "kept.txt"], "not both"),
        (["-i", "./kept.txt"], "overwrite the input"),
    ],
)
def test_a_bad_command_says_why_and_leaves_the_old_output(cli, arguments, cause):
    Path("kept.txt").write_text("cat\n")
    done = cli("generate", *arguments, "-o", "kept.txt")
    assert (done.status, done.err.count("\n"), Path("kept.txt").read_text()) == (1, 1, "cat\n")
    assert cause in done.err


def test_mixed_up_files_and_commands_get_a_hint(cli, saved):
    Path("words.txt").write_text("cat\n")
    assert "use --input words.txt" in cli("generate", "words.txt").err
    assert "name it with --model" in cli("generate", saved.writer, "a").err
    assert "bigru-rt embed" in cli("generate", "-m", saved.embedder, "a").err
    assert "overwrite the model" in cli("generate", "-m", saved.writer, "a", "-o", saved.writer).err
