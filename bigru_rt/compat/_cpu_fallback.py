"""Run a call again on the CPU when the device runs out of memory."""

import functools
import inspect
import io
import itertools
import warnings
import weakref
from collections.abc import Callable, Generator, Iterator
from typing import Any, TypeVar, overload

import torch
from torch import nn

from .. import FallbackWarning
from .._runtime import is_out_of_memory
from ._memory_optimizer import MemoryOptimizer
from ._nested import leaves, map_leaves

_Function = TypeVar("_Function", bound=Callable[..., Any])
_Result = TypeVar("_Result")
_Callback = Callable[[], object]

_DEVICE_PARAMETERS = ("device", "map_location")
_MODULE_INTERNALS = frozenset(vars(nn.Module()))

# Callers go on passing device tensors to a module that a fallback has moved; those must follow it.
_moved_modules: weakref.WeakSet[nn.Module] = weakref.WeakSet()


@overload
def with_cpu_fallback(func: _Function, *, on_fallback: _Callback | None = None) -> _Function: ...
@overload
def with_cpu_fallback(*, on_fallback: _Callback | None = None) -> Callable[[_Function], _Function]: ...
def with_cpu_fallback(func: Any = None, *, on_fallback: _Callback | None = None) -> Any:
    """Decorate a function so that it runs once more, on the CPU, if the device runs out of memory.

    Tensor, module, optimizer and device arguments move to the CPU for the second try. `on_fallback()` is
    called before it, to switch whatever else the function uses. A generator starts again and skips the
    items that it has already given.
    """
    if on_fallback is not None and not callable(on_fallback):
        raise TypeError(f"on_fallback must be callable, not {type(on_fallback).__name__}")
    if func is None:
        return functools.partial(with_cpu_fallback, on_fallback=on_fallback)
    if not callable(func):
        raise TypeError(f"func must be callable, not {type(func).__name__}")
    if inspect.isasyncgenfunction(func):
        raise TypeError("an async generator cannot fall back to the CPU: wrap the calls that it makes")

    def function(*args: Any, **kwargs: Any) -> Any:
        call = _Call(func, args, kwargs, on_fallback)
        result = call.run()
        return call.resume(result) if inspect.isgenerator(result) else result

    def generator(*args: Any, **kwargs: Any) -> Generator[Any, Any, Any]:
        return (yield from function(*args, **kwargs))

    async def coroutine(*args: Any, **kwargs: Any) -> Any:
        return await _Call(func, args, kwargs, on_fallback).run_async()

    # Frameworks look at a function's kind, so the wrapper keeps it. A module's attributes are not copied.
    wraps = functools.wraps(func, updated=() if isinstance(func, nn.Module) else functools.WRAPPER_UPDATES)
    if inspect.iscoroutinefunction(func):
        return wraps(coroutine)
    return wraps(generator) if inspect.isgeneratorfunction(func) else wraps(function)


def safe_device_call(
    func: Callable[..., _Result],
    *args: Any,
    fallback_cpu: bool = True,
    on_fallback: _Callback | None = None,
    **kwargs: Any,
) -> _Result:
    """Call `func(*args, **kwargs)` as `with_cpu_fallback` would, or plainly if `fallback_cpu` is false."""
    if fallback_cpu:
        func = with_cpu_fallback(func, on_fallback=on_fallback)
    return func(*args, **kwargs)


class _Call:
    """One call, which may move to the CPU once.

    Each second try comes after its `except` block has ended. Until then the traceback holds the failed
    frames, and with them the tensors that filled the device.
    """

    def __init__(
        self,
        func: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        on_fallback: _Callback | None,
    ) -> None:
        self._func, self._args, self._kwargs = func, args, kwargs
        self._on_fallback = on_fallback
        self._fell_back = False
        self._on_cpu = False
        if _moved_modules and any(map(_is_still_moved, self._operands())):
            self._move_to_cpu()

    def run(self) -> Any:
        try:
            return self._invoke()
        except RuntimeError as error:
            if not self._can_retry(error):
                raise
            cause = str(error)
        self._fall_back(cause)
        return self._invoke()

    async def run_async(self) -> Any:
        try:
            return await self._invoke()
        except RuntimeError as error:
            if not self._can_retry(error):
                raise
            cause = str(error)
        self._fall_back(cause)
        return await self._invoke()

    def resume(self, generator: Generator[Any, Any, Any]) -> Generator[Any, Any, Any]:
        """Give the items of `generator`, this call's result, with none lost or repeated by a fallback."""
        # What the consumer sent or threw, by position. Plain iteration stores nothing.
        replies: dict[int, tuple[str, Any]] = {}
        given = 0
        try:
            while True:
                try:
                    item = self._advance(generator, replies.get(given))
                except StopIteration as stop:
                    return stop.value
                except RuntimeError as error:
                    thrown_by_consumer = given in replies and replies[given][1] is error
                    if thrown_by_consumer or not self._can_retry(error):
                        raise
                    cause = str(error)
                else:
                    given += 1
                    try:
                        if (sent := (yield item)) is not None:
                            replies[given] = "send", sent
                    except Exception as thrown:
                        replies[given] = "throw", thrown
                    item = None  # It may be the very memory that the next step needs.
                    continue
                self._fall_back(cause)
                generator = self._invoke()
                self._skip(generator, given, replies)
        finally:
            generator.close()

    def _advance(self, generator: Generator[Any, Any, Any], reply: tuple[str, Any] | None) -> Any:
        if reply is None:
            return next(generator)
        method, value = reply
        return getattr(generator, method)(map_leaves(_on_cpu, value) if self._on_cpu else value)

    def _skip(
        self, generator: Generator[Any, Any, Any], count: int, replies: dict[int, tuple[str, Any]]
    ) -> None:
        for position in range(count):
            try:
                self._advance(generator, replies.get(position))
            except StopIteration:
                raise RuntimeError(
                    f"{self._name} gave {count} items before the device ran out of memory, "
                    f"but only {position} when it was run again on the CPU"
                ) from None

    @property
    def _name(self) -> str:
        return getattr(self._func, "__qualname__", type(self._func).__name__)

    def _invoke(self) -> Any:
        return self._func(*self._args, **self._kwargs)

    def _operands(self) -> list[Any]:
        """The function and its arguments, with the object of each bound method in the method's place."""
        found = leaves((self._func, self._args, self._kwargs))
        return [leaf.__self__ if inspect.ismethod(leaf) else leaf for leaf in found]

    def _can_retry(self, error: RuntimeError) -> bool:
        if self._fell_back or not is_out_of_memory(error):
            return False
        if any(map(_is_used_up_by_reading, leaves((self._func, self._args, self._kwargs)))):
            error.add_note(
                f"{self._name} was not run again on the CPU: it takes an iterator or an open file, and "
                "would miss what it has already read. Pass a list or a path instead."
            )
            return False
        return True

    def _fall_back(self, cause: str) -> None:
        self._fell_back = True
        MemoryOptimizer.cleanup()
        warnings.warn(
            f"{self._name} ran out of device memory and is run again on the CPU: {cause}",
            FallbackWarning,
            stacklevel=4,
        )
        self._move_to_cpu()
        if self._on_fallback is not None:
            self._on_fallback()
        MemoryOptimizer.cleanup()

    def _move_to_cpu(self) -> None:
        self._on_cpu = True
        operands = self._operands()
        # Modules go first: a parameter that is also an argument has then moved with its module.
        for module in (operand for operand in operands if isinstance(operand, nn.Module)):
            _move_module(module)
        for optimizer in (operand for operand in operands if isinstance(operand, torch.optim.Optimizer)):
            _move_optimizer(optimizer)
        self._func, args, kwargs = map_leaves(_on_cpu, (self._func, self._args, self._kwargs))
        names = itertools.chain(_positional_names(self._func), itertools.repeat(""))
        self._args = tuple(map(_cpu_if_device_name, names, args))
        self._kwargs = {name: _cpu_if_device_name(name, value) for name, value in kwargs.items()}


def _on_cpu(value: Any) -> Any:
    if isinstance(value, torch.Tensor) and not value.is_meta:
        return value.cpu()
    if isinstance(value, torch.device) and value.type != "cpu":
        return torch.device("cpu")
    return value


def _cpu_if_device_name(parameter: str, value: Any) -> Any:
    # Only the parameter's name tells the device "cuda" from the text "cuda".
    return "cpu" if parameter in _DEVICE_PARAMETERS and isinstance(value, str | int) else value


def _positional_names(func: Callable[..., Any]) -> list[str]:
    try:
        parameters = inspect.signature(func.forward if isinstance(func, nn.Module) else func).parameters
    except (TypeError, ValueError):  # Many built-in functions have no signature.
        return []
    return [name for name, parameter in parameters.items() if parameter.kind < parameter.VAR_POSITIONAL]


def _move_module(module: nn.Module) -> None:
    module.cpu()
    for part in module.modules():
        _moved_modules.add(part)
        # Recurrent models often keep their state and device in plain attributes, which cpu() misses.
        for name, value in list(vars(part).items()):
            if name not in _MODULE_INTERNALS:
                vars(part)[name] = map_leaves(_on_cpu, value)
        if isinstance(vars(part).get("device"), str):
            vars(part)["device"] = "cpu"


def _move_optimizer(optimizer: torch.optim.Optimizer) -> None:
    # Loading puts each piece of state on the device of its parameter.
    optimizer.load_state_dict(optimizer.state_dict())


def _is_still_moved(operand: Any) -> bool:
    if not isinstance(operand, nn.Module) or operand not in _moved_modules:
        return False
    weights = [*operand.parameters(), *operand.buffers()]
    if weights and all(weight.is_cpu for weight in weights):
        return True
    _moved_modules.discard(operand)
    return False


def _is_used_up_by_reading(value: Any) -> bool:
    if isinstance(value, io.IOBase):
        return not value.closed and value.readable()
    return isinstance(value, Iterator)
