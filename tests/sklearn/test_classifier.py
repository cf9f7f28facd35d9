import jax
import jax.numpy as jnp
import numpy as np
import optax
import pandas as pd
import pytest
from sklearn.multiclass import OneVsRestClassifier
from sklearn.svm import SVC

import jaxrkhs as rk
from bench.fits import logistic_regression
from jaxrkhs.sklearn import KernelClassifier
from tests.helpers import features, rbf
from tests.sklearn.data import N, X, X_new, assert_close, three, two, weights

Phi = features(rbf(X))


def classifier(**options):
    return KernelClassifier(rk.RBF(1.0), penalty=1e-2, **options)


def logistic(total=N, **options):
    """The same model as `classifier`, on exact features of X."""
    return logistic_regression(2 * total * 1e-2, solver="newton-cg", tol=1e-10, **options)


@pytest.mark.quick
def test_two_classes_are_logistic_regression(precision):
    model, reference = classifier().fit(X, two, weights), logistic(weights.sum()).fit(Phi, two, weights)
    assert_close(model.decision_function(X), reference.decision_function(Phi))
    assert_close(model.predict_proba(X), reference.predict_proba(Phi))
    np.testing.assert_array_equal(model.predict(X), reference.predict(Phi))


@pytest.mark.parametrize(("class_weight", "total"), [("balanced", N), ({"no": 3}, N + 2 * sum(two == "no"))])
def test_class_weights(class_weight, total):
    model, reference = classifier(class_weight=class_weight), logistic(total, class_weight=class_weight)
    assert_close(model.fit(X, two).predict_proba(X), reference.fit(Phi, two).predict_proba(Phi))


def test_balance_counts_the_sample_weights():
    rows = np.repeat(np.arange(N), weights)
    model = classifier(class_weight="balanced").fit(X, two, weights)
    reference = logistic(len(rows), class_weight="balanced").fit(Phi[rows], two[rows])
    assert_close(model.predict_proba(X), reference.predict_proba(Phi))


@pytest.mark.parametrize(
    "labels",
    [
        two == "yes",
        np.where(two == "yes", -7, 3),
        pd.Series(two, dtype=pd.CategoricalDtype(["yes", "?", "no"])),
    ],
    ids=["booleans", "integers", "categories"],
)
def test_any_labels(labels):
    expected = logistic().fit(Phi, labels).predict(Phi)
    np.testing.assert_array_equal(classifier().fit(X, labels).predict(X), expected)


def test_a_class_without_weight_is_dropped():
    kept = three != "low"
    model = classifier().fit(X, three, kept)
    assert model.classes_.tolist() == ["high", "middle"]
    assert_close(model.predict_proba(X), logistic(kept.sum()).fit(Phi[kept], three[kept]).predict_proba(Phi))


def test_only_likelihoods_have_probabilities():
    for loss in (None, rk.losses.Logistic(), rk.losses.Softmax()):
        assert hasattr(classifier(loss=loss), "predict_proba")
    for loss in (rk.losses.Hinge(), lambda y, f: jnp.exp(-y * f)):
        assert not hasattr(classifier(loss=loss), "predict_proba")
        assert not hasattr(classifier(loss=loss), "predict_log_proba")


@pytest.mark.parametrize(
    ("options", "labels", "error", "message"),
    [
        ({}, ["a"] * N, ValueError, "1 class"),
        ({}, X[:, 0], ValueError, "continuous"),
        ({}, two[1:], ValueError, "60 rows, but y has 59"),
        ({"class_weight": {"No": 2}}, two, ValueError, "key 'No'"),
        ({"class_weight": {"no": -1}}, two, ValueError, "class_weight is -1"),
        ({"class_weight": "even"}, two, ValueError, "class_weight is 'even'"),
        ({"kernel": [rk.RBF()] * 2}, two, ValueError, "a single score"),
        ({"loss": "hinge"}, two, TypeError, "loss is of type str"),
        ({"loss": optax.hinge_loss}, two, TypeError, "target first"),
        ({"loss": lambda y, f: max(1 - y * f, 0)}, two, TypeError, "jnp.maximum"),
        ({"loss": lambda y, f: jnp.sum(jnp.exp(-y * f))}, three, TypeError, "unclear"),
    ],
)
def test_bad_arguments_are_named(options, labels, error, message):
    with pytest.raises(error, match=message):
        KernelClassifier(**options).fit(X, labels)


@pytest.mark.parametrize(
    "loss",
    [
        lambda y, f: jnp.logaddexp(0, f) - y * f,
        lambda y, f: (y - jax.nn.sigmoid(f)) ** 2,
        lambda y, f: 5 * y * jnp.logaddexp(0, -f) + (1 - y) * jnp.logaddexp(0, f),
        lambda y, f: jnp.where(y == 0, 2 * jnp.exp(f), jnp.exp(-f)),
    ],
    ids=["cross-entropy", "Brier", "weighted", "branching"],
)
def test_a_loss_for_zero_and_one_is_refused(loss):
    with pytest.raises(ValueError, match="labels 0 and 1"):
        KernelClassifier(loss=loss).fit(X, two)


@pytest.mark.slow
def test_the_hinge_is_svc(precision):
    model = classifier(loss=rk.losses.Hinge()).fit(X, two)
    reference = SVC(C=1 / (2 * N * 1e-2), gamma=0.5, tol=1e-10).fit(X, two)
    assert_close(model.decision_function(X_new), reference.decision_function(X_new))
    assert not hasattr(model.set_params(loss=None), "predict_proba")


@pytest.mark.slow
def test_a_lambda_may_weight_the_classes():
    loss = lambda y, f: jnp.where(y > 0, 1, 3) * jnp.logaddexp(0, -y * f)
    reference = logistic(class_weight={"no": 3}).fit(Phi, two)
    assert_close(classifier(loss=loss).fit(X, two).decision_function(X), reference.decision_function(Phi))


@pytest.mark.slow
def test_three_classes_are_multinomial_regression(precision):
    model, reference = classifier().fit(X, three, weights), logistic(weights.sum()).fit(Phi, three, weights)
    assert_close(model.predict_proba(X), reference.predict_proba(Phi))
    np.testing.assert_array_equal(model.predict(X), reference.predict(Phi))


@pytest.mark.slow
def test_a_lambda_of_all_the_scores():
    model = classifier(loss=lambda y, f: jax.nn.logsumexp(f) - f[y]).fit(X, three)
    assert_close(jax.nn.softmax(model.decision_function(X)), logistic().fit(Phi, three).predict_proba(Phi))


@pytest.mark.slow
def test_softmax_on_two_classes_is_logistic_with_half_the_penalty():
    model = classifier(loss=rk.losses.Softmax()).fit(X, two)
    assert_close(model.predict_proba(X), logistic(N / 2).fit(Phi, two).predict_proba(Phi))


@pytest.mark.slow
def test_a_margin_loss_scores_each_class_against_the_rest(precision):
    model = classifier(loss=lambda y, f: jnp.maximum(1 - y * f, 0)).fit(X, three)
    reference = OneVsRestClassifier(SVC(C=1 / (2 * N * 1e-2), gamma=0.5, tol=1e-10)).fit(X, three)
    assert_close(model.decision_function(X_new), reference.decision_function(X_new))


@pytest.mark.slow
def test_probabilities_against_the_rest(precision):
    model = classifier(loss=rk.losses.Logistic()).fit(X, three)
    assert_close(model.predict_proba(X), OneVsRestClassifier(logistic()).fit(Phi, three).predict_proba(Phi))
    np.testing.assert_array_equal(model.classes_[model.predict_proba(X_new).argmax(1)], model.predict(X_new))
