"""Kernels with few explicit features are fitted in those, whatever the scales of the columns."""

import pickle
from pathlib import Path

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize
from scipy.special import log_ndtr
from sklearn.linear_model import LogisticRegression

import jaxrkhs as rk
from bench.datasets import FOLDER
from jaxrkhs.kernels.explicit import features
from jaxrkhs.sklearn import KernelClassifier
from tests.helpers import CASES, hinge, optimum, rbf, real_data, sample, solve, squared

i = np.arange(20)
X, y = np.column_stack([20 + 2 * i, 30000 + 1000 * (7 * i % 20)]), np.where(i >= 10, 1, -1)


def svm(kernel, **options):
    return rk.fit(kernel, X, y, loss=hinge, penalty=1 / 40, intercept=True, **options)


@pytest.fixture(scope="module")
def line():
    return svm(rk.Linear())


@pytest.mark.parametrize(
    "centers", [pytest.param(None, marks=pytest.mark.quick), pytest.param(6, marks=pytest.mark.slow)]
)
def test_the_hinge_on_unscaled_columns(centers, dtype):
    sol, w, b, scales = svm(rk.Linear(), centers=centers), cp.Variable(2), cp.Variable(), np.array([1, 1e-3])
    best = solve(
        cp.mean(CASES["hinge"].convex(y, X * scales @ w + b)) + cp.sum_squares(cp.multiply(scales, w)) / 40
    )
    assert sol.converged and sol.objective - best <= sol.gap + 1e-9
    assert_allclose([sol.objective, best], 0.01056, rtol=1e-3)
    assert_array_equal(np.sign(sol(X)), y)


def test_the_gap_allows_for_rounding_what_is_returned():
    """Outliers make the objective's last digit in float32 far larger than the float64 fit's own gap."""
    points, lam = X.astype(float), 1 / 40
    for seed in range(6):
        targets = np.random.default_rng(seed).normal(size=20).astype(np.float32)
        targets[[3, 11]] += [6e6, -5.3e6]
        sol = rk.fit(rk.Linear(), X, targets, loss=squared, penalty=lam)
        value = lambda f, w, targets=targets: np.mean((targets - np.asarray(f, float)) ** 2) + lam * w @ w
        w = np.linalg.solve(points.T @ points + 20 * lam * np.eye(2), points.T @ targets)
        reached = max(float(sol.objective), value(sol(X), np.asarray(sol.alpha, float) @ X))
        assert sol.converged and reached - value(points @ w, w) <= sol.gap <= 1e-5 * sol.objective


@pytest.mark.slow
def test_polynomials_on_unscaled_columns(precision, request):
    """The cubic's K spans 29 decades. Its weights predict, but no α in float64 describes it."""
    if jnp.zeros(1).dtype == np.float64:
        reason = "At the quadratic's hard margin, rounding α costs more than tol allows in float64."
        request.applymarker(pytest.mark.xfail(reason=reason, raises=rk.ConvergenceWarning, strict=True))
    with pytest.warns(rk.ConvergenceWarning, match="far from unit size, scale them"):
        cubic = svm(rk.Polynomial(3))
    assert (quadratic := svm(rk.Polynomial(2))).converged
    assert all(np.min(y * np.asarray(sol(X))) > 0.99 for sol in (quadratic, cubic))


@pytest.mark.slow
def test_the_classifier_on_unscaled_columns(precision):
    model = KernelClassifier(rk.Linear(), penalty=1 / 40).fit(X, y)
    peer = LogisticRegression(solver="newton-cholesky", tol=1e-12).fit(X, y)
    assert model.score(X, y) == 1
    assert_allclose(model.decision_function(X), peer.decision_function(X), atol=1e-3)
    assert_allclose(model.solution_(X), peer.decision_function(X), atol=1e-3)


@pytest.mark.slow
def test_a_kernel_that_overflows_float32():
    """Its weights predict, but not even a float64 α describes it, so it is not certified."""
    with pytest.warns(rk.ConvergenceWarning, match="far from unit size, scale them"):
        sol = rk.fit(rk.Polynomial(5), points := [[1, 50000], [2, 50000]], [0, 1], loss=squared, penalty=0.1)
    assert_allclose(sol(points), [0, 1], atol=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize("step", [12, pytest.param(1, marks=pytest.mark.full)])
def test_tobit_without_a_penalty(step, precision):
    real_data("mroz_tobit")
    work, sd = {key: own[::step] for key, own in np.load(FOLDER / "mroz_tobit.npz").items()}, 1122.02
    table = np.column_stack([work["X"], work["X"][:, 2] ** 2]).astype(float)
    table, hours, censored = (table - table.mean(0)) / table.std(0), work["y"], work["censored"]
    tobit = lambda xp, tail, y, f: xp.where(y[1], -tail(-f / sd), ((y[0] - f) / sd) ** 2 / 2)
    loss = lambda y, f: tobit(jnp, jax.scipy.special.log_ndtr, y, f)
    sol = rk.fit(rk.Linear(), table, (hours, censored), loss=loss, penalty=0, intercept=True)
    mean = lambda w: tobit(np, log_ndtr, (hours, censored), sd * (table @ w[1:] + w[0])).mean()
    best = minimize(mean, np.zeros(8), tol=1e-10)
    assert_allclose(sol.objective, best.fun, atol=1e-6)
    assert_allclose(sol.norm, sd * np.linalg.norm(best.x[1:]), rtol=1e-3)
    assert_allclose(sol(table[:1])[0], sol(table)[0], atol=1e-3)


@pytest.mark.parametrize(
    "kernel",
    [
        2.0 * rk.Linear().on([1]) + 0.5,
        rk.Polynomial(3, 0.3) * rk.Linear().after(jnp.sin),
        (rk.Linear() + rk.Polynomial(2).on([0])) ** 2,
        rk.Polynomial(19, 0.5).after(jnp.tanh).on([0]),
    ],
)
def test_the_features_give_the_kernel(kernel):
    points = sample()[0]
    Phi = np.asarray(features(rk.Function(kernel, points, np.zeros(len(points))).kernel, points), float)
    assert_allclose(Phi @ Phi.T, K := rk.gram(kernel, points), atol=1e-6 * K.max())


def test_it_is_a_function_like_any_other(line):
    f = line.function
    w = np.asarray(line.alpha) @ X
    assert_allclose(f(X), X @ w, rtol=1e-5)
    assert_allclose(jax.jit(lambda f: f(X))(f), X @ w, rtol=1e-5)
    assert_allclose(f.gradient(X[:2]), [w, w], rtol=1e-5)
    g = rk.Function(rk.Linear(), [[1.0, 0.0]], [3.0])
    assert_allclose([f.norm(), rk.inner(g, f)], [np.linalg.norm(w), 3 * w[0]], rtol=1e-5)
    assert_allclose((g - 2 * f)(X), 3 * X[:, 0] - 2 * X @ w, rtol=1e-5)


def test_coefficients_that_cancel_keep_their_digits(line):
    options = {"penalty": 1 / 40, "intercept": line.intercept}
    assert_allclose(rk.Function(line.kernel, X, line.alpha)(X), line.function(X), rtol=1e-5)
    assert (
        abs(rk.objective(line.kernel, X, y, line.alpha, loss=hinge, **options) - line.objective) <= line.gap
    )
    both, second = np.column_stack([0 * line.alpha, line.alpha]), lambda y, f: hinge(y, f[1])
    value = rk.objective([rk.RBF(), line.kernel], X, y, both, loss=second, **options)
    assert abs(value - line.objective) <= line.gap


def test_a_path_on_scaled_columns_can_be_stacked():
    points = X / [10, 1e4]
    path = rk.path(rk.Linear(), points, y, loss=squared, penalties=[1.0, 1e-2], intercept=True)
    stacked = jax.tree.map(lambda *leaves: jnp.stack(leaves), *path)
    assert_allclose(jax.vmap(lambda sol: sol(points))(stacked)[1], path[1](points), atol=1e-4)


@pytest.mark.slow
def test_a_loss_that_is_not_convex_stays_in_the_valley_of_its_start():
    Z, rng = np.column_stack([np.linspace(-1, 1, 20), np.cos(7 * i)]), np.random.default_rng(10)
    w, _ = rng.integers(-30, 30, (2, 2))
    targets = np.where(i % 5 < 2, Z @ w, rng.normal(0, 20, 20)) + 0.1 * rng.normal(size=20)
    options = {"loss": lambda y, f: 1 - jnp.exp(-((y - f) ** 2)), "penalty": 1e-6}
    assert rk.fit(rk.Linear(), Z, targets, init=np.linalg.lstsq(Z.T, w)[0], **options).objective < 0.61


def test_it_is_stored_whole(line, tmp_path):
    rk.save(tmp_path / "model.rk", line)
    for copy in (rk.load(tmp_path / "model.rk"), pickle.loads(pickle.dumps(line))):
        assert_array_equal(copy(X), line(X))
        assert_array_equal(copy.alpha, line.alpha, strict=True)


@pytest.mark.quick
def test_a_file_of_format_2_opens(dtype):
    """It holds the fit of `Linear` to y = 1.7e9 + X @ [0.5, 0.001], with a negligible penalty."""
    sol = rk.load(Path(__file__).parents[1] / "saving/format2.rk")
    assert_allclose(sol(X), 1.7e9 + X @ [0.5, 0.001], rtol=0, atol=1e-3)
    assert_allclose(np.asarray(sol.alpha) @ X, [0.5, 0.001], rtol=1e-4)


def test_repeated_rows_at_a_tiny_penalty():
    points, targets, _ = sample(singular=True)
    sol = rk.fit(rk.RBF(0.25), points, targets, loss=squared, penalty=1e-8)
    K = rbf(points, lengthscale=0.25)
    best = optimum(K, lambda f: cp.square(targets - f), 1e-8)
    assert sol.converged and np.mean((targets - K @ np.asarray(sol.alpha, float)) ** 2) - best <= sol.gap


@pytest.mark.slow
def test_a_traced_key_that_goes_unused_costs_no_digits(line):
    objectives = jax.vmap(lambda key: svm(rk.Linear(), key=key).objective)(
        jax.random.split(jax.random.key(0))
    )
    assert_allclose(objectives, line.objective, rtol=1e-3)


@pytest.mark.slow
def test_parts_of_a_point_that_the_kernel_ignores_are_not_read():
    graphs = [{"edges": [(0, 1)], "node_labels": ["a", "ab"[i % 2]]} for i in range(8)]
    noted = [graph | {"notes": {0: "keys", "that": "cannot be sorted"}} for graph in graphs]
    fit = lambda X: rk.fit(rk.WeisfeilerLehman(1), X, np.arange(8) % 2, loss=squared, penalty=0.01)
    assert fit(noted).objective == fit(graphs).objective
