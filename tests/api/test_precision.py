"""A fit is right under JAX's default precision, or says that it is not."""

import pickle
import warnings

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.optimize import minimize_scalar
from scipy.special import logsumexp
from sklearn.gaussian_process import GaussianProcessRegressor, kernels
from sklearn.linear_model import PoissonRegressor

import jaxrkhs as rk
from jaxrkhs.operators import design
from jaxrkhs.sklearn import KernelRegressor
from tests.api.observed import at_its_points
from tests.helpers import CASES, hinge, optimum, rbf, solve, squared

x = np.linspace(0, 6, 40)
X, y, kernel = np.column_stack([x, 0 * x]), np.sin(2 * x), rk.RBF(0.5)
absolute, logistic = CASES["absolute"].loss, CASES["logistic"].loss


def fit(targets=y, loss=squared, penalty=1e-3, **options):
    return rk.fit(kernel, X, targets, loss=loss, penalty=penalty, **options)


def with_outlier(value):
    return np.where(np.arange(40) == 7, value, y)


@pytest.fixture
def single(monkeypatch):
    """K starts in float32, as a large one does."""
    monkeypatch.setattr(design.Design, "is_small", False)


@pytest.mark.smoke
def test_results_are_float32_where_that_holds_them():
    sol = fit(intercept=True)
    floats = [leaf for leaf in jax.tree.leaves((sol, sol(X))) if leaf.dtype.kind == "f"]
    assert all(isinstance(leaf, jax.Array) and leaf.dtype == np.float32 for leaf in floats)
    assert jnp.zeros(1).dtype == np.float32


@pytest.mark.parametrize("loss", [absolute, rk.losses.Huber(0.1)])
@pytest.mark.parametrize("value", [999999999, -1e30])
def test_a_huge_outlier_counts_as_a_moderate_one(loss, value):
    expected = fit(with_outlier(np.sign(value) * 1e3), loss, intercept=True)(X)
    assert_allclose(fit(with_outlier(value), loss, intercept=True)(X), expected, atol=2e-3)
    assert_allclose(fit(with_outlier(value), loss, intercept=True, tol=1e-4)(X), expected, atol=0.05)


def test_a_huge_outlier_in_conformal_and_the_estimators():
    options, huge = {"loss": absolute, "penalty": 1e-3}, with_outlier(999999999)
    bars = [
        rk.conformal(kernel, X, own, intercept=True, folds=4, **options) for own in (with_outlier(1e3), huge)
    ]
    assert_allclose(bars[1].interval(X), bars[0].interval(X), atol=2e-3)
    assert np.ptp(KernelRegressor(kernel, **options).fit(X, huge).predict(X)) == pytest.approx(
        1.997, abs=2e-3
    )


def test_a_huge_outlier_with_a_large_kernel_matrix(single):
    expected = fit(with_outlier(1e3), absolute, intercept=True)
    assert_allclose(fit(with_outlier(1e9), absolute, intercept=True)(X), expected(X), atol=2e-3)


@pytest.mark.slow
def test_a_huge_outlier_in_a_loss_that_ties_outputs():
    options = {"loss": lambda y, f: jnp.linalg.norm(y - f), "outputs": 2}
    far, near = (fit(np.column_stack([with_outlier(value), y]), **options)(X) for value in (1e9, 1e4))
    assert_allclose(far, near, atol=2e-3)


@pytest.mark.slow
def test_a_huge_outlier_in_tune():
    options = {"loss": rk.losses.Huber(0.1), "penalty": 1e-2, "folds": 2}
    far, near = (rk.tune(kernel, X, with_outlier(value), **options)(X) for value in (1e9, 1e2))
    assert_allclose(far, near, atol=0.02)


@pytest.mark.parametrize("offset", [0, 100])
def test_the_gradient_of_a_linear_fit_at_a_small_penalty(offset):
    points, centred = np.column_stack([offset + x, 0 * x]), x - x.mean()
    line = lambda lam: rk.fit(rk.Linear(), points, y, loss=squared, penalty=lam, intercept=True).function
    value, slope = jax.value_and_grad(lambda lam: line(lam)([[1.0, 0.0]])[0])(1e-4)
    expected = np.mean(centred * y) / (np.mean(centred**2) + 1e-4) ** np.array([1, 2]) * [1, -1]
    assert_allclose([value, slope], expected, rtol=1e-3)


def test_a_huge_outlier_under_grad():
    """By the envelope theorem, the objective's slope in λ is ‖f‖²."""
    slope = jax.grad(lambda lam: fit(with_outlier(1e9), absolute, lam, intercept=True).objective)(1e-3)
    assert_allclose(slope, fit(with_outlier(1e3), absolute, intercept=True).norm ** 2, rtol=1e-3)


@pytest.mark.parametrize(
    "n", [250, pytest.param(2000, marks=pytest.mark.full), pytest.param(6000, marks=pytest.mark.full)]
)
def test_the_gap_holds_with_heavily_repeated_rows(n):
    rng = np.random.default_rng(0)
    points, targets, rows = rng.uniform(0, 6, (5, 2)), rng.normal(size=5), rng.integers(0, 5, n)
    sol = rk.fit(kernel, points[rows], targets[rows], loss=absolute, penalty=3e-5)
    K, share = rbf(points, None, 0.5), np.bincount(rows) / n
    alpha, own = np.bincount(rows, np.asarray(sol.alpha, float)), np.linalg.solve(K, targets)
    reached = np.abs(targets[rows] - np.asarray(sol(points[rows]), float)).mean() + 3e-5 * alpha @ K @ alpha
    assert np.all(6e-5 * np.abs(own) < share)  # So the optimum interpolates.
    assert sol.converged and reached - 3e-5 * own @ targets <= sol.gap


@pytest.mark.parametrize("seed", range(3))
def test_a_polynomial_on_points_that_nearly_coincide(seed):
    rng = np.random.default_rng(seed)
    points, labels = (7.5 + rng.uniform(-0.01, 0.01, (6, 2)))[rng.integers(0, 6, 40)], rng.choice([-1, 1], 40)
    sol = rk.fit(rk.Polynomial(3), points, labels, loss=logistic, penalty=0.67, intercept=True)
    base = np.column_stack([points, np.ones(40)])
    Phi = np.einsum("ia,ib,ic->iabc", base, base, base).reshape(40, -1)
    w, b = cp.Variable(27), cp.Variable()
    f = (Phi - Phi.mean(0)) @ w + b
    best = solve(cp.mean(cp.logistic(-cp.multiply(labels, f))) + 0.67 * cp.sum_squares(w))
    assert sol.converged and abs(sol.objective - best) <= sol.gap <= 1e-3 * best
    assert_allclose(sol(points), f.value, atol=2e-3)


@pytest.fixture(scope="module")
def noiseless():
    rng = np.random.default_rng(0)
    points, new = rng.random((25, 2)), rng.random((30, 2))
    targets = points[:, 0] * points[:, 1] + points[:, 0]
    peer = GaussianProcessRegressor(kernels.RBF(2.0), alpha=1e-10, optimizer=None).fit(points, targets)
    return (
        rk.posterior(rk.RBF(2.0), points, targets, loss=squared, penalty=4e-12, dispersion=2e-10),
        peer,
        new,
    )


def test_a_posterior_without_noise(noiseless):
    post, peer, new = noiseless
    mean, std = peer.predict(new, return_std=True)
    assert_allclose(post.solution(new) / std, mean / std, atol=1e-3, rtol=0)
    assert_allclose(post.std(new), std, rtol=1e-3)


def test_a_model_that_keeps_float64_is_stored_whole(noiseless, tmp_path):
    post, _, new = noiseless
    rk.save(tmp_path / "model.rk", post)
    for copy in (rk.load(tmp_path / "model.rk"), pickle.loads(pickle.dumps(post))):
        assert_array_equal(copy.solution(new), post.solution(new), strict=True)
        assert_array_equal(copy.std(new), post.std(new))


@pytest.mark.smoke
def test_a_model_that_keeps_float64_is_never_rounded(noiseless):
    sol, peer, new = noiseless[0].solution, *noiseless[1:]
    f, step = sol.function, 1e-3 * np.eye(2)[:1]
    assert sol.alpha.dtype == sol(new).dtype == np.float64
    assert_allclose(jax.jit(sol)(new), peer.predict(new), atol=1e-6)
    assert_allclose((3 * f - f)(new), 2 * peer.predict(new), atol=1e-7)
    assert_allclose([f.norm() ** 2, rk.inner(f, f)], peer.alpha_ @ peer.predict(peer.X_train_), rtol=1e-4)
    slope = (peer.predict(new[:3] + step) - peer.predict(new[:3] - step)) / 2e-3
    assert_allclose(f.gradient(new[:3])[:, 0], slope, atol=1e-5)
    assert_allclose(jax.vmap(jax.jit(jax.grad(sol.at)))(new[:3])[:, 0], slope, atol=1e-5)
    with pytest.raises(TypeError, match=r"keeps float64.*outside jit"):
        jax.jit(lambda sol: sol(new))(sol)
    with pytest.raises(TypeError, match="JAX has rounded its coefficients"):
        jax.device_put(sol)(new)


@pytest.mark.slow
def test_a_posterior_of_values_and_slopes_in_any_units():
    def std(unit):
        noise = np.array([0.1, 0.1 / unit])
        targets = np.column_stack([y, 2 * np.cos(2 * x) / unit])[::4]
        options = {
            "observe": lambda f, x: jnp.array([f(x), jax.grad(f)(x)]),
            "penalty": 0.05,
            "dispersion": 1,
        }
        loss = lambda y, f: jnp.sum(((y - f) / noise) ** 2) / 2
        return rk.posterior(rk.RBF(0.5 * unit), unit * x[::4], targets, loss=loss, **options).std(unit * x)

    for unit in (1e-3, 1e3):
        assert_allclose(std(unit), std(1.0), rtol=1e-3)


def test_cox_on_hazards_of_any_range():
    order = {"time": [1, 2, 3, 4], "event": [1, 1, 1, 1]}
    for first in (150, 1e4):
        assert rk.losses.Cox()(order, [first, 1, 0, 0.5]) == pytest.approx(0.41359, abs=1e-5)
    rng = np.random.default_rng(0)
    z = (z := rng.normal(size=40))[np.argsort(rng.exponential(np.exp(-z)))]
    z[0] = 9999
    J = lambda w: np.mean([logsumexp(w * z[i:]) - w * z[i] for i in range(40)]) + 1e-4 * w**2
    times = {"time": np.arange(40), "event": np.ones(40)}
    sol = rk.fit(rk.Linear(), z, times, loss=rk.losses.Cox(), penalty=1e-4)
    assert sol([1.0])[0] == pytest.approx(minimize_scalar(J, bounds=(0.01, 5)).x, abs=2e-3)


@pytest.mark.slow
def test_large_counts_under_a_constraint():
    rng, grid = np.random.default_rng(0), np.linspace(0, 6, 100)
    counts = rng.poisson(np.exp(1.1 * (t := np.sort(rng.uniform(0, 6, 400)))))
    options = {"loss": rk.losses.Poisson(), "penalty": 1e-3, "intercept": True}
    sol = rk.fit(kernel, t, counts, constraints=[at_its_points(rk.constraints.Increasing(grid))], **options)
    # Any f of the space is, to rounding, one on these centres.
    Z = np.linspace(-2, 8, 41)[:, None]
    T = np.linalg.inv(np.linalg.cholesky(rbf(Z, None, 0.5))).T
    w, b = cp.Variable(41), cp.Variable()
    f, slopes = rbf(t[:, None], Z, 0.5) @ T @ w + b, (Z.T - grid[:, None]) * rbf(grid[:, None], Z, 0.5) @ T
    problem = cp.Problem(
        cp.Minimize(cp.mean(cp.exp(f) - cp.multiply(counts, f)) + 1e-3 * cp.sum_squares(w)), [slopes @ w >= 0]
    )
    assert sol.converged and abs(sol.objective - problem.solve("CLARABEL")) <= sol.gap + 1e-5 < 1e-3


def test_a_linear_kernel_needs_no_gram_matrix(monkeypatch):
    monkeypatch.delattr(design, "exact_span")
    rng = np.random.default_rng(0)
    counts = rng.poisson(np.exp((points := rng.normal(size=(3000, 20))) @ rng.normal(size=20) / 5))
    sol = rk.fit(rk.Linear(), points, counts, loss=rk.losses.Poisson(), penalty=1e-9, intercept=True)
    peer = PoissonRegressor(alpha=2e-9, solver="newton-cholesky", tol=1e-12).fit(points, counts)
    assert_allclose(sol(points), np.log(peer.predict(points)), atol=1e-4)
    assert_allclose(np.asarray(sol.alpha, float) @ points, peer.coef_, atol=1e-4)


@pytest.mark.parametrize("centers", [None, 20])
@pytest.mark.parametrize("loss", ["squared", "absolute"])
def test_a_large_kernel_matrix_gets_float64_where_float32_would_miss_tol(loss, centers, single):
    noisy = y + 0.1 * np.cos(np.arange(40) ** 2)
    sol = fit(noisy, CASES[loss].loss, 1e-9, centers=centers and X[::2])
    # K's eigenvectors would round by more than the gap. A Gaussian is the convolution of two narrower ones.
    Phi = np.exp(-4 * (x[:, None] - np.arange(-3, 9, 0.1)) ** 2) * (0.1 * (8 / np.pi) ** 0.5) ** 0.5
    Phi = Phi @ np.linalg.svd(Phi[::2] if centers else Phi, full_matrices=False)[2].T
    w = cp.Variable(Phi.shape[1])
    best = solve(cp.mean(CASES[loss].convex(noisy, 1e3 * Phi @ w)) + 1e-3 * cp.sum_squares(w))
    assert sol.converged and sol.objective - best <= sol.gap <= 1e-3 * best


def test_a_table_that_is_semidefinite_only_in_float32():
    K = rbf(X, None, 2.0).astype(np.float32)
    sol = rk.fit(rk.Precomputed(K), np.arange(40), np.sign(y + 0.01), loss=hinge, penalty=1e-2)
    best = optimum(rbf(X, None, 2.0), lambda f: CASES["hinge"].convex(np.sign(y + 0.01), f), 1e-2)
    assert sol.converged and abs(sol.objective - best) <= sol.gap


@pytest.mark.smoke
def test_code_that_insists_on_float32():
    zero, scale = np.float32(0), jnp.array([0.3, 0.4])
    own = lambda x, z: jnp.exp(-jax.nn.softplus(scale[0]) * jnp.sum((x - z).astype(jnp.float32) ** 2))
    loss = lambda y, f: jax.lax.max(y - f, zero) + jax.lax.max(f - y, zero)
    sol = rk.fit(own, X, single := y.astype(np.float32), loss=loss, penalty=1e-7)
    expected = rk.fit(rk.RBF((2 * np.logaddexp(0, 0.3)) ** -0.5), X, single, loss=absolute, penalty=1e-7)
    assert sol.converged and sol.objective == pytest.approx(float(expected.objective), rel=2e-3)


def test_points_with_more_digits_than_float32():
    own = lambda x, z: jnp.exp(-2 * jnp.sum((x - z) ** 2))
    sol = rk.fit(own, 1.7e9 + X, y, loss=squared, penalty=1e-3)
    assert_allclose(sol(1.7e9 + X), fit()(X), atol=1e-4)


@pytest.mark.parametrize("steps", [8, pytest.param(30, marks=pytest.mark.full)])
def test_bayesian_optimisation_needs_no_advice_on_precision(steps):
    def branin(points):
        a, b = points.T
        return (
            (b - 5.1 / 4 / np.pi**2 * a**2 + 5 / np.pi * a - 6) ** 2
            + 10 * (1 - 1 / 8 / np.pi) * np.cos(a)
            + 10
        )

    rng, options = np.random.default_rng(0), {"loss": squared, "intercept": True}
    points, own, lam = rng.uniform([-5, 0], [10, 15], (35 - steps, 2)), rk.RBF([3.0, 3.0]), 1e-4
    for _ in range(steps):
        sol = rk.tune(own, points, branin(points), penalty=lam, criterion="evidence", **options)
        post = rk.posterior(own := sol.kernel, points, branin(points), penalty=(lam := sol.lam), **options)
        trials = rng.uniform([-5, 0], [10, 15], (1024, 2))
        points = np.vstack(
            [points, trials[np.argmin(post.solution(trials) - 2 * np.asarray(post.std(trials)))]]
        )
    assert branin(points).min() < 0.45


@pytest.mark.slow
@pytest.mark.parametrize("n", [256, pytest.param(2000, marks=pytest.mark.full)])
@pytest.mark.parametrize("solver", [optax.adam(0.05), optax.lbfgs()], ids=["adam", "lbfgs"])
@pytest.mark.parametrize("loss", [absolute, squared], ids=["absolute", "squared"])
def test_optax_needs_few_steps(loss, solver, n):
    rng = np.random.default_rng(0)
    targets = np.sin(2 * (points := rng.normal(size=(n, 4)))[:, 0]) + 0.2 * rng.normal(size=n)
    options = {"loss": loss, "penalty": 1e-4 * 2000 / n, "intercept": True}
    assert rk.fit(rk.RBF(), points, targets, solver=solver, max_steps=300, **options).converged


SEPARATED = {
    "by a slope": (np.sign(x - 3.01), logistic, {"basis": lambda x: x[0]}),
    "in one group": (np.where(x > 5, 1, np.sign(y + 0.01)), logistic, {"basis": lambda x: 1.0 * (x[0] > 5)}),
    "no counts": (np.round(3 + 2 * y) * (x < 5), rk.losses.Poisson(), {"basis": lambda x: 1.0 * (x[0] > 5)}),
    "one class": (np.ones(40), logistic, {}),
    "a class with no rows": (np.arange(40) % 2, rk.losses.Softmax(), {"outputs": 3}),
}


@pytest.mark.parametrize("name", SEPARATED)
def test_a_minimum_that_the_basis_never_attains(name):
    targets, loss, options = SEPARATED[name]
    with pytest.warns(rk.ConvergenceWarning, match="not attained.*No penalty holds"):
        assert fit(targets, loss, intercept=True, **options).status == rk.Status.NOT_ATTAINED


def test_a_minimum_that_lies_far_along_the_basis_is_attained():
    options, labels = {"basis": lambda x: x[0], "intercept": True}, np.sign(x - 3.01)
    assert fit(labels, CASES["squared_hinge"].loss, **options).converged
    assert fit(
        np.where(np.isin(np.arange(40), [19, 20]), -labels, labels), logistic, 1.0, **options
    ).converged


@pytest.mark.smoke
def test_a_traced_fit_that_falls_short_warns_when_it_runs():
    def run(fn, *args):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            status = np.asarray(fn(*args))
            jax.effects_barrier()
        return status.tolist(), [str(each.message)[:26] for each in caught]

    status = lambda warn: lambda y: fit(y, absolute, max_steps=1, warn=warn).status
    short, both = "The fit reached max_steps ", np.stack([y, 0 * y])
    assert run(jax.jit(status(True)), y) == (rk.Status.MAX_STEPS, [short])
    assert run(jax.vmap(status(True)), both) == ([rk.Status.MAX_STEPS, rk.Status.CONVERGED], [short])
    assert "callback" not in str(jax.make_jaxpr(status(False))(y))


@pytest.mark.slow
@pytest.mark.parametrize("loss", [rk.losses.Softmax(), lambda y, f: jax.nn.logsumexp(f) - f[y]])
def test_traced_labels_beyond_the_outputs_are_invalid(loss):
    status = jax.jit(lambda labels: fit(labels, loss, outputs=3, warn=False).status)
    assert [status(np.arange(40) % 3 + first) for first in (0, 1)] == [rk.Status.CONVERGED, rk.Status.INVALID]


@pytest.mark.slow
@pytest.mark.parametrize("route", ["observed", "differentiated"])
def test_the_gap_covers_rounding_that_is_estimated_and_not_measured(route):
    own = np.random.default_rng(0).normal(size=(1500, 5)).astype(np.float32)
    X, y, lam = own[:, :4], np.sin(2 * own[:, 0]) + 0.3 * own[:, 4], 2.0**-17
    fit = lambda lam, **options: rk.fit(rk.RBF(1.0), X, y, loss=absolute, penalty=lam, **options)
    if route == "observed":
        sol = fit(lam, observe=lambda f, x: f(x))
    else:
        sol = jax.jit(lambda lam: jax.jvp(fit, (lam,), (lam,))[0])(lam)
    with jax.enable_x64():
        least = float(fit(lam, tol=1e-10).objective)
    alpha, K = np.asarray(sol.alpha, float).ravel(), rbf(X.astype(float))
    assert np.abs(y - np.asarray(sol(X), float)).mean() + lam * alpha @ K @ alpha - least <= sol.gap


@pytest.mark.slow
def test_a_loss_may_call_a_model_that_keeps_float64(noiseless):
    first, points = noiseless[0].solution, noiseless[2]
    targets = points.sum(1)
    rest = lambda row, f: (row["y"] - first.at(row["x"]) - f) ** 2
    found = rk.fit(rk.RBF(1.0), points, {"x": points, "y": targets}, loss=rest, penalty=1e-3)
    K = rbf(points)
    alpha = np.linalg.solve(K + len(K) * 1e-3 * np.eye(len(K)), targets - first(points))
    assert_allclose(found(points), K @ alpha, atol=1e-4)
