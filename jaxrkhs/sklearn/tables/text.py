"""One column of a table as text, which is read once for each distinct value."""

import unicodedata
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from functools import cached_property

import numpy as np
import pandas as pd

from .faults import Unreadable

_BLANKS = {"", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none"}
_MARKS = {"?", "-", "--", "–", "—"}  # Blanks among numbers or dates, but levels among categories.
TRUTHS = {"true": 1.0, "yes": 1.0, "false": 0.0, "no": 0.0}
_CLOCK = r"\d\d?:\d\d(:\d\d(\.\d+)?)?"
_TYPOGRAPHY = str.maketrans("−–", "--", "\ufeff\u200b\u200e\u200f")


def plain(value: object) -> str:
    """Text without its letter case, its spare spaces and a final full stop."""
    text = unicodedata.normalize("NFKC", str(value)).replace("\ufeff", "").replace("−", "-")
    return " ".join(text.casefold().split()).removesuffix(".")


class Text:
    """`title` names the column in messages. `tables_mark` gives any decimal mark of its table."""

    def __init__(self, series: pd.Series, title: str, tables_mark: Callable[[], str] = str) -> None:
        if isinstance(series.dtype, pd.ArrowDtype):
            series = series.array.__arrow_array__().to_pandas().rename(series.name)
        self.series, self.title, self._tables_mark = series.infer_objects(), title, tables_mark
        if isinstance(self.series.dtype, pd.PeriodDtype):
            self.series = self.series.dt.to_timestamp()
        if self.series.dtype.kind == "c":
            raise ValueError(f"Complex data not supported. {title} is complex: split it into two columns.")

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
        """What reads alike in every column. Stored fits have their levels by it."""
        numbers = pd.to_numeric(self._keys, errors="coerce").to_numpy(float)
        numbers = np.where(np.isnan(numbers), self._keys.map(TRUTHS).to_numpy(float), numbers)
        if (clock := self._keys.str.fullmatch(_CLOCK).to_numpy(bool)).any():
            numbers[clock] = [
                np.polyval([*map(float, f"{key}:0".split(":")[:3])], 60) for key in self._keys[clock]
            ]
        return numbers

    @cached_property
    def _shown(self) -> pd.Series:
        """With its letter case, which tells units and zones apart."""
        tidy = lambda text: " ".join(unicodedata.normalize("NFKC", text).translate(_TYPOGRAPHY).split())
        return pd.Series(list(map(tidy, self._text)), dtype=object)

    def _by_row(self, values: np.ndarray | pd.Series, blank: object) -> np.ndarray:
        return np.append(np.asarray(values), np.array([blank], np.asarray(values).dtype))[self._distinct[0]]

    def _all(self, chosen: np.ndarray | pd.Series) -> bool:
        return bool(np.asarray(chosen, bool)[self._present].all())

    def _share(self, chosen: np.ndarray | pd.Series) -> float:
        return float(self._by_row(np.asarray(chosen, bool), False)[self._by_row(self._present, False)].mean())

    def _names_rows(self) -> bool:
        """Whether most rows have a value, and none repeats."""
        return len(self._keys) == int(np.sum(self._distinct[0] >= 0)) > len(self.series) / 2

    @contextmanager
    def _naming_the_cell(self) -> Iterator[None]:
        try:
            yield
        except Unreadable as fault:
            raise ValueError(self._message(fault)) from None

    def _message(self, fault: Unreadable) -> str:
        return self._at(self._first(fault.where), fault.advice)

    def _first(self, where: np.ndarray) -> int:
        return int(self._by_row(where, False).argmax())

    def _at(self, row: int, advice: str) -> str:
        return f"{self.title} has {str(self.series.iloc[row])!r:.60} in row {row}. {advice}"
