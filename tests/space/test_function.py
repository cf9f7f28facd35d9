import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from tests.helpers import rbf, sample

pytestmark = pytest.mark.quick


def test_values_norms_and_inner_products(dtype):
    X, a, _ = sample(n=10)
    Z, b, _ = sample(n=7, seed=1)
    f, g = rk.Function(rk.RBF(), X, a), rk.Function(rk.RBF(), Z.astype(float), b)
    assert_allclose(f(Z), rbf(Z, X) @ a, rtol=1e-5)
    assert_allclose(f.at(Z[3]), f(Z)[3], rtol=1e-5)
    assert_allclose(f.norm(), np.sqrt(a @ rbf(X) @ a), rtol=1e-5)
    assert_allclose(rk.inner(f, g), a @ rbf(X, Z) @ b, rtol=1e-5)
    assert_allclose((2 * f - g * 3)(X), 2 * rbf(X) @ a - 3 * rbf(X, Z) @ b, atol=1e-5)
    assert_allclose(rk.inner(f, rk.Function(rk.RBF(), Z[:1], [1.0])), f.at(Z[0]), rtol=1e-5)
    assert (f - np.float64(1) * f).norm() == 0


def test_gradient_in_the_input():
    f = rk.Function(rk.RBF(), [0.0], [2.0])
    assert_allclose(jax.grad(f.at)(1.0), -2 * np.exp(-0.5), rtol=1e-6)


def test_row_numbers_have_no_gradient():
    k = rk.Precomputed(np.eye(2))
    for kernel, X in ((k, [0]), (2 * k.on(0) + rk.RBF().on(1), [[0, 0.5]])):
        with pytest.raises(TypeError, match="discrete"):
            rk.Function(kernel, X, [1.0]).gradient(X)


def test_functions_of_different_kernels_do_not_mix():
    f, g = (rk.Function(rk.RBF(scale), [0.0], [1.0]) for scale in (1.0, 2.0))
    with pytest.raises(ValueError, match="different spaces"):
        f + g
    with pytest.raises(ValueError, match="different spaces"):
        rk.inner(f, g)
    assert np.isnan(jax.jit(rk.inner)(f, g))


def test_functions_and_kernels_can_be_jitted():
    f = rk.Function(rk.RBF(), [0.0], [2.0])
    results = jax.jit(f)(np.ones(1))[0], jax.jit(f.at)(1.0), 2 * jax.jit(f.kernel)(0.0, 1.0)
    assert_allclose(results, 2 * np.exp(-0.5), rtol=1e-6)


def test_a_norm_whose_terms_cancel_is_right_or_warns():
    exact = 1e4 * np.sqrt(-2 * np.expm1(-1e-8 / 2))
    assert_allclose(rk.Function(rk.RBF(), [0, 1e-4], [1e4, -1e4]).norm(), exact, rtol=1e-5)
    with pytest.warns(rk.PrecisionWarning, match="lost in the rounding"):
        rk.Function(rk.RBF(), [0, 1e-9], [1e4, -1e4]).norm()
