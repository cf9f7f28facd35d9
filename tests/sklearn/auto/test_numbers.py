"""Numbers and durations as people write them."""

import numpy as np
import pandas as pd
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from jaxrkhs.sklearn.auto.table import Column, survey
from jaxrkhs.sklearn.auto.targets import read_target
from tests.sklearn.auto.columns import asked, fitted, frame

pytestmark = pytest.mark.quick
many = lambda spelling: [spelling.format(i) for i in range(101, 131)]
target = lambda cells, X=None: read_target(frame(cells).x, frame(cells) if X is None else X, None)[
    0
].numbers()

SHOWN = {
    "57.69kg|3 Kgs|kg 4.5|?": [57.69, 3, 4.5, np.nan],
    "₹57.69|Rs. 1,23,456|INR 2 lakh|₹1.5 Cr|500/-": [57.69, 123456, 2e5, 1.5e7, 500],
    "USD 57.69|$8380|-$5|$-6|($1,991.20)|7 USD|$ -": [57.69, 8380, -5, -6, -1991.2, 7, 0],
    "$127.8M|$950k|$1.2bn|$2 million|$3m|$4B": [127.8e6, 950e3, 1.2e9, 2e6, 3e6, 4e9],
    "500k|1.2m|2B|900": [5e5, 1.2e6, 2e9, 900],
    "950000|1.2m": [95e4, 1.2e6],
    "1.75m|180 cm|1.6 m|5'11\"": [1.75, 1.8, 1.6, 1.8034],
    "1,991.2|(2.93)|2.93-|−4|+5|１２|1e3|1,234|'7": [1991.2, -2.93, -2.93, -4, 5, 12, 1000, 1234, 7],
    "1.991,2 €|2,5€|1.234 EUR|12,- €|1,2 Mio. €": [1991.2, 2.5, 1234, 12, 1.2e6],
    "1\u202f991,2|1'234.5|12 345 678": [1991.2, 1234.5, 12345678],
    "1,234|950": [1234, 950],
    "541,000|240,500": [541e3, 240500],
    "$1,234|$2,345": [1234, 2345],
    "0,125|1,234": [0.125, 1.234],
    "1.234 kg|2.345 kg": [1.234, 2.345],
    "12%|(3.5%)|7 percent": [12, -3.5, 7],
    "50 kg|60 kg|100 lb": [50, 60, 45.359237],
    "57|60kg|64": [57, 60, 64],
    "1 visit|2 visits": [1, 2],
    "36 months|60 months|2 years": [36, 60, 24],
    "85 m²|100 sq m": [85, 100],
    "$12/h|$15.5/h": [12, 15.5],
    "-3.5°C|20 ℃": [-3.5, 20],
    "3.5A|4A": [3.5, 4],
    "173:08:00|4 days 00:08:00|1 day, 0:00:01|PT5M": [623280, 346080, 86401, 300],
    "1h 30m|45m|2 hrs": [5400, 2700, 7200],
    "55:00|1:05:00": [3300, 3900],
    "3:45|12:10|1:05:00": [225, 730, 3900],
    "9:30|10:00:05|5:15 PM|12 am|9h30": [34200, 36005, 62100, 0, 34200],
    "37:30|41:15:30": [135000, 148530],
    "58.32|1:02.45": [58.32, 62.45],
    "10:00 EST|11:00 GMT+0200": [54000, 32400],
}  # fmt: skip


@pytest.mark.parametrize("cells", SHOWN)
@pytest.mark.smoke
def test_a_column_reads_alike_in_fit_and_row_by_row(cells):
    column, values = fitted(cells)
    assert column.kind == "number"
    assert_allclose(values, SHOWN[cells])
    assert_allclose(asked(column, cells), values)
    assert_allclose([asked(column, cell)[0] for cell in cells.split("|")], values)


@pytest.mark.parametrize(
    ("fit", "query", "values"),
    [
        ("50 kg|60 kg", "100 lb|55|500 g", [45.359237, 55, 0.5]),
        ("$5|$6", "USD 7|8|1.2m", [7, 8, 1.2e6]),
        ([50.5, 60], "57.69kg", [57.69]),
        ([900.5, 3000], "1,234", [1234]),
        ([0.9, 3], "1,234", [1.234]),
        ([0.1, 0.3], "12%", [0.12]),
        ([10, 30], "12%", [12]),
        ("10%|30%", [0.12], [12]),
        ("10%|30%", [12], [12]),
        ("90 min|30 min", pd.to_timedelta(["1h"]), [60]),
        (pd.to_timedelta(["50min", "70min"]), "55:00", [3300]),
        (pd.to_timedelta(["9h", "17h"]), "12:30", [45000]),
        ("37:30|40:00", "39:00:00", [2340]),
        ("25:00|59:30", "1:05:00", [3900]),
        ("yes|no", "Y|false|1|", [1, 0, 1, np.nan]),
        ("Y|N", "yes|no", [1, 0]),
    ],
)
def test_a_query_may_be_spelt_another_way(fit, query, values):
    assert_allclose(asked(fitted(fit)[0], query), values)


@pytest.mark.parametrize(
    ("fit", "query", "message"),
    [
        ("$5|$6", "€5", r"'€5' in row 0.*not the '\$' of the fit"),
        ("5 kg|6 kg", "5 km", "not the 'kg' of the fit"),
        ([50, 60], "50 kg|60 kg|100 lb", "'100 lb' in row 2.*one unit"),
        ([1, 1, 5000], "1,234", "'1,234' in row 0.*decimals or for thousands"),
        ("yes|no", "yes|ja", "'ja' in row 1.*yes and no"),
        ([True, False], [2], "'2' in row 0.*yes and no"),
    ],
)
def test_a_query_that_cannot_be_settled_is_refused(fit, query, message):
    with pytest.raises(ValueError, match=f"'x' of X has .*{message}"):
        asked(fitted(fit)[0], query)


@pytest.mark.parametrize(
    ("cells", "message"),
    [
        ([*many("${}"), "€5"], r"'€5' in row 30.*not the '\$'"),
        ([*many("{} mW"), "5 MW"], "'5 MW' in row 30"),
        ([*many("{}%"), "0.5"], "'0.5' in row 30.*no unit"),
        ([*many("{}"), "5 or more"], "'5 or more' in row 30"),
        (many("1,{}"), "'1,101' in row 0.*decimals or for thousands"),
        (["0:45:10", *(f"12:{i}" for i in range(10, 40))], "'12:10' in row 1.*h:mm:ss"),
    ],
)
def test_an_ambiguous_column_is_refused(cells, message):
    for reading in (fitted, target):
        with pytest.raises(ValueError, match=message):
            reading(cells)


def test_other_columns_settle_a_mark_and_y_says_what_was_assumed():
    assert_array_equal(survey(frame("1,234|2,345").assign(z=[0.5, 1]))[1][0], [1234, 2345])
    assert_array_equal(survey(frame("1,234|2,345").assign(z=["0,5", "1"]))[1][0], [1.234, 2.345])
    assert_array_equal(target("$1,991.2|(2.93)"), [1991.2, -2.93])
    for cells, X, values, message in [
        ("1,234|2,345", frame([0.5, 1]), [1234, 2345], "decimal mark is taken as '.'"),
        ("1 kg|2 kg|500 g", None, [1, 2, 0.5], "converted to 'kg'"),
        ("25:00|59:30", None, [1500, 3570], "taken as minutes and seconds"),
    ]:
        with pytest.warns(UserWarning, match=message):
            assert_allclose(target(cells, X), values)


def test_a_thousands_point_that_pandas_took_for_a_decimal_one_is_noticed():
    message = "'x' of X has '1.234' in row 1.*thousands"
    with pytest.warns(UserWarning, match=message):
        survey(frame([950, 1.234]).assign(z=["0,5", "1"]))
    with pytest.warns(UserWarning, match=message):
        asked(fitted("950,5|2.000,5")[0], [950, 1.234])


@pytest.mark.parametrize(
    "spelling",
    [
        "C00{}",
        "z95{}",
        "02{}",
        "{}A",
        "1{}AB",
        "{} Oak St",
        "Ann Lee {}",
        "RM{}",
        "PHP-{}",
        "E{}.9",
        "555-{}-1234",
    ],
)
def test_codes_are_not_numbers(spelling):
    assert fitted(many(spelling))[0].kind == "identifier"
    assert fitted(2 * many(spelling))[0].kind == "category"


@pytest.mark.parametrize("spelling", ["~{}.5", "{}.5 ± 0.2", "${}-$200", "{}.5 l/100km"])
def test_what_looks_like_numbers_is_not_ignored_in_silence(spelling):
    with pytest.warns(UserWarning, match="'x' of X has .* in row 0.*look like numbers.*ignored"):
        fitted(many(spelling))


def test_a_stored_fit_reads_as_it_did():
    assert_array_equal(asked(Column("x", "number"), "55:00|1:05:00|7"), [198000, 3900, 7])
    assert_array_equal(asked(Column("x", "boolean"), "y|ja"), [1, np.nan])
