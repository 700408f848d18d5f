"""Finds the axis of each input that counts rows, by asking the model.

An axis counts rows if two rows joined along it give the results that each gives alone. Axis 0 is kept
unless the model shows that it means something else by it.
"""

from __future__ import annotations

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from .._signature import OutputSpec
from .host_calls import tensors_in
from .noise import KeyedNoise
from .sandbox import ModelCopy, ModelSandbox

Axes = tuple[int, ...]  # one for each input
Inputs = Sequence[Tensor]
Observe = Callable[[ModelCopy, list[Tensor], int], list[Tensor]]  # is given inputs, and their number of rows
_ROUNDING, _CLEARLY_WRONG = 1e-3, 5e-2  # of a result's scale
_MOST_TRIALS, _STEPS = 64, 2


def outputs(model: ModelCopy, inputs: list[Tensor], rows: int) -> list[Tensor]:
    return tensors_in(model.functions[0](*inputs))


def first_scores(token: int, model: ModelCopy, inputs: list[Tensor], rows: int) -> list[Tensor]:
    state, scores = model.functions[0](*inputs), []
    for _ in range(_STEPS):
        result, state = model.functions[1](torch.full((rows,), token, device=inputs[0].device), state)
        scores.append(result.clone())
    return scores


class _Seen(BaseException):
    pass


class _Choices(TorchFunctionMode):
    """Collects what a loop chooses among, and ends the loop after a few choices or before a random one."""

    def __init__(self) -> None:
        super().__init__()
        self.scores: list[Tensor] = []

    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(function, "__name__", "")
        if name in ("argmax", "max", "topk", "multinomial") and args and args[0].is_floating_point():
            self.scores.append(args[0].clone())
            if name == "multinomial" or len(self.scores) > _STEPS:
                raise _Seen
        return function(*args, **kwargs or {})


def loop_scores(model: ModelCopy, inputs: list[Tensor], rows: int) -> list[Tensor]:
    choices = _Choices()
    try:
        with contextlib.suppress(_Seen), choices:
            model.functions[0](*inputs)
    except Exception:
        if not choices.scores:  # else it is only `.item()` that cannot take a batch
            raise
    return choices.scores


def other_contents(x: Tensor) -> Tensor:
    """Of the same shape and, as far as can be told, with the same padding and lengths."""
    if x.dim() < 2:
        return x
    if x.is_floating_point():
        noise = torch.rand(x.shape, generator=torch.Generator().manual_seed(0), device="cpu").to(x)
        return x * noise if x.any() else noise
    other = x.clone()
    other[x != 0] = x[x != 0].roll(1)
    if other.equal(x) and x.dtype != torch.bool:
        return torch.where(x > 1, x - 1, x + 1 if x.max() < 2 and x.min() == x.max() else x)
    return other


def _gap(a: Tensor, b: Tensor) -> float:
    """Between the same values in any order, relative to their scale."""
    a, b = (x.flatten().abs() if x.is_complex() else x.flatten() for x in (a, b))
    a, b = (x.double().nan_to_num().clamp(-1e4, 1e4).sort().values for x in (a, b))
    scale = b.abs().masked_fill(b.abs() == 1e4, 0).max().clamp(min=1e-3)  # masks do not set it
    return float((a - b).abs().max() / scale)


def _differ(first: list[Tensor], second: list[Tensor]) -> bool:
    return any(a.shape != b.shape or not a.nan_to_num().equal(b.nan_to_num()) for a, b in zip(first, second))


class _Trials:
    def __init__(self, sandbox: ModelSandbox, observe: Observe) -> None:
        self._sandbox, self._observe = sandbox, observe
        self.steadies_noise = False

    def results(self, inputs: Inputs, rows: int = 1) -> list[Tensor] | None:
        """None if the model rejects the inputs."""

        def observed(model: ModelCopy) -> list[Tensor]:
            given = [x.clone(memory_format=torch.contiguous_format) for x in inputs]
            with KeyedNoise(None) if self.steadies_noise else contextlib.nullcontext():
                return [x.clone() for x in self._observe(model, given, rows)]

        try:
            return self._sandbox.run(observed)
        except MemoryError:
            raise
        except Exception:
            return None

    def batch_error(self, row: Inputs, axes: Axes, in_every_result: bool = False) -> float | None:
        """How far two rows together are from each alone. None if the model rejects even one."""
        if (alone := self.results(row)) is None:
            return None
        other: Inputs = [*map(other_contents, row)]
        if (second := self.results(other)) is None:
            other, second = row, alone
        both = self.results([torch.cat([x, y], axis) for x, y, axis in zip(row, other, axes)], 2)
        gaps = [
            _gap(together, torch.cat([a.flatten(), b.flatten()]))
            for together, a, b in zip(both or (), alone, second)
            if a.numel() and together.numel() == a.numel() + b.numel()
        ]
        return math.inf if in_every_result and len(gaps) < len(alone) else max(gaps, default=math.inf)

    def is_random(self, row: Inputs) -> bool:
        return _differ(self.results(row) or [], self.results(row) or [])

    def reads_axis_0(self, row: Inputs, axes: Axes) -> bool:
        """Whether axis 0 of the inputs that have their rows elsewhere can grow, and all of it is read."""
        moved = [k for k, axis in enumerate(axes) if axis]
        other = [*map(other_contents, row)]
        for grown in (moved, *([k] for k in moved)):
            results = [
                self.results([torch.cat([a[k], b[k]]) if k in grown else x for k, x in enumerate(row)])
                for a, b in ((row, other), (row, row), (other, other))
            ]
            if results[0] is not None and all(x is not None and _differ(results[0], x) for x in results[1:]):
                return True
        return False


def _candidates(example: Inputs, free: Sequence[bool]) -> list[Axes]:
    """The other ways to pick one axis of each input such that all are of one size, the likeliest first."""
    found: list[Axes] = []
    for size in set(example[0].shape):
        choices = [
            [axis for axis, n in enumerate(x.shape if is_free else x.shape[:1]) if n == size]
            for x, is_free in zip(example, free)
        ]
        found += filter(any, itertools.islice(itertools.product(*choices), _MOST_TRIALS**2))
    return sorted(found, key=lambda axes: (max(axes), sum(axes), axes))[:_MOST_TRIALS]


def _first_row(example: Inputs, axes: Axes) -> Inputs:
    return [x.narrow(axis, 0, 1) for x, axis in zip(example, axes)]


def _other_axes(trials: _Trials, example: Inputs, free: Sequence[bool], must_show: bool) -> Axes | None:
    """With `must_show`, the model takes slices of axis 0 too, and must show that they are not its rows."""
    one_at_a_time = None
    for axes in _candidates(example, free):
        row = _first_row(example, axes)
        # An example of one batch-first row needs more than some results to be taken for several rows.
        splits_a_row = must_show and len(example[0]) == 1 < example[0].shape[axes[0]]
        if (error := trials.batch_error(row, axes, in_every_result=splits_a_row)) is None:
            continue
        is_batch, is_one_row = error < _ROUNDING, example[0].shape[axes[0]] == 1
        is_same_either_way = is_batch and is_one_row and len(example[0]) == 1
        if (
            not must_show
            or is_same_either_way
            or ((is_batch or is_one_row) and trials.reads_axis_0(row, axes))
        ):
            if is_batch:
                return axes
            one_at_a_time = one_at_a_time or axes
    return one_at_a_time


def find_batch_axes(
    sandbox: ModelSandbox, observe: Observe, example: Inputs, free: Sequence[bool]
) -> tuple[Axes, Axes]:
    """Where the model has its rows, and the example. An input that is not `free` has them first."""
    trials, usual = _Trials(sandbox, observe), (0,) * len(example)
    row = _first_row(example, usual)
    random_state = torch.get_rng_state()
    trials.results(example)
    trials.steadies_noise = not random_state.equal(torch.get_rng_state())
    error = trials.batch_error(row, usual) if len({len(x) for x in example}) == 1 else None
    if error is not None and (error < _CLEARLY_WRONG or trials.is_random(row)):
        return usual, usual
    if axes := _other_axes(trials, example, free, must_show=error is not None):
        return axes, axes
    # A one-layer h0 that is given as [rows, 1, hidden] is, row by row, in PyTorch's layout.
    if error == math.inf and len(example[0]) > 1:
        for axes in _candidates(row, free):
            is_of_row = row[0].shape[axes[0]] == 1
            if is_of_row and (error := trials.batch_error(row, axes)) is not None and error < _ROUNDING:
                return axes, usual
    return usual, usual


def _block(one: Tensor, two: Tensor, axis: int) -> int:
    """For an axis that merges rows with positions: how many positions of a row lie together, or 0 for all."""
    size = one.shape[axis]
    if size < 2 or two.shape != (*one.shape[:axis], 2 * size, *one.shape[axis + 1 :]):
        return 0
    for block in (n for n in range(size, 0, -1) if not size % n):
        first, second = two.unflatten(axis, (-1, 2, block)).unbind(axis + 1)
        if torch.isclose(first, second, _ROUNDING, _ROUNDING * 1e-2, equal_nan=True).all():
            return block % size
    return 0


def output_spec(index: int, one: Tensor, two: Tensor, likely_axis: int) -> OutputSpec:
    """From the output for a row, and for that row twice. The latter is `one` if the model refused it."""
    dtype = str(one.dtype).removeprefix("torch.")
    differing = [axis for axis, size in enumerate(two.shape) if (size,) != one.shape[axis : axis + 1]]
    if not differing:
        axis = next((axis for axis in (likely_axis, 0) if one.shape[axis : axis + 1] == (1,)), None)
        return OutputSpec(index, dtype, axis or 0, axis is None)
    axis, adds_axis = min(differing[0], one.dim()), two.dim() > one.dim()
    return OutputSpec(index, dtype, axis, adds_axis, 0 if adds_axis else _block(one, two, axis))
