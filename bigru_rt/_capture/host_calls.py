"""Operations that have no rule stay PyTorch calls inside the plan."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from .._nests import leaves, map_nest
from .._plan import build, ops
from .._plan.graph import Node
from .._plan.rewriting import Facts
from .._plan.sizes import Dim, Shape, Size, evaluate, product, symbol, symbols_in
from .arguments import fits_float32, to_array
from .joined_calls import JoinedCalls
from .trace import Trace, Unsupported, user_line


@dataclass(frozen=True)
class Operand:
    """The place of a tensor, or of a number read from one, among a call's arguments."""

    index: int
    shape: Shape
    dtype: torch.dtype | type
    device: torch.device | None = None

    def restored(self, array: np.ndarray) -> Any:
        if not isinstance(self.dtype, torch.dtype):
            return self.dtype(array)
        tensor = torch.from_numpy(array.copy())
        return (torch.view_as_complex(tensor) if self.dtype.is_complex else tensor).to(
            self.device, self.dtype
        )


def tensors_in(result: Any) -> list[Tensor]:
    return [leaf for _, leaf in leaves(result, "", objects=True) if isinstance(leaf, Tensor)]


@dataclass(frozen=True, eq=False)
class HostCall:
    function: Callable[..., list[Tensor]]
    arguments: Any  # a nest, with an Operand or a Size for each run-time value
    name: Hashable  # equal for functions that do the same

    def shaped(self, arrays: Sequence[np.ndarray], symbols: Sequence[int]) -> list[np.ndarray]:
        """The operands with their axes of size 1, which the plan leaves out."""
        return [x.reshape(ops.concrete(shape, symbols)) for x, shape in zip(arrays, self._shapes)]

    @functools.cached_property
    def _shapes(self) -> list[Shape]:
        found = {x.index: x.shape for _, x in leaves(self.arguments, "") if isinstance(x, Operand)}
        return [found[index] for index in sorted(found)]

    def results(self, arrays: Sequence[np.ndarray], symbols: Sequence[int]) -> list[np.ndarray]:
        return self.applied(self.shaped(arrays, symbols), symbols)

    def applied(self, arrays: Sequence[np.ndarray], symbols: Sequence[int]) -> list[np.ndarray]:
        def filled(leaf: Any) -> Any:
            if isinstance(leaf, Operand):
                return leaf.restored(arrays[leaf.index])
            return evaluate(leaf, symbols) if isinstance(leaf, Size) else leaf

        with torch.no_grad(), torch.autocast("cpu", enabled=False):
            tensors = self.function(*map_nest(self.arguments, filled, {}))
            if not all(map(fits_float32, tensors)):
                raise ValueError("its integers are too large for float32")
            return [to_array(tensor) for tensor in tensors]

    def is_repeatable(self, arrays: Sequence[np.ndarray], results: Sequence[Tensor]) -> bool:
        """Whether these operands always give these results, so that they can stand for the call."""
        if any(isinstance(leaf, (Size, torch.Generator)) for _, leaf in leaves(self.arguments, "")):
            return False
        generator = torch.get_rng_state()
        again = self.results(arrays, ())
        same = all(
            np.array_equal(to_array(x), y, equal_nan=True) and fits_float32(x) for x, y in zip(results, again)
        )
        return same and all(x.is_cpu for x in results) and torch.equal(generator, torch.get_rng_state())

    def shapes_follow_values(
        self, arrays: Sequence[np.ndarray], symbols: Sequence[int], results: Sequence[Tensor]
    ) -> bool:
        """Whether operands that are all 0 or all 1 give results of other shapes."""
        shapes = [to_array(x).shape for x in results]
        for filled in (np.zeros_like, np.ones_like):
            with contextlib.suppress(Exception):  # the call need not take such values
                if [x.shape for x in self.results([*map(filled, arrays)], symbols)] != shapes:
                    return True
        return False


@dataclass(frozen=True, eq=False)
class _Packed:
    """A node has one output, so the results go end to end."""

    call: HostCall
    shapes: list[Shape]
    joined: JoinedCalls

    @property
    def key(self) -> Hashable:
        def told(leaf: Any) -> Hashable:
            if not isinstance(leaf, Tensor):
                return repr(leaf)
            return (
                leaf.data_ptr() if leaf.numel() > 4096 else to_array(leaf).tobytes(),
                leaf.shape,
                leaf.dtype,
            )

        return self.call.name, *((path, told(leaf)) for path, leaf in leaves(self.call.arguments, ""))

    def __call__(self, arrays: list[np.ndarray], symbols: Sequence[int]) -> np.ndarray:
        results = self.call.results(arrays, symbols)
        if [x.shape for x in results] != [ops.concrete(shape, symbols) for shape in self.shapes]:
            raise ValueError("the results have other shapes than when they were recorded")
        return np.concatenate([x.ravel() for x in results])

    def together(self, rows: list[list[np.ndarray]], symbols: Sequence[int]) -> np.ndarray | None:
        shaped = [self.call.shaped(operands, symbols) for operands in rows]
        shapes = [ops.concrete(shape, symbols) for shape in self.shapes]
        return self.joined(lambda arrays: self.call.applied(arrays, symbols), shaped, shapes)


def _resized(array: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    return array[np.ix_(*(np.arange(n) % have for n, have in zip(shape, array.shape)))] if shape else array


def _size_that_fits(seen: list[tuple[list[int], int]], known: list[Dim]) -> Dim:
    """The simplest of the usual forms that gives each size seen."""
    symbols, first = seen[0]
    forms = itertools.chain(
        [0],
        known,
        (dim * k for dim in known for k in range(2, 9)),
        ((dim + shift) // k for dim in known for k in range(2, 9) for shift in range(k)),
        (a + b for a, b in itertools.combinations(known, 2)),
    )
    for form in forms:
        guess = form + (first - evaluate(form, symbols))
        if all(evaluate(guess, values) == size for values, size in seen):
            return guess
    raise Unsupported("the size of its result is not a simple function of its inputs' sizes")


def infer_shapes(seen: list[tuple[list[int], list[tuple[int, ...]]]], known: list[Dim]) -> list[Shape]:
    """From the results' shapes at several values of the symbols."""
    if len({tuple(map(len, shapes)) for _, shapes in seen}) > 1:
        raise Unsupported("the rank of its result depends on its inputs' sizes")
    return [
        tuple(
            _size_that_fits([(values, shapes[k][axis]) for values, shapes in seen], known)
            for axis in range(len(shape))
        )
        for k, shape in enumerate(seen[0][1])
    ]


def probe_shapes(trace: Trace, call: HostCall, nodes: list[Node], arrays: list[np.ndarray]) -> list[Shape]:
    """Runs the call again at other sizes, to learn how its results' shapes follow them."""
    spelled = [leaf for _, leaf in leaves(call.arguments, "") if isinstance(leaf, Size)]
    known: list[Dim] = [
        *dict.fromkeys([*(d for x in nodes for d in x.shape if isinstance(d, Size)), *spelled])
    ]
    used = sorted(set().union(*map(symbols_in, known)))
    trials = [trace.symbols]
    for extra in (1, 2, 7, 12) if used else ():
        # Earlier symbols grow more, since a length read from a tensor must stay within the input's.
        trials.append([n + extra * (len(trace.symbols) - k) for k, n in enumerate(trace.symbols)])
    seen = []
    for values in trials:
        with contextlib.suppress(Exception):
            given = [_resized(array, ops.concrete(x.shape, values)) for x, array in zip(nodes, arrays)]
            seen.append((values, [x.shape for x in call.results(given, values)]))
    if not seen:
        raise Unsupported("it cannot be called again")
    return infer_shapes(seen, known + [symbol(k) for k in used])


def host_nodes(call: HostCall, operands: list[Node], shapes: list[Shape], label: str) -> list[Node]:
    lengths = [product(shape) for shape in shapes]
    joined = JoinedCalls([*map(Facts().is_constant, operands)])
    packed = ops.host(
        *map(build.squeeze, operands), shape=(sum(lengths),), call=_Packed(call, shapes, joined), label=label
    )
    starts: list[Dim] = [0, *itertools.accumulate(lengths)]
    return [
        build.reshape(build.narrow(packed, 0, start, n), shape)
        for start, n, shape in zip(starts, lengths, shapes)
    ]


def describe(function: Callable[..., Any], name: str) -> str:
    module = getattr(function, "__module__", None) or "Tensor"
    for prefix in ("fft", "linalg", "special"):
        if name.startswith(f"{prefix}_"):
            module, name = f"torch.{prefix}", name.removeprefix(f"{prefix}_")
    return f"{module.replace('._C._nn', '.nn.functional')}.{name} at {user_line()}"
