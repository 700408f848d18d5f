"""Plans built by hand, so that the engine can be tested and timed without torch or capture."""

import numpy as np

from bigru_rt._backends.interface import SETTINGS, Batch, Ragged, Request
from bigru_rt._backends.native import NativeEngine
from bigru_rt._plan import ops
from bigru_rt._plan.graph import Plan, Step
from bigru_rt._plan.sizes import symbol

N = symbol(0)


def normal(seed, *shape, scale=1.0):
    return np.random.default_rng(seed).standard_normal(shape, np.float32) * np.float32(scale)


def weight(seed, *shape, gain=1.5):
    """Large enough that a GRU remembers."""
    return ops.const(normal(seed, *shape, scale=gain / max(shape[-1], 1) ** 0.5))


def spread(x, *leading):
    """x repeated along new leading axes."""
    axes = [ops.BROADCAST] * len(leading) + [(axis, 1) for axis in range(x.rank)]
    return ops.view(x, (*leading, *x.shape), (0,) * x.rank, axes)


def full(value, *shape):
    return spread(ops.const(value), *shape)


def transposed(x):
    axes = [*range(x.rank - 2), x.rank - 1, x.rank - 2]
    return ops.view(x, tuple(x.shape[a] for a in axes), (0,) * x.rank, [(a, 1) for a in axes])


def part(x, start, length):
    """Of the first axis."""
    return ops.view(
        x, (length, *x.shape[1:]), (start,) + (0,) * (x.rank - 1), [(a, 1) for a in range(x.rank)]
    )


def dense(seed, x, outputs, activation="none"):
    bias = spread(weight(seed + 1000, outputs), *x.shape[:-1])
    return ops.linear(x, weight(seed, outputs, x.shape[-1]), bias, activation)


def convolution(seed, x, outputs, window=3):
    length, channels = x.shape
    edge = full(0, window // 2, channels)
    filters = ops.const(
        weight(seed, outputs, window * channels)["value"].reshape(1, outputs, 1, window, channels)
    )
    signal = spread(ops.concat(edge, x, edge, axis=0), 1)
    result = ops.convolution(signal, filters, weight(seed + 1000, outputs), activation="relu")
    return ops.reshape(result, (length, outputs))


def recurrent_layer(seed, x, units, directions, initial=None, cell="gru", projected=None):
    """The state at each position."""
    hidden, rows = projected or units, ops.GATES[cell] * units
    initial = initial or full(0, *x.shape[:-2], directions * (hidden + units * (cell == "lstm")))
    gain = 1 if cell == "relu" else 1.5
    weights = [weight(seed + 1, directions, rows, hidden, gain=gain), weight(seed + 2, directions, rows)]
    weights += [weight(seed + 3, directions, hidden, units)] if projected else []
    return ops.recurrent_sequence(dense(seed, x, directions * rows), initial, *weights, cell=cell)


def forward_plan(inputs, *outputs, effects=()):
    return Plan(tuple(inputs), 1, tuple(effects), outputs)


def translator(vocab=53, width=19, hidden=38, log_softmax=False):
    """CNN and BiGRU encoder; GRU decoder with additive attention."""
    source = ops.given((N,), 0)
    memory = recurrent_layer(
        3, convolution(2, ops.gather(weight(1, vocab, width, gain=4), source), width), hidden // 2, 2
    )
    initial = dense(6, ops.reshape(part(memory, N - 1, 1), (hidden,)), hidden, "tanh")
    state, zeros = ops.slot((hidden,), 0), full(0, N)
    keys, query = dense(7, memory, hidden), dense(8, state, hidden)
    attended = ops.attention(keys, query, weight(9, hidden), memory, zeros, zeros, -np.inf)
    gates = ops.gather(weight(10, vocab, 3 * hidden, gain=8), ops.token())
    fused = part(attended, 0, hidden), weight(13, 3 * hidden, hidden)
    following = ops.recurrent_step(
        gates, state, weight(11, 3 * hidden, hidden), weight(12, 3 * hidden), *fused
    )
    logits = dense(14, following, vocab)
    logits = ops.softmax(logits, True) if log_softmax else logits
    step = Step((), (following,), logits, logits, part(attended, hidden, N))
    return Plan((source,), 1, (), (initial,), (state,), step)


def lookup_decoder(table, layer=None, bias=None):
    """The logits after a token are its row of the table, through a linear layer if one is given."""
    logits = ops.gather(ops.const(table), ops.token())
    if layer is not None:
        logits = ops.linear(logits, ops.const(layer), ops.const(bias))
    return Plan((), 0, (), (), (), Step((), (), logits, logits))


def batch_of(*rows):
    """Each row is an array or a tuple of them; its one symbol is the length of the first."""
    rows = [row if isinstance(row, tuple) else (row,) for row in rows]
    columns = [np.concatenate([np.ravel(x) for x in column]).astype(np.float32) for column in zip(*rows)]
    return Batch(np.array([[len(row[0])] for row in rows], np.int64), columns)


def no_inputs(rows):
    return Batch(np.empty((rows, 0), np.int64), [])


def sources(count, vocab=53, longest=12, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(3, vocab, rng.integers(1, longest + 1)) for _ in range(count)]


def request(prompt=((1,),), **options):
    """Settings may be lists with one value a row. Other options are the request's own fields."""
    chosen = {"max_new_tokens": 8, "top_p": 1, "repetition_penalty": 1}
    chosen |= {name: options.pop(name) for name in SETTINGS.names if name in options}
    settings = np.zeros(max(map(np.size, chosen.values())), SETTINGS)
    for name, value in chosen.items():
        settings[name] = value
    return Request(settings, prompt=Ragged.of(prompt), **options)


def begun(engine, batch, asked):
    session, _ = engine.prefill(batch)
    session.begin(asked)
    return session


def run_forward(plan, *rows, threads=2, precision="float32"):
    outputs, faults = NativeEngine(plan, threads, precision).forward(batch_of(*rows))
    assert faults == []
    return outputs
