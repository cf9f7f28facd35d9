"""Dates, as an instant and a local clock, each in seconds since 1970."""

import re
from datetime import date
from functools import cached_property
from typing import NamedTuple

import numpy as np
import pandas as pd

from . import zones
from .faults import Unreadable

_DAY_AND_MONTH = r"^(\d\d?)[-/.](\d\d?)[-/.]((?:\d\d){1,2})(?:[ T,]|$)"  # In either order.
_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]*"
_YEAR = r"(?:19|20)\d\d"
# pandas would find a date in far more, such as "May" or "1st". Each of these has a year.
_DATE = "|".join([
    r"\d{4}[-/.]\d\d?[-/.]\d\d?(?:[ T,]|$)",
    rf"\d{{4}}-\d\d$|{_YEAR}/\d\d?$|\d\d?[-/]{_YEAR}$|\d{{8}}T\d{{4}}|{_YEAR}\W{_MONTH}",
    _DAY_AND_MONTH,
    rf"(?:[a-z]+,? )?\d\d?[a-z]{{0,2}}(?: of)?\W*{_MONTH}\W*\d\d",
    rf"(?:[a-z]+,? )?{_MONTH}\W+(?:\d{{4}}|\d\d?[a-z]{{0,2}}\W+\d\d)",
])  # fmt: skip
DATELIKE = (
    rf"\b{_YEAR}[-/._]\d\d?[-/._]\d\d?\b|\b\d\d?[-/.]\d\d?[-/.]{_YEAR}\b|^\d\d?/\d\d?$|\d:\d\d\b(?!:\w\w:)|"
    rf"\b{_MONTH}\W\d\d?$|^\d\d?\W{_MONTH}$|\b\d\d?\W+(?:de )?[^\W\d]{{3,}}\W+(?:de )?{_YEAR}\b"
)
_quarter = lambda parts: f"{parts['year']}-{3 * int(parts['quarter']) - 2:02}"
# Into what pandas reads.
_RESPELT = [
    (r"^(\d{4}) ?[年년] ?(\d\d?) ?[月월] ?(\d\d?) ?[日일]", r"\1-\2-\3 "),
    (r"^(\d{1,4})\. (\d\d?)\. (\d{1,4})\.?", r"\1.\2.\3"),
    (r"^[A-Za-z]{2,9}\.?,? (?=\d\d?[-/.]\d\d?[-/.]\d\d|\d{4}-\d\d-)", ""),  # A weekday.
    (r"^(\d\d?:[\d:]+(?: ?[AaPp][Mm])?)( [A-Z]{2,5})?,? (.*\d\d)$", r"\3 \1\2"),  # The time comes first.
    (r"^(\d{4}-\d\d-\d\d) ?(Z|[A-Z]{3,4}|[-+]\d\d:\d\d)$", lambda parts: f"{parts[1]} 00:00 {parts[2]}"),
    (r" Uhr$", ""),
    (r"(?<=\d{4}):(?=\d\d:\d\d:\d\d)", " "),
    (rf"^(?P<year>{_YEAR})[- ]?Q(?P<quarter>[1-4])$", _quarter),
    (rf"^Q(?P<quarter>[1-4])[- /]?(?P<year>{_YEAR})$", _quarter),
    (rf"^({_YEAR})-?W([0-4]\d|5[0-3])$", lambda parts: _monday(int(parts[1]), int(parts[2]))),
]
_ZONED = re.compile(
    r"(.*(?:\d:\d\d(?:[.,]\d+)?|T\d{2,6}|\d(?= ?[AaPp]\.?[Mm]\b))(?: ?[AaPp]\.?[Mm]\b\.?)?+)"
    rf" ?\(?{zones.ZONE}\)?(?: [A-Z]{{3,5}}| ?\(.*\)|\[.*\])?( \d{{4}})?"
)
# Numbers that are dates: their least and greatest, the seconds in one, and the count at 1970.
_COUNTS = [(1e4, 8e4, 86400, 25569), (3e8, 4e9, 1, 0), (3e11, 4e12, 1e-3, 0)]


class Calendar(NamedTuple):
    """What the fit's dates showed."""

    last_year: int  # Of the century in which two-digit years lie.
    zones: tuple[zones.Zone, ...]  # Those that all of them fit, the likeliest first.
    offsets: tuple[float, ...]


def seconds(dates: pd.Series) -> np.ndarray:
    stamps = pd.to_datetime(dates, utc=True).dt.tz_localize(None).to_numpy("datetime64[us]")
    return (stamps - np.datetime64(0, "us")) / np.timedelta64(1, "s")


def counted(numbers: np.ndarray) -> np.ndarray | None:
    """From a spreadsheet's serial dates, Unix times, or numbers such as 20241225, if that is what all are."""
    blank, known = np.isnan(numbers), numbers[~np.isnan(numbers)]
    if not len(known):
        return None
    for low, high, step, origin in _COUNTS:
        if low < known.min() and known.max() < high:
            return np.round((numbers - origin) * step, 3 * (step < 1))
    if known.min() > 19e6 and known.max() < 21e6 and not (known % 1).any():
        text = pd.Series(np.nan_to_num(numbers).astype(int).astype(str))
        times = seconds(pd.to_datetime(text, format="%Y%m%d", errors="coerce"))
        return times if (np.isnan(times) == blank).all() else None
    return None


class Spelt:
    """Text, some of which may be dates."""

    def __init__(self, text: pd.Series) -> None:
        for pattern, spelling in _RESPELT:
            text = text.str.replace(pattern, spelling, regex=True)
        parts = [_ZONED.fullmatch(own) for own in text]
        names = [own["zone"].strip() if own else "" for own in parts]
        self.zones = pd.Series([name if "/" in name else name.upper() for name in names], dtype=object)
        local = [own[1] + (own[3] or "") if own else whole for own, whole in zip(parts, text, strict=True)]
        self.text = pd.Series(local, dtype=object)
        self._fields = self.text.str.extract(_DAY_AND_MONTH).to_numpy(float)

    @cached_property
    def short(self) -> np.ndarray:
        """Where the year has two digits."""
        return ~self.text.str.replace(r":\d\d[.,]\d+", "", regex=True).str.contains(r"\d{4}").to_numpy(bool)

    def day_first(self, otherwise: bool | None) -> bool | None:
        """Whether dates such as 25/12/2024 begin with the day; or `otherwise`, if they do not say."""
        pairs, last = self._fields[:, :2], self._fields[:, 2]
        first, second = (pairs > 12).any(0)
        unclear, advice = np.abs(pairs[:, 0] - pairs[:, 1]) > 0, "Use pd.to_datetime(column, format=...)."
        if (first and second) or (not (first or second) and otherwise is None and unclear.any()):
            raise Unreadable(
                unclear,
                "Its dates do not agree on, or do not show, which of the day and the month comes first. "
                + advice,
            )
        distinct = lambda values: len(np.unique(values[~np.isnan(values)]))
        if (
            otherwise is None
            and not (last > 31).any()
            and distinct(last) > max(2 * distinct(pairs[:, 0]), 20)
        ):
            raise Unreadable(last > 0, f"Its dates could begin with the year or end with it. {advice}")
        return bool(first) if first or second else otherwise

    def clock(self, day_first: bool | None) -> np.ndarray:
        """NaN for text that is no date. A two-digit year is within 50 years of today."""
        times, dates = np.full(len(self.text), np.nan), self.text.str.match(_DATE, case=False).to_numpy(bool)
        ordered = ~np.isnan(self._fields[:, 0])
        for rows, first in ((ordered, bool(day_first)), (dates & ~ordered, False)):
            read = pd.to_datetime(self.text[rows], errors="coerce", format="mixed", dayfirst=first, utc=True)
            times[rows] = seconds(read)
        return times


def last_year(clock: np.ndarray, short: np.ndarray, births: bool) -> int:
    """The end of the century that is centred on these dates."""
    today, known = date.today().year, ~np.isnan(clock)
    years = _years(clock[known & ~short])
    if len(years):
        years = years[np.abs(years - np.median(years)) < 100]  # Without such stand-ins as 9999.
    elif known.any():
        # They lie in the past, unless the oldest follow on from the newest, or all are just ahead.
        years = np.unique(today - (today - _years(clock[known])) % 100)
        gaps = np.diff(years, append=years[0] + 100)
        cut = np.argmax(np.where(years <= today - 50, gaps, 0))
        if not births and (
            years[-1] <= today - 85 or (years[cut] <= today - 50 and gaps[cut] > gaps[-1] + 10)
        ):
            years = years + 100 * (years <= years[-1 if years[-1] <= today - 85 else cut])
    middle = int(years.min() + years.max()) // 2 if len(years) else today
    return min(middle + 50, today) if births else middle + 50


def in_century(clock: np.ndarray, short: np.ndarray, last: int) -> np.ndarray:
    rows, clock = short & ~np.isnan(clock), clock.copy()
    months = clock[rows].astype(np.int64).astype("datetime64[s]").astype("datetime64[M]")
    moved = months + (1200 * ((last - _years(clock[rows])) // 100)).astype("timedelta64[M]")
    clock[rows] += (moved.astype("datetime64[s]") - months.astype("datetime64[s]")).astype(float)
    return clock


def placed(clock: np.ndarray, ahead: np.ndarray, calendar: Calendar) -> np.ndarray:
    """Instants and local clocks, from times as written and their offsets, which are NaN without a zone.

    Where the fit kept to one zone, its clock is used: a moment is the same in whatever zone it is given.
    """
    if not calendar.zones:
        return np.column_stack([clock - np.nan_to_num(ahead) * bool(calendar.offsets), clock])
    ahead = np.where(np.isnan(ahead), zones.on_clock(calendar.zones[0], clock), ahead)
    instants = clock - ahead
    theirs = np.array([zones.at(zone, instants) for zone in calendar.zones])
    return np.column_stack([instants, np.where((theirs == ahead).any(0), clock, instants + theirs[0])])


def _years(clock: np.ndarray) -> np.ndarray:
    return clock.astype(np.int64).astype("datetime64[s]").astype("datetime64[Y]").astype(int) + 1970


def _monday(year: int, week: int) -> str:
    return str(date.fromisocalendar(year, 1, 1) + pd.Timedelta(weeks=week - 1))
