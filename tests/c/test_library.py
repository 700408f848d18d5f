"""The library as a file, and how it answers bad calls."""

import json
import re
import subprocess

import pytest
from api.models import SOURCES
from c.library import (
    EXAMPLES,
    HEADER,
    INCLUDE,
    LIBRARY,
    PRONOUNCER,
    ROOT,
    Arguments,
    Failure,
    Model,
    check,
    compiled,
    ffi,
    lib,
    made,
)

import bigru_rt
import bigru_rt.models
from bigru_rt._cli import main

ROWS = [(source,) for source in SOURCES]


def output_of(*command):
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def test_it_is_small_and_exports_its_header_and_needs_no_python():
    assert LIBRARY.stat().st_size < 3_000_000
    exported = output_of("nm", "--dynamic", "--defined-only", "--format=just-symbols", LIBRARY).split()
    assert set(exported) == set(re.findall(r"(bigru_\w+)\(", HEADER))
    needed = re.findall(r"NEEDED +(?:lib)?([\w+]+)", output_of("objdump", "--private-headers", LIBRARY))
    assert "c" in needed and set(needed) <= {"c", "m", "stdc++", "gcc_s", "pthread", "ld"}
    imported = output_of("nm", "--dynamic", "--undefined-only", LIBRARY)
    assert not re.search(r"\b(f?printf|f?puts|fwrite|abort|exit|stderr|stdout|_ZSt4c(out|err))\b", imported)


def test_info_finds_it(capsys):
    assert main(["info", "--json"]) == 0
    facts = json.loads(capsys.readouterr().out)
    assert (facts["c_include_dir"], facts["c_library"]) == (str(INCLUDE), str(LIBRARY))
    assert ffi.string(lib.bigru_version()).decode() == bigru_rt.__version__


def test_the_pronouncer_example(tmp_path):
    program, words = compiled(EXAMPLES / "pronounce.c", tmp_path / "pronounce"), ["hello", "recurrent"]
    said = output_of(program, PRONOUNCER, *words)
    assert said.splitlines() == bigru_rt.models.pronouncer().generate(words).text


def test_the_manuals_first_program(tmp_path):
    source = tmp_path / "first.c"
    source.write_text(re.search(r"(?s)```c\n(.*?)```", (ROOT / "docs" / "c.md").read_text())[1])
    assert output_of(compiled(source, tmp_path / "first"), PRONOUNCER) == "K AE1 T"


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"top_p": 1.5}, r"top_p must be .*, not 1\.5$"),
        ({"temperature": float("nan")}, "temperature must be"),
        ({"max_new_tokens": -1}, "max_new_tokens must be"),
        ({"num_samples": 0}, "num_samples"),
        ({"num_samples": 2**62}, "num_samples"),
        ({"num_beams": 2**40}, "num_beams"),
        ({"num_beams": 2, "n_best": 3}, "n_best"),
        ({"num_beams": 2, "top_k": 3}, "cannot be combined with sampling"),
        ({"early_stopping": 3}, "early_stopping"),
        ({"prompts": [[4], [5]]}, "prompt_count"),
        ({"prompts": [[23]]}, r"row 0: index 23 is outside \[0, 23\)"),
        ({"eos_ids": [23]}, "eos_ids: token 23"),
        ({"stops": [[]]}, "1 to 256 tokens"),
        ({"stop_count": 1}, "stops is NULL"),
        ({"logit_bias": {23: 1.0}}, "logit_bias: token 23"),
        ({"logit_bias": {2: float("nan")}}, "NaN"),
        ({"logit_bias": dict.fromkeys(range(23), -float("inf"))}, "no token can be chosen"),
        ({"stop_strings": ["a"]}, "the model has no text"),
        ({"size": 0}, "bigru_settings_init"),
    ],
)
def test_bad_settings(translator, settings, message):
    with pytest.raises(Failure, match=f"BIGRU_INVALID_ARGUMENT: .*{message}"):
        translator.generate(ROWS, **settings)


def test_bad_calls(translator, translator_file):
    for call, message in [
        (lambda: translator.forward(ROWS), "needs a forward pass, but the model is a decoder"),
        (lambda: translator.generate([([4],), ([4, 30],)]), r"row 1: index 30 is outside \[0, 30\)"),
        (lambda: translator.generate([([2**62],)]), "row 0: index 4611686018427387904 is outside"),
        (lambda: translator.score(ROWS[:1], [[23]]), "targets: token 23"),
        (lambda: Model(translator_file, threads=0), "threads"),
        (lambda: Model(translator_file, precision="float16"), "precision"),
        (lambda: Model(translator_file, instruction_set="mmx"), "mmx"),
    ]:
        with pytest.raises(Failure, match=f"BIGRU_INVALID_ARGUMENT: .*{message}"):
            call()


def test_every_function_survives_null():
    for name in set(re.findall(r"(bigru_\w+)\(", HEADER)):
        kind = ffi.typeof(function := getattr(lib, name))
        result = function(*(ffi.NULL if each.kind == "pointer" else 1 for each in kind.args))
        if kind.result.cname == "bigru_status":
            with pytest.raises(Failure, match=r"BIGRU_INVALID_ARGUMENT: \w+ is NULL"):
                check(result)


def test_options_from_older_and_newer_headers(translator):
    arguments, size = Arguments(), ffi.sizeof("bigru_settings")
    memory = ffi.new("char[]", b"\xff" * (size + 16))
    settings = ffi.cast("bigru_settings*", memory)

    def length():
        given = translator.handle, arguments.tensors(ROWS), 1, settings
        generation = made("generation", lib.bigru_generate, *given)
        return lib.bigru_generation_get(generation, 0).length

    for known in (ffi.offsetof("bigru_settings", "temperature"), size + 16):
        lib.bigru_settings_init(settings, known)
        settings.max_new_tokens = settings.min_new_tokens = 3
        assert length() == 3 and ffi.buffer(memory)[known : size + 16].strip(b"\xff") == b""
    memory[size + 8] = b"\1"
    with pytest.raises(Failure, match=r"BIGRU_UNSUPPORTED: .* needs a newer library"):
        length()
