"""The extension and the PyTorch backend each check settings. They must agree, to the word."""

import fractions
import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from bigru_rt._backends import native, pytorch
from bigru_rt._runtime.settings import NUMERIC

EDGES = [
    None,
    0,
    1,
    2,
    -1,
    0.0,
    -0.0,
    0.5,
    1.0,
    1.5,
    -0.5,
    1e-300,
    1e-39,
    3e38,
    4e38,
    -4e38,
    math.inf,
    math.nan,
]
EDGES += [
    2**40 + 1,
    2**63,
    2**64 - 1,
    2**64,
    10**400,
    -(10**400),
    True,
    "1",
    1j,
    {},
    fractions.Fraction(1, 2),
]
EDGES += [np.float16(0.5), np.uint8(3), np.bool_(True), np.array(2), torch.tensor(0.25)]
LISTS = [
    [1, None],
    (0, 1),
    range(1, 3),
    np.array([1, 0]),
    torch.tensor([0.5, 1]),
    [1],
    [1, -1],
    [[1], [1]],
    [],
]


def outcome(parse, given, always_samples=False, rows=2):
    seeds = itertools.count(100)
    try:
        records, streams_count_up, most = parse(dict(given), rows, always_samples, lambda: next(seeds))
    except (TypeError, ValueError) as error:
        return type(error), str(error)
    return np.broadcast_to(records, rows).tolist(), streams_count_up, most, next(seeds)


@pytest.mark.parametrize("name", [*sorted(NUMERIC), "temprature"])
def test_each_value_is_taken_or_refused_alike(name):
    for value in [*EDGES, *LISTS]:
        assert outcome(native.settings_parser(), {name: value}) == outcome(
            pytorch.parse_settings, {name: value}
        )


@settings(derandomize=True, max_examples=150, deadline=None)
@given(
    st.dictionaries(st.sampled_from(sorted(NUMERIC)), st.sampled_from([None, 1, [1, None], [None, 1]])),
    st.booleans(),
)
def test_combinations_give_the_same_records(chosen, always_samples):
    expected = outcome(pytorch.parse_settings, chosen, always_samples)
    assert outcome(native.settings_parser(), chosen, always_samples) == expected


@pytest.mark.parametrize("parse", [native.settings_parser(), pytorch.parse_settings])
def test_defaults_and_seeds(parse):
    records, streams_count_up, most = parse(
        {"top_k": [0, 5], "max_new_tokens": [3, None]}, 2, False, lambda: 9
    )
    assert (records["temperature"].tolist(), records["seed"].tolist()) == ([0, 1], [9, 9])
    assert streams_count_up and most == 32
    assert outcome(parse, {})[-1] == 100, "a greedy request draws no seed"
    assert outcome(parse, {"top_k": []}, rows=0)[0] == []
