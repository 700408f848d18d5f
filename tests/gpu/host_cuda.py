"""Turns a process with a CPU build of torch into one with a GPU, for good.

`tensor.cuda()` then gives a tensor on "cuda:0", and bigru_rt runs on the emulated GPU. There is no cuDNN.
Run `python -m gpu.host_cuda SCRIPT [ARGUMENT ...]` in `tests`, or with `-m MODULE` for SCRIPT.
"""

import contextlib
import runpy
import sys
from pathlib import Path

import torch
from gpu.emulated import HERE, EmulatedGpu, built

from bigru_rt._backends.cuda import device
from bigru_rt._fallback import placement

_operations = torch.library.Library("aten", "IMPL")


def _sides(given, own, given_bias, own_bias):
    return (given, own) if given_bias is None else (given + given_bias, own + own_bias)


def _gru_cell(given, own, hidden, given_bias=None, own_bias=None):
    given, own = (x.chunk(3, 1) for x in _sides(given, own, given_bias, own_bias))
    new = (given[2] + (given[0] + own[0]).sigmoid() * own[2]).tanh()
    return new + (given[1] + own[1]).sigmoid() * (hidden - new), hidden.new_empty(0)


def _lstm_cell(given, own, memory, given_bias=None, own_bias=None):
    admit, keep, new, show = sum(_sides(given, own, given_bias, own_bias)).chunk(4, 1)
    memory = keep.sigmoid() * memory + admit.sigmoid() * new.tanh()
    return show.sigmoid() * memory.tanh(), memory, memory.new_empty(0)


def _storage_clone(storage):
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage).clone().untyped_storage()


def install():
    root = Path(torch.__file__).parent
    flags = [f"-I{root}/include", f"-DTORCH_BUILD={torch.version.git_version}"]
    built(HERE / "host_cuda.cpp", flags, libraries=[f"-L{root}/lib", "-ltorch_cpu", "-lc10"])
    _operations.impl("_thnn_fused_gru_cell", _gru_cell, "CUDA")
    _operations.impl("_thnn_fused_lstm_cell", _lstm_cell, "CUDA")
    torch.UntypedStorage.clone = _storage_clone
    torch.backends.cudnn.is_acceptable = lambda tensor: False

    gpu = device._GPUS[0] = EmulatedGpu(interpret=False, device="cuda:0")
    placement.has_cuda_extension = lambda: True
    vars(torch.cuda).update(
        _lazy_init=lambda: None,
        is_available=lambda: True,
        device_count=lambda: 1,
        current_device=lambda: 0,
        device=lambda index: contextlib.nullcontext(),
        synchronize=gpu.cuda.synchronize,
        get_device_name=lambda: gpu.name,
    )
    return gpu


if __name__ == "__main__":
    install()
    if sys.argv[1] == "-m":
        del sys.argv[:2]
        runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
    else:
        del sys.argv[0]
        sys.path.insert(0, str(Path(sys.argv[0]).parent))
        runpy.run_path(sys.argv[0], run_name="__main__")
