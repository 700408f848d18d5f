"""What every engine's decoding must do. A subclass gives the `make` fixture: plan -> engine."""

import itertools

import numpy as np
import pytest
import torch
from contract.plans import VOCAB, batch_of, reference, request, settings, sources, translator

from bigru_rt._backends.interface import BIAS, SEEN, Cause, Fault, Finish, Ragged, Request, Search
from bigru_rt._backends.pytorch import sample

ROWS = sources(5, 1, 8)
CHAT = {
    "temperature": 1.5,
    "top_k": 12,
    "top_p": 0.95,
    "repetition_penalty": 1.2,
    "frequency_penalty": 0.3,
    "seed": 7,
}


def rows_of(decoded):
    return [row[:length].tolist() for row, length in zip(decoded.tokens, decoded.lengths)]


def begun(engine, rows, asked, keep_tokens=False):
    session, _ = engine.prefill(batch_of(rows), keep_tokens)
    session.begin(asked)
    return session


def drawn_by_hand(plan, source, prompt, stream, count, **options):
    output = []
    for position in range(count):
        logits = torch.from_numpy(reference(plan, source, [*prompt, *output])[0][-1:])
        seen = Ragged.of([[(token, 1, 0) for token in prompt] + [(token, 0, 1) for token in output]], SEEN)
        draw = Request(settings(position=position, stream=stream, **options), seen=seen)
        output += sample(logits, draw)[0].tolist()
    return output


class DecodingContract:
    @pytest.mark.parametrize("first_step", [False, True])
    def test_ragged_rows_draw_what_each_draws_alone(self, make, first_step):
        plan, prompts, budgets = translator(first_step=first_step), [[1], [4, 2, 9], [3, 3]], [11, 3, 7]
        asked = request(prompts, max_new_tokens=budgets, logprobs=True, attention=True, pad_id=-5, **CHAT)
        decoded = make(plan).generate(batch_of(ROWS), asked)
        assert decoded.faults == [] and set(decoded.finish) == {Finish.LENGTH}
        assert (decoded.tokens[1, 3:] == -5).all() and (decoded.logprobs[1, 3:] == 0).all()
        for row, (source, prompt, output) in enumerate(zip(ROWS, prompts, rows_of(decoded))):
            assert output == drawn_by_hand(plan, source, prompt, row, budgets[row], **CHAT)
            logits, weights = (x[len(prompt) - 1 : -1] for x in reference(plan, source, prompt + output))
            chances = logits[np.arange(len(output)), output]
            np.testing.assert_allclose(decoded.logprobs[row, : len(output)], chances, atol=1e-4)
            np.testing.assert_allclose(decoded.attention[row], weights, atol=1e-4)

    def test_running_in_pieces_gives_the_same_and_the_rows_go_on_from_there(self, make):
        plan, asked = translator(), request(max_new_tokens=[2, 9, 0], **CHAT)
        engine = make(plan)
        whole, session = rows_of(engine.generate(batch_of(ROWS), asked)), begun(engine, ROWS, asked)
        pieces = [rows_of(session.decode(steps)) for steps in (0, 1, 3)]
        engine.generate(batch_of(sources(4, 2, 7, seed=1)), request())
        pieces += [rows_of(session.decode(steps)) for steps in (100, 1)]
        assert [[*itertools.chain(*parts)] for parts in zip(*pieces)] == whole
        assert [*map(len, whole)] == [2, 9, 0] and [*map(len, pieces[2])] == [1, 3, 0]
        scores, _ = session.step(np.array([6, 6, 6]))
        for source, output, row in zip(ROWS, whole, scores):
            logits, _ = reference(plan, source, [1, *output, 6] if output else [6])
            np.testing.assert_allclose(row, np.exp(logits[-1]), atol=1e-4)

    def test_eos_stop_sequences_and_the_minimum_length(self, make):
        engine, batch = make(translator()), batch_of(ROWS[:1])

        def generate(**options):
            decoded = engine.generate(batch, request(temperature=3, seed=1, **options))
            return rows_of(decoded)[0], decoded.finish[0]

        free, _ = generate()
        assert generate(eos=np.array([free[4]])) == (free[: free.index(free[4]) + 1], Finish.EOS)
        assert generate(stops=Ragged.of([[22] * 12, free[2:5]])) == (free[:5], Finish.STOP)
        assert generate(stops=Ragged.of([[1, free[0]]])) == (free, Finish.LENGTH), "the prompt is no output"
        assert generate(stops=Ragged.of([free[:2]]), min_new_tokens=2) == (free, Finish.LENGTH)
        eager = {"eos": np.array([3]), "bias": Ragged.of([[(3, np.inf)]], BIAS)}
        output, finish = generate(**eager, position=2, min_new_tokens=5)
        assert (output.index(3), len(output), finish) == (3, 4, Finish.EOS)

    def test_a_new_request_goes_on_from_the_history(self, make):
        engine, options = make(translator()), CHAT | {"bos_id": 1, "min_new_tokens": 4, "eos": [13]}
        free = rows_of(engine.generate(batch_of(ROWS), request([[8]], **options)))
        options["stops"] = Ragged.of([free[0][2:6]])
        whole = engine.generate(batch_of(ROWS), request([[8]], **options))
        session = begun(engine, ROWS, request([[8]], max_new_tokens=3, **options))
        first, fork = rows_of(session.decode()), session.fork()
        fork.begin(request([[]], max_new_tokens=6, **options))
        rest = fork.decode()
        assert [a + b for a, b in zip(first, rows_of(rest))] == rows_of(whole)
        assert rest.finish.tolist() == whole.finish.tolist() and whole.finish[0] == Finish.STOP
        assert [history.position for history in session.histories()] == [3, 3, 3]

    def test_a_row_needs_a_token_to_draw_after(self, make):
        with pytest.raises(ValueError, match="must be fed a token first"):
            make(translator()).generate(batch_of(ROWS), request([[1], [], [1]]))

    def test_a_faulted_row_keeps_its_tokens_and_spares_the_others(self, make):
        asked = request(temperature=3, seed=2)
        free = rows_of(make(translator()).generate(batch_of(ROWS), asked))
        refused = next(token for token in free[0][1:-1] if token not in [1, *free[1], *free[2]])
        session = begun(make(translator(refused=refused)), ROWS, asked)
        decoded = session.decode()
        assert session.histories()[0].tokens.tolist() == [1, *rows_of(decoded)[0]]
        assert decoded.faults == [Fault(0, Cause.GUARD, "refused")]
        assert rows_of(decoded) == [free[0][: free[0].index(refused) + 1], free[1], free[2]]
        assert decoded.finish[0] == Finish.FAULT and session.step(np.array([refused, 1, 1]))[1] == []

    def test_bad_ids_and_bans_are_faults(self, make):
        rows = [np.array([99]), *ROWS]
        bans = Ragged.of([[], [], [], [(token, -np.inf) for token in range(VOCAB)]], BIAS)
        decoded = make(translator()).generate(batch_of(rows), request([[1], [1], [VOCAB], [1]], bias=bans))
        assert decoded.faults == [
            Fault(0, Cause.INDEX, "", 99, VOCAB),
            Fault(2, Cause.INDEX, "", VOCAB, VOCAB),
            Fault(3, Cause.ALL_BANNED),
        ]
        assert decoded.lengths.tolist() == [0, 9, 0, 0]

    def test_scores_forks_and_saved_slots(self, make):
        plan, fed = translator(first_step=True), [[1, 5], [], [2]]
        engine = make(plan)
        rows, restored = (engine.prefill(batch_of(ROWS))[0] for _ in range(2))
        rows.append(Ragged.of(fed))
        assert rows.feed() == []
        restored.restore(rows.histories(), saved := rows.slots())
        assert saved[1] is None and [slot.shape for slot in saved[2]] == [(6,), (8,)]
        with pytest.raises(ValueError, match="shapes"):
            engine.prefill(batch_of(ROWS))[0].restore(rows.histories(), saved[::-1])
        order, tokens = [2, 1, 2, 0], [[3, 4], [7, 8, 9], [], [5]]
        expected = [
            reference(plan, ROWS[k], fed[k] + new)[0][len(fed[k]) :, 6] for k, new in zip(order, tokens)
        ]
        for state in (rows, restored, rows):
            targets = Ragged.of([[6] * len(new) for new in tokens])
            fork = state.fork(np.array(order))
            fork.append(Ragged.of(tokens))
            logprobs, _ = fork.score(targets)
            np.testing.assert_allclose(logprobs, np.concatenate(expected), atol=1e-4)

    def test_a_beam_as_wide_as_the_vocabulary_finds_the_best_pairs(self, make):
        plan = translator()
        session = begun(make(plan), ROWS[:2], request(max_new_tokens=2, eos=[4], search=Search(VOCAB, 0.5)))
        found, faults = session.beam_search()
        assert faults == [] and session.slots() == [None, None]
        for source, hypotheses in zip(ROWS, found):
            logits = [reference(plan, source, [1, a])[0] for a in range(VOCAB)]
            pairs = itertools.product(range(VOCAB), repeat=2)
            scores = {(a, b): (logits[a][0, a] + logits[a][1, b]) / 2**0.5 for a, b in pairs if a != 4}
            scores[4,] = logits[0][0, 4]
            best = sorted(scores, key=scores.get, reverse=True)[:10]
            assert [tuple(h.tokens) for h in hypotheses[:10]] == best
            np.testing.assert_allclose(
                [h.score for h in hypotheses[:10]], [*map(scores.get, best)], atol=1e-4
            )

    def test_one_beam_is_greedy(self, make):
        engine, asked = make(translator(host=True)), request([[1, 2]], presence_penalty=1, search=Search(1))
        found, _ = begun(engine, ROWS, asked).beam_search()
        assert [row[0].tokens.tolist() for row in found] == rows_of(engine.generate(batch_of(ROWS), asked))
