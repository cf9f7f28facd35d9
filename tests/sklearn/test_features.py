import numpy as np
import pytest
from sklearn.decomposition import PCA, KernelPCA
from sklearn.kernel_approximation import Nystroem

import jaxrkhs as rk
from jaxrkhs.sklearn import KernelFeatures
from tests.helpers import rbf
from tests.sklearn.data import N, X, X_new, assert_close, frame, weights


def assert_same_components(actual, expected):
    assert_close(actual * np.sign(np.sum(actual * expected, 0)), expected)


@pytest.mark.quick
def test_it_is_kernel_pca(dtype):
    model = KernelFeatures(rk.RBF(1.0), n_components=5).fit(X, sample_weight=weights)
    reference = KernelPCA(5, kernel="rbf", gamma=0.5).fit(np.repeat(X, weights, 0))
    assert_same_components(model.transform(X_new), reference.transform(X_new))
    assert_close(model.eigenvalues_, reference.eigenvalues_)


@pytest.mark.slow
def test_a_few_components_of_many_points(dtype):
    many = np.random.default_rng(1).normal(size=(600, 2))
    reference = KernelPCA(4, kernel="rbf", gamma=0.5, eigen_solver="dense").fit(many)
    model = KernelFeatures(rk.RBF(1.0), n_components=4).fit(many)
    assert_same_components(model.transform(X_new), reference.transform(X_new))


def test_without_the_mean_the_features_give_the_kernel():
    model = KernelFeatures(rk.RBF(1.0), with_mean=False).fit(X)
    assert_close(model.transform(X_new) @ model.transform(X).T, rbf(X_new, X))


@pytest.mark.slow
def test_centres_give_nystroem_features(dtype):
    reference = Nystroem(gamma=0.5, n_components=10).fit(X[:10]).transform
    Phi = KernelFeatures(rk.RBF(1.0), centers=X[:10], with_mean=False).fit(X).transform(X_new)
    assert_close(Phi @ Phi.T, reference(X_new) @ reference(X_new).T)
    many = np.random.default_rng(1).normal(size=(5000, 2))
    model = KernelFeatures(rk.RBF(1.0), centers=X[:10], n_components=3).fit(many)
    assert_same_components(model.transform(X_new), PCA(3).fit(reference(many)).transform(reference(X_new)))


@pytest.mark.slow
def test_a_number_of_centres_is_drawn_from_the_rows_with_weight():
    model = KernelFeatures(rk.RBF(1.0), centers=10, with_mean=False).fit(X, sample_weight=weights)
    exact = np.abs(np.sum(model.transform(X) ** 2, 1) - 1) < 1e-5
    assert exact.sum() == 10 and weights[exact].all()


@pytest.mark.slow
def test_components_beyond_the_rank_are_zero():
    Phi = KernelFeatures(lambda x, z: x @ z, n_components=4).fit_transform(X)
    assert_same_components(Phi[:, :2], PCA().fit_transform(X))
    assert not Phi[:, 2:].any()
    assert KernelFeatures(lambda x, z: x @ z).fit_transform(X).shape == (N, 2)


def test_components_lost_to_rounding_warn():
    with pytest.warns(rk.PrecisionWarning, match="shorten the lengthscale"):
        KernelFeatures(rk.RBF(1e3)).fit(X)


def test_tables_come_out_with_names():
    table = KernelFeatures(n_components=2).set_output(transform="pandas").fit_transform(frame[::-1])
    assert list(table.columns) == ["kernelfeatures0", "kernelfeatures1"]
    assert table.index.equals(frame.index[::-1])


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"n_components": 0}, ValueError, "n_components is 0"),
        ({"with_mean": "no"}, TypeError, "with_mean is 'no'"),
        ({"centers": 0.5}, ValueError, "centers is 0.5"),
        ({"centers": X[:5, :1]}, ValueError, r"centers has shape \(5, 1\), but X has \(60, 2\)"),
        ({"centers": 5, "random_state": "seed"}, TypeError, "random_state is 'seed'"),
        pytest.param(
            {"kernel": lambda x, z: -x @ z}, ValueError, "semidefinite.* 60 rows", marks=pytest.mark.slow
        ),
    ],
)
def test_bad_arguments_are_named(options, error, message):
    with pytest.raises(error, match=message):
        KernelFeatures(**options).fit(X)


def test_a_features_sign_does_not_depend_on_how_many_there_are():
    even = np.linspace(-1, 1, 700)[:, None]  # Symmetric, so the largest coefficients tie.
    three, four = (KernelFeatures(rk.RBF(0.4), n_components=c).fit(even).transform([[0.3]]) for c in (3, 4))
    assert_close(four[:, :3], three)
    assert_close(abs(three[0, 0]), 0.476)
