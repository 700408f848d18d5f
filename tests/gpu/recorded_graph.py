"""A stand-in for a CUDA graph on the CPU.

Like the real one it replays operations on the very tensors that were captured, and runs none of the captured
Python. So a value that was baked in, or a buffer that was rebound, gives wrong results here too.
"""

import functools

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_leaves

_HOST_FUNCTIONS = {"numpy", "tolist", "item", "cpu", "to", "tensor", "as_tensor", "__array__", "__bool__"}
_HOST_OPERATIONS = {"_local_scalar_dense", "item", "lift_fresh", "nonzero", "masked_select", "equal"}
_PRODUCTS = {"matmul", "mm", "bmm", "addmm", "baddbmm", "linear", "einsum"}


class HostAccessError(AssertionError):
    """The captured code waited for the device, or copied from the host."""


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


def _spoil(tensor):
    tensor.fill_(float("nan") if tensor.is_floating_point() else 1)


class _NoHostAccess(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in _HOST_FUNCTIONS:
            raise HostAccessError(f"{function.__name__} inside a graph")
        return function(*args, **kwargs or {})


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.actions, self.uses_cublas = [], False
        self._fresh = {}  # the tensors that it makes, by address
        self._before = {}  # the memory from outside that it writes to, and what that held

    def capture(self, body):
        """The operations have to run to be recorded, but a real capture computes nothing."""
        try:
            with _NoHostAccess(), self:
                return body()
        finally:
            while self._before:
                storage, contents = self._before.popitem()[1]
                storage.copy_(contents)
            self.spoil()

    @torch.inference_mode()
    def spoil(self):
        for tensor in self._fresh.values():
            _spoil(tensor)

    def _save(self, tensors):
        for storage in (x.untyped_storage() for x in tensors):
            if storage.data_ptr() not in self._fresh and storage.data_ptr() not in self._before:
                self._before[storage.data_ptr()] = storage, storage.clone()

    def add(self, action, tensors):
        """Records a kernel launch, whose insides are not the graph's business."""
        self.actions.append(action)
        with _disable_current_modes(), torch._C.DisableTorchFunction():
            self._save(tensors)
            action()

    @property
    def launches(self):
        return sum(not isinstance(action, Allocation) for action in self.actions)

    def replay(self):
        for action in self.actions:
            action()

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        name, inputs = operation.overloadpacket.__name__, _tensors((args, kwargs))
        if name in _HOST_OPERATIONS or (name == "index" and any(x.dtype == torch.bool for x in inputs[1:])):
            raise HostAccessError(f"{name} inside a graph")
        call = functools.partial(operation, *args, **kwargs or {})
        self.uses_cublas |= name in _PRODUCTS
        if operation._schema.is_mutable:
            self._save(inputs)
        result = call()
        outputs, known = _tensors(result), {x.untyped_storage().data_ptr() for x in inputs}
        if operation._schema.is_mutable:
            self.actions.append(call)
        elif not any(x.untyped_storage().data_ptr() in known for x in outputs):
            self._fresh |= {x.untyped_storage().data_ptr(): x for x in outputs}
            if "empty" in name:
                self.actions.append(Allocation(outputs[0]))
            else:
                self.actions.append(lambda: [old.copy_(new) for old, new in zip(outputs, _tensors(call()))])
        return result


class Allocation:
    """Launches nothing, and leaves the worst that memory could hold."""

    def __init__(self, tensor):
        self._tensor = tensor

    def __call__(self):
        _spoil(self._tensor)
