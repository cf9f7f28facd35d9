"""X by scikit-learn's conventions and in the form that the kernel takes."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_array

from ..core.checks import as_numeric
from ..core.memory import densified, require_room_for
from ..kernels.base import Kernel
from ..kernels.inputs.tables import named_columns
from ..kernels.user import Precomputed


class Reader(NamedTuple):
    """What the kernel needs of X."""

    keys: set[Any] | None = None  # The columns that it chooses.
    encodes: bool = False  # Whether it takes strings, graphs or the like.
    numbered: bool = False  # Whether it takes row numbers.

    @classmethod
    def of(cls, kernels: list[Kernel]) -> "Reader":
        keys = {key for k in kernels for key in k._reads() or [None]}
        return cls(keys, any(k._encodes() for k in kernels), any(map(_is_precomputed, kernels)))

    def read(self, X: Any, name: str) -> Any:
        """Numbers become an array of their own dtype, since a cast could lose digits."""
        X = X if self.encodes else densified(X, name)
        if isinstance(X := named_columns(self.keys, X, name), Mapping):
            return X
        if isinstance(X, str):
            raise TypeError(f"{name} is one string. Pass a list with an entry for each row: [{X!r:.60}].")
        if self.encodes:
            return X
        require_room_for(X, name)
        if hasattr(X, "columns"):
            X = as_numeric(X, name)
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
