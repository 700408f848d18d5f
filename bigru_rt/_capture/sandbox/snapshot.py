"""Tells in microseconds whether anything that a model's code can reach has changed."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ..._backends import native
from ..._nests import is_container
from .scripted import ScriptWatch
from .survey import Survey, contents_of

_SAMPLED = 16  # elements of each tensor
_version = operator.attrgetter("_version")


def _sample(array: np.ndarray) -> np.ndarray:
    """A view of a few evenly spaced elements, which shows later writes."""
    flat = array.ravel("K")
    if not np.may_share_memory(flat, array):
        return array[(0,) * (array.ndim - 1)][:_SAMPLED] if array.size else flat
    return flat[:: len(flat) // _SAMPLED | 1]


def _bits_of(tensor: Tensor) -> Tensor:
    integers = {1: torch.uint8, 2: torch.int16, 4: torch.int32}.get(tensor.element_size(), torch.int64)
    return tensor.detach().view(integers)


def _device_sample(tensor: Tensor) -> Tensor:
    bits = _bits_of(tensor)
    flat = bits.view(-1) if bits.is_contiguous() else bits[(0,) * (bits.dim() - 1)]
    return flat[:: len(flat) // _SAMPLED | 1]


def _items_of(containers: list[Any]) -> list[Any]:
    items: list[Any] = []
    for container in containers:
        items += itertools.chain(*dict.items(container)) if isinstance(container, dict) else container
        items.append(container)
    return items


def _are_same(first: list[Any], second: list[Any]) -> bool:
    return len(first) == len(second) and all(map(operator.is_, first, second))


def _holds_items(containers: list[Any], items: list[Any]) -> bool:
    if native.unavailable_reason():
        return _are_same(_items_of(containers), items)
    return native.extension().holds_items(containers, items)


class Snapshot:
    """Attributes, closures, globals and containers are compared item by item, by identity.

    A container of more than 4,096 items is compared by its length, unless `whole_tables` is set. A tensor is
    compared by its version counter, its address and a sample of its elements. An array is compared
    by a sample.
    """

    def __init__(
        self,
        survey: Survey,
        tensors: Sequence[Tensor],
        whole_tables: bool = False,
    ) -> None:
        self._cells = [cell for _, cell in survey.cells.values()]
        self._scripted = ScriptWatch(list(survey.scripted.values())) if survey.scripted else None
        self._containers = [x for x in survey.containers if whole_tables or is_container(x)]
        self._tables = [x for x in survey.containers if not (whole_tables or is_container(x))]
        self._getters: list[Callable[[str], Any]] = []  # in step with `_names`
        self._names: list[str] = []
        for kind in survey.classes:
            names = list(survey.named_members(kind))
            self._getters += [vars(kind).get] * len(names)
            self._names += names
        for namespace in survey.namespaces.values():
            if namespace.names is None and not namespace.skipped:
                self._containers.append(namespace.attributes)
                continue
            names = list(namespace.read())
            self._getters += [namespace.attributes.get] * len(names)
            self._names += names
        self._tensors = [tensor for tensor in tensors if tensor.layout == torch.strided]
        self._versioned = [tensor for tensor in tensors if not tensor.is_inference()]
        sampled = [x for x in self._tensors if not (x.is_complex() or x.is_quantized or x.is_meta)]
        arrays = [_bits_of(x).numpy() for x in sampled if x.is_cpu]
        arrays += [array for array in survey.arrays if array.dtype != object]
        self._device_samples = [  # one copy to the host for each device
            [_device_sample(x) for x in sampled if x.device == device]
            for device in {x.device for x in sampled if not x.is_cpu}
        ]
        self._samples = [_sample(array) for array in arrays]
        self._items = _items_of(self._containers)
        self._objects, self._numbers = self._objects_now(), self._numbers_now()

    def _objects_now(self) -> list[Any]:
        return [
            *itertools.chain.from_iterable(map(contents_of, self._cells)),
            *map(operator.call, self._getters, self._names),
        ]

    def _numbers_now(self) -> list[Any]:
        return [
            *map(len, self._tables),
            *map(_version, self._versioned),
            *map(Tensor.data_ptr, self._tensors),
            *map(np.ndarray.tobytes, self._samples),
            *[torch.cat(samples).tolist() for samples in self._device_samples],
        ]

    def holds(self) -> bool:
        return (
            _holds_items(self._containers, self._items)
            and _are_same(self._objects_now(), self._objects)
            and self._numbers_now() == self._numbers
            and (self._scripted is None or self._scripted.holds())
        )
