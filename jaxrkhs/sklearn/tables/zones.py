"""Time zones: the offset that a text names, and the zones that a column's offsets fit."""

import re

import numpy as np
import pandas as pd

from .faults import Unreadable

# pandas knows no abbreviation but UTC, and reads GMT+2 as POSIX does, two hours behind.
_HOURS = {
    "HST": -10, "AKST": -9, "AKDT PST": -8, "PDT MST": -7, "MDT CST": -6, "CDT EST": -5, "EDT AST": -4,
    "NST": -3.5, "ADT BRT ART": -3, "NDT": -2.5, "Z UT UTC GMT WET": 0, "BST CET MEZ WEST WAT": 1,
    "CEST MESZ EET SAST CAT": 2, "EEST MSK EAT IDT TRT": 3, "PKT": 5, "IST": 5.5, "ICT WIB": 7,
    "HKT SGT AWST PHT MYT": 8, "JST KST": 9, "ACST": 9.5, "AEST": 10, "ACDT": 10.5, "AEDT": 11, "NZST": 12,
    "NZDT": 13,
}  # fmt: skip
_OFFSETS = {name: 3600.0 * hours for names, hours in _HOURS.items() for name in names.split()}
ZONE = (
    rf"(?P<zone>(?i:(?:GMT|UTC)? ?[-+]\d\d?(?::?\d\d)?|{'|'.join(_OFFSETS)})"
    r"|[A-Z]{1,5}|[A-Z][A-Za-z]+/[\w/+-]+)"
)
# The other meanings of these, and how many hours from the column's other offsets the right one may lie.
_SHARED = {"CST": ([8], 2), "AST": ([3], 1), "IST": ([1, 2], 0)}
_REGIONS = {"ET": "New_York", "CT": "Chicago", "MT": "Denver", "PT": "Los_Angeles"}
# One for each common rule of daylight saving.
_SAVING = (
    *(f"America/{city}" for city in (*_REGIONS.values(), "Anchorage", "Halifax", "St_Johns", "Santiago")),
    *("Europe/London", "Europe/Berlin", "Europe/Athens", "Asia/Jerusalem"),
    *("Australia/Sydney", "Australia/Adelaide", "Pacific/Auckland"),
)
Zone = str | float  # A name, or a fixed offset in seconds.


def offset(text: str) -> float:
    """Seconds ahead of UTC, or NaN."""
    if not (parts := re.search(r"([-+])(\d\d?)(?::?(\d\d))?$", text)):
        return _OFFSETS.get(text.upper(), np.nan)
    return float(f"{parts[1]}1") * (3600 * int(parts[2]) + 60 * int(parts[3] or 0))


def offsets(names: pd.Series, clock: np.ndarray, known: tuple[float, ...]) -> np.ndarray:
    """Those of local times with these zones, or NaN where the name is "". `known` are the fit's."""
    found, used = np.full(len(names), np.nan), sorted(set(names) - {""}, key=lambda own: own in _SHARED)
    advice = "Its time zone {}. Write it as an offset, such as +05:30."
    for name in used:
        rows, value = (names == name).to_numpy(), offset(name)
        others = np.array([*known, *np.unique(found[~np.isnan(found)])])
        if name in _SHARED and len(others):
            meanings, reach = _SHARED[name]
            near = [own for own in (value / 3600, *meanings) if np.abs(others / 3600 - own).min() <= reach]
            if not near:
                raise Unreadable(rows, advice.format("has several meanings"))
            value = 3600 * near[0]
        if name in _REGIONS or "/" in name:
            try:
                found[rows] = on_clock(f"America/{_REGIONS[name]}" if name in _REGIONS else name, clock[rows])
            except KeyError:
                raise Unreadable(rows, advice.format("is not known")) from None
        elif np.isnan(value):
            raise Unreadable(rows, advice.format("is not known"))
        else:
            found[rows] = value
    return found


def at(zone: Zone, instants: np.ndarray) -> np.ndarray:
    """The zone's offset at each."""
    if not isinstance(zone, str):
        return np.full(len(instants), zone)
    held = np.clip(np.nan_to_num(instants), -9e9, 9e9)  # The years that pandas 2 can hold.
    stamps = pd.DatetimeIndex(held.astype(np.int64).astype("datetime64[s]"))
    return (stamps.tz_localize("UTC").tz_convert(zone).tz_localize(None) - stamps).total_seconds().to_numpy()


def on_clock(zone: Zone, clock: np.ndarray) -> np.ndarray:
    """The zone's offset when its clock shows each."""
    return at(zone, clock - at(zone, clock))


def fitting(instants: np.ndarray, ahead: np.ndarray) -> tuple[Zone, ...]:
    """The zones that have these offsets at these instants. A winter's +01:00 may be a summer's +02:00."""
    near = [zone for zone in _SAVING if at(zone, instants[:1])[0] == ahead[0]]
    fixed = [float(ahead[0])] * int(np.ptp(ahead) == 0)
    return (*fixed, *(zone for zone in near if (at(zone, instants) == ahead).all()))
