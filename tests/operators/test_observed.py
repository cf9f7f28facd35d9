"""K for functionals, against formulas that use no autodiff."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from jaxrkhs.api.arguments import Arguments
from jaxrkhs.operators.observed.stencil import find_stencil
from tests.api.observed import SCALE, line, rbf_block, squared


def design(kernel, X, observe):
    loss = lambda y, f: jnp.sum(f**2)
    return Arguments(kernel, X, np.zeros(len(X)), loss, None, False, None, observe=observe).pose().design


def derivative(order):
    def observe(f, x):
        for _ in range(order):
            f = jax.grad(f)
        return f(x)

    return observe


@pytest.mark.quick
@pytest.mark.parametrize(
    "total",
    [
        lambda f, t: f(t[0]) + f(t[1]) + f(t[2]),
        lambda f, t: jax.vmap(jax.jit(f))(t).sum(),
        lambda f, t: jax.lax.map(jax.checkpoint(f), t).sum(),
        lambda f, t: jax.lax.fori_loop(0, 3, lambda i, s: s + f(t[i]), 0.0),
        lambda f, t: jax.lax.cond(t[0] > 0, lambda: jax.vmap(f)(t).sum(), lambda: 0.0),
    ],
    ids=["plain", "vmap", "map", "loop", "cond"],
)
@pytest.mark.smoke
def test_a_stencil_sees_through_transformations(total):
    x, nodes = np.array([0.5, 2.0]), np.array([1.0, 2, 3])
    points, weights, shape = find_stencil(lambda f, x: x * total(jax.grad(f), x * nodes), x, None, None)
    assert shape == () and list(points) == [1]
    assert_allclose(points[1][..., 0], np.outer(x, nodes))
    assert_allclose(weights[1].reshape(2, 3), np.outer(x, np.ones(3)))


@pytest.mark.quick
def test_the_stored_and_the_factored_matrix_are_the_formula():
    x, v, _ = line(12)
    own = design(rk.RBF(SCALE), x, lambda f, x: x * f(x / 2) - f(x) + 0.1 * derivative(2)(f, x))
    atoms = [(x, x / 2, 0), (-1 + 0 * x, x, 0), (0.1 + 0 * x, x, 2)]
    K = sum(np.outer(w, u) * rbf_block(a, i, b, j) for w, a, i in atoms for u, b, j in atoms)
    assert_allclose(own.build(0, None)[0].span.K, K, atol=1e-5)
    assert_allclose(own.matvec(jnp.asarray(v)), K @ v, atol=3e-5)


@pytest.mark.parametrize(
    ("kernel", "order", "at_zero"),
    [
        (rk.Matern(2.0, 1.5), 1, 3 / 4),
        (rk.Matern(2.0, 2.5), 2, 25 / 16),
        pytest.param(rk.Matern(2.0, 2.5), 1, 5 / 12, marks=pytest.mark.slow),
        pytest.param(rk.RationalQuadratic(2.0, 3.0), 2, 4 / 16, marks=pytest.mark.slow),
        pytest.param(rk.Periodic(2.0, 2 * np.pi), 1, 1 / 4, marks=pytest.mark.slow),
        pytest.param(rk.RBF(2.0), 3, 15 / 64, marks=pytest.mark.slow),
    ],
)
def test_radial_derivatives_are_right_at_zero_distance_and_near_it(kernel, order, at_zero):
    """The values are the Taylor coefficients of each profile."""
    x = np.array([0, 0, 1e-30, 1e-17, 1e-12, 1e-9, 3e-7, 1e-6], "f")
    assert_allclose(design(kernel, x, derivative(order)).matrix(), np.full((8, 8), at_zero), rtol=1e-5)


@pytest.mark.parametrize(
    ("kernel", "order"),
    [
        (rk.Matern(1.0, 0.5), 1),
        (lambda x, z: jnp.exp(-jnp.sum(jnp.abs(x - z))), 1),
        *(
            pytest.param(*pair, marks=pytest.mark.slow)
            for pair in [
                (rk.Matern(1.0, 1.5), 2),
                (rk.Matern(1.0, 2.5), 3),
                (rk.Laplacian(), 1),
                (rk.Brownian(), 1),
                (rk.RBF() + 1e-2 * rk.Matern(1.0, 0.5), 1),
                (rk.RBF() + (lambda x, z: 0.1 * jnp.all(x == z)), 1),
                (lambda x, z: (1 + jnp.linalg.norm(x - z)) * jnp.exp(-jnp.linalg.norm(x - z)), 1),
            ]
        ),
    ],
)
def test_a_kernel_that_is_too_rough_is_refused(kernel, order):
    x = line(12)[0] + 1
    with pytest.raises(ValueError, match=f"too rough for a derivative of order {order}"):
        design(kernel, x, derivative(order)).build(0, None)


@pytest.mark.slow
@pytest.mark.parametrize(
    "kernel",
    [
        rk.RBF().on(0) * rk.Matern(1.0, 0.5).on(1),
        lambda x, z: jnp.exp(-jnp.sum((x - z) ** 2)),
        lambda x, z: (x @ z) ** 2,
    ],
)
def test_only_the_directions_that_are_used_need_be_smooth(kernel):
    X, y = np.stack(line(12)[:2], 1), line(12)[1]
    X[0] = 0
    assert rk.fit(kernel, X, y, loss=squared, observe=lambda f, x: jax.grad(f)(x)[0], penalty=0.1).converged


@pytest.mark.slow
def test_a_rough_kernel_under_jit_gives_nan():
    x, y, _ = line(12)
    fit = lambda scale: rk.fit(
        rk.Matern(scale, 0.5), x, y, loss=squared, observe=derivative(1), penalty=0.1, warn=False
    )
    assert jax.jit(fit)(1.0).status == rk.Status.INVALID


@pytest.mark.slow
def test_differences_that_cancel_count_in_the_gap():
    (x, noise, _), h = line(), np.float32(2**-9)
    y = np.cos(3 * x) + 0.1 * noise
    sol = rk.fit(rk.RBF(SCALE), x, y, loss=squared, observe=lambda f, x: (f(x + h) - f(x)) / h, penalty=1e-2)
    G = lambda a, b: rbf_block(a, 0, b, 0) / float(h) ** 2
    K, alpha = G(x + h, x + h) - G(x + h, x) - G(x, x + h) + G(x, x), np.asarray(sol.alpha, float)
    J = lambda alpha: np.mean((y - K @ alpha) ** 2) + 1e-2 * alpha @ K @ alpha
    assert sol.converged and J(alpha) - J(np.linalg.solve(K + 0.4 * np.eye(40), y)) <= sol.gap
