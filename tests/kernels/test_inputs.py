"""Inputs as users have them, and the mistakes that they make."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose

import jaxrkhs as rk
from tests.helpers import rbf, sample, squared

gaussian = lambda x, z: jnp.exp(-jnp.sum((x - z) ** 2) / 2e4)
dot = lambda x, z: x @ z
TIMES = 1.7e9 + np.array([0, 30, 60])


@pytest.mark.quick
@pytest.mark.parametrize("times", [TIMES, TIMES.astype(np.int64), -TIMES, TIMES.tolist()])
def test_timestamps_keep_their_digits(times):
    assert_allclose(rk.gram(rk.RBF(30.0), times)[0], [1, 0.606531, 0.135335], atol=1e-6)
    assert_allclose(rk.gram(2 * rk.RBF(30.0), times[1:], times[:1])[:, 0], [1.213061, 0.270671], atol=1e-6)
    assert_allclose(rk.gram(gaussian, times)[0], [1, 0.955997, 0.835270], atol=1e-6)


def test_a_fit_on_timestamps_predicts_between_them():
    y, K = np.array([1.0, 2, 4]), rbf(TIMES - 1.7e9, lengthscale=30)
    sol = rk.fit(rk.RBF(30.0), TIMES, y, loss=squared, penalty=0.01)
    expected = rbf([45], TIMES - 1.7e9, 30) @ np.linalg.solve(K + 0.03 * np.eye(3), y)
    assert_allclose(sol([1.7e9 + 45]), expected, rtol=1e-5)
    assert_allclose(jax.jit(lambda sol: sol([1.7e9 + 45]))(sol), expected, rtol=1e-5)


@pytest.mark.parametrize(("k", "X"), [(dot, TIMES), (rk.Linear(), TIMES), (rk.RBF(30.0), [0, *TIMES])])
def test_a_cast_that_must_merge_points_warns(k, X):
    with pytest.warns(rk.PrecisionWarning, match="Subtract an offset") as caught:
        rk.gram(k, X)
    assert caught[0].filename == __file__


@pytest.mark.parametrize("k", [rk.RBF(0.01), rk.Matern(0.01, 0.5), rk.Linear(), gaussian])
def test_harmless_rounding_is_silent(k):
    assert np.isfinite(rk.gram_diag(k, np.random.default_rng(0).uniform(size=20000))).all()


@pytest.mark.parametrize("k", [rk.RBF(100.0), gaussian])
@pytest.mark.parametrize("array", [np.array, jnp.array])
def test_unsigned_integers_do_not_wrap(k, array):
    assert_allclose(rk.gram(k, array([10, 200], "uint8")), [[1, 0.164474], [0.164474, 1]], atol=1e-6)


def test_a_kernel_that_indexes_gets_integers():
    table = jnp.array([[2.0, 1], [1, 3]])
    assert_allclose(rk.gram(lambda i, j: table[i, j], [1, 0], [1]), [[3], [1]])


def test_images_dicts_and_tables_are_vectors():
    X = np.random.default_rng(0).normal(size=(5, 6))
    for given in (X.reshape(5, 2, 3), {"a": X[:, 0], "b": X[:, 1:]}, (X[:, :2], X[:, 2:]), pd.DataFrame(X)):
        assert_allclose(rk.gram(rk.RBF(2.0), given), rbf(X, lengthscale=2), atol=1e-6)
    fields = {"a": X[:, 0], "b": X[:, 1:]}
    expected = np.outer(X[:, 0], X[:, 0]) + rbf(X[:, 1:])
    assert_allclose(rk.gram(rk.Linear().on("a") + rk.RBF().on("b"), fields), expected, atol=1e-6)
    assert_allclose(rk.gram(rk.Linear().on(0) + rk.RBF().on(slice(1, None)), X), expected, atol=1e-6)
    assert_allclose(
        rk.gram(rk.Linear().on(np.arange(6) < 1) + rk.RBF().on(range(-5, 0)), X), expected, atol=1e-6
    )


class Letters(rk.Kernel):
    """The number of pairs of equal letters."""

    def encode(self, X):
        return np.array([[word.count(letter) for letter in "abc"] for word in X])

    def evaluate(self, x, z):
        return x @ z


class Lengths(Letters):
    def encode(self, X):
        return [len(word) for word in X]


def test_encode_takes_strings_through_algebra_and_fits():
    words, K = ["aab", "bc", "c"], np.array([[14.0, 7, 3], [7, 6, 3], [3, 3, 2]])
    k = Letters() + Lengths()
    assert_allclose(rk.gram(k, words), K)
    assert_allclose(k("aab", "bc"), 7)
    assert_allclose(rk.gram((2 * Letters()).on("text"), {"text": words, "other": [1, 2, 3]})[0], [10, 2, 0])
    sol = rk.fit(k, words, [1, 2, 3], loss=squared, penalty=1.0)
    assert_allclose(
        sol.function.at("a"), [5, 2, 1] @ np.linalg.solve(K + 3 * np.eye(3), [1, 2, 3]), rtol=1e-4
    )


@pytest.mark.parametrize(
    ("call", "shapes"),
    [
        (lambda: rk.gram(rk.RBF([1, 2, 3]), np.ones((4, 1))), ["(3,)", "(1,)"]),
        (lambda: rk.gram(rk.RBF([1, 2, 3]).on([0, 1]), np.ones((4, 3))), ["(3,)", "(2,)"]),
        (lambda: rk.gram(rk.RBF().on([5]), np.ones((4, 2))), ["[5]", "(2,)"]),
        (lambda: rk.gram(rk.RBF(), np.ones((4, 2)), np.ones((3, 1))), ["(4, 2)", "(3, 1)"]),
        (lambda: rk.Function(rk.RBF(), np.ones((4, 2)), np.ones(4))(np.ones((5, 3))), ["(5, 3)", "(4, 2)"]),
        (lambda: rk.RBF()([1, 2], [1, 2, 3]), ["(1, 3)", "(1, 2)"]),
        (lambda: rk.gram_matvec(rk.RBF(), np.ones(4), np.ones(3), np.ones(4)), ["(4,)", "(3,)"]),
    ],
)
def test_mismatched_shapes_are_both_named(call, shapes):
    with pytest.raises(ValueError, match=".*".join(map(re.escape, shapes))):
        call()


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: rk.RBF(-1.0), "lengthscale is -1.0"),
        (lambda: rk.RBF([1.0, 0.0]), "lengthscale is 0.0 at index 1"),
        (lambda: rk.Periodic(1.0, np.nan), "period is nan"),
        (lambda: rk.Matern(1.0, 2), "nu is 2"),
        (lambda: rk.Polynomial(2.5), "degree is 2.5"),
        (lambda: rk.Polynomial(2**31), "degree is too large"),
        (lambda: rk.Polynomial(10**8, 0).features([1.0]), "listed only up to 1024"),
        (lambda: rk.Polynomial(1000).features([[1.0, 1.0]]), "has 501501 features"),
        (lambda: rk.Polynomial(2, -1), "offset is -1"),
        (lambda: -1 * rk.RBF(), "scale c .* is -1"),
        (lambda: rk.RBF() ** 0.5, "exponent p .* is 0.5"),
        (
            lambda: rk.gram(jax.tree.map(lambda leaf: leaf - 2, rk.RBF()), [1.0]),
            "lengthscale is -1.0.*constrain",
        ),
        (lambda: rk.gram(rk.RBF, [1.0]), "Pass an instance"),
        (lambda: rk.gram("rbf", [1.0]), "kernel is of type str"),
        (lambda: rk.gram(rk.RBF(), [[0, 1], [2, np.nan]]), "X has nan in row 1"),
        (lambda: rk.gram(rk.RBF(), [1.0], {"a": [0, np.inf]}), r"Z\['a'\] has inf in row 1"),
        (lambda: rk.gram(rk.RBF(), [1.0, 1e60]), "row 1, which overflows float32"),
        (lambda: rk.gram(rk.RBF(), np.ma.array([1, 2], mask=[0, 1])), "X has nan in row 1"),
        (lambda: rk.gram(rk.RBF(), np.ones((0, 2))), "X has no rows"),
        (lambda: rk.gram(rk.RBF(), [[1, 2], [3]]), "X is not a rectangular array"),
        (lambda: rk.gram(rk.RBF(), ["a", "b"]), "X has text"),
        (lambda: rk.gram(rk.RBF(), {"a": [1, 2], "b": [1]}), "fields of X differ in length"),
        (lambda: rk.gram(rk.Brownian().on([1]), [[-1, 1], [1, -2]]), "X has -2 in row 1"),
        (lambda: rk.gram(rk.Precomputed(np.eye(3)), [0, 3]), "X has 3 in row 1"),
        (lambda: rk.gram(rk.Precomputed(np.eye(3)), np.eye(3)), "Pass row numbers"),
        (lambda: rk.gram(lambda x, z: x * z, sample()[0]), "must return one real number"),
        (lambda: rk.gram(lambda x, z: np.exp(x @ z), sample()[0]), "kernel uses Python or NumPy"),
    ],
)
def test_bad_input_is_named(call, message):
    with pytest.raises((ValueError, TypeError), match=message):
        call()


def test_only_the_fields_that_need_integers_keep_them():
    table = jnp.eye(2) + 1
    k = lambda a, b: table[a["group"], b["group"]] * a["t"] * b["t"]
    Z = {"group": [0, 1], "t": [50000, 60000]}
    assert_allclose(rk.gram(k, Z)[0], [5e9, 3e9])
    assert_allclose(rk.gram(k, {"group": [0], "t": [0.5]}, Z), [[50000, 30000]])
    with pytest.raises(ValueError, match=r"X has 0.5 in row 0, but the kernel needs int32"):
        rk.gram(k, {"group": [0.5], "t": [1]}, Z)
    shared_bits = lambda x, z: jnp.sum(jax.lax.population_count(~(x ^ z)))
    assert_allclose(rk.gram(shared_bits, np.uint8([0, 255]))[0], [8, 0])


def test_tables_are_matched_by_column_name():
    table = pd.DataFrame(sample()[0], columns=["a", "b"])
    f = rk.Function(rk.RBF(), table, sample()[1])
    assert_allclose(f(table[["b", "a"]]), f(table.to_numpy()), atol=1e-6)
    with pytest.raises(ValueError, match=r"X has the columns \['a', 'c'\]"):
        f(table.rename(columns={"b": "c"}))


def test_a_mask_is_not_taken_for_the_equal_positions():
    X = sample()[0]
    assert_allclose(rk.gram(rk.RBF().on([0, 1]), X), rbf(X), atol=1e-6)
    assert_allclose(rk.gram(rk.RBF().on([False, True]), X), rbf(X[:, 1]), atol=1e-6)


def test_a_tuple_of_tuples_is_rows():
    assert_allclose(rk.gram_diag(rk.Linear(), ((0, 0), (1, 0), (0, 2))), [0, 1, 4])


def test_timestamps_keep_their_digits_under_transformations():
    f, expected = rk.Function(rk.RBF(30.0), TIMES, [1.0, 0, 0]), [1, 0.606531, 0.135335]
    assert_allclose(rk.Function(f.kernel, f.centers, f.alpha)(TIMES), expected, atol=1e-6)
    assert_allclose(jax.jit(rk.gram)(f.kernel, TIMES.astype(np.int32))[0], expected, atol=1e-6)
    with pytest.warns(rk.PrecisionWarning):
        jax.jit(f)(TIMES)
    with pytest.warns(rk.PrecisionWarning):
        jax.jit(lambda: rk.gram(dot, TIMES))()
    assert_allclose(jax.jit(lambda: rk.gram(gaussian, TIMES))()[0], [1, 0.955997, 0.835270], atol=1e-6)


def test_nanoseconds_keep_their_digits_in_float64(float64):
    assert_allclose(rk.gram(rk.RBF(30.0), 17 * 10**17 + np.array([0, 30]))[0, 1], np.exp(-0.5))


def test_white_noise_does_not_warn_of_rounding():
    X = np.random.default_rng(0).normal(size=(20, 2))
    assert_allclose(
        rk.gram(rk.RBF() + (lambda x, z: 0.1 * jnp.all(x == z)), X), rbf(X) + 0.1 * np.eye(20), atol=1e-6
    )
