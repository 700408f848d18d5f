"""A decoder's whole loop as one ONNX graph, sampler included, so that a peer never returns to Python."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx
import torch
from onnx import TensorProto, compose, helper
from torch import Tensor

from ._export import Exporter
from ._graph_peers import LoopGraphs, argument_of
from ._job import Job


def draw(logits: Tensor, settings: Mapping[str, Any]) -> Tensor:
    """`_peer_loop.Sampler` in operators that ONNX has."""
    if not settings.get("temperature"):
        return logits.argmax(1)
    vocabulary, top_p, ids = int(logits.shape[1]), settings.get("top_p", 1), None
    kept = min(settings.get("top_k") or vocabulary, vocabulary)
    if kept < vocabulary or top_p < 1:
        logits, ids = logits.topk(kept)
    running = (logits / settings["temperature"]).softmax(1).cumsum(1)
    total = running[:, -1:]
    if top_p < 1:
        total = running.gather(1, (running < top_p * total).sum(1, keepdim=True))
    places = (running < total * torch.rand_like(total)).sum(1, keepdim=True)
    return (places if ids is None else ids.gather(1, places))[:, 0]


def _penalised(penalties: Tensor, tokens: Tensor, settings: Mapping[str, Any]) -> Tensor:
    before = penalties.gather(1, tokens[:, None])
    after = (
        before + (before == 0) * settings.get("presence_penalty", 0) + settings.get("frequency_penalty", 0)
    )
    return penalties.scatter(1, tokens[:, None], after)


def _declared(name: str, like: Tensor) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(
        name, helper.np_dtype_to_tensor_dtype(like.numpy().dtype), like.shape
    )


def _inlined(path: Path, prefix: str, arguments: Sequence[str]) -> onnx.GraphProto:
    """The file's graph under names of its own, reading the named values in place of its inputs."""
    graph = compose.add_prefix_graph(onnx.load(path).graph, prefix)
    for each in graph.input:
        argument = arguments[argument_of(each.name.removeprefix(prefix))]
        graph.node.insert(0, helper.make_node("Identity", [argument], [each.name]))
    return graph


def _loop(
    name: str, turn: Path, count: str, arguments: list[str], carried: dict[int, Tensor], gives_tokens: bool
) -> onnx.NodeProto:
    """Runs `turn` `count` times, and replaces the carried `arguments` by their final values.

    `turn` takes the number of the turn and the arguments. It returns the carried ones, in order.
    """
    number, goes_on = f"{name}.turn", f"{name}.goes_on"
    inner = [f"{name}.before_{k}" if k in carried else argument for k, argument in enumerate(arguments)]
    body = _inlined(turn, f"{name}.", [number, *inner])
    del body.input[:]
    body.input.extend([_declared(number, torch.tensor(0)), _declared(goes_on, torch.tensor(True))])
    body.input.extend(_declared(inner[k], like) for k, like in carried.items())
    body.node.append(helper.make_node("Identity", [goes_on], [f"{goes_on}.after"]))
    body.output.insert(0, _declared(f"{goes_on}.after", torch.tensor(True)))
    if gives_tokens:
        body.node.append(helper.make_node("Identity", [body.output[1].name], [f"{name}.token"]))
        body.output.append(_declared(f"{name}.token", carried[0]))
    initial = [arguments[k] for k in carried]
    for k in carried:
        arguments[k] = f"{name}.after_{k}"
    results = [*(arguments[k] for k in carried), *["tokens"] * gives_tokens]
    return helper.make_node("Loop", [count, "", *initial], results, body=body)


def _whole_loop(exporter: Exporter, job: Job, name: str) -> Path:
    """Its inputs are the model's, the prefix [tokens, rows] and the number of new tokens."""
    settings, changed, state = job.sampling, exporter.carried, exporter.state
    is_penalised = bool(settings.get("presence_penalty") or settings.get("frequency_penalty"))
    prefix = torch.stack([*map(torch.from_numpy, job.prefix(job.requests[0]))])
    penalties = torch.zeros_like(exporter.step(prefix[0], *state)[0])

    def begin(*given: Tensor) -> list[Tensor]:
        return [given[-1][-1], torch.zeros_like(penalties), *exporter.start(*given[:-1])]

    def feed(number: Tensor, prefix: Tensor, *state: Tensor) -> list[Tensor]:
        return exporter.step(prefix.index_select(0, number[None])[0], *state)[1:]

    def decode(_: Tensor, tokens: Tensor, penalties: Tensor, *state: Tensor) -> list[Tensor]:
        logits, *after = exporter.step(tokens, *state)
        tokens = draw(logits - penalties if is_penalised else logits, settings)
        return [tokens, *([_penalised(penalties, tokens, settings)] if is_penalised else []), *after]

    examples, zero = [*exporter.inputs, prefix, torch.tensor(0)], torch.tensor(0)
    inputs = [f"input_{k}" for k in range(len(examples))]
    start = exporter.written("begin", begin, examples[:-1])
    graph = _inlined(start, "start.", inputs)
    tokens, counts, *slots = (each.name for each in graph.output)
    if len(prefix) > 1:
        graph.initializer.append(helper.make_tensor("fed", TensorProto.INT64, [], [len(prefix) - 1]))
        turn, arguments = exporter.written("feed", feed, [zero, prefix, *state]), [inputs[-2], *slots]
        graph.node.append(_loop("feed", turn, "fed", arguments, {1 + k: state[k] for k in changed}, False))
        slots = arguments[1:]
    turn = exporter.written("decode", decode, [zero, prefix[-1].clone(), penalties, *state])
    carried = {0: prefix[-1]} | ({1: penalties} if is_penalised else {}) | {2 + k: state[k] for k in changed}
    graph.node.append(_loop("decode", turn, inputs[-1], [tokens, counts, *slots], carried, True))

    del graph.input[:], graph.output[:]
    graph.input.extend(map(_declared, inputs, examples))
    graph.output.append(helper.make_tensor_value_info("tokens", TensorProto.INT64, None))
    model = onnx.load(start)  # for its versions
    model.graph.CopyFrom(graph)
    onnx.save(model, path := start.with_name(f"{name}.onnx"))
    return path


def export_loop(pieces: dict[str, Any], job: Job, folder: Path) -> LoopGraphs:
    with torch.no_grad():
        exporter = Exporter(pieces, job, folder)
        greedy = _whole_loop(exporter, replace(job, sampling={}), "greedy_loop")
        return LoopGraphs(greedy, _whole_loop(exporter, job, "sampling_loop") if job.sampling else greedy)
