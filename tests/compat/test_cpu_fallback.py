import asyncio
import copy
import dataclasses
import functools
import inspect
import io
import subprocess
import sys
import weakref

import pytest
import torch
from compat import simulated_device
from torch import nn

from bigru_rt._errors import FallbackWarning
from bigru_rt._oom import is_out_of_memory
from bigru_rt.compat._cpu_fallback import safe_device_call, with_cpu_fallback

pytestmark = pytest.mark.filterwarnings("ignore:.*ran out of device memory")
device = simulated_device.device


def out_of_memory():
    return torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB")


def fails_once(func):
    pending = [out_of_memory]

    @functools.wraps(func)
    def flaky(*args, **kwargs):
        if pending:
            raise pending.pop()()
        return func(*args, **kwargs)

    return flaky


class Stateful(nn.Module):
    """Keeps its state in a plain attribute, and runs out of memory off the CPU while `full` is set."""

    def __init__(self):
        super().__init__()
        self.layer = nn.Linear(3, 3)
        self.hidden = torch.ones(3)
        self.full = True

    def place(self, device):
        self.hidden = self.hidden.to(device)
        return self.to(device)

    def forward(self, inputs):
        if self.full and not inputs.is_cpu:
            raise out_of_memory()
        return self.layer(inputs) + self.hidden


@pytest.mark.parametrize(
    "error",
    [
        torch.OutOfMemoryError("no room"),
        RuntimeError("CUDA out of memory. Tried to allocate 20.00 MiB"),
        RuntimeError("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported"),
        RuntimeError("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`"),
        RuntimeError("cuDNN error: CUDNN_STATUS_ALLOC_FAILED"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED"),
        RuntimeError("Triton Error [CUDA]: out of memory"),
        RuntimeError("recurrent_step: cudaErrorMemoryAllocation"),
    ],
    ids=str,
)
def test_device_memory_errors_are_recognised(error):
    assert is_out_of_memory(error)


@pytest.mark.parametrize(
    "error",
    [
        RuntimeError("CUDA error: device-side assert triggered"),
        RuntimeError("CUDA error: an illegal memory access was encountered"),
        RuntimeError("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_HOST_ALLOCATION_FAILED"),
        RuntimeError("cannot open /models/CUDA/weights.pt"),
        RuntimeError("cannot open /logs/CUDA out of memory/weights.pt"),
        RuntimeError("cannot open out of memory.pt"),
        RuntimeError("DefaultCPUAllocator: can't allocate memory: you tried to allocate 8 bytes"),
        MemoryError("out of memory"),
        ValueError("CUDA out of memory"),
    ],
    ids=str,
)
def test_other_errors_are_not_retried(error):
    calls = []

    def fail():
        calls.append("call")
        raise error

    with pytest.raises(type(error)) as raised:
        safe_device_call(fail, on_fallback=lambda: calls.append("fallback"))
    assert raised.value is error
    assert calls == ["call"]


def test_a_real_host_allocation_failure_is_not_a_device_one():
    with pytest.raises(RuntimeError) as raised:
        torch.empty(1 << 60, dtype=torch.uint8)
    assert not is_out_of_memory(raised.value)


def test_recognising_an_error_does_not_import_torch():
    script = (
        "import sys; from bigru_rt._oom import is_out_of_memory as check;"
        "assert check(RuntimeError('CUDA error: out of memory')) and 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_the_callback_switches_the_callers_own_setting_with_a_warning():
    config = {"device": "cuda"}

    @with_cpu_fallback(on_fallback=lambda: config.update(device="cpu"))
    def load(name):
        """Load it."""
        if config["device"] == "cuda":
            raise out_of_memory()
        return name, config["device"]

    with pytest.warns(FallbackWarning, match="load ran out of device memory.*2.00 GiB") as warned:
        assert [load("a"), load("b")] == [("a", "cpu"), ("b", "cpu")]
    assert [warning.filename for warning in warned] == [__file__]
    assert (load.__name__, load.__doc__) == ("load", "Load it.")


def test_the_failed_calls_tensors_are_freed_before_the_retry():
    scratch = []

    @with_cpu_fallback
    def work():
        if scratch:
            return scratch[0](), sys.exception()
        cycle = [torch.ones(4)]
        cycle.append(cycle)
        scratch.append(weakref.ref(cycle[0]))
        raise out_of_memory()

    assert work() == (None, None)


@pytest.mark.parametrize(("fallback_cpu", "tries"), [(True, 2), (False, 1)])
def test_there_is_at_most_one_retry(fallback_cpu, tries):
    calls = []

    def fail():
        calls.append("call")
        raise out_of_memory()

    with pytest.raises(torch.OutOfMemoryError):
        safe_device_call(fail, fallback_cpu=fallback_cpu)
    assert len(calls) == tries


def test_nested_tensors_move_and_the_rest_is_passed_as_it_is(device):
    @dataclasses.dataclass(frozen=True)
    class Batch:
        ids: torch.Tensor

    tensor = torch.arange(3.0).to(device)
    packed = nn.utils.rnn.PackedSequence(tensor, torch.tensor([2, 1]))
    nest, results = {"rows": [tensor, (tensor, "cuda")]}, []
    results.append(results)
    identity = fails_once(lambda *args, **kwargs: (*args, kwargs))
    moved, batch, same, kwargs = safe_device_call(identity, nest, Batch(tensor), results, packed=packed)

    assert batch.ids.is_cpu and batch.ids.tolist() == [0, 1, 2]
    assert moved["rows"][0] is moved["rows"][1][0] is batch.ids is kwargs["packed"].data
    assert moved["rows"][1][1] == "cuda"
    assert same is results
    assert nest["rows"][0] is tensor


def test_device_arguments_become_the_cpu():
    def load(text, device, other, *, map_location):
        return text, device, other, map_location

    result = safe_device_call(fails_once(load), "cuda", "cuda:1", torch.device("cuda"), map_location="cuda")
    assert result == ("cuda", "cpu", torch.device("cpu"), "cpu")


@pytest.mark.parametrize(
    "call",
    [
        lambda model, inputs: safe_device_call(model, inputs),
        lambda model, inputs: safe_device_call(model.forward, inputs=inputs),
        lambda model, inputs: safe_device_call(functools.partial(model.forward, inputs)),
        with_cpu_fallback(lambda model, inputs: model(inputs)),
    ],
    ids=["module", "method", "partial", "argument"],
)
def test_a_module_moves_and_stays_until_it_is_moved_back(device, call):
    model, inputs = Stateful(), torch.randn(2, 3)
    expected = model(inputs)
    model.place(device)
    torch.testing.assert_close(call(model, inputs.to(device)), expected)
    model.full = False
    torch.testing.assert_close(call(model, inputs.to(device)), expected)
    assert call(model.place(device), inputs.to(device)).device == device


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_training_goes_on_with_the_optimizers_state():
    def step(model, optimizer, inputs):
        optimizer.zero_grad()
        model(inputs).square().sum().backward()
        optimizer.step()

    reference, inputs = nn.Linear(3, 3), torch.randn(2, 3)
    model = copy.deepcopy(reference).cuda()
    optimizer, reference_optimizer = (torch.optim.Adam(each.parameters(), 0.1) for each in (model, reference))
    step(model, optimizer, inputs.cuda())
    safe_device_call(fails_once(step), model, optimizer, inputs.cuda())
    for _ in range(2):
        step(reference, reference_optimizer, inputs)
    torch.testing.assert_close(model.state_dict(), reference.state_dict())


def test_an_optimizer_keeps_its_state_and_its_parameters():
    weight = nn.Parameter(torch.zeros(1))
    weight.grad = torch.ones(1)
    optimizer = torch.optim.SGD([weight], lr=1, momentum=0.5)
    optimizer.step()
    safe_device_call(fails_once(torch.optim.SGD.step), optimizer)
    assert weight.item() == -2.5


@pytest.mark.parametrize("source", [iter([1, 2]), io.StringIO("1\n2\n")], ids=["iterator", "file"])
def test_a_half_read_argument_is_not_read_again(source):
    with pytest.raises(torch.OutOfMemoryError) as raised:
        safe_device_call(fails_once(lambda rows: list(rows)), source)
    assert "already read" in raised.value.__notes__[0]


@pytest.mark.parametrize("failing_step", [0, 2, 4])
def test_a_generator_loses_and_repeats_nothing(device, failing_step):
    @with_cpu_fallback
    def count(start):
        for step in range(5):
            if step == failing_step and not start.is_cpu:
                raise out_of_memory()
            yield start + step

    assert inspect.isgeneratorfunction(count)
    items = list(count(torch.tensor([10]).to(device)))
    assert [item.cpu().item() for item in items] == [10, 11, 12, 13, 14]
    assert [item.is_cpu for item in items] == [step >= failing_step for step in range(5)]


def test_a_generator_gets_again_what_was_sent_and_thrown():
    check = fails_once(lambda: None)

    def accumulate():
        total = 0
        while total < 100:
            try:
                total += yield total
            except KeyError:
                total *= 2
            if total > 10:
                check()
        return total

    totals = safe_device_call(lambda: accumulate())
    assert [next(totals), totals.send(3), totals.throw(KeyError()), totals.send(5)] == [0, 3, 6, 11]
    with pytest.raises(StopIteration) as stop:
        totals.send(100)
    assert stop.value.value == 111


def test_closing_reaches_the_generator_and_a_consumers_error_is_not_retried():
    events = []

    @with_cpu_fallback(on_fallback=lambda: events.append("fallback"))
    def items():
        try:
            yield 1
        finally:
            events.append("closed")

    closed, thrown = items(), items()
    assert next(closed) == next(thrown) == 1
    closed.close()
    with pytest.raises(torch.OutOfMemoryError):
        thrown.throw(out_of_memory())
    assert events == ["closed", "closed"]


def test_a_generator_that_cannot_be_replayed_says_so():
    queue = [1, 2]

    @with_cpu_fallback
    def drain():
        while queue:
            yield queue.pop()
            if not queue:
                raise out_of_memory()

    with pytest.raises(RuntimeError, match=r"gave 2 items .* only 0"):
        list(drain())


def test_a_coroutine_is_retried(device):
    @with_cpu_fallback
    async def double(values):
        if not values.is_cpu:
            raise out_of_memory()
        return values * 2

    assert asyncio.run(double(torch.ones(2).to(device))).tolist() == [2, 2]


def test_what_cannot_be_wrapped_is_refused():
    async def stream():
        yield 1

    with pytest.raises(TypeError, match="async generator"):
        with_cpu_fallback(stream)
    with pytest.raises(TypeError, match="func must be callable"):
        with_cpu_fallback("cpu")
    with pytest.raises(TypeError, match="on_fallback must be callable"):
        with_cpu_fallback(on_fallback="cpu")


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_a_real_gpu_failure_leaves_no_memory_behind():
    def work(values):
        scratch = values.repeat(1 << 20)
        if values.is_cuda:
            values.new_empty(torch.cuda.mem_get_info()[1])
        return scratch.sum().item(), torch.cuda.memory_allocated()

    values = torch.ones(2, device="cuda")
    before = torch.cuda.memory_allocated()
    total, during_retry = safe_device_call(work, values)
    assert total == 2 << 20
    assert during_retry <= before
