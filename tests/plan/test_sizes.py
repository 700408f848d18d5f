import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from bigru_rt._plan import sizes

OPERATIONS = [
    (operator.add, operator.add),
    (operator.sub, operator.sub),
    (operator.mul, operator.mul),
    (sizes.minimum, min),
    (sizes.maximum, max),
    (sizes.floor_divide, operator.floordiv),
]
LEAVES = st.one_of(st.integers(-5, 9), st.sampled_from("ab"))
TREES = st.recursive(LEAVES, lambda inner: st.tuples(st.sampled_from(OPERATIONS), inner, inner), max_leaves=7)


def both(tree, values):
    if isinstance(tree, int):
        return tree, tree
    if isinstance(tree, str):
        return sizes.symbol("ab".index(tree)), values["ab".index(tree)]
    (symbolic, plain), (x, a), (y, b) = tree[0], both(tree[1], values), both(tree[2], values)
    return (x, a) if plain is operator.floordiv and b == 0 else (symbolic(x, y), plain(a, b))


@settings(max_examples=600, derandomize=True, deadline=None, database=None)
@given(TREES, st.lists(st.integers(1, 40), min_size=2, max_size=2))
def test_a_size_evaluates_like_integers_and_stays_within_its_bounds(tree, values):
    size, expected = both(tree, values)
    low, high = sizes.bounds(size)
    assert sizes.evaluate(size, values) == expected
    assert low <= expected <= high


def test_equal_sizes_are_spelled_alike():
    n, m = sizes.symbol(0), sizes.symbol(1)
    assert (n + 1) * (m + 2) // (n + 1) == m + 2
    assert (6 * n + 4) // 2 == 3 * n + 2
    assert sizes.minimum(n, 1) == 1
    assert n - n == 0
