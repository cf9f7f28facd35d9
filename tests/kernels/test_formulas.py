"""Every kernel, on every route, against scikit-learn or a NumPy formula."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from sklearn.gaussian_process import kernels as gp
from sklearn.metrics import pairwise

import jaxrkhs as rk
from tests.helpers import jit, rbf


def normalised(K, X, Z):
    return K(X, Z) / np.sqrt(np.outer(np.diag(K(X, X)), np.diag(K(Z, Z))))


def periodic(X, Z):
    return np.exp(-2 * (np.sin(np.pi * (X[:, None] - Z) / 0.75) ** 2 / scales(X.shape[1]) ** 2).sum(-1))


def scales(d):
    return 1 + np.arange(d) / 4


KERNELS = {
    "linear": (lambda d: rk.Linear(), lambda X, Z: X @ Z.T),
    "polynomial": (lambda d: rk.Polynomial(3, 0.5), lambda X, Z: pairwise.polynomial_kernel(X, Z, 3, 1, 0.5)),
    "rbf": (lambda d: rk.RBF(scales(d)), lambda X, Z: gp.RBF(scales(X.shape[1]))(X, Z)),
    "matern12": (lambda d: rk.Matern(1.5, 0.5), gp.Matern(1.5, nu=0.5)),
    "matern32": (lambda d: rk.Matern(1.5), gp.Matern(1.5, nu=1.5)),
    "matern52": (lambda d: rk.Matern(1.5, 2.5), gp.Matern(1.5, nu=2.5)),
    "laplacian": (lambda d: rk.Laplacian(4.0), lambda X, Z: pairwise.laplacian_kernel(X, Z, 0.25)),
    "quadratic": (lambda d: rk.RationalQuadratic(1.5, 0.75), gp.RationalQuadratic(1.5, 0.75)),
    "periodic": (lambda d: rk.Periodic(scales(d), 0.75), periodic),
    "brownian": (lambda d: rk.Brownian(), lambda X, Z: np.minimum(X[:, None], Z).prod(-1)),
    "constant": (lambda d: rk.Constant(2.5), gp.ConstantKernel(2.5)),
    "user": (
        lambda d: rk.kernel(lambda x, z, c: jnp.exp(c * x @ z), positive=["c"], c=0.25),
        lambda X, Z: np.exp(0.25 * X @ Z.T),
    ),
    "algebra": (
        lambda d: (2 * rk.RBF(2.0) + rk.Linear() * rk.Matern(1.5).on([0, 1]) + 0.5) ** 2,
        lambda X, Z: (2 * rbf(X, Z, 2) + X @ Z.T * gp.Matern(1.5)(X[:, :2], Z[:, :2]) + 0.5) ** 2,
    ),
    "after": (lambda d: rk.RBF().after(jnp.sin), lambda X, Z: rbf(np.sin(X), np.sin(Z))),
    "normalized": (
        lambda d: rk.Polynomial(2).normalized(),
        lambda X, Z: normalised(lambda A, B: (A @ B.T + 1) ** 2, X, Z),
    ),
}
each_kernel = pytest.mark.parametrize("name", KERNELS)


def points(d):
    rng = np.random.default_rng(d)
    return (rng.uniform(0.1, 1.5, (n, d)).astype(np.float32) for n in (13, 7))


@each_kernel
@pytest.mark.parametrize("d", [2, pytest.param(11, marks=pytest.mark.quick)])
def test_every_route_gives_the_formula(name, d, dtype):
    k, reference = KERNELS[name][0](d), KERNELS[name][1]
    X, Z = points(d)
    own, cross = reference(X.astype(float), X.astype(float)), reference(X.astype(float), Z.astype(float))
    close = lambda a, b: assert_allclose(a, b, rtol=0, atol=30 * np.finfo(dtype).eps * np.abs(b).max())
    assert rk.gram(k, X).dtype == dtype
    close(rk.gram(k, X), own)
    close(rk.gram(k, X, Z), cross)
    close(rk.gram_diag(k, X), np.diag(own))
    close(rk.gram_matvec(k, X, Z, Z[:, :2]), cross @ Z[:, :2])
    assert_allclose(k(X[1], Z[2]), cross[1, 2], rtol=100 * np.finfo(dtype).eps)


@pytest.mark.slow
@each_kernel
def test_kernel_is_valid_and_its_gradient_matches_differences(name, float64):
    k = KERNELS[name][0](6)
    X, _ = (a.astype(float) for a in points(6))
    rk.check_kernel(k, X)
    rng = np.random.default_rng(0)
    W = rng.normal(size=(13, 13))
    total = lambda args: jnp.sum(W * rk.gram(*args))
    direction = jax.tree.map(lambda leaf: rng.normal(size=leaf.shape), (k, X))
    moved = lambda t: total(jax.tree.map(lambda a, b: a + t * b, (k, X), direction))
    slope = sum(jax.tree.leaves(jax.tree.map(np.vdot, jit(jax.grad(total))((k, X)), direction)))
    assert_allclose(slope, (moved(1e-6) - moved(-1e-6)) / 2e-6, rtol=1e-6, atol=1e-7)


def test_periodic_is_semidefinite_in_two_dimensions():
    K = rk.gram(rk.Periodic(1.0, 1.0), [[0, 0], [1, 0], [0, 1]])
    assert_allclose(np.linalg.eigvalsh(K), [0, 0, 3], atol=1e-6)


def test_periodic_keeps_its_digits_many_periods_out():
    assert_allclose(rk.gram(rk.Periodic(1.0, 1.0), np.float32([0, 100000.25]))[0, 1], np.exp(-1), rtol=1e-6)


@pytest.mark.quick
@pytest.mark.parametrize("padding", [0, 8])
def test_matern_gradient_at_coincident_points(padding, float64):
    X = np.pad([[0.0, 0], [1, 0], [0, 2]], [(0, 0), (0, padding)])
    assert_allclose(jax.grad(lambda k: rk.gram(k, X).sum())(rk.Matern(1.0)).lengthscale, 2.436641, atol=1e-6)


@pytest.mark.parametrize(("nu", "expected"), [(2.5, 5 / 3), (1.5, 3)])
def test_mixed_derivative_at_coincident_points(nu, expected, float64):
    k = rk.Matern(1.0, nu)
    assert_allclose(jax.grad(jax.grad(k, 0), 1)(0.3, 0.3), expected)
    entry = lambda x, z: rk.gram(k, x[None], z[None])[0, 0]
    assert_allclose(jax.jacfwd(jax.grad(entry, 0), 1)(jnp.ones(6), jnp.ones(6)), expected * np.eye(6))


def test_precomputed_selects_rows_and_columns():
    K = rbf(np.arange(5.0))
    assert_allclose(rk.gram(rk.Precomputed(K), [4, 0], [1, 2, 0]), K[np.ix_([4, 0], [1, 2, 0])], rtol=1e-6)
    assert np.isnan(jax.jit(lambda i: rk.gram(rk.Precomputed(K), i))(jnp.array([5]))).all()


def test_normalized_is_zero_where_the_kernel_vanishes():
    assert_allclose(rk.gram(rk.Linear().normalized(), [0.0, 2.0]), [[0, 0], [0, 1]])
