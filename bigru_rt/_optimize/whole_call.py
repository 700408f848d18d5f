"""Records a whole call as one plan. The batch is the plan's one row, so rows see what they saw before."""

from __future__ import annotations

import contextlib
import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._capture import exactness, steps
from .._capture.arguments import to_array, unwatched
from .._capture.generality import Recordings
from .._capture.noise import KeyedNoise
from .._capture.probes import Probe, Row
from .._capture.python.copier import FollowingCopier
from .._capture.recorder import Recorder
from .._capture.sandbox import ModelCopy, ModelSandbox, inference
from .._capture.self_state import call_with_state
from .._capture.trace import Stop, Trace, Unsupported
from .._capture.verify import TOLERANCE, relative_error
from .._plan import ops
from .._plan.graph import Plan
from .._runtime import Options
from .native_call import NativeCall
from .probes import CallProber
from .structure import Structure, as_tensor, flatten, from_tensor, leaf_kinds, parts_of, unflatten

_KEY = (1.0, 2.0, 3.0, 0.0)  # of the noise with which a call that draws is recorded and verified


def _difference(got: Any, expected: Any) -> float:
    """The largest relative error between two results. Integers must be equal."""
    ours: list[Any] = []
    theirs: list[Any] = []
    if flatten(got, ours) != (structure := flatten(expected, theirs)):
        return np.inf
    error = 0.0
    for kind, *pair in zip(leaf_kinds(structure), ours, theirs):
        a, b = (as_tensor(kind, leaf) for leaf in pair)
        if b.is_floating_point() or b.is_complex():
            error = max(error, relative_error(to_array(a), to_array(b)))
        elif not torch.equal(a, b):
            return np.inf
    return error


class WholeCall:
    """A sandbox's function on `(args, kwargs, state)` of one structure.

    The sandbox holds the function, the places of its state, and the objects among its arguments.
    """

    def __init__(
        self, sandbox: ModelSandbox, structure: Structure, leaves: Sequence[Any], follows_numbers: bool
    ) -> None:
        self._sandbox, self._structure, self._kinds = sandbox, structure, leaf_kinds(structure)
        numbers = [k for k, kind in enumerate(self._kinds) if kind[0] == "number"]
        self._fixed = {} if follows_numbers else {k: leaves[k] for k in numbers}
        example = tuple(as_tensor(kind, leaf).detach() for kind, leaf in zip(self._kinds, leaves))
        counts = [k for k in numbers if follows_numbers and self._kinds[k][1] is int]
        self._prober = CallProber(example, counts, self._accepts)
        self._draws = False
        self._result: Structure = ()  # as last recorded
        self._result_types: list[tuple[torch.dtype, torch.device]] = []

    def _call(self, model: ModelCopy, tensors: Sequence[Tensor], key: Tensor | None) -> Any:
        function, places, objects = model.functions
        leaves = [
            self._fixed[k] if k in self._fixed else from_tensor(kind, x)
            for k, (kind, x) in enumerate(zip(self._kinds, tensors))
        ]
        args, kwargs, state = unflatten(self._structure, iter(leaves), iter(objects))  # type: ignore[call-overload]
        with contextlib.nullcontext() if key is None else KeyedNoise(key):
            return call_with_state(function, places, state, *args, **kwargs)  # type: ignore[arg-type]

    def run(self, row: Row, model: ModelCopy | None = None) -> Any:
        def work(copy: ModelCopy) -> Any:
            result = self._call(copy, [x.clone() for x in row], torch.tensor(_KEY) if self._draws else None)
            leaves: list[Any] = []  # the copy is put back, and with it any state in the result
            structure = flatten(result, leaves)
            return unflatten(structure, (x.clone() if isinstance(x, Tensor) else x for x in leaves))

        if model is None:
            return self._sandbox.run(work)
        with inference():
            return work(model)

    def _accepts(self, row: Row) -> bool:
        try:
            self._sandbox.run(lambda copy: self._call(copy, [x.clone() for x in row], None))
        except Exception:
            return False
        return True

    def _record(self, probe: Probe, stop: Stop | None) -> tuple[Plan, Trace]:
        trace = Trace(list(probe.sizes), stop=stop)
        recorder = Recorder(self._sandbox.fresh(FollowingCopier), trace)
        shapes = [*self._prober.shapes(), *[(len(_KEY),)] * self._draws]
        inputs = [ops.given(shape, index) for index, shape in enumerate(shapes)]
        with inference():
            tensors = [x.clone() for x in (*probe.row, *[torch.tensor(_KEY)] * self._draws)]
            for k, (x, node) in enumerate(zip(tensors, inputs)):
                recorder.give(x, node)
                if not x.is_floating_point() and x.element_size() > 2:
                    exactness.require_input(trace, node, "an argument")
                trace.has_float64 |= x.dtype == torch.float64 and k not in self._fixed
            with recorder.recording():
                result, state = self._call(recorder.model, tensors, tensors[-1] if self._draws else None)
                leaves: list[Any] = []
                self._result = ("sequence", tuple, flatten(result, leaves, True), flatten(state, leaves))
                results = [as_tensor(kind, leaf) for kind, leaf in zip(leaf_kinds(self._result), leaves)]
                outputs = [recorder.node_of(x) for x in results]
            with unwatched():
                self._result_types = [(x.dtype, x.device) for x in results]
        for part in parts_of(self._result):
            if part[0] == "object":
                raise Unsupported(f"it returns a {type(part[1].value).__name__}")
        return steps.forward_plan(trace, inputs, outputs), trace

    def _native(self, plan: Plan, options: Options) -> NativeCall:
        options = replace(options, expected_lengths=tuple(self._prober.example.sizes))
        return NativeCall(plan, options, self._kinds, self._fixed, self._result, self._result_types)

    def _outcome(self, native: NativeCall, probe: Probe, model: ModelCopy | None = None) -> str | None:
        """Why the plan does not take the probe, or None if it does. Raises if its result is wrong."""
        expected = self.run(probe.row, model)
        leaves = [
            self._fixed.get(k, from_tensor(*pair)) for k, pair in enumerate(zip(self._kinds, probe.row))
        ]
        got, reason = native.call(leaves, probe.sizes, _KEY)
        if reason is None and (error := _difference(got, expected)) > TOLERANCE:
            noise = _difference(self.run(probe.row, self._sandbox.nudged()), expected)
            if error > TOLERANCE + 30 * noise or error == np.inf:
                raise Unsupported("the recording differs from the function")
        return reason

    def _attempts(self, options: Options) -> Iterator[Callable[[], NativeCall]]:
        def following() -> ModelCopy:
            return self._sandbox.fresh(FollowingCopier)

        def agrees(plan: Plan, probe: Probe) -> bool:
            with contextlib.suppress(Unsupported):
                return self._outcome(self._native(plan, options), probe, following()) is None
            return False

        def attempt(probe: Probe, other: Probe) -> NativeCall:
            recordings = Recordings(
                self._record, lambda x: self.run(x.row, following()), agrees, probe, other
            )
            native = self._native(recordings.general_plan(), options)
            if reason := self._outcome(native, self._prober.example):
                raise Unsupported(reason)
            reasons = [self._outcome(native, each) for each in self._prober.with_other_contents()]
            if reasons and all(reasons):
                raise Unsupported(reasons[0])
            for each in self._prober.with_other_sizes():
                self._outcome(native, each)
            return native

        return (lambda pair=pair: attempt(*pair) for pair in self._prober.for_recording())

    def compiled(self, options: Options, draws: bool) -> NativeCall:
        """Raises Unsupported, with the first reason that it met."""
        self._draws, failures = draws, []
        for attempt in self._attempts(options):
            try:
                return attempt()
            except MemoryError:
                raise
            except Exception as error:
                failures.append(
                    str(error) if isinstance(error, Unsupported) else f"recording it raised {error!r}"
                )
        raise Unsupported(failures[0])

    def gain(self, native: NativeCall, leaves: Sequence[Any]) -> float:
        """How many times as fast the plan is, on the example."""
        example = self._prober.example

        def seconds(job: Callable[[], Any]) -> float:
            begun = time.perf_counter()
            job()
            return time.perf_counter() - begun

        theirs = self._sandbox.run(
            lambda copy: seconds(lambda: self._call(copy, [x.clone() for x in example.row], None))
        )
        return theirs / min(seconds(lambda: native.call(leaves, example.sizes, _KEY)) for _ in range(2))
