"""`tune` reaches the score that more digits would give, or says what stopped it."""

import numpy as np
import pytest

import jaxrkhs as rk
from jaxrkhs.tuning.criterion import Fitter
from tests.helpers import N, sample, squared

# The shape of `sample`, so that the compiled programs are shared with the other tests.
t = np.linspace(0, 3, N)
X, noise = np.column_stack([t, 0 * t]), np.random.default_rng(0).normal(size=N)
series = 30 * t + np.sin(2 * t) + 0.03 * noise  # A trend that dwarfs its cycle and its noise.


def tune(targets, points=X, **options):
    return rk.tune(rk.RBF(0.5), points, targets, **({"loss": squared, "penalty": 1e-2} | options))


@pytest.mark.parametrize("criterion", ["evidence", pytest.param("loo", marks=pytest.mark.slow)])
def test_a_trend_that_dwarfs_the_noise_gets_the_score_of_float64(criterion, request):
    sol = tune(series, criterion=criterion)
    assert np.std(sol(X) - series) < 0.04
    request.getfixturevalue("float64")
    assert sol.tuning.score == pytest.approx(float(tune(series, criterion=criterion).tuning.score), rel=1e-2)


def test_an_offset_that_dwarfs_the_noise_is_no_wall():
    assert tune(np.sin(2 * t) + 1e-3 * noise + 30, folds=2).tuning.score < 1e-5


@pytest.mark.parametrize("criterion", ["cv", "evidence"])
def test_a_small_column_beside_a_large_one_is_not_missed(criterion):
    i = np.arange(N)
    points, options = np.column_stack([i % 2, 300.0 + 10 * (7 * i % N)]), {"loss": squared, "penalty": 1e-2}
    targets, options = 2 * points[:, 0] + 0.1 * noise, options | {"intercept": True, "criterion": criterion}
    assert np.std(rk.tune(rk.Linear(), points, targets, **options)(points) - targets) < 0.12


def test_a_bound_holds_the_penalty_back():
    assert tune(series, criterion="evidence", bounds={"penalty": (1e-5, None)}).lam < 1.01e-5


def test_a_start_beyond_the_wall_is_approached():
    options = {"criterion": "evidence", "freeze": "lengthscale", "max_steps": 1}
    assert tune(np.sin(2 * t), penalty=1e-24, **options).lam < 1e-12


@pytest.mark.parametrize("criterion", ["cv", "evidence"])
def test_no_warning_if_more_digits_would_gain_nothing_that_matters(criterion):
    assert tune(np.sin(2 * t) + 0.1 * noise, criterion=criterion).converged


def failing(monkeypatch, when, status):
    fit = Fitter.__call__
    patched = lambda self, model, *rest: status if when(model, rest[-1]) else fit(self, model, *rest)
    monkeypatch.setattr(Fitter, "__call__", patched)


def test_a_wall_of_another_kind_is_named(monkeypatch):
    failing(monkeypatch, lambda model, rough: model.penalty.lam < 0.05, rk.Status.MAX_STEPS)
    with pytest.warns(rk.ConvergenceWarning, match="stopped by failing fits.*reached max_steps.*bounds"):
        tune(np.sin(2 * t), penalty=0.1, folds=2)


def test_a_score_that_stays_approximate_warns(monkeypatch):
    failing(monkeypatch, lambda model, rough: not rough, rk.Status.PRECISION)
    points, targets, _ = sample()
    with pytest.warns(rk.ConvergenceWarning, match="is approximate.*rounding"):
        assert np.isfinite(tune(targets, points, folds=2, max_steps=2).tuning.score)
