"""A whole call as a function of tensors, which can be run or recorded.

The batch is the plan's one row, so its rows see each other and their padding as they did before.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._capture import exactness, steps
from .._capture.aliases import storage_of
from .._capture.arguments import unwatched
from .._capture.generality import Recording
from .._capture.host_calls import tensors_in
from .._capture.noise import TRIAL_KEY, keyed
from .._capture.numbers import traced
from .._capture.probes import Probe, Row
from .._capture.python.copier import FollowingCopier
from .._capture.recorder import Recorder
from .._capture.sandbox import ModelCopy, ModelSandbox, Snapshot, Survey, inference
from .._capture.self_state import Place, call_with_state
from .._capture.trace import Stop, Trace, Unsupported
from .._plan import ops
from .._plan.graph import Node, ordered
from .._plan.sizes import Shape
from .changes import Changes
from .comparing import difference
from .native_call import Results
from .structure import Structure, as_tensor, flatten, from_tensor, leaf_kinds, objects_in, parts_of, unflatten


def _shares_memory(tensors: Sequence[Tensor], others: Sequence[Tensor]) -> bool:
    distinct = {id(x): x for x in (*tensors, *others) if x.numel()}.values()
    storages = [storage_of(x) for x in distinct]
    return any(storages.count(storage_of(x)) > 1 for x in tensors if x.numel())


class _Touched(TorchFunctionMode):
    def __init__(self, seen: list[Any]) -> None:
        super().__init__()
        self._seen = seen

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        self._seen += tensors_in([args, kwargs])
        return function(*args, **(kwargs or {}))


class _Unused(Tensor):
    @classmethod
    def __torch_function__(cls, *_: Any, **__: Any) -> Any:
        raise LookupError("only some calls use one of the tensors")


class CallModel:
    """A private copy of a function, for `(args, kwargs, state)` of one structure.

    Its outcome is `(result, written state, changed arguments)`.
    """

    def __init__(
        self, function: Callable[..., Any], places: Sequence[Place], structure: Structure, draws: bool
    ) -> None:
        self.sandbox = ModelSandbox(function, tuple(places), tuple(objects_in(structure)), evaluating=False)
        self.kinds, self.draws, self._structure = leaf_kinds(structure), draws, structure
        self.fixed: dict[int, Any] = {}  # the numbers among the leaves that are taken as constants
        self.unused: set[int] = set()
        self._last: tuple[Row | None, Any] = None, None  # a probe that is accepted is compared next
        self.results: dict[Trace, Results] = {}

    def example(self, leaves: Sequence[Any]) -> Row:
        """Also finds the tensors that the call does not touch, such as state that it only overwrites."""
        row = tuple(as_tensor(kind, leaf).detach() for kind, leaf in zip(self.kinds, leaves))
        scripts = (torch.jit.ScriptFunction, torch.jit.ScriptModule, torch._C.ScriptMethod)
        if any(isinstance(x, scripts) for x in self.sandbox.survey.reached.values()):
            return row  # what they touch cannot be seen
        given, seen = [x.clone() for x in row], list[Any]()

        def work(copy: ModelCopy) -> None:
            with _Touched(seen):
                outcome = self.call(copy, given)
            flatten(outcome, seen, whole=True)

        self.sandbox.run(work)
        touched = set(map(id, seen))
        unused = {k for k, x in enumerate(given) if self.kinds[k][0] == "tensor" and id(x) not in touched}
        if not unused:
            return row
        expected, self.unused = self.run(row), unused
        reduced = tuple(torch.zeros(()) if k in unused else x for k, x in enumerate(row))
        if self.accepts(reduced) and difference(self.run(reduced), expected) == 0:
            return reduced
        self.unused = set()
        return row

    def leaves(self, tensors: Sequence[Tensor]) -> list[Any]:
        pairs = enumerate(zip(self.kinds, tensors))
        return [self.fixed[k] if k in self.fixed else from_tensor(*pair) for k, pair in pairs]

    def _given(self, model: ModelCopy, tensors: Sequence[Tensor]) -> tuple[Any, Any, Any]:
        with unwatched():
            tensors = [x.as_subclass(_Unused) if k in self.unused else x for k, x in enumerate(tensors)]
        return unflatten(self._structure, iter(self.leaves(tensors)), iter(model.functions[2]))

    def prepared(self, model: ModelCopy, tensors: Sequence[Tensor]) -> Callable[[], Any]:
        """The function's own work, with none of ours."""
        args, kwargs, state = self._given(model, tensors)
        return functools.partial(call_with_state, *model.functions[:2], state, *args, **kwargs)

    def call(self, model: ModelCopy, tensors: Sequence[Tensor]) -> tuple[Any, ...]:
        function, places, objects = model.functions
        args, kwargs, before = self._given(model, tensors)
        arguments, state = Changes(args, kwargs, objects), Changes(before, {}, objects)
        result, after = call_with_state(function, places, before, *args, **kwargs)
        written = {k: x for k, x in enumerate(after) if x is not before[k] or state.has_changed(k)}
        return result, written, arguments.found()

    def following(self) -> ModelCopy:
        return self.sandbox.fresh(FollowingCopier)

    def run(self, row: Row, model: ModelCopy | None = None) -> Any:
        def work(copy: ModelCopy) -> Any:
            with keyed(torch.tensor(TRIAL_KEY) if self.draws else None):
                outcome = self.call(copy, [x.clone() for x in row])
            leaves: list[Any] = []  # the copy is put back, and with it any state in the outcome
            structure = flatten(outcome, leaves, whole=True)
            return unflatten(structure, (x.clone() if isinstance(x, Tensor) else x for x in leaves))

        if model is not None:
            with inference():
                return work(model)
        if self._last[0] is not row:
            self._last = row, self.sandbox.run(work)
        return self._last[1]

    def accepts(self, row: Row) -> bool:
        try:
            self.run(row)
        except (Unsupported, MemoryError):
            raise
        except Exception:
            return False
        return True

    def returns_views(self, row: Row) -> bool:
        """Whether a write to a tensor of the outcome would show in another. A plan's outputs are apart."""

        def work(copy: ModelCopy) -> bool:
            leaves: list[Any] = []
            flatten(self.call(copy, given := [x.clone() for x in row]), leaves, whole=True)
            return _shares_memory(
                [x for x in leaves if isinstance(x, Tensor)], [*given, *copy.survey().tensors]
            )

        return self.sandbox.run(work)

    def record(self, shapes: Sequence[Shape], probe: Probe, stop: Stop | None) -> Recording:
        trace, model = Trace(list(probe.sizes), stop=stop), self.following()
        trace.spells = True
        shapes = [*shapes, *[(len(TRIAL_KEY),)] * self.draws]
        inputs = [ops.given(shape, index) for index, shape in enumerate(shapes)]
        function, places, objects = model.functions
        survey = Survey([function, objects], of_copy=True, skipped=[(x.owner, x.name) for x in places])
        before = Snapshot(survey, survey.tensors)
        with inference():
            tensors = [x.clone() for x in (*probe.row, *[torch.tensor(TRIAL_KEY)] * self.draws)]
            recorder = Recorder(model, trace, tensors[-1] if self.draws else None)
            for k, (x, node) in enumerate(zip(tensors, inputs)):
                recorder.give(x, node)
                if not x.is_floating_point() and x.element_size() > 2:
                    exactness.require_input(trace, node, "an argument")
                trace.has_float64 |= x.dtype == torch.float64 and k not in self.fixed
            with recorder.recording():
                outputs = self._outputs(recorder, self.call(model, tensors), tensors, inputs)
        if not before.holds():
            raise Unsupported("some calls change the model")
        return steps.forward_plan(trace, inputs, outputs), trace

    def _outputs(
        self, recorder: Recorder, outcome: Any, given: list[Tensor], inputs: list[Node]
    ) -> list[Node]:
        leaves: list[Any] = []
        structure, trace = flatten(outcome, leaves, stack=True, whole=True), recorder.trace
        for part in parts_of(structure):
            if part[0] == "object":
                raise Unsupported(f"it returns a {type(part[1].value).__name__}")
        kinds = leaf_kinds(structure)
        leaves = [traced(x, trace.counted(x), trace) if type(x) is int else x for x in leaves]
        tensors = [as_tensor(kind, leaf) for kind, leaf in zip(kinds, leaves)]
        outputs = [recorder.node_of(x) for x in tensors]
        places = {id(x): k for k, (x, kind) in enumerate(zip(given, self.kinds)) if kind[0] == "tensor"}
        passed = {n: places[id(x)] for n, x in enumerate(tensors) if id(x) in places}
        passed = {n: k for n, k in passed.items() if outputs[n] is inputs[k]}
        with unwatched():
            self.results[trace] = Results(structure, [(x.dtype, x.device) for x in tensors], passed)
            for kind, tensor, node in zip(kinds, tensors, outputs):
                if (
                    tensor.dtype == torch.float64
                    and id(tensor) not in places
                    and not self._is_from_float32(node)
                ):
                    raise Unsupported(f"it returns a float64 {kind[0]}, and a plan has float32")
        return [node for n, node in enumerate(outputs) if n not in passed] or [ops.const(0)]

    def _is_from_float32(self, node: Node) -> bool:
        """Such a value has been through a weight or a float32 input, and is no more exact than they are."""

        def is_narrow(source: Node) -> bool:
            if source.op != "given" or source["index"] >= len(self.kinds):
                return source.op == "const" and source["value"].size > 1
            return self.kinds[source["index"]][:2] == ("tensor", torch.float32)

        return any(map(is_narrow, ordered([node])))
