"""The decode loop on the device. The host only reads the rows' records, every few steps."""

from __future__ import annotations

import math
from dataclasses import dataclass

import numpy as np
from torch import Tensor

from ..interface import Cause, Decoded, Fault, Finish, Request
from ..pytorch.decoding import NO_TOKEN, SteppedDecoding
from ..pytorch.extents import Extents
from ..pytorch.faults import described
from ..pytorch.rows import TorchRows
from ..pytorch.rules import has_penalties
from ..pytorch.tensors import isolated
from .arguments import WINDOW
from .buckets import Dims, bucket
from .graphs import Graphs
from .sampler import Needs
from .steps import STEPS_A_GRAPH, StepGraphs, Variant

FEWEST_TO_REGROUP = 32  # below this, finished rows cost less than moving the others to a smaller graph


@dataclass(eq=False)
class Lease:
    """Some rows' stay in a graph's buffers."""

    variant: Variant
    rows: np.ndarray
    extents: Extents
    slots: list[Tensor]  # the batch's slots when the buffers last agreed with them
    drawn: np.ndarray


class GraphedDecoding(SteppedDecoding):
    """The steps that a graph cannot take (a first step that differs, given logits) go to the host loop."""

    _rows: TorchRows

    def __init__(
        self, rows: TorchRows, request: Request, graphs: Graphs, dims: Dims, keeps_state: bool
    ) -> None:
        super().__init__(rows, request)
        self._graphs, self._dims, self._keeps_state = graphs, dims, keeps_state
        self._lease: Lease | None = None

    def run(self, steps: int) -> Decoded:
        with self._graphs.gpu.borrowed():
            return super().run(steps)

    def _draw(self, live: np.ndarray, steps: int) -> int:
        rows = self._rows
        is_regular = rows.program.plan.first is None or rows.fed[live].all()
        if is_regular and (self._unfed[live] != NO_TOKEN).all():
            with isolated(rows.program.device):
                if loaded := self._load(live):
                    return self._replay(*loaded, steps)
        self._lease = None
        return super()._draw(live, steps)

    def _variant(self, live: np.ndarray, extents: Extents) -> Variant:
        request, rules, tokens = self._request, self._rules, self._unfed[live]
        needs = Needs(
            bias=request.bias is not None and len(request.bias.data) > 0,
            counts=has_penalties(rules.settings),
            logprobs=bool(request.logprobs),
            eos=bucket(len(rules.eos)),
            stops=bucket(len(rules.stops)),
            stop_length=bucket(max(map(len, rules.stops), default=0)),
        )
        step = self._rows.program.step(first=False)
        ranks_only = step.ranking is not step.logits and bool(
            (rules.settings["repetition_penalty"] == 1).all()
        )
        ceiling = max(self._rows.vocab, int(tokens.max()) + 1) if tokens.min() >= 0 else math.inf
        return Variant(self._dims.bucket_of(extents), needs, ceiling, self._keeps_state, ranks_only)

    def _steps_for(self, variant: Variant) -> StepGraphs | None:
        graphs, program = self._graphs, self._rows.program
        return graphs.get(variant, lambda: StepGraphs(graphs.gpu, program, self._dims, variant))

    def _load(self, live: np.ndarray) -> tuple[StepGraphs, Lease] | None:
        """Between the pieces of a stream the rows are still loaded, unless another request came between."""
        rows, rules, lease = self._rows, self._rules, self._lease
        if lease and lease.slots is rows.slots and not _has_thinned(lease, len(live)):
            graphs = self._steps_for(lease.variant)
            if graphs and graphs.owner is lease.drawn:
                return graphs, lease
        start = rows.start_of(live)
        variant = self._variant(live, start.extents)
        if (graphs := self._steps_for(variant)) is None:
            return None
        self._lease = lease = Lease(variant, live, start.extents, rows.slots, np.zeros(len(live), np.int64))
        graphs.owner = lease.drawn  # a host array, so the cache keeps none of these rows' tensors alive
        graphs.load(start, rows.slots_of(live))
        chosen, bias = live.tolist(), self._request.bias
        outputs = [self._outputs[row] for row in chosen]
        draw = rules.next_draw(chosen, outputs)
        draw.settings["max_new_tokens"] -= np.array([*map(len, outputs)], np.int64)
        graphs.sampler.load(draw.settings, self._unfed[live], draw.seen, bias and bias.select(live))
        recent = [rules.tail(row) + output for row, output in zip(chosen, outputs)] if rules.stops else []
        graphs.sampler.load_endings(sorted(rules.eos), rules.stops, recent)
        return graphs, lease

    def _replay(self, graphs: StepGraphs, lease: Lease, steps: int) -> int:
        rows, rules, done = self._rows, self._rules, 0
        between_reads = STEPS_A_GRAPH if rules.eos or rules.stops else WINDOW
        running = lease.rows[self._finish[lease.rows] == Finish.RUNNING.value]
        while done < steps and len(running) and not _has_thinned(lease, len(running)):
            left = max(rules.budgets[row] - len(self._outputs[row]) for row in running.tolist())
            count = min(steps - done, left, between_reads)
            graphs.run(count)
            self._collect(graphs.sampler.read()[: len(lease.rows)], lease)
            running, done = running[self._finish[running] == Finish.RUNNING.value], done + count
        if self._keeps_state or len(running):
            rows.replace_slots(lease.rows, graphs.slots_for(lease.extents))
        rows.fed[lease.rows], lease.slots = True, rows.slots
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
            nodes = self._rows.program.plan.nodes
            fault = Fault(k, Cause(cause)) if cause else described(nodes, int(code), index, k, lease.extents)
            self._rows.note([fault._replace(row=int(lease.rows[k]))], self._faults)


def _has_thinned(lease: Lease, running: int) -> bool:
    return len(lease.rows) >= FEWEST_TO_REGROUP and 4 * running <= len(lease.rows)
