"""Ray Data against one process, on a local Ray that keeps to loopback."""

import importlib
import importlib.util
import shutil
import tempfile

import numpy as np
import pytest
from cli.small_models import BOS, EOS, Small

from bigru_rt.models import pronouncer

pytestmark = pytest.mark.skipif(not importlib.util.find_spec("ray"), reason="needs ray[data]")

WORDS = [start + end for start in ("un", "re", "pre", "over") for end in ("do", "think", "load", "cat", "do")]
ENVIRONMENT = {
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # on any system: loopback, not the machine's own address
    "RAY_DATA_DISABLE_PROGRESS_BARS": "1",
}


@pytest.fixture(scope="module")
def data():
    folder = tempfile.mkdtemp(prefix="ray")  # pytest's own folders are too long for a socket's path
    with pytest.MonkeyPatch.context() as patch:
        for name, value in ENVIRONMENT.items():
            patch.setenv(name, value)
        ray = importlib.import_module("ray")
        # Even with both switched off, the dashboard's process starts and asks cloud metadata services.
        patch.setattr("ray._private.node.Node.start_api_server", lambda *_, **__: None)
        try:
            ray.init(
                address="local",
                num_cpus=2,
                num_gpus=0,
                include_dashboard=False,
                object_store_memory=100 * 2**20,
                _node_ip_address="127.0.0.1",
                _temp_dir=folder,
            )
            assert ray.nodes()[0]["NodeManagerAddress"] == "127.0.0.1"
            yield importlib.import_module("ray.data")
        finally:
            ray.shutdown()
            shutil.rmtree(folder, ignore_errors=True)


@pytest.fixture
def on_ray(data):
    return importlib.import_module("bigru_rt.ray")


def words(data, blocks):
    return data.from_items(
        [{"text": word, "n": k} for k, word in enumerate(WORDS)], override_num_blocks=blocks
    )


def column(rows, name):
    return [row[name] for row in rows]


@pytest.mark.parametrize(
    ("blocks", "batch", "settings"),
    [
        (1, 256, {"temperature": 2.0, "seed": 3}),
        (7, 2, {"temperature": 2.0, "seed": 3, "num_samples": 2, "logprobs": True}),
        (4, 3, {"num_beams": 3, "n_best": 2}),
    ],
)
def test_generation_is_that_of_one_process(data, on_ray, blocks, batch, settings):
    rows = on_ray.generate(pronouncer(), words(data, blocks), "text", batch_size=batch, **settings).take_all()
    expected = pronouncer().generate(WORDS, **settings)
    assert column(rows, "n") == np.arange(len(WORDS)).repeat(len(expected.text) // len(WORDS)).tolist()
    assert column(rows, "generated_text") == expected.text
    assert column(rows, "generated_finish_reason") == expected.finish_reasons
    assert all(name in ("text", "n") or name.startswith("generated_") for name in rows[0])
    if "logprobs" in settings:
        assert rows[-1]["generated_logprobs"] == expected.logprobs[-1, : expected.lengths[-1]].tolist()
    assert not data.DataContext.get_current().execution_options.preserve_order


def test_uneven_and_empty_blocks_keep_the_row_numbers(data, on_ray):
    dataset = words(data, 5).filter(lambda row: row["n"] not in range(3, 13))
    rows = on_ray.generate(pronouncer(), dataset, "text", temperature=2.0, seed=1).take_all()
    expected = pronouncer().generate(WORDS[:3] + WORDS[13:], temperature=2.0, seed=1)
    assert column(rows, "generated_text") == expected.text


def test_a_language_model_from_a_file_with_a_seed_for_each_row(data, on_ray, tmp_path):
    runtime = Small().language_model(bos_id=BOS, eos_id=EOS)
    runtime.save(tmp_path / "model.bigru")
    prompts, seeds = [[3], [], [4, 5, 6], [3]], [9, 8, 7, 6]
    dataset = data.from_items(
        [{"start": p, "seed": s} for p, s in zip(prompts, seeds)], override_num_blocks=2
    )
    rows = on_ray.generate(
        tmp_path / "model.bigru", dataset, prompt_column="start", setting_columns={"seed": "seed"}, top_k=9
    ).take_all()
    expected = runtime.generate(prompt=prompts, seed=seeds, top_k=9)
    assert column(rows, "generated_tokens") == [
        t[:n].tolist() for t, n in zip(expected.tokens, expected.lengths)
    ]


@pytest.mark.parametrize("select", ["mean", "states"])
def test_embeddings_are_bit_identical(data, on_ray, select):
    forward = Small().forward_pass("outputs")
    sources = [np.arange(3, 3 + length) for length in (2, 2, 5, 1, 3, 3)]
    dataset = data.from_items([{"ids": source} for source in sources], override_num_blocks=3)
    rows = on_ray.embed(forward, dataset, "ids", select=select, batch_size=2).take_all()
    for found, expected in zip(column(rows, "embedding"), forward(sources)[select], strict=True):
        np.testing.assert_array_equal(found, expected, strict=True)


def test_no_rows_give_no_rows(data, on_ray):
    assert on_ray.generate(pronouncer(), words(data, 1).limit(0), "text", top_k=3, seed=0).take_all() == []


def test_mistakes_are_named(data, on_ray):
    dataset, runtime = words(data, 1), pronouncer()
    with pytest.raises(ValueError, match="top_p must be"):
        on_ray.generate(runtime, dataset, "text", top_p=2)
    with pytest.raises(ValueError, match="setting_columns"):
        on_ray.generate(runtime, dataset, "text", seed=[1, 2])
    with pytest.raises(TypeError, match="one column for each"):
        on_ray.generate(runtime, dataset)
    with pytest.raises(TypeError, match="must be a Forward"):
        on_ray.embed(runtime, dataset, "text")
    with pytest.raises(Exception, match="no column 'word'; it has text, n"):
        on_ray.generate(runtime, dataset, "word").take_all()
