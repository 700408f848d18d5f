"""NumPy arrays that stand for recorded tensors, so that NumPy's usual calls are recorded as PyTorch's."""

from __future__ import annotations

import operator
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..arguments import map_arguments, unwatched
from ..numbers import Traced, escaped, plain
from ..trace import active


def _reduction(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda x, axis=None: function(x) if axis is None else function(x, axis)


def _new(function: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda shape, dtype=None: function(shape)


_LIKE_NUMPY: dict[str, Callable[..., Any]] = {
    "zeros": _new(torch.zeros), "ones": _new(torch.ones), "array": _new(torch.as_tensor),
    "asarray": _new(torch.as_tensor), "astype": lambda x, dtype: x.clone(), "copy": torch.clone,
    "ascontiguousarray": torch.clone, "full": lambda shape, value, dtype=None: torch.full(shape, value),
    "arange": lambda *bounds, dtype=None: torch.arange(*bounds), "eye": _new(torch.eye),
    "triu": lambda x, k=0: x.triu(k), "tril": lambda x, k=0: x.tril(k), "reshape": Tensor.reshape,
    "flatten": torch.flatten, "ravel": torch.flatten, "squeeze": _reduction(torch.squeeze),
    "expand_dims": lambda x, axis: x.unsqueeze(axis), "sum": _reduction(torch.sum),
    "max": _reduction(torch.amax), "min": _reduction(torch.amin), "argmax": _reduction(torch.argmax),
    "any": _reduction(torch.any), "all": _reduction(torch.all),
    "sort": lambda x, axis=-1: x.sort(axis).values, "argsort": lambda x, axis=-1: x.argsort(axis),
    "power": torch.pow, "equal": torch.eq, "invert": torch.bitwise_not, "rint": torch.round,
    **{name: getattr(torch, name) for name in (
        "add subtract multiply divide floor_divide remainder negative absolute sqrt exp log sin cos floor "
        "ceil less less_equal greater greater_equal not_equal bitwise_and bitwise_or where"
    ).split()},
}  # fmt: skip
CONSTRUCTORS = ("zeros", "ones", "full", "arange", "eye", "array", "asarray")


def _value(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, TracedArray) else plain(leaf)


def _escaped(leaf: Any) -> Any:
    return np.asarray(leaf) if isinstance(leaf, TracedArray) else escaped(leaf)


def as_tensor(leaf: Any) -> Any:
    if isinstance(leaf, TracedArray):
        return leaf.tensor
    return torch.from_numpy(leaf.copy()) if type(leaf) is np.ndarray else leaf


def followed_call(
    function: Callable[..., Any], in_torch: Callable[..., Any] | None, *args: Any, **kwargs: Any
) -> Any:
    """`function(*args)`, recorded as `in_torch` if that gives the same values."""
    if in_torch is not None and active.get(None) is not None:
        values, options = map_arguments((args, kwargs), _value)
        expected = function(*values, **options)
        try:
            tensors, options = map_arguments((args, kwargs), as_tensor)
            result = TracedArray(in_torch(*tensors, **options).to(_dtype_of(expected)))
            np.testing.assert_allclose(result.value, np.asarray(expected), rtol=1e-5, atol=1e-6, strict=True)
        except (TypeError, ValueError, RuntimeError, AssertionError):
            pass  # NumPy means something else by these arguments, so they are guarded below
        else:
            return result if isinstance(expected, np.ndarray) else result.tensor.item()
    args, kwargs = map_arguments((args, kwargs), _escaped)
    return function(*args, **kwargs)


def _dtype_of(array: Any) -> torch.dtype:
    return torch.from_numpy(np.empty(0, np.asarray(array).dtype)).dtype


def constructor(name: str) -> Callable[..., Any]:
    def construct(*args: Any, **kwargs: Any) -> Any:
        leaves: list[Any] = []
        map_arguments((args, kwargs), leaves.append)
        is_traced = any(isinstance(leaf, (Traced, TracedArray)) for leaf in leaves)
        return followed_call(getattr(np, name), _LIKE_NUMPY[name] if is_traced else None, *args, **kwargs)

    return construct


def _indexed(x: Tensor, key: Any) -> Tensor:
    """PyTorch's slices cannot run backwards."""
    entries = key if isinstance(key, tuple) else (key,)
    reverse = slice(None, None, -1)
    backwards = [k for k, entry in enumerate(entries) if isinstance(entry, slice) and entry == reverse]
    if not backwards:
        return x[key]
    return x.flip(backwards)[tuple(slice(None) if k in backwards else e for k, e in enumerate(entries))]


class TracedArray(np.lib.mixins.NDArrayOperatorsMixin):
    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor

    @property
    def value(self) -> np.ndarray:
        with unwatched():
            return self.tensor.numpy()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return np.ndarray  # for isinstance

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_arguments((args, kwargs or {}), as_tensor)
        return function(*args, **kwargs)

    def __array__(self, dtype: Any = None, copy: Any = None) -> np.ndarray:
        """The plain array, for code that cannot be followed. The recorder guards its values."""
        return self.tensor.__array__(dtype)

    def __array_ufunc__(
        self, ufunc: np.ufunc, method: str, *inputs: Any, out: Any = None, **rest: Any
    ) -> Any:
        in_torch = _LIKE_NUMPY.get(ufunc.__name__) if method == "__call__" and not rest else None
        result = followed_call(getattr(ufunc, method), in_torch and _on_tensor(in_torch), *inputs, **rest)
        if out is None:
            return result
        out[0][...] = result
        return out[0]

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return followed_call(function, _LIKE_NUMPY.get(function.__name__), *args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        if name in ("dtype", "ndim"):
            return getattr(self.value, name)
        if name in ("shape", "size"):
            return tuple(self.tensor.shape) if name == "shape" else self.tensor.numel()
        if name in ("tolist", "item"):
            return getattr(self.tensor, name)
        if name in _LIKE_NUMPY and name != "sort" and hasattr(np.ndarray, name):
            method = getattr(np.ndarray, name)
            return lambda *args, **kwargs: followed_call(method, _LIKE_NUMPY[name], self, *args, **kwargs)
        return getattr(np.asarray(self), name)

    def __getitem__(self, key: Any) -> Any:
        return followed_call(operator.getitem, _indexed, self, key)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.tensor[map_arguments(key, as_tensor)] = as_tensor(value)

    def __iter__(self) -> Iterator[Any]:
        return (TracedArray(row) if row.dim() else row.item() for row in self.tensor.unbind())

    def __reversed__(self) -> Iterator[Any]:
        return reversed([*iter(self)])

    def __len__(self) -> int:
        return len(self.tensor)

    def __bool__(self) -> bool:
        return bool(self.tensor)

    def __int__(self) -> int:
        return int(self.tensor)

    def __float__(self) -> float:
        return float(self.tensor)

    def __index__(self) -> int:
        return operator.index(self.tensor)

    def __repr__(self) -> str:
        return repr(self.value)


def _on_tensor(function: Callable[..., Any]) -> Callable[..., Any]:
    """PyTorch wants a tensor first, where NumPy takes a number too."""
    return lambda first, *rest: function(first if isinstance(first, Tensor) else torch.tensor(first), *rest)
