"""Plans built by hand, and one row of them in float64, to hold the engines to."""

import numpy as np

from bigru_rt._backends.interface import SETTINGS, Batch, Ragged, Request
from bigru_rt._plan import ops
from bigru_rt._plan.evaluate import evaluate_nodes
from bigru_rt._plan.graph import Plan, Step
from bigru_rt._plan.sizes import symbol

N, M = symbol(0), symbol(1)
VOCAB = 23
DEFAULTS = {"max_new_tokens": 9, "top_p": 1, "repetition_penalty": 1}


def random_const(rng, *shape, scale=1.0):
    return ops.const(rng.normal(size=shape) * scale)


def spread(x, shape):
    """Broadcasts x over leading axes."""
    moves = [ops.BROADCAST] * (len(shape) - x.rank) + [(k, 1) for k in range(x.rank)]
    return ops.view(x, shape, (0,) * x.rank, moves)


def part(x, start, length):
    return ops.view(x, (length,), (start,), [(0, 1)])


def dense(rng, x, width, activation="none"):
    weight = random_const(rng, width, x.shape[-1], scale=2 / x.shape[-1] ** 0.5)
    return ops.linear(x, weight, spread(random_const(rng, width), (*x.shape[:-1], width)), activation)


def gru_weights(rng, width, *ways):
    return random_const(rng, *ways, 3 * width, width, scale=2 / width**0.5), random_const(
        rng, *ways, 3 * width
    )


def translator(width=6, first_step=False, refused=None, host=False):
    """A BiGRU encoder, and a decoder with attention whose summed weights are a slot of run-time size."""
    rng = np.random.default_rng(0)
    source, table = ops.given((N,), 0), random_const(rng, VOCAB, 5)
    gates = dense(rng, ops.gather(table, source), 6 * width)
    memory = ops.recurrent_sequence(gates, ops.const(np.zeros(2 * width)), *gru_weights(rng, width, 2))
    last = ops.view(memory, (2 * width,), (N - 1, 0), [(1, 1)])
    initial = (dense(rng, last, width, "tanh"), spread(ops.const(0), (N,)))
    keys, mask = dense(rng, memory, 7), ops.elementwise(source, spread(ops.const(0), (N,)), fn="eq")
    slots, token = (ops.slot((width,), 0), ops.slot((N,), 1)), ops.token()

    def step(hidden, coverage):
        rng = np.random.default_rng(1)
        query, energy = dense(rng, hidden, 7), random_const(rng, 7)
        both = ops.attention(keys, query, energy, memory, ops.elementwise(coverage, fn="neg"), mask, -1e9)
        context, weights = part(both, 0, 2 * width), part(both, 2 * width, N)
        given = ops.gather(random_const(rng, VOCAB, 3 * width), token)
        fused = (context, random_const(rng, 3 * width, 2 * width, scale=width**-0.5))
        hidden = ops.recurrent_step(given, hidden, *gru_weights(rng, width), *fused)
        logits = dense(rng, hidden, VOCAB)
        if host:
            logits = ops.host(logits, shape=(VOCAB,), call=lambda xs, _: xs[0][::-1], label="reverse")
        checks = [] if refused is None else [ops.elementwise(token, ops.const(refused), fn="ne")]
        guards = tuple(ops.guard(check, "refused") for check in checks)
        updates = (hidden, ops.elementwise(coverage, weights, fn="add"))
        return Step(guards, updates, ops.softmax(logits, False), ops.softmax(logits, True), weights)

    if first_step:
        return Plan((source,), 1, (), (), slots, step(*slots), step(*initial))
    return Plan((source,), 1, (), initial, slots, step(*slots))


def sources(*lengths, seed=0):
    rng = np.random.default_rng(seed)
    return [rng.integers(0, VOCAB, length) for length in lengths]


def batch_of(rows):
    return Batch(np.array([[len(row)] for row in rows]), [np.concatenate(rows).astype(np.float32)])


def settings(rows=1, **values):
    records = np.zeros(rows, SETTINGS)
    for name, value in (DEFAULTS | values).items():
        records[name] = value
    return records


def request(prompt=((1,),), **options):
    values = {name: options.pop(name) for name in list(options) if name in SETTINGS.names}
    rows = max([np.size(value) for value in values.values()], default=1)
    return Request(settings(rows, **values), streams_count_up=True, prompt=Ragged.of(prompt), **options)


def start_of(plan, inputs, symbols):
    values, symbols = dict(zip(plan.inputs, (np.asarray(x, float) for x in inputs))), list(symbols)
    evaluate_nodes(plan.start_nodes, values, symbols)
    return values, symbols


def reference(plan, source, tokens):
    """The logits and attention weights after each token."""
    values, symbols = start_of(plan, [source], [len(source)])
    slots, logits, attention = [values[node] for node in plan.outputs], [], []
    for t, token in enumerate(tokens):
        step = plan.first if t == 0 and plan.first else plan.step
        nodes = plan.step_nodes(step.roots)
        values |= dict(zip(plan.slots, slots)) | {n: np.float64(token) for n in nodes if n.op == "token"}
        evaluate_nodes(nodes, values, symbols)
        slots = [values[node] for node in step.updates]
        logits.append(values[step.logits])
        attention.append(values[step.attention])
    return np.array(logits), np.array(attention)
