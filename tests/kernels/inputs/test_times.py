"""Dates and durations in X."""

import datetime

import numpy as np
import pandas as pd
import pytest

import jaxrkhs as rk
from jaxrkhs.sklearn import KernelRegressor
from tests.helpers import N, rbf, sample, squared

minutes = np.array([0, 1, 527038, 527039])  # The first and the last of 2024.
stamps = pd.Series(pd.Timestamp("2024") + pd.to_timedelta(minutes, "min"))
zoned = stamps.dt.tz_localize("UTC").dt.tz_convert("Europe/Paris")
k, K = rk.RBF(datetime.timedelta(minutes=1)), np.exp(-0.5 * (minutes[:, None] - minutes) ** 2.0)


@pytest.mark.parametrize(
    "X",
    [
        *(stamps.to_numpy().astype(f"M8[{unit}]") for unit in ("m", "ns")),
        *(zoned, pd.DatetimeIndex(zoned), list(zoned), list(stamps.dt.to_pydatetime())),
        *(stamps.dt.to_period("min"), stamps.astype("category"), zoned.to_frame()),
    ],
)
def test_the_minutes_of_a_year_stay_apart(X):
    matrix = rk.gram(k, X, stamps)
    assert matrix.dtype == np.float32
    np.testing.assert_allclose(matrix, K, atol=1e-6)


def test_durations_and_dates_beside_numbers():
    table = pd.DataFrame({"when": zoned, "dose": 1.0})
    for X in (stamps - stamps[0], list(stamps - stamps[0]), table, table.to_numpy(), dict(table)):
        np.testing.assert_allclose(rk.gram(k, X), K, atol=1e-6)


def test_polars_and_pyarrow():
    pl, _ = map(pytest.importorskip, ("polars", "pyarrow"))
    for X in (
        pl.DataFrame({"when": pl.from_pandas(zoned), "n": 1}),
        zoned.convert_dtypes(dtype_backend="pyarrow"),
    ):
        np.testing.assert_allclose(rk.gram(k, X), K, atol=1e-6)


def test_dates_count_in_days_from_1970():
    day = datetime.date(1500, 3, 1)
    for X in ([day], np.array([day], "M8[M]"), pd.PeriodIndex([day], freq="M")):
        assert rk.Linear().features(X).item() == day.toordinal() - datetime.date(1970, 1, 1).toordinal()


def test_times_are_refused_elsewhere():
    for call, name in (
        (lambda: rk.fit(k, minutes, zoned, loss=squared, penalty=1.0), "y"),
        (lambda: rk.fit(k, minutes, minutes, weights=zoned - zoned[0], loss=squared, penalty=1.0), "weights"),
        (lambda: rk.RBF(stamps[0]), "lengthscale"),
    ):
        with pytest.raises(TypeError, match=f"{name} has times"):
            call()


@pytest.mark.slow
def test_a_fit_on_minutes_at_both_ends_of_a_year():
    y, near = sample()[1], np.r_[np.arange(N // 2), 100 + np.arange(N // 2)]
    when = pd.DataFrame({"when": stamps[0] + pd.to_timedelta(near + 526000 * (near >= 100), "min")})
    expected = rbf(near + 0.5, near) @ np.linalg.solve(rbf(near) + N * 1e-2 * np.eye(N), y)
    sol = rk.fit(k, when, y, loss=squared, penalty=1e-2)
    for predict in (sol, KernelRegressor(k, penalty=1e-2, intercept=False).fit(when, y).predict):
        np.testing.assert_allclose(predict(when + pd.Timedelta("30s")), expected, atol=1e-5)


def test_a_picture_shows_dates():
    from matplotlib.figure import Figure

    ax = rk.plot.fit(rk.Function(rk.RBF(30.0), zoned, np.ones(4)), zoned, ax=Figure().subplots())
    assert "Jul" in [label.get_text() for label in ax.get_xticklabels()]


@pytest.mark.slow
def test_a_constraint_holds_between_dates():
    days = np.datetime64("2024-01-01") + np.arange(N)
    rising = [rk.constraints.Increasing(days[::6])]
    sol = rk.fit(rk.RBF(4.0), days, sample()[1], loss=squared, penalty=1e-2, constraints=rising)
    assert np.diff(sol(days[:-5])).min() > -1e-3
