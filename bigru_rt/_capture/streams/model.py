"""The ways to call a model that may carry a state, as an argument or on `self`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any

import torch
from torch import Tensor

from ..._nests import map_nest
from ..arguments import to_array
from ..host_calls import tensors_in
from ..probes import Row
from ..sandbox import Survey
from ..self_state import Place, call_with_state, effects_of
from ..settings import for_capture
from ..user_model import ForwardPass, parameters_of
from ..verify import TOLERANCE, relative_error

State = tuple[tuple[Any, ...], tuple[Any, ...]]  # the argument, if there is one, and the values on `self`
Advance = Callable[..., tuple[Any, State]]  # takes a State, and then the inputs
_MOST_TRIALS = 64
_CALLS_COMPARED = 3


class BadResult(TypeError):
    """A model with an explicit state does not return one."""


def _advance(
    function: Callable[..., Any], places: Sequence[Place], state: State, *inputs: Tensor
) -> tuple[Any, State]:
    argument, own = state
    result, own = call_with_state(function, places, own, *inputs, *argument)
    if not argument:
        return result, ((), own)
    if not isinstance(result, (tuple, list)) or len(result) != 2:
        found = f"{len(result)} values" if isinstance(result, (tuple, list)) else type(result).__name__
        raise BadResult(f"with `state`, the model must return (output, state), but it returned {found}")
    return result[0], ((result[1],), own)


def _outputs(function: Callable[..., Any], first_state: tuple[Any, ...], *inputs: Tensor) -> Any:
    return _advance(function, (), (first_state, ()), *inputs)[0]


def whole_signal(function: Callable[..., Any], first_state: tuple[Any, ...]) -> Callable[..., Any]:
    """The model as a function of its inputs alone. `first_state` is empty unless it takes a state."""
    return partial(_outputs, function, first_state) if first_state else function


def pieces_of(inputs: Sequence[Tensor], timed: Sequence[bool], length: int) -> Iterator[list[Tensor]]:
    for begin in range(0, inputs[timed.index(True)].shape[1] - length + 1, length):
        yield [
            x[:, begin : begin + length].contiguous() if has_time else x for x, has_time in zip(inputs, timed)
        ]


def _each_call(
    advance: Advance, state: State, timed: Sequence[bool], length: int, *inputs: Tensor
) -> list[list[Tensor]]:
    results = []
    for piece in pieces_of(inputs, timed, length):
        result, state = advance(state, *piece)
        results.append([x.clone() for x in tensors_in(result)])
    return results


def _one_row_states(first_state: tuple[Any, ...], rows: int) -> Iterator[tuple[Any, ...]]:
    """The state as it is, and then each way in which it may hold one for every row of the example."""
    yield first_state
    tensors = [x for x in tensors_in(first_state) if rows in x.shape] if rows > 1 else []
    choices = ([axis for axis, size in enumerate(x.shape) if size == rows] for x in tensors)
    for axes in itertools.islice(itertools.product(*choices), _MOST_TRIALS * bool(tensors)):
        narrowed = {id(x): x.narrow(axis, 0, 1).contiguous() for x, axis in zip(tensors, axes)}
        yield map_nest(first_state, lambda leaf: narrowed.get(id(leaf), leaf), {}, objects=True)  # noqa: B023


class Named(ForwardPass):
    """A wrapper of the user's function, whose inputs keep their names."""

    def __init__(self, wrapper: Callable[..., Any], model: StreamedModel) -> None:
        super().__init__(wrapper, batch_axes=model.batch_axes)
        self.parameters = parameters_of(model.function)


class StreamedModel:
    def __init__(
        self,
        function: Callable[..., Any],
        first_state: tuple[Any, ...],
        rows: list[Row],
        batch_axes: tuple[int, ...],
        example_rows: int,
    ) -> None:
        self.function, self.rows, self.batch_axes = function, rows, batch_axes
        row = rows[0]
        self.example_length = row[0].shape[1] if row and row[0].dim() > 1 else 0
        self.timed = [x.shape[1:2] == (self.example_length,) for x in row]  # if it is called on pieces
        with for_capture():
            self.first_argument = self._for_one_row(first_state, example_rows)
            self.whole = whole_signal(function, self.first_argument)
            self.places = self._places()

    def _for_one_row(self, first_state: tuple[Any, ...], rows: int) -> tuple[Any, ...]:
        failure, accepted = None, []
        for state in _one_row_states(first_state, rows):
            try:
                result = Named(whole_signal(self.function, state), self).call(self.rows[0])
            except (BadResult, MemoryError):
                raise
            except Exception as error:
                failure = failure or error
            else:  # a state for too many rows may only broadcast
                accepted.append((sum(x.numel() for x in tensors_in(result)), state))
        if not accepted:
            raise ValueError(
                f"the model fails on the first row of `example`: {type(failure).__name__}: {failure}"
            ) from failure
        return min(accepted, key=lambda pair: pair[0])[1]

    def _places(self) -> list[Place]:
        """The attributes in which the model keeps a state."""
        if self.batch_axes or not self.example_length:
            return []
        with torch.no_grad():
            found = effects_of([self.whole], self._call_evaluated)
        return [place for place in found.places if place.name != "training"]

    def _call_evaluated(self, whole: Callable[..., Any]) -> None:
        for module in Survey([whole], of_copy=True).modules:
            module.training = False
        whole(*(x.clone() for x in self.rows[0]))

    @property
    def has_state(self) -> bool:
        return bool(self.first_argument or self.places) and not self.batch_axes and self.example_length > 0

    @property
    def advance(self) -> Advance:
        return partial(_advance, self.function, self.places)

    @property
    def first_state(self) -> State:
        return self.first_argument, tuple(place.read() for place in self.places)

    def signal(self, length: int, seed: int = 0) -> Row:
        """Frames of the example in a random order."""
        generator = torch.Generator().manual_seed(seed)

        def drawn(x: Tensor) -> Tensor:
            frames = x[:, torch.randint(x.shape[1], (length,), generator=generator, device="cpu")]
            if not x.is_floating_point():
                return frames
            scales = 0.5 + torch.rand(frames.shape, generator=generator, device="cpu").to(x) / 2
            return frames * scales if x.any() else scales

        return tuple(drawn(x) if has_time else x for x, has_time in zip(self.rows[0], self.timed))

    @cached_property
    def _whole_pass(self) -> ForwardPass:
        return Named(self.whole, self)

    def _whole_outputs(self, row: Row) -> list[Tensor]:
        """Nothing if the model rejects the row."""
        try:
            return tensors_in(self._whole_pass.call(row))
        except MemoryError:
            raise
        except Exception:
            return []

    def output_grows(self) -> bool:
        one, two = (self._whole_outputs(self.signal(n * self.example_length)) for n in (1, 2))
        return any(a.shape != b.shape for a, b in zip(one, two))

    def agrees_with_calls_of(self, length: int) -> bool:
        """Whether calls on pieces of this length give what one call over all of them does."""
        signal = self.signal(_CALLS_COMPARED * self.example_length)
        whole = self._whole_outputs(signal)
        each_call = Named(partial(_each_call, self.advance, self.first_state, self.timed, length), self)
        try:
            pieces = zip(*each_call.call(signal))
            joined = [x[-1] if x[-1].shape == y.shape else torch.cat(x, 1) for x, y in zip(pieces, whole)]
        except MemoryError:
            raise
        except Exception:
            return False
        errors = (relative_error(to_array(x), to_array(y)) for x, y in zip(joined, whole))
        return bool(whole) and max(errors) < 10 * TOLERANCE
