"""Watches a model's PyTorch calls and builds the same computation from nodes."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from .._plan import build, ops
from .._plan.graph import Node, ordered
from .._plan.sizes import Real
from . import exactness, host_calls, host_reads, noise
from .aliases import Alias, Aliases, is_lens, storage_of, unsupported
from .arguments import map_arguments, name_of, to_array, unwatched
from .guessed_shapes import GuessedShapes
from .hidden_calls import HiddenCalls
from .host_calls import HostCall, Operand, tensors_in
from .numbers import Traced, as_node, escaped, plain, source_of
from .python.arrays import TracedArray
from .rules import COMPLEX_RULES, RULES, Call, Index, call
from .rules.arithmetic import converted
from .rules.creation import assembled, has_contents
from .sandbox import ModelCopy
from .trace import Trace, Unsupported, active, call_site

_NO_MEANING = {"device", "dtype", "requires_grad", "memory_format", "layout", "pin_memory", "non_blocking",
               "inplace", "out", "copy"}  # fmt: skip
_RENAMED = {"axis": "dim", "keepdims": "keepdim"}
_AUGMENTED = {
    f"__i{op}__": f"__{op}__" for op in "add sub mul div truediv floordiv mod pow and or xor".split()
}
_AT_ANY_SIZE = ("Dimension out of range", "view size is not compatible")  # errors of rank and of layout
_JOINS = {"cat", "concat", "concatenate"}
_RELABELS = {"squeeze", "unsqueeze", "t", "transpose", "swapaxes", "detach", "requires_grad"}  # in place
_ABOUT_NO_VALUE = {"dim", "ndimension", "is_floating_point", "is_complex", "is_contiguous", "element_size",
                   "data_ptr", "storage_offset", "get_device", "is_inference",
                   "type", "__repr__", "__format__", "__hash__", "is_shared", "is_pinned", "is_signed",
                   "_has_compatible_shallow_copy_type", "cudnn_is_acceptable", "result_type",
                   "_cudnn_rnn_flatten_weight"}  # fmt: skip


def _unwrapped(leaf: Any) -> Any:
    return leaf.tensor if isinstance(leaf, TracedArray) else leaf


def _nodes_in(value: Any) -> list[Node]:
    if isinstance(value, (list, tuple)):
        return [node for item in value for node in _nodes_in(item)]
    return [] if value is None else [value]


class Recorder(TorchFunctionMode):
    def __init__(self, model: ModelCopy, trace: Trace, noise_key: Tensor | None = None) -> None:
        super().__init__()
        self._noise = noise.keyed(noise_key)
        self.model, self.survey, self.trace = model, model.survey(), trace
        self.aliases = Aliases(trace, self.survey.tensors)
        self._guessed = GuessedShapes(trace)
        # Such a model is run in float32 throughout. In any other, a narrow float is there to round.
        weights = (x for x in self.survey.tensors if isinstance(x, nn.Parameter))
        self._is_half = any(x.is_floating_point() and x.element_size() < 4 for x in weights)

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        token = active.set(self.trace)
        try:
            with HiddenCalls(self.trace, self.aliases), self, self._noise:
                yield
        finally:
            active.reset(token)

    def give(self, tensor: Tensor, node: Node) -> None:
        """Says what a tensor from outside holds."""
        with unwatched():
            self.aliases.define(tensor, node)

    def feed(self, token: Tensor, phase: int) -> None:
        """Says that a tensor holds the token of a step, and begins that step."""
        if phase != self.trace.phase:
            self.trace.phase, self._fed = phase, Node("fed", (), (), {"phase": phase})
        with unwatched():
            if self.aliases.knows(token):
                self.aliases.write(token, self._fed)
            else:
                self.aliases.define(token, build.expand(self._fed, token.shape))

    def node_of(self, tensor: Tensor) -> Node:
        with unwatched():
            node = self.aliases.read(tensor)
            if tensor.numel() == 1 and not tensor.is_complex():
                self.trace.scalars[node] = tensor.item()
            return node

    def _symbolic(self, leaf: Any) -> Any:
        if isinstance(leaf, Tensor):
            return self.node_of(leaf)
        if isinstance(leaf, Traced):
            source = source_of(leaf)
            return as_node(source) if isinstance(source, Real) else source
        return leaf.item() if isinstance(leaf, np.generic) else leaf

    def _key(self, key: Any) -> Any:
        def entry(item: Any) -> Any:
            if isinstance(item, slice) and type(item.stop) is int and not self.trace.phase:
                start, step = self._symbolic(item.start), self._symbolic(item.step)
                return slice(start, self.trace.counted(item.stop), step)
            if isinstance(item, Tensor):
                is_mask = item.dtype in (torch.bool, torch.uint8)
                return Index(self.node_of(item), is_mask, int(item.count_nonzero()) if is_mask else 0)
            if isinstance(item, (list, range)) or getattr(item, "ndim", 0) > 0:
                values = torch.as_tensor(map_arguments(list(item), plain))
                symbolic = map_arguments(list(item), self._symbolic)
                return Index(assembled(symbolic), values.dtype == torch.bool, int(values.count_nonzero()))
            return map_arguments(item, self._symbolic)

        return tuple(map(entry, key)) if isinstance(key, tuple) else entry(key)

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self.trace.site = call_site() if self.trace.has_loops else None
        with torch._C._DisableTorchDispatch():
            return self._call(function, *map_arguments((args, kwargs or {}), _unwrapped))

    def _call(self, function: Any, args: Any, kwargs: Any) -> Any:
        name = name_of(function)
        real_args, real_kwargs = map_arguments((args, kwargs), plain)

        def run() -> Any:
            try:
                return function(*real_args, **real_kwargs)
            except (IndexError, RuntimeError) as error:
                self._note_error(error, args, kwargs)
                raise

        if name in host_reads.OF_SIZES or name.endswith(("_like", "_as")):
            for tensor in tensors_in([args, kwargs]):
                self._guessed.rely_on(self.node_of(tensor))
        if name in host_reads.NAMES and args and isinstance(args[0], Tensor):
            return host_reads.read(self.trace, name, self.node_of(args[0]), run(), real_args, real_kwargs)
        if name == "__set__":
            if function.__self__.__name__ == "data":
                self.node_of(args[1])
                run()
                self.aliases.bind(args[0], self.aliases.of(args[1]))
                return None
            return run()
        is_property = getattr(function, "__name__", "") == "__get__"
        if (is_property and name not in (*RULES, "imag", "mH", "H")) or (name in _ABOUT_NO_VALUE - {"type"}):
            return run()
        return self._operation(function, name, args, kwargs, run)

    def _note_error(self, error: Exception, args: Any, kwargs: Any) -> None:
        """The model may catch it and go on, which is a branch on whatever made the call fail."""
        if any(words in str(error) for words in _AT_ANY_SIZE):
            return
        what = f"a caught {type(error).__name__}"
        for tensor in tensors_in([args, kwargs]):
            node = self.node_of(tensor)
            if isinstance(error, IndexError) and tensor.dtype in (torch.int32, torch.int64):
                self.trace.pin(node, tensor, what)
            for dim in node.shape:
                self.trace.assume_equal(dim, self.trace.value(dim), what)
        map_arguments((args, kwargs), escaped)

    def _operation(self, function: Any, name: str, args: Any, kwargs: Any, run: Callable[[], Any]) -> Any:
        in_place = name in _AUGMENTED or (name.endswith("_") and not name.endswith("__"))
        base = _AUGMENTED.get(name, name.removesuffix("_") if in_place else name)
        first = args[0] if args else kwargs.get("input")
        target = first if in_place or kwargs.get("inplace") or name == "__setitem__" else kwargs.get("out")
        if name in ("__getitem__", "__setitem__"):
            operands = [self.node_of(first), self._key(args[1]), *map_arguments(args[2:], self._symbolic)]
        else:
            operands = list(map_arguments(args, self._symbolic))
        options = {
            _RENAMED.get(k, k): map_arguments(v, self._symbolic)
            for k, v in kwargs.items()
            if k not in _NO_MEANING
        }
        if "input" in options and not operands:
            operands = [options.pop("input")]
        for tensor in tensors_in(target):
            self.node_of(tensor)
        before = self._host_form(function, name, args, kwargs, target)
        result = run()
        outputs = tensors_in(result if target is None else target)
        if not outputs and not (isinstance(result, (bool, int, float)) and tensors_in([args, kwargs])):
            return result
        if base.startswith(("empty", "new_empty")) or (base == "new" and not has_contents(args)):
            result.zero_()  # what the plan gives
        call.set(
            Call(
                map_arguments(args or (first,), plain), kwargs, result if target is None else target, function
            )
        )
        try:
            exactness.require_exact_scalars([args, kwargs], outputs)
            module = getattr(function, "__module__", None) or "torch"
            if not module.startswith(("torch", noise.__name__)) or module.startswith("torch._ops"):
                raise Unsupported("not one of PyTorch's own functions")
            is_complex = any(tensor.is_complex() for tensor in tensors_in([args, kwargs, result]))
            return self._lowered(
                COMPLEX_RULES if is_complex else RULES, base, first, target, operands, options, result
            )
        except Exception:
            if base in _RELABELS and target is not None:
                raise
        return self._left_to_pytorch(*before, first, target, result)

    def _lowered(
        self, rules: dict, name: str, first: Any, target: Any, operands: list, options: dict, result: Any
    ) -> Any:
        aliases = self.aliases
        if name == "__setitem__":
            lens, value = rules[name](aliases.of(first).lens, *operands)
            if aliases.shows(call.get().args[2], aliases.of(first).cell, lens):
                return None  # the second half of `x[key] += y`
            given = call.get().args[2]
            source = given.dtype if isinstance(given, Tensor) else torch.tensor(given).dtype
            return aliases.write(first, converted(value, source, first.dtype), lens)
        rule, outputs = rules[name], tensors_in(result)
        if not outputs:
            return host_reads.outcome(self.trace, rule(*operands, **options), result)
        known: list[Any] = []
        map_arguments((operands, options), lambda x: known.append(getattr(x, "node", x)))
        known = [x for x in known if isinstance(x, Node)]
        is_view = isinstance(first, Tensor) and first.numel() and storage_of(outputs[0]) == storage_of(first)
        if is_view and (target is None or name in _RELABELS):
            alias = aliases.of(first)
            lenses = self._checked(rule(alias.lens, *operands[1:], **options), outputs)
            if all(map(is_lens, lenses)):
                for tensor, lens in zip(outputs, lenses):
                    if tensor is not first or lens is not alias.lens:
                        aliases.bind(tensor, Alias(alias.cell, lens))
                # An index from a tensor may come from the last turn.
                if name == "__getitem__" and len(known) > 1:
                    self._note_turn([aliases.read(result)], known)
                return result
        nodes = self._checked(rule(*operands, **options), outputs)
        nodes = [self._in_dtype(node, tensor.dtype, known) for tensor, node in zip(outputs, nodes)]
        self._note_turn(nodes, known)
        for tensor, node in zip(outputs, nodes):
            if target is None:
                aliases.define(tensor, node)
            else:
                aliases.write(tensor, node)
        if (
            name in _JOINS
            and target is None
            and len(first) == 2
            and self.trace.has_loops
            and not self.trace.phase
        ):
            axis = options.get("dim", operands[1] if len(operands) > 1 else 0)
            if first[0].dtype == first[1].dtype and not result.is_complex() and first[1].numel():
                aliases.grow(result, first[0], first[1], axis)
        return result

    def _in_dtype(self, node: Node, dtype: torch.dtype, operands: list[Node]) -> Node:
        """A result as its dtype holds it."""
        if dtype.is_floating_point:
            return exactness.rounded(node, dtype) if dtype.itemsize < 4 and not self._is_half else node
        if dtype == torch.bool or dtype.is_complex:
            return node
        given = tensors_in([call.get().args, call.get().options])
        of_integers = not any(x.is_floating_point() for x in given)
        may_grow = exactness.require_integers(self.trace, node, operands, of_integers)
        return exactness.wrapped(node, dtype) if may_grow and dtype.itemsize < 4 else node

    def _note_turn(self, results: list[Node], operands: list[Node]) -> None:
        if self.trace.site is not None and not self.trace.phase:
            known = exactness.sources_of(self.trace, operands)
            made = (x for x in ordered(results, known) if x.inputs and x.op not in ("view", "reshape"))
            for index, node in enumerate(made):
                self.trace.loops.note((self.trace.site, index), node)

    def _checked(self, lowered: Any, outputs: list[Tensor]) -> list[Node]:
        nodes = _nodes_in(lowered)
        if [ops.concrete(node.shape, self.trace.symbols) for node in nodes] != [
            (*x.shape, *[2] * x.is_complex()) for x in outputs
        ]:
            raise Unsupported("the rule gives another shape than PyTorch")
        return nodes

    def _host_form(
        self, function: Any, name: str, args: Any, kwargs: Any, target: Any
    ) -> tuple[HostCall, list[Node], list[Any], str]:
        """The call as PyTorch would repeat it. Taken before it runs, since it may write to its operands."""
        nodes: list[Node] = []
        values: list[Any] = []

        def placed(leaf: Any) -> Any:
            source = self._symbolic(leaf)
            if not isinstance(source, Node):
                return source
            if isinstance(leaf, nn.Parameter) and leaf is not target and source.op == "const":
                return leaf
            nodes.append(source)
            values.append(leaf.clone() if leaf is target else leaf)
            if isinstance(leaf, Tensor):
                return Operand(len(nodes) - 1, source.shape, leaf.dtype, leaf.device)
            return Operand(len(nodes) - 1, (), type(plain(leaf)))

        def repeat(args: Any, kwargs: Any) -> list[Tensor]:
            result = function(*args, **kwargs)
            return tensors_in(args[0] if result is None else result) or [torch.tensor(result)]

        arguments = map_arguments((args, {k: v for k, v in kwargs.items() if k != "out"}), placed)
        return HostCall(repeat, arguments, function), nodes, values, host_calls.describe(function, name)

    def _left_to_pytorch(
        self,
        host: HostCall,
        operands: list[Node],
        values: list[Any],
        label: str,
        first: Any,
        target: Any,
        result: Any,
    ) -> Any:
        outputs = tensors_in(result if target is None else target) or [torch.tensor(result)]
        try:
            arrays = [to_array(torch.as_tensor(plain(value))) for value in values]
            if all(map(self.trace.is_constant, operands)) and host.is_repeatable(arrays, outputs):
                nodes = [ops.const(to_array(tensor).copy()) for tensor in outputs]
            else:
                shapes = host_calls.probe_shapes(self.trace, host, operands, arrays)
                nodes = host_calls.host_nodes(host, operands, shapes, label)
                if host.shapes_follow_values(arrays, self.trace.symbols, outputs):
                    self._guessed.add(nodes)
            if [ops.concrete(x.shape, self.trace.symbols) for x in nodes] != [
                to_array(x).shape for x in outputs
            ]:
                raise Unsupported("it gives another shape when called again")
        except (Unsupported, ops.PlanError) as error:
            nodes = [unsupported(f"{label}: {error}", to_array(tensor).shape) for tensor in outputs]
        if target is None and not tensors_in(result):
            return host_reads.outcome(self.trace, nodes[0], result)
        for tensor, node in zip(outputs, nodes):
            if target is None or self.aliases.of(tensor).lens.rank != node.rank:
                self.aliases.define(tensor, node)
            else:
                self.aliases.write(tensor, node)
        self._note_turn(nodes, operands)
        return result
