"""Spectra and eigenfunctions, against closed forms and NumPy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from bench import space
from jaxrkhs.measures import Counting, Empirical, Lebesgue, Normal, Uniform
from tests.helpers import jit, rbf, sample

FREQUENCIES = (np.arange(1, 11) - 0.5) * np.pi


def geometric(lengthscale, std=1.0):
    """The eigenvalues of RBF under a normal measure."""
    a, b = 1 / (4 * std**2), 1 / (2 * lengthscale**2)
    A = a + b + np.sqrt(a**2 + 2 * a * b)
    return np.sqrt(2 * a / A) * (b / A) ** np.arange(10)


@pytest.mark.quick
def test_brownian_motion_has_sines_for_eigenfunctions(dtype):
    m, x = rk.mercer(rk.Brownian(), Uniform(0, 1, 512), rank=10), np.linspace(0, 1, 17)
    assert_allclose(m.eigenvalues, FREQUENCIES**-2.0, rtol=1e-3)
    assert np.all(np.abs(m.eigenvalues * FREQUENCIES**2 - 1) <= m.errors)
    assert_allclose(m.eigenfunctions(x), np.sqrt(2) * np.sin(np.outer(x, FREQUENCIES)), atol=2e-3)
    assert_allclose(m.semi_axes, 1 / FREQUENCIES, rtol=1e-3)
    assert_allclose(m.tail, 0.5 - np.sum(FREQUENCIES**-2.0), rtol=2e-3)
    assert_allclose(m.apply(lambda x: 1.0)(x), x - x**2 / 2, atol=1e-5)


def test_rbf_under_a_normal_has_geometric_eigenvalues(float64):
    assert_allclose(rk.mercer(rk.RBF(1.0), Normal(0, 1)).eigenvalues[:10], geometric(1.0), rtol=1e-8)


@pytest.mark.slow
def test_measures_that_are_moved_stretched_or_products(float64):
    assert_allclose(rk.mercer(rk.Brownian(), Lebesgue(0, 3), 10).eigenvalues, 9 / FREQUENCIES**2, rtol=1e-3)
    products = np.sort(np.outer(geometric(2.0), geometric(1.0, 0.7)).ravel())[::-1]
    m = rk.mercer(rk.RBF([2.0, 1.0]), Normal([5, -1], [1, 0.7]), 6)
    assert_allclose(m.eigenvalues, products[:6], rtol=1e-8)
    assert_allclose(rk.mercer(rk.RBF(2.0), Normal(np.zeros(3)), 1).eigenvalues, geometric(2.0)[0] ** 3, 1e-6)
    slope = jax.grad(lambda high: rk.mercer(rk.Brownian(), Lebesgue(0, high), 1).eigenvalues[0])(3.0)
    assert_allclose(slope, 6 / FREQUENCIES[0] ** 2, rtol=1e-5)


@pytest.mark.quick
def test_a_finite_set_gives_the_matrix(dtype):
    (X, v, _), k, K = sample(n=12), rk.RBF(0.7), rbf(sample(n=12)[0], lengthscale=0.7)
    m, values, tol = rk.mercer(k, Counting(X)), np.linalg.eigvalsh(K)[::-1], 2000 * np.finfo(dtype).eps
    psi = np.asarray(m.eigenfunctions(X))
    assert m.rank == 12 and m.eigenvalues.dtype == dtype
    assert_allclose(m.eigenvalues, values, rtol=tol)
    assert_allclose(psi.T @ psi, np.eye(12), atol=tol)
    assert all(column[np.abs(column) >= 0.1 * np.abs(column).max()][0] > 0 for column in psi.T)
    assert_allclose(m.series(X), K, atol=tol)
    assert_allclose(m.coefficients(v), v @ psi, atol=tol)
    assert_allclose(m.norm(v) ** 2, v @ np.linalg.solve(K, v), rtol=tol)
    assert_allclose(m.inner(v, rk.Function(k, X[:1], [1.0])), v[0], rtol=tol)
    freedom = np.trace(np.linalg.solve(K + 1.2 * np.eye(12), K))
    assert_allclose(rk.mercer(k, Empirical(X)).effective_dimension(0.1), freedom, rtol=tol)


def test_the_truncated_series_knows_its_error(float64):
    (X, v, _), (Z, _, _) = sample(n=12), sample(n=12, seed=1)
    m = rk.mercer(rk.RBF(0.7), Counting(X)).truncate(4)
    values, U = np.linalg.eigh(rbf(X, lengthscale=0.7))
    assert_allclose([m.tail, m.series_error(X).sum()], values[:-4].sum())
    bound = np.sqrt(np.outer(m.series_error(X), m.series_error(Z)))
    assert np.all(np.abs(rbf(X, Z, 0.7) - m.series(X, Z)) <= bound + 1e-12)
    assert_allclose(m.project(v)(X), U[:, -4:] @ (v @ U[:, -4:]), atol=1e-12)
    with pytest.warns(rk.PrecisionWarning, match="left out"):
        m.effective_dimension(0.1)


def test_the_effective_dimension_warns_of_a_mode_lost_in_rounding():
    with pytest.warns(rk.PrecisionWarning, match="left out"):
        rk.mercer(rk.RBF(), Counting([0, 1e-4])).effective_dimension(1e-9)  # It is 1.83, and not 1.


def test_eigenvalues_have_derivatives_where_they_meet_and_eigenfunctions_refuse(float64):
    corners = np.array([[0.0, 0], [1, 0], [0, 1], [1, 1]])
    decompose = lambda scale: rk.mercer(rk.RBF(scale), Counting(corners))
    top = lambda scale: jnp.sum(decompose(scale).eigenvalues[:3] ** 2)
    exact = lambda scale: np.sum(np.linalg.eigvalsh(rbf(corners / scale))[1:] ** 2)
    slopes = [(exact(1 + step) - exact(1 - step)) / 2e-6 for step in 1e-6 * np.eye(2)]
    assert_allclose(jit(jax.grad(top))(np.ones(2)), slopes, rtol=1e-7)
    for refused in (jax.grad(lambda scale: decompose(scale).features(corners).sum()), jax.hessian(top)):
        with pytest.raises(TypeError, match="only the eigenvalues"):
            jax.eval_shape(refused, np.ones(2))


def test_too_few_nodes_warn():
    with pytest.warns(rk.PrecisionWarning, match="more nodes"):
        rk.mercer(rk.RBF(0.01), Uniform(0, 1, 32))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rk.mercer(rk.RBF(), np.ones(3)), "Counting"),
        (lambda: rk.mercer(rk.RBF(), Counting([1, 2]), 3), "rank is 3"),
        (lambda: rk.mercer(lambda x, z: jnp.abs(x - z), Counting([1, 2])), "not positive semidefinite"),
        (lambda: rk.mercer(rk.Brownian(), Normal()), "only for x ≥ 0"),
        (lambda: Uniform(1, 0), "high − low"),
        (lambda: Lebesgue(0, np.inf), "high is inf"),
        (lambda: Normal([0, 0], [1, 1, 1]), "shapes"),
        (lambda: Normal(np.zeros(8)), "Empirical"),
    ],
)
def test_bad_inputs_are_named(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


@pytest.mark.slow
def test_the_top_pairs_never_store_the_matrix():
    top = lambda X: rk.mercer(rk.RBF(), Empirical(X), 20).eigenvalues
    compiled = jit(top).lower(jax.ShapeDtypeStruct((50_000, 3), np.float32)).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 1.5e9  # K itself takes 10 GB.


def test_the_top_pairs_from_products_alone():
    X = sample(n=2100)[0]
    m, K = rk.mercer(rk.RBF(), Counting(X), 5), rbf(X)
    assert_allclose(m.eigenvalues, np.linalg.eigvalsh(K)[:-6:-1], rtol=1e-5)
    with pytest.raises(ValueError, match="needs every mode"):
        m.norm(X[:, 0])


@pytest.mark.slow
@pytest.mark.parametrize("k", [rk.RBF(0.2), rk.Matern(1.0, 0.5), rk.Polynomial(2)], ids=repr)
def test_the_iteration_agrees_with_the_matrix_also_when_traced(k, precision):
    X, eps = sample(n=2100)[0], np.finfo(jnp.zeros(()).dtype).eps
    K = np.asarray(rk.gram(k, X), float)
    values, U = (a[..., :-9:-1] for a in np.linalg.eigh(K))
    top = lambda k: rk.mercer(k, Counting(X), 8).eigenvalues
    for found in (top(k), jit(top)(k)):
        assert_allclose(found, values, atol=20 * eps * values[0])
    expected = jax.grad(lambda k: jnp.sum(U[:, :6] * (rk.gram(k, X) @ U[:, :6])))(k)
    slope = jax.grad(lambda k: top(k)[:6].sum())(k)
    assert_allclose(jax.tree.leaves(slope), jax.tree.leaves(expected), rtol=eps**0.5)


@pytest.mark.slow
def test_the_iteration_finds_a_slight_peak_in_a_flat_spectrum():
    X = np.append(10.0 * np.arange(2099), -3.7)
    assert_allclose(rk.mercer(rk.RBF(), Counting(X), 1).eigenvalues, 1 + np.exp(-(3.7**2) / 2), rtol=1e-5)


@pytest.mark.slow
def test_small_eigenvalues_survive_at_ten_thousand_points_in_float32():
    X = np.random.default_rng(0).normal(size=(10_000, 3)) * [1, 0.1, 0.01]
    m = rk.mercer(rk.Linear(), Counting(X), 5)
    assert m.rank == 3
    assert_allclose(m.norm(X @ [1, 2, 2]), 3, rtol=1e-3)
    assert m.norm(X[:, 0] ** 2) == np.inf


@pytest.mark.slow
@pytest.mark.parametrize(("n", "rank"), [(2100, 8), pytest.param(50_000, 20, marks=pytest.mark.full)])
def test_many_points_without_storing_the_matrix(n, rank):
    row = space.eigenpairs(n, rank)
    assert row["megabytes"] < 1500 and row["residual"] < 1e-3 and row["orthogonality"] < 1e-4
