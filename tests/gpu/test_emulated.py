"""The GPU backend's own code and kernel sources, on the CPU."""

import ctypes
import importlib.util
import struct
import subprocess
import sys

import pytest
import torch
from contract.decoding import CHAT, ROWS, rows_of
from contract.plans import batch_of, request, translator
from gpu.emulated import HERE, EmulatedGpu, emulated_engine, graphs_only
from gpu.resident_suite import ResidentSuite
from gpu.suites import EngineSuite, GraphSuite, KernelSuite

from bigru_rt import FallbackWarning
from bigru_rt._backends import cuda, pytorch
from bigru_rt._backends.cuda.selfcheck import KERNELS, failures

HAS_TRITON = importlib.util.find_spec("triton") is not None
needs_triton = pytest.mark.skipif(not HAS_TRITON, reason="Triton is not installed")


class TestKernels(KernelSuite):
    @pytest.fixture(params=["forwards", "backwards"])
    def gpu(self, request):
        return EmulatedGpu(backwards=request.param == "backwards", interpret=HAS_TRITON)


class TestEngine(EngineSuite):
    @pytest.fixture(scope="class")
    @classmethod
    def gpu(cls):
        return EmulatedGpu(interpret=False)


class TestGraphs(GraphSuite, TestEngine):
    pass


class TestResident(ResidentSuite):
    @pytest.fixture(params=["forwards", "backwards"])
    def gpu(self, request):
        return EmulatedGpu(backwards=request.param == "backwards", interpret=False)


def generate(engine, rows=ROWS):
    return rows_of(engine.generate(batch_of(rows), request(**CHAT)))


def engine_on(gpu):
    return emulated_engine(translator(), gpu=gpu)


def raising(error, *events):
    def before(event):
        if event in events:
            raise error

    return before


@pytest.fixture(scope="module")
def expected():
    return generate(pytorch.TorchEngine(translator()))


@needs_triton
def test_the_triton_kernel_runs_inside_the_graphs(expected, monkeypatch):
    graphs_only(monkeypatch)
    engine = engine_on(EmulatedGpu(backwards=True))
    engine.warm_up(batch_of(ROWS[:1]), request(**CHAT))
    assert generate(engine, ROWS[:1]) == expected[:1] and engine.fallback_reasons == []


@pytest.mark.parametrize("kernel", sorted({*KERNELS} - {"lstm"}))
def test_a_kernel_that_fails_its_check_is_replaced(kernel, expected):
    engine = engine_on(EmulatedGpu(interpret=False, before=raising(RuntimeError("no image"), kernel)))
    assert engine.fallback_reasons == [f"plain PyTorch replaces the GPU's {kernel}: no image"]
    assert generate(engine) == expected


def test_graphs_replace_a_resident_kernel_that_fails_its_check(expected):
    engine = engine_on(EmulatedGpu(interpret=False, before=raising(RuntimeError("no image"), "resident")))
    assert engine.fallback_reasons == ["CUDA graphs replace the resident kernel: no image"]
    assert generate(engine) == expected


def test_graphs_replace_a_resident_kernel_that_stalls(expected):
    def stall(arguments):
        status = struct.unpack_from("10q", arguments)[8]
        ctypes.c_uint.from_address(status + 4).value = 1

    engine = engine_on(gpu := EmulatedGpu(interpret=False))
    gpu.run_resident = stall
    with pytest.warns(FallbackWarning, match="has stalled") as said:
        assert generate(engine) == generate(engine) == expected
    assert len(said) == 1 and "has stalled" in engine.describe()[-1]


def test_what_the_resident_kernel_lacks_is_named():
    engine = emulated_engine(translator(host=True), gpu=EmulatedGpu(interpret=False))
    assert "the resident kernel is not used, since it lacks reverse (in PyTorch)" in engine.describe()


def test_the_check_notices_wrong_numbers():
    class Miscounting(EmulatedGpu):
        def launch(self, kernel, first, *rest):
            super().launch(kernel, first._replace(tensor=first.tensor * 1.1), *rest)

        def attention(self, keys, *rest):
            return super().attention(keys * 1.1, *rest)

    assert list(failures(Miscounting(interpret=False), KERNELS)) == list(KERNELS)


def test_without_the_extension_plain_pytorch_runs(expected):
    gpu = EmulatedGpu(extension=False, interpret=False)
    engine = engine_on(gpu)
    assert generate(engine) == expected and len(engine.fallback_reasons) == 1
    with pytest.warns(FallbackWarning, match="without its CUDA extension"):
        assert cuda.sample(torch.eye(3), request(), gpu)[0].tolist() == [0, 1, 2]


@pytest.mark.skipif(torch.version.cuda is not None, reason="this build of torch has a device of that name")
def test_what_users_do_with_models_on_a_gpu():
    command = [sys.executable, "-m", "gpu.host_cuda", "-m", "pytest", "-q", "gpu/test_use.py"]
    done = subprocess.run(command, cwd=HERE.parent, capture_output=True, text=True)
    assert done.returncode == 0 and "skipped" not in done.stdout, done.stdout + done.stderr


COMPILE = """
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from bigru_rt.kernels.attention import WARPS, attention_kernel as kernel, constants

for fixed in (constants(256, 256, True), constants(37, 600, False) | {"bias_time": 1, "keys_time": 1}):
    types = dict.fromkeys(kernel.arg_names[:9], "*fp32") | {"lengths": "*i64", "fill": "fp32"}
    signature = {name: "constexpr" if name in fixed else types.get(name, "i32") for name in kernel.arg_names}
    source = ASTSource(kernel, signature, fixed)
    built = triton.compile(source, target=GPUTarget("cuda", 90, 32), options={"num_warps": WARPS})
    assert built.asm["cubin"] and ".target sm_90" in built.asm["ptx"]
"""


@needs_triton
def test_attention_compiles_for_sm_90(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)
    subprocess.run([sys.executable, "-c", COMPILE], check=True)


def test_cuda_info_needs_neither_the_extension_nor_triton(monkeypatch):
    for name in ("bigru_rt._cuda", "triton"):
        monkeypatch.setitem(sys.modules, name, None)
    info = cuda.cuda_info()
    assert (info["cuda_built"], info["triton"]) == (False, None)
    assert len(info["devices"]) == (torch.cuda.device_count() if torch.cuda.is_available() else 0)
