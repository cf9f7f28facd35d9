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
SETUP, COUNTS, CENSORED, QUANTILES, SCALE, SOFTMAX = re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL)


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


def test_quantile_bands(run):
    y, *bands = run(QUANTILES, "mcycle", "y", "low", "median", "high")
    for tau, band in zip((0.1, 0.5, 0.9), bands, strict=True):
        assert np.mean(y < band - 1e-3) <= tau <= np.mean(y < band + 1e-3)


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
