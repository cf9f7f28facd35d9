"""Dates as people write them: their instants, and their local clocks."""

import io

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from numpy.testing import assert_array_equal

from jaxrkhs.sklearn.auto.table import Column, as_frame, read, survey
from tests.sklearn.auto.columns import asked, fitted

pytestmark = [pytest.mark.quick, pytest.mark.smoke]
seconds = lambda stamps: np.array([pd.Timestamp(stamp).timestamp() for stamp in stamps])
CLOCK = pd.Series(pd.date_range("2024-01-13 10:00", periods=12, freq="29D"))
YORK = CLOCK.dt.tz_localize("America/New_York")
BOTH = np.column_stack([seconds(YORK), seconds(CLOCK)])
FORMS = {
    "zoned": lambda: pd.DataFrame({"x": YORK}),
    "offsets": lambda: {"x": YORK.astype(str)},
    "objects": lambda: {"x": YORK.astype(object)},
    "hours": lambda: {"x": YORK.astype(str).str[:-3]},
    "polars": lambda: pl.DataFrame({"x": [stamp.to_pydatetime() for stamp in YORK]}),
    "lazy": lambda: FORMS["polars"]().lazy(),
    "arrow": lambda: pa.table({"x": YORK}),
    "arrow in pandas": lambda: FORMS["arrow"]().to_pandas(types_mapper=pd.ArrowDtype),
} | {
    form: lambda form=form: {"x": YORK.dt.strftime(form)}
    for form in (
        "%Y-%m-%d %H:%M %Z",
        "%m/%d/%y %I:%M %p ET",
        "%a %b %d %Y %H:%M:%S GMT%z (Eastern Time)",
        "%a %b %d %H:%M:%S %Z %Y",
        "%d/%b/%Y:%H:%M:%S %z",
        "%Y-%m-%d %H:%M America/New_York",
    )
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_keeps_the_instant_and_the_local_clock(form):
    columns, values = survey(table := as_frame(FORMS[form]()))
    assert_array_equal(values[0], BOTH)
    assert_array_equal(read(columns, table[6:7], True)[0], BOTH[6:7])
    assert_array_equal(asked(columns[0], YORK.dt.tz_convert("Asia/Tokyo")), BOTH)


def test_a_winters_offset_allows_its_summers():
    column = fitted(YORK[:2].astype(str))[0]
    assert_array_equal(asked(column, YORK.astype(str)), BOTH)
    assert_array_equal(asked(column, YORK[:2].dt.tz_convert("UTC")), BOTH[:2])


def test_several_zones_keep_their_own_clocks():
    stamps = [f"2024-01-13 10:00{zone}" for zone in (" EST", " CST", " GMT+0200", "+02", " UTC-3", "+05:30")]
    column, values = fitted(stamps)
    assert_array_equal(values[:, 1], seconds(CLOCK)[[0] * 6])
    assert_array_equal(np.diff(values)[:, 0] / 3600, [-5, -6, 2, 2, -3, 5.5])
    with pytest.warns(UserWarning, match="all in UTC, but was in several zones"):
        asked(column, "2024-01-13 15:00Z")


def test_a_lost_zone_is_the_fits():
    with pytest.warns(UserWarning, match="'x' of X has no time zone, unlike in fit"):
        assert_array_equal(asked(fitted(YORK)[0], CLOCK), BOTH)


def test_dates_and_durations_backed_by_arrow():
    table = pd.read_csv(io.StringIO("x\n2024-01-13\n2024-02-11"), dtype_backend="pyarrow", engine="pyarrow")
    table["z"] = pd.Series(pd.to_timedelta(["1h", None])).astype("duration[s][pyarrow]")
    days, spans = survey(table)[1]
    assert_array_equal(days[:, 0], seconds(["2024-01-13", "2024-02-11"]))
    assert_array_equal(spans, [3600, np.nan])


def test_spellings():
    cells = "2024-04-01|04/2024|Q2 2024|2024Q2|2024-W14|2024年4月1日|1. 4. 2024"
    cells += "|1st of April 2024|01APR2024:00:00:00|Mon 01/04/24"
    column = fitted("25/12/2024|2024-01-01")[0]
    assert_array_equal(asked(column, cells)[:, 0], seconds(["2024-04-01"] * 10))
    for numbers in ([45383, 45384.5], [20240401, 20240402], [1711929600, 1711929601]):
        column, values = fitted(numbers, "order_date")
        assert values[0, 0] == seconds(["2024-04-01"])[0]
        assert_array_equal(read([column], as_frame(np.c_[numbers]), False)[0], values)
        assert fitted(numbers, "sales to date")[0].kind == "number"


@pytest.mark.parametrize(
    ("name", "first", "last"), [("x", 1945, 2000), ("x", 1995, 2045), ("x", 2030, 2035), ("dob", 1935, 1940)]
)
def test_two_digit_years_are_those_of_the_column(name, first, last):
    days = pd.Series([pd.Timestamp(year, 3, 25) for year in range(first, last + 1)])
    short, full = days.dt.strftime("%d/%m/%y"), np.column_stack(2 * [seconds(days)])
    column, values = fitted(short, name)
    assert_array_equal(values, full)
    assert_array_equal(asked(column, days.astype(str)), full)
    assert_array_equal(asked(fitted(days, name)[0], days[:1].dt.strftime("%d-%b-%y")), full[:1])


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ("2024-01-13 10:00 EST|2024-01-13 10:00 XYZ", "row 1.*zone is not known"),
        ("2024-01-13 10:00 EST|2024-01-13 10:00 IST", "row 1.*several meanings"),
        (pd.date_range("2024", periods=40).strftime("%y-%m-%d"), "row 0.*begin with the year"),
    ],
)
def test_what_is_ambiguous_is_refused(cells, message):
    with pytest.raises(ValueError, match=f"'x' of X has .*{message}"):
        fitted(cells)


@pytest.mark.parametrize("spelling", ["%d. Okt. %Y", "%b %d", "%m/%d", "%Y_%m_%d", "%Y-%m-%d %H:%M local"])
def test_what_looks_like_dates_is_not_ignored_in_silence(spelling):
    with pytest.warns(UserWarning, match="'x' of X has .* in row 0.*look like dates"):
        fitted(pd.date_range("2024", periods=5).strftime(spelling))


def test_a_stored_fit_reads_as_it_did():
    stamps = ["2024-01-13 10:00+02:00", "2024-01-13 10:00 GMT+0200", "25/03/60 00:00Z"]
    then = seconds(["2024-01-13 08:00", "2024-01-13 12:00", "2060-03-25"])
    assert_array_equal(asked(Column("x", "date", True, True), stamps), np.column_stack([then, then]))
