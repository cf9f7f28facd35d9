"""Accuracy, blocking and memory of the functions on many points."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from sklearn.gaussian_process import kernels as gp

import jaxrkhs as rk
from tests.helpers import hinge, jit, rbf, sample


def normal(n, d, seed=0):
    return np.random.default_rng(seed).normal(size=(n, d)).astype(np.float32)


@pytest.mark.quick
@pytest.mark.parametrize("d", [1, 6, 40])
@pytest.mark.parametrize("line", [[20000, 20001], [-10000, -9999, 9999, 10000]])
def test_far_points_do_not_cancel(line, d):
    X = np.pad(np.float32(line)[:, None], [(0, 0), (0, d - 1)])
    X, v = np.tile(X, (1000 // len(X), 1)), np.arange(1000) < len(X)  # Enough for the fast formula.
    assert_allclose(rk.gram(rk.RBF(), X)[0, 1], 0.606531, atol=1e-6)
    assert_allclose(rk.gram(rk.RBF(0.7), X, X.copy())[0, 1], np.exp(-0.5 / 0.49), atol=1e-6)
    assert_allclose(rk.gram_matvec(1.0 * rk.RBF(), X, X, 1.0 * v), 1.606531, atol=1e-6)


@pytest.mark.quick
def test_the_diagonal_is_exact():
    X = normal(400, 50)
    for Z in (None, X.copy()):
        assert_array_equal(np.diag(rk.gram(rk.Matern(1.0, 0.5), X, Z)), 1)
    assert_array_equal(np.diag(rk.gram(rk.RBF(5.0), X)), 1)


def test_a_small_matrix_is_right_to_its_last_digits(dtype):
    X = normal(40, 6)
    expected = gp.Matern(0.6)(X.astype(float))
    assert_allclose(rk.gram(rk.Matern(0.6), X, X.copy()), expected, atol=2 * np.finfo(dtype).eps, rtol=0)


@pytest.mark.parametrize("nu", [0.5, 1.5, 2.5, np.inf])
def test_entries_are_accurate_at_any_spread(nu):
    rng = np.random.default_rng(0)
    for spread in np.geomspace(0.1, 3000, 14):
        centres = spread * rng.normal(size=(5, 30)) / 30**0.5
        offsets = rng.normal(size=(400, 30)) * np.geomspace(1e-4, 0.4, 400)[:, None]
        X = (np.tile(centres, (80, 1)) + offsets).astype(np.float32)
        k = rk.RBF() if nu == np.inf else rk.Matern(1.0, nu)
        assert_allclose(rk.gram(k, X), gp.Matern(nu=nu)(X.astype(float)), atol=1e-5, rtol=0)


@pytest.mark.quick
@pytest.mark.parametrize("d", [3, 10])
def test_many_blocks_with_a_ragged_end(d, dtype):
    X, v = normal(2501, d), normal(2501, 3, 1)
    X[-2:] = 500 + X[-2:] / 4  # Only the last block needs direct differences.
    K = gp.RBF(2.0)(X.astype(float))
    tolerance = 50 * np.finfo(dtype).eps
    assert_allclose(rk.gram(rk.RBF(2.0), X), K, atol=tolerance, rtol=0)
    assert_allclose(rk.gram_matvec(rk.RBF(2.0), X, None, v), K @ v, atol=50 * tolerance, rtol=0)
    assert_allclose(
        rk.gram_matvec(rk.RBF(2.0), X[7:], X, v[:, 0]), K[7:] @ v[:, 0], atol=50 * tolerance, rtol=0
    )


@pytest.mark.parametrize("d", [3, 130])
def test_one_triangle_gives_the_whole_matrix_and_its_products(d):
    X, V = normal(3501, d), normal(3501, 2, 1)
    X[-40:] = X[:40] = X[:40] + np.float32(1000)  # Close pairs far out, in tiles off the diagonal.
    k, K = rk.RBF(d**0.5), rbf(X - X[0].astype(float), lengthscale=d**0.5)
    assert_allclose(ours := rk.gram(k, X), K, atol=5e-6, rtol=0)
    assert_array_equal(np.diag(ours), 1)
    assert_allclose(rk.gram_matvec(k, X, X, V), K @ V, atol=2e-4, rtol=0)
    assert_allclose(rk.gram_matvec(k, X, X, V[:, 0]), K @ V[:, 0], atol=2e-4, rtol=0)


def test_zero_coefficients_are_skipped_but_keep_their_derivatives():
    X, Z = normal(2100, 3), normal(2100, 3, 1)
    v, K = normal(2100, 1, 2)[:, 0] * (np.arange(2100) % 5 == 0), rbf(X, Z)
    assert_allclose(rk.gram_matvec(rk.RBF(), X, Z, v), K @ v, atol=1e-4)
    assert_allclose(jax.grad(lambda v: rk.gram_matvec(rk.RBF(), X, Z, v).sum())(v), K.sum(0), rtol=1e-4)


def test_gradients_through_blocks(float64):
    X, v = normal(3501, 6).astype(float), normal(3501, 1, 1)[:, 0]
    K, dK = gp.RBF(2.0)(X, eval_gradient=True)
    by_kernel, by_v = jax.grad(lambda k, v: v @ rk.gram_matvec(k, X, X, v), (0, 1))(
        rk.RBF(2.0), v.astype(float)
    )
    assert_allclose(by_kernel.lengthscale, v @ dK[..., 0] @ v / 2)
    assert_allclose(by_v, 2 * K @ v)


@pytest.mark.quick
@pytest.mark.parametrize(
    "make", [rk.RBF, rk.Laplacian, lambda scale: lambda x, z: jnp.exp(-jnp.sum(((x - z) / scale) ** 2))]
)
def test_a_gradient_keeps_a_few_blocks(make):
    def temporaries(n):
        form = lambda scale, X, v: v @ rk.gram_matvec(make(scale), X, X, v)
        compiled = jit(jax.grad(form)).lower(np.ones(100, "f"), normal(n, 100), np.ones(n, "f")).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    from jaxrkhs.linalg.blocks import block_entries

    assert temporaries(2000) < 16 * 4 * block_entries()
    assert temporaries(20000) < 16 * 4 * block_entries() + 12 * 4 * 20000 * 100


@pytest.mark.quick
@pytest.mark.parametrize(
    "k",
    [
        lambda x, z: jnp.exp(jnp.dot(x, z)),
        rk.Matern() + rk.Polynomial(2),
        rk.RBF().after(lambda x: np.eye(6) @ x),
    ],
)
@pytest.mark.smoke
def test_every_product_is_in_full_precision_on_cuda(k):
    def everything(X, v):
        fitted = rk.objective(k, X, jnp.sign(v), v, loss=hinge, penalty=0.1)
        return rk.gram(k, X).sum() + rk.gram_matvec(k, X, X + 1, v).sum() + rk.distance(k, X).sum() + fitted

    assert_full_precision(jax.jit(jax.value_and_grad(everything, (0, 1))), normal(9, 6), np.ones(9, "f"))


def assert_full_precision(jitted, *args):
    text = jitted.trace(*args).lower(lowering_platforms=("cuda",)).as_text()
    products = re.findall(r"stablehlo\.(?:dot_general|convolution).*", text)
    assert products
    assert "callback" not in text
    assert [line for line in products if "HIGHEST, HIGHEST" not in line] == []


@pytest.mark.slow
@pytest.mark.parametrize(
    "options",
    [
        {"loss": hinge, "centers": 9, "mesh": jax.sharding.Mesh(np.array(jax.devices()[:1]), "rows")},
        {"loss": hinge, "solver": optax.lbfgs()},
        {"loss": rk.losses.Softmax(), "outputs": 2, "memory": 8 * 48 * 48},
    ],
)
def test_fits_and_their_gradients_use_full_precision_on_cuda(options):
    X, y, _ = sample()
    options = options | {"intercept": True, "warn": False}
    labels = y > 0 if "outputs" in options else np.sign(y)
    fit = lambda k: rk.fit(k, X, labels, penalty=rk.penalties.Norm(0.1), **options)(X).sum()
    assert_full_precision(jax.jit(jax.grad(fit)), rk.RBF())


def test_a_matrix_beyond_the_memory_is_refused():
    with pytest.raises(MemoryError, match=r"2000000 × 2000000 matrix in float32 takes 16.0 TB.*gram_matvec"):
        rk.gram(rk.RBF(), np.zeros(2_000_000, np.float32))


def test_distance(dtype):
    X, Z = normal(9, 6), normal(4, 6, 1)
    assert_allclose(rk.distance(rk.Linear(), X, Z), np.linalg.norm(X[:, None] - Z, axis=-1), rtol=1e-5)
    assert_allclose(rk.distance(rk.RBF(2.0), X), np.sqrt(2 - 2 * rbf(X, lengthscale=2)), atol=1e-5)
    assert_array_equal(np.diag(rk.distance(rk.Polynomial(3), X)), 0)
    assert np.isfinite(jax.grad(lambda k: rk.distance(k, X).sum())(rk.RBF()).lengthscale)


def test_distances_lost_in_rounding_warn():
    with pytest.warns(rk.PrecisionWarning, match="Centre X"):
        rk.distance(rk.Linear(), np.float32([20000, 20001]))


def test_vmap_makes_no_copy_of_a_matrix_that_its_members_share():
    X, v = normal(3000, 300), normal(2, 3000)
    both = lambda v: (
        K := rk.gram(lambda x, z: jnp.exp(-jnp.abs(x - z).sum()), X),
        rk.gram(rk.RBF(), X, X[1:]),
        K @ v,
    )
    shapes = jax.eval_shape(jax.vmap(both, out_axes=(None, None, 0)), v)
    assert [each.shape for each in shapes] == [(3000, 3000), (3000, 2999), (2, 3000)]
