"""A large offset in y costs no digits, and the gap bounds the excess of the model that is returned."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrkhs as rk
from jaxrkhs.sklearn import KernelRegressor
from tests.helpers import CASES, optimum, rbf, sample, squared

STAMP = 1.7e9
x = np.arange(40) / 8
X = np.column_stack([x, 0 * x])  # The shape of `sample`, whose programs are compiled already.
absolute = CASES["absolute"].loss


def fit(y, loss=absolute, penalty=1e-6, **options):
    return rk.fit(rk.RBF(), X, y, loss=loss, penalty=penalty, intercept=True, **options)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("size", "lam", "given", "objective"),
    [(1e3, 1e-6, np.float32, 38.82), (1e3, 1e-6, float, 10.8174), (1e5, 0.01, float, 57076.1)],
)
def test_time_stamps(size, lam, given, objective, dtype):
    y = (STAMP + size * np.sin(2 * x)).astype(given)
    sol, centred = fit(y, penalty=lam), y.astype(float) - STAMP
    alpha, predictions = np.asarray(sol.alpha, float), np.asarray(sol(X), float) - STAMP
    true = np.abs(centred - predictions).mean() + lam * alpha @ rbf(X) @ alpha
    best = size * optimum(
        rbf(X), lambda f: CASES["absolute"].convex(centred / size, f), lam * size, None, True
    )
    assert sol.converged and true - best <= sol.gap <= 1e-3 * true
    assert_allclose([sol.objective, true], objective, rtol=2e-4)


def test_the_fit_is_that_of_the_centred_y(dtype):
    points, y, _ = sample()
    options = {"loss": squared, "penalty": 1e-3, "intercept": True}
    near, far = (rk.fit(rk.RBF(), points, y.astype(float) + offset, **options) for offset in (0, -1e6))
    assert_allclose(far(points) + 1e6, near(points), atol=1e-4)
    assert_allclose(far.at(points[3]), far(points)[3], rtol=0, atol=1e-4)


@pytest.mark.parametrize("loss", [squared, absolute])
def test_a_constant_y_is_fitted_exactly(loss, dtype):
    sol = fit(np.full(40, STAMP), loss, 1e-4)
    assert sol.converged and sol.gap < 1e-6
    assert_array_equal(sol(X), STAMP)
    for c in (STAMP + 1, 0.1):  # Neither is a float32.
        sol = fit(np.full(40, c), loss, 1e-4)
        assert sol.converged and float(loss(c - float(sol(X)[0]), 0.0)) <= sol.gap < 1e-6 + 1e-15 * c
    assert isinstance(sol(X), jax.Array)


def test_the_result_is_on_the_device_if_that_is_accurate_enough():
    sol = fit(2000 + np.sin(2 * x), squared, 1e-4)
    assert isinstance(sol.intercept, jax.Array) and isinstance(sol(X), jax.Array)


def test_a_loss_that_is_not_of_the_residual_keeps_its_offset(dtype):
    y = 100 + np.sin(2 * x)
    sol = fit(y, lambda y, f: (y - f) ** 2 + 0.1 * f**2, 1e-2)
    assert_allclose(np.mean(np.asarray(sol(X))), y.mean() / 1.1, rtol=1e-5)


@pytest.mark.parametrize("loss", [squared, absolute])
def test_an_offset_of_any_other_kind_costs_no_digits(loss):
    doubled = lambda y, f: loss(y, 2 * f)
    near, far = (fit(c + 30 * np.sin(2 * x), doubled, 1e-3) for c in (0, STAMP))
    assert_allclose(far(X) - STAMP / 2, near(X), atol=1e-2)
    assert abs(far.objective - near.objective) <= far.gap + near.gap


@pytest.mark.slow
def test_the_ends_of_an_interval_move_together():
    loss = lambda y, f: jnp.maximum(y["low"] - f, 0) + jnp.maximum(f - y["high"], 0)
    ends = lambda c: {"low": c + np.sin(2 * x), "high": c + np.sin(2 * x) + 0.1}
    near, far = (fit(ends(c), loss, 1e-2) for c in (0, STAMP))
    assert_allclose(far(X) - STAMP, near(X), atol=2e-3)


@pytest.mark.slow
def test_each_output_has_its_own_offset():
    Y, offsets = np.column_stack([np.sin(2 * x), np.cos(x)]), np.array([[STAMP, -3e7]])
    near, far = (fit(Y + c, rk.losses.Squared(), 1e-3, outputs=2) for c in (0, offsets))
    assert_allclose(far(X) - offsets, near(X), atol=1e-4)
    level = fit(Y * [[0, 1]] + [[STAMP + 1, 0]], rk.losses.Squared(), 1e-3, outputs=2)
    assert_allclose(level(X)[:, 0] - STAMP, 1, atol=1e-4)


def test_the_digits_survive_a_file_a_pickle_a_warm_start_and_an_estimator(tmp_path):
    sol = fit(y := STAMP + np.sin(2 * x), squared, 1e-4)
    assert np.abs(sol(X) - y).max() < 0.1
    rk.save(tmp_path / "model.rk", sol)
    assert_array_equal(rk.load(tmp_path / "model.rk")(X), sol(X))
    assert_array_equal(pickle.loads(pickle.dumps(sol))(X), sol(X))
    assert_allclose(fit(y, squared, 1e-4, init=sol)(X), sol(X), rtol=0, atol=1e-3)
    model = KernelRegressor(rk.RBF(), loss=squared, penalty=1e-4).fit(X, y)
    assert_allclose(model.predict(X), sol(X), rtol=0, atol=1e-3)


@pytest.mark.slow
def test_tune_and_grad_see_through_an_offset():
    points, y, _ = sample()
    options = {"loss": squared, "penalty": 1e-2, "intercept": True}
    near, far = (rk.tune(rk.RBF(), points, y.astype(float) + c, folds=2, **options) for c in (0, STAMP))
    assert_allclose(far.tuning.score, near.tuning.score, rtol=1e-2)
    slope = lambda c: jax.grad(lambda s: rk.fit(rk.RBF(s), points, y.astype(float) + c, **options).norm)(1.0)
    assert_allclose(slope(100), slope(0), rtol=1e-3)


def test_zeros_for_missing_stamps_do_not_hide_the_offset():
    seen, y = np.arange(40) % 3 > 0, STAMP + 1e3 * np.sin(2 * x)
    masked = fit({"t": y * seen, "seen": seen / seen.mean()}, lambda y, f: y["seen"] * jnp.abs(y["t"] - f))
    assert masked.converged
    assert_allclose(masked.objective, fit(y - STAMP, weights=seen).objective, rtol=1e-3)


DAYS = STAMP + 86400 * np.arange(40)
COARSE = {
    "two stamps": lambda d: ({"t": DAYS + d, "due": DAYS}, lambda y, f: jnp.abs(y["t"] - y["due"] - f), 0),
    "a list": lambda d: (None, [lambda f, t=t: jnp.abs(t - f) for t in STAMP + d], STAMP),
}


@pytest.mark.parametrize("form", COARSE)
@pytest.mark.parametrize("size", [30, 1e3])
def test_the_loss_sees_all_the_digits_of_y(form, size):
    y, loss, offset = COARSE[form](delay := size * np.sin(2 * x))
    sol = fit(y, loss, lam := 1e-3 / size)
    true = np.abs(delay - (np.asarray(sol(X), float) - offset)).mean() + lam * float(sol.norm) ** 2
    assert sol.converged and true - fit(delay, penalty=lam).objective <= sol.gap <= 1e-3 * true


def test_rounding_that_is_small_beside_the_residuals_costs_a_smooth_loss_nothing():
    due, delay = 1e4 + 50 * np.arange(40), np.sin(2 * x) + 0.1 * np.cos(np.arange(40) ** 2)
    assert fit({"t": due + delay, "due": due}, lambda y, f: (y["t"] - y["due"] - f) ** 2, 1e-3).converged


def test_a_jump_of_the_loss_at_y_is_not_taken_for_rounding():
    y = np.maximum(100.1, 100 + np.sin(2 * x))
    assert fit(y, lambda y, f: (y - 2 * f) ** 2 + 50.0 * (y == 100.1), 1e-2).converged


def test_nanoseconds_have_more_digits_than_float64():
    delay = np.round(100 * np.sin(2 * x)).astype(np.int64)
    with pytest.warns(rk.PrecisionWarning, match="Subtract an offset from y"):
        fit(17 * 10**17 + delay, squared, 1e-3, warn=False)


@pytest.mark.slow
def test_tune_sees_through_an_offset_with_any_score():
    points, y, _ = sample()
    options, y = {"loss": squared, "penalty": 1e-2, "intercept": True, "folds": 2}, y.astype(float)
    tune = lambda c, score: rk.tune(rk.RBF(), points, y + c, score=score, **options).tuning.score
    near = tune(0, absolute)
    assert_allclose(tune(STAMP, absolute), near, rtol=2e-2)
    assert_allclose(tune(1e4, lambda y, f: 1e4 * jnp.abs(1 - f / y)), near, rtol=2e-2)
