from collections import Counter

from capture import fuzz


def test_random_programs_give_pytorchs_results():
    counts = sum((fuzz.check(seed, lengths=(1, 5, 25, 257)) for seed in range(40)), Counter())
    assert counts["native"] > counts["fallback"]
