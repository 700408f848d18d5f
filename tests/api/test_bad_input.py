"""Each error names the argument and the cause, and leaves the runtime usable."""

import math

import numpy as np
import pytest
import torch
from api import models
from api.models import BATCH, EXAMPLE, VOCAB, rows_of

import bigru_rt

BAD_SOURCES = [
    ([[4, 5], [4, 30]], ValueError, r"row 1 of source: index 30 is outside \[0, 30\)"),
    ([[4], [5, -1]], ValueError, "row 1 of source: index -1 is outside"),
    ([[4]] * 400 + [[77]], ValueError, "row 400 of source: index 77"),
    ([[2**40 + 1]], ValueError, "row 0 of source: index"),
    ([[2**70]], ValueError, "source holds an integer that does not fit"),
    (BATCH.float(), ValueError, "source must have dtype int64.* not float32"),
    (BATCH.bool(), ValueError, "source must have dtype int64.* not bool"),
    ([[4, 5.5]], ValueError, "source must have dtype int64"),
    (BATCH[0], ValueError, r"source must have shape \[rows, length\]"),
    ([4, 5], ValueError, r"source must have shape \[rows, length\]"),
    (BATCH[None], ValueError, r"source must have shape \[rows, length\]"),
    (torch.tensor(4), ValueError, "source .* single number"),
    (BATCH[:, :0], ValueError, "row 0 of source is empty"),
    ([[4], []], ValueError, "row 1 of source is empty"),
    ([[4, [5]]], ValueError, "row 0 of source has items of different shapes"),
    ("words", TypeError, "source must be .* not str; text needs .* tokenizer"),
    (None, TypeError, "source must be .* not NoneType"),
    ([[4, None]], TypeError, "row 0 of source must hold real numbers"),
    (BATCH.to("meta"), TypeError, "source must be a dense tensor"),
    (BATCH.to_sparse(), TypeError, "source must be a dense tensor"),
]
BAD_SETTINGS = [
    ({"temperature": -1}, ValueError, "temperature must be finite and 0 or more, not -1"),
    ({"temperature": math.nan}, ValueError, "temperature must be"),
    ({"temperature": math.inf}, ValueError, "temperature must be"),
    ({"temperature": "hot"}, TypeError, "temperature must be a number, not str"),
    ({"temperature": [1, 1]}, ValueError, "temperature has 2 values for 3 rows"),
    ({"top_k": [1, 1, -1]}, ValueError, "top_k of row 2 must be 0 or more"),
    ({"top_k": 2.5}, TypeError, "top_k must be an integer"),
    ({"top_k": True}, TypeError, "top_k must be an integer"),
    ({"top_p": 0}, ValueError, "top_p must be above 0"),
    ({"top_p": np.float16(1.5)}, ValueError, "top_p must be above 0 and at most 1"),
    ({"min_p": 2}, ValueError, "min_p must be between"),
    ({"repetition_penalty": 0}, ValueError, "repetition_penalty must be"),
    ({"repetition_penalty": 1e300}, ValueError, "repetition_penalty must be"),
    ({"presence_penalty": math.nan}, ValueError, "presence_penalty must be finite"),
    ({"max_new_tokens": -1}, ValueError, "max_new_tokens must be 0 or more"),
    ({"max_new_tokens": 10**30}, ValueError, "limits.max_new_tokens"),
    ({"min_new_tokens": 1.0}, TypeError, "min_new_tokens must be an integer"),
    ({"seed": -1}, ValueError, "seed must be between"),
    ({"seed": 2**64}, ValueError, "seed must be between"),
    ({"seed": 1.5}, TypeError, "seed must be an integer"),
    ({"eos_id": VOCAB}, ValueError, "eos_id 23 is outside the vocabulary of 23"),
    ({"eos_id": [None]}, TypeError, "eos_id must be an integer"),
    ({"logit_bias": {VOCAB: 1}}, ValueError, "logit_bias must be within the vocabulary"),
    ({"logit_bias": {None: 1}}, TypeError, "logit_bias must be an integer"),
    ({"logit_bias": {4: math.nan}}, ValueError, "logit_bias must be .* not nan"),
    ({"logit_bias": 4}, TypeError, "logit_bias must map"),
    ({"logit_bias": dict.fromkeys(range(VOCAB), -math.inf)}, ValueError, "row 0 are all -inf"),
    ({"stop": [4, 5]}, ValueError, "stop must be a list of sequences"),
    ({"stop": [[]]}, ValueError, "stop must be a list of sequences"),
    ({"stop": [[VOCAB]]}, ValueError, "stop holds the token id 23"),
    ({"stop": "end"}, ValueError, "stop needs a tokenizer"),
    ({"temprature": 1}, TypeError, "unexpected keyword argument 'temprature'"),
]
BAD_PROMPTS = [
    ([[4], [4], [VOCAB, 4]], ValueError, "row 2 of prompt: index 23 is outside"),
    ([[4], [-1], [4]], ValueError, "row 1 of prompt holds the token id -1"),
    ([[4], [4]], ValueError, "prompt has 2 rows, but the batch has 3"),
    ([[0.5]], ValueError, "prompt must hold integer token ids"),
    (BATCH[None], ValueError, r"prompt must have shape \[rows, length\]"),
    ("words", ValueError, "prompt needs a tokenizer"),
]


def check(runtime, calls, error, message):
    before = rows_of(runtime.generate(BATCH, max_new_tokens=3))
    for call in calls:
        with pytest.raises(error, match=message):
            call()
    assert rows_of(runtime.generate(BATCH, max_new_tokens=3)) == before


@pytest.mark.parametrize(("source", "error", "message"), BAD_SOURCES)
def test_a_bad_source(translator, source, error, message):
    runtime = translator[1]
    calls = [
        lambda: runtime.generate(source, max_new_tokens=1),
        lambda: runtime.generate(source, max_new_tokens=1, num_beams=2),
        lambda: runtime.stream(source),
        lambda: runtime.prefill(source),
        lambda: runtime.score(source, targets=[4]),
    ]
    check(runtime, calls, error, message)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(("settings", "error", "message"), BAD_SETTINGS)
def test_a_bad_setting(translator, settings, error, message):
    runtime = translator[1]
    calls = [
        lambda: runtime.generate(BATCH, **settings),
        lambda: runtime.generate(BATCH, num_beams=2, **settings),
        lambda: list(runtime.stream(BATCH, **settings)),
        lambda: runtime.prefill(BATCH).generate(**settings),
    ]
    check(runtime, calls, error, message)


@pytest.mark.parametrize(("prompt", "error", "message"), BAD_PROMPTS)
def test_a_bad_prompt(translator, prompt, error, message):
    runtime, source = translator[1], [[VOCAB]] * 3  # a good source, though not a good prompt
    calls = [
        lambda: runtime.generate(source, prompt=prompt),
        lambda: runtime.generate(source, prompt=prompt, num_beams=2),
        lambda: list(runtime.stream(source, prompt=prompt)),
        lambda: runtime.score(source, prompt=prompt, targets=[4]),
    ]
    check(runtime, calls, error, message)


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda r: r.generate(), TypeError, r"takes 1 input\(s\) \(source\), but 0"),
        (lambda r: r.generate(BATCH, 5), TypeError, "but 2 were given"),
        (lambda r: r.generate(BATCH, num_beams=0), ValueError, "num_beams must be 1 or more"),
        (lambda r: r.generate(BATCH, num_beams=True), TypeError, "num_beams must be an integer"),
        (lambda r: r.generate(BATCH, num_beams=2, n_best=3), ValueError, "n_best is 3"),
        (lambda r: r.generate(BATCH, num_beams=2, top_k=3), ValueError, "cannot be combined"),
        (lambda r: r.generate(BATCH, num_beams=2, length_penalty=math.nan), ValueError, "length_penalty"),
        (lambda r: r.generate(BATCH, num_samples=0), ValueError, "num_samples must be 1 or more"),
        (lambda r: r.generate(BATCH).text, ValueError, "needs a tokenizer"),
        (lambda r: r.stream(BATCH, logprobs=True), ValueError, "neither logprobs"),
        (lambda r: r.stream_text(BATCH), ValueError, "needs a tokenizer"),
        (lambda r: r.score(BATCH, targets=[[4], [4], [VOCAB]]), ValueError, "row 2 of targets .* 23"),
        (lambda r: r.score(BATCH, targets=[[4], [4]]), ValueError, "targets has 2 rows"),
        (lambda r: r.prefill(BATCH, rows=2), ValueError, "rows is for a model without inputs"),
        (lambda r: r.prefill(BATCH).step([4, 4]), ValueError, r"token must have shape \[3\]"),
        (lambda r: r.prefill(BATCH).step([4.0] * 3), ValueError, "token must hold integer"),
        (lambda r: r.prefill(BATCH).step([4, VOCAB, 4]), ValueError, "row 1 of token: index 23"),
        (lambda r: r.prefill(BATCH).step(-1), ValueError, "token holds the token id -1"),
        (lambda r: r.prefill(BATCH).feed([VOCAB]), ValueError, "row 0 of tokens: index 23"),
        (lambda r: r.prefill(BATCH).fork([3]), ValueError, "row numbers below 3"),
        (lambda r: r.to("tpu"), ValueError, "device must be"),
    ],
)
def test_a_bad_call(translator, call, error, message):
    check(translator[1], [lambda: call(translator[1])], error, message)


def test_nan_from_the_model_names_its_row(backend):
    model = models.lively(models.Translator)
    model.embed_source.weight[29] = math.nan
    runtime, source = models.compiled(model, backend=backend), [[4], [29, 5]]
    calls = [
        lambda: runtime.generate(source),
        lambda: runtime.generate(source, num_beams=2),
        lambda: list(runtime.stream(source, temperature=1)),
        lambda: runtime.score(source, targets=[4]),
    ]
    check(runtime, calls, ValueError, "logits of row 1 hold NaN")


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"device": "gpu"}, ValueError, "device must be"),
        ({"backend": "onnx"}, ValueError, "backend must be one of"),
        ({"precision": torch.float16}, TypeError, "precision must be one of"),
        ({"threads": 0}, ValueError, "threads must be 1 or more"),
        ({"scores": "odds"}, ValueError, "scores must be one of"),
        ({"bos_id": -1}, ValueError, "bos_id must be 0 or more"),
        ({"eos_id": VOCAB}, ValueError, "eos_id 23 is outside"),
        ({"pad_id": None}, TypeError, "pad_id must be an integer"),
        ({"pad_id": 2**63}, ValueError, "pad_id must be"),
        ({"example": None}, TypeError, "example must be a batch"),
        ({"example": (EXAMPLE[:0],)}, ValueError, "example is empty"),
        ({"example": (EXAMPLE + 99,)}, ValueError, "fails on the first row of `example`"),
        ({"step": None}, TypeError, "step must be callable"),
        ({"step": lambda token, state: state[0]}, TypeError, r"step must return \(scores, state\)"),
    ],
)
def test_a_bad_option(options, error, message):
    model = models.lively(models.Translator)
    with pytest.raises(error, match=message):
        bigru_rt.compile(**{"start": model.start, "step": model.step, "example": (EXAMPLE,), **options})


@pytest.mark.parametrize(
    ("logits", "settings", "error", "message"),
    [
        (torch.zeros(3), {}, ValueError, r"logits must have shape \[rows, vocab\]"),
        (torch.zeros(2, 0), {}, ValueError, "logits must have shape"),
        (BATCH, {}, ValueError, "logits must be floats"),
        ([[0, 1], [0, math.nan]], {}, ValueError, "row 1 hold NaN"),
        ([[-math.inf]], {}, ValueError, "row 0 are all -inf"),
        ([[0, 1]], {"history": [[2]]}, ValueError, "row 0 of history holds the token id 2"),
        ([[0, 1]], {"history": [[0], [0]]}, ValueError, "history has 2 rows"),
        ([[0, 1]], {"max_new_tokens": 1}, TypeError, "unexpected keyword"),
    ],
)
def test_bad_input_to_sample(logits, settings, error, message):
    with pytest.raises(error, match=message):
        bigru_rt.sample(logits, **settings)


def test_limits_can_be_changed():
    runtime = models.compiled(models.lively(models.Translator))
    for name, most, call in [
        ("max_rows", 3, lambda: runtime.generate(BATCH)),
        ("max_rows", 6, lambda: runtime.generate(BATCH, num_samples=2)),
        ("max_rows", 5, lambda: runtime.prefill([[4]]).fork([0] * 5)),
        ("max_length", 4, lambda: runtime.generate(BATCH)),
        ("max_length", 9, lambda: runtime.generate(BATCH, prompt=[4] * 9)),
        ("max_length", 9, lambda: runtime.score(BATCH, targets=[[4], [4] * 9, []])),
        ("max_length", 9, lambda: runtime.prefill(BATCH).feed([4] * 9)),
        ("max_new_tokens", 32, lambda: runtime.generate(BATCH)),
        ("max_beams", 2, lambda: runtime.generate(BATCH, num_beams=2)),
    ]:
        setattr(runtime.limits, name, most)
        call()
        setattr(runtime.limits, name, most - 1)
        with pytest.raises(
            ValueError, match=f"is {most}, above the limit of {most - 1}; see `limits.{name}`"
        ):
            call()
        setattr(runtime.limits, name, 1000)
    with pytest.raises(TypeError, match=r"limits\.max_rows must be an integer"):
        runtime.limits.max_rows = None
