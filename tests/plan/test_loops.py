"""Scans on every backend, before and after the rewrites, against loops written in NumPy and PyTorch."""

import json

import numpy as np
import pytest
import torch
from native.oracle import ReferenceRow
from plan.backends import batch_of, check_everywhere, defined, engines, faulted_rows

from bigru_rt._backends.interface import Cause
from bigru_rt._backends.native import NativeEngine
from bigru_rt._fallback import FallbackEngine, Options
from bigru_rt._plan import build, ops, serial
from bigru_rt._plan.build import apply
from bigru_rt._plan.graph import Plan, Step, body_of
from bigru_rt._plan.optimise import optimise
from bigru_rt._plan.simplify import simplify
from bigru_rt._plan.sizes import symbol
from bigru_rt._plan.streaming import FramePlan, NotCausal, as_decoder
from bigru_rt._runtime.streams.frames import as_frames, split_frames
from bigru_rt._runtime.streams.portable import PortableStreams
from bigru_rt._signature import Signature

N, WIDE = symbol(0), 5
X = ops.given((N, WIDE), 0)
RNG = np.random.default_rng(0)
ROWS = [(RNG.normal(size=(n, WIDE)).astype("f4"),) for n in (6, 1, 9, 2, 9)]
CELL, HEAD, MOVES = (
    RNG.normal(size=shape).astype("f4") for shape in [(WIDE, 2 * WIDE), (3, WIDE), (WIDE, WIDE)]
)


def plan_of(*outputs, effects=()):
    return Plan((X,), 1, effects, outputs)


def ops_in_loops(plan):
    return [x.op for scan in plan.nodes if scan.op == "scan" for x in body_of(scan)]


def own_cell(reverse):
    t = ops.position(N, reverse)
    h = ops.carried(t, build.full((WIDE,), 0.5), 0)
    mixed = build.linear(build.concat([ops.element(X, t), h], 0), ops.const(CELL))
    following = apply("tanh", apply("add", mixed, apply("sin", t)))
    results = ops.loop(t, {h: following}, [build.linear(following, ops.const(HEAD)), h])
    return plan_of(*results.finals, *results.stacked, results.turns)


@pytest.mark.parametrize("reverse", [False, True])
def test_a_cell_of_ones_own(reverse):
    def reference(x):
        h, heads, before = np.full(WIDE, 0.5), np.zeros((len(x), 3)), np.zeros(x.shape)
        for t in range(len(x))[:: -1 if reverse else 1]:
            before[t], h = h, np.tanh(CELL @ np.concatenate([x[t], h]) + np.sin(t))
            heads[t] = HEAD @ h
        return h, heads, before, len(x)

    check_everywhere(own_cell(reverse), ROWS, reference)


def test_only_the_recurrent_product_stays_in_the_loop():
    plan = optimise(simplify(own_cell(False)))
    inside = [x.inputs[1].shape for x in plan.nodes if x.op == "linear" and x.loops]
    assert inside == [(WIDE, WIDE)]


def test_a_row_has_the_same_bits_in_any_batch():
    engine = NativeEngine(optimise(simplify(own_cell(True))), 2)
    together = engine.forward(batch_of(ROWS * 40))[0][1]
    for k, row in enumerate(ROWS):
        np.testing.assert_array_equal(engine.forward(batch_of([row]))[0][1][0], together[k])


def test_viterbi_and_its_walk_back():
    """A row of one position takes no turn."""
    t = ops.position(N - 1)
    total = ops.carried(t, build.select(X, 0, 0), 0)
    here = ops.element(build.narrow(X, 0, 1, N - 1), t)
    candidates = apply("add", apply("add", total, ops.const(MOVES.T)), build.unsqueeze(here, 1))
    (best,), (origins,), _ = ops.loop(
        t, {total: ops.reduce(candidates, "max")}, [ops.reduce(candidates, "argmax")]
    )
    back, last = ops.position(N - 1, reverse=True), ops.reduce(best, "argmax")
    tag = ops.carried(back, last, 0)
    earlier = ops.gather(ops.element(origins, back), tag)
    path = build.concat([ops.loop(back, {tag: earlier}, [earlier]).stacked[0], build.unsqueeze(last, 0)], 0)

    def reference(x):
        total, origins = x[0].astype(float), []
        for here in x[1:]:
            candidates = total[:, None] + MOVES + here
            total = candidates.max(0)
            origins.append(candidates.argmax(0))
        path = [total.argmax()]
        for origin in origins[::-1]:
            path.insert(0, origin[path[0]])
        return total, path

    check_everywhere(plan_of(best, path), ROWS, reference)


def test_frames_are_fed_back_until_a_stop():
    t = ops.position(12)
    frame = ops.carried(t, build.select(X, 0, N - 1), 0)
    following = apply("mul", build.linear(frame, ops.const(MOVES)), 0.2)
    is_quiet = apply("lt", ops.reduce(apply("abs", following), "max"), 0.05)
    (last,), (frames,), turns = ops.loop(t, {frame: following}, [following], stop=is_quiet)
    plan = plan_of(last, frames, build.narrow(frames, 0, 0, symbol(1)), effects=(ops.bind(turns, 1),))

    def reference(x):
        made = [0.2 * MOVES @ x[-1]]
        while len(made) < 12 and np.abs(made[-1]).max() >= 0.05:
            made.append(0.2 * MOVES @ made[-1])
        return made[-1], np.pad(made, [(0, 12 - len(made)), (0, 0)]), made

    rows = [(x * scale,) for (x,), scale in zip(ROWS, (1, 1e-3, 1e6, 10, 0.2))]
    assert {1, 12} < {len(reference(*row)[2]) for row in rows}
    check_everywhere(plan, rows, reference)


def test_states_may_trade_places_or_hold_an_earlier_input():
    t = ops.position(N)
    a, b, previous = (ops.carried(t, build.full((WIDE,), k), k) for k in range(3))
    x = ops.element(X, t)
    finals, stacked, _ = ops.loop(t, {a: b, b: a, previous: x}, [apply("add", a, apply("sub", x, previous))])

    def reference(x):
        odd = len(x) % 2
        changes = np.diff(x, axis=0, prepend=2) + (np.arange(len(x)) % 2)[:, None]
        return np.full(WIDE, odd), np.full(WIDE, 1 - odd), x[-1], changes

    check_everywhere(plan_of(*finals, *stacked), ROWS, reference)


def test_loops_nest():
    outer, inner = ops.position(N), ops.position(WIDE, reverse=True, depth=1)
    total = ops.carried(outer, ops.const(0), 0)
    partial = ops.carried(inner, total, 0)
    term = apply("exp", ops.element(ops.element(X, outer), inner))
    (after,), (partials,), _ = ops.loop(
        inner, {partial: apply("add", apply("mul", partial, 0.9), term)}, [partial]
    )
    finals, stacked, _ = ops.loop(outer, {total: apply("sqrt", after)}, [partials])

    def reference(x):
        total, partials = 0, np.zeros(x.shape)
        for t in range(len(x)):
            for k in reversed(range(WIDE)):
                partials[t, k], total = total, 0.9 * total + np.exp(x[t, k])
            total = np.sqrt(total)
        return total, partials

    check_everywhere(plan_of(*finals, *stacked), ROWS, reference)


@pytest.mark.parametrize("reverse", [False, True])
def test_stacked_gru_cells_become_fused_sequences(reverse):
    torch.manual_seed(0)
    gru = torch.nn.GRU(WIDE, WIDE, 2).double().requires_grad_(False)
    t = ops.position(N - 1, reverse)
    x, updates = ops.element(build.narrow(X, 0, 1, N - 1), t), {}
    for k, layer in enumerate(gru.all_weights):
        into, back, into_bias, back_bias = (ops.const(weight.mul_(3).numpy()) for weight in layer)
        h = ops.carried(t, build.narrow(X, 0, 0, 1), k)
        x = ops.recurrent_step(build.linear(x, into, into_bias), build.squeeze(h), back, back_bias)
        updates[h] = build.unsqueeze(x, 0)
    finals, stacked, _ = ops.loop(t, updates, [x])

    def reference(x):
        x = torch.tensor(x).double()
        if len(x) == 1:
            return x, x, x[1:]
        y, h = gru(x[1:].flip(0) if reverse else x[1:], x[:1].repeat(2, 1))
        return h[:1], h[1:], y.flip(0) if reverse else y

    plan = plan_of(*finals, *stacked)
    check_everywhere(plan, ROWS, reference)
    assert not ops_in_loops(simplify(plan))


def test_an_lstm_cell_becomes_a_fused_sequence():
    torch.manual_seed(0)
    lstm = torch.nn.LSTM(WIDE, 3).double().requires_grad_(False)
    into, back, into_bias, back_bias = (ops.const(weight.mul_(3).numpy()) for weight in lstm.all_weights[0])
    t = ops.position(N)
    h, c = (ops.carried(t, build.full((1, 3), 0), k) for k in range(2))
    gates, state = build.linear(ops.element(X, t), into, into_bias), build.squeeze(build.concat([h, c], 1))
    following = build.unsqueeze(ops.recurrent_step(gates, state, back, back_bias, cell="lstm"), 0)
    updates = {h: build.narrow(following, 1, 0, 3), c: build.narrow(following, 1, 3, 3)}
    finals, stacked, _ = ops.loop(t, updates, [build.squeeze(updates[h])])

    def reference(x):
        y, state = lstm(torch.tensor(x).double())
        return *state, y

    plan = plan_of(*finals, *stacked)
    check_everywhere(plan, ROWS, reference)
    assert not ops_in_loops(simplify(plan))


def test_what_nobody_reads_is_dropped():
    t = ops.position(N)
    read, unread = (ops.carried(t, build.full((WIDE,), 1), k) for k in range(2))
    updates = {unread: apply("cos", unread), read: apply("mul", read, ops.element(X, t))}
    plan = simplify(plan_of(ops.loop(t, updates, [apply("sin", read)]).finals[1]))
    assert sorted(ops_in_loops(plan)) == ["carried", "element", "elementwise", "position"]
    check_everywhere(plan, ROWS, lambda x: [x.prod(0)])


def test_a_fault_in_a_turn_is_that_rows_alone():
    """The rows that have finished would fail the guard and the look-up if they went on."""
    t = ops.position(N)
    count = ops.carried(t, apply("sub", 8, ops.size(N)), 0)
    guard = ops.guard(apply("lt", count, 8), "counted too far")
    looked_up = ops.gather(ops.const(np.arange(8)), count)
    assert faulted_rows(
        plan_of(*ops.loop(t, {count: apply("add", count, 1)}, [looked_up], None, [guard]).stacked), ROWS
    ) == [
        (2, Cause.INDEX),
        (4, Cause.INDEX),
    ]
    guard = ops.guard(apply("lt", t, 5), "counted too far")
    plan = plan_of(*ops.loop(t, {}, [ops.element(X, t)], None, [guard]).stacked)
    assert faulted_rows(plan, ROWS) == [(k, Cause.GUARD) for k in (0, 2, 4)]


def test_a_loop_inside_a_decoder_step():
    slot, t = ops.slot((WIDE,), 0), ops.position(N)
    h = ops.carried(t, apply("add", slot, ops.gather(ops.const(MOVES), ops.token())), 0)
    following = apply("tanh", build.linear(build.concat([ops.element(X, t), h], 0), ops.const(CELL)))
    (final,) = ops.loop(t, {h: following}).finals
    scores = build.linear(final, ops.const(MOVES))
    plan = Plan((X,), 1, (), (build.select(X, 0, 0),), (slot,), Step((), (final,), scores, scores))
    for engine in engines(plan):
        rows, states = engine.prefill(batch_of(ROWS))[0], [x[0] for (x,) in ROWS]
        for token in (3, 1):
            for k, (x,) in enumerate(ROWS):
                states[k] = states[k] + MOVES[token]
                for frame in x:
                    states[k] = np.tanh(CELL @ np.concatenate([frame, states[k]]))
            got = rows.step(np.full(len(ROWS), token))[0]
            np.testing.assert_allclose(got, np.array(states) @ MOVES.T, atol=2e-4)


def test_a_value_cannot_leave_its_loop():
    t, other = ops.position(N), ops.position(N, reverse=True)
    with pytest.raises(ops.PlanError, match="belongs to another loop"):
        ops.loop(t, {}, [ops.element(X, other)])
    with pytest.raises(ops.PlanError, match="not known before the loop"):
        ops.carried(t, t, 0)
    description, tensors = serial.to_json(plan_of(ops.element(X, t)))
    with pytest.raises(ops.PlanError, match="leaves its loop"):
        serial.from_json(json.loads(json.dumps(description)), tensors)


def test_a_forward_loop_can_be_fed_in_chunks():
    whole = simplify(own_cell(False))
    (x,), engine = ROWS[2], FallbackEngine(Signature(()), whole, Options("cpu"), None, ())
    streams = PortableStreams(FramePlan(whole), engine)
    stream, heads = streams.open(), []
    for chunk in np.split(x, [1, 5]):
        outputs, summaries, _ = streams.feed([stream], as_frames([[chunk]], streams.frames), False)
        (final,), (head,), _, (turns,) = split_frames(streams.frames, outputs, summaries)
        heads.append(head)
    expected = defined(whole, (x,))
    for got, wanted in zip((final, np.concatenate(heads), turns), (*expected[:2], len(x))):
        np.testing.assert_allclose(got, wanted, atol=1e-5)
    with pytest.raises(NotCausal, match="forwards"):
        FramePlan(simplify(own_cell(True)))


def test_a_forward_loop_over_tokens_becomes_a_decoder():
    ids, t = ops.given((N,), 0), ops.position(N)
    h = ops.carried(t, build.full((WIDE,), 0.5), 0)
    fed = ops.gather(ops.const(MOVES), ops.element(ids, t))
    following = apply("sin", apply("add", apply("mul", h, t), fed))
    whole = simplify(Plan((ids,), 1, (), tuple(ops.loop(t, {h: following}).finals)))
    decoder, tokens = ReferenceRow(as_decoder(whole)), [3, 0, 4, 4]
    for count, token in enumerate(tokens, 1):
        np.testing.assert_allclose(decoder.step(token), defined(whole, (tokens[:count],))[0], atol=1e-6)
