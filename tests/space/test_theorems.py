"""The reproducing property, the representer theorem and consistency."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.stats import norm

import jaxrkhs as rk
from tests.helpers import hinge, rbf
from tests.kernels.inputs.test_sequences import DISCRETE, naive
from tests.kernels.test_formulas import KERNELS

N = 4  # Of 9 points, this many are the data.


def case(name, seed):
    """A kernel, 9 points, and their matrix from elsewhere."""
    X = np.random.default_rng(seed).uniform(0.1, 1.5, (9, 6))
    if name in KERNELS:
        return KERNELS[name][0](6), X, KERNELS[name][1](X, X)
    if name == "precomputed":
        return rk.Precomputed(rbf(X)), np.arange(9), rbf(X)
    k, reference, draw = DISCRETE[name]
    X = draw(9, 8, "abc", seed)
    return k, X, naive(reference, X, X)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=() if name in ("rbf", "degree") else pytest.mark.slow)
        for name in [*KERNELS, "precomputed", *DISCRETE]
    ],
)
def test_reproducing_property_and_representer_theorem(name, precision):
    for seed in range(3):
        (k, X, K), (alpha, beta) = case(name, seed), np.random.default_rng(seed).normal(size=(2, 9))
        f = rk.Function(k, X, alpha)
        tol = 200 * np.finfo(f.alpha.dtype).eps * K.max()
        assert_allclose(
            [rk.inner(f, rk.Function(k, X[5:6], [1])), f.at(X[5])], K[5] @ alpha, rtol=0, atol=tol
        )

        # What is left of Σ β_j k(x_j, ·) after projecting it on the span of the data.
        beta[:N] = -np.linalg.lstsq(K[:N, :N], K[:N, N:] @ beta[N:], rcond=1e-12)[0]
        alpha[N:], tol = 0, tol * max(1, np.abs(beta).max()) ** 2
        f, rest = rk.Function(k, X, alpha), rk.Function(k, X, beta)
        loss = lambda values: np.mean(np.abs(np.asarray(values)[:N] - np.arange(N)))
        assert_allclose(loss((f + rest)(X)), loss(f(X)), rtol=0, atol=tol)
        rise = rk.inner(f + rest, f + rest) - rk.inner(f, f)
        assert_allclose(rise, beta @ K @ beta, rtol=0, atol=tol)
        assert rise > 0 or name == "constant"  # The data span all of that space.


@pytest.mark.parametrize(
    ("sizes", "reached"),
    [
        pytest.param((5, 30, 300), 1e-2, marks=pytest.mark.slow),
        pytest.param((30, 300, 3000), 2e-3, marks=pytest.mark.full),
    ],
)
def test_the_hinge_fit_nears_the_bayes_risk(sizes, reached):
    """The classes are N(0, 1), and an even mixture of N(±2.5, 1). Risks are integrals, not estimates."""
    x, step = np.linspace(-9, 9, 3601, retstep=True)
    inner, outer = norm.pdf(x) / 2, (norm.pdf(x - 2.5) + norm.pdf(x + 2.5)) / 4
    edge = np.arccosh(np.exp(2.5**2 / 2)) / 2.5
    bayes = norm.sf(edge) + (norm.cdf(edge - 2.5) - norm.cdf(-edge - 2.5)) / 2

    def excess(n, seed):
        rng = np.random.default_rng(seed)
        y = rng.choice([-1, 1], n)
        X = rng.normal(size=n) + (y > 0) * rng.choice([-2.5, 2.5], n)
        rows = np.arange(sizes[-1])  # Repeats of weight 0 give all the fits one shape.
        options = {"loss": hinge, "penalty": 0.1 / np.sqrt(n), "weights": rows < n}
        sol = rk.fit(rk.RBF(1.0), X[rows % n], y[rows % n], **options)
        return step * np.where(np.asarray(sol(x)) > 0, inner, outer).sum() - bayes

    small, medium, large = (np.mean([excess(n, seed) for seed in range(5)]) for n in sizes)
    assert small > medium > large > -1e-4 and large < reached, (bayes, small, medium, large)
