"""An async HTTP service for a saved model that has a tokenizer. It needs aiohttp.

python examples/http_service.py [--model FILE] [--port 8080]
curl localhost:8080/generate -d '{"input": "hello", "num_beams": 4, "n_best": 2}'
curl -N localhost:8080/stream -d '{"input": "hello"}'
"""

import argparse
import asyncio
import json
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

import bigru_rt
import bigru_rt.models

RUNTIME = web.AppKey("runtime", bigru_rt.Runtime)
# A client picks from these only; `limits`, in make_app, bounds what one request can cost.
SETTINGS = {"max_new_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "num_beams", "n_best"}


@web.middleware
async def bad_requests(request: web.Request, handler: Handler) -> web.StreamResponse:
    """The runtime raises these two for bad input, and stays usable."""
    try:
        return await handler(request)
    except (ValueError, TypeError) as error:
        return web.json_response({"error": str(error)}, status=400)


async def arguments(request: web.Request) -> tuple[list[str], dict[str, Any]]:
    """`input` is a source. A language model takes `prompt` instead."""
    body = json.loads(await request.read())
    if not isinstance(body, dict):
        raise ValueError('send a JSON object, such as {"input": "hello"}')
    if unknown := body.keys() - SETTINGS - {"input", "prompt"}:
        raise ValueError(f"unknown setting: {min(unknown)}")
    if not all(isinstance(body.get(name, ""), str) for name in ("input", "prompt")):
        raise ValueError("input and prompt must be text")
    return [body.pop("input")] if "input" in body else [], body


async def generate(request: web.Request) -> web.Response:
    inputs, settings = await arguments(request)

    def results() -> list[dict[str, str]]:
        out = request.app[RUNTIME].generate(*inputs, **settings)
        return [{"text": text, "finish_reason": why} for text, why in zip(out.text, out.finish_reasons)]

    # The engine releases the GIL, so the event loop goes on serving while a thread decodes.
    return web.json_response({"results": await asyncio.to_thread(results)})


async def stream(request: web.Request) -> web.StreamResponse:
    """One line of JSON for each piece of text."""
    inputs, settings = await arguments(request)
    steps: Iterator[list[str]] = await asyncio.to_thread(
        request.app[RUNTIME].stream_text, *inputs, **settings
    )
    pieces = await asyncio.to_thread(next, steps, None)  # before the headers, so that an error is a 400
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})
    with suppress(ConnectionError):  # nothing runs between steps, so a client that leaves costs no more
        await response.prepare(request)
        try:
            while pieces is not None:
                if pieces[0]:
                    await response.write(json.dumps({"text": pieces[0]}).encode() + b"\n")
                pieces = await asyncio.to_thread(next, steps, None)
        except ValueError as error:
            await response.write(json.dumps({"error": str(error)}).encode() + b"\n")
    return response


def make_app(runtime: bigru_rt.Runtime) -> web.Application:
    limits = runtime.limits
    limits.max_length, limits.max_new_tokens, limits.max_beams = 4096, 4096, 16
    app = web.Application(middlewares=[bad_requests])
    app[RUNTIME] = runtime
    app.add_routes([web.post("/generate", generate), web.post("/stream", stream)])
    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="a saved model (default: the built-in pronouncer)")
    parser.add_argument("--host", default="127.0.0.1", help="there is no authentication (default: loopback)")
    parser.add_argument("--port", type=int, default=8080)
    args = parser.parse_args()
    # One thread a request: concurrent requests already keep the cores busy.
    runtime = bigru_rt.load(args.model, threads=1) if args.model else bigru_rt.models.pronouncer(threads=1)
    web.run_app(make_app(runtime), host=args.host, port=args.port)


if __name__ == "__main__":
    main()
