"""`cross_predict` beside separate fits, scikit-learn and cvxpy."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from sklearn.kernel_ridge import KernelRidge
from sklearn.metrics import roc_auc_score
from sklearn.model_selection import GroupKFold, LeaveOneOut, ShuffleSplit, TimeSeriesSplit, cross_val_predict
from sklearn.svm import SVC

import jaxrkhs as rk
from jaxrkhs.fitting.folds import Folds
from tests.helpers import CASES, N, hinge, rbf, sample, squared

FOLD = np.arange(N) % 3
LAMS = [1e-2, 1e-1, 3e-3]


@pytest.fixture
def together(monkeypatch):
    """No fold may fall back on a fit of its own."""
    monkeypatch.setattr(Folds, "_alone", lambda *_: pytest.fail("A fold was fitted alone."))


def separately(kernel, X, y, penalties, weights=None, **options):
    """Fits that never see the held-out rows, as (penalty, those rows, their predictions, the solution)."""
    take = lambda data, rows: (
        [data[i] for i in np.flatnonzero(rows)] if isinstance(data, list) else data[rows]
    )
    for k in range(3):
        out, own = k == FOLD, {} if weights is None else {"weights": weights[k != FOLD]}
        for i, Q in enumerate(penalties):
            sol = rk.fit(kernel, take(X, ~out), y[~out], penalty=Q, **own, **options)
            yield i, out, np.asarray(sol(take(X, out))), sol


def assert_same(kernel, X, y, penalties, atol=2e-3, **options):
    found = np.asarray(rk.cross_predict(kernel, X, y, penalties=penalties, folds=FOLD, **options))
    for i, out, expected, _ in separately(kernel, X, y, penalties, **options):
        errors = found[i, out] - expected
        if "outputs" in options and options.get("intercept"):  # Softmax leaves their common constant free.
            errors -= errors.mean()
        np.testing.assert_allclose(errors, 0, atol=atol)


@pytest.mark.parametrize(
    "splitter", [TimeSeriesSplit(3, gap=2), ShuffleSplit(3, test_size=20, random_state=0)]
)
def test_a_splitter_and_its_pairs_match_kernel_ridge(splitter, together):
    X, y, _ = sample()
    each = np.full((3, N), np.nan)
    for own, (train, test) in zip(each, splitter.split(X), strict=True):
        ridge = KernelRidge(alpha=len(train) * LAMS[0], kernel="rbf", gamma=0.5)
        own[test] = ridge.fit(X[train], y[train]).predict(X[test])
    expected = pd.DataFrame(each).mean()
    assert expected.isna().any()
    for folds in (splitter, splitter.split(X), list(splitter.split(X))):
        found = rk.cross_predict(rk.RBF(), X, y, loss=squared, penalties=LAMS[:1], folds=folds)
        np.testing.assert_allclose(found[0], expected, atol=1e-4)


@pytest.mark.quick
def test_leaving_out_one_row_at_a_time_matches_kernel_ridge(dtype, together):
    X, y, _ = sample()
    found = rk.cross_predict(rk.RBF(), X, y, loss=squared, penalties=LAMS, folds=N)
    assert found.shape == (3, N) and found.dtype == dtype
    for own, lam in zip(found, LAMS, strict=True):
        model = KernelRidge(alpha=(N - 1) * lam, kernel="precomputed")
        expected = cross_val_predict(model, rbf(X), y.astype(float), cv=LeaveOneOut())
        np.testing.assert_allclose(own, expected, atol=200 * np.finfo(dtype).eps)


def test_the_closed_form_takes_weights_outputs_an_intercept_and_a_basis(together):
    X, y, w = sample(singular=True)
    Y, B = np.stack([y, 5 + y**2], 1), np.hstack([np.ones((N, 1)), X])
    options = {"loss": rk.losses.Squared(), "outputs": 2, "intercept": True, "basis": lambda x: x}
    found = rk.cross_predict(rk.RBF(), X, Y, penalties=LAMS, folds=FOLD, weights=w, **options)
    assert found.shape == (3, N, 2)
    for own, lam in zip(np.asarray(found), LAMS, strict=True):
        for k in range(3):
            train = (k != FOLD) & (w > 0)
            A = rbf(X[train]) + np.diag(lam * w[train].sum() / w[train])
            system = np.block([[A, B[train]], [B[train].T, np.zeros((3, 3))]])
            solved = np.linalg.solve(system, np.vstack([Y[train], np.zeros((3, 2))]))
            expected = np.hstack([rbf(X, X[train]), B]) @ solved
            np.testing.assert_allclose(own[k == FOLD], expected[k == FOLD], atol=1e-4)


def assert_within_gaps(name, tol):
    """J(f) − J* ≥ λ‖f − f*‖², and |f(x)| ≤ ‖f‖ for this kernel."""
    X, y, w = sample(CASES[name].targets)
    options = {"loss": CASES[name].loss, "weights": w, "tol": tol}
    found = np.asarray(rk.cross_predict(rk.RBF(), X, y, penalties=LAMS, folds=FOLD, **options))
    for i, out, expected, sol in separately(rk.RBF(), X, y, LAMS, **options):
        gaps = np.array([sol.gap, tol * sol.objective], float)
        assert np.abs(found[i, out] - expected).max() <= np.sqrt(gaps / LAMS[i]).sum()


@pytest.mark.parametrize("name", ["hinge", pytest.param("logistic", marks=pytest.mark.slow)])
def test_folds_fitted_in_turn_agree_within_their_gaps(name, precision):
    assert_within_gaps(name, 1e-5)


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(
            name, marks=pytest.mark.slow if name in ("hinge", "logistic", "pinball") else pytest.mark.full
        )
        for name in CASES
        if name != "poisson"  # Its objective has no floor at 0, from which tol could count.
    ],
)
def test_folds_fitted_together_agree_within_their_gaps(name, precision, together, monkeypatch):
    monkeypatch.setattr("jaxrkhs.operators.factors.Factors.is_small", lambda *_: False)
    assert_within_gaps(name, 1e-4)


@pytest.mark.slow
def test_a_rare_class_is_ranked_as_well_as_by_the_svm():
    """The constant −1 is then almost within tol."""
    rng, n = np.random.default_rng(1), 1300
    X, fold = rng.uniform(0, 5, (n, 2)), np.arange(n) % 3
    y = np.where(np.sin(2 * X[:, 0]) + X[:, 1] / 3 + 0.3 * rng.normal(size=n) > 2.5, 1.0, -1)
    (found,) = rk.cross_predict(rk.RBF(0.7), X, y, loss=hinge, penalties=[1e-3], folds=fold, intercept=True)
    for out in fold[None] == np.arange(3)[:, None]:
        svm = SVC(C=1 / (2e-3 * np.sum(~out)), gamma=1 / 0.98, tol=1e-8).fit(X[~out], y[~out])
        expected = roc_auc_score(y[out], svm.decision_function(X[out]))
        assert roc_auc_score(y[out], found[out]) == pytest.approx(expected, abs=0.02)


@pytest.mark.slow
def test_a_held_out_target_does_not_reach_its_own_prediction(monkeypatch):
    monkeypatch.setattr("jaxrkhs.operators.factors.Factors.is_small", lambda *_: False)
    X, y, w = sample("signs")
    options = {"loss": hinge, "penalties": LAMS, "folds": FOLD, "weights": w, "tol": 1e-4}
    first, second = (
        np.asarray(rk.cross_predict(rk.RBF(), X, own, **options)) for own in (y, np.where(FOLD, y, -y))
    )
    np.testing.assert_allclose(first[:, FOLD == 0], second[:, FOLD == 0], atol=0.03)
    assert np.abs(first - second).max() > 0.5


OTHERS = {
    "softmax": {"loss": rk.losses.Softmax(), "outputs": 3, "intercept": True},
    "centres": {"loss": squared, "centers": sample(seed=1)[0][:8], "intercept": True},
    "ball": {"loss": squared, "penalties": [rk.penalties.Ball(1.0), 0.1]},
    "kernels": {"loss": rk.losses.Softmax(), "outputs": 3, "kernel": [rk.RBF(), rk.RBF(0.5), rk.Linear()]},
    "streamed": {"loss": squared, "memory": 12_000},
    "coupled": {"loss": rk.losses.Coupled(lambda y, f: jnp.var(y - f))},
    "terms": {"loss": squared, "terms": [rk.Term(np.zeros((2, 2)), np.ones(2), loss=squared)]},
    "constraints": {"loss": squared, "constraints": [rk.Constraint(np.eye(2), high=0.1)]},
}


@pytest.mark.slow
@pytest.mark.parametrize("name", OTHERS)
def test_the_other_options_of_fit(name):
    (X, y, _), options = sample(), {"kernel": rk.RBF(), "penalties": LAMS[:2]} | OTHERS[name]
    assert_same(X=X, y=np.digitize(y, [0, 1]) if "outputs" in options else y, atol=5e-3, **options)


@pytest.mark.slow
def test_strings_and_graphs():
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abc"), rng.integers(3, 9))) for _ in range(N)]
    paths = [([(i, i + 1) for i in range(len(word) - 1)], list(map(ord, word))) for word in words]
    y = np.array([word.count("ab") for word in words], float)
    for kernel, X in (rk.KmerSpectrum(2), words), (rk.WeisfeilerLehman(1), paths):
        K = rk.Precomputed(rk.gram(kernel, X))
        found, expected = (
            rk.cross_predict(*pair, y, loss=squared, penalties=LAMS, folds=FOLD)
            for pair in ((kernel, X), (K, np.arange(N)))
        )
        np.testing.assert_allclose(found, expected, atol=1e-3)


def test_folds_may_be_named_or_drawn():
    X, y, _ = sample()
    call = lambda **options: rk.cross_predict(rk.RBF(), X, y, loss=squared, penalties=LAMS, **options)
    days = pd.Series(pd.to_datetime(["2020-03-01", "2019-01-05", "2021-07-09"])[FOLD])
    for folds in (
        days,
        [["north", "east", "west"][k] for k in FOLD],
        pd.Categorical(FOLD),
        FOLD[:, None] - 0.5,
    ):
        np.testing.assert_allclose(call(folds=folds), call(folds=FOLD), atol=1e-5)
    np.testing.assert_array_equal(call(folds=3, key=1), call(folds=np.int64(3), key=1))
    assert np.abs(call(folds=3, key=1) - call(folds=3, key=2)).max() > 0.1


def test_a_large_offset_keeps_its_digits():
    X, y, _ = sample()
    options = {"loss": squared, "penalties": LAMS, "folds": FOLD, "intercept": True}
    near, far = (rk.cross_predict(rk.RBF(), X, y.astype(float) + shift, **options) for shift in (0, 1e9))
    np.testing.assert_allclose(far - 1e9, near, atol=1e-4)


def test_fits_that_fall_short_give_one_warning():
    X, y, w = sample("signs")
    with pytest.warns(
        rk.ConvergenceWarning, match=r"9 of the 9 fits on folds fell short\. For fold 0"
    ) as seen:
        rk.cross_predict(rk.RBF(), X, y, loss=hinge, penalties=LAMS, folds=FOLD, weights=w, max_steps=1)
    assert len(seen) == 1


def test_the_closed_form_warns_where_rounding_spoils_it():
    X, y, _ = sample(singular=True)
    with pytest.warns(rk.ConvergenceWarning, match="3 of the 6 fits"):
        rk.cross_predict(rk.RBF(), X, y, loss=squared, penalties=[1e-2, 1e-22], folds=FOLD)


def test_bad_arguments_name_their_cause():
    X, y, _ = sample()
    call = lambda X=X, **options: rk.cross_predict(rk.RBF(), X, y, loss=squared, penalties=LAMS, **options)
    for options, message in [
        ({"folds": np.zeros(N)}, "no training rows"),
        ({"folds": FOLD, "weights": FOLD == 1}, "that has any weight in fold 1.*no training rows"),
        ({"folds": 1}, "folds is 1"),
        ({"folds": N + 1}, f"folds is {N + 1}"),
        ({"folds": 2.5}, "folds is 2.5"),
        ({"folds": FOLD[1:]}, rf"folds has shape \({N - 1},\)"),
        ({"folds": GroupKFold(2)}, "folds is a GroupKFold that cannot split"),
        ({"folds": [([0, 1], [1, 2])]}, "number 0, whose two sides overlap"),
        ({"folds": np.where(np.arange(N) == 5, np.nan, FOLD)}, "no value in row 5"),
        ({"folds": np.array([1, "a"] * (N // 2), object)}, "mixes labels"),
        ({"init": np.zeros(N)}, "init could carry"),
        ({"penalty": 1.0}, "penalty is not an argument"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            call(**options)
    with pytest.raises(TypeError, match="cross_predict"):
        jax.jit(call)(X)
