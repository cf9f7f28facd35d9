"""The column to predict."""

import numpy as np
import pandas as pd
from sklearn.utils import column_or_1d

from ...core import Batch
from ...core.errors import warn
from ..supervised import require_targets
from ..tables.cells import Cells, decimal_mark
from ..tables.layout import check_header, row_advice
from ..tables.text import plain
from .table import as_frame, as_series, has_names


def read_target(y: Batch, frame: pd.DataFrame, estimator: object) -> tuple[Cells, np.ndarray]:
    """One value for each row of `frame`; and the rows that are empty in both, which are to get no weight."""
    if y is None:
        raise ValueError(f"{type(estimator).__name__} requires y to be passed, but the target y is None.")
    if isinstance(y, str):
        raise TypeError(f"y is the text {y!r:.60}. Pass the column itself: fit(df.drop(columns=y), df[y]).")
    check_header(frame)  # First, since a header among the data is also a stray cell of y.
    if has_names(y):
        if (table := as_frame(y)).shape[1] > 1:
            raise ValueError(f"y has the columns {list(table)}. Pass one; for several, use KernelRegressor.")
        y = table.iloc[:, 0]
    elif isinstance(y, pd.api.extensions.ExtensionArray):
        y = pd.Series(y)
    elif not hasattr(y, "name"):
        y = np.array(y, object) if isinstance(y, list | tuple) else np.asarray(y)
        y = column_or_1d(y, warn=True) if y.ndim != 1 else y
    series = as_series(y)
    require_targets(series, len(frame))
    title = "y" if series.name in (None, "") else f"y (the column {series.name!r})"
    cells = Cells(series, title, mark := decimal_mark(frame))
    empty = (blank := cells.blanks()) & frame.isna().all(axis=1).to_numpy()
    require_filled(cells, blank & (~empty | empty.all()))
    if empty.any():  # Another row's target stands in, so that messages still count the user's rows.
        cells = Cells(series.iloc[np.where(empty, empty.argmin(), np.arange(len(empty)))], title, mark)
    return cells, empty


def require_filled(cells: Cells, blank: np.ndarray) -> None:
    if blank.any():
        raise ValueError(
            f"{cells.title} is blank (NaN) in {blank.sum()} of its rows, first in row {blank.argmax()}. "
            "Drop those rows, as with df.dropna(subset=[target]), or fill them in."
            + row_advice(int(blank.argmax()), len(blank))
            * bool(blank.sum() == 1)
        )


def warn_of_total(cells: Cells, numbers: np.ndarray) -> None:
    *others, last = numbers
    if others and abs(last) > 3 * np.abs(others).max() and np.isclose(last, np.sum(others), 1e-3, 0):
        warn(
            f"{cells.title} ends with the sum of its other rows. If that is a row of totals, drop it.",
            UserWarning,
        )


def require_one_type(cells: Cells) -> None:
    if cells.series.dtype == object and len({isinstance(label, str) for label in cells.series}) > 1:
        raise TypeError(f"{cells.title} mixes text with labels of another type. Convert it with astype(str).")


def warn_of_twins(cells: Cells, labels: np.ndarray) -> None:
    seen: dict[str, object] = {}
    for label in labels.tolist():
        if (twin := seen.setdefault(plain(label), label)) != label:
            warn(
                f"{cells.title} has the labels {twin!r} and {label!r}, which differ only in case or spaces, "
                "and count as two classes. If they are one, pass y.str.strip().str.lower().",
                UserWarning,
            )
            return
