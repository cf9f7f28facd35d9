"""Float64 numbers as float32 digits."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxrkhs.core import in_float64
from jaxrkhs.core.digits import from_digits, to_digits
from jaxrkhs.core.promotion import evaluate_promoted
from jaxrkhs.core.widening import traced_widely

pytestmark = [pytest.mark.quick, pytest.mark.smoke]


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit, jax.vmap], ids=["alone", "jit", "vmap"])
def test_numbers_come_back_exactly(wrap):
    rng = np.random.default_rng(0)
    x = np.append(rng.normal(size=200) * 10 ** rng.uniform(-20, 37, 200), [0, np.inf, -np.inf, np.nan])
    again = wrap(lambda x: from_digits(to_digits(x)))
    assert_array_equal(again(x.astype(np.float32)), x.astype(np.float32))
    with in_float64():
        assert_array_equal(again(x), x)


@pytest.mark.parametrize("wrap", [lambda fn: fn, jax.jit], ids=["alone", "jit"])
@pytest.mark.parametrize("derivative", [jax.grad, jax.jacfwd])
def test_the_derivatives_of_several_uses_add_up_without_rounding(derivative, wrap):
    def fn(x, index):
        pair = lambda x: jnp.stack([1e10 * x + x**2, -1e10 * x])
        digits, same = traced_widely(lambda: (to_digits(pair(x.astype(float))), index + 0))
        use = lambda c: traced_widely(lambda: (c * from_digits(digits) @ np.ones(2)).astype(np.float32))
        tilt = lambda: (from_digits(digits) @ np.array([1, 1 + 1e-10])).astype(np.float32)
        return use(np.pi) + use(np.e) + traced_widely(tilt) + same

    assert_allclose(wrap(derivative(fn))(1.5, 2), 3 * (np.pi + np.e) + 3 - 1, rtol=1e-5)


def test_digits_and_wide_work_survive_promotion():
    """As when a user's kernel or loss calls a model that keeps float64."""

    def fn(x):
        digits = to_digits(x)
        return traced_widely(lambda: (from_digits(digits) + 1e9 - 1e9).astype(np.float32)) + from_digits(
            digits
        )

    program = jax.make_jaxpr(fn)(1.5)
    with in_float64():
        promoted = lambda x: evaluate_promoted(program.jaxpr, program.consts, x)[0]
        assert jax.jit(jax.value_and_grad(promoted))(1.5) == (3, 2)
