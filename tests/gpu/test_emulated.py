"""The GPU backend's own code and kernel sources, on the CPU."""

import gc
import importlib.util
import subprocess
import sys
import weakref

import numpy as np
import pytest
import torch
from contract.decoding import CHAT, ROWS, begun, rows_of
from contract.plans import batch_of, request, sources, translator
from gpu.emulated import EmulatedGpu, emulated_engine
from gpu.recorded_graph import HostAccessError
from gpu.suites import EngineSuite, KernelSuite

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
def test_the_triton_kernel_runs_inside_the_graphs(expected):
    engine = engine_on(EmulatedGpu(backwards=True))
    assert generate(engine) == expected and engine.fallback_reasons == []


def test_a_bucket_is_captured_once_and_then_only_replayed():
    events = []
    engine = engine_on(EmulatedGpu(interpret=False, before=events.append))
    generate(engine)
    events.clear()
    generate(engine, sources(2, 7, 3, 4, seed=1))
    assert events == ["replay"] * 3  # the start, eight steps, one step


def test_graphs_that_take_too_much_memory_are_dropped_even_in_mid_stream(expected):
    gpu = EmulatedGpu(interpret=False)
    gpu.reserved_share = lambda: len(gpu.launches_a_graph) * 0.2
    engine = engine_on(gpu)
    decoding = begun(engine, ROWS, request(**CHAT))
    first = rows_of(decoding.decode(4))
    generate(engine, sources(3))
    assert [a + b for a, b in zip(first, rows_of(decoding.decode(99)))] == expected
    assert len(engine._graphs._cached) == 1


@pytest.mark.parametrize("kernel", sorted({*KERNELS} - {"lstm"}))
def test_a_kernel_that_fails_its_check_is_replaced(kernel, expected):
    engine = engine_on(EmulatedGpu(interpret=False, before=raising(RuntimeError("no image"), kernel)))
    assert engine.fallback_reasons == [f"plain PyTorch replaces the GPU's {kernel}: no image"]
    assert generate(engine) == expected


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


def test_a_failed_capture_warns_once_and_runs_eagerly(expected):
    engine = engine_on(EmulatedGpu(interpret=False, before=raising(RuntimeError("not permitted"), "capture")))
    with pytest.warns(FallbackWarning, match="not permitted") as caught:
        assert generate(engine) == generate(engine) == expected
    assert len(caught) == len(engine.fallback_reasons) == 1


@pytest.mark.parametrize("event", ["gru", "capture", "replay"])
def test_out_of_memory_propagates_and_is_not_held_against_a_kernel(event, expected):
    gpu = EmulatedGpu(interpret=False, before=raising(torch.OutOfMemoryError("CUDA out of memory"), event))
    with pytest.raises(torch.OutOfMemoryError):
        generate(engine_on(gpu))
    gpu.before = raising(None)
    engine = engine_on(gpu)
    assert generate(engine) == expected and engine.fallback_reasons == []


def test_dropping_an_engine_frees_its_tensors_without_the_collector():
    engine = engine_on(EmulatedGpu(interpret=False))
    generate(engine)
    held = [weakref.ref(x) for x in (engine.program, *(e.graph for e in engine._graphs._cached.values()))]
    gc.disable()
    try:
        del engine
        assert [reference() for reference in held] == [None] * 3
    finally:
        gc.enable()


@pytest.mark.parametrize(
    "body",
    [
        lambda x: x.sum().item(),
        lambda x: x[x > 0],
        lambda x: x.numpy(),
        lambda x: torch.from_numpy(np.ones(2)),
    ],
)
def test_the_graph_stand_in_catches_host_access(body):
    x = torch.ones(2)
    with torch.inference_mode(), pytest.raises(HostAccessError):
        EmulatedGpu().capture(lambda: body(x))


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
