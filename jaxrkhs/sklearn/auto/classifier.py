"""`AutoKernelClassifier`."""

from collections.abc import Hashable, Mapping
from typing import Self

import numpy as np
from scipy.special import log_softmax
from sklearn.base import ClassifierMixin

from ...core import Batch
from ...objectives.losses import LossLike, Squared
from ..classifier import class_factors, encode_classes
from ..inputs import present_classes, read_labels
from .bars import raised
from .base import AutoEstimator
from .calibration import Calibration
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

    def fit(self, X: Batch, y: Batch, sample_weight: Batch = None) -> Self:
        """Fit one label for each row. Only the ratios of the weights matter, and 0 drops a row."""
        from .targets import require_one_type, warn_of_twins

        frame, cells, weights = self._read(X, y, sample_weight)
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
        rows, features, weights, sets = self._learn(frame, codes, weights, self._pose)
        if sets is None or sets._margins is None:
            raise ValueError(
                "loss must favour each row's own class, by one sign of f or by one output, but it does not. "
                "Write it as a margin loss of y = ±1, such as lambda y, f: jnp.maximum(1 - y * f, 0)."
            )
        self._sets, held = sets, sets._held_out(features, np.arange(len(rows)))
        self._calibration = Calibration.of(held, codes[rows], weights)
        with np.errstate(divide="ignore"):
            self._tilt = np.log(factors)
        self._function = self.solution_.function
        return self

    def _pose(self, codes: np.ndarray) -> Task:
        count = len(self.classes_)
        signs = encode_classes(codes, count, Squared())[0].reshape(len(codes), -1)
        y, outputs, loss = encode_classes(codes, count, Squared() if self.loss is None else self.loss)
        return Task(y, loss, outputs, signs, codes)

    def predict_log_proba(self, X: Batch) -> np.ndarray:
        """The logarithm of `predict_proba`, without underflow."""
        scores = self._values(X)
        return log_softmax(self._calibration(scores) + self._tilt, 1)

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
        """A mask over `classes_` for each row, which holds its class with a probability of about `level`."""
        features = self._features(X)
        return np.array(self._sets.sets(features, raised(level, self._sets)))
