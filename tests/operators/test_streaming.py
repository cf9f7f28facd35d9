"""Fits, gradients and tuning that never store K give the results of those that do."""

import jax
import numpy as np
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from jaxrkhs.linalg import blocks
from tests.helpers import N, hinge, jit, sample, squared

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("n", "lam", "small"), [(63, 1e-3, 12e3), pytest.param(5000, 1e-5, 5e7, marks=pytest.mark.full)]
)
def test_settled_rows_are_exactly_zero_stored_or_streamed(n, lam, small, monkeypatch):
    monkeypatch.setattr(blocks, "_LONG", n)  # No other test has this n, so the products skip zeros.
    X, y, _ = sample("signs", n=n)
    stored, streamed = (
        rk.fit(rk.RBF(), X, y, loss=hinge, penalty=lam, intercept=True, memory=memory)
        for memory in (None, small)
    )
    assert -streamed.gap <= stored.objective - streamed.objective <= stored.gap
    for sol in (stored, streamed):
        beyond = np.asarray(y * sol(X) > 1.5)
        assert sol.converged and beyond.mean() > 0.3
        assert np.mean(np.asarray(sol.alpha)[beyond] == 0) > 0.99


@pytest.mark.parametrize("options", [{}, {"centers": 500}])
def test_a_gradient_stays_within_the_memory(options):
    X, y, _ = sample(n=100_000)
    score = lambda k: rk.fit(k, X, y, loss=squared, penalty=1e-4, memory=2**27, **options)(X[:9]).sum()
    compiled = jit(jax.grad(score)).lower(rk.RBF()).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 2**27 + 2**27  # K itself takes 40 GB.


def test_tuning_streams_and_ends_with_a_fit_on_its_centres():
    X, y, _ = sample()
    tune = lambda **options: rk.tune(
        rk.RBF(), X, y, loss=squared, penalty=1e-3, folds=3, max_steps=5, **options
    )
    stored, streamed, restricted = tune(), tune(memory=4 * N * N), tune(centers=12)
    assert_allclose(streamed.tuning.score, stored.tuning.score, rtol=1e-3)
    assert_allclose(streamed(X), stored(X), atol=0.02)
    direct = rk.fit(restricted.kernel, X, y, loss=squared, penalty=restricted.penalty, centers=12)
    assert restricted.status == rk.Status.RESTRICTED
    assert_allclose(restricted(X), direct(X), atol=1e-3)
