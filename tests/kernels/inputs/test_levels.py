"""The kernel on levels."""

import pickle
from hashlib import blake2b

import jax
import numpy as np
import pandas as pd
import pytest

import jaxrkhs as rk
from jaxrkhs.sklearn import KernelRegressor
from tests.helpers import N, rbf, sample, squared

same = rk.Categorical()
X, y, _ = sample()
code = np.arange(N) % 8
table = pd.DataFrame({"age": X[:, 0], "shop": [f"shop {j}" for j in code]})
mixed, K = rk.RBF().on("age") + 0.5 * same.on("shop"), rbf(X[:, 0]) + 0.5 * (code[:, None] == code)


@pytest.mark.parametrize(
    ("levels", "others"),
    [
        (["a", "A", "a"], pd.Categorical(["a", "A", "new"])),
        ([7, "7", 7.0], np.array([7, "7", 8], object)),
        (np.array([0, 1, 0]) + 2**24, np.array([0.0, 1, 2]) + 2**24),
        (np.array([0, 1, 0]) + 2**62, pd.array(np.arange(3) + 2**62, "UInt64")),
        ([0.1, 0.1 + 1e-12, 0.1], [np.float32(0.1), 0.1 + 1e-12, 0.2]),
        (np.array([0, 1, 0], "M8[s]"), pd.to_datetime([0, 1, 2], unit="s", utc=True)),
    ],
)
def test_levels_are_equal_whatever_their_types(levels, others):
    np.testing.assert_array_equal(rk.gram(same, levels, others), [[1, 0, 0], [0, 1, 0], [1, 0, 0]])


def test_all_of_several_columns_must_be_equal():
    levels = pd.DataFrame({"id": np.array([0, 1, 0, 0]) + 2**60, "dose": [0.5, 0.5, 0.5, 1]})
    np.testing.assert_array_equal(rk.gram(same, levels, levels.iloc[:1, ::-1]).ravel(), [1, 0, 1, 0])


def test_levels_stand_beside_numbers_in_any_container():
    by_place, numbers = rk.RBF().on(0) + 0.5 * same.on(1), np.c_[X[:, 0], code + 9876543210]
    for kernel, rows in [
        *((mixed, own) for own in (table, table.astype({"shop": "category"}), table.to_dict("list"))),
        *((by_place, own) for own in (table, table.to_numpy().tolist(), numbers, (X[:, 0], table.shop))),
    ]:
        np.testing.assert_allclose(rk.gram(kernel, rows), K, atol=1e-6)


def test_traced_levels_match_concrete_ones():
    values = jax.jit(lambda x: rk.gram(same, x, [0.1, 3]))(np.array([0.1, 3.0]))
    np.testing.assert_array_equal(values, np.eye(2))


@pytest.mark.parametrize("blank", [None, np.nan, pd.NA])
def test_a_blank_is_named(blank):
    with pytest.raises(ValueError, match=r"X\['shop'\] has a missing value in row 1.*unknown"):
        rk.gram(mixed, {"age": [1, 2], "shop": ["a", blank]})


@pytest.mark.slow
def test_a_new_level_has_no_effect_in_a_stored_model_or_an_estimator(tmp_path):
    new, cross = (
        table.assign(shop=table.shop.replace("shop 0", "new")),
        np.where(code[:, None], K, rbf(X[:, 0])),
    )
    expected = cross @ np.linalg.solve(K + N * 1e-2 * np.eye(N), y)
    sol = rk.fit(mixed, table, y, loss=squared, penalty=1e-2)
    rk.save(tmp_path / "model", sol)
    estimator = KernelRegressor(mixed, penalty=1e-2, intercept=False).fit(table, y)
    for predict in (sol, rk.load(tmp_path / "model"), pickle.loads(pickle.dumps(sol)), estimator.predict):
        np.testing.assert_allclose(predict(new), expected, atol=1e-4)


def test_the_encoding_never_changes():
    """Stored models hold it, so it may depend on neither the process nor the release."""
    words = lambda text: (
        np.frombuffer(blake2b(text, digest_size=9).digest(), "u1").reshape(3, 3) @ [65536, 256, 1]
    )
    expected = map(words, [b"text a", b"number 7", b"number 0.1", b"milliseconds 86400000"])
    np.testing.assert_array_equal(same.encode(["a", 7.0, 0.1, np.datetime64(1, "D")]), list(expected))


@pytest.mark.slow
def test_a_tuned_scale_is_a_random_effect():
    """In a balanced design, the analysis of variance gives the REML estimates."""
    rng = np.random.default_rng(0)
    target = 3 + rng.normal(size=8)[code] + 0.7 * rng.normal(size=N)
    means = target.reshape(-1, 8).mean(0)
    noise = np.sum((target - means[code]) ** 2) / (N - 8)
    between = means.var(ddof=1) - noise / 6
    options = {"loss": rk.losses.Squared(), "penalty": 1 / N, "intercept": True, "freeze": ["penalty"]}
    sol = rk.tune(1.0 * same, table.shop, target, criterion="evidence", **options)
    np.testing.assert_allclose(sol.kernel.scale, between / noise, rtol=1e-2)
    shrunk = between / (between + noise / 6) * (means - means.mean())
    np.testing.assert_allclose(sol([*table.shop[:8], "new"]), means.mean() + np.r_[shrunk, 0], atol=2e-3)
