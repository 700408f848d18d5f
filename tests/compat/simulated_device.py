"""A second device for machines without a GPU. It computes real values and refuses mixed operands."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

# Every build of PyTorch accepts this device's name.
SIMULATED = torch.device("meta")


class _DeviceTensor(torch.Tensor):
    is_meta = False  # Unlike a real meta tensor, it has values.
    __torch_function__ = torch._C._disabled_torch_function_impl

    @staticmethod
    def __new__(cls, values):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls, values.shape, values.stride(), values.storage_offset(), dtype=values.dtype, device=SIMULATED
        )
        tensor.held = values
        return tensor

    def __repr__(self):
        return f"simulated {self.held!r}"

    @classmethod
    def __torch_dispatch__(cls, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})


class SimulatedDevice(TorchDispatchMode):
    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        return _dispatch(func, args, kwargs or {})


def _dispatch(func, args, kwargs):
    tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
    on_device = any(isinstance(tensor, _DeviceTensor) for tensor in tensors)
    mixed = on_device and any(tensor.is_cpu and tensor.dim() > 0 for tensor in tensors)
    if mixed and func is not torch.ops.aten.copy_.default:
        raise RuntimeError(f"Expected all tensors to be on the same device in {func}")
    if kwargs.get("device") is not None:
        on_device = kwargs["device"] == SIMULATED
        kwargs = {**kwargs, "device": torch.device("cpu")}
    held_args, held_kwargs = tree_map_only(_DeviceTensor, lambda tensor: tensor.held, (args, kwargs))
    result = func(*held_args, **held_kwargs)
    if func.overloadpacket.__name__.endswith("_"):
        return args[0]
    return tree_map_only(torch.Tensor, _DeviceTensor, result) if on_device else result


@pytest.fixture(params=["simulated", "cuda"])
def device(request):
    torch.manual_seed(0)
    if request.param == "simulated":
        with SimulatedDevice():
            yield SIMULATED
    elif torch.cuda.is_available():
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            yield torch.device("cuda", torch.cuda.current_device())
    else:
        pytest.skip("needs a GPU")
