"""Derivatives of fits whose coefficients cancel beyond float32, against the same fits in NumPy."""

import pickle

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.linalg import solve_triangular

import jaxrkhs as rk
from tests.helpers import jit, rbf, squared

pytestmark = pytest.mark.slow

rng = np.random.default_rng(0)
ALL = rng.normal(size=(340, 2)).astype(np.float32)
TARGETS = (np.sin(2 * ALL[:, 0]) + 0.3 * rng.normal(size=340)).astype(np.float32)
X, y, NEW, HELD = ALL[:300], TARGETS[:300], ALL[300:], TARGETS[300:]
# Float32 can tell 40 of these centres apart. The solver stops after one inexact step, which is within tol.
CROWDED = np.float32(1.125), np.float32(1e-4), X[:60]


def reference(scale, lam, Z, X=X, y=y):
    """The ridge fit in the span of all of Z: its predictions, and its norm."""
    root = np.linalg.cholesky(rbf(Z / scale))
    features = lambda A: solve_triangular(root, rbf(Z / scale, A.astype(float) / scale), lower=True).T
    mean = features(X).mean(0)
    Phi = features(X) - mean
    w = np.linalg.solve(Phi.T @ Phi / len(y) + lam * np.eye(len(Z)), Phi.T @ y / len(y))
    return lambda A: (features(A) - mean) @ w + y.mean(), np.linalg.norm(w)


def held_out(scale, lam, Z):
    """The model is used several times, so that reverse mode must add up their parts."""
    sol = rk.fit(rk.RBF(scale), X, y, loss=squared, penalty=lam, intercept=True, centers=Z)
    values = jnp.append(sol(NEW[:20]), jax.vmap(sol.at)(NEW[20:]))
    return jnp.mean((values - HELD) ** 2) + 1e-3 * (2 * sol.function).norm(), sol


def expected(*at):
    predict, norm = reference(*at)
    return np.mean((predict(NEW) - HELD) ** 2) + 2e-3 * norm


def slope(direction, step):
    at = lambda sign: (np.float64(x) + sign * step * d for x, d in zip(CROWDED, direction, strict=True))
    return (expected(*at(1)) - expected(*at(-1))) / (2 * step)


gradient = jax.value_and_grad(held_out, (0, 1, 2), has_aux=True)


@pytest.fixture(scope="module")
def found():
    return gradient(*CROWDED)


@pytest.mark.parametrize("compiled", [False, True], ids=["plain", "jit"])
def test_the_gradient_on_crowded_centres_is_that_of_the_fit_on_them_all(found, compiled):
    (value, sol), (by_scale, by_lam, by_centres) = jit(gradient)(*CROWDED) if compiled else found
    assert sol.status == rk.Status.RESTRICTED and np.count_nonzero(sol.alpha) == 60
    assert value.dtype == by_centres.dtype == np.float32
    assert_allclose(value, expected(*map(np.float64, CROWDED)), rtol=1e-5)
    assert_allclose([by_scale, by_lam], [slope((1, 0, 0), 1e-3), slope((0, 1, 0), 1e-7)], rtol=2e-3)
    moves = np.random.default_rng(1).normal(size=(3, 60, 2))
    # The differences have this much rounding, for slopes of up to 0.09.
    assert_allclose(np.tensordot(moves, by_centres), [slope((0, 0, move), 3e-4) for move in moves], atol=1e-3)


def test_the_gradient_in_the_points_from_which_centres_are_drawn():
    rng = np.random.default_rng(0)
    points = rng.normal(size=(3000, 2)).astype(np.float32)
    targets = np.sin(2 * points[:, 0]) + 0.3 * rng.normal(size=3000)

    def total(points):
        sol = rk.fit(rk.RBF(1.0), points, targets, loss=squared, penalty=1e-6, intercept=True, centers=100)
        return sol(NEW).mean(), sol.function.centers

    found, centres = jax.grad(total, has_aux=True)(points)
    rows = np.unique(np.argmax((points[:, None] == np.asarray(centres)[None]).all(2), 0))
    move = rng.normal(size=points.shape) * np.isin(np.arange(3000), rows)[:, None]
    at = lambda own: reference(1.0, 1e-6, own[rows], own, targets)[0](NEW).mean()
    assert_allclose(np.sum(found * move), (at(points + 1e-5 * move) - at(points - 1e-5 * move)) / 2e-5, 2e-3)


def test_its_model_is_a_function_like_any_other(found):
    sol, (predict, norm) = found[0][1], reference(*map(np.float64, CROWDED))
    f, values, step = sol.function, predict(NEW) - float(sol.intercept), np.array([1e-4, 0])
    assert np.abs(sol.alpha).max() > 1e4 and sol(NEW).dtype == np.float32
    assert sol.kernel.lengthscale == CROWDED[0] and np.array_equal(f.centers, CROWDED[2])
    one, again = rk.Function(sol.kernel, NEW[:1], [1.0]), rk.Function(sol.kernel, f.centers, sol.alpha)
    for same in (f, 3 * f - f * 2, one + f - one, (f + again) / 2, sum([again, f]) - f):
        assert_allclose(same(NEW), values, atol=1e-4)
    assert_allclose(jax.jit(lambda sol: sol(NEW))(sol), predict(NEW), atol=1e-4)
    assert_allclose([f.norm(), rk.inner(one, f), rk.inner(f, one)], [norm, *values[[0, 0]]], rtol=1e-4)
    assert_allclose(f.gradient(NEW)[:, 0], (predict(NEW + step) - predict(NEW - step)) / 2e-4, atol=1e-3)
    with pytest.raises(ValueError, match="different spaces"):
        f + rk.Function(rk.RBF(1.0), NEW[:1], [1.0])


def test_its_model_is_stored_whole(found, tmp_path):
    sol = found[0][1]
    rk.save(tmp_path / "model.rk", sol)
    loaded, unpickled = rk.load(tmp_path / "model.rk"), pickle.loads(pickle.dumps(sol))
    assert jax.tree.structure(unpickled) == jax.tree.structure(sol)
    for copy in (loaded, unpickled):
        assert np.array_equal(copy.alpha, sol.alpha)
        assert_allclose(copy(NEW), sol(NEW), atol=1e-6)
    with pytest.raises(TypeError, match="not leaves"):
        eqx.tree_at(lambda sol: sol.alpha, sol, 2 * sol.alpha)


def test_an_exact_fit_at_a_tiny_penalty_keeps_float64_under_grad():
    lam, move = 2.0**-30, np.random.default_rng(1).normal(size=X.shape)

    def total(scale, X):
        sol = rk.fit(rk.RBF(scale), X, y, loss=squared, penalty=lam)
        return sol(NEW).sum(), sol

    def closed_form(scale, X):
        alpha = np.linalg.solve(rbf(X / scale) + len(X) * lam * np.eye(len(X)), y)
        return np.sum(rbf(NEW.astype(float) / scale, X / scale) @ alpha)

    (by_scale, by_points), sol = jax.grad(total, (0, 1), has_aux=True)(1.0, X)
    assert sol.converged and sol.alpha.shape == (300,)
    along = lambda a, b: (closed_form(1 + a, X + b) - closed_form(1 - a, X - b)) / 2e-5
    assert_allclose(
        [by_scale, np.sum(by_points * move)], [along(1e-5, 0 * move), along(0, 1e-5 * move)], 1e-3
    )
