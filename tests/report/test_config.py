import json

import pytest

from bigru_rt.report import training_report

SECRET = "s3cr3tvalue"


def test_braces_in_strings_and_a_config_in_an_older_file(log, report):
    arguments = {"template": 'a } and a " and {{ é', "learning_rate": 0.5}
    log().config("args", arguments).config("model_config", {"hidden_size": 8})
    log().curve("train/loss", [1])
    assert report()["config"] == {"training_args": arguments, "model_config": {"hidden_size": 8}}


def test_the_newest_config_wins(log, report):
    log().config("args", {"seed": 1, "old": True})
    log().config("args", {"seed": 2})
    assert report()["config"] == {"training_args": {"seed": 2}}


@pytest.mark.parametrize(
    "text",
    [
        '```json\n{"cell": "gru"}\n```',
        "{'cell': 'gru'}",
        "Namespace(cell='gru')",
        "|param|value|\n|-|-|\n|cell|gru|",
    ],
)
def test_other_ways_to_log_arguments(log, report, text):
    log().config("args", text)
    assert report()["config"] == {"training_args": {"cell": "gru"}}


def test_text_that_is_not_understood_is_left_out_with_a_warning(log, report):
    log().config("args", f'{{"token": "{SECRET}", ').curve("loss", [1])
    data = report()
    assert "left out 'args/text_summary'" in data["warnings"][0]
    assert SECRET not in json.dumps(data)


def test_infinity_in_a_config_stays_strict_json(log, report):
    log().config("args", {"clip": float("inf")})
    assert report()["config"]["training_args"] == {"clip": "inf"}


def test_keras_layers_are_listed(log, report):
    gru = {"class_name": "GRU", "config": {"units": 32}}
    layers = [{"class_name": "Bidirectional", "config": {"layer": gru}}]
    log().config("keras", {"class_name": "Sequential", "config": {"layers": layers}})
    assert report()["config"]["model_config"]["layers"] == ["Bidirectional(GRU(32))"]


def test_hugging_face_settings_are_spelled_out(log, tmp_path):
    file = log().config(
        "args", {"per_device_train_batch_size": 4, "gradient_accumulation_steps": 8, "fp16": True}
    )
    quantization = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
    file.config(
        "model_config", {"architectures": None, "vocab_size": 99, "quantization_config": quantization}
    )
    text = " ".join(training_report(tmp_path).text.split())
    for line in ("Batch size 4 x 8 accumulated = 32", "FP16 yes", "Vocabulary 99", "Quantization 4-bit NF4"):
        assert line in text


@pytest.mark.parametrize(
    "arguments",
    [
        {"hub_token": SECRET},
        {"WANDB_API_KEY": SECRET},
        {"openaiApiKey": SECRET},
        {"api_keys": [SECRET]},
        {"storage": [{"aws_secret_access_key": SECRET}]},
        {"db": f"postgres://user:{SECRET}@db.example/x"},
        {"url": f"https://example.org/data?a=1&token={SECRET}&b=2"},
        {"command": f"train.py --verbose --api-key {SECRET} --lr 1"},
        {"argv": ["--hf_token", SECRET]},
        {"extra": json.dumps({"password": f"two {SECRET}"})},
        {"header": f"Authorization: Bearer {SECRET}"},
        {"note": f"use hf_{SECRET * 3}"},
        f"Namespace(logger=Logger(api_key='{SECRET}'))",
    ],
)
def test_secrets_are_redacted(log, tmp_path, arguments):
    log().config("args", arguments)
    result = training_report(tmp_path)
    for output in (result.text, json.dumps(result.data)):
        assert SECRET not in output
        assert "<redacted>" in output


def test_settings_that_only_sound_secret_are_kept(log, report):
    arguments = {
        "tokenizer": "bpe",
        "eos_token": "</s>",
        "pad_token_id": 0,
        "max_new_tokens": 32,
        "hub_token": None,
        "use_auth_token": True,
        "label_key": "y",
        "author": "lab",
    }
    log().config("args", arguments)
    assert report()["config"]["training_args"] == arguments
