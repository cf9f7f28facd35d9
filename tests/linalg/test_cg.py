"""Conjugate gradients, on matrices with known spectra."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxrkhs.linalg.cg import ConjugateGradients, Progress

rng = np.random.default_rng(0)
U, b = np.linalg.qr(rng.normal(size=(30, 30)))[0], rng.normal(size=30)


def solver(A, inverse=None, **options):
    """Both x and A x ride along."""
    is_enough = lambda estimate, right: jnp.linalg.norm(estimate.residual) <= 1e-9 * jnp.linalg.norm(right)
    precondition = lambda v: v if inverse is None else inverse @ v
    return ConjugateGradients(lambda v: (A @ v, (v, A @ v)), precondition, is_enough, **options)


def begin():
    return Progress.begin((jnp.zeros(30), jnp.zeros(30)), jnp.asarray(b))


@pytest.mark.parametrize("smooth", [False, True])
def test_it_takes_one_step_for_each_distinct_eigenvalue(smooth, float64):
    A = U * np.resize([1.0, 3, 10, 40], 30) @ U.T
    last = solver(A, smooth=smooth).run(begin())
    assert last.steps == 4
    assert_allclose(last.best.x, [np.linalg.solve(A, b), b], atol=1e-8)
    assert solver(A, np.linalg.inv(A)).run(begin()).steps == 1


def test_smoothed_residuals_never_rise_and_a_pause_changes_nothing(float64):
    cg, states = solver(U * np.geomspace(1, 1e4, 30) @ U.T, smooth=True, max_steps=12), [begin()]
    while not states[-1].done:
        states.append(cg.run(states[-1], 3))
    plain, smoothed = (np.linalg.norm([s[i].residual for s in states], axis=1) for i in (0, 1))
    assert len(states) == 5 and np.any(np.diff(plain) > 0) and np.all(np.diff(smoothed) <= 0)
    assert_allclose(states[-1].best.x, cg.run(begin()).best.x, rtol=1e-6)


def test_it_stops_where_it_is_on_a_matrix_that_is_not_definite():
    last = solver(-np.eye(30, dtype=np.float32)).run(begin())
    assert last.steps == 1
    assert_array_equal(last.best.x, 0)
