import json
import math

import pytest
from cli.small_models import BOS, EOS, ids

from bigru_rt.models import pronouncer

TEXTS = ["abc", "é", "dead bee"]


@pytest.mark.parametrize(("options", "end"), [([], [EOS]), (["--no-eos", "--batch-size", 2], [])])
def test_rows_and_the_total_agree_with_pytorch(cli, saved, options, end):
    *rows, total = map(json.loads, cli("perplexity", "-m", saved.writer, "--json", *TEXTS, *options).lines)
    logprobs = [saved.module.logprob([BOS, *ids(text), *end]) for text in TEXTS]
    counts = [len(text) + len(end) for text in TEXTS]
    assert [row["logprob"] for row in rows] == pytest.approx(logprobs, rel=1e-5)
    assert [row["tokens"] for row in rows] == counts
    assert total["perplexity"] == pytest.approx(math.exp(-sum(logprobs) / sum(counts)), rel=1e-4)


def test_without_a_bos_the_first_token_is_context(cli, saved):
    single, row, _ = map(json.loads, cli("perplexity", "-m", saved.bare, "--json", "5", "3 4 5").lines)
    assert (single["tokens"], single["perplexity"], row["tokens"]) == (0, None, 2)
    assert row["logprob"] == pytest.approx(saved.module.logprob([3, 4, 5]), rel=1e-5)


def test_a_prompt_is_context(cli, saved):
    row = json.loads(
        cli("perplexity", "-m", saved.writer, "--json", '{"prompt": "ab", "target": "c"}').lines[0]
    )
    whole, prompt = (saved.module.logprob(tokens) for tokens in ([BOS, *ids("abc"), EOS], [BOS, *ids("ab")]))
    assert row["logprob"] == pytest.approx(whole - prompt, rel=1e-5)


def test_every_way_to_give_a_source_and_its_target(cli):
    out = pronouncer().generate("cat", logprobs=True)
    value = f"{math.exp(-out.logprobs.mean()):.4f}"
    expected = [value, f"total {value} (4 tokens in 1 row)"]
    assert cli("perplexity", "cat", "--target", "K AE1 T").lines == expected
    assert cli("perplexity", stdin=b"cat\tK AE1 T\n").lines == expected
    with_eos = json.dumps({"input": "cat", "target": out.tokens[0].tolist()})
    assert cli("perplexity", "--total", with_eos).lines == expected[1:]


@pytest.mark.parametrize(("line", "cause"), [(b"cat", "tab"), (b"cat\t ", "empty"), (b"cat\tQQ", "QQ")])
def test_a_bad_line_leaves_no_total(cli, line, cause):
    done = cli("perplexity", stdin=b"cat\tK AE1 T\n" + line)
    assert (done.status, len(done.lines)) == (1, 1)
    assert "line 2" in done.err
    assert cause in done.err


def test_nothing_to_score_is_an_error(cli):
    assert cli("perplexity").status == 1
