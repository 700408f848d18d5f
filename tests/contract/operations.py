"""Every operation on operands of run-time size, with NaN in their padding."""

import numpy as np
from contract.plans import M, N, dense, gru_weights, part, random_const, spread, start_of

from bigru_rt._backends.interface import Batch
from bigru_rt._plan import ops
from bigru_rt._plan.graph import Plan
from bigru_rt._plan.sizes import maximum, minimum

SIZES = {
    "one row": [(5, 3)],
    "uniform": [(4, 2)] * 3,
    "ragged": [(5, 1), (1, 4), (3, 3), (2, 6), (7, 2)],
    "smallest": [(1, 1)],
}


def every_output(a, b, rng):
    # Padding holds zeros, so x * x / x has NaN there.
    x, y = (ops.elementwise(ops.elementwise(v, v, fn="mul"), v, fn="div") for v in (a, b))
    flat, line = ops.reshape(x, (N * M,)), ops.view(y, (N,), (0, 1), [(0, 1)])
    turned = ops.view(x, (M, N), (0, 0), [(1, 1), (0, 1)])
    positive, shorter = ops.elementwise(x, fn="abs"), part(line, 1, N - 1)
    rest = ops.view(y, (N - 1, 4), (1, 0), [(0, 1), (1, 1)])
    padded = ops.concat(ops.const(np.zeros((1, 4))), y, ops.const(np.zeros((1, 4))), axis=0)
    windows = ops.view(padded, ((N + 1) // 2, 3, 4), (0, 0), [(0, 2), (0, 1), (1, 1)])
    index = ops.reduce(turned, "argmax")
    cube = ops.view(y, (M, N, 4), (0, 0), [ops.BROADCAST, (0, 1), (1, 1)])
    mask = ops.elementwise(spread(ops.const(0.5), (N,)), line, fn="lt")
    query, state = ops.view(y, (4,), (0, 0), [(1, 1)]), dense(rng, y, 5, "tanh")
    energy, spent = random_const(rng, 4), ops.view(x, (M,), (N - 1, 0), [(1, 1)])
    position = ops.position(N, reverse=True)
    carried = ops.carried(position, query, 0)
    update = ops.elementwise(dense(rng, carried, 4, "tanh"), ops.element(y, position), fn="add")
    stop = ops.elementwise(ops.const(1.5), ops.reduce(update, "max"), fn="lt")
    scan, stopped = (ops.loop(position, {carried: update}, [update], each) for each in (None, stop))
    return {
        "scan": scan.stacked[0],
        "state after a stop": stopped.finals[0],
        "turns until a stop": stopped.turns,
        "sort": ops.topk(x, M, True),
        "smallest few": ops.topk(flat, minimum(N * M, 3), False),
        "fft": ops.fft(x, positive, half=False),
        "real fft": ops.fft(line, spread(ops.const(0), (N,)), half=True),
        "noise": ops.uniform(ops.elementwise(ops.elementwise(query, fn="abs"), fn="round"), N * M),
        **{fn + "-running": ops.cumulative(x, fn) for fn in ops.ACCUMULATIONS},
        **{fn: ops.elementwise(positive if "log" in fn or fn == "sqrt" else x, fn=fn) for fn in ops.UNARY},
        **{fn + "2": ops.elementwise(positive, x, fn=fn) for fn in ops.BINARY},
        **{fn + "-reduce": ops.reduce(x, fn) for fn in ops.REDUCTIONS},
        **{fn + "-linear": dense(rng, y, 7, fn) for fn in ops.ACTIVATIONS},
        "where": ops.elementwise(mask, line, ops.iota(N), fn="where"),
        "size": ops.size(N * M - 3),
        "empty sum": ops.reduce(shorter, "sum"),
        "cumsum": ops.cumsum(flat),
        "softmax": ops.softmax(x, False),
        "log softmax": ops.softmax(turned, True),
        "layer norm": ops.layer_norm(x, 0.1),
        "fixed layer norm": ops.layer_norm(y, 0.1),
        "matmul": ops.matmul(turned, y),
        "batched matmul": ops.matmul(ops.view(cube, (M, 4, N), (0, 0, 0), [(0, 1), (2, 1), (1, 1)]), cube),
        "flip": ops.view(x, (N, M), (N - 1, M - 1), [(0, -1), (1, -1)]),
        "diagonal": ops.view(x, (minimum(N, M), 1), (0, 0), [(0, 1), (1, 1)]),
        "tail": part(flat, maximum(N * M - 2, 0), minimum(N * M, 2)),
        "regroup": ops.reshape(x, (M, N)),
        "merge": ops.reshape(cube, (M * N, 2, 2)),
        "split": ops.reshape(ops.reshape(y, (4 * N,)), (2, 2 * N)),
        "concat": ops.concat(shorter, spent, ops.const([1, 2]), flat, axis=0),
        "concat inner": ops.concat(x, y, x, axis=1),
        "fill up": ops.concat(line, spread(ops.const(3), (40 - N,)), axis=0),
        "convolution": dense(rng, ops.reshape(windows, ((N + 1) // 2, 12)), 5, "relu"),
        "gather": ops.gather(x, index),
        "gather vector": ops.gather(line, spread(index, (2, M))),
        "gather constant": ops.gather(random_const(rng, 40, 3), index),
        "scatter": ops.scatter(line, index, spent, False),
        "scatter add": ops.scatter(line, index, spent, True),
        "gru step": ops.recurrent_step(dense(rng, y, 15), state, *gru_weights(rng, 5)),
        "fused gru step": ops.recurrent_step(
            dense(rng, y, 15), state, *gru_weights(rng, 5), y, random_const(rng, 15, 4)
        ),
        "gru": ops.recurrent_sequence(dense(rng, rest, 12), query, *gru_weights(rng, 4, 1)),
        "bigru": ops.recurrent_sequence(dense(rng, cube, 12), spread(query, (M, 4)), *gru_weights(rng, 2, 2)),
        "lstm step": ops.recurrent_step(
            dense(rng, y, 12), state, random_const(rng, 12, 2), random_const(rng, 12), cell="lstm"
        ),
        "rnn step": ops.recurrent_step(
            state, state, random_const(rng, 5, 5), random_const(rng, 5), cell="relu"
        ),
        "rnn": ops.recurrent_sequence(
            y, query, random_const(rng, 2, 2, 2), random_const(rng, 2, 2), cell="tanh"
        ),
        "projected bilstm": ops.recurrent_sequence(
            dense(rng, cube, 16),
            spread(dense(rng, query, 6), (M, 6)),
            *(random_const(rng, *shape) for shape in ((2, 8, 1), (2, 8), (2, 1, 2))),
            cell="lstm",
        ),
        "image convolution": ops.convolution(
            dense(rng, cube, 6), random_const(rng, 2, 3, 1, 2, 3), random_const(rng, 6), (2, 1), pool=(1, 2)
        ),
        "attention": ops.attention(y, query, energy, state, line, mask, -3.0),
        "empty attention": ops.attention(rest, query, energy, rest, shorter, part(mask, 1, N - 1), -2.0),
    }


def check_operations(make_engine, sizes):
    rng = np.random.default_rng(0)
    a, b = ops.given((N, M), 0), ops.given((N, 4), 1)
    outputs = every_output(a, b, rng)
    plan = Plan((a, b), 2, (), tuple(outputs.values()))
    rows = [[rng.normal(size=shape).astype(np.float32) for shape in ((n, m), (n, 4))] for n, m in sizes]
    batch = Batch(np.array(sizes), [np.concatenate([row[k].ravel() for row in rows]) for k in (0, 1)])
    results, faults = make_engine(plan).forward(batch)
    assert faults == []
    for row, inputs in enumerate(rows):
        expected, _ = start_of(plan, inputs, sizes[row])
        for (name, node), result in zip(outputs.items(), results):
            assert result[row].dtype == np.float32 and result[row].shape == expected[node].shape, name
            np.testing.assert_allclose(result[row], expected[node], rtol=2e-4, atol=2e-5, err_msg=name)
