"""The steps of a stream, and how they line up with its signal."""

from __future__ import annotations

import bisect
import hashlib
import math
from collections.abc import Hashable, Sequence
from functools import cached_property
from typing import NamedTuple

from .. import build, ops
from ..graph import Node, Plan
from ..optimise import optimise
from ..rewriting import Facts, rewrite
from ..sizes import Dim, product, symbol
from .derivation import Derivation, input_width
from .known import frame_shape
from .lengths import Length, Lengths, NotCausal, is_about_sizes
from .step import StepBuilder
from .tracks import Reading, Still, Track, common_block

_FEW_FILTERS = 16  # a linear layer so narrow may add in another order than the convolution of a run of steps


class Timing(NamedTuple):
    """Step k takes `hop` frames from frame `k * hop - lead` on, and gives `rate` from `k * rate - lag` on.

    Frames that the signal does not have are zeros going in, and are dropped coming out.
    """

    input_width: int  # floats in a frame: those of all inputs, side by side
    output_width: int
    hop: int
    lead: int
    rate: int
    lag: int
    first_step: int  # at most 0; steps below 0 run before the first frame
    steady_step: int  # the first that may use the steady form, if it has all its frames
    # A signal of n frames has `n // hop * rate + final_lengths[n % hop]` frames of output,
    # and takes `n // hop + final_steps[n % hop]` steps.
    final_lengths: tuple[int, ...]
    final_steps: tuple[int, ...]
    delay: int  # the most frames of output that wait for a flush

    def steps_after(self, fed: int) -> int:
        return (fed + self.lead) // self.hop

    def steps_in_all(self, fed: int) -> int:
        return max(self.steps_after(fed), fed // self.hop + self.final_steps[fed % self.hop]) if fed else 0

    def given_after(self, fed: int) -> int:
        return max(self.steps_after(fed) * self.rate - self.lag, 0)

    def given_in_all(self, fed: int) -> int:
        length = fed // self.hop * self.rate + self.final_lengths[fed % self.hop]
        return max(self.given_after(fed), length) if fed else 0


class Field(NamedTuple):
    """Where one of the plan's inputs or outputs lies in a frame, or if it is a summary, in that."""

    time_axis: int | None
    shape: tuple[int, ...]  # without the time axis
    columns: slice


def _fields(nodes: Sequence[Node], lengths: Lengths, apart: bool) -> list[Field]:
    fields, ends = [], [0, 0]
    for node in nodes:
        time, shape = lengths.time_axis(node), frame_shape(node, lengths)
        part = apart and time is None
        fields.append(Field(time, shape, slice(ends[part], ends[part] + math.prod(shape))))
        ends[part] += math.prod(shape)
    return fields


def _single_window(node: Node, _: Facts) -> Node | None:
    """A convolution with one result is a linear layer, which starts sooner."""
    if node.op != "convolution" or product(node.shape[:-1]) != 1 or node["pool"] != (1, 1):
        return None
    x, weight, bias = node.inputs
    groups, filters = ops.concrete(weight.shape[:2], ())
    if groups != 1 or filters <= _FEW_FILTERS:
        return None
    for axis, taps, gap in zip((-3, -2), weight.shape[2:4], node["dilation"]):
        x = build.narrow(x, axis, 0, taps, gap)
    matrix = build.flatten(build.select(weight, 0, 0), 1)
    return build.reshape(ops.linear(build.flatten(x), matrix, bias, node["activation"]), node.shape)


def _input_apart(node: Node, _: Facts) -> Node | None:
    """Only a GRU's fused step adds in the order of its sequence, which a run of steps uses."""
    if node.op != "recurrent_step" or len(node.inputs) == 4 or node["cell"] == "gru":
        return None
    gates, state, weight, bias, x, input_weight = node.inputs
    return ops.recurrent_step(ops.linear(x, input_weight, gates), state, weight, bias, cell=node["cell"])


class _Form:
    """One kind of step, before it is optimised."""

    def __init__(self, whole: Plan, lengths: Lengths, step: StepBuilder) -> None:
        self.step, derivation = step, Derivation(lengths, step)
        derivation.take_inputs(whole.inputs)
        guards = [guard for guard in whole.effects if not is_about_sizes(guard)]
        derivation.derive([*whole.outputs, *(guard.inputs[0] for guard in guards)])
        outputs = [derivation[x] for x in whole.outputs]
        self.tests = derivation.guards
        for guard in guards:
            test = derivation[guard.inputs[0]]
            assert isinstance(test, Still)
            self.tests.append((test, guard["reason"]))

        sequences = [x for x in outputs if isinstance(x, Track)]
        if len({x.length for x in sequences}) > 1:
            raise NotCausal("its outputs differ in length; pad them to one length, or compile each alone")
        self.length = sequences[0].length if sequences else Length(0, (0,) * step.hop)
        self.lag, self.frames = 0, build.full((0,), 0)
        if sequences:
            span = common_block(step, self.length, sequences, max(step.certain_lag(self.length), 0))
            blocks = [build.flatten(x.at(span), 1) for x in sequences]
            self.lag, self.frames = -span.first, build.flatten(build.concat(blocks, 1))

        summaries = [x for x in outputs if isinstance(x, Still)]
        joined = build.concat([build.full((0,), 0), *(build.flatten(x.node) for x in summaries)], 0)
        self.summary = Still.of(joined, summaries)
        step.updates[step.slot(joined.shape)] = joined

    @property
    def lags(self) -> tuple[int, ...]:
        return self.lag, self.summary.ready, *sorted(reading.lag for reading in self.summary.readings)

    def final_steps(self, frames: int, readings: set[Reading]) -> int:
        return max([1 + self.summary.ready, *(reading.steps(frames) for reading in readings)])


class FramePlan:
    """The streaming form of an optimised forward pass. Raises NotCausal if it has none.

    Each step is a forward plan. Its inputs are the frames, the clock (the step's number, and the frames that
    remain) and the slots. Its outputs are the frames and the slots' next values. The last slot is the
    summary: it and the guards are needed only in the last step of a call, and no step reads it.

    Of the guards on the signal's length, the steps check only an upper limit. The rest is left to the caller.
    """

    def __init__(self, whole: Plan) -> None:
        if whole.input_symbols != 1:
            raise NotCausal("its inputs do not have exactly one axis that can grow")
        if whole.symbols != 1:
            raise NotCausal("it reads a size from a tensor, as packing a sequence does")
        self.whole, self._lengths = whole, Lengths(whole)
        self.length_guards = [guard for guard in whole.effects if is_about_sizes(guard)]
        self._width = input_width(whole, self._lengths)
        # The first step takes as few frames as it can, so that strides add no delay of their own.
        lags = self._dry_run(0, {}).lags
        leads = range(1, self._lengths.hop)
        self._lead = bisect.bisect(leads, False, key=lambda lead: self._dry_run(lead, {}).lags != lags)
        self._constants: dict[Hashable, Node] = {}
        self._histories: dict[Hashable, int] = {}
        self.timing = self._timing(self._dry_run(self._lead, self._histories))
        self.inputs = _fields(whole.inputs, self._lengths, apart=False)
        self.outputs = _fields(whole.outputs, self._lengths, apart=True)
        self.longest, self.shortest = self._lengths.longest, self._lengths.shortest()

    def _dry_run(self, lead: int, histories: dict[Hashable, int]) -> _Form:
        return _Form(
            self.whole, self._lengths, StepBuilder(self._lengths.hop, lead, self._width, True, 1, histories)
        )

    def _timing(self, form: _Form) -> Timing:
        step, length, phases = form.step, form.length, range(form.step.hop)
        for_outputs = {*form.summary.readings, *([Reading(length, form.lag)] if length.rate else [])}
        for_all = for_outputs.union(*(test.readings for test, _ in form.tests))
        done = [(frames + step.lead) // step.hop for frames in phases]
        held = [length.at(frames) - done[frames] * length.rate + form.lag for frames in phases]
        # A summary counts the frames of its input that it has yet to cover.
        behind = [max(form.summary.ready, 0) * step.hop] + [
            -((done[frames] * rate - lag - length.at(frames)) * step.hop // rate)
            for frames in phases
            for length, lag in form.summary.readings
            for rate in [length.rate]
        ]
        return Timing(
            self._width,
            product(form.frames.shape) // max(length.rate, 1),  # type: ignore[arg-type]
            step.hop,
            step.lead,
            length.rate,
            form.lag,
            step.first_step,
            step.steady_step,
            length.offsets,
            tuple(max(form.final_steps(frames, for_all), -(2**20)) for frames in phases),
            max(held) or max(behind),
        )

    def _plan(self, is_edge: bool, steps: Dim, adds_by_step: bool = False) -> Plan:
        step = StepBuilder(self.timing.hop, self._lead, self._width, is_edge, steps, self._histories)
        step.adds_by_step = adds_by_step
        form = _Form(self.whole, self._lengths, step)
        guards = [ops.guard(test.node, reason) for test, reason in form.tests]
        if self.longest < math.inf:
            fed = step.size_so_far(self._lengths.of(symbol(0)))
            reason = (
                f"more than {self.longest} frames, which the model treats differently ({self._lengths.limit})"
            )
            guards.append(ops.guard(build.apply("le", fed, self.longest), reason))
        if is_edge and self.shortest > 1:
            total = build.apply("add", build.apply("mul", step.number, step.hop), step.remaining)
            reason = f"a signal that ends before it has {self.shortest} frames"
            guards.append(ops.guard(build.apply("le", self.shortest, total), reason))
        inputs, outputs = (step.frames, step.clock, *step.updates), (form.frames, *step.updates.values())
        plan = optimise(rewrite(Plan(inputs, int(steps != 1), tuple(guards), outputs), [_single_window]))
        return rewrite(plan, [self._shared_constant, _input_apart])

    def _shared_constant(self, node: Node, _: Facts) -> Node | None:
        """So that an engine packs each weight once for all kinds of step."""
        if node.op != "const":
            return None
        return self._constants.setdefault((node.shape, hashlib.sha256(node["value"]).digest()), node)

    @cached_property
    def edge(self) -> Plan:
        """For the steps that are near either end of the signal."""
        return self._plan(True, 1)

    @cached_property
    def steady(self) -> Plan:
        """For the others."""
        return self._plan(False, 1)

    @cached_property
    def steady_run(self) -> Plan:
        """Any number of steady steps at once. Its symbol is that number."""
        return self._plan(False, symbol(0))

    @cached_property
    def exact_run(self) -> Plan:
        """The same with running sums that round as single steps do. Its loop suits only the CPU."""
        return self._plan(False, symbol(0), adds_by_step=True)

    @property
    def slot_shapes(self) -> list[tuple[int, ...]]:
        return [ops.concrete(slot.shape, ()) for slot in self.edge.inputs[2:]]

    @property
    def saved_floats(self) -> int:
        """The slots, and room for the frames that wait for a step."""
        return sum(map(math.prod, self.slot_shapes)) + (self.timing.hop - 1) * self.timing.input_width
