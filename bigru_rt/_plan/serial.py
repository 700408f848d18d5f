"""A plan as JSON and arrays. Reading goes through the checked constructors, so it trusts nothing."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from . import ops, sizes
from .definitions import DEFINITIONS, Kind
from .graph import Node, Plan, Step, ordered
from .interning import signature
from .ops import require
from .sizes import Dim, Number, Real

_LARGEST = 2**31
_MOST_TERMS = 64
_DEEPEST = 32
_VERSION_1_NAMES = {
    "gru_step": "recurrent_step",
    "gru_sequence": "recurrent_sequence",
    "cumsum": "cumulative",
}
_BINARY = {"div": sizes.floor_divide, "min": sizes.minimum, "max": sizes.maximum}


def whole(value: Any, least: int = 0) -> int:
    require(type(value) is int and least <= value < _LARGEST, f"{value!r} is not an integer in range")
    return int(value)


def _dim_to_json(dim: Number) -> Any:
    if isinstance(dim, Real):
        return {"fn": dim.fn, "operands": [*map(_dim_to_json, dim.operands)]}
    if isinstance(dim, float):
        return dim.hex()  # JSON has no infinity
    if isinstance(dim, int):
        return dim
    return [
        [n, *([a.kind, _dim_to_json(a.left), _dim_to_json(a.right)] for a in atoms)] for atoms, n in dim.terms
    ]


_WRITERS: dict[str, Callable[[Any], Any]] = {
    "Number": _dim_to_json,
    "Shape": lambda dims: [*map(_dim_to_json, dims)],
}


def _is_small(dim: Dim) -> bool:
    """Products of sums grow exponentially, so a short file could otherwise take for ever to read."""
    terms = sizes.terms_of(dim)
    return len(terms) <= _MOST_TERMS and all(len(a) <= ops.MAX_RANK and abs(n) < 2**48 for a, n in terms)


def _number(entry: Any, symbols: int, depth: int = _DEEPEST) -> Number:
    if isinstance(entry, str):
        return float.fromhex(entry)
    if not isinstance(entry, dict):
        return _dim(entry, symbols, depth)
    require(depth > 0, "a size is too complex")
    return sizes.real(entry["fn"], *(_number(x, symbols, depth - 1) for x in entry["operands"]))


def _dim(entry: Any, symbols: int, depth: int = _DEEPEST) -> Dim:
    if not isinstance(entry, list):
        return whole(entry, -_LARGEST)
    require(depth > 0 and len(entry) <= _MOST_TERMS, "a size is too complex")
    total: Dim = 0
    for factor, *atoms in entry:
        term: Dim = whole(factor, -_LARGEST)
        require(len(atoms) <= ops.MAX_RANK, "a size is too complex")
        for kind, left, right in atoms:
            if kind == "symbol":
                require(whole(left) < symbols, "a size uses a symbol that is not set")
                term *= sizes.symbol(left)
            elif kind == "int":
                term *= sizes.to_int(_number(left, symbols, depth - 1))
            else:
                term *= _BINARY[kind](_dim(left, symbols, depth - 1), _dim(right, symbols, depth - 1))
            require(_is_small(term), "a size is too complex")
        total += term
        require(_is_small(total), "a size is too complex")
    return total


def to_json(plan: Plan, names: dict[Any, str] | None = None) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
    """Plans that are given one `names` share their equal constants."""
    number = {node: k for k, node in enumerate(plan.nodes)}
    names = {} if names is None else names
    tensors, nodes = {}, []
    for node in plan.nodes:
        types = node.definition.argument_types
        attrs = {name: _WRITERS.get(types[name], lambda same: same)(x) for name, x in node.attrs.items()}
        if node.op == "const":
            attrs["value"] = names.setdefault(signature(node), f"const.{len(names)}")
            tensors[attrs["value"]] = node["value"]
        nodes.append([node.op, [number[x] for x in node.inputs], [*map(_dim_to_json, node.shape)], attrs])

    def numbered(holder: Any, *fields: str) -> dict[str, Any]:
        values = ((name, getattr(holder, name)) for name in fields)
        return {name: [number[x] for x in v] if isinstance(v, tuple) else number.get(v) for name, v in values}

    steps = {
        name: step and numbered(step, "guards", "updates", "scores", "logits", "attention")
        for name, step in (("step", plan.step), ("first", plan.first))
    }
    roots = numbered(plan, "inputs", "effects", "outputs", "slots")
    return {"nodes": nodes, "input_symbols": plan.input_symbols, **roots, **steps}, tensors


def _has_value(node: Node) -> bool:
    return node.kind is not Kind.EFFECT and node.op != "scan"


def _node(entry: Any, nodes: list[Node], tensors: dict[str, np.ndarray], symbols: int) -> Node:
    op, inputs, shape, stored = entry
    op = _VERSION_1_NAMES.get(op, op)
    require(op != "host", "a file cannot hold a host call")
    readers: dict[str, Any] = {
        "Shape": lambda dims: tuple(_dim(dim, symbols) for dim in dims),
        "Axes": lambda moves: [(whole(axis, -1), whole(step, -_LARGEST)) for axis, step in moves],
        "Number": lambda number: _number(number, symbols),
        "int": whole,
        "str": str,
        "bool": bool,
        "float": float,
    }
    shape = tuple(_dim(dim, symbols) for dim in shape)
    operands = [nodes[whole(k)] for k in inputs]
    for x in operands:
        require(_has_value(x) or (x.op, op) in (("guard", "scan"), ("scan", "result")), f"{x} has no value")
    types = DEFINITIONS[op].argument_types
    attrs = {name: tensors[x] if op == "const" else readers[types[name]](x) for name, x in stored.items()}
    node = ops.construct(op, operands, shape, attrs)
    require(node.shape == shape, f"{node} is said to have another shape")
    require(
        math.prod(max(dim, 1) for dim in shape if isinstance(dim, int)) < _LARGEST, f"{node} is too large"
    )
    return node


def _check_roots(plan: Plan) -> None:
    for op, listed in (("given", plan.inputs), ("slot", plan.slots)):
        found = {node for node in plan.nodes if node.op == op}
        require(
            found == set(listed) and [x["index"] for x in listed] == [*range(len(listed))], f"bad {op} nodes"
        )
    require(sum(node.op == "token" for node in plan.nodes) <= bool(plan.step), "bad token nodes")
    require(all(node.kind is Kind.EFFECT for node in plan.effects), "bad effects")
    require(not plan.varying & {*plan.effects, *plan.outputs}, "the start needs a token or a slot")
    require(plan.step or not (plan.first or plan.slots), "a forward pass has slots")
    shapes = [slot.shape for slot in plan.slots]
    if plan.step:
        require([x.shape for x in plan.outputs] == ([] if plan.first else shapes), "bad initial state")
        require(
            plan.step.scores.rank == 1 and plan.step.scores.is_static, "the scores are not a fixed vector"
        )
        require(plan.step.scores.shape != (0,), "there are no scores")
    for step in plan.steps:
        assert plan.step is not None
        require(all(node.op == "guard" for node in step.guards), "bad guards")
        require([x.shape for x in step.updates] == shapes, "the updates do not fit the slots")
        require(
            step.scores.shape == step.logits.shape == plan.step.scores.shape, "the scores differ in shape"
        )
        require(step.attention is None or step.attention.rank == 1, "the attention is not a vector")
    require(
        not plan.first or all(n.op != "slot" for n in ordered(plan.first.roots)),
        "the first step reads a slot",
    )
    values = [*plan.outputs, *(x for step in plan.steps for x in step.roots[len(step.guards) :])]
    require(all(map(_has_value, values)), "a result has no value")
    roots = [*plan.effects, *values, *(guard for step in plan.steps for guard in step.guards)]
    require(not any(x.loops for x in roots), "a value leaves its loop")


def from_json(entry: Any, tensors: dict[str, np.ndarray]) -> Plan:
    nodes: list[Node] = []
    symbols = whole(entry["input_symbols"])
    require(symbols <= _MOST_TERMS, "too many symbols")
    for each in entry["nodes"]:
        nodes.append(_node(each, nodes, tensors, symbols))
        if nodes[-1].op == "bind":
            require(nodes[-1]["symbol"] == symbols, "symbols are bound out of order")
            symbols += 1

    def listed(numbers: Any) -> tuple[Node, ...]:
        return tuple(nodes[whole(k)] for k in numbers)

    def step(roots: Any) -> Step | None:
        if roots is None:
            return None
        scores, logits = listed([roots["scores"], roots["logits"]])
        attention = None if roots["attention"] is None else nodes[whole(roots["attention"])]
        return Step(listed(roots["guards"]), listed(roots["updates"]), scores, logits, attention)

    inputs, effects, outputs, slots = (
        listed(entry[name]) for name in ("inputs", "effects", "outputs", "slots")
    )
    plan = Plan(
        inputs, entry["input_symbols"], effects, outputs, slots, step(entry["step"]), step(entry["first"])
    )
    require([n for n in effects if n.op == "bind"] == [n for n in nodes if n.op == "bind"], "bad binds")
    _check_roots(plan)
    return plan
