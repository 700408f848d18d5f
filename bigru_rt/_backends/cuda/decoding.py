"""The decode loop on the device. The host only reads the rows' records, every few steps."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ..interface import Cause, Fault, Finish
from ..pytorch.decoding import Decoding
from ..pytorch.extents import Extents
from ..pytorch.faults import described
from ..pytorch.plan_stepper import TorchStepper
from ..pytorch.rules import Rules, has_penalties
from ..pytorch.sampler import Sampler
from ..pytorch.tensors import isolated
from .arguments import WINDOW
from .buckets import Dims, bucket
from .graphs import Graphs
from .sampler import Needs, has_bias
from .steps import STEPS_A_GRAPH, StepGraphs, Variant, shortest_length

FEWEST_TO_REGROUP = 32  # below this, finished rows cost less than moving the others to a smaller graph


@dataclass(eq=False)
class Lease:
    """Some rows' stay in a graph's buffers."""

    variant: Variant
    rows: np.ndarray
    extents: Extents
    slots: list[Tensor]  # the batch's slots when the buffers last agreed with them
    drawn: np.ndarray


class GraphedDecoding(Decoding):
    """The host loop takes what a graph cannot: a first step that differs, and rules that read the tokens."""

    _stepper: TorchStepper

    def __init__(
        self,
        graphs: Graphs,
        dims: Dims | None,
        keeps_state: bool,
        stepper: TorchStepper,
        rules: Rules,
        sampler: Sampler,
    ) -> None:
        super().__init__(stepper, rules, sampler)
        needs_host = rules.constrains or rules.request.attention or rules.request.stop_texts is not None
        self._graphs, self._dims, self._keeps_state = graphs, None if needs_host else dims, keeps_state
        self._lease: Lease | None = None

    def _draw(self, live: np.ndarray, steps: int) -> int:
        stepper = self._stepper
        if self._request.on_step:  # it must be called often, and other requests get their turn meanwhile
            steps = min(steps, STEPS_A_GRAPH)
        if self._dims is not None and (stepper.program.plan.first is None or stepper.fed[live].all()):
            with self._graphs.gpu.borrowed(), isolated(stepper.program.device):
                return self._replay(*self._load(live, self._dims), steps)
        self._lease = None
        return super()._draw(live, steps)

    def _variant(self, live: np.ndarray, extents: Extents, dims: Dims) -> Variant:
        request, rules, tokens = self._request, self.rules, self._unfed[live]
        needs = Needs(
            bias=has_bias(request),
            counts=has_penalties(rules.settings),
            logprobs=bool(request.logprobs),
            eos=bucket(len(rules.eos)),
            stops=bucket(len(rules.stops)),
            stop_length=bucket(max(map(len, rules.stops), default=0)),
        )
        step = self._stepper.program.step(first=False)
        ranks_only = step.ranking is not step.logits and bool(
            (rules.settings["repetition_penalty"] == 1).all()
        )
        ceiling = max(self._stepper.vocab, int(tokens.max()) + 1) if tokens.min() >= 0 else math.inf
        shape = dims.bucket_of(extents, shortest_length(len(live)))
        return Variant(shape, needs, ceiling, self._keeps_state, ranks_only)

    def _steps_for(self, variant: Variant, dims: Dims) -> StepGraphs:
        graphs, program = self._graphs, self._stepper.program
        return graphs.get(variant, lambda: StepGraphs(graphs.gpu, program, dims, variant))

    def _load(self, live: np.ndarray, dims: Dims) -> tuple[StepGraphs, Lease]:
        """Between the pieces of a stream the rows are still loaded, unless another request came between."""
        stepper, rules, lease = self._stepper, self.rules, self._lease
        if lease and lease.slots is stepper.slots and not _has_thinned(lease, len(live)):
            graphs = self._steps_for(lease.variant, dims)
            if graphs.owner is lease.drawn:
                return graphs, lease
        start = stepper.start_of(live)
        variant = self._variant(live, start.extents, dims)
        graphs = self._steps_for(variant, dims)
        self._lease = lease = Lease(
            variant, live, start.extents, stepper.slots, np.zeros(len(live), np.int64)
        )
        graphs.owner = lease.drawn  # a host array, so the cache keeps none of these rows' tensors alive
        graphs.load(start, stepper.slots_of(live))
        chosen, bias = live.tolist(), self._request.bias
        outputs = [self._outputs[row] for row in chosen]
        draw = rules.next_draw(chosen, outputs, stepper.vocab)
        draw.settings["max_new_tokens"] -= np.array([*map(len, outputs)], np.int64)
        draw.bias = bias and bias.select(live)  # the kernel bans EOS by itself
        graphs.sampler.load(draw, self._unfed[live])
        recent = [rules.tail(row) + output for row, output in zip(chosen, outputs)] if rules.stops else []
        graphs.sampler.load_endings(sorted(rules.eos), sorted(rules.stops), recent)
        return graphs, lease

    def _replay(self, graphs: StepGraphs, lease: Lease, steps: int) -> int:
        stepper, rules, done = self._stepper, self.rules, 0
        may_end_early = bool(rules.eos or rules.stops)
        running = lease.rows[self._finish[lease.rows] == Finish.RUNNING.value]
        while done < steps and len(running) and not _has_thinned(lease, len(running)):
            left = max(rules.budgets[row] - len(self._outputs[row]) for row in running.tolist())
            self._graphs.capture_if_due(graphs)
            between_reads = WINDOW if graphs.is_captured and not may_end_early else STEPS_A_GRAPH
            count = min(steps - done, left, between_reads)
            graphs.run(count)
            self._collect(graphs.sampler.read()[: len(lease.rows)], lease)
            running, done = running[self._finish[running] == Finish.RUNNING.value], done + count
        if self._keeps_state or len(running):
            stepper.replace_slots(lease.rows, graphs.slots_for(lease.extents))
        stepper.fed[lease.rows], lease.slots = True, stepper.slots
        return done

    def _collect(self, records: np.ndarray, lease: Lease) -> None:
        tokens, logprobs = records["tokens"].tolist(), records["logprobs"] if self._request.logprobs else None
        for k, (row, begin, end) in enumerate(
            zip(*(x.tolist() for x in (lease.rows, lease.drawn, records["drawn"])))
        ):
            if places := [i % WINDOW for i in range(begin, end)]:
                self._outputs[row] += [tokens[k][i] for i in places]
                self._logprobs[row] += [] if logprobs is None else logprobs[k, places].tolist()
        drew = records["drawn"] > 0
        self._kept[lease.rows[drew]] = records["kept"][drew]
        lease.drawn[:], self._finish[lease.rows] = records["drawn"], records["finish"]
        self._unfed[lease.rows] = records["token"]
        for k in np.flatnonzero(records["finish"] == Finish.FAULT.value).tolist():
            (code, index), cause = records["fault"][k], records["cause"][k]
            nodes = self._stepper.program.plan.nodes
            fault = Fault(k, Cause(cause)) if cause else described(nodes, int(code), index, k, lease.extents)
            self._stepper.note([fault._replace(row=int(lease.rows[k]))], self._faults)


def _has_thinned(lease: Lease, running: int) -> bool:
    return len(lease.rows) >= FEWEST_TO_REGROUP and 4 * running <= len(lease.rows)
