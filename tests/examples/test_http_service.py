"""The HTTP example, served on a free loopback port."""

import asyncio
import json
import threading

import pytest

from bigru_rt.models import pronouncer

test_utils = pytest.importorskip("aiohttp.test_utils")


@pytest.fixture
def serve(import_example):
    def run(scenario, runtime=None):
        async def served():
            app = import_example("http_service.py").make_app(runtime or pronouncer(threads=1))
            async with test_utils.TestClient(test_utils.TestServer(app, host="127.0.0.1")) as client:
                return await scenario(client)

        return asyncio.run(served())

    return run


async def post(client, path, body):
    response = await client.post(path, data=body if isinstance(body, bytes) else json.dumps(body))
    return response.status, [json.loads(line) for line in (await response.text()).splitlines()]


def test_concurrent_requests_and_streams_give_the_runtimes_text(serve):
    bodies = [{"input": word, "temperature": 1.5, "seed": 3} for word in ("cat", "thorough", "pneumonia") * 3]
    expected = [pronouncer().generate(body["input"], temperature=1.5, seed=3).text[0] for body in bodies]

    async def scenario(client):
        return [
            await asyncio.gather(*(post(client, path, body) for body in bodies))
            for path in ("/generate", "/stream")
        ]

    whole, streamed = serve(scenario)
    assert [lines[0]["results"][0]["text"] for _, lines in whole] == expected
    assert ["".join(line["text"] for line in lines) for _, lines in streamed] == expected
    assert all(len(lines) > 1 for _, lines in streamed)


@pytest.mark.parametrize("path", ["/generate", "/stream"])
def test_a_bad_request_is_a_400_and_the_service_goes_on(serve, path):
    causes = {
        "Expecting": b"{",
        "JSON object": ["cat"],
        "takes 1 input": {},
        "must be text": {"input": 7},
        "empty": {"input": ""},
        "top_p": {"input": "cat", "top_p": 2},
        "top_k": {"input": "cat", "top_k": "many"},
        "unknown setting": {"input": "cat", "colour": 1},
        "limit": {"input": "cat", "max_new_tokens": 5000},
    }

    async def scenario(client):
        return [await post(client, path, body) for body in (*causes.values(), {"input": "cat"})]

    *refused, (status, _) = serve(scenario)
    assert status == 200
    for cause, (status, [answer]) in zip(causes, refused):
        assert status == 400
        assert cause in answer["error"]


def test_a_slow_request_does_not_hold_up_another(serve):
    runtime, started, other_is_done = pronouncer(threads=1), threading.Event(), threading.Event()
    generate = runtime.generate

    def held_back(word):
        if word == "slow":
            started.set()
            assert other_is_done.wait(10)
        return generate(word)

    runtime.generate = held_back

    async def scenario(client):
        slow = asyncio.create_task(post(client, "/generate", {"input": "slow"}))
        await asyncio.to_thread(started.wait, 10)
        quick = await post(client, "/generate", {"input": "cat"})
        other_is_done.set()
        return quick[0], (await slow)[0]

    assert serve(scenario, runtime) == (200, 200)
