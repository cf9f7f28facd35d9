"""Whole fits, against the truth and against boosted trees."""

import json
import pickle

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from scipy.stats import norm
from sklearn.utils.estimator_checks import check_estimator

import jaxrkhs as rk
from bench import tables
from jaxrkhs.sklearn import AutoKernelClassifier, AutoKernelRegressor
from jaxrkhs.sklearn.auto import learning
from tests.sklearn.auto.houses import NOISE, houses

X, y, _ = houses()
NEW, y_new, truth = houses(2000, 1)
rms = lambda errors: np.sqrt(np.mean(np.square(errors)))
pytestmark = pytest.mark.slow


def test_a_number_and_a_class_from_a_table(precision, tmp_path, capsys):
    """One test, so that one process compiles it."""
    model = AutoKernelRegressor(progress=True).fit(X, y)
    assert "4/4" in capsys.readouterr().err and model.solution_.converged
    trees = tables.model_for(tables.BOOSTED, plain := X[["area", "district", "garden"]], False).fit(plain, y)
    assert rms(model.predict(NEW) - truth) < min(NOISE / 2, rms(trees.predict(NEW) - truth))
    low, high = model.predict_interval(NEW).T
    assert 0.87 < np.mean((low <= y_new) & (y_new <= high)) < 0.96
    assert (
        model.column_kinds_
        == ["number", "category", "boolean", "date", "ignored", "number"] + ["ignored"] * 2
    )
    # The variances of the true terms, which add up.
    assert_allclose(model.relevance_, np.array([4.7, 4.2, 0.96, 0, 0, 0, 0, 0]) / 9.86, atol=0.06)

    assert_array_equal(model.predict(NEW.assign(floor="ground")), model.predict(NEW))
    with pytest.warns(UserWarning, match="'district' of X has none of the categories"):
        model.predict(NEW.assign(district=NEW.index % 3))

    copy = pickle.loads(pickle.dumps(model))
    assert_array_equal(copy.predict_interval(NEW.iloc[:, ::-1].assign(price=0)), model.predict_interval(NEW))
    rk.save(tmp_path / "model.rk", model.solution_)
    seen = model._look(NEW)
    assert_allclose(rk.load(tmp_path / "model.rk")(seen.features), seen.within[:, 0], atol=1e-5)

    labels = lambda y: np.where(y > 2, "dear", "cheap")
    model, dear = AutoKernelClassifier().fit(X, labels(y)), norm.cdf(truth, 2, NOISE)
    p = model.predict_proba(NEW)
    assert rms(p[:, 1] - dear) < 0.15
    assert_array_equal(model.predict(NEW), np.where(p[:, 1] > 0.5, "dear", "cheap"))
    assert 0.87 < model.predict_set(NEW)[labels(y_new)[:, None] == model.classes_].mean() < 0.96
    tilted = AutoKernelClassifier(class_weight={"dear": 3}).fit(X, labels(y))
    assert_allclose(tilted.decision_function(NEW), model.decision_function(NEW) + np.log(3), atol=1e-9)


def test_a_robust_lambda_ignores_outliers_and_pickles(precision):
    model = AutoKernelRegressor(loss=lambda y, f: jnp.abs(y - f)).fit(X, y + 1e4 * (y.index % 100 == 0))
    assert np.ptp(model.predict_interval(NEW), 1).max() < 8 * NOISE
    assert rms(pickle.loads(pickle.dumps(model)).predict(NEW) - truth) < 2 * NOISE


def test_a_link_is_undone_and_quantiles_have_a_column_each():
    counts = np.random.default_rng(0).poisson(np.exp(2 + houses()[2] / 4))
    model = AutoKernelRegressor(loss=lambda y, f: jnp.exp(f) - y * f).fit(X, counts)
    assert rms(np.log(model.predict(NEW)) - 2 - truth / 4) < 0.2
    quantiles = AutoKernelRegressor(loss=rk.losses.Pinball([0.25, 0.75])).fit(X, y).predict(NEW)
    assert_allclose(np.mean(y_new.to_numpy()[:, None] < quantiles, 0), [0.25, 0.75], atol=0.12)


def test_a_loss_with_an_unknown_link_gives_f_and_no_interval():
    model = AutoKernelRegressor(loss=lambda y, f: (y - 2 * f - 50) ** 2).fit(X, y)
    assert rms(2 * model.predict(NEW) + 50 - truth) < NOISE / 2
    with pytest.raises(ValueError, match="no interval"):
        model.predict_interval(NEW)


@pytest.mark.parametrize("loss", [None, rk.losses.Softmax(), lambda y, f: jnp.maximum(1 - y * f, 0)])
def test_any_loss_gives_probabilities_of_three_classes(loss):
    model = AutoKernelClassifier(loss=loss).fit(X, np.digitize(y, [-1, 3]))
    exact = np.diff(norm.cdf([-np.inf, -1, 3, np.inf], truth[:, None], NOISE))
    assert rms(model.predict_proba(NEW) - exact) < 0.17
    assert model.predict_set(NEW)[np.arange(len(NEW)), np.digitize(y_new, [-1, 3])].mean() > 0.87


def test_intervals_widen_with_the_noise():
    rng = np.random.default_rng(0)
    x = rng.uniform(1, 10, (3000, 1))
    y = x[:, 0] * (1 + 0.1 * rng.normal(size=3000))
    low, high = AutoKernelRegressor().fit(x[:1000], y[:1000]).predict_interval(x[1000:]).T
    covered = (low <= y[1000:]) & (y[1000:] <= high)
    assert_allclose(pd.Series(covered).groupby(x[1000:, 0] // 3.5).mean(), 0.9, atol=0.05)


def test_tables_with_little_to_learn():
    cases = pd.DataFrame({"a": list("xxyy") * 30, "b": list("uvuv") * 30})
    parity = (cases.a == "x") ^ (cases.b == "u")
    assert AutoKernelClassifier().fit(cases, parity).predict_proba(cases[:4]).max(1).min() > 0.95
    assert_allclose(AutoKernelRegressor().fit(X, np.full(len(X), 7.0)).predict_interval(NEW), 7, 1e-5)
    assert_allclose(AutoKernelRegressor().fit(X[["floor"]], y).predict(NEW), y.mean(), atol=1e-3)
    assert rms(AutoKernelRegressor().fit(X, y + 1e9).predict(NEW) - 1e9 - truth) < NOISE / 2


@pytest.mark.parametrize(
    ("n", "error"), [(240, NOISE / 2), pytest.param(6000, NOISE / 5, marks=pytest.mark.full)]
)
def test_many_rows_get_centres(n, error, monkeypatch):
    if n < learning.EXACT:
        monkeypatch.setattr(learning, "EXACT", n - 1)
        monkeypatch.setattr(learning, "_CENTRES", (100, 100))
    many, targets, _ = houses(n, 2)
    model = AutoKernelRegressor().fit(many, targets)
    assert model.solution_.status == rk.Status.RESTRICTED
    assert rms(model.predict(NEW) - truth) < error


@pytest.mark.parametrize("estimator", [AutoKernelRegressor(), AutoKernelClassifier()], ids=repr)
def test_scikit_learns_own_checks(estimator, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # Without it, one check is skipped.
    assert {result["status"] for result in check_estimator(estimator)} == {"passed"}


def test_the_benchmark(tmp_path, one_process):
    X, y, _ = houses(360)  # Two thirds of them train, which is as many as in the other tests.
    X.assign(price=y).drop(columns="sold").to_csv(path := tmp_path / "houses.csv", index=False)
    tables.main([str(path), "--out", str(tmp_path)])
    trees, ours, noisy, *_ = json.loads((tmp_path / "tables.json").read_text())["results"]
    assert max(ours["error"], noisy["error"]) < trees["error"]
