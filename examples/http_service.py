"""An HTTP service for a saved decoder that has a tokenizer. It needs aiohttp and prometheus_client.

python examples/http_service.py [--model FILE] [--port 8080]
curl localhost:8080/generate -d '{"input": "hello", "num_beams": 4, "n_best": 2}'
curl -N localhost:8080/stream -d '{"input": "hello"}'
curl localhost:8080/metrics
"""

import argparse
import asyncio
import json
import queue
from collections.abc import AsyncIterator, Iterator
from contextlib import aclosing, suppress
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler
from prometheus_client import CONTENT_TYPE_LATEST, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, HistogramMetricFamily, Metric
from prometheus_client.registry import Collector
from prometheus_client.utils import floatToGoString

import bigru_rt
import bigru_rt.models

BATCHER = web.AppKey("batcher", bigru_rt.Batcher)
TIMEOUT = web.AppKey("timeout", float)
# A client picks from these only; `limits`, in make_app, bounds what one request can cost.
SETTINGS = {"max_new_tokens", "temperature", "top_k", "top_p", "min_p", "seed", "stop", "num_beams", "n_best"}
GAUGES = {"queue_depth": "Requests that wait", "batch_size": "Rows that run"}
HISTOGRAMS = {
    "queue_seconds": "Time that a request waited",
    "first_token_seconds": "Time to a request's first token",
    "between_tokens_seconds": "Time between a request's tokens",
}
TOO_SLOW = "the request took too long"


@web.middleware
async def errors_as_statuses(request: web.Request, handler: Handler) -> web.StreamResponse:
    """None of these harms the batcher or another request."""
    try:
        return await handler(request)
    except (ValueError, TypeError, RecursionError) as error:
        return web.json_response({"error": str(error)}, status=400)
    except queue.Full:
        return web.json_response({"error": "the service is busy"}, status=503, headers={"Retry-After": "1"})
    except TimeoutError:
        return web.json_response({"error": TOO_SLOW}, status=504)


async def arguments(request: web.Request) -> tuple[list[str], dict[str, Any]]:
    """`input` is a source. A language model takes `prompt` instead."""
    body = json.loads(await request.read())
    if not isinstance(body, dict):
        raise ValueError('send a JSON object, such as {"input": "hello"}')
    if unknown := body.keys() - SETTINGS - {"input", "prompt"}:
        raise ValueError(f"unknown setting: {min(unknown)}")
    if not all(isinstance(body.get(name, ""), str) for name in ("input", "prompt")):
        raise ValueError("input and prompt must be text")
    inputs = [body.pop("input")] if "input" in body else []
    return inputs, body | {"timeout": request.app[TIMEOUT]}


async def generate(request: web.Request) -> web.Response:
    """When a client leaves, aiohttp cancels this task, and that stops the request."""
    inputs, settings = await arguments(request)
    out = await request.app[BATCHER].generate(*inputs, **settings)
    results = [{"text": text, "finish_reason": why} for text, why in zip(out.text, out.finish_reasons)]
    return web.json_response({"results": results})


async def stream(request: web.Request) -> web.StreamResponse:
    """One line of JSON for each piece of text."""
    inputs, settings = await arguments(request)
    response = web.StreamResponse(headers={"Content-Type": "application/x-ndjson"})

    async def send(**fields: str) -> None:
        await response.write(json.dumps(fields).encode() + b"\n")

    async with aclosing(request.app[BATCHER].stream_text(*inputs, **settings)) as steps:
        pieces = await anext(steps, None)  # before the headers, so that an error gets its status
        with suppress(ConnectionError):
            await response.prepare(request)
            try:
                while pieces is not None:
                    if pieces[0]:
                        await send(text=pieces[0])
                    pieces = await anext(steps, None)
            except (ValueError, TimeoutError) as error:
                await send(error=TOO_SLOW if isinstance(error, TimeoutError) else str(error))
    return response


class BatcherCollector(Collector):
    def __init__(self, batcher: bigru_rt.Batcher) -> None:
        self._batcher = batcher

    def collect(self) -> Iterator[Metric]:
        metrics = self._batcher.metrics()
        requests = CounterMetricFamily("bigru_requests", "Requests that have ended", labels=["outcome"])
        for outcome, count in metrics["requests"].items():
            requests.add_metric([outcome], count)
        yield requests
        for name, about in GAUGES.items():
            yield GaugeMetricFamily(f"bigru_{name}", about, metrics[name])
        for name, about in HISTOGRAMS.items():
            buckets = [(floatToGoString(bound), count) for bound, count in metrics[name]["buckets"].items()]
            yield HistogramMetricFamily(f"bigru_{name}", about, buckets, metrics[name]["sum"])


async def metrics(request: web.Request) -> web.Response:
    body = generate_latest(BatcherCollector(request.app[BATCHER]))
    return web.Response(body=body, headers={"Content-Type": CONTENT_TYPE_LATEST})


def make_app(
    runtime: bigru_rt.Runtime, max_rows: int = 64, max_waiting: int = 1024, timeout: float = 30.0
) -> web.Application:
    """Serve it with `handler_cancellation=True`, or requests go on after their clients have left."""
    limits = runtime.limits
    limits.max_length, limits.max_new_tokens, limits.max_beams = 4096, 4096, 16

    async def batcher(app: web.Application) -> AsyncIterator[None]:
        app[BATCHER] = bigru_rt.Batcher(runtime, max_rows, max_waiting)
        yield
        await asyncio.to_thread(app[BATCHER].close, cancel=True)  # aiohttp has waited for the handlers

    app = web.Application(middlewares=[errors_as_statuses])
    app[TIMEOUT] = timeout
    app.cleanup_ctx.append(batcher)
    app.add_routes(
        [web.post("/generate", generate), web.post("/stream", stream), web.get("/metrics", metrics)]
    )
    return app


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="a saved model (default: the built-in pronouncer)")
    parser.add_argument("--host", default="127.0.0.1", help="there is no authentication (default: loopback)")
    parser.add_argument("--port", type=int, default=8080)
    parser.add_argument("--max-rows", type=int, default=64, help="rows that run at once (default: 64)")
    parser.add_argument("--max-waiting", type=int, default=1024, help="more get a 503 (default: 1024)")
    parser.add_argument("--timeout", type=float, default=30.0, help="seconds until a 504 (default: 30)")
    args = parser.parse_args()
    runtime = bigru_rt.load(args.model) if args.model else bigru_rt.models.pronouncer()
    app = make_app(runtime, args.max_rows, args.max_waiting, args.timeout)
    web.run_app(app, host=args.host, port=args.port, handler_cancellation=True)


if __name__ == "__main__":
    main()
