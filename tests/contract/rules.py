"""The rules that read a row's history, on every engine. A subclass gives the `make` fixture."""

import itertools
import math

import numpy as np
import pytest
from contract.decoding import ROWS, begun, rows_of
from contract.plans import VOCAB, batch_of, reference, request, translator

from bigru_rt._backends.interface import RECENT_TOKENS, Cause, Fault, Finish, Ragged, Search
from bigru_rt._text import Spellings

BAD_WORDS = [[3], [5, 5], [1, 4, 7], [2, 22, 9]]


def allowed_after(tokens, size, bad_words):
    """By trying each token, as the rules read."""

    def is_allowed(longer):
        grams = [tuple(longer[k : k + size]) for k in range(len(longer) - size + 1)] if size else []
        return not (grams and grams[-1] in grams[:-1]) and not any(longer[-len(x) :] == x for x in bad_words)

    return np.array([is_allowed([*tokens, token]) for token in range(VOCAB)])


def bend(row, tokens, scores):
    return scores + np.sin(np.arange(VOCAB) * (row + 1) + tokens.sum()).astype(np.float32) * 3


def textbook_beams(gains_after, width, budget, ends, early_stopping="never", length_penalty=1.0):
    """The scores and tokens, best first. With "never" it does not stop early at all."""
    running, found = [(0.0, [])], []
    for length in range(1, budget + 1):
        offers = [(total + x, [*said, t]) for total, said in running for t, x in enumerate(gains_after(said))]
        offers = sorted((offer for offer in offers if offer[0] > -math.inf), key=lambda offer: -offer[0])
        running = [offer for offer in offers if not ends(offer[1])][:width]
        done = [offer for offer in offers[:width] if ends(offer[1])] + (running if length == budget else [])
        found = sorted([*found, *((x / length**length_penalty, said) for x, said in done)], reverse=True)[
            :width
        ]
        if len(found) == width and early_stopping is True:
            break
        if (
            len(found) == width
            and early_stopping is False
            and running[0][0] / length**length_penalty <= found[-1][0]
        ):
            break
    return found


def assert_found(hypotheses, expected):
    assert [h.tokens.tolist() for h in hypotheses] == [said for _, said in expected]
    np.testing.assert_allclose([h.score for h in hypotheses], [score for score, _ in expected], atol=1e-4)


def spelled():
    """Token 0 is silent, and the others are one to three letters. A space that opens a text is dropped."""
    inner = [b"", *((b" ab", b"b", b"ca", b"a c")[token % 4] for token in range(1, VOCAB))]
    rows = [*inner, *(piece.lstrip() for piece in inner)]
    return inner, Spellings(np.frombuffer(b"".join(rows), np.uint8), np.cumsum([0, *map(len, rows)]))


class RulesContract:
    @pytest.mark.parametrize("processor", [None, bend])
    def test_ngrams_bad_words_and_a_processor(self, make, processor):
        plan, sizes, prompts = translator(), [2, 1, 0], [[1, 4], [1], [1, 2, 22]]
        options = {"no_repeat_ngram_size": sizes, "bad_words": Ragged.of(BAD_WORDS), "processor": processor}
        decoded = make(plan).generate(batch_of(ROWS), request(prompts, max_new_tokens=12, **options))
        for row, output in enumerate(rows_of(decoded)):
            tokens = list(prompts[row])
            for _ in range(12):
                scores = reference(plan, ROWS[row], tokens)[0][-1]
                scores = np.where(allowed_after(tokens, sizes[row], BAD_WORDS), scores, -math.inf)
                tokens.append(int((bend(row, np.array(tokens), scores) if processor else scores).argmax()))
            assert output == tokens[len(prompts[row]) :]

    def test_a_row_that_has_used_every_token_has_a_fault(self, make):
        decoded = make(translator()).generate(
            batch_of(ROWS[:1]), request(no_repeat_ngram_size=1, max_new_tokens=99)
        )
        assert sorted([1, *rows_of(decoded)[0]]) == list(range(VOCAB))
        assert decoded.faults == [Fault(0, Cause.ALL_BANNED)]

    @pytest.mark.parametrize("processor", [None, bend])
    def test_beams_take_bans_and_the_processor_on_their_log_probabilities(self, make, processor):
        plan = translator()
        options = {"no_repeat_ngram_size": 2, "bad_words": Ragged.of(BAD_WORDS), "processor": processor}
        session = begun(make(plan), ROWS[:2], request(max_new_tokens=5, eos=[6], search=Search(3), **options))
        for row, found in enumerate(session.beam_search()[0]):

            def gains_after(said, row=row):
                gains = reference(plan, ROWS[row], [1, *said])[0][-1]
                gains = np.where(allowed_after([1, *said], 2, BAD_WORDS), gains, -math.inf)
                return bend(row, np.array([1, *said]), gains) if processor else gains

            assert_found(found, textbook_beams(gains_after, 3, 5, lambda said: said[-1] == 6))

    def test_early_stopping_and_a_long_list_of_stops(self, make):
        plan, results = translator(), []
        engine, stops = (
            make(plan),
            [[a, b] for a, b in itertools.product(range(VOCAB), repeat=2) if (a + b) % 3],
        )
        for early_stopping in (True, False, "never"):
            asked = request(max_new_tokens=7, stops=Ragged.of(stops), search=Search(3, 2.0, early_stopping))
            (found,), _ = begun(engine, ROWS[:1], asked).beam_search()
            expected = textbook_beams(
                lambda said: reference(plan, ROWS[0], [1, *said])[0][-1],
                *(3, 7, lambda said: said[-2:] in stops, early_stopping, 2.0),
            )
            assert_found(found, expected)
            results.append(expected)
        assert results[0] != results[2]

    @pytest.mark.parametrize("stop", [b" a", b"bca", b"ab a", b"cb", b"aa", b"caca"])
    @pytest.mark.parametrize("prompt", [[1], [1, 0], [1, 2]])
    def test_a_stop_text_ends_a_row_however_it_is_cut(self, make, stop, prompt):
        (inner, spellings), engine = spelled(), make(translator())
        options = {"temperature": 9, "seed": 3, "bos_id": 1, "max_new_tokens": 20}
        free = rows_of(engine.generate(batch_of(ROWS), request([prompt[1:]], **options)))

        def has_stop(output):
            text = b"".join(inner[token] for token in output)
            return stop in (text if prompt[-1] == 2 else text.lstrip())

        expected = [next((row[:n] for n in range(1, 21) if has_stop(row[:n])), row) for row in free]
        options |= {"stop_texts": Ragged.of([[*stop], [*b"zz"]]), "spellings": spellings}
        session = begun(engine, ROWS, request([prompt[1:]], **options | {"max_new_tokens": 2}))
        first = rows_of(session.decode())
        session.begin(request([[]], **options | {"max_new_tokens": 18}))
        rest = session.decode()
        assert [a + b for a, b in zip(first, rows_of(rest))] == expected
        assert (rest.finish == Finish.STOP).tolist() == [*map(has_stop, expected)]

    def test_a_dense_bias_is_a_bias(self, make):
        plan, bias = translator(), np.random.default_rng(0).normal(size=(3, VOCAB)).astype(np.float32) * 3
        bias[:, ::2] = -math.inf
        for given in (bias, bias[:1]):
            decoded = make(plan).generate(
                batch_of(ROWS), request(dense_bias=given, eos=[5], min_new_tokens=9)
            )
            for source, own, output in zip(ROWS, np.resize(given, bias.shape), rows_of(decoded)):
                scores = reference(plan, source, [1, *output])[0][:-1] + own
                scores[:, 5] = -math.inf
                assert output == scores.argmax(1).tolist()

    def test_a_history_stays_whole_only_while_something_needs_it(self, make):
        engine, long = make(translator()), [[1] + [2, 3, 4] * RECENT_TOKENS]
        plain, ruled = (request(long, max_new_tokens=2, no_repeat_ngram_size=size) for size in (0, 900))
        for asked, keep_tokens, is_whole in (
            (plain, False, False),
            (plain, True, True),
            (ruled, False, True),
        ):
            session = begun(engine, ROWS[:1], asked, keep_tokens)
            output = rows_of(session.decode())[0]
            (history,) = session.histories()
            assert (history.is_whole, history.unfed, history.position) == (is_whole, 1, 2)
            known = None if is_whole else -RECENT_TOKENS
            assert history.tokens[known:].tolist() == (long[0] + output)[known:]
            counts = history.counts
            assert counts["in_prompt"][counts["token"] == 3].sum() == RECENT_TOKENS
            assert counts["in_output"].sum() == 2
            if is_whole:
                session.begin(ruled)
            else:
                with pytest.raises(ValueError, match="has not kept all of its tokens"):
                    session.begin(ruled)

    def test_what_a_callback_raises_ends_the_call(self, make):
        def refuse(*_):
            raise KeyError("enough")

        for options in ({"on_step": refuse}, {"processor": refuse}, {"on_feed": refuse, "prompt": [[3, 4]]}):
            with pytest.raises(KeyError, match="enough"):
                make(translator()).generate(batch_of(ROWS), request(max_new_tokens=10**12, **options))
            with pytest.raises(KeyError, match="enough"):
                begun(make(translator()), ROWS, request(search=Search(2), **options)).beam_search()
