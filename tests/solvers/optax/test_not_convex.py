"""Losses that get a stationary point or a heuristic, and never a gap."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize
from scipy.spatial.distance import pdist

import jaxrkhs as rk
from tests.helpers import N, features, hinge, jit, optimum, rbf, sample, squared

X, clean, _ = sample()
y = np.where(np.arange(N) % 8 == 0, clean + 15, clean)
signs = np.sign(clean)
tukey = lambda y, f: 1 - jnp.maximum(1 - ((y - f) / 2) ** 2, 0) ** 3
cauchy = lambda y, f: jnp.log1p((y - f) ** 2)
mixture = lambda y, f: (
    -jnp.logaddexp(jnp.log(0.9 / 0.4) - (y - f) ** 2 / 0.32, jnp.log(0.01) - (y - f) ** 2 / 200)
)
ramp = lambda y, f: jnp.clip(1 - y * f, 0, 1.5)
zero_one = lambda y, f: y * f <= 0


def assert_stationary(sol):
    assert (bool(sol.converged), sol.status) == (True, rk.Status.STATIONARY)
    assert np.isnan(sol.gap)
    assert np.isnan(sol.history.gap).all()


def polished(sol, loss, targets, Q):
    """The objective that BFGS reaches from the solution."""
    Phi = features(rbf(X))
    J = jit(
        jax.value_and_grad(lambda p: jnp.mean(loss(targets, Phi @ p[1:] + p[0])) + Q(jnp.linalg.norm(p[1:])))
    )
    start = np.append(sol.intercept, Phi.T @ np.asarray(sol.alpha))
    return minimize(lambda p: jax.tree.map(np.float64, J(p)), start, jac=True, tol=1e-10).fun


@pytest.mark.slow
@pytest.mark.parametrize("loss", [pytest.param(tukey, marks=pytest.mark.quick), cauchy, mixture])
def test_robust_losses_ignore_outliers_far_from_zero(loss, precision):
    sol = rk.fit(rk.RBF(), X, y + 100, loss=loss, penalty=3e-3, intercept=True)
    assert_stationary(sol)
    assert_allclose(sol.objective, polished(sol, loss, y + 100, lambda r: 3e-3 * r**2), rtol=1e-4, atol=1e-5)
    assert np.abs(sol(X) - 100 - clean).max() < 2


@pytest.mark.slow
def test_the_ramp_is_the_hinge_fit_of_the_rows_that_it_keeps(precision):
    signs = np.sign(clean) * np.where(np.arange(N) % 8 == 0, -1, 1)
    sol = rk.fit(rk.RBF(), X, signs, loss=ramp, penalty=1e-2, intercept=True)
    assert_stationary(sol)
    kept = np.asarray(signs * sol(X)) > -0.5
    assert not kept.all()
    convex = lambda f: cp.multiply(kept, cp.pos(1 - cp.multiply(signs, f))) + 1.5 * ~kept
    assert_allclose(sol.objective, optimum(rbf(X), convex, 1e-2, intercept=True), rtol=1e-4)


@pytest.mark.slow
def test_a_loss_that_is_not_convex_takes_optax_and_any_penalty():
    options = {"loss": cauchy, "intercept": True}
    for Q, solver in ((lambda r: 3e-3 * r**2, optax.adam(0.05)), (lambda r: 0.02 * r, None)):
        sol = rk.fit(rk.RBF(), X, y, penalty=Q, solver=solver, **options)
        assert_stationary(sol)
        assert_allclose(sol.objective, polished(sol, cauchy, y, Q), rtol=1e-3)
    with pytest.warns(rk.ConvergenceWarning, match="no stationary point was reached"):
        assert not rk.fit(rk.RBF(), X, y, penalty=1e-3, max_steps=1, **options).converged


def heuristic(kernel, X, y, loss=zero_one, match="heuristic", **options):
    with pytest.warns(rk.ConvergenceWarning, match=match):
        sol = rk.fit(kernel, X, y, loss=loss, **({"penalty": 0} | options))
    assert (bool(sol.converged), sol.status) == (False, rk.Status.HEURISTIC)
    assert np.isnan(sol.gap)
    return sol


@pytest.mark.slow
def test_zero_one_separates_distinct_points(precision):
    labels = np.random.default_rng(1).choice([-1, 1], N)
    for loss in (zero_one, rk.losses.ZeroOne(), lambda y, f: jnp.sign(f) != y, lambda y, f: y * f < 0):
        sol = heuristic(rk.RBF(pdist(X).min()), X, labels, loss)
        assert sol.objective == 0
        assert np.all(labels * sol(X) > 0.5)


def test_zero_one_solves_xor():
    corners = np.array([[0, 0], [1, 1], [0, 1], [1, 0]])
    sol = heuristic(rk.Polynomial(2), corners, [1, 1, -1, -1])
    assert np.sign(sol(corners)).tolist() == [1, 1, -1, -1]


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(3))
def test_zero_one_beats_the_hinge_on_far_out_mislabelled_points(seed):
    rng = np.random.default_rng(seed)
    labels = rng.choice([-1, 1], N)
    points = rng.normal(size=(N, 2)) + np.outer(labels, [2, 0])
    points[:4] = -labels[:4, None] * rng.normal([30, 10], 3, (4, 2))
    errors = lambda sol: int(np.sum(labels * sol(points) <= 0))
    sol = heuristic(rk.Linear(), points, labels, intercept=True)
    assert_allclose(sol.objective, errors(sol) / N)
    assert (
        errors(sol)
        <= 6
        < errors(rk.fit(rk.Linear(), points, labels, loss=hinge, penalty=1e-2, intercept=True))
    )


@pytest.mark.slow
@pytest.mark.quick
def test_zero_one_with_a_rising_penalty_keeps_the_surrogates_scale():
    sol = heuristic(rk.RBF(), X, signs, penalty=1e-3, match="no minimiser; f has the surrogate's scale")
    assert np.median(np.abs(sol(X))) > 0.5
    assert_allclose(sol.objective, np.mean(signs * sol(X) <= 0) + 1e-3 * sol.norm**2, rtol=1e-5)
    small = heuristic(rk.RBF(), X, signs, penalty=rk.penalties.Ball(0.3), intercept=True)
    assert small.norm <= 0.3
    assert small.objective < 0.1


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [lambda y, f: abs(jnp.log(y) - f) > 0.05, lambda y, f: jnp.round(3 * (jnp.log(y) - f)) ** 2],
)
def test_other_steps_are_fitted_too(loss):
    assert heuristic(rk.RBF(0.05), X, np.exp(clean + 3), loss).objective == 0


@pytest.mark.slow
def test_a_loss_that_ignores_f_is_refused():
    with pytest.raises(ValueError, match="does not depend on f"):
        rk.fit(rk.RBF(), X, y, loss=lambda y, f: squared(y, 0.0), penalty=1e-3)
