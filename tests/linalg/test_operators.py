"""The operator, its low-rank factor, and the tests of definiteness."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from jaxrkhs.kernels.inputs import prepare
from jaxrkhs.linalg.lowrank import Factor, factorise, precondition
from jaxrkhs.linalg.operators import Stored, make_operator
from jaxrkhs.linalg.small import eigh_each, inverse_and_logdet
from tests.helpers import rbf, sample, squared


@pytest.mark.parametrize("store", [True, False])
def test_products_diagonal_and_rows(store):
    X, y, _ = sample()
    operator, K = make_operator(*prepare(rk.RBF(), X), store), rbf(X)
    assert_allclose(operator.matvec(y), K @ y, atol=1e-5)
    assert_allclose(operator.diagonal, 1)
    assert_allclose(operator.rows(jnp.array([5, 0, 5])), K[[5, 0, 5]], atol=1e-6)
    assert_allclose(operator.row_size, np.sqrt((K**2).mean(1)), rtol=1e-5)


@pytest.mark.parametrize("nonzero", [0, 1001, 4100])
def test_skipping_zeros_changes_nothing(nonzero):
    X, y, _ = sample(n=4100)
    v = np.where(np.random.default_rng(0).permutation(4100) < nonzero, y, 0)
    operator, K = make_operator(*prepare(rk.Linear(), X), True), X.astype(float) @ X.T
    assert_allclose(jax.jit(Stored.sparse_matvec)(operator, v), K @ v, atol=0.01)
    factor, S = Factor(jnp.asarray(X.T), jnp.zeros(4100), None), np.abs(v) / 50
    solved = np.asarray(jax.jit(lambda: precondition(factor, operator.diagonal, S).apply(factor, y))())
    assert_allclose(solved + S * (K @ (S * solved)), y, atol=1e-4)


def factor_of(k, X, rank):
    noise = jnp.asarray(np.random.default_rng(0).exponential(size=len(X)))
    return map(np.asarray, factorise(make_operator(*prepare(k, X), True), noise, rank=rank)[:2])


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


INDEFINITE = {
    "sigmoid": lambda x, z: jnp.tanh(x @ z + 1),
    "distance": lambda x, z: jnp.sum((x - z) ** 2),
    "negative": lambda x, z: -jnp.exp(-jnp.sum((x - z) ** 2)),
    "nearly": lambda x, z: jnp.exp(-(jnp.sum((x - z) ** 2) ** 1.02) / 2),
}


@pytest.mark.parametrize("name", INDEFINITE)
def test_case_24_an_indefinite_kernel_is_refused(name):
    X, y, _ = sample()
    with pytest.raises(ValueError, match="not positive semidefinite"):
        rk.check_kernel(INDEFINITE[name], X)
    with pytest.raises(ValueError, match="not positive semidefinite"):
        rk.fit(INDEFINITE[name], X, y, loss=squared, penalty=1.0)


def test_case_24_one_bad_pair_among_thousands_is_found():
    X, y, _ = sample(n=3000)
    K = rbf(X)
    K[2999, 2999] = 0.5
    with pytest.raises(ValueError, match="not positive semidefinite"):
        rk.fit(rk.Precomputed(K), np.arange(3000), y, loss=squared, penalty=1e-2)


def test_case_24_a_negative_squared_norm_is_refused():
    with pytest.raises(ValueError, match="not positive semidefinite"):
        rk.Function(INDEFINITE["distance"], [0.0, 1.0], [1.0, -1.0]).norm()


def test_asymmetry_and_bad_gradients_are_refused():
    X = sample()[0]
    with pytest.raises(ValueError, match="not symmetric"):
        rk.check_kernel(lambda x, z: x @ z + 0.1 * x[0], X)
    with pytest.raises(ValueError, match="nan or inf gradient in scale and X"):
        rk.check_kernel(
            rk.kernel(lambda x, z, scale: jnp.exp(-jnp.linalg.norm((x - z) / scale)), scale=1.0), X
        )


def test_case_7_overflow_suggests_scaling():
    with pytest.raises(ValueError, match=r"row 0 of X.*Scale X"):
        rk.fit(rk.Polynomial(5) + rk.RBF(), [[1, 50000], [2, 50000]], [0, 1], loss=squared, penalty=0.1)


def test_the_inverse_by_halves():
    A = rbf(np.random.default_rng(0).normal(size=(803, 2)))
    inverse, logdet = jax.jit(inverse_and_logdet)(A.astype(np.float32))
    assert_allclose(inverse, np.linalg.inv(np.eye(803) + A), atol=1e-4)
    assert_allclose(logdet, np.linalg.slogdet(np.eye(803) + A)[1], rtol=1e-4)


def test_eigenvectors_in_batches_are_those_of_each_matrix(dtype):
    A = np.random.default_rng(0).normal(size=(70, 33, 33)).astype(dtype)
    values, V = map(np.asarray, jax.jit(eigh_each)(A := A + A.mT))
    assert_allclose(V * values[:, None] @ V.mT, A, atol=500 * np.finfo(dtype).eps)


@pytest.mark.parametrize(("n", "c", "most"), [(3_000_000, 3, 8192), (50_000, 100, 64)])
def test_cusolver_gets_batches_of_a_bounded_size(n, c, most):
    traced = jax.jit(eigh_each).trace(jax.ShapeDtypeStruct((n, c, c), np.float32))
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    (batch,) = re.findall(r"cusolver_syevd.* : \(tensor<(\d+)x", text)
    assert int(batch) <= most
