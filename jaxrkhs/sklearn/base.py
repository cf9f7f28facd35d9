"""What all the estimators share: nested parameters, the reading of X, and the default kernel."""

import sys
from typing import Any, Self

import jax
import numpy as np
from sklearn.base import BaseEstimator
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from ..core import Batch, working_dtype
from ..core.batches import batch_length, warn_if_misaligned
from ..core.checks import as_rows
from ..core.pickling import ByValue
from ..kernels import RBF, as_kernel, listed_points
from ..kernels.inputs.tables import column_names
from ..objectives.arguments import as_weights
from ..saving.code import code_in
from .inputs import Reader
from .nested import parts, with_parts

_NESTED = ("kernel", "loss", "penalty")
_CODE = (*_NESTED, "solver", "kernel_", "_loss_type")  # What may be a user's function or class.


class KernelEstimator(BaseEstimator):
    """A subclass ends its `fit` by setting `_function`, which is what it predicts with."""

    kernel: Any
    centers: Any
    random_state: Any

    def get_params(self, deep: bool = True) -> dict[str, Any]:
        """The arguments; and if `deep`, the parts of the kernel, the loss and the penalty."""
        params = super().get_params(deep=False)
        if deep:
            for name in _NESTED:
                params |= parts(params.get(name), name)
            if self.kernel is None:
                params["kernel__lengthscale"] = None
        return params

    def set_params(self, **params: Any) -> Self:
        """Set arguments, or their parts. A part is checked at once, and replaces its owner by a new one."""
        current = self.get_params(deep=False) | params
        for name in filter(current.__contains__, _NESTED):
            changes = {key: params.pop(key) for key in list(params) if key.startswith(f"{name}__")}
            owner = current[name]
            if name == "kernel" and owner is None:
                owner = RBF()
                if changes.get("kernel__lengthscale") is None:
                    changes.pop("kernel__lengthscale", None)
            if changes:
                params[name] = with_parts(owner, name, changes)
        return super().set_params(**params)

    def __getstate__(self) -> dict[str, Any]:
        state = super().__getstate__()
        return state | {name: ByValue(state[name]) for name in _CODE if state.get(name) is not None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({name: v.value if isinstance(v, ByValue) else v for name, v in state.items()})

    def __sklearn_is_fitted__(self) -> bool:
        return hasattr(self, "_function")

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.sparse = True
        return tags

    def _kernels(self) -> list[Any]:
        if self.kernel is None:
            return []
        return list(map(as_kernel, self.kernel if isinstance(self.kernel, list | tuple) else [self.kernel]))

    def _forget(self) -> None:
        """Drop the last fit, so that it cannot answer for a new one that fails."""
        for name in [name for name in vars(self) if name.endswith("_") or name == "_function"]:
            delattr(self, name)

    def _read(self, X: Batch, y: Batch, sample_weight: Batch) -> tuple[Any, np.ndarray, Any]:
        """X, the weights and the centres, as a fit takes them."""
        self._reader, X = Reader.of(self._kernels()), listed_points(self._kernels(), X)
        warn_if_misaligned(X=X, y=y, sample_weight=sample_weight)
        self._columns = column_names(X)
        points, centers = self._reader.read(X, "X"), self.centers
        self._match(X, points, reset=True)
        n, given = batch_length(points, "X"), 1.0 if sample_weight is None else sample_weight
        weights = as_weights(np.full(n, given) if np.isscalar(given) else given, n, "sample_weight")
        if centers is None or np.isscalar(centers):
            return points, weights, centers
        self._require_same_columns(centers, "centers")
        centers = self._reader.read(centers, "centers")
        if isinstance(points, np.ndarray) and np.shape(centers)[1:] != points.shape[1:]:
            raise ValueError(
                f"centers has shape {np.shape(centers)}, but X has {points.shape}. Give them equal widths."
            )
        return points, weights, centers

    def _named(self, points: Batch) -> Any:
        """An array of rows with the names of X's columns, if a user's function may read them.

        Otherwise it stays an array, since each set of names compiles anew.
        """
        names, pandas = self._columns, sys.modules.get("pandas")
        wanted = names and all(isinstance(name, str) for name in names) and code_in(self._kernels())
        if wanted and pandas and not self._reader.encodes and isinstance(points, np.ndarray):
            return pandas.DataFrame(points, columns=names, copy=False)
        return points

    def _query(self, X: Batch) -> Any:
        check_is_fitted(self)
        # Names are compared before the values are read, since a wrong column explains a wrong value.
        if hasattr(X, "columns"):
            self._match(X, X, reset=False)
            self._require_same_columns(X, "X")
            return self._reader.read(X, "X")
        points = self._reader.read(X, "X")
        self._match(X, points, reset=False)
        return points

    def _require_same_columns(self, table: Batch, name: str) -> None:
        """scikit-learn compares only names that are strings."""
        if self._columns and hasattr(table, "columns") and tuple(table.columns) != self._columns:
            raise ValueError(
                f"{name} has the columns {list(table.columns)}, but X had {list(self._columns)} in fit. "
                "Select the same ones, in the same order."
            )

    def _match(self, X: Batch, points: Batch, reset: bool) -> None:
        """Record or compare the names and the number of the columns. Strings and graphs have none."""
        table = X if hasattr(X, "columns") else points
        if len(getattr(table, "shape", ())) > 1:
            validate_data(self, table, reset=reset, skip_check_array=True)

    def _kernel_for(self, X: Batch, weights: np.ndarray) -> Any:
        """By default an RBF kernel, for which the mean of r² over all pairs of rows is 4."""
        if self.kernel is not None:
            return self.kernel
        share, variance = weights / weights.sum(), 0.0
        for leaf in jax.tree.leaves(as_rows(X, "X")):
            # From the first row, so that a constant column has no variance even after rounding.
            values = np.subtract(leaf, leaf[:1], dtype=float).reshape(len(leaf), -1)
            values -= share @ values
            variance += float(share @ np.einsum("ij,ij->i", values, values))
        lengthscale = np.sqrt(variance / 2)
        # Where X is constant or underflows, any lengthscale gives the same.
        return RBF(lengthscale if lengthscale >= np.finfo(working_dtype()).tiny else 1.0)

    def _key(self) -> Any:
        if isinstance(self.random_state, np.random.RandomState):
            return self.random_state.randint(2**31 - 1)
        if not isinstance(self.random_state, int | np.integer | None):
            raise TypeError(f"random_state is {self.random_state!r}. Pass None, an integer or a RandomState.")
        return self.random_state
