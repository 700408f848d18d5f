"""The sampler against one that sorts, in float64."""

import numpy as np
import pytest
from native import oracle
from native.plans import normal, request

from bigru_rt._backends import native
from bigru_rt._backends.interface import BIAS, SEEN, Cause, Legacy, Ragged

pytestmark = pytest.mark.usefixtures("instruction_set")
INF, BIGGEST = np.inf, np.finfo("f4").max
FILTERS = [
    {},
    {"top_k": 1},
    {"top_k": 40, "temperature": 0.7},
    {"top_k": 700},
    {"top_p": 0.3},
    {"top_p": 0.95, "temperature": 1.5},
    {"min_p": 0.1},
    {"top_k": 50, "top_p": 0.8, "min_p": 0.05},
    {"top_k": 5, "top_p": 0.5, "flags": Legacy.TOP_K_KEEPS_TIES | Legacy.TOP_P_MUST_EXCEED},
]
SHAPES = {
    "normal": lambda x: 3 * x,
    "ties": lambda x: np.round(x),
    "flat": lambda x: 0 * x,
    "sorted": lambda x: np.sort(x),
    "masked": lambda x: np.where(x >= np.quantile(x, 0.98), x, -INF),
    "outliers": lambda x: np.where(x < np.median(x), -(np.abs(x * 8) ** 20), x),
    "periodic": lambda x: x + 9 * (np.arange(len(x)) % 64 == 0),
}


def draw(logits, rows=1, **options):
    logits = np.broadcast_to(np.asarray(logits, "f4"), (rows, len(logits)))
    return native.sample(logits, request(**{"temperature": 1, "streams_count_up": True, **options}), 2)


def test_the_reference_philox_gives_the_published_answers():
    assert oracle.philox((0,) * 4, (0,) * 2) == (0x6627E8D5, 0xE169C58D, 0xBC57AC4C, 0x9B00DBD8)
    digits = (0x243F6A88, 0x85A308D3, 0x13198A2E, 0x03707344), (0xA4093822, 0x299F31D0)
    assert oracle.philox(*digits) == (0xD16CFE09, 0x94FDCCEB, 0x5001E420, 0x24126EA1)


def test_the_draw_uses_all_bits_of_seed_stream_and_position():
    seed, stream, position = 0xFEDCBA9876543210, 2**40 + 5, 2**33 + 1
    tokens = draw(np.zeros(1 << 16), 8, seed=seed, stream=stream, position=position)[0]
    assert tokens.tolist() == [int(oracle.uniform(seed, stream + i, position) * 2**16) for i in range(8)]


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("size", [1, 2, 17, 65, 777, 5003])
def test_support_and_draws_are_exact(size, shape):
    logits = SHAPES[shape](normal(size, size)).astype("f4")
    for settings in FILTERS:
        tokens, kept, faults = draw(logits, 4, seed=3, **settings)
        assert faults == []
        assert set(kept) == {len(oracle.distribution(logits, **settings)[0])}, settings
        expected = [oracle.draw(logits, oracle.uniform(3, row, 0), **settings) for row in range(4)]
        assert tokens.tolist() == expected, settings
    assert draw(logits, temperature=0)[0] == logits.argmax()


@pytest.mark.parametrize("settings", [{"temperature": 2}, {"temperature": 0.7, "top_k": 40, "top_p": 0.9}])
def test_frequencies_pass_chi_square(settings):
    logits, rows = normal(0, 150), 40_000
    ids, chances = oracle.distribution(logits, **settings)
    seen = np.bincount(draw(logits, rows, **settings)[0], minlength=150)[ids]
    free = len(ids) - 1
    assert seen.sum() == rows
    assert ((seen - rows * chances) ** 2 / (rows * chances)).sum() < free + 4 * (2 * free) ** 0.5


@pytest.mark.parametrize(
    ("logits", "settings", "support"),
    [
        ([0, 9, 9, 1], {"temperature": 1e-38}, {1, 2}),
        ([0, INF, INF, 1], {}, {1}),
        ([0, 1, INF, INF], {"top_k": 3}, {2}),
        ([BIGGEST, -BIGGEST, BIGGEST], {"top_k": 2, "top_p": 0.9}, {0, 2}),
        ([1e-42, 0, -1e-42, -0.0, -50], {"top_k": 4}, {0, 1, 2, 3}),
        ([0] * 4, {"top_p": 0.5}, {0, 1}),
        ([0] * 4, {"top_p": 0.5, "flags": Legacy.TOP_P_MUST_EXCEED}, {0, 1, 2}),
        ([1, 2, 0], {"top_p": 0}, {1}),
        ([1, 2, 2], {"min_p": 1}, {1, 2}),
        ([0, INF, 0], {"bias": Ragged.of([[(1, -INF)]], BIAS)}, {0, 2}),
    ],
)
def test_edge_cases(logits, settings, support):
    assert set(draw(logits, 200, **settings)[0]) == support


@pytest.mark.parametrize(
    ("logits", "seen", "settings", "best"),
    [
        ([0, 4, 2.5], [(1, 2, 1)], {"repetition_penalty": 1.5}, 1),
        ([0, 4, 2.5], [(1, 2, 1)], {"repetition_penalty": 1.5, "flags": Legacy.COMPOUND_REPETITION}, 2),
        ([-1, -1.4], [(0, 1, 0)], {"repetition_penalty": 1.5}, 1),
        ([2, 1.9], [(0, 5, 0)], {"presence_penalty": 0.3, "frequency_penalty": 0.3}, 0),
        ([2, 1.9], [(0, 0, 1)], {"presence_penalty": 0.3}, 1),
        ([2, 1.5], [(0, 0, 1), (0, 0, 2)], {"frequency_penalty": 0.2}, 1),
    ],
)
def test_penalties(logits, seen, settings, best):
    assert draw(logits, temperature=0, seen=Ragged.of([seen], SEEN), **settings)[0] == best


@pytest.mark.parametrize("settings", [{"temperature": 0}, {}, {"top_k": 3}, {"top_p": 0.5}])
@pytest.mark.parametrize("size", [3, 70, 1001])
def test_nan_and_banned_rows_are_faults(size, settings):
    logits = normal(0, 4, size)
    logits[0, 0] = logits[3, -1] = np.nan
    logits[2] = -INF
    faults = native.sample(logits, request(**{"temperature": 1, **settings}), 2)[2]
    assert [fault[:2] for fault in faults] == [(0, Cause.NAN), (2, Cause.ALL_BANNED), (3, Cause.NAN)]


@pytest.mark.parametrize(
    "options",
    [
        {"seen": Ragged.of([[(3, 0, 1)]], SEEN)},
        {"bias": Ragged.of([[(-1, 1.0)]], BIAS)},
        {"bias": Ragged(np.zeros(1, BIAS), np.array([0, 2]))},
        {"seen": Ragged.of([[1]])},
        {"top_k": [1, 2]},
    ],
)
def test_requests_that_do_not_fit_are_refused(options):
    with pytest.raises(ValueError, match=r"vocabulary|rows|records"):
        draw([0, 1, 2], 3, **options)


@pytest.mark.parametrize("offset", [0, 1, 5, 15])
def test_top_k_sees_every_place_however_the_logits_are_aligned(offset):
    logits = normal(0, 1, 4200)[:, offset : offset + 4133]
    for place in (*range(18), 511, 512, 2000, *range(4090, 4133)):
        usual, logits[0, place] = logits[0, place], 100
        assert native.sample(logits, request(temperature=1, top_k=3), 1)[0] == place
        logits[0, place] = np.nan
        assert native.sample(logits, request(temperature=1, top_k=3), 1)[2][0].cause == Cause.NAN
        logits[0, place] = usual
