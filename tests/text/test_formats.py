"""Tokenizers that one release of `tokenizers` saved, read by the one that is installed."""

import json
from pathlib import Path

import pytest
import tokenizers
from text import samples

from bigru_rt._text import Tokenizer
from bigru_rt._text.old_format import to_old_format
from bigru_rt.models import pronouncer

RECORD = Path(__file__).parent / "data" / "format2.json"
TEXTS = [
    samples.TEXT,
    "red foxes ran, far.",
    "  red\tfox \n\n ran  ",
    "red<s>fox </s> ran",
    "r1\nred 234",
    "",
    " ",
]


def write_record():
    """Run as `python -m text.test_formats` under tokenizers 1.x: each tokenizer, and what it does there."""
    made = {make.__name__: make() for make in samples.ALL}
    made["prefix space"] = samples.byte_level(add_prefix_space=True)
    made["first piece"] = samples.byte_fallback()
    made["first piece"].normalizer = None
    made["first piece"].piece_normalizer = tokenizers.piece_normalizers.Metaspace(prepend="first")
    made["anchors"] = samples.wordpiece()
    made["anchors"].normalizer = tokenizers.normalizers.Replace(tokenizers.Regex(r"^r|[$^]|1$"), "z")
    made["anchors"].truncation, made["anchors"].padding = (
        tokenizers.Truncation(7),
        tokenizers.Padding(length=5),
    )
    record = {}
    for name, tokenizer in made.items():
        compiled = tokenizer.compile()
        results = []
        for text in TEXTS if name != "word_ends" else TEXTS[1:4]:
            ids = compiled.encode(text).ids
            results.append([text, ids, compiled.decode(ids)])
        record[name] = {"tokenizer": json.loads(tokenizer.to_str()), "results": results}
    RECORD.write_text(
        "{\n" + ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in record.items()) + "\n}\n"
    )


def test_tokenizers_that_1_0_saved_do_what_they_did_there():
    for name, entry in json.loads(RECORD.read_text()).items():
        tokenizer = Tokenizer(json.dumps(entry["tokenizer"]))
        for text, ids, decoded in entry["results"]:
            assert tokenizer.encode_input(text, 100, "source") == ids, (name, text)
            assert tokenizer.decode(ids) == decoded, (name, text)


def test_the_built_in_model_reads_and_writes_text():
    assert pronouncer().generate([" Héllo", "WORLD"]).text == ["HH EH1 L OW0", "W ER1 L D"]


def test_what_older_releases_lack_is_named():
    spec = json.loads(RECORD.read_text())["unigram"]["tokenizer"]
    with pytest.raises(ValueError, match=r"needs tokenizers 1\.0 or newer"):
        to_old_format(spec | {"piece_normalizer": spec["piece_normalizer"] | {"prepend": "never"}})
    with pytest.raises(ValueError, match="cannot read the model's tokenizer"):
        Tokenizer(json.dumps(spec | {"version": "9.0"})).decode([4])


if __name__ == "__main__":
    write_record()
