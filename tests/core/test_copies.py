"""The order of rows, and which of those that repeat are copies."""

import numpy as np

from jaxrkhs.core.copies import Repeats


def test_ranks_are_those_of_sorted_tuples():
    rng = np.random.default_rng(0)
    X, text, y = rng.integers(-2, 2, (200, 3)) / 2, rng.choice(["a", "b"], 200), rng.integers(0, 2, 200)
    rows = list(zip(map(tuple, X[1:]), text[1:], y[1:], strict=True))
    found = Repeats.of([X, text], y, np.arange(200))
    assert found.rank.tolist() == [sorted(rows).index(row) for row in rows]


def test_copies_tie_and_separate_draws_do_not():
    count = lambda y, *X: len(set(Repeats.of(X, np.array(y), np.ones(len(y))).observations()))
    x = np.append(np.arange(30.0), [0, 0, 1])
    assert count([*[0] * 30, 0, 1, 0], x) == 32
    assert count(np.tile(x[:30], 9), np.tile(x[:30], 9)) == 30
    levels = np.tile(x[:30], 2).astype(str)
    assert count(levels, levels) == 60
    assert count(levels, levels, levels, levels) == 30
    assert count(np.tile(np.random.default_rng(0).normal(size=30), 9), np.arange(270) % 3) == 30
