"""What the resident kernel must do. A subclass gives the `gpu` fixture, emulated or real."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from contract.decoding import CHAT, rows_of
from contract.operations import SIZES, every_output
from contract.plans import (
    VOCAB,
    M,
    N,
    batch_of,
    dense,
    gru_weights,
    part,
    random_const,
    request,
    sources,
    spread,
    start_of,
    translator,
)

from bigru_rt._backends import pytorch
from bigru_rt._backends.cuda import CudaEngine
from bigru_rt._backends.cuda.resident import Resident
from bigru_rt._backends.interface import BIAS, Batch, Cause, Ragged
from bigru_rt._backends.pytorch.kernels import Kernels
from bigru_rt._backends.pytorch.program import Program
from bigru_rt._backends.resident import Unsupported
from bigru_rt._plan import ops
from bigru_rt._plan.graph import Plan, Step
from bigru_rt._plan.ops.recurrent import GATES

LACKING = (
    "scan",
    "stop",
    "sort",
    "smallest",
    "fft",
    "noise",
    "running",
    "cumsum",
    "scatter",
    "projected",
    "image",
)


def resident(gpu, plan, precision="float32"):
    """Without the engine, which would hide a refusal behind its graphs."""
    return Resident(gpu, Program(plan, gpu.device, precision, Kernels()), [])


def random_batch(inputs, sizes):
    rng = np.random.default_rng(0)
    rows = [[rng.normal(size=ops.concrete(x.shape, own)).astype(np.float32) for x in inputs] for own in sizes]
    return rows, Batch(np.array(sizes), [[row[k] for row in rows] for k in range(len(inputs))])


def check_forward(gpu, inputs, outputs, sizes, name=""):
    plan = Plan(inputs, len(sizes[0]), (), tuple(outputs))
    rows, batch = random_batch(inputs, sizes)
    results = resident(gpu, plan).forward(batch)
    assert results is not None, name
    for row, given in enumerate(rows):
        expected, _ = start_of(plan, given, sizes[row])
        for node, result in zip(outputs, results):
            assert result[row].shape == expected[node].shape, name
            np.testing.assert_allclose(result[row], expected[node], rtol=2e-4, atol=2e-5, err_msg=name)


def check_generate(gpu, plan, rows, asked, precision="float32"):
    found = resident(gpu, plan, precision).generate(batch_of(rows), asked)
    expected = pytorch.TorchEngine(plan, precision=precision).generate(batch_of(rows), asked)
    for field in ("tokens", "lengths", "finish", "kept"):
        np.testing.assert_array_equal(getattr(found, field), getattr(expected, field), field, strict=True)
    if asked.logprobs:
        np.testing.assert_allclose(found.logprobs, expected.logprobs, atol=2e-4)
    return found


def language_model(vocab, table_lines, width=8):
    rng, source, hidden = np.random.default_rng(0), ops.given((N,), 0), ops.slot((width,), 0)
    initial = dense(rng, ops.reshape(ops.reduce(source, "sum"), (1,)), width, "tanh")
    gates = ops.gather(random_const(rng, table_lines, 3 * width), ops.token())
    following = ops.recurrent_step(gates, hidden, *gru_weights(rng, width))
    logits = dense(rng, following, vocab)
    return Plan((source,), 1, (), (initial,), (hidden,), Step((), (following,), logits, logits))


class ResidentSuite:
    @pytest.mark.parametrize("sizes", [[(5, 3)], [(5, 2), (2, 4), (3, 3), (2, 6), (7, 2)]])
    def test_each_operation_alone(self, gpu, sizes):
        inputs = ops.given((N, M), 0), ops.given((N, 4), 1)
        for name, node in every_output(*inputs, np.random.default_rng(0)).items():
            if any(word in name for word in LACKING):
                with pytest.raises(Unsupported):
                    resident(gpu, Plan(inputs, 2, (), (node,)))
            else:
                check_forward(gpu, inputs, [node], sizes, name)

    def test_an_empty_value_is_left_to_the_graphs(self, gpu):
        inputs = ops.given((N, M), 0), ops.given((N, 4), 1)
        plan = Plan(inputs, 2, (), (every_output(*inputs, np.random.default_rng(0))["empty sum"],))
        _, batch = random_batch(inputs, SIZES["smallest"])
        assert resident(gpu, plan).forward(batch) is None
        assert CudaEngine(plan, gpu=gpu).forward(batch)[0][0].tolist() == [0]

    @pytest.mark.parametrize("width", [1, 33, 300, 1500, 5000])
    def test_vectors_of_every_length(self, gpu, width):
        x = ops.given((N, width), 0)
        turned = ops.view(x, (width, N), (0, 0), [(1, 1), (0, 1)])
        outputs = [
            ops.softmax(x, True),
            ops.layer_norm(x, 0.1),
            ops.reduce(x, "argmin"),
            ops.reduce(turned, "max"),
        ]
        scaled = ops.elementwise(turned, spread(ops.const(1 / width), (width, N)), fn="mul")
        check_forward(gpu, (x,), [*outputs, ops.matmul(x, scaled)], [(2,), (1,)])

    @pytest.mark.parametrize("cell", GATES)
    @pytest.mark.parametrize("ways", [1, 2])
    @pytest.mark.parametrize(("width", "lengths"), [(1, [3]), (133, [4]), (6, [2, 5, 1]), (9, [3, 1] * 35)])
    def test_sequences(self, gpu, cell, ways, width, lengths):
        rng, x, rows = np.random.default_rng(0), ops.given((N, 5), 0), GATES[cell] * width
        first = ops.given((ways * width * (1 + (cell == "lstm")),), 1)
        weights = random_const(rng, ways, rows, width, scale=width**-0.5), random_const(rng, ways, rows)
        states = ops.recurrent_sequence(dense(rng, x, ways * rows), first, *weights, cell=cell)
        check_forward(gpu, (x, first), [states], [(n,) for n in lengths])

    @pytest.mark.parametrize(
        ("kernel", "stride", "dilation"), [((1, 3), 1, 1), ((1, 2), 2, 3), ((3, 3), 2, 1)]
    )
    def test_convolutions(self, gpu, kernel, stride, dilation):
        rng, x = np.random.default_rng(0), ops.given((4, N, 3), 0)
        weights = random_const(rng, 1, 7, *kernel, 3), random_const(rng, 7)
        result = ops.convolution(x, *weights, (1, stride), (1, dilation), activation="relu")
        check_forward(gpu, (x,), [result], [(9,), (5,)])

    def test_sizes_that_are_read_from_an_input(self, gpu):
        x = ops.given((N,), 0)
        bind = ops.bind(ops.reduce(x, "max"), 1)
        runner = resident(gpu, Plan((x,), 1, (bind,), (part(x, 0, M),)))
        (found,) = runner.forward(batch_of([np.array([2, 1, 0]), np.array([1, 4, 3, 2, 0])]))
        assert [row.tolist() for row in found] == [[2, 1], [1, 4, 3, 2]]
        for bad in (0, 1.5, 3, np.nan, np.inf):
            assert runner.forward(batch_of([np.array([bad, 0])])) is None

    def test_an_input_may_hold_any_bits(self, gpu):
        x = ops.given((N,), 0)
        plan = Plan((x,), 1, (), (ops.elementwise(ops.concat(x, x, axis=0), fn="abs"),))
        given = np.array([[0xFFFFFFFF, 0xBF800000]], np.uint32).view(np.float32)
        (found,) = resident(gpu, plan).forward(Batch(np.array([[2]]), [given]))
        np.testing.assert_array_equal(found, [[np.nan, 1, np.nan, 1]])

    @pytest.mark.parametrize(
        ("first_step", "precision"), [(False, "float16"), (True, "bfloat16"), (False, "int8")]
    )
    @pytest.mark.parametrize("lengths", [(5,), (8, 1, 3), (3, 9) * 6])
    def test_decoding(self, gpu, first_step, precision, lengths):
        asked = request(**CHAT | {"repetition_penalty": 1.2, "logprobs": True})
        check_generate(gpu, translator(first_step=first_step), sources(*lengths), asked, precision)

    def test_rows_go_on_from_launch_to_launch(self, gpu):
        prompts = [[1], [2, 3] * 20, [4] * 7]
        options = CHAT | {"max_new_tokens": [70, 30, 3], "logprobs": True, "pad_id": 9}
        found = check_generate(gpu, translator(), sources(4, 2, 6), request(prompts, bos_id=1, **options))
        assert found.lengths.tolist() == [70, 30, 3]

    @pytest.mark.parametrize("rows", [1, 7])
    def test_every_rule_on_the_device(self, gpu, rows):
        bias = Ragged.of([[(3 + row, -np.inf), (2, 1.5)] for row in range(rows)], BIAS)
        rules = {"eos": [2], "stops": Ragged.of([[7], [5, 5]]), "min_new_tokens": 4, "bias": bias}
        found = check_generate(
            gpu, translator(), sources(*[4] * rows), request(**CHAT | rules | {"max_new_tokens": 10**9})
        )
        assert found.lengths.min() > 4

    def test_a_large_vocabulary(self, gpu):
        check_generate(
            gpu, language_model(9000, 9000), sources(2, 3), request(**CHAT | {"max_new_tokens": 3})
        )

    def test_a_token_that_the_table_lacks(self, gpu):
        plan, bias = language_model(VOCAB, VOCAB - 1), Ragged.of([[(VOCAB - 1, 99)]], BIAS)
        check_generate(gpu, plan, sources(2), request(bias=bias, eos=[VOCAB - 1]))
        for asked in (request(bias=bias), request([[1, VOCAB]])):
            assert resident(gpu, plan).generate(batch_of(sources(2)), asked) is None
            (fault,) = CudaEngine(plan, gpu=gpu).generate(batch_of(sources(2)), asked).faults
            assert fault.cause == Cause.INDEX

    def test_a_guard_of_the_last_step_is_not_missed(self, gpu):
        runner, rows = resident(gpu, translator(refused=4)), batch_of(sources(3))
        assert runner.generate(rows, request([[4]], eos=range(VOCAB))) is None
        assert runner.generate(rows, request([[5]], eos=range(VOCAB))).lengths.tolist() == [1]

    def test_threads_take_turns(self, gpu):
        runner = resident(gpu, translator())

        def generate(seed):
            return rows_of(runner.generate(batch_of(sources(*[2 + seed] * (1 + seed % 3))), request(**CHAT)))

        with ThreadPoolExecutor(3) as pool:
            assert list(pool.map(generate, range(6))) == list(map(generate, range(6)))
