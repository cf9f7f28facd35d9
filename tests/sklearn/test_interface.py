import pickle
import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.exceptions import ConvergenceWarning
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import GridSearchCV
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.utils import estimator_checks

import jaxrkhs as rk
from jaxrkhs.sklearn import KernelClassifier, KernelFeatures, KernelRegressor
from tests.sklearn.data import N, X, X_new, assert_close, frame, two, y


@pytest.mark.slow
@pytest.mark.parametrize("estimator", [KernelRegressor(), KernelClassifier(), KernelFeatures()], ids=repr)
def test_scikit_learns_own_checks(estimator, monkeypatch):
    monkeypatch.setenv("SCIPY_ARRAY_API", "1")  # Without it, one check is skipped.
    assert {result["status"] for result in estimator_checks.check_estimator(estimator)} == {"passed"}
    estimator_checks.check_dataframe_column_names_consistency(type(estimator).__name__, estimator)


@pytest.mark.quick
@pytest.mark.parametrize("kernel", [None, pytest.param(rk.RBF(5.0), marks=pytest.mark.slow)])
def test_a_search_over_the_lengthscale_in_a_pipeline(kernel):
    def scores(model, grid):
        search = GridSearchCV(make_pipeline(StandardScaler(), model), grid, cv=2, error_score="raise")
        return search.fit(frame, y).cv_results_["mean_test_score"]

    lengths = np.array([0.3, 1.0, 3.0])
    model = KernelRegressor(kernel, penalty=1e-2, intercept=False)
    assert_close(
        scores(model, {"kernelregressor__kernel__lengthscale": lengths}),
        scores(KernelRidge(N / 2 * 1e-2, kernel="rbf"), {"kernelridge__gamma": 0.5 / lengths**2}),
    )
    assert model.kernel is kernel


@pytest.mark.slow
def test_a_search_over_the_quantile():
    miss = lambda model, X, y: -abs(np.mean(y < model.predict(X)) - 0.8)
    model = KernelRegressor(loss=rk.losses.Pinball(0.5), penalty=0.05)
    search = GridSearchCV(model, {"loss__tau": [0.2, 0.5, 0.8]}, scoring=miss, cv=2).fit(X, y)
    assert search.best_params_ == {"loss__tau": 0.8}
    assert np.all(np.diff(search.cv_results_["mean_test_score"]) > 0.1)


@pytest.mark.parametrize(
    ("kernel", "changes", "expected"),
    [
        (rk.RBF(1.0), {"lengthscale": [1, 2]}, rk.RBF([1, 2])),
        (rk.Matern(2.0), {"nu": 0.5}, rk.Matern(2.0, nu=0.5)),
        (rk.Polynomial(2), {"degree": 3, "offset": 0}, rk.Polynomial(3, 0)),
        (2 * rk.RBF(1.0), {"scale": 3, "kernel__lengthscale": 4}, 3 * rk.RBF(4.0)),
        (rk.RBF(1.0) + rk.Linear(), {"kernels__0__lengthscale": 2}, rk.RBF(2.0) + rk.Linear()),
        (rk.RBF(1.0).on(slice(1)), {"kernel__lengthscale": 2}, rk.RBF(2.0).on(slice(1))),
        (rk.RBF(1.0).after(jnp.sin), {"kernel": rk.Linear()}, rk.Linear().after(jnp.sin)),
        ([rk.RBF(1.0), rk.Linear()], {"0__lengthscale": 2}, [rk.RBF(2.0), rk.Linear()]),
    ],
)
def test_parts_of_kernels_are_set_by_name(kernel, changes, expected):
    model = KernelRegressor(kernel).set_params(**{f"kernel__{key}": value for key, value in changes.items()})
    assert repr(clone(model).kernel) == repr(expected) != repr(kernel)
    assert repr(clone(model).set_params(**model.get_params())) == repr(model)


def test_parts_of_a_users_kernel_and_of_a_penalty():
    kernel = rk.kernel(lambda x, z, c: c * x @ z, positive="c", c=1.0)
    model = clone(KernelRegressor(kernel, penalty=rk.penalties.Ball(1.0)))
    model.set_params(kernel__c=3, penalty__radius=2)
    assert (model.kernel.c, model.penalty.radius) == (3, 2)
    with pytest.raises(ValueError, match="kernel__c is -1"):
        model.set_params(kernel__c=-1)


def test_a_part_applies_to_a_kernel_that_is_set_with_it():
    model = KernelRegressor(rk.Linear()).set_params(kernel__lengthscale=2, kernel=rk.Matern())
    assert repr(model.kernel) == repr(rk.Matern(2.0))


@pytest.mark.parametrize(
    ("kernel", "change", "message"),
    [
        (None, {"kernel__gamma": 1}, r"Choose from \['kernel__lengthscale'\]"),
        (None, {"kernel__lengthscale": -1}, "lengthscale is -1"),
        (None, {"loss__tau": 0.1}, "set loss itself"),
        (lambda x, z: x @ z, {"kernel__lengthscale": 1}, "set kernel itself"),
    ],
)
def test_bad_parts_are_named(kernel, change, message):
    with pytest.raises(ValueError, match=message):
        KernelRegressor(kernel).set_params(**change)


@pytest.mark.quick
@pytest.mark.parametrize(
    ("model", "targets", "method"),
    [
        (KernelRegressor(rk.RBF(1.0), loss=rk.losses.Squared()), y, "predict"),
        (KernelClassifier(loss=rk.losses.Logistic()), two, "predict_proba"),
        (KernelFeatures(n_components=5), None, "transform"),
    ],
)
@pytest.mark.smoke
def test_a_fitted_model_pickles(model, targets, method):
    model = clone(model).fit(X, targets)
    copy = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(getattr(copy, method)(X_new), getattr(model, method)(X_new))


def test_both_libraries_filters_catch_a_fit_that_stops_short():
    for category in (ConvergenceWarning, rk.ConvergenceWarning):
        with pytest.warns(category, match="max_steps"):
            KernelClassifier(max_steps=1).fit(X, two)


@pytest.mark.slow
def test_scikit_learn_is_an_extra():
    script = (
        "import sys, jaxrkhs; assert 'sklearn' not in sys.modules; "
        "sys.modules['sklearn'] = None; import jaxrkhs.sklearn"
    )
    errors = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True).stderr
    message = errors.splitlines()[-1]
    assert message.startswith("ImportError: jaxrkhs.sklearn needs scikit-learn")
    assert 'pip install ".[sklearn]"' in message
