"""Calls like a given one, with other sizes, numbers and contents."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .._capture.probes import Axis, Probe, Row, is_integer
from .._plan.sizes import Shape, symbol

# Far enough apart that a loop's number of turns tells what it is a loop over.
_RECORDED_NUMBERS = (13, 14)
_RECORDED_SIZES = ((17, 23, 29, 37, 43), (19, 26, 33, 40, 47))
_SMALL_NUMBER = 4


def _with_numbers(row: Row, numbers: dict[int, int]) -> Row:
    return tuple(torch.full_like(x, numbers[k]) if k in numbers else x for k, x in enumerate(row))


def _resampled(tensors: list[Tensor], axes: Sequence[Axis], size: int) -> None:
    """The nearest of the old positions, so that padding stays at the end and sorted rows stay sorted."""
    first, axis = axes[0]
    old = tensors[first].shape[axis]
    index = torch.arange(size) * old // size
    fullest = int(tensors[first].movedim(axis, 0).reshape(old, -1).count_nonzero(1).argmax())
    index[(index - fullest).abs().argmin()] = fullest
    for k, axis in axes:
        tensors[k] = tensors[k].index_select(axis, index.to(tensors[k].device))


class CallProber:
    """Finds the axes that may vary by asking the model. One of size 1 stays so."""

    def __init__(self, example: Row, integers: Sequence[int], accepts: Callable[[Row], bool]) -> None:
        """`integers` are the places of Python's integers."""
        self._example, self._accepts = example, accepts
        self.counts: list[int] = []  # those that bound a loop
        brief = _with_numbers(example, dict.fromkeys(integers, _SMALL_NUMBER))
        self._brief = brief if integers and accepts(brief) else example  # each loop turns a few times
        self._generator = torch.Generator().manual_seed(0)
        self.groups: list[list[Axis]] = []
        by_size: dict[int, list[Axis]] = {}
        for k, x in enumerate(example):
            for axis, size in enumerate(x.shape):
                by_size.setdefault(size, []).append((k, axis))
        for size, axes in by_size.items():
            if size > 1 and len(self.groups) < len(_RECORDED_SIZES[0]):
                self._find_group(size, axes)
        self.example = Probe(example, tuple(example[k].shape[axis] for (k, axis), *_ in self.groups))
        self.brief = Probe(self._brief, self.example.sizes)

    def _find_group(self, size: int, axes: list[Axis]) -> None:
        subsets = (group for n in range(len(axes), 0, -1) for group in itertools.combinations(axes, n))
        for group in itertools.islice(subsets, 12):
            if any(
                self._resized(self._brief, [group], [other]) is not None for other in (size + 1, 2 * size)
            ):
                self.groups.append(list(group))
                return

    def shapes(self) -> list[Shape]:
        symbols = {axis: symbol(index) for index, group in enumerate(self.groups) for axis in group}
        return [
            tuple(symbols.get((k, a), n) for a, n in enumerate(x.shape)) for k, x in enumerate(self._example)
        ]

    def _holds_lengths(self, k: int, group: Sequence[Axis]) -> bool:
        x, size = self._example[k], self._example[group[0][0]].shape[group[0][1]]
        is_vector = is_integer(x) and x.dim() == 1 and (k, 0) not in group
        return is_vector and len(x) > 0 and bool(1 <= x.min() <= x.max() <= size)

    def _resized(self, row: Row, groups: Sequence[Sequence[Axis]], sizes: Sequence[int]) -> Row | None:
        """Inputs of these sizes, if the model accepts any."""
        for scales_lengths in (True, False):
            tensors = list(row)
            for group, size in zip(groups, sizes):
                old = self._example[group[0][0]].shape[group[0][1]]
                for k in range(len(tensors)) if scales_lengths else ():
                    if self._holds_lengths(k, group):
                        tensors[k] = -(-tensors[k] * size // old)
                _resampled(tensors, group, size)
            if self._accepts(resized := tuple(tensors)):
                return resized
            if not any(self._holds_lengths(k, group) for k in range(len(tensors)) for group in groups):
                break
        return None

    def _counting(self, count: int) -> Row:
        return _with_numbers(self._example, {k: count + 8 * rank for rank, k in enumerate(self.counts)})

    def _at(self, sizes: Sequence[int], count: int | None = None) -> Probe | None:
        sizes = tuple(sizes[: len(self.groups)])
        row = self._resized(self._example if count is None else self._counting(count), self.groups, sizes)
        return None if row is None else Probe(row, sizes)

    def with_counts(self, count: int) -> Probe | None:
        return self._at([2] * len(self.groups), count) or self._at(self.example.sizes, count)

    def unchecked(self, count: int) -> Probe | None:
        """Like `with_counts`, without running the model for so many turns."""
        probe = self.with_counts(_SMALL_NUMBER)
        return probe and probe._replace(row=_with_numbers(probe.row, dict.fromkeys(self.counts, count)))

    def with_size(self, group: int, size: int) -> Probe | None:
        return self._at([size if k == group else n for k, n in enumerate(self.example.sizes)], _SMALL_NUMBER)

    def for_recording(self) -> Iterator[tuple[Probe, Probe]]:
        """Pairs in which each loop turns a different number of times. The last begins with the example."""
        first, second = (self._at(*each) for each in zip(_RECORDED_SIZES, _RECORDED_NUMBERS))
        if first and second and (self.groups or self.counts):
            yield first, second
        yield self.example, self._at([n + 3 for n in self.example.sizes]) or self.example

    def _shuffled(self, k: int, x: Tensor) -> Tensor:
        """Zeros stay where they are, as they may be padding."""
        if (
            not x.dim()
            or x.dtype == torch.bool
            or any(self._holds_lengths(k, group) for group in self.groups)
        ):
            return x
        result, filled = x.clone(), x != 0
        if x.is_floating_point():
            return result * (0.5 + torch.rand(x.shape, generator=self._generator, device="cpu").to(x))
        values = x[filled]
        places = torch.randint(max(len(values), 1), values.shape, generator=self._generator, device="cpu")
        result[filled] = values[places]
        return result

    def with_other_contents(self) -> Iterator[Probe]:
        first = _with_numbers(
            self._example, {k: min(int(self._example[k]), _RECORDED_NUMBERS[0]) for k in self.counts}
        )
        rows = (tuple(itertools.starmap(self._shuffled, enumerate(first))) for _ in range(2))
        return (Probe(row, self.example.sizes) for row in rows if self._accepts(row))

    def with_other_sizes(self) -> Iterator[Probe]:
        trials = [((2, 3, 4, 5, 6), 3), ((5, 40, 7, 9, 11), 10), ((34, 6, 3, 2, 2), 5)]
        found = (self._at(*trial) for trial in trials if self.groups or self.counts)
        return filter(None, found)
