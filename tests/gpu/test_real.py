"""The same suites on a real GPU, and what only a real one can show."""

import numpy as np
import pytest
import torch
from contract.decoding import CHAT, ROWS, rows_of
from contract.operations import SIZES, check_operations
from contract.plans import batch_of, request, translator
from contract.sampling import SamplerContract
from gpu.benchmark import Translator
from gpu.emulated import graphs_only
from gpu.resident_suite import ResidentSuite
from gpu.suites import EngineSuite, GraphSuite, KernelSuite

import bigru_rt
from bigru_rt._backends import pytorch
from bigru_rt._backends.cuda import CudaEngine
from bigru_rt._backends.cuda.device import gpu_for
from bigru_rt._backends.cuda.selfcheck import KERNELS, failures

pytestmark = [
    pytest.mark.skipif(not torch.cuda.is_available(), reason="there is no GPU"),
    pytest.mark.filterwarnings("error::bigru_rt.FallbackWarning"),
]


@pytest.fixture
def gpu():
    return gpu_for("cuda")


class TestKernels(KernelSuite):
    pass


class TestEngine(EngineSuite):
    pass


class TestGraphs(GraphSuite):
    pass


class TestResident(ResidentSuite):
    pass


class TestPlainSampler(SamplerContract):
    @pytest.fixture
    def sample(self):
        return lambda logits, asked: pytorch.sample(logits.cuda(), asked)


def generate(engine):
    return rows_of(engine.generate(batch_of(ROWS), request(**CHAT)))


def test_every_kernel_passes_its_self_check(gpu):
    assert failures(gpu, [*KERNELS, "resident"]) == {}


def test_the_plain_backend_runs_every_operation():
    check_operations(lambda plan: pytorch.TorchEngine(plan, "cuda"), SIZES["ragged"])


def test_the_callers_stream_and_autocast_change_nothing(monkeypatch):
    graphs_only(monkeypatch)
    engine, expected = CudaEngine(translator()), generate(pytorch.TorchEngine(translator()))
    with torch.cuda.stream(torch.cuda.Stream()), torch.autocast("cuda"):
        engine.warm_up(batch_of(ROWS), request(**CHAT))
        assert generate(engine) == expected
    assert generate(engine) == expected


def test_torchs_generator_and_graphs_are_left_usable(monkeypatch):
    graphs_only(monkeypatch)
    before = torch.cuda.get_rng_state()
    engine = CudaEngine(translator())
    engine.warm_up(batch_of(ROWS), request(**CHAT))
    generate(engine)
    assert torch.equal(before, torch.cuda.get_rng_state())
    graph, noise = torch.cuda.CUDAGraph(), torch.zeros(8, device="cuda")
    with torch.cuda.graph(graph):
        noise.uniform_(1, 2)
    graph.replay()
    assert noise.min() >= 1


def test_a_dropped_graph_leaves_the_others_their_cublas_workspace(monkeypatch):
    graphs_only(monkeypatch)
    monkeypatch.setattr("bigru_rt._backends.cuda.fused.FEW_MULTIPLY_ADDS", 0)
    plan, batch = translator(width=256), batch_of(ROWS * 8)
    first, second = CudaEngine(plan), CudaEngine(plan)
    for engine in (first, second):
        engine.warm_up(batch, request(**CHAT))
    expected = rows_of(second.generate(batch, request(**CHAT)))
    del first
    torch.cuda.empty_cache()
    bystander = torch.ones(2**26, device="cuda")
    assert rows_of(second.generate(batch, request(**CHAT))) == expected and bystander.eq(1).all()


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_sample_takes_cuda_tensors(dtype):
    logits = torch.randn(9, 5000, generator=torch.Generator().manual_seed(0)).to(dtype)
    found, expected = (bigru_rt.sample(x, top_k=40, top_p=0.9, seed=1) for x in (logits.cuda(), logits))
    assert found.tolist() == expected.tolist()


@pytest.mark.parametrize("rows", [1, 5, 70])
def test_a_compiled_model_gives_the_cpus_scores(rows):
    torch.manual_seed(0)
    model, source = Translator(500, 36, 74).eval(), torch.randint(3, 500, (rows, 45))
    on_gpu, on_cpu = (
        bigru_rt.compile(model.start, model.step, example=(source[:2],), bos_id=1, device=device, strict=True)
        for device in ("cuda", "cpu")
    )
    out = on_gpu.generate(source.numpy(), max_new_tokens=40, temperature=1, seed=0, logprobs=True)
    np.testing.assert_allclose(out.logprobs, on_cpu.score(source.numpy(), targets=out.tokens), atol=1e-4)
