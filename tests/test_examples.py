"""The examples of the manual, on real data."""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy.special import ndtr

import jaxrkhs as rk
from bench import datasets
from tests.helpers import real_data

PAGE = (Path(__file__).parents[1] / "docs/examples.md").read_text(encoding="utf-8")
SETUP, COUNTS, CENSORED, QUANTILES, SCALE, TOBIT, ONE_CLASS, COX, SOFTMAX = re.findall(
    r"```python\n(.*?)```", PAGE, re.DOTALL
)


@pytest.fixture
def run(monkeypatch):
    def run(block, data, *names):
        real_data(data)
        monkeypatch.setenv("JAXRKHS_DATA", str(datasets.FOLDER))
        assert block.count("\n") <= 10
        exec(SETUP + block, found := {})
        return (found[name] for name in names)

    return run


def test_counts_with_exposure(run):
    cars, train, expected, y = run(COUNTS, "car_claims", "cars", "train", "expected", "y")
    score = lambda mean: np.mean(mean - cars["y"][~train] * np.log(mean))
    assert score(expected) < score(cars["exposure"][~train] * y["count"].sum() / y["exposure"].sum())
    assert abs(expected.sum() / cars["y"][~train].sum() - 1) < 0.1


def test_censored_regression(run):
    work, latent = run(CENSORED, "mroz_tobit", "work", "latent")
    assert abs(ndtr(-np.asarray(latent) / 1100).mean() - work["censored"].mean()) < 0.04
    assert latent[work["censored"]].mean() < 0 < latent[~work["censored"]].mean()


@pytest.mark.full
def test_quantiles_do_not_cross_and_predict_as_well_as_separate_fits(run):
    X, y, tau, grid, bands, options = run(QUANTILES, "mcycle", "X", "y", "tau", "grid", "bands", "options")
    assert np.diff(bands).min() >= -1e-4
    fit = lambda weights, **more: rk.fit(rk.RBF(0.4), X, y, weights=weights, **options, **more)
    assert np.diff(fit(None)(grid)).min() < -1e-2
    totals, tau = np.zeros(2), np.asarray(tau)
    for seed in range(3):
        for held in np.random.default_rng(seed).permutation(len(y)) % 5 == np.arange(5)[:, None]:
            # Without the constraint, the outputs are fitted separately.
            for j, sol in enumerate([fit(~held, constraints=[rk.constraints.Ordered(grid)]), fit(~held)]):
                e = y[held, None] - np.asarray(sol(X[held]))
                totals[j] += np.maximum(tau * e, (tau - 1) * e).sum() / (3 * len(y) * len(tau))
    print("held-out pinball loss, ordered and separate", totals)
    assert totals[0] <= totals[1]


@pytest.mark.full
def test_tobit_estimates_its_noise(run, float64):
    (sigma,) = run(TOBIT, "mroz_tobit", "sigma")
    assert abs(sigma - 1130.26) < 0.01


@pytest.mark.full
def test_tobit_with_a_basis_in_float32(run):
    block = TOBIT.replace("rk.Linear()", "rk.Constant(0)").replace("y=0", "y=1, basis=[lambda x: x, None]")
    (sigma,) = run(block, "mroz_tobit", "sigma")
    assert abs(sigma - 1130.26) < 0.01


@pytest.mark.full
def test_one_class(run):
    from sklearn.svm import OneClassSVM

    X, rho, unusual = run(ONE_CLASS, "mcycle", "X", "rho", "unusual")
    theirs = OneClassSVM(gamma=0.5, nu=0.1, tol=1e-9).fit(X)
    assert abs(rho - theirs.offset_[0] / (0.1 * len(X))) < 1e-3 and 0 < unusual.mean() <= 0.1


@pytest.mark.full
def test_survival(run):
    sol, ratio = run(COX, "mcycle", "sol", "hazard_ratio")
    assert sol.converged and 0.45 < ratio < 0.6


def test_mean_and_scale(run):
    sol, y, mean, sd = run(SCALE, "mcycle", "sol", "y", "mean", "sd")
    assert sol.status is rk.Status.STATIONARY
    assert abs(np.std((y - mean) / sd) - 1) < 0.01
    assert sd[:10].mean() < 0.1 * sd[80:100].mean()  # The impact comes after the first rows.


@pytest.mark.full
def test_softmax_on_letter(run):
    sol, error = run(SOFTMAX, "letter", "sol", "error")
    assert len(sol.alpha) == 16000
    assert error <= 0.0275
