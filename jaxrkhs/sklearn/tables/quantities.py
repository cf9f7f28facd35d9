"""A column of amounts as numbers in one unit. What a cell leaves open, its column or the fit settles."""

from collections.abc import Callable
from itertools import product
from typing import NamedTuple

import numpy as np
import pandas as pd

from . import units
from .amounts import Amount
from .durations import pair_factors
from .faults import Unreadable

FEW = 20  # Up to this many numbers do almost as well as categories.
_CLEARER = 3  # A reading is chosen if every other is this many times as far from the fit's values.
_MARK = (
    "Its mark could be for decimals or for thousands, and the column does not settle which. "
    "Tell read_csv, by decimal= and thousands=, or convert the column to numbers."
)
_PAIR = "That could be hours and minutes, or minutes and seconds. Write it as h:mm:ss."
_LETTER = "Its letter could be a unit or a multiple. Write the number in full."
_SCALE = "The column was written another way in fit, and could be on either of two scales. Write it as then."


class Notation(NamedTuple):
    """How the fit's column was written, as far as it showed."""

    unit: str = ""
    decimal: str = ""
    pair: int = 0  # As from `pair_factors`.
    usual: tuple[float, float] | None = None  # The sizes between which most of its values lie.


def usual(values: np.ndarray) -> tuple[float, float] | None:
    sizes = np.abs(values[np.isfinite(values) & (values != 0)])
    return tuple(np.quantile(sizes, [0.1, 0.9]).tolist()) if len(sizes) else None


def remoteness(values: np.ndarray, sizes: tuple[float, float] | None) -> float:
    """The factor by which they lie outside those sizes."""
    own = np.abs(values[np.abs(values) > 0])
    return max(sizes[0] / np.median(own), np.median(own) / sizes[1], 1) if sizes and len(own) else 1


def _nearest(readings: np.ndarray, sizes: tuple[float, float] | None) -> int | None:
    """The row that is clearly the most like those sizes, in the cells where the rows differ."""
    readings = readings[:, (readings != readings[0]).any(0)]
    far = np.array([remoteness(own, sizes) for own in readings])
    best = int(far.argmin())
    return best if (readings[far < _CLEARER * far[best]] == readings[best]).all() else None


class Quantities:
    """The distinct cells of a column, with the count of each. `fit` is None in the fit itself."""

    def __init__(self, amounts: list[Amount], counts: np.ndarray, fit: Notation | None) -> None:
        self.fit, cells = fit, pd.DataFrame(amounts or [Amount()])[: len(amounts)].assign(rows=counts)
        self.length = len(cells)
        self.guess: Unreadable | None = None
        self.cells = cells = cells[cells.point.notna() | cells.comma.notna()]
        sure = cells[cells.doubt == ""]
        kin = {units.measure(unit) for unit in [*sure.unit, fit.unit if fit else ""]}
        believed = (cells.doubt == "") | cells.unit.map(units.measure).isin(kin - {""})
        believed |= (cells.perhaps > 1) & (bool(fit) or (sure.multiple > 1).any() or self._several_letters())
        if len(cells) and not (fit and fit.unit):
            # A code's letters vary, and its numbers are whole. A measurement keeps to one unit.
            same = cells.unit == _commonest(cells)
            fractions, many = cells.digits[same].str.contains("[.,]").any(), bool(fit) or same.sum() > FEW
            enough = {
                "word": True,
                "letter": fractions or many,
                "code": fractions,
                "prefix": fractions and many,
            }
            doubts = [doubt for doubt in enough if enough[doubt]]
            believed |= same & cells.doubt.isin(doubts) & (cells.rows[same].sum() > counts.sum() / 2)
        self.cells = cells[believed.astype(bool)]
        self.found = self._mask(self.cells.index)

    def read(self, neighbours: Callable[[], str]) -> tuple[np.ndarray, Notation]:
        """`neighbours` gives any decimal mark of the rest of the table. A guess at the scale sets `guess`."""
        cells, fit = self.cells, self.fit
        unclear, pairs = (cells.point - cells.comma).abs() > 0, cells.form == "pair"
        marks, factors, scalings = self._marks(unclear), self._pair_factors(pairs), self._scalings()
        if len(marks) > 1 and not fit and (mark := neighbours()):
            marks, self.guess = mark, self._fault(unclear, f"Its decimal mark is taken as {mark!r}, as in X.")
        if len(factors) > 1 and not fit and not (cells.form[~pairs] != "").any():
            factors = factors[:1]
            if factors == (1,):
                self.guess = self._fault(pairs, "It is taken as minutes and seconds. For hours, add :00.")
        readings = []
        for mark, factor, scaled in product(marks, factors, scalings):
            first, second = (cells.point, cells.comma) if mark == "." else (cells.comma, cells.point)
            values = first.fillna(second) * np.where(pairs, factor, 1) * (cells.perhaps if scaled else 1)
            values, unit = self._in_one_unit(values, cells.unit.mask((cells.perhaps > 1) & scaled, ""))
            readings += [(values * scale, unit, mark, factor) for scale in self._scales(unit)]
        doubts = (marks, unclear, _MARK), (factors, pairs, _PAIR), (scalings, cells.perhaps > 1, _LETTER)
        fault = next((own[1:] for own in doubts if len(own[0]) > 1), (cells.point != 0, _SCALE))
        best = _nearest(np.array([own[0] for own in readings]), fit.usual if fit else None)
        if best is None:
            raise self._fault(*fault)
        values, unit, mark, factor = readings[best]
        shown = cells.digits.str.contains("[.,]").any()
        notation = Notation("" if pairs.all() else unit, mark * bool(shown), factor * bool(pairs.any()))
        return values.reindex(range(self.length)).to_numpy(float), notation

    def decimal_marks(self) -> str:
        """Those that some cell must have."""
        return "." * bool(self.cells.comma.isna().any()) + "," * bool(self.cells.point.isna().any())

    def _marks(self, unclear: pd.Series) -> str:
        """Those that cells such as 1,234 could have."""
        cells, shown = self.cells, self.decimal_marks()
        if len(shown) > 1 and unclear.any() and not self.fit:
            raise self._fault(unclear, _MARK)
        if len(shown) == 1 or not unclear.any():
            return shown[:1] or "."
        if self.fit and self.fit.decimal:
            return self.fit.decimal
        digits, unit = cells.digits[unclear], _commonest(cells[unclear])
        whole = cells.digits[(cells.unit == unit) & cells.digits.str.isdigit()]
        # Decimals would neither leave whole numbers bare while padding all others, nor be mostly 000.
        rounded = cells.rows[unclear][digits.str.endswith("000")].sum() > cells.rows.sum() / 4
        if unit[:1] in list("$£¥₹"):
            return "."
        if digits.str.contains(",").all():
            return "." if not self.fit and (len(whole) or rounded) else ".,"
        if digits.str.contains(",").any():
            return ".,"
        if unit and not self.fit and ((whole.str.len() == 3).any() or (rounded and units.is_money(unit))):
            return ","
        return ".," if units.is_money(unit) else "."

    def _pair_factors(self, pairs: pd.Series) -> tuple[int, ...]:
        cells = self.cells
        if not pairs.any():
            return (1,)
        if self.fit:
            return (self.fit.pair,) if self.fit.pair else (60, 1)
        return pair_factors(cells.point[pairs].to_numpy(), cells.point[cells.form == "full"].to_numpy())

    def _scalings(self) -> tuple[bool, ...]:
        """Whether a letter such as the m of 1.2m is a multiple."""
        cells, letters = self.cells, self.cells.perhaps > 1
        if not letters.any():
            return (False,)
        if self.fit and self.fit.unit:
            return (units.is_money(self.fit.unit),)
        if (cells.multiple > 1).any() or self._several_letters() or cells.unit.map(units.is_money).any():
            return (True,)
        if self.fit:
            return False, True
        bare = cells.point[cells.unit == ""].abs()
        return (bool(bare.any() and bare[bare > 0].median() > 30 * cells.point[letters].abs().median()),)

    def _several_letters(self) -> bool:
        letters = set(self.cells.unit[self.cells.perhaps > 1])
        return "m" in letters and bool(letters & {"k", "b"})

    def _in_one_unit(self, values: pd.Series, names: pd.Series) -> tuple[pd.Series, str]:
        """In the fit's unit; or else in seconds, if any is a duration, or in the commonest."""
        cells, wanted = self.cells, self.fit.unit if self.fit else ""
        if "time" in map(units.measure, {wanted, *names}):
            names = names.replace("m", "min")
        if (bare := names == "").all():
            return values, ""
        timed = (cells.form != "").any()
        unit = wanted or _commonest(cells.assign(unit=names)[cells.form != "" if timed else ~bare])
        several = names[~bare].nunique() > 1
        foreign = ~bare & (names.map(units.measure) != units.measure(unit))
        if self.fit and not wanted and not timed:  # Nothing says which of them the fit was in.
            foreign = ~bare & (names != unit)
        if foreign.any():
            raise self._fault(
                foreign,
                f"Its unit is not the {unit!r} of {'the fit' if wanted else 'other cells'}, and cannot be "
                "converted. Put the column in one unit.",
            )
        values = values * np.where(bare, 1, names.map(units.size) / units.size(unit))
        if (bare := bare & (values != 0)).any() and not self.fit and not units.is_money(unit):
            small, large = sorted([values[bare].to_numpy(), values[~bare].to_numpy()], key=len)
            # A stopwatch shows 58.32 and 1:02.45.
            stopwatch = timed and (values[~bare] % 1 > 0).any() and values[bare].max() < 60
            if not stopwatch and (several or timed or remoteness(small, usual(large)) > 1.5):
                raise self._fault(
                    bare, "It has no unit, unlike other cells. Give it one, or take theirs out."
                )
        if several and not timed:
            self.guess = self._fault(names != unit, f"Its units differ, so all are converted to {unit!r}.")
        return values, unit

    def _scales(self, unit: str) -> tuple[float, ...]:
        """The factors that could take this unit to the fit's, where one of the two has none."""
        fit = self.fit
        if fit and {unit, fit.unit} == {"%", ""}:
            return 1, 0.01 if unit else 100
        if fit and not fit.unit and (self.cells.form == "full").any():
            return (1, 60 if fit.pair == 60 else 1 / 60) if fit.pair else (1, 1 / 60, 1 / 3600, 1 / 86400)
        if fit and fit.pair and not fit.unit and units.measure(unit) == "time" and unit != "s":
            return units.size(unit), units.size(unit) * (60 if fit.pair == 60 else 1 / 60)
        return (1,)

    def _mask(self, index: pd.Index) -> np.ndarray:
        return np.isin(np.arange(self.length), index)

    def _fault(self, where: pd.Series, advice: str) -> Unreadable:
        return Unreadable(self._mask(where.index[where]), advice)


def _commonest(cells: pd.DataFrame) -> str:
    return cells.groupby("unit").rows.sum().idxmax()
