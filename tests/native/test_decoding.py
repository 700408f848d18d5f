"""The loops over steps, against a float64 decoder."""

from dataclasses import replace

import numpy as np
import pytest
from native import oracle, plans
from native.oracle import ReferenceRow, log_softmax
from native.plans import batch_of, begun, no_inputs, request, sources

from bigru_rt._backends import native
from bigru_rt._backends.interface import BIAS, SEEN, Cause, Fault, Finish, Ragged, Search
from bigru_rt._backends.native import NativeEngine
from bigru_rt._plan import ops
from bigru_rt._plan.graph import Plan, Step

CHAT = {"temperature": 0.8, "top_k": 9, "top_p": 0.9, "presence_penalty": 0.4, "frequency_penalty": 0.3}


def counter(vocab=6):
    """Counts upwards, round and round."""
    return NativeEngine(plans.lookup_decoder(np.roll(np.eye(vocab), 1, 1) * 5 - np.arange(vocab) / 10), 2)


def rows_of(decoded):
    return [row[:n].tolist() for row, n in zip(decoded.tokens, decoded.lengths)]


@pytest.mark.parametrize("normalised", [False, True])
def test_sampled_tokens_logprobs_and_attention(instruction_set, normalised):
    plan, rows = plans.translator(log_softmax=normalised), sources(5)
    ask = request([[1, 7]], **CHAT, seed=11, streams_count_up=True, logprobs=True, attention=True)
    out = NativeEngine(plan, 2).generate(batch_of(*rows), ask)
    for i, source in enumerate(rows):
        model, token, counts = ReferenceRow(plan, source), 7, np.zeros(53)
        model.step(1)
        for t in range(8):
            logits = model.step(token)
            penalised = logits - (counts > 0) * 0.4 - counts * 0.3
            token = oracle.draw(penalised, oracle.uniform(11, i, t), temperature=0.8, top_k=9, top_p=0.9)
            counts[token] += 1
            assert out.tokens[i, t] == token
            assert out.logprobs[i, t] == pytest.approx(log_softmax(logits)[token], abs=1e-4)
            np.testing.assert_allclose(out.attention[i][t], model.attention, atol=1e-5)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_a_head_start_on_the_next_step_changes_no_bit(precision):
    plan, rows = plans.translator(vocab=9000, hidden=150), sources(3)
    ask = request(temperature=1, top_p=0.9, seed=5, max_new_tokens=30, logprobs=True)
    expected = NativeEngine(plan, 1, precision).generate(batch_of(*rows), ask)
    for threads in (2, 3, 7):
        engine = NativeEngine(plan, threads, precision)
        for k, row in enumerate(rows):  # each but the first finds sums that were made for another row
            out = engine.generate(batch_of(row), ask)
            np.testing.assert_array_equal(out.logprobs[0], expected.logprobs[k])


def test_repetition_penalty_sees_the_logits_own_sign():
    plan, source = plans.translator(log_softmax=True), np.array([4, 9, 5])
    out = NativeEngine(plan, 1).generate(
        batch_of(source), request([[]], repetition_penalty=1.05, bos_id=1, max_new_tokens=40)
    )
    model, history = ReferenceRow(plan, source), [1]
    for token in out.tokens[0]:
        logits = model.step(history[-1])
        logits[history[1:]] *= 1.05
        assert token == logits.argmax()
        history.append(token)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_a_row_is_bit_identical_across_batches_and_threads(instruction_set, precision):
    plan, rows = plans.translator(301, 67, 190), sources(140, longest=30)
    engines = [NativeEngine(plan, threads, precision) for threads in (1, 2, 5)]

    def run(engine, picks):
        batch = batch_of(*(rows[i] for i in picks))
        out = engine.generate(batch, request(**CHAT, seed=list(picks), max_new_tokens=3, logprobs=True))
        return out.tokens, out.logprobs, engine.prefill(batch)[0].step(np.ones(len(picks), np.int64))[0]

    whole = run(engines[0], range(140))
    for engine in engines:
        for picks in ([3], [139, 0], range(20, 31), range(40, 110)):
            for got, expected in zip(run(engine, picks), whole):
                assert got.tobytes() == expected[list(picks)].tobytes()


def test_decoding_in_pieces_equals_decoding_at_once():
    engine, batch = NativeEngine(plans.translator(), 2), batch_of(*sources(150))
    ask = request(**CHAT, streams_count_up=True, max_new_tokens=12, eos=np.array([5, 6, 7]))
    whole = engine.generate(batch, ask)
    decoding = begun(engine, batch, ask)
    pieces = [decoding.decode(steps) for steps in (1, 0, 4, 2**62)]
    assert [sum(parts, []) for parts in zip(*map(rows_of, pieces))] == rows_of(whole)  # noqa: RUF017
    assert pieces[-1].finish.tolist() == whole.finish.tolist()
    assert set(whole.finish) == {Finish.EOS, Finish.LENGTH}


def test_endings():
    engine = counter()
    ask = request([[0], [4], [0], [0]], max_new_tokens=[9, 10**18, 2, 0], eos=np.array([3]), pad_id=-1)
    out = engine.generate(no_inputs(4), replace(ask, stops=Ragged.of([[5, 0, 1], [4, 4]])))
    assert out.tokens.tolist() == [[1, 2, 3], [5, 0, 1], [1, 2, -1], [-1, -1, -1]]
    assert out.finish.tolist() == [Finish.EOS, Finish.STOP, Finish.LENGTH, Finish.LENGTH]

    stops = Ragged.of([[5, 0, 1]])
    late = request([[4]], stops=stops, min_new_tokens=3, max_new_tokens=20)
    assert rows_of(engine.generate(no_inputs(1), late)) == [[5, 0, 1, 2, 3, 4, 5, 0, 1]]
    banned = request([[0]], eos=np.array([2]), min_new_tokens=3)
    assert rows_of(engine.generate(no_inputs(1), banned)) == [[1, 0, 1, 2]]


def test_faulted_rows_keep_their_tokens_and_are_reported_once():
    table = np.roll(np.eye(5), 1, 1)[:4]
    table[1, 0] = np.nan
    ask = request([[0], [2], [2]], max_new_tokens=[5, 5, 2])
    decoding = begun(NativeEngine(plans.lookup_decoder(table), 2), no_inputs(3), ask)
    out = decoding.decode(9)
    assert rows_of(out) == [[1], [3, 4], [3, 4]]
    assert out.faults == [Fault(0, Cause.NAN), (1, Cause.INDEX, "", 4, 4)]
    assert out.finish.tolist() == [Finish.FAULT, Finish.FAULT, Finish.LENGTH]
    assert decoding.decode(1).faults == []


def test_a_first_step_and_slots_that_trade_places():
    a, b, word = ops.slot((7,), 0), ops.slot((7,), 1), ops.gather(plans.weight(0, 7, 7), ops.token())
    mixed = ops.elementwise(a, word, fn="add")
    first, later = Step((), (word, word), word, word), Step((), (b, mixed), mixed, mixed)
    plan = Plan((), 0, (), (), (a, b), later, first)
    state = NativeEngine(plan, 1).prefill(no_inputs(2))[0]
    models = [ReferenceRow(plan), ReferenceRow(plan)]
    state.append(Ragged.of([[3], []]))
    models[0].step(3)
    for token in (1, 5, 2, 6):
        np.testing.assert_allclose(
            state.step(np.full(2, token))[0], [m.step(token) for m in models], atol=1e-6
        )


def test_generate_draws_what_step_and_sample_draw():
    engine, batch = NativeEngine(plans.translator(), 2), batch_of(*sources(4))
    fused = engine.generate(batch, request(**CHAT, streams_count_up=True)).tokens
    state, tokens = engine.prefill(batch)[0], np.ones(4, np.int64)
    for t in range(8):
        seen = Ragged.of([[(token, 0, 1) for token in row[:t]] for row in fused], SEEN)
        tokens = native.sample(
            state.step(tokens)[0], request(**CHAT, position=t, seen=seen, streams_count_up=True), 2
        )[0]
        assert tokens.tolist() == fused[:, t].tolist()


def exhaustive_beams(table, width, budget, eos, penalty, frequency):
    """The interface's rules, without stopping early."""
    beams, found = [(0.0, [])], []
    for _ in range(budget):
        offers = []
        for total, tokens in beams:
            counts = np.bincount(tokens, minlength=len(table)) if tokens else 0
            gains = log_softmax(table[tokens[-1] if tokens else 1] - frequency * counts)
            offers += [(total + gain, [*tokens, token]) for token, gain in enumerate(gains)]
        beams = []
        for rank, offer in enumerate(sorted(offers, key=lambda offer: -offer[0])):
            if offer[1][-1] not in eos:
                beams.append(offer)
            elif rank < width:
                found.append(offer)
            if len(beams) == width:
                break
    scored = [(total / len(tokens) ** penalty, tokens) for total, tokens in found + beams]
    return sorted(scored, key=lambda pair: -pair[0])[:width]


@pytest.mark.parametrize("penalty", [0.0, 1.0, -0.5])
@pytest.mark.parametrize("width", [1, 3, 20, 150])
def test_beam_search(width, penalty):
    table = plans.normal(width, 11, 11, scale=2)
    engine = NativeEngine(plans.lookup_decoder(table), 2)
    ask = request([[4, 1]], max_new_tokens=[2, 3], eos=np.array([2, 7]), frequency_penalty=0.5)
    rows, faults = begun(engine, no_inputs(2), replace(ask, search=Search(width, penalty))).beam_search()
    assert faults == []
    for budget, found in zip((2, 3), rows):
        expected = exhaustive_beams(table, width, budget, (2, 7), penalty, 0.5)
        assert [h.tokens.tolist() for h in found] == [tokens for _, tokens in expected]
        np.testing.assert_allclose([h.score for h in found], [score for score, _ in expected], atol=1e-5)
        for h in found:
            plain = [log_softmax(table[a])[b] for a, b in zip([1, *h.tokens], h.tokens)]
            np.testing.assert_allclose(h.logprobs, plain, atol=1e-5)
            assert h.finish == (Finish.EOS if h.tokens[-1] in (2, 7) else Finish.LENGTH)


def test_beams_carry_their_own_state_and_leave_the_rows_alone():
    plan, rows = plans.translator(), sources(3)
    state = begun(NativeEngine(plan, 2), batch_of(*rows), request(search=Search(4, 0.0)))
    for source, found in zip(rows, state.beam_search()[0], strict=True):
        assert len({tuple(h.tokens) for h in found}) == 4
        for h in found:
            model = ReferenceRow(plan, source)
            total = sum(log_softmax(model.step(a))[b] for a, b in zip([1, *h.tokens], h.tokens))
            assert h.score == pytest.approx(total, abs=1e-3)
    assert state.slots() == [None] * 3


def test_beam_search_stops_early_and_reports_faults():
    bias = Ragged.of([[], [(token, -np.inf) for token in range(6)]], BIAS)
    ask = request([[0]], max_new_tokens=10**15, eos=[3], bias=bias, search=Search(1, 0.0))
    found, faults = begun(counter(), no_inputs(2), ask).beam_search()
    assert [h.tokens.tolist() for h in found[0]] == [[1, 2, 3]]
    assert (found[1], faults) == ([], [Fault(1, Cause.ALL_BANNED)])
