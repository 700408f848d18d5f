"""Tells in microseconds whether anything that a model's code can reach has changed."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._nests import is_container
from .survey import Survey, contents_of

_SAMPLED = 16  # elements of each tensor
_version = operator.attrgetter("_version")


def _sample(array: np.ndarray) -> np.ndarray:
    """A view of a few evenly spaced elements, which shows later writes."""
    flat = array.ravel("K")
    if not np.may_share_memory(flat, array):
        return array[(0,) * (array.ndim - 1)][:_SAMPLED] if array.size else flat
    return flat[:: len(flat) // _SAMPLED | 1]


def _memory_of(tensor: Tensor) -> np.ndarray:
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(tensor.element_size(), torch.int64)
    return tensor.detach().view(integers).numpy()


def _views_of(container: Any) -> tuple[Any, ...]:
    return (dict.keys(container), dict.values(container)) if isinstance(container, dict) else (container,)


class Snapshot:
    """Attributes, closures, globals and containers are compared item by item, by identity.

    A container of more than 4,096 items is compared by its length, unless `whole_tables` is set. A tensor is
    compared by its version counter, its address and, on the CPU, a sample of its elements. An array
    is compared by a sample.
    """

    def __init__(
        self,
        survey: Survey,
        tensors: Sequence[Tensor],
        whole_tables: bool = False,
    ) -> None:
        self._cells = [cell for _, cell in survey.cells.values()]
        self._containers, self._scripted = survey.containers, list(survey.scripted.values())
        compared = [x for x in survey.containers if whole_tables or is_container(x)]
        self._views = [view for container in compared for view in _views_of(container)]
        self._getters: list[Callable[[str], Any]] = []  # in step with `_names`
        self._names: list[str] = []
        for kind in survey.classes:
            names = list(survey.named_members(kind))
            self._getters += [vars(kind).get] * len(names)
            self._names += names
        for namespace in survey.namespaces.values():
            if namespace.names is None and not namespace.skipped:
                self._views.append(namespace.attributes.values())
                continue
            names = list(namespace.read())
            self._getters += [namespace.attributes.get] * len(names)
            self._names += names
        self._tensors = [tensor for tensor in tensors if tensor.layout == torch.strided]
        self._versioned = [tensor for tensor in tensors if not tensor.is_inference()]
        on_cpu = (tensor for tensor in self._tensors if tensor.is_cpu and not tensor.is_complex())
        arrays = [*map(_memory_of, on_cpu), *(array for array in survey.arrays if array.dtype != object)]
        self._samples = [_sample(array) for array in arrays]
        self._objects, self._numbers = self._objects_now(), self._numbers_now()

    def _objects_now(self) -> list[Any]:
        return [
            *itertools.chain.from_iterable(self._views),
            *itertools.chain.from_iterable(map(contents_of, self._cells)),
            *map(operator.call, self._getters, self._names),
        ]

    def _numbers_now(self) -> list[Any]:
        return [
            *map(len, self._containers),
            *map(_version, self._versioned),
            *map(Tensor.data_ptr, self._tensors),
            *map(np.ndarray.tobytes, self._samples),
        ]

    def holds(self) -> bool:
        objects = self._objects_now()
        return (
            len(objects) == len(self._objects)
            and all(map(operator.is_, objects, self._objects))
            and self._numbers_now() == self._numbers
            and not any(state.changed() for state in self._scripted)
        )
