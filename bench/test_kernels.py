"""Each kernel, called through a one-operation plan. Run `pytest bench`; BIGRU_RT_ISA picks the kernels."""

import numpy as np
import pytest
from native import plans
from native.plans import N, batch_of, forward_plan, full, normal, weight

from bigru_rt._backends import native
from bigru_rt._plan import ops

PRECISIONS = ["float32", "bfloat16", "int8"]
CHAT = {"temperature": 0.7, "top_k": 40, "top_p": 0.9}


@pytest.fixture(params=sorted({1, native.default_threads()}), ids="threads={}".format)
def threads(request):
    return request.param


@pytest.fixture
def time_forward(benchmark, threads):
    def run(x, output, length, precision="float32"):
        engine = native.NativeEngine(forward_plan([x], output), threads, precision)
        outputs, faults = benchmark(engine.forward, batch_of(normal(0, length, *x.shape[1:])))
        assert faults == [] and np.isfinite(outputs[0]).all()

    return run


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("lines", [1, 64])
def test_linear(time_forward, lines, precision):
    x = ops.given((N, 512), 0)
    time_forward(x, plans.dense(0, x, 1536), lines, precision)


@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("lines", [1, 64])
def test_gru_step(time_forward, lines, precision):
    x = ops.given((N, 512), 0)
    step = ops.recurrent_step(
        full(0, N, 1536), x, weight(0, 1536, 512), weight(1, 1536), x, weight(2, 1536, 512)
    )
    time_forward(x, step, lines, precision)


@pytest.mark.parametrize("directions", [1, 2])
def test_gru_sequence(time_forward, directions):
    x = ops.given((N, 128), 0)
    time_forward(x, plans.recurrent_layer(0, x, 256, directions), 48)


def test_convolution(time_forward):
    x = ops.given((N, 256), 0)
    time_forward(x, plans.convolution(0, x, 256), 64)


def test_attention(time_forward):
    x, zeros = ops.given((N, 512), 0), full(0, N)
    time_forward(x, ops.attention(x, weight(0, 512), weight(1, 512), x, zeros, zeros, 0), 64)


@pytest.mark.parametrize("name", ["softmax", "layer_norm", "tanh", "mean_pool", "matmul"])
def test_row_operation(time_forward, name):
    x = ops.given((N, 512), 0)
    outputs = {
        "softmax": ops.softmax(x, False),
        "layer_norm": ops.layer_norm(x, 1e-5),
        "tanh": ops.elementwise(x, fn="tanh"),
        "mean_pool": ops.reduce(plans.transposed(x), "sum"),
        "matmul": ops.matmul(x, plans.transposed(x)),
    }
    time_forward(x, outputs[name], 64)


@pytest.mark.parametrize("path", ["screened", "dense"])
@pytest.mark.parametrize(("vocab", "depth", "rows"), [(4000, 256, 1), (4000, 256, 32), (32000, 512, 1)])
def test_output_layer(benchmark, threads, vocab, depth, rows, path):
    """Eight draws. Log-probabilities need every logit, so they time the dense layer."""
    layer = normal(1, vocab, depth, scale=depth**-0.5)
    engine = native.NativeEngine(
        plans.lookup_decoder(normal(0, vocab, depth), layer, normal(2, vocab) / 9), threads
    )
    ask = plans.request(**CHAT, streams_count_up=True, logprobs=path == "dense")
    benchmark(engine.generate, plans.no_inputs(rows), ask)
    assert getattr(engine.draws(), path) > 0


def test_fingerprint(benchmark, threads):
    arrays = [normal(0, 4 << 20)]
    assert benchmark(native.fingerprint, arrays, threads) == native.fingerprint(arrays, 1)
