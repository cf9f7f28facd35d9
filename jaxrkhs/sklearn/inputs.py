"""X and y by scikit-learn's conventions, and in the form that a fit takes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array
from sklearn.utils.multiclass import check_classification_targets
from sklearn.utils.validation import validate_data

from ..core import Batch
from ..core.batches import without_index
from ..core.checks import as_numeric, first_bad_row, is_missing
from ..core.memory import densified, is_sparse, require_room_for
from ..core.times import TIMES, has_times
from ..kernels import Kernel, Precomputed
from ..kernels.inputs.tables import named_columns
from ..objectives.arguments import as_weights


class Reader(NamedTuple):
    """What the kernel needs of X."""

    keys: set[Any] | None = None  # The columns that it chooses.
    encodes: bool = False  # Whether it takes strings, graphs or the like.
    numbered: bool = False  # Whether it takes row numbers.

    @classmethod
    def of(cls, kernels: list[Kernel]) -> "Reader":
        keys = {key for k in kernels for key in k._reads() or [None]}
        return cls(keys, any(k._encodes() for k in kernels), any(map(_is_precomputed, kernels)))

    def read(self, X: Batch, name: str) -> Any:
        """Numbers become an array of their own dtype, since a cast could lose digits."""
        X = without_index(X if self.encodes else densified(X, name))
        if isinstance(X := named_columns(self.keys, X, name), Mapping):
            return X
        if isinstance(X, str):
            raise TypeError(f"{name} is one string. Pass a list with an entry for each row: [{X!r:.60}].")
        if self.encodes:
            return X
        require_room_for(X, name)
        if hasattr(X, "columns") or has_times(X):
            X = as_numeric(X, name, TIMES)
        if self.numbered and np.ndim(X) == 1:
            X = np.asarray(X)[:, None]
        array = as_numeric(check_array(X, allow_nd=True, ensure_all_finite=False, input_name=name), name)
        if (bad := ~np.isfinite(array)).any():
            row, column = np.argwhere(bad)[0, :2].tolist()
            raise ValueError(
                f"Column {column} of {name} has NaN or inf in row {row}. "
                "Drop that row, or put an imputer such as SimpleImputer first in a Pipeline."
            )
        return array


def _is_precomputed(kernel: Kernel) -> bool:
    return isinstance(kernel, Precomputed) or any(map(_is_precomputed, kernel._parts()))


def read_weights(sample_weight: Batch, n: int) -> np.ndarray:
    given = 1.0 if sample_weight is None else sample_weight
    return as_weights(np.full(n, given) if np.isscalar(given) else given, n, "sample_weight")


def require_present(y: Batch) -> None:
    if y is None or is_sparse(y):
        return
    # In a list of strings, NumPy would turn nan into the label "nan".
    values = np.asarray(y, object) if isinstance(y, list | tuple) else np.asanyarray(y)
    if (row := first_bad_row(is_missing(values))) is not None:
        raise ValueError(
            f"y has a missing value (NaN, None, NaT or NA) in row {row}. Drop that row, or fill it in."
        )


def read_labels(estimator: object, y: Batch) -> tuple[np.ndarray, np.ndarray]:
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


def present_classes(codes: np.ndarray, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """A mask of the classes that have any weight, and each row's place among those."""
    present = np.bincount(codes, weights) > 0
    return present, np.maximum(np.cumsum(present) - 1, 0)[codes]
