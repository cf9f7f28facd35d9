"""From a table to features. Nothing here fits, and equal features give equal fits."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import jaxrkhs as rk
from jaxrkhs.sklearn import AutoKernelClassifier, AutoKernelRegressor
from jaxrkhs.sklearn.auto.table import Column, as_frame, read
from jaxrkhs.sklearn.tables.cells import Cells
from tests.sklearn.auto.houses import houses

pytestmark = pytest.mark.quick
X, y, _ = houses()


class Posed(Exception):
    """Holds what a fit would have been given."""


@pytest.fixture(autouse=True)
def _stop_before_learning(monkeypatch):
    def stop(encoding, rows, task, *_):
        raise Posed(rows.X, task.y, rows.weights)

    monkeypatch.setattr("jaxrkhs.sklearn.auto.base.learn", stop)


def posed(X, y=y, model=None, **options):
    with pytest.raises(Posed) as caught:
        (model or AutoKernelRegressor()).fit(X, y, **options)
    return caught.value.args


def queried(table):
    """Its features, for a fit to the clean table."""
    posed(X, model=(model := AutoKernelRegressor()))
    return model._encoding(read(model._columns, as_frame(table), True))


def assert_same(ours, theirs):
    for a, b in zip(ours, theirs, strict=True):
        assert_allclose(a, b, atol=1e-6)


csv = lambda table, **options: pd.read_csv(io.StringIO(table.to_csv(**options)))
dated = lambda spelling: X.assign(sold=X.sold.dt.strftime(spelling))
FORMS = {
    "csv": lambda: csv(X, index=False),
    "csv with its index": lambda: csv(X),
    "all text": lambda: X.astype(str),
    "objects": lambda: X.astype(object),
    "nullable": X.convert_dtypes,
    "categories": lambda: X.astype({"district": "category"}),
    "polars": lambda: pl.read_csv(io.StringIO(X.to_csv(index=False)), try_parse_dates=True),
    "polars categories": lambda: FORMS["polars"]().cast({"district": pl.Categorical}),
    "arrow": lambda: FORMS["polars categories"]().to_arrow(),
    "a dict": lambda: {name: X[name].to_numpy() for name in X},
    "columns reversed": lambda: X.iloc[:, ::-1],
    "names in capitals": lambda: X.rename(columns=lambda name: f"{name.upper()} "),
    "levels as typed": lambda: X.assign(
        district=X.district.mask(X.garden, " " + X.district.str.upper() + ".")
    ),
    "yes and no": lambda: X.assign(garden=X.garden.map({True: "Yes", False: "no"})),
    "0 and 1": lambda: X.astype({"garden": int}),
    "a blank as ?": lambda: X.assign(rooms=X.rooms.astype(object).where(X.rooms.notna(), "?")),
    "records": lambda: X.to_dict("records"),
    "periods": lambda: X.assign(sold=X.sold.dt.to_period("D")),
    "units": lambda: X.assign(area=X.area.map("{} m²".format).str.replace(".", ",")),
    "an empty column": lambda: X.assign(notes=None),
} | {
    form: lambda form=form: dated(form)
    for form in ("%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%b %d, %Y", "%d-%b-%y")
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.smoke
def test_each_form_of_a_table_gives_the_same_fit_and_the_same_query(form):
    assert_same(posed(FORMS[form]()), posed(X))
    assert_allclose(queried(FORMS[form]()), queried(X), atol=1e-6)


def test_constant_columns_and_identifiers_get_no_features():
    assert_same(posed(X.drop(columns=["floor", "house_id", "owner"])), posed(X))
    counted = X.rename(columns={"house_id": "year"})  # Numbers that never repeat may still be measurements.
    assert np.count_nonzero(posed(counted)[0].any(0)) > np.count_nonzero(posed(X)[0].any(0))


def test_the_order_of_the_rows_and_empty_rows_change_nothing():
    table = X.assign(price=y).sample(frac=1, random_state=0).reindex([-1, *X.index[::-1], -2])
    assert_same(posed(table.drop(columns="price"), table.price), posed(X))


def test_a_weight_is_as_many_copies():
    counts = np.arange(len(X)) % 3
    table = X.drop(columns=["house_id", "owner"])
    copies = np.repeat(np.arange(len(X)), counts)
    assert_same(posed(table, sample_weight=7 * counts), posed(table.iloc[copies], y.iloc[copies]))


def test_copies_are_merged_though_their_identifiers_differ():
    twice = pd.concat([X, X]).assign(house_id=range(480), owner=[f"r{i}" for i in range(480)])
    assert_same(posed(twice, np.tile(y, 2)), posed(X))


def test_a_time_zone_is_respected_and_its_gain_is_noticed():
    zoned = X.assign(sold=X.sold.dt.tz_localize("Etc/GMT-9"))
    assert_same(posed(zoned), posed(X))
    assert_same(posed(csv(zoned)), posed(X))
    with pytest.warns(UserWarning, match="'sold' of X has a time zone, unlike in fit"):
        queried(zoned)


@pytest.mark.parametrize(
    ("name", "values", "kind"),
    [
        ("price_index", [3, 9, 4], "number"),
        ("%", [3, 9, 4], "number"),
        ("index", pd.date_range("2024", periods=3), "date"),
        ("customerID", [3, 9, 4], "identifier"),
        ("opens", ["9:30", "10:00:05", "9:30"], "number"),
        ("address", [f"{i // 2} Oak St" for i in range(60)], "category"),
        *[("x", 2 * pair, "category") for pair in (["May", "June"], ["1st", "2nd"], ["1-5", "6-10"])],
        ("x", ["Yes", "No"] * 5 + ["No phone"], "category"),
        ("term", ["36 months", "60 months"] * 2, "number"),
        *[
            ("x", 2 * codes, "category")
            for codes in (["3A", "3B"], ["3A", "4A"], ["25M", "31F"], ["4G", "5G"])
        ],
        *[(name, [17, 17, 18, 19], "category") for name in ("patient_id", "SubjectNo", "Subject", "zip")],
        *[(name, [17, 17, 18, 19], "number") for name in ("patients", "number of patients", "index", "paid")],
    ],
)
def test_the_kind_of_a_column(name, values, kind):
    assert Cells(pd.Series(values, name=name), name).kind() == kind


def test_declared_categories_and_signs_stay_apart():
    used = lambda column: np.count_nonzero(posed(X[["area"]].assign(z=column))[0].any(0))
    assert used(pd.Categorical(list("Aab") * 80)) == used(["--", "-", "+"] * 80) == used(list("abc") * 80)
    assert used(list("Aab") * 80) == used(list("abc") * 80) - 1


def test_a_blank_first_seen_at_prediction_is_the_median():
    assert_allclose(queried(X.assign(area=None)), queried(X.assign(area=X.area.median())), atol=1e-6)
    assert np.isfinite(queried(X.assign(district="new", garden="?", sold=None, rooms=1e100))).all()


def test_dates_keep_the_fits_order_of_day_and_month():
    for day_first, day in ((True, 60), (False, 33)):
        assert (
            read([Column("x", "date", day_first, False)], as_frame({"x": ["02/03/1970"]}), True)[0][0, 0]
            == 86400 * day
        )


changed = lambda column, value: column.astype(object).mask(column.index == 3, value)


@pytest.mark.parametrize(
    ("table", "target", "message"),
    [
        (X, y.mask(y.index == 3), r"'price'\) is blank .* row 3.*dropna"),
        (X, changed(y, "n/a"), r"'price'\) is blank .* row 3"),
        (X, changed(y, "high"), r"'price'\) must hold numbers, but has 'high' in row 3"),
        (X, y[:9], "240 rows, but y has 9"),
        (X, "price", "Pass the column itself"),
        (X.assign(tags=[["a", "b"]] * len(X)), y, "'tags' of X holds a list in row 0.*Spread"),
        (pl.DataFrame({"tags": [[1], [2, 3]]}), [1, 2], "'tags' of X holds a .* in row 0"),
        (X.assign(area=changed(X.area, "#DIV/0!")), y, "'area' of X is mostly numbers.*'#DIV/0!' in row 3"),
        (X[["house_id", "owner", "floor"]], y, r"nothing to learn from.*\['house_id', 'owner'\]"),
        (X.assign(area=X.area.astype(object).mask(X.garden, "unknown")), y, "'area' of X .*na_values"),
        (X.assign(area=changed(X.area, np.inf)), y, "'area' of X has 'inf' in row 3"),
        (X.assign(sold=["01/02/2024", "03/04/2024"] * 120), y, "'sold' of X .*the day and the month"),
        (X.assign(sold=["25/02/2024", "03/25/2024"] * 120), y, "'sold' of X .*the day and the month"),
        (X.assign(sold=changed(dated("%Y-%m-%d").sold, "soon")), y, "'sold' of X has 'soon' in row 3"),
        (X[["area", "area"]], y, "more than one column named 'area'"),
        (X[[]], y, "separator"),
        (X[:1], y[:1], "1 sample"),
    ],
)
def test_bad_input_is_named(table, target, message):
    with pytest.raises((ValueError, TypeError), match=message):
        AutoKernelRegressor().fit(table, target)


@pytest.mark.parametrize("above", ["Sales,,,,,,,,\n,,,,,,,,\n", "House,,,,Inside,,Deal,,\n"])
def test_a_row_above_the_header_is_named(above):
    table = pd.read_csv(io.StringIO(above + X.assign(price=y).to_csv(index=False)))
    with pytest.raises(ValueError, match=r"is a header.*skiprows"):
        AutoKernelRegressor().fit(table.iloc[:, :-1], table.iloc[:, -1])
    with pytest.raises(ValueError, match=r"is a header.*skiprows"):
        queried(table)


def test_a_query_must_have_the_columns_and_their_kinds():
    with pytest.raises(ValueError, match=r"lacks the column 'district'.*NaN"):
        queried(X.drop(columns="district"))
    with pytest.raises(ValueError, match=r"'sold' of X has '45000' in row 0.*dates"):
        queried(X.assign(sold=45000))
    with pytest.raises(ValueError, match=r"'area' of X must hold numbers"):
        queried(X.assign(area=X.sold))
    assert_array_equal(queried(X.assign(garden=X.garden.map({True: "Y", False: "n"}))), queried(X))


def test_likely_mistakes_warn():
    with pytest.warns(UserWarning, match="row of totals"):
        posed(X, np.append(y[:-1] + 10, (y[:-1] + 10).sum()))
    with pytest.warns(UserWarning, match="'rooms' of X is mostly numbers, but has 'two'"):
        posed(X.assign(rooms=changed(X.rooms, "two")))
    with pytest.warns(UserWarning, match="'Yes' and 'yes '"):
        posed(X, ["Yes", "yes ", "no"] * 80, AutoKernelClassifier())


def test_too_many_columns_are_refused():
    with pytest.raises(rk.TooLargeError, match="2001 columns"):
        AutoKernelRegressor().fit(np.eye(3, 2001), [1, 2, 3])
