"""Divides each instruction among the blocks. Times are in cycles, and only have to rank the choices."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from .instructions import Op

THREADS, WARP = 512, 32
_FIXED_SHARED_BYTES = 15 << 10
_USUAL_STAGED_BYTES = 80 << 10  # what shared memory takes, the cache of the weights loses
# Beyond these, cuBLAS gains more than the launches around it cost.
_MOST_MULTIPLY_ADDS, _MOST_IN_A_STEP = 2**35, 2**32
_CACHED_BYTES = 64 << 10  # of one layer, in a multiprocessor
_MOST_STAGED_LOGITS = 4096
_SCHEDULERS = 4  # so many warps run at once
_FEW_ROWS = 4
_WIDE_TILE = 8
_THREADS_TO_SPREAD = 128  # little work is quicker on several blocks
_LONG_VECTOR = 1024
_ROUND_TRIP, _BYTES_A_CYCLE = 500, 28  # between a multiprocessor and the shared cache
_SAMPLER_PRELUDE = 4000  # what a sampler does before it reads the logits
_AS_GOOD = 1.12  # times the best time, with fewer blocks


class Machine(NamedTuple):
    blocks: int
    shared_bytes: int  # of a block
    cache_bytes: int  # that all blocks share


class Work(NamedTuple):
    """An instruction at the largest sizes in a batch."""

    op: Op
    items: int  # the product of its first three sizes
    width: int  # its last size
    turns: int
    depth: int  # of a layer: both inputs, padded
    task_bytes: int  # of a layer's weights
    is_strided: bool  # a vector's elements lie apart
    side_by_side: int
    is_early: bool  # it does not wait for the step's token


class Share(NamedTuple):
    first_block: int
    blocks: int
    items: int
    turns: int
    team_bits: int
    unit_groups: int = 1
    cached_tasks: int = 0
    line_gap: int = 0


def _groups(count: int, each: int) -> int:
    return -(-count // each)


def aligned(size: int, unit: int = 4) -> int:
    return _groups(size, unit) * unit


def _bits(count: int) -> int:
    return (count - 1).bit_length()


def _tasks(work: Work) -> int:
    return _groups(work.width, 4) if work.op == Op.LINEAR else work.width


def _grids(
    lines: int, tasks: int, work: Work, blocks: int, room: int
) -> Iterator[tuple[float, int, int, int]]:
    """The time, the blocks, the lines staged at once and the unit groups of each way to run a layer."""
    chunks, tile_bytes = _groups(work.depth, 4 * WARP), 4 * _WIDE_TILE * work.depth
    if lines > 2 * _WIDE_TILE and tile_bytes > room:
        return
    room = min(room, max(_USUAL_STAGED_BYTES, 2 * tile_bytes))
    for staged in (1, 2, 4, 8, 16, 32, 64):
        if 4 * staged * work.depth > room or (staged >= 2 * lines and staged > _WIDE_TILE):
            break
        tile = _WIDE_TILE if staged >= _WIDE_TILE else 1
        loads_ahead = THREADS // staged * (2 if tile == 1 else 8)
        staging = _ROUND_TRIP * _groups(work.depth, loads_ahead) + 4 * staged * work.depth / _BYTES_A_CYCLE
        busy, latency = chunks * 4 * (4 + tile) + 40 + 6 * tile, chunks * (50 + 20 * tile) + 450 + 40 * tile
        for line_groups in {min(_groups(lines, staged * passes), blocks) for passes in (1, 2, 4)}:
            passes, fewest = _groups(lines, staged * line_groups), _groups(tasks, blocks // line_groups)
            for each in {fewest, *(n for n in (2, 4, 8, 16) if n > fewest)}:
                jobs, unit_groups = each * staged // tile, _groups(tasks, each)
                reading = each * work.task_bytes / _BYTES_A_CYCLE * (each * work.task_bytes > _CACHED_BYTES)
                time = passes * (staging + latency + max(max(jobs, _SCHEDULERS) * busy, reading))
                yield time, line_groups * unit_groups, staged, unit_groups


@functools.lru_cache(4096)
def _layer_share(work: Work, rows: int, blocks: int, room: int) -> tuple[float, Share | None]:
    own_blocks = max(blocks // work.side_by_side, 1)
    grids = list(_grids(rows * work.items, _tasks(work), work, own_blocks, room))
    if not grids:
        return math.inf, None
    limit = _AS_GOOD * min(grids)[0]
    time, used, staged, unit_groups = min((x for x in grids if x[0] <= limit), key=lambda grid: grid[1])
    team_bits, line_gap = _bits(THREADS // staged), used // unit_groups * staged
    return time, Share(0, used, work.items, work.turns, team_bits, unit_groups, line_gap=line_gap)


def _vector_share(work: Work, rows: int, blocks: int) -> Share:
    items, team = work.items, min(1 << _bits(_groups(work.width, 4 if work.is_strided else 1)), WARP)
    if work.op.is_elementwise:
        items, team = work.items * work.width, 1
    elif work.width > _LONG_VECTOR and rows * items <= 4 * blocks:
        return Share(0, min(rows * items, blocks), items, 1, _bits(THREADS))
    return Share(0, min(_groups(rows * items * team, _THREADS_TO_SPREAD), blocks), items, 1, _bits(team))


def stage_size(works: Sequence[Work], shares: Sequence[Share]) -> int:
    """In floats. The sampler keeps a row's logits there too, if they fit."""
    lines = (work.depth * THREADS >> share.team_bits for work, share in zip(works, shares))
    logits = (work.width for work in works if work.op == Op.SAMPLE and work.width <= _MOST_STAGED_LOGITS)
    return max([0, *lines, *logits])


class _Blocks:
    """Hands out different ones while there are any, so that each is ready when its operands come."""

    def __init__(self, first: int, end: int) -> None:
        self.count, self._first, self._taken, self._to_come = end - first, first, 0, 0

    def place(self, share: Share, side_by_side: int) -> Share:
        self._to_come = (self._to_come or side_by_side) - 1
        if self._taken + share.blocks * (1 + self._to_come) > self.count:
            self._taken = 0
        self._taken += share.blocks
        return share._replace(first_block=self._first + self._taken - share.blocks)


def shares_of(section: Sequence[Work], rows: int, machine: Machine, table_bytes: int) -> list[Share] | None:
    """None if it is too much work, or a layer's inputs do not fit in shared memory.

    With blocks to spare, the samplers have their own. So has light work that can be done meanwhile.
    """
    room = machine.shared_bytes - _FIXED_SHARED_BYTES - table_bytes
    samplers = min(rows, machine.blocks) if any(work.op == Op.SAMPLE for work in section) else 0
    multiply_adds = rows * sum(x.items * x.turns * 4 * _tasks(x) * x.depth for x in section)
    if multiply_adds > (_MOST_IN_A_STEP if samplers else _MOST_MULTIPLY_ADDS):
        return None
    free = machine.blocks - (samplers if 2 * samplers <= machine.blocks else 0)
    most_bytes = free // 4 * _CACHED_BYTES if 0 < samplers <= _FEW_ROWS else 0
    is_aside = [work.is_early and _tasks(work) * work.task_bytes < most_bytes for work in section]
    aside = _Blocks(0, free // 4 * any(is_aside))
    usual, every, shares = _Blocks(aside.count, free), _Blocks(0, machine.blocks), []
    for work, goes_aside in zip(section, is_aside):
        blocks = aside if goes_aside else usual
        if work.op == Op.SAMPLE:
            shares.append(Share(machine.blocks - samplers, samplers, 1, 1, _bits(THREADS)))
        elif not work.op.is_layer:
            shares.append(blocks.place(_vector_share(work, rows, blocks.count), 1))
        else:
            time, share = _layer_share(work, rows, blocks.count, room)
            if samplers > _FEW_ROWS:
                time_on_all, share_of_all = _layer_share(work, rows, every.count, room)
                if time_on_all + _SAMPLER_PRELUDE < time:
                    blocks, share = every, share_of_all
            if share is None:
                return None
            share = share._replace(cached_tasks=machine.cache_bytes // 2 // work.task_bytes)
            shares.append(blocks.place(share, work.side_by_side))
    return shares
