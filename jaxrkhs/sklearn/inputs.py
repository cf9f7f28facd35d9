"""X and the weights, by scikit-learn's conventions and in the form that the kernel takes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array

from ..core.arrays import as_numeric, first_bad_row, require_finite
from ..kernels.base import Kernel
from ..kernels.user import Precomputed, as_kernel


class Reader(NamedTuple):
    """What the kernel needs of X."""

    names: frozenset[str] | None = None  # The columns that it chooses by name.
    encodes: bool = False  # Whether it takes strings, graphs or the like.
    numbered: bool = False  # Whether it takes row numbers.

    @classmethod
    def of(cls, kernel: Any) -> "Reader":
        if kernel is None:
            return cls()
        kernels = list(map(as_kernel, kernel if isinstance(kernel, list | tuple) else [kernel]))
        keys = frozenset(key for k in kernels for key in k._reads() or [None])
        names: Any = keys if all(isinstance(key, str) for key in keys) else None
        return cls(names, any(k._encodes() for k in kernels), any(map(_is_precomputed, kernels)))

    def read(self, X: Any, name: str) -> Any:
        """Numbers become an array of their own dtype, since a cast could lose digits."""
        if isinstance(X, Mapping):
            return X
        if isinstance(X, str):
            raise TypeError(f"{name} is one string. Pass a list with an entry for each row: [{X!r:.60}].")
        columns = list(X.columns) if hasattr(X, "columns") else None
        if columns is not None:
            if self.names and (absent := self.names - set(columns)):
                raise ValueError(f"kernel reads the column {min(absent)!r}, but {name} has only {columns}.")
            used = [column for column in columns if not self.names or column in self.names]
            for column in used:
                _check_column(X[column], f"Column {column!r} of {name}", numeric=not self.encodes)
            if self.names:
                return {column: np.asarray(X[column]) for column in used}
        if self.encodes:
            return X
        if self.numbered and np.ndim(X) == 1:
            X = np.asarray(X)[:, None]
        array = as_numeric(check_array(X, allow_nd=True, ensure_all_finite=False, input_name=name), name)
        if (bad := ~np.isfinite(array)).any():
            row, column = np.argwhere(bad)[0, :2].tolist()
            raise ValueError(
                f"Column {columns[column] if columns else column!r} of {name} has NaN or inf in row {row}. "
                "Drop that row, or put an imputer such as SimpleImputer first in a Pipeline."
            )
        return array


def _is_precomputed(kernel: Kernel) -> bool:
    return isinstance(kernel, Precomputed) or any(map(_is_precomputed, kernel._parts()))


def _check_column(column: Any, name: str, numeric: bool) -> None:
    if hasattr(column, "isna") and (row := first_bad_row(np.asarray(column.isna()))) is not None:
        raise ValueError(
            f"{name} has a missing value (NaN) in row {row}. Drop that row, or put an imputer such as "
            "SimpleImputer first in a Pipeline."
        )
    if numeric and (values := np.asarray(column)).dtype.kind not in "biuf":
        for row, value in enumerate(values.flat):
            if isinstance(value, str | bytes | np.datetime64 | np.timedelta64) or not hasattr(
                value, "__float__"
            ):
                raise ValueError(
                    f"{name} has {value!r:.60} in row {row}, but the kernel takes numbers. Drop the column, "
                    "or convert it first, as OneHotEncoder in a ColumnTransformer does for text."
                )


def as_weights(sample_weight: Any, n: int) -> np.ndarray:
    """One float64 for each row. A single number is given to all."""
    weights = as_numeric(1.0 if sample_weight is None else sample_weight, "sample_weight").astype(float)
    if weights.shape not in ((), (n,)):
        raise ValueError(f"sample_weight has shape {weights.shape}, but X has {n} rows. Give one for each.")
    weights = weights + np.zeros(n)
    require_finite(weights, "sample_weight")
    if (row := first_bad_row(weights < 0)) is not None:
        raise ValueError(
            f"sample_weight has {weights[row]} in row {row}. It must be at least 0; 0 drops a row."
        )
    if not weights.any():
        raise ValueError("sample_weight is zero in every row. Give at least one row a positive weight.")
    return weights
