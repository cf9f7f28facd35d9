"""One column, as a fit reads it and as a prediction does."""

import pandas as pd

from jaxrkhs.sklearn.auto.table import as_frame, read, survey


def frame(cells, name="x"):
    """Cells may be one text, cut at its bars."""
    return as_frame({name: cells.split("|") if isinstance(cells, str) else pd.Series(cells)})


def fitted(cells, name="x"):
    """Its `Column` and its values. It stands beside a column that has something to learn from."""
    columns, values = survey(frame(cells, name).assign(other=lambda table: table.index % 2))
    return columns[0], values[0]


def asked(column, cells):
    return read([column], frame(cells, column.name), True)[0]
