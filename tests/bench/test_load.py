"""`--load`, and the sender and the search that its figures rest on."""

import queue
import time
from concurrent.futures import Future

import pytest

from bigru_rt.bench._arrivals import at_rate
from bigru_rt.bench._load import highest_rate
from bigru_rt.bench._results import LoadCase, LoadPoint
from bigru_rt.models import pronouncer


def answered():
    future = Future()
    future.set_result(None)
    return future


def test_requests_are_sent_though_none_has_been_answered():
    futures = []

    def submit(number):
        futures.append(Future())
        for future in futures if number == 99 else ():
            future.set_result(None)
        return futures[-1]

    point = at_rate(submit, 1000, 100)
    assert point.p99_ms > 80 and point.p50_ms > 30 and point.refused == 0


def test_a_stalled_sender_counts_against_every_request_that_was_due():
    point = at_rate(lambda number: time.sleep(0.3 * (number == 0)) or answered(), 1000, 100)
    assert point.p50_ms > 200 and point.answered_per_second < 400


def test_refused_requests_count_as_never_answered():
    def submit(number):
        if number % 10 == 9:
            raise queue.Full
        return answered()

    point = at_rate(submit, 10_000, 200)
    assert point.refused == 20 and point.p50_ms < point.p99_ms == float("inf")


@pytest.mark.parametrize(
    ("target", "lowest", "highest"), [(4, 725, 750), (1e9, 1000, 1000), (0.5, None, None)]
)
def test_the_search_finds_the_highest_rate_that_meets_the_target(target, lowest, highest):
    def measure(rate):  # a queue that can serve 1000 requests a second
        return LoadPoint(rate, rate, 0, 1000 / max(1000 - rate, 1), 200, 0)

    case = LoadCase("m", 1, 1, 1, {}, "float32", "cpu", 1, 64, capacity=1000, target_p99_ms=target)
    case.points = [*map(measure, (100, 600, 800, 1000, 1150))]
    found = highest_rate(case, measure)
    assert found is None if lowest is None else lowest <= found <= highest


def test_a_built_in_shape_is_swept_up_to_its_capacity_and_drawn(bench, tmp_path):
    pytest.importorskip("matplotlib")
    status, report, out, _ = bench("g2p", "--load", "--p99", 1e6, "--plot", tmp_path / "load.svg")
    (load,) = report["loads"]
    rates = [point["rate"] for point in load["points"]]
    assert (
        status == 0
        and rates == sorted(rates)
        and rates[0] < load["highest_rate"] == load["capacity"] < rates[-1]
    )
    assert all(0 < point["p50_ms"] <= point["p99_ms"] for point in load["points"])
    assert "requests a second meet a p99" in out and max(map(len, out.splitlines())) <= 80
    assert "Requests sent a second" in (tmp_path / "load.svg").read_text()


def test_a_saved_file_and_a_forward_pass_at_given_rates(bench, factories, tmp_path):
    pronouncer().save(tmp_path / "model.bigru")
    for model in (tmp_path / "model.bigru", f"{factories}:encoder"):
        status, report, out, _ = bench(model, "--load", "--rate", 500, 1000, "--p99", 1e-6, "--length", 4)
        (load,) = report["loads"]
        assert status == 0 and [point["rate"] for point in load["points"]] == [500, 1000]
        assert load["highest_rate"] is None and "no rate that was tried" in out


@pytest.mark.parametrize(
    ("flags", "cause"),
    [(["--rate", 5], "--rate needs --load"), (["--load", "--tails"], "cannot be combined")],
)
def test_flags_of_the_other_mode_are_refused(bench, flags, cause):
    status, _, _, err = bench("g2p", *flags)
    assert status == 2 and cause in err
