"""Each criterion's value against refits and scikit-learn, and its optimum."""

import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy.optimize import minimize_scalar
from sklearn.gaussian_process import GaussianProcessClassifier, GaussianProcessRegressor
from sklearn.gaussian_process.kernels import RBF, ConstantKernel, WhiteKernel
from sklearn.kernel_ridge import KernelRidge
from sklearn.model_selection import KFold

import jaxrkhs as rk
from tests.helpers import CASES, N, hinge, rbf, sample, squared

X, y, weights = (np.asarray(v, float) for v in sample())
logistic, signs = CASES["logistic"].loss, np.sign(y)


def score(criterion, targets=y, **options):
    options = {"loss": squared, "penalty": 3e-3} | options
    return rk.tune(rk.RBF(), X, targets, criterion=criterion, max_steps=0, **options).tuning.score


def refits(targets, loss, w, intercept):
    """Leave each row out in turn, with λ · Σw held."""
    total = 0
    for i in np.flatnonzero(w):
        rest = w * (np.arange(N) != i)
        options = {"penalty": 3e-3 * w.sum() / rest.sum(), "weights": rest, "intercept": intercept}
        total += w[i] * loss(targets[i], rk.fit(rk.RBF(), X, targets, loss=loss, **options)(X)[i])
    return total / w.sum()


def test_loo_equals_n_refits(dtype):
    rtol = 1e-5 if dtype == np.float64 else 1e-3
    assert_allclose(score("loo"), refits(y, squared, np.ones(N), False), rtol)
    assert_allclose(score("loo", weights=weights, intercept=True), refits(y, squared, weights, True), rtol)


@pytest.mark.slow
def test_loo_is_close_for_a_smooth_loss():
    assert_allclose(
        score("loo", signs, loss=logistic, intercept=True), refits(signs, logistic, np.ones(N), True), 0.02
    )


@pytest.mark.quick
def test_evidence_is_the_marginal_likelihood(dtype):
    s = y @ np.linalg.solve(rbf(X) + N * 3e-3 * np.eye(N), y) / N
    process = GaussianProcessRegressor(s * RBF(1.0), alpha=s * N * 3e-3, optimizer=None).fit(X, y)
    assert_allclose(
        score("evidence"), -process.log_marginal_likelihood(), 1e-8 if dtype == np.float64 else 1e-4
    )


@pytest.mark.parametrize("scale", [1e-3, 1e3])
def test_evidence_reads_weights_as_precisions_of_any_scale(scale):
    live = weights > 0
    noise = 3e-3 * weights.sum() / weights[live]
    s = y[live] @ np.linalg.solve(rbf(X[live]) + np.diag(noise), y[live]) / live.sum()
    process = GaussianProcessRegressor(s * RBF(1.0), alpha=s * noise, optimizer=None).fit(X[live], y[live])
    assert_allclose(score("evidence", weights=scale * weights), -process.log_marginal_likelihood(), 1e-4)


@pytest.mark.slow
def test_evidence_with_an_intercept_and_laplaces_approximation(float64):
    classifier = GaussianProcessClassifier(1 / (2 * 3e-3 * N) * RBF(1.0), optimizer=None).fit(X, signs)
    assert_allclose(score("evidence", signs, loss=logistic), -classifier.log_marginal_likelihood(), 1e-5)
    # A flat prior is the limit of a wide one, less the width.
    K = rbf(X) + N * 3e-3 * np.eye(N) + 1e7
    s = y @ np.linalg.solve(K, y) / (N - 1)
    expected = ((N - 1) * (np.log(2 * np.pi * s) + 1) + np.linalg.slogdet(K)[1] - np.log(1e7)) / 2
    assert_allclose(score("evidence", intercept=True), expected, 1e-5)


def test_evidence_reaches_scikit_learns_optimum():
    process = GaussianProcessRegressor(ConstantKernel() * RBF([1.0, 1.0]) + WhiteKernel()).fit(X, y)
    sol = rk.tune(rk.RBF([1.0, 1.0]), X, y, loss=squared, penalty=1e-2, criterion="evidence")
    assert_allclose(sol.tuning.score, -process.log_marginal_likelihood(), atol=0.01)
    assert_allclose(sol(X + 0.1), process.predict(X + 0.1), atol=0.02)


def test_several_outputs_share_one_gaussian_process(precision):
    Y, options = np.column_stack([y, X[:, 0] ** 2]), {"loss": rk.losses.Squared(), "outputs": 2}
    process = GaussianProcessRegressor(ConstantKernel() * RBF(1.0) + WhiteKernel()).fit(X, Y)
    sol = rk.tune(rk.RBF(), X, Y, penalty=1e-2, criterion="evidence", **options)
    assert_allclose(sol.tuning.score, -process.log_marginal_likelihood(), atol=0.03)
    assert_allclose(sol(X + 0.1), process.predict(X + 0.1), atol=0.02)
    # Two copies of one output count twice.
    own = {"weights": weights, "intercept": True}
    twice = score("evidence", np.column_stack([y, y]), **options, **own)
    assert_allclose(twice, 2 * score("evidence", **own), 1e-3)


def test_a_prior_moves_the_optimum_to_the_posteriors():
    def posterior(log_length):
        K = rbf(X / np.exp(log_length)) + N * 3e-3 * np.eye(N)
        evidence = N * (np.log(2 * np.pi * y @ np.linalg.solve(K, y) / N) + 1) + np.linalg.slogdet(K)[1]
        return evidence / 2 + 20 * np.exp(log_length)

    best = minimize_scalar(posterior, bounds=(-3, 3))
    options = {"loss": squared, "penalty": 3e-3, "criterion": "evidence", "freeze": "penalty"}
    sol = rk.tune(rk.RBF(), X, y, prior=lambda p: 20 * p["lengthscale"], **options)
    assert_allclose([sol.kernel.lengthscale, sol.tuning.score], [np.exp(best.x), best.fun], 0.01)
    with pytest.raises(ValueError, match=r"prior reads 'penalty'.*\['lengthscale'\]"):
        rk.tune(rk.RBF(), X, y, prior=lambda p: p["penalty"], **options)
    with pytest.raises(ValueError, match=r'no use for prior.*criterion="evidence"'):
        score("cv", prior=lambda p: 0)


def test_cv_takes_the_users_folds_and_score():
    folds, errors = list(KFold(4).split(X)), np.zeros(N)
    for train, test in folds:
        model = KernelRidge(alpha=N * 3e-3, kernel="rbf", gamma=0.5).fit(X[train], y[train])
        errors[test] = np.abs(model.predict(X[test]) - y[test])
    assert_allclose(score("cv", folds=folds, score=rk.losses.Absolute()), errors.mean(), 1e-4)
    for same in (KFold(4), np.array(list("abcd")).repeat(N // 4)):
        assert_allclose(score("cv", folds=same, score=rk.losses.Absolute()), errors.mean(), 1e-4)
    assert_allclose(
        score("cv", folds=folds[:1], score=rk.losses.Absolute()), errors[folds[0][1]].mean(), 1e-4
    )


@pytest.mark.parametrize(
    ("criterion", "options", "message"),
    [
        ("loo", {"loss": hinge}, "without kinks"),
        ("evidence", {"loss": rk.losses.Absolute()}, "without kinks"),
        ("loo", {"loss": lambda y, f: jnp.log1p((y - f) ** 2)}, "a convex loss"),
        ("loo", {"loss": lambda y, f: jnp.sum((y - f) ** 2), "outputs": 2}, "a single output"),
        ("evidence", {"loss": lambda y, f: (y - f[0]) ** 2 + 2 * f[1] ** 2, "outputs": 2}, "a single output"),
        ("evidence", {"weights": np.full(N, 1 / N), "loss": CASES["poisson"].loss}, "count repeats"),
        ("joint", {"penalty": rk.penalties.Ball(1.0)}, "a number λ"),
        ("evidence", {"score": squared}, "no use for score"),
        ("loo", {"memory": 1e4}, "subset=2000"),
    ],
)
def test_a_criterion_that_does_not_apply_names_one_that_does(criterion, options, message):
    with pytest.raises(ValueError, match=f'{message}.*criterion="cv"'):
        score(criterion, **options)
