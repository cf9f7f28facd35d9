"""`rk.fit` behind an estimator."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np
import sklearn.exceptions

from ..api.fit import fit
from ..core import Batch, errors
from ..core.batches import batch_length, take_batch
from ..core.errors import issuing
from ..kernels.base import encoded_rows
from ..kernels.points import make_points
from ..problem import Solution
from ..space.function import Function
from ..space.stack import Stack
from .base import KernelEstimator
from .rows import Distinct, distinct, in_users_order


class ConvergenceWarning(errors.ConvergenceWarning, sklearn.exceptions.ConvergenceWarning):
    """A filter for either library's warning catches it."""


class Supervised(KernelEstimator):
    loss: Any
    penalty: Any
    intercept: bool
    solver: Any
    tol: float | None
    max_steps: int | None

    def _solve(self, X: Batch, y: Batch, weights: np.ndarray, **options: Any) -> None:
        """Fit the distinct rows, and give `solution_` on the user's own."""
        rows = distinct(X, y, weights)
        points = take_batch(X, rows.chosen)
        kernel = self._kernel_for(points, rows.weights)
        options |= {"penalty": self._penalty_for(rows), "intercept": self.intercept, "solver": self.solver}
        options |= {"tol": self.tol, "max_steps": self.max_steps, "key": self._key()}
        options["centers"], points = self._named(options["centers"]), self._named(points)
        again = lambda: fit(kernel, self._named(X), y, weights=weights, **options)
        with issuing(ConvergenceWarning), in_users_order(again):
            solution = fit(kernel, points, take_batch(y, rows.chosen), weights=rows.weights, **options)
        self.solution_ = self._restore(solution, X, rows if options["centers"] is None else None)
        self._function = solution.function

    def _adopt(self, solution: Solution, width: int) -> None:
        """Take the solution that `fit` would find on so many columns, where other work has found it."""
        self._read(np.zeros((1, width)), None, None)
        self.solution_, self._function = solution, solution.function

    def _penalty_for(self, rows: Distinct) -> Any:
        """A fixed λ would underfit large data. The cap is for many repeats of a few rows."""
        if not isinstance(self.penalty, str):
            return self.penalty
        if self.penalty != "auto":
            raise ValueError(f'penalty is {self.penalty!r}. Pass "auto", a number λ or a function of ‖f‖.')
        return min(0.5 / rows.size, 1e-3)

    def _restore(self, solution: Solution, X: Batch, rows: Distinct | None) -> Solution:
        """The solution with the names of the columns; and given `rows`, with one α for each row of X."""

        def restore(f: Function) -> Function:
            points, alpha = f._points, np.asarray(f.alpha)
            if rows is not None:
                dtypes = jax.tree.map(lambda leaf: leaf.dtype, points.values)
                points, alpha = make_points(encoded_rows(f.kernel, X, "X"), dtypes, None), rows.spread(alpha)
            columns = None if isinstance(X, Mapping) else self._columns
            source = dataclasses.replace(points.source, columns=columns)
            return f._with(f.kernel, points._replace(source=source), alpha)

        f = solution.function
        whole = Stack(tuple(map(restore, f.parts))) if isinstance(f, Stack) else restore(f)
        return dataclasses.replace(solution, function=whole)

    def _values(self, X: Batch) -> np.ndarray:
        """f(X) + b."""
        points = self._query(X)
        return np.asarray(self._function(points), float) + np.asarray(self.solution_.intercept)


def require_targets(y: Batch, n: int) -> None:
    if (count := batch_length(y, "y")) != n:
        raise ValueError(f"X has {n} rows, but y has {count}. Give one target for each point.")
