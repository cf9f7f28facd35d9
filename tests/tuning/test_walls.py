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
ROUNDING = r"search was stopped by rounding.*more digits than float32.*jax_enable_x64"


def tune(targets, points=X, **options):
    return rk.tune(rk.RBF(0.5), points, targets, **({"loss": squared, "penalty": 1e-2} | options))


@pytest.mark.parametrize(
    "options",
    [
        {"criterion": "evidence"},
        pytest.param({"criterion": "loo"}, marks=pytest.mark.slow),
    ],
)
def test_a_search_that_rounding_stops_warns(options):
    with pytest.warns(rk.ConvergenceWarning, match=ROUNDING):
        tune(series, **options)


def test_fits_that_converge_with_few_digits_are_a_wall_too():
    with pytest.warns(rk.ConvergenceWarning, match=ROUNDING):
        tune(np.sin(2 * t) + 1e-3 * noise + 30, folds=2)


@pytest.mark.slow
def test_float64_passes_the_wall(request):
    with pytest.warns(rk.ConvergenceWarning, match=ROUNDING):
        stopped = tune(series, criterion="evidence")
    request.getfixturevalue("float64")
    assert tune(series, criterion="evidence").tuning.score < stopped.tuning.score - 10


@pytest.mark.parametrize("criterion", ["cv", "evidence"])
def test_a_column_that_rounding_hides_is_not_missed_in_silence(criterion):
    i = np.arange(N)
    points, options = np.column_stack([i % 2, 300.0 + 10 * (7 * i % N)]), {"loss": squared, "penalty": 1e-2}
    targets, options = 2 * points[:, 0] + 0.1 * noise, options | {"intercept": True, "criterion": criterion}
    with pytest.warns(rk.ConvergenceWarning, match="rounding"):
        rk.tune(rk.Linear(), points, targets, **options)
    scaled = (points - points.mean(0)) / points.std(0)
    assert np.std(rk.tune(rk.Linear(), scaled, targets, **options)(scaled) - targets) < 0.12


def test_a_bound_short_of_the_wall_ends_the_warning():
    assert tune(series, criterion="evidence", bounds={"penalty": (1e-5, None)}).lam < 1.01e-5


def test_a_start_beyond_the_wall_is_approached():
    options = {"criterion": "evidence", "freeze": "lengthscale", "max_steps": 1}
    with pytest.warns(rk.ConvergenceWarning, match=ROUNDING):
        sol = tune(np.sin(2 * t), penalty=1e-12, **options)
    assert sol.lam < 1e-6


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
    with pytest.warns(rk.ConvergenceWarning, match="is approximate.*rounding.*jax_enable_x64"):
        assert np.isfinite(tune(targets, points, folds=2, max_steps=2).tuning.score)
