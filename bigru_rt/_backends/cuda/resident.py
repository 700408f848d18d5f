"""Whole requests in one launch of the resident kernel, or one for every 32 steps.

It gives None for a request that it does not take, and for one in which a row is faulted. Another path then
runs that request from its beginning, and says what the fault is.
"""

from __future__ import annotations

import functools
import struct
import warnings
from collections.abc import Iterator

import numpy as np

from ..._errors import FallbackWarning
from ..._locks import ProcessLock
from ..interface import Batch, Column, Decoded, Finish, Request, flat
from ..pytorch.program import Program
from ..pytorch.tensors import isolated
from ..resident import (
    LINE,
    MOST_FLOATS,
    MOST_ROWS,
    Layout,
    Table,
    aligned,
    layout_of,
    lower,
)
from .arguments import RECORD, WINDOW
from .device import Gpu
from .orders import NO_ORDER, Order, decoded_from, order_of
from .resident_memory import DeviceConstants, Memory

_MOST_MEMORY = 1 / 16  # of the device
_USUAL_AREAS = 2**26  # floats. Where steps are larger, a launch takes fewer
_ARGUMENTS = struct.Struct("10q17i15q")  # ResidentArguments
_STATUS = struct.Struct("2I")
_FEW_ROWS = 16


class Resident:
    """Raises Unsupported for a plan that the kernel cannot run."""

    def __init__(self, gpu: Gpu, program: Program, fallback_reasons: list[str]) -> None:
        plan, self._constants = program.plan, DeviceConstants(program)
        self._gpu, self._vocab, self._fallback_reasons = gpu, program.vocab, fallback_reasons
        with isolated(gpu.device):
            self._table = self._ranking_table = Table(lower(plan), self._constants)
            if any(step.ranking is not step.logits for step in plan.steps):
                self._ranking_table = Table(lower(plan, ranks_only=True), self._constants)
        gpu.synchronize()  # the kernel's stream does not wait for torch's
        self._layout = functools.lru_cache(256)(functools.partial(_layout, gpu))
        self._values, self._mail = (Memory(gpu.device_memory, 2**22) for _ in range(2))
        self._host = Memory(gpu.host_memory, 2**18)  # the status, the results and the mail
        self._most_floats = min(MOST_FLOATS, int(_MOST_MEMORY * gpu.memory_bytes / 4))
        self._lock, self._has_stalled = ProcessLock(), False

    def describe(self) -> str:
        return f"whole requests: one launch of the resident kernel on {self._gpu.name}"

    def _layout_for(self, batch: Batch, table: Table) -> Layout | None:
        if self._has_stalled or len(batch.symbols) > MOST_ROWS:
            return None
        if (symbols := table.bound_sizes.symbols_of(batch)) is None:
            return None
        if len(symbols) > _FEW_ROWS and (symbols != symbols[0]).any():  # it is large, and will hardly recur
            return layout_of(table, symbols, self._gpu.machine)
        return self._layout(table, symbols.shape, symbols.tobytes())

    def forward(self, batch: Batch) -> list[Column] | None:
        if (layout := self._layout_for(batch, self._table)) is None:
            return None
        with self._lock():
            results = next(self._launches(self._table, layout, batch, NO_ORDER), None)
            return None if results is None else [*_outputs(layout, len(batch), results)]

    def generate(self, batch: Batch, request: Request) -> Decoded | None:
        rows = len(batch.symbols)
        if rows > MOST_ROWS or (order := order_of(request, rows, self._vocab)) is None:
            return None
        table = self._ranking_table if order.ranks_only else self._table
        if (layout := self._layout_for(batch, table)) is None:
            return None
        windows = []
        with self._lock():
            for results in self._launches(table, layout, batch, order):
                windows.append(results.view(RECORD))
                if Finish.RUNNING.value not in windows[-1]["finish"].tolist():
                    return decoded_from(windows, request)
                windows[-1] = windows[-1].copy()
        return None

    def _launches(self, table: Table, layout: Layout, batch: Batch, order: Order) -> Iterator[np.ndarray]:
        """Gives each launch's results, until the next. It ends early on a fault, or for lack of room."""
        rows, vocab, steps = len(batch.symbols), self._vocab, order.steps
        mail_size = layout.mail_size + len(order.mail) // 4
        zeroed_size = aligned(2 * rows * vocab) if order.counts else 0
        window = min(WINDOW, steps, _USUAL_AREAS // layout.area_size or 1)
        values_size = layout.start_size + (window + 1) * layout.area_size
        sampler_size = zeroed_size + rows * vocab
        if values_size + mail_size + sampler_size > self._most_floats:
            return
        results_end = LINE + (rows * RECORD.itemsize // 4 if steps else layout.host_size)
        mail_at = aligned(results_end)
        values = self._values.reserve(values_size)
        mail = self._mail.reserve(mail_size + sampler_size)
        host = self._host.reserve(mail_at + mail_size)
        self._write_mail(mail_at, layout.words(mail, host + 4 * LINE, values), layout, batch, order)

        zeroed, ordered = mail + 4 * mail_size, mail + 4 * layout.mail_size
        records, eos, stops, recent, prompts, bias = [ordered + place for place in order.places]
        for first_step in range(0, steps or 1, window or 1):
            arguments = _ARGUMENTS.pack(
                values, values + 4 * layout.start_size, mail, zeroed, host + 4 * mail_at,
                mail, mail + layout.instructions.nbytes, prompts, host, host + 4 * LINE,
                mail_size, zeroed_size, layout.area_size, layout.inputs_at, layout.mail_size, *table.ends,
                self._gpu.machine.blocks, layout.stage_size, rows,
                first_step, window, min(window, steps - first_step),
                order.prompt_length, order.opens_with_bos, table.token_limit,
                records, zeroed + 4 * zeroed_size, order.bias_rows and bias, vocab * (order.bias_rows > 1), 1,
                zeroed_size and zeroed, eos, stops, recent, rows, vocab, *order.sizes,
            )  # fmt: skip
            self._gpu.run_resident(arguments)
            is_faulted, has_stalled = _STATUS.unpack_from(self._host.bytes)
            if has_stalled:
                self._give_up()
            if is_faulted or has_stalled:
                return
            yield self._host.floats[LINE:results_end]

    def _write_mail(self, mail_at: int, words: bytes, layout: Layout, batch: Batch, order: Order) -> None:
        host, begin, end = self._host, 4 * mail_at, 4 * (mail_at + layout.mail_size)
        _STATUS.pack_into(host.bytes, 0, False, False)
        host.bytes[begin : begin + len(words)] = words
        host.bytes[end : end + len(order.mail)] = order.mail
        for (start, pitch, is_own), column in zip(layout.inputs, batch.columns):
            target = host.floats[mail_at + start : mail_at + start + len(batch.symbols) * pitch]
            target[... if is_own is None else is_own.ravel()] = flat(column)

    def _give_up(self) -> None:
        self._has_stalled = True
        self._fallback_reasons.append("the resident kernel has stalled, and is not used any more")
        warnings.warn(f"bigru_rt: {self._fallback_reasons[-1]}", FallbackWarning, stacklevel=2)


def _layout(gpu: Gpu, table: Table, shape: tuple[int, ...], symbols: bytes) -> Layout | None:
    return layout_of(table, np.frombuffer(symbols, np.int64).reshape(shape), gpu.machine)


def _outputs(layout: Layout, rows: int, results: np.ndarray) -> Iterator[Column]:
    for (start, pitch, is_own), shapes in zip(layout.outputs, layout.output_shapes):
        lines = results[start : start + rows * pitch].reshape(rows, pitch)
        if is_own is None or len(shapes) == 1:
            yield lines.reshape(rows, *shapes[0]).copy()
        else:
            yield [line[own].reshape(shape) for line, own, shape in zip(lines, is_own, shapes)]
