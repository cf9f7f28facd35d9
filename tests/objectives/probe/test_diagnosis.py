"""The probes tell a lambda's kind, and measure its scales."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose

from jaxrkhs.objectives.probe.diagnosis import diagnose
from jaxrkhs.objectives.recording import record_loss
from tests.helpers import CASES

y = np.random.default_rng(0).normal(size=64).astype(np.float32) + 3
probe = lambda loss, y=y, intercept=True: diagnose(record_loss(loss, y, None, 64, None), intercept)


@pytest.mark.parametrize(
    ("loss", "kind", "sharp", "quadratic"),
    [
        (CASES["squared"].loss, "CONVEX", False, True),
        (CASES["absolute"].loss, "CONVEX", True, False),
        (CASES["poisson"].loss, "CONVEX", False, False),
        (lambda y, f: jnp.log1p((y - f) ** 2), "NONCONVEX", True, False),
        (lambda y, f: jnp.minimum(jnp.abs(y - f), 1e6), "NONCONVEX", True, False),  # It bends only far out.
        (lambda y, f: jnp.where(jnp.abs(y - f) > 0.5, 1.0, 0.0), "DISCONTINUOUS", True, False),
    ],
)
def test_the_kind_of_a_scalar_loss_is_told(loss, kind, sharp, quadratic, precision):
    found = probe(loss)
    assert (found.kind.name, found.survey.sharp, found.survey.quadratic) == (kind, sharp, quadratic)


@pytest.mark.parametrize("scale", [1e-6, 1, 1e6])
def test_the_survey_of_the_squared_loss_is_its_closed_form_in_any_units(scale, dtype):
    survey, spread = probe(CASES["squared"].loss, scale * y).survey, np.mean(np.abs(y - y.mean()))
    found = survey.constant / scale, survey.start / scale**2, survey.slope / scale, survey.distance / scale
    assert_allclose(found, [y.mean(), y.var(), 2 * spread, spread / 2], rtol=1e-4)
    assert abs(survey.floor) <= 1e-10 * scale**2 and not survey.trivial


def test_the_floor_is_the_mean_of_the_least_losses():
    assert_allclose(probe(CASES["poisson"].loss).survey.floor, np.mean(y - y * np.log(y)), rtol=1e-5)
    assert probe(CASES["poisson"].loss, -y, intercept=False).survey.floor == -np.inf
    assert probe(CASES["squared"].loss, 0 * y + 2).survey.trivial
