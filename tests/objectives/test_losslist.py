"""A list of n different functions."""

import cvxpy as cp
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from jaxrkhs.objectives.losslist import merge_losses
from tests.helpers import N, optimum, rbf, sample

X, y, _ = sample()
KINDS = [
    (lambda t: lambda f: (f - t) ** 2, lambda t, f: (f - t) ** 2),
    (lambda t: lambda f: jnp.abs(f - float(t)), lambda t, f: cp.abs(f - t)),
    (lambda t: lambda f: jax.nn.softplus(f * jnp.asarray(t)), lambda t, f: cp.logistic(f * t)),
    (lambda t: lambda f: jax.nn.relu(np.array([t, 2]) - f).sum(), lambda t, f: cp.pos(t - f) + cp.pos(2 - f)),
    (lambda t: lambda f: (f - t) ** 4, lambda t, f: (f - t) ** 4),
    (lambda t: lambda f: t, lambda t, f: t + 0 * f),
]
losses = [KINDS[i % 6][0](t) for i, t in enumerate(y)]


@pytest.mark.quick
def test_different_functions_match_cvxpy(dtype):
    sol = rk.fit(rk.RBF(), X, None, loss=losses, penalty=1e-2, intercept=True)
    convex = lambda f: cp.hstack([KINDS[i % 6][1](float(t), f[i]) for i, t in enumerate(y)])
    assert_allclose(sol.objective, optimum(rbf(X), convex, 1e-2, intercept=True), rtol=1e-5)


def test_functions_that_differ_only_in_constants_share_a_program():
    _, (kinds, _) = merge_losses(losses, None, N, jax.ShapeDtypeStruct((), np.float32))
    assert kinds.tolist() == [i % 6 for i in range(N)]


def test_constants_inside_jitted_functions_are_told_apart():
    own = [jax.jit(lambda f, t=t: jnp.sum((f - np.array([t, t])) ** 2)) for t in (1.0, 2.0, 4.0)]
    sol = rk.fit(rk.RBF(0.01), [0, 1, 2], None, loss=own, penalty=1e-6)
    assert_allclose(sol([0, 1, 2]), [1, 2, 4], atol=1e-3)


def test_a_variable_that_was_not_bound_warns():
    with pytest.warns(UserWarning, match="t=t"):
        rk.fit(rk.RBF(), X, None, loss=[lambda f: (f - t) ** 2 for t in y], penalty=1e-2)  # noqa: B023


@pytest.mark.parametrize(
    ("targets", "loss", "message"),
    [
        (y, losses, "Pass y=None"),
        (None, losses[1:], "48 rows, but loss has 47"),
        (None, [*losses[1:], lambda y, f: f], r"loss\[47\] failed"),
        (None, [*losses[1:], lambda f: max(f, 0)], "loss uses Python"),
        (None, [*losses[1:], lambda f: jnp.log(-1 - f**2)], "returned nan for row 47"),
    ],
)
def test_bad_lists_are_named(targets, loss, message):
    with pytest.raises((ValueError, TypeError), match=message):
        rk.fit(rk.RBF(), X, targets, loss=loss, penalty=1e-2)
