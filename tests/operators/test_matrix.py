"""Large matrices, which are written in one go where that is safe."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.gaussian_process.kernels import Matern

import jaxrkhs as rk
from jaxrkhs.operators import matrix
from tests.helpers import rbf

X, Z = np.random.default_rng(0).normal(size=(2, 2100, 6)).astype(np.float32)


@pytest.mark.quick
@pytest.mark.parametrize("d", [3, 6])
def test_a_plain_kernel_needs_no_blocks(d, monkeypatch):
    monkeypatch.delattr(matrix, "_in_blocks")
    assert_allclose(rk.gram(rk.RBF(2.0), X[:, :d], Z[:, :d]), rbf(X[:, :d], Z[:, :d], 2.0), atol=1e-6)
    assert_allclose(K := rk.gram(rk.RBF(2.0), X[:, :d]), rbf(X[:, :d], None, 2.0), atol=1e-6)
    assert_array_equal(np.diagonal(K), 1)


def test_close_points_far_from_the_centre_keep_their_digits():
    far = X + np.float32(1000) * (np.arange(len(X)) % 2)[:, None].astype(np.float32)
    assert_allclose(rk.gram(rk.RBF(), far), rbf(far), atol=1e-6)
    assert_allclose(rk.gram(rk.Matern(nu=0.5), X), Matern(nu=0.5)(X.astype(float)), atol=1e-6)


def test_a_kernel_that_would_need_a_second_matrix_takes_blocks(monkeypatch):
    used, in_blocks = [], matrix._in_blocks
    monkeypatch.setattr(matrix, "_in_blocks", lambda grid: used.append(grid) or in_blocks(grid))
    K = rk.gram(rk.RBF(2.0) * rk.RBF(3.0) * rk.Linear(), X)
    assert used
    assert_allclose(K, rbf(X, None, 2.0) * rbf(X, None, 3.0) * (X.astype(float) @ X.T), atol=2e-5)


def test_an_infinite_feature_is_infinitely_far():
    K = rk.gram(rk.RBF().after(jnp.log), np.array([[1.0, 2.0]]), np.array([[0.0, 1.0], [1.0, 2.0]]))
    assert_array_equal(K, [[0, 1]])
