"""The tests' statistics beside NumPy, their p-values beside every permutation, and small simulations."""

import itertools

import jax
import numpy as np
import pandas as pd
import pytest

import jaxrkhs as rk
from jaxrkhs.inference.hypotheses.candidates import candidates
from jaxrkhs.inference.hypotheses.shifts import _all_turns
from tests.helpers import rbf

normal = lambda seed, *shape: np.random.default_rng(seed).normal(size=shape).astype("f")


def mmd2(K, n):
    within = lambda own: (own.sum() - np.trace(own)) / (len(own) * (len(own) - 1))
    return within(K[:n, :n]) + within(K[n:, n:]) - 2 * K[:n, n:].mean()


def hsic(K, L):
    H = np.eye(len(K)) - 1 / len(K)
    return np.trace(H @ K @ H @ L) / len(K) ** 2


@pytest.mark.quick
def test_mmd_and_its_p_value_over_every_split(dtype):
    pooled = normal(0, 11, 2)
    result, K = (
        rk.two_sample_test(pooled[:4], pooled[4:], rk.RBF(1.5), permutations=20_000),
        rbf(pooled, None, 1.5),
    )
    assert result.statistic == pytest.approx(mmd2(K, 4), abs=20 * float(np.finfo(dtype).eps))
    orders = [
        [*first, *sorted(set(range(11)) - set(first))] for first in itertools.combinations(range(11), 4)
    ]
    exact = np.mean([mmd2(K[np.ix_(order, order)], 4) >= mmd2(K, 4) - 1e-12 for order in orders])
    assert 0.02 < exact < 0.9 and result.pvalue == pytest.approx(exact, abs=0.01)


@pytest.mark.quick
def test_hsic_and_its_p_value_over_every_pairing(dtype):
    X, Y = normal(0, 7, 2), normal(1, 7)
    result, K, L = (
        rk.independence_test(X, Y, (rk.RBF(1.5), rk.RBF(0.5)), permutations=20_000),
        rbf(X, None, 1.5),
        rbf(Y, None, 0.5),
    )
    assert result.statistic == pytest.approx(hsic(K, L), abs=20 * float(np.finfo(dtype).eps))
    exact = np.mean(
        [hsic(K, L[np.ix_(order, order)]) >= hsic(K, L) - 1e-12 for order in itertools.permutations(range(7))]
    )
    assert result.pvalue == pytest.approx(exact, abs=0.01)


def test_rows_in_several_rings_give_the_same_verdicts(monkeypatch):
    X, Z, kernel = normal(0, 61), normal(1, 61), rk.RBF()
    calls = lambda: (rk.two_sample_test(X, Z, kernel), rk.independence_test(X, Z + 0.2 * X**2, kernel))
    whole = calls()
    monkeypatch.setattr("jaxrkhs.inference.hypotheses.shifts.RING", 30)
    for first, second in zip(whole, calls(), strict=True):
        assert second.statistic == pytest.approx(first.statistic, rel=1e-3)
        assert second.pvalue == pytest.approx(first.pvalue, abs=0.1)


def test_every_turn_is_the_statistic_of_a_permutation():
    X, Y, rng = normal(0, 15), normal(1, 15), np.random.default_rng(0)
    home, *deals = (rng.permutation(15).reshape(3, 5) for _ in range(4))
    left, right = (candidates(rk.RBF(), "kernel", {"X": own}, rng).matrices() for own in (X, Y))
    found, _ = _all_turns(left, right, home, np.array(deals), False)
    statistic = lambda order: 15**2 * hsic(rbf(X[home.ravel()]), rbf(Y[order.ravel()]))
    expected = [[statistic(np.roll(deal, -turn, 1)) for turn in range(5)] for deal in deals]
    np.testing.assert_allclose(found[..., 0, 0], expected, 1e-4)


@pytest.mark.parametrize("lengthscale", [1e-6, 1e6])
def test_a_kernel_that_sees_nothing_warns(lengthscale):
    X = normal(0, 30, 2)
    for test in rk.two_sample_test, rk.independence_test:
        with pytest.warns(rk.PrecisionWarning, match="too wide or too narrow"):
            assert test(X, X + 1, rk.RBF(lengthscale)).pvalue == 1


DRAWS = {
    "normal": lambda rng: rng.normal(size=(30, 2)),
    "tied": lambda rng: rng.normal(size=(30, 2)).round(),
    "binary": lambda rng: rng.integers(0, 2, (30, 2)),
}


@pytest.mark.parametrize(
    "test", [rk.two_sample_test, pytest.param(rk.independence_test, marks=pytest.mark.slow)]
)
@pytest.mark.parametrize("name", DRAWS)
def test_p_values_are_uniform_under_the_null(test, name):
    """Kolmogorov's distance for 100 draws exceeds 0.195 once in 1,000."""
    rng = np.random.default_rng(0)
    found = np.sort(
        [test(DRAWS[name](rng), DRAWS[name](rng), permutations=99, key=k).pvalue for k in range(100)]
    )
    assert found[0] > 0 and np.abs(found - np.linspace(0.01, 1, 100)).max() < 0.195


def test_a_shift_a_scale_and_a_ripple_are_found_in_any_units():
    X, Z, units = normal(0, 120, 2), normal(1, 120, 2), np.array([[1e-4, 1e6]])
    for other in Z + 0.8, 2 * Z, np.round(2 * Z) / 2:
        plain, scaled = rk.two_sample_test(X, other), rk.two_sample_test(X * units + 1e3, other * units + 1e3)
        assert plain.pvalue == scaled.pvalue == 1 / 2001
        expected = mmd2(rbf(np.vstack([X, other]) / np.asarray(plain.kernel.lengthscale)[None]), 120)
        assert plain.statistic == pytest.approx(expected, rel=1e-3)


@pytest.mark.parametrize(("cells", "far"), [(1, 9999999), (12, -1e30)])
def test_a_few_far_cells_do_not_hide_the_rest_of_their_column(cells, far):
    X, Z = normal(0, 120, 2), normal(1, 120, 2)
    for first, second in (X[:, 0], Z[:, 0] + 2), (X[:, 0] > 1.5, Z[:, 0] > 0):
        second = np.where(np.arange(120) < cells, far, second)
        assert rk.two_sample_test(np.c_[first, X[:, 1]], np.c_[second, Z[:, 1]]).pvalue < 0.01
    related = X[:, 0] + Z[:, 0]
    related[:cells] = far
    assert rk.independence_test(X[:, 0], related, permutations=199).pvalue < 0.01


def test_dependence_without_correlation_is_found():
    X = normal(0, 120)
    assert rk.independence_test(X, np.cos(6 * X) + 0.3 * normal(1, 120), permutations=199).pvalue == 1 / 200


def test_a_few_rows_cannot_give_a_smaller_p_value_than_their_splits_allow():
    assert rk.two_sample_test([0.0, 1, 2], [5.0, 6, 7]).pvalue == pytest.approx(2 / 20, abs=0.03)


def test_constant_samples_give_no_evidence():
    assert rk.two_sample_test(np.ones(30), np.ones(30)).pvalue == 1
    assert rk.independence_test(np.ones(30), normal(0, 30)).pvalue == 1


@pytest.mark.slow
def test_strings_graphs_and_several_kernels():
    rng = np.random.default_rng(0)
    draw = lambda letters: ["".join(rng.choice(list(letters), rng.integers(3, 9))) for _ in range(20)]
    as_path = lambda word: ([(i, i + 1) for i in range(len(word) - 1)], list(map(ord, word)))
    first, second = draw("abc"), draw("aaabd")
    graphs = [list(map(as_path, words)) for words in (first, second)]
    for kernel, (X, Z) in (rk.KmerSpectrum(2), (first, second)), (rk.WeisfeilerLehman(1), graphs):
        K, groups = np.asarray(rk.gram(kernel, X + Z), float), np.repeat([0.0, 1.0], 20)
        apart = rk.two_sample_test(X, Z, [kernel, 2 * kernel])
        assert apart.pvalue < 0.01 and apart.statistic / mmd2(K, 20) in (pytest.approx(1), pytest.approx(2))
        tied = rk.independence_test(X + Z, groups, (kernel, rk.RBF()))
        assert tied.pvalue < 0.01 and tied.statistic == pytest.approx(hsic(K, rbf(groups)), rel=1e-4)


def test_columns_are_matched_by_name():
    X, Z = (pd.DataFrame(normal(seed, 30, 2) + np.array([[0, 5]]), columns=["a", "b"]) for seed in (0, 1))
    assert rk.two_sample_test(X, Z[["b", "a"]]).pvalue == rk.two_sample_test(X, Z).pvalue > 0.05


def test_bad_arguments_name_their_cause():
    X = normal(0, 30, 2)
    for call, message in [
        (lambda: rk.two_sample_test(X, X[:1]), "Z has one row"),
        (lambda: rk.two_sample_test(X, X[:, :1]), "Z"),
        (lambda: rk.two_sample_test(X, np.where(X > 1, np.nan, X)), "Z.*row"),
        (lambda: rk.two_sample_test(X, X, permutations=0), "permutations is 0"),
        (lambda: rk.two_sample_test(X, X, permutations=10**9), "the limit is"),
        (lambda: rk.two_sample_test(rk.RBF(), X, X), "X is a kernel"),
        (lambda: rk.two_sample_test(X, X, []), "kernel is an empty list"),
        (lambda: rk.two_sample_test(["ab", "c"], ["a", "b"]), "For strings or graphs, pass kernel"),
        (lambda: rk.independence_test(X, X[1:]), "must be paired"),
        (lambda: rk.independence_test(X, X, [rk.RBF()] * 3), "kernels has 3 entries"),
        (lambda: jax.jit(rk.two_sample_test)(X, X), "cannot run under jit"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call()
