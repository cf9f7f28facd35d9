"""Users' kernels on matrices that are large enough for the fast paths, against NumPy in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk

N, D, SEEN = 512, 24, 12
WEIGHTS = np.linspace(0.5, 2, D)

KERNELS = {
    "exponential": lambda xp, x, z, s: xp.exp(-xp.linalg.norm((x - z) / (4 * s * WEIGHTS))),
    "expanded": lambda xp, x, z, s: xp.exp(-(x @ x + z @ z - 2 * x @ z) / (s * D)),
    "polynomial": lambda xp, x, z, s: (s * x @ z / D + 1) ** 2,
    "both signs": lambda xp, x, z, s: xp.tanh(xp.mean((WEIGHTS - s) * (x - z) ** 2)),
    "times x": lambda xp, x, z, s: x[0] * xp.exp(-xp.mean((x - z) ** 2) / s),
    "x - 2z": lambda xp, x, z, s: xp.prod(1 / (1 + (x - 2 * z) ** 2 / (s * D))),
}


@pytest.fixture(autouse=True)
def _expand_small_matrices(monkeypatch):
    monkeypatch.setattr("jaxrkhs.operators.grid._USERS_WORK", 0)


def points(spread=1.0):
    """Some pairs coincide, and some are close."""
    X, Z = (spread * np.random.default_rng(0).normal(size=(2, N, D))).astype(np.float32)
    Z[:3], Z[3:6] = X[:3], X[3:6] + np.float32(0.01)
    return X, Z


def corner(fn, s, X, Z):
    return np.array([[fn(np, x, z, s) for z in Z[:SEEN].astype(float)] for x in X[:SEEN].astype(float)])


def kernel(fn):
    return rk.kernel(lambda x, z, s: fn(jnp, x, z, s), s=1.5)


@pytest.mark.parametrize("name", KERNELS)
def test_values_and_gradients(name):
    fn, (X, Z), rng = KERNELS[name], points(), np.random.default_rng(1)
    W, dX, dZ = rng.normal(size=(SEEN, SEEN)), *rng.normal(size=(2, N, D))

    def total(*args):
        K = rk.gram(*args)[:SEEN, :SEEN]
        return jnp.sum(W * K), K

    (dk, *slopes), K = jax.jit(jax.grad(total, (0, 1, 2), has_aux=True))(kernel(fn), X, Z)
    assert_allclose(K, corner(fn, 1.5, X, Z), rtol=2e-6, atol=2e-6)
    # At a cusp a central difference is 0, as is the built-in kernels' slope.
    difference = lambda moved: np.sum(W * (moved(1e-6) - moved(-1e-6))) / 2e-6
    assert_allclose(dk.s, difference(lambda t: corner(fn, 1.5 + t, X, Z)), rtol=1e-4)
    along = difference(lambda t: corner(fn, 1.5, X + t * dX, Z + t * dZ))
    assert_allclose(np.vdot(slopes[0], dX) + np.vdot(slopes[1], dZ), along, rtol=1e-4)


def test_close_points_far_from_the_centre_keep_their_digits():
    X, Z = points(spread=1000.0)
    expected = corner(lambda xp, x, z, s: np.exp(-np.mean((x - z) ** 2) / s), 1.5, X, Z)
    assert_allclose(rk.gram(kernel(KERNELS["expanded"]), X, Z)[:SEEN, :SEEN], expected, atol=1e-6)


@pytest.mark.parametrize("name", ["expanded", "times x"])
def test_a_product_takes_one_triangle_only_if_that_is_right(name):
    rng = np.random.default_rng(2)
    X, v = rng.normal(size=(3600, 3)).astype(np.float32), rng.normal(size=3600).astype(np.float32)
    r2 = ((X[:SEEN, None].astype(float) - X) ** 2).sum(-1)
    K = np.exp(-r2 / (1.5 * D)) if name == "expanded" else X[:SEEN, :1] * np.exp(-r2 / 4.5)
    assert_allclose(rk.gram_matvec(kernel(KERNELS[name]), X, None, v)[:SEEN], K @ v, atol=1e-4)


def test_a_squared_norm_has_second_derivatives_at_zero():
    k = rk.kernel(lambda x, z: jnp.exp(-((jnp.linalg.norm(x - z) / 2) ** 2)))
    mixed = jax.jit(jax.jacfwd(jax.grad(k, 0), 1))(jnp.ones(3), jnp.ones(3))
    assert_allclose(mixed, np.eye(3) / 2, atol=1e-6)


def test_a_custom_derivative_is_kept():
    same = jax.custom_jvp(lambda u: u)
    same.defjvp(lambda primals, tangents: (primals[0], 3 * tangents[0]))
    X, Z = points()
    slope = jax.jit(jax.grad(lambda X: rk.gram(lambda x, z: jnp.sum(same(x - z) ** 2), X, Z).mean(1).sum()))
    assert_allclose(slope(X), 6 * (X - Z.mean(0)), atol=1e-4)


def test_a_closure_is_read_afresh():
    (X, Z), scales = points(), WEIGHTS.copy()
    fn = lambda xp, x, z, s: xp.exp(-xp.mean(((x - z) / scales) ** 2) / s)
    k = kernel(fn)
    for _ in range(2):
        assert_allclose(rk.gram(k, X, Z)[:SEEN, :SEEN], corner(fn, 1.5, X, Z), atol=1e-6)
        scales[::2] *= 3
