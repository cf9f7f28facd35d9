"""Values beyond the range of the working precision warn."""

import jax
import numpy as np
import pytest

import jaxrkhs as rk
from jaxrkhs.kernels.overflow import overflows
from tests.helpers import squared

quintic = rk.Polynomial(5)


def test_a_kernel_that_overflows_warns(dtype):
    X = np.array([[1, 1], [2, 1]]) * float(np.finfo(dtype).max) ** 0.12
    for call in (
        lambda: rk.gram(quintic, X),
        lambda: rk.gram(quintic, X, X[:1]),
        lambda: rk.gram_diag(quintic, X),
        lambda: rk.distance(quintic, X),
        lambda: quintic(*X),
    ):
        with pytest.warns(rk.PrecisionWarning, match="overflows.*Scale X"):
            assert not np.isfinite(call()).any()


def test_a_prediction_that_overflows_is_inf_and_spares_the_others():
    f = rk.Function(quintic, [[1.0, 1], [2, 1], [1, 3]], [1.0, 2, 3])
    with pytest.warns(rk.PrecisionWarning, match="overflows"):
        np.testing.assert_array_equal(f([[1e9, 1e9], [0, 0]]), [np.inf, 6])


def test_the_result_of_a_bounded_kernel_is_not_read():
    assert not overflows(2 * rk.RBF() + rk.Matern().on(0), np.array([np.inf]))


def test_a_column_that_underflows_warns(dtype):
    x, tiny = np.arange(3.0), float(np.finfo(dtype).tiny) * 1e-12
    J = lambda X=x, y=x, loss=squared, **more: rk.objective(rk.RBF(), X, y, x, loss=loss, penalty=0.0, **more)
    for call, name in (
        (lambda: J(y=tiny * x), "y"),
        (lambda: J(y={"t": tiny * x}, loss=lambda y, f: (y["t"] - f) ** 2), r"y\['t'\]"),
        (lambda: rk.gram(rk.RBF(), np.stack([x, tiny * x], 1)), "Column 1 of X"),
    ):
        with pytest.warns(rk.PrecisionWarning, match=f"^{name} is at most.*underflow.*Scale"):
            jax.jit(call)()
    # Only the ratios of the weights count, and one small entry among larger ones is just rounding.
    assert J(weights=np.full(3, tiny)) == J(y=x + tiny) == J()


def test_targets_whose_squares_underflow_are_right_or_warn():
    x = np.linspace(0, 3, 30)
    J = lambda: rk.objective(rk.RBF(), x, 1e-20 * np.cos(x), 0 * x, loss=squared, penalty=1.0)
    assert J() == pytest.approx(1e-40 * np.mean(np.cos(x) ** 2), 1e-12, 0)
    with pytest.warns(rk.PrecisionWarning, match="y is at most 1e-20 in size.*squares"):
        jax.jit(J)()
