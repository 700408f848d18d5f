"""A function means the same with its loops moved out."""

import functools

import pytest

from bigru_rt._optimize.outlining import outline
from bigru_rt._optimize.parts import Parts


def carried_and_counted(n):
    total, last = 0, None
    for k in range(n):
        total += k
        if k % 2:
            last = k
    return total, last, k


def nested(n):
    found, previous = [], 0
    for row in range(n):
        k = 0
        while k < row:
            if k:
                previous = previous + kept  # noqa: F821
            kept = k * row  # noqa: F841
            k += 1
        found.append([previous + x for x in range(k)])
    return found


def carried_from_one_inner_loop_to_the_next(n):
    found = []
    for row in range(n):
        for k in range(2):
            if row:
                found.append(seen)  # noqa: F821
            seen = row * 10 + k  # noqa: F841
    return found


def with_a_closure(n):
    def twice():
        return 2 * k

    found = []
    for k in range(n):  # noqa: B007
        found.append(twice())
    return found


def with_an_early_return(n):
    for k in range(n):
        if k == 2:
            return "early"
    return "late"


def that_raises(n):
    try:
        for k in range(n):
            total = 6 // (2 - k)
    except ZeroDivisionError:
        return total
    return n


class Private:
    __step = 3

    def count(self, n, *, start=1):
        with memoryview(b""):
            for _ in range(n):
                start += self.__step
        return start


def outcome(function, n):
    try:
        return function(n)
    except NameError as error:
        return type(error)


@pytest.mark.parametrize(
    ("function", "is_moved"),
    [
        (carried_and_counted, True),
        (nested, True),
        (carried_from_one_inner_loop_to_the_next, True),
        (Private().count, True),
        (with_a_closure, False),
        (with_an_early_return, False),
        (that_raises, False),
    ],
)
def test_it_gives_the_same_results(function, is_moved):
    parts = Parts(lambda part, parts: functools.partial(parts.run, part))
    for n in range(6):
        assert outcome(functools.partial(parts.run, function), n) == outcome(function, n)
    assert bool(parts.loops) == is_moved


def test_source_that_has_changed_is_not_used(tmp_path):
    source, names = "def f(n):\n    for k in range(n):\n        n += 1\n    return n\n", {}
    (path := tmp_path / "edited.py").write_text(source.replace("1", "2"))
    exec(compile(source, str(path), "exec"), names)
    assert outline(names["f"].__code__, str(path)) is None
