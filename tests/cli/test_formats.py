"""Tables and JSON documents, and first lines that may or may not be headers."""

import json
from pathlib import Path

import pytest
from cli.small_models import BOS, EOS
from text import samples

import bigru_rt


def read(cli, name, content, *options, command="generate"):
    """What each row was taken to be, and the messages. The name "-" is standard input."""
    Path(name).write_text(content)
    done = cli(command, "-i", name, "--json", *options, stdin=content.encode())
    rows = [json.loads(line) for line in done.lines]
    return [row["input"] for row in rows if "input" in row], done.err


@pytest.mark.parametrize(
    ("name", "content", "options", "rows"),
    [
        ("a.csv", 'id,text\n1,cat\n2,"a\n\ncat"\n,\n', [], ["cat", "a\n\ncat"]),
        ("a.CSV", ",Text ,label\n0,cat,x\n", [], ["cat"]),
        ("a.csv", 'id;text\n1;"cat";;\n', [], ["cat"]),
        ("a.csv", 'id, text\n1, "cat"\n', [], ["cat"]),
        ("a.csv", "text\ncat\ninput\n", [], ["cat", "input"]),
        ("a.csv", 'ids\n6 4 23\n"[6, 4]"\n', [], [[6, 4, 23], [6, 4]]),
        ("a.csv", "text,The Word\ndog,cat\n", ["--field", "the word"], ["cat"]),
        ("a.csv", "6,4,23\n6,4\n", ["--format", "ids"], [[6, 4, 23], [6, 4]]),
        ("a.csv", 'red fox\n"a cat"\n', [], ["red fox", "a cat"]),
        ("a.tsv", 'label\ttext\n"x\tcat\ny\t"dog"\n', [], ["cat", '"dog"']),
        ("-", "id,text\n1,cat\n", [], ["cat"]),
        ("-", "word\ncat\n", ["--field", "word"], ["cat"]),
        ("-", "text\ncat\n", ["--format", "csv"], ["cat"]),
        ("a.csv", "text\ncat\n", ["--format", "text"], ["text", "cat"]),
        ("a.txt", "cat\ntext\n", [], ["cat", "text"]),
        ("a.json", '["cat", "dog"]', [], ["cat", "dog"]),
        ("-", '[\n {"word": "cat"},\n {"word": "dog"}\n]\n', ["--field", "word"], ["cat", "dog"]),
        ("a.json", "[6, 4, 23]\n", [], [[6, 4, 23]]),
        ("a.json", "[\n 6,\n 4\n]\n", [], [[6, 4]]),
        ("a.json", "[[6, 4], [23]]", [], [[6, 4], [23]]),
        ("a.jsonl", '{\n "text": "cat"\n}\n{\n "text": "dog"\n}\n', [], ["cat", "dog"]),
        ("a.json", "[]\n", [], []),
    ],
)
def test_rows_are_read_as_they_were_meant(cli, name, content, options, rows):
    got, messages = read(cli, name, content, "--max-new-tokens", 1, *options)
    assert got == rows
    assert all("tokenizer does not know" in line for line in messages.splitlines())


@pytest.mark.parametrize(
    ("name", "content", "rows", "message"),
    [
        (
            "a.csv",
            "n,word\n1,cat\n",
            [],
            "no column 'letters' (it has 'n', 'word'); name the column with --field",
        ),
        ("a.csv", "word\ncat\n", ["word", "cat"], "line 1 is taken as a row; if it is a header"),
        ("-", "text\ncat\n", ["text", "cat"], "--field"),
        ("-", "text,label\ncat,x\n", ["cat"], "line 1 is taken as a header; use --format csv"),
        ("a.csv", "My words\n\nid,text\n1,cat\n", ["cat"], "line 3 is taken as the header"),
        ("a.csv", "id,text\n1,cat\n2,a,b\n", ["cat"], "line 3: it has 3 cells, but the header has 2"),
        ("a.csv", 'id,text\n1,cat\n2,"dog\n3,cow\n', ["cat"], "line 3: its quotes do not pair up"),
        ("a.csv", "id,text\n1,cat\n2\n", ["cat"], "line 3: it has no 'letters'"),
        ("a.csv", "text,text\ncat,dog\n", [], "two columns named 'text'"),
        ("a.json", '[\n "cat",\n "dog"\n "cow"\n]', [], "line 4: it is not JSON"),
        ("a.json", '["cat", null]', ["cat"], "line 1, item 2: letters must be text"),
    ],
)
def test_doubts_and_faults_are_named(cli, name, content, rows, message):
    got, messages = read(cli, name, content)
    assert got == rows and message in messages


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.tsv", "input\tIH1 N\n"),
        ("-", "input\tIH1 N\n"),
        ("a.csv", "input,IH1 N\n"),
        ("a.tsv", "target\tsource\nIH1 N\tinput\n"),
    ],
)
def test_pairs_need_no_header_and_may_begin_with_a_key(cli, name, content):
    assert read(cli, name, content, command="perplexity") == ([{"letters": "input", "target": "IH1 N"}], "")


def test_tabs_separate_the_parts_even_in_a_file_named_csv(cli):
    rows, _ = read(cli, "a.csv", "6,4\t56\n", "--format", "ids", command="perplexity")
    assert rows == [{"letters": [6, 4], "target": [56]}]


def test_rows_of_ids_need_no_header(cli, saved):
    assert read(cli, "a.csv", "3,4,5\n6\n", "-m", saved.bare) == ([[3, 4, 5], [6]], "")


def test_a_tables_id_stays_text(cli):
    assert json.loads(cli("generate", "--json", stdin=b"id,text\n007,cat\n").lines[0])["id"] == "007"


def test_a_target_goes_on_from_its_prompt(cli, saved):
    vocabulary = samples.numbered([*samples.SPECIAL, "?", "red", "fox", "##es", "es"])
    model = {"type": "WordPiece", "vocab": vocabulary, "unk_token": "?", "continuing_subword_prefix": "##"}
    tokenizer = samples.built(
        model | {"max_input_chars_per_word": 100},
        pre_tokenizer={"type": "WhitespaceSplit"},
        decoder={"type": "WordPiece", "prefix": "##", "cleanup": True},
    )
    bigru_rt.load(saved.writer).save("m.bigru", tokenizer)
    done = cli("perplexity", "-m", "m.bigru", "--json", stdin=b"prompt,target\nred fox,es\n")
    wanted = saved.module.logprob([BOS, 4, 5, 6, EOS]) - saved.module.logprob([BOS, 4, 5])
    assert json.loads(done.lines[0])["logprob"] == pytest.approx(wanted, rel=1e-5)
