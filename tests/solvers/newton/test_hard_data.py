"""Data and formulas on which a solver can stop early, or lose its way."""

import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.scipy.special import log_ndtr
from numpy.testing import assert_allclose
from scipy import optimize, special

import jaxrkhs as rk
from jaxrkhs.solvers import stopping
from tests.helpers import CASES, N, optimum, rbf, sample

absolute = CASES["absolute"].loss


@pytest.mark.parametrize("n", [N, pytest.param(2100, marks=pytest.mark.full)])
@pytest.mark.parametrize("solver", [None, optax.lbfgs()])
def test_sentinel_values_do_not_stop_a_robust_fit_early(n, solver, monkeypatch):
    monkeypatch.setattr(stopping, "SMALL", 0)  # A small fit goes on to near rounding in any case.
    X, y, _ = sample(n=n)
    options = {"loss": absolute, "penalty": 1e-3, "intercept": True}
    mild, wild = (np.where(np.arange(n) <= n // 200, value, y) for value in (10, 999999))
    difference = rk.fit(rk.RBF(), X, wild, solver=solver, **options)(X) - rk.fit(
        rk.RBF(), X, mild, **options
    )(X)
    assert np.std(difference) < 0.1


@pytest.mark.parametrize(
    ("loss", "reference", "scale", "lam"),
    [
        (  # Far out, the slope of log_ndtr is lost to cancellation.
            lambda y, f: jnp.where(y > 0, (y - f) ** 2 / 2, -log_ndtr(-f)),
            lambda y, f: np.where(y > 0, (y - f) ** 2 / 2, -special.log_ndtr(-f)),
            20,
            1e-3,
        ),
        (  # cosh overflows at 89, and its second derivative at 45.
            lambda y, f: jnp.log(jnp.cosh(y - f)),
            lambda y, f: np.logaddexp(y - f, f - y) - np.log(2),
            3,
            1e-4,
        ),
    ],
)
def test_formulas_that_fail_far_from_the_optimum(loss, reference, scale, lam, dtype, steps_by):
    X, y, _ = sample()
    y, root = scale * y, np.linalg.cholesky(rbf(X))
    best = optimize.minimize(
        lambda b: np.mean(reference(y, root @ b)) + lam * b @ b, np.zeros(len(y)), tol=1e-9
    )
    assert_allclose(rk.fit(rk.RBF(), X, y, loss=loss, penalty=lam).objective, best.fun, rtol=1e-4)


@pytest.mark.parametrize("lam", [1e-6, 1e-7])
def test_a_nearly_hard_margin_converges_in_float32(lam):
    rng = np.random.default_rng(0)
    X = rng.normal(size=(150, 3))
    y = np.sign(np.sin(2 * X[:, 0]) + X[:, 1] + 0.2 * rng.normal(size=150))
    sol = rk.fit(rk.RBF(), X, y, loss=rk.losses.Hinge(), penalty=lam)
    best = 1e3 * lam * optimum(rbf(X), lambda f: CASES["hinge"].convex(y, f) / (1e3 * lam), 1e-3)
    assert sol.converged and abs(sol.objective - best) <= sol.gap + 1e-6 * best
