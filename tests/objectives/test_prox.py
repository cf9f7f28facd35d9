"""The prox of a lambda against closed forms, and the lines that it puts below the loss."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.special import lambertw

from jaxrkhs.objectives.prox import shift_line
from jaxrkhs.objectives.recording import record_loss
from jaxrkhs.objectives.search import line_search

y, z = np.random.default_rng(0).normal(size=(2, 64)).astype(np.float32).astype(float)
soft = lambda v, t: np.sign(v) * np.maximum(np.abs(v) - t, 0)
# Each loss, and the minimiser of loss(y, p) + rho (p − z)² / 2.
PROXES = {
    "squared": (lambda y, f: (y - f) ** 2, lambda rho: (2 * y + rho * z) / (2 + rho)),
    "absolute": (lambda y, f: jnp.abs(y - f), lambda rho: y + soft(z - y, 1 / rho)),
    "exponential": (lambda y, f: jnp.exp(f), lambda rho: z - lambertw(np.exp(z) / rho).real),
    "interval": (lambda y, f: jnp.where(jnp.abs(f) <= 0.5, 0, jnp.inf), lambda rho: np.clip(z, -0.5, 0.5)),
}


def search(loss, rho, direction=0.0, z=z):
    term, column = record_loss(loss, y, None, 64, None), lambda v: jnp.asarray(v + np.zeros(64), float)
    line = shift_line(column(direction), 1)
    return line_search(term, column(z), column(0), column(rho), column(1)[0], line)


@pytest.mark.parametrize("name", PROXES)
def test_the_prox_is_its_closed_form_and_its_line_lies_below_the_loss(name, dtype):
    (loss, exact), eps = PROXES[name], np.finfo(dtype).eps
    for rho in (1e-3, 1.0, 1e3):
        _, cut = search(loss, rho)
        assert_allclose(cut.point, exact(rho), atol=64 * eps)
        assert_allclose(cut.slope, rho * (z - exact(rho)), atol=64 * eps * max(rho, 1))
        for f in np.linspace(-3, 3, 13):
            line = cut.value + cut.slope * (f - cut.point) - jnp.abs(cut.slope - cut.tangent) * cut.width
            assert np.all(line <= loss(y, f) + 256 * eps * (1 + np.abs(line)))


def test_kinks_and_the_ends_of_the_domain_are_marked(dtype):
    _, cut = search(PROXES["absolute"][0], 1.0)
    kink = np.abs(z - y) < 1
    assert np.array_equal(np.isinf(cut.curvature), kink) and not cut.wall.any()
    assert np.all(cut.low[kink] == -1) and np.all(cut.high[kink] == 1)
    _, cut = search(PROXES["interval"][0], 1.0)
    assert np.array_equal(cut.wall, np.sign(z) * (np.abs(z) > 0.5)) and not cut.undefined.any()


def test_the_search_along_a_constant_finds_the_mean_and_the_median(dtype):
    assert_allclose(search(PROXES["squared"][0], 1.0, 1.0)[0], np.mean(y - z), atol=16 * np.finfo(dtype).eps)
    low, high = np.sort(y)[31:33]
    assert low <= search(PROXES["absolute"][0], 1e4, 1.0, z=0)[0] <= high
