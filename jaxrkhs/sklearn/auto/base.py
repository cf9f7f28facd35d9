"""What the two estimators share: a reader of tables, and then a tuned ordinary estimator."""

from __future__ import annotations

import abc
from typing import TYPE_CHECKING, Any

import numpy as np
from sklearn.utils import Tags
from sklearn.utils.validation import check_is_fitted, validate_data

from ...core import Batch
from ...core.batches import warn_if_misaligned
from ...core.copies import Repeats
from ...core.errors import warn
from ..estimator import Estimator
from ..inputs import read_weights
from ..rows import Distinct
from ..supervised import Supervised
from .encoding import Encoding, Levels
from .groups import Subjects, find_subjects, is_listed, read_groups
from .learning import Learnt, learn
from .ranges import without_stray_times
from .reach import Outlook, Reach
from .task import Rows, Task

if TYPE_CHECKING:
    import pandas as pd

    from ..tables.cells import Cells


class AutoEstimator(Estimator):
    loss: Any
    progress: bool | None
    _reach: Reach | None = None
    _subjects: Subjects | None = None

    @abc.abstractmethod
    def _pose(self, y: np.ndarray) -> Task: ...

    @abc.abstractmethod
    def _ordinary(self, **arguments: Any) -> Supervised:
        """The estimator that this one tunes."""

    def __sklearn_tags__(self) -> Tags:
        tags = super().__sklearn_tags__()
        tags.input_tags.allow_nan = tags.input_tags.categorical = True
        return tags

    def _read(
        self, X: Batch, y: Batch, sample_weight: Batch, groups: Batch
    ) -> tuple[pd.DataFrame, Cells, np.ndarray]:
        from .table import as_frame, has_names
        from .targets import read_target

        self._forget()
        warn_if_misaligned(X=X, y=y, sample_weight=sample_weight, groups=groups)
        frame, self._named = as_frame(X), has_names(X)
        weights = read_weights(sample_weight, len(frame))
        cells, empty = read_target(y, frame, self)
        return frame, cells, read_weights(weights * ~empty, len(frame))

    def _learn(
        self, frame: pd.DataFrame, y: np.ndarray, weights: np.ndarray, groups: Batch
    ) -> tuple[Task, Rows, list[np.ndarray], Learnt]:
        """Read the table, and tune an ordinary estimator on its features. The list has the rows' values."""
        from .table import standard_order, survey

        self._columns, values = survey(frame)
        order, kinds = standard_order(self._columns), [column.kind for column in self._columns]
        count, labels = len(kinds), [] if groups is None else [read_groups(groups, weights)]
        repeats = Repeats.of([*(values[j] for j in order), *labels], y, weights)
        if (n := (merged := Distinct.of(repeats.observations(), weights)).size) < 2:
            raise ValueError("X has only 1 sample that has any weight, apart from copies. Give it more rows.")
        task, key = self._pose(y[merged.chosen]), self._key()
        values, labels = ([own[merged.chosen] for own in each] for each in (values, labels))
        values = list(map(without_stray_times, values))
        # Subjects are one more category. So are groups that X does not show, and a new row is in a new one.
        self._subjects = find_subjects(values, order)
        values += [self._subjects(values)] if self._subjects else []
        values += (labels := [own for own in labels if not is_listed(own, values)])
        more = range(count, len(values))
        self._encoding = Encoding(values, kinds + ["category"] * len(more), [*order, *more])
        units = np.unique(labels[0], return_inverse=True)[1] if labels else np.arange(n)
        turns = np.random.default_rng(key or 0).permutation(units.max() + 1)[units]
        rows = Rows(np.arange(n), self._encoding(values), merged.weights / merged.weights.mean(), turns)
        learnt = learn(self._encoding, rows, task, key, self.progress)
        self.solution_ = learnt.solution
        self._adopt(centers=learnt.centers, random_state=key)

        effects = np.array([learnt.relevance.get(j, 0.0) for j in range(count)])
        self.relevance_, used = effects / (effects.sum() or 1), self._encoding.encoders
        self.column_kinds_ = [kinds[j] if j in used else "ignored" for j in range(count)]
        self._columns = [
            own._replace(kind=kind) for own, kind in zip(self._columns, self.column_kinds_, strict=True)
        ]
        self.n_features_in_ = count
        if self._named and all(isinstance(name, str) for name in frame.columns):
            self.feature_names_in_ = np.array(frame.columns, object)
        return task, rows, values, learnt

    def _adopt(self, **options: Any) -> None:
        solution, encoding = self.solution_, self._encoding
        estimator = self._ordinary(kernel=solution.kernel, penalty=float(solution.lam))
        self._estimator = estimator.set_params(**options)
        self._estimator._adopt(solution, encoding.width + len(encoding.coded))
        self._function = solution.function

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        if "_function" in state and "_estimator" not in state:  # As in 0.1.0.
            self._adopt()

    def _look(self, X: Batch) -> Outlook:
        values = self._read_again(X)
        features = self._encoding(values)
        predict = lambda own: self._estimator._values(own).reshape(len(own), -1)
        if self._reach is None:
            return Outlook(features, f := predict(features), f, f, lambda: np.ones(len(f)))
        return self._reach.look(features, values, predict)

    def _read_again(self, X: Batch) -> list[np.ndarray]:
        from .table import as_frame, has_names, read

        check_is_fitted(self)
        frame, by_name = as_frame(X), self._named and has_names(X)
        if not by_name:
            validate_data(self, frame, reset=False, skip_check_array=True)
        values = read(self._columns, frame, by_name)
        for j, encoder in self._encoding.encoders.items():
            if isinstance(encoder, Levels) and j < len(values) and encoder.knows_none(values[j]):
                warn(
                    f"Column {self._columns[j].name!r} of X has none of the categories that it had in fit, "
                    "so it tells nothing. If they are coded or spelt another way here, convert them.",
                    UserWarning,
                )
        values += [self._subjects(values)] if self._subjects else []
        return [*values, np.full(len(frame), None)]  # The last is for any groups.
