"""The HTTP example, served on a free loopback port to real clients."""

import asyncio
import json
import signal
import sys

import pytest

from bigru_rt.models import pronouncer

aiohttp = pytest.importorskip("aiohttp")
test_utils = pytest.importorskip("aiohttp.test_utils")
parser = pytest.importorskip("prometheus_client.parser")

PATIENCE = 60
ENDLESS = {"input": "cat", "max_new_tokens": 10**7, "min_new_tokens": 10**7}
# The example as it is run, but with room for requests that never end, on a socket that is already open.
LAUNCH = """
import socket, sys
from aiohttp import web
import http_service

def run_app(app, host, port, **options):
    listener = socket.create_server((host, 0))
    print(listener.getsockname()[1], flush=True)
    serve(app, sock=listener, print=None, **options)

def make_app(runtime, *arguments):
    app = make(runtime, *arguments)
    runtime.limits.max_new_tokens = 10**7
    return app

serve, web.run_app, make, http_service.make_app = web.run_app, run_app, http_service.make_app, make_app
http_service.SETTINGS.add("min_new_tokens")
http_service.main()
"""


@pytest.fixture
def serve(import_example):
    """In this process."""

    def run(scenario):
        async def served():
            app = import_example("http_service.py").make_app(pronouncer(threads=1))
            async with test_utils.TestClient(test_utils.TestServer(app, host="127.0.0.1")) as client:
                return await scenario(client)

        return asyncio.run(served())

    return run


@pytest.fixture
def launch(import_example):
    """In a process of its own, which must then end cleanly when it is told to."""
    folder = import_example("http_service.py").__file__.removesuffix("http_service.py")

    def run(scenario, *flags):
        async def served():
            pipes = {"stdout": asyncio.subprocess.PIPE, "stderr": asyncio.subprocess.PIPE}
            server = await asyncio.create_subprocess_exec(
                sys.executable, "-c", LAUNCH, *flags, cwd=folder, **pipes
            )
            try:
                async with asyncio.timeout(PATIENCE):
                    port = int(await server.stdout.readline())
                    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as client:
                        await scenario(client)
                    server.send_signal(signal.SIGTERM)
                    assert (await server.stderr.read(), await server.wait()) == (b"", 0)
            finally:
                if server.returncode is None:
                    server.kill()
                    await server.wait()

        asyncio.run(served())

    return run


async def post(client, path, body):
    async with client.post(path, data=body if isinstance(body, bytes) else json.dumps(body)) as response:
        return response.status, [json.loads(line) for line in (await response.text()).splitlines()]


async def metrics(client):
    """Each sample by its name and its labels' values, without the prefix."""
    families = parser.text_string_to_metric_families(await (await client.get("/metrics")).text())
    samples = (sample for family in families for sample in family.samples)
    return {" ".join([s.name.removeprefix("bigru_"), *s.labels.values()]): s.value for s in samples}


async def until(client, wanted):
    while not wanted.items() <= (await metrics(client)).items():
        await asyncio.sleep(0.01)


def test_concurrent_requests_and_streams_give_the_runtimes_text_and_are_counted(serve):
    bodies = [{"input": word, "temperature": 1.5, "seed": 3} for word in ("cat", "thorough", "pneumonia") * 9]
    expected = [pronouncer().generate(body["input"], temperature=1.5, seed=3).text[0] for body in bodies]

    async def scenario(client):
        whole = await asyncio.gather(*(post(client, "/generate", body) for body in bodies))
        streamed = await asyncio.gather(*(post(client, "/stream", body) for body in bodies))
        return whole, streamed, await metrics(client)

    whole, streamed, counted = serve(scenario)
    assert [lines[0]["results"][0]["text"] for _, lines in whole] == expected
    assert ["".join(line["text"] for line in lines) for _, lines in streamed] == expected
    assert all(len(lines) > 1 for _, lines in streamed)
    assert (
        counted["requests_total completed"] == counted["first_token_seconds_bucket +Inf"] == 2 * len(bodies)
    )
    assert counted["between_tokens_seconds_sum"] > 0 == counted["queue_depth"]


def test_beams_prompts_and_stop_strings(serve):
    bodies = [{"num_beams": 4, "n_best": 2}, {"prompt": "K"}, {"stop": "E1"}]

    async def scenario(client):
        return [
            (await post(client, "/generate", {"input": "cat", **body}))[1][0]["results"] for body in bodies
        ]

    beams, prompted, stopped = serve(scenario)
    assert [result["text"] for result in beams] == pronouncer().generate("cat", **bodies[0]).text
    assert prompted == [{"text": " AE1 T", "finish_reason": "eos"}]
    assert stopped == [{"text": "K AE1", "finish_reason": "stop"}]


@pytest.mark.parametrize("path", ["/generate", "/stream"])
def test_a_bad_request_is_a_400_and_the_service_goes_on(serve, path):
    causes = {
        "Expecting": b"{",
        "recursion": b"[" * 100_000,
        "JSON object": ["cat"],
        "takes 1 input": {},
        "must be text": {"input": 7},
        "empty": {"input": ""},
        "top_p": {"input": "cat", "top_p": 2},
        "top_k": {"input": "cat", "top_k": "many"},
        "unknown setting": {"input": "cat", "timeout": 1e9},
        "limit": {"input": "cat", "max_new_tokens": 5000},
        "max_length": {"input": "cat" * 200_000},
    }

    async def scenario(client):
        return [await post(client, path, body) for body in (*causes.values(), {"input": "cat"})]

    *refused, (status, _) = serve(scenario)
    assert status == 200
    for cause, (status, [answer]) in zip(causes, refused):
        assert status == 400
        assert cause in answer["error"]


def test_a_client_that_leaves_cancels_its_request_and_a_short_one_passes_it(launch):
    async def scenario(client):
        for count, path in enumerate(["/generate", "/stream"], 1):
            endless = asyncio.create_task(post(client, path, ENDLESS))
            await until(client, {"first_token_seconds_count": 2 * count - 1})
            assert (await post(client, "/generate", {"input": "cat"}))[0] == 200 and not endless.done()
            endless.cancel()
            await until(client, {"requests_total cancelled": count, "batch_size": 0, "queue_depth": 0})

    launch(scenario, "--timeout", "600")


def test_overload_is_a_503_until_there_is_room(launch):
    async def scenario(client):
        endless = [asyncio.create_task(post(client, "/generate", ENDLESS)) for _ in range(2)]
        await until(client, {"batch_size": 1, "queue_depth": 1})
        for path in ("/generate", "/stream"):
            async with client.post(path, json={"input": "cat"}) as response:
                assert (response.status, response.headers["Retry-After"]) == (503, "1")
        for task in endless:
            task.cancel()
        await until(client, {"requests_total cancelled": 2, "requests_total rejected": 2})
        assert (await post(client, "/generate", {"input": "cat"}))[0] == 200

    launch(scenario, "--max-rows", "1", "--max-waiting", "1", "--timeout", "600")


def test_a_request_that_takes_too_long_is_ended(launch):
    async def scenario(client):
        (status, _), (_, lines) = await asyncio.gather(
            *(post(client, p, ENDLESS) for p in ("/generate", "/stream"))
        )
        assert status == 504 and "too long" in lines[-1]["error"]
        await until(client, {"requests_total timed_out": 2})

    launch(scenario, "--timeout", "0.3")
