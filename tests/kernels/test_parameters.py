"""Kernels as pytrees, and users' functions in the jit cache."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from tests.helpers import rbf, sample, squared

pytestmark = pytest.mark.quick


def test_parameters_are_named_by_path():
    own = rk.kernel(lambda x, z, c, shift: c * (x - shift) @ (z - shift), positive="c", c=2.0, shift=-1.0)
    k = 3 * rk.RBF(0.5) + own + rk.Precomputed(np.eye(2))
    assert rk.parameters(k) == {
        "kernels.0.kernel.lengthscale": 0.5,
        "kernels.0.scale": 3,
        "kernels.1.c": 2,
        "kernels.1.shift": -1,
    }
    free = rk.unconstrain(k)
    assert_allclose(list(rk.parameters(free).values()), [np.log(0.5), np.log(3), np.log(2), -1], rtol=1e-6)
    assert_allclose(list(rk.parameters(rk.constrain(free)).values()), [0.5, 3, 2, -1], rtol=1e-6)
    assert own.c == 2


def test_reprs_show_values():
    assert repr(rk.RBF(0.5)) == "RBF(lengthscale=0.5)"
    assert repr(rk.Matern([0.1, 2]) + rk.Linear()) == "(Matern(lengthscale=[0.1, 2.0], nu=1.5) + Linear())"


def test_optax_recovers_a_lengthscale_through_unconstrain():
    X = sample()[0]
    misfit = lambda free: jnp.mean((rk.gram(rk.constrain(free), X) - rbf(X, lengthscale=0.3)) ** 2)
    optimiser, free = optax.adam(0.1), rk.unconstrain(rk.RBF(1.0))

    def step(carry, _):
        updates, state = optimiser.update(jax.grad(misfit)(carry[0]), carry[1])
        return (optax.apply_updates(carry[0], updates), state), None

    (free, _), _ = jax.lax.scan(step, (free, optimiser.init(free)), length=300)
    assert_allclose(rk.constrain(free).lengthscale, 0.3, rtol=1e-3)


def test_a_network_in_after_has_gradients():
    X, net = sample()[0], eqx.nn.MLP(2, 3, 4, 1, jnp.tanh, key=jax.random.key(0))
    k = rk.RBF().after(net)
    assert all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(k))
    gradient = rk.parameters(jax.grad(lambda k: rk.gram(k, X).sum())(k))

    def naive(net):
        H = jax.vmap(net)(X)
        return jnp.exp(-0.5 * ((H[:, None] - H[None]) ** 2).sum(-1)).sum()

    assert_allclose(gradient["fn.layers.0.weight"], eqx.filter_grad(naive)(net).layers[0].weight, rtol=1e-3)


def test_vmap_over_lengthscales():
    X = np.random.default_rng(0).normal(size=(9, 6)).astype(np.float32)
    stack = jax.vmap(lambda scale: rk.gram(rk.RBF(scale), X))(jnp.array([0.1, 2.0]))
    assert_allclose(stack, [rbf(X, lengthscale=0.1), rbf(X, lengthscale=2)], atol=1e-6)


def test_gradient_reaches_a_closed_over_value():
    total = lambda c: rk.gram(lambda x, z: c**2 * x @ z, [1.0, 2.0]).sum()
    assert_allclose(jax.grad(total)(3.0), 54)


@pytest.mark.parametrize("kind", [float, np.array, jnp.array])
@pytest.mark.parametrize("style", ["kernel", "after"])
@pytest.mark.smoke
def test_a_solution_keeps_what_its_kernel_read(kind, style):
    X, y, _ = sample(n=12)
    width = kind(1.0)
    k = (
        (lambda x, z: jnp.exp(-0.5 * jnp.sum((x - z) ** 2) / width**2))
        if style == "kernel"
        else rk.RBF().after(lambda x: x / width)
    )
    sol = rk.fit(k, X, y, loss=squared, penalty=0.01)
    width *= 3  # In place, for NumPy.
    assert_allclose(sol(X[:5]), rbf(X[:5], X) @ np.asarray(sol.alpha), atol=1e-5)
    assert_allclose(rk.gram(sol.kernel, X), rbf(X), atol=1e-6)
    assert_allclose(rk.gram(k, X), rbf(X, lengthscale=3), atol=1e-6)


@pytest.mark.smoke
def test_constants_inside_nested_jits_are_told_apart():
    for scale in (np.ones(40, "f"), 2 * np.ones(40, "f")):
        feature = jax.jit(lambda x, scale=scale: x * scale)
        assert_allclose(rk.gram(rk.Linear().after(feature), np.ones((1, 40))), [[scale @ scale]])


@pytest.mark.smoke
def test_an_unchanged_lambda_compiles_once(compilations):
    X = sample()[0]
    for _ in range(2):
        compilations.clear()
        rk.gram(lambda x, z: jnp.exp(x @ z), X)
    assert compilations == []


@pytest.mark.smoke
def test_a_subclass_is_frozen_too():
    class Louder(rk.RBF):
        def evaluate(self, x, z):
            return gain * super().evaluate(x, z)

    X, gain = sample(n=5)[0], 2
    f = rk.Function(Louder(0.5), X, np.ones(5))
    gain = 3
    assert_allclose(f(X[:3]), 2 * rbf(X[:3], X, 0.5).sum(1), rtol=1e-5)
    assert_allclose(rk.gram(Louder(0.5) + 0.0, X), 3 * rbf(X, lengthscale=0.5), atol=1e-5)
    assert rk.parameters(f.kernel) == {"lengthscale": f.kernel.lengthscale}


def test_what_is_not_a_parameter_is_not_trained():
    columns = np.array([1, 0])
    frozen = rk.Function(rk.RBF().after(lambda x: x[columns]), sample()[0], sample()[1]).kernel
    assert jax.grad(lambda k: rk.gram(k, sample()[0]).sum())(frozen).kernel.lengthscale > 0
    free = rk.unconstrain(2 * rk.Precomputed(np.eye(3)))
    gradient = jax.grad(lambda free: rk.gram(rk.constrain(free), [0, 1]).sum())(free)
    assert not np.any(gradient.kernel.K)
    assert_allclose(gradient.scale, 4, rtol=1e-6)


def test_kernels_of_one_function_stack():
    fn = lambda x, z, c: c * x @ z
    stack = jax.tree.map(lambda *leaves: jnp.stack(leaves), rk.kernel(fn, c=1.0), rk.kernel(fn, c=2.0))
    assert_allclose(jax.vmap(lambda k: k(2.0, 3.0))(stack), [6, 12])
