import torch
from gpu import benchmark

import bigru_rt


def test_the_peer_draws_what_the_runtime_draws_when_only_the_best_token_is_kept(monkeypatch):
    monkeypatch.setitem(benchmark.SAMPLING, "top_k", 1)
    torch.manual_seed(0)
    model, source = benchmark.Translator(60, 8, 12).eval(), torch.randint(3, 60, (2, 5))
    runtime = bigru_rt.compile(model.start, model.step, example=(source,), bos_id=1, device="cpu")
    ours = runtime.generate(source, max_new_tokens=benchmark.TOKENS, **benchmark.SAMPLING)
    assert ours.tokens.tolist() == benchmark.pytorch_request(model, source).tolist()


def test_the_report_names_each_runtime():
    line = benchmark.report("tiny", *benchmark.measure((60, 8, 12, 1, 5), "cpu", "float32", repeats=1))
    assert "bigru_rt" in line and "eager" in line and "estimated" in line
