"""Users' rules for derivatives, which JAX traces late, keep full precision on a GPU."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from jaxrkhs.core.capture import capture
from tests.helpers import sample
from tests.operators.test_gram import assert_full_precision

W = np.array([[2.0, 1.0], [1.0, 3.0]])


@jax.custom_jvp
def forward(x):
    return jnp.exp(x @ W @ x / 8)


forward.defjvp(lambda x, dx: (forward(*x), forward(*x) * (x[0] @ W @ dx[0]) / 4))


@jax.custom_vjp
def reverse(x):
    return jnp.exp(x @ W @ x / 8)


reverse.defvjp(lambda x: (reverse(x), reverse(x) * (W @ x)), lambda slope, g: (slope @ (g * jnp.eye(2)) / 4,))


@pytest.mark.quick
@pytest.mark.parametrize("fn", [forward, reverse])
def test_rules_keep_their_values_and_full_precision_at_any_depth_and_order(fn, dtype):
    def nested(fn, x):
        return jax.lax.cond(x[0] > 0, jax.jit(fn), jnp.sum, x) + jax.checkpoint(fn)(2 * x)

    x = np.array([0.5, -0.25], dtype)
    ours = jax.jit(jax.jacrev(jax.grad(capture(lambda x: nested(fn, x), x))))
    assert_full_precision(ours, x)
    by_formula = lambda x: np.exp(x @ W @ x / 8) * (W / 4 + np.outer(W @ x, W @ x) / 16)
    assert_allclose(ours(x), by_formula(x) + 4 * by_formula(2 * x), rtol=16 * np.finfo(dtype).eps)


@pytest.mark.parametrize("fn", [forward, reverse])
@pytest.mark.parametrize("whole_fit", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_rules_in_kernels_losses_and_penalties_use_full_precision_on_cuda(fn, whole_fit):
    X, y, _ = sample()

    def value(X, y):
        loss, penalty = lambda y, f: fn(jnp.stack([y - f, f])), lambda r: fn(r * jnp.ones(2))
        kernel = lambda x, z: fn(x[:2] + z[:2])
        if whole_fit:
            return rk.fit(kernel, X, y, loss=loss, penalty=penalty, warn=False).objective
        return rk.objective(kernel, X, y, y, loss=loss, penalty=penalty)

    assert_full_precision(jax.jit(jax.grad(value, (0, 1))), X, y)


@pytest.mark.smoke
def test_a_rule_still_learns_which_arguments_do_not_move():
    def rule(args, tangents):
        assert isinstance(tangents[1], jax.custom_derivatives.SymbolicZero)
        return root(*args), tangents[0]

    root, one = jax.custom_jvp(lambda a, b: a + jnp.sqrt(b)), np.float32(1)
    root.defjvp(rule, symbolic_zeros=True)
    assert jax.grad(capture(root, one, one))(one, 0 * one) == 1
