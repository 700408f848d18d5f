"""What the GPU backend must do. A subclass gives the `gpu` fixture, emulated or real."""

import functools
import math
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from contract.decoding import CHAT, DecodingContract, rows_of
from contract.operations import SIZES, check_operations
from contract.plans import VOCAB, batch_of, dense, request, settings, sources, translator
from contract.rules import RulesContract
from contract.sampling import SamplerContract, random_case
from gpu.emulated import CapturedEngine, graphs_only

from bigru_rt._backends import pytorch
from bigru_rt._backends.cuda import CudaEngine
from bigru_rt._backends.cuda.fused import FusedKernels
from bigru_rt._backends.cuda.sampler import fused_sample
from bigru_rt._backends.cuda.selfcheck import KERNELS
from bigru_rt._backends.interface import Batch, Request
from bigru_rt._plan import ops
from bigru_rt._plan.evaluate import compute
from bigru_rt._plan.graph import Node, Plan, Step
from bigru_rt._plan.ops.recurrent import GATES

WEIGHT_TYPES = [torch.float32, torch.float16, torch.bfloat16]


def random(*shape):
    return torch.from_numpy(np.random.default_rng(shape).standard_normal(shape, np.float32))


def in_float64(op, *operands, **attrs):
    return compute(Node(op, (), (), attrs), [x.double().numpy() for x in operands], [])


def fused(gpu, op, *operands, **options):
    moved = [x.to(gpu.device) if isinstance(x, torch.Tensor) else x for x in operands]
    return getattr(FusedKernels(gpu, KERNELS), op)(*moved, **options).cpu().numpy()


def assert_close(found, expected):
    np.testing.assert_allclose(found, expected, rtol=1e-4, atol=2e-5)


class KernelSuite(SamplerContract):
    @pytest.fixture
    def sample(self, gpu):
        return functools.partial(fused_sample, gpu)

    @pytest.mark.parametrize("dtype", WEIGHT_TYPES)
    @pytest.mark.parametrize(("lines", "columns"), [(1, 1), (1, 260), (3, 37), (7, 132), (9, 5)])
    def test_linear(self, gpu, dtype, lines, columns):
        weight, addend = (random(7, columns) / columns**0.5).to(dtype), random(1, 7).expand(lines, -1)
        layouts = [random(lines, columns), random(lines, columns + 4)[:, 1:-3], random(columns, lines).T]
        for x, activation in zip([*layouts, random(lines, 1).expand(-1, columns)], ops.ACTIVATIONS):
            expected = in_float64("linear", x, weight, addend, activation=activation)
            assert_close(fused(gpu, "linear", x, weight, addend, activation), expected)

    @pytest.fixture
    def few_lines_only(self, monkeypatch):
        """Sends more than 8 lines the way of large batches: torch's products, then the gates kernel."""
        monkeypatch.setattr("bigru_rt._backends.cuda.fused.FEW_MULTIPLY_ADDS", 0)

    @pytest.mark.parametrize("cell", ["gru", "lstm", "projected lstm"])
    @pytest.mark.parametrize("dtype", WEIGHT_TYPES)
    @pytest.mark.parametrize(("lines", "width"), [(1, 1), (1, 132), (2, 37), (7, 8), (17, 19)])
    def test_recurrent_step(self, gpu, few_lines_only, cell, dtype, lines, width):
        hidden, cell = 4 if "projected" in cell else width, cell.split()[-1]
        rows, state = GATES[cell] * width, random(hidden + width * (cell == "lstm"), lines).T
        weight, input_weight = ((random(rows, n) * 2 / n**0.5).to(dtype) for n in (hidden, 44))
        for more in [(), (random(lines, 44), input_weight)]:
            operands = ("recurrent_step", random(lines, rows), state, weight, random(rows), *more)
            assert_close(fused(gpu, *operands, cell=cell), in_float64(*operands, cell=cell))

    @pytest.mark.parametrize("cell", ["gru", "lstm"])
    @pytest.mark.parametrize("directions", [1, 2])
    @pytest.mark.parametrize("lengths", [[6], [3, 0, 7, 1, 5], [2, 7] * 9])
    def test_recurrent_sequence(self, gpu, few_lines_only, cell, directions, lengths):
        rows, parts = GATES[cell] * 12, 1 + (cell == "lstm")
        gates, first = (
            random(len(lengths), 7, directions * rows),
            random(len(lengths), directions * parts * 12),
        )
        weights = (random(directions, rows, 12) / 2, random(directions, rows))
        gates[torch.arange(7) >= torch.tensor(lengths)[:, None]] = math.nan
        found = fused(gpu, "recurrent_sequence", gates, first, *weights, torch.tensor(lengths), cell=cell)
        for line, n in enumerate(lengths):
            expected = in_float64("recurrent_sequence", gates[line, :n], first[line], *weights, cell=cell)
            assert_close(found[line, :n], expected)

    @pytest.mark.parametrize("fill", [-math.inf, -2.0])
    @pytest.mark.parametrize(
        ("width", "context", "lengths"), [(1, 1, [1]), (300, 270, [70, 33]), (19, 5, [40, 0, 2])]
    )
    def test_attention(self, gpu, fill, width, context, lengths):
        rows, longest = len(lengths), max(lengths)
        keys, values, mask = (
            random(rows, longest, width),
            random(rows, longest, context),
            torch.zeros(rows, longest),
        )
        mask[:, :35] = longest > 1  # a whole block of times, and for the short rows everything
        padding = torch.arange(longest) >= torch.tensor(lengths)[:, None]
        keys[padding], values[padding] = math.nan, math.nan
        operands = (
            keys,
            random(rows, width),
            random(1, width).expand(rows, -1) / 4,
            values,
            random(rows, longest),
            mask,
        )
        found = fused(gpu, "attention", *operands, fill, torch.tensor(lengths) if rows > 1 else None)
        for row, n in enumerate(lengths):
            own = [x[row] if k in (1, 2) else x[row, :n] for k, x in enumerate(operands)]
            assert_close(found[row, : context + n], in_float64("attention", *own, fill=fill))

    @pytest.mark.parametrize("spread", [0, 1e-30, 3, 1e30])
    def test_the_sampler_agrees_with_the_cpu_on_a_large_vocabulary(self, sample, spread):
        logits = random(5, 256_000) * spread
        filters = {"top_k": [0, 40, 5000, 0, 90], "top_p": [1, 0.9, 0.5, 0.02, 1], "flags": [0, 0, 0, 4, 2]}
        asked = Request(settings(5, temperature=0.8, **filters), streams_count_up=True)
        for found, expected in zip(sample(logits, asked), pytorch.sample(logits, asked)):
            np.testing.assert_array_equal(found, expected)

    def test_the_sampler_agrees_with_the_native_one(self, sample):
        native = pytest.importorskip("bigru_rt._backends.native")
        logits, asked = random_case(100, 1000, seed=0)
        for found, expected in zip(sample(torch.from_numpy(logits), asked), native.sample(logits, asked, 1)):
            np.testing.assert_array_equal(found, expected)


class EngineSuite(DecodingContract, RulesContract):
    @pytest.fixture
    def make(self, gpu):
        return functools.partial(CudaEngine, gpu=gpu)

    def test_slots_that_trade_places(self, make):
        rng, slots = np.random.default_rng(0), (ops.slot((3,), 0), ops.slot((3,), 1))
        logits = dense(rng, slots[0], VOCAB)
        initial = (ops.const([1, 2, 3]), ops.const([-3, 0, -1]))
        plan = Plan((), 0, (), initial, slots, Step((), slots[::-1], logits, logits))
        batch, asked = Batch(np.empty((2, 0), np.int64), []), request(max_new_tokens=11)
        (tokens, _) = rows_of(make(plan).generate(batch, asked))
        assert tokens[0] != tokens[1] and tokens == (tokens[:2] * 6)[:11]


class GraphSuite(EngineSuite):
    @pytest.fixture
    def make(self, gpu, monkeypatch):
        """Its engines capture each shape's second run, so that short tests meet both ways."""
        monkeypatch.setattr("bigru_rt._backends.cuda.graphs.RUNS_BEFORE_CAPTURE", 1e-9)
        graphs_only(monkeypatch)
        monkeypatch.setattr(gpu.other_threads, "are_asleep", lambda: True)
        return functools.partial(CudaEngine, gpu=gpu)

    @pytest.mark.parametrize("sizes", SIZES)
    def test_every_operation_in_a_graph(self, gpu, sizes):
        check_operations(functools.partial(CapturedEngine, gpu=gpu), SIZES[sizes])

    @pytest.mark.parametrize(("first_step", "precision"), [(False, "float32"), (True, "bfloat16")])
    def test_graphs_serve_batch_after_batch(self, make, first_step, precision):
        plan = translator(first_step=first_step)
        engine, plain = make(plan, precision=precision), pytorch.TorchEngine(plan, precision=precision)
        assert engine.fallback_reasons == []
        cases = [
            ((8, 7, 8, 6), 43, 1.2),
            ((2, 5, 1), 9, 1.2),
            ((11,), 3, 1),
            ((3, 9) * 16, [2] * 29 + [35] * 3, 1),
        ]
        for lengths, budget, penalty in cases:
            options = CHAT | {"max_new_tokens": budget, "repetition_penalty": penalty, "logprobs": True}
            found, expected = (
                e.generate(batch_of(sources(*lengths)), request(**options)) for e in (engine, plain)
            )
            assert rows_of(found) == rows_of(expected) and (found.kept == expected.kept).all()
            np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=1e-4)

    def test_threads_share_the_graphs(self, make):
        engine = make(translator())

        def stream(seed):
            rows, _ = engine.prefill(batch_of(sources(5, seed=seed)))
            rows.begin(request(**CHAT))
            return [rows_of(rows.decode(2)) for _ in range(4)]

        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(stream, range(6))) == list(map(stream, range(6)))
