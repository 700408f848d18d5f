"""Runs a TorchScript graph: its control flow, its containers and its objects."""

from __future__ import annotations

import collections
import functools
import os
import re
import sys
import types
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ..._nests import map_nest
from ..sandbox.scripted import Unreadable
from ..trace import Unsupported, interpreted_line
from . import python_operators, tensor_operators
from .python_operators import as_float, counted
from .traced_sizes import TracedSizes

Node = Any  # torch._C.Node, whose stubs are incomplete
_PLACE = re.compile(r'File "(.+?)", line (\d+)|^(\S.*?)\((\d+)\): ', re.MULTILINE)  # scripted, or traced
_PYTHON_TYPES = {"TensorType": Tensor, "IntType": int, "FloatType": float, "BoolType": bool,
                 "StringType": str, "NoneType": type(None), "ListType": list, "TupleType": tuple,
                 "DictType": dict, "AnyType": object}  # fmt: skip
_schema = functools.cache(torch._C.parse_schema)


def source_line(node: Node) -> str:
    """The user's own line if the node names one, and else PyTorch's."""
    places = [(a or c, b or d) for a, b, c, d in _PLACE.findall(node.sourceRange())]
    own = [place for place in places if "/torch/" not in place[0]]
    for path, line in own or places:
        return f"{os.path.basename(path)}:{line} (TorchScript)"
    for value in node.inputs():  # a node that the compiler added
        return source_line(value.node())
    return "an unknown line (TorchScript)"


def _is_instance(value: Any, kind: Any) -> bool:
    name, parts = kind.kind(), kind.containedTypes()
    if name in ("OptionalType", "UnionType"):
        return (value is None and name == "OptionalType") or any(_is_instance(value, part) for part in parts)
    if name == "ListType":
        return isinstance(value, list) and all(_is_instance(item, parts[0]) for item in value)
    if name == "TupleType":
        return isinstance(value, tuple) and len(value) == len(parts) and all(map(_is_instance, value, parts))
    if name == "DictType":
        return isinstance(value, dict) and all(all(map(_is_instance, pair, parts)) for pair in value.items())
    if name not in _PYTHON_TYPES:
        raise NotImplementedError(f"a test for {kind}")
    return isinstance(value, _PYTHON_TYPES[name]) and not (name == "IntType" and isinstance(value, bool))


def _tuple(node: Node, *items: Any) -> tuple[Any, ...]:
    kind = node.output().type()
    if not kind.str().startswith("NamedTuple"):
        return items
    outermost = kind.str().removeprefix("NamedTuple(")
    while (flatter := re.sub(r"\([^()]*\)", "", outermost)) != outermost:
        outermost = flatter
    names = re.findall(r"(\w+) : ", outermost)
    return collections.namedtuple(kind.annotation_str.rpartition(".")[2], names)(*items)


def _attribute(node: Node, owner: Any) -> Any:
    value = getattr(owner, node.s("name"))
    if isinstance(value, Unreadable):
        raise NotImplementedError(f"Python cannot read an attribute of type {value.type_name}")
    return value


def _set_attribute(node: Node, owner: Any, value: Any) -> None:
    vars(owner)[node.s("name")] = value


def _new_object(node: Node) -> Any:
    kind: Any = torch.jit._state._get_python_class(node.output().type().qualified_name())
    return types.SimpleNamespace() if kind is None else object.__new__(kind)


def _context(node: Node, _: Any) -> None:
    """`no_grad` and the profiler's blocks change no value."""
    name = node.input().type().qualified_name()
    if not name.startswith("__torch__.torch.autograd."):
        raise NotImplementedError(f"`with {name.rpartition('.')[2]}`")


def _raise(_: Node, message: str, kind: str | None = None) -> None:
    raise torch.jit.Error(f"{kind or 'RuntimeError'}: {message}")


def _python_call(node: Node, *args: Any) -> Any:
    """A function that was marked `torch.jit.ignore`."""
    function = getattr(node.pyobj(), "original_fn", node.pyobj())
    scalars, values = iter(node.scalar_args()), iter(args)
    token = interpreted_line.set(None)
    try:
        return function(*(next(scalars if how == "c" else values) for how in node.cconv()))
    finally:
        interpreted_line.reset(token)


def _method_call(node: Node, owner: Any, *args: Any) -> Any:
    """A call through an interface, which could not be inlined."""
    return getattr(owner, node.s("name")).func.interpreter.run(owner, *args)


# The nodes that have no schema, or need more than their inputs. Each takes the node first.
_PRIMITIVES: dict[str, Callable[..., Any]] = {
    "prim::ListConstruct": lambda _, *items: list(items),
    "prim::TupleConstruct": _tuple,
    "prim::DictConstruct": lambda _, *items: dict(zip(items[::2], items[1::2])),
    "prim::TupleIndex": lambda _, items, index: items[index],
    "prim::TupleSlice": lambda node, items: items[node.i("beg") : node.i("end")],
    "prim::ModuleContainerIndex": lambda _, modules, key: getattr(modules, str(key)),
    "prim::GetAttr": _attribute,
    "prim::SetAttr": _set_attribute,
    "prim::CreateObject": _new_object,
    "prim::EnumName": lambda _, member: member.name,
    "prim::EnumValue": lambda _, member: member.value,
    "prim::isinstance": lambda node, value: any(_is_instance(value, kind) for kind in node.tys("types")),
    "prim::RaiseException": _raise,
    "prim::PythonOp": _python_call,
    "prim::CallMethod": _method_call,
    "prim::fork": lambda node, *args: Interpreter(node.g("Subgraph"), inline=True).run(*args),
    "prim::tolist": lambda _, x, *__: x.tolist(),
    "prim::ConstantChunk": lambda node, x: x.chunk(node.i("chunks"), node.i("dim")),
    "aten::format": lambda _, text, *args: text.format(*args),
    **dict.fromkeys(("prim::Enter", "prim::Exit"), _context),
    **dict.fromkeys(
        ("prim::unchecked_cast", "prim::unchecked_unwrap_optional", "aten::wait"), lambda _, x: x
    ),
    # The real module prints and warns when it is verified.
    **dict.fromkeys(("prim::Uninitialized", "prim::Print", "aten::warn"), lambda *_: None),
}


class Interpreter:
    def __init__(self, graph: Any, inline: bool = False) -> None:
        if inline:
            graph = graph.copy()
            torch._C._jit_pass_inline(graph)
        self._graph = graph  # which owns the nodes
        self._constants: dict[Hashable, Any] = {}

    def run(self, *inputs: Any) -> Any:
        (result,) = _Frame(self).block(self._graph, inputs)
        return result

    def constant(self, key: Hashable, value: Any) -> Any:
        """A graph's tensors are weights, as those of a frozen module plainly are."""

        def weight(leaf: Any) -> Any:
            if not isinstance(leaf, Tensor):
                return leaf
            with torch._C.DisableTorchFunction():
                return nn.Parameter(leaf.detach().clone(), requires_grad=False)

        if key not in self._constants:
            self._constants[key] = map_nest(value, weight, {})
        return map_nest(self._constants[key], lambda leaf: leaf, {})


class _Frame:
    """One run of a graph."""

    def __init__(self, interpreter: Interpreter) -> None:
        self._interpreter = interpreter
        self._values: dict[int, Any] = {}
        self._sizes = TracedSizes()

    def block(self, block: Any, inputs: Iterable[Any]) -> list[Any]:
        self._assign(block.inputs(), inputs)
        for node in block.nodes():
            token = interpreted_line.set(functools.partial(source_line, node))
            try:
                self._assign(node.outputs(), self._results(node, self._read(node.inputs())))
            except (NotImplementedError, TypeError, AttributeError) as error:
                raise Unsupported(
                    f"{node.kind()} at {source_line(node)} cannot be followed: {error}"
                ) from error
            finally:
                interpreted_line.reset(token)
        return self._read(block.outputs())

    def _read(self, names: Iterable[Any]) -> list[Any]:
        return [self._values[name.unique()] for name in names]

    def _assign(self, names: Iterable[Any], values: Iterable[Any]) -> None:
        self._values.update(zip((name.unique() for name in names), values, strict=True))

    def _results(self, node: Node, inputs: list[Any]) -> Sequence[Any]:
        kind, count = node.kind(), node.outputsSize()
        if kind == "prim::If":
            taken, other = node.blocks()
            return self.block(taken if inputs[0] else other, ())
        if kind == "prim::Loop":
            return self._loop(*node.blocks(), *inputs)
        if kind in ("prim::TupleUnpack", "prim::ListUnpack"):
            return inputs[0]
        if kind == "prim::Constant":
            return [self._constant(node.output())]
        result = _PRIMITIVES[kind](node, *inputs) if kind in _PRIMITIVES else self._operator(node, inputs)
        return [result] if count == 1 else result if count else ()

    def _constant(self, value: Any) -> Any:
        if value.type().kind() == "FunctionType":  # left over from inlining
            return None
        return self._interpreter.constant(value.unique(), value.toIValue())

    def _loop(self, body: Any, most_turns: Any, goes_on: Any, *carried: Any) -> Sequence[Any]:
        is_while = type(most_turns) is int and most_turns == sys.maxsize
        if not goes_on:
            return carried
        for turn in range(most_turns) if is_while else counted(most_turns):
            goes_on, *carried = self.block(body, (turn, *carried))  # type: ignore[assignment]
            if not goes_on:
                break
        return carried

    def _operator(self, node: Node, inputs: list[Any]) -> Any:
        if node.schema() == "(no schema)":
            raise NotImplementedError("the interpreter lacks it")
        schema = _schema(node.schema())
        if function := python_operators.find(schema):
            result = function(*inputs)
            return as_float(result) if [str(x.type) for x in schema.returns] == ["float"] else result
        return self._sizes.follow(schema, inputs, tensor_operators.call)
