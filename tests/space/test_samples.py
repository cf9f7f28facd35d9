"""Interpolation and mean embeddings."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from tests.helpers import jit, rbf, sample


@pytest.mark.quick
def test_the_brownian_interpolant_is_piecewise_linear(dtype):
    x, y, z = [0.2, 0.5, 0.5, 1.0], [1.0, -1.0, -1.0, 2.0], np.array([0.1, 0.3, 0.8, 2.0])
    f = rk.interpolate(rk.Brownian(), x, y)
    assert_allclose(f(z), np.interp(z, [0, *x], [0, *y]), rtol=200 * np.finfo(dtype).eps)
    assert_allclose(f.gradient(z), [5, -20 / 3, 6, 0], rtol=200 * np.finfo(dtype).eps)
    with pytest.raises(ValueError, match="outside its range"):
        rk.interpolate(rk.Brownian(), x, [1, 2, 3, 4])


def test_an_interpolant_beyond_the_precision_warns():
    X, y, _ = sample(n=12)
    with pytest.warns(rk.PrecisionWarning, match="misses y"):
        rk.interpolate(rk.RBF(50.0), X, y)


def test_the_derivative_of_an_interpolant_where_eigenvalues_meet(float64):
    X, y = np.array([[0.0, 0], [1, 0], [0, 1], [1, 1]]), np.array([1.0, 2, 3, 5])
    k = lambda scale: rk.RBF(scale) + (lambda x, z: 0.1 * (x == z).all())
    slopes = jit(jax.grad(lambda scale: rk.interpolate(k(scale), X, y).norm() ** 2))(np.ones(2))
    assert_allclose(slopes, [-1.87462, 7.17807], rtol=1e-5)


@pytest.mark.quick
def test_mmd_is_the_distance_between_mean_embeddings(dtype):
    X, Z = sample(n=10)[0], sample(n=7, seed=1)[0] + 1
    assert_allclose(rk.mean_embedding(rk.RBF(), X)(Z), rbf(Z, X).mean(1), rtol=1e-5)
    expected = rbf(X).mean() + rbf(Z).mean() - 2 * rbf(X, Z).mean()
    assert_allclose(rk.mmd(rk.RBF(), X, Z) ** 2, expected, rtol=20 * np.finfo(dtype).eps)


def test_embeddings_of_measures_check_their_nodes():
    p, q = rk.measures.Normal(0, 1, 16), rk.measures.Normal(1, 1, 16)
    assert_allclose(rk.mmd(rk.RBF(), p, q) ** 2, 2 / np.sqrt(3) * (1 - np.exp(-1 / 6)), rtol=1e-5)
    assert_allclose(rk.mean_embedding(rk.RBF(), p).at(0.0), np.sqrt(0.5), rtol=1e-5)
    with pytest.warns(rk.PrecisionWarning, match="more nodes"):
        rk.mmd(rk.RBF(0.05), p, q)
    with pytest.warns(rk.PrecisionWarning, match="more nodes"):
        rk.mean_embedding(rk.RBF(0.05), p)


@pytest.mark.slow
def test_the_check_of_the_nodes_when_traced_beside_a_sample_and_at_zero():
    p, X = rk.measures.Normal(0, 1, 16), [0.0]
    both = jit(lambda k: (rk.mmd(k, X, p), rk.mean_embedding(k, p).at(0.0)))
    assert_allclose(both(rk.RBF()), np.sqrt([1 + 3**-0.5 - 2**0.5, 0.5]), rtol=1e-5)
    assert np.isnan(both(rk.RBF(0.05))).all()
    slope = jax.grad(lambda mean: rk.mmd(rk.Linear(), rk.measures.Normal(mean, 1, 16), p))(2.0)
    assert_allclose(slope, 1, rtol=1e-5)
    assert rk.mmd(rk.RBF(0.05), p, p) == 0
    assert_allclose(rk.mean_embedding(rk.Linear(), p).at(1.0), 0, atol=1e-6)


@pytest.mark.slow
def test_mmd_between_measures_and_between_large_samples():
    normal = rk.measures.Normal
    expected = 2 / np.sqrt(3) * (1 - np.exp(-1 / 6))
    assert_allclose(rk.mmd(rk.RBF(), normal(0, 1), normal(1, 1)) ** 2, expected, rtol=1e-5)
    X, Z = np.random.default_rng(0).normal(size=(2, 25_000, 2)).astype(np.float32) + 3
    assert_allclose(rk.mmd(rk.Linear(), X, Z), np.linalg.norm(np.mean(X - Z, 0, float)), rtol=1e-3)


def test_gradients_of_several_outputs_and_more_algebra():
    (X, a, b), Z = sample(n=10), sample(n=7, seed=1)[0]
    alpha = np.stack([a, b], 1)
    f = rk.Function(rk.RBF(), X, alpha)
    expected = np.einsum("ij,jc,ijd->icd", rbf(Z, X), alpha, X[None] - Z[:, None])
    assert_allclose(f.gradient(Z), expected, atol=1e-5)
    assert_allclose((sum([f, f, f]) / 2).alpha, 1.5 * alpha, rtol=1e-6)
    with pytest.raises(TypeError, match="discrete"):
        rk.Function(rk.KmerSpectrum(1), ["a"], [1]).gradient(["a"])
