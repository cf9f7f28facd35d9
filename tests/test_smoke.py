"""The main paths on one small problem, in a few seconds. CI runs them on other versions of JAX too."""

import jax
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from tests.helpers import CASES, N, optimum, pinball, rbf, sample, squared

pytestmark = pytest.mark.smoke
X, y, _ = sample()


@pytest.mark.parametrize("solver", [None, optax.adam(0.05)], ids=["default", "adam"])
def test_a_lambda_reaches_the_optimum(solver):
    sol = rk.fit(rk.RBF(), X, y, loss=pinball, penalty=1e-2, intercept=True, solver=solver)
    best = optimum(rbf(X), lambda f: CASES["pinball"].convex(y, f), 1e-2, intercept=True)
    assert sol.converged and -1e-6 <= sol.objective - best <= sol.gap


def test_a_fit_has_the_derivative_of_the_closed_form():
    exact = lambda scale: 1e-2 * y @ np.linalg.solve(rbf(X, None, scale) + N * 1e-2 * np.eye(N), y)
    slope = jax.grad(lambda scale: rk.fit(rk.RBF(scale), X, y, loss=squared, penalty=1e-2).objective)(1.0)
    assert_allclose(slope, (exact(1 + 1e-5) - exact(1 - 1e-5)) / 2e-5, rtol=1e-3)
