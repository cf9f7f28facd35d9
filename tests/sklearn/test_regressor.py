import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.kernel_approximation import Nystroem
from sklearn.kernel_ridge import KernelRidge
from sklearn.linear_model import PoissonRegressor, Ridge
from sklearn.svm import SVR

import jaxrkhs as rk
from jaxrkhs.sklearn import KernelRegressor
from tests.helpers import features, rbf
from tests.sklearn.data import N, X, X_new, assert_close, weights, y

Y = np.stack([y, X[:, 0] * X[:, 1]], 1)


@pytest.mark.quick
def test_it_is_kernel_ridge(precision):
    model = KernelRegressor(rk.RBF(0.8), penalty=1e-2, intercept=False).fit(X, y, weights)
    reference = KernelRidge(alpha=weights.sum() * 1e-2, kernel="rbf", gamma=0.5 / 0.8**2).fit(X, y, weights)
    assert_close(model.predict(X_new), reference.predict(X_new))
    assert_close(model.solution_.alpha, reference.dual_coef_)


def test_the_solution_is_on_the_users_rows():
    rows = np.r_[np.arange(N - 10), np.arange(10)]
    solution = KernelRegressor().fit(X[rows], y[rows], weights).solution_
    assert solution.converged
    np.testing.assert_array_equal(solution.function.centers, X[rows].astype(np.float32))
    alpha, K = np.asarray(solution.alpha, float), rbf(X[rows], None, float(solution.kernel.lengthscale))
    residuals = y[rows] - K @ alpha - float(solution.intercept)
    objective = np.average(residuals**2, weights=weights) + 1e-3 * alpha @ K @ alpha
    assert solution.objective == pytest.approx(objective, rel=1e-4)
    assert not alpha[weights == 0].any()


def test_the_defaults_follow_the_units_of_the_data():
    model = KernelRegressor().fit(X, y)
    assert 0.5 / model.solution_.kernel.lengthscale**2 == pytest.approx(1 / X.var(0).sum(), rel=1e-6)
    moved = KernelRegressor().fit(1000 * X + 50, 10 * y + 100)
    assert_close((moved.predict(1000 * X_new + 50) - 100) / 10, model.predict(X_new))


@pytest.mark.slow
def test_the_default_penalty_is_svrs_on_many_rows():
    many = np.random.default_rng(1).normal(size=(1000, 2))
    target, gamma = np.sin(3 * many[:, 0]), 1 / many.var(0).sum()
    model = KernelRegressor(loss=rk.losses.EpsilonInsensitive(0.1)).fit(many, target)
    assert_close(model.predict(X_new), SVR(gamma=gamma, tol=1e-10).fit(many, target).predict(X_new))


def test_an_unknown_penalty_is_named():
    with pytest.raises(ValueError, match="penalty is 'l2'"):
        KernelRegressor(penalty="l2").fit(X, y)


def test_constant_inputs_predict_the_mean():
    assert_close(KernelRegressor().fit(np.full((N, 2), 0.1), y).predict(X_new), np.full(20, y.mean()))


def test_a_column_of_targets_gives_a_column():
    predictions = KernelRegressor().fit(X, y[:, None]).predict(X_new)
    np.testing.assert_array_equal(predictions, KernelRegressor().fit(X, y).predict(X_new)[:, None])


def test_other_numbers_of_rows_compile_nothing(compilations):
    KernelRegressor().fit(X, y).predict(X_new)
    compilations.clear()
    KernelRegressor(penalty=0.1).fit(X[:-7], y[:-7]).predict(X_new[:-3])
    assert not compilations


def test_a_fit_that_falls_short_warns():
    with pytest.warns(rk.ConvergenceWarning, match="max_steps"):
        model = KernelRegressor(max_steps=0).fit(X, y)
    assert not model.solution_.converged


def test_an_error_names_the_users_row():
    counts = np.where(np.arange(N) == 17, -1, 1)
    with pytest.raises(ValueError, match="in row 17"):
        KernelRegressor(loss=rk.losses.Poisson()).fit(X, counts)


@pytest.mark.slow
def test_a_lambda_is_svr(precision):
    loss = lambda y, f: jnp.maximum(jnp.abs(y - f) - 0.2, 0)
    model = KernelRegressor(rk.RBF(1.0), loss=loss, penalty=1 / (2 * N * 3.0)).fit(X, y)
    assert_close(model.predict(X_new), SVR(C=3.0, gamma=0.5, epsilon=0.2, tol=1e-10).fit(X, y).predict(X_new))


@pytest.mark.slow
@pytest.mark.parametrize(
    "loss",
    [None, lambda y, f: (y - f) ** 2, lambda y, f: jnp.sum((y - f) ** 2)],
    ids=["default", "each", "sum"],
)
def test_several_targets(loss, precision):
    model = KernelRegressor(rk.RBF(1.0), loss=loss, penalty=1e-2, intercept=False).fit(X, pd.DataFrame(Y))
    reference = KernelRidge(alpha=N * 1e-2, kernel="rbf", gamma=0.5).fit(X, Y)
    assert_close(model.predict(X_new), reference.predict(X_new))


@pytest.mark.slow
def test_a_kernel_for_each_target():
    model = KernelRegressor([rk.RBF(1.0), rk.RBF(0.5)], penalty=1e-2, intercept=False).fit(X, Y)
    ridges = [KernelRidge(alpha=N * 1e-2, kernel="rbf", gamma=gamma) for gamma in (0.5, 2)]
    expected = np.stack([ridge.fit(X, t).predict(X_new) for ridge, t in zip(ridges, Y.T, strict=True)], 1)
    assert_close(model.predict(X_new), expected)
    assert_close(model.solution_(X_new), expected)


@pytest.mark.slow
def test_several_quantiles():
    low, high = KernelRegressor(loss=rk.losses.Pinball([0.2, 0.8]), penalty=0.05).fit(X, y).predict(X).T
    for tau, band in ((0.2, low), (0.8, high)):
        assert np.mean(y < band - 1e-3) <= tau <= np.mean(y < band + 1e-3)


@pytest.mark.slow
def test_the_poisson_loss_predicts_the_mean_count(precision):
    counts, Phi = np.round(np.exp(y / 2)), features(rbf(X))
    model = KernelRegressor(rk.RBF(1.0), loss=rk.losses.Poisson(), penalty=1e-2).fit(X, counts)
    reference = PoissonRegressor(alpha=2e-2, solver="newton-cholesky", tol=1e-10).fit(Phi, counts)
    assert_close(model.predict(X), reference.predict(Phi))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["dict", "table", "array"])
def test_a_loss_reads_the_fields_of_y(form):
    fields = {"value": y, "trust": weights.astype(float)}
    targets = {"dict": fields, "table": pd.DataFrame(fields), "array": np.stack([y, weights], 1)}[form]
    value, trust = (0, 1) if form == "array" else fields
    loss = lambda y, f: y[trust] * (y[value] - f) ** 2
    model = KernelRegressor(rk.RBF(1.0), loss=loss, penalty=1e-2, intercept=False).fit(X, targets)
    reference = KernelRidge(alpha=N * 1e-2, kernel="rbf", gamma=0.5).fit(X, y, weights)
    assert_close(model.predict(X_new), reference.predict(X_new))


@pytest.mark.slow
def test_centres_are_nystroem_and_ridge(precision):
    model = KernelRegressor(rk.RBF(1.0), penalty=1e-2, centers=X[:10]).fit(X, y)
    Phi = Nystroem(gamma=0.5, n_components=10).fit(X[:10]).transform
    assert_close(model.predict(X_new), Ridge(alpha=N * 1e-2).fit(Phi(X), y).predict(Phi(X_new)))


@pytest.mark.slow
def test_the_seed_chooses_the_centres():
    fit = lambda seed: KernelRegressor(centers=10, random_state=seed).fit(X, y).predict(X_new)
    np.testing.assert_array_equal(fit(1), fit(1))
    assert np.abs(fit(1) - fit(np.random.RandomState(0))).max() > 0.01


@pytest.mark.slow
def test_a_function_as_the_penalty():
    model = KernelRegressor(rk.RBF(1.0), penalty=lambda r: jnp.where(r <= 1, 0, jnp.inf)).fit(X, y)
    assert model.solution_.norm == pytest.approx(1, abs=1e-3)
    Phi = features(rbf(X))
    assert_close(model.predict(X), Ridge(alpha=N * float(model.solution_.lam)).fit(Phi, y).predict(Phi))


def test_cox_takes_strata_as_text():
    fields = pd.DataFrame({"time": np.exp(y), "event": 1, "strata": np.where(X[:, 0] > 0, "a", "b")})
    options = {"loss": rk.losses.Cox(), "penalty": 0.05}
    model = KernelRegressor(rk.RBF(), intercept=False, **options).fit(X, fields)
    np.testing.assert_allclose(model.predict(X), rk.fit(rk.RBF(), X, fields, **options)(X), atol=1e-3)
