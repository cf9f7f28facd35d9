"""`AutoKernelRegressor`."""

from typing import Self

import numpy as np
from sklearn.base import RegressorMixin

from ...core import Batch
from ...inference.conformal.scores import LINKS
from ...objectives.losses import LossLike, Squared
from ..regressor import count_outputs
from .bars import Intervals
from .base import AutoEstimator
from .encoding import compress
from .task import Task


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

    def fit(self, X: Batch, y: Batch, sample_weight: Batch = None) -> Self:
        """Fit one number for each row. Only the ratios of the weights matter, and 0 drops a row."""
        from .targets import require_filled, warn_of_total

        frame, cells, weights = self._read(X, y, sample_weight)
        require_filled(cells, np.isnan(numbers := cells.numbers()))
        warn_of_total(cells, numbers[weights > 0])
        _, features, _, bars = self._learn(frame, numbers, weights, self._pose)
        residuals = bars and bars._residuals
        self._link = residuals.link if residuals else 0
        self._intervals = Intervals.of(bars, features) if bars and residuals else None
        self._function = self.solution_.function
        return self

    def _pose(self, y: np.ndarray) -> Task:
        outputs, loss = count_outputs(y, Squared() if self.loss is None else self.loss)
        # The evidence would bend the kernel to explain a few far targets, by any column at all.
        return Task(y, loss, outputs, compress(y)[:, None])

    def predict(self, X: Batch) -> np.ndarray:
        """In the units of y: if the loss is least where f is log y or logit y, that link is undone.

        A loss with several outputs, such as quantiles, gives a column for each.
        """
        f = self._values(X)
        values = LINKS[self._link].inverse(f)
        return values if self.solution_.intercept.ndim else values[:, 0]

    def predict_interval(self, X: Batch, level: float = 0.9) -> np.ndarray:
        """A low and a high for each row, which hold its y with a probability of about `level`."""
        features = self._features(X)
        if self._intervals is None:
            raise ValueError(
                "loss is not least where f is y, log y or logit y, so predict gives f itself, and there is "
                "no interval. Transform y instead, and compare f with that."
            )
        return self._intervals(features, level)
