"""`AutoKernelClassifier`."""

from collections.abc import Hashable, Mapping
from typing import Any, Self

import numpy as np
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin

from ...core import Batch
from ...objectives.losses import LossLike, Squared
from ..classifier import KernelClassifier, class_factors, encode_classes
from ..inputs import present_classes, read_labels
from .base import AutoEstimator
from .calibration import Calibration
from .reach import learn_reach
from .strata import Stratum, aim_for, far_rows, strata_of
from .task import Task


class AutoKernelClassifier(ClassifierMixin, AutoEstimator):
    """Predict a class from a table as it was read, with calibrated probabilities. It learns its own kernel.

    X may hold numbers, text, categories, booleans, dates and blanks. Its columns are matched by name.

    Args:
        loss: as for `KernelClassifier`; by default least squares on y = ±1.
        class_weight: a dict from label to a factor on its probability, or "balanced" to treat all the
            classes as equally common.
        progress: whether to show a bar. By default a long fit does, in a terminal or a notebook.
        random_state: a seed or a RandomState, for the folds and any sample. None is a fixed seed.

    Attributes:
        classes_: the sorted labels of the rows that have weight.
        relevance_, column_kinds_, solution_, n_features_in_, feature_names_in_: as for the regressor.
    """

    _strata: tuple[Stratum, ...] = ()
    _units: int | None = None  # How many of the rows are independent; by default all.

    def __init__(
        self,
        *,
        loss: LossLike | None = None,
        class_weight: Mapping[Hashable, float] | str | None = None,
        progress: bool | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.loss = loss
        self.class_weight = class_weight
        self.progress = progress
        self.random_state = random_state

    def fit(self, X: Batch, y: Batch, sample_weight: Batch = None, groups: Batch = None) -> Self:
        """Fit one label for each row. Only the ratios of the weights matter, and 0 drops a row.

        `groups` has each row's subject. Unless a column of X does too, new rows are taken for new subjects.
        """
        from .targets import require_one_type, warn_of_twins

        frame, cells, weights = self._read(X, y, sample_weight, groups)
        require_one_type(cells)
        labels, codes = read_labels(self, cells.series)
        warn_of_twins(cells, labels)
        factors = class_factors(self.class_weight, labels.tolist(), np.bincount(codes, weights))
        present, codes = present_classes(codes, weights)
        self.classes_, factors = labels[present], factors[present]
        if len(self.classes_) < 2:
            raise ValueError(
                f"{cells.title} has 1 class in the rows with weight, {self.classes_.tolist()}. It needs two."
            )
        if not factors.any():
            raise ValueError("class_weight is 0 for every class. Give at least one a positive weight.")
        task, rows, values, learnt = self._learn(frame, codes, weights, groups)
        if (sets := learnt.bars) is None or sets._margins is None:
            self._forget()
            raise ValueError(
                "loss must favour each row's own class, by one sign of f or by one output, but it does not. "
                "Write it as a margin loss of y = ±1, such as lambda y, f: jnp.maximum(1 - y * f, 0)."
            )
        classes = task.classes
        assert classes is not None
        self._sets, held = sets, sets._held_out(rows.X, rows.chosen)
        self._calibration = usual = Calibration.of(held, classes, rows.weights)
        errors = lambda own, f: -usual(f)[np.arange(len(f)), classes[own]]
        self._reach, trials = learn_reach(learnt, self._encoding, values, held, errors)
        self._strata, self._units = strata_of(trials, sets._margins, classes, rows.weights), learnt.units
        with np.errstate(divide="ignore"):
            self._tilt = np.log(factors)
        return self

    def _ordinary(self, **arguments: Any) -> KernelClassifier:
        estimator = KernelClassifier(loss=Squared() if self.loss is None else self.loss, **arguments)
        estimator.classes_, estimator._loss_type = self.classes_, type(estimator.loss)
        return estimator

    def _pose(self, codes: np.ndarray) -> Task:
        count = len(self.classes_)
        signs = encode_classes(codes, count, Squared())[0].reshape(len(codes), -1)
        y, outputs, loss = encode_classes(codes, count, Squared() if self.loss is None else self.loss)
        return Task(y, loss, outputs, signs, codes)

    def predict_log_proba(self, X: Batch) -> np.ndarray:
        """The logarithm of `predict_proba`, without underflow."""
        outlook = self._look(X)
        logs = self._calibration(outlook.f)
        for stratum, rows in far_rows(self._strata, outlook):
            logs[rows] = stratum.calibration(outlook.f[rows])
        return log_softmax(logs + self._tilt, 1)

    def predict_proba(self, X: Batch) -> np.ndarray:
        """The probability of each of `classes_`, calibrated on held-out rows."""
        return np.exp(self.predict_log_proba(X))

    def decision_function(self, X: Batch) -> np.ndarray:
        """The log-probabilities. With two classes, the log-odds of the second."""
        logs = self.predict_log_proba(X)
        return logs[:, 1] - logs[:, 0] if logs.shape[1] == 2 else logs

    def predict(self, X: Batch) -> np.ndarray:
        """The most probable label."""
        best = self.predict_log_proba(X).argmax(1)
        return self.classes_[best]

    def predict_set(self, X: Batch, level: float = 0.9) -> np.ndarray:
        """A mask over `classes_` for each row. It holds the row's class at about `level`, however rare."""
        outlook, sets = self._look(X), self._sets
        f, fold, level = sets._inputs(outlook.features, level)
        assert sets._margins
        aim = aim_for(level, self._units or len(fold), len(fold))
        found = sets._margins.sets(f + (outlook.f - outlook.within)[:, None], fold, aim)
        for stratum, rows in far_rows(self._strata, outlook):
            found[rows] = stratum.sets(outlook.f[rows], level)
        return found
