"""Lengthscales by column name."""

import pickle

import numpy as np
import pandas as pd
import pytest

import jaxrkhs as rk
from jaxrkhs.sklearn import KernelRegressor
from tests.helpers import N, rbf, sample, squared

X, y, _ = sample()
fields = {"size": 100 * X[:, 0], "age": X[:, 1]}
table, names = pd.DataFrame(fields), {"size": 100, "age": 1}
k = rk.RBF(names)


def test_names_hold_in_any_order():
    for kernel in (k, k.on(["age", "size"])):
        for own, other in ((fields, table), (table, fields), (table.iloc[:, ::-1], table)):
            np.testing.assert_allclose(rk.gram(kernel, own, other), rbf(X), atol=1e-6)
    np.testing.assert_allclose(
        rk.gram(k.on([2, 0]), table.assign(z=0)[["size", "z", "age"]]), rbf(X), atol=1e-6
    )
    assert repr(k) == "RBF(lengthscale={'size': 100.0, 'age': 1.0})"


@pytest.mark.parametrize("kind", [rk.Laplacian, rk.Periodic])
def test_a_field_of_several_numbers_shares_one(kind):
    named = rk.gram(kind({"place": 2, "age": 1}), {"place": X, "age": y})
    np.testing.assert_allclose(named, rk.gram(kind([2, 2, 1]), np.c_[X, y]), atol=1e-6)


@pytest.mark.parametrize(
    ("kernel", "rows", "message"),
    [
        (k, X, "no distinct names"),
        (k, table[["age"]], r"names \['size'\], but the columns are \['age'\]"),
        (k, table.assign(rooms=1), r"no entry for the columns \['rooms'\]"),
        (rk.RBF([100, 1]), fields, r"Name them: lengthscale=\{'size': ..., 'age': ...\}"),
        (1 + rk.Matern([100, 1]).on("house"), {"house": fields}, "Name them"),
    ],
)
def test_unclear_names_are_refused(kernel, rows, message):
    with pytest.raises(ValueError, match=message):
        rk.gram(kernel, rows)


def test_a_list_on_a_dict_in_sorted_order_takes_any_order_later():
    f = rk.Function(rk.RBF([1, 100]), dict(sorted(fields.items())), y)
    np.testing.assert_allclose(f(fields), rbf(X) @ y, atol=1e-4)


@pytest.mark.slow
def test_names_in_tuning_storage_and_an_estimator(tmp_path):
    limits = {"freeze": ["lengthscale.age", "penalty"], "bounds": {"lengthscale.size": (50, 50)}}
    sol = rk.tune(k, table, y, loss=squared, penalty=1e-2, criterion="evidence", **limits)
    assert rk.parameters(sol.kernel) == pytest.approx({"lengthscale.size": 50, "lengthscale.age": 1})
    K = rbf(X * [2, 1])
    expected = K @ np.linalg.solve(K + N * 1e-2 * np.eye(N), y)
    rk.save(tmp_path / "model", sol)
    for model in (sol, rk.load(tmp_path / "model"), pickle.loads(pickle.dumps(sol))):
        np.testing.assert_allclose(model(table.iloc[:, ::-1]), expected, atol=1e-4)
    estimator = KernelRegressor(k, penalty=1e-2, intercept=False).set_params(kernel__lengthscale__size=50)
    np.testing.assert_allclose(estimator.fit(table, y).predict(table), expected, atol=1e-4)
