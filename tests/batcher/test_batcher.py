"""Requests through a batcher get what they get alone, and can be stopped, timed out and refused."""

import asyncio
import concurrent.futures
import contextlib
import gc
import queue
import random
import sys
import threading
import time

import numpy as np
import pytest
import torch
from api import models
from api.models import BATCH, CHAT, ODD_SOURCE, ODD_TOKEN, SOURCES, rows_of

import bigru_rt
from bigru_rt._batcher.jobs import STREAM_WINDOW

ENDLESS = {"max_new_tokens": 10**7, "eos_id": []}
pytestmark = pytest.mark.filterwarnings("ignore::bigru_rt.FallbackWarning")


@pytest.fixture(params=["auto", "torch"])
def runtime(request):
    return models.shared(models.Translator, request.param)[1]


def until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.002)


def draws(batcher):
    return batcher.metrics()["between_tokens_seconds"]["count"]


def bits(generation):
    arrays = (generation.tokens, generation.lengths, generation.logprobs, generation.scores)
    found = [*arrays, *(generation.attention or ())]
    return [(type(x), np.asarray(x).tobytes()) for x in found if x is not None], generation.finish_reasons


def random_request(rng):
    sources = [
        [rng.randrange(20) for _ in range(rng.randint(1, 9))] for _ in range(rng.choice([1, 1, 1, 3, 9]))
    ]
    settings = rng.choice(
        [
            {},
            {**CHAT, "seed": rng.randrange(99), "logprobs": True, "attention": True},
            {"temperature": 2.0, "seed": 5, "num_samples": 2, "no_repeat_ngram_size": 2},
            {"num_beams": 2, "n_best": 2, "logprobs": True, "early_stopping": True},
            {"prompt": [[4] * rng.randint(1, 30) for _ in sources], "stop": [[14]], "min_new_tokens": 2},
            {"logits_processor": lambda ids, scores: -scores, "logit_bias": np.arange(23) / 9},
        ]
    )
    return sources, settings | {"max_new_tokens": rng.randrange(12)}


def test_each_result_has_the_bits_of_the_request_alone(runtime):
    rng = random.Random(0)
    requests = [random_request(rng) for _ in range(60)] + [(BATCH, {}), (BATCH[:0], {})]
    with bigru_rt.Batcher(runtime, max_rows=8) as batcher:
        futures = [batcher.submit(sources, **settings) for sources, settings in requests]
    for future, (sources, settings) in zip(futures, requests):
        assert bits(future.result(0)) == bits(runtime.generate(sources, **settings))
    metrics = batcher.metrics()
    assert metrics["requests"] == {
        "completed": 62,
        "cancelled": 0,
        "timed_out": 0,
        "failed": 0,
        "rejected": 0,
    }
    assert (metrics["queue_depth"], metrics["batch_size"], metrics["queue_seconds"]["count"]) == (0, 0, 62)
    assert (
        0
        < metrics["first_token_seconds"]["buckets"][float("inf")]
        < metrics["between_tokens_seconds"]["count"]
    )


def test_the_caller_may_change_its_input_after_submitting(runtime):
    source = BATCH.clone()
    with bigru_rt.Batcher(runtime, max_rows=3) as batcher:
        blocker, future = batcher.submit(SOURCES[:1], **ENDLESS), batcher.submit(source)
        source[:] = 0
        blocker.cancel()
    assert torch.equal(future.result().tokens, runtime.generate(BATCH).tokens)


def test_a_short_request_passes_a_long_one_which_can_be_cancelled(runtime):
    with bigru_rt.Batcher(runtime) as batcher:
        long = batcher.submit(SOURCES[:1], **ENDLESS)
        until(lambda: draws(batcher))
        assert rows_of(batcher.submit(SOURCES).result(60)) == rows_of(runtime.generate(SOURCES))
        assert long.cancel() and long.cancel() and concurrent.futures.wait([long], 0).done == {long}
        until(lambda: batcher.metrics()["batch_size"] == 0)
    assert batcher.metrics()["requests"]["cancelled"] == 1


def test_a_long_source_or_prompt_does_not_hold_up_the_others():
    runtime = models.shared(models.Translator)[1]
    with bigru_rt.Batcher(runtime) as batcher:
        source = batcher.submit(np.ones((1, 10**6), int), max_new_tokens=1)
        prompt = batcher.submit(np.ones((1, 2000), int), prompt=[4] * 10**6)
        batcher.submit(SOURCES[:1], max_new_tokens=3).result(60)
        assert prompt.cancel() and source.cancel()


@pytest.mark.parametrize("kind", [models.Translator, models.Counting])
def test_a_request_that_takes_turns_stops_within_its_prompt(kind):
    runtime = models.shared(kind)[1]
    with bigru_rt.Batcher(runtime, max_rows=1) as batcher:
        future = batcher.submit(np.ones((2, 999), int), prompt=[4] * 10**6, timeout=0.05)
    assert isinstance(future.exception(0), TimeoutError) and batcher.metrics()["mean_batch_size"] == 0


def test_odd_exceptions_in_the_users_code_harm_nobody(runtime):
    async def client(batcher):
        with pytest.raises(RuntimeError, match="StopIteration"):
            await batcher.generate(SOURCES, logits_processor=lambda ids, scores: next(iter(())))

    with bigru_rt.Batcher(runtime, max_rows=1) as batcher:
        blocker, exiting, last = (batcher.submit(SOURCES[:1], **each) for each in (ENDLESS, {}, {}))
        exiting.add_done_callback(sys.exit)
        blocker.cancel()
        assert rows_of(last.result(60)) == rows_of(runtime.generate(SOURCES[:1]))
        asyncio.run(asyncio.wait_for(client(batcher), 60))


def test_a_deadline_holds_while_running_and_while_waiting(runtime):
    with bigru_rt.Batcher(runtime, max_rows=1) as batcher:
        running, waiting = (batcher.submit(SOURCES[:1], timeout=t, **ENDLESS) for t in (0.2, 0.01))
        patient = batcher.submit(SOURCES[:1], timeout=float("inf"))
        assert isinstance(waiting.exception(60), TimeoutError) and isinstance(
            running.exception(60), TimeoutError
        )
        assert rows_of(patient.result(60)) == rows_of(runtime.generate(SOURCES[:1]))
    assert batcher.metrics()["requests"]["timed_out"] == 2


@pytest.mark.parametrize("most", [0, 2])
def test_the_queue_is_bounded_and_an_exception_cancels(runtime, most):
    with pytest.raises(queue.Full), bigru_rt.Batcher(runtime, max_rows=2, max_waiting=most) as batcher:
        futures = [batcher.submit(SOURCES[:1], **ENDLESS) for _ in range(2 + most)]
        metrics = batcher.metrics()
        batcher.submit(SOURCES[:1])
    assert (metrics["batch_size"], metrics["queue_depth"]) == (2, most)
    assert all(future.cancelled() for future in futures) and batcher.metrics()["requests"]["rejected"] == 1
    with pytest.raises(RuntimeError, match="closed"):
        batcher.submit(SOURCES)


def test_a_bad_request_gets_its_own_error_and_harms_nobody(runtime):
    def broken(ids, scores):
        raise KeyError("mine")

    with bigru_rt.Batcher(runtime) as batcher:
        good = batcher.submit(SOURCES, max_new_tokens=50, eos_id=[])
        with pytest.raises(ValueError, match=r"row 1 of source: index 99"):
            batcher.submit([[4], [99]]).result(60)
        with pytest.raises(KeyError, match="mine"):
            batcher.submit(SOURCES, logits_processor=broken).result(60)
        for settings, message in [
            ({"top_p": 2}, "top_p"),
            ({"timeout": -1}, "timeout"),
            ({"beams": 2}, "beams"),
        ]:
            with pytest.raises((TypeError, ValueError), match=message):
                batcher.submit(SOURCES, **settings)
        with pytest.raises(TypeError, match="use generate"):
            asyncio.run(batcher.forward(SOURCES))
    assert rows_of(good.result()) == rows_of(runtime.generate(SOURCES, max_new_tokens=50, eos_id=[]))
    assert batcher.metrics()["requests"]["failed"] == 6


@pytest.mark.parametrize("kind", [models.Moody, models.Counting])
def test_rows_that_fall_back(kind):
    (model, runtime), sources = models.shared(kind), [*SOURCES, [ODD_SOURCE]]
    settings = {**CHAT, "seed": 1, "logit_bias": {ODD_TOKEN: 2.0}, "max_new_tokens": 14}

    async def clients(batcher):
        async def streamed(rows):
            return models.streamed([step async for step in batcher.stream(rows, **settings)])

        return await asyncio.gather(
            batcher.generate(sources, **settings), streamed(sources), streamed(SOURCES)
        )

    with bigru_rt.Batcher(runtime) as batcher:
        whole, steps, failing_midway = asyncio.run(clients(batcher))
    wanted = models.expected(model, sources, **settings)
    assert whole.tokens.tolist() == steps == models.padded(wanted)
    assert failing_midway == models.padded(wanted[:-1])


def test_streams_give_the_columns_of_generate(runtime):
    settings = {
        **CHAT,
        "seed": 2,
        "prompt": [[4] * 20, [5], [6, 7]],
        "max_new_tokens": [STREAM_WINDOW + 9, 3, 0],
    }

    async def read(batcher):
        return [step async for step in batcher.stream(BATCH, eos_id=[], **settings)]

    with bigru_rt.Batcher(runtime) as batcher:
        steps = asyncio.run(read(batcher))
    assert torch.equal(torch.stack(steps, 1), runtime.generate(BATCH, eos_id=[], **settings).tokens)


def test_a_slow_reader_holds_up_nobody_and_costs_a_window(runtime):
    async def clients(batcher):
        slow = batcher.stream(SOURCES[:1], max_new_tokens=STREAM_WINDOW + 5, eos_id=[])
        await batcher.generate(SOURCES[:1], timeout=60)
        assert batcher.metrics()["queue_depth"] == 1 and len(slow._job.receiver.steps) == STREAM_WINDOW
        batcher.close()
        return [step async for step in slow]

    with bigru_rt.Batcher(runtime, max_rows=1) as batcher:
        assert len(asyncio.run(clients(batcher))) == STREAM_WINDOW + 5


def test_a_reader_that_never_has_to_wait_lets_other_tasks_run(runtime):
    async def clients(batcher):
        stream = batcher.stream(SOURCES[:1], max_new_tokens=100, eos_id=[])
        batcher.close()  # so that every step is ready
        other = asyncio.create_task(asyncio.sleep(0))
        return [other.done() async for _ in stream]

    with bigru_rt.Batcher(runtime) as batcher:
        assert all(asyncio.run(clients(batcher))[32:])


def test_a_cancelled_task_and_a_closed_or_dropped_stream_stop_their_requests(runtime):
    async def clients(batcher):
        task = asyncio.create_task(batcher.generate(SOURCES[:1], **ENDLESS))
        async with contextlib.aclosing(batcher.stream(SOURCES[:1], **ENDLESS)) as closed:
            await anext(closed)
        assert [step async for step in closed] == []
        async for _ in batcher.stream(SOURCES[:1], **ENDLESS):
            break
        with pytest.raises(TimeoutError):
            async for _ in batcher.stream(SOURCES[:1], timeout=0.01, **ENDLESS):
                pass
        task.cancel()
        await asyncio.wait([task])

    with bigru_rt.Batcher(runtime) as batcher:
        asyncio.run(clients(batcher))
    assert batcher.metrics()["requests"]["cancelled"] == 3


@pytest.mark.parametrize("backend", ["auto", "torch"])
def test_a_forward_pass(backend):
    model = models.lively(models.Tagger, True)
    forward = bigru_rt.compile_forward(model, example=models.EXAMPLE, backend=backend, device="cpu")
    inputs = [BATCH, BATCH[:1, :2], BATCH.repeat(9, 1), BATCH[:0]]

    async def clients(batcher):
        return await asyncio.gather(*map(batcher.forward, inputs))

    with bigru_rt.Batcher(forward, max_rows=8) as batcher:
        bad = batcher.submit([[99]])
        for got, given in zip(asyncio.run(clients(batcher)), inputs):
            torch.testing.assert_close(got, forward(given), atol=0, rtol=0)
        with pytest.raises(TypeError, match="takes no setting but seed"):
            batcher.submit(BATCH, top_k=1)
    assert "index 99" in str(bad.exception())


def test_text():
    from bigru_rt.models import pronouncer

    runtime, words = pronouncer(), ["hello", "recurrent"]

    async def clients(batcher):
        pieces = [step async for step in batcher.stream_text(words)]
        return ["".join(row) for row in zip(*pieces)], await batcher.generate(words, stop="L O")

    with bigru_rt.Batcher(runtime) as batcher:
        streamed, stopped = asyncio.run(clients(batcher))
    assert streamed == runtime.generate(words).text
    assert stopped.text == streamed and stopped.finish_reasons == ["stop", "eos"]


def test_a_refresh_reaches_later_requests():
    model = models.lively(models.Translator)
    runtime = models.compiled(model)
    with bigru_rt.Batcher(runtime) as batcher:
        old, before = rows_of(runtime.generate(SOURCES)), batcher.submit(SOURCES)
        model.out.weight.neg_()
        runtime.refresh()
        after = batcher.submit(SOURCES)
    assert rows_of(before.result()) == old != rows_of(after.result()) == models.expected(model, SOURCES)
    assert batcher.metrics()["queue_seconds"]["count"] == 2


def test_callbacks_may_submit_and_close(runtime):
    batcher, again = bigru_rt.Batcher(runtime), queue.Queue()

    def follow_up(_):
        again.put(batcher.submit(SOURCES))
        batcher.close()

    batcher.submit(SOURCES, max_new_tokens=200, eos_id=[]).add_done_callback(follow_up)
    assert rows_of(again.get(timeout=60).result(60)) == rows_of(runtime.generate(SOURCES))


def test_a_dropped_batcher_finishes_its_requests_and_ends_its_threads(runtime):
    before = set(threading.enumerate())
    future = bigru_rt.Batcher(runtime).submit(SOURCES)
    gc.collect()
    assert rows_of(future.result(60)) == rows_of(runtime.generate(SOURCES))
    until(lambda: set(threading.enumerate()) <= before)


def test_random_cancels_from_many_threads_leave_each_future_settled():
    runtime = models.shared(models.Translator)[1]

    def client(seed):
        rng, futures = random.Random(seed), []
        for _ in range(150):
            budget, timeout = rng.choice([1, 9, 300]), rng.choice([None, 0, 0.001])
            with contextlib.suppress(queue.Full):
                futures.append(
                    batcher.submit([[rng.choice([4, 4, 99])]], max_new_tokens=budget, timeout=timeout)
                )
            if futures and rng.random() < 0.3:
                rng.choice(futures).cancel()
        return futures

    with bigru_rt.Batcher(runtime, 4, 16) as batcher, concurrent.futures.ThreadPoolExecutor(4) as pool:
        futures = [future for some in pool.map(client, range(4)) for future in some]
    assert not concurrent.futures.wait(futures, 0).not_done
    counts = batcher.metrics()["requests"]
    assert sum(counts.values()) == 600 and counts["rejected"] == 600 - len(futures)
