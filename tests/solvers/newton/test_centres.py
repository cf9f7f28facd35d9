"""Fits restricted to the span of some centres, against cvxpy on explicit features in float64."""

from functools import partial

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import brentq

import jaxrkhs as rk
from tests.helpers import CASES, N, features, hinge, jit, optimum, pinball, rbf, sample, solve, squared

X, y, weights = sample()
Z = X[:12] + np.float32(0.25)


def restricted(X=X, Z=Z, lengthscale=1.0):
    across = rbf(X, Z, lengthscale)
    return across @ np.linalg.solve(rbf(Z, Z, lengthscale), across.T)


def true_objective(sol, loss, y, Q, share=1 / N, X=X):
    c, Z = np.asarray(sol.alpha, float), sol.function.centers
    z = rbf(X, Z) @ c + np.asarray(sol.intercept)
    return np.sum(share * loss(cp.Constant(z)).value) + Q(np.sqrt(np.sum(c * (rbf(Z) @ c))))


@pytest.mark.parametrize(
    "name", ["squared", pytest.param("pinball", marks=pytest.mark.quick), "logistic", "hinge"]
)
@pytest.mark.parametrize("intercept", [False, True])
def test_the_optimum_within_the_span(name, intercept, precision):
    case = CASES[name]
    y = sample(case.targets)[1]
    sol = rk.fit(
        rk.RBF(), X, y, loss=case.loss, penalty=1e-3, weights=weights, intercept=intercept, centers=Z
    )
    best = optimum(restricted(), lambda f: case.convex(y, f), 1e-3, weights, intercept)
    value = true_objective(
        sol, lambda f: case.convex(y, f), y, lambda r: 1e-3 * r**2, weights / weights.sum()
    )
    assert sol.converged and sol.alpha.shape == (12,)
    assert sol.status == rk.Status.RESTRICTED and "span of the centres" in sol.status.message
    assert abs(sol.objective - value) <= sol.gap + 1e-12
    assert -1e-9 <= value - best <= sol.gap + 1e-10
    assert sol.gap <= (1e-7 if sol.gap.dtype == np.float64 else 1e-4) * best


def test_repeated_centres_are_harmless():
    twice = np.concatenate([Z[:6], Z[:6]])
    sol = rk.fit(rk.RBF(), X, y, loss=pinball, penalty=1e-3, centers=twice)
    best = optimum(restricted(Z=Z[:6]), lambda f: CASES["pinball"].convex(y, f), 1e-3)
    assert sol.converged
    assert -1e-6 <= sol.objective - best <= sol.gap


def test_the_gap_is_for_the_centres_that_the_precision_resolves():
    # Each close pair of centres spans a value and a slope.
    close = np.concatenate([Z[:6], Z[:6] + np.float32(1e-4)])
    sol = rk.fit(rk.RBF(), X, y, loss=squared, penalty=1e-3, centers=close)
    Phi = np.linalg.solve(np.linalg.cholesky(rbf(close)), rbf(close, X))
    assert abs(sol.objective - optimum(Phi.T @ Phi, lambda f: cp.square(y - f), 1e-3)) <= sol.gap < 1e-4

    pairs = np.concatenate([Z[:6], Z[:6].astype(float) + 1e-10])
    with pytest.warns(rk.PrecisionWarning, match="6 of the centers"):
        sol = rk.fit(rk.RBF(), X, y, loss=squared, penalty=1e-3, centers=pairs)
    best = optimum(restricted(Z=pairs[np.asarray(sol.alpha) != 0]), lambda f: cp.square(y - f), 1e-3)
    assert abs(sol.objective - best) <= sol.gap < 1e-4

    for scale in (0.03, 0.3, 1):  # Drawn centres are replaced, so the gap holds for all that are returned.
        sol = rk.fit(rk.RBF(1 / scale), X, y, loss=squared, penalty=1e-2, centers=12)
        K = restricted(Z=np.unique(sol.function.centers, axis=0), lengthscale=1 / scale)
        assert abs(sol.objective - optimum(K, lambda f: cp.square(y - f), 1e-2)) <= sol.gap


def test_centres_in_another_order_of_columns_or_another_precision():
    k, table = rk.RBF(np.array([1.0, 3.0])), pd.DataFrame(X.astype(float) + 100, columns=["a", "b"])
    fit = lambda X, Z: rk.fit(k, X, y, loss=squared, penalty=1e-3, centers=Z)
    assert_allclose(
        fit(table, table[["b", "a"]][:12].astype("f"))(table.values), fit(X, X[:12])(X), atol=2e-3
    )
    with pytest.raises(TypeError, match="key that draws them cannot be traced"):
        jax.vmap(lambda key: rk.fit(k, X, y, loss=squared, penalty=1e-3, centers=12, key=key))(np.arange(2))


def test_a_number_takes_distinct_rows_that_have_weight():
    fit = lambda **options: rk.fit(rk.RBF(), X, y, loss=squared, penalty=1e-3, centers=12, **options)
    centres = np.asarray(fit(weights=weights).function.centers)
    rows = [np.flatnonzero((x == X).all(1)).item() for x in centres]
    assert len(set(rows)) == 12 and weights[rows].all()
    assert np.array_equal(centres, fit(weights=weights).function.centers)
    assert not np.array_equal(centres, fit(weights=weights, key=1).function.centers)


def test_a_warm_start_and_the_objective_take_weights_on_the_centres():
    options = {"loss": pinball, "penalty": 1e-3, "centers": Z}
    sol = rk.fit(rk.RBF(), X, y, intercept=True, **options)
    assert_allclose(
        rk.objective(rk.RBF(), X, y, sol.alpha, intercept=sol.intercept, **options), sol.objective, 1e-5
    )
    again = rk.fit(rk.RBF(), X, y, intercept=True, init=sol, **options)
    assert_allclose(again.history.objective[0], sol.objective, rtol=1e-4)
    assert again.converged


def test_a_memmap_gives_the_fit_of_the_array(tmp_path):
    stamps = X.astype(float) + 1.7e9  # float32 cannot hold these.
    np.save(tmp_path / "X.npy", stamps)
    on_disk = np.load(tmp_path / "X.npy", mmap_mode="r")
    options = {"loss": pinball, "penalty": 1e-3, "centers": Z.astype(float) + 1.7e9, "memory": 13_000}
    sol = rk.fit(rk.RBF(), on_disk, y, **options)
    best = optimum(restricted(), lambda f: CASES["pinball"].convex(y, f), 1e-3)
    assert abs(sol.objective - best) <= sol.gap + 1e-6
    assert_allclose(sol(on_disk), rbf(X, Z) @ sol.alpha + sol.intercept, atol=1e-4)
    with pytest.raises(TypeError, match="memmap"):
        jax.grad(lambda k: rk.fit(k, on_disk, y, **options).objective)(rk.RBF())
    stamps[17, 1] = np.nan
    np.save(tmp_path / "bad.npy", stamps)
    with pytest.raises(ValueError, match="X has nan in row 17"):
        rk.fit(rk.RBF(), np.load(tmp_path / "bad.npy", mmap_mode="r"), y, **options)


def test_pivoted_centres_find_a_small_cluster_and_skip_repeats():
    rng = np.random.default_rng(0)
    points = np.concatenate([np.repeat(rng.normal(size=(5, 2)), 200, 0), [[30.0, 30.0]]])
    chosen = rk.choose_centers(rk.RBF(), pd.DataFrame(points, columns=["a", "b"]), 20)
    assert list(chosen.columns) == ["a", "b"]
    assert np.array_equal(np.unique(chosen, axis=0), np.unique(points, axis=0)) and len(chosen) == 6


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"centers": 0}, ValueError, "centers is 0"),
        ({"centers": 2.5}, ValueError, "centers is 2.5"),
        ({"centers": True}, ValueError, "centers is True"),
        ({"centers": np.zeros((4, 3))}, ValueError, r"X has shape \(48, 2\), but centers has shape \(4, 3\)"),
        ({"centers": [[0, np.nan]]}, ValueError, "centers has nan"),
        ({"centers": Z, "init": np.zeros(N)}, ValueError, r"init has shape \(48,\), but 12 points"),
        ({"centers": Z, "memory": 100}, rk.TooLargeError, "48 rows and 12 centres"),
        ({"mesh": 4}, TypeError, "mesh is 4"),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        rk.fit(rk.RBF(), X, y, loss=squared, penalty=1e-3, **options)


def test_a_kernel_that_is_not_definite_on_the_centres():
    with pytest.raises(ValueError, match=r"not positive semidefinite.*centers"):
        rk.fit(lambda x, z: 1 - jnp.sum((x - z) ** 2), X, y, loss=squared, penalty=1e-3, centers=Z)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["squared", "pinball"])
@pytest.mark.parametrize(
    ("Q", "convex"),
    [
        (rk.penalties.Norm(0.02), lambda r: (0.02 * r, [])),
        (rk.penalties.Ball(1.0), lambda r: (0, [r <= 1])),
        (lambda r: 1e-3 * r**3, lambda r: (1e-3 * r**3, [])),
        (rk.penalties.Norm(10.0), lambda r: (10 * r, [])),
        (0.0, lambda r: (0, [])),
    ],
)
def test_any_penalty(name, Q, convex, precision):
    case, Phi = CASES[name], features(restricted())
    beta = cp.Variable(Phi.shape[1])
    cost, constraints = convex(cp.norm(beta))
    best = solve(cp.mean(case.convex(y, Phi @ beta)) + cost, constraints)
    sol = rk.fit(rk.RBF(), X, y, loss=case.loss, penalty=Q, centers=Z)
    assert sol.converged
    assert -1e-6 <= sol.objective - best <= sol.gap + 1e-9


@pytest.mark.slow
@pytest.mark.parametrize("listed", [False, True])
def test_several_outputs(listed, precision):
    labels, Phi = np.digitize(y, [0, 0.8]), features(restricted())
    B = cp.Variable((Phi.shape[1], 3))
    F = Phi @ B
    losses = cp.log_sum_exp(F, axis=1) - cp.sum(cp.multiply(np.eye(3)[labels], F), axis=1)
    kernel = [rk.RBF()] * 3 if listed else rk.RBF()
    sol = rk.fit(kernel, X, labels, loss=rk.losses.Softmax(), penalty=1e-3, outputs=3, centers=Z)
    assert sol.converged and sol.alpha.shape == (12, 3)
    assert -1e-6 <= sol.objective - solve(cp.mean(losses) + 1e-3 * cp.sum_squares(B)) <= sol.gap + 1e-9
    assert_allclose(sol(X), Phi @ B.value, atol=0.01)
    bands = rk.fit(kernel, X, y, loss=rk.losses.Pinball([0.1, 0.5, 0.9]), penalty=1e-3, outputs=3, centers=Z)
    assert_allclose(
        bands(X)[:, 2], rk.fit(rk.RBF(), X, y, loss=pinball, penalty=1e-3, centers=Z)(X), atol=0.01
    )


@pytest.mark.slow
def test_optax_paths_and_losses_that_are_not_convex():
    options = {"centers": Z, "intercept": True}
    path = rk.path(rk.RBF(), X, y, loss=pinball, penalties=[1e-1, 1e-2, 1e-3], **options)
    by_adam = rk.fit(rk.RBF(), X, y, loss=pinball, penalty=1e-3, solver=optax.adam(0.05), **options)
    for sol in (*path, by_adam):
        best = optimum(restricted(), lambda f: CASES["pinball"].convex(y, f), float(sol.lam), intercept=True)
        assert sol.converged and -1e-6 <= sol.objective - best <= sol.gap

    cauchy = lambda y, f: jnp.log1p((y - f) ** 2)
    robust = rk.fit(rk.RBF(), X, y, loss=cauchy, penalty=1e-3, **options)
    J = lambda c: rk.objective(
        rk.RBF(), X, y, c, loss=cauchy, penalty=1e-3, centers=Z, intercept=robust.intercept
    )
    assert robust.status == rk.Status.STATIONARY
    assert np.linalg.norm(jax.grad(J)(robust.alpha)) < 1e-3 * np.linalg.norm(jax.grad(J)(0 * robust.alpha))

    signs = np.sign(y)
    with pytest.warns(rk.ConvergenceWarning, match="heuristic"):
        errors = rk.fit(rk.RBF(), X, signs, loss=rk.losses.ZeroOne(), penalty=1e-4, **options)
    margin = rk.fit(rk.RBF(), X, signs, loss=hinge, penalty=1e-4, **options)
    assert np.sum(errors(X) * signs <= 0) <= np.sum(margin(X) * signs <= 0)


QUERIES = np.eye(2) / 3


def score(loss, Q, lengthscale, X, Z, y, weight):
    sol = rk.fit(rk.RBF(lengthscale), X, y, loss=loss, penalty=Q(weight), centers=Z, intercept=True)
    return jnp.sum(jnp.sin(sol(QUERIES))) + sol.objective + sol.norm


def assert_gradients(fn, reference, weight, rtol):
    rng, point = np.random.default_rng(1), [np.asarray(v, float) for v in (1.0, X, Z, y, weight)]
    gradients = jax.grad(fn, range(5))(*point)
    for i, gradient in enumerate(gradients):
        step = 1e-5 * np.abs(point[i]).max() * rng.normal(size=point[i].shape)
        above, below = (reference(*point[:i], point[i] + s, *point[i + 1 :]) for s in (step, -step))
        assert_allclose(np.sum(gradient * step), (above - below) / 2, rtol=rtol)
    return point, gradients


@pytest.mark.slow
@pytest.mark.parametrize("loss", [pytest.param(squared, marks=pytest.mark.full), pinball])
def test_gradients_match_central_differences(loss, float64):
    fn = partial(score, loss, lambda lam: lam)
    point, gradients = assert_gradients(fn, fn, 1e-3, 1e-4)
    if loss is pinball:
        assert_allclose(jit(jax.grad(fn))(*point), gradients[0], rtol=1e-4)


@pytest.mark.slow
def test_gradients_under_a_norm_penalty_match_differences_of_the_closed_form(float64):
    """The search fixes λ to four digits or so, which differences of the fit itself would measure."""

    def exact(lengthscale, X, Z, y, c):
        root = np.linalg.cholesky(rbf(Z, Z, lengthscale))
        Phi, at = (np.linalg.solve(root, rbf(Z, points, lengthscale)).T for points in (X, QUERIES))
        A = Phi - Phi.mean(0)
        ridge = lambda lam: np.linalg.solve(A.T @ A / N + lam * np.eye(len(Z)), A.T @ y / N)
        beta = ridge(brentq(lambda lam: 2 * lam * np.linalg.norm(ridge(lam)) - c, 1e-9, 1, xtol=1e-16))
        b, norm = np.mean(y - Phi @ beta), np.linalg.norm(beta)
        return np.sum(np.sin(at @ beta + b)) + np.mean((y - Phi @ beta - b) ** 2) + c * norm + norm

    assert_gradients(partial(score, squared, rk.penalties.Norm), exact, 1e-2, 3e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("name", "memory"), [("logistic", None), ("pinball", 1.3e6)])
def test_the_gap_holds_with_a_sampled_hessian_and_nearly_dependent_centres(name, memory):
    case = CASES[name]
    X, y, _ = sample(case.targets, n=2200)
    sol = rk.fit(rk.RBF(), X, y, loss=case.loss, penalty=1e-5, centers=60, intercept=True, memory=memory)
    Z = sol.function.centers
    across, inner = rbf(X, Z), rbf(Z)
    values, vectors = (a[..., -np.linalg.matrix_rank(inner) :] for a in np.linalg.eigh(inner))
    assert values[0] < np.finfo(np.float32).eps * values[-1]
    beta, loss = cp.Variable(len(values)), lambda f: cp.mean(case.convex(y, f))
    best = solve(
        loss(across @ vectors / np.sqrt(values) @ beta + cp.Variable()) + 1e-5 * cp.sum_squares(beta)
    )
    value = true_objective(sol, lambda f: case.convex(y, f), y, lambda r: 1e-5 * r**2, 1 / len(X), X)
    assert sol.converged and value - best <= sol.gap
    assert abs(value - sol.objective) <= 1e-4 * value


@pytest.mark.slow
@pytest.mark.parametrize(
    ("n", "m", "name", "memory"),
    [(N, len(Z), "pinball", None)]
    + [
        pytest.param(20_000, 300, name, memory, marks=pytest.mark.full)
        for name in ("logistic", "pinball")
        for memory in (None, 2e7)
    ],
)
def test_the_gap_holds_against_float64_on_the_same_centres(n, m, name, memory):
    case = CASES[name]
    X, y, _ = sample(case.targets, n=n)
    fit = lambda Z: rk.fit(
        rk.RBF(), X, y, loss=case.loss, penalty=1e-5, centers=Z, intercept=True, memory=memory
    )
    sol = fit(m)
    jax.config.update("jax_enable_x64", True)
    try:
        exact = fit(np.asarray(sol.function.centers))
    finally:
        jax.config.update("jax_enable_x64", False)
    value = true_objective(sol, lambda f: case.convex(y, f), y, lambda r: 1e-5 * r**2, 1 / len(X), X)
    assert sol.converged and exact.converged
    assert value - float(exact.objective) <= sol.gap
    assert abs(value - sol.objective) <= 1e-4 * value
