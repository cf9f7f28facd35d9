"""y, before scikit-learn's own checks convert it or fail on it."""

from typing import Any

import numpy as np
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from ..core.checks import first_bad_row, is_missing
from ..core.memory import is_sparse


def require_present(y: Any) -> None:
    if y is None or is_sparse(y):
        return
    # In a list of strings, NumPy would turn nan into the label "nan".
    values = np.asarray(y, object) if isinstance(y, list | tuple) else np.asanyarray(y)
    if (row := first_bad_row(is_missing(values))) is not None:
        raise ValueError(
            f"y has a missing value (NaN, None, NaT or NA) in row {row}. Drop that row, or fill it in."
        )


def read_labels(estimator: Any, y: Any) -> tuple[np.ndarray, np.ndarray]:
    """The sorted labels, in the type that they came in; and each row's place among them."""
    require_present(y)
    column = y.iloc[:, 0] if hasattr(y, "iloc") and y.shape[1:] == (1,) else y
    dtype = getattr(column, "dtype", None)
    if hasattr(dtype, "na_value"):
        # One of pandas' own types, whose booleans and integers scikit-learn would turn into floats.
        y = np.asarray(column).reshape(y.shape)
    y = validate_data(estimator, y=y)
    if not hasattr(dtype, "categories"):  # Categories are classes, even if they are fractions or intervals.
        check_classification_targets(y)
    return np.unique(y, return_inverse=True)
