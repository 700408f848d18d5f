"""`torch.jit.trace` turns each size into a tensor, computes on that, and turns the result back."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from .python_operators import as_int, is_integer


def _quotient(a: Any, b: Any, rounding: str | None = None) -> Any:
    return None if rounding is None else a // b if rounding == "floor" else as_int(a / b)


_ARITHMETIC: dict[str, Callable[..., Any]] = {
    "NumToTensor": lambda a: a,
    "detach": lambda a: a,
    "add": lambda a, b, alpha: a + b * alpha,
    "sub": lambda a, b, alpha: a - b * alpha,
    "rsub": lambda a, b, alpha: b - a * alpha,
    "mul": operator.mul,
    "neg": operator.neg,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
    "div": _quotient,
}


class TracedSizes:
    """Does the same arithmetic on the sizes themselves, so that they stay expressions of the lengths."""

    def __init__(self) -> None:
        self._known: dict[int, tuple[Tensor, int, Any]] = {}  # a tensor, its version and its number

    def follow(self, schema: Any, inputs: list[Any], call: Callable[[Any, list[Any]], Any]) -> Any:
        name = schema.name.partition("::")[2].removesuffix("_")
        numbers = [self._number(value) for value in inputs] if name in _ARITHMETIC else [None]
        if name in ("Int", "IntImplicit", "ScalarImplicit") and (size := self._number(inputs[0])) is not None:
            return size
        result = call(schema, inputs)
        if (
            all(number is not None for number in numbers)
            and (size := _ARITHMETIC[name](*numbers)) is not None
        ):
            self._known[id(result)] = result, result._version, size
        return result

    def _number(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value if is_integer(value) or isinstance(value, str) else None
        with torch._C.DisableTorchFunction():
            if id(value) in self._known:
                _, version, number = self._known[id(value)]
                return number if value._version == version else None
            is_constant = isinstance(value, nn.Parameter) and not value._version
            return value.item() if is_constant and not value.dim() and value.dtype == torch.int64 else None
