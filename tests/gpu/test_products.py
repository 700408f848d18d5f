"""Products stay in full float32, whatever the process has set."""

import re
import threading
from types import SimpleNamespace

import pytest
import torch
from contract.operations import SIZES, check_operations
from gpu.emulated import EmulatedGpu, emulated_engine
from torch.utils._python_dispatch import TorchDispatchMode

from bigru_rt._backends.pytorch import TorchEngine, products


@pytest.fixture(params=["high", "medium"])
def reduced_precision(request):
    torch.set_float32_matmul_precision(request.param)
    yield
    assert torch.get_float32_matmul_precision() == request.param
    torch.set_float32_matmul_precision("highest")


def is_guarded():
    return bool(products._libtorch()._ZN2at11NoTF32Guard19should_disable_tf32Ev() & 1)


class RoundingProducts(TorchDispatchMode):
    """Rounds the operands of every float32 product, as a device may."""

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if re.search("mm$|matmul|linear|einsum|conv", operation.overloadpacket.__name__):
            args = [x.bfloat16().float() if getattr(x, "dtype", None) == torch.float32 else x for x in args]
        return operation(*args, **kwargs or {})


@pytest.mark.parametrize(
    "make", [TorchEngine, lambda plan: emulated_engine(plan, gpu=EmulatedGpu(interpret=False))]
)
def test_no_operation_rounds(reduced_precision, make, monkeypatch):
    monkeypatch.setattr("bigru_rt._backends.cuda.fused.FEW_MULTIPLY_ADDS", 0)
    with RoundingProducts():
        check_operations(make, SIZES["ragged"])


def test_a_product_on_a_gpu_holds_torchs_guard_for_its_own_thread_only(reduced_precision, monkeypatch):
    monkeypatch.setattr(torch.backends.cuda, "preferred_blas_library", lambda: torch._C._BlasBackend.Cublas)

    class OnGpu(SimpleNamespace):
        def __matmul__(self, other):
            found = [is_guarded()]
            thread = threading.Thread(target=lambda: found.append(is_guarded()))
            thread.start()
            thread.join()
            return found

    assert products.product(OnGpu(is_cuda=True), None) == [True, False] and not is_guarded()
