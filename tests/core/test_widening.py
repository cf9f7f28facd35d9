"""Float64 within a float32 caller's jit, vmap and grad; and work that knows when it is differentiated."""

import gc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrkhs.core import frozen, is_traced
from jaxrkhs.core.differentiated import Differentiated, told_if_differentiated
from jaxrkhs.core.widening import sealed, widely

pytestmark = [pytest.mark.quick, pytest.mark.smoke]

grad, jit = jax.grad, jax.jit
mapped = lambda fn: lambda x: jax.vmap(fn)(jnp.stack([x + 1, x]))[1]
scanned = lambda fn: lambda x: jax.lax.scan(lambda _, x: (None, fn(x)), None, jnp.stack([x + 1, x]))[1][1]
WRAPPERS = {"alone": lambda fn: fn, "jit": jit, "vmap": mapped, "scan": scanned, "checkpoint": jax.checkpoint}


def cube(x):
    """x³, with the derivatives of x³ too. In float32, adding 1e9 would leave nothing of either."""
    fixed = frozen(x)
    large = sealed(lambda: {"large": 1e9 + fixed.astype(float), "count": jnp.arange(3) + (fixed > 0)})

    def formula(x, given):
        own = (given["large"] - 1e9) + (x - frozen(x))
        return (1e9 + 1) * own**3 - 1e9 * own**3 + 0 * given["count"][0]

    return widely(formula, x, large)


@pytest.mark.parametrize("outer", WRAPPERS.values(), ids=WRAPPERS)
@pytest.mark.parametrize("inner", WRAPPERS.values(), ids=WRAPPERS)
def test_float64_survives_every_transformation(inner, outer):
    x, fn = jnp.float32(1.5), inner(cube)
    first, second = (grad(fn), jax.jacfwd(fn)), (jax.hessian(fn), grad(grad(fn)))
    found = [outer(own)(x) for own in (fn, *first, *second)]
    assert {own.dtype for own in found} == {np.dtype(np.float32)}
    assert_allclose(found, [3.375, 6.75, 6.75, 9, 9], rtol=1e-6)


def test_vmap_does_not_copy_what_its_members_share():
    def fn(shared, own):
        return sealed(lambda: (shared.astype(float) * 2, own.astype(float) * 2))

    found = jax.jit(jax.vmap(fn, (None, 0), (None, 0)))(jnp.ones(3), jnp.ones(2))
    assert [np.asarray(own.words).view(float).ravel().tolist() for own in found] == [[2, 2, 2], [2, 2]]


def test_a_compiled_batch_can_be_batched_again():
    def fn(shared, own):
        large = sealed(lambda: (shared.astype(float) + 1e9, own.astype(float) + 1e9))
        return widely(lambda _, given: given[0] - given[1], (), large)

    inner, a, b = jit(jax.vmap(fn, (None, 0))), jnp.arange(2.0), jnp.arange(3.0)
    assert_allclose(jax.vmap(inner, (0, None))(a, b), np.subtract.outer(a, b))


def test_a_result_that_a_batch_shares_may_have_a_derivative_for_each_member():
    @jax.custom_jvp
    def shared(x):
        return jnp.ones(())

    shared.defjvp(lambda primals, tangents: (shared(*primals), primals[0] * tangents[0]))
    each = jax.vmap(lambda x: widely(lambda x, _: shared(x), x, ()))
    assert_allclose(grad(lambda x: each(x).sum())(jnp.arange(3.0)), np.arange(3))


def test_keys_and_complex_numbers_pass_unchanged():
    key, z = jit(lambda *args: sealed(lambda: args))(jax.random.key(3), jnp.complex64(1 + 2j))
    assert key == jax.random.key(3) and z == 1 + 2j


def test_a_derivative_keeps_no_array_alive():
    def fn(x):
        return widely(lambda x, given: x * given.sum(), x, jnp.ones(1237))

    assert grad(fn)(1.0) == jax.jacfwd(fn)(1.0) == 1237
    gc.collect()
    assert not [own for own in jax.live_arrays() if own.shape == (1237,)]


def doubled(x, other=3.0):
    return told_if_differentiated(lambda told, x, other: (x * (1 + bool(told)), other, "text"), x, other)


@pytest.mark.parametrize("wrap", WRAPPERS.values(), ids=WRAPPERS)
def test_work_is_told_if_it_is_differentiated(wrap):
    x, fn = jnp.float32(1), lambda x: doubled(x)[0]
    assert wrap(fn)(x) == 1
    assert grad(wrap(fn))(x) == wrap(grad(fn))(x) == jax.jacfwd(wrap(fn))(x) == 2
    told = lambda x: told_if_differentiated(lambda told, x: x * int(told), x)
    assert wrap(grad(told))(x) == Differentiated.AT_ONCE
    later = wrap not in (WRAPPERS["alone"], mapped)
    assert grad(wrap(told))(x) == (Differentiated.LATER if later else Differentiated.AT_ONCE)
    # The inner derivative passes it by.
    assert grad(lambda x: grad(wrap(lambda z: z * fn(x)))(x))(x) == 2


def test_a_closure_over_traced_values_is_a_constant():
    fn = lambda x, rate: told_if_differentiated(lambda told, x: x * rate * (1 + bool(told)), x, closes=True)
    assert jit(fn)(1.0, 3.0) == 3 and grad(jit(fn))(1.0, 3.0) == jit(grad(lambda x: fn(x, 3 * x)))(1.0) == 6


def test_what_is_concrete_or_passed_through_stays_so():
    def fn(x, other):
        assert doubled(x, other)[1] is other and doubled(x)[1:] == (3.0, "text")
        return is_traced(doubled(x)[0]) * x

    assert jit(fn)(1.0, 2.0) == jit(grad(fn))(1.0, 2.0) == 1
