"""A table at one batch's sizes: where each value lies, and which blocks compute it. Sizes count floats."""

from __future__ import annotations

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .shares import THREADS, Machine, Share, Work, aligned, shares_of, stage_size
from .table import (
    COUNT,
    OFFSET,
    OPERAND_WORDS,
    OPERANDS,
    ROW_STRIDE,
    SHARE,
    SIZES,
    STEP_STRIDE,
    WORDS,
    Space,
    Table,
)

LINE = 32  # of the cache. Values that different blocks await do not share one
MOST_FLOATS = 2**29  # so that offsets fit in 32 bits
MOST_ROWS = THREADS


class Placed(NamedTuple):
    """An input or output. Row r has its elements from `start + r * pitch` on."""

    start: int
    pitch: int
    is_own: np.ndarray | None  # bool [rows, pitch], where the rows differ in size


@dataclass(eq=False)
class Layout:
    instructions: np.ndarray  # int32 [distinct rows, words], as if each space began at address 0
    operands: np.ndarray  # the first word of each that is no constant
    spaces: np.ndarray  # of those
    choices: bytes  # which of the distinct rows each row is
    inputs_at: int
    inputs: list[Placed]  # in the mail, after the words
    outputs: list[Placed]  # on the host
    output_shapes: list[list[tuple[int, ...]]]  # for each output: the one shape, or each row's
    mail_size: int
    host_size: int
    start_size: int
    area_size: int
    stage_size: int
    _origins: tuple[int, ...] = ()
    _words: bytes = b""

    def words(self, mail: int, host: int, start: int) -> bytes:
        """What the mail begins with, given the spaces' addresses. The areas follow the start's values."""
        if self._origins != (mail, host, start):
            table = self.instructions.copy()
            origins = np.array([mail, host, start, start + 4 * self.start_size])
            table.view(np.int64)[:, self.operands // 2] += origins[self.spaces]
            self._origins, self._words = (mail, host, start), table.tobytes() + self.choices
        return self._words


def _works(table: Table, instructions: np.ndarray) -> list[Work]:
    sizes = instructions[..., SIZES : SIZES + 4]
    largest = (x.max(0).tolist() for x in (sizes[..., :3].prod(-1), sizes[..., 3], instructions[..., COUNT]))
    return [
        work._replace(items=items, width=width, turns=count if work.op.is_layer else 1)
        for work, items, width, count in zip(table.works, *largest)
    ]


def _shares(table: Table, works: list[Work], rows: int, machine: Machine) -> list[Share] | None:
    shares: list[Share] = []
    for end in table.ends:
        section = shares_of(works[len(shares) : end], rows, machine, 4 * WORDS * len(works))
        if section is None:
            return None
        shares += section
    return shares


def _with_offsets_added(instructions: np.ndarray) -> np.ndarray:
    """As int32, with each operand's address at its first element."""
    result, end = instructions.astype(np.int32), OPERANDS * OPERAND_WORDS
    addresses = result.view(np.int64)[..., : end // 2 : OPERAND_WORDS // 2]
    addresses += 4 * instructions[..., OFFSET:end:OPERAND_WORDS]
    return result


def layout_of(table: Table, symbols: np.ndarray, machine: Machine) -> Layout | None:
    """None if the batch is too large, something is empty, or a row does not fit."""
    rows, distinct = len(symbols), dict[tuple[int, ...], int]()
    choices = [distinct.setdefault(tuple(row), len(distinct)) for row in symbols.tolist()]
    try:
        values = np.array([*map(table.values, distinct)])
    except ArithmeticError:
        return None
    words, buffer_sizes = values.take(table.words, 1), values[:, table.buffer_sizes]
    instructions = words.reshape(len(values), -1, WORDS)
    is_empty = instructions[..., [*range(SIZES, SIZES + 4), COUNT]].min(initial=1) < 1
    if is_empty or values[:, table.conditions].min(initial=0) < 0:
        return None

    pitches, starts, ends = buffer_sizes.max(0), [], dict.fromkeys(Space, 0)
    ends[Space.MAIL] = inputs_at = aligned(words.size + rows)
    for space, pitch in zip(table.spaces, pitches.tolist()):
        starts.append(ends[space])
        ends[space] += aligned(rows * pitch, LINE)
    works = _works(table, instructions)
    if max(ends.values()) > MOST_FLOATS or any(rows * x.items * x.width > MOST_FLOATS for x in works):
        return None
    if (shares := _shares(table, works, rows, machine)) is None:
        return None
    spaces, area_size = np.array(table.spaces)[table.buffers], ends[Space.STEP]
    words[:, table.operands + OFFSET] += np.array(starts)[table.buffers] + area_size * table.steps_ahead
    words[:, table.operands + STEP_STRIDE] = area_size * (spaces == Space.STEP.value)
    words[:, table.operands + ROW_STRIDE] = np.where(table.buffers, pitches[table.buffers], 1)
    instructions[..., SHARE : SHARE + len(Share._fields)] = np.array(shares).reshape(-1, len(Share._fields))

    def placed(buffer: int) -> Placed:
        pitch, sizes = int(pitches[buffer]), buffer_sizes[:, buffer]
        is_own = None if len(values) == 1 else np.arange(pitch) < sizes[choices, None]
        return Placed(starts[buffer], pitch, is_own)

    def shapes(expressions: np.ndarray) -> list[tuple[int, ...]]:
        found = [*map(tuple, values[:, expressions].tolist())]
        return found[:1] if len(set(found)) == 1 else [found[choice] for choice in choices]

    return Layout(
        _with_offsets_added(instructions).reshape(words.shape),
        table.operands,
        spaces,
        np.array(choices, np.int32).tobytes(),
        inputs_at,
        [*map(placed, table.inputs)],
        [*map(placed, table.outputs)],
        [*map(shapes, table.output_shapes)],
        ends[Space.MAIL],
        ends[Space.HOST],
        ends[Space.START],
        area_size,
        stage_size(works, shares),
    )
