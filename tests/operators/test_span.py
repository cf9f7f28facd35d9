"""The products of a span, and the tests of definiteness."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from jaxrkhs.kernels import prepare
from jaxrkhs.linalg.lowrank import Factor, precondition
from jaxrkhs.operators.span import Stored, exact_span
from tests.helpers import rbf, sample, squared


@pytest.mark.parametrize("store", [True, False])
def test_products_diagonal_and_rows(store):
    X, y, _ = sample()
    operator, K = exact_span(*prepare(rk.RBF(), X), store), rbf(X)
    assert_allclose(operator.matvec(y), K @ y, atol=1e-5)
    assert_allclose(operator.diagonal, 1)
    assert_allclose(operator.rows(jnp.array([5, 0, 5])), K[[5, 0, 5]], atol=1e-6)
    assert_allclose(operator.row_size, np.sqrt((K**2).mean(1)), rtol=1e-5)


@pytest.mark.parametrize("nonzero", [0, 1001, 4100])
def test_skipping_zeros_changes_nothing(nonzero):
    X, y, _ = sample(n=4100)
    v = np.where(np.random.default_rng(0).permutation(4100) < nonzero, y, 0)
    operator, K = exact_span(*prepare(rk.Linear(), X), True), X.astype(float) @ X.T
    assert_allclose(jax.jit(Stored.sparse_matvec)(operator, v), K @ v, atol=0.01)
    factor, S = Factor(jnp.asarray(X.T), jnp.zeros(4100), None), np.abs(v) / 50
    solved = np.asarray(jax.jit(lambda: precondition(factor, operator.diagonal, S).apply(factor, y))())
    assert_allclose(solved + S * (K @ (S * solved)), y, atol=1e-4)


@pytest.mark.parametrize("kernel", [rk.RBF(0.05), rk.Polynomial(3)], ids=repr)
def test_the_sampled_sizes_of_streamed_rows_err_on_the_high_side(kernel):
    X = sample(n=4200)[0] ** 3  # Heavy tails, and a tight cluster far from the rest.
    X[:5] = 9
    K = np.asarray(rk.gram(kernel, X), float)
    ratio = np.asarray(exact_span(*prepare(kernel, X), False).row_size) / np.sqrt((K**2).mean(1))
    assert ratio.min() > 0.6 and 0.95 < np.median(ratio) < 5


INDEFINITE = {
    "sigmoid": lambda x, z: jnp.tanh(x @ z + 1),
    "distance": lambda x, z: jnp.sum((x - z) ** 2),
    "negative": lambda x, z: -jnp.exp(-jnp.sum((x - z) ** 2)),
    "nearly": lambda x, z: jnp.exp(-(jnp.sum((x - z) ** 2) ** 1.02) / 2),
}


@pytest.mark.parametrize("name", INDEFINITE)
def test_an_indefinite_kernel_is_refused(name):
    X, y, _ = sample()
    with pytest.raises(ValueError, match="not positive semidefinite"):
        rk.check_kernel(INDEFINITE[name], X)
    with pytest.raises(ValueError, match="not positive semidefinite"):
        rk.fit(INDEFINITE[name], X, y, loss=squared, penalty=1.0)


def test_one_bad_pair_among_thousands_is_found():
    X, y, _ = sample(n=3000)
    K = rbf(X)
    K[2999, 2999] = 0.5
    with pytest.raises(ValueError, match="not positive semidefinite"):
        rk.fit(rk.Precomputed(K), np.arange(3000), y, loss=squared, penalty=1e-2)


def test_a_negative_squared_norm_is_refused():
    with pytest.raises(ValueError, match="not positive semidefinite"):
        rk.Function(INDEFINITE["distance"], [0.0, 1.0], [1.0, -1.0]).norm()


def test_asymmetry_and_bad_gradients_are_refused():
    X = sample()[0]
    with pytest.raises(ValueError, match="not symmetric"):
        rk.check_kernel(lambda x, z: x @ z + 0.1 * x[0], X)
    exponential = lambda x, z, scale: jnp.exp(-jnp.linalg.norm((x - z) / scale))
    rk.check_kernel(rk.kernel(exponential, scale=1.0), X)
    unread = lambda x, z, scale: jnp.exp(-jnp.linalg.norm(jnp.cumsum(x - z) / scale))
    with pytest.raises(ValueError, match="nan or inf gradient in scale and X"):
        rk.check_kernel(rk.kernel(unread, scale=1.0), X)


def test_overflow_suggests_scaling():
    with pytest.raises(ValueError, match=r"row 0 of X.*Scale X"):
        rk.fit(rk.Polynomial(50) + rk.RBF(), [[1, 50000], [2, 50000]], [0, 1], loss=squared, penalty=0.1)
    X = sample(n=4200)[0]
    X[77] = 1e4
    with pytest.raises(ValueError, match=r"row 77 of X.*Scale X"):
        exact_span(*prepare(rk.Polynomial(3), X), False)
