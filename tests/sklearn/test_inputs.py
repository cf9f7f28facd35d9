import numpy as np
import pandas as pd
import pytest
import scipy.sparse
from sklearn.exceptions import NotFittedError
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import cross_val_predict
from sklearn.utils import get_tags

import jaxrkhs as rk
from jaxrkhs.sklearn import KernelClassifier, KernelFeatures, KernelRegressor
from tests.helpers import rbf
from tests.sklearn.data import N, X, assert_close, frame, strings, two, y

holed = np.where(np.arange(2 * N).reshape(N, 2) == 15, np.nan, X)


@pytest.mark.parametrize("estimator", [KernelRegressor, KernelClassifier, KernelFeatures])
@pytest.mark.parametrize(
    ("inputs", "error", "message"),
    [
        (scipy.sparse.coo_matrix((N, 10**12)), rk.TooLargeError, "X is sparse"),
        (frame.assign(gene=strings), TypeError, r"X\['gene'\] has text"),
        (frame.assign(day=pd.NaT), ValueError, r"X\['day'\] has a missing value"),
        (frame.assign(age=pd.array([1, None] * 30)), ValueError, r"X\['age'\] has nan in row 1"),
        (holed, ValueError, "Column 1 .* row 7.* SimpleImputer"),
        (X[:, 0], ValueError, "reshape"),
        ("ACGT", TypeError, "one string"),
    ],
)
def test_bad_inputs_are_named(estimator, inputs, error, message):
    with pytest.raises(error, match=message):
        estimator().fit(inputs, two == "yes")


@pytest.mark.parametrize(
    ("weights", "message"),
    [(np.ones(5), r"shape \(5,\)"), (y, "at least 0"), (0 * y, "zero in every row"), (holed[:, 1], "row 7")],
)
def test_bad_weights_are_named(weights, message):
    with pytest.raises(ValueError, match=f"sample_weight .*{message}"):
        KernelRegressor().fit(X, y, weights)


@pytest.mark.parametrize("table", [frame, pd.DataFrame(X)], ids=["named", "numbered"])
def test_reordered_columns_are_refused_or_matched(table):
    model, swapped = KernelRegressor().fit(table, y), table.iloc[:, ::-1]
    with pytest.raises(ValueError, match="same order"):
        model.predict(swapped)
    with pytest.raises(ValueError, match=r"centers .* same order"):
        KernelRegressor(centers=swapped).fit(table, y)
    assert_close(model.solution_(swapped), model.predict(table))


@pytest.mark.parametrize(("inputs", "targets"), [(holed, y), (X, holed[:, 1])])
def test_a_failed_fit_leaves_no_model(inputs, targets):
    model = KernelRegressor().fit(X, y)
    with pytest.raises(ValueError, match="NaN"):
        model.fit(inputs, targets)
    with pytest.raises(NotFittedError):
        model.predict(X)


@pytest.mark.slow
def test_timestamps_keep_their_digits():
    model = KernelRegressor().fit(30 * X + 1.7e9, y)
    assert_close(model.predict(30 * X + 1.7e9), KernelRegressor().fit(X, y).predict(X))


@pytest.mark.slow
@pytest.mark.parametrize("form", ["strings", "mixed table", "row numbers"])
def test_other_inputs_pass_through_cross_validation(form):
    counts = CountVectorizer(analyzer="char", ngram_range=(2, 2)).fit_transform(strings).toarray()
    K = counts @ counts.T
    kernel, inputs, K = {
        "strings": (rk.KmerSpectrum(2), strings, K),
        "mixed table": (
            rk.KmerSpectrum(2).on("gene") + rk.RBF(1.0).on(["a", "b"]),
            frame.assign(gene=strings, unread=None),
            K + rbf(X),
        ),
        "row numbers": (rk.Precomputed(K), np.arange(N), K),
    }[form]
    predictions = cross_val_predict(KernelRegressor(kernel, penalty=0.1, intercept=False), inputs, y, cv=2)
    assert_close(predictions, cross_val_predict(KernelRidge(N / 2 * 0.1, kernel="precomputed"), K, y, cv=2))


def test_sparse_inputs_give_the_dense_fit():
    model = KernelRegressor().fit(scipy.sparse.dok_array(X), y)
    np.testing.assert_array_equal(
        model.predict(scipy.sparse.csc_matrix(X)), KernelRegressor().fit(X, y).predict(X)
    )
    assert get_tags(model).input_tags.sparse


def test_an_index_in_another_order_warns():
    with pytest.warns(UserWarning, match="indexes of X and y differ"):
        KernelRegressor().fit(frame, pd.Series(y)[::-1])
    with pytest.warns(UserWarning, match="indexes of X and sample_weight differ"):
        KernelRegressor().fit(frame, y, pd.Series(np.ones(N))[::-1])
    fields = {"a": frame["a"], "b": frame["b"].set_axis(frame.index[::-1])}
    with pytest.warns(UserWarning, match=r"indexes of X\['a'\] and X\['b'\] differ"):
        model = KernelRegressor().fit(fields, y)
    assert_close(model.predict(fields), KernelRegressor().fit(X, y).predict(X))


@pytest.mark.parametrize(
    ("labels", "dtype"),
    [
        (pd.Series(y > 0, dtype="boolean"), bool),
        (pd.array(y > 0, "UInt8"), np.uint8),
        (pd.Series((y > 0) + 2**60, dtype="Int64"), np.int64),
        (pd.Series(y > 0, dtype="boolean").astype("category"), bool),
        (pd.Categorical((y > 0) / 2), float),
        (pd.Series(two, dtype="string"), object),
    ],
)
def test_labels_come_back_in_their_own_type(labels, dtype):
    predicted = KernelClassifier().fit(X, labels).predict(X)
    assert predicted.dtype == dtype and set(predicted.tolist()) == set(labels)


@pytest.mark.parametrize("missing", [None, np.nan, pd.NA, pd.NaT], ids=repr)
def test_a_missing_target_is_found_by_its_row(missing):
    holed = lambda values: [*values[:7], missing, *values[8:]]
    labels = pd.Series(two).where(np.arange(N) != 7)
    for model, targets in (
        (KernelClassifier(), holed(two)),
        (KernelClassifier(), labels.astype("string")),
        (KernelClassifier(), labels.astype("category")),
        (KernelRegressor(), holed(y)),
    ):
        with pytest.raises(ValueError, match=r"y has a missing value .* row 7"):
            model.fit(X, targets)
