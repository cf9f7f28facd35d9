"""What the estimators that take a kernel share: the reading of X, and the default kernel."""

import sys
from typing import Any

import jax
import numpy as np
from sklearn.utils.validation import check_is_fitted, validate_data

from ..core import Batch, working_dtype
from ..core.batches import batch_length, warn_if_misaligned
from ..core.checks import as_rows
from ..core.times import TIMES
from ..kernels import RBF, as_kernel, listed_points
from ..kernels.inputs.tables import column_names
from ..kernels.lengthscales import ByName
from ..saving.code import code_in
from .estimator import Estimator
from .inputs import Reader, read_weights


class KernelEstimator(Estimator):
    kernel: Any
    centers: Any

    def _kernels(self) -> list[Any]:
        if self.kernel is None:
            return []
        return list(map(as_kernel, self.kernel if isinstance(self.kernel, list | tuple) else [self.kernel]))

    def _read(self, X: Batch, y: Batch, sample_weight: Batch) -> tuple[Any, np.ndarray, Any]:
        """X, the weights and the centres, as a fit takes them."""
        self._reader, X = Reader.of(self._kernels()), listed_points(self._kernels(), X)
        warn_if_misaligned(X=X, y=y, sample_weight=sample_weight)
        self._columns = column_names(X)
        points, centers = self._reader.read(X, "X"), self.centers
        self._match(X, points, reset=True)
        weights = read_weights(sample_weight, batch_length(points, "X"))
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
        """An array of rows with the names of X's columns, if a user's function or a lengthscale needs them.

        Otherwise it stays an array, since each set of names compiles anew.
        """
        if not (names := self._columns) or self._reader.encodes or not isinstance(points, np.ndarray):
            return points
        is_named = lambda node: isinstance(node, ByName)
        wanted = all(isinstance(name, str) for name in names) and code_in(self._kernels())
        if not wanted and not any(map(is_named, jax.tree.leaves(self._kernels(), is_leaf=is_named))):
            return points
        if pandas := sys.modules.get("pandas"):
            return pandas.DataFrame(points, columns=names, copy=False)
        polars = sys.modules.get("polars")
        return polars.DataFrame(points, names, orient="row") if polars else points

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
        for leaf in jax.tree.leaves(as_rows(X, "X", TIMES)):
            # From the first row, so that a constant column has no variance even after rounding.
            values = np.subtract(leaf, leaf[:1], dtype=float).reshape(len(leaf), -1)
            values -= share @ values
            variance += float(share @ np.einsum("ij,ij->i", values, values))
        lengthscale = np.sqrt(variance / 2)
        # Where X is constant or underflows, any lengthscale gives the same.
        return RBF(lengthscale if lengthscale >= np.finfo(working_dtype()).tiny else 1.0)
