"""Calls like a given one, with other sizes, numbers and contents."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence

import torch
from torch import Tensor

from .._capture.probes import Axis, Probe, Row
from .._plan.sizes import Shape, symbol

# Far enough apart that a loop's number of turns tells what it is a loop over.
_RECORDED_NUMBERS = (13, 14)
_RECORDED_SIZES = ((17, 23, 29, 37, 43), (19, 26, 33, 40, 47))
_SMALL_NUMBER = 4


def _is_integer(x: Tensor) -> bool:
    return not (x.is_floating_point() or x.is_complex() or x.dtype == torch.bool)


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

    def __init__(self, example: Row, accepts: Callable[[Row], bool]) -> None:
        self._example, self._accepts = example, accepts
        self.counts: list[int] = []  # the places of the integers that bound a loop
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

    def _find_group(self, size: int, axes: list[Axis]) -> None:
        subsets = (group for n in range(len(axes), 0, -1) for group in itertools.combinations(axes, n))
        for group in itertools.islice(subsets, 12):
            if any(self._resized([group], [other]) is not None for other in (size + 1, 2 * size)):
                self.groups.append(list(group))
                return

    def shapes(self) -> list[Shape]:
        symbols = {axis: symbol(index) for index, group in enumerate(self.groups) for axis in group}
        return [
            tuple(symbols.get((k, a), n) for a, n in enumerate(x.shape)) for k, x in enumerate(self._example)
        ]

    def _holds_lengths(self, k: int, group: Sequence[Axis]) -> bool:
        x, size = self._example[k], self._example[group[0][0]].shape[group[0][1]]
        is_vector = _is_integer(x) and x.dim() == 1 and (k, 0) not in group
        return is_vector and len(x) > 0 and bool(1 <= x.min() <= x.max() <= size)

    def _resized(self, groups: Sequence[Sequence[Axis]], sizes: Sequence[int], count: int = 0) -> Row | None:
        """Inputs of these sizes, if the model accepts any."""
        for scales_lengths in (True, False):
            tensors = list(self._example)
            for group, size in zip(groups, sizes):
                old = self._example[group[0][0]].shape[group[0][1]]
                for k in range(len(tensors)) if scales_lengths else ():
                    if self._holds_lengths(k, group):
                        tensors[k] = -(-tensors[k] * size // old)
                _resampled(tensors, group, size)
            for rank, k in enumerate(self.counts if count else ()):
                tensors[k] = torch.full_like(tensors[k], count + 8 * rank)
            if self._accepts(tuple(tensors)):
                return tuple(tensors)
            if not any(self._holds_lengths(k, group) for k in range(len(tensors)) for group in groups):
                break
        return None

    def _at(self, sizes: Sequence[int], count: int = 0) -> Probe | None:
        sizes = tuple(sizes[: len(self.groups)])
        row = self._resized(self.groups, sizes, count)
        return None if row is None else Probe(row, sizes)

    def with_small_numbers(self, places: Sequence[int]) -> Probe:
        """So that each loop turns a few times."""
        row = tuple(
            torch.full_like(x, _SMALL_NUMBER) if k in places else x for k, x in enumerate(self._example)
        )
        return Probe(row, self.example.sizes) if self._accepts(row) else self.example

    def with_counts(self, count: int) -> Probe | None:
        return self._at([2] * len(self.groups), count) or self._at(self.example.sizes, count)

    def with_size(self, group: int, size: int) -> Probe | None:
        return self._at([size if k == group else n for k, n in enumerate(self.example.sizes)])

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
            return result * (0.5 + torch.rand(x.shape, generator=self._generator).to(x))
        values = x[filled]
        result[filled] = values[torch.randint(max(len(values), 1), values.shape, generator=self._generator)]
        return result

    def with_other_contents(self) -> list[Probe]:
        rows = (tuple(itertools.starmap(self._shuffled, enumerate(self._example))) for _ in range(3))
        return [Probe(row, self.example.sizes) for row in rows if self._accepts(row)]

    def with_other_sizes(self) -> list[Probe]:
        trials = [((2, 3, 4, 5, 6), 3), ((5, 40, 7, 9, 11), 30), ((34, 6, 3, 2, 2), 0)]
        found = (self._at(*trial) for trial in trials if self.groups or self.counts)
        return [probe for probe in found if probe is not None]
