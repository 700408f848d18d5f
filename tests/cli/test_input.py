"""Files as people and other programs write them."""

import io
import json
from pathlib import Path

import pytest

from bigru_rt._cli.lines import read_lines
from bigru_rt.models import pronouncer

WORDS = ["cat", "café", "don\N{RIGHT SINGLE QUOTATION MARK}t", "world"]
SAMPLED = ("--temperature", 2, "--seed", 5)
TEXTS = {
    "text": "\n".join(WORDS) + "\n",
    "jsonl": "".join(json.dumps({"input": word}, ensure_ascii=False) + "\n" for word in WORDS),
    "csv": "id,text\n" + "".join(f'{k},"{word}"\n' for k, word in enumerate(WORDS)),
    "tsv": "text\tid\n" + "".join(f"{word}\t{k}\n" for k, word in enumerate(WORDS)),
    "json": json.dumps(WORDS, ensure_ascii=False, indent=2) + "\n",
}
SPELLINGS = {
    "clean": str.encode,
    "bom": lambda text: text.encode("utf-8-sig"),
    "crlf": lambda text: text.replace("\n", "\r\n").encode(),
    "cr": lambda text: text.replace("\n", "\r").encode(),
    "blank lines": lambda text: ("\n \n" + text.replace("\n", "\n\t\n\n")).encode(),
    "no last line end": lambda text: text.rstrip().encode(),
    "dos end of file": lambda text: text.encode() + b"\x1a",
    "joined files": lambda text: b"".join(line.encode("utf-8-sig") for line in text.splitlines(True)),
    "notepad": lambda text: text.replace("\n", "\r\n").encode("utf-16"),
    "utf-16-be": lambda text: f"\ufeff{text}".encode("utf-16-be"),
    "utf-16-le without a mark": lambda text: text.encode("utf-16-le"),
    "utf-16-be without a mark": lambda text: f"\n{text}".encode("utf-16-be"),
    "utf-32": lambda text: text.encode("utf-32"),
}


class Trickle(io.BytesIO):
    def read1(self, size):
        return super().read1(1)


class Terminal(io.BytesIO):
    def read1(self, size):
        return self.readline()

    def isatty(self):
        return True


@pytest.fixture(scope="module")
def expected():
    return pronouncer().generate(WORDS, temperature=2, seed=5).text


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.parametrize("form", TEXTS)
def test_every_spelling_gives_the_clean_files_results(cli, expected, form, spelling):
    data = SPELLINGS[spelling](TEXTS[form])
    Path("rows").write_bytes(data)
    assert cli("generate", "-i", "rows", *SAMPLED).lines == expected
    assert cli("generate", *SAMPLED, stdin=Trickle(data)).lines == expected


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be", "utf-16", "utf-32", "utf-8"])
@pytest.mark.parametrize("text", ["가나 다\n라\n", "你好\n世界上\n", "🦜 a\nb", "a\n"])
def test_unicode_is_recognised_in_any_script(text, encoding):
    lines = read_lines(io.BytesIO(text.encode(encoding)), "rows")
    assert [line.text for line in lines if line.text] == text.splitlines()


def test_another_encoding_is_asked_for_and_not_guessed(cli, expected):
    data = TEXTS["text"].encode("cp1252")
    assert "line 2: it cannot be decoded" in cli("generate", stdin=data).err
    assert cli("generate", "--encoding", "cp1252", *SAMPLED, stdin=data).lines == expected


def test_json_lines_may_mix_text_ids_and_keys(cli):
    rows = [{"letters": "cat"}, "cat", [6, 4, 23], {"tokens": [6, 4, 23]}, {"prompt": "cat"}]
    rows.append({"source": "cat", "prompt": "K"})
    done = cli("generate", stdin="\n".join(map(json.dumps, rows)).encode())
    assert done.lines == ["K AE1 T"] * 5 + [" AE1 T"]
    assert cli("generate", "--field", "word", stdin=b'{"text": "dog", "word": "cat"}').lines == ["K AE1 T"]
    assert cli("generate", "--format", "ids", "6 4 23").lines == ["K AE1 T"]


@pytest.mark.parametrize(
    ("line", "cause"),
    [
        (b'{"input": "cat"', "not JSON"),
        (b'{"word": "cat"}', "--field"),
        (b'{"input": null}', "'input' is null"),
        (b'""', "letters is empty"),
        (b"[3, 99]", "99"),
        (b"[3, 4.5]", "dtype"),
        (b"[[3, 4]]", "shape"),
        (b'["a", "b"]', "must be text or a list of token ids"),
        (b"7", "must be text or a list of token ids"),
        (b'{"input": "cat", "prompt": [999]}', "999"),
        (b'"\xff"', "cannot be decoded"),
        (b"[" * 100_000, "nested too deeply"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_bad_line_is_named_and_all_before_it_is_kept(cli, line, cause):
    Path("rows.jsonl").write_bytes(b'"cat"\r\n\r\n' * 5 + line + b'\r\n"dog"\r\n{')
    done = cli("generate", "-i", "rows.jsonl", "-o", "out.txt")
    assert (done.status, done.err.count("\n")) == (1, 1)
    assert "rows.jsonl, line 11: " in done.err
    assert cause in done.err
    assert Path("out.txt").read_text() == "K AE1 T\n" * 5


def test_a_binary_file_is_refused(cli):
    done = cli("generate", stdin=b"PK\x03\x04\0\0\0\0" + bytes(range(256)))
    assert (done.status, done.lines) == (1, [])


def test_one_zero_byte_is_not_taken_for_utf_16(cli):
    done = cli("generate", stdin=b"cat\nworld\nbad\0\n")
    assert done.lines == ["K AE1 T", "W ER1 L D"]
    assert "line 3: it holds a zero byte" in done.err


def test_text_outside_the_vocabulary_gets_one_warning(cli):
    done = cli("generate", "--batch-size", 1, "--max-new-tokens", 3, stdin="café\nr2d2\n日本\n".encode())
    assert (done.status, len(done.lines), done.err.count("\n")) == (0, 3, 1)
    assert "warning: standard input, line 2" in done.err


def test_a_terminal_goes_on_after_a_bad_line(cli):
    done = cli("generate", stdin=Terminal(b"cat\n\xff\nworld\n"))
    assert (done.status, done.lines) == (0, ["K AE1 T", "W ER1 L D"])
    assert "standard input, line 2" in done.err


def test_no_input_gives_no_output(cli):
    done = cli("generate", stdin=b"\n")
    assert (done.status, done.lines, done.err) == (0, [], "")
