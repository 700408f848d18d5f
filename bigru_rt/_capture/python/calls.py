"""Forms of Python's, NumPy's and PyTorch's functions that keep traced numbers traced."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .. import numbers
from ..arguments import map_arguments
from ..numbers import Traced, escaped, is_traced, plain, traced
from ..trace import active
from . import arrays, words
from .arrays import TracedArray


def _number(value: Any) -> Any:
    """A tensor of one element as a number."""
    value = arrays.as_tensor(value) if isinstance(value, TracedArray) else value
    if isinstance(value, Tensor) and value.numel() == 1:
        return value.item()
    return value


class TracedRange:
    """Its values are plain numbers, so that a loop may index lists with them."""

    def __init__(self, start: Any, stop: Any, step: int) -> None:
        self.start, self.stop, self.step = start, stop, step
        self.count = numbers.extreme("max", -((start - stop) // step), 0)

    def _values(self) -> range:
        trace = active.get()
        trace.repeat(trace.maximum(trace.dim(numbers.source_of(self.count), least=0), 0))
        if self.step > 0:
            escaped(self.start)  # a loop that counts down is taken to end at a fixed place
        else:
            escaped(self.stop)
        return range(plain(self.start), plain(self.stop), self.step)

    def __iter__(self) -> Iterator[int]:
        return iter(self._values())

    def __reversed__(self) -> Iterator[int]:
        return reversed(self._values())

    def __contains__(self, value: Any) -> bool:
        return 0 <= (value - self.start) // self.step < self.count and (value - self.start) % self.step == 0

    def __len__(self) -> int:
        return len(range(escaped(self.start), escaped(self.stop), self.step))

    def __getitem__(self, key: Any) -> Any:
        if isinstance(key, slice) and key == slice(None, None, -1):
            return _range(self.start + (self.count - 1) * self.step, self.start - self.step, -self.step)
        return range(escaped(self.start), escaped(self.stop), self.step)[key]

    def as_tensor(self) -> Tensor:
        return torch.arange(self.count) * self.step + self.start


def _range(*bounds: Any) -> Any:
    bounds = tuple(map(_number, bounds))
    if not any(map(is_traced, bounds)):
        return range(*bounds)
    range(*map(plain, bounds))  # for its errors
    trace = active.get()
    bounds = tuple(traced(plain(x), trace.dim(numbers.source_of(x), least=0), trace) for x in bounds)
    start, stop, step = (0, bounds[0], 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    return TracedRange(start, stop, escaped(step))


def _len(value: Any) -> Any:
    if isinstance(value, TracedRange):
        return value.count
    if isinstance(value, (Tensor, TracedArray)) and value.ndim:
        return value.shape[0]
    if isinstance(value, words.Word):
        return value.derived(len)
    length, trace = len(value), active.get(None)
    # A list that a loop has filled. If it is another, the two recordings of a loop will differ.
    if trace is None or not isinstance(value, (list, tuple)):
        return length
    return traced(length, trace.loops.lengths.get(length) or trace.counted(length), trace)


def _int(value: Any = 0, *args: Any, **kwargs: Any) -> Any:
    value = _number(value)
    if is_traced(value):
        return math.trunc(value)
    return value if hasattr(value, "steering") and isinstance(value, int) else int(value, *args, **kwargs)


def _float(value: Any = 0) -> Any:
    value = _number(value)
    return numbers.as_float(value) if is_traced(value) else float(value)


def _type(*args: Any, **kwargs: Any) -> Any:
    is_stand_in = len(args) == 1 and isinstance(args[0], (Traced, TracedArray))
    return args[0].__class__ if is_stand_in else type(*args, **kwargs)


def _extreme(choose: Any) -> Callable[..., Any]:
    def run(*args: Any, **kwargs: Any) -> Any:
        values = _listed(list)(args[0]) if len(args) == 1 else args
        if kwargs or not any(map(is_traced, values)) or not all(isinstance(x, (int, float)) for x in values):
            return choose(values, **kwargs)
        return functools.reduce(functools.partial(numbers.extreme, choose.__name__), values)

    return run


def _listed(kind: type) -> Callable[..., Any]:
    """`list` asks for a length before it iterates, which would guard that length."""
    return lambda items=(): kind(
        iter(items) if isinstance(items, (Tensor, TracedArray, TracedRange)) else items
    )


def _log(x: Any, base: Any = None) -> Any:
    log = numbers.MATH["log"]
    return log(_number(x)) if base is None else log(_number(x)) / log(_number(base))


def _of_numbers(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *operands: function(*map(_number, operands))


def _product(values: Any, *args: Any, **kwargs: Any) -> Any:
    is_shape = isinstance(values, (list, tuple)) and any(map(is_traced, values)) and not (args or kwargs)
    return math.prod(values) if is_shape else np.prod(values, *args, **kwargs)


def _data(leaf: Any) -> Any:
    return leaf.as_tensor() if isinstance(leaf, TracedRange) else arrays.as_tensor(leaf)


def _old_constructor(kind: Any) -> Callable[..., Tensor]:
    """`torch.FloatTensor` and its like take sizes or contents, and no mode sees them."""

    def construct(*args: Any, **kwargs: Any) -> Tensor:
        if kwargs or not args or (type(args[0]) is Tensor and len(args) == 1):
            return kind(*args, **kwargs)
        like = kind()
        if isinstance(args[0], torch.Size) or all(isinstance(x, (int, np.integer, Tensor)) for x in args):
            return torch.empty(*args, dtype=like.dtype, device=like.device)
        return torch.tensor(map_arguments(args[0], _data), dtype=like.dtype, device=like.device)

    return construct


def _from_data(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda data, **kwargs: function(_data(data) if isinstance(data, TracedRange) else data, **kwargs)


def _from_numpy(array: Any) -> Tensor:
    return array.tensor if isinstance(array, TracedArray) else torch.from_numpy(array)


_OLD_TYPES = [f"{kind}Tensor" for kind in ("Float", "Double", "Long", "Int", "Byte", "Bool")]
_FOLLOWED: dict[Any, Callable[..., Any]] = {
    len: _len, range: _range, int: _int, float: _float, type: _type, min: _extreme(min), max: _extreme(max),
    list: _listed(list), tuple: _listed(tuple), map: lambda f, *items: map(followed(f), *items),
    chr: lambda code: words.looked_up(code, chr),
    str: lambda *args: words.looked_up(args[0], str) if len(args) == 1 and is_traced(args[0]) else str(*args),
    **{getattr(math, name): _of_numbers(function) for name, function in numbers.MATH.items()},
    **{function: _of_numbers(function) for function in (math.floor, math.ceil, math.trunc)},
    math.log: _log, math.fabs: lambda x: abs(_float(x)), math.isnan: lambda x: _float(x) != _float(x),
    **{getattr(np, name): arrays.constructor(name) for name in arrays.CONSTRUCTORS},
    np.prod: _product, np.int64: _int, np.int32: _int, np.float64: _float,
    **{getattr(space, name): _old_constructor(getattr(space, name))
       for space in (torch, torch.cuda) for name in _OLD_TYPES if hasattr(space, name)},
    Tensor: _old_constructor(Tensor),
    torch.tensor: _from_data(torch.tensor),
    torch.from_numpy: _from_numpy,
}  # fmt: skip
_BY_IDENTITY = {id(function): replacement for function, replacement in _FOLLOWED.items()}


def followed(function: Any) -> Any:
    """The followed form of a function, or else the function."""
    return _BY_IDENTITY.get(id(function), function)
