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


class HostAccessError(AssertionError):
    """The captured code waited for the device, or copied from the host."""


def _tensors(tree):
    return [x for x in tree_leaves(tree) if isinstance(x, torch.Tensor)]


class _NoHostAccess(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        if getattr(function, "__name__", "") in _HOST_FUNCTIONS:
            raise HostAccessError(f"{function.__name__} inside a graph")
        return function(*args, **kwargs or {})


class RecordedGraph(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.actions, self._fresh = [], []

    def capture(self, body):
        with _NoHostAccess(), self:
            result = body()
        for tensor in self._fresh:  # a real capture computes nothing
            tensor.fill_(float("nan") if tensor.is_floating_point() else 1)
        return result

    def add(self, action):
        """Records a kernel launch, whose insides are not the graph's business."""
        self.actions.append(action)
        with _disable_current_modes(), torch._C.DisableTorchFunction():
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
        result = call()
        outputs, known = _tensors(result), {x.untyped_storage().data_ptr() for x in inputs}
        if operation._schema.is_mutable:
            self.actions.append(call)
        elif not any(x.untyped_storage().data_ptr() in known for x in outputs):
            self._fresh += outputs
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
        self._tensor.fill_(float("nan"))
