"""Durations and times of day, in seconds."""

import re

import numpy as np
import pandas as pd

from .zones import ZONE, offset

_CLOCK = re.compile(
    rf"(?P<sign>[-+]?)(?P<first>\d+)(?:[:h](?P<rest>[0-5]\d(?::[0-5]\d)?(?:[.,]\d+)?))?"
    rf" ?(?:(?P<half>[ap])\.?m\.?)? ?(?P<unit>h|hrs?|hours|uhr|mins?)?(?:{ZONE})?",
    re.IGNORECASE,
)
# pandas would find a duration in far more, such as "1 2" or "1-2h".
_SPAN = re.compile(r"-?\d+ days?,? \+?\d\d?:\d\d:\d\d(\.\d+)?|-?P(?=\d+D|T\d)(\d+D)?(T([\d.]+[HMS])+)?")
_DAY = 24


def seconds(text: str) -> tuple[float, str] | None:
    """And its form: "pair" for 5:30, which is taken as minutes and seconds; "zoned", if in UTC; or "full"."""
    if _SPAN.fullmatch(text):
        return pd.to_timedelta(text, errors="coerce").total_seconds(), "full"
    if not (clock := _CLOCK.fullmatch(text)) or not (clock["rest"] or clock["half"]):
        return None
    fields = [float(clock["first"]), *map(float, (clock["rest"] or "0").replace(",", ".").split(":"))]
    if clock["half"]:
        if fields[0] > 12:
            return None
        fields[0] = fields[0] % 12 + 12 * (clock["half"] in "pP")
    in_minutes = re.search("[.,]", clock["rest"] or "") or (clock["unit"] or "").lower().startswith("min")
    in_hours = not in_minutes and not re.fullmatch(r"[-+]?\d+:\d\d", text)
    value = float(np.polyval([*fields, 0][:3] if in_hours else fields, 60)) * float(f"{clock['sign']}1")
    if zone := clock["zone"]:
        # A range such as 9:00-11:00 ends as an offset does.
        return (value - offset(zone), "zoned") if zone[0] != "-" else None
    return value, "full" if in_minutes or in_hours or len(fields) == 3 else "pair"


def pair_factors(pairs: np.ndarray, others: np.ndarray) -> tuple[int, ...]:
    """1 if pairs such as 5:30 are minutes and seconds, 60 if hours and minutes, or both, the likelier first.

    It goes by the column's other durations. Both arguments are in seconds, the pairs as if they were minutes.
    """
    leads, hours = np.abs(pairs) // 60, np.abs(others) / 3600
    if not hours.any():
        return (1, 60) if leads.max() > _DAY and not len(others) else (60, 1)
    if leads.max() > _DAY:  # Not times of day, so the nearer of the two.
        return (1,) if np.median(leads) > 60**0.5 * np.median(hours) else (60,)
    if hours.max() >= 5 or leads.max() <= hours.max() + 1:
        return (60,)
    # Those who leave out the hours do so below one hour, and then never show an hour of 0.
    return (1,) if hours.min() >= 1 else (60, 1)
