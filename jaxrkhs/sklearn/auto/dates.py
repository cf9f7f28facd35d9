"""Dates, as seconds since 1970 in UTC."""

import numpy as np
import pandas as pd

DAY_AND_MONTH = r"^(\d\d?)[-/.](\d\d?)[-/.](?:\d\d){1,2}(?:[ T,]|$)"  # In either order.
ZONE = r":\d\d(?:\.\d+)? ?(?:Z|UTC|GMT|[-+]\d\d:?\d\d)$"
_MONTH = r"(jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
# pandas would find a date in far more, such as "May" or "1st". Each of these has a year.
_DATE = "|".join([
    r"\d{4}[-/.]\d\d?[-/.]\d\d?([ T,]|$)",
    r"\d{4}-\d\d$",
    DAY_AND_MONTH,
    rf"([a-z]+,? )?\d\d?[a-z]{{0,2}}\W*{_MONTH}\W*\d\d",
    rf"([a-z]+,? )?{_MONTH}\W+(\d{{4}}|\d\d?[a-z]{{0,2}}\W+\d\d)",
])  # fmt: skip


def seconds(dates: pd.Series) -> np.ndarray:
    stamps = pd.to_datetime(dates, utc=True).dt.tz_localize(None).to_numpy("datetime64[us]")
    return (stamps - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def spelt_dates(text: pd.Series, day_first: bool) -> np.ndarray:
    """NaN for text that is no date. `day_first` is for dates whose day and month are both numbers."""
    times, dates = np.full(len(text), np.nan), text.str.match(_DATE, case=False).to_numpy(bool)
    ordered = text.str.match(DAY_AND_MONTH).to_numpy(bool)
    for rows, first in ((ordered, day_first), (dates & ~ordered, False)):
        read = pd.to_datetime(text[rows], errors="coerce", format="mixed", dayfirst=first, utc=True)
        times[rows] = seconds(read)
    return times
