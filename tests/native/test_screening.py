"""Screened draws must be the dense layer's. Asking for log-probabilities forces the dense layer."""

from dataclasses import replace

import numpy as np
import pytest
from native import plans
from native.plans import no_inputs, normal, request

from bigru_rt._backends.interface import BIAS, SEEN, Cause, Legacy, Ragged
from bigru_rt._backends.native import NativeEngine

VOCAB, DEPTH, ROWS = 2003, 67, 9
SETTINGS = [
    {"temperature": 0},
    {"temperature": 0, "repetition_penalty": 1.3, "presence_penalty": -0.5},
    {"temperature": 5, "top_k": 40, "top_p": 0.9, "presence_penalty": 0.3, "frequency_penalty": 0.3},
    {"temperature": 1e4, "top_k": 3, "flags": Legacy.TOP_K_KEEPS_TIES, "repetition_penalty": 0.7},
    {"temperature": [0, 1, 2] * 3, "top_k": [0, 1, 60] * 3, "min_new_tokens": 3},
]


def near_ties(table, layer, bias):
    layer[:] = layer[np.arange(VOCAB) % 200] * (1 + normal(5, VOCAB, DEPTH, scale=2e-7))
    bias[:] = 0


def exact_ties(table, layer, bias):
    layer[:], bias[:] = layer[np.arange(VOCAB) % 150], 0


def outlying_activations(table, layer, bias):
    table[:, 3] *= 300
    layer[:, 3] /= 300


def constant_outlier(table, layer, bias):
    """Eight bits cannot hold the other activations beside this one."""
    table[:, 3] = 60


def shared_direction(table, layer, bias):
    layer += 500 * normal(6, DEPTH)


def extreme_scales(table, layer, bias):
    table *= 10.0 ** np.random.default_rng(0).integers(-36, 25, (VOCAB, 1))
    bias[:] = 0


def large_biases(table, layer, bias):
    bias += 1e6
    bias[::3] = -np.inf


def ordinary(table, layer, bias):
    pass


def engine_for(distort, threads=2, precision="float32", seed=0):
    parts = normal(seed, VOCAB, DEPTH), normal(seed + 1, VOCAB, DEPTH), normal(seed + 2, VOCAB)
    distort(*parts)
    return NativeEngine(plans.lookup_decoder(*parts), threads, precision)


def assert_same_as_dense(engine, ask, rows=ROWS):
    screened = engine.generate(no_inputs(rows), ask)
    dense = engine.generate(no_inputs(rows), replace(ask, logprobs=True))
    assert screened.faults == dense.faults
    np.testing.assert_array_equal(screened.tokens, dense.tokens)
    np.testing.assert_array_equal(screened.kept, dense.kept)
    return screened


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize(
    "distort",
    [
        ordinary,
        near_ties,
        exact_ties,
        outlying_activations,
        constant_outlier,
        shared_direction,
        extreme_scales,
        large_biases,
    ],
)
def test_screening_draws_the_dense_tokens(instruction_set, distort, precision):
    rng = np.random.default_rng(0)
    for seed, settings in enumerate(SETTINGS):
        engine = engine_for(distort, 1 + seed % 2, precision, seed)
        ids = rng.permutation(VOCAB)
        bias = Ragged.of(
            [[*zip(ids[:50], rng.normal(0, 20, 50)), *((i, -np.inf) for i in ids[50:400])]], BIAS
        )
        seen = Ragged.of([[(i, 1, i % 3) for i in ids[::7]]], SEEN)
        ask = request(ids[:ROWS, None], **settings, streams_count_up=True, eos=ids[-30:], seen=seen)
        assert_same_as_dense(engine, ask)
        assert_same_as_dense(engine, replace(ask, bias=bias))
        assert_same_as_dense(engine, replace(ask, prompt=Ragged.of([[9]]), settings=ask.settings[-1:]), 1)
        assert engine.draws().screened > 0


@pytest.mark.parametrize("rounded", ["weights", "activations"])
def test_a_winner_that_needs_the_whole_bound_is_found(instruction_set, rounded):
    """All of token 5's rounding errors point one way, so int8 underrates it as far as is possible."""
    signs = np.append(0, np.sign(normal(0, DEPTH - 1)))
    half = np.random.default_rng(0).integers(-126, 127, (VOCAB // 2, DEPTH)).astype(float)
    half[np.arange(len(half)), (np.arange(len(half)) - 5) % DEPTH] = 127  # every row's scale is 1
    if rounded == "weights":
        x, half[5] = signs, half[5] + 0.49 * signs
    else:
        x, half[5] = np.append(127, 0.49 * signs[1:]), 127 * signs
    layer = np.concatenate([half, -half])
    bias = (np.arange(len(layer)) == 5) * 0.25 - layer @ x
    engine = NativeEngine(plans.lookup_decoder([x, x], layer, bias), 1)
    assert engine.generate(no_inputs(1), request(max_new_tokens=1)).tokens.tolist() == [[5]]
    assert engine.draws().screened == 1


def test_faults_are_the_dense_ones(instruction_set):
    def broken(table, layer, bias):
        table[1, 5], table[2, 0] = np.nan, np.inf

    banned = [(token, -np.inf) for token in range(VOCAB)]
    bias = Ragged.of([[], [], banned, banned[2:], [(7, np.inf)]], BIAS)
    ask = request([[1], [2], [3], [3], [3]], temperature=1, top_k=5, max_new_tokens=1, bias=bias)
    out = assert_same_as_dense(engine_for(broken), ask, 5)
    assert [fault[:2] for fault in out.faults] == [(0, Cause.NAN), (2, Cause.ALL_BANNED)]
    assert (out.kept[3], out.tokens[4, 0]) == (2, 7)


@pytest.mark.parametrize("distort", [ordinary, outlying_activations, constant_outlier, shared_direction])
def test_few_tokens_are_rescored(distort):
    engine = engine_for(distort)
    engine.generate(no_inputs(4), request(temperature=1, top_k=10, streams_count_up=True, max_new_tokens=200))
    dense, screened, rescored = engine.draws()
    assert dense == 0
    assert rescored / screened < VOCAB / 50


def test_a_layer_that_screens_badly_goes_dense():
    def all_alike(table, layer, bias):
        layer[:], bias[:] = layer[0], 0

    engine = engine_for(all_alike)
    engine.generate(no_inputs(1), request(max_new_tokens=200))
    assert engine.draws().dense > 190


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e20])
def test_weights_outside_the_proof_are_not_screened(value):
    def spoiled(table, layer, bias):
        layer[77, 5] = value

    assert engine_for(spoiled).cost().screened_step_bytes == 0


@pytest.mark.parametrize("normalised", [False, True])
def test_a_whole_model(normalised):
    engine = NativeEngine(plans.translator(VOCAB, 19, 70, normalised), 2)
    batch = plans.batch_of(*plans.sources(ROWS))
    for settings in SETTINGS:
        ask = request(**settings, attention=True)
        screened, dense = engine.generate(batch, ask), engine.generate(batch, replace(ask, logprobs=True))
        np.testing.assert_array_equal(screened.tokens, dense.tokens)
        np.testing.assert_array_equal(screened.attention[-1], dense.attention[-1])
    assert 0 < engine.cost().screened_step_bytes < engine.cost().step_bytes
    assert engine.draws().screened > 0
