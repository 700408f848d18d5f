import copy
import gc
import inspect
import pickle
import weakref

import pytest
import torch
from compat import simulated_device
from torch import nn

from bigru_rt.compat._memory_optimizer import MemoryOptimizer

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
device = simulated_device.device


class Tied(nn.Module):
    """All frozen but for one layer. It reads the embedding's weight without calling the embedding."""

    def __init__(self):
        super().__init__()
        self.embedding = nn.Embedding(7, 4).requires_grad_(False)
        self.adapter = nn.Linear(4, 4)
        self.gru = nn.GRU(4, 4).requires_grad_(False)
        self.attention = nn.MultiheadAttention(4, 2).requires_grad_(False)

    def forward(self, tokens):
        hidden, _ = self.gru(self.adapter(self.embedding(tokens)))
        return self.attention(hidden, hidden, hidden)[0] @ self.embedding.weight.t()


TOKENS = torch.tensor([[1, 5, 2], [6, 0, 3]])


def settings():
    return torch.backends.cudnn.benchmark, torch.get_float32_matmul_precision()


def test_only_configure_changes_process_wide_settings(monkeypatch):
    before = settings()
    optimizer, model = MemoryOptimizer(vram_fraction=1), nn.Linear(2, 2)
    with optimizer.zero_grad_context(model), optimizer.amp_context():
        optimizer.get_memory_mb()
        optimizer.report_peak()
        optimizer.cpu_offload_constrained(model)
    assert settings() == before

    # The setters are replaced, so that the other tests keep full precision and the whole GPU.
    changes = []
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", False)
    monkeypatch.setattr(torch, "set_float32_matmul_precision", changes.append)
    monkeypatch.setattr(torch.cuda, "set_per_process_memory_fraction", changes.append)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    optimizer.configure()
    assert torch.backends.cudnn.benchmark
    assert changes == ["high", 1.0] and isinstance(changes[1], float)


@pytest.mark.parametrize("fraction", [0, -0.5, 85, float("nan")])
def test_a_bad_fraction_is_refused(fraction):
    with pytest.raises(ValueError, match="vram_fraction"):
        MemoryOptimizer(fraction)


def test_the_report_follows_the_processs_own_memory():
    MemoryOptimizer.cleanup()
    before = MemoryOptimizer.get_memory_mb()
    block = torch.ones(128 << 20, dtype=torch.uint8)
    after = MemoryOptimizer.get_memory_mb()
    assert after["process_mb"] - before["process_mb"] == pytest.approx(block.numel() >> 20, abs=32)
    assert 0 < after["available_mb"] < after["total_mb"]
    assert after["device"] == ("cuda" if torch.cuda.is_available() else "cpu")
    assert MemoryOptimizer.report_peak() == after.get("max_allocated_mb", 0.0)


def test_gradients_and_garbage_are_freed_even_after_an_error():
    model = nn.Linear(2, 2)
    with pytest.raises(KeyError), MemoryOptimizer().zero_grad_context(model):
        model(torch.ones(2)).sum().backward()
        cycle = [model.weight.grad]
        cycle.append(cycle)
        gradient = weakref.ref(cycle[0])
        del cycle
        raise KeyError
    assert model.weight.grad is None and gradient() is None


def test_gradient_checkpointing_says_whether_it_is_on():
    def refuse():
        raise ValueError("not for this architecture")

    model, calls = nn.Linear(2, 2), []
    with pytest.warns(RuntimeWarning, match="Linear has no"):
        assert not MemoryOptimizer.enable_gradient_checkpointing(model)
    model.gradient_checkpointing_enable = refuse
    with pytest.warns(RuntimeWarning, match="not for this architecture"):
        assert not MemoryOptimizer.enable_gradient_checkpointing(model)
    model.gradient_checkpointing_enable = lambda: calls.append("enabled")
    assert MemoryOptimizer.enable_gradient_checkpointing(model) and calls == ["enabled"]


def test_mixed_precision_is_off_on_the_cpu_when_disabled_and_where_unsupported():
    with MemoryOptimizer().amp_context("cpu"), MemoryOptimizer(enable_amp=False).amp_context("cuda"):
        assert not torch.is_autocast_enabled("cpu") and not torch.is_autocast_enabled("cuda")
    with pytest.warns(RuntimeWarning, match="mixed precision stays off"):
        MemoryOptimizer().amp_context("meta")
    with pytest.raises(RuntimeError, match="gpu"):
        MemoryOptimizer().amp_context("gpu")


def test_an_offloaded_model_gives_the_same_outputs_and_gradients(device):
    reference = Tied()
    model = copy.deepcopy(reference).to(device)
    frozen = sum(weight.numel() for weight in reference.parameters() if not weight.requires_grad)
    assert MemoryOptimizer.cpu_offload_constrained(model) == frozen
    assert MemoryOptimizer.cpu_offload_constrained(model) == 0

    for _ in range(2):
        expected, output = reference(TOKENS), model(TOKENS.to(device))
        assert output.device == device
        torch.testing.assert_close(output.cpu(), expected)
        expected.square().sum().backward()
        output.square().sum().backward()
    torch.testing.assert_close(
        model.adapter.weight.grad.cpu(), reference.adapter.weight.grad, rtol=1e-4, atol=1e-4
    )
    assert all(weight.is_cpu != weight.requires_grad for weight in model.parameters())
    assert list(model.state_dict()) == list(reference.state_dict())
    assert list(inspect.signature(model.forward).parameters) == ["tokens"]


def test_borrowed_weights_are_freed_when_forward_ends_or_is_interrupted(device):
    class Watched(nn.GRU):
        def forward(self, inputs):
            super().forward(inputs)
            borrowed.append((self.weight_hh_l0.device, weakref.ref(self.weight_hh_l0)))
            if len(borrowed) == 2:
                raise KeyboardInterrupt

    borrowed = []
    model, inputs = Watched(4, 4).requires_grad_(False).to(device), torch.ones(2, 4).to(device)
    MemoryOptimizer.cpu_offload_constrained(model)
    model(inputs)
    assert borrowed[0][1]() is None
    with pytest.raises(KeyboardInterrupt):
        model(inputs)
    gc.collect()
    assert [(where, weight()) for where, weight in borrowed] == [(device, None)] * 2
    assert model.weight_hh_l0.is_cpu


def test_an_offloaded_model_can_be_loaded_moved_and_copied(device):
    model, other = Tied().to(device), Tied()
    MemoryOptimizer.cpu_offload_constrained(model)
    model.load_state_dict(other.state_dict())
    expected = other(TOKENS)
    torch.testing.assert_close(model(TOKENS.to(device)).cpu(), expected)

    copies = [copy.deepcopy(model.cpu()), pickle.loads(pickle.dumps(model))]
    torch.testing.assert_close(model(TOKENS), expected)
    model.embedding.weight.zero_()
    for each in copies:
        torch.testing.assert_close(each(TOKENS), expected)
        each.adapter.to(device)
        torch.testing.assert_close(each(TOKENS.to(device)).cpu(), expected)


@pytest.mark.parametrize("where", ["cpu", "meta"])
def test_a_model_with_nothing_to_offload_is_left_alone(where):
    model = nn.Linear(2, 2, device=where).requires_grad_(False)
    assert MemoryOptimizer.cpu_offload_constrained(model) == 0
    assert model.weight.device.type == where and "forward" not in vars(model)


@needs_gpu
def test_offloading_frees_gpu_memory_and_keeps_ties():
    model = nn.Sequential(nn.Linear(1024, 1024, bias=False), nn.Linear(1024, 1024, bias=False))
    model[1].weight = model[0].weight
    model.requires_grad_(False).cuda()
    before = MemoryOptimizer.get_memory_mb()["allocated_mb"]
    assert MemoryOptimizer.cpu_offload_constrained(model) == 1024 * 1024
    assert MemoryOptimizer.get_memory_mb()["allocated_mb"] <= before - 4
    assert model[1].weight is model[0].weight


@needs_gpu
def test_mixed_precision_on_a_gpu_is_bfloat16():
    matrix = torch.ones(2, 2, device="cuda")
    with MemoryOptimizer().amp_context("cuda:0"):
        assert (matrix @ matrix).dtype == torch.bfloat16
