"""Any nondecreasing Q, against cvxpy."""

import cvxpy as cp
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar

import jaxrkhs as rk
from bench.fits import logistic_regression
from tests.helpers import CASES, N, features, hinge, pinball, rbf, real_data, sample, solve, squared

X, y, weights = sample()
logistic = CASES["logistic"].loss
CONVEX = {
    "norm": (lambda r: 0.02 * r, lambda beta: (0.02 * cp.norm(beta), [])),
    "cube": (lambda r: 1e-3 * r**3, lambda beta: (1e-3 * cp.norm(beta) ** 3, [])),
    "ball": (lambda r: jnp.where(r <= 2, 0, jnp.inf), lambda beta: (0, [cp.norm(beta) <= 2])),
    "corner": (lambda r: 5 + jnp.maximum(r - 3, 0), lambda beta: (5 + cp.pos(cp.norm(beta) - 3), [])),
}


def best(name, penalty, K=None, intercept=False, w=None):
    case, Phi = CASES[name], features(rbf(X) if K is None else K)
    beta, share = cp.Variable(Phi.shape[1]), np.full(N, 1 / N) if w is None else w / w.sum()
    f = Phi @ beta + (cp.Variable() if intercept else 0)
    cost, constraints = penalty(beta)
    return solve(share @ case.convex(sample(case.targets)[1].astype(float), f) + cost, constraints)


def fit(name, Q, **options):
    return rk.fit(rk.RBF(), X, sample(CASES[name].targets)[1], loss=CASES[name].loss, penalty=Q, **options)


def assert_optimal(sol, optimum, rtol):
    assert sol.converged
    assert_allclose(sol.objective, optimum, rtol=rtol)
    assert sol.objective - optimum <= sol.gap + 1e-10 * max(optimum, 1)  # Clarabel's own accuracy.


@pytest.mark.parametrize("name", ["squared", "hinge", "pinball"])
def test_convex_penalties_match_cvxpy(name, dtype):
    for i, (Q, convex) in enumerate(CONVEX.values()):
        w = weights if i % 2 else None
        sol = fit(name, Q, intercept=i > 1, weights=w)
        assert_optimal(sol, best(name, convex, intercept=i > 1, w=w), 1e-6 if dtype == np.float64 else 1e-4)
        assert_allclose(sol.function.norm(), sol.norm, rtol=1e-4)
        ridge = fit(name, sol.lam, intercept=i > 1, weights=w)
        assert_allclose(ridge(X), sol(X), atol=0.02)


NOT_CONVEX = {
    "log": lambda r: 0.05 * jnp.log1p(r),
    "root": lambda r: 0.05 * jnp.sqrt(r),
    "step": lambda r: jnp.where(r < 1, 0, 0.02) + 2e-4 * r**2,
    "stairs": lambda r: 0.01 * jnp.ceil(r),
    # Two local minima, of which the far one wins with the low bump, and the near one with the high bump.
    "low bump": lambda r: 0.03 * jnp.tanh(8 * (r - 2.2)) + 0.002 * r,
    "high bump": lambda r: 0.2 * jnp.tanh(8 * (r - 2.2)) + 0.005 * r,
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ["squared", "pinball"])
def test_other_penalties_reach_the_global_optimum(name, float64):
    L = lambda R: best(name, lambda beta: (0, [cp.norm(beta) <= R]))
    radii = np.union1d(np.geomspace(0.2, 30, 40), [0, 1 - 1e-9, *range(1, 8)])
    losses, found = np.array([L(R) for R in radii]), {}
    for label, Q in NOT_CONVEX.items():
        totals = losses + np.asarray(Q(radii))
        i = totals.argmin()
        near = minimize_scalar(lambda R, Q=Q: L(R) + float(Q(R)), bounds=radii[[max(i - 1, 0), i + 1]])
        found[label] = sol = fit(name, Q)
        assert_optimal(sol, min(totals[i], near.fun), 1e-5)
        if "bump" in label:
            apart = totals[radii != 1 - 1e-9]  # That radius is closer to 1 than Clarabel can tell.
            assert np.sum((apart[1:-1] < apart[:-2]) & (apart[1:-1] < apart[2:])) == 2
    assert found["high bump"].norm < 2.2 < found["low bump"].norm


def test_a_large_norm_penalty_gives_exactly_zero(precision):
    run = lambda Q: rk.fit(rk.RBF(), [0, 1, 2], [1, 2, 1], loss=squared, penalty=Q)
    for sol in map(run, (lambda r: 3 * r, rk.penalties.Norm(2.23), rk.penalties.Ball(0))):
        assert sol.converged
        assert not np.any(sol.alpha)
        assert (sol.norm, sol.lam) == (0, np.inf)
        assert_allclose(sol.objective, 2, rtol=1e-6)
    assert run(rk.penalties.Norm(2.21)).norm > 0


def test_a_constraint_on_mcycle(precision):
    data = real_data("mcycle")
    sol = rk.fit(rk.RBF(), data.X, data.y, loss=squared, penalty=lambda r: jnp.where(r <= 1, 0, jnp.inf))
    K = rbf(data.X)
    beta, alpha = cp.Variable(features(K).shape[1]), np.asarray(sol.alpha, float)
    assert_optimal(sol, solve(cp.mean((data.y - features(K) @ beta) ** 2), [cp.norm(beta) <= 1]), 1e-5)
    assert 1 - 1e-4 < sol.norm <= 1
    assert alpha @ K @ alpha <= 1


def test_a_disguised_ridge_is_one_ridge_fit():
    plain, disguised = fit("pinball", 1e-3), fit("pinball", lambda r: (r / 10) * (r / 100))
    assert disguised.steps == plain.steps
    assert_allclose(disguised.lam, 1e-3, rtol=1e-6)


@pytest.mark.slow
@pytest.mark.parametrize("solver", [optax.adam(0.05), optax.lbfgs()])
def test_optax_takes_any_penalty(solver):
    for Q, convex in (CONVEX["norm"], CONVEX["ball"]):
        assert_optimal(fit("pinball", Q, solver=solver), best("pinball", convex), 1e-3)


def test_the_gap_holds_when_the_fits_are_cut_short():
    Q, convex = CONVEX["norm"]
    with pytest.warns(rk.ConvergenceWarning):
        sol = fit("pinball", Q, max_steps=1, tol=1e-5)
    assert 0 < sol.objective - best("pinball", convex) <= sol.gap


@pytest.mark.slow
def test_no_penalty_interpolates_with_the_least_norm(precision):
    sol = rk.fit(rk.RBF(0.1), X, y, loss=squared, penalty=0)
    assert_allclose(sol(X), y, atol=2e-3)
    assert_allclose(sol.norm**2, y @ np.linalg.solve(rbf(X, lengthscale=0.1), y), rtol=1e-2)
    Phi, signs = features(rbf(X, lengthscale=0.1)), np.sign(y)
    margin = rk.fit(rk.RBF(0.1), X, signs, loss=hinge, penalty=lambda r: 0)
    beta = cp.Variable(Phi.shape[1])
    assert_allclose(margin.norm, solve(cp.norm(beta), [cp.multiply(signs, Phi @ beta) >= 1]), rtol=1e-3)


@pytest.mark.slow
def test_no_penalty_on_a_finite_space_is_ordinary_regression(dtype):
    Z = np.column_stack([X, X[:, 0]])  # The repeated column leaves a line of minimisers.
    sol = rk.fit(rk.Linear(), Z, y, loss=squared, penalty=0)
    assert_allclose(sol(np.eye(3)), np.linalg.lstsq(Z, y)[0], atol=2e-3)
    sol = rk.fit(rk.Linear(), Z, y, loss=pinball, penalty=0, intercept=True)
    assert_optimal(sol, best("pinball", lambda beta: (0, []), Z.astype(float) @ Z.T, True), 1e-3)
    sol = rk.fit(rk.Linear(), Z, np.sign(y), loss=logistic, penalty=0, intercept=True)
    expected = logistic_regression(0.0, tol=1e-9).fit(X.astype(float), y > 0).decision_function(X)
    assert_optimal(sol, np.logaddexp(0, -np.sign(y) * expected).mean(), 1e-3)
    assert_allclose(sol.norm, np.linalg.norm(Z.T @ np.asarray(sol.alpha, float)), rtol=1e-3)


@pytest.mark.slow
def test_no_penalty_says_when_the_minimum_is_not_attained(precision):
    for intercept in (False, True):
        with pytest.warns(rk.ConvergenceWarning, match="not attained"):
            sol = rk.fit(rk.Linear(), X, np.sign(X[:, 0]), loss=logistic, penalty=0, intercept=intercept)
        assert (bool(sol.converged), sol.status) == (False, rk.Status.NOT_ATTAINED)


def test_an_objective_with_no_lower_bound_is_not_attained():
    with pytest.warns(rk.ConvergenceWarning, match="not attained"):
        sol = rk.fit(rk.RBF(), X, np.sign(y), loss=lambda y, f: -y * f, penalty=rk.penalties.Norm(0.01))
    assert sol.gap == np.inf


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "scales"), [(rk.RBF(3.0), 1), (rk.Linear(), np.array([1e9, 1]))])
def test_no_penalty_says_when_the_optimum_is_beyond_the_precision(kernel, scales, dtype):
    with pytest.warns(rk.ConvergenceWarning, match="beyond the precision"):
        sol = rk.fit(kernel, X * scales, y, loss=squared, penalty=0)
    assert (bool(sol.converged), sol.status) == (False, rk.Status.PRECISION)
    assert sol.gap >= sol.objective * (1 - 1e-6)


@pytest.mark.parametrize(
    ("Q", "message"),
    [
        (lambda r: -r, "penalty decreases"),
        (lambda r: (r - 3) ** 2, "penalty decreases"),
        (lambda r: r + 1.5 * jnp.sin(r), "penalty decreases"),
        (lambda r: jnp.where(r >= 1, r, 9), "penalty decreases"),
        (lambda r: jnp.log(r), "-inf at r = 0"),
        (lambda r: -jnp.log(1 - r), "nan at r = 1"),
        (lambda r: max(r, 1), "penalty uses Python"),
        (lambda r: jnp.stack([r, r]), "must return one number"),
        (rk.penalties.Norm, "Pass an instance"),
    ],
)
def test_an_invalid_penalty_is_refused(Q, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit("squared", Q)


def test_a_solution_keeps_the_penalty_that_it_was_fitted_with():
    c = np.array(0.02)
    Q = lambda r: c * r
    first = fit("squared", Q)
    c *= 3
    assert fit("squared", Q).norm < 0.9 * first.norm
    assert_allclose(first.penalty(np.array([1.0, 2.0])), [0.02, 0.04], rtol=1e-6)


@pytest.mark.quick
@pytest.mark.parametrize("loss", [squared, pinball])
def test_a_path_is_its_single_fits_in_the_order_given(loss):
    penalties = [1e-3, rk.penalties.Ball(2), *np.logspace(-4, 0, 8), 1e-3]
    path = rk.path(rk.RBF(), X, y, loss=loss, penalties=penalties, intercept=True)
    singles = [rk.fit(rk.RBF(), X, y, loss=loss, penalty=Q, intercept=True) for Q in penalties]
    for along, single in zip(path, singles, strict=True):
        assert along.converged
        assert abs(along.objective - single.objective) <= along.gap + single.gap + 1e-7
    with pytest.raises(TypeError, match=r"penalties is 0\.1"):
        rk.path(rk.RBF(), X, y, loss=loss, penalties=0.1)
