"""Rows of other lengths and contents, made from the user's example."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._plan.sizes import Dim, symbol
from .._signature import InputSpec

Row = tuple[Tensor, ...]  # each with a leading axis of 1, wherever the model has its rows
Axis = tuple[int, int]  # an input, and an axis of it
SHORT, LONG = (1, 2, 3), 130
_EXAMPLE_ROWS = 3


class Probe(NamedTuple):
    row: Row
    sizes: tuple[int, ...]  # the value of each symbol
    is_ordinary: bool = True  # like the example but for its length, so the plan is expected to take it


def _resized(tensor: Tensor, axis: int, size: int) -> Tensor:
    """Repeats it; ids and masks without their padding, which a model may expect only at the end."""
    period = tensor.shape[axis]
    if not tensor.is_floating_point() and size != period and tensor.any():
        period = int(tensor.nonzero()[:, axis].max()) + 1
    return tensor.index_select(axis, torch.arange(size, device=tensor.device) % period)


def _orders(sizes: Sequence[int]) -> list[tuple[int, ...]]:
    """An input may have to be no longer than another, or just as long."""
    return [*dict.fromkeys([tuple(sizes), tuple(reversed(sizes)), (max(sizes, default=0),) * len(sizes)])]


def is_integer(tensor: Tensor) -> bool:
    return not (tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool)


class _Recurrences(TorchFunctionMode):
    """Notes how many steps each recurrent layer takes."""

    def __init__(self) -> None:
        super().__init__()
        self.steps: list[int] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("gru", "lstm", "rnn_tanh", "rnn_relu"):
            is_packed = args[0].dim() == 2
            self.steps.append(len(args[1]) if is_packed else args[0].shape[int(args[-1])])
        elif name in ("gru_cell", "lstm_cell", "rnn_tanh_cell", "rnn_relu_cell"):
            self.steps.append(1)
        return function(*args, **kwargs or {})


class Prober:
    """Finds out which axes of the inputs may vary, by asking the model.

    A model may take any number of features too, but a fixed size is faster. So beyond one axis of each input,
    only those vary that a recurrence runs along, that are as long as one that varies, or in which the
    example's rows differ.
    """

    def __init__(self, rows: Sequence[Row], accepts: Callable[[Row], bool]) -> None:
        self._rows, self.accepts = list(rows[:_EXAMPLE_ROWS]), accepts
        self._base = max(rows, key=lambda row: sum(int(x.count_nonzero()) for x in row))
        self._generator = torch.Generator().manual_seed(0)
        self._lengths = self._find_lengths(rows)
        self.groups: list[list[Axis]] = []  # the axes of each symbol
        self._find_groups([(k, 1) for k, x in enumerate(self._base) if x.dim() > 1])
        varying = {k for group in self.groups for k, _ in group}
        # A spectrogram or an image has its channels first and its length last.
        self._find_groups(
            [(k, x.dim() - 1) for k, x in enumerate(self._base) if x.dim() > 2 and k not in varying]
        )
        self._usual_groups = len(self.groups)
        self._find_further_groups(rows)

    @property
    def example_sizes(self) -> tuple[int, ...]:
        return self.sizes_of(self._base)

    @property
    def holds_lengths(self) -> bool:
        return bool(self._lengths)

    def narrow(self) -> bool:
        """Fixes the further axes at the example's sizes. Returns whether there were any to fix."""
        had_further = len(self.groups) > self._usual_groups
        del self.groups[self._usual_groups :]
        return had_further

    def _find_lengths(self, rows: Sequence[Row]) -> dict[int, list[int]]:
        """For each input that could hold lengths, the inputs that it could be the lengths of."""
        found: dict[int, list[int]] = {}
        for k, x in enumerate(self._base):
            if is_integer(x) and x.numel() == 1:
                fits = [
                    other
                    for other, y in enumerate(self._base)
                    if y.numel() > 1 and all(1 <= int(row[k]) <= max(row[other].shape[1:]) for row in rows)
                ]
                taken = {owners[0] for owners in found.values()}
                if fits:
                    found[k] = sorted(fits, key=lambda other: (other in taken, other > k, abs(other - k)))
        return found

    def _variants(self, sizes: dict[Axis, int], shorten: bool) -> Iterator[Row]:
        """The row with these sizes, for each thing that its integers of one element might mean."""
        row = list(self._base)
        for (k, axis), size in sizes.items():
            row[k] = _resized(row[k], axis, size)
        widths = {k: size for (k, _), size in reversed(sizes.items())}
        owners = {k: [o for o in candidates if o in widths] for k, candidates in self._lengths.items()}
        choices = [[*candidates, None] for candidates in owners.values()]
        for chosen in itertools.islice(itertools.product(*choices), 16):
            variant = list(row)
            for rank, (k, owner) in enumerate(zip(owners, chosen)):
                if owner is not None:
                    length = max(widths[owner] * 3 // 4 - rank, 1) if shorten else widths[owner]
                    variant[k] = torch.full_like(row[k], length)
            yield tuple(variant)

    def _resizings(self, group: Sequence[Axis]) -> Iterator[Row]:
        """Rows that the model accepts, with another size on these axes."""
        size = self._base[group[0][0]].shape[group[0][1]]
        for other in dict.fromkeys(n for n in (size + 1, 2 * size, size - 1, size // 2) if n > 1):
            yield from filter(self.accepts, self._variants(dict.fromkeys(group, other), False))

    def _may_vary(self, group: Sequence[Axis]) -> bool:
        return next(self._resizings(group), None) is not None

    def _steps(self, row: Row) -> list[int]:
        with _Recurrences() as recurrences:
            self.accepts(row)
        return recurrences.steps

    def _find_further_groups(self, rows: Sequence[Row]) -> None:
        by_size: dict[int, list[Axis]] = {}
        for k, x in enumerate(self._base):
            for axis in range(1, x.dim()):
                if not any((k, axis) in group for group in self.groups):
                    by_size.setdefault(x.shape[axis], []).append((k, axis))
        steps = self._steps(self._base) if by_size else []
        lengths = set(self.example_sizes) - {1}
        for size, axes in by_size.items():
            groups = (g for count in range(1, len(axes) + 1) for g in itertools.combinations(axes, count))
            for group in itertools.islice(groups, 32):
                k, axis = group[0]
                is_wanted = (
                    not self.groups or size in lengths or len({row[k].shape[axis] for row in rows}) > 1
                )
                if not (is_wanted or steps) or any(set(group) & set(known) for known in self.groups):
                    continue
                resized = itertools.islice(self._resizings(group), 2)
                if any(is_wanted or self._steps(row) != steps for row in resized):
                    self.groups.append(list(group))

    def _find_groups(self, axes: list[Axis]) -> None:
        for count in range(1, len(axes) + 1):
            for group in itertools.islice(itertools.combinations(axes, count), 32):
                taken = [axis for known in self.groups for axis in known]
                is_even = len({self._base[k].shape[axis] for k, axis in group}) == 1
                if not is_even or set(group) <= set(taken) or not self._may_vary(list(group)):
                    continue
                if not set(group) & set(taken):
                    self.groups.append(list(group))
                elif not self._may_vary([axis for axis in group if axis not in taken]):
                    # One input may be shorter than its partner, but not longer: they vary together.
                    self.groups = [g for g in self.groups if not set(g) & set(group)] + [list(group)]

    def sizes_of(self, row: Row) -> tuple[int, ...]:
        return tuple(row[group[0][0]].shape[group[0][1]] for group in self.groups)

    def specs(self, names: Sequence[str], batch_axes: Sequence[int] = ()) -> tuple[InputSpec, ...]:
        symbols = {axis: symbol(index) for index, group in enumerate(self.groups) for axis in group}

        def shape(k: int, x: Tensor) -> tuple[Dim, ...]:
            return tuple(symbols.get((k, axis), x.shape[axis]) for axis in range(1, x.dim()))

        kinds = (str(x.dtype).removeprefix("torch.") for x in self._base)
        return tuple(
            InputSpec(name, kind, shape(k, x), batch_axes[k] if batch_axes else 0)
            for (k, x), name, kind in zip(enumerate(self._base), names, kinds)
        )

    def at(self, sizes: Sequence[int], shorten: bool = False) -> Probe:
        """A row of these sizes: one that the model accepts, if there is one."""
        wanted = {axis: size for group, size in zip(self.groups, sizes) for axis in group}
        rows = list(self._variants(wanted, shorten))
        if shorten and self._lengths:
            rows[-1:-1] = self._variants(wanted, False)
        row = rows[0] if len(rows) == 1 else next(filter(self.accepts, rows), rows[0])
        return Probe(row, tuple(sizes))

    def for_recording(self, avoid: set[int]) -> Iterator[Probe]:
        """Rows whose sizes look like no other number in the model, nearest to the example's first."""
        primes = [n for n in range(7, 400) if all(n % d for d in range(2, n))]
        clear = [n for n in primes if not {n, n * 3 // 4} & avoid] or primes
        for skip in (0, 1, 4):
            sizes: list[int] = []
            for size in self.example_sizes:
                near = sorted((n for n in clear if n not in sizes), key=lambda n: abs(n - max(size, 11)))
                sizes.append(near[min(skip, len(near) - 1)])
            probes = (self.at(each, shorten=skip != 1) for each in _orders(sizes))
            yield from itertools.islice((probe for probe in probes if self.accepts(probe.row)), 1)
        yield Probe(self._base, self.example_sizes)

    def unlike(self, probe: Probe, avoid: set[int]) -> Probe:
        """A second row to record, in which each length differs: those that integers hold too."""
        taken, sizes = {*avoid, *probe.sizes}, []
        for size in probe.sizes:
            sizes.append(next(n for n in itertools.count(size + 3) if n not in taken))
            taken.add(sizes[-1])
        for each, shorten in itertools.product(_orders(sizes), (True, False)):
            row = list(self.at(each, shorten).row)
            for k in self._lengths:
                row[k] = row[k] - 1 if row[k].equal(probe.row[k]) and int(row[k]) > 1 else row[k]
            if self.accepts(tuple(row)):
                return Probe(tuple(row), each)
        return probe

    def _scrambled(self, probe: Probe, change: Callable[[int, Tensor], Tensor]) -> Probe:
        row = tuple(x if k in self._lengths else change(k, x) for k, x in enumerate(probe.row))
        return Probe(row, probe.sizes, is_ordinary=False)

    def _random(self, _: int, x: Tensor) -> Tensor:
        if x.is_floating_point():
            return torch.randn(x.shape, generator=self._generator, device="cpu").to(x)
        return torch.randint(
            max(int(x.max()), 3 * is_integer(x), 1) + 1, x.shape, generator=self._generator, device="cpu"
        ).to(x)

    def _padded(self, k: int, x: Tensor) -> Tensor:
        x = x.clone()
        if x.dim() > 1:
            axis = next((axis for group in self.groups for owner, axis in group if owner == k), 1)
            x.movedim(axis, 0)[x.shape[axis] * 2 // 3 + 1 :] = 0
        return x

    def for_verifying(self, longest: int) -> list[Probe]:
        """The example first, then each symbol alone and all together."""
        probes = [Probe(row, self.sizes_of(row)) for row in self._rows]
        usual, count = self.example_sizes, len(self.groups)
        trials = [(n,) * count for n in (*SHORT, 8, 29, 64)] + [tuple(2 * n for n in usual)]
        trials += [
            (*usual[:k], n, *usual[k + 1 :]) for k in range(count) for n in (1, usual[k] + 5) if count > 1
        ]
        for sizes in dict.fromkeys(trials) if count else ():
            probes += [self.at(sizes, shorten) for shorten in (False, True)[: 1 + bool(self._lengths)]]
        middling = self.at([n + 2 for n in usual])
        probes += [
            self._scrambled(middling, change) for change in (self._random, self._padded) if middling.row
        ]
        if count and any(not x.is_floating_point() for x in self._base):  # a mask or padding may bound a loop
            probes.append(self._scrambled(self.at([2 * n + 9 for n in usual]), self._padded))
        for size in sorted({LONG, longest}) if count else ():
            probes.append(self.at((size,) * count)._replace(is_ordinary=False))
        return probes
