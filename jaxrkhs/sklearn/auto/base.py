"""What the two estimators share: from a table to features, and from features to f."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from ...core import Batch
from ...core.batches import warn_if_misaligned
from ...core.errors import warn
from ...inference.conformal.conformal import Conformal
from ..estimator import Estimator
from ..inputs import read_weights
from .encoding import Encoding, Levels
from .learning import learn
from .repeats import merge_copies
from .task import Task

if TYPE_CHECKING:
    import pandas as pd

    from .cells import Cells


class AutoEstimator(Estimator):
    loss: Any
    progress: bool | None

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = True
        return tags

    def _read(self, X: Batch, y: Batch, sample_weight: Batch) -> tuple[pd.DataFrame, Cells, np.ndarray]:
        from .table import as_frame, has_names
        from .targets import read_target

        self._forget()
        warn_if_misaligned(X=X, y=y, sample_weight=sample_weight)
        frame, self._named = as_frame(X), has_names(X)
        weights = read_weights(sample_weight, len(frame))
        cells, empty = read_target(y, frame, self)
        return frame, cells, read_weights(weights * ~empty, len(frame))

    def _learn(
        self, frame: pd.DataFrame, y: np.ndarray, weights: np.ndarray, pose: Callable[[np.ndarray], Task]
    ) -> tuple[np.ndarray, np.ndarray, np.ndarray, Conformal | None]:
        """The rows in use, their features and weights, and any error bars. `pose` takes their targets."""
        from .table import standard_order, survey

        self._columns, values = survey(frame)
        order, kinds = standard_order(self._columns), [column.kind for column in self._columns]
        rows, weights = merge_copies([values[j] for j in order], y, weights)
        if len(rows) < 2:
            raise ValueError("X has only 1 sample that has any weight, apart from copies. Give it more rows.")
        task, values = pose(y[rows]), [own[rows] for own in values]
        self._encoding = Encoding(values, kinds, order)
        features = self._encoding(values)
        self.solution_, bars, effects = learn(
            self._encoding, features, task, weights, self._key(), self.progress
        )
        total = sum(effects.values()) or 1
        self.relevance_ = np.array([effects.get(j, 0.0) / total for j in range(len(kinds))])
        used = self._encoding.encoders
        self.column_kinds_ = [kind if j in used else "ignored" for j, kind in enumerate(kinds)]
        self._columns = [
            own._replace(kind=kind) for own, kind in zip(self._columns, self.column_kinds_, strict=True)
        ]
        self.n_features_in_ = len(kinds)
        if self._named and all(isinstance(name, str) for name in frame.columns):
            self.feature_names_in_ = np.array(frame.columns, object)
        return rows, features, weights, bars

    def _features(self, X: Batch) -> np.ndarray:
        from .table import as_frame, has_names, read

        check_is_fitted(self)
        frame, by_name = as_frame(X), self._named and has_names(X)
        if not by_name:
            validate_data(self, frame, reset=False, skip_check_array=True)
        values = read(self._columns, frame, by_name)
        for j, encoder in self._encoding.encoders.items():
            if isinstance(encoder, Levels) and encoder.knows_none(values[j]):
                warn(
                    f"Column {self._columns[j].name!r} of X has none of the categories that it had in fit, "
                    "so it tells nothing. If they are coded or spelt another way here, convert them.",
                    UserWarning,
                )
        return self._encoding(values)

    def _values(self, X: Batch) -> np.ndarray:
        """f(X) + b, with a column for each output."""
        features = self._features(X)
        f = np.asarray(self._function(features), float) + np.asarray(self.solution_.intercept)
        return f.reshape(len(f), -1)
