"""`conformal` beside CV+ written out from separate fits, and its coverage in small simulations."""

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from scipy.special import log_softmax
from sklearn.model_selection import TimeSeriesSplit

import jaxrkhs as rk
from tests.helpers import CASES, N, rbf, sample, squared

FOLD, LAM = np.arange(N) % 3, 1e-2
RANK = 40  # ⌈0.8 (N + 1)⌉
NEW = np.random.default_rng(1).normal(size=(30, 2)).astype(np.float32) * 1.5
QUANTILES = np.array([0.1, 0.9], "f")
quantiles = lambda y, f: jnp.sum(jnp.maximum(QUANTILES * (y - f), (QUANTILES - 1) * (y - f)))


def conformal(X, y, kernel=None, **options):
    return rk.conformal(kernel or rk.RBF(), X, y, **({"penalty": LAM, "folds": FOLD, "level": 0.8} | options))


def left_out(X, y, kernel=None, **options):
    """Each row's prediction without its fold; and that same fit's at NEW, in shape (rows, new, …)."""
    fits = [rk.fit(kernel or rk.RBF(), X, y, penalty=LAM, weights=k != FOLD, **options) for k in range(3)]
    own, new = (np.stack([sol(points) for sol in fits], dtype=float) for points in (X, NEW))
    return own[FOLD, np.arange(N)], new[FOLD]


def plus(scores, low, high, rank=RANK):
    return -np.sort(scores[:, None] - low, 0)[rank - 1], np.sort(high + scores[:, None], 0)[rank - 1]


def by_class(scores, new, classes):
    """Each class is ranked among its own rows, and a set that would be empty gets the best."""
    masks = classes[None] == np.arange(new.shape[2])[:, None]
    beaten = [np.sum(scores[own, None] < new[own, :, k], 0) for k, own in enumerate(masks)]
    sets = np.transpose(beaten) < np.ceil(0.8 * (masks.sum(1) + 1) - 1e-9)
    return np.where(sets.any(1, keepdims=True), sets, np.eye(len(masks), dtype=bool)[new.mean(0).argmin(1)])


@pytest.mark.quick
def test_the_interval_is_cv_plus(dtype):
    X, y, _ = sample()
    bars, own, new = conformal(X, y, loss=squared), np.empty(N), np.empty((N, len(NEW)))
    for out in FOLD[None] == np.arange(3)[:, None]:
        alpha = np.linalg.solve(rbf(X[~out]) + LAM * np.sum(~out) * np.eye(np.sum(~out)), y[~out])
        own[out], new[out] = rbf(X[out], X[~out]) @ alpha, rbf(NEW, X[~out]) @ alpha
    close, scores = 200 * np.finfo(dtype).eps, np.abs(y - own)
    np.testing.assert_allclose(bars.interval(NEW), plus(scores, new, new), atol=close)
    np.testing.assert_allclose(bars.interval(NEW, 0.5), plus(scores, new, new, 25), atol=close)
    np.testing.assert_allclose(
        bars.solution(NEW), rk.fit(rk.RBF(), X, y, loss=squared, penalty=LAM)(NEW), atol=close
    )
    assert bars.interval(NEW)[0].dtype == dtype and bars.level == 0.8


OPTIONS = {
    "centres": {"loss": squared, "centers": sample(seed=1)[0][:8], "intercept": True},
    "basis": {"loss": squared, "basis": lambda x: x, "intercept": True},
    "absolute": {"loss": CASES["absolute"].loss, "intercept": True},
    "terms": {"loss": squared, "terms": [rk.Term(np.zeros((2, 2)), np.ones(2), loss=squared)]},
    "constraints": {"loss": squared, "constraints": [rk.Constraint(np.eye(2), high=0.1)]},
}


@pytest.mark.parametrize(
    "name",
    [
        name if name in ("centres", "basis") else pytest.param(name, marks=pytest.mark.slow)
        for name in OPTIONS
    ],
)
def test_the_options_of_fit(name):
    X, y, _ = sample()
    own, new = left_out(X, y, **OPTIONS[name])
    np.testing.assert_allclose(
        conformal(X, y, **OPTIONS[name]).interval(NEW), plus(np.abs(y - own), new, new), atol=5e-3
    )


@pytest.mark.slow
def test_quantiles_are_widened_by_one_score():
    (X, y, _), options = sample(), {"loss": quantiles, "outputs": 2, "intercept": True}
    own, new = left_out(X, y, **options)
    expected = plus(np.maximum(own.min(1) - y, y - own.max(1)), new.min(2), new.max(2))
    np.testing.assert_allclose(conformal(X, y, **options).interval(NEW), expected, atol=0.01)


@pytest.mark.parametrize("kernel", [None, pytest.param([rk.RBF(), rk.Linear()], marks=pytest.mark.slow)])
def test_each_column_of_y_gets_its_own_interval(kernel):
    (X, y, _), options = sample(), {"loss": rk.losses.Squared(), "outputs": 2, "kernel": kernel}
    own, new = left_out(X, Y := np.stack([y, 10 * y**2], 1), **options)
    found = np.array(conformal(X, Y, **options).interval(NEW))
    for j in range(2):
        expected = plus(np.abs(Y - own)[:, j], new[..., j], new[..., j])
        np.testing.assert_allclose(found[..., j], expected, atol=1e-3)


def test_counts_get_an_interval_on_their_own_scale():
    (X, y, _), options = sample("counts"), {"loss": CASES["poisson"].loss, "intercept": True}
    own, new = (np.exp(f / 2) for f in left_out(X, y, **options))
    expected = np.maximum(plus(np.abs(np.sqrt(y) - own), new, new), 0) ** 2
    np.testing.assert_allclose(conformal(X, y, **options).interval(NEW), expected, 0.01, 0.01)


def test_sizes_with_relative_noise_get_an_interval_on_the_log_scale():
    (X, y, _), options = sample(), {"loss": lambda y, f: y * jnp.exp(-f) + f, "intercept": True}
    own, new = left_out(X, np.exp(y), **options)
    expected = plus(np.abs(y - own), new, new)
    np.testing.assert_allclose(np.log(conformal(X, np.exp(y), **options).interval(NEW)), expected, atol=0.01)


@pytest.mark.parametrize(
    "loss",
    [lambda y, f: jax.nn.logsumexp(f) - f[y], pytest.param(rk.losses.Softmax(), marks=pytest.mark.slow)],
)
def test_the_sets_of_softmax_are_cv_plus(loss):
    """With these labels, the lambda's rounding rises as all its outputs move away from y."""
    (X, y, _), options = sample(), {"loss": loss, "outputs": 3, "intercept": True}
    labels = np.digitize(np.argsort(np.argsort(y)), [15, 32])
    own, new = (-log_softmax(f, -1) for f in left_out(X, labels, **options))
    bars = conformal(X, labels, **options)
    np.testing.assert_array_equal(bars.sets(NEW), by_class(own[np.arange(N), labels], new, labels))
    with pytest.raises(TypeError, match=r"Use \.sets"):
        bars.interval(NEW)


@pytest.mark.parametrize(
    ("loss", "labels", "sign"),
    [
        (CASES["logistic"].loss, (-1, 1), 1),
        pytest.param(rk.losses.Hinge(), (-1, 1), 1, marks=pytest.mark.slow),
        pytest.param(lambda y, f: jax.nn.softplus(f) - y * f, (0, 1), 1, marks=pytest.mark.slow),
        pytest.param(lambda y, f: jax.nn.softplus(y * f), (-1, 1), -1, marks=pytest.mark.slow),
    ],
)
def test_two_classes_have_their_columns_in_sorted_order(loss, labels, sign):
    X, signs, _ = sample("signs")
    own, new = left_out(X, y := np.where(signs > 0, *labels[::-1]), loss=loss, intercept=True)
    expected = by_class(-sign * signs * own, sign * new[..., None] * [1, -1], signs > 0)
    np.testing.assert_array_equal(conformal(X, y, loss=loss, intercept=True).sets(NEW), expected)


def test_a_rare_class_is_covered_and_no_set_is_empty():
    rng, covered = np.random.default_rng(0), []
    for rare in (1, 2, *[5] * 30):
        y = np.where(np.arange(N + 2000) % N < rare, 1.0, -1.0)
        X = rng.normal(size=(len(y), 2)) + y[:, None] / 2
        sets = np.asarray(conformal(X[:N], y[:N], loss=CASES["logistic"].loss, intercept=True).sets(X[N:]))
        covered.append([sets[y[N:] == label, k].mean() for k, label in enumerate((-1, 1))])
        assert sets.any(1).all()
    assert covered[0][1] == covered[1][1] == 1  # So few rows cannot rule their class out.
    assert np.all(np.mean(covered[2:], 0) > 0.77)


def test_copies_of_a_row_are_held_out_together_and_replicates_are_not():
    rng = np.random.default_rng(0)
    X, y = np.tile(2 * rng.normal(size=(N // 2, 2)), (2, 1)), np.tile(rng.normal(size=N // 2), 2)
    options = {"kernel": rk.RBF(0.3), "loss": squared, "penalty": 1e-6, "folds": 3}
    low, high = conformal(X, y, **options).interval(2 * rng.normal(size=(500, 2)))
    assert np.mean(np.abs(rng.normal(size=500) - (low + high) / 2) < (high - low) / 2) > 0.7
    doses = np.tile(np.arange(N)[:, None] % 3, 2)
    low, high = conformal(doses, 10 * doses[:, 0] + rng.integers(0, 2, N), **options).interval(doses)
    assert np.max(high - low) < 2


def test_folds_that_go_forward_put_their_errors_round_the_whole_fit():
    X, y, _ = sample()
    errors = []
    for train, test in TimeSeriesSplit(3).split(X):
        alpha = np.linalg.solve(rbf(X[train]) + LAM * len(train) * np.eye(len(train)), y[train])
        errors += list(np.abs(rbf(X[test], X[train]) @ alpha - y[test]))
    bars = conformal(X, y, loss=squared, folds=TimeSeriesSplit(3))
    f, half = np.asarray(bars.solution(NEW)), sorted(errors)[int(np.ceil(0.8 * (len(errors) + 1))) - 1]
    np.testing.assert_allclose(bars.interval(NEW), [f - half, f + half], atol=1e-4)
    ends = conformal(X, y, loss=squared, folds=[(train, test)]).interval(NEW)
    np.testing.assert_allclose(np.mean(ends, 0), f, atol=1e-4)


def test_rows_without_weight_have_no_score():
    X, y, w = sample()
    y[w == 0] = 100
    found = conformal(X, y, loss=squared, weights=w).interval(NEW)
    expected = conformal(X[w > 0], y[w > 0], loss=squared, weights=w[w > 0], folds=FOLD[w > 0]).interval(NEW)
    np.testing.assert_allclose(found, expected, atol=1e-4)


def test_a_large_offset_keeps_its_digits():
    X, y, _ = sample()
    near, far = (
        conformal(X, y.astype(float) + c, loss=squared, intercept=True).interval(NEW) for c in (0, 1e9)
    )
    np.testing.assert_allclose(np.array(far) - 1e9, near, atol=1e-4)


@pytest.mark.slow
def test_strings_and_frames():
    rng = np.random.default_rng(0)
    words = ["".join(rng.choice(list("abc"), rng.integers(3, 9))) for _ in range(N + 5)]
    y, kernel = np.array([word.count("ab") + len(word) for word in words[:N]]), rk.KmerSpectrum(2)
    expected = conformal(np.arange(N), y, rk.Precomputed(rk.gram(kernel, words)), loss=squared)
    found = conformal(words[:N], y, kernel, loss=squared).interval(words[N:])
    np.testing.assert_allclose(found, expected.interval(np.arange(N, N + 5)), atol=1e-3)
    frame = lambda X: pd.DataFrame(X, columns=["a", "b"])
    bars = conformal(frame(sample()[0]), pd.Series(y), loss=squared)
    np.testing.assert_array_equal(bars.interval(frame(NEW)[["b", "a"]]), bars.interval(NEW))


def test_coverage_under_heavy_tailed_uneven_noise():
    """One draw's coverage varies by 0.04, and so the mean of 30 by 0.008."""
    rng, covered = np.random.default_rng(0), []
    for _ in range(30):
        X = rng.uniform(-2, 2, (N + 500, 2))
        y = np.sin(2 * X[:, 0]) + 0.2 * np.abs(X[:, 1]) * rng.standard_t(2, len(X))
        low, high = conformal(X[:N], y[:N], loss=squared, level=0.9, folds=8).interval(X[N:])
        covered.append(np.mean((low <= y[N:]) & (y[N:] <= high)))
    assert 0.895 < np.mean(covered) < 0.945


def test_bad_arguments_name_their_cause():
    X, y, _ = sample()
    for options, message in [
        *(({"level": level}, f"level is {level}.*between 0 and 1") for level in (0, 1, 90, -0.1, np.nan)),
        ({"level": "90%"}, "level"),
        ({"level": 0.99}, f"at least 99 rows.*X has {N}.*at most 0.9795"),
        ({"level": 0.9, "weights": np.arange(N) < 8}, "at least 9 rows.*X has 8"),
        ({"folds": ["a"] * N}, "no training rows"),
        ({"observe": lambda f, x: 2 * f(x)}, "observe makes y"),
        ({"loss": lambda y, f: (y - 3 * f - 1) ** 2}, "does not show how f predicts y"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            conformal(X, y, **({"loss": squared} | options))
    with pytest.raises(ValueError, match="y is the same in every row"):
        conformal(X, np.ones(N), loss=CASES["logistic"].loss)
    bars = conformal(X, y, loss=squared)
    with pytest.raises(TypeError, match=r"Use \.interval"):
        bars.sets(NEW)
    with pytest.raises(ValueError, match="at least 999 rows"):
        bars.interval(NEW, 0.999)
