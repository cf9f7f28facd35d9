"""The examples of the manual, on real data."""

import re
from pathlib import Path

import numpy as np
import pytest
from scipy.optimize import minimize
from scipy.special import log_ndtr, ndtr
from sklearn.linear_model import LogisticRegression

import jaxrkhs as rk
from bench import datasets
from tests.helpers import features, rbf, real_data

PAGE = (Path(__file__).parents[1] / "docs/examples.md").read_text(encoding="utf-8")
SETUP, COUNTS, CENSORED, QUANTILES, SCALE, TOBIT, ONE_CLASS, COX, SOFTMAX = re.findall(
    r"```python\n(.*?)```", PAGE, re.DOTALL
)


def steps(step):
    """Every row, with -m full; and one in every `step`."""
    cases = [pytest.param(1, marks=pytest.mark.full), pytest.param(step, marks=pytest.mark.slow)]
    return pytest.mark.parametrize("step", cases)


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(block, data, *names, step=1):
        """On one row in every `step`."""
        real_data(data)
        if step > 1:
            with np.load(datasets.FOLDER / f"{data}.npz") as whole:
                np.savez(tmp_path / data, **{key: own[::step] for key, own in whole.items()})
        monkeypatch.setenv("JAXRKHS_DATA", str(tmp_path if step > 1 else datasets.FOLDER))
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


@steps(3)
def test_quantiles_do_not_cross_and_predict_as_well_as_separate_fits(run, step):
    names = "X", "y", "tau", "grid", "bands", "options"
    X, y, tau, grid, bands, options = run(QUANTILES, "mcycle", *names, step=step)
    assert np.diff(bands).min() >= -1e-4
    fit = lambda weights, **more: rk.fit(rk.RBF(0.4), X, y, weights=weights, **options, **more)
    assert np.diff(fit(None)(grid)).min() < -1e-2
    totals, tau = np.zeros(2), np.asarray(tau)
    for seed in range(3 // step):
        for held in np.random.default_rng(seed).permutation(len(y)) % 5 == np.arange(5)[:, None]:
            # Without the constraint, the outputs are fitted separately.
            for j, sol in enumerate([fit(~held, constraints=[rk.constraints.Ordered(grid)]), fit(~held)]):
                e = y[held, None] - np.asarray(sol(X[held]))
                totals[j] += np.maximum(tau * e, (tau - 1) * e).sum() / (3 // step * len(y) * len(tau))
    print("held-out pinball loss, ordered and separate", totals)
    assert totals[0] <= totals[1]


def assert_likeliest(step, sigma, X, y):
    def minus_log_likelihood(w):
        score = (y["hours"] - w[0] - X @ w[1:-1]) * np.exp(-w[-1])
        return np.where(y["censored"], -log_ndtr(score), score**2 / 2 + w[-1]).mean()

    best = minimize(minus_log_likelihood, np.zeros(X.shape[1] + 2), jac="3-point", tol=1e-10)
    assert abs(sigma - (1130.26 if step == 1 else 1000 * np.exp(best.x[-1]))) < 0.01


@steps(12)
def test_tobit_estimates_its_noise(run, step, float64):
    assert_likeliest(step, *run(TOBIT, "mroz_tobit", "sigma", "X", "y", step=step))


@steps(12)
def test_tobit_with_a_basis_in_float32(run, step):
    block = TOBIT.replace("rk.Linear()", "rk.Constant(0)").replace("y=0", "y=1, basis=[lambda x: x, None]")
    assert_likeliest(step, *run(block, "mroz_tobit", "sigma", "X", "y", step=step))


@steps(2)
def test_one_class(run, step):
    from sklearn.svm import OneClassSVM

    X, rho, unusual = run(ONE_CLASS, "mcycle", "X", "rho", "unusual", step=step)
    theirs = OneClassSVM(gamma=0.5, nu=0.1, tol=1e-9).fit(X)
    assert abs(rho - theirs.offset_[0] / (0.1 * len(X))) < 1e-3 and 0 < unusual.mean() <= 0.1


@pytest.mark.slow
def test_survival(run):
    sol, ratio = run(COX, "mcycle", "sol", "hazard_ratio")
    assert sol.converged and 0.45 < ratio < 0.6


def test_mean_and_scale(run):
    sol, y, mean, sd = run(SCALE, "mcycle", "sol", "y", "mean", "sd")
    assert sol.status is rk.Status.STATIONARY
    assert abs(np.std((y - mean) / sd) - 1) < 0.01
    assert sd[:10].mean() < 0.1 * sd[80:100].mean()  # The impact comes after the first rows.


@steps(64)
def test_softmax_on_letter(run, step):
    sol, error, X, y, train = run(SOFTMAX, "letter", "sol", "error", "X", "y", "train", step=step)
    assert len(sol.alpha) == 16000 // step and sol.converged
    if step == 1:
        assert error <= 0.0275
    else:
        Phi = features(rbf(X, None, 1.4))
        peer = LogisticRegression(C=0.5e7 / train.sum(), fit_intercept=False, solver="newton-cg", tol=1e-12)
        expected = peer.fit(Phi[train], y[train]).predict(Phi[~train])
        assert np.mean(sol(X[~train]).argmax(1) == expected) > 0.95
