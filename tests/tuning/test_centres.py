"""`tune` on centres, against the same criteria in NumPy with Nyström's matrix."""

import importlib

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar

import jaxrkhs as rk
from jaxrkhs.core import in_float64
from jaxrkhs.tuning.criterion import Bias
from tests.helpers import N, rbf, sample, squared

X, y, _ = (np.asarray(v, float) for v in sample())
Z = np.float32(np.random.default_rng(1).normal(size=(9, 2))).astype(float)
ROWS = np.arange(N)
FOLDS = [(k != ROWS % 2, k == ROWS % 2) for k in range(2)]
WIDE = 1e6  # A prior this wide stands for the intercept's flat one.


def covariance(theta):
    length, lam = np.exp(theta)
    near = rbf(X, Z, length)
    return near @ np.linalg.solve(rbf(Z, None, length), near.T), N * lam


def held_out(theta, splits):
    K, ridge = covariance(theta)
    total = 0
    for train, test in splits:
        ones = np.ones((train.sum(), 1))
        system = np.block([[K[train][:, train] + ridge * np.eye(len(ones)), ones], [ones.T, 0]])
        *alpha, level = np.linalg.solve(system, np.append(y[train], 0))
        total += np.sum((K[test][:, train] @ alpha + level - y[test]) ** 2)
    return total / N


def evidence(theta):
    K, ridge = covariance(theta)
    K = K + ridge * np.eye(N) + WIDE
    s = y @ np.linalg.solve(K, y) / (N - 1)
    return ((N - 1) * (np.log(2 * np.pi * s) + 1) + np.linalg.slogdet(K)[1] - np.log(WIDE)) / 2


CRITERIA = {
    "cv": lambda theta: held_out(theta, FOLDS),
    "loo": lambda theta: held_out(theta, [(i != ROWS, i == ROWS) for i in ROWS]),
    "evidence": evidence,
}


def tune(points=X, **options):
    options = {"loss": squared, "penalty": 3e-3, "intercept": True, "centers": Z} | options
    return rk.tune(rk.RBF(), points, y, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("criterion", "dtype"),
    [("cv", np.float32), ("loo", np.float32), ("evidence", np.float32)]
    + [pytest.param(name, np.float64, marks=pytest.mark.full) for name in CRITERIA],
    indirect=["dtype"],
)
def test_the_score_and_its_gradient(criterion, dtype, monkeypatch):
    module, measures = importlib.import_module("jaxrkhs.api.tune"), []
    learn = module.learn
    monkeypatch.setattr(module, "learn", lambda *args: measures.append(args[0]) or learn(*args))
    sol = tune(criterion=criterion, folds=FOLDS if criterion == "cv" else None, max_steps=0)
    expected, start, rtol = CRITERIA[criterion], np.log([1.0, 3e-3]), 1e-3 if dtype == np.float32 else 1e-5
    assert_allclose(sol.tuning.score, expected(start), rtol)
    assert_allclose(sol.function.centers, Z)

    theta = np.log([0.8, 1e-2])  # Its fits start from those above.
    with in_float64():
        reading = measures[0](theta, Bias(caution=0.0))
    slopes = [(expected(theta + step) - expected(theta - step)) / 2e-3 for step in 1e-3 * np.eye(2)]
    assert_allclose(reading.score, expected(theta), rtol)
    assert_allclose(reading.gradient, slopes, atol=10 * rtol * np.abs(slopes).max())


@pytest.mark.slow
def test_joint_descent_finds_the_least_restricted_objective():
    def objective(log_length):
        K, ridge = covariance([log_length, np.log(3e-3)])
        return 3e-3 * y @ np.linalg.solve(K + ridge * np.eye(N) + WIDE, y)

    sol, least = tune(criterion="joint"), minimize_scalar(objective, bounds=(-1, 1)).fun
    assert least < 0.98 * objective(0.0)
    assert_allclose(sol.objective, least, 2e-3)
    assert_allclose(sol.tuning.score, least, 1e-2)


@pytest.mark.slow
@pytest.mark.parametrize(
    "criterion", ["evidence", *(pytest.param(name, marks=pytest.mark.full) for name in ("cv", "loo"))]
)
def test_float32_crosses_the_lengthscales_at_which_centres_are_barely_distinct(criterion):
    rng = np.random.default_rng(0)
    points, noise = rng.normal(size=(3000, 3)), 0.2 * rng.normal(size=3000)
    options = {"loss": squared, "penalty": 1e-3, "criterion": criterion, "centers": 100}
    sol = rk.tune(rk.RBF(np.ones(3)), points, np.sin(2 * points[:, 0]) + noise, **options)
    assert sol.kernel.lengthscale[1:].min() > 5 * sol.kernel.lengthscale[0]
    assert np.std(sol(points) - np.sin(2 * points[:, 0])) < 0.03


@pytest.mark.slow
@pytest.mark.parametrize("subset", [None, 30])
def test_a_memmap_gives_the_same_as_an_array(subset, tmp_path):
    np.save(tmp_path / "X.npy", X)
    options = {"criterion": "loo", "subset": subset, "centers": 5, "max_steps": 3, "score": rk.losses.Huber()}
    ours, theirs = (tune(points, **options) for points in (np.load(tmp_path / "X.npy", mmap_mode="r"), X))
    assert_allclose(ours.tuning.history, theirs.tuning.history, 1e-3)


def test_the_memory_needed_is_that_of_the_centres():
    with pytest.raises(rk.TooLargeError, match=r"on 40 centres .* Use fewer"):
        tune(criterion="loo", centers=X[:40], memory=2e4)


@pytest.mark.slow
def test_a_subset_no_larger_than_the_centres_is_fitted_exactly():
    options = {"criterion": "loo", "subset": ROWS[:8], "max_steps": 0}
    assert_allclose(tune(**options).tuning.score, tune(centers=None, **options).tuning.score, 1e-4)
