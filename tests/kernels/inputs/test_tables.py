"""Inputs as people have them: each works, or gets a message that names the column or the conversion."""

import jax.numpy as jnp
import numpy as np
import pandas as pd
import pytest
import scipy.sparse

import jaxrkhs as rk
from jaxrkhs.core.batches import take_batch
from tests.helpers import rbf, sample, squared

pytestmark = pytest.mark.quick
k = rk.RBF(1.0)
plain = np.array([[1, 0.5, 1, 0], [2, 1.5, 0, 1], [0, 1.0, 1, 1]])


@pytest.fixture
def table():
    types = {"count": "Int64", "dose": "Float32", "smoker": bool, "treated": "boolean"}
    return pd.DataFrame(plain, columns=list(types), index=[7, 3, 5]).astype(types)


@pytest.mark.smoke
def test_nullable_and_boolean_columns(table):
    np.testing.assert_allclose(rk.gram(k, table), rbf(plain), rtol=1e-6)


@pytest.mark.parametrize(
    ("column", "message"),
    [
        (["a", "b", "a"], r"X\['extra'\] has text, such as 'a'.*get_dummies"),
        (["007", "1", "2"], r"X\['extra'\] has text, such as '007'"),
        (pd.Categorical(["a", "b", "a"]), r"X\['extra'\] has text"),
        (pd.array([None, "b", "a"], "string"), r"X\['extra'\] has text, such as 'b'"),
        (pd.array([1, None, 2], "Int64"), r"X\['extra'\] has nan in row 1"),
        (pd.array([True, False, None], "boolean"), r"X\['extra'\] has nan in row 2"),
        ([np.inf, 1.0, 2.0], r"X\['extra'\] has inf in row 0"),
        (pd.to_datetime(["2020", None, "2021"]), r"X\['extra'\] has a missing value \(NaT\) in row 1"),
        (pd.to_datetime(["2020", "2021", None], utc=True), r"X\['extra'\].*\(NaT\) in row 2"),
    ],
)
def test_a_bad_column_is_named(table, column, message):
    with pytest.raises((TypeError, ValueError), match=message):
        rk.gram(k, table.assign(extra=column))


def test_a_row_of_a_table_is_matched_by_name(table):
    f = rk.Function(rk.RBF([1.0, 2, 3, 4]), table, np.array([1.0, -2, 3]))
    row = table.iloc[1]
    np.testing.assert_allclose(f.at(row.iloc[::-1]), f(plain)[1], rtol=1e-6)
    with pytest.raises(ValueError, match="Select the same ones"):
        f.at(row.rename({"dose": "weight"}))


def test_lists_of_rows_and_sums_of_functions_keep_the_names(table):
    ard, alpha = rk.RBF([1.0, 2, 3, 4]), np.array([1.0, -2, 3])
    f, turned = rk.Function(ard, table, alpha), table.iloc[:, ::-1]
    for rows in ([row for _, row in turned.iterrows()], list(turned.itertuples(index=False))):
        np.testing.assert_allclose(f(rows), f(plain), rtol=1e-6)
    np.testing.assert_allclose((rk.Function(ard, plain, alpha) + f)(turned), 2 * f(plain), rtol=1e-5)


def test_the_first_table_of_a_matrix_sets_the_order(table):
    K = rk.gram(rk.RBF([1.0, 2, 3, 4]), table, table.iloc[:, ::-1])
    np.testing.assert_allclose(K, rbf(plain / [1, 2, 3, 4]), rtol=1e-6)


def test_names_that_could_mean_two_things_are_refused(table):
    twice, on = table.set_axis(list("aabc"), axis=1), lambda X: rk.Function(k, X, np.ones(3))
    for call, message in (
        (lambda: on(twice)(table.iloc[:, 1:].set_axis(list("abc"), axis=1)), "repeated names"),
        (lambda: rk.gram(k.on("a"), twice), "one of each"),
        (lambda: rk.gram(k.on(1), table.set_axis([1, 2, 3, 4], axis=1)), "position"),
        (lambda: on(table[["dose"]])(table["count"]), "Series named 'count'"),
        (lambda: on(table)(table.iloc[0]), r"iloc\[\[i\]\]"),
        (lambda: rk.fit(k, plain, twice, loss=squared, penalty=1.0), "distinct names"),
    ):
        with pytest.raises(ValueError, match=message):
            call()


def test_a_loss_can_take_a_tables_row_as_a_vector(table):
    loss, alpha = lambda y, f: jnp.sum((y - f) ** 2), np.eye(3, 4)
    J = rk.objective(k, plain, table, alpha, loss=loss, penalty=0.0)
    np.testing.assert_allclose(J, np.sum((plain - rbf(plain) @ alpha) ** 2) / 3, rtol=1e-5)
    for faulty in (lambda y, f: max(y["dose"], f), lambda y, f: max(y @ y, f)):
        with pytest.raises(TypeError, match=r"jnp\.maximum"):
            rk.fit(k, plain, table, loss=faulty, penalty=1.0)


def test_a_kernel_chooses_a_tables_columns_by_name(table):
    table = table.assign(note=["unused", None, "text"], gene=["AAC", "CA", "AC"])
    numbers = 1 + 2 * rk.RBF([1.0, 2.0]).on(["dose", "count"])
    expected = 1 + 2 * rbf(plain[:, [1, 0]] / [1, 2])
    np.testing.assert_allclose(rk.gram(numbers, table, table[["count", "dose"]]), expected, rtol=1e-6)
    both = rk.gram(numbers + rk.KmerSpectrum(2).on("gene"), table)
    np.testing.assert_allclose(both, expected + np.array([[2, 0, 1], [0, 1, 0], [1, 0, 1]]), rtol=1e-6)
    with pytest.raises(ValueError, match=r"reads the columns \['dose'\]"):
        rk.gram(numbers, table, table[["count"]])
    with pytest.raises(ValueError, match="every part of the kernel"):
        rk.gram(numbers + rk.Linear(), table[["count", "dose"]])


def test_a_constant_can_be_added_to_a_kernel_on_strings():
    np.testing.assert_array_equal(rk.gram(rk.KmerSpectrum(2) + 1, ["AAC", "AC"]), [[3, 2], [2, 2]])


@pytest.mark.slow
def test_named_columns_with_centres_tuning_and_a_file(tmp_path):
    X, y, _ = sample()
    table = pd.DataFrame({"note": "text", "b": X[:, 1], "a": X[:, 0]})
    options = {"loss": squared, "penalty": 1e-2, "centers": 8, "subset": 24, "max_steps": 1}
    named, by_place = rk.tune(k.on(["a", "b"]), table, y, **options), rk.tune(k, X, y, **options)
    assert named.function._points.source.columns is None  # Or plots would mislabel the sorted fields.
    np.testing.assert_allclose(named.at(table.iloc[0]), by_place(X)[0], atol=1e-4)
    rk.save(tmp_path / "model", named)
    np.testing.assert_allclose(rk.load(tmp_path / "model")(table), by_place(X), atol=1e-4)
    np.testing.assert_allclose(
        named.function.gradient(table)["b"], by_place.function.gradient(X)[:, 1], atol=1e-4
    )


@pytest.mark.slow
def test_every_container_gives_the_same_fit():
    X, y, _ = sample()
    X, y = np.round(2 * X), np.round(4 * y)
    fit = lambda X, y: rk.fit(k, X, y, loss=squared, penalty=1e-2)(X)
    expected = rbf(X) @ np.linalg.solve(rbf(X) + len(X) * 1e-2 * np.eye(len(X)), y)
    read_only = lambda a: np.broadcast_to(a, a.shape)
    for convert in (np.ndarray.tolist, jnp.asarray, read_only, lambda a: a.astype(np.int8)):
        np.testing.assert_allclose(fit(convert(X), convert(y)), expected, atol=1e-4)
    np.testing.assert_allclose(fit(X, y[:, None]), expected, atol=1e-4)
    np.testing.assert_allclose(fit(pd.DataFrame(X), pd.Series(y).astype("Int64")), expected, atol=1e-4)


def test_text_and_missing_arguments_are_named():
    fit = lambda X=plain, y=(1, 2, 3), **more: rk.fit(k, X, y, loss=squared, penalty=1.0, **more)
    with pytest.raises(ValueError, match="y has nan in row 2"):
        fit(y=[1, 2, pd.NA])
    with pytest.raises(TypeError, match="y has text, such as 'no'"):
        fit(y=["no", "yes", "no"])
    with pytest.raises(ValueError, match="weights has nan in row 1"):
        fit(weights=pd.Series([True, None, True], dtype="boolean"))


@pytest.mark.parametrize("kind", ["matrix", "array"])
@pytest.mark.parametrize("layout", ["csr", "csc", "coo", "lil", "dok", "dia", "bsr"])
def test_a_sparse_matrix_stands_for_its_dense_form(layout, kind):
    X, y, _ = sample()
    X[X < 0] = 0
    sparse = getattr(scipy.sparse, f"{layout}_{kind}")(X)
    np.testing.assert_array_equal(rk.gram(k, sparse), rk.gram(k, X))
    np.testing.assert_array_equal(take_batch(sparse, np.array([5, 2])).toarray(), X[[5, 2]])
    ours, dense = (rk.fit(k, given, y, loss=squared, penalty=1e-2) for given in (sparse, X))
    np.testing.assert_array_equal(ours(sparse), dense(X))
    assert ours.at(sparse.tocsr()[[3]]) == dense.at(X[3])


def test_a_sparse_matrix_whose_dense_form_cannot_fit_is_refused():
    with pytest.raises(rk.TooLargeError, match=r"X is sparse.*TruncatedSVD"):
        rk.gram(k, scipy.sparse.coo_array((10**4, 10**10)))


def test_an_index_in_another_order_is_refused(table):
    y, alpha = pd.Series([1.0, 2, 4], [3, 5, 7]), np.ones(3)
    J = lambda y, loss=squared, **more: rk.objective(k, table, y, alpha, loss=loss, penalty=0.0, **more)
    expected, first = J(y.to_numpy()), lambda y, f: (y["t"] - f) ** 2
    for call, name in (
        (lambda: J(y), "y"),
        (lambda: J(y.to_frame("t"), first), "y"),
        (lambda: J({"t": y}, first), r"y\['t'\]"),
        (lambda: J(y.to_numpy(), weights=y**0), "weights"),
    ):
        with pytest.raises(ValueError, match=rf"indexes of X and {name} differ.*{name}\.loc\[X\.index\]"):
            call()
    for index in (table.index, pd.RangeIndex(3), pd.MultiIndex.from_product([[0], list("abc")])):
        assert J(y.set_axis(index)) == expected


@pytest.mark.parametrize("copies", [1, 2])
def test_nearly_all_labels_in_another_order_are_refused_but_not_a_lag_or_a_reset(copies):
    X, y, _ = sample()
    labels, order = np.arange(48) // copies, np.random.default_rng(0).permutation(48)
    fit = lambda a, b: rk.fit(k, pd.DataFrame(X, a), pd.Series(y, b), loss=squared, penalty=1e-2)
    with pytest.raises(ValueError, match=r"of the same 48 labels in another order.*X\.align\(y"):
        fit(labels, labels[order] + 1)
    with pytest.raises(ValueError, match=r"indexes of X\['a'\] and X\['b'\] differ"):
        rk.gram(k, {"a": pd.Series(y, labels), "b": pd.Series(y, labels[order])})
    assert fit(labels, labels + 1).converged and fit(2 * order, labels).converged


def test_a_loss_reads_a_tables_columns_as_attributes(table):
    J = lambda loss: rk.objective(k, plain, table, np.ones(3), loss=loss, penalty=0.0)
    np.testing.assert_allclose(
        J(lambda y, f: (y.dose - f) ** 2), np.mean((plain[:, 1] - rbf(plain).sum(1)) ** 2), 1e-5
    )
    with pytest.raises(AttributeError, match=r"no field 'does'.*'dose'"):
        J(lambda y, f: (y.does - f) ** 2)


def test_a_kernel_and_a_function_read_a_tables_row_by_name_or_position(table):
    doses = plain[:, 1]
    for kernel in (lambda x, z: x["dose"] * z.dose, rk.Linear().after(lambda x: x["dose"])):
        np.testing.assert_allclose(rk.gram(kernel, table, table.iloc[:, ::-1]), np.outer(doses, doses))
    m = rk.mercer(k, rk.measures.Counting(table))
    for g in (lambda row: row["dose"], lambda row: row.dose, lambda row: row[1]):
        np.testing.assert_array_equal(m.coefficients(g), m.coefficients(doses))
    with pytest.raises(KeyError, match="no field 'does'"):
        m.coefficients(lambda row: row["does"])


def test_a_field_may_have_the_name_of_a_method_of_dict():
    x = np.linspace(0, 3, 30)
    loss = lambda y, f: (y.values - f) ** 2
    assert rk.objective(rk.RBF(), x, {"values": 2 + 0 * x}, 0 * x, loss=loss, penalty=1.0) == pytest.approx(4)


def test_the_gradient_of_outputs_that_read_different_columns():
    table = pd.DataFrame({"a": [0.0, 1.0], "b": [2.0, 5.0]})
    kernels, options = [rk.Linear().on("b"), rk.Linear()], {"loss": rk.losses.Squared(), "penalty": 0.1}
    f = rk.fit(kernels, table, [[1.0, 2.0], [3.0, 1.0]], **options).function
    slopes = f.gradient(table)
    for name in table:  # f is linear, so a difference is exact.
        np.testing.assert_allclose(
            slopes[name], f(table.assign(**{name: table[name] + 1})) - f(table), atol=1e-4
        )
