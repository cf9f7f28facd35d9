"""`KernelClassifier`."""

from collections.abc import Hashable, Mapping
from typing import Any, Self

import jax
import jax.numpy as jnp
import numpy as np
from sklearn.base import ClassifierMixin
from sklearn.utils.metaestimators import available_if

from ..api.placement import budget_for
from ..core import Batch
from ..core.checks import as_numeric, require_sign
from ..kernels import Kernels
from ..objectives.losses import Logistic, Loss, LossLike, Softmax
from ..objectives.penalties import PenaltyLike
from ..solvers.stopping import Optimiser
from .inputs import present_classes, read_labels
from .probing import require_signed_labels, takes_all_scores
from .supervised import Supervised, require_targets


def _has_probabilities(estimator: "KernelClassifier") -> bool:
    fitted = estimator.__sklearn_is_fitted__()
    if (estimator._loss_type if fitted else type(estimator.loss)) not in (type(None), Logistic, Softmax):
        raise AttributeError(
            "Only loss=None, rk.losses.Logistic() and rk.losses.Softmax() define probabilities. For another "
            "loss, use decision_function, or wrap the classifier in CalibratedClassifierCV."
        )
    return True


class KernelClassifier(ClassifierMixin, Supervised):
    """Minimise the mean loss of the scores f(x_i) + b, plus a penalty on ‖f‖, and predict the best class.

    Args:
        kernel: as in `rk.fit`. By default RBF, with lengthscale² half the sum of the columns' variances.
        loss: a margin loss(y, f) of y = ±1 and one score, such as `rk.losses.Hinge()`; with over two classes,
            each is scored against the rest and the losses are summed. Or loss(y, f) of a class number and the
            vector of all scores, such as `rk.losses.Softmax()`. By default logistic, or softmax for over two.
        penalty: a number λ for λ‖f‖², a function Q(‖f‖), or one of `rk.penalties`. `SVC`'s C is 1/(2nλ).
            "auto" is λ = min(1/(2n), 1e-3) for n distinct rows.
        class_weight: a dict from label to a factor on the weight of its rows, or "balanced" to give every
            class the same total weight.
        intercept, centers, solver, tol, max_steps: as in `rk.fit`.
        random_state: a seed or a RandomState, for the centres and the preconditioner. None is a fixed seed.

    Attributes:
        classes_: the sorted labels of the rows that have weight. Of two, the second is y = +1.
        solution_: the `rk.Solution`, with its gap and its kernel.
        n_features_in_, feature_names_in_: the number and the names of the columns of X, if it has them.
    """

    def __init__(
        self,
        kernel: Kernels | None = None,
        *,
        loss: LossLike | None = None,
        penalty: PenaltyLike | str = "auto",
        class_weight: Mapping[Hashable, float] | str | None = None,
        intercept: bool = True,
        centers: Batch = None,
        solver: Optimiser | None = None,
        tol: float | None = None,
        max_steps: int | None = None,
        random_state: int | np.random.RandomState | None = None,
    ) -> None:
        self.kernel = kernel
        self.loss = loss
        self.penalty = penalty
        self.class_weight = class_weight
        self.intercept = intercept
        self.centers = centers
        self.solver = solver
        self.tol = tol
        self.max_steps = max_steps
        self.random_state = random_state

    def fit(self, X: Batch, y: Batch, sample_weight: Batch = None) -> Self:
        """Fit one label for each row. Weight 0 drops a row, and weight 2 repeats it."""
        self._forget()
        budget_for(None, X, None, self.centers, None, None)
        labels, codes = read_labels(self, y)
        X, weights, centers = self._read(X, y, sample_weight)
        require_targets(codes, len(weights))
        weights *= class_factors(self.class_weight, labels.tolist(), np.bincount(codes, weights))[codes]
        # A class with no weight would send its intercept to −∞.
        present, codes = present_classes(codes, weights)
        self.classes_ = labels[present]
        if (count := len(self.classes_)) < 2:
            raise ValueError(
                f"y has {count} class among the rows with weight: {self.classes_.tolist()}. It needs two."
            )
        loss = self.loss if self.loss is not None else Logistic() if count == 2 else Softmax()
        self._loss_type = type(loss)
        targets, outputs, loss = encode_classes(codes, count, loss)
        if isinstance(self.kernel, list | tuple) and len(self.kernel) != outputs:
            raise ValueError(
                f"kernel lists {len(self.kernel)} kernels, but with {count} classes this loss has "
                f"{outputs or 'a single'} score{'s' * bool(outputs)}. Pass one kernel, or one for each score."
            )
        self._solve(X, targets, weights, loss=loss, outputs=outputs, centers=centers)
        return self

    def decision_function(self, X: Batch) -> np.ndarray:
        """A score for each class. With two classes, one score, which is positive for the second."""
        scores = self._values(X)
        return scores[:, 1] - scores[:, 0] if scores.shape[1:] == (2,) else scores

    def predict(self, X: Batch) -> np.ndarray:
        """The label with the highest score."""
        scores = self.decision_function(X)
        return self.classes_[scores.argmax(1) if scores.ndim > 1 else (scores > 0).astype(int)]

    @available_if(_has_probabilities)
    def predict_log_proba(self, X: Batch) -> np.ndarray:
        """The logarithm of `predict_proba`, without underflow."""
        scores = self.decision_function(X)
        if scores.ndim == 1:
            return -np.logaddexp(0, np.stack([scores, -scores], 1))
        if self._loss_type is Logistic:
            scores = -np.logaddexp(0, -scores)
        return scores - np.logaddexp.reduce(scores, 1, keepdims=True)

    @available_if(_has_probabilities)
    def predict_proba(self, X: Batch) -> np.ndarray:
        """The probability of each of `classes_`. One-against-the-rest ones are scaled to sum to 1."""
        return np.exp(self.predict_log_proba(X))


def encode_classes(codes: np.ndarray, count: int, loss: Any) -> tuple[np.ndarray, int | None, Any]:
    """The targets, the number of outputs and the loss for `fit`."""
    built_in = isinstance(loss, Loss)
    if isinstance(loss, Softmax) or (not built_in and takes_all_scores(loss, count)):
        return codes, count, loss
    if not built_in:
        require_signed_labels(loss)
    if count == 2:
        return 2.0 * codes - 1, None, loss
    signs = np.where(codes[:, None] == np.arange(count), 1.0, -1.0)
    return signs, count, loss if built_in else lambda y, f: jnp.sum(jax.vmap(loss)(y, f))


def class_factors(
    class_weight: Mapping[Hashable, float] | str | None, labels: list[Hashable], totals: np.ndarray
) -> np.ndarray:
    if class_weight is None:
        return np.ones(len(labels))
    if isinstance(class_weight, str) and class_weight == "balanced":
        return totals.sum() / np.where(totals > 0, totals, np.inf)
    if not isinstance(class_weight, Mapping):
        raise ValueError(
            f'class_weight is {class_weight!r}. Pass None, "balanced" or a dict from label to weight.'
        )
    # A fold may lack a class. An unknown key is a mistake only if it may have been meant for another label.
    unknown, unweighted = [key for key in class_weight if key not in labels], set(labels) - set(class_weight)
    if unknown and unweighted:
        raise ValueError(
            f"class_weight has the key {unknown[0]!r}, but the labels are {labels}. Correct it; or, if a "
            "fold may lack that class, give every class a weight."
        )
    factors = as_numeric([class_weight.get(label, 1.0) for label in labels], "class_weight").astype(float)
    require_sign(factors, "class_weight", "nonnegative")
    return factors
