"""What is read from a kernel's program, and that the reading computes what the user wrote."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrkhs.reading.forms import read_form
from jaxrkhs.reading.replay import run

norm, total = jnp.linalg.norm, jnp.sum
x, z, w = np.random.default_rng(0).uniform(0.5, 2, (3, 6)).astype(np.float32)

DISTANCES = {
    "sum": lambda s, x, z: total((x - z) ** 2) / s,
    "scaled first": lambda s, x, z: total(jnp.square(x / s - z / s)),
    "norm": lambda s, x, z: norm((z - x) / s),
    "squared norm": lambda s, x, z: (norm(x - z) / s) ** 2,
    "dot": lambda s, x, z: jnp.dot(x - z, x - z),
    "opposites": lambda s, x, z: (x - z) @ (z - x),
    "einsum": lambda s, x, z: jnp.einsum("i,i,i", x - z, w, x - z),
    "mean": lambda s, x, z: jnp.mean(jnp.abs(x - z) ** 2.0),
    "weights": lambda s, x, z: (s * w) @ (x - z) ** 2,
    "expanded": lambda s, x, z: x @ x + z @ z - 2 * x @ z,
    "expanded sums": lambda s, x, z: total(x**2) - 2 * total(x * z) + total(z * z),
    "some columns": lambda s, x, z: total((x - z)[1:] ** 2),
    "jitted": jax.jit(lambda s, x, z: total((x - z) ** 2)),
}
# Each with whether it is symmetric.
NEAR_MISSES = {
    "x - 2z": (lambda s, x, z: total((x - 2 * z) ** 2), False),
    "x + z": (lambda s, x, z: total((x + z) ** 2), True),
    "other columns": (lambda s, x, z: total((x[1:] - z[:-1]) ** 2), False),
    "two scales": (lambda s, x, z: total((x / s - z / w) ** 2), False),
    "shifted": (lambda s, x, z: total((x - z - s) ** 2), False),
    "weighted by x": (lambda s, x, z: total(x * (x - z) ** 2), False),
    "cubes": (lambda s, x, z: total((x - z) ** 3), False),
    "sizes": (lambda s, x, z: total(jnp.abs(x - z)), True),
    "wrongly expanded": (lambda s, x, z: x @ x + z @ z - 3 * x @ z, True),
    "half frozen": (lambda s, x, z: total((x - jax.lax.stop_gradient(z)) ** 2), False),
    "rounded": (lambda s, x, z: jnp.floor(total((x - z) ** 2)), True),
}


def read(fn):
    """The form, once its graph is seen to give the function's value."""
    form = read_form(fn, s := np.float32(1.5), x)
    (value,) = run(form.graph.outputs, dict(zip(form.graph.inputs, (s, x, z), strict=True)))
    assert_allclose(value, fn(s, x, z), rtol=1e-5)
    return form


@pytest.mark.parametrize("name", DISTANCES)
def test_each_spelling_of_a_distance_is_read(name):
    form = read(DISTANCES[name])
    assert (len(form.profiles), form.width, form.symmetric, form.stationary) == (1, 1, True, True)


@pytest.mark.parametrize("name", NEAR_MISSES)
def test_a_near_miss_is_not_expanded(name):
    fn, symmetric = NEAR_MISSES[name]
    form = read(fn)
    assert not form.profiles
    assert symmetric or not form.symmetric


@pytest.mark.parametrize("fn", [lambda s, x, z: s * x @ z, lambda s, x, z: total(x * z) ** 2])
def test_an_inner_product_is_read(fn):
    form = read(fn)
    assert [fold.is_product for fold in form.folds] == [True]
    assert form.symmetric and not form.stationary


@pytest.mark.parametrize("fn", [jnp.sort, jnp.cumsum, jnp.fft.fft])
def test_an_operation_with_no_rule_is_unknown(fn):
    assert read_form(lambda s, x, z: total(jnp.abs(fn(x - z))), np.float32(1), x) is None
