"""Randomly pivoted Cholesky."""

import jax.numpy as jnp
import numpy as np
from numpy.testing import assert_allclose

import jaxrkhs as rk
from jaxrkhs.kernels import prepare
from jaxrkhs.linalg.lowrank import factorise
from jaxrkhs.operators.span import exact_span
from tests.helpers import rbf, sample


def factor_of(k, X, rank):
    noise = jnp.asarray(np.random.default_rng(0).exponential(size=len(X)))
    return map(np.asarray, factorise(exact_span(*prepare(k, X), True), noise, rank=rank)[:2])


def test_the_factor_finds_the_rank_of_a_singular_matrix(dtype):
    X = sample(n=300)[0]
    F, _ = factor_of(rk.Polynomial(2), X, 200)
    K = (X.astype(float) @ X.T + 1) ** 2
    assert_allclose(F.T @ F, K, atol=200 * np.finfo(dtype).eps * K.max())
    assert np.linalg.matrix_rank(F, 1e-2) == 6


def test_a_short_factor_leaves_a_small_semidefinite_residual(float64):
    X = sample(n=600)[0]
    F, residual = factor_of(rk.RBF(0.25), X, 200)
    K = rbf(X, lengthscale=0.25)
    assert_allclose(residual, np.diag(K - F.T @ F), atol=1e-12)
    assert np.linalg.eigvalsh(K - F.T @ F)[0] > -1e-10
    assert residual.sum() < np.linalg.eigvalsh(K)[:-100].sum()  # Better than the best of half the rank.
