"""One column of a table: what it holds, and its cells as numbers or times."""

import re
from collections.abc import Callable
from functools import cache, cached_property

import numpy as np
import pandas as pd

from ...core.errors import warn
from . import dates, names, zones
from .amounts import Amount, amount
from .faults import Unreadable
from .layout import row_advice
from .quantities import FEW, Notation, Quantities, remoteness, usual
from .text import TRUTHS, Text

_INITIALS = {word[0]: value for word, value in TRUTHS.items()}
_NUMBERLIKE = r"(?<![\w.,])\d+(?:,\d{3})*[.,]\d+(?![.,]?\d)|[$€£¥₹] ?\d|\d ?[$€£%]|^[~≈<>≤≥] ?\d"
_SAMPLE = 200  # Rows, in which to look for a table's decimal mark.
_MOST = 0.8  # Where this share of the cells are numbers, or dates, the rest are taken for mistakes.


class Cells(Text):
    """With no `Notation` or `Calendar` of a fit to follow, its cells settle their own."""

    def kind(self) -> str:
        """One of "number", "boolean", "date", "category" and "identifier"."""
        kind, coded = self.series.dtype.kind, names.says(self.series.name, names.CODE)
        if (coded or names.says(self.series.name, names.COUNTER)) and not self._measured():
            if self._names_rows():
                return "identifier"
            if coded and not self._all(self._worded):
                return "category"
        if isinstance(self.series.dtype, pd.CategoricalDtype):
            return "category"
        if self._counted_dates() is not None:
            return "date"
        if kind in "biufmM":
            return {"b": "boolean", "M": "date"}.get(kind, "number")
        truths = self._truths[self._present]
        if self._all(self._keys.isin(list(TRUTHS))) or (set(truths) == {0, 1} and self._all(self._worded)):
            return "boolean"
        # Only a code, such as a postcode, is padded with so many zeros.
        if self._all(self._keys.str.fullmatch(r"\d{5,}")) and self._keys.str.startswith("0").any():
            return "identifier" if self._names_rows() else "category"
        if self._all(self._keys.str.fullmatch(r"[^:]*") & ~np.isnan(self._values)):
            return "number"
        return self._kind_of_text()

    def _kind_of_text(self) -> str:
        many = len(self._keys) > FEW
        mostly = lambda chosen: max(self._share(chosen), many * np.mean(chosen)) >= _MOST
        if mostly(self._dated):
            return "date"
        if mostly((found := self._quantities(None).found) & ~self._worded):
            if not (message := self._stray(found, "is mostly")):
                try:
                    self.notation()
                    return "number"
                except ValueError as error:
                    message = str(error)
            message += ' For categories, use astype("category").'
            if many:
                raise ValueError(message)
            warn(f"{message} It is read as categories for now.", UserWarning)
            return "category"
        kind = "identifier" if self._names_rows() else "category"
        for pattern, what, remedy in (
            (dates.DATELIKE, "dates or times", "pd.to_datetime(column, format=...)"),
            (_NUMBERLIKE, "numbers", "str.extract and pd.to_numeric"),
        ):
            if (many or kind == "identifier") and mostly(like := self._keys.str.contains(pattern)):
                advice = (
                    f"Its cells look like {what}, but cannot be read as such, so it is "
                    f"{'ignored' if kind == 'identifier' else 'read as categories'}. Convert it with "
                    f'{remedy}; or if they are labels, with astype("category").'
                )
                warn(self._message(Unreadable(like, advice)), UserWarning)
                break
        return kind

    def notation(self) -> Notation:
        """How its numbers are written."""
        values, notation, _ = self._own_numbers
        return notation._replace(usual=usual(values))

    def numbers(self, fit: Notation | None = None) -> np.ndarray:
        """NaN for a blank. With no `fit` to follow, it warns of a doubt about their scale."""
        values, _, guess = self._numbers(fit) if fit else self._own_numbers
        if guess and not fit:
            warn(f"{self._message(guess)} To choose, convert the column to numbers.", UserWarning)
        return values

    def own_numbers(self) -> np.ndarray:
        """For a column of X in the fit, whose scale does not matter."""
        return self._own_numbers[0]

    def plain_numbers(self, lenient: bool) -> np.ndarray:
        """For a fit that kept no `Notation`: 5:30 is in hours; and if `lenient`, other text is blank."""
        if self.series.dtype.kind in "biufm" or not (lenient or self._all(~np.isnan(self._values))):
            return self.numbers(Notation(pair=60))
        return self._finite(self._by_row(self._truths if lenient else self._values, np.nan))

    def booleans(self) -> np.ndarray:
        with self._naming_the_cell():
            if (other := self._present & ~np.isin(self._truths, [0, 1])).any():
                raise Unreadable(other, "It is a column of yes and no. Write one of those, or a blank.")
        return self._by_row(self._truths, np.nan)

    def day_first(self, otherwise: bool | None) -> bool | None:
        """Whether its dates, such as 25/12/2024, begin with the day; or `otherwise`, if they do not say."""
        with self._naming_the_cell():
            return otherwise if self.series.dtype.kind == "M" else self._spelt.day_first(otherwise)

    def calendar(self) -> dates.Calendar:
        clock, ahead, short = self.times(None, None)
        last = dates.last_year(clock, short, names.says(self.series.name, names.BIRTH))
        zoned, tz = ~np.isnan(clock + ahead), getattr(self.series.dtype, "tz", None)
        if not zoned.any():
            return dates.Calendar(last, (), ())
        instants, ahead = (dates.in_century(clock, short, last) - ahead)[zoned], ahead[zoned]
        name = getattr(tz, "key", None) or getattr(tz, "zone", None)
        if str(tz) == "UTC" or (tz is None and self._spelt.zones.isin(["", "Z", "UTC"]).all()):
            name = "UTC"
        own = (name,) if name else zones.fitting(instants, ahead)
        return dates.Calendar(last, own, tuple(np.unique(ahead).tolist()))

    def times(self, day_first: bool | None, fit: dates.Calendar | None) -> tuple[np.ndarray, ...]:
        """As written, in seconds since 1970; their offsets from UTC, or NaN; and which years are short."""
        none = np.full(len(self.series), np.nan)
        if self.series.dtype.kind == "M":
            clock = dates.seconds(self.series.dt.tz_localize(None))
            ahead = (clock - dates.seconds(self.series)).round() if self.series.dt.tz else none
            return clock, ahead, none > 0
        if (counted := self._counted_dates()) is not None:
            return counted, none, none > 0
        clock = self._spelt.clock(True) if self.day_first(day_first) else self._month_first
        with self._naming_the_cell():
            if (other := np.isnan(clock) & self._present).any():
                advice = (
                    'It is a column of dates. Correct or blank that cell, or fit with astype("category").'
                )
                raise Unreadable(other, advice + row_advice(self._first(other), len(self.series)))
            ahead = zones.offsets(self._spelt.zones, clock, fit.offsets if fit else ())
        return (
            self._by_row(clock, np.nan),
            self._by_row(ahead, np.nan),
            self._by_row(self._spelt.short, False),
        )

    def posix_signs(self) -> np.ndarray:
        """The factors on offsets for a fit that kept no `Calendar`: -1 for GMT+2, and 0 for GMT +2."""
        if self.series.dtype.kind == "M":
            return np.ones(len(self.series))
        starts = lambda pattern: self._spelt.zones.str.match(f"(?:GMT|UTC){pattern}").to_numpy(bool)
        return self._by_row(np.select([starts("[-+]"), starts(" ")], [-1, 0], 1), 1)

    @cached_property
    def _worded(self) -> np.ndarray:
        return self._keys.isin([*TRUTHS, *_INITIALS]).to_numpy()

    @cached_property
    def _truths(self) -> np.ndarray:
        return np.fmax(self._values, self._keys.map(_INITIALS).to_numpy(float))

    @cached_property
    def _spelt(self) -> dates.Spelt:
        return dates.Spelt(self._shown)

    @cached_property
    def _month_first(self) -> np.ndarray:
        return self._spelt.clock(False)

    @property
    def _dated(self) -> np.ndarray:
        return ~np.isnan(self._month_first)

    @cached_property
    def _amounts(self) -> list[Amount]:
        """A cell that is a number already, or a word such as "yes" or "inf", has no marks to doubt."""
        ready = lambda cell, key: not (isinstance(cell, str) and re.search(r"\d", key)) and ":" not in key
        return [
            Amount(value, value) if ready(cell, key) and not np.isnan(value) else amount(text)
            for cell, key, text, value in zip(
                self._distinct[1], self._keys, self._shown, self._values, strict=True
            )
        ]

    def _quantities(self, fit: Notation | None) -> Quantities:
        codes = self._distinct[0]
        counts = np.bincount(codes[codes >= 0], minlength=len(self._keys))
        return Quantities(self._amounts, counts * self._present, fit)

    @cached_property
    def _own_numbers(self) -> tuple[np.ndarray, Notation, Unreadable | None]:
        return self._numbers(None)

    def _numbers(self, fit: Notation | None) -> tuple[np.ndarray, Notation, Unreadable | None]:
        kind, guess = self.series.dtype.kind, None
        # Numbers need no reading, unless the fit was in per cent or in another unit of time.
        if kind in "biuf" and not (fit and fit.unit == "%"):
            values, notation = self.series.to_numpy(float, na_value=np.nan), Notation()
        elif kind == "m" and not (fit and fit.usual and fit.unit != "s"):
            values, notation = self.series.dt.total_seconds().to_numpy(float, na_value=np.nan), Notation("s")
        elif not self._present.any():
            values, notation = np.full(len(self.series), np.nan), Notation()
        else:
            if message := self._stray((quantities := self._quantities(fit)).found, "must hold"):
                raise ValueError(message)
            with self._naming_the_cell():
                values, notation = quantities.read(self._tables_mark)
            values, guess = self._by_row(values, np.nan), quantities.guess
        if kind == "f":
            self._check_points(values, fit)
        return self._finite(values), notation, guess

    def _finite(self, values: np.ndarray) -> np.ndarray:
        if (infinite := np.abs(values) > 1e150).any():
            advice = "Replace infinity (inf) by a number, or by NaN for a blank."
            raise ValueError(self._at(int(infinite.argmax()), advice))
        return values

    def _stray(self, found: np.ndarray, verb: str) -> str:
        """A message, if any cell is neither a blank nor among the numbers found."""
        if self._all(found):
            return ""
        row = self._first(~found & self._present)
        return (
            f"{self.title} {verb} numbers, but has {str(self.series.iloc[row])!r:.60} in row {row}. Correct "
            "that cell; or if it means a blank, pass it to read_csv in na_values."
            + row_advice(row, len(self.series))
        )

    def _check_points(self, values: np.ndarray, fit: Notation | None) -> None:
        """read_csv takes the thousands point of 1.234 for a decimal one, and only other columns show it."""
        if not _groupable(values):
            return
        parted = values % 1 > 0
        if fit:
            own = values[parted] if parted.any() else values
            odd = remoteness(own, fit.usual) > 10 * remoteness(1000 * own, fit.usual)
        else:
            odd = (np.round(values[parted], 2) != values[parted]).any()
        if odd and ((fit and fit.decimal == ",") or self._tables_mark() == ","):
            advice = (
                "The table has decimal commas, so that point may be for thousands. If it is, pass read_csv "
                'decimal="," and thousands=".".'
            )
            warn(self._at(int(parted.argmax()), advice), UserWarning)

    def _counted_dates(self) -> np.ndarray | None:
        if not names.says(self.series.name, names.DATE) or self.series.dtype.kind in "bmM":
            return None
        return (
            dates.counted(self._by_row(self._values, np.nan)) if self._all(~np.isnan(self._values)) else None
        )

    def _measured(self) -> bool:
        """Whether any is a fraction or a date."""
        return any(value % 1 > 0 for value in self._values.tolist()) or bool(self._dated.any())


def decimal_mark(table: pd.DataFrame) -> Callable[[], str]:
    """For when it is needed: the mark that the table's first rows show, if they agree."""

    def find() -> str:
        columns = [Cells(own, "X") for _, own in table[:_SAMPLE].items() if own.dtype.kind in "OUf"]
        floats = [
            own.series.to_numpy(float, na_value=np.nan) for own in columns if own.series.dtype.kind == "f"
        ]
        texts = [own._quantities(None) for own in columns if own.series.dtype.kind != "f"]
        marks = {
            mark for own in texts if own.found.sum() > _MOST * own.length for mark in own.decimal_marks()
        }
        with np.errstate(invalid="ignore"):
            if any((own % 1 > 0).any() and not (marks and _groupable(own)) for own in floats):
                marks.add(".")
        return marks.pop() if len(marks) == 1 else ""

    return cache(find)


def _groupable(values: np.ndarray) -> bool:
    """Whether each could have been a whole number, written with a point after its thousands."""
    sizes = np.abs(values[np.abs(values) > 0])
    return bool(((sizes >= 1) & (sizes < 1000)).all() and (np.round(sizes, 3) == sizes).all())
