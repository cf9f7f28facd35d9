"""One column of a table: what it holds, and its cells as numbers, times or levels."""

import re
import unicodedata
from collections.abc import Collection
from functools import cached_property
from typing import NoReturn

import numpy as np
import pandas as pd

from ...core.errors import warn
from .dates import DAY_AND_MONTH, ZONE, seconds, spelt_dates

_BLANKS = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none"}
_MARKS = {"?", "-", "--", "–", "—"}  # Blanks among numbers or dates, but levels among categories.
_TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_INITIALS = {word[0]: value for word, value in _TRUTHS.items()}
_CLOCK = r"\d\d?:\d\d(:\d\d(\.\d+)?)?"
# As a spreadsheet shows a number: with a currency, a per cent sign, groups of digits or a decimal comma.
_SHOWN = r"[-+('$€£¥ ]{0,3}(\d{1,3}(,\d{2,3}|[. '’]\d{3})+|\d*)([.,]\d+)?(e[-+]?\d+)?(?<=\d)[-%)$€£¥ ]{0,2}"
_WITH_UNIT = rf"{_SHOWN}( [^\d ]{{1,6}})?"
_IDENTIFIER = re.compile(r"(?i:^(unnamed: \d+|index|idx|row|rownames|)$|(\b|_)id$)|[a-z](Id|ID)$")
_MOST = 0.8  # Where this share of the cells are numbers, or dates, the rest are taken for mistakes.
_FEW_LEVELS = 20  # Up to this many numbers do almost as well as categories.


def plain(value: object) -> str:
    """Text without its letter case, its spare spaces and a final full stop."""
    text = unicodedata.normalize("NFKC", str(value)).replace("\ufeff", "").replace("−", "-")
    return " ".join(text.casefold().split()).removesuffix(".")


class Cells:
    """Text is read once for each distinct value. `title` names the column in messages."""

    def __init__(self, series: pd.Series, title: str) -> None:
        self.series, self.title = series.infer_objects(), title
        if isinstance(self.series.dtype, pd.PeriodDtype):
            self.series = self.series.dt.to_timestamp()
        if self.series.dtype.kind == "c":
            raise ValueError(f"Complex data not supported. {title} is complex: split it into two columns.")

    def kind(self) -> str:
        """One of "number", "boolean", "date", "category" and "identifier"."""
        kind, name = self.series.dtype.kind, self.series.name
        if isinstance(name, str) and _IDENTIFIER.search(name.strip()) and self._names_rows(True):
            return "identifier"
        if isinstance(self.series.dtype, pd.CategoricalDtype):
            return "category"
        if kind in "biufmM":
            return {"b": "boolean", "M": "date"}.get(kind, "number")
        if self._all(self._keys.isin(list(_TRUTHS))):
            return "boolean"
        if self._all(~np.isnan(self._values)):
            return "number"
        if self._share(self._dated()) >= _MOST:
            return "date"
        many = len(self._keys) > _FEW_LEVELS
        numeric = self._keys.str.fullmatch(_WITH_UNIT if many else _SHOWN)
        if max(self._share(numeric), many * numeric.mean()) >= _MOST:
            message = self._not_a_number("is mostly numbers") + ' For categories, use astype("category").'
            if many:
                raise ValueError(message)
            warn(f"{message} It is read as categories for now.", UserWarning)
        return "identifier" if self._names_rows(False) else "category"

    def numbers(self, lenient: bool = False) -> np.ndarray:
        """NaN for a blank; and if `lenient`, for any other text."""
        if (kind := self.series.dtype.kind) in "biufm":
            series = self.series.dt.total_seconds() if kind == "m" else self.series
            values = series.to_numpy(float, na_value=np.nan)
        elif lenient:
            values = self._by_row(np.fmax(self._values, self._keys.map(_INITIALS).to_numpy(float)), np.nan)
        elif self._all(~np.isnan(self._values)):
            values = self._by_row(self._values, np.nan)
        else:
            raise ValueError(self._not_a_number("must hold numbers"))
        if (infinite := np.abs(values) > 1e150).any():
            self._refuse(infinite.argmax(), "Replace infinity (inf) by a number, or by NaN for a blank.")
        return values

    def day_first(self, otherwise: bool | None) -> bool | None:
        """Whether its dates, such as 25/12/2024, begin with the day; or `otherwise`, if they do not say."""
        if self.series.dtype.kind == "M":
            return otherwise
        pairs = self._text.str.extract(DAY_AND_MONTH).to_numpy(float)
        first, second = (pairs > 12).any(0)
        unclear = np.abs(pairs[:, 0] - pairs[:, 1]) > 0
        if (first and second) or (not (first or second) and otherwise is None and unclear.any()):
            self._refuse(
                self._by_row(unclear, False).argmax(),
                "Its dates do not agree on, or do not show, which of the day and the month comes first. "
                "Convert it with pd.to_datetime(column, format=...).",
            )
        return bool(first) if first or second else otherwise

    def times(self, day_first: bool | None) -> np.ndarray:
        """Seconds since 1970, or NaN for a blank."""
        if self.series.dtype.kind == "M":
            return seconds(self.series)
        times = spelt_dates(self._text, bool(self.day_first(day_first)))
        if (other := self._by_row(np.isnan(times) & self._present, False)).any():
            self._refuse(
                other.argmax(),
                'It is a column of dates. Correct or blank that cell, or fit with astype("category").',
            )
        return self._by_row(times, np.nan)

    def has_zone(self) -> bool | None:
        """Whether its dates have a time zone; or None, if it has no dates."""
        if self.series.dtype.kind == "M":
            return self.series.dt.tz is not None if self.series.notna().any() else None
        return bool(self._text.str.contains(ZONE).any()) if self._present.any() else None

    def levels(self, exact: bool) -> np.ndarray:
        """Unless `exact`, equal text for what is typed "North" or "north ", and 1 or 1.0. A blank is ""."""
        if exact:
            return self._by_row(self._text, "")
        whole = lambda key, value: str(int(value)) if value % 1 == 0 and abs(value) < 2**53 else key
        keys = [whole(*pair) for pair in zip(self._keys, self._values.tolist(), strict=True)]
        return self._by_row(np.where(self._keys.isin(_BLANKS), "", np.array(keys, object)), "")

    def needs_exact_levels(self) -> bool:
        """Whether the user has declared categories that `levels` would merge, such as "A" and "a"."""
        declared = isinstance(self.series.dtype, pd.CategoricalDtype)
        return declared and len(set(self.levels(False))) < len(set(self.levels(True)))

    def blanks(self) -> np.ndarray:
        """Where there is nothing at all. Text such as "None" can be a label."""
        return self._by_row(self._text.isin(["", "nan"]), True)

    @cached_property
    def _distinct(self) -> tuple[np.ndarray, list[object]]:
        cells = self.series.to_numpy(object)
        nested = {t for t in set(map(type, cells)) if issubclass(t, Collection)}
        if nested := {t for t in nested if not issubclass(t, str | bytes)}:
            row = next(i for i, cell in enumerate(cells) if type(cell) in nested)
            raise TypeError(
                f"{self.title} holds a {type(cells[row]).__name__} in row {row}, but each cell of that "
                "argument must be a string, a number or a date. Spread its lists or fields over columns, "
                "join them into text, or drop it."
            )
        codes, values = pd.factorize(cells)
        return codes, list(values)

    @cached_property
    def _text(self) -> pd.Series:
        return pd.Series([str(value).strip() for value in self._distinct[1]], dtype=object)

    @cached_property
    def _keys(self) -> pd.Series:
        return pd.Series(list(map(plain, self._text)), dtype=object)

    @cached_property
    def _present(self) -> np.ndarray:
        return ~self._keys.isin(_BLANKS | _MARKS).to_numpy()

    @cached_property
    def _values(self) -> np.ndarray:
        numbers = pd.to_numeric(self._keys, errors="coerce").to_numpy(float)
        numbers = np.where(np.isnan(numbers), self._keys.map(_TRUTHS).to_numpy(float), numbers)
        if (clock := self._keys.str.fullmatch(_CLOCK).to_numpy(bool)).any():
            numbers[clock] = [
                np.polyval([*map(float, f"{key}:0".split(":")[:3])], 60) for key in self._keys[clock]
            ]
        return numbers

    def _by_row(self, values: np.ndarray | pd.Series, blank: object) -> np.ndarray:
        return np.append(np.asarray(values), np.array([blank], np.asarray(values).dtype))[self._distinct[0]]

    def _all(self, chosen: np.ndarray | pd.Series) -> bool:
        return bool(np.asarray(chosen, bool)[self._present].all())

    def _share(self, chosen: np.ndarray | pd.Series) -> float:
        return float(self._by_row(np.asarray(chosen, bool), False)[self._by_row(self._present, False)].mean())

    def _names_rows(self, counted: bool) -> bool:
        """Whether most rows have a value, and none repeats. If `counted`, none is a fraction or a date."""
        filled = np.sum(self._distinct[0] >= 0)
        if not len(self._keys) == filled > len(self.series) / 2:
            return False
        measured = lambda: any(v % 1 > 0 for v in self._values.tolist()) or self._dated().any()
        return not (counted and measured())

    def _dated(self) -> np.ndarray:
        return ~np.isnan(spelt_dates(self._text, False))

    def _not_a_number(self, what: str) -> str:
        row = self._by_row(np.isnan(self._values) & self._present, False).argmax()
        return (
            f"{self.title} {what}, but has {self.series.iloc[row]!r:.60} in row {row}. Correct that cell, "
            "take out any unit or currency, or tell read_csv the file's decimal, thousands, na_values or "
            "header row."
        )

    def _refuse(self, row: int | np.integer, remedy: str) -> NoReturn:
        raise ValueError(f"{self.title} has {str(self.series.iloc[row])!r:.60} in row {row}. {remedy}")
