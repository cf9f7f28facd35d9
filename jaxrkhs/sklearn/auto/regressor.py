"""`AutoKernelRegressor`."""

from typing import Any, Self

import numpy as np
from sklearn.base import RegressorMixin

from ...core import Batch
from ...inference.conformal.scores import LINKS
from ...objectives.losses import LossLike, Squared
from ..regressor import KernelRegressor, count_outputs
from .bars import Intervals, bounds_of
from .base import AutoEstimator
from .encoding import compress
from .reach import learn_reach
from .task import Task

_UNBOUNDED = -np.inf, np.inf


class AutoKernelRegressor(RegressorMixin, AutoEstimator):
    """Predict a number from a table as it was read. It learns its own kernel and λ.

    X may hold numbers, text, categories, booleans, dates and blanks. Its columns are matched by name.

    Args:
        loss: loss(y, f) in the units of y, or one of `rk.losses`; by default the squared loss.
        progress: whether to show a bar. By default a long fit does, in a terminal or a notebook.
        random_state: a seed or a RandomState, for the folds and any sample. None is a fixed seed.

    Attributes:
        relevance_: each column's share of how far predictions move when a column is shuffled.
        column_kinds_: how each was read: "number", "boolean", "date", "category" or "ignored".
        solution_: the `rk.Solution` on the encoded columns, with its gap and its λ.
        n_features_in_, feature_names_in_: the number and the names of the columns of X, if it has them.
    """

    _bounds = _UNBOUNDED

    def __init__(
        self,
        *,
        loss: LossLike | None = None,
        progress: bool | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.loss = loss
        self.progress = progress
        self.random_state = random_state

    def fit(self, X: Batch, y: Batch, sample_weight: Batch = None, groups: Batch = None) -> Self:
        """Fit one number for each row. Only the ratios of the weights matter, and 0 drops a row.

        `groups` has each row's subject. Unless a column of X does too, new rows are taken for new subjects.
        """
        from .targets import require_filled, warn_of_total

        frame, cells, weights = self._read(X, y, sample_weight, groups)
        require_filled(cells, np.isnan(numbers := cells.numbers()))
        warn_of_total(cells, numbers[weights > 0])
        task, rows, values, learnt = self._learn(frame, numbers, weights, groups)
        self._link, self._intervals, self._reach, self._bounds = 0, None, None, _UNBOUNDED
        if (bars := learnt.bars) and (residuals := bars._residuals):
            held = bars._held_out(rows.X, rows.chosen)
            self._intervals = intervals = Intervals.of(bars, task.y, held, learnt.units)
            self._link = residuals.link
            errors = lambda own, f: intervals.errors(task.y[own], f)
            self._reach, _ = learn_reach(learnt, self._encoding, values, held, errors)
            self._bounds = bounds_of(task.y, LINKS[self._link].inverse(held).mean(1))
        return self

    def _ordinary(self, **arguments: Any) -> KernelRegressor:
        return KernelRegressor(loss=self.loss, **arguments)

    def _pose(self, y: np.ndarray) -> Task:
        outputs, loss = count_outputs(y, Squared() if self.loss is None else self.loss)
        # The evidence would bend the kernel to explain a few far targets, by any column at all.
        return Task(y, loss, outputs, compress(y)[:, None])

    def predict(self, X: Batch) -> np.ndarray:
        """In the units of y: if the loss is least where f is log y or logit y, that link is undone.

        A loss with several outputs, such as quantiles, gives a column for each.
        """
        f = self._look(X).f
        values = np.clip(LINKS[self._link].inverse(f), *self._bounds)
        return values if self.solution_.intercept.ndim else values[:, 0]

    def predict_interval(self, X: Batch, level: float = 0.9) -> np.ndarray:
        """A low and a high for each row, which hold its y with a probability of about `level`."""
        outlook = self._look(X)
        if self._intervals is None:
            raise ValueError(
                "loss is not least where f is y, log y or logit y, so predict gives f itself, and there is "
                "no interval. Transform y instead, and compare f with that."
            )
        return np.clip(self._intervals(outlook, level), *self._bounds)
